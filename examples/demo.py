"""Builds a small model, compiles it, checks it, and times it beside ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import graph_ops
from graph_ops.bench.timing import time_interleaved

nodes = [
    helper.make_node("MaxPool", ["x"], ["peaks"], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    helper.make_node("AveragePool", ["peaks"], ["y"], kernel_shape=[5, 5], pads=[2, 2, 2, 2]),
]
x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 64, 112, 112])
y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 64, 56, 56])
graph = helper.make_graph(nodes, "demo", [x], [y])
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
inputs = {"x": np.random.default_rng(0).standard_normal((1, 64, 112, 112), np.float32)}

compiled = graph_ops.compile_onnx(model, target="cpu")
session = onnxruntime.InferenceSession(model.SerializeToString())
np.testing.assert_allclose(compiled.run(inputs)[0], session.run(None, inputs)[0], rtol=1e-5, atol=1e-6)
print("graph_ops matches ONNX Runtime")

calls = {"graph_ops": lambda: compiled.run(inputs), "ONNX Runtime": lambda: session.run(None, inputs)}
for engine, seconds in time_interleaved(calls).items():
    print(f"{engine:>12}: {seconds * 1e6:.0f} us")
