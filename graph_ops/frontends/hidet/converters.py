"""Our ONNX converters, in the form that hidet's importer calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hidet.graph.frontend.onnx import onnx as importer

from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError, naming
from graph_ops.frontends.hidet.operator import apply, described
from graph_ops.frontends.onnx.converters import OPERATORS, convert, describe_node
from graph_ops.graph.operators import Operator, PoolOperator


def _problem(operator: Operator, requested: Any, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    if isinstance(operator, PoolOperator):
        return problem_of(operator.request(shapes[0], dtypes[0]), shapes, dtypes)
    if requested is None:
        problem = operator.problem(shapes[0], dtypes, shapes[1][:1])
    else:
        problem = operator.problem(shapes[0], [*dtypes, requested.dtype.name], tuple(requested.ravel().tolist()))
    if str(shapes[1]) != str(problem.input_shapes[1]):  # hidet's symbols have no truth value
        raise ArgumentError(f"its second input has shape {shapes[1]}; it must be {problem.input_shapes[1]}")
    return problem


class _Converter(importer.OnnxOperator):
    def run(self, inputs: list[Any]) -> list[Any]:
        operator, requested = convert(self.node, max(self.op_sets)), None
        with naming(describe_node(self.node)):
            if len(inputs) > 2 and inputs[2] is not None:
                if inputs[2].is_symbolic():
                    raise ArgumentError("output_shape is symbolic, and hidet needs every shape when it traces")
                requested = inputs[2].cpu().numpy()
            shapes, dtypes = [described(x).shape for x in inputs[:2]], [x.dtype.name for x in inputs[:2]]
            outputs = apply(_problem(operator, requested, shapes, dtypes), inputs[:2])
        return [*outputs, None][: len(self.output_names)]


def register() -> None:
    importer.dispatch_table.update(dict.fromkeys(OPERATORS, _Converter))
