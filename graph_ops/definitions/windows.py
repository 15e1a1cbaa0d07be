"""Resolves a frontend's conventions into axes. Output size has its one home here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graph_ops._schedules.window import Adaptive, Axis, Int, Whole, most, sliding
from graph_ops.errors import ArgumentError

MAX_RANK = 8
MAX_ATTRIBUTE = 2**31 - 1  # any kernel, stride, dilation, pad or output size
MAX_ELEMENTS = 2**40

Padding: TypeAlias = tuple[int, int] | str  # (begin, end), "same_upper" or "same_lower"


def check_range(name: str, values: Sequence[int], lowest: int) -> None:
    if not all(lowest <= value <= MAX_ATTRIBUTE for value in values):
        raise ArgumentError(f"{name} is {list(values)}; each value must be from {lowest} to {MAX_ATTRIBUTE}")


def check_rank(rank: int) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise ArgumentError(f"there are {rank} spatial axes; from 1 to {MAX_RANK} are supported")


def check_size(name: str, shape: Sequence[Int]) -> None:
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ArgumentError(f"{name} would have shape {tuple(shape)}, over the limit of 2**40 elements")


def is_symbolic(size: Int) -> bool:
    """A hidet expression, whose value is not known until the graph runs. PyTorch's symbols act as integers."""
    return not hasattr(size, "__index__")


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

    def floor_end(self, axis: int, end: int) -> int:
        """The end pad that gives as many outputs without `ceil_mode`, which drops a last window that starts in it."""
        return max(min(end + self.stride[axis] - 1, self.extent(axis) - 1), end - 1) if self.ceil_mode else end

    def _output_size(self, axis: int, size: Int) -> Int:
        stride, padding = self.stride[axis], self.padding[axis]
        if isinstance(padding, str):
            return (size + stride - 1) // stride
        begin, end = padding
        out = (size + (begin + self.floor_end(axis, end) - self.extent(axis) + stride)) // stride
        if not is_symbolic(out) and out < 1:
            raise ArgumentError(
                f"no window fits spatial axis {axis}: kernel {self.kernel[axis]} with dilation {self.dilation[axis]} "
                f"is larger than size {size} with padding ({begin}, {end})"
            )
        return out

    def output_sizes(self, sizes: Sequence[Int]) -> tuple[Int, ...]:
        _check_not_empty(sizes)
        return tuple(self._output_size(axis, size) for axis, size in enumerate(sizes))

    def pads(self, axis: int, size: Int) -> tuple[Int, Int]:
        padding = self.padding[axis]
        if not isinstance(padding, str):
            return padding
        missing = (self._output_size(axis, size) - 1) * self.stride[axis] + self.extent(axis) - size
        total = most(missing, 0) if is_symbolic(missing) else max(missing, 0)
        begin = total // 2 if padding == "same_upper" else total - total // 2
        return begin, total - begin

    def unpooled_sizes(self, sizes: Sequence[Int]) -> list[Int]:
        return [(n - 1) * self.stride[a] + self.kernel[a] - sum(self.pads(a, n)) for a, n in enumerate(sizes)]

    def axes(self, sizes: Sequence[Int], may_flatten: bool = True) -> tuple[Axis, ...]:
        """A window that is exactly the plane becomes one global axis, if it `may_flatten`."""
        axes = [
            sliding(size, out, self.kernel[axis], self.stride[axis], self.dilation[axis], *self.pads(axis, size))
            for axis, (size, out) in enumerate(zip(sizes, self.output_sizes(sizes), strict=True))
        ]
        if may_flatten and all(
            a.is_static and (a.out, a.begin, a.end, *a.reach(0)) == (1, 0, 0, 0, a.size) for a in axes
        ):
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

    def axes(self, sizes: Sequence[Int], may_flatten: bool = True) -> tuple[Axis, ...]:
        outs = self.output_sizes(sizes)
        if may_flatten and all(out == 1 for out in outs):
            return (Whole(math.prod(sizes)),)
        if any(not is_symbolic(size) and size > MAX_ATTRIBUTE for size in sizes):
            raise ArgumentError(f"the input's spatial shape is {tuple(sizes)}; the limit is {MAX_ATTRIBUTE} an axis")
        return tuple(Adaptive(n, out, not is_symbolic(n) and out > n) for n, out in zip(sizes, outs, strict=True))


Window: TypeAlias = SlidingWindow | AdaptiveWindow
