"""The CUDA rules for filters, on arrays of several tiles, against NumPy. The differential test draws small ones."""

import functools
import re
import sys
import warnings

import numpy as np
import pytest
import torch
import user_reducers
from forcing import force_rule
from graph_ops._schedules.algorithms import selecting
from helpers import CUDA_TARGET, ROOT
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats

import graph_ops
from graph_ops import compiler, memo
from graph_ops.definitions.problems import problem_of
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.runtime import kernels
from graph_ops.runtime.cuda.nvrtc import compile_cubin

sys.path.append(str(ROOT / "benchmarks"))
import gpu_timings
import timed_calls

PADS = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap", "constant": "constant"}


def disk(side, rank=2):
    offsets = np.arange(side) - side // 2
    return sum(each**2 for each in np.ix_(*[offsets] * rank)) <= (side // 2) ** 2


def bell(side):
    return np.exp(-(np.linspace(-2, 1.5, side) ** 2))


def noise(shape, dtype, nans=0.0, labels=0):
    random = np.random.default_rng(0)
    values = random.integers(0, labels, shape) if labels else random.random(shape) * 200 - 100 * (dtype[0] != "u")
    return np.where(random.random(shape) < nans, np.nan, values).astype(dtype)


def expected(x, how, size=None, footprint=None, weights=None, mode="shrink", step=1, skipna=False, q=0.5):
    """The window covers the first axes. Absent taps are masked."""
    weights = np.multiply.outer(*weights) if isinstance(weights, tuple) else weights
    shape = size or (weights if footprint is None else footprint).shape
    pads = [(n // 2, (n - 1) // 2) for n in shape] + [(0, 0)] * (x.ndim - len(shape))

    def taps(array, pad):
        windows = sliding_window_view(np.pad(array, pads, pad), shape, range(len(shape)))
        windows = windows[(slice(None, None, step),) * len(shape)]
        return windows.reshape(*windows.shape[: x.ndim], -1)[
            ..., slice(None) if footprint is None else footprint.ravel()
        ]

    values = taps(x.astype(np.float64), PADS.get(mode, "constant"))
    counts = taps(np.ones(x.shape, bool), "constant" if mode == "shrink" else "edge") & ~(np.isnan(values) & skipna)
    is_nan, values = (np.isnan(values) & counts).any(axis=-1), np.where(counts, values, np.nan)
    weights = 1 if weights is None else weights.ravel()

    def variance():
        shifted, total = values - np.nanmin(values, -1, keepdims=True), (counts * weights).sum(-1)
        mean = np.nansum(shifted * weights, -1) / total
        return np.nansum((shifted - mean[..., None]) ** 2 * weights, -1) / total

    statistic = {
        "var": variance,
        "std": lambda: np.sqrt(variance()),
        "sum": lambda: np.nansum(values * weights, -1),
        "mean": lambda: np.nansum(values * weights, -1) / (counts * weights).sum(-1),
        "mode": lambda: stats.mode(values, -1, nan_policy="omit").mode,
        "quantile": lambda: np.nanquantile(values, q, -1),
    }.get(how, lambda: getattr(np, f"nan{how}")(values, -1))
    with warnings.catch_warnings(action="ignore"):
        return np.where(is_nan, np.nan, statistic())


@pytest.fixture
def rolled(monkeypatch):
    def call(rule, x, how, **options):
        memo.forget()
        taken = force_rule(monkeypatch, [rule])
        window = options.get("size") or options.get("weights", options.get("footprint"))
        axes = range(len(window) if isinstance(window, tuple) else window.ndim)
        found = graph_ops.rolling(x, how, axes=tuple(axes), target=CUDA_TARGET, **options)
        assert set(taken) == {rule}
        return found

    yield call
    memo.forget()


DENSE = np.random.default_rng(1).standard_normal((15, 15))
SCATTERED = np.random.default_rng(1).random((13, 40)) < 0.5
CASES = [
    ("strips", ((90, 1100), "float32"), "mean", {"weights": (bell(9), bell(6)), "mode": "nearest"}),
    ("strips", ((60, 301, 3), "uint8"), "mean", {"weights": (bell(5), bell(5)), "step": 2}),
    ("strips", ((300, 40), "float32", 0.2), "mean", {"weights": bell(21), "skipna": True}),
    ("strips", ((70, 600), "float32", 0.001), "sum", {"weights": DENSE[:5, :4], "mode": "constant"}),
    ("strips", ((9, 20, 70), "float64"), "sum", {"weights": DENSE[:9, :3].reshape(3, 3, 3), "mode": "wrap"}),
    ("strips", ((91, 600), "int8"), "max", {"footprint": disk(9)}),
    ("strips", ((50, 130, 4), "uint16"), "min", {"footprint": disk(7), "mode": "reflect"}),
    ("strips", ((91, 300), "float16", 0.001), "max", {"footprint": disk(5), "mode": "mirror"}),
    ("strips", ((12, 20, 50), "int16"), "sum", {"footprint": disk(5, 3), "step": 2}),
    ("strips", ((91, 600), "uint8"), "median", {"size": (3, 3)}),
    ("strips", ((60, 300), "int16"), "median", {"size": (4, 3), "mode": "wrap", "step": 2}),
    ("strips", ((60, 300), "float16", 0.003), "median", {"size": (3, 3)}),
    ("strips", ((60, 300), "float32", 0.003), "quantile", {"footprint": disk(5), "q": 0.3, "mode": "nearest"}),
    ("strips", ((40, 200), "float64", 0.3), "median", {"size": (3, 3), "skipna": True}),
    ("strips", ((30, 70), "uint8", 0, 4), "mode", {"size": (3, 4)}),
    ("stencil_tiles", ((70, 200), "float32", 0.0002), "sum", {"weights": DENSE, "mode": "mirror"}),
    ("stencil_tiles", ((7000,), "float32"), "mean", {"weights": bell(201), "step": 3}),
    ("stencil_tiles", ((400, 20), "float64", 0.1), "mean", {"weights": bell(61), "skipna": True, "mode": "wrap"}),
    ("stencil_tiles", ((50, 120, 3), "int16"), "max", {"footprint": SCATTERED}),
    ("histograms", ((150, 150), "uint8"), "median", {"size": (9, 9), "mode": "nearest"}),
    ("histograms", ((80, 90, 3), "int8"), "quantile", {"size": (20, 17), "q": 0.9, "step": 2}),
    ("histograms", ((100, 130), "float32", 0.001), "median", {"size": (10, 11)}),
    ("histograms", ((70, 90), "float64", 0.3), "median", {"footprint": disk(11), "skipna": True, "mode": "reflect"}),
    ("histograms", ((70, 90), "uint16"), "median", {"footprint": SCATTERED, "mode": "constant"}),
    ("histograms", ((5000,), "float16"), "quantile", {"size": (301,), "q": 0.1, "mode": "wrap"}),
    ("histograms", ((600, 12), "int64"), "median", {"size": (51,), "mode": "mirror"}),
    ("histograms", ((12, 20, 30), "int32"), "median", {"size": (3, 5, 5), "mode": "nearest"}),
    ("histograms", ((40, 50), "uint8", 0, 200), "mode", {"size": (17, 17)}),
    ("histograms", ((40, 50), "int64", 0, 900), "mode", {"footprint": disk(9), "mode": "wrap"}),
    ("histograms", ((40, 50), "float32"), "mode", {"size": (5, 6)}),
    ("histograms", ((1500,), "float32", 0.1, 7), "mode", {"size": (40,), "skipna": True}),
    ("moments", ((100, 300), "float32", 0.0005), "std", {"size": (9, 9), "mode": "nearest"}),
    ("moments", ((70, 130, 3), "float32"), "var", {"size": (20, 31), "step": 2}),
    ("moments", ((9000,), "float32"), "std", {"size": (1001,), "mode": "reflect"}),
    ("moments", ((500, 40), "float64", 0.6), "var", {"size": (100,), "skipna": True}),
    ("moments", ((14, 20, 40), "uint8"), "std", {"size": (3, 4, 5), "mode": "constant"}),
    ("moments", ((70, 130), "float32", 0.3), "var", {"weights": (bell(13), bell(21)), "skipna": True}),
    ("moments", ((70, 90, 3), "uint8"), "std", {"footprint": disk(9), "mode": "wrap"}),
    ("moments", ((50, 90), "float32", 0.0005), "std", {"footprint": disk(27), "step": 2}),
    ("moments", ((14, 20, 40), "float32"), "std", {"footprint": disk(5, 3), "mode": "reflect"}),
    ("moments", ((900, 20), "float64"), "var", {"weights": bell(61), "mode": "constant"}),
    ("moments", ((60, 70), "float32"), "var", {"weights": np.outer(bell(7), bell(15)) + 0.1}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "array", "how", "options"), CASES)
def test_against_numpy(rule, array, how, options, rolled):
    x = noise(*array)
    found, wanted = rolled(rule, x, how, **options), expected(x, how, **options)
    rounding = 0.501 if found.dtype.kind in "iu" else {2: 0.1, 4: 3e-4, 8: 1e-9}[found.itemsize]
    np.testing.assert_allclose(
        found,
        wanted,
        rtol=1e-5 * (found.dtype == np.float32),
        atol=rounding * (1 + 9 * (how == "sum" and found.dtype.kind == "f")),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "weights"), [("strips", DENSE[:3, :5]), ("strips", (bell(5),) * 2), ("stencil_tiles", DENSE)]
)
def test_a_sum_that_overflows_on_the_way_is_repaired_and_its_neighbours_keep_their_bits(rule, weights, rolled):
    x = noise((40, 140), "float32") * np.float32(1e-36)
    how, before = "mean" if isinstance(weights, tuple) else "sum", x.copy()
    x[:12, :20] = np.sign(x[:12, :20]) * 3e38 if how == "sum" else 3e38
    found, plain = (rolled(rule, each, how, weights=weights, mode="nearest") for each in (x, before))
    wanted = expected(x, how, weights=weights, mode="nearest")
    fits = abs(wanted) < 3.3e38
    assert (fits & (abs(wanted) > 1e37)).sum() > 20
    np.testing.assert_allclose(found[fits], wanted[fits], atol=1e34)
    np.testing.assert_array_equal(found[:, 30:], plain[:, 30:])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mirror", "shrink"])
@pytest.mark.parametrize(
    "window",
    [
        *({"size": size} for size in ((7, 7), (31, 31), (600,))),
        {"footprint": disk(15)},
        {"weights": (bell(5) ** 3, bell(33) ** 3)},
        {"weights": (bell(9) * 1e-9, bell(9) ** 12)},
    ],
)
def test_float32_moments_keep_their_accuracy(window, mode, rolled):
    plain = noise((5600,) if window.get("size") == (600,) else (70, 80), "float32") / 100
    spikes, flat = np.where(abs(plain) > 0.995, 1e4, plain), np.where(plain > 0.99, 1e4, np.float32(0.1))
    scales = np.where(np.arange(plain.size).reshape(plain.shape) < plain.size // 2, 1e-30, 1e30)
    for x in (plain + 1e4, spikes, flat, np.full_like(plain, 0.1), plain * scales):
        found = rolled("moments", x := x.astype(np.float32), "std", **window, mode=mode)
        np.testing.assert_allclose(found, expected(x, "std", **window, mode=mode), rtol=1e-5, atol=1e-16 * abs(x).min())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "factors", "dtype"),
    [
        ((70, 90), (32, 32), "float32"),
        ((301, 20), (301, 1), "int16"),
        ((130, 170), (130, 100), "float64"),
        ((90, 80), (60, 50), "uint8"),
    ],
)
def test_a_large_blocks_median_and_mode(shape, factors, dtype):
    x = noise(shape, dtype, labels=60)
    blocks = [
        np.split(rows, range(factors[1], shape[1], factors[1]), 1)
        for rows in np.split(x, range(factors[0], shape[0], factors[0]))
    ]
    for how, reference in (("median", np.median), ("mode", lambda block: stats.mode(block, None).mode)):
        wanted = np.array([[*map(reference, row)] for row in blocks])
        found = graph_ops.coarsen(x, how, factors, target=CUDA_TARGET)
        np.testing.assert_array_equal(found, wanted if "float" in dtype else np.rint(wanted))


@pytest.mark.parametrize("rule", ["strips", "register_tiles"])
def test_windows_share_only_sorted_rows_or_columns(rule, monkeypatch):
    """Every compare-exchange either sorts one line of a window, or is read by no window but its own."""
    sorts, selects, owners, inside = selecting.Selector.sorted, selecting.Selector.select, {}, []
    extreme, windows = selecting.Selector.extreme, iter(range(10_000))

    def noted(self, is_higher, a, b, lower=None):
        assert inside, "a comparison outside both the sorting of a line and the network of one window"
        assert all(owners.get(key, "line") in ("line", inside[-1]) for key in (a, b))
        owners[key := extreme(self, is_higher, a, b, lower)] = inside[-1]
        return key

    def sorting(self, keys, count):
        assert count == 5
        assert not any(keys(n) in owners for n in range(count))
        inside.append("line")
        return sorts(self, keys, count), inside.pop()

    def selecting_one(self, columns, *rest):
        assert [column.height for column in columns] == [5] * 5
        inside.append(next(windows))
        selects(self, columns, *rest)
        inside.pop()

    monkeypatch.setattr(selecting.Selector, "extreme", noted)
    monkeypatch.setattr(selecting.Selector, "sorted", lambda *given: sorting(*given)[0])
    monkeypatch.setattr(selecting.Selector, "select", selecting_one)
    x = np.empty((500, 600), np.int32)
    problem = problem_of(ArrayArguments(False, "median", 5, None, "nearest").request([x]), [x.shape], ["int32"])
    compiler.generate(problem.spec, "cuda", "sm_90", rule)
    assert len(set(owners.values())) > 2


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("mean gaussian 17 of float32 4320x7680", "strips"),
        ("median box 5 of uint8 4320x7680", "strips"),
        ("sum weights 31 of float32 2160x3840", "stencil_tiles"),
        ("median box 31 of float32 2160x3840", "histograms"),
        ("(125000, 64) float32 quantile box 240 {axes: (0,), mode: wrap, step: 2, q: 0.9}", "histograms"),
        ("mode disk 15 of uint8 2160x3840", "histograms"),
        ("std box 31 of float32 4320x7680", "moments"),
        ("std gaussian 33 of float32 4320x7680", "moments"),
        ("median blocks (32, 32) of float32[4320, 7680]", "shared_windows"),
    ],
)
def test_each_card_gets_a_kernel_that_fits_it(name, rule, architecture):
    (plan,) = gpu_timings.plans_of(timed_calls.filter_call(name))
    source, details = compiler.generate(plan.problem.spec, "cuda", architecture)
    assert details["rules"][-1] == rule
    assert max(details["shared_bytes"]) <= {"sm_75": 64, "sm_80": 163, "sm_90": 227}.get(architecture, 99) << 10
    assert not re.search(r"[1-9]\d* bytes spill", compile_cubin(source, architecture)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "window", "is_channels_last"),
    [
        ((2, 3, 19, 19), (13, 1, 6), False),
        ((1, 8, 20, 23), ((7, 15), (1, 2), 3), True),
        ((1, 2, 6, 7, 9), (4, 1, 2), False),
    ],
)
def test_a_wide_maximums_gradient_is_gathered_one_axis_at_a_time(shape, window, is_channels_last):
    x = torch.from_numpy(noise(shape, "float32", 0.002, labels=30))
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    name, gradients = f"max_pool{len(shape) - 2}d", []
    for pool in (getattr(torch.nn.functional, name), functools.partial(getattr(graph_ops, name), target=CUDA_TARGET)):
        y = pool(x.requires_grad_(), *window)
        gradients.append(torch.autograd.grad(y, x, torch.from_numpy(noise(y.shape, "float32", labels=9))))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("are_shuffled", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "is_channels_last"),
    [((2, 20, 60, 70), (2, 2, 0), True), ((1, 3, 130, 141), (3, 2, 1), True), ((2, 1, 190, 200), (3, 2, 1), False)],
)
def test_unpooling_a_plane_of_many_tiles(shape, window, is_channels_last, are_shuffled):
    x = torch.from_numpy(noise(shape, "float32"))
    values, indices = torch.nn.functional.max_pool2d(x, *window, return_indices=True)
    values, generator = values + torch.arange(values.shape[-1]), torch.Generator().manual_seed(0)
    indices = torch.randint(x[0, 0].numel(), indices.shape, generator=generator) if are_shuffled else indices
    wanted = np.zeros((*shape[:2], x[0, 0].numel()), np.float32)
    np.put_along_axis(wanted, indices.flatten(2).numpy(), values.flatten(2).numpy(), 2)  # the last one wins
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    given = [each.contiguous(memory_format=layout) for each in (values, indices)]
    found = graph_ops.max_unpool2d(*given, *window, output_size=shape[2:], target=CUDA_TARGET)
    np.testing.assert_array_equal(found.flatten(2), wanted)
    given[1][-1, -1, -1, -1] = x[0, 0].numel()
    with pytest.raises(graph_ops.GraphOpsError, match="indices holds"):
        graph_ops.max_unpool2d(*given, *window, output_size=shape[2:], target=CUDA_TARGET)


@pytest.mark.slow
def test_a_power_keeps_its_accuracy_and_its_special_values():
    class Power(user_reducers.Sums):
        def map(self, x, y):
            return x**y

    random = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 8.0, -8.0, 9.0, 1e-42, 3e38, np.inf, -np.inf, np.nan]
    x = np.float32([*special, *random.choice([-1, 1], 200) * 2 ** random.uniform(-126, 127, 200), *random.random(200)])
    x, y = np.meshgrid(x, np.float32([*special, *random.uniform(-9, 9, 40)]))
    found = graph_ops.rolling((x, y), Power(), 1, target=CUDA_TARGET)
    with np.errstate(all="ignore"):
        wanted = (np.float64(x) ** y).astype(np.float32)
    np.testing.assert_allclose(found, wanted, rtol=4e-7, atol=2e-45)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16"])
def test_an_integer_mean_at_an_edge_rounds_half_to_even(dtype, rolled):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (40, 90), dtype, endpoint=True)
    found = rolled("strips", x, "mean", footprint=disk(15), dtype=dtype)
    np.testing.assert_array_equal(found, np.rint(expected(x, "mean", footprint=disk(15))))


@pytest.mark.slow
@pytest.mark.parametrize("is_cropped", [False, True])
def test_a_channels_last_volumes_mean_is_stored_planar(is_cropped, monkeypatch):
    x = torch.from_numpy(noise((2, 9, 12, 17, 8), "float32")).movedim(-1, 1)[..., is_cropped:]
    specs, usual = [], kernels.kernel_for
    monkeypatch.setattr(kernels, "kernel_for", lambda spec, target: specs.append(spec) or usual(spec, target))
    memo.forget()
    found = graph_ops.avg_pool3d(x, 3, 2, 1, target=CUDA_TARGET)
    torch.testing.assert_close(found, torch.nn.functional.avg_pool3d(x, 3, 2, 1), check_stride=True, atol=1e-4, rtol=0)
    assert {spec.stores_planar for spec in specs} == {not is_cropped}
