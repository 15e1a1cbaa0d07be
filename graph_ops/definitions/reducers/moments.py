"""The built-in statistics that take weights or a pivot: weighted sums and means, and variances."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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
class _Variance(Reducer):
    """The state is a count, one of the taps as a pivot, and the sums of `x - pivot` and of its square.

    Those differences lose no precision to a mean that is far from zero. A float64 cannot hold a 64-bit integer, so
    such a pivot is kept as its high and low 32 bits, whose differences are exact. With weights, their total comes
    before the two sums.
    """

    wide: str
    takes_root: bool
    dtype: str
    is_weighted: bool
    ddof: float
    commutative = True

    @property
    def _first_sum(self) -> int:
        return (3 if self.dtype in ("int64", "uint64") else 2) + self.is_weighted

    @property
    def parts(self) -> int:
        return self._first_sum + 2

    @property
    def scaled(self) -> tuple[int, ...]:
        return tuple(range(self._first_sum - 1, self._first_sum + 2)) if self.is_weighted else ()

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def map(self, x: Scalar, weight: Any = None) -> Any:
        one, value = cast(1, self.wide), cast(x, self.wide)
        if self.dtype in ("int64", "uint64"):
            # Every instruction set converts signed 32-bit lanes. The offsets that make them signed cancel out.
            high = cast(x >> 32, "int64") - (2**31 if self.dtype == "uint64" else 0)
            halves = [cast(cast(half, "int32"), self.wide) for half in (high, cast(x & _LOW_BITS, "int64") - 2**31)]
            pivot, distance = [halves[0] * 2.0**32, halves[1]], cast(0, self.wide)
        else:
            pivot, distance = [value], value - value  # NaN unless x is finite
        sums = [*[one] * self.is_weighted, distance, distance]
        return one, *pivot, *(weight * each if self.is_weighted else each for each in sums)

    def _split(self, state: Any) -> tuple[Any, ...]:
        """The count, the pivot, the total weight, and the two sums."""
        at, count = self._first_sum, state[0]
        pivot = state[1 : at - self.is_weighted]
        return count, pivot, state[at - 1] if self.is_weighted else count, state[at], state[at + 1]

    def combine(self, earlier: Any, later: Any) -> Any:
        count, pivot, weight, first, second = self._split(earlier)
        more, other, other_weight, other_first, other_second = self._split(later)
        pivot = [where(count > 0, own, theirs) for own, theirs in zip(pivot, other, strict=True)]
        gap = where(more > 0, functools.reduce(operator.add, map(operator.sub, other, pivot)), 0)
        moved = other_first + other_weight * gap
        sums = (
            *[weight + other_weight] * self.is_weighted,
            first + moved,
            second + (other_second + gap * (other_first + moved)),
        )
        return count + more, *pivot, *sums

    def _divisor(self, weight: Scalar) -> Scalar:
        return scalars.maximum(weight - self.ddof, 0) if self.ddof else weight

    def finish(self, state: Any, count: Scalar) -> Any:
        *_, weight, first, second = self._split(state)
        weight = weight if self.is_weighted else scalars.maximum(weight, 1)
        variance = scalars.maximum((second - first * (first / weight)) / self._divisor(weight), 0)
        return where(variance > 0, scalars.sqrt(variance), variance) if self.takes_root else variance

    def with_surrogates(self, reducer: TracedReducer) -> TracedReducer:
        """A gradient needs no pivot, so it is taken through the plain sums of 1, x and its square."""
        _, (pivot,), weight, first, _ = self._split([*map(traced, leaves("total", self.parts))])
        result, weight = traced(reducer.results[0]), weight if self.is_weighted else scalars.maximum(weight, 1)
        mean, x = pivot + first / weight, cast(traced(Term("x")), "float64")
        scale = (where(result > 0, 0.5 / result, 0) if self.takes_root else 1) / self._divisor(weight)
        of_weight = mean * (mean * scale) - (result * (result * scale) if self.takes_root else result * scale)
        sums = [(cast(1, "float64"), of_weight), (x, -2 * mean * scale), (x * x, scale)]
        return _with_surrogates(
            reducer, [(traced(WEIGHT) * each if self.is_weighted else each, slope) for each, slope in sums]
        )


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
    reducer = _WeightedTotal(wide, is_mean, not (reduction.skipna or reduction.is_masked), checks_digits)
    return setting.in_floats(reducer, wide, reducer.parts, Homogeneity(1, 1))._replace(
        bounds=value_range(dtype) if is_mean and reduction.is_convex else None,
        overflow="an element is beyond 2**44, too large to weigh to within one unit",
    )


def variance(setting: Setting) -> TypedValue:
    takes_root = setting.reduction.name == "std"
    wide = "float64" if setting.taps.most > _LONGEST_FLOAT32_VARIANCE else setting.float_accumulator
    reducer = _Variance(wide, takes_root, setting.dtype, bool(setting.reduction.weights), setting.reduction.ddof)
    typed = setting.in_floats(reducer, wide, reducer.parts, Homogeneity(1 if takes_root else 2, 2))
    found = replace(typed.reducer, scaled=reducer.scaled)
    if setting.has_surrogates and setting.dtype in FLOATS:
        # The slopes that a forward pass saves are not repaired after an overflow, so they get the full range at once.
        found = reducer.with_surrogates(with_full_range(found))
    return typed._replace(reducer=found)
