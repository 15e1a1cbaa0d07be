"""The built-in statistics. `STATISTICS`, at the end, lists those that `rolling`, `coarsen` and `pool` take by name."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graph_ops.definitions.dtypes import (
    FLOATS,
    limits,
    narrowest_integer,
    require_dtype,
    stored_as,
    value_range,
    widened,
)
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.moments import second_moments, weighted_mean, weighted_total
from graph_ops.definitions.reducers.order_statistics import (
    end_tap,
    first_extreme,
    median_distance,
    mode,
    own_rank,
    quantile,
)
from graph_ops.definitions.reducers.products import product
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.shape_moments import shape_moment
from graph_ops.definitions.reducers.traced import COUNT_AS_STATE, Homogeneity, TracedReducer, TypedValue
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import scalars
from graph_ops.definitions.terms.scalars import Scalar, cast, where
from graph_ops.definitions.terms.tracing import apply, power, traced
from graph_ops.definitions.windows import TapCount
from graph_ops.errors import ArgumentError, ArgumentTypeError

_EXACT_IN_FLOAT32 = 2**24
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


def _total(setting: Setting) -> TypedValue:
    """A sum or a mean. Integers get the narrowest accumulator that cannot overflow."""
    reduction, dtype, result, taps, _ = setting
    if reduction.weights:
        return weighted_total(setting)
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


class _Count(Sum):
    def map(self, x: Scalar) -> Any:
        return where(x == x, 1, 1)  # the scheduler finds a window by what it reads


def _count(setting: Setting) -> TypedValue:
    wide = narrowest_integer(0, setting.taps.most) or "int64"
    return TypedValue(TracedReducer.of(_Count(), [wide], setting.result_dtype), wide, (0, setting.taps.most))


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
    if dtype not in FLOATS and name in ("sum", "prod"):
        if reduction.weights:
            return "float64"
        return "uint64" if dtype.startswith("u") else "int64"
    if name in ("argmax", "argmin", "count"):
        return "int64"
    if name in PAIRED_STATISTICS:
        floats = {input_dtype for input_dtype in (dtype, *reduction.other_dtypes) if input_dtype in FLOATS}
        return "float64" if dtype not in FLOATS or "float64" in floats else dtype if len(floats) == 1 else "float32"
    if name == "rank" and dtype in FLOATS:
        return widened(dtype)
    is_fractional = name in ("var", "std", "skew", "kurt", "rank", "mad") or (name, dtype) == ("mean", "bool")
    return "float64" if is_fractional and dtype not in FLOATS else dtype


# Each row chooses a reducer and its accumulators for a setting. Each commutes unless `is_commutative` says so.
STATISTICS: dict[str, Callable[[Setting], TypedValue]] = {
    "max": lambda setting: setting.in_own_type(Extreme(True)),
    "min": lambda setting: setting.in_own_type(Extreme(False)),
    "sum": _total,
    "mean": _total,
    "var": second_moments,
    "std": second_moments,
    "cov": second_moments,
    "corr": second_moments,
    "weighted_mean": weighted_mean,
    "median": quantile,
    "quantile": quantile,
    "mode": mode,
    "argmax": first_extreme,
    "argmin": first_extreme,
    "count": _count,
    "first": end_tap,
    "last": end_tap,
    "prod": product,
    "skew": shape_moment,
    "kurt": shape_moment,
    "rank": own_rank,
    "mad": median_distance,
}
PAIRED_STATISTICS = ("cov", "corr", "weighted_mean")  # these take two inputs
WEIGHTED_STATISTICS = ("sum", "mean", "var", "std")
# The conventions of neural-network layers. Users reach these through functions such as `avg_pool2d`, not by name.
LAYER_STATISTICS = {"avg_pool": _layer_average, "lp_pool": _layer_norm, "norm": _layer_norm}
