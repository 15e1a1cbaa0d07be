"""ONNX's own cases, and the one-node cases in tests/data."""

import json
import unittest

import numpy as np
import onnx.backend.test
import pytest
from helpers import DISPUTED_CASE, ROOT, assert_same, backend_cases, random_array
from onnx import helper

import graph_ops
from graph_ops import onnx_backend
from graph_ops.testing.models import feeds, node_model

CASES = json.loads((ROOT / "tests/data/cases.json").read_text())


@pytest.mark.slow
def test_onnx_backend_runner(target):
    backend = type("Backend", (onnx_backend.Backend,), {"target": target})
    tests = onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(tests(f"{name}_cpu") for name in backend_cases()).run(result)
    assert (result.errors, result.skipped) == ([], [])
    assert result.testsRun > 50
    assert [test.id().rpartition(".")[2] for test, _ in result.failures] == [f"{DISPUTED_CASE}_cpu"]


@pytest.mark.slow
@pytest.mark.skipif("average" not in DISPUTED_CASE, reason="this onnx agrees with us")
def test_the_disputed_case_is_a_fixed_divisor():
    case = backend_cases()[DISPUTED_CASE]
    (x,), (y,) = case.data_sets[0]
    given = {a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute}
    window = {"stride": given["strides"], "dilation": given["dilations"], "ceil_mode": True}
    result = graph_ops.avg_pool3d(
        x, given["kernel_shape"], divisor_override=int(np.prod(given["kernel_shape"])), **window
    )
    np.testing.assert_allclose(result, y, rtol=case.rtol, atol=case.atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_corner_cases(case, target):
    def array(values, shape):
        return np.array([float(value) for value in values]).astype(case["dtype"]).reshape(shape)

    x, expected = array(case["input"], case["shape"]), [array(case["output"], case["output_shape"])]
    expected += [np.int64(case["indices"]).reshape(case["output_shape"])] if case["n_outputs"] > 1 else []
    model = node_model(case["op"], case["attrs"], [x], case["n_outputs"], case["opset"])
    assert_same(graph_ops.compile_onnx(model, target).run(feeds([x])), expected)


def test_run_node():
    x = random_array((1, 2, 5))
    (y,) = onnx_backend.run_node(helper.make_node("GlobalLpPool", ["x"], ["y"], p=1.5), [x], opset_version=1)
    assert_same(y, np.linalg.norm(x, 1.5, axis=2, keepdims=True))
