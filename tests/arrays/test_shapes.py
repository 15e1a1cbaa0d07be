"""Footprints, weights, origins, steps and modes for each axis, against SciPy."""

import dask.array
import numpy as np
import pytest
import scipy.ndimage
import xarray
from helpers import assert_same, random_array, seeds
from windows_by_numpy import MODES, tap_table, values

import graph_ops
from graph_ops import gaussian, rolling, scalar

SHAPES = {1: (150,), 2: (23, 70), 3: (7, 9, 21)}


def disk(radius):
    return np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius


def drawn(seed, longest=7):
    """A generator, an array's shape, a window's shape, and options that SciPy has too."""
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    axes = tuple(random.permutation(rank)[: random.integers(max(rank - 1, 1), rank + 1)].tolist())
    kernel = random.integers(1, longest + 1 - rank, len(axes))
    origin = [int(random.integers(-(k // 2), (k - 1) // 2 + 1)) for k in kernel]
    return (
        random,
        SHAPES[rank],
        tuple(kernel),
        {"axes": axes, "origin": origin, "mode": str(random.choice(MODES[1:])), "cval": 3},
    )


def by_scipy(function, x, taps, axes, origin, **options):
    """SciPy lays a window on `axes` in rising order, whichever order they are given in."""
    order = np.argsort(axes)
    taps = {name: np.transpose(array, order) for name, array in taps.items()}
    return function(x, **taps, axes=sorted(axes), origin=[origin[n] for n in order], **options)


def random_footprint(random, kernel):
    footprint = random.random(kernel) < 0.6
    footprint.flat[random.integers(footprint.size)] = True
    return footprint


@pytest.mark.parametrize("seed", seeds(9))
def test_extremes_of_a_footprint(seed, target):
    random, shape, kernel, options = drawn(seed, 9)
    x, footprint = (
        values(random, shape, ["uint8", "float32", "int16", "float64"][seed % 4]),
        random_footprint(random, kernel),
    )
    how = ["max", "min"][seed % 2]
    expected = by_scipy(getattr(scipy.ndimage, f"{how}imum_filter"), x, {"footprint": footprint}, **options)
    assert_same(rolling(x, how, footprint=footprint, target=target, **options), expected, 0)


@pytest.mark.parametrize("seed", seeds(9))
def test_correlation(seed, target):
    random, shape, kernel, options = drawn(seed + 100)
    x, lines = (
        values(random, shape, ["float32", "uint8", "float64"][seed % 3]),
        tuple(map(random.standard_normal, kernel)),
    )
    full = np.prod(np.broadcast_arrays(*np.ix_(*lines)), axis=0) if seed % 2 else random.standard_normal(kernel)
    expected = by_scipy(scipy.ndimage.correlate, x.astype(np.float64), {"weights": full}, **options)
    found = rolling(x, "sum", weights=lines if seed % 2 else full, target=target, **options)
    assert_same(found, expected.astype(np.float32 if x.dtype == np.float32 else np.float64), 3)


def statistic(how, taps, weights):
    """Of the last axis, whose missing taps are masked."""
    weights = np.ma.array(np.broadcast_to(weights, taps.shape), mask=taps.mask)
    if how in ("max", "min"):
        return getattr(taps, how)(-1)
    total = (taps * weights).sum(-1, keepdims=True)
    mean = total / weights.sum(-1, keepdims=True)
    variance = ((taps - mean) ** 2 * weights).sum(-1) / weights.sum(-1)
    return {"sum": total[..., 0], "mean": mean[..., 0], "var": variance, "std": np.ma.sqrt(variance)}[how]


@pytest.mark.by_turns("target")
@pytest.mark.parametrize("seed", seeds(36))
def test_every_statistic_with_every_option(seed, target):
    random, shape, kernel, options = drawn(seed // 3 + 1000 * (seed % 3))
    how, count = ["mean", "std", "sum", "max", "var", "min"][seed % 6], len(kernel)
    options |= {"mode": random.choice(MODES, count).tolist(), "step": random.choice([1, 1, 2, 3, 5], count).tolist()}
    x, skipna = values(random, shape, random.choice(["float32", "float64"])) + 100, bool(random.integers(2))
    x[random.random(shape) < 0.1 * skipna] = np.nan
    footprint, weights = np.ones(kernel, bool), np.ones(kernel)
    if how in ("max", "min") or random.random() < 0.3:
        taps = {"footprint": (footprint := random_footprint(random, kernel))}
    elif random.random() < 0.5:
        taps = {"weights": (weights := random.random(kernel) + 0.1)}
    else:
        taps = {"weights": tuple(random.random(k) + 0.1 for k in kernel)}
        weights = np.prod(np.broadcast_arrays(*np.ix_(*taps["weights"])), axis=0)
    table = tap_table(x, footprint, **options)
    expected = statistic(how, np.ma.masked_where(np.isnan(table.data), table), weights[footprint]).filled(np.nan)
    found = rolling(x, how, skipna=skipna, target=target, **taps, **options)
    np.testing.assert_allclose(found, expected, 2e-5, 2e-5)
    lazy = rolling(dask.array.from_array(x, random.integers(3, 30)), how, skipna=skipna, **taps, **options)
    if target == "cpu":
        np.testing.assert_allclose(lazy.compute(), found, 1e-6, 1e-6)


LARGE = {
    "disk": disk(25),
    "ring": disk(20) & ~np.pad(disk(17), 3),
    "diagonal": np.eye(45, dtype=bool),
    "scattered": np.random.default_rng(0).random((41, 47)) < 0.5,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["max", "mean"])
@pytest.mark.parametrize("name", LARGE)
def test_a_huge_value_or_nan_reaches_only_the_windows_that_hold_it(name, how, target):
    x, footprint = random_array((60, 300)), LARGE[name]
    x[20, 50], x[40, 200], x[5, 290] = np.nan, 1e30, -np.inf
    table = tap_table(x, footprint, (0, 1), mode=["shrink", "reflect"])
    with np.errstate(invalid="ignore"):
        expected = table.filled(-np.inf).max(-1) if how == "max" else table.filled(0).sum(-1) / table.count(-1)
    found = rolling(x, how, footprint=footprint, mode=["shrink", "reflect"], target=target)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kernel", "step"),
    [
        ((70, 300), (31, 33), 1),
        ((70, 300), (21, 20), 2),
        ((9000,), (1501,), 1),
        ((900, 9), (401, 1), 3),
        ((20, 20, 40), (7, 6, 7), 1),
    ],
)
def test_large_weights(shape, kernel, step, target):
    x, weights = random_array(shape) + 1, abs(random_array(kernel, "float64", 1))
    expected = scipy.ndimage.correlate(x, weights, mode="nearest")[(slice(None, None, step),) * len(shape)]
    assert_same(rolling(x, "sum", weights=weights, mode="nearest", step=step, target=target), expected)


@pytest.mark.by_turns("target")
@pytest.mark.parametrize(
    ("dtype", "shape", "sigma"),
    [("uint8", (50, 90, 3), 1), ("uint16", (80, 300), 8), ("int32", (40, 50, 9), 2), ("int64", (30, 40), 0.6)],
)
def test_a_gaussian_of_integers_is_rounded_once(dtype, shape, sigma, target):
    x = values(np.random.default_rng(0), shape, dtype.replace("64", "32")).astype(dtype)
    found = rolling(x, "mean", weights=(gaussian(sigma),) * 2, axes=(0, 1), mode="reflect", target=target)
    assert found.dtype == dtype
    assert abs(found - scipy.ndimage.gaussian_filter(x.astype(np.float64), sigma, axes=(0, 1))).max() < 0.55


def test_integer_results_never_wrap():
    x = np.uint8([0, 255, 0, 0])
    assert rolling(x, "sum", weights=[-1, 3, -1], mode="constant").tolist() == [-255, 765, -255, 0]
    with pytest.raises(ValueError, match="does not fit dtype uint8"):
        rolling(x, "mean", weights=[-1, 3, -1], mode="constant")
    with pytest.raises(ValueError, match="too large to add to within one unit"):
        rolling(np.int64([2**60, 2**60 + 3]), "mean", weights=[1, 2, 1])
    assert rolling(x, "mean", footprint=[1, 0, 1]).tolist() == [255, 0, 128, 0]


def test_a_weighted_sum_that_fits_is_right(target):
    found = rolling(np.float32([3e38, 3e38, 3e38]), "sum", weights=[1, 1, -1], mode="nearest", target=target)
    assert_same(found, np.float32([3e38] * 3))


def test_an_empty_window():
    np.testing.assert_array_equal(rolling(np.float32([1, 2]), "max", footprint=[1, 0, 0]), [np.nan, 1])
    with pytest.raises(ValueError, match="does not fit dtype int32"):
        rolling(np.int32([1, 2]), "max", footprint=[1, 0, 0])


def test_new_weights_compile_nothing(fresh_kernels):
    x = random_array((20, 30))
    for seed in range(3):
        weights = random_array((3, 4), seed=seed) + seed * 5
        assert_same(
            rolling(x, "sum", weights=weights, mode="wrap"), scipy.ndimage.correlate(x, weights, mode="wrap"), 5
        )
    assert len(fresh_kernels) == 1


@pytest.mark.parametrize("size", [2, 4])
def test_even_opening_and_closing(size):
    x = values(np.random.default_rng(0), (20, 30), "uint8")
    opened = rolling(rolling(x, "min", size, mode="reflect"), "max", size, mode="reflect", origin=-1)
    closed = rolling(rolling(x, "max", size, mode="reflect", origin=-1), "min", size, mode="reflect")
    assert_same([opened, closed], [scipy.ndimage.grey_opening(x, size), scipy.ndimage.grey_closing(x, size)], 0)


class Dilation(graph_ops.Reducer):
    def identity(self, dtype):
        return -np.inf

    def map(self, x, weight):
        return x + weight

    def combine(self, earlier, later):
        return scalar.maximum(earlier, later)


class Digits(graph_ops.Reducer):
    """The taps in order, as one number."""

    def identity(self, dtype):
        return 0, 1

    def map(self, x):
        return x, 10

    def combine(self, earlier, later):
        return earlier[0] * later[1] + later[0], earlier[1] * later[1]

    def finish(self, state, count):
        return state[0]


def test_a_reducer_gets_each_weight(target):
    x, heights = random_array((20, 30)), random_array((3, 5), seed=1)
    expected = scipy.ndimage.grey_dilation(x, structure=np.flip(heights), mode="constant", cval=-np.inf)
    assert_same(rolling(x, Dilation(), weights=heights, target=target), expected)


@pytest.mark.parametrize("step", [1, 2])
def test_a_footprints_taps_combine_in_row_major_order(step, target):
    random = np.random.default_rng(0)
    x, footprint = random.integers(1, 10, (5, 6, 20)).astype(np.float64), random_footprint(random, (2, 2, 4))
    table = tap_table(x, footprint, (0, 1, 2), step=[step] * 3)
    expected = [
        int("".join(str(int(tap)) for tap in row.compressed()) or 0) for row in table.reshape(-1, footprint.sum())
    ]
    assert rolling(x, Digits(), footprint=footprint, step=step, min_count=0, target=target).ravel().tolist() == expected


@pytest.mark.slow
def test_views_masks_and_labels():
    x, footprint, weights = random_array((200, 300)), np.triu(np.ones((3, 5), bool)), random_array((3, 5), seed=1)
    for view in (x.T, x[3:-5, 7:], x[::2, ::-1]):
        assert_same(
            rolling(view, "max", footprint=footprint, mode="wrap"),
            scipy.ndimage.maximum_filter(view, footprint=footprint, mode="wrap"),
        )
        assert_same(
            rolling(view, "sum", weights=weights, mode="wrap"), scipy.ndimage.correlate(view, weights, mode="wrap"), 3
        )
    lines, masked = (gaussian(1), gaussian(2)), np.ma.masked_greater(x, 1)
    assert_same(
        rolling(masked, "mean", weights=lines).data, rolling(masked.filled(np.nan), "mean", weights=lines, skipna=True)
    )
    grid = xarray.DataArray(x, {"y": np.arange(200) * 2}, ("y", "x"))
    found = rolling(grid, "max", footprint=footprint.T, axes=("x", "y"), step={"y": 3}, mode={"x": "wrap"})
    assert_same(found.data, rolling(x, "max", footprint=footprint, mode=("shrink", "wrap"))[::3])
    assert found.y.data.tolist() == list(range(0, 400, 6))


@pytest.mark.parametrize(("sigma", "truncate"), [(0.1, 4), (1, 4), (2.7, 3)])
def test_gaussian_gives_scipys_weights(sigma, truncate):
    weights = gaussian(sigma, truncate)
    impulse = np.eye(len(weights) + 2)[len(weights) // 2 + 1]
    np.testing.assert_allclose(np.pad(weights, 1), scipy.ndimage.gaussian_filter(impulse, sigma, truncate=truncate))


@pytest.mark.parametrize(
    ("how", "options", "message"),
    [
        ("max", {"footprint": np.zeros((3, 3), bool)}, "footprint has shape .* no true element"),
        ("max", {"footprint": [1, 0, 1]}, r"footprint has shape \(3,\); it must have one dimension for each of the 2"),
        ("sum", {"weights": np.ones((2, 2, 2))}, r"weights has shape \(2, 2, 2\)"),
        ("sum", {"weights": (np.ones(2),) * 3}, "weights has 3 arrays"),
        ("sum", {"weights": (np.ones((2, 2)), np.ones(2))}, "weights is a tuple .* each must have one dimension"),
        ("sum", {"weights": [[1, 2], [1]]}, "weights is not a rectangular array"),
        ("sum", {"weights": np.ones((0, 2))}, "weights .* must not be empty"),
        ("sum", {"weights": np.ones((2, 2), complex)}, "weights has type complex128"),
        ("max", {"weights": np.ones((2, 2))}, "weights is given, but 'max' has no weighted form"),
        ("max", {"size": 3, "footprint": np.ones((2, 2))}, "size and footprint are given"),
        ("max", {}, "one of size, footprint and weights; none"),
        ("max", {"size": 4, "origin": 2}, "origin is 2, .* from -2 to 1"),
        ("max", {"size": 3, "origin": 0.5}, "origin is 0.5"),
        ("max", {"size": 3, "step": 0}, "step is"),
        ("max", {"size": 3, "mode": ("wrap",) * 3}, "mode is .* one name, or 2"),
        ("max", {"size": 3, "mode": ("wrap", "edge")}, "mode is 'edge'"),
    ],
)
def test_bad_arguments_are_named(how, options, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        rolling(np.zeros((5, 5)), how, **options)
