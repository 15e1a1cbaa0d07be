"""The built-in statistics. `STATISTICS`, at the end, lists those that `rolling`, `coarsen` and `pool` take by name."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graph_ops.definitions.dtypes import (
    FLOATS,
    limits,
    narrowest_integer,
    numpy_dtype,
    require_dtype,
    stored_as,
    value_range,
    widened,
)
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.full_range import with_full_range
from graph_ops.definitions.reducers.traced import COUNT_AS_STATE, WEIGHT, Homogeneity, TracedReducer, TypedValue
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import ZERO, Term, leaves, scalars, term
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import apply, power, terms_of, traced
from graph_ops.definitions.windows import TapCount
from graph_ops.errors import ArgumentError, ArgumentTypeError

_LONGEST_FLOAT32_VARIANCE = 64  # the relative error can grow to the number of taps times float32's
_EXACT_IN_FLOAT32 = 2**24
_EXACT_WHEN_WEIGHTED = 2.0**44
_LOW_BITS = 2**32 - 1


@dataclass
class Extreme(Reducer):
    """The maximum or minimum, of the elements or of their magnitudes. NaN wins."""

    is_maximum: bool
    of_magnitudes: bool = False
    commutative = idempotent = True

    def identity(self, dtype: str) -> Any:
        return limits(dtype)[not self.is_maximum]

    def map(self, x: Scalar) -> Any:
        return abs(x) if self.of_magnitudes else x

    def combine(self, earlier: Any, later: Any) -> Any:
        return (scalars.maximum if self.is_maximum else scalars.minimum)(earlier, later)


class Sum(Reducer):
    commutative = True

    def identity(self, dtype: str) -> Any:
        return 0

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier + later

    def finish(self, state: Any, count: Scalar) -> Any:
        return state + 0  # or else the sign of a sum of -0.0 would depend on whether a schedule pads with 0.0


@dataclass
class Mean(Sum):
    """The sum, divided by `divisor` or else by the count."""

    divisor: float | None = None
    count_padding: bool = False

    def finish(self, state: Any, count: Scalar) -> Any:
        return super().finish(state, count) / (count if self.divisor is None else self.divisor)


@dataclass
class Norm(Sum):
    """ONNX's Lp norm. With a `volume` it is PyTorch's, which takes no absolute value and scales clipped windows up."""

    p: float
    volume: int | None = None

    def map(self, x: Scalar) -> Any:
        return power(abs(x) if self.volume is None and self.p % 2 else x, self.p)

    def finish(self, state: Any, count: Scalar) -> Any:
        total = super().finish(state, count)
        norm = power(total if self.volume is None else total * (self.volume / count), 1 / self.p)
        return apply("stop_gradient_where", norm, norm == 0)  # the slope there is infinite, and PyTorch gives 0


@dataclass
class _IntegerTotal(Sum):
    """An exact sum or mean of integers. The accumulator has the type `wide`, and the value the type `gives`."""

    wide: str
    gives: str
    is_mean: bool
    taps: TapCount

    def map(self, x: Scalar) -> Any:
        return cast(x, self.wide)

    def finish(self, state: Any, count: Scalar) -> Any:
        return self._divided(cast(state, self.gives))

    def _divided(self, total: Scalar) -> Scalar:
        count = float(self.taps.most) if self.taps.is_exact else cast(traced(COUNT_AS_STATE), self.gives)
        return total / count if self.is_mean else total

    def _rounded(self, total: Scalar) -> Scalar:
        """The mean of an unsigned total, rounded half to even."""
        return apply("divide_to_even", total, self.taps.most, *([] if self.taps.is_exact else [traced(COUNT_AS_STATE)]))


class _RoundedMean(_IntegerTotal):
    """A signed type is shifted to start at 0: the mean of int8 values is `round(mean(x + 128)) - 128`.

    The shift is even, so ties still round to even.
    """

    def map(self, x: Scalar) -> Any:
        return cast(x, self.wide) - limits(self.gives)[0]

    def finish(self, state: Any, count: Scalar) -> Any:
        lowest, mean = limits(self.gives)[0], self._rounded(state)
        return cast(mean + lowest if lowest else mean, self.gives)


@dataclass
class _SplitTotal(_IntegerTotal):
    """A total of 64-bit integers. Each is `high * 2**32 + low`, and the two halves are summed separately.

    A rounded mean needs an unsigned total, so for int64 it adds 2**31 to each high half and subtracts it afterwards.
    """

    dtype: str

    @property
    def _shift(self) -> int:
        return 2**31 if self.is_mean and self.gives == "int64" else 0

    def identity(self, dtype: str) -> Any:
        return 0, 0

    def map(self, x: Scalar) -> Any:
        return cast(x >> 32, "int64") + self._shift, cast(x & _LOW_BITS, "int64")

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier[0] + later[0], earlier[1] + later[1]

    def finish(self, state: Any, count: Scalar) -> Any:
        high, low = state[0] + (state[1] >> 32), state[1] & _LOW_BITS
        if self.gives in FLOATS:
            return self._divided(cast(high, "float64") * 2.0**32 + cast(low, "float64"))
        if not self.is_mean:
            lowest, highest = limits(self.dtype.replace("64", "32"))
            overflows = scalars.either(high < lowest, high > highest)
            return cast(cast(high, "uint64") << 32 | cast(low, "uint64"), self.dtype), overflows
        # Long division: the high half's remainder carries into the low half.
        count = self.taps.most if self.taps.is_exact else traced(COUNT_AS_STATE)
        rest = self._rounded(cast((high % count) << 32 | low, "uint64"))
        return cast((cast(high // count - self._shift, "uint64") << 32) + rest, self.dtype)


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

    def finish(self, state: Any, count: Scalar) -> Any:
        *_, weight, first, second = self._split(state)
        weight = weight if self.is_weighted else scalars.maximum(weight, 1)
        variance = scalars.maximum((second - first * (first / weight)) / weight, 0)
        return where(variance > 0, scalars.sqrt(variance), variance) if self.takes_root else variance

    def with_surrogates(self, reducer: TracedReducer) -> TracedReducer:
        """A gradient needs no pivot, so it is taken through the plain sums of 1, x and its square."""
        _, (pivot,), weight, first, _ = self._split([*map(traced, leaves("total", self.parts))])
        result, weight = traced(reducer.results[0]), weight if self.is_weighted else scalars.maximum(weight, 1)
        mean, x = pivot + first / weight, cast(traced(Term("x")), "float64")
        scale = (where(result > 0, 0.5 / result, 0) if self.takes_root else 1) / weight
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


class Setting(NamedTuple):
    """What a statistic may know when it chooses its accumulators."""

    reduction: Reduction
    dtype: str
    result_dtype: str
    taps: TapCount
    has_surrogates: bool = False

    @property
    def float_accumulator(self) -> str:
        return "float64" if self.dtype not in FLOATS or "float64" in (self.dtype, self.result_dtype) else "float32"

    def in_floats(self, reducer: Reducer, wide: str, parts: int, homogeneity: Homogeneity) -> TypedValue:
        """Accumulators with no more range than the input's can overflow, so they get the `homogeneity` to repair it."""
        may_overflow = self.dtype == wide or (self.dtype, wide) == ("bfloat16", "float32")
        found = TracedReducer.of(reducer, [wide] * parts, self.result_dtype, bool(self.reduction.weights))
        return TypedValue(replace(found, homogeneity=homogeneity) if may_overflow else found, wide, weight_dtype=wide)

    def in_own_type(self, reducer: Reducer) -> TypedValue:
        wide = stored_as(widened(self.dtype))
        return TypedValue(TracedReducer.of(reducer, [wide], self.result_dtype), wide, value_range(self.dtype))


def _weighted_total(setting: Setting) -> TypedValue:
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


def _total(setting: Setting) -> TypedValue:
    """A sum or a mean. Integers get the narrowest accumulator that cannot overflow."""
    reduction, dtype, result, taps, _ = setting
    if reduction.weights:
        return _weighted_total(setting)
    is_mean, (low, high), most = reduction.name == "mean", value_range(dtype), taps.most
    if dtype in FLOATS:
        reducer = Mean(float(most) if taps.is_exact else None) if is_mean else Sum()
        return setting.in_floats(reducer, setting.float_accumulator, 1, Homogeneity(1, 1))
    is_rounded, bounds = is_mean and result not in FLOATS, (low, high)
    total: _IntegerTotal
    if is_rounded and not dtype.endswith("64") and (fit := narrowest_integer(0, (high - low) * most + most // 2)):
        total = _RoundedMean(fit, stored_as(dtype), is_mean, taps)
    elif not is_rounded and (fit := narrowest_integer(low * most, max(high, 1) * most)):
        is_small = max(-low, high) * most <= _EXACT_IN_FLOAT32 and result != "float64"
        gives = fit if result not in FLOATS else "float32" if is_small else "float64"
        total, bounds = _IntegerTotal(fit, gives, is_mean, taps), (low * most, high * most)
    elif most < 2**30 and dtype.endswith("64"):
        total = _SplitTotal("int64", "float64" if result in FLOATS else dtype, is_mean, taps, dtype)
    else:
        raise ArgumentError(f"the window has {most} taps, too many for an exact sum of {dtype}")
    state = [total.wide] * (1 + isinstance(total, _SplitTotal))
    return TypedValue(TracedReducer.of(total, state, result), total.gives, bounds)


def _variance(setting: Setting) -> TypedValue:
    takes_root = setting.reduction.name == "std"
    wide = "float64" if setting.taps.most > _LONGEST_FLOAT32_VARIANCE else setting.float_accumulator
    reducer = _Variance(wide, takes_root, setting.dtype, bool(setting.reduction.weights))
    typed = setting.in_floats(reducer, wide, reducer.parts, Homogeneity(1 if takes_root else 2, 2))
    found = replace(typed.reducer, scaled=reducer.scaled)
    if setting.has_surrogates and setting.dtype in FLOATS:
        # The slopes that a forward pass saves are not repaired after an overflow, so they get the full range at once.
        found = reducer.with_surrogates(with_full_range(found))
    return typed._replace(reducer=found)


def _layer_average(setting: Setting) -> TypedValue:
    """As in PyTorch and ONNX, the accumulator has the input's range, and an int64 quotient is truncated."""
    reduction, dtype, _, taps, _ = setting
    if dtype not in (*FLOATS, "int64"):
        raise ArgumentTypeError(
            f"input has type {dtype}; this operator takes {', '.join(FLOATS)}, int64. "
            "graph_ops.rolling and graph_ops.coarsen give exact means of any integers"
        )
    if dtype == "int64" and reduction.count_padding and taps.with_padding >= 2**63:
        raise ArgumentError(f"kernel_size has the volume {taps.with_padding}, which does not fit the type {dtype}")
    return setting.in_own_type(Mean(reduction.argument, reduction.count_padding))


def _layer_norm(setting: Setting) -> TypedValue:
    reduction, dtype, _, taps, _ = setting
    p = float(reduction.argument or 0)
    if math.isinf(p):
        return setting.in_own_type(Extreme(p > 0, of_magnitudes=True))
    require_dtype(dtype, FLOATS)
    return setting.in_own_type(Norm(p, taps.with_padding if reduction.name == "lp_pool" else None))


def default_result_dtype(reduction: Reduction, dtype: str) -> str:
    name = reduction.name
    if dtype not in FLOATS and name == "sum":
        if reduction.weights:
            return "float64"
        return "uint64" if dtype.startswith("u") else "int64"
    is_fractional = name in ("var", "std") or (name, dtype) == ("mean", "bool")
    return "float64" if is_fractional and dtype not in FLOATS else dtype


# Each row chooses a reducer and its accumulators for a setting. Every reducer here must be commutative.
STATISTICS: dict[str, Callable[[Setting], TypedValue]] = {
    "max": lambda setting: setting.in_own_type(Extreme(True)),
    "min": lambda setting: setting.in_own_type(Extreme(False)),
    "sum": _total,
    "mean": _total,
    "var": _variance,
    "std": _variance,
}
WEIGHTED_STATISTICS = ("sum", "mean", "var", "std")
# The conventions of neural-network layers. Users reach these through functions such as `avg_pool2d`, not by name.
LAYER_STATISTICS = {"avg_pool": _layer_average, "lp_pool": _layer_norm, "norm": _layer_norm}
