"""Gradients through footprints and weights, and those windows under PyTorch's transforms."""

import io

import numpy as np
import pytest
import torch
from helpers import as_module, seeds
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from windows_by_numpy import MODES

import graph_ops
import graph_ops.nn
from graph_ops import memo, rolling, scalar

CROSS = ((0, 1, 0), (1, 1, 1), (0, 1, 0))


def tensor(*shape, seed=0, offset=0.0):
    return (torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(seed)) + offset).requires_grad_()


class SoftDilation(graph_ops.Reducer):
    """Neither its weights nor its state are sums."""

    commutative = True

    def identity(self, dtype):
        return -np.inf

    def map(self, x, weight=0.0):
        return x + weight

    def combine(self, earlier, later):
        return scalar.log(scalar.exp(earlier) + scalar.exp(later))


class WeightedPower(graph_ops.Reducer):
    def __init__(self, p):
        self.p = p

    def identity(self, dtype):
        return 0, 0

    def map(self, x, weight):
        return weight * x**self.p, weight

    def combine(self, earlier, later):
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state, count):
        return (state[0] / state[1]) ** (1 / self.p)


@pytest.mark.by_turns("target")
@pytest.mark.parametrize("seed", seeds(20))
def test_gradients_of_inputs_and_weights(seed, target):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    how = ["sum", "mean", "std", "max", SoftDilation()][seed % 5]
    shape, kernel = (*random.integers(3, 7, rank).tolist(), *[2] * (seed % 4 == 0)), random.integers(1, 5, rank)
    kernel[-1] = max(kernel[-1], 3)
    options = {
        "axes": range(rank),
        "mode": random.choice(MODES, rank).tolist(),
        "step": random.integers(1, 4, rank),
        "cval": 0.5,
    }
    options |= {"origin": [random.integers(-(k // 2), (k - 1) // 2 + 1) for k in kernel], "target": target}
    x, kind = (
        tensor(*shape, seed=seed),
        "footprint" if how == "max" else random.choice(["footprint", "full", "separable"]),
    )
    if kind == "footprint":
        footprint = random.random(kernel) < 0.7
        footprint[tuple(k // 2 + origin for k, origin in zip(kernel, options["origin"], strict=True))] = True
        assert gradcheck(lambda x: rolling(x, how, footprint=footprint, **options), [x], fast_mode=True)
        return
    weights = (
        [tensor(*kernel, offset=0.5)] if kind == "full" else [tensor(k, seed=k, offset=0.5) for k in kernel.tolist()]
    )
    assert gradcheck(
        lambda x, *w: rolling(x, how, weights=w[0] if kind == "full" else w, **options), [x, *weights], fast_mode=True
    )


@pytest.mark.slow
def test_higher_derivatives_with_a_parameter_and_weights():
    def pooled(x, p, rows, columns):
        return graph_ops.pool(x, WeightedPower(p), weights=(rows, columns), stride=(1, 2), padding=1)

    given = tensor(1, 2, 4, 5, offset=0.5), tensor(2, offset=1.5), tensor(2, offset=0.5), tensor(3, offset=0.5)
    assert gradcheck(pooled, given, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(pooled, given, fast_mode=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pool_with_weights_is_a_depthwise_convolution(layout, target):
    x, weights = (
        torch.randn(2, 5, 70, 90).to(memory_format=layout).requires_grad_(),
        torch.randn(3, 4, requires_grad=True),
    )
    ours = graph_ops.pool(x, "sum", weights=weights, stride=2, padding=1, dilation=(2, 1), target=target)
    theirs = functional.conv2d(x.double(), weights.double().expand(5, 1, 3, 4), None, 2, 1, (2, 1), 5).float()
    found, expected = ((y, *torch.autograd.grad(y, (x, weights), theirs.detach())) for y in (ours, theirs))
    assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "stride", "shape"),
    [(3, 2, (2, 4, 9, 12)), (4, 2, (2, 70, 8, 7)), (5, 1, (1, 3, 6, 40)), (2, 3, (1, 3, 9, 9))],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_blur_pool_is_timms(size, stride, shape, layout):
    from timm.layers import BlurPool2d

    x = torch.randn(shape).to(memory_format=layout).requires_grad_()
    ours, theirs = (kind(shape[1], size, stride) for kind in (graph_ops.nn.BlurPool2d, BlurPool2d))
    assert_close(*((y := layer(x), *torch.autograd.grad(y.sin().sum(), x)) for layer in (ours, theirs)))
    assert ours(x).stride() == theirs(x).stride()
    assert ours.state_dict() == theirs.state_dict()


def test_blur_pool_checks_its_arguments():
    with pytest.raises(ValueError, match="filt_size is"):
        graph_ops.nn.BlurPool2d(3, 1)
    with pytest.raises(ValueError, match="channels is 3"):
        graph_ops.nn.BlurPool2d(3)(torch.ones(1, 4, 8, 8))


FOOTPRINT, LINE = np.array(CROSS, bool), graph_ops.gaussian(1)
CAPTURED = {
    "tuples": lambda x: rolling(x, "max", footprint=CROSS, axes=(3, 2)),
    "array": lambda x: rolling(x, "mean", footprint=FOOTPRINT, axes=(2, 3), step=2),
    "gaussian": lambda x: rolling(x, "mean", weights=(LINE, LINE), axes=(2, 3), mode="reflect"),
    "learned": lambda x: graph_ops.pool(x, "sum", weights=x[0, 0, :2, :3]),
    "blur pool": graph_ops.nn.BlurPool2d(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CAPTURED)
def test_captured_programs(name):
    x, module = torch.randn(2, 2, 9, 10, requires_grad=True), CAPTURED[name]
    module = module if isinstance(module, torch.nn.Module) else as_module(module)
    torch.compiler.reset()
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    captured = [torch.compile(module, fullgraph=True, backend="aot_eager"), torch.export.load(file).module()]
    captured += [torch.jit.trace(module, x), torch.fx.symbolic_trace(module)] if name != "learned" else []
    for run in captured:
        assert_close(*((y := own(x), *torch.autograd.grad(y.sin().sum(), x)) for own in (run, module)))
    assert_close(torch.func.vmap(module)(torch.stack([x, 2 * x]))[1], module(2 * x))


@pytest.mark.slow
def test_a_compiled_footprint_is_never_stale():
    compiled = torch.compile(lambda x, taps: rolling(x, "sum", footprint=taps), fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(3, 3), FOOTPRINT)[1, 1] == 5
    with pytest.raises(RuntimeError, match="footprint changed"):
        compiled(torch.ones(3, 3), ~FOOTPRINT)


def test_the_gradient_of_padded_weights_is_the_same_at_run_time_sizes(fresh_kernels):
    weights, images = torch.randn(3, 4, requires_grad=True), torch.randn(2, 3, 40, 50)

    def gradient(x, pool=lambda x: graph_ops.pool(x, "sum", weights=weights, stride=2, padding=1)):
        return torch.autograd.grad(pool(x).sum(), weights)[0]

    first, smaller = gradient(images), images[..., 3:, 5:].contiguous()
    expected = gradient(smaller, lambda x: functional.conv2d(x, weights.expand(3, 1, 3, 4), None, 2, 1, 1, 3))
    assert_close(gradient(smaller), expected, rtol=1e-5, atol=1e-4)
    memo.forget()
    gradient(images[..., 1:].contiguous())
    assert_close(gradient(images), first, rtol=0, atol=0)
