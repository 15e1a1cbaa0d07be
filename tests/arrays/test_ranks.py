"""Medians, quantiles, modes, places and counts, against NumPy, SciPy and pandas."""

import statistics
from fractions import Fraction

import dask.array
import numpy as np
import pandas
import pytest
import scipy.ndimage
import torch
from helpers import assert_same, random_array, seeds
from scipy import ndimage
from windows_by_numpy import MODES, tap_table, values

import graph_ops
from graph_ops import coarsen, rolling
from graph_ops.definitions.reducers.order_statistics import METHODS

DTYPES = ("uint8", "float32", "int16", "float64", "uint64", "int8", "float16", "int64", "uint16", "bool", "int32")


def awkward(random, shape, dtype):
    """Many ties, and the type's extremes. Floats have a few infinities and NaN."""
    x = values(random, shape, dtype)
    x = np.where(random.random(shape) < 0.4, random.choice(x.ravel()[:3], shape), x)
    for special in (np.inf, -np.inf, np.nan) if "float" in dtype else ():
        x.flat[random.integers(0, x.size, 2)] = special
    return x


def exact_quantile(taps, q, method):
    """NumPy's ranks, blended in exact arithmetic."""
    place = np.quantile(np.arange(len(taps)), q, method=method)
    low, high = (sorted(taps)[int(each(place))] for each in (np.floor, np.ceil))
    if low == high or not np.isfinite([float(low), float(high)]).all():
        return low if low == high else low + high
    return Fraction(low) + Fraction(float(place % 1)) * (Fraction(high) - Fraction(low))


def by_rule(table, how, skipna=False, min_count=1, q=0.5, method="linear"):
    """The result of each row of taps, or None where there are too few."""
    found = []
    for row in table.reshape(-1, table.shape[-1]).tolist():
        taps = [
            int(tap) if isinstance(tap, bool) else tap for tap in row if tap is not None and not (skipna and tap != tap)
        ]
        if len(taps) < min_count or any(tap != tap for tap in taps):
            found.append(None if len(taps) < min_count else np.nan)
        else:
            found.append(min(statistics.multimode(taps)) if how == "mode" else exact_quantile(taps, q, method))
    return np.array(found, object).reshape(table.shape[:-1])


def assert_is(found, expected):
    is_missing, data = np.equal(expected, None), np.ma.getdata(found)
    if np.ma.isMaskedArray(found):
        np.testing.assert_array_equal(np.ma.getmaskarray(found), is_missing)
    if data.dtype.kind != "f":
        # Only a share that is not a half passes through a float64, which rounds huge distances.
        for ours, exact in zip(data[~is_missing].tolist(), expected[~is_missing], strict=True):
            assert ours == round(exact) or (
                Fraction(exact).denominator > 2 and abs(ours - exact) <= max(0.5001, 2.0 ** (8 * data.itemsize - 52))
            )
    else:
        error = 4 * np.finfo(data.dtype).eps
        np.testing.assert_allclose(data, np.where(is_missing, np.nan, expected).astype(float), error, error)


def check(seed, shape, kernel, target, how=None):
    random = np.random.default_rng(seed)
    dtype, how, rank = DTYPES[seed % len(DTYPES)], how or ("median", "quantile", "mode")[seed % 3], len(kernel)
    x, footprint = awkward(random, shape, dtype), random.random(kernel) < random.choice([0.7, 2, 2])
    footprint[tuple(k // 2 for k in kernel)] = True
    window = {
        "axes": tuple(range(rank)),
        "mode": random.choice(["shrink", *MODES], rank).tolist(),
        "step": random.choice([1, 1, 1, 2, 3], rank).tolist(),
    }
    options = {"skipna": bool(random.integers(2))}
    options |= {"q": random.choice([0, 1, 0.25, random.random(), random.random()])} if how == "quantile" else {}
    options |= {"method": str(random.choice(METHODS))} if how != "mode" else {}
    if random.random() < 0.3:
        x, options["min_count"] = np.ma.array(x, mask=random.random(shape) < 0.3), int(random.integers(1, 4))
    found = rolling(x, how, footprint=footprint, target=target, **window, **options)
    assert found.dtype == dtype
    assert_is(found, by_rule(tap_table(x, footprint, **window), how, **options))
    return x, {"how": how, "footprint": footprint, **window, **options}, found


SMALL = [
    ((150,), (4,)),
    ((20, 70), (3, 3)),
    ((9, 40, 3), (4, 5)),
    ((5, 6, 35), (2, 3, 3)),
    ((3, 4), (7, 6)),
    ((30, 37), (9,)),
]
LARGE = [
    ((900,), (201,)),
    ((30, 50), (15, 14)),
    ((20, 30, 2), (13, 16)),
    ((6, 9, 20), (5, 6, 7)),
    ((5, 7), (17, 23)),
    ((230, 19), (180,)),
]


@pytest.mark.by_turns("target")
@pytest.mark.parametrize("seed", seeds(36))
def test_small_windows(seed, target):
    check(seed, *SMALL[seed // 3 % len(SMALL)], target)


@pytest.mark.slow
@pytest.mark.by_turns("target")
@pytest.mark.parametrize("seed", seeds(36))
def test_large_windows(seed, target):
    check(seed + 1000, *LARGE[seed // 3 % len(LARGE)], target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_dask(seed):
    x, options, found = check(seed, *(SMALL + LARGE)[6 * (seed % 2) + 1], "cpu")
    lazy = rolling(dask.array.from_array(x, 11, asarray=False), **options).compute()
    np.testing.assert_array_equal(np.ma.filled(lazy, 0), np.ma.filled(found, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [
        ("uint8", (300, 290), 15),
        ("int8", (6, 40, 70), (3, 11, 12)),
        ("uint16", (130, 170), 14),
        ("float32", (120, 200), 7),
        ("float64", (9000,), 1001),
    ],
)
def test_scipys_median_filter_across_several_blocks(dtype, shape, size, target):
    x = values(np.random.default_rng(0), shape, dtype)
    assert_same(
        rolling(x, "median", size, mode="reflect", method="higher", target=target),
        scipy.ndimage.median_filter(x, size),
        0,
    )


@pytest.mark.parametrize("size", [6, 300])
def test_pandas(size, target):
    x = random_array(2000, "float64").round(1)
    x[np.random.default_rng(0).random(2000) < 0.2] = np.nan
    theirs, options = (
        pandas.Series(x).rolling(size, 3),
        {"align": "trailing", "skipna": True, "min_count": 3, "target": target},
    )
    assert_same(rolling(x, "quantile", size, q=0.3, **options), theirs.quantile(0.3).to_numpy())
    assert_same(rolling(x, "std", size, ddof=1, **options), theirs.std().to_numpy(), 1e5)
    assert (
        rolling(x, "count", size, align="trailing", skipna=True, target=target).tolist()
        == pandas.Series(x).rolling(size, 0).count().tolist()
    )


@pytest.mark.by_turns("target")
@pytest.mark.parametrize("how", ["mode", "median"])
@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 3, 2), (6, 7, 8)])
def test_blocks_of_64_bit_labels(factors, how, target):
    random = np.random.default_rng(0)
    x = np.uint64(2**64 - 1) - random.integers(0, 4, (13, 15, 41), np.uint64)
    origin = [-(k // 2) for k in factors]
    assert_is(
        coarsen(x, how, factors, target=target),
        by_rule(tap_table(x, np.ones(factors, bool), (0, 1, 2), "shrink", origin, factors), how),
    )


@pytest.mark.parametrize("how", ["median", "mode"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_adaptive_bins_take_the_fallback(how, dtype, target):
    x = np.nan_to_num(awkward(np.random.default_rng(1), (2, 2, 50), dtype), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
    found = graph_ops.pool(x, how, output_size=3, target=target)
    for number, bin in enumerate((slice(0, 17), slice(16, 34), slice(33, 50))):
        assert_is(found[..., number], by_rule(x[..., bin], how))


@pytest.mark.parametrize("how", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_places(how, dtype, target):
    x = awkward(np.random.default_rng(0), (170, 400), dtype).T
    table = (
        tap_table(x, np.ones((3, 4), bool), (0, 1), ["shrink", "reflect"], step=[2, 1]).astype(float).clip(-1e9, 1e9)
    )
    expected = getattr(np, how)(table.filled(np.inf if how == "argmin" else -np.inf), -1)
    assert_same(rolling(x, how, (3, 4), mode=("shrink", "reflect"), step=(2, 1), target=target), expected, 0)
    planes = np.ascontiguousarray(x[None, None, :6, :9])
    expected = [[getattr(np, how)(planes[0, 0, i : i + 3, j : j + 5]) for j in (0, 4)] for i in (0, 3)]
    assert graph_ops.pool(planes, how, output_size=2, target=target)[0, 0].tolist() == expected


@pytest.mark.by_turns("target")
@pytest.mark.parametrize(
    "options",
    [
        {"how": "median", "size": 3},
        {"how": "median", "size": (2, 3), "mode": "wrap", "step": 2},
        {"how": "quantile", "q": 0.3, "footprint": np.tri(4, dtype=bool)},
        {"how": "std", "ddof": 1, "size": 3},
    ],
)
def test_gradients(options, target):
    x = torch.from_numpy(random_array((6, 7), "float64")).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: rolling(x, **options, target=target), [x], fast_mode=True)


def test_a_gradient_goes_to_the_first_of_equals(target):
    x = torch.tensor([5.0, 2, 2, 2, np.nan, 1, 4, 9], requires_grad=True)
    coarsen(x, "median", 4, skipna=True, target=target).backward(torch.tensor([1.0, 10]))
    assert x.grad.tolist() == [0, 1, 0, 0, 0, 0, 10, 0]


@pytest.mark.parametrize(
    ("how", "options", "message"),
    [
        ("quantile", {"q": 1.5}, "q is 1.5; it must be a number from 0 to 1"),
        ("quantile", {"q": np.nan}, "q is nan"),
        ("quantile", {"q": [0.1, 9]}, "q is 9"),
        ("quantile", {}, "q is None"),
        ("median", {"q": 0.2}, "q is 0.2, but it is only for 'quantile'"),
        ("median", {"method": "hazen"}, "method is 'hazen'; it must be one of 'linear'"),
        ("mean", {"ddof": 1}, "ddof is 1, but it is only for"),
        ("var", {"ddof": "1"}, "ddof is '1'"),
    ],
)
def test_bad_arguments_are_named(how, options, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        rolling(np.zeros(5), how, 3, **options)


@pytest.mark.parametrize("labels", [1, 16, 17, 33, 64, 65])
def test_the_mode_of_few_or_many_labels_under_a_large_footprint(labels):
    random, disk = np.random.default_rng(labels), np.hypot(*np.ogrid[-8:9, -8:9]) <= 8
    x, counts = random.integers(0, labels, (60, 150)).astype(np.int16) * 7 - 20, random.random((60, 150)) < 0.9
    for where in (np.ones_like(counts), counts):
        votes = [ndimage.correlate((where & (x == n)).astype(int), disk, mode="wrap") for n in np.unique(x)]
        actual = graph_ops.rolling(x, "mode", footprint=disk, mode="wrap", where=where, fill=0)
        np.testing.assert_array_equal(actual, np.unique(x)[np.argmax(votes, 0)])
