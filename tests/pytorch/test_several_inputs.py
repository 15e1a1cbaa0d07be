"""Several inputs and results train, and so do states that are neither sums nor extremes."""

import math

import pytest
import torch
import user_reducers as own
from helpers import random_array
from torch.nn import functional
from torch.testing import assert_close

import graph_ops
from graph_ops import compiler, scalar
from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.gradients.structure import groups_of
from graph_ops.definitions.problems import reducer_of
from graph_ops.definitions.reducers.user import recorded
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.windows import AxisWindow, layer_window

slow = pytest.mark.slow


def tensor(*shape, seed=0, dtype="float64"):
    return torch.from_numpy(random_array(shape, dtype, seed)).requires_grad_()


class SoftmaxDenominator(own.StableLogSumExp):
    """Unlike a log-sum-exp, it changes when only the maximum does."""

    def finish(self, state, count):
        return state[1] * state[0]

    def expected(self, x):
        peak = x.max(-1, keepdim=True).values
        return ((x - peak).exp() * peak).sum(-1)


class Branching(own.StableLogSumExp):
    """A soft minimum with one exponential in `combine`, and a parameter in it."""

    def __init__(self, p):
        self.p = p

    def identity(self, dtype):
        return math.inf, 0

    def combine(self, earlier, later):
        is_later, factor = later[0] <= earlier[0], scalar.exp(-abs(earlier[0] - later[0]) * self.p)
        moved = scalar.where(is_later, earlier[1] * factor + later[1], earlier[1] + later[1] * factor)
        return scalar.where(is_later, later[0], earlier[0]), moved

    def finish(self, state, count):
        return state[0] - scalar.log(state[1]) / self.p

    def expected(self, x):
        return -(-x * self.p).logsumexp(-1) / self.p


class Entropy(own.StableLogSumExp):
    """Its rescaling mixes the two sums."""

    def identity(self, dtype):
        return -math.inf, 0, 0

    def map(self, x):
        return x, 1, 0

    def combine(self, earlier, later):
        peak = scalar.maximum(earlier[0], later[0])
        moved = [
            (scalar.exp(m - peak) * s, scalar.exp(m - peak) * (t + (m - peak) * s)) for m, s, t in (earlier, later)
        ]
        return peak, moved[0][0] + moved[1][0], moved[0][1] + moved[1][1]

    def finish(self, state, count):
        return scalar.log(state[1]) - state[2] / state[1]

    def expected(self, x):
        return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


class Attention(own.StableSoftPool):
    def map(self, x, logit):
        return logit, x, 1

    def expected(self, x, logit):
        return (x * logit.softmax(-1)).sum(-1)


class ValueAtPeak(graph_ops.Reducer):
    def identity(self, dtype):
        return -math.inf, 0

    def map(self, x, key):
        return key, x * x

    def combine(self, earlier, later):
        return tuple(scalar.where(later[0] > earlier[0], b, a) for a, b in zip(earlier, later, strict=True))

    def finish(self, state, count):
        return state[0] + state[1]

    def expected(self, x, key):
        return (key + x * x).gather(-1, key.argmax(-1, keepdim=True))[..., 0]


class MeanAndPeak(own.StableLogSumExp):
    def identity(self, dtype):
        return -math.inf, 0, 0

    def map(self, x):
        return x, 1, x

    def combine(self, earlier, later):
        return *super().combine(earlier[:2], later[:2]), earlier[2] + later[2]

    def finish(self, state, count):
        return state[2] / count, state[0], state[0] + scalar.log(state[1])

    def expected(self, x):
        return x.mean(-1), x.max(-1).values, x.logsumexp(-1)


class TwoProducts(own.Product):
    def map(self, x, y):
        return x + y

    def finish(self, state, count):
        return state, state * state

    def expected(self, x, y):
        return (x + y).prod(-1), (x + y).prod(-1) ** 2


# Each reducer, its number of inputs, and the kinds of its state's groups.
REDUCERS = {
    "masked mean": (own.MaskedMean(), 2, {"sum"}),
    "local importance": (own.LocalImportance(), 2, {"sum"}),
    "stable SoftPool": (own.StableSoftPool(), 1, {"rescaled"}),
    "stable log-sum-exp": (own.StableLogSumExp(), 1, {"rescaled"}),
    "top three": (own.TopThreeMean(), 1, {"selection"}),
    "denominator": (SoftmaxDenominator(), 1, {"rescaled"}),
    "branching": (Branching(torch.tensor(1.5, dtype=torch.float64)), 1, {"rescaled"}),
    "entropy": (Entropy(), 1, {"rescaled"}),
    "attention": (Attention(), 2, {"rescaled"}),
    "value at peak": (ValueAtPeak(), 2, {"selection"}),
    "mean and peak": (MeanAndPeak(), 1, {"rescaled", "sum"}),
    "two products": (TwoProducts(), 2, {"other"}),
}
WINDOWS = {
    "strided": ({"kernel_size": 3, "stride": 2}, lambda x: x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)),
    "global": ({"output_size": 1}, lambda x: x.flatten(2)[:, :, None, None]),
    "wide": ({"kernel_size": (4, 6), "stride": 1}, lambda x: x.unfold(2, 4, 1).unfold(3, 6, 1).flatten(-2)),
}
CASES = [
    pytest.param(name, window, marks=[slow] * ((number, turn) not in ((2, 0), (4, 0))))
    for number, name in enumerate(REDUCERS)
    for turn, window in enumerate(WINDOWS)
    if (turn < 2 if number < 5 else turn == number % 3)
]


def inputs_of(name):
    second = tensor(2, 1, 8, 9, seed=1).detach().abs().requires_grad_()
    return (tensor(2, 3, 8, 9), second)[: REDUCERS[name][1]]


def gradients(results, inputs):
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((y * tensor(*y.shape, seed=number).detach()).sum() for number, y in enumerate(results))
    return torch.autograd.grad(loss, inputs)


@pytest.mark.parametrize(("name", "window"), CASES)
def test_values_and_gradients(name, window, target):
    reducer, (arguments, taps_of), inputs = REDUCERS[name][0], WINDOWS[window], inputs_of(name)

    def ours(*inputs):
        return graph_ops.pool(inputs, reducer, **arguments, target=target)

    expected = reducer.expected(*(taps_of(x.expand_as(inputs[0])) for x in inputs))
    assert_close(ours(*inputs), expected)
    assert_close(gradients(ours(*inputs), inputs), gradients(expected, inputs))
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize("name", REDUCERS)
def test_the_kind_of_each_state_is_found(name):
    reducer, count, kinds = REDUCERS[name]
    reduction = Reduction("", recorded(reducer, *["float32"] * count)[0], other_dtypes=("float32",) * (count - 1))
    traced = reducer_of(Request(layer_window([AxisWindow(3)]), reduction._replace(skipna=True)), "float32")
    parts = len(reducer.identity("float32")) if name != "two products" else 1
    assert {group.kind for group in groups_of(traced) if group.parts[0] < parts} == kinds


@slow
@pytest.mark.parametrize(("target", "variant"), [("cpu", "avx2"), ("cuda", "sm_90")])
@pytest.mark.parametrize("reducer", [own.StableSoftPool(), own.TopThreeMean()])
def test_they_stay_on_the_fast_rules(reducer, target, variant):
    window, reduction = layer_window([AxisWindow(3, 2, 1, 1, 1)] * 2), Reduction("", recorded(reducer, "float32")[0])
    passes = backward_of(Request(window, reduction, gradient=Gradient((True,), "int32")), (8, 64, 56, 56), ["float32"])
    for problem in (passes.forward, *(kernel.problem for kernel in passes.kernels)):
        assert "general" not in compiler.generate(problem.spec, target, variant)[1]["rules"]


@slow
def test_ties_infinities_and_huge_values(target):
    def gradient(reducer, values):
        x = torch.tensor([values], requires_grad=True)
        return torch.autograd.grad(graph_ops.pool(x, reducer, [5], target=target), x)[0][0]

    values = [3e4, -math.inf, 3e4, 1.0, -3e38]
    for reducer in (own.StableLogSumExp(), own.Tempered(1.0)):
        assert_close(gradient(reducer, values), torch.tensor([0.5, 0, 0.5, 0, 0]))
    assert_close(gradient(own.TopThreeMean(), [0.0, 1, 0, 0, 0]), torch.tensor([1.0, 1, 1, 0, 0]) / 3)
    assert_close(gradient(SoftmaxDenominator(), [2.0, 2, 2, -99, -99]), torch.tensor([-1.0, 2, 2, 0, 0]))


@slow
@pytest.mark.parametrize("name", ["stable SoftPool", "top three", "two products", "mean and peak"])
@pytest.mark.parametrize("options", [{"mode": "reflect", "size": 3}, {"footprint": [[1, 1, 1], [1, 1, 0], [1, 1, 1]]}])
@pytest.mark.by_turns("options")
def test_with_borders_footprints_and_where(name, options):
    inputs, counts = inputs_of(name), torch.arange(72).reshape(8, 9) % 11 != 10

    def ours(*inputs):
        return graph_ops.rolling(inputs, REDUCERS[name][0], axes=(2, 3), where=counts, min_count=3, fill=0, **options)

    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True)


def ssim(x, y, **options):
    return graph_ops.pool((x, y), own.Ssim(), stride=1, weights=(graph_ops.gaussian(0.5),) * 2, **options)


@slow
def test_ssim(target):
    x, y = (tensor(2, 1, 8, 9, seed=seed).detach().sigmoid().requires_grad_() for seed in (0, 1))
    line = torch.tensor(graph_ops.gaussian(0.5))
    means = [functional.conv2d(each, line.outer(line)[None, None]) for each in (x, y, x * x + y * y, x * y)]
    assert_close(ssim(x, y, target=target), own.Ssim().finish(means, None))
    assert torch.autograd.gradcheck(lambda x, y: ssim(x, y, target=target), (x, y), fast_mode=True)


@slow
@pytest.mark.parametrize("how", ["cov", "corr", "weighted_mean"])
def test_built_in_statistics_of_two_inputs(how, target):
    x, y = tensor(3, 20), (tensor(20, seed=1).detach().abs() + 1).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, y: graph_ops.coarsen((x, y), how, 5, axes=1, target=target), (x, y), fast_mode=True
    )


@slow
@pytest.mark.parametrize("name", ["attention", "two products"])
def test_transforms_and_second_derivatives(name):
    reducer, inputs = REDUCERS[name][0], inputs_of(name)

    def ours(*inputs):
        return graph_ops.pool(inputs, reducer, (2, 2))

    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)
    assert_close(torch.vmap(ours)(*inputs), ours(*inputs))


@slow
@pytest.mark.parametrize("name", [*list(REDUCERS)[:5], "mean and peak", "ssim", "where"])
def test_under_torch_compile(name):
    weights, inputs = (torch.tensor(graph_ops.gaussian(0.5)),) * 2, inputs_of(name if name in REDUCERS else "attention")
    reducer = REDUCERS[name][0] if name in REDUCERS else own.Ssim()

    def ours(*inputs):
        if name == "where":
            return graph_ops.rolling(inputs, "cov", 3, axes=-1, where=inputs[1] > 0.1, fill=0.5)
        return graph_ops.pool(
            inputs, reducer, stride=2, **{"weights": weights} if name == "ssim" else {"kernel_size": 3}
        )

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs)
    assert_close(compiled, ours(*inputs))
    assert_close(gradients(compiled, inputs), gradients(ours(*inputs), inputs))


@slow
@pytest.mark.parametrize("shape", [(4, 1, 40, 44), (6, 1, 1), (4, 6, 1, 44), (4, 1, 40, 1), ()])
@pytest.mark.parametrize("window", ["strided", "global", "channels last"])
@pytest.mark.by_turns("target", "window")
def test_a_large_broadcast_input(shape, window, target):
    x, logit = tensor(4, 6, 40, 44), tensor(*shape or [1], seed=1).detach().reshape(shape).requires_grad_()
    arguments, taps_of = WINDOWS.get(window, WINDOWS["strided"])
    stored = x.contiguous(memory_format=torch.channels_last) if window not in WINDOWS else x
    ours = graph_ops.pool((stored, logit), own.LocalImportance(), **arguments, target=target)
    expected = own.LocalImportance().expected(taps_of(x), taps_of(logit.expand_as(x)))
    assert_close(ours, expected)
    assert_close(gradients(ours, (x, logit)), gradients(expected, (x, logit)))


def test_inputs_that_do_not_go_together_are_named():
    x = torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match=r"input\[1\] has shape \(2, 4\).*\(2, 3, 4\) of input\[0\]"):
        graph_ops.pool((x, x[:, 0]), "cov", 2)
    with pytest.raises(ValueError, match=r"x\[1\] is on meta and x\[0\] on cpu"):
        graph_ops.rolling((x, x.to("meta")), "cov", 2)
    with pytest.raises(TypeError, match=r"where is a PyTorch array and x a NumPy array"):
        graph_ops.rolling(x.numpy(), "sum", 2, where=x > 0)
