"""What a container's own conventions add: names of dimensions, nulls, masks, and variables that are labels."""

import numpy as np
import pandas
import polars
import pyarrow
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal
from scipy import ndimage

from graph_ops import coarsen, rolling

GRID = xarray.DataArray(np.random.default_rng(0).random((6, 8)), dims=("lat", "lon"))
KERNEL = xarray.DataArray([[1, 0, 2], [0, 3, 5]], dims=("lat", "lon"))
NAN, TRAILING = np.nan, {"align": "trailing"}


@pytest.mark.parametrize("axes", [None, ("lon", "lat"), (0, 1)])
@pytest.mark.parametrize("kernel", [KERNEL, KERNEL.T])
def test_a_stencil_is_matched_by_name(kernel, axes):
    options = {"axes": axes, "mode": "reflect"}
    assert_array_equal(
        rolling(GRID, "max", footprint=kernel > 0, **options), ndimage.maximum_filter(GRID, footprint=KERNEL)
    )
    np.testing.assert_allclose(rolling(GRID, "sum", weights=kernel, **options), ndimage.correlate(GRID, KERNEL))


@pytest.mark.parametrize(
    "weights", [{"lon": [1, 2, 3], "lat": KERNEL[:, 2]}, (xarray.DataArray([1, 2, 3], dims="lon"), KERNEL[:, 2])]
)
def test_separable_weights_by_name(weights):
    actual = rolling(GRID.to_dataset(name="rain"), "sum", weights=weights, mode="reflect")["rain"]
    np.testing.assert_allclose(actual, ndimage.correlate(GRID, np.outer([2, 5], [1, 2, 3])))


def test_weights_along_one_named_dimension():
    expected = ndimage.correlate1d(GRID, [1, 2, 3], axis=1)
    np.testing.assert_allclose(rolling(GRID, "sum", weights={"lon": [1, 2, 3]}, mode="reflect"), expected)
    unrelated = xarray.DataArray([1, 2, 3], dims="window")
    np.testing.assert_allclose(rolling(GRID, "sum", weights=unrelated, axes="lon", mode="reflect"), expected)
    with pytest.raises(ValueError, match=r"weights lies along \['lat', 'time'\]"):
        rolling(GRID, "sum", weights=KERNEL.rename(lon="time"))
    with pytest.raises(TypeError, match="only xarray has named dimensions"):
        rolling(GRID.values, "sum", weights={"lon": [1, 2, 3]})


def test_a_variable_with_fewer_dimensions_needs_only_its_own_window():
    data = xarray.Dataset({"rain": GRID, "zonal": GRID[:, 0]})
    xarray.testing.assert_allclose(
        rolling(data, "mean", {"lat": 3, "lon": 3}, min_count=9), data.rolling(lat=3, lon=3, center=True).mean()
    )


@pytest.mark.parametrize("how", ["mean", "max", "min"])
@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_time_bounds_are_coarsened_as_xarray_does(how, calendar):
    edges = xarray.date_range("2020-01-01", periods=7, calendar=calendar).values
    variables = {
        "rain": ("time", np.arange(6.0)),
        "time_bnds": (("time", "side"), np.stack([edges[:-1], edges[1:]], 1)),
    }
    data = xarray.Dataset(variables, {"time": edges[:-1]})
    xarray.testing.assert_identical(coarsen(data, how, {"time": 3}), getattr(data.coarsen(time=3), how)())
    assert rolling(data, how, {"time": 3})["time_bnds"].equals(data["time_bnds"])


@pytest.mark.parametrize(
    "duration", [np.timedelta64(1, "M"), np.timedelta64(7, "D"), np.array(5, "m8[ns]"), pandas.Timedelta("1D")]
)
def test_a_duration_is_not_a_number_of_rows(duration):
    with pytest.raises(ValueError, match=r"factors is .*, but the input has no times"):
        coarsen(GRID, "mean", {"lat": duration})
    with pytest.raises(ValueError, match=r"size is .*, but the input has no times"):
        rolling(GRID.values, "mean", duration)


@pytest.mark.parametrize("kind", [pandas.Series, xarray.DataArray])
def test_a_whole_result_becomes_a_float_where_a_window_may_be_empty(kind):
    assert_array_equal(rolling(kind([1.0, NAN, NAN, NAN, 8]), "argmax", 3, skipna=True, **TRAILING), [2, 1, 0, NAN, 2])
    assert_array_equal(rolling(kind([1, 2, 4, 8]), "sum", footprint=[True, True, False], **TRAILING), [NAN, 1, 3, 6])


def test_arrow_is_pooled_as_a_table_is():
    table = pyarrow.table({"units": [1, None, 4], "price": [1.5, 2, 0.5]}, metadata={"source": "test"})
    expected = pyarrow.table({"units": [1, 1, 4], "price": [1.5, 2, 2]}, metadata={"source": "test"})
    assert rolling(table, "max", 2, **TRAILING).equals(expected, check_metadata=True)
    assert rolling(table.to_batches()[0], "max", 2, **TRAILING) == expected.to_batches()[0]
    assert rolling(table["units"], "max", 2, min_count=2, **TRAILING) == pyarrow.chunked_array([[None] * 3], "int64")
    with pytest.raises(TypeError, match="the column 'name' has type string"):
        rolling(table.append_column("name", [list("abc")]), "max", 2)


def test_a_pandas_array_is_pooled_as_a_series_is():
    actual = rolling(pandas.array([1, None, 4], "Int64"), "sum", 2, **TRAILING)
    pandas.testing.assert_extension_array_equal(actual, pandas.array([1, 1, 4], "Int64"))


def test_groups_and_lazy_frames_are_named():
    frame = pandas.DataFrame({"key": [1, 1, 2], "value": [1.0, 2, 3]})
    for grouped in (frame.groupby("key"), frame.groupby("key")["value"], GRID.groupby("lat"), frame.rolling(2)):
        with pytest.raises(TypeError, match="holds groups or windows"):
            rolling(grouped, "mean", 2)
    with pytest.raises(TypeError, match=r"polars\.LazyFrame; convert it"):
        rolling(polars.LazyFrame({"value": [1, 2]}), "mean", 2)


@pytest.mark.parametrize("is_first_owner", [False, True])
def test_out_gets_its_own_mask_if_it_shares_the_inputs(is_first_owner):
    first = np.ma.array([1.0, 5, 2, 0], mask=[False, True, False, False])
    m, out = (-first, first) if is_first_owner else (first, -first)
    expected = m.copy()
    assert np.shares_memory(m.mask, out.mask)
    rolling(m, "max", 3, out=out)
    assert_array_equal(m.mask, expected.mask)
    assert out.tolist() == rolling(expected, "max", 3).tolist()


def test_a_view_of_a_masked_array_is_written_through():
    whole = np.ma.masked_all(6)
    rolling(np.ma.array([1.0, 5, 2], mask=[False, True, True]), "max", 2, out=whole[1:4])
    assert whole.tolist() == [None, 1, 1, None, None, None]


def test_a_zarr_array_without_shards(monkeypatch):
    """Zarr 2 has no such attribute."""
    stored = zarr.array(np.arange(8.0), chunks=4)
    monkeypatch.delattr(zarr.Array, "shards")
    assert coarsen(stored, "sum", 4).compute().tolist() == [6, 22]
