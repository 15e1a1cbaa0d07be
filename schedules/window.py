"""Which input positions each output reads, one immutable record per axis. Importing this needs no hidet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from .ir.integers import Int, ceil_div, flatten, is_exactly, least, most, power_of_two_from, product, unflatten

__all__ = [
    "LONGEST_SHARED_SUM", "LONG_NEIGHBOUR", "SHORT_ROW",
    "Adaptive", "Axis", "Carried", "Channels", "Columns", "Covering", "Fractional", "Int", "Moving",
    "Sized", "Sliding", "Unpadded", "Whole",
    "ceil_div", "channel_count", "flatten", "is_exactly", "least", "most", "power_of_two_from", "product", "sliding",
    "spatial", "stored_positions", "unflatten",
]  # fmt: skip

SHORT_ROW = 8  # several rows this long fit in one vector
LONG_NEIGHBOUR = 64  # from this length on, the axis before a short row is worth a pass of its own
LONGEST_SHARED_SUM = 256  # up to this length, a series is summed in the same order at a fixed length as at any
_ALWAYS_PADDED_EXTENT = 64  # up to this extent, visiting the padding costs less than skipping it


@dataclass(frozen=True)
class Sized:
    """A record with fields that a run-time-size kernel takes as arguments."""

    size_fields: ClassVar[tuple[str, ...]] = ()
    stays_fixed: ClassVar[bool] = False  # its sizes are compiled in, even where the others are arguments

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
    node_name: ClassVar[str] = ""  # the name of the call that stands for it in a compute node

    slides: ClassVar[bool] = False  # output `o` has `kernel` taps, from `o * stride - begin` and `dilation` apart
    is_periodic: ClassVar[bool] = False  # its taps repeat in a fixed pattern, as for a sliding window and its gradient
    is_global: ClassVar[bool] = False  # one output reads every input
    has_run_time_length: ClassVar[bool] = False
    is_channels: ClassVar[bool] = False  # it is the innermost axis, and is not pooled

    # The answers of an axis that has no such field of its own.
    kernel = stride = dilation = group = 1
    begin = end = 0
    oversized = widening = False

    @property
    def step(self) -> int:
        return 1

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def full_taps(self) -> Int:
        """The taps of a window that meets no edge, or None unless all such windows have as many."""
        return self.kernel if self.slides else None

    @property
    def is_regular(self) -> bool:
        """Whether it slides, and few enough taps miss the input that a schedule may visit them all."""
        return self.slides and not self.oversized

    @property
    def overlap(self) -> int:
        """How many inputs two neighbouring outputs share: the halo of a tile."""
        return max(self.extent - self.stride, 0) if self.is_regular else 0

    @property
    def visits(self) -> int:
        """How many sliding windows read each input."""
        return int(ceil_div(self.max_taps(), self.stride)) if self.slides else 1

    @property
    def reuses_inputs(self) -> bool:
        """Whether most inputs are read by several outputs."""
        return self.overlap > 0 or self.widening

    @property
    def is_padded(self) -> bool:
        """Whether the first or last tap of any output may fall outside the input."""
        return self.may_miss(0) or self.may_miss(self.kernel - 1)

    def may_miss(self, tap: int) -> bool:
        return True

    def largest_index(self) -> Int:
        """A bound on the integers that finding a window computes, beyond the sizes themselves."""
        return self.begin + self.kernel * self.dilation if self.is_periodic else 0

    def typical(self, outputs: int) -> Axis:
        """For a cost model: a sliding window with about this many `outputs`, or another with its usual sizes."""
        raise NotImplementedError

    @property
    def is_identity(self) -> bool:
        """Whether each output reads the input at its own position, and nothing else."""
        return False

    def reach(self, index: Int) -> tuple[Int, Int]:
        """The position of an output's first real tap, and how many real taps it has."""
        raise NotImplementedError

    def tap_number(self, index: Int, position: Int) -> Int:
        """For a periodic axis: which of the kernel's taps joins this output to this input position."""
        raise NotImplementedError

    def max_taps(self) -> int | None:
        """A bound on any output's real taps, if one is known when compiling."""
        raise NotImplementedError

    def taps_at_any_size(self) -> int | None:
        """A bound that does not depend on the sizes.

        Choices that use it are the same in specialised and general kernels.
        """
        return None

    def origin(self, index: Int) -> Int:
        """A lower bound on the taps of this output and of every later one."""
        return self.reach(index)[0]

    def span(self, outputs: Int) -> Int:
        """A bound on the positions, from the origin, that this many consecutive outputs read. None if there is none."""
        raise NotImplementedError

    def most_span(self, outputs: int | None) -> int | None:
        """The same as a number that is known when compiling."""
        return None if outputs is None else self.span(outputs)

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
    # Most taps miss the input, so a schedule must visit only the real ones. It is a field, and not a test of `size`,
    # so that a kernel with run-time sizes takes the same path and sums in the same order.
    oversized: bool = False

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out", "begin", "end")
    node_name = "sliding_window"
    slides = is_periodic = True

    @property
    def step(self) -> int:
        return self.dilation

    @property
    def is_identity(self) -> bool:
        same_size = self.size is self.out or (self.is_static and self.size == self.out)
        return self.kernel == self.stride == 1 and is_exactly(self.begin, 0) and same_size

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([outputs * self.stride, outputs, self.extent // 2, self.extent // 2])

    def may_miss(self, tap: int) -> bool:
        if not self.is_static:
            return True
        offset = tap * self.dilation
        return bool(self.origin(0) + offset < 0 or self.origin(self.out - 1) + offset >= self.size)

    def origin(self, index: Int) -> Int:
        return index * self.stride - self.begin

    def span(self, outputs: Int) -> Int:
        return (outputs - 1) * self.stride + self.extent

    def tap_number(self, index: Int, position: Int) -> Int:
        return (position - self.origin(index)) // self.dilation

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

        Sizes are rounded up to a power of two here, so that few kernels serve them all.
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
class Unpadded(Sliding):
    """A sliding axis whose taps are all real, at any size."""

    node_name = "unpadded_window"

    def may_miss(self, tap: int) -> bool:
        return False

    def count(self, index: Int, padding: bool) -> Int:
        return self.kernel

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([self.span(outputs), outputs, 0, 0])

    def transposed(self) -> Axis:
        return Sliding(**vars(self)).transposed()


@dataclass(frozen=True)
class Interleaved(Sliding):
    """A strided axis with `group` channels merged into it. Everything but the stride is counted in elements."""

    group: int = 1

    def origin(self, index: Int) -> Int:
        return index + index // self.group * (self.group * (self.stride - 1)) - self.begin

    def span(self, outputs: Int) -> Int:
        return outputs - 1 + ceil_div(outputs - 1, self.group) * (self.group * (self.stride - 1)) + self.extent


def sliding(size: Int, out: Int, kernel: int, stride: int, dilation: int, begin: Int, end: Int) -> Sliding:
    """Makes a sliding axis. A pad that is symbolic must be shorter than the window."""
    extent = (kernel - 1) * dilation + 1
    mostly_misses = isinstance(size, int) and extent > max(4 * size, _ALWAYS_PADDED_EXTENT)
    oversized = mostly_misses or any(isinstance(pad, int) and pad >= extent for pad in (begin, end))
    return Sliding(size, out, kernel, stride, dilation if kernel > 1 else 1, begin, end, oversized)


@dataclass(frozen=True)
class Moving(Axis):
    """A sliding window of stride 1 whose length is a size, like the array's. It reaches `halo` past its first tap."""

    begin: Int = 0
    end: Int = 0
    halo: Int = 0
    most_taps: int = 1
    dilation: int = 1

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out", "begin", "end", "halo")
    node_name = "moving_window"
    has_run_time_length = True

    @property
    def step(self) -> int:
        return self.dilation

    @property
    def full_taps(self) -> Int:
        return self.halo // self.dilation + 1

    @property
    def overlap(self) -> Int:
        return self.halo

    def origin(self, index: Int) -> Int:
        return index - self.begin

    def span(self, outputs: Int) -> Int:
        return outputs + self.halo

    def most_span(self, outputs: int | None) -> int | None:
        return outputs and outputs + (self.most_taps - 1) * self.dilation

    def reach(self, index: Int) -> tuple[Int, Int]:
        skipped, stop = (
            least(ceil_div(most(limit - self.origin(index), 0), self.dilation), self.full_taps)
            for limit in (0, self.size)
        )
        return self.origin(index) + skipped * self.dilation, stop - skipped

    def count(self, index: Int, padding: bool) -> Int:
        return self.full_taps if padding else super().count(index, padding)

    def max_taps(self) -> int:
        return self.most_taps

    def taps_at_any_size(self) -> int:
        return self.most_taps


@dataclass(frozen=True)
class Covering(Axis):
    """The transpose of a strided sliding axis: for each input position, the windows that cover it."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    begin: Int = 0

    size_fields: ClassVar[tuple[str, ...]] = ("size", "out", "begin")
    node_name = "covering_window"
    is_periodic = True

    @property
    def step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def reuses_inputs(self) -> bool:
        return True

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([ceil_div(outputs, self.stride), outputs, 0])

    def origin(self, index: Int) -> Int:
        return ceil_div(most(index + self.begin - (self.extent - 1), 0), self.stride)

    def span(self, outputs: Int) -> Int:
        return (outputs - 1 + (self.extent - 1)) // self.stride + 1

    def tap_number(self, index: Int, position: Int) -> Int:
        return (index + self.begin - position * self.stride) // self.dilation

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
        return (self.extent - 1) // self.stride // self.step + 1


@dataclass(frozen=True)
class Adaptive(Axis):
    """Output `o` covers `[floor(o * size / out), ceil((o + 1) * size / out))`."""

    widening: bool = False  # out > size; a field for the same reason as Sliding.oversized

    node_name = "adaptive_window"

    def largest_index(self) -> Int:
        return self.size * (self.out + 1)

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([7, 28] if self.widening else [28, 7])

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
    """The windows of fractional max pooling, whose starts depend on random samples.

    So `reach` is defined only for the transpose, where it gives the outputs that might cover each input. Starts are
    accurate to one part in `precision`.
    """

    kernel: int = 1
    precision: int = 1

    node_name = "fractional_window"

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
    node_name = "whole_window"
    is_global = True

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([512])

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

    is_channels = stays_fixed = True

    def typical(self, outputs: int) -> Axis:
        return self.with_sizes([33])


@dataclass(frozen=True)
class Columns(Channels):
    """Trailing unpooled elements whose number varies between calls, as a table's columns do."""

    stays_fixed = False


def spatial(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if not axis.is_channels)


def channel_count(axes: Sequence[Axis]) -> Int:
    return axes[-1].size if axes[-1].is_channels else 1


def stored_positions(positions: Any, size: Any, mode: str) -> Any:
    """The stored elements whose values these positions have, in any of scipy.ndimage's modes but "constant".

    The positions may be a PyTorch tensor, and `size` is then one too.
    """
    size = np.int64(size) if isinstance(size, int) else size
    if mode in ("nearest", "wrap"):
        return positions.clip(0).clip(None, size - 1) if mode == "nearest" else positions % size
    period = 2 * size if mode == "reflect" else (2 * size - 2).clip(1)
    phases = positions % period
    return phases.clip(None, period - int(mode == "reflect") - phases)
