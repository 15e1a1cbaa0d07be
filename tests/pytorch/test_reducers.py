"""A user's reducer trains, with a gradient derived from its definition."""

import io
import math

import numpy as np
import pytest
import torch
from helpers import random_array
from torch.testing import assert_close
from user_reducers import REDUCERS, Decay, GeM, Mixed, Product, Range, Sums, window_by_window

import graph_ops
from graph_ops import compiler, scalar
from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.reducers.user import recorded
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.windows import AxisWindow, layer_window

# Each one's arguments on a 7x9 plane, and the rows and columns that its outputs read.
WINDOWS = {
    "strided": (
        {"kernel_size": (3, 3), "stride": 2, "padding": 1},
        *([slice(max(n - 1, 0), n + 2) for n in range(0, size, 2)] for size in (7, 9)),
    ),
    "dilated": (
        {"kernel_size": (2, 5), "stride": (2, 1), "dilation": (3, 1), "ceil_mode": True},
        [slice(n, n + 4, 3) for n in (0, 2, 4)],
        [slice(n, n + 5) for n in range(5)],
    ),
    "bins": (
        {"output_size": (2, 4)},
        [slice(4), slice(3, 7)],
        [slice(n * 9 // 4, -(-(n + 1) * 9 // 4)) for n in range(4)],
    ),
    "global": ({"output_size": 1}, [slice(7)], [slice(9)]),
}


def tensor(*shape, seed=0, dtype="float64"):
    return torch.from_numpy(random_array(shape, dtype, seed)).requires_grad_()


def made(kind, channels=1, dtype=torch.float64):
    parameters = [torch.linspace(1.5, 2.5, channels, dtype=dtype).requires_grad_()] * ("__init__" in vars(kind))
    return kind(*parameters), parameters


def by_turns():
    """Every reducer on every window, of which one is quick."""
    return [
        pytest.param(
            kind,
            window,
            number + turn,
            id=f"{kind.__name__}-{window}",
            marks=[pytest.mark.slow] * ((number + turn) % 4 > 0),
        )
        for number, kind in enumerate(REDUCERS)
        for turn, window in enumerate(WINDOWS)
        if (number + turn) % 2 == 0
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "window", "turn"), by_turns())
def test_values_and_gradients(kind, window, turn, target):
    (arguments, *slices), (reducer, parameters), x = (
        WINDOWS[window],
        made(kind, 3 if turn % 3 else 1),
        tensor(2, 3, 7, 9),
    )
    stored = x.contiguous(memory_format=torch.channels_last) if turn % 3 == 2 else x
    ours, expected = graph_ops.pool(stored, reducer, **arguments, target=target), window_by_window(reducer, x, *slices)
    assert_close(ours, expected)
    gradient = tensor(*ours.shape, seed=1).detach()
    assert_close(*(torch.autograd.grad(y, [x, *parameters], gradient) for y in (ours, expected)))
    assert torch.autograd.gradcheck(
        lambda x, *given: graph_ops.pool(x, kind(*given), **arguments, target=target),
        [stored, *parameters],
        fast_mode=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GeM, Mixed, Decay])
def test_forward_mode_second_derivatives_and_transforms(kind):
    (arguments, *slices), (_, (p,)), x = WINDOWS["strided"], made(kind, 2), tensor(3, 2, 7, 9)

    def ours(x, p):
        return graph_ops.pool(x, kind(p), **arguments).square().sum()

    def theirs(x, p):
        return window_by_window(kind(p), x, *slices).square().sum()

    assert torch.autograd.gradcheck(ours, (x, p), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, (x, p), fast_mode=True)
    for transform in (
        lambda f: torch.vmap(torch.func.grad(f, (0, 1)), (0, None))(x, p),
        lambda f: torch.vmap(f, (None, 0))(x, torch.stack([p, p + 1])),
        lambda f: torch.func.hessian(f, 1)(x, p),
    ):
        assert_close(transform(ours), transform(theirs))


def test_ties_go_to_the_first_tap_and_a_zero_factor_keeps_its_gradient(target):
    for reducer, values, expected in ((Range(), [2, 5, 2, 5], [-1, 1, 0, 0]), (Product(), [2, 0, 3, 1], [0, 6, 0, 0])):
        x = torch.tensor([values], dtype=torch.float32, requires_grad=True)
        assert torch.autograd.grad(graph_ops.pool(x, reducer, [4], target=target), x)[0].tolist() == [expected]


@pytest.mark.parametrize(("name", "variant"), [("cpu", "avx2"), ("cuda", "sm_90")])
def test_sums_and_extremes_get_the_fast_rules(name, variant):
    reduction, window = (
        Reduction("", recorded(made(Mixed)[0], "float32")[0]),
        layer_window([AxisWindow(3, 2, 1, 1, 1)] * 2),
    )
    passes = backward_of(
        Request(window, reduction, 1, gradient=Gradient((True, True))), (8, 64, 56, 56), ["float32"] * 2
    )
    for problem in (passes.forward, *(kernel.problem for kernel in passes.kernels)):
        assert "general" not in compiler.generate(problem.spec, name, variant)[1]["rules"]


@pytest.mark.slow
def test_a_parameter_after_a_frozen_backbone_compiles_nothing_anew(fresh_kernels):
    class Head(torch.nn.Module, GeM):
        def __init__(self):
            super().__init__()
            self.p, self.eps = torch.nn.Parameter(torch.tensor(3.0)), 1e-6

    head, x, built = Head(), tensor(2, 3, 7, 9, dtype="float32").detach().bfloat16(), set()
    for _ in range(3):
        graph_ops.pool(x, head, output_size=1).sum().backward()
        expected = torch.autograd.grad(window_by_window(head, x.float(), *WINDOWS["global"][1:]).sum(), head.p)[0]
        assert_close(head.p.grad, expected, rtol=1e-4, atol=0)
        head.p.data, head.p.grad = head.p + 0.5, None
        built.add(len(fresh_kernels))
    assert built == {2}
    assert_close(
        graph_ops.pool(x.float().numpy(), head, output_size=1),
        graph_ops.pool(x.float(), head, output_size=1).detach().numpy(),
    )


class Scaled(Sums):
    def __init__(self, scale):
        self.p, self.scale = torch.ones(2, requires_grad=True), scale

    def map(self, x):
        return x * self.scale(self.p)


def test_tensors_that_are_computed_or_misshapen_or_made_numbers():
    x, reducer = torch.ones(1, 2, 4), Scaled(torch.exp)
    for value in (1.0, 2.0):
        reducer.p.data.fill_(value)
        assert_close(torch.autograd.grad(graph_ops.pool(x, reducer, 4).sum(), reducer.p)[0], 4 * reducer.p.exp())
    with pytest.raises(ValueError, match=r"shape \(2,\); it must hold one value, or one for each of 3"):
        graph_ops.pool(torch.ones(1, 3, 4), reducer, 4)
    with pytest.raises(ValueError, match="Scaled: it turns a tensor that requires grad into a number"):
        graph_ops.pool(x, Scaled(lambda p: p[0].item()), 4)
    with torch.no_grad():
        assert graph_ops.pool(x, Scaled(lambda p: float(p[0])), 4).tolist() == [[[4], [4]]]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
        self.kept = Mixed(self.p)

    def forward(self, x):
        return graph_ops.pool(graph_ops.pool(x, self.kept, 2), GeM(self.p), output_size=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["compile", "dynamic", "export", "trace"])
def test_captured_programs(way):
    layer, x, file = Layer(), tensor(3, 2, 6, 8, dtype="float32"), io.BytesIO()
    layer.kept = Mixed(torch.tensor([0.5, 2])) if way == "export" else layer.kept
    if way == "export":
        torch.export.save(
            torch.export.export(layer, (x,), dynamic_shapes=(dict.fromkeys((0, 2), torch.export.Dim.AUTO),)), file
        )
        captured = torch.export.load(io.BytesIO(file.getvalue())).module()
    elif way == "trace":
        torch.jit.save(torch.jit.trace(layer, x), file)
        captured = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        captured = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=way == "dynamic")
    for given in (x, tensor(5, 2, 10, 8, dtype="float32")):
        results = [
            (y := each(given), torch.autograd.grad(y.sum(), [given, *each.parameters()])) for each in (captured, layer)
        ]
        assert_close(*results)


OFFSET = 1.0


@pytest.mark.slow
def test_a_compiled_graph_follows_the_reducers_constants(monkeypatch):
    class Shifted(Sums):
        def map(self, x):
            return x * self.scale + OFFSET

    reducer = Shifted()
    compiled = torch.compile(lambda x: graph_ops.pool(x, reducer, 2), fullgraph=True, backend="aot_eager")
    for reducer.scale, offset in ((2.0, 1.0), (3.0, 1.0), (4.5, 1.0), (4.5, 7.0)):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert compiled(torch.ones(1, 1, 2)).item() == 2 * (reducer.scale + offset)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "log", "log1p", "power"])
def test_vector_functions_against_numpy(name, dtype):
    class Applied(Sums):
        def map(self, x):
            return x**self.p if name == "power" else getattr(scalar, name)(x)

    info, random = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array(
        [0, 1, 2, 3, 0.5, 1e-9, 88.5, 103, 709.5, 744, info.max, info.tiny, info.tiny / 64, np.inf, np.nan], dtype
    )
    spans = (
        random.standard_normal(999) * 20,
        np.exp(random.uniform(-1, 1, 999) * math.log(info.max)),
        1 + random.standard_normal(99) / 99,
    )
    x = np.concatenate([edges, -edges, *spans]).astype(dtype)
    (reducer := Applied()).p = torch.from_numpy(p := np.concatenate([edges, -edges, [2.7, -1.3, 0.37]]).astype(dtype))
    with np.errstate(all="ignore"):
        wide = np.tile(x, (len(p), 1)).astype(np.longdouble)
        expected = (wide ** p[:, None] if name == "power" else getattr(np, name)(wide)).astype(dtype)
    result = graph_ops.pool(wide.astype(dtype), reducer, [1])
    # A power's error grows with its exponent.
    allowed = info.eps * (3 + (np.minimum(abs(np.nan_to_num(p)), 1000)[:, None] if name == "power" else 0))
    with np.errstate(all="ignore"):
        is_close = abs(result - expected) <= allowed * abs(expected) + 2 * info.smallest_subnormal
    wrong = ~((is_close & np.isfinite(expected)) | (result == expected) | (np.isnan(result) & np.isnan(expected)))
    assert not wrong.any(), [(x[n], p[row], result[row, n], expected[row, n]) for row, n in np.argwhere(wrong)[:5]]
