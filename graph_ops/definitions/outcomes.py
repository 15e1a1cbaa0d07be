"""What is added to a reducer's own arithmetic: taps that do not count, too few that do, and the result's type."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graph_ops.definitions import scalars
from graph_ops.definitions.arithmetic import COUNT_AS_STATE, Arithmetic, TracedReducer
from graph_ops.definitions.dtypes import FLOATS, count_dtype, limits, numpy_dtype, widened
from graph_ops.definitions.extreme_ranges import with_full_range
from graph_ops.definitions.scalars import Scalar, cast, where
from graph_ops.definitions.statistics import narrowest, value_range
from graph_ops.definitions.terms import Term, mentions, substituted
from graph_ops.definitions.tracing import apply, term_of, traced

_LARGEST_FLOAT32_COUNT = 2**24
_WHOLE_FROM = 2.0**52  # every float64 this large is a whole number


@dataclass(frozen=True)
class Counting:
    """A window has at most `taps`, of which `fewest` must count."""

    taps: int
    fewest: int = 1
    skips_nan: bool = False
    is_masked: bool = False  # the mask is the second source

    @property
    def skips(self) -> bool:
        return self.skips_nan or self.is_masked


def _tally_dtype(first: str, taps: int) -> str:
    """As wide as the rest of the state, so that it takes as many lanes."""
    if first in FLOATS:
        return first if taps <= _LARGEST_FLOAT32_COUNT else "float64"
    return max(first if taps <= limits(first)[1] else "uint8", narrowest(0, taps) or "uint64", key=_width)


def _width(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def _skipping(inner: Arithmetic, dtype: str, counting: Counting) -> tuple[Arithmetic, Scalar]:
    """Also the tally of the taps that count. Where only "any" matters it stops at 1, which keeps a maximum cheap."""
    reasons = [scalars.is_nan(traced(Term("x")))] * counting.skips_nan
    reasons += [traced(Term("source", "bool", value=1))] * counting.is_masked
    missing = scalars.either(*reasons) if len(reasons) > 1 else reasons[0]
    adds = counting.fewest > 1 or mentions(inner.results, "count") or not inner.idempotent
    own, part = _tally_dtype(inner.state_dtypes[0], counting.taps if adds else 1), len(inner.element)
    dtypes, identity = (*inner.state_dtypes, own), (*inner.identity, Term.constant(0))
    parts = zip(dtypes, identity, (*inner.element, Term.constant(1)), strict=True)
    element = [where(missing, cast(traced(none), kind), cast(traced(one), kind)) for kind, none, one in parts]
    tallied = Term("Add" if adds else "Max", args=(Term("earlier", value=part), Term("later", value=part)))
    tally = traced(Term("total", value=part))
    counts = {Term("count"): count_dtype(dtype), COUNT_AS_STATE: dtypes[0]}
    results = substituted(inner.results, {n: term_of(cast(scalars.maximum(tally, 1), t)) for n, t in counts.items()})
    methods = identity, tuple(map(term_of, element)), (*inner.combined, tallied), results
    return Arithmetic(dtypes, *methods, inner.commutative, inner.idempotent and not adds), tally


def _fitted(value: Scalar, computes: str, bounds: Sequence[float], result: str) -> tuple[Scalar, list[Scalar]]:
    """The value as a whole number, and the ways in which it may miss the range of `result`."""
    low, high = value_range(result)
    if computes not in FLOATS:
        return value, [value < low] * (bounds[0] < low) + [value > high] * (bounds[1] > high)
    value = cast(value, "float64")
    shift = where(value < 0, cast(-_WHOLE_FROM, "float64"), cast(_WHOLE_FROM, "float64"))
    whole = where(abs(value) < _WHOLE_FROM, apply("Sub", apply("Add", value, shift), shift), value)
    fits = scalars.both(whole >= float(low), whole < float(high + 1))
    return where(fits, whole, 0), [scalars.negate(fits)]


def with_outcomes(
    reducer: TracedReducer, dtype: str, computes: str, bounds: Sequence[float] | None, counting: Counting
) -> TracedReducer:
    """Its results are the value; then the mask, if the input has one; then whether the value does not fit, if it may.

    `reducer.gives` has the value's type. If the reducer has a second result, that flags an overflow inside it.
    """
    (result,) = reducer.gives
    if result not in FLOATS:  # an integer result keeps no infinity to show which windows need a second pass
        reducer = with_full_range(reducer)
    arithmetic, tally = reducer.arithmetic, traced(Term("count"))
    if counting.skips:
        arithmetic, tally = _skipping(arithmetic, dtype, counting)
    value, *misfits = map(traced, arithmetic.results)
    causes = ["an integer that it is computed from needs more than 64 bits"] * len(misfits)
    if result not in FLOATS:
        causes.insert(0, "it is NaN")
        value, more = _fitted(value, computes, bounds or value_range(computes), result)
        misfits += more
    is_short = tally < counting.fewest if counting.fewest <= counting.taps else tally >= 0
    if counting.fewest > (not counting.skips):
        if result in FLOATS:
            value = where(is_short, math.nan, cast(value, computes if computes in FLOATS else widened(result)))
        elif counting.is_masked:
            value, misfits = where(is_short, 0, value), [scalars.both(scalars.negate(is_short), m) for m in misfits]
        else:
            misfits.append(is_short)
    flags = [is_short] * counting.is_masked
    if misfits:
        flags.append(functools.reduce(scalars.either, misfits))
    results = tuple(map(term_of, (value, *flags)))
    failure = f"a window's result does not fit dtype {result}, or {', or '.join(causes)}; ask for a dtype that holds it"
    arithmetic, gives = replace(arithmetic, results=results), (result, *["bool"] * len(flags))
    return replace(reducer, arithmetic=arithmetic, gives=gives, failure=failure if misfits else "")
