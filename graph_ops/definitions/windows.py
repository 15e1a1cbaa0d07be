"""The one description of a window, which every frontend translates into. Output sizes are computed only here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graph_ops._schedules.window import Adaptive, Axis, Int, ceil_div, most, power_of_two_from, sliding
from graph_ops.definitions.bounds import MOST_ROWS, Bounded, Bounds
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError

MAX_RANK = 8
MAX_ATTRIBUTE = 2**31 - 1  # of any kernel, stride, dilation, pad or output size
MAX_ELEMENTS = 2**40
FITS = ("floor", "ceil", "same_upper", "same_lower", "bins")
BORDER_MODES = ("reflect", "mirror", "nearest", "wrap", "constant")  # scipy.ndimage's names

Shape: TypeAlias = tuple[Int, ...]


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
    """Whether the size is unknown until a graph runs. PyTorch's symbols do not count, since they act as integers."""
    return not isinstance(size, int) and not hasattr(size, "__index__")


class AxisWindow(NamedTuple):
    """How one axis is pooled. Output `o` has its taps at `o * stride - begin + j * dilation`, for `j < kernel`.

    Taps in the padding, `begin` and `end`, are left out. A `border` is different: it lengthens the input, with values
    that follow `mode`, and its taps count like any other.

    `fit` decides the number of outputs. It is "floor" or "ceil", for how a last partial window is rounded;
    "same_upper" or "same_lower", for ONNX's automatic padding; or "bins", for that many adaptive windows.

    With `bounds`, arrays give the windows instead, and only `fit` and `bins` matter. No other axis may then be pooled.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    begin: int = 0
    end: int = 0
    bins: Int = 0
    fit: str = "floor"
    border: tuple[int, int] = (0, 0)
    mode: str = ""
    bounds: Bounds | None = None

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def has_automatic_padding(self) -> bool:
        return self.fit in ("same_upper", "same_lower")

    @property
    def keeps_size(self) -> bool:
        """Whether there are as many outputs as inputs, for any input size."""
        if self.stride != 1 or self.fit == "bins":
            return False
        added = self.extent - 1 if self.has_automatic_padding else self.begin + self.end
        return added + sum(self.border) == self.extent - 1

    @property
    def floor_end(self) -> int:
        """The end pad that gives as many outputs when rounding down. "ceil" drops a window that starts in that pad."""
        if self.fit != "ceil":
            return self.end
        return max(min(self.end + self.stride - 1, self.extent - 1), self.end - 1)

    def bordered(self, size: Int) -> Int:
        return size + sum(self.border) if self.mode else size

    def output_size(self, size: Int) -> Int:
        """It is below 1 if no window fits."""
        if self.fit == "bins":
            return self.bins
        if self.has_automatic_padding:
            return (self.bordered(size) + self.stride - 1) // self.stride
        return (self.bordered(size) + (self.begin + self.floor_end - self.extent + self.stride)) // self.stride

    def pads(self, size: Int) -> tuple[Int, Int]:
        if not self.has_automatic_padding:
            return self.begin, self.end
        missing = (self.output_size(size) - 1) * self.stride + self.extent - self.bordered(size)
        total = most(missing, 0) if is_symbolic(missing) else max(missing, 0)
        begin = total // 2 if self.fit == "same_upper" else total - total // 2
        return begin, total - begin

    def unpooled_size(self, size: Int) -> Int:
        return (size - 1) * self.stride + self.kernel - sum(self.pads(size))

    def axis(self, size: Int) -> Axis:
        """The scheduler's form of this window, over `size` inputs and their border."""
        if self.bounds:
            if any(not is_symbolic(count) and count > MOST_ROWS for count in (size, self.bins)):
                raise ArgumentError(
                    f"the axis has {size} rows and {self.output_size(size)} windows; the limit is {MOST_ROWS}"
                )
            return Bounded(size, self.output_size(size), self.bounds)
        if self.fit != "bins":
            window = self.kernel, self.stride, self.dilation
            return sliding(self.bordered(size), self.output_size(size), *window, *self.pads(size))
        if not is_symbolic(size) and size > MAX_ATTRIBUTE:
            raise ArgumentError(f"a spatial axis has the size {size}; the limit for adaptive bins is {MAX_ATTRIBUTE}")
        return Adaptive(size, self.bins, not is_symbolic(size) and self.bins > size)


def into_bins(count: Int) -> AxisWindow:
    return AxisWindow(bins=count, fit="bins")


class TapCount(NamedTuple):
    """What is known about the number of taps in a window. Reducers size their accumulators by it."""

    most: int  # a bound on the real taps
    with_padding: int  # a bound on all taps
    is_exact: bool  # every window has exactly `most` real taps
    has_footprint: bool = False  # then the real taps are not a box, so they must be counted one by one
    may_be_empty: bool = False  # a footprint may lie wholly in the padding
    has_run_time_min_count: bool = False  # the kernel takes `min_count` as an argument
    has_known_ends: bool = False  # the data gives each window's ends, so an empty one shows without counting
    is_scattered: bool = False  # a window's taps are no range, so they must be counted one by one


class Window(NamedTuple):
    """A window over an array's last `len(axes)` dimensions. None marks a dimension that is not pooled."""

    axes: tuple[AxisWindow | None, ...]
    fill: float = 0  # the value in a "constant" border
    may_be_empty: bool = False  # whether an input that no window fits gives an empty result, rather than an error
    # Up to this many trailing unpooled elements are compiled in as a constant. None means any number, which suits a
    # layer, whose channels never change.
    most_fixed_channels: int | None = None
    footprint: str = ""  # if given, a "1" for each tap of the box that counts and a "0" for the others, row by row

    @property
    def pooled(self) -> list[AxisWindow]:
        return [axis for axis in self.axes if axis is not None]

    @property
    def bounds(self) -> Bounds | None:
        for axis in self.axes:
            if axis is not None:
                return axis.bounds
        return None

    def over(self, rank: int) -> tuple[AxisWindow | None, ...]:
        """The window of every dimension, for an array of this rank."""
        if rank < len(self.axes):
            raise ArgumentError(f"the input has {rank} axes, but the window spans {len(self.axes)}")
        return (None,) * (rank - len(self.axes)) + self.axes

    def output_shape(self, shape: Sequence[Int]) -> Shape:
        pairs = list(zip(self.over(len(shape)), shape, strict=True))
        outputs: list[Int] = []
        for axis, size in pairs:
            out = size if axis is None else axis.output_size(size)
            if axis is not None and self.may_be_empty:
                out = out if is_symbolic(out) else max(out, 0)
            elif axis is not None and axis.bordered(size) == 0:
                spatial = tuple(size for axis, size in pairs if axis is not None)
                raise ArgumentError(f"the input's spatial shape is {spatial}; no window fits an empty axis")
            elif axis is not None and axis.fit != "bins" and not is_symbolic(out) and out < 1:
                number = sum(other is not None for other, _ in pairs[: len(outputs)])
                raise ArgumentError(
                    f"no window fits spatial axis {number}: kernel {axis.kernel} with dilation {axis.dilation} "
                    f"is larger than size {axis.bordered(size)} with padding ({axis.begin}, {axis.end})"
                )
            outputs.append(out)
        return tuple(outputs)

    def tap_count(self, shape: Sequence[Int] | None = None) -> TapCount:
        """Without a shape, the answer holds for every input."""
        if bounds := self.bounds:
            is_scattered = bounds.kind == "ids"
            return TapCount(
                MOST_ROWS, MOST_ROWS, False, False, bounds.may_be_empty, False, not is_scattered, is_scattered
            )
        real, padded, is_exact = 1, 1, True
        sizes: Sequence[Int] = shape or [None] * len(self.axes)
        for axis, size in zip(self.axes[::-1], sizes[::-1], strict=False):
            is_known = isinstance(size, int)
            if axis is not None and axis.fit == "bins":  # rounded up, so that few kernels serve all sizes
                bound = power_of_two_from(size) if is_known else MAX_ELEMENTS
                real, padded, is_exact = min(real * bound, MAX_ELEMENTS), min(padded * bound, MAX_ELEMENTS), False
            elif axis is not None:
                real *= min(axis.kernel, axis.bordered(size)) if is_known else axis.kernel
                padded *= axis.kernel
                fits_evenly = is_known and size >= axis.extent and (size - axis.extent) % axis.stride == 0
                is_unpadded = axis.fit == "floor" or (axis.fit == "ceil" and fits_evenly)
                is_exact = is_exact and is_unpadded and axis.begin == axis.end == 0
        if not self.footprint:
            return TapCount(max(real, 1), padded, is_exact)
        count = self.footprint.count("1")
        may_be_empty = not is_exact and _may_miss_everything(self, shape and tuple(shape[-len(self.axes) :]))
        return TapCount(max(min(real, count), 1), count, is_exact, True, may_be_empty)

    def footprint_array(self) -> Array:
        """The footprint, with a dimension for each of `axes`."""
        bits: Array = np.frombuffer(self.footprint.encode(), np.uint8) == ord("1")
        return bits.reshape([axis.kernel if axis else 1 for axis in self.axes])


def footprint_text(footprint: Array) -> str:
    return (footprint.astype(np.uint8) + np.uint8(ord("0"))).tobytes().decode()


def _real_tap_ranges(axis: AxisWindow, size: Int | None) -> set[tuple[int, int]]:
    """The ranges of tap numbers that are real for some output. For an unknown size, a range inside all of them."""
    if not isinstance(size, int):
        pads = (
            ((axis.extent - 1) // 2, axis.extent // 2) if axis.has_automatic_padding else (axis.begin, axis.floor_end)
        )
        is_sure = not axis.has_automatic_padding or axis.stride == 1
        begin, end = pads[:: -1 if axis.fit == "same_lower" else 1]
        return {(ceil_div(begin, axis.dilation), axis.kernel - ceil_div(end, axis.dilation) if is_sure else 0)}
    resolved = axis.axis(size)
    near_edges = {
        *range(resolved.out)[: resolved.extent + resolved.begin],
        *range(resolved.out)[-resolved.extent - resolved.end :],
    }
    reaches = (
        (resolved.tap_number(output, first), count)
        for output in near_edges
        for first, count in [resolved.reach(output)]
    )
    return {(first, first + count) for first, count in reaches}


def _may_miss_everything(window: Window, sizes: Sequence[Int] | None) -> bool:
    counts = window.footprint_array()
    for number, (axis, size) in enumerate(zip(window.axes, sizes or [None] * len(window.axes), strict=True)):
        if axis and (ranges := _real_tap_ranges(axis, size)):
            rows = np.moveaxis(counts, number, 0)
            counts = np.stack([rows[first : max(stop, 0)].any(axis=0) for first, stop in ranges], axis=number)
    return not counts.all()


def layer_window(spatial: Sequence[AxisWindow], channels_last: bool = False) -> Window:
    """The window of a neural-network layer, over channels and spatial axes that may follow a batch."""
    return Window((*spatial, None) if channels_last else (None, *spatial))
