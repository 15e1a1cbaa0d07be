"""After a few sizes of one statistic, the window's size is an argument of the kernel."""

import dask.array
import numpy as np
import pandas
import pytest
from helpers import random_array, seeds
from scipy import ndimage

import graph_ops
from graph_ops.bench.timing import settle
from graph_ops.runtime import kernels
from graph_ops.runtime.cpu import strided_copy
from graph_ops.runtime.memory.host import HOST

slow = pytest.mark.slow
FILTERS = {"max": ndimage.maximum_filter, "mean": ndimage.uniform_filter, "median": ndimage.median_filter}


@pytest.fixture
def at_run_time(monkeypatch):
    monkeypatch.setattr(kernels, "_is_compiled_in", lambda *_: False)
    graph_ops.memo.forget()
    yield
    graph_ops.memo.forget()


@pytest.mark.parametrize("seed", seeds(18))
def test_against_scipy(seed, at_run_time):
    random, how = np.random.default_rng(seed), list(FILTERS)[seed % 3]
    shape, axes = [
        ((9000,), (0,)),
        ((150, 300), (0, 1)),
        ((70, 90, 3), (0, 1)),
        ((200, 70), (0,)),
        ((20, 30, 40), (0, 1, 2)),
        ((3, 40, 2, 50), (1, 3)),
    ][seed // 3 % 6]
    dtype, mode = (
        random.choice(["uint8", "float32", "float64"]),
        random.choice(["reflect", "wrap", "nearest", "constant"]),
    )
    x = random.integers(0, 256, shape).astype(dtype)
    for _ in range(6):
        longest = 300 if len(shape) == 1 else 40 if how != "median" else 8
        sizes = [int(random.integers(2, min(longest, shape[axis]))) for axis in axes]
        options = {"axes": axes, "mode": mode, "cval": 3}
        actual = graph_ops.rolling(x, how, sizes, **options, **{"method": "higher"} if how == "median" else {})
        expected = FILTERS[how](x.astype("f8"), sizes, **options)
        np.testing.assert_allclose(actual, expected, 1e-5, 0.5001 * (dtype == "uint8" and how == "mean"))


@slow
@pytest.mark.parametrize("how", ["mean", "max", "std", "median"])
def test_gaps_and_whole_windows_as_in_pandas(how, at_run_time):
    x = random_array((3000, 2), "float64")
    x[::97] = np.nan
    for size in (2, 5, 33, 64, 90):
        expected = getattr(pandas.DataFrame(x).rolling(size), how)()
        options = {"axes": 0, "align": "trailing", "skipna": True, "min_count": size, "ddof": int(how == "std")}
        for given in (x, np.asfortranarray(x), np.repeat(x, 2, 0)[::2], dask.array.from_array(x, (700, 2))):
            np.testing.assert_allclose(graph_ops.rolling(given, how, size, **options), expected, 1e-6, 1e-9)


@slow
@pytest.mark.parametrize("how", ["mean", "max"])
def test_a_sweep_stops_compiling_and_a_size_that_recurs_keeps_its_bits(how, fresh_kernels):
    x = random_array((40, 300))
    for size in range(5, 32):
        first = graph_ops.rolling(x, how, size)
    assert len(fresh_kernels) == kernels.WINDOW_SIZES_COMPILED_IN + 1
    settle(lambda: graph_ops.rolling(x, how, 31))
    assert len(fresh_kernels) == kernels.WINDOW_SIZES_COMPILED_IN + 2
    np.testing.assert_array_equal(graph_ops.rolling(x, how, 31), first)


@slow
def test_a_global_pool_over_a_new_length(fresh_kernels):
    for length in range(300, 320):
        x = random_array((3, length))
        np.testing.assert_allclose(graph_ops.coarsen(x, "mean", length, axes=1), x.mean(1, keepdims=True), 0, 1e-6)
    assert len(fresh_kernels) <= kernels.WINDOW_SIZES_COMPILED_IN + 1


@pytest.mark.parametrize("seed", seeds(10))
def test_short_rows(seed):
    random = np.random.default_rng(seed)
    dtype, mode = random.choice(["uint8", "int16", "float32", "float64"]), random.choice(["reflect", "wrap", "mirror"])
    x, size = random.integers(0, 99, (37, 500, random.integers(2, 9))).astype(dtype), int(random.integers(2, 5))
    np.testing.assert_array_equal(graph_ops.rolling(x, "max", size), ndimage.maximum_filter(x, size, mode="nearest"))
    expected = ndimage.correlate1d(x.astype("f8"), np.ones(size), mode=mode)
    np.testing.assert_array_equal(graph_ops.rolling(x, "sum", size, axes=2, mode=mode), expected)
    blocks = np.stack([x[..., start : start + size].mean(-1) for start in range(0, x.shape[2], size)], -1)
    np.testing.assert_allclose(graph_ops.coarsen(x, "mean", size, axes=2, dtype="float32"), blocks, 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_dense_copies_of_views(dtype, monkeypatch):
    monkeypatch.setattr(strided_copy, "_FEWEST_ELEMENTS", 2)
    random = np.random.default_rng(0)
    for _ in range(200):
        x = random.integers(0, 256, (3, random.integers(1, 400), random.integers(1, 20))).astype(dtype)
        cuts = tuple(slice(random.integers(2) or None, None, random.choice([1, 1, -1, 2, -3])) for _ in x.shape)
        view = x[cuts].transpose(random.permutation(3) if random.random() < 0.2 else None).T
        view = np.broadcast_to(view[..., :1], view.shape) if random.random() < 0.1 and view.size else view
        np.testing.assert_array_equal(copy := strided_copy.dense(HOST, view, 2), view)
        assert copy.flags.c_contiguous
