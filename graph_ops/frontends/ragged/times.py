"""Durations and calendar periods. pandas, polars and xarray parse them, and know the calendars and time zones."""

from __future__ import annotations

import datetime
import math
import numbers
import re
import sys
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.bounds import MOST_ROWS
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line
from graph_ops.frontends.array_kinds import is_instance
from graph_ops.frontends.ragged.columns import Coordinate, is_arrow, is_cftime, is_polars, pandas_for


def is_duration(size: Any) -> bool:
    """Or a calendar period, or holds either."""
    if isinstance(size, np.ndarray):
        return bool(size.dtype.kind == "m")
    if isinstance(size, (list, tuple, Mapping)):
        return any([is_duration(each) for each in (size.values() if isinstance(size, Mapping) else size)])  # noqa: C419
    return isinstance(size, (str, datetime.timedelta, np.timedelta64)) or is_instance(size, "pandas", "DateOffset")


def _polars_step(text: Any, start: Any) -> Any:
    """From the first element of the series `start`, or None if the text is no duration to polars."""
    try:
        return start.dt.offset_by(text) - start if isinstance(text, str) else None
    except sys.modules["polars"].exceptions.PolarsError:
        return None


def _as_timedelta(name: str, size: Any, by: Coordinate) -> np.timedelta64:
    size = size[()] if isinstance(size, np.ndarray) else size
    if isinstance(size, (np.timedelta64, datetime.timedelta)):
        return size.to_timedelta64() if hasattr(size, "to_timedelta64") else np.timedelta64(size)
    if is_polars(by.column):
        start = sys.modules["polars"].Series(np.zeros(1, "M8[ns]"))
        if (step := _polars_step(size, start)) is not None and not is_calendar_span(size, by):
            return np.timedelta64(step.to_numpy()[0])
    pandas = pandas_for(f"{name}={size!r}")
    try:
        if isinstance(size, str) and not re.search("[A-Za-z:]", size):
            raise ValueError("it has no unit")
        text = size if isinstance(size, str) else size.freqstr
        return np.timedelta64(pandas.Timedelta("1" * text[0].isalpha() + text).to_timedelta64())
    except ValueError as error:
        raise ArgumentError(f"{name} is {size!r}, which is not a fixed duration: {one_line(error)}") from None


def is_calendar_span(size: Any, by: Coordinate) -> bool:
    """polars takes months, and in a time zone days, as the calendar has them."""
    if not (is_polars(by.column) and isinstance(size, str)):
        return False
    units = "mo|q|y|d|w" if getattr(by.column.dtype, "time_zone", None) else "mo|q|y"
    return re.search(rf"\d({units})(\d|$)", size) is not None


def span_of(name: str, size: Any, by: Coordinate) -> Any:
    """A size in the coordinate's units: a fraction, or a float for a coordinate of floats."""
    if is_duration(size) != by.is_time or not (by.is_time or isinstance(size, numbers.Real)):
        raise ArgumentTypeError(
            f"{name} is {size!r} and by has type {by.dtype}; it must be a {'duration' if by.is_time else 'number'}"
        )
    if not by.is_time:
        span = (
            0 if not math.isfinite(size) else float(size) if by.dtype.kind == "f" else Fraction(np.asarray(size).item())
        )
    else:
        duration, unit = _as_timedelta(name, size, by), np.ones((), by.dtype.str.replace("M8", "m8"))
        if np.datetime_data(duration.dtype)[0] in ("Y", "M", "generic"):
            raise ArgumentError(f"{name} is {size!r}, which is not a fixed duration")
        finer = np.result_type(duration, unit)
        # Each unit is converted alone, since a long duration may not fit the finer one.
        ratio = Fraction(*(int(np.ones((), each.dtype).astype(finer).view(np.int64)) for each in (duration, unit)))
        span = int(duration.view(np.int64)) * ratio
    if span <= 0 or isinstance(size, bool):
        raise ArgumentError(f"{name} is {size!r}; it must be finite, and above 0")
    return span


class Periods(NamedTuple):
    starts: Array  # the least value of the coordinate in each
    labels: Any  # an array of the coordinate's own library


def _check_count(period: Any, count: Any) -> None:
    if not 0 <= count <= MOST_ROWS:
        raise ArgumentError(
            f"factors is {period!r}, which gives about {count:.0f} bins; from 0 to {MOST_ROWS} are supported"
        )


def _in_units(times: Array, by: Coordinate) -> Array:
    """Rounded up, so that they still divide the coordinate's values in the same places."""
    floors = times.astype(by.dtype)
    return floors.view(np.int64) + (floors < times)


def _pandas_periods(period: Any, by: Coordinate, ends: Array) -> Periods:
    """The bins of `resample` depend only on the first and the last time."""
    pandas = pandas_for(f"factors={period!r}")
    kind = by.column.type if is_arrow(by.column) else getattr(by.column, "dtype", None)
    zone, index = getattr(kind, "tz", None) or getattr(kind, "time_zone", None), pandas.Index(ends.view(by.dtype))
    index = index.tz_localize("UTC").tz_convert(zone) if zone else index
    try:
        rule = pandas.tseries.frequencies.to_offset(
            pandas.Timedelta(period) if isinstance(period, np.timedelta64) else period
        )
        if rule.n <= 0:
            raise ValueError("it must be above 0")
        if isinstance(rule, pandas.offsets.Tick):
            _check_count(period, (index[1] - index[0]) / pandas.Timedelta(rule))
        series = pandas.Series(0, index)
        labels = starts = series.resample(rule).size().index
        if pandas.Grouper(freq=rule).closed == "right":  # such a bin ends with the whole day that labels it
            days = series.resample(rule, label="left").size().index.tz_localize(None) + pandas.Timedelta(days=1)
            starts = days.tz_localize(zone, ambiguous=np.ones(len(days), bool), nonexistent="shift_forward")
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"factors is {period!r}, which pandas cannot resample by: {one_line(error)}") from None
    return Periods(_in_units(starts.values, by), labels)


def _polars_periods(period: Any, by: Coordinate, ends: Array) -> Periods | None:
    polars, kind = sys.modules["polars"], by.column.dtype
    first, last = (polars.Series([int(end)]).cast(kind) for end in ends)
    period = period.astype("m8[us]").item() if isinstance(period, np.timedelta64) else period
    step = period if isinstance(period, datetime.timedelta) else _polars_step(period, first)
    if step is None or kind == polars.Duration:
        return None
    try:
        length = step if isinstance(step, datetime.timedelta) else step[0]
        if length and (last - first)[0] / length < len(by.values):
            of_range = polars.date_range if kind == polars.Date else polars.datetime_range
            start, end = polars.lit(first).dt.truncate(period).first(), polars.lit(last).first()
            labels = polars.select(of_range(start, end, period)).to_series().cast(kind)
        else:  # most bins would be empty, and polars leaves those out
            labels = by.column.dt.truncate(period).unique().sort()
    except polars.exceptions.PolarsError as error:
        raise ArgumentError(f"factors is {period!r}, which polars cannot bin by: {one_line(error)}") from None
    return Periods(_in_units(labels.to_numpy(), by), labels)


def _calendar_periods(period: Any, by: Coordinate) -> Periods:
    xarray, times = sys.modules["xarray"], by.column.sort_values()
    try:
        counts = xarray.DataArray(np.ones(len(times)), {"time": times}).resample(time=period).count().fillna(0)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"factors is {period!r}, which xarray cannot resample by: {one_line(error)}") from None
    lengths = counts.values.astype(np.int64)
    return Periods(times.asi8[np.cumsum(lengths) - lengths], counts.indexes["time"])


def periods_of(period: Any, by: Coordinate, ends: Array) -> Periods:
    """The bins that cover the coordinate's two `ends`. A number cuts at its multiples."""
    if not (by.is_time and is_duration(period)):
        span = span_of("factors", period, by)
        first, last = (int(end.item() // span) for end in ends)
        _check_count(period, last - first)
        labels = np.arange(first, last + 1) * (int(span) if span % 1 == 0 else float(span))
        return Periods(np.ceil(labels).astype(np.int64) if by.values.dtype.kind != "f" and span % 1 else labels, labels)
    if is_cftime(by.column):
        return _calendar_periods(period, by)
    return (_polars_periods(period, by, ends) if is_polars(by.column) else None) or _pandas_periods(period, by, ends)
