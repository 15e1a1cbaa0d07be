"""Several arrays, several results, and `where`, against NumPy on each window."""

import tracemalloc

import arm
import dask.array
import numpy as np
import pytest
import xarray
from helpers import random_array, seeds
from numpy.lib.stride_tricks import sliding_window_view
from user_reducers import MaskedMean, TwoSums

import graph_ops

PAIRED = {
    "cov": lambda x, y: np.cov(x, y, ddof=0)[0, 1] if len(x) > 1 else 0.0,
    "corr": lambda x, y: np.corrcoef(x, y)[0, 1] if len(x) > 1 else np.nan,
    "weighted_mean": lambda x, y: np.average(x, weights=y),
}
ALONE = {name: getattr(np, name) for name in ("max", "sum", "mean", "std", "median")} | {"count": len}
PADS = {"reflect": "symmetric", "wrap": "wrap", "constant": "constant", "shrink": "constant"}


def by_windows(function, inputs, where, size, mode, min_count, fill):
    pads = [(k // 2, (k - 1) // 2) for k in size]
    inputs = [np.pad(np.broadcast_to(x, inputs[0].shape).astype("f8"), pads, PADS[mode]) for x in inputs]
    counts = np.pad(where, pads, PADS[mode], **{"constant_values": True} if mode == "constant" else {})
    *windows, counts = (sliding_window_view(x, size) for x in (*inputs, counts & ~np.isnan(sum(inputs))))
    results = np.full(where.shape, fill, "f8")
    for at in (at for at in np.ndindex(where.shape) if counts[at].sum() >= min_count):
        with np.errstate(all="ignore"):
            results[at] = function(*(x[at][counts[at]] for x in windows))
    return results


@pytest.mark.parametrize("seed", seeds(18))
@pytest.mark.by_turns("target")
def test_against_numpy(seed, target):
    random, statistics = np.random.default_rng(seed), PAIRED | ALONE
    how, mode = list(statistics)[seed % 9], list(PADS)[random.integers(4)]
    shape, size, fewest = (3, 9, 21), (1, *random.integers(2, 5, 2).tolist()), int(random.integers(1, 4))
    x = (random.standard_normal(shape) * 50).astype(random.choice(["f4", "f8", "i2"]))
    y = random.uniform(1, 90, shape[seed % 3 :]).astype(random.choice(["f4", "f8", "u1"]))
    if x.dtype.kind == "f":
        x[random.random(shape) < 0.1] = np.nan
    inputs, where = (x, y)[: 1 + (how in PAIRED)], random.random(shape[1:]) < 0.6
    options = {"mode": mode, "where": where, "skipna": True, "min_count": fewest, "fill": -7, "target": target}
    actual = graph_ops.rolling(inputs, how, size, **options)
    expected = by_windows(statistics[how], inputs, np.broadcast_to(where, shape), size, mode, fewest, -7)
    np.testing.assert_allclose(actual, expected, 1e-4, 2e-3 + 0.5 * (actual.dtype.kind != "f"))
    if seed % 2 == 0 and target == "cpu":
        lazy = graph_ops.rolling((dask.array.from_array(x, (2, 5, 8)), *inputs[1:]), how, size, **options)
        np.testing.assert_allclose(lazy.compute(), actual, 1e-5, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e6), ("float64", 1e13), ("int64", 2**62)])
def test_far_from_zero(dtype, offset, target):
    small = np.random.default_rng(0).integers(0, 9, (2, 40))
    x, y = small.astype(dtype) + np.array(offset, dtype)
    for how in ("cov", "corr"):
        expected = [PAIRED[how](*block) for block in np.split(small, 4, axis=1)]
        np.testing.assert_allclose(graph_ops.coarsen((x, y), how, 10, target=target), expected, 1e-5, 1e-6)


class Totals(TwoSums):
    dtypes = ("uint8", "float64")

    def map(self, x, y):
        return x * y, y

    def finish(self, state, count):
        return state[0], state[1], count


def test_several_results_of_every_kind_of_array():
    x, y = random_array((4, 6), "float64"), np.arange(6)
    expected = [own.reshape(4, 3, 2).sum(2) for own in (x * y, y + 0 * x, 1 + 0 * x)]
    labelled = xarray.DataArray(x, dims=("a", "b")), xarray.DataArray(y, dims="b")
    for inputs in ((x, y), (np.ma.array(x), y), (x, dask.array.from_array(y, 4)), labelled):
        results = graph_ops.coarsen(inputs, Totals(), (1, 2))
        assert type(results) is tuple
        assert {type(each) for each in results} == {type(inputs[isinstance(inputs[1], dask.array.Array)])}
        np.testing.assert_allclose([np.asarray(each) for each in results], expected)
    out = tuple(np.empty((3, 4, 3)))
    graph_ops.coarsen((x, y), Totals(), (1, 2), out=out)
    np.testing.assert_allclose(out, expected)


@pytest.mark.slow
def test_masks_labels_and_integers():
    x = np.ma.array([1.0, 2, 3, 4], mask=[0, 1, 0, 0])
    weights = np.ma.array([1.0, 1, 1, 1], mask=[0, 0, 1, 1])
    assert graph_ops.coarsen((x, weights), "weighted_mean", 2).tolist() == [1, None]
    labels = np.uint64([0, 0, 0, 2**63 + 1, 0, 0, 0, 0])
    assert graph_ops.coarsen(labels, "mode", 4, where=labels != 0, fill=0).tolist() == [2**63 + 1, 0]
    series = xarray.DataArray(np.int16([1, 2, 3, 4]), dims="t")
    np.testing.assert_array_equal(graph_ops.coarsen(series, "max", 2, where=series < 2), [1, np.nan])
    both = xarray.Dataset({"a": series, "b": -series})
    assert graph_ops.coarsen((both, series), "cov", 4).to_array().values.tolist() == [[1.25], [-1.25]]
    with pytest.raises(ValueError, match="does not fit dtype uint8"):
        graph_ops.coarsen((np.uint8([200, 200]), np.int64([1, 1])), Totals(), 2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shrink", "reflect"])
@arm.observes_the_process
def test_a_broadcast_input_is_not_expanded(mode):
    x, mask = random_array((32, 512, 512)), np.random.default_rng(0).random((512, 512), np.float32)
    out = graph_ops.rolling((x, mask), MaskedMean(), 3, axes=(1, 2), mode=mode)
    tracemalloc.start()
    graph_ops.rolling((x, mask), MaskedMean(), 3, axes=(1, 2), mode=mode, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3  # a reflected border takes one piece of 8 MB at a time
    np.testing.assert_allclose(out[5], graph_ops.rolling((x[5], mask), MaskedMean(), 3, mode=mode), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"how": "cov"}, "'cov' takes a tuple of two arrays, and was given 1"),
        ({"x": (np.ones(4),) * 2}, "'max' takes one array, and was given 2"),
        ({"x": (np.ones(4), np.ones(3)), "how": "cov"}, r"x\[1\] has shape \(3,\), which does not broadcast"),
        ({"x": (np.ones(4), np.ones((2, 4))), "how": "cov"}, r"x\[1\] has shape \(2, 4\)"),
        ({"where": np.ones(4)}, "where has type float64"),
        ({"where": np.ones(4, bool)}, "give a fill"),
        ({"where": np.ones(4, bool), "fill": 256}, "fill is 256, which the type uint8 cannot hold"),
        ({"fill": "0"}, "fill is '0'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        graph_ops.rolling(**{"x": np.ones(4, np.uint8), "how": "max", "size": 2} | arguments)
