"""Resolves a request's `Reduction` into a reducer in the machine's types."""

from __future__ import annotations

from dataclasses import replace

from graph_ops import memo
from graph_ops.definitions.dtypes import ALL, FLOATS, require_dtype
from graph_ops.definitions.reducers import recording
from graph_ops.definitions.reducers.order_statistics import distance_dtype
from graph_ops.definitions.reducers.python_semantics import StateTypes
from graph_ops.definitions.reducers.result_checks import with_result_checks
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.statistics import (
    LAYER_STATISTICS,
    PAIRED_STATISTICS,
    STATISTICS,
    default_result_dtype,
)
from graph_ops.definitions.reducers.traced import TracedReducer, TypedValue
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import TapCount
from graph_ops.errors import ArgumentError


def _parsed(reduction: Reduction, dtype: str) -> tuple[TracedReducer, bool]:
    return recording.parse(reduction.text, dtype, *reduction.other_dtypes)


def is_commutative(name: str, text: str, *dtypes: str) -> bool:
    """Whether the axes may be taken in any order. Among the built-in statistics, places and ends depend on it."""
    return (
        name not in ("argmax", "argmin", "first", "last") if not text else recording.parse(text, *dtypes)[0].commutative
    )


@memo.remembered
def result_dtype(reduction: Reduction, dtype: str) -> str:
    if reduction.result_dtype:
        return reduction.result_dtype
    return _parsed(reduction, dtype)[0].result_dtypes[0] if reduction.text else default_result_dtype(reduction, dtype)


def value_count(reduction: Reduction, dtype: str) -> int:
    """How many results it gives, apart from indices and masks."""
    return _parsed(reduction, dtype)[0].values if reduction.text else 1


def _built_in(setting: Setting) -> TypedValue:
    name, inputs = setting.reduction.name, setting.reduction.inputs
    statistic = STATISTICS.get(name) or LAYER_STATISTICS.get(name)
    if statistic is None:
        raise ArgumentError(f"there is no statistic named {name!r}")
    if inputs != 1 + (name in PAIRED_STATISTICS):
        wanted = "a tuple of two arrays" if name in PAIRED_STATISTICS else "one array"
        raise ArgumentError(f"{name!r} takes {wanted}, and was given {inputs}")
    return statistic(setting)


@memo.remembered
def reducer_for(
    reduction: Reduction, dtype: str, taps: TapCount, has_surrogates: bool = False, decays: bool = False
) -> TracedReducer:
    """The reducer for a first input of type `dtype`. Indices are added later, since they depend on the plane's size.

    With `has_surrogates`, a statistic may add plain sums to its state, which stand in for it in a gradient. If its
    weights come from `decays`, they stay the leaf `WEIGHT`.
    """
    if decays:
        reduction = reduction._replace(weights=1, is_convex=True, has_extreme_weights=True)
    dtypes = dtype, *reduction.other_dtypes
    for input_dtype in dtypes:
        require_dtype(input_dtype, ALL)
    result, fewest = result_dtype(reduction, dtype), reduction.min_count
    reduction = reduction._replace(skipna=reduction.skipna and any(input_dtype in FLOATS for input_dtype in dtypes))
    has_fill = result in FLOATS or reduction.is_masked or reduction.fill is not None
    if reduction.skips_taps:
        taps = taps._replace(is_exact=False)
    elif taps.is_exact and fewest <= taps.most:
        fewest = 1
    elif fewest > 1 and not has_fill:
        raise ArgumentError(
            f"min_count is {fewest}, but the result's type {result} has no NaN for a window with fewer elements; "
            "give a fill, or ask for a float dtype"
        )
    if reduction.text:
        reducer, is_typed = _parsed(reduction, dtype)
        if is_typed:
            return reducer.with_parameters_in_the_state()
        most = taps.with_padding if reducer.count_padding else taps.most
        typed = StateTypes(replace(reducer, result_dtypes=(result,)), dtypes, most).lowered()
        typed = typed._replace(reducer=replace(typed.reducer.with_parameters_in_the_state(), result_dtypes=(result,)))
    else:
        typed = _built_in(Setting(reduction, dtype, result, taps, has_surrogates))
        fewest = max(
            fewest, reduction.name not in ("sum", "prod")
        )  # only these and a count have a value for no elements
        fewest -= reduction.name == "count" and fewest == 1
    if reduction.has_where and fewest and not has_fill:
        raise ArgumentError(
            f"where is given, but the result's type {result} has no NaN for a window with no element left; "
            "give a fill, or ask for a float dtype"
        )
    reducer = with_result_checks(typed, dtype, reduction._replace(min_count=fewest), taps)
    if decays and reduction.skips_taps and reduction.name != "sum":
        reducer = replace(reducer, total_weight=int(reduction.name == "mean"))
    if reduction.name == "mad":
        median = reduction._replace(name="median", result_dtype=distance_dtype(dtype), min_count=1, fill=None)
        reducer = replace(reducer, pivot=reducer_for(median, dtype, taps))
    return reducer.with_weights(reduction.weights, typed.weight_dtype) if reduction.weights and not decays else reducer
