"""The statistics that depend on the order of a window's values, or on that of its taps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graph_ops._schedules.window import power_of_two_from
from graph_ops.definitions.dtypes import FLOATS, limits, narrowest_integer, numpy_dtype, stored_as, value_range, widened
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.traced import SIDES, Ranks, TracedReducer, TypedValue
from graph_ops.definitions.terms import Term, leaves, scalars, substituted, term
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import apply, terms_of, traced
from graph_ops.errors import ArgumentError

METHODS = ("linear", "lower", "higher", "nearest", "midpoint")
SELECTING_STATISTICS = ("median", "quantile", "mode", "mad")
MOST_SELECTED_TAPS = 2**31 - 1  # of floats: a count of so many, and of their NaNs, fills 64 bits
_WHOLE_FROM = 2.0**52  # adding this to a float64 rounds it to a whole number, with ties to even


class _Selecting:
    """Builds a reducer whose state is a presence and some selected keys; see `Selection` in the scheduler.

    A NaN's presence is so negative that the window's total shows it. The total's low bits still count every tap.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting, self.key_dtype, taps = setting, stored_as(widened(setting.dtype)), setting.taps.most
        self._poison = power_of_two_from(taps + 1) if setting.dtype in FLOATS else 0
        fitting = narrowest_integer(-self._poison * taps, taps)
        if fitting is None:
            raise ArgumentError(f"the window has {taps} taps, too many for an order statistic")
        bits = 8 * max(numpy_dtype(dtype).itemsize for dtype in (fitting, self.key_dtype))
        self.presence_dtype, self.total = f"{'' if self._poison else 'u'}int{bits}", traced(Term("total"))
        self.keys = [*map(traced, leaves("total", 2, 1))]

    def reducer(self, key: Scalar, ranks: Ranks, value: Scalar, dtype: str) -> TypedValue:
        """`key` is an element's, and `value` the result, which has the type `dtype`."""
        setting, parts, largest = self._setting, max(len(ranks.formulas), 1), limits(self.key_dtype)[1]
        presence, count = cast(1, self.presence_dtype), self.total
        if self._poison and not setting.reduction.skipna:
            presence = where(is_nan := scalars.is_nan(key), cast(1 - self._poison, self.presence_dtype), presence)
            key, count = where(is_nan, largest, key), self.total & (self._poison - 1)
            value = where(self.total < 0, math.nan, value)
        combined = (
            Term("earlier") + Term("later"),
            *(term("select", Term("earlier", value=n)) for n in range(1, 1 + parts)),
        )
        reducer = TracedReducer(
            terms_of((0, *[largest] * parts)),
            terms_of((presence, *[key] * parts)),
            combined,
            terms_of(value),
            (self.presence_dtype, *[self.key_dtype] * parts),
            (setting.result_dtype,),
            commutative=True,
            ranks=ranks,
        )
        return TypedValue(
            reducer, dtype, value_range(setting.dtype) if setting.dtype not in FLOATS else None, count=count
        )

    def ranks(self, formulas: Sequence[Scalar], usual: Sequence[int]) -> Ranks:
        reduction, taps = self._setting.reduction, self._setting.taps.most
        nan_presence = 1 - self._poison if self._poison and not reduction.skipna else 0
        return Ranks(terms_of(tuple(formulas)), taps, tuple(usual), reduction.skips_taps, nan_presence)


def mode(setting: Setting) -> TypedValue:
    selecting = _Selecting(setting)
    key = cast(traced(Term("x")), selecting.key_dtype)
    key = key + 0 if setting.dtype in FLOATS else key  # which makes -0.0 the same key as 0.0
    return selecting.reducer(key, selecting.ranks((), ()), selecting.keys[0], selecting.key_dtype)


def _rounded(value: Scalar) -> Scalar:
    return (value + _WHOLE_FROM) - _WHOLE_FROM


def _places(last: Any, q: float, method: str, floor: Callable[[Any], Any], nearest: Callable[[Any], Any]) -> list[Any]:
    """The ranks that NumPy takes, for a window whose highest rank is `last`. A second is blended with the first."""
    low, high = floor(last * q), -floor(-(last * q))
    return {"lower": [low], "higher": [high], "nearest": [nearest(last * q)]}.get(method, [low, high])


def _halfway(low: Scalar, high: Scalar) -> Scalar:
    """The mean of two integers, rounded half to even, with no overflow."""
    down = (low & high) + ((low ^ high) >> 1)
    return down + ((low ^ high) & down & 1)


def _between(low: Scalar, high: Scalar, share: Scalar, dtype: str) -> Scalar:
    """The integer nearest to `share` of the way from `low` to `high`. Only their distance passes through a float."""
    unsigned = f"uint{8 * numpy_dtype(dtype).itemsize}"
    start, distance = cast(low, unsigned), cast(high, unsigned) - cast(low, unsigned)
    is_odd = start & 1
    offset = cast(is_odd, "float64") + share * cast(distance, "float64")
    offset = where(offset < _WHOLE_FROM, _rounded(offset), scalars.minimum(offset, 2.0**64 - 2048))
    return cast(start + scalars.minimum(cast(offset, unsigned) - is_odd, distance), dtype)


def quantile(setting: Setting) -> TypedValue:
    selecting, (reduction, dtype, result, taps, _) = _Selecting(setting), setting
    q, method = 0.5 if reduction.argument is None else reduction.argument, reduction.method
    usual = _places(taps.most - 1, q, method, math.floor, round)
    last = scalars.maximum(selecting.total, 1) - 1
    place = cast(taps.most - 1 if taps.is_exact else last, "float64") * q
    if taps.is_exact:
        usual = formulas = list(dict.fromkeys(usual))
    elif q == 0.5 and method != "nearest":  # the common case needs no floats
        formulas = {"lower": [last >> 1], "higher": [last - (last >> 1)]}.get(method, [last >> 1, last - (last >> 1)])
    else:
        formulas = _places(cast(last, "float64"), q, method, lambda x: apply("floor", x), _rounded)
    (value, high), kind = selecting.keys, selecting.key_dtype
    is_halfway, share = q == 0.5 or method == "midpoint", place - apply("floor", place)
    if len(formulas) > 1 and (dtype in FLOATS or result in FLOATS):
        kind = "float64" if dtype not in FLOATS or result == "float64" else kind
        low, high, share = (cast(each, kind) for each in (value, high, 0.5 if is_halfway else share))
        # Equal keys may be infinite. Each term is scaled before they are added, so that the sum cannot overflow.
        value = where(low == high, low, low * (1 - share) + high * share)
    elif len(formulas) > 1:
        value = _halfway(value, high) if is_halfway else _between(value, high, share, kind)
    return selecting.reducer(
        cast(traced(Term("x")), selecting.key_dtype), selecting.ranks(formulas, usual), value, kind
    )


def distance_dtype(dtype: str) -> str:
    """A float type that holds a median of this type, and a distance from it."""
    return "float64" if dtype == "float64" or (dtype not in FLOATS and numpy_dtype(dtype).itemsize > 2) else "float32"


def median_distance(setting: Setting) -> TypedValue:
    """The median of the distances from "center". `resolve.py` makes that the window's median."""
    wide, centre = distance_dtype(setting.dtype), traced(Term("center"))
    typed, x = quantile(setting._replace(dtype=wide)), cast(traced(Term("x")), wide)
    distance = where(x == centre, 0, abs(x - centre))
    distance = where(scalars.is_nan(distance), math.inf, distance) if setting.reduction.skipna else distance
    element = substituted(typed.reducer.element, {Term("x"): terms_of(distance)[0]})
    return typed._replace(reducer=replace(typed.reducer, element=element))


def own_rank(setting: Setting) -> TypedValue:
    """A smaller tap counts 1 and an equal one a half. The `argument` is 1 if the footprint leaves the centre out."""
    reduction, wide = setting.reduction, "float32" if setting.taps.most < 2**23 else "float64"
    x, centre, *masks = (
        traced(Term("x")),
        *map(traced, leaves("center", 1 + reduction.is_masked + reduction.has_where)),
    )
    share = where(
        x < centre, cast(1, wide), where(x == centre, cast(0.5, wide), where(x > centre, cast(0, wide), math.nan))
    )
    for number, mask in enumerate(masks):
        share = where(mask != 0 if number < reduction.is_masked else mask == 0, math.nan, share)
    rank = traced(Term("total")) + (1.0 if reduction.argument else 0.5)
    reducer = TracedReducer.of_sums(wide, terms_of(share), terms_of(rank))
    return TypedValue(replace(reducer, result_dtypes=(setting.result_dtype,)), wide)


def end_tap(setting: Setting) -> TypedValue:
    """The first or the last tap that counts. The state is a value, and whether there is one."""
    dtype, (earlier, later) = stored_as(widened(setting.dtype)), ([*map(traced, leaves(side, 2))] for side in SIDES[:2])
    kept, other = (earlier, later) if setting.reduction.name == "first" else (later, earlier)
    combined = where(kept[1] != 0, kept[0], other[0]), scalars.maximum(earlier[1], later[1])
    parts = terms_of((0, 0)), (Term("x"), Term.constant(1)), terms_of(combined), (Term("total"),)
    end = "" if setting.reduction.skips_taps or not setting.taps.has_known_ends else setting.reduction.name
    flag = f"int{8 * numpy_dtype(dtype).itemsize}"
    return TypedValue(
        TracedReducer(*parts, (dtype, flag), (setting.result_dtype,), idempotent=True, only_tap=end),
        dtype,
        value_range(setting.dtype),
    )


def first_extreme(setting: Setting) -> TypedValue:
    """As in NumPy, a NaN beats any number. The state is the extreme and its "place", which windows can share."""
    dtype, is_maximum = stored_as(widened(setting.dtype)), setting.reduction.name == "argmax"
    (a, place_a), (b, place_b) = ([*map(traced, leaves(side, 2))] for side in ("earlier", "later"))

    def beats(candidate: Scalar, other: Scalar) -> Scalar:
        is_beyond = candidate > other if is_maximum else candidate < other
        return (
            scalars.either(is_beyond, scalars.both(candidate != candidate, other == other))
            if dtype in FLOATS
            else is_beyond
        )

    takes_b = scalars.either(beats(b, a), scalars.both(scalars.negate(beats(a, b)), place_b < place_a))
    wide = dtype if dtype in FLOATS or numpy_dtype(dtype).itemsize > 2 else "int32"
    reducer = TracedReducer(
        terms_of((limits(dtype)[not is_maximum], limits("int64")[1])),
        (Term("x").cast(wide), Term("place")),
        terms_of((where(takes_b, b, a), where(takes_b, place_b, place_a))),
        (term("place_in_window", Term("total", value=1)),),
        (wide, "int64"),
        (setting.result_dtype,),
        commutative=True,
        idempotent=True,
    )
    return TypedValue(reducer, "int64", (0, limits("int64")[1]))
