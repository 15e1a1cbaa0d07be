"""Reducers: the arithmetic of each pooling operator, written once for every target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graph_ops.definitions import scalars
from graph_ops.definitions.dtypes import ALL, FLOATS, limits, widened
from graph_ops.definitions.scalars import Scalar
from graph_ops.definitions.tracing import apply, power


@dataclass(frozen=True)
class Context:
    """What built-in reducers may know besides the values."""

    position: Scalar  # of a tap, row-major in its plane
    count: Scalar  # of a window's taps
    plane: Scalar
    plane_shape: Sequence[Scalar]


class Reducer:
    """A window's result is `finish(combine(... combine(map(x0), map(x1)) ...), count)`.

    The state is one value or a tuple of them. `combine` must be associative.
    """

    commutative: ClassVar[bool] = False  # combine(a, b) == combine(b, a)
    idempotent: ClassVar[bool] = False  # combine(a, a) == a
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    count_padding: bool = False  # whether `count` includes taps in the padding
    result_dtype: ClassVar[str | None] = None  # by default, the input's

    def identity(self, dtype: str) -> Any:
        """The state of an empty window, as Python numbers. `dtype` is the type of the state's first part."""
        raise NotImplementedError(f"{type(self).__name__} must define identity(dtype)")

    def map(self, x: Scalar) -> Any:
        """The state of one element."""
        return x

    def combine(self, earlier: Any, later: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define combine(earlier, later)")

    def finish(self, state: Any, count: Scalar) -> Any:
        """The result. `count` is the number of real taps, and at least 1."""
        return state

    def _state_dtypes(self, dtype: str) -> tuple[str, ...]:
        return (widened(dtype),)

    def _enter(self, x: Scalar, context: Context) -> Any:
        return self.map(x)

    def _leave(self, state: Any, context: Context) -> Any:
        return self.finish(state, context.count)


@dataclass(frozen=True)
class Extreme(Reducer):
    """The maximum or minimum. NaN wins."""

    largest: bool = True

    commutative = idempotent = True
    dtypes = ALL

    def identity(self, dtype: str) -> Any:
        return limits(dtype)[not self.largest]

    def combine(self, earlier: Any, later: Any) -> Any:
        return (scalars.maximum if self.largest else scalars.minimum)(earlier, later)


@dataclass(frozen=True)
class IndexedExtreme(Extreme):
    """The extreme and where it is: the first of equal values, or the last NaN.

    The state carries a rank, the position or for NaN its complement, and the lowest rank wins a tie.
    That makes `combine` commute, so schedules may take the axes in any order.
    """

    rank_dtype: str = "int32"
    across_planes: bool = False  # ONNX counts from the start of the tensor
    column_major: bool = False  # ONNX's storage_order=1

    def _state_dtypes(self, dtype: str) -> tuple[str, ...]:
        narrow = dtype in ("int8", "uint8", "int16", "uint16")
        return "int32" if narrow else widened(dtype), self.rank_dtype

    def identity(self, dtype: str) -> Any:
        return super().identity(dtype), limits(self.rank_dtype)[1]

    def _enter(self, x: Scalar, context: Context) -> Any:
        return x, scalars.where(scalars.is_nan(x), -1 - context.position, context.position)

    def combine(self, earlier: Any, later: Any) -> Any:
        (a, rank_a), (b, rank_b) = earlier, later
        wins, loses = (b > a, b < a) if self.largest else (b < a, b > a)
        take = scalars.either(wins, scalars.both(scalars.negate(loses), rank_b < rank_a))
        return scalars.where(take, b, a), scalars.where(take, rank_b, rank_a)

    def _leave(self, state: Any, context: Context) -> Any:
        value, rank = state
        index = scalars.where(rank < 0, -1 - rank, rank)
        if self.column_major:
            rest, index = index, 0
            for size in reversed(context.plane_shape):
                rest, index = rest // size, index * size + rest % size
        if self.across_planes:
            start = context.plane
            for size in context.plane_shape:
                start = start * size
            index = index + start
        return value, scalars.where(rank == limits(self.rank_dtype)[1], -1, index)


class Sum(Reducer):
    commutative = True

    def identity(self, dtype: str) -> Any:
        return 0

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier + later


def without_negative_zero(total: Scalar) -> Scalar:
    """Whether a sum of -0.0 keeps its sign would otherwise depend on how a schedule pads."""
    return apply("Add", total, 0)


@dataclass(frozen=True)
class Average(Sum):
    count_padding: bool = False
    divisor: int | None = None

    dtypes = (*FLOATS, "int64")

    def finish(self, state: Any, count: Scalar) -> Any:
        return without_negative_zero(state) / (count if self.divisor is None else self.divisor)


@dataclass(frozen=True)
class Norm(Sum):
    """ONNX's Lp norm. With a `volume` it is PyTorch's: no absolute value, and clipped windows scaled up."""

    p: float
    volume: int | None = None

    def map(self, x: Scalar) -> Any:
        return power(scalars.absolute(x) if self.volume is None and self.p % 2 else x, self.p)

    def finish(self, state: Any, count: Scalar) -> Any:
        total = without_negative_zero(state)
        return power(total if self.volume is None else total * (self.volume / count), 1 / self.p)
