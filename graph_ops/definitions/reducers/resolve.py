"""Resolves a request's `Reduction` into a reducer in the machine's types."""

from __future__ import annotations

from dataclasses import replace

from graph_ops import memo
from graph_ops.definitions.dtypes import ALL, FLOATS, limits, require_dtype, widened
from graph_ops.definitions.reducers import recording
from graph_ops.definitions.reducers.python_semantics import StateTypes
from graph_ops.definitions.reducers.result_checks import with_result_checks
from graph_ops.definitions.reducers.statistics import LAYER_STATISTICS, STATISTICS, Setting, default_result_dtype
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import Term, leaves, substituted, subterms, term
from graph_ops.definitions.windows import TapCount
from graph_ops.errors import ArgumentError


def _with_parameters_in_the_state(reducer: TracedReducer) -> TracedReducer:
    """A monoid's `combine` sees only two states, so each parameter that it reads becomes a part of the state.

    The identity holds no parameter, so two empty states are left as they are.
    """
    for parameter, dtype in zip(
        leaves("parameter", len(reducer.parameter_dtypes)), reducer.parameter_dtypes, strict=True
    ):
        if parameter in subterms(reducer.combined):
            carried, none = term("max", *reducer.next_part[:2]), Term.constant(limits(dtype)[0])
            filled = substituted(reducer.combined, {parameter: carried})
            pairs = zip(leaves("earlier", len(filled)), filled, strict=True)
            combined = tuple(term("where", term("eq", carried, none), *pair) for pair in pairs)
            reducer = replace(reducer, combined=combined).with_part(dtype, none, parameter, carried)
    return reducer


def is_commutative(name: str, text: str, dtype: str) -> bool:
    """Whether the axes may be taken in any order. Among the built-in statistics, only places depend on it."""
    return name not in ("argmax", "argmin") if not text else recording.parse(text, dtype)[0].commutative


@memo.remembered
def result_dtype(reduction: Reduction, dtype: str) -> str:
    if reduction.result_dtype:
        return reduction.result_dtype
    text = reduction.text
    return recording.parse(text, dtype)[0].result_dtypes[0] if text else default_result_dtype(reduction, dtype)


@memo.remembered
def reducer_for(reduction: Reduction, dtype: str, taps: TapCount, has_surrogates: bool = False) -> TracedReducer:
    """The reducer for inputs of type `dtype`. Indices are added later, since they depend on the plane's size.

    With `has_surrogates`, a statistic may add plain sums to its state, which stand in for it in a gradient.
    """
    require_dtype(dtype, ALL)
    result, fewest = result_dtype(reduction, dtype), reduction.min_count
    reduction = reduction._replace(skipna=reduction.skipna and dtype in FLOATS)
    if reduction.skipna or reduction.is_masked:
        taps = taps._replace(is_exact=False)
    elif taps.is_exact and fewest <= taps.most:
        fewest = 1
    elif fewest > 1 and result not in FLOATS:
        raise ArgumentError(
            f"min_count is {fewest}, but the result's type {result} has no NaN for a window with fewer elements; "
            "ask for a float dtype"
        )
    if text := reduction.text:
        reducer, is_typed = recording.parse(text, dtype)
        if is_typed:
            return _with_parameters_in_the_state(reducer)
        typed = StateTypes(reducer, dtype, taps.with_padding if reducer.count_padding else taps.most).lowered()
        typed = typed._replace(reducer=replace(_with_parameters_in_the_state(typed.reducer), result_dtypes=(result,)))
    else:
        statistic = STATISTICS.get(reduction.name) or LAYER_STATISTICS.get(reduction.name)
        if statistic is None:
            raise ArgumentError(f"there is no statistic named {reduction.name!r}")
        typed = statistic(Setting(reduction, dtype, result, taps, has_surrogates))
        fewest = max(fewest, reduction.name != "sum")  # only a sum and a count have a value for no elements
        fewest -= reduction.name == "count" and fewest == 1
    reducer = with_result_checks(typed, dtype, reduction._replace(min_count=fewest), taps)
    weight_dtype = typed.weight_dtype or (widened(dtype) if dtype in FLOATS else "float64")
    return reducer.with_weights(reduction.weights, weight_dtype) if reduction.weights else reducer
