"""Boxes that are resampled into bins, and the gradient of that, on the CPU.

The rows of a bin are combined first, with a vector of columns for each of a vector's worth of channels. That square is
transposed, so the columns are combined with the channels in the lanes. The gradient takes the same steps backwards. One
thread has all the boxes of some channels of an image, so it adds them in their order, and needs no atomics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from hidet.ir import dtypes, expr
from hidet.ir.type import OpaqueType

from ...analysis.resampling import Resampling, TapList, resampling_of
from ...instruction_sets import Processor
from ...ir.builder import STEPS_BETWEEN_CHECKPOINTS, negated, pointer, within
from ...ir.evaluator import Evaluator
from ...ir.expressions import Expr, call
from ...ir.integers import Int, ceil_div, least, most, round_up
from ...ir.stage import Stage, require
from ...shared.box_taps import BoxTaps
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes

_ITEM_CHANNELS = 32  # they share one evaluation of a box's taps
_MOST_BINS = 1 << 20


class _TapTable:
    """One box's taps along one axis. Those of bin n lie from `starts[n]` to `starts[n + 1]`."""

    def __init__(self, kernel: CpuFunction, resampling: Resampling, axis: TapList) -> None:
        self._builder, self._axis, self._merges = kernel.builder, axis, resampling.monoid.is_sum
        self._arena = self._builder.var("arena", OpaqueType("Arena"))
        self._starts = kernel.allocate("starts", dtypes.int64, axis.bins + 1)
        kinds = ("positions", dtypes.int64), ("weights", resampling.dtype), ("bins", dtypes.int64)
        self.positions, self.weights, self.bins = (self._builder.var(hint, pointer(hint, t).type) for hint, t in kinds)

    def start(self, number: Int) -> Int:
        return number * self._axis.count if isinstance(self._axis.count, int) else self._starts[number]

    def fill(self, taps: BoxTaps) -> None:
        builder, axis, arrays = self._builder, self._axis, (self.positions, self.weights, self.bins)
        room, used = (
            builder.var(hint, dtypes.int64, expr.convert(start)) for hint, start in (("room", 1), ("used", 0))
        )
        builder.each("bin", axis.bins, lambda number: builder.assign(room, room + taps.count(axis, number)))
        with builder.when(negated(call("reset_arena", self._arena, room * (8 * len(arrays))))):
            builder.give(expr.Var(None, dtypes.int32, "out_of_memory"))
        for array in arrays:
            builder.do("take_array", self._arena, array, room)
        with builder.loop("bin", axis.bins) as number:
            builder.assign(self._starts[number], used)
            with taps.each_tap(axis, number) as (position, weight):
                is_new = builder.var("is_new", dtypes.boolean, expr.convert(True))
                for back in (1, 2) if self._merges and not isinstance(axis.count, int) else ():
                    earlier = used - back  # samples that lie a pixel apart share their taps
                    with builder.when(
                        expr.LogicalAnd(
                            is_new,
                            expr.LogicalAnd(earlier >= self._starts[number], self.positions[earlier] == position),
                        )
                    ):
                        builder.assign_state(
                            [self.weights[earlier], is_new], (self.weights[earlier] + weight, expr.convert(False))
                        )
                with builder.when(is_new):
                    builder.assign_state(
                        [*(array[used] for array in arrays), used], (position, weight, expr.convert(number), used + 1)
                    )
        builder.assign(self._starts[axis.bins], used)

    @contextmanager
    def each_tap(self, first: Int, stop: Int) -> Iterator[tuple[Int, Expr, Int]]:
        """Loops over the taps of these bins, with each one's position, weight and bin."""
        builder, start = self._builder, self._builder.let("start", self.start(first))
        with builder.loop("tap", self.start(stop) - start) as step:
            weight = builder.var("weight", self.weights.type.base_type, self.weights[start + step])
            yield (
                builder.let("position", self.positions[start + step]),
                weight,
                builder.let("bin", self.bins[start + step]),
            )


class _BoxKernel:
    def __init__(self, resampling: Resampling, processor: Processor) -> None:
        self.resampling, self.kernel = resampling, CpuFunction(processor)
        self.builder, self.count = self.kernel.builder, processor.vector_bytes // resampling.dtype.nbytes
        self.lanes, (down, across) = Lanes(self.kernel, resampling.monoid, self.count), resampling.axes
        self.bins, self.channels, self.plane_size = (
            down.bins * across.bins,
            resampling.image.sizes[1],
            down.size * across.size,
        )
        self.down, self.across = down, across
        self.rows, self.columns = (_TapTable(self.kernel, resampling, axis) for axis in resampling.axes)
        self.totals = self.kernel.allocate("totals", resampling.dtype, round_up(self.bins, self.count) * self.count)
        self.squares = self.kernel.allocate("squares", resampling.dtype, down.bins * self.count**2)

    def _element(self, loaded: Expr) -> Expr:
        evaluator = Evaluator(self.builder, self.count, {self.resampling.loaded: loaded})
        return evaluator.results([self.resampling.element], [self.resampling.dtype])[0]

    def _weighing(self, weight: Expr, step: Callable[[Callable[[Callable[[], Expr]], Expr]], None]) -> None:
        """Emits `step`, which is given a function that weighs a value. For a weight of 0 no value is computed."""
        lanes = self.lanes
        with self.builder.when(call("is_usual", expr.NotEqual(weight, expr.convert(0)))):
            step(lambda value: lanes.evaluator().binary(expr.Multiply, value(), weight))
        if not self.resampling.monoid.is_sum:
            with self.builder.otherwise():
                step(lambda _: lanes.converted((expr.convert(0),))[0])

    def _add(self, buffer: Expr, number: Int, value: Expr) -> None:
        at = self.builder.let("at", number * self.count)
        self.lanes.store_state([buffer], at, self.lanes.combine(self.lanes.load_state([buffer], at), (value,)))

    def _reset(self, buffer: Expr, vectors: int) -> None:
        self.lanes.fill(vectors * self.count, [buffer], 0, lambda _: self.lanes.identity())

    def _transpose(self, buffer: Expr, square: Int) -> None:
        self.builder.do(f"transpose<{self.count}>", buffer + square * self.count**2)

    @contextmanager
    def _each_block(self, taps: BoxTaps, group: Int) -> Iterator[tuple[Int, Int]]:
        """Loops over a group's vectors of channels, with the first channel of each and how many it has."""
        self.rows.fill(taps)
        self.columns.fill(taps)
        first, let = group * _ITEM_CHANNELS, self.builder.let
        with self.builder.loop("block", ceil_div(least(self.channels - first, _ITEM_CHANNELS), self.count)) as block:
            channel = let("channel", first + block * self.count)
            self.builder.checkpoint(self.rows.start(self.down.bins) * self.across.size)
            yield channel, let("real", least(self.channels - channel, self.count))

    @contextmanager
    def _each_pooled_row(self, box: Int, channel: Int, real: Int, square: Int) -> Iterator[tuple[Int, Int, Int]]:
        """For each channel of a square of `totals`: its place there, its offset in the pooled tensor, and its bins."""
        with self.builder.loop("lane", real) as lane:
            offset = (box * self.channels + channel + lane) * self.bins + square * self.count
            yield (square * self.count + lane) * self.count, offset, least(self.bins - square * self.count, self.count)

    def _combine_rows(self, origin: Int, real: Int) -> None:
        builder, lanes, image = self.builder, self.lanes, self.resampling.image
        planes = [builder.let("plane", least(lane, real - 1) * self.plane_size) for lane in range(self.count)]
        with builder.loop("bin", self.down.bins) as number:
            totals = [lanes.accumulator() for _ in planes]
            with self.rows.each_tap(number, number + 1) as (row, weight, _):
                start = builder.let("start", origin + row * self.across.size)

                def element(plane: Int, may_overrun: bool) -> Expr:
                    return self._element(lanes.load_tensor(image, start + plane, may_overrun))

                def step(weighed: Callable[[Callable[[], Expr]], Expr], may_overrun: bool) -> None:
                    for total, plane in zip(totals, planes, strict=True):
                        lanes.update(total, (weighed(partial(element, plane, may_overrun)),))

                with builder.when(call("is_usual", start + planes[-1] + self.count <= image.length)):
                    self._weighing(weight, lambda weighed: step(weighed, False))
                with builder.otherwise():
                    self._weighing(weight, lambda weighed: step(weighed, True))
            for lane, total in enumerate(totals):
                lanes.store_state([self.squares], (number * self.count + lane) * self.count, total)
            self._transpose(self.squares, number)

    def forward(self) -> None:
        builder, lanes, count, pooled = self.builder, self.lanes, self.count, self.resampling.pooled
        counts = [ceil_div(self.channels, _ITEM_CHANNELS), pooled.sizes[0]]
        with self.kernel.each_item(counts[0] * counts[1], self.bins) as item:
            group, box = builder.split("at", item, counts)
            image = (taps := BoxTaps(builder, self.resampling, box)).image()
            with self._each_block(taps, group) as (channel, real):
                self._reset(self.totals, self.bins)
                first = builder.var("first", dtypes.int64, expr.convert(-count))
                with self.columns.each_tap(0, self.across.bins) as (column, weight, across):
                    with builder.when(negated(within(column - first, count))):
                        builder.assign(first, most(column - 1, 0))
                        self._combine_rows(
                            builder.let("origin", (image * self.channels + channel) * self.plane_size + first), real
                        )

                    def step(weighed: Callable[[Callable[[], Expr]], Expr]) -> None:
                        with builder.loop("bin", self.down.bins, unroll=8) as down:
                            value = weighed(lambda: lanes.load(self.squares, (down * count + column - first) * count))
                            self._add(self.totals, down * self.across.bins + across, value)

                    self._weighing(weight, step)
                with builder.loop("square", ceil_div(self.bins, count)) as square:
                    self._transpose(self.totals, square)
                    with self._each_pooled_row(box, channel, real, square) as (kept, offset, bins):
                        lanes.store_state([pooled.pointer], offset, lanes.load_state([self.totals], kept), bins)

    def _spread_rows(self, origin: Int, first: Int, real: Int) -> None:
        builder, lanes, image = self.builder, self.lanes, self.resampling.image
        columns = builder.let("columns", least(self.across.size - first, self.count))
        with builder.loop("bin", self.down.bins) as number:
            self._transpose(self.squares, number)
            with self.rows.each_tap(number, number + 1) as (row, weight, _):

                def step(weighed: Callable[[Callable[[], Expr]], Expr]) -> None:
                    with builder.loop("lane", real) as lane:
                        at = builder.let("at", origin + lane * self.plane_size + row * self.across.size + first)
                        share = weighed(lambda: lanes.load(self.squares, (number * self.count + lane) * self.count))
                        lanes.store_state(
                            [image.pointer], at, lanes.combine((lanes.load_tensor(image, at, True),), (share,)), columns
                        )

                self._weighing(weight, step)
        self._reset(self.squares, self.down.bins * self.count)

    def _backward_box(self, box: Int, origin: Int, channel: Int, real: Int) -> None:
        builder, lanes, count = self.builder, self.lanes, self.count
        with builder.loop("square", ceil_div(self.bins, count)) as square:
            with self._each_pooled_row(box, channel, real, square) as (kept, offset, _):
                lanes.store_state(
                    [self.totals], kept, (self._element(lanes.load_tensor(self.resampling.pooled, offset, True)),)
                )
            self._transpose(self.totals, square)
        first = builder.var("first", dtypes.int64, expr.convert(-count))
        with self.columns.each_tap(0, self.across.bins) as (column, weight, across):
            with builder.when(negated(within(column - first, count))):
                with builder.when(first >= 0):
                    self._spread_rows(origin, first, real)
                builder.assign(first, most(column - 1, 0))

            def step(weighed: Callable[[Callable[[], Expr]], Expr]) -> None:
                with builder.loop("bin", self.down.bins, unroll=8) as down:
                    share = weighed(lambda: lanes.load(self.totals, (down * self.across.bins + across) * count))
                    self._add(self.squares, down * count + column - first, share)

            self._weighing(weight, step)
        with builder.when(first >= 0):
            self._spread_rows(origin, first, real)

    def backward(self) -> None:
        builder, image = self.builder, self.resampling.image
        counts = [image.sizes[0], ceil_div(self.channels, _ITEM_CHANNELS)]
        self._reset(self.squares, self.down.bins * self.count)
        with self.kernel.each_item(counts[0] * counts[1], STEPS_BETWEEN_CHECKPOINTS) as item:
            number, group = builder.split("at", item, counts)
            planes, first = builder.let("planes", number * self.channels), group * _ITEM_CHANNELS
            length = least(self.channels - first, _ITEM_CHANNELS) * self.plane_size * image.dtype.nbytes
            builder.do("memset", image.pointer + (planes + first) * self.plane_size, 0, length)
            with builder.loop("box", self.resampling.pooled.sizes[0]) as box:
                taps = BoxTaps(builder, self.resampling, box)
                with builder.when(taps.image() == number), self._each_block(taps, group) as (channel, real):
                    self._backward_box(box, builder.let("origin", (planes + channel) * self.plane_size), channel, real)


def resampled_boxes(stage: Stage, processor: Processor) -> CpuFunction:
    resampling = resampling_of(stage)
    require(resampling.axes[0].bins * resampling.axes[1].bins <= _MOST_BINS, "a box's totals would not fit in scratch")
    boxes = _BoxKernel(resampling, processor)
    boxes.backward() if resampling.is_transposed else boxes.forward()
    return boxes.kernel
