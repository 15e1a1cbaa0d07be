"""Which input positions each output reads, one immutable record per axis.

Sizes are Python integers, or hidet expressions in a kernel that takes them at run time. Generated
division truncates, so every dividend here is kept non-negative. Importing this needs no hidet.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

Int: TypeAlias = Any  # an int, or a hidet expression of integer type


def least(a: Int, b: Int) -> Int:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    from schedules.ir import call

    return call("least", a, b)


def most(a: Int, b: Int) -> Int:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    from schedules.ir import call

    return call("most", a, b)


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def round_up(a: Int, multiple: int) -> Int:
    return ceil_div(a, multiple) * multiple


def product(factors: Iterable[Int]) -> Int:
    return math.prod(factors)


def flatten(coords: Sequence[Int], extents: Sequence[Int]) -> Int:
    """The row-major offset of `coords`."""
    offset: Int = 0
    for coord, extent in zip(coords, extents, strict=True):
        offset = offset * extent + coord
    return offset


@dataclass(frozen=True)
class Axis:
    """Maps `size` inputs to `out` outputs. The real taps of an output are `step` apart."""

    size: Int
    out: Int

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out")

    @property
    def step(self) -> int:
        return 1

    @property
    def is_static(self) -> bool:
        return isinstance(self.size, int)

    def reach(self, index: Int) -> tuple[Int, Int]:
        """The position of an output's first real tap, and how many real taps it has."""
        raise NotImplementedError

    def max_taps(self) -> int | None:
        """A bound on any output's real taps, if one is known when compiling."""
        raise NotImplementedError

    def origin(self, index: Int) -> Int:
        """A position that no tap of this or any later output comes before."""
        return self.reach(index)[0]

    def span(self, outputs: Int) -> Int | None:
        """A bound on the positions, from the origin, that this many consecutive outputs read."""
        raise NotImplementedError

    def count(self, index: Int, padding: bool) -> Int:
        """This axis's factor in an average's divisor; never below 1."""
        return most(self.reach(index)[1], 1)

    def transposed(self) -> Axis:
        """The axis that gives, for each input, the outputs that read it."""
        raise NotImplementedError

    def sizes(self) -> tuple[Int, ...]:
        """The fields that a run-time-size kernel takes as arguments."""
        return tuple(getattr(self, name) for name in self.size_fields)

    def with_sizes(self, values: Iterable[Int]) -> Self:
        return replace(self, **dict(zip(self.size_fields, values, strict=False)))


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
        return min(self.kernel, self.size) if self.is_static else self.kernel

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
        return replace(self, size=self.out, out=self.size, begin=last - self.begin, end=last - self.end)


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
        taps = self._last_tap // self.stride // self.step + 1
        return min(taps, self.size) if self.is_static else taps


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
        return 2 if self.widening else None

    def span(self, outputs: Int) -> Int | None:
        if self.is_static:
            return least(ceil_div(outputs * self.size, self.out) + 1, self.size)
        return outputs + 1 if self.widening else None

    def transposed(self) -> Axis:
        return Adaptive(self.out, self.size, widening=self.size > self.out)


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
class Channels(Sliding):
    """The trailing axis of a channels-last tensor, which is carried through unpooled."""

    size_fields: ClassVar[tuple[str, ...]] = ()

    def transposed(self) -> Axis:
        return self


def spatial(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if not isinstance(axis, Channels))


def channel_count(axes: Sequence[Axis]) -> int:
    return int(axes[-1].size) if isinstance(axes[-1], Channels) else 1
