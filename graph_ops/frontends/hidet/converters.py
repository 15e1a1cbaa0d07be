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
from graph_ops.graph.operators import Operator, PoolOperator, UnpoolOperator


def _problem(operator: Operator, requested: Any, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    if isinstance(operator, PoolOperator):
        return problem_of(operator.request(shapes[0], dtypes[0]), shapes, dtypes)
    if requested is None:
        problem = operator.problem(shapes[0], dtypes, shapes[1][:1] if shapes[1:] else ())
    else:
        problem = operator.problem(shapes[0], [*dtypes, requested.dtype.name], tuple(requested.ravel().tolist()))
    for place, given, wanted in zip(("second", "third"), shapes[1:], problem.input_shapes[1:], strict=False):
        if str(given) != str(wanted):  # hidet's symbols have no truth value
            raise ArgumentError(f"its {place} input has shape {given}; it must be {wanted}")
    return problem


class _Converter(importer.OnnxOperator):
    def run(self, inputs: list[Any]) -> list[Any]:
        operator, requested = convert(self.node, max(self.op_sets)), None
        with naming(describe_node(self.node)):
            tensors = [x for x in inputs if x is not None]
            if isinstance(operator, UnpoolOperator) and len(tensors) > 2:
                if tensors[2].is_symbolic():
                    raise ArgumentError("output_shape is symbolic, and hidet needs every shape when it traces")
                requested = tensors.pop().cpu().numpy()
            shapes, dtypes = [described(x).shape for x in tensors], [x.dtype.name for x in tensors]
            outputs = apply(_problem(operator, requested, shapes, dtypes), tensors)
        return [*outputs, None][: len(self.output_names)]


def register() -> None:
    importer.dispatch_table.update(dict.fromkeys(OPERATORS, _Converter))
