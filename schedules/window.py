"""Which input positions each output reads, one immutable record per axis. Importing this needs no hidet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from .integers import Int, ceil_div, flatten, is_exactly, least, most, power_of_two_from, product, unflatten

__all__ = [
    "Adaptive", "Axis", "Carried", "Channels", "Columns", "Covering", "Fractional", "Int", "Sized", "Sliding", "Whole",
    "ceil_div", "channel_count", "flatten", "is_exactly", "least", "most", "power_of_two_from", "product", "sliding",
    "spatial", "unflatten",
]  # fmt: skip

_ALWAYS_PADDED_EXTENT = 64  # up to here, visiting padding costs less than working around it


@dataclass(frozen=True)
class Sized:
    """A record with fields that a run-time-size kernel takes as arguments."""

    size_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.sizes())

    def sizes(self) -> tuple[Int, ...]:
        return tuple(getattr(self, name) for name in self.size_fields)

    def with_sizes(self, values: Iterable[Int]) -> Self:
        return replace(self, **dict(zip(self.size_fields, values, strict=False)))


@dataclass(frozen=True)
class Axis(Sized):
    """Maps `size` inputs to `out` outputs. The real taps of an output are `step` apart."""

    size: Int
    out: Int

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out")

    @property
    def step(self) -> int:
        return 1

    @property
    def is_identity(self) -> bool:
        """Whether each output reads the input at its own position, and nothing else."""
        return False

    def reach(self, index: Int) -> tuple[Int, Int]:
        """The position of an output's first real tap, and how many real taps it has."""
        raise NotImplementedError

    def max_taps(self) -> int | None:
        """A bound on any output's real taps, if one is known when compiling."""
        raise NotImplementedError

    def taps_at_any_size(self) -> int | None:
        """The same bound, from the window alone. Choices made by it hold for specialised kernels too."""
        return None

    def origin(self, index: Int) -> Int:
        """A position that no tap of this or any later output comes before."""
        return self.reach(index)[0]

    def span(self, outputs: Int) -> Int | None:
        """A bound on the positions, from the origin, that this many consecutive outputs read."""
        raise NotImplementedError

    def count(self, index: Int, padding: bool) -> Int:
        """This axis's factor in an average's divisor; never below 1."""
        return most(self.reach(index)[1], 1)

    def trimmed(self) -> Axis:
        """An axis with the same real taps, and fewer of the taps that always miss the input."""
        return self

    def transposed(self) -> Axis:
        """The axis that gives, for each input, the outputs that read it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sliding(Axis):
    """Output `o` has taps at `o * stride - begin + j * dilation`."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    begin: Int = 0
    end: Int = 0
    # Most taps miss the input, so schedules must visit only the real ones. A field rather than a
    # test on `size`, so that run-time-size kernels take the same path and sum in the same order.
    oversized: bool = False

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out", "begin", "end")

    @property
    def step(self) -> int:
        return self.dilation

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_identity(self) -> bool:
        same_size = self.size is self.out or (self.is_static and self.size == self.out)
        return self.kernel == self.stride == 1 and is_exactly(self.begin, 0) and same_size

    @property
    def is_padded(self) -> bool:
        """Whether any tap may fall outside the input."""
        return self.may_miss(0) or self.may_miss(self.kernel - 1)

    def may_miss(self, tap: int) -> bool:
        if not self.is_static:
            return True
        offset = tap * self.dilation
        return bool(self.origin(0) + offset < 0 or self.origin(self.out - 1) + offset >= self.size)

    def origin(self, index: Int) -> Int:
        return index * self.stride - self.begin

    def span(self, outputs: Int) -> Int:
        return (outputs - 1) * self.stride + self.extent

    def _taps_before(self, limit: Int, index: Int) -> Int:
        return least(ceil_div(most(limit - self.origin(index), 0), self.dilation), self.kernel)

    def reach(self, index: Int) -> tuple[Int, Int]:
        if not self.is_padded:
            return self.origin(index), self.kernel
        skipped = self._taps_before(0, index)
        first = self.origin(index) + skipped * self.dilation
        return first, self._taps_before(self.size, index) - skipped

    def max_taps(self) -> int:
        return min(self.kernel, ceil_div(self.size, self.dilation)) if self.is_static else self.kernel

    def taps_at_any_size(self) -> int:
        return self.kernel

    def trimmed(self) -> Sliding:
        """The same real taps, without most of those that no output can reach.

        Sizes count as the next power of two, so that few kernels serve them all.
        """
        if not self.is_static or self.extent <= max(4 * self.size, _ALWAYS_PADDED_EXTENT):
            return self
        size, last_start = power_of_two_from(self.size), (power_of_two_from(self.out) - 1) * self.stride
        first = min(max(self.begin - last_start, 0) // self.dilation, self.kernel - 1)
        kernel = max(min(self.kernel, ceil_div(size + self.begin, self.dilation)) - first, 1)
        begin, end = self.begin - first * self.dilation, self.end - (self.kernel - first - kernel) * self.dilation
        return sliding(self.size, self.out, kernel, self.stride, self.dilation, begin, max(end, 0))

    def count(self, index: Int, padding: bool) -> Int:
        if not padding:
            return super().count(index, padding)
        if self.is_static and self.span(self.out) <= self.begin + self.size + self.end:
            return self.kernel
        return most(self._taps_before(self.size + self.end, index), 1)

    def transposed(self) -> Axis:
        if self.stride > 1:
            return Covering(self.out, self.size, self.kernel, self.stride, self.dilation, self.begin)
        last = self.extent - 1
        begin, end = last - self.begin, last - self.end
        return replace(self, size=self.out, out=self.size, begin=begin, end=end)


@dataclass(frozen=True)
class Interleaved(Sliding):
    """A strided axis and `group` channels as one row. Only the stride counts whole groups."""

    group: int = 1

    def origin(self, index: Int) -> Int:
        return index + index // self.group * (self.group * (self.stride - 1)) - self.begin

    def span(self, outputs: Int) -> Int:
        return outputs - 1 + ceil_div(outputs - 1, self.group) * (self.group * (self.stride - 1)) + self.extent


def sliding(size: Int, out: Int, kernel: int, stride: int, dilation: int, begin: Int, end: Int) -> Sliding:
    """A pad that is an expression must be shorter than the window."""
    extent = (kernel - 1) * dilation + 1
    mostly_misses = isinstance(size, int) and extent > max(4 * size, _ALWAYS_PADDED_EXTENT)
    oversized = mostly_misses or any(isinstance(pad, int) and pad >= extent for pad in (begin, end))
    return Sliding(size, out, kernel, stride, dilation if kernel > 1 else 1, begin, end, oversized)


@dataclass(frozen=True)
class Covering(Axis):
    """The windows of a strided axis that hold a given position: the taps of a gradient."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    begin: Int = 0

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out", "begin")

    @property
    def step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def _last_tap(self) -> int:
        return (self.kernel - 1) * self.dilation

    def origin(self, index: Int) -> Int:
        return ceil_div(most(index + self.begin - self._last_tap, 0), self.stride)

    def span(self, outputs: Int) -> Int:
        return (outputs - 1 + self._last_tap) // self.stride + 1

    def reach(self, index: Int) -> tuple[Int, Int]:
        padded, first = index + self.begin, self.origin(index)
        stop = least(padded // self.stride + 1, self.size)
        common = math.gcd(self.stride, self.dilation)
        if self.step > 1:
            # Window o holds the position when o * stride = padded (mod dilation).
            residue = padded // common % self.step * pow(self.stride // common, -1, self.step)
            first = first + (residue + self.step - first % self.step) % self.step
        taps = ceil_div(most(stop - first, 0), self.step)
        return first, taps if common == 1 else taps * (1 - least(padded % common, 1))

    def max_taps(self) -> int:
        return min(self.taps_at_any_size(), self.size) if self.is_static else self.taps_at_any_size()

    def taps_at_any_size(self) -> int:
        return self._last_tap // self.stride // self.step + 1


@dataclass(frozen=True)
class Adaptive(Axis):
    """Output `o` covers `[floor(o * size / out), ceil((o + 1) * size / out))`."""

    widening: bool = False  # out > size; a field for the same reason as Sliding.oversized

    def reach(self, index: Int) -> tuple[Int, Int]:
        if self.is_static and self.size % self.out == 0:
            return index * (self.size // self.out), self.size // self.out
        first = index * self.size // self.out
        return first, ceil_div((index + 1) * self.size, self.out) - first

    def max_taps(self) -> int | None:
        if self.is_static:
            return int((self.size + self.out - 1 - math.gcd(self.size, self.out)) // self.out + 1)
        return self.taps_at_any_size()

    def taps_at_any_size(self) -> int | None:
        return 2 if self.widening else None

    def span(self, outputs: Int) -> Int | None:
        if self.is_static:
            return least(ceil_div(outputs * self.size, self.out) + 1, self.size)
        return outputs + 1 if self.widening else None

    def transposed(self) -> Axis:
        return Adaptive(self.out, self.size, widening=self.is_static and self.size > self.out)


@dataclass(frozen=True)
class Fractional(Adaptive):
    """Windows that start about evenly apart, where random samples say. Only its transpose has a `reach`.

    That gives, for each input, the outputs that might hold it. Starts are rounded to one part in `precision`.
    """

    kernel: int = 1
    precision: int = 1

    def _margin(self) -> Int:
        return 2 + self.size // self.precision

    def reach(self, index: Int) -> tuple[Int, Int]:
        last, travel = self.size - 1, most(self.out - self.kernel, 1)
        first = most(most(index - self.kernel, 0) * last // travel - self._margin(), 0)
        return first, least((index + 1) * last // travel + 1 + self._margin(), self.size) - first

    def max_taps(self) -> int | None:
        return min(self.kernel + 3 + 2 * self._margin(), self.size) if self.is_static else None

    def span(self, outputs: Int) -> None:
        return None

    def transposed(self) -> Axis:
        return replace(self, size=self.out, out=self.size)


@dataclass(frozen=True)
class Whole(Axis):
    """One output over every input: a global pool, its spatial axes flattened."""

    out: Int = 1

    size_fields: ClassVar[tuple[str, ...]] = ("size",)

    def reach(self, index: Int) -> tuple[Int, Int]:
        return 0, self.size

    def max_taps(self) -> int | None:
        return self.size if self.is_static else None

    def span(self, outputs: Int) -> Int | None:
        return self.max_taps()

    def transposed(self) -> Axis:
        return Adaptive(1, self.size, widening=True)


@dataclass(frozen=True)
class Carried(Sliding):
    """An axis that is not pooled, at any size."""

    size_fields: ClassVar[tuple[str, ...]] = ("size",)

    def with_sizes(self, values: Iterable[Int]) -> Self:
        (size,) = values
        return replace(self, size=size, out=size)

    def may_miss(self, tap: int) -> bool:
        return False

    def transposed(self) -> Axis:
        return self


@dataclass(frozen=True)
class Channels(Carried):
    """The trailing axis of a channels-last tensor."""


@dataclass(frozen=True)
class Columns(Channels):
    """The same for a table or a grid, whose width differs from call to call."""


def spatial(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if not isinstance(axis, Channels))


def channel_count(axes: Sequence[Axis]) -> Int:
    return axes[-1].size if isinstance(axes[-1], Channels) else 1
