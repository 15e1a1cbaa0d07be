"""Tables, Zarr arrays and lists go in and come out as their own kind, with their own libraries' results."""

import dask.array
import numpy as np
import pandas
import polars
import polars.testing
import pytest
import xarray
import zarr
from helpers import seeds

import graph_ops

STATISTICS = ("mean", "max", "sum", "std", "median", "min")
SEEDS = seeds(6)


def drawn(seed):
    """Columns with gaps, a statistic, a window and the fewest taps that it needs."""
    random = np.random.default_rng(seed)
    values = random.integers(-99, 99, (4, 61))
    whole, real = (np.where(random.random(61) < 0.3, None, own).tolist() for own in (values[0], values[1] / 4))
    size = int(random.integers(3, 8))
    columns = {"a": values[2], "gaps": whole, "b": values[3] / 8, "real gaps": real, "c": values[3]}
    return columns, STATISTICS[seed % 6], size, int(random.integers(2, size + 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_against_pandas(seed):
    columns, how, size, fewest = drawn(seed)
    frame = pandas.DataFrame(columns, pandas.date_range("2020", periods=61, name="day", tz="UTC"))
    frame = frame.astype(
        {"gaps": ("Int16", "int64[pyarrow]")[seed % 2], "real gaps": ("Float64", "float32")[seed // 2 % 2]}
    )
    frame.attrs["units"], options = "mm", {"skipna": True, "min_count": fewest, "ddof": int(how == "std")}
    actual = graph_ops.rolling(frame, how, size, align="trailing", **options)
    expected = getattr(frame.rolling(size, fewest), how)()
    pandas.testing.assert_frame_equal(actual.astype("f8"), expected, atol=1e-5)
    assert actual.attrs == {"units": "mm"}
    assert type(actual["gaps"].dtype) in (type(frame["gaps"].dtype), pandas.Float64Dtype, pandas.Int64Dtype)
    blocks = frame["b"].resample(f"{size}D")
    expected = getattr(blocks, how)().where(blocks.count() >= fewest)
    pandas.testing.assert_series_equal(graph_ops.coarsen(frame["b"], how, size, **options), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_against_polars(seed):
    columns, how, size, fewest = drawn(seed)
    frame, options = polars.DataFrame(columns), {"align": "trailing", "min_count": fewest, "ddof": int(how == "std")}
    expected = frame.select(getattr(polars.all(), f"rolling_{how}")(size, min_samples=fewest))
    polars.testing.assert_frame_equal(graph_ops.rolling(frame, how, size, **options), expected)
    polars.testing.assert_series_equal(graph_ops.rolling(frame["gaps"], how, size, **options), expected["gaps"])


@pytest.mark.parametrize("seed", SEEDS)
def test_against_xarray(seed):
    columns, how, size, fewest = drawn(seed)
    variables = {name: ("t", np.array(values, None if name in "ac" else float)) for name, values in columns.items()}
    data = xarray.Dataset(variables | {"other": ("z", ["x", "y"])}, {"t": np.arange(61.0)}, {"title": "rain"})
    with xarray.set_options(use_bottleneck=False):
        expected = getattr(data.rolling(t=size, min_periods=fewest, center=True), how)()
    xarray.testing.assert_allclose(graph_ops.rolling(data, how, {"t": size}, skipna=True, min_count=fewest), expected)
    numeric = data.drop_vars("other")
    expected = getattr(numeric.coarsen(t=size, boundary="trim"), how)()
    actual = graph_ops.coarsen(data, how, {"t": size}, boundary="trim", skipna=True, min_count=0)
    xarray.testing.assert_allclose(actual.drop_vars("other"), expected)
    assert actual["other"].equals(data["other"])


@pytest.mark.slow
def test_two_tables_and_where():
    values = np.random.default_rng(0).standard_normal((40, 3))
    frame, index = pandas.DataFrame(values[:, :2], columns=["a", "a"]), pandas.Series(values[:, 2])
    expected = np.stack([pandas.Series(own).rolling(5).corr(index) for own in values.T[:2]], 1)
    np.testing.assert_allclose(graph_ops.rolling((frame, index), "corr", 5, align="trailing", min_count=5), expected)
    np.testing.assert_allclose(graph_ops.coarsen(frame, "max", 40, where=frame < 0), [frame[frame < 0].max()])
    series = polars.Series("n", [1, 2, 3, 4])
    assert graph_ops.coarsen(series, "max", 2, where=series < 2).to_list() == [1, None]
    assert graph_ops.coarsen(series, "max", 2, where=series < 2, fill=0).to_list() == [1, 0]
    with pytest.raises(ValueError, match=r"x\[1\] does not have the input's index"):
        graph_ops.rolling((frame, index[::-1]), "cov", 3)


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_column_that_cannot_be_pooled_is_named(library):
    with pytest.raises(TypeError, match="the column 'city' has type"):
        graph_ops.rolling(library.DataFrame({"rain": [1.0, 2], "city": ["Oslo", "Lima"]}), "max", 2)
    assert graph_ops.rolling(library.DataFrame(), "max", 2).shape == (0, 0)


def test_polars_names_are_kept_even_if_empty_or_like_a_pattern():
    frame = polars.DataFrame({"": [1.0, None], "column_0": [1, 2], "*": [2.0, 3.0], "^a.*$": [None, 4]})
    pooled = graph_ops.rolling(frame, "max", 2, align="trailing", skipna=True)
    assert pooled.to_dict(as_series=False) == {"": [1, 1], "column_0": [1, 2], "*": [2, 3], "^a.*$": [None, 4]}
    assert graph_ops.rolling(polars.Series([1, 2]), "max", 2).name == ""


def test_lists_and_tuples_are_read_by_numpy():
    for given in ([[1, 3], [2, 0]], ((1, 3), (2, 0))):
        assert graph_ops.coarsen(given, "max", 2).tolist() == [[3]]
    with pytest.raises(TypeError, match="x cannot be read as an array"):
        graph_ops.coarsen([[1], [2, 3]], "max", 2)


@pytest.mark.parametrize("chunks", [(7, 5), (25, 31), (2, 30)])
@pytest.mark.filterwarnings("error")
def test_a_zarr_array_is_coarsened_lazily_into_another(chunks, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (100, 31), np.uint8)
    expected = graph_ops.coarsen(x, "max", 3)
    for number, given in enumerate((zarr.create_array({}, data=x, chunks=chunks), dask.array.from_array(x, chunks))):
        graph_ops.coarsen(given, "max", 3).to_zarr(tmp_path / str(number))
        np.testing.assert_array_equal(zarr.open(tmp_path / str(number))[:], expected)
