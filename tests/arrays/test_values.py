import math

import numpy as np
import pytest
import scipy.ndimage
from helpers import seeds
from windows_by_numpy import HOWS, MODES, assert_matches, coarsened, rolled, values

import graph_ops
from graph_ops.definitions.dtypes import ALL, INTEGERS, numpy_dtype
from graph_ops.definitions.reducers.resolve import reducer_for
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import TapCount

FILTERS = {
    "max": scipy.ndimage.maximum_filter,
    "min": scipy.ndimage.minimum_filter,
    "mean": scipy.ndimage.uniform_filter,
}


def draw_shape(random, rank):
    shape = random.integers(1, (150, 30, 9, 6)[rank - 1], rank)
    shape[-1] = random.choice([shape[-1], 3, 8 * random.integers(1, (20, 10, 3, 2)[rank - 1])])
    return tuple(shape.tolist())


@pytest.mark.parametrize("seed", seeds(10))
def test_against_scipy(seed, target):
    """Seeds go through the modes, the ranks, and windows that are larger than the array."""
    random, mode, rank = np.random.default_rng(seed), MODES[1 + seed % 5], 1 + seed % 4
    how = ("mean", "max", "mean", "min")[(seed + seed // 5) % 4]
    x = values(random, draw_shape(random, rank), "float64" if seed % 7 == 3 else "float32")
    axes = random.permutation(rank)[: random.integers(1, rank + 1)].tolist()
    sizes = random.integers(2, 7, len(axes)).tolist()
    if seed % 3 == 0:
        sizes[0] = 2 * x.shape[axes[0]] + int(random.integers(1, 4))
    align, every = "trailing" if seed % 6 == 1 else "center", [1] * rank
    for axis, size in zip(axes, sizes, strict=True):
        every[axis] = size
    origin = [(size - 1) // 2 * (align == "trailing") for size in every]
    expected = FILTERS[how](x.astype(np.float64), every, mode=mode, cval=1.5, origin=origin)
    axes[0] -= rank
    actual = graph_ops.rolling(x, how, sizes, axes=axes, mode=mode, cval=1.5, align=align, target=target)
    assert actual.dtype == x.dtype
    np.testing.assert_allclose(actual, expected, 0, 1e-5 * (how == "mean"))


def check_drawn(random, x, how, target, **options):
    sizes = [int(random.choice([1, 2, 3, 4, 5, 9] if x.ndim < 3 else [1, 2, 3])) for _ in x.shape]
    dtype = options.pop("dtype", None)
    if random.random() < 0.4:
        options["boundary"], ours, reference = str(random.choice(["keep", "trim"])), graph_ops.coarsen, coarsened
    else:
        options |= {"mode": str(random.choice(MODES)), "cval": 1, "align": str(random.choice(["center", "trailing"]))}
        ours, reference = graph_ops.rolling, rolled
    actual = ours(x, how, sizes, dtype=dtype, target=target, **options)
    largest = float(np.nanmax(abs(np.ma.getdata(x).astype(np.float64)), initial=1))
    scale = {"var": largest**2, "sum": largest * math.prod(sizes)}.get(how, largest)
    assert_matches(actual, reference(x, how, sizes, **options), scale)
    return actual


@pytest.mark.parametrize("seed", seeds(9))
def test_integers_are_exact(seed, target):
    random, dtype = np.random.default_rng(seed), (*INTEGERS, "bool")[seed % 9]
    how = ("mean", "mean", "sum", "mean", "var")[seed % 5]
    x = values(random, draw_shape(random, 1 + seed % 3), dtype)
    x = x >> 10 if how == "sum" and dtype.endswith("64") else x
    actual = check_drawn(random, x, how, target)
    keeps_type = how == "mean" and dtype != "bool"
    assert actual.dtype == (x.dtype if keeps_type else getattr(np, how)(x).dtype)


@pytest.mark.parametrize("seed", seeds(6))
def test_missing_values(seed, target):
    random = np.random.default_rng(seed)
    is_masked, how = seed % 2, HOWS[(seed + seed // 6) % 6]
    dtype = str(random.choice(ALL if is_masked else ["float16", "float32", "float64"]))
    x = values(random, draw_shape(random, 1 + seed % 3), dtype)
    x = x >> 10 if dtype in ("int64", "uint64") else x
    if "float" in dtype:
        x[random.random(x.shape) < 0.3] = np.nan
    x = np.ma.MaskedArray(x, random.random(x.shape) < 0.4) if is_masked else x
    options = {"skipna": not is_masked or seed % 4 == 1, "min_count": int(random.choice([1, 1, 2, 4]))}
    assert isinstance(check_drawn(random, x, how, target, **options), type(x))


@pytest.mark.parametrize("seed", seeds(3))
def test_another_result_type(seed, target):
    random = np.random.default_rng(seed)
    dtype, result = str(random.choice(ALL)), ("float32", "int32", "float64")[seed % 3]
    x = values(random, draw_shape(random, 1 + seed % 2), "float64" if result == "int32" else dtype)
    x = (abs(x * 4).round() % 100).astype(graph_ops.definitions.dtypes.numpy_dtype(dtype)) if result == "int32" else x
    how = str(random.choice(HOWS[:3] if result == "int32" else HOWS[:4]))
    assert check_drawn(random, x, how, target, dtype=result).dtype == result


def test_every_tie_goes_to_even(target):
    pairs = np.stack(np.meshgrid(np.arange(-128, 128), np.arange(-128, 128)), -1).astype(np.int8)
    actual = graph_ops.coarsen(pairs, "mean", 2, axes=-1, target=target)[..., 0]
    np.testing.assert_array_equal(actual, np.rint(pairs.mean(-1)))


@pytest.mark.parametrize(("size", "accumulator"), [(256, "uint16"), (258, "uint32")])
def test_the_accumulator_is_the_narrowest_that_holds_the_sum(size, accumulator):
    assert reducer_for(Reduction("mean"), "uint8", TapCount(size, size, False)).state_dtypes == (accumulator,)
    assert (graph_ops.rolling(np.full(700, 255, np.uint8), "mean", size) == 255).all()


def test_nothing_wraps_silently(target):
    x = np.full(4, 2**62, np.int64)
    with pytest.raises(graph_ops.GraphOpsError, match="does not fit dtype int64"):
        graph_ops.coarsen(x, "sum", 2, target=target)
    assert graph_ops.coarsen(-x, "sum", 2, target=target).tolist() == [-(2**63)] * 2
    small = np.array([200, 55, 200, 56], np.uint8)
    with pytest.raises(graph_ops.GraphOpsError, match="does not fit dtype uint8"):
        graph_ops.coarsen(small, "sum", 2, dtype=np.uint8, target=target)
    assert graph_ops.coarsen(small - 1, "sum", 2, dtype=np.uint8, target=target).tolist() == [253, 254]


@pytest.mark.parametrize(("dtype", "mean", "size"), [("float32", 1e6, 9), ("float64", 1e13, 301)])
def test_the_variance_is_accurate_far_from_zero(dtype, mean, size, target):
    x = (mean + np.random.default_rng(0).standard_normal(500)).astype(dtype)
    x[100:200] = mean
    assert_matches(graph_ops.rolling(x, "var", size, target=target), rolled(x - mean, "var", [size]), 0)


class Latest(graph_ops.Reducer):
    """The last number that is not zero, which depends on the order of the taps."""

    def identity(self, dtype):
        return 0

    def combine(self, earlier, later):
        return graph_ops.scalar.where(later != 0, later, earlier)


def test_a_users_reducer_sees_the_axes_in_order_whatever_the_layout(target):
    random = np.random.default_rng(0)
    x = np.asfortranarray(random.choice([0, 0, np.nan, 1, 2, 3], (120, 110)))
    actual = graph_ops.rolling(x, Latest(), 2, mode="wrap", skipna=True, min_count=0, target=target)
    expected = np.zeros_like(x)
    for shift in ((1, 1), (1, 0), (0, 1), (0, 0)):
        later = np.nan_to_num(np.roll(x, shift, (0, 1)))
        expected = np.where(later != 0, later, expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "fill"), [("bfloat16", None), ("float16", None), ("float16", -7)])
def test_masked_halves_keep_their_fill(dtype, fill):
    x = np.ma.MaskedArray(np.array([1, 9, 5, 6], numpy_dtype(dtype)), [0, 1, 1, 1], fill_value=fill)
    result = graph_ops.coarsen(x, "max", 2)
    assert result.data[0] == 1 and result.mask.tolist() == [False, True] and result.fill_value == x.fill_value
