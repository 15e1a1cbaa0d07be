"""Reads a coordinate, or the keys of groups, from any library's column into NumPy's arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops import forks
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, ArgumentTypeError, importing_for, one_line
from graph_ops.frontends.array_kinds import given, is_cupy, is_instance, is_torch
from graph_ops.frontends.taps import as_numpy
from graph_ops.runtime.cpu.row_bounds import rises_in_each_group

NOT_A_TIME = -(2**63)


def is_pandas(column: Any) -> bool:
    return type(column).__module__.startswith("pandas") or is_instance(column, "pandas", "Index")


def is_polars(column: Any) -> bool:
    return is_instance(column, "polars", "Series")


def is_arrow(column: Any) -> bool:
    return is_instance(column, "pyarrow", "Array") or is_instance(column, "pyarrow", "ChunkedArray")


def is_cftime(column: Any) -> bool:
    return is_instance(column, "xarray", "CFTimeIndex")


def on_host(name: str, column: Any, rows: int | None) -> Array:
    column = given(name, column)
    try:
        array = as_numpy(name, column) if is_torch(column) or is_cupy(column) else np.asanyarray(column)
    except (ValueError, TypeError) as error:
        raise ArgumentTypeError(f"{name} cannot be read as an array: {one_line(error)}") from None
    if array.ndim != 1 or rows not in (None, len(array)):
        wanted = "one axis" if rows is None else f"one value for each of the {rows} rows"
        raise ArgumentError(f"{name} has shape {array.shape}; it must have {wanted}")
    return array


class Coordinate(NamedTuple):
    values: Array  # int64 or float64
    dtype: np.dtype[Any]  # of the column; for dates and durations the values count its unit
    column: Any  # as it was given, with its time zone or calendar

    @property
    def is_time(self) -> bool:
        return self.dtype.kind in "Mm"


def coordinate_of(column: Any, rows: int) -> Coordinate:
    """Dates that have a time zone are read in UTC."""
    if is_instance(column, "xarray", "DataArray") and column.ndim == 1:
        column = column.to_index()
    values = column
    if is_cftime(column):
        values = column.asi8.view("M8[us]")
    elif is_pandas(column) and column.dtype.kind in "Mm":
        pandas = sys.modules["pandas"]
        column = (pandas.DatetimeIndex if column.dtype.kind == "M" else pandas.TimedeltaIndex)(column, copy=False)
        values = column.values
    array = on_host("by", values, rows)
    if np.ma.is_masked(array):
        raise ArgumentError(f"by is missing at position {np.argmax(np.ma.getmask(array))}")
    if array.dtype.kind not in "iufMm" or (array.dtype == np.uint64 and array.max(initial=0) >= 2**63):
        raise ArgumentTypeError(f"by has type {array.dtype}; it must hold dates, durations, or numbers within int64")
    array = np.asarray(array, array.dtype.newbyteorder("="))
    if array.dtype.kind in "Mm" and np.datetime_data(array.dtype)[0] in "YM":  # these differ in length
        array = array.astype(f"{array.dtype.kind}8[D]")
    numbers = array.view(np.int64) if array.dtype.kind in "Mm" else array
    return Coordinate(np.asarray(numbers, np.float64 if array.dtype.kind == "f" else np.int64), array.dtype, column)


def check_order(by: Coordinate, starts: Array, order: Callable[[], Array]) -> None:
    """The coordinate is in the `order` of its groups, which begin at `starts`. A position is the caller's."""
    values, is_used = by.values, starts[:-1] < starts[1:]

    def are_missing(values: Array) -> Any:
        return values == NOT_A_TIME if by.is_time else ~np.isfinite(values)

    heads, tails = starts[:-1][is_used], starts[1:][is_used] - 1
    if rises_in_each_group(values, starts) and not are_missing(values[np.append(heads, tails)]).any():
        return
    if (is_missing := are_missing(values)).any():
        raise ArgumentError(f"by is missing or infinite at position {order()[is_missing].min()}")
    position = order()[np.setdiff1d(np.flatnonzero(values[1:] < values[:-1]) + 1, heads)].min()
    raise ArgumentError(
        f"by decreases {'within a group ' * (len(heads) > 1)}at position {position}; sort the rows first"
    )


def _dense_codes(keys: Array) -> tuple[Array, int]:
    if keys.dtype.kind in "iub" and len(keys):
        low, high = int(keys.min()), int(keys.max())
        if high - low <= 4 * len(keys) + 256 and high < 2**63:  # a code that no row has costs little
            return keys if low == 0 else np.subtract(keys, low, dtype=np.int64), high - low + 1
    uniques, codes = np.unique(keys, return_inverse=True)
    return codes, len(uniques)


def _codes(column: Any, rows: int) -> tuple[Array, int]:
    """Numbers that rise with the keys, and a bound on them. A missing key gets the last."""
    if is_polars(column):
        polars = sys.modules["polars"]
        if not column.dtype.is_integer() or column.has_nulls():
            uniques = column.drop_nulls().unique().sort()
            if column.dtype in (polars.String, polars.Categorical, polars.Enum):
                codes = column.cast(polars.Enum(uniques.cast(polars.String))).to_physical().cast(polars.Int32)
            else:
                codes = column.rank("dense").cast(polars.Int32) - 1
            return on_host("groups", codes.fill_null(len(uniques)), rows), len(uniques) + 1
    elif is_arrow(column):
        with forks.postponed:
            from pyarrow.compute import rank
        encoded = (column.combine_chunks() if hasattr(column, "chunks") else column).dictionary_encode()
        places = np.append(
            rank(encoded.dictionary, tiebreaker="dense").to_numpy().astype(np.int32) - 1, len(encoded.dictionary)
        )
        return places[on_host("groups", encoded.indices.cast("int64").fill_null(-1), rows)], len(places)
    elif is_pandas(column) and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub"):
        return _factorised(column, rows)
    keys = on_host("groups", column, rows)
    if np.ma.is_masked(keys):
        codes, count = _codes(np.ma.getdata(keys), rows)
        return np.where(np.ma.getmask(keys), count, codes), count + 1
    return _factorised(keys, rows) if keys.dtype == object else _dense_codes(np.asarray(keys))


def _factorised(column: Any, rows: int) -> tuple[Array, int]:
    pandas = pandas_for("groups of Python objects")
    if isinstance(column.dtype, pandas.CategoricalDtype):
        categorical = pandas.Categorical(column)
        codes, count = categorical.codes, len(categorical.categories)
    else:
        codes, uniques = pandas.factorize(column, sort=True)
        count = len(uniques)
    codes = on_host("groups", codes, rows)
    return (np.where(codes < 0, np.int32(count), codes) if codes.min(initial=0) < 0 else codes), count + 1


def group_codes(columns: Sequence[Any], rows: int) -> tuple[Array, int]:
    """The same for the combinations of several keys."""
    codes, count = _codes(columns[0], rows)
    for more, factor in (_codes(column, rows) for column in columns[1:]):
        codes, count = _dense_codes(codes.astype(np.int64) * factor + more)
    return codes, count


def pandas_for(feature: str) -> Any:
    with forks.postponed, importing_for(feature):
        import pandas
    return pandas
