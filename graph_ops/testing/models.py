"""Small ONNX models for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from graph_ops.definitions.dtypes import Array


def declare(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str | onnx.ValueInfoProto],
    opset: int = 22,
    weights: Mapping[str, Array] | None = None,
) -> onnx.ModelProto:
    declared = [onnx.ValueInfoProto(name=output) if isinstance(output, str) else output for output in outputs]
    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "model", inputs, declared, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def node_model(
    op_type: str, attributes: Mapping[str, Any], inputs: Sequence[Array], outputs: int = 1, opset: int = 22
) -> onnx.ModelProto:
    """One node, with inputs x0, x1, ... and outputs y0, y1, whose types and ranks are declared but not their sizes."""
    declared = [declare(f"x{number}", array) for number, array in enumerate(inputs)]
    types = [declared[0].type.tensor_type.elem_type, onnx.TensorProto.INT64][:outputs]
    results = [helper.make_tensor_value_info(f"y{n}", kind, [None] * inputs[0].ndim) for n, kind in enumerate(types)]
    node = helper.make_node(
        op_type, [value.name for value in declared], [value.name for value in results], **attributes
    )
    return model_of([node], declared, results, opset)


def feeds(inputs: Sequence[Array]) -> dict[str, Array]:
    return {f"x{number}": array for number, array in enumerate(inputs)}
