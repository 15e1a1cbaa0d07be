"""Every float32 sum is within 1e-5 of the exact one. Equal terms are the worst case: their roundings lean one way."""

import numpy as np
import pytest
import torch
from helpers import parse, run_kernel
from layers import Layer

import graph_ops

VALUE = np.float32(0.7)
LONG = {
    "global": Layer("avg", (1, 2, 540, 960), (1, 1), None),
    "global, channels last": Layer("avg", (1, 540, 960, 3), (1, 1), None, channels_last=True),
    "tall bins": Layer("avg", (1, 1, 60_001, 5), (2, 5), None),
    "wide bins": Layer("avg", (1, 1, 2, 400_001), (2, 3), None),
    "tall windows": Layer("avg", (1, 1, 60_000, 5), (25_000, 1), (25_000, 1)),
    "wide windows": Layer("avg", (1, 1, 400_000), (150_000,), 150_000),
    "dilated": Layer("avg", (1, 1, 100_000), (20_000,), 30_000, 0, 2),
    "scanned": Layer("avg", (1, 1, 3500, 20), (3000, 2)),
    "a long axis": Layer("avg", (1, 1, 200_000), (190_000,)),
}


def assert_level(result, value=VALUE):
    np.testing.assert_allclose(result, np.full(np.shape(result), value, np.float64), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fixed", "any size", "general"])
@pytest.mark.parametrize("name", LONG)
def test_every_rule(name, way, target):
    layer = LONG[name]
    if way == "general" and name in ("scanned", "a long axis"):  # one output is enough
        layer = Layer("avg", (1, 1, *layer.size), layer.size, 2, int(name != "scanned"))
    problem, rule = layer.problem(layer.shape, "float32"), "general" if way == "general" else None
    assert_level(run_kernel(problem, [np.full(layer.shape, VALUE)], target, rule, way == "any size")[0][0])


@pytest.mark.parametrize("size", [(1080, 1920), (2160, 3840)])
def test_the_mean_of_a_photograph(size):
    x = np.full((1, *size, 3), VALUE)
    assert_level(graph_ops.adaptive_avg_pool2d(x, 1, channels_last=True))
    model = parse("""g (float[1, H, W, 3] x) => (y) { a = Transpose<perm = [0, 3, 1, 2]>(x)  b = GlobalAveragePool(a)
        y = Transpose<perm = [0, 2, 3, 1]>(b) }""")
    assert_level(graph_ops.compile_onnx(model, "cpu").run({"x": x})[0])


def test_gradients_that_gather_many_windows(target):
    x = torch.zeros(1, 1, 1, requires_grad=True)
    for function, exact in ((graph_ops.adaptive_max_pool1d, 200_000), (graph_ops.adaptive_avg_pool1d, 200_000)):
        y = function(x, exact, target=target)
        assert_level(torch.autograd.grad(y, x, torch.full(y.shape, VALUE))[0].numpy(), exact * float(VALUE))
