"""The built-in statistics that take weights or a pivot: weighted sums and means, variances and covariances."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graph_ops.definitions.dtypes import (
    FLOATS,
    numpy_dtype,
    value_range,
)
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.full_range import plain_totals, with_full_range
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.traced import (
    WEIGHT,
    WEIGHT_MAGNITUDE,
    Homogeneity,
    InputDegrees,
    JointHomogeneity,
    MomentLayout,
    TracedReducer,
    TypedValue,
)
from graph_ops.definitions.terms import ZERO, Term, leaves, scalars, term
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import terms_of, traced

_LONGEST_FLOAT32_VARIANCE = 64  # the relative error can grow to the number of taps times float32's
_WHOLE_FROM = 2.0**52  # float64 rounds a number this large by up to half a unit
_NO_FREEDOM = 2.0**-46  # a divisor below this share of the total weight is only the rounding error of 0
_EXACT_RANGES = {
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "float32": (-(2**24), 2**24),
    "int32": (-(2**31), 2**31 - 1),
}
_LOW_BITS = 2**32 - 1
_PIVOT_OFFSETS = {"int64": 2.0**31, "uint64": 2.0**63 + 2.0**31}
_LONG_INTEGERS = tuple(_PIVOT_OFFSETS)
# The pairs of inputs whose products each statistic sums.
_PAIRS = {"var": [(0, 0)], "std": [(0, 0)], "cov": [(0, 1)], "corr": [(0, 1), (0, 0), (1, 1)]}


@dataclass
class _WeightedTotal(Reducer):
    """The sum of the weighted elements. A mean also sums the weights.

    With a `limit`, the last part sums the terms' magnitudes, and a second result flags a window where that sum is over
    the limit. Rounding errors are in proportion to it.
    """

    wide: str
    is_mean: bool
    has_fixed_weights: bool  # whether the taps that count depend only on where the window lies
    limit: float | None
    commutative = True

    @property
    def parts(self) -> int:
        return 1 + self.is_mean + bool(self.limit)

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def map(self, x: Scalar, weight: Any = None) -> Any:
        x = cast(x, self.wide)
        return weight * x, *[weight] * self.is_mean, *[traced(WEIGHT_MAGNITUDE) * abs(x)] * bool(self.limit)

    def combine(self, earlier: Any, later: Any) -> Any:
        return tuple(map(operator.add, earlier, later)) if self.parts > 1 else earlier + later

    def finish(self, state: Any, count: Scalar) -> Any:
        total, *others = state if self.parts > 1 else (state,)
        total = total + 0
        if self.is_mean:  # a fixed total is inverted only once, for all the windows that share it
            total = total * (1 / others[0]) if self.has_fixed_weights else total / others[0]
        if not self.limit:
            return total
        return total, others[-1] > (self.limit * abs(others[0]) if self.is_mean else self.limit)


@dataclass
class _WeightedMean(Reducer):
    """The second input holds the weights."""

    wide: str
    commutative = True

    def identity(self, dtype: str) -> Any:
        return 0, 0

    def map(self, x: Scalar, weight: Any = None) -> Any:
        return cast(x, self.wide) * cast(weight, self.wide), cast(weight, self.wide)

    def combine(self, earlier: Any, later: Any) -> Any:
        return tuple(map(operator.add, earlier, later))

    def finish(self, state: Any, count: Scalar) -> Any:
        return (state[0] + 0) / state[1]


def as_pivot(x: Scalar, dtype: str, wide: str) -> tuple[list[Scalar], Scalar]:
    """An element's parts, and its distance from itself, which is NaN unless it is finite."""
    if dtype not in _LONG_INTEGERS:
        value = cast(x, wide)
        return [value], value - value
    # Every instruction set converts signed 32-bit lanes. The offsets that make them signed cancel out.
    high = cast(x >> 32, "int64") - (2**31 if dtype == "uint64" else 0)
    halves = [cast(cast(half, "int32"), wide) for half in (high, cast(x & _LOW_BITS, "int64") - 2**31)]
    return [halves[0] * 2.0**32, halves[1]], cast(0, wide)


class _MomentState(NamedTuple):
    weight: Scalar  # without weights, the number of taps
    pivots: list[list[Scalar]]  # for each input; a pivot is the sum of its parts
    firsts: Sequence[Scalar]  # for each input
    seconds: Sequence[Scalar]  # for each pair of inputs
    pivot_weight: Sequence[Scalar]  # only with weights, where it says which of two pivots to keep
    squared_weights: Sequence[Scalar]  # their sum, if the divisor needs it


@dataclass
class _SecondMoments(Reducer):
    """The state is one of the taps as a pivot, and the sums of `x - pivot` and of products of two of those.

    Those differences lose no precision to a mean that is far from zero. The pivot must itself count towards the spread,
    so with weights it is the heaviest tap. A float64 cannot hold a 64-bit integer, so such a pivot is kept as its high
    and low 32 bits, whose differences are exact. `_MomentState` gives the order of the parts.
    """

    wide: str
    name: str  # a key of `_PAIRS`
    input_dtypes: tuple[str, ...]
    is_weighted: bool
    ddof: float
    commutative = True

    @property
    def _pivot_inputs(self) -> list[int]:
        """The input that each part of the pivots belongs to."""
        return [n for n, dtype in enumerate(self.input_dtypes) for _ in range(1 + (dtype in _LONG_INTEGERS))]

    @property
    def _sums_squared_weights(self) -> bool:
        return self.is_weighted and bool(self.ddof)

    @property
    def parts(self) -> int:
        sums = self.is_weighted + len(self.input_dtypes) + len(_PAIRS[self.name]) + self._sums_squared_weights
        return 1 + len(self._pivot_inputs) + sums

    @property
    def scaled(self) -> tuple[int, ...]:
        sums = range(1 + len(self._pivot_inputs), self.parts - self._sums_squared_weights)
        return (0, *sums) if self.is_weighted else ()

    @property
    def homogeneity(self) -> Homogeneity | JointHomogeneity:
        if len(self.input_dtypes) == 1:
            return Homogeneity(1 if self.name == "std" else 2, 2)
        factors = [(), *((n,) for n in (*self._pivot_inputs, 0, 1)), *_PAIRS[self.name]]
        factors += [()] * (self.parts - len(factors))  # the parts that hold only weights
        inputs = (
            InputDegrees(number, int(self.name == "cov"), tuple(part.count(number) for part in factors))
            for number, dtype in enumerate(self.input_dtypes)
            if dtype in FLOATS
        )
        return JointHomogeneity(tuple(inputs), presence=0)

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def map(self, *inputs: Scalar, weight: Any = None) -> Any:
        one, (pivots, distances) = (
            cast(1, self.wide),
            zip(*map(as_pivot, inputs, self.input_dtypes, itertools.repeat(self.wide)), strict=True),
        )
        products = [distances[a] if a == b else distances[a] * distances[b] for a, b in _PAIRS[self.name]]
        if not self.is_weighted:
            return one, *itertools.chain(*pivots), *distances, *products
        sums = [weight * each for each in (one, *distances, *products)]
        return sums[0], *itertools.chain(*pivots), *sums[1:], sums[0], *[weight * sums[0]] * self._sums_squared_weights

    def _split(self, state: Any) -> _MomentState:
        parts = iter(state)
        weight = next(parts)
        pivots = [[*itertools.islice(parts, 1 + (dtype in _LONG_INTEGERS))] for dtype in self.input_dtypes]
        counts = len(pivots), len(_PAIRS[self.name]), self.is_weighted, self._sums_squared_weights
        return _MomentState(weight, pivots, *([*itertools.islice(parts, count)] for count in counts))

    def combine(self, earlier: Any, later: Any) -> Any:
        """One state's sums are moved to the other's pivot. Without weights, the earlier pivot is kept."""
        kept, other = first, second = self._split(earlier), self._split(later)
        if self.is_weighted:
            swaps = abs(first.pivot_weight[0]) < abs(second.pivot_weight[0])
            pairs = [(where(swaps, b, a), where(swaps, a, b)) for a, b in zip(earlier, later, strict=True)]
            kept, other = map(self._split, zip(*pairs, strict=True))
            pivots = kept.pivots
        else:
            both = zip(kept.pivots, other.pivots, strict=True)
            pivots = [[where(kept.weight > 0, *pair) for pair in zip(*each, strict=True)] for each in both]
        gaps = [
            functools.reduce(operator.add, map(operator.sub, old, new))
            for old, new in zip(other.pivots, pivots, strict=True)
        ]
        if not self.is_weighted:  # with weights, an empty state's gap is multiplied by its weight of 0
            gaps = [where(other.weight > 0, gap, 0) for gap in gaps]
        moved = [first + other.weight * gap for first, gap in zip(other.firsts, gaps, strict=True)]
        changes = (
            gaps[a] * (other.firsts[a] + moved[a]) if a == b else gaps[a] * other.firsts[b] + gaps[b] * moved[a]
            for a, b in _PAIRS[self.name]
        )
        return (
            first.weight + second.weight,
            *itertools.chain(*pivots),
            *map(operator.add, kept.firsts, moved),
            *map(operator.add, first.seconds, map(operator.add, second.seconds, changes)),
            *kept.pivot_weight,
            *map(operator.add, first.squared_weights, second.squared_weights),
        )

    def _divisor(self, state: _MomentState, weight: Scalar) -> Scalar:
        """With weights it is that of `numpy.cov`'s `aweights`, which does not depend on their scale."""
        if not self._sums_squared_weights:
            return scalars.maximum(weight - self.ddof, 0) if self.ddof else weight
        divisor = weight - self.ddof * (state.squared_weights[0] / weight)
        return where(divisor / weight > _NO_FREEDOM, divisor, 0)

    def _centred(self, state: _MomentState) -> tuple[Scalar, list[Scalar]]:
        """The total weight, and each pair's sum of products about the means."""
        weight, firsts = state.weight if self.is_weighted else scalars.maximum(state.weight, 1), state.firsts
        pairs = zip(_PAIRS[self.name], state.seconds, strict=True)
        return weight, [second - firsts[a] * (firsts[b] / weight) for (a, b), second in pairs]

    def finish(self, state: Any, count: Scalar) -> Any:
        weight, (product, *squares) = self._centred(state := self._split(state))
        if self.name == "corr":
            ratio = product / (scalars.sqrt(squares[0]) * scalars.sqrt(squares[1]))
            return scalars.minimum(scalars.maximum(ratio, -1), 1)
        if self.name == "cov":
            return product / self._divisor(state, weight)
        variance = scalars.maximum(product / self._divisor(state, weight), 0)
        return where(variance > 0, scalars.sqrt(variance), variance) if self.name == "std" else variance

    def with_surrogates(self, plain: TracedReducer) -> TracedReducer:
        """A gradient needs no pivot, so it is taken through the plain sums of 1, the inputs and their products.

        The slopes that a forward pass saves are not repaired after an overflow, so they get the full range at once.
        """
        reducer, state, pairs = with_full_range(plain), self._split(plain_totals(plain)), _PAIRS[self.name]
        (weight, (_, *squares)), result = self._centred(state), traced(reducer.results[0])
        inputs = [cast(traced(x), "float64") for x in leaves("x", len(self.input_dtypes))]
        means = [
            (pivot[0] + pivot[1] + _PIVOT_OFFSETS[dtype] if pivot[1:] else pivot[0]) + first / weight
            for pivot, first, dtype in zip(state.pivots, state.firsts, self.input_dtypes, strict=True)
        ]
        # These are the slopes by each centred sum of products.
        if self.name == "corr":
            slopes = [1 / (scalars.sqrt(squares[0]) * scalars.sqrt(squares[1])), *(-0.5 * result / s for s in squares)]
            slopes = [where(result == result, slope, 0) for slope in slopes]
        else:
            slopes = [(where(result > 0, 0.5 / result, 0) if self.name == "std" else 1) / self._divisor(state, weight)]
        sums = [(inputs[a] * inputs[b], slope) for (a, b), slope in zip(pairs, slopes, strict=True)]
        for number, x in enumerate(inputs):
            shares = (
                means[pair[1 - side]] * slope
                for pair, slope in zip(pairs, slopes, strict=True)
                for side in (0, 1)
                if pair[side] == number
            )
            sums.append((x, -functools.reduce(operator.add, shares)))
        if self.is_weighted:
            tap_weight = traced(WEIGHT) * cast(1, "float64")
            by_weight = functools.reduce(
                operator.add, (means[a] * (means[b] * slope) for (a, b), slope in zip(pairs, slopes, strict=True))
            )
            sums = [(traced(WEIGHT) * x, each) for x, each in sums]
            if self.name != "corr":
                by_divisor = -(result * (result * slopes[0]) if self.name == "std" else result * slopes[0])
                by_weight = by_weight + by_divisor
            for total in state.squared_weights:
                by_weight = by_weight + by_divisor * (self.ddof * (total / weight) / weight)
                sums.append((traced(WEIGHT) * tap_weight, -by_divisor * (self.ddof / weight)))
            sums.insert(0, (tap_weight, by_weight))
        return _with_surrogates(reducer, sums)


def _with_surrogates(reducer: TracedReducer, sums: Sequence[tuple[Scalar, Scalar]]) -> TracedReducer:
    """Adds sums to the state, each given by its element and by the result's slope with respect to it.

    The result's gradient then passes through these alone. A forward kernel leaves them out again.
    """
    surrogate = ZERO
    for element, slope in map(terms_of, sums):
        earlier, later, total = reducer.next_part
        reducer = reducer.with_part("float64", Term.constant(0), element, earlier + later)
        surrogate = surrogate + term("stop_gradient", slope) * total
    return replace(reducer, results=(term("with_gradient_of", reducer.results[0], surrogate),))


def _exact_total(setting: Setting) -> TypedValue | None:
    """Whole weights on integers, in the narrowest lanes that hold every partial sum. Float32 multiplies fastest."""
    (positive, negative), (low, high) = setting.reduction.whole_weights, value_range(setting.dtype)
    bounds = low * positive - high * negative, high * positive - low * negative
    for wide, (least, most) in _EXACT_RANGES.items():
        if least <= min(bounds[0], -negative) and max(bounds[1], positive) <= most:
            reducer = TracedReducer.of(_WeightedTotal(wide, False, True, None), [wide], setting.result_dtype, True)
            return TypedValue(reducer, wide, bounds, wide, is_whole=True)
    return None


def weighted_total(setting: Setting) -> TypedValue:
    """Float32 is enough for 16-bit integers: its error stays far below one unit of theirs."""
    reduction, dtype, result, taps, _ = setting
    if reduction.whole_weights and (exact := _exact_total(setting)):
        return exact
    is_narrow = all(numpy_dtype(each).itemsize <= 2 or each == "float32" for each in (dtype, result))
    is_mean, limit = reduction.name == "mean", None
    wide = "float32" if is_narrow and not reduction.has_extreme_weights else setting.float_accumulator
    if result not in FLOATS:
        is_convex = is_mean and reduction.is_convex
        wide = wide if is_convex else "float64"  # large terms may cancel
        if dtype in (*FLOATS, *_LONG_INTEGERS) or not (is_convex or (reduction.has_small_weights and not is_mean)):
            limit = _WHOLE_FROM / math.sqrt(taps.most)  # the errors of n additions grow as the root of n
            wide = "float64"
    reducer = _WeightedTotal(wide, is_mean, not reduction.skips_taps, limit)
    return setting.in_floats(reducer, wide, reducer.parts, Homogeneity(1, 1))._replace(
        bounds=value_range(dtype) if is_mean and reduction.is_convex else None,
        overflow="its weighted elements are too large to add to within one unit",
    )


def weighted_mean(setting: Setting) -> TypedValue:
    wide, degrees = setting.float_accumulator, (InputDegrees(0, 1, (1, 0)), InputDegrees(1, 0, (1, 1)))
    floats = tuple(each for each in degrees if setting.dtypes[each.number] in FLOATS)
    return setting.in_floats(_WeightedMean(wide), wide, 2, JointHomogeneity(floats, presence=1))


def second_moments(setting: Setting) -> TypedValue:
    """A correlation and a weighted `ddof` take float64, since each is a ratio of sums that may nearly cancel."""
    reduction, name = setting.reduction, setting.reduction.name
    is_delicate = name == "corr" or (reduction.weights and reduction.ddof)
    wide = "float64" if setting.taps.most > _LONGEST_FLOAT32_VARIANCE or is_delicate else setting.float_accumulator
    reducer = _SecondMoments(wide, name, setting.dtypes, bool(reduction.weights), reduction.ddof)
    typed = setting.in_floats(reducer, wide, reducer.parts, reducer.homogeneity)
    found = replace(typed.reducer, scaled=reducer.scaled)
    needs_more = reduction.weights and (reduction.ddof or reduction.has_extreme_weights)  # than the layout's sums
    if not (needs_more or setting.has_surrogates or {*setting.dtypes} & {*_LONG_INTEGERS}):
        count = weight = traced(Term("total"))
        if reduction.weights:  # where the weights add up to 0 the result is NaN, as it is by default with no taps
            is_default = reduction.min_count == 1 and reduction.fill is None and not reduction.is_masked
            count = where(weight != 0, cast(1, wide), 0) if is_default and setting.result_dtype in FLOATS else None
        layout = MomentLayout(tuple(_PAIRS[name]), setting.float_accumulator, name != "corr" and not reduction.weights)
        return typed._replace(reducer=replace(found, moments=layout), count=count)
    has_slopes = reduction.weights or any(dtype in FLOATS for dtype in setting.dtypes)
    return typed._replace(reducer=reducer.with_surrogates(found) if setting.has_surrogates and has_slopes else found)
