"""Our ONNX converters, in the form that hidet's importer calls."""

from __future__ import annotations

from functools import partial
from typing import Any

from hidet.graph.frontend.onnx import onnx as importer

from graph_ops.errors import ArgumentError, naming
from graph_ops.hidet_plugin.operator import apply
from graph_ops.onnx_frontend.converters import OPERATORS, convert, describe_node


class _Converter(importer.OnnxOperator):
    def run(self, inputs: list[Any]) -> list[Any]:
        operator, output_shape = convert(self.node, max(self.op_sets)), None
        with naming(describe_node(self.node)):
            if len(inputs) > 2 and inputs[2] is not None:
                if inputs[2].is_symbolic():
                    raise ArgumentError("output_shape is symbolic, and hidet needs every shape when it traces")
                output_shape = inputs[2].cpu().numpy()
            outputs = apply(partial(operator.problem, output_shape=output_shape), inputs[:2])
        return [*outputs, None][: len(self.output_names)]


def register() -> None:
    importer.dispatch_table.update(dict.fromkeys(OPERATORS, _Converter))
