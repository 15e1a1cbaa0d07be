"""xarray, PyTorch, and bad arguments."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
from helpers import seeds
from windows_by_numpy import HOWS

import graph_ops


def climate(seed=0):
    random = np.random.default_rng(seed)
    data = np.where(random.random((23, 7, 10)) < 0.3, np.nan, random.standard_normal((23, 7, 10)))
    coords = {
        "time": pd.date_range("2020-01-01", periods=23),
        "lat": ("lat", np.arange(7), {"units": "degrees_north"}),
        "area": (("lat", "lon"), random.random((7, 10))),
        "model": "control",
    }
    return xarray.DataArray(data, coords, ("time", "lat", "lon"), "temperature", {"units": "K"})


def assert_alike(actual, expected):
    xarray.testing.assert_allclose(actual, expected, atol=1e-7)
    xarray.testing.assert_identical(actual.copy(data=expected.values), expected)


@pytest.mark.parametrize("seed", seeds(3))
def test_rolling_against_xarray(seed, target):
    random, x, how = np.random.default_rng(seed), climate(seed), HOWS[(2 * seed + seed // 3) % 6]
    sizes = {str(name): int(random.integers(2, 6)) for name in random.permutation(x.dims)[: 1 + seed % 2]}
    is_centred, fewest = seed % 3 > 0, int(random.integers(1, 3))
    options = {"align": "center" if is_centred else "trailing", "min_count": fewest, "skipna": True, "target": target}
    with xarray.set_options(use_bottleneck=False):
        expected = getattr(x.rolling(sizes, min_periods=fewest, center=is_centred), how)()
    assert_alike(graph_ops.rolling(x, how, sizes, **options), expected)


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_coarsen_against_xarray(seed, target):
    random, x, how = np.random.default_rng(seed), climate(seed), HOWS[(2 * seed + 1 + seed // 3) % 6]
    factors = {str(name): int(random.integers(2, 5)) for name in random.permutation(x.dims)[: 3 - seed % 3]}
    ours, theirs = (("keep", "pad"), ("trim", "trim"))[seed % 2]
    expected = getattr(x.coarsen(factors, boundary=theirs), how)()
    options = {"boundary": ours, "skipna": True, "min_count": 0, "target": target}
    assert_alike(graph_ops.coarsen(x, how, factors, **options), expected)


def test_a_data_array_on_dask_stays_lazy():
    x = climate()
    lazy = graph_ops.coarsen(x.chunk(time=5, lat=3), "mean", (4, 2), axes=("time", "lat"), skipna=True)
    assert isinstance(lazy.data, dask.array.Array)
    assert_alike(lazy.compute(), x.coarsen(time=4, lat=2, boundary="pad").mean())


def test_an_integer_data_array_follows_xarray():
    x = xarray.DataArray(np.int16([1, 2, 7, 8]), dims="time")
    xarray.testing.assert_identical(graph_ops.coarsen(x, "mean", {"time": 2}), x.coarsen(time=2).mean())
    for how in ("mean", "max", "sum"):
        rolled = graph_ops.rolling(x, how, {"time": 2}, align="trailing", min_count=2)
        xarray.testing.assert_identical(rolled, getattr(x.astype("f8").rolling(time=2), how)())
    assert graph_ops.coarsen(x, "mean", 2, dtype="int16").values.tolist() == [2, 8]


def test_a_dataset_pools_the_variables_that_have_the_dimension():
    x = xarray.Dataset({"t": climate(), "height": ("lat", np.arange(7)), "name": "run"}, attrs={"source": "test"})
    pooled = graph_ops.coarsen(x, "max", {"time": 4}, skipna=True)
    xarray.testing.assert_identical(pooled, x.coarsen(time=4, boundary="pad").max())


@pytest.mark.parametrize(
    "options", [{"tz": "UTC"}, {"tz": "Asia/Tokyo"}, {"calendar": "noleap", "use_cftime": True}], ids=str
)
def test_a_ragged_last_block_of_dates(options):
    days, halves = (
        xarray.date_range("2001-02-26", periods=n, freq=step, **options) for n, step in ((5, "D"), (9, "12h"))
    )
    pooled = graph_ops.coarsen(xarray.DataArray(np.arange(5.0), {"time": days}), "mean", 3)
    assert pooled.values.tolist() == [1, 3.5]
    assert list(pooled.indexes["time"]) == [halves[2], halves[7]]


def test_a_masked_result_keeps_the_fill_value():
    x = np.ma.masked_equal(np.int16([1, 2, -9999, -9999]), -9999)
    assert graph_ops.coarsen(x, "mean", 2, dtype="float32").filled().tolist() == [1.5, -9999]


GRADIENTS = [
    (graph_ops.rolling, "mean", (3, 1, 2), {"mode": "reflect"}),
    (graph_ops.rolling, "max", (1, 3, 1), {"mode": "constant", "cval": 0.2}),
    (graph_ops.coarsen, "sum", (1, 2, 3), {"skipna": True}),
    pytest.param(graph_ops.rolling, "std", (1, 1, 3), {"align": "trailing", "mode": "wrap"}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("function", "how", "size", "options"), GRADIENTS)
def test_tensors_keep_their_gradients(function, how, size, options):
    x = torch.randn(3, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    gaps = torch.zeros(60).index_fill(0, torch.tensor([7] * ("skipna" in options)).long(), torch.nan).view(3, 5, 4)
    with torch.no_grad():
        expected = function(x + gaps, how, size, **options)
    np.testing.assert_allclose(expected, function((x + gaps).detach().numpy(), how, size, **options))
    torch.testing.assert_close(function(x + gaps, how, size, **options), expected)
    assert torch.autograd.gradcheck(lambda x: function(x + gaps, how, size, **options), x)


def test_empty_and_scalar_arrays():
    assert graph_ops.rolling(np.zeros((0, 4), np.uint8), "sum", 3, mode="wrap").shape == (0, 4)
    assert graph_ops.coarsen(np.zeros((2, 4)), "mean", 3, boundary="trim").shape == (0, 1)
    assert graph_ops.rolling(np.array(2.5), "max", 3) == 2.5


IMAGE = np.zeros((4, 6), np.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": (0, -2)}, r"axes is \(0, -2\), which repeats"),
        ({"axes": 2}, "axes is 2, but the array has 2 axes"),
        ({"axes": "x"}, "axes is 'x'"),
        ({"size": 0}, r"size is \[0, 0\]"),
        ({"size": 2.0}, "size is 2.0"),
        ({"size": (3,)}, r"size is \(3,\); it must be one number, or 2"),
        ({"size": {"x": 3}}, "only an xarray DataArray"),
        ({"mode": "edge"}, "mode is 'edge'"),
        ({"align": "left"}, "align is 'left'"),
        ({"how": "midrange"}, "how is 'midrange'"),
        ({"how": np.mean}, "how is <function mean"),
        ({"mode": "constant", "cval": 256}, "cval is 256, which the type uint8 cannot hold"),
        ({"mode": "constant", "cval": 0.5}, "cval is 0.5"),
        ({"mode": "constant", "cval": np.nan}, "cval is nan"),
        ({"min_count": -1}, "min_count is -1"),
        ({"min_count": 9}, "min_count is 9, but the result's type uint8 has no NaN"),
        ({"dtype": "complex64"}, "dtype is 'complex64'"),
        ({"x": IMAGE.astype(complex)}, "x has type complex128"),
        ({"x": ["a", "b"]}, "x has type"),
        ({"x": [[1, 2], [3]]}, "x cannot be read as an array"),
        ({"out": IMAGE}, "out overlaps"),
        ({"out": np.zeros((4, 6))}, "out has type float64"),
        ({"x": climate(), "size": {"depth": 3}}, "size names 'depth'"),
        ({"x": dask.array.ones(9)[dask.array.ones(9) > 0]}, "unknown chunk sizes"),
        ({"x": dask.array.ones(9), "out": np.ones(9)}, "out is given"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(graph_ops.GraphOpsError, match=message):
        graph_ops.rolling(**{"x": IMAGE, "how": "mean", "size": 3} | change)


def test_bad_arguments_of_coarsen_are_named():
    with pytest.raises(graph_ops.GraphOpsError, match="boundary is 'pad'"):
        graph_ops.coarsen(IMAGE, "mean", 2, boundary="pad")
    with pytest.raises(graph_ops.GraphOpsError, match=r"factors is \[2, 0\]"):
        graph_ops.coarsen(IMAGE, "mean", (2, 0))
    with pytest.raises(graph_ops.GraphOpsError, match="the coordinate 'station'"):
        graph_ops.coarsen(xarray.DataArray([1.0, 2], {"station": ["a", "b"]}), "mean", 2)


def test_average_pooling_points_here_for_narrow_integers():
    with pytest.raises(graph_ops.GraphOpsError, match=r"graph_ops\.rolling and graph_ops\.coarsen"):
        graph_ops.avg_pool2d(IMAGE[None], 2)
