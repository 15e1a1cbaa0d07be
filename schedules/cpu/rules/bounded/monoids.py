"""Windows whose bounds are data, for any monoid. `shared/bounded.py` has the methods."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hidet.ir import dtypes, expr

from ....algorithms.searching import bisected
from ....analysis.bounded import BoundedWindows, bounded_windows
from ....instruction_sets import Processor
from ....ir.builder import Builder, carrier, within
from ....ir.expressions import Expr, reads, uses
from ....ir.integers import Int, ceil_div, least, most, round_up
from ....ir.selection import Selection
from ....ir.stage import Stage, require
from ....shared.bounded import Pyramid, Rounds, RowLine, StateTable, first_row, limits
from ....shared.general import ScalarLowering
from ....shared.rules import Split
from ...kernel import CpuFunction
from ...vectors.lanes import Lanes
from .lane_rounds import LaneRounds
from .lines import ChannelLanes, RowLanes

_ITEM_ELEMENTS = 1 << 14
_ITEM_CHANNELS = 1024
_STATE_REGISTERS = 4  # this many vectors of state hide a combine's latency
_ROUND_ROWS, _ROUND_ROWS_OF_CHANNELS = 2048, 512  # a round's slots stay in cache
_BLOCK_ROWS, _BLOCK_ROWS_OF_CHANNELS, _UPPER_FACTORS = 512, 64, (64, 64)
_ROWS_FOR_EACH_ENTRY, _FEWEST_PART_ROWS, _MOST_PARTS = 8, 1 << 15, 32


class _LineLayout:
    """How lines map to vectors. With `has_long_runs`, a total takes many elements one by one, so it is widened."""

    def __init__(self, windows: BoundedWindows, processor: Processor, has_long_runs: bool) -> None:
        require(not isinstance(windows.monoid, Selection), "it selects among the values, and does not combine them")
        self.windows, self.processor = windows, processor
        self.monoid = windows.monoid.for_run_of(None) if has_long_runs else windows.monoid
        along = windows.tap if windows.channel is None else windows.channel
        loaded = [read.base.dtype for read in reads(windows.element) if uses([read], [along])]
        self.count = processor.vector_bytes // max(
            4, *(carrier(dtype).nbytes for dtype in (*self.monoid.types, *loaded))
        )
        if windows.channel is None and windows.bounds.order == "rising":
            self.count = processor.vector_bytes // 8  # the windows' bounds lie in the lanes too
        self.vectors = max(_STATE_REGISTERS // len(self.monoid.types), 1)
        if isinstance(windows.channels, int):
            self.vectors = min(self.vectors, ceil_div(windows.channels, self.count))
        self.width = 1 if windows.channel is None else self.vectors * self.count
        self.padded_channels = round_up(windows.channels, self.width)

    @contextmanager
    def each_item(self, kernel: CpuFunction, count: Int, work: int, channels: int) -> Iterator[tuple[Int, _Lines]]:
        """An item is one of `count` parts of the axis, in one plane, for about this many `channels`."""
        windows, channels = self.windows, round_up(channels, self.width)
        counts = [*windows.plane_extents.values(), count, ceil_div(windows.channels, channels)]
        with kernel.each_item(windows.planes * count * counts[-1], work) as item:
            *plane, number, span = kernel.builder.split("at", item, counts)
            first = kernel.builder.let("first", span * channels)
            place = dict(zip(windows.plane_extents, plane, strict=True))
            yield number, _Lines(self, kernel, place, first, least(windows.channels - first, channels))

    def pyramid(self, flat_size: int) -> tuple[Pyramid, list[CpuFunction]]:
        """It, and the kernels that build it."""
        rows = _BLOCK_ROWS if self.windows.channel is None else _BLOCK_ROWS_OF_CHANNELS
        pyramid = Pyramid(self.windows, self.monoid, (rows, *_UPPER_FACTORS), self.padded_channels, flat_size)
        kernels = [CpuFunction(self.processor) for _ in pyramid.counts]
        for level, (kernel, count) in enumerate(zip(kernels, pyramid.counts, strict=True)):
            with self.each_item(kernel, count, rows, _ITEM_CHANNELS) as (block, lines):
                holder = 0 if level else pyramid.holder(kernel.builder, block)
                with lines.each() as line:
                    pyramid.build(line, level, block, holder)
        kernels[0].workspaces += pyramid.table.tensors
        return pyramid, kernels


class _Lines:
    """Those of one plane, for `count` channels from `first` on."""

    def __init__(
        self, layout: _LineLayout, kernel: CpuFunction, place: dict[Expr, Int], first: Int, count: Int
    ) -> None:
        self._layout, self._kernel, self._place, self._first, self._count = layout, kernel, place, first, count

    @contextmanager
    def each(self) -> Iterator[RowLine]:
        layout, builder, channel = self._layout, self._kernel.builder, self._layout.windows.channel
        if channel is None:
            yield RowLanes(Lanes(self._kernel, layout.monoid, layout.count), layout.windows, self._place)
            return
        with builder.loop("group", ceil_div(self._count, layout.width)) as group:
            place = self._place | {channel: builder.let("channel", self._first + group * layout.width)}
            yield ChannelLanes(Lanes(self._kernel, layout.monoid, layout.count), layout.windows, place, layout.vectors)


class RowShares:
    """Cuts disjoint windows into `count` runs, each with about as many rows and outputs as the others."""

    def __init__(self, windows: BoundedWindows, channels: Int) -> None:
        self._windows, self._length = windows, most(_ITEM_ELEMENTS // most(channels, 1), _BLOCK_ROWS_OF_CHANNELS)
        self.count = ceil_div(windows.bounds.size + windows.outputs, self._length)

    def _cut(self, builder: Builder, number: Int) -> Expr:
        windows, work = self._windows, builder.let("work", number * self._length)
        cut = builder.var("cut", dtypes.int64, expr.convert(least(number, 1) * windows.outputs))
        with builder.when(within(number - 1, self.count - 1)):
            found = bisected(builder, 0, windows.outputs, lambda at: first_row(builder, windows, at) + at < work)
            builder.assign(cut, found)
        return cut

    @contextmanager
    def each_output(self, builder: Builder, number: Int) -> Iterator[Int]:
        start, end = self._cut(builder, number), self._cut(builder, number + 1)
        with builder.loop("step", end - start) as step:
            yield builder.let("output", start + step)


def segments(stage: Stage, processor: Processor) -> Split:
    windows = bounded_windows(stage)
    require(windows.is_disjoint, "the windows may overlap")
    layout, kernel = _LineLayout(windows, processor, False), CpuFunction(processor)
    (pyramid, levels), shares = layout.pyramid(_ROUND_ROWS), RowShares(windows, least(windows.channels, _ITEM_CHANNELS))
    with (
        layout.each_item(kernel, shares.count, _BLOCK_ROWS, _ITEM_CHANNELS) as (number, lines),
        shares.each_output(kernel.builder, number) as output,
    ):
        first, stop = limits(kernel.builder, windows, output)
        with lines.each() as line:
            line.finish(output, pyramid.fold(line, first, stop, output))
    return Split([*levels, kernel])


def rounds(stage: Stage, processor: Processor) -> Split:
    windows = bounded_windows(stage)
    require(windows.bounds.order == "rising", "the windows do not overlap")
    require(windows.shares_elements, "a tap's value depends on which output it serves")
    layout, kernel = _LineLayout(windows, processor, True), CpuFunction(processor)
    room, builder = _ROUND_ROWS if windows.channel is None else _ROUND_ROWS_OF_CHANNELS, kernel.builder
    pyramid, levels = layout.pyramid(room)

    def allocate() -> list[Expr]:
        return [
            kernel.allocate("slots", dtype, (room + 2 * layout.count) * layout.width) for dtype in layout.monoid.types
        ]

    with layout.each_item(kernel, ceil_div(windows.outputs, room), room, 1) as (chunk, lines), lines.each() as line:
        start = builder.let("start", chunk * room)
        end = builder.let("end", least(start + room, windows.outputs))
        (LaneRounds if windows.channel is None else Rounds)(line, pyramid, room, allocate, layout.width).run(start, end)
    return Split([*levels, kernel])


def labelled_rows(stage: Stage, processor: Processor) -> Split:
    """Each part of the rows is combined into a table of its own. The parts depend on the sizes, not on the threads."""
    windows = bounded_windows(stage)
    require(windows.label is not None, "no label names a tap's window")
    require(not uses(windows.element, [windows.output]), "a tap's value depends on which output it serves")
    layout, size, outputs = _LineLayout(windows, processor, True), windows.bounds.size, windows.outputs
    parts = least(size // most(outputs * _ROWS_FOR_EACH_ENTRY, _FEWEST_PART_ROWS) + 1, _MOST_PARTS)
    table, length = StateTable(windows, layout.monoid, parts * outputs, layout.padded_channels), ceil_div(size, parts)
    filling, merging = CpuFunction(processor), CpuFunction(processor)
    filling.workspaces += table.tensors
    with layout.each_item(filling, parts, 1, 1) as (part, lines), lines.each() as line:
        builder = filling.builder
        first, base = builder.let("first", part * length), builder.let("base", part * outputs)
        builder.each("output", outputs, lambda output: table.store(line, base + output, line.folding.identity()))
        with (
            builder.blocks(least(size - first, length), _ITEM_ELEMENTS) as (skipped, count),
            builder.loop("step", count) as step,
        ):
            row = builder.let("row", first + skipped + step)
            (label,) = ScalarLowering(builder, windows.ranges, {windows.tap: row}, {}).integers(windows.label)
            with builder.when(within(label, outputs)):
                table.store(line, base + label, line.folding.combine(table.load(line, base + label), line.element(row)))
    with (
        layout.each_item(merging, ceil_div(outputs, _BLOCK_ROWS), _BLOCK_ROWS, 1) as (chunk, lines),
        lines.each() as line,
        merging.builder.loop("step", least(outputs - chunk * _BLOCK_ROWS, _BLOCK_ROWS)) as step,
    ):
        output = merging.builder.let("output", chunk * _BLOCK_ROWS + step)
        line.finish(output, line.fold(0, parts, lambda part: table.load(line, part * outputs + output)))
    return Split([filling, merging])
