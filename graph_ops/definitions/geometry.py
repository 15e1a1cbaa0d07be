"""Lays a window over a shape, in the form that kernels take: planes, then pooled axes, then channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from graph_ops._schedules.window import Axis, Carried, Channels, Columns, Int, Sliding, Whole, is_exactly
from graph_ops.definitions.bounds import MOST_ROWS, Bounds
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import Border, TapLayout
from graph_ops.definitions.windows import MAX_RANK, AxisWindow, Shape, check_size, footprint_text, is_symbolic
from graph_ops.errors import ArgumentError


@dataclass(frozen=True)
class Geometry:
    """Everything here is in memory order. A kernel sees the dimensions before the first pooled one as its planes."""

    planes: Shape
    spatial: Shape  # from the first pooled dimension to the last
    channels: Shape
    windows: tuple[AxisWindow | None, ...]  # of the spatial dimensions
    pooled: Shape  # their sizes in the output
    most_fixed_channels: int | None = None
    order: tuple[int, ...] = ()  # the caller's number for each dimension, unless they are in order already
    taps: TapLayout | None = None

    @staticmethod
    def of(request: Request, shape: Sequence[Int]) -> Geometry:
        window, order = request.window, request.memory_order(len(shape))
        given = shape, window.output_shape(shape), window.over(len(shape))
        sizes, outs, windows = (request.in_memory_order(given_shape) for given_shape in given)
        if any(isinstance(size, int) and size < 0 for size in (*sizes, *outs)):
            raise ArgumentError(f"the shapes {tuple(sizes)} and {outs} have a negative size")
        check_size("the input", sizes)
        check_size("the output", outs)
        numbers = [number for number, axis in enumerate(windows) if axis is not None] or [len(shape), len(shape) - 1]
        span = slice(numbers[0], numbers[-1] + 1)
        parts = sizes[: span.start], sizes[span], sizes[span.stop :], windows[span], outs[span]
        return Geometry(
            *parts, window.most_fixed_channels, () if order == tuple(sorted(order)) else order, _taps(request)
        )

    def shape(self, spatial: Sequence[Int]) -> Shape:
        return (*self.planes, *spatial, *self.channels)

    @property
    def input_shape(self) -> Shape:
        return self.shape(self.spatial)

    @property
    def output_shape(self) -> Shape:
        return self.shape(self.pooled)

    @property
    def bordered(self) -> Shape:
        """The spatial sizes with their borders."""
        return tuple(axis.bordered(n) if axis else n for axis, n in zip(self.windows, self.spatial, strict=True))

    @property
    def bounds(self) -> Bounds | None:
        return self.windows[0].bounds if self.windows and self.windows[0] else None

    @property
    def plane_size(self) -> int | None:
        size = MOST_ROWS if self.bounds else math.prod(self.bordered)
        return None if is_symbolic(size) else size

    def parameter_shapes(self, count: int) -> tuple[Shape, ...]:
        """A kernel takes weights flat, which keeps them out of any reordering of the arrays' dimensions."""
        kernels = [axis.kernel for axis in self.windows if axis and axis.kernel > 1]
        bounds = self.bounds.shapes(*self.spatial, *self.pooled) if self.bounds else []
        along = (self.taps and self.taps.weight_axes) or (None,) * (count - len(bounds))
        return *(self.shape(()) if axes is None else (math.prod(kernels[n] for n in axes),) for axes in along), *bounds

    @property
    def counts(self) -> tuple[int, ...]:
        """The kernel's first integer argument, which is the number of planes."""
        return (math.prod(self.planes),)

    def with_channels(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        count, limit = math.prod(self.channels), self.most_fixed_channels
        if self.channels and limit is not None and (is_symbolic(count) or count > limit):
            return (*axes, Columns(count, count))
        return (*axes, Channels(count, count)) if not is_exactly(count, 1) else tuple(axes)

    def _runs(self) -> list[tuple[AxisWindow | None, Int]]:
        """Each axis's window and size. Neighbouring dimensions that are not pooled become one axis."""
        runs: list[tuple[AxisWindow | None, Int]] = []
        for is_carried, run in itertools.groupby(zip(self.windows, self.spatial, strict=True), lambda p: p[0] is None):
            pairs = list(run)
            runs += [(None, math.prod(size for _, size in pairs))] if is_carried else pairs
        if len(runs) > MAX_RANK:
            raise ArgumentError(
                f"the window spans {len(runs)} axes, with those between; at most {MAX_RANK} are supported"
            )
        return runs

    @property
    def is_global(self) -> bool:
        return not (self.taps or self.bounds) and all(axis and _is_global(axis, size) for axis, size in self._runs())

    def axes(self, may_flatten: bool = True) -> tuple[Axis, ...]:
        """The kernel's axes. If it `may_flatten`, a window that is exactly the plane becomes one global axis."""
        if not self.windows or (0 in self.pooled and 0 in self.spatial and not self.bounds):
            return self.with_channels([Sliding(size := math.prod(self.pooled), size)])
        runs = self._runs()
        if may_flatten and self.is_global:
            return self.with_channels([Whole(math.prod(self.spatial))])
        check_size("the array with its border", self.shape(self.bordered))
        return self.with_channels([axis.axis(size) if axis else Carried(size, size) for axis, size in runs])

    def borders(self) -> tuple[Border | None, ...]:
        """The border of each of the kernel's axes, or nothing if none has one."""
        found = [Border(size, axis.border[0], axis.mode) if axis and axis.mode else None for axis, size in self._runs()]
        return (*found, *[None] * len(self.with_channels([]))) if any(found) and 0 not in self.pooled else ()


def _taps(request: Request) -> TapLayout | None:
    window = request.window
    if not (window.footprint or request.weight_axes) and request.centre is None:
        return None
    order = request.order or range(len(window.axes))
    long = [number for number in order if (axis := window.axes[number]) and axis.kernel > 1]
    weight_axes = (
        weight_axes and tuple(long.index(number) for number in weight_axes if number in long)
        for weight_axes in request.weight_axes
    )
    centre = request.centre and tuple(request.centre[sorted(long).index(number)] for number in long)
    footprint = window.footprint and footprint_text(window.footprint_array().transpose(order))
    return TapLayout(footprint, tuple(weight_axes), False, centre)


def _is_global(window: AxisWindow, size: Int) -> bool:
    if window.fit == "bins":
        return is_exactly(window.bins, 1)
    if window.mode or not isinstance(size, int):
        return False
    return window.pads(size) == (0, 0) and window.output_size(size) == 1 and window.axis(size).reach(0) == (0, size)
