"""Sums, means and variances of any type, for windows of at most a known number of taps."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

from graph_ops.definitions import scalars
from graph_ops.definitions.arithmetic import COUNT_AS_STATE, Homogeneity
from graph_ops.definitions.dtypes import FLOATS, limits, widened
from graph_ops.definitions.reducers import Extreme, Reducer, Sum, without_negative_zero
from graph_ops.definitions.scalars import Scalar, cast, where
from graph_ops.definitions.tracing import apply, traced
from graph_ops.errors import ArgumentError

NAMES = ("max", "min", "sum", "mean", "var", "std")
_LONGEST_FLOAT32_VARIANCE = 64  # its relative error can reach the number of taps times a float's
_EXACT_IN_FLOAT32 = 2**24
_LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class Statistic:
    """The reducer gives a value of type `computes`, within `bounds` if those are known.

    It may then give a second result, which says that the true value does not fit that type.
    """

    reducer: Reducer
    computes: str
    bounds: tuple[float, float] | None = None
    homogeneity: Homogeneity | None = None  # given where the state's type has no more range than the input's


def narrowest(low: float, high: float) -> str | None:
    """The integer type that holds this range."""
    names = (f"{'' if low < 0 else 'u'}int{bits}" for bits in (8, 16, 32, 64))
    return next((name for name in names if limits(name)[0] <= low and high <= limits(name)[1]), None)


def value_range(dtype: str) -> tuple[float, float]:
    return (0, 1) if dtype == "bool" else limits(dtype)


def default_result(name: str, dtype: str) -> str:
    if dtype in FLOATS or name in ("max", "min"):
        return dtype
    if name == "sum":
        return "uint64" if dtype.startswith("u") else "int64"
    return dtype if name == "mean" and dtype != "bool" else "float64"


@dataclass(frozen=True)
class _Total(Sum):
    """In the type `wide`. A mean is of `taps` if the window `is_whole`, and otherwise of as many as count."""

    wide: str
    is_mean: bool
    taps: int
    is_whole: bool

    def _state_dtypes(self, dtype: str) -> tuple[str, ...]:
        return (self.wide,)

    def map(self, x: Scalar) -> Any:
        return cast(x, self.wide)

    def _divided(self, total: Scalar, count: Scalar) -> Scalar:
        return total / (float(self.taps) if self.is_whole else count) if self.is_mean else total

    def _rounded(self, total: Scalar) -> Scalar:
        return apply("divide_to_even", total, self.taps, *([] if self.is_whole else [traced(COUNT_AS_STATE)]))


class _FloatTotal(_Total):
    def finish(self, state: Any, count: Scalar) -> Any:
        return self._divided(without_negative_zero(state), count)


@dataclass(frozen=True)
class _ExactTotal(_Total):
    gives: str

    def finish(self, state: Any, count: Scalar) -> Any:
        return self._divided(cast(state, self.gives), cast(traced(COUNT_AS_STATE), self.gives))


@dataclass(frozen=True)
class _RoundedMean(_Total):
    """Values are counted up from the `lowest`, which is even, so that ties still go to even."""

    lowest: int
    gives: str

    def map(self, x: Scalar) -> Any:
        return cast(x, self.wide) - self.lowest

    def finish(self, state: Any, count: Scalar) -> Any:
        return cast(self._rounded(state) + self.lowest, self.gives)


@dataclass(frozen=True)
class _InHalves(_Total):
    """64-bit integers, whose high and low 32 bits are summed apart. A `rounded` mean counts the high ones from 0."""

    dtype: str
    rounded: bool
    gives: str

    @property
    def _bias(self) -> int:
        return 2**31 if self.rounded and self.dtype == "int64" else 0

    def _state_dtypes(self, dtype: str) -> tuple[str, ...]:
        return "int64", "int64"

    def identity(self, dtype: str) -> Any:
        return 0, 0

    def map(self, x: Scalar) -> Any:
        return cast(x >> 32, "int64") + self._bias, cast(x & _LOW_BITS, "int64")

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state: Any, count: Scalar) -> Any:
        high, low, count = state[0] + (state[1] >> 32), state[1] & _LOW_BITS, traced(COUNT_AS_STATE)
        if self.gives in FLOATS:
            return self._divided(cast(high, "float64") * 2.0**32 + cast(low, "float64"), cast(count, "float64"))
        if not self.rounded:
            lowest, highest = limits(self.dtype.replace("64", "32"))
            overflows = scalars.either(high < lowest, high > highest)
            return cast(cast(high, "uint64") << 32 | cast(low, "uint64"), self.dtype), overflows
        count = self.taps if self.is_whole else count
        rest = self._rounded(cast((high % count) << 32 | low, "uint64"))
        return cast((cast(high // count - self._bias, "uint64") << 32) + rest, self.dtype)


@dataclass(frozen=True)
class _Variance(Reducer):
    """The state is a count, one of the taps as a pivot, and the sums of the distances from it and of their squares.

    Distances lose nothing to a mean that is far from zero. A float64 cannot hold a 64-bit integer, so the pivot of
    such a type is two parts, its high and low 32 bits, whose differences are exact.
    """

    wide: str
    takes_root: bool
    dtype: str

    commutative = True

    def _state_dtypes(self, dtype: str) -> tuple[str, ...]:
        return (self.wide,) * (5 if self.dtype in ("int64", "uint64") else 4)

    def identity(self, dtype: str) -> Any:
        return (0,) * len(self._state_dtypes(dtype))

    def map(self, x: Scalar) -> Any:
        if self.dtype in ("int64", "uint64"):
            # Every instruction set converts signed 32-bit lanes. The offsets that make them signed cancel out.
            high = cast(x >> 32, "int64") - (2**31 if self.dtype == "uint64" else 0)
            halves = [cast(cast(half, "int32"), self.wide) for half in (high, cast(x & _LOW_BITS, "int64") - 2**31)]
            return cast(1, self.wide), halves[0] * 2.0**32, halves[1], cast(0, self.wide), cast(0, self.wide)
        x = cast(x, self.wide)
        distance = apply("Sub", x, x)  # NaN unless it is finite
        return cast(1, self.wide), x, distance, distance

    def combine(self, earlier: Any, later: Any) -> Any:
        (count, *pivot, first, second), (more, *other, other_first, other_second) = earlier, later
        pivot = [where(count > 0, own, theirs) for own, theirs in zip(pivot, other, strict=True)]
        gap = where(more > 0, functools.reduce(operator.add, map(operator.sub, other, pivot)), 0)
        moved = other_first + more * gap
        return count + more, *pivot, first + moved, second + (other_second + gap * (other_first + moved))

    def finish(self, state: Any, count: Scalar) -> Any:
        taps, *_, first, second = state
        taps = scalars.maximum(taps, 1)
        variance = scalars.maximum((second - first * (first / taps)) / taps, 0)
        return where(variance > 0, scalars.sqrt(variance), variance) if self.takes_root else variance


def _integer_total(is_mean: bool, dtype: str, result: str, taps: int, is_whole: bool) -> Statistic:
    low, high = value_range(dtype)
    window, rounded = (is_mean, taps, is_whole), is_mean and result not in FLOATS
    if rounded and (wide := narrowest(0, (high - low) * taps + taps // 2)) and not dtype.endswith("64"):
        inner = "uint8" if dtype == "bool" else dtype
        return Statistic(_RoundedMean(wide, *window, int(low), inner), inner, (low, high))
    if not rounded and (wide := narrowest(low * taps, max(high, 1) * taps)):
        is_small = max(-low, high) * taps <= _EXACT_IN_FLOAT32 and result != "float64"
        gives = wide if result not in FLOATS else "float32" if is_small else "float64"
        return Statistic(_ExactTotal(wide, *window, gives), gives, (low * taps, high * taps))
    if taps >= 2**30 or not dtype.endswith("64"):
        raise ArgumentError(f"the window has {taps} taps, too many for an exact sum of {dtype}")
    gives = "float64" if result in FLOATS else dtype
    return Statistic(_InHalves("int64", *window, dtype, rounded, gives), gives, (low, high))


def statistic(name: str, dtype: str, result: str, taps: int, is_whole: bool) -> Statistic:
    """`is_whole` if every window has exactly `taps` that count."""
    wide = "float64" if dtype not in FLOATS or "float64" in (dtype, result) else "float32"
    if name in ("max", "min"):
        return Statistic(Extreme(name == "max"), "uint8" if dtype == "bool" else widened(dtype), value_range(dtype))
    wide = "float64" if name in ("var", "std") and taps > _LONGEST_FLOAT32_VARIANCE else wide
    may_overflow = dtype == wide or (dtype, wide) == ("bfloat16", "float32")
    homogeneity = Homogeneity(1 + (name == "var"), 1 + (name in ("var", "std"))) if may_overflow else None
    if name in ("var", "std"):
        return Statistic(_Variance(wide, name == "std", dtype), wide, None, homogeneity)
    if dtype in FLOATS:
        return Statistic(_FloatTotal(wide, name == "mean", taps, is_whole), wide, None, homogeneity)
    return _integer_total(name == "mean", dtype, result, taps, is_whole)
