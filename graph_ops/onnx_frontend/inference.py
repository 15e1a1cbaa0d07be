"""Types and shapes before running. ONNX's inference does the work, with its pooling mistakes taken out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import onnx
from onnx import helper, shape_inference

from graph_ops.definitions.windows import SlidingWindow
from graph_ops.errors import ArgumentError
from graph_ops.onnx_frontend.graph import Graph
from graph_ops.onnx_frontend.sessions import unoptimised_session
from graph_ops.taskgraph.graph import TensorInfo
from graph_ops.taskgraph.operators import PoolOperator

_LARGEST_COPIED_TENSOR = 1024  # inference reads shapes and pads, never weights


def info_of(value: onnx.ValueInfoProto) -> TensorInfo:
    tensor, dtype = value.type.tensor_type, None
    with contextlib.suppress(KeyError):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if not tensor.HasField("shape"):
        return TensorInfo(dtype)
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return TensorInfo(dtype, tuple(sizes))


def check_shape(name: str, declared: TensorInfo, shape: Sequence[int]) -> None:
    wanted = declared.shape
    if wanted is not None and (
        len(wanted) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(wanted, shape, strict=True))
    ):
        raise ArgumentError(f"input {name!r} has shape {tuple(shape)}, but the model takes {wanted}")


def _in_floor_mode(node: onnx.NodeProto, window: SlidingWindow) -> onnx.NodeProto:
    """A node of the same output size with no ceil_mode, whose last window inference gets wrong before opset 22."""
    kernel = [window.extent(axis) for axis in range(window.rank)]
    attributes: dict[str, object] = {"auto_pad": "SAME_UPPER"}
    pads = [padding for padding in window.padding if not isinstance(padding, str)]
    if pads:
        ends = [window.floor_end(axis, end) for axis, (_, end) in enumerate(pads)]
        attributes = {"pads": [*(begin for begin, _ in pads), *ends]}
    outputs = [name for name in node.output if name]
    return helper.make_node("MaxPool", node.input, outputs, kernel_shape=kernel, strides=window.stride, **attributes)  # type: ignore[arg-type]


def _skeleton(graph: Graph, shapes: dict[str, Sequence[int]]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=max(graph.model.ir_version, 4), opset_import=graph.model.opset_import)
    model.functions.extend(graph.model.functions)
    for node in graph.nodes:
        operator = graph.operators.get(node)
        window = operator.window if isinstance(operator, PoolOperator) else None
        model.graph.node.append(_in_floor_mode(node.origin, window) if window else node.origin)
    for name, value in graph.inputs.items():
        fixed = name in shapes and helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, shapes[name])
        model.graph.input.append(fixed or value)
    for name, tensor in graph.initializers.items():
        if name not in graph.inputs and math.prod(tensor.dims) > _LARGEST_COPIED_TENSOR:
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        elif name not in graph.inputs:
            model.graph.initializer.append(tensor)
    # The model's own sizes may be stale, so only its types are kept.
    for value in (*graph.model.graph.value_info, *graph.model.graph.output):
        if value.type.tensor_type.elem_type and value.name in graph.producers:
            model.graph.value_info.append(
                helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None)
            )
    return model


def _with_runtime_shapes(graph: Graph, model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inference stops at ONNX Runtime's own operators, such as QLinearAdd, so that is asked instead."""
    foreign = [name for node in graph.nodes if node.origin.domain.startswith("com.microsoft") for name in node.outputs]
    if not foreign or not graph.operators:
        return model
    asked = onnx.ModelProto()
    asked.CopyFrom(model)
    asked.graph.output.extend(onnx.ValueInfoProto(name=name) for name in foreign)
    known = [value for value in model.graph.value_info if value.name not in foreign]
    del asked.graph.value_info[:]
    for output in unoptimised_session(asked).get_outputs():
        element = getattr(onnx.TensorProto, output.type.removeprefix("tensor(").removesuffix(")").upper())
        known.append(helper.make_tensor_value_info(output.name, element, output.shape or None))
    del model.graph.value_info[:]
    model.graph.value_info.extend(known)
    return shape_inference.infer_shapes(model, data_prop=True)


def infer(graph: Graph, shapes: dict[str, Sequence[int]]) -> dict[str, TensorInfo]:
    for name, shape in shapes.items():
        if name not in graph.inputs:
            raise ArgumentError(f"the model has no input {name!r}; its inputs are {list(graph.inputs)}")
        check_shape(name, info_of(graph.inputs[name]), shape)
    model = _skeleton(graph, shapes)
    # What inference cannot work out is learned on the first run, and ONNX Runtime reports what is invalid.
    with contextlib.suppress(Exception):
        model = shape_inference.infer_shapes(model, data_prop=True)
    with contextlib.suppress(Exception):
        model = _with_runtime_shapes(graph, model)
    stored = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer]
    return {value.name: info_of(value) for value in (*model.graph.value_info, *model.graph.input, *stored)}
