"""A traced or exported program means what the call meant, or we refuse it. `tests/differential` draws other cases."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import as_module, export, parse
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import graph_ops
from graph_ops import rolling
from graph_ops.frontends.pytorch import reducers

pytestmark = pytest.mark.slow


def in_onnx_runtime(function, example, x, dynamo):
    model = export(as_module(function), example, dynamo, range(2, example.dim()))
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})[0]


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


TRANSFORMS = {
    "torch.jit.trace": lambda function, x: torch.jit.trace(as_module(function), (x,)),
    "torch.export": lambda function, x: torch.export.export(as_module(function), (x,)),
    "torch.export, which": lambda function, x: make_fx(lambda x: function(x))(x),
    "ONNX export": lambda function, x: export(as_module(function), x),
    "ONNX export, which": lambda function, x: export(as_module(function), x, True),
    "torch.func": lambda function, x: torch.vmap(lambda x: function(x))(x[None]),
    "torch.func, which": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "forward-mode": with_a_tangent,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_call_that_bypasses_the_operator_is_refused(transform):
    model = graph_ops.compile_onnx(parse("g (float[1, 1, 4] x) => (y) { y = GlobalMaxPool(x) }"))
    calls = {
        "an ONNX model": lambda x: model.run({"x": x})[0],
        "out=": lambda x: rolling(x, "max", 3, out=torch.empty_like(x)),
    }
    for name, call in calls.items():
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(Exception, match=f"{name} cannot be used under {transform}"),
        ):
            TRANSFORMS[transform](call, torch.ones(1, 1, 4))


SIZED = {
    "a border": lambda x: rolling(x, "sum", 3, axes=2, mode="reflect"),
    "a ragged block": lambda x: graph_ops.coarsen(x, "sum", 4, axes=2),
    "a trimmed block": lambda x: graph_ops.coarsen(x, "max", 4, axes=2, boundary="trim"),
    "ceil mode": lambda x: graph_ops.pool(x, "sum", 3, 2, 1, ceil_mode=True),
    "ceil mode that counts its padding": lambda x: graph_ops.avg_pool1d(x, 3, 2, (2, 1), True),
    "same": lambda x: graph_ops.max_pool1d(x, 3, 2, "same"),
    "same, with gaps": lambda x: graph_ops.avg_pool1d(x, 2, 4, "same"),
    "bins": lambda x: graph_ops.pool(x, "sum", output_size=2),
    "a layer's bins": lambda x: graph_ops.adaptive_avg_pool1d(x, 2),
    "uneven bins": lambda x: graph_ops.adaptive_max_pool1d(x, 3),
    "a norm of float64": lambda x: graph_ops.lp_pool1d(x.double(), 3, 2, ceil_mode=True),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", SIZED)
def test_an_exported_model_takes_its_sizes_from_the_input(name, dynamo):
    model = export(as_module(lambda x: SIZED[name](x.relu())), torch.ones(1, 1, 4), dynamo, [2])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for x in (torch.arange(float(length))[None, None] for length in (1, 2, 3, 4, 5, 6, 7, 13)):
        np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], SIZED[name](x), 1e-6, strict=True)


@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_values(dynamo):
    def run(function, x):
        return in_onnx_runtime(function, x[None, None, :4], x[None, None], dynamo).ravel().tolist()

    assert run(SIZED["a border"], torch.arange(6.0)) == [1, 3, 6, 9, 12, 14]
    for dtype, lowest in ((torch.int8, -128), (torch.uint8, 0), (torch.int32, -(2**31)), (torch.int64, -(2**63))):
        x = torch.tensor([1, lowest, 5, 7], dtype=dtype)
        assert run(lambda x: rolling(x, "min", 3, axes=2), x) == [lowest, lowest, lowest, 5]
    assert run(lambda x: rolling(x, "max", 3, axes=2), torch.tensor([2**31 - 1, 0, 5, 7]).int()) == [2**31 - 1] * 2 + [
        7,
        7,
    ]
    assert run(lambda x: rolling(x, "mean", footprint=[1, 0, 1], axes=2), torch.tensor([1, 2, np.nan, 4, 5]))[2] == 3


class Sharpened(graph_ops.Reducer, torch.nn.Module):
    def __init__(self, sharpened):
        super().__init__()
        self.sharpened = sharpened
        self.raw = torch.nn.Parameter(torch.tensor(0.5))

    def identity(self, dtype):
        return 0

    def map(self, x):
        return graph_ops.scalar.exp(self.sharpened(x, self.raw))

    def combine(self, earlier, later):
        return earlier + later


@pytest.mark.parametrize(
    "sharpened",
    [
        lambda x, raw: x * raw.exp(),
        lambda x, raw: torch.nn.functional.softplus(raw) * x,
        lambda x, raw: (x + 1) ** (1 + raw).clamp(min=1) / torch.maximum(raw, raw.abs() * 2),
    ],
)
def test_a_reducer_that_calls_pytorch_on_a_parameter_compiles_whole(sharpened):
    torch.compiler.reset()
    reducer, x = Sharpened(sharpened), torch.rand(1, 2, 6)
    compiled = torch.compile(lambda x: graph_ops.pool(x, reducer, 2), fullgraph=True, backend="aot_eager")
    results = compiled(x), 2 * torch.nn.functional.avg_pool1d(sharpened(x, reducer.raw).exp(), 2)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), reducer.raw) for y in results))


def test_an_old_pytorch_breaks_its_graph_at_a_reducer_and_says_which_one_would_not(monkeypatch):
    monkeypatch.setattr(reducers, "_DYNAMO_FOLLOWS_REDUCERS", False)
    reducer, x = Sharpened(lambda x, raw: x * raw), torch.rand(1, 2, 6)

    def function(x):
        return graph_ops.pool(x.sin(), reducer, 2) + 1

    with pytest.raises(Exception, match=r"needs PyTorch 2\.12\.1 or later"):
        torch.compile(function, fullgraph=True, backend="eager")(x)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend="eager")(x), function(x))
