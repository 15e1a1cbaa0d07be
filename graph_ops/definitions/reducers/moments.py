"""The built-in statistics that take weights or a pivot: weighted sums and means, variances and covariances."""

from __future__ import annotations

import functools
import itertools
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
from graph_ops.definitions.reducers.full_range import with_full_range
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.traced import WEIGHT, Homogeneity, TracedReducer, TypedValue
from graph_ops.definitions.terms import ZERO, Term, leaves, scalars, term
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import terms_of, traced

_LONGEST_FLOAT32_VARIANCE = 64  # the relative error can grow to the number of taps times float32's
_EXACT_WHEN_WEIGHTED = 2.0**44
_LOW_BITS = 2**32 - 1
_PIVOT_OFFSETS = {"int64": 2.0**31, "uint64": 2.0**63 + 2.0**31}
_LONG_INTEGERS = tuple(_PIVOT_OFFSETS)
# The pairs of inputs whose products each statistic sums.
_PAIRS = {"var": [(0, 0)], "std": [(0, 0)], "cov": [(0, 1)], "corr": [(0, 1), (0, 0), (1, 1)]}


@dataclass
class _WeightedTotal(Reducer):
    """The sum of the weighted elements. A mean also sums the weights.

    If it `checks_digits`, the last part is the largest magnitude, since a float64 rounds large integers.
    """

    wide: str
    is_mean: bool
    has_fixed_weights: bool  # whether the taps that count depend only on where the window lies
    checks_digits: bool
    commutative = True

    @property
    def parts(self) -> int:
        return 1 + self.is_mean + self.checks_digits

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def map(self, x: Scalar, weight: Any = None) -> Any:
        x = cast(x, self.wide)
        return (
            weight * x,
            *[weight] * self.is_mean,
            *[cast(abs(x) > _EXACT_WHEN_WEIGHTED, self.wide)] * self.checks_digits,
        )

    def combine(self, earlier: Any, later: Any) -> Any:
        return tuple(map(operator.add, earlier, later)) if self.parts > 1 else earlier + later

    def finish(self, state: Any, count: Scalar) -> Any:
        total, *others = state if self.parts > 1 else (state,)
        total = total + 0
        if self.is_mean:  # a fixed total is inverted only once, for all the windows that share it
            total = total * (1 / others[0]) if self.has_fixed_weights else total / others[0]
        return (total, others[-1] > 0) if self.checks_digits else total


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


class _MomentState(NamedTuple):
    count: Scalar
    pivots: list[list[Scalar]]  # for each input; a pivot is the sum of its parts
    weight: Scalar
    firsts: Sequence[Scalar]  # for each input
    seconds: Sequence[Scalar]  # for each pair of inputs


@dataclass
class _SecondMoments(Reducer):
    """The state is a count, one of the taps as a pivot, and the sums of `x - pivot` and of products of two of those.

    Those differences lose no precision to a mean that is far from zero. A float64 cannot hold a 64-bit integer, so
    such a pivot is kept as its high and low 32 bits, whose differences are exact. With weights, their total comes
    before the sums.
    """

    wide: str
    name: str  # a key of `_PAIRS`
    input_dtypes: tuple[str, ...]
    is_weighted: bool
    ddof: float
    commutative = True

    @property
    def _first_sum(self) -> int:
        return 1 + sum(1 + (dtype in _LONG_INTEGERS) for dtype in self.input_dtypes) + self.is_weighted

    @property
    def parts(self) -> int:
        return self._first_sum + len(self.input_dtypes) + len(_PAIRS[self.name])

    @property
    def scaled(self) -> tuple[int, ...]:
        return tuple(range(self._first_sum - 1, self.parts)) if self.is_weighted else ()

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def _as_pivot(self, x: Scalar, dtype: str) -> tuple[list[Scalar], Scalar]:
        """Its parts, and its distance from itself, which is NaN unless it is finite."""
        if dtype not in _LONG_INTEGERS:
            value = cast(x, self.wide)
            return [value], value - value
        # Every instruction set converts signed 32-bit lanes. The offsets that make them signed cancel out.
        high = cast(x >> 32, "int64") - (2**31 if dtype == "uint64" else 0)
        halves = [cast(cast(half, "int32"), self.wide) for half in (high, cast(x & _LOW_BITS, "int64") - 2**31)]
        return [halves[0] * 2.0**32, halves[1]], cast(0, self.wide)

    def map(self, *inputs: Scalar, weight: Any = None) -> Any:
        one, (pivots, distances) = cast(1, self.wide), zip(*map(self._as_pivot, inputs, self.input_dtypes), strict=True)
        products = [distances[a] if a == b else distances[a] * distances[b] for a, b in _PAIRS[self.name]]
        sums = [*[one] * self.is_weighted, *distances, *products]
        return one, *itertools.chain(*pivots), *(weight * each if self.is_weighted else each for each in sums)

    def _split(self, state: Any) -> _MomentState:
        parts = iter(state)
        count = next(parts)
        pivots = [[*itertools.islice(parts, 1 + (dtype in _LONG_INTEGERS))] for dtype in self.input_dtypes]
        weight = next(parts) if self.is_weighted else count
        return _MomentState(count, pivots, weight, [next(parts) for _ in pivots], [*parts])

    def combine(self, earlier: Any, later: Any) -> Any:
        """The later sums are moved to the earlier pivot."""
        own, other = self._split(earlier), self._split(later)
        pivots, gaps = [], []
        for ours, theirs in zip(own.pivots, other.pivots, strict=True):
            pivots.append([where(own.count > 0, *pair) for pair in zip(ours, theirs, strict=True)])
            gap = functools.reduce(operator.add, map(operator.sub, theirs, pivots[-1]))
            gaps.append(where(other.count > 0, gap, 0))
        moved = [first + other.weight * gap for first, gap in zip(other.firsts, gaps, strict=True)]
        changes = (
            gaps[a] * (other.firsts[a] + moved[a]) if a == b else gaps[a] * other.firsts[b] + gaps[b] * moved[a]
            for a, b in _PAIRS[self.name]
        )
        return (
            own.count + other.count,
            *itertools.chain(*pivots),
            *[own.weight + other.weight] * self.is_weighted,
            *map(operator.add, own.firsts, moved),
            *map(operator.add, own.seconds, map(operator.add, other.seconds, changes)),
        )

    def _divisor(self, weight: Scalar) -> Scalar:
        return scalars.maximum(weight - self.ddof, 0) if self.ddof else weight

    def _centred(self, state: _MomentState) -> tuple[Scalar, list[Scalar]]:
        """The total weight, and each pair's sum of products about the means."""
        weight, firsts = state.weight if self.is_weighted else scalars.maximum(state.weight, 1), state.firsts
        pairs = zip(_PAIRS[self.name], state.seconds, strict=True)
        return weight, [second - firsts[a] * (firsts[b] / weight) for (a, b), second in pairs]

    def finish(self, state: Any, count: Scalar) -> Any:
        weight, (product, *squares) = self._centred(self._split(state))
        if self.name == "corr":
            ratio = product / (scalars.sqrt(squares[0]) * scalars.sqrt(squares[1]))
            return scalars.minimum(scalars.maximum(ratio, -1), 1)
        if self.name == "cov":
            return product / self._divisor(weight)
        variance = scalars.maximum(product / self._divisor(weight), 0)
        return where(variance > 0, scalars.sqrt(variance), variance) if self.name == "std" else variance

    def with_surrogates(self, reducer: TracedReducer) -> TracedReducer:
        """A gradient needs no pivot, so it is taken through the plain sums of 1, the inputs and their products."""
        state, result = self._split([*map(traced, leaves("total", self.parts))]), traced(reducer.results[0])
        (weight, (_, *squares)), pairs = self._centred(state), _PAIRS[self.name]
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
            slopes = [(where(result > 0, 0.5 / result, 0) if self.name == "std" else 1) / self._divisor(weight)]
        sums = [(inputs[a] * inputs[b], slope) for (a, b), slope in zip(pairs, slopes, strict=True)]
        for number, x in enumerate(inputs):
            shares = (
                means[own[1 - side]] * slope
                for own, slope in zip(pairs, slopes, strict=True)
                for side in (0, 1)
                if own[side] == number
            )
            sums.append((x, -functools.reduce(operator.add, shares)))
        if self.is_weighted:
            (mean,), (slope,) = means, slopes
            variance = result * (result * slope) if self.name == "std" else result * slope
            sums = [
                (traced(WEIGHT) * x, own) for x, own in [(cast(1, "float64"), mean * (mean * slope) - variance), *sums]
            ]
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


def weighted_total(setting: Setting) -> TypedValue:
    """Float32 is enough for 16-bit integers: its error stays far below one unit of theirs."""
    reduction, dtype, result, *_ = setting
    is_narrow = all(numpy_dtype(own).itemsize <= 2 or own == "float32" for own in (dtype, result))
    wide, is_mean = "float32" if is_narrow else setting.float_accumulator, reduction.name == "mean"
    if result not in FLOATS and not (is_mean and reduction.is_convex):  # large terms may then cancel
        wide = "float64"
    checks_digits = dtype in ("int64", "uint64") and result not in FLOATS
    reducer = _WeightedTotal(wide, is_mean, not reduction.skips_taps, checks_digits)
    return setting.in_floats(reducer, wide, reducer.parts, Homogeneity(1, 1))._replace(
        bounds=value_range(dtype) if is_mean and reduction.is_convex else None,
        overflow="an element is beyond 2**44, too large to weigh to within one unit",
    )


def weighted_mean(setting: Setting) -> TypedValue:
    wide = setting.float_accumulator
    return setting.in_floats(_WeightedMean(wide), wide, 2, Homogeneity(1, 1))


def second_moments(setting: Setting) -> TypedValue:
    """A correlation always takes float64, since rescaling cannot repair two inputs that are far apart in size."""
    reduction, name = setting.reduction, setting.reduction.name
    wide = "float64" if setting.taps.most > _LONGEST_FLOAT32_VARIANCE or name == "corr" else setting.float_accumulator
    reducer = _SecondMoments(wide, name, setting.dtypes, bool(reduction.weights), reduction.ddof)
    degree = {"std": 1, "corr": 0}.get(name, 2)
    typed = setting.in_floats(reducer, wide, reducer.parts, Homogeneity(degree, 2, reduction.inputs))
    found = replace(typed.reducer, scaled=reducer.scaled)
    if setting.has_surrogates and any(dtype in FLOATS for dtype in setting.dtypes):
        # The slopes that a forward pass saves are not repaired after an overflow, so they get the full range at once.
        found = reducer.with_surrogates(with_full_range(found))
    return typed._replace(reducer=found)
