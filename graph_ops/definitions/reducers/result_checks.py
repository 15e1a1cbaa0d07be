"""Adds what a request asks beyond a reducer's own arithmetic: skipped taps, `min_count`, and the result's type."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from graph_ops.definitions.dtypes import (
    FLOATS,
    count_dtype,
    limits,
    narrowest_integer,
    numpy_dtype,
    value_range,
    widened,
)
from graph_ops.definitions.reducers.full_range import with_full_range
from graph_ops.definitions.reducers.traced import COUNT_AS_STATE, REAL_TAPS, TracedReducer, TypedValue
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import Term, constant_of, leaves, mentions, scalars, substituted, term
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import terms_of, traced
from graph_ops.definitions.windows import TapCount

_LARGEST_FLOAT32_COUNT = 2**24
_WHOLE_FROM = 2.0**52  # every float64 this large is a whole number


def _counter_dtype(first: str, taps: int) -> str:
    """A type that can count the taps. It is as wide as the state's `first` part, so that both fill the same lanes."""
    if first in FLOATS:
        return first if taps <= _LARGEST_FLOAT32_COUNT else "float64"
    options = first if taps <= limits(first)[1] else "uint8", narrowest_integer(0, taps) or "uint64"
    return max(options, key=lambda dtype: numpy_dtype(dtype).itemsize)


def _without_missing_taps(reducer: TracedReducer, dtype: str, reduction: Reduction) -> TracedReducer:
    """Replaces with the identity any tap that is NaN in an input, is masked, or is left out by `where`."""
    inputs = zip(leaves("x", reduction.inputs), (dtype, *reduction.other_dtypes), strict=True)
    reasons = [scalars.is_nan(traced(x)) for x, input_dtype in inputs if reduction.skipna and input_dtype in FLOATS]
    *masks, counts = (traced(Term("x", "bool", value=reduction.inputs + n)) for n in range(reduction.is_masked + 1))
    reasons += masks + [scalars.negate(counts)] * reduction.has_where
    if not reasons:
        return reducer
    is_missing, parts = (
        functools.reduce(scalars.either, reasons),
        zip(reducer.state_dtypes, reducer.identity, reducer.element, strict=True),
    )
    element = (where(is_missing, cast(traced(none), kind), cast(traced(one), kind)) for kind, none, one in parts)
    return replace(reducer, element=terms_of(tuple(element)))


def _counting(reducer: TracedReducer, dtype: str, reduction: Reduction, taps: int) -> tuple[TracedReducer, Scalar]:
    """Adds the number of taps to the state, and also returns its total.

    Where it only matters whether there is any tap, that number saturates at 1, so a maximum stays idempotent.
    """
    earlier, later, total = reducer.next_part
    counts = reduction.min_count > 1 or mentions(reducer.results, "count") or not reducer.idempotent
    counter = _counter_dtype(reducer.state_dtypes[0], taps if counts else 1)
    counting = reducer.with_part(
        counter, Term.constant(0), Term.constant(1), term("add" if counts else "max", earlier, later)
    )
    at_least_one = term("max", total, Term.constant(1))
    counted = {
        Term("count"): at_least_one.cast(count_dtype(dtype)),
        COUNT_AS_STATE: at_least_one.cast(counting.state_dtypes[0]),
    }
    results, idempotent = substituted(counting.results, counted), counting.idempotent and not counts
    return replace(counting, results=results, idempotent=idempotent), traced(total)


def _state_can_count(reducer: TracedReducer, taps: int) -> bool:
    dtype = reducer.state_dtypes[0]
    return not reducer.count_padding and dtype not in (*FLOATS, "bool") and taps <= value_range(dtype)[1]


def _as_integer(value: Scalar, dtype: str, bounds: Sequence[float], result: str) -> tuple[Scalar, list[Scalar]]:
    """The value rounded to a whole number, and the conditions under which it lies outside the type `result`."""
    low, high = value_range(result)
    if dtype not in FLOATS:
        return value, [value < low] * (bounds[0] < low) + [value > high] * (bounds[1] > high)
    if numpy_dtype(result).itemsize <= 2:
        # Adding this rounds half to even. A value that is too large for that is too large for the result anyway.
        rounder = cast(1.5 * (_WHOLE_FROM if dtype == "float64" else 2.0**23), dtype)
        whole = (value + rounder) - rounder
        if low <= bounds[0] and bounds[1] <= high:  # only rounding errors can take it past the ends
            whole = scalars.minimum(cast(whole, "int32"), high)
            return scalars.maximum(whole, low) if low else whole, []
    else:
        value = cast(value, "float64")
        shift = where(value < 0, cast(-_WHOLE_FROM, "float64"), cast(_WHOLE_FROM, "float64"))
        whole = where(abs(value) < _WHOLE_FROM, (value + shift) - shift, value)  # the sum rounds half to even
    fits = scalars.both(whole >= float(low), whole < float(high + 1))
    return where(fits, whole, 0), [scalars.negate(fits)]


def with_result_checks(typed: TypedValue, dtype: str, reduction: Reduction, tap_count: TapCount) -> TracedReducer:
    """The finished reducer, for an input of type `dtype`.

    Its results are the values, then the mask if the input has one, then a failure flag if a value might not fit.
    """
    reducer, count, fewest = typed.reducer, traced(Term("count")), reduction.min_count
    (result,), skips = reducer.result_dtypes, reduction.skips_taps or tap_count.may_be_empty
    taps, is_counted = tap_count.most, fewest > 1 or mentions(reducer.results, "count")
    if result not in FLOATS:  # an integer result has no infinity to show which windows overflowed
        reducer = with_full_range(reducer)
    if typed.count is not None:
        count = typed.count
    elif tap_count.has_known_ends and not reduction.skips_taps:
        count = traced(REAL_TAPS)
    elif tap_count.has_footprint and not skips and (tap_count.is_exact or reducer.count_padding):
        known = {Term("count"): count_dtype(dtype), COUNT_AS_STATE: reducer.state_dtypes[0]}
        counted = {leaf: Term.constant(tap_count.with_padding, leaf_dtype) for leaf, leaf_dtype in known.items()}
        reducer, count = replace(reducer, results=substituted(reducer.results, counted)), traced(counted[Term("count")])
    elif skips or ((tap_count.has_footprint or tap_count.is_scattered) and is_counted):
        reducer, count = _counting(reducer, dtype, reduction, taps)
    elif dtype not in FLOATS and not tap_count.has_run_time_min_count and _state_can_count(reducer, taps):
        count = traced(COUNT_AS_STATE)  # an integer input's own count is int64, which would take many more vectors
    reducer = _without_missing_taps(reducer, dtype, reduction)
    values, failures = (
        [*map(traced, results)] for results in (reducer.results[: reducer.values], reducer.results[reducer.values :])
    )
    causes = [typed.overflow] * len(failures)
    if result not in FLOATS:
        causes.insert(0, "it is NaN")
        exact_dtype = "int32" if typed.is_whole and typed.dtype in FLOATS else typed.dtype
        converted = [
            _as_integer(
                value if exact_dtype == typed.dtype else cast(value, exact_dtype),
                exact_dtype,
                typed.bounds or value_range(exact_dtype),
                result,
            )
            for value in values
        ]
        values, failures = (
            [value for value, _ in converted],
            [*failures, *(each for _, checks in converted for each in checks)],
        )
        if reduction.is_convex and reduction.weights and tap_count.is_exact and not (skips or failures):
            values = [traced(term("rounded_mean", *terms_of(value))) for value in values]
    if tap_count.has_run_time_min_count:
        has_too_few = count < traced(Term("min_count"))
    else:
        has_too_few = count < fewest if fewest <= taps else count >= 0
    fill = None if reduction.fill is None else traced(constant_of("fill", reduction.fill, result))
    if fewest > (0 if skips else 1):
        if result in FLOATS:
            kind = typed.dtype if typed.dtype in FLOATS else widened(result)
            values = [where(has_too_few, math.nan if fill is None else fill, cast(value, kind)) for value in values]
        elif reduction.is_masked or fill is not None:
            values = [
                where(has_too_few, *((0, value) if fill is None else (fill, cast(value, result)))) for value in values
            ]
            failures = [scalars.both(scalars.negate(has_too_few), failure) for failure in failures]
        else:
            failures.append(has_too_few)
    flags = [has_too_few] * bool(reduction.is_masked) + (
        [functools.reduce(scalars.either, failures)] if failures else []
    )
    message = f"a window's result does not fit dtype {result}, or {', or '.join(causes)}; ask for a dtype that holds it"
    message += ", or give a fill for an empty window" * (tap_count.may_be_empty and fill is None)
    results, dtypes = terms_of((*values, *flags)), (*[result] * len(values), *["bool"] * len(flags))
    return replace(reducer, results=results, result_dtypes=dtypes, failure=message if failures else "")
