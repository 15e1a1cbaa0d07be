"""Resolves a frontend's conventions into axes. Output size has its one home here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graph_ops.errors import ArgumentError
from schedules.window import Adaptive, Axis, Int, Sliding, Whole

MAX_RANK = 8
MAX_ATTRIBUTE = 2**31 - 1  # any kernel, stride, dilation, pad or output size
MAX_ELEMENTS = 2**40
_ALWAYS_PADDED_EXTENT = 64  # up to here, visiting padding costs less than working around it

Padding: TypeAlias = tuple[int, int] | str  # (begin, end), "same_upper" or "same_lower"


def check_range(name: str, values: Sequence[int], lowest: int) -> None:
    if not all(lowest <= value <= MAX_ATTRIBUTE for value in values):
        raise ArgumentError(f"{name} is {list(values)}; each value must be from {lowest} to {MAX_ATTRIBUTE}")


def check_rank(rank: int) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise ArgumentError(f"there are {rank} spatial axes; from 1 to {MAX_RANK} are supported")


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ArgumentError(f"{name} would have shape {tuple(shape)}, over the limit of 2**40 elements")


def _check_not_empty(sizes: Sequence[Int]) -> None:
    if any(size == 0 for size in sizes):
        raise ArgumentError(f"the input's spatial shape is {tuple(sizes)}; no window fits an empty axis")


@dataclass(frozen=True)
class SlidingWindow:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[Padding, ...]
    ceil_mode: bool = False

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def _output_size(self, axis: int, size: Int) -> Int:
        stride, padding = self.stride[axis], self.padding[axis]
        if isinstance(padding, str):
            return (size + stride - 1) // stride
        begin, end = padding
        out = (size + begin + end - self.extent(axis) + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        if self.ceil_mode and (out - 1) * stride >= size + begin:
            out -= 1  # the last window would start in the padding
        if out < 1:
            raise ArgumentError(
                f"no window fits spatial axis {axis}: kernel {self.kernel[axis]} with dilation {self.dilation[axis]} "
                f"is larger than size {size} with padding ({begin}, {end})"
            )
        return out

    def output_sizes(self, sizes: Sequence[Int]) -> tuple[Int, ...]:
        _check_not_empty(sizes)
        return tuple(self._output_size(axis, size) for axis, size in enumerate(sizes))

    def pads(self, axis: int, size: int) -> tuple[int, int]:
        padding = self.padding[axis]
        if not isinstance(padding, str):
            return padding
        total = max((self._output_size(axis, size) - 1) * self.stride[axis] + self.extent(axis) - size, 0)
        begin = total // 2 if padding == "same_upper" else total - total // 2
        return begin, total - begin

    def axes(self, sizes: Sequence[int], may_flatten: bool = True) -> tuple[Axis, ...]:
        """A window that is exactly the plane becomes one global axis, if it `may_flatten`."""
        axes = []
        for axis, (size, out) in enumerate(zip(sizes, self.output_sizes(sizes), strict=True)):
            (begin, end), extent = self.pads(axis, size), self.extent(axis)
            oversized = extent > max(4 * size, _ALWAYS_PADDED_EXTENT) or max(begin, end) >= extent
            dilation = self.dilation[axis] if extent > 1 else 1
            axes.append(Sliding(size, out, self.kernel[axis], self.stride[axis], dilation, begin, end, oversized))
        if may_flatten and all(a.out == 1 and a.begin == a.end == 0 and a.reach(0) == (0, a.size) for a in axes):
            return (Whole(math.prod(sizes)),)
        return tuple(axes)

    @property
    def keeps_size(self) -> bool:
        """Whether the output has the input's shape, whatever that is."""
        return all(
            self.stride[axis] == 1 and (isinstance(padding, str) or sum(padding) == self.extent(axis) - 1)
            for axis, padding in enumerate(self.padding)
        )


@dataclass(frozen=True)
class AdaptiveWindow:
    output: tuple[int | None, ...]  # None keeps an axis

    @property
    def rank(self) -> int:
        return len(self.output)

    @property
    def keeps_size(self) -> bool:
        return all(out is None for out in self.output)

    def output_sizes(self, sizes: Sequence[Int]) -> tuple[Int, ...]:
        _check_not_empty(sizes)
        return tuple(size if out is None else out for size, out in zip(sizes, self.output, strict=True))

    def axes(self, sizes: Sequence[int], may_flatten: bool = True) -> tuple[Axis, ...]:
        outs = self.output_sizes(sizes)
        if may_flatten and all(out == 1 for out in outs):
            return (Whole(math.prod(sizes)),)
        if max(sizes) > MAX_ATTRIBUTE:
            raise ArgumentError(f"the input's spatial shape is {tuple(sizes)}; the limit is {MAX_ATTRIBUTE} an axis")
        return tuple(Adaptive(size, out, widening=out > size) for size, out in zip(sizes, outs, strict=True))


Window: TypeAlias = SlidingWindow | AdaptiveWindow
