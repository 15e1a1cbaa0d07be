"""Our ONNX converters, in the form that hidet's importer calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from hidet.graph.frontend.onnx import onnx as importer

from graph_ops.definitions.layouts import Shape
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, naming
from graph_ops.hidet_plugin.operator import apply
from graph_ops.onnx_frontend.converters import OPERATORS, convert, describe_node
from graph_ops.taskgraph.operators import Operator, PoolOperator


def _problem(operator: Operator, requested: Any, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    if isinstance(operator, PoolOperator):
        return operator.bind(shapes[0], dtypes[0]).problem(shapes[0], dtypes[0])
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
            outputs = apply(partial(_problem, operator, requested), inputs[:2])
        return [*outputs, None][: len(self.output_names)]


def register() -> None:
    importer.dispatch_table.update(dict.fromkeys(OPERATORS, _Converter))
