"""Infers types and shapes with ONNX's own inference, corrected for its mistakes in pooling."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, shape_inference

from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.nesting import subgraphs
from graph_ops.frontends.onnx.sessions import Settings, inferred_by_runtime
from graph_ops.graph.dataflow import TensorInfo
from graph_ops.graph.operators import PoolOperator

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


def _in_floor_mode(node: onnx.NodeProto, axes: Sequence[AxisWindow]) -> onnx.NodeProto:
    """An equivalent node without ceil_mode, because before opset 22 inference miscounts that mode's last window."""
    attributes: dict[str, Any] = {"kernel_shape": [a.extent for a in axes], "strides": [a.stride for a in axes]}
    if axes[0].has_automatic_padding:
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        attributes["pads"] = [*(axis.begin for axis in axes), *(axis.floor_end for axis in axes)]
    outputs = [name for name in node.output if name]
    return helper.make_node("MaxPool", node.input, outputs, **attributes)


def type_only(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """The declaration without its shape, which may be stale."""
    element = value.type.tensor_type.elem_type
    return helper.make_tensor_value_info(value.name, element, None) if element else value


def _skeleton(graph: Graph, is_body: bool) -> onnx.GraphProto:
    proto = onnx.GraphProto(name="skeleton")
    for node in graph.nodes:
        operator = graph.operators.get(node)
        axes = operator.axes if isinstance(operator, PoolOperator) else ()
        proto.node.append(_in_floor_mode(node.origin, axes) if axes else node.origin)
        for copy, body in zip(subgraphs(proto.node[-1]), graph.bodies.get(node, ()), strict=False):
            copy.CopyFrom(_skeleton(body, is_body=True))
    proto.input.extend(type_only(value) if is_body else value for value in graph.inputs.values())
    for name, tensor in graph.initializers.items():
        if (
            name not in graph.inputs
            and not is_body
            and (math.prod(tensor.dims) > _LARGEST_COPIED_TENSOR or tensor.external_data)
        ):
            proto.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        elif name not in graph.inputs:
            proto.initializer.append(tensor)
    proto.output.extend(map(type_only, graph.proto.output if is_body else ()))
    typed = (*graph.proto.value_info, *(() if is_body else graph.proto.output))
    proto.value_info.extend(type_only(v) for v in typed if v.type.tensor_type.elem_type and v.name in graph.producers)
    return proto


def _tell_namesakes_apart(inputs: Sequence[onnx.ValueInfoProto]) -> None:
    """Renames repeated size symbols. ONNX Runtime lets them differ and broadcasts, so fusion must not equate them."""
    seen = set()
    for number, dim in enumerate(dim for value in inputs for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param in seen:
            dim.dim_param = f"{dim.dim_param!s} ({number})"
        seen.add(dim.dim_param)


def _with_runtime_shapes(graph: Graph, model: onnx.ModelProto) -> onnx.ModelProto:
    """Asks ONNX Runtime for the shapes of its own operators, such as QLinearAdd, which ONNX cannot infer."""
    foreign = [name for node in graph.nodes if node.origin.domain.startswith("com.microsoft") for name in node.outputs]
    if not foreign or not any(each.operators for each in graph.with_bodies()):
        return model
    known = [value for value in model.graph.value_info if value.name not in foreign]
    known += inferred_by_runtime(model, graph.model.weights, Settings(), foreign)
    del model.graph.value_info[:]
    model.graph.value_info.extend(known)
    return shape_inference.infer_shapes(model, data_prop=True)


def _record(graph: Graph, inferred: onnx.GraphProto, outer: Mapping[str, TensorInfo]) -> None:
    stored = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in inferred.initializer]
    graph.infos = {
        value.name: info_of(value) for value in (*inferred.value_info, *inferred.output, *inferred.input, *stored)
    }
    graph.infos |= {name: outer[name] for name in graph.captured if name in outer}
    for node, origin in zip(graph.nodes, inferred.node, strict=True):
        for body, proto in zip(graph.bodies.get(node, ()), subgraphs(origin), strict=False):
            _record(body, proto, graph.infos)


def infer(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    """Fills in the `infos` of the graph and its bodies. `shapes` fixes those of some inputs."""
    for name, shape in shapes.items():
        if name not in graph.inputs:
            raise ArgumentError(f"the model has no input {name!r}; its inputs are {list(graph.inputs)}")
        check_shape(name, info_of(graph.inputs[name]), shape)
        graph.inputs[name] = helper.make_tensor_value_info(name, graph.inputs[name].type.tensor_type.elem_type, shape)
    model = graph.model.around(_skeleton(graph, is_body=False))
    _tell_namesakes_apart(model.graph.input)
    # Sizes that inference cannot work out are read at run time, and ONNX Runtime reports what is invalid.
    with contextlib.suppress(Exception):
        model = shape_inference.infer_shapes(model, data_prop=True)
    with contextlib.suppress(Exception):
        model = _with_runtime_shapes(graph, model)
    _record(graph, model.graph, {})
