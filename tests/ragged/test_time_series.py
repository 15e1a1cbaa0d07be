"""Spans, groups, periods and halflives, against pandas, polars and xarray."""

import random

import dask.array
import numpy as np
import pandas
import polars
import polars.testing
import pyarrow
import pytest
import xarray
from helpers import seeds
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal
from ticks import options_for, ticks

from graph_ops import coarsen, expanding, rolling, segments

CLOSED = ("right", "left", "both", "neither")
STATISTICS = ("mean", "std", "max", "median", "sum")


def _drawn(seed, target):
    draw = random.Random(seed)
    return draw, STATISTICS[seed % len(STATISTICS)], ticks(seed, 6000 if target == "cpu" else 400)


@pytest.mark.parametrize("seed", seeds(10))
def test_spans_as_in_pandas(target, seed):
    draw, how, frame = _drawn(seed, target)
    size, closed, center = draw.choice(("3s", "5min", "2h", "3D", 1, 4, 75)), draw.choice(CLOSED), draw.random() < 0.4
    options = {"closed": closed, "align": "center" if center else "trailing", "target": target, **options_for(how)}

    def theirs(series):
        return getattr(series.rolling(size, 1, center, closed=closed), how)()

    if (size, closed) != (1, "neither"):
        assert_series_equal(rolling(frame.x, how, size, **options), theirs(frame.x), atol=1e-4)
        expected = frame.assign(x=frame.groupby("key", dropna=False).x.transform(theirs))
        assert_frame_equal(rolling(frame, how, size, groups="key", **options), expected, atol=1e-4)


@pytest.mark.parametrize("seed", seeds(5))
def test_spans_as_in_polars(target, seed):
    draw, how, frame = _drawn(seed, target)
    table, size, closed = (
        polars.from_pandas(frame.reset_index()),
        draw.choice(("3s", "5m", "2h30m")),
        draw.choice(CLOSED),
    )
    window = getattr(polars.col("x"), f"rolling_{how}_by")(
        "time", size, min_samples=1, closed=closed.replace("neither", "none")
    )
    options = {"by": "time", "groups": ["key"], "closed": closed, "align": "trailing", "ddof": int(how == "std")}
    found, expected = rolling(table, how, size, **options, target=target), table.with_columns(window.over("key"))
    if how in ("std", "sum"):  # polars has a null for the deviation of one value, and 0 for the sum of none
        found, expected = (each.with_columns(polars.col("x").fill_nan(None).fill_null(0)) for each in (found, expected))
    polars.testing.assert_frame_equal(found, expected, abs_tol=1e-4)


def test_a_calendar_span_follows_polars():
    days = polars.date_range(polars.date(2024, 1, 1), polars.date(2024, 6, 1), eager=True)
    table = polars.DataFrame({"day": days, "x": np.arange(len(days)) ** 1.5})
    expected = table.with_columns(polars.col("x").rolling_mean_by("day", "1mo"))
    polars.testing.assert_frame_equal(rolling(table, "mean", "1mo", by="day", align="trailing"), expected)


@pytest.mark.parametrize("how", ["sum", "mean", "std"])
@pytest.mark.parametrize("value", [1e300, np.inf, np.nan])
def test_a_huge_value_reaches_only_its_own_windows(target, how, value):
    x = ticks(0, 5000).x.fillna(50)
    spoilt, options = x.copy(), {"align": "trailing", "target": target}
    spoilt.iloc[1234] = value
    holds = (spoilt != x).rolling("6h").max() > 0
    found, clean = (rolling(each, how, "6h", **options) for each in (spoilt, x))
    assert_allclose(found[~holds], clean[~holds], 1e-12)
    assert not (abs(found[holds]) < 1e290).any() and np.isfinite(found[holds]).all() == np.isfinite(value)


@pytest.mark.parametrize("period", ["90s", "7min", "h", "D", "2D", "W", "ME", "MS", "B", pandas.Timedelta("3h")])
@pytest.mark.parametrize("seed", [0, 1])
def test_periods_as_in_pandas(target, period, seed):
    (frame, names) = ticks(seed), ["mean", "first", "last", "median", "count"]
    for how, found in zip(names, coarsen(frame.x, names, period, skipna=True, target=target), strict=True):
        assert_series_equal(found, getattr(frame.x.resample(period), how)())


def test_periods_and_blocks_within_groups(target):
    frame = ticks(3).dropna()
    by_key = frame.x.groupby(frame.key)
    assert_series_equal(coarsen(frame.x, "max", "h", groups=frame.key, target=target), by_key.resample("h").max())
    assert_series_equal(coarsen(frame.x, "median", groups=frame.key, target=target), by_key.median())
    expected = frame.groupby("key", as_index=False).sum()[["x", "key"]]
    assert_frame_equal(coarsen(frame, "sum", groups="key", target=target), expected)
    blocks = frame.x.groupby([frame.key, by_key.cumcount() // 7])
    assert_allclose(coarsen(frame.x, "min", 7, groups=frame.key, boundary="trim"), blocks.min()[blocks.size() == 7])


@pytest.mark.parametrize("every", ["1s", "5m", "1h", "1d", "1w", "1mo"])
def test_periods_as_in_polars(every):
    table = polars.from_pandas(ticks(0).reset_index()).drop_nulls("key")
    expected = table.group_by_dynamic("time", every=every, group_by="key").agg(polars.col("x").mean())
    found = coarsen(table, "mean", every, by="time", groups="key")
    polars.testing.assert_frame_equal(found, expected.sort("key", "time").select(table.columns))


def test_arrow_tables():
    frame = ticks(1).dropna().reset_index()
    table = pyarrow.Table.from_pandas(frame).replace_schema_metadata()
    for function, size in ((rolling, "1h"), (coarsen, "1h")):
        found, expected = (function(each, "mean", size, by="time", groups="key") for each in (table, frame))
        assert_frame_equal(found.to_pandas(), expected)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("chunks", [None, 1000, 45, 7])
def test_months_as_in_xarray(calendar, chunks):
    time = xarray.date_range("2000-01-20", periods=400, calendar=calendar, use_cftime=calendar != "standard")
    values = np.random.default_rng(0).random((3, 400, 5))
    grid = xarray.DataArray(values, {"time": time, "lon": range(5)}, ("lat", "time", "lon"), "t", {"units": "K"})
    grid = grid.isel(time=np.r_[:100, 190:400])
    given = grid.chunk(time=chunks, lon=2) if chunks else grid
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it computed")):
        months, seasons = coarsen(given, "mean", {"time": "MS"}), coarsen(given, "max", groups="time.season")
        weeks = rolling(given, "mean", {"time": "7D"}, align="trailing")
    xarray.testing.assert_allclose(months, grid.resample(time="MS").mean())
    xarray.testing.assert_allclose(seasons, grid.groupby("time.season").max().transpose(*seasons.dims))
    xarray.testing.assert_allclose(weeks[:, :100], grid.rolling(time=7, min_periods=1).mean()[:, :100])
    assert months.attrs == grid.attrs
    both = coarsen(xarray.Dataset({"t": given, "depth": given.lon * 2}), "mean", "MS")
    xarray.testing.assert_allclose(both.t, months)


@pytest.mark.parametrize("seed", seeds(5))
def test_everything_so_far_as_in_pandas(target, seed):
    _, how, frame = _drawn(seed, target)
    options = {"target": target, **options_for(how)}

    def theirs(series):
        return getattr(series.expanding(), how)()

    assert_series_equal(expanding(frame.x, how, **options), theirs(frame.x))
    assert_allclose(expanding(frame.x, how, reverse=True, **options), theirs(frame.x[::-1])[::-1])
    assert_allclose(
        expanding(frame, how, groups="key", **options).x, frame.groupby("key", dropna=False).x.transform(theirs)
    )


@pytest.mark.parametrize("halflife", [0.4, 20, 3000])
def test_halflives_as_in_pandas(target, halflife):
    frame = ticks(0, 6000)
    x, other, options = frame.x.copy(), frame.x.shift(3) + frame.x, {"skipna": True, "target": target}
    x.iloc[1000:4000] = np.nan  # over which every weight would underflow
    assert_series_equal(expanding(x, "mean", halflife=halflife, **options), x.ewm(halflife=halflife).mean())
    x, span = frame.x, pandas.Timedelta(seconds=60 * halflife)
    weighted, options = x.ewm(halflife=halflife), options | {"halflife": halflife}
    assert_allclose(expanding(x, "sum", **options), weighted.sum())
    assert_allclose(expanding(x, "var", ddof=1, **options), weighted.var(), 1e-6, 1e-9)
    assert_allclose(expanding((x, other), "cov", **options)[9:], weighted.cov(other, bias=True)[9:], 1e-6, 1e-9)
    assert_allclose(expanding((x, other), "corr", **options)[9:], weighted.corr(other)[9:], 1e-5)
    expected = x.ewm(halflife=span, times=x.index.tz_convert(None)).mean()
    assert_allclose(expanding(x, "mean", **options | {"halflife": span}), expected)


@pytest.mark.parametrize("how", ["min", "max", "first", "last", "mean", "median", "std", "count"])
def test_dates_as_values(target, how):
    frame = ticks(2, 500).reset_index().dropna(subset="key")
    frame["time"], frame["wait"] = (
        frame.time.where(frame.x.notna()).dt.as_unit("us"),
        frame.time.diff().dt.as_unit("us"),
    )
    frame = frame.drop(columns="x")
    found = coarsen(frame, how, groups="key", target=target, **options_for(how))
    expected = getattr(frame.groupby("key", as_index=False), how)()[found.columns]
    assert found.dtypes.equals(expected.dtypes)
    for name in ("time", "wait"):
        assert abs(found[name] - expected[name]).max() <= (0 if how == "count" else pandas.Timedelta("2us"))
    table = polars.from_pandas(frame)
    assert_frame_equal(coarsen(table, how, groups="key", **options_for(how)).to_pandas(), found)
    assert_frame_equal(coarsen(table.to_arrow(), how, groups="key", **options_for(how)).to_pandas(), found)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: dask.array.from_array(x, 2)])
def test_a_missing_date_acts_as_nan(wrap):
    days = np.array(["2020-01-05", "NaT", "2020-01-01", "2020-01-03", "2020-01-09"], "M8[D]")
    for skipna, expected in ((False, [0, 1, 1, 3, 4]), (True, [0, 0, 2, 3, 4])):
        np.testing.assert_array_equal(rolling(wrap(days), "max", 2, skipna=skipna), days[expected], strict=True)
    np.testing.assert_array_equal(segments(wrap(days), "first", [0, 0, 2]), days[[1, 0]])
    with pytest.raises(TypeError, match="how is 'sum', but x has type datetime64"):
        rolling(wrap(days), "sum", 2)


X, TIMES = np.arange(5.0), np.array([0, 1, 2, 1, 3]).astype("M8[s]")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rolling(X, "sum", "2s", by=TIMES), "by decreases at position 3"),
        (lambda: coarsen(X, "sum", "2s", by=TIMES, groups=[0, 1, 0, 0, 1]), "within a group at position 3"),
        (lambda: rolling(X, "sum", 2, by=[0, 1, np.nan, 3, 4]), "by is missing or infinite at position 2"),
        (
            lambda: rolling(X[:2], "sum", "2s", by=np.array(["NaT", "2020"], "M8[s]")),
            "missing or infinite at position 0",
        ),
        (lambda: rolling(X, "sum", 2, by=[1, 2]), r"by has shape \(2,\)"),
        (lambda: rolling(X, "sum", 2, groups=[1, 2]), r"groups has shape \(2,\)"),
        (lambda: rolling(X, "sum", "2s"), "give by="),
        (lambda: rolling(X, "sum", 2, by=np.sort(TIMES)), "size is 2 and by has type datetime64"),
        (lambda: rolling(X, "sum", "1ME", by=np.sort(TIMES)), "not a fixed duration"),
        (lambda: rolling(X, "sum", -1, by=X), "size is -1"),
        (lambda: rolling(X, "sum", 2, by=X, mode="wrap"), "mode is given"),
        (lambda: rolling(X, "sum", 2, closed="open"), "closed is 'open'"),
        (lambda: coarsen(X, "sum", "fortnight", by=np.sort(TIMES)), "factors is 'fortnight'"),
        (lambda: coarsen(X, "sum", "1ns", by=np.sort(TIMES)), "bins"),
        (lambda: rolling(ticks(0, 5), "sum", 2, groups="symbol"), "groups names 'symbol'"),
        (lambda: expanding(X, "max", halflife=2), "since a halflife is given"),
        (lambda: expanding(X, "mean", halflife=0), "halflife is 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_no_rows():
    frame = ticks(0).iloc[:0]
    assert_frame_equal(rolling(frame, "mean", "1h", groups="key"), frame)
    assert len(coarsen(frame.x, "mean", "h")) == len(expanding(frame.x, "mean", halflife="1h")) == 0
