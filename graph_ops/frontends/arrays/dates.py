"""Dates and durations as values. They are pooled as the integers that they are stored as, and NaT acts as NaN does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.options import NO_OPTIONS, are_several

_NOT_A_TIME = -(2**63)
_OF_THE_SAME_KIND = ("max", "min", "first", "last", "mean", "median", "quantile", "mode")
_DURATIONS, _NUMBERS = ("std", "mad", "sum"), ("count", "argmax", "argmin", "rank")


def holds_times(x: Any) -> bool:
    return isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind in "Mm"


def _check(arguments: ArrayArguments, dtype: np.dtype[Any], out: Any) -> None:
    names = [name for name in (*_OF_THE_SAME_KIND, *_DURATIONS, *_NUMBERS) if (name, dtype.kind) != ("sum", "M")]
    if not isinstance(arguments.how, str) or arguments.how not in names or arguments.options.inputs > 1:
        raise ArgumentTypeError(
            f"how is {arguments.how!r}, but x has type {dtype}, for which it must be one of {', '.join(names)}"
        )
    given = {"out": out, "dtype": arguments.dtype, "fill": arguments.options.fill}
    given["a constant border"] = "constant" in as_list(arguments.edges) or None
    if unusable := [name for name, value in given.items() if value is not None]:
        raise ArgumentError(f"{unusable[0]} is given, but it is for numbers, and x has type {dtype}")


def _one_statistic(arguments: ArrayArguments, x: Any, where: Sequence[Any], pool: Callable[..., Any]) -> Any:
    how, integers, options = arguments.how, x.view(np.int64), arguments.options
    is_missing = integers == _NOT_A_TIME
    may_miss = not isinstance(is_missing, np.ndarray) or is_missing.any()  # a lazy array cannot be asked
    counted = (
        [~is_missing & where[0] if where else ~is_missing]
        if may_miss and (arguments.skipna or how != "count")
        else where
    )
    bounds = arguments.bounded.bounds if arguments.bounded else None
    is_weighted = (arguments.taps and arguments.taps.arrays) or (bounds and bounds.decay)
    is_exact = how in (*_OF_THE_SAME_KIND, "sum") and not is_weighted
    call = arguments._replace(options=options._replace(has_where=bool(counted), fill=_NOT_A_TIME if is_exact else None))
    call = call._replace(
        dtype="int64" if is_exact else None if how == "count" or (how in _NUMBERS and not counted) else "float64"
    )
    result = pool(call, [integers, *counted], None)
    if how not in _NUMBERS:
        kind = x.dtype.str.replace("M8", "m8") if how in _DURATIONS else x.dtype
        result = result.view(kind) if is_exact else np.rint(result).astype(kind)
    if not may_miss or arguments.skipna or how == "count":
        return result
    # An end is missing if that tap is. Any other statistic is missing if any tap is, which a sum of NaNs shows.
    finding = arguments._replace(how=how if how in ("first", "last") else "sum", min_count=0, dtype="float32")
    finding = finding._replace(options=NO_OPTIONS._replace(has_where=bool(where)))
    marks = pool(finding, [np.where(is_missing, np.float32("nan"), np.float32(0)), *where], None)
    return np.where(np.isnan(marks), np.array("NaT", result.dtype) if holds_times(result) else np.nan, result)


def pool_times(arguments: ArrayArguments, arrays: Sequence[Any], out: Any, pool: Callable[..., Any]) -> Any:
    x, where = arrays[0], arrays[arguments.options.inputs :]
    if isinstance(x, np.ndarray):
        x = np.ma.filled(x, x.dtype.type("NaT")).astype(x.dtype.newbyteorder("="), copy=False)
    is_several = are_several(arguments.how, arguments.options)
    calls = arguments.options.for_each(arguments.how) if is_several else [(arguments.how, arguments.options)]
    results = []
    for call in (arguments._replace(how=how, options=own) for how, own in calls):
        _check(call, x.dtype, out)
        results.append(
            _one_statistic(call._replace(skipna=call.skipna or np.ma.isMaskedArray(arrays[0])), x, where, pool)
        )
    return tuple(results) if is_several else results[0]
