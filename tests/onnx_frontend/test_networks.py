"""Whole networks from PyTorch's exporters, with random weights."""

import collections
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ROOT, check_against_runtime, export, random_array, runtime_ops
from onnxruntime import quantization

import graph_ops
from graph_ops.frontends.onnx.converters import OPERATORS
from graph_ops.testing.peers import onnxruntime_runner

pytestmark = pytest.mark.slow

NETWORKS = runpy.run_path(str(ROOT / "benchmarks/networks.py"))


def exported(name, **options):
    network, x = NETWORKS["random_network"](name)
    return export(network, x, **options), {"x": x.numpy()}


@pytest.mark.parametrize(
    ("name", "dynamo", "dynamic"),
    [
        ("googlenet", False, ()),
        ("inception_v3", False, (0,)),
        ("densenet121", False, ()),
        ("squeezenet1_0", True, ()),
        ("squeezenet1_0", False, (0, 2, 3)),
        ("poolformer_s12", True, (0,)),
    ],
)
def test_networks_match_onnx_runtime(name, dynamo, dynamic):
    model, inputs = exported(name, dynamo=dynamo, dynamic_axes=dynamic)
    assert not set(runtime_ops(check_against_runtime(model, inputs))) & {*OPERATORS, "ReduceMean"}
    check_against_runtime(model, inputs, placement="fastest")


def test_a_float16_network():
    network, x = NETWORKS["random_network"]("resnet18")
    program = check_against_runtime(export(network.half(), x.half()), {"x": x.half().numpy()})
    assert [program.graph.info(step.inputs[0]).dtype for step in program.steps] == ["float16"] * 2


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_a_quantised_network_keeps_its_convolutions_quantised(activations, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": random_array((1, 3, 224, 224))}])

        def get_next(self):
            return next(self.left, None)

    model, inputs = exported("googlenet")
    onnx.save(model, tmp_path / "float.onnx")
    types = {"activation_type": quantization.QuantType[activations], "reduce_range": True}
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Samples(), **types)
    model = onnx.load(tmp_path / "int8.onnx")
    (expected,) = onnxruntime_runner(model, 1)(inputs)

    (result,) = (compiled := graph_ops.compile_onnx(model, "cpu")).run(inputs)
    np.testing.assert_allclose(result, expected, atol=1.01 * np.diff(np.unique(expected)).min())
    ops = collections.Counter(op for _, op in compiled._runner.nodes)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "alone.onnx")
    onnxruntime.InferenceSession(tmp_path / "int8.onnx", options)
    alone = collections.Counter(node.op_type for node in onnx.load(tmp_path / "alone.onnx").graph.node)
    assert (ops["QLinearConv"], ops["Conv"]) == (alone["QLinearConv"], alone["Conv"]) != (0, 57)
    assert not [op for op in ops if op.endswith("Pool")]
