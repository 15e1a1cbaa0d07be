"""Changing only a compute definition changes what every rule computes."""

import hidet  # noqa: F401  (so that the compiler runs here, and meets the changed definitions)
import pytest
from graph_ops._schedules.cpu import source as cpu
from graph_ops._schedules.cuda import source as cuda
from graph_ops._schedules.ir.expressions import rewrite
from helpers import CUDA_TARGET, assert_same, run_kernel
from hidet.ir import expr
from rule_cases import CASES

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import grid
from graph_ops.compiler import nodes


def with_first_input_doubled(definition):
    def change(node, _):
        is_read = isinstance(node, expr.TensorElement) and node.base is definition.inputs[0]
        return expr.Add(node, node) if is_read else None

    outputs = [
        grid(node.name, node._shape, node.axes, rewrite([node.value.expr], change)[0], node.value.target_type)
        for node in definition.outputs
    ]
    return Definition(definition.inputs, outputs, definition.sizes)


@pytest.mark.parametrize(
    ("target", "rule"),
    [(target, rule.__name__) for target, source in (("cpu", cpu), (CUDA_TARGET, cuda)) for rule in source.RULES],
)
def test_every_rule_follows_the_definition(target, rule, monkeypatch):
    problem, inputs = CASES[rule]()
    before, _ = run_kernel(problem, inputs, target, rule)
    definition_of = nodes.definition_of
    monkeypatch.setattr(nodes, "definition_of", lambda spec: with_first_input_doubled(definition_of(spec)))
    if rule == "fixed_point":  # it has lanes only for bytes, and the doubled elements are not bytes
        with pytest.raises(ValueError, match="not a mean of bytes"):
            run_kernel(problem, inputs, target, rule)
        return
    after, _ = run_kernel(problem, inputs, target, rule)
    assert all(result.any() for result in before)
    assert_same(after, [2 * result for result in before])
