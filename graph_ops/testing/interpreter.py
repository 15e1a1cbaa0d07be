"""Runs a model a node at a time: pooling in plain NumPy, and the rest in unoptimised ONNX Runtime.

It shares nothing with the ONNX frontend, so that it can judge it.
"""

from __future__ import annotations

import ctypes
import graphlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from graph_ops.errors import ArgumentError, one_line
from graph_ops.testing import reference

POOLS = (
    "MaxPool",
    "AveragePool",
    "LpPool",
    "MaxUnpool",
    "MaxRoiPool",
    "RoiAlign",
    "LRN",
    "GlobalMaxPool",
    "GlobalAveragePool",
    "GlobalLpPool",
)
# Given a node, a function that runs it, and its inputs by name. It gives the node's outputs.
Hook = Callable[[onnx.NodeProto, Callable[[Mapping[str, Any]], list[Any]], dict[str, Any]], list[Any]]


def _graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _mentioned(node: onnx.NodeProto) -> list[str]:
    inner = [name for graph in _graphs(node) for child in graph.node for name in _mentioned(child)]
    return [name for name in dict.fromkeys([*node.input, *inner]) if name]


def _bound(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Puts a call's attributes in the place of references to them."""
    for attribute in list(node.attribute):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            node.attribute.remove(attribute)
    for child in (child for graph in _graphs(node) for child in graph.node):
        _bound(child, given)


def _to_runtime(value: Any) -> Any:
    """Types that NumPy lacks go as their bytes."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin == 1 or value.dtype.kind in "OU":
        return value
    tensor = numpy_helper.from_array(value)
    result = onnxruntime.OrtValue.ortvalue_from_shape_and_type(value.shape, tensor.data_type)
    ctypes.memmove(result.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return result


def _from_runtime(value: Any) -> Any:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)


def pooling_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def opset_of(imports: Sequence[Any]) -> int:
    return max((int(entry.version) for entry in imports if entry.domain in ("", "ai.onnx")), default=1)


def is_pool(node: onnx.NodeProto) -> bool:
    return node.op_type in POOLS and node.domain in ("", "ai.onnx")


class Interpreter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._sessions = model, dict[bytes, Any]()
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for sparse in model.graph.sparse_initializer:
            values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
            dense = self._stored[sparse.values.name] = np.zeros(tuple(sparse.dims), values.dtype)
            (dense if indices.ndim > 1 else dense.reshape(-1))[tuple(indices.T) if indices.ndim > 1 else indices] = (
                values
            )

    def _in_runtime(self, node: onnx.NodeProto, opsets: Sequence[Any], inputs: Mapping[str, Any]) -> list[Any]:
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [_declared(*item) for item in inputs.items()], outputs)
        model = helper.make_model(graph, opset_imports=opsets or [helper.make_opsetid("", 1)], ir_version=10)
        model.functions.extend(self._model.functions if any(_graphs(node)) else [])
        key = model.SerializeToString()
        if key not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            self._sessions[key] = onnxruntime.InferenceSession(key, options, ["CPUExecutionProvider"])
        session, feeds = self._sessions[key], {name: _to_runtime(value) for name, value in inputs.items()}
        if not any(
            word in output.type
            for output in session.get_outputs()
            for word in ("float8", "bfloat", "int4", "float4", "int2")
        ):
            return list(session.run(None, feeds))
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        feeds = {name: wrap(value) if isinstance(value, np.ndarray) else value for name, value in feeds.items()}
        return list(map(_from_runtime, session.run_with_ort_values(None, feeds)))

    def _call(
        self, node: onnx.NodeProto, function: onnx.FunctionProto, values: Mapping[str, Any], hook: Hook
    ) -> list[Any]:
        body = onnx.FunctionProto()
        body.CopyFrom(function)
        for child in body.node:
            _bound(child, {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)})
        inner = {formal: values[name] for formal, name in zip(body.input, node.input, strict=False) if name}
        for child in body.node:
            child.input[:] = ["" if name in body.input and name not in inner else name for name in child.input]
        wanted = [formal for formal, name in zip(body.output, node.output, strict=False) if name]
        return self._run(body.node, body.opset_import, inner, wanted, hook)

    def _run(
        self, nodes: Sequence[onnx.NodeProto], opsets: Any, values: dict[str, Any], wanted: Sequence[str], hook: Hook
    ) -> list[Any]:
        makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
        needs, waiting = dict[int, set[int]](), [makers[name] for name in wanted if name in makers]
        while waiting:
            if (number := waiting.pop()) not in needs:
                needs[number] = {makers[name] for name in _mentioned(nodes[number]) if name in makers}
                waiting += needs[number]
        for node in map(nodes.__getitem__, graphlib.TopologicalSorter(needs).static_order()):

            def run(inputs: Mapping[str, Any], node: onnx.NodeProto = node) -> list[Any]:
                if not is_pool(node):
                    return self._in_runtime(node, opsets, inputs)
                given = [inputs[name] for name in node.input if name]
                return reference.run_node(node.op_type, pooling_attributes(node), given, opset_of(opsets))

            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                results = self._call(node, function, values, hook)
            else:
                results = hook(node, run, {name: values[name] for name in _mentioned(node) if name in values})
            values.update(zip(filter(None, node.output), results, strict=False))
        return [values[name] for name in wanted]

    def run(self, inputs: Mapping[str, Any], hook: Hook = lambda node, run, inputs: run(inputs)) -> list[Any]:
        graph = self._model.graph
        try:
            wanted = [value.name for value in graph.output]
            return self._run(graph.node, self._model.opset_import, {**self._stored, **inputs}, wanted, hook)
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise ArgumentError(f"the reference cannot run the model: {one_line(error)}") from error
