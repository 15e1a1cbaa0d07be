"""From coordinates, keys and sizes to the bounds that a kernel takes."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.bounds import MOST_ROWS, Bounds
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.checks import choice, integers, is_integer
from graph_ops.frontends.ragged import times
from graph_ops.frontends.ragged.columns import Coordinate, check_order, coordinate_of, group_codes
from graph_ops.runtime.cpu.row_bounds import first_from, moved, sorted_by_key

DECAYING_STATISTICS = ("sum", "mean", "var", "std", "cov", "corr")
_CLOSED = ("right", "left", "both", "neither")


class RowQuery(NamedTuple):
    """The arguments that define windows along one axis. `size` is also `coarsen`'s factor, and the halflife."""

    function: str  # "rolling", "coarsen", "expanding" or "segments"
    size: Any = None
    by: Any = None
    groups: Any = None  # a container replaces names with a list of columns
    closed: Any = "right"
    reverse: Any = False
    offsets: Any = None
    ids: Any = None
    count: Any = None
    follows_polars: bool = False  # then equal times share a trailing window, and an empty bin is left out

    @property
    def size_name(self) -> str:
        return {"rolling": "size", "coarsen": "factors"}.get(self.function, "halflife")

    @property
    def needs_own_times(self) -> bool:
        return self.by is None and times.is_duration(self.size)


class BinLabels(NamedTuple):
    """What `coarsen` knows of each output."""

    rows: Array  # a row of its group, which for a block of rows is its first
    periods: Any = None  # its period's label


class Grouping:
    """Rows in the order of their groups, which start at `offsets`. `places` is None if they are so already."""

    def __init__(self, offsets: Array, places: Array | None = None) -> None:
        self.offsets, self.places = offsets, places

    def arranged(self, values: Array) -> Array:
        return values if self.places is None else moved(values, self.places)

    @functools.cached_property
    def order(self) -> Array:
        return self.arranged(np.arange(self.offsets[-1], dtype=np.int32))


class RowWindows(NamedTuple):
    axis: AxisWindow
    arrays: tuple[Any, ...] = ()
    groups: Grouping | None = None  # if given, the windows lie over the rows in that order
    kept: Array | None = None  # or over only these places in it
    labels: BinLabels | None = None

    @property
    def bounds(self) -> Bounds:
        assert self.axis.bounds
        return self.axis.bounds


def into_segments(bounds: Bounds, count: int) -> AxisWindow:
    return AxisWindow(bins=count, fit="bins", bounds=bounds)


def _grouped(query: RowQuery, rows: int) -> Grouping:
    if rows > MOST_ROWS:
        raise ArgumentError(f"the axis has {rows} rows; the limit is {MOST_ROWS}")
    if query.groups is None:
        return Grouping(np.array([0, rows], np.int32))
    offsets, places = sorted_by_key(*group_codes(query.groups, rows), gives_order=False)
    return Grouping(offsets[np.append(True, offsets[1:] > offsets[:-1])], places)


def _coordinate(query: RowQuery, rows: int, groups: Grouping) -> Coordinate:
    if query.by is None:
        raise ArgumentError(f"{query.size_name} is {query.size!r}, but the input has no times of its own; give by=")
    by = coordinate_of(query.by, rows)
    by = by._replace(values=groups.arranged(by.values))
    check_order(by, groups.offsets, lambda: groups.order)
    return by


def _first_beyond(values: Array | None, starts: Array, shift: Any, skips_equal: bool) -> Array:
    if isinstance(shift, Fraction):
        shift, skips_equal = math.floor(shift), skips_equal or shift.denominator > 1
    return first_from(values, starts, shift, skips_equal)


def _calendar_starts(query: RowQuery, by: Coordinate, groups: Grouping, skips_equal: bool) -> Array:
    try:
        earlier = coordinate_of(by.column.dt.offset_by(f"-{query.size}"), len(by.values))
        earlier = earlier._replace(values=groups.arranged(earlier.values))
        check_order(earlier, groups.offsets, lambda: groups.order)
    except Exception as error:
        raise ArgumentError(
            f"size is {query.size!r}, but a window's start would not keep to the order of by; give a fixed duration"
        ) from error
    return first_from(by.values, groups.offsets, 0, skips_equal, (earlier.values, groups.offsets))


def _rolling(query: RowQuery, arguments: ArrayArguments, rows: int) -> RowWindows:
    closed, groups = choice("closed", query.closed, _CLOSED), _grouped(query, rows)
    has_left, has_right, starts = closed in ("left", "both"), closed in ("right", "both"), groups.offsets
    is_trailing = choice("align", arguments.align, ("center", "trailing")) == "trailing"
    if query.by is None and not times.is_duration(query.size):
        window = arguments._replace(size=query.size, axes=0).axis_windows(1)[0]
        values, before, after = None, window.begin + 1, window.end
    else:
        by = _coordinate(query, rows, groups)
        if as_list(arguments.origin) != [0]:
            raise ArgumentError(f"origin is {arguments.origin!r}, but it counts rows, and size is a span of by")
        values, is_calendar = by.values, is_trailing and times.is_calendar_span(query.size, by)
        span: Any = None if is_calendar else times.span_of("size", query.size, by)
        before, after = (span, 0) if is_trailing else (span / 2, span / 2)
    if before is None:
        firsts = _calendar_starts(query, by, groups, not has_left)
    else:
        firsts = _first_beyond(values, starts, -before, not has_left)
    if after == 0 and has_right and not (query.follows_polars and query.by is not None):
        return RowWindows(AxisWindow(bounds=Bounds("trailing", "int32", False)), (firsts,), groups)
    axis = AxisWindow(bounds=Bounds("spans", "int32", after == 0 and not has_right))
    return RowWindows(axis, (firsts, _first_beyond(values, starts, after, has_right)), groups)


def _numbered(counts: Array) -> tuple[Array, Array, Array]:
    """For runs of these lengths: where each starts, and each element's run and its number within it."""
    starts, runs = np.append(0, np.cumsum(counts)), np.repeat(np.arange(len(counts)), counts)
    return starts, runs, np.arange(len(runs)) - starts[runs]


def _period_bins(query: RowQuery, by: Coordinate, starts: Array) -> tuple[Array, Array, Any]:
    """Each bin's first place, its group's, and its label. A group has the bins from its first time to its last."""
    values = by.values
    if not len(values):
        return starts[:0], starts[:0], by.column[:0]
    ends = values[starts[:-1]], values[starts[1:] - 1]
    periods = times.periods_of(query.size, by, np.array([ends[0].min(), ends[1].max()]))
    low, high = (np.searchsorted(periods.starts[1:], end, "right") for end in ends)
    if query.follows_polars and (high - low).sum() > len(values):
        bins = np.searchsorted(periods.starts[1:], values, "right")
        firsts = np.union1d(starts[:-1], np.flatnonzero(np.diff(bins)) + 1)
        return firsts, firsts, periods.labels[bins[firsts]]
    if (count := (high - low + 1).sum()) > MOST_ROWS:
        raise ArgumentError(f"factors is {query.size!r}, which gives {count} bins; the limit is {MOST_ROWS}")
    bin_starts, runs, bins = _numbered(high - low + 1)
    bins += low[runs]
    firsts = first_from(values, starts, 0, False, (periods.starts[bins], bin_starts))
    firsts[bin_starts[:-1]] = starts[:-1]
    kept = np.flatnonzero(np.diff(firsts, append=len(values))) if query.follows_polars else slice(None)
    is_whole = len(starts) == 2 and not query.follows_polars  # an index then keeps its frequency
    return (
        firsts[kept],
        starts[runs][kept],
        periods.labels[low[0] : high[0] + 1] if is_whole else periods.labels[bins[kept]],
    )


def _coarsening(query: RowQuery, arguments: ArrayArguments, rows: int) -> RowWindows:
    groups, trims = _grouped(query, rows), choice("boundary", arguments.edges, ("keep", "trim")) == "trim"
    starts, kept, periods = groups.offsets, None, None
    if query.size is None and query.by is None:
        firsts = keys = starts[:-1]
    elif query.by is None and not times.is_duration(query.size):
        (factor,), lengths = integers("factors", query.size, 1), np.diff(starts)
        if trims:
            _, runs, numbers = _numbered(lengths)
            kept, lengths = np.flatnonzero(numbers < (lengths - lengths % factor)[runs]), lengths - lengths % factor
            starts, rows = np.append(0, np.cumsum(lengths)), len(kept)
        _, runs, numbers = _numbered(-(-lengths // factor))
        firsts = keys = starts[runs] + numbers * factor
    elif trims:
        raise ArgumentError(f"boundary is 'trim', but it is only for blocks of rows, and factors is {query.size!r}")
    else:
        firsts, keys, periods = _period_bins(query, _coordinate(query, rows, groups), starts)
    offsets = np.append(firsts, rows).astype(np.int32)
    bounds = Bounds("offsets", "int32", bool((offsets[1:] == offsets[:-1]).any()))
    keys = keys if kept is None else kept[keys]
    labels = BinLabels(keys if groups.places is None else groups.order[keys], periods)
    return RowWindows(into_segments(bounds, len(firsts)), (offsets,), groups, kept, labels)


def _decay(query: RowQuery, arguments: ArrayArguments, rows: int, groups: Grouping | None) -> tuple[str, Any]:
    for how in as_list(arguments.how):
        choice("how", how, DECAYING_STATISTICS, ", since a halflife is given")
    if query.by is None and not times.is_duration(query.size):
        if not (is_integer(query.size) or isinstance(query.size, (float, np.floating))) or not query.size > 0:
            raise ArgumentError(f"halflife is {query.size!r}; it must be a duration, or a number above 0")
        return "constant", [0.5 ** (1 / query.size)]
    by, factors = _coordinate(query, rows, groups or _grouped(query, rows)), np.zeros(rows + 1)
    np.subtract(by.values[:-1], by.values[1:], out=factors[1:-1], casting="unsafe")
    if groups:
        factors[groups.offsets] = 0
    factors *= 1 / float(times.span_of("halflife", query.size, by))
    return "varying", np.exp2(factors, out=factors)


def _expanding(query: RowQuery, arguments: ArrayArguments, rows: int) -> RowWindows:
    groups, reverse = None if query.groups is None else _grouped(query, rows), bool(query.reverse)
    kind = "from_on" if reverse else "so_far"
    arrays: list[Any] = []
    if groups:
        ends = np.repeat(groups.offsets[1:] if reverse else groups.offsets[:-1], np.diff(groups.offsets))
        kind, arrays = ("spans", [np.arange(rows, dtype=np.int32), ends]) if reverse else ("trailing", [ends])
    decay = ""
    if query.size is not None:
        decay, factors = _decay(query, arguments, rows, groups)
        arrays.append(factors)
    elif query.by is not None:
        raise ArgumentError("by is given, but it only measures distances for a halflife, and there is none")
    axis = AxisWindow(bounds=Bounds(kind, "int32", False, decay, reverse and bool(decay)))
    return RowWindows(axis, tuple(arrays), groups)


def row_windows(query: RowQuery, arguments: ArrayArguments, rows: int) -> RowWindows:
    """For any function but `segments`."""
    if query.function == "rolling":
        return _rolling(query, arguments, rows)
    return (_coarsening if query.function == "coarsen" else _expanding)(query, arguments, rows)
