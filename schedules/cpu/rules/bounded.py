"""Windows whose bounds are data, on the CPU. Channels lie in the lanes, and without any the rows of a range do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...algorithms.bounded import Line, Pyramid, Rounds, Table, limits
from ...algorithms.searching import bisected
from ...analysis.bounded import BoundedWindows, bounded_windows
from ...instruction_sets import Processor
from ...ir.builder import Builder, carrier, within
from ...ir.expressions import Expr, State, index_at, index_var, reads, uses, walk
from ...ir.integers import Int, ceil_div, least, most, round_up
from ...ir.monoid import Monoid
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ...nodes import between, fold
from ...shared.general import ScalarLowering
from ...shared.rules import Split
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes
from ..vectors.lowering import VectorFolding, VectorLowering

_ITEM_ELEMENTS = 1 << 14
_ITEM_CHANNELS = 1024
_STATE_REGISTERS = 4  # this many vectors of state hide a combine's latency
_ROUND_ROWS, _ROUND_ROWS_OF_CHANNELS = 2048, 512  # a round's slots stay in cache
_BLOCK_ROWS, _BLOCK_ROWS_OF_CHANNELS, _UPPER_FACTORS = 512, 64, (64, 64)
_ROWS_FOR_EACH_ENTRY, _FEWEST_PART_ROWS, _MOST_PARTS = 8, 1 << 15, 32


class _RowLanes(Line):
    """A line with no channels."""

    def __init__(self, layout: _Layout, kernel: CpuFunction, place: Mapping[Expr, Int]) -> None:
        super().__init__(kernel.builder, layout.windows, place, layout.monoid)
        self._kernel, self._count = kernel, layout.count

    def fold_rows(self, first: Int, stop: Int, output: Int) -> State:
        windows, ends = self.windows, {index_var("first"): first, index_var("stop"): stop}
        lowering = VectorFolding(self.builder, windows.ranges, {**self.place, **ends, windows.output: output}, {})
        lowering.lanes_for = lambda monoid: Lanes(self._kernel, monoid, self._count)
        total = fold(windows.monoid, {windows.tap: between(*ends, windows.bounds.size)}, windows.element)  # type: ignore[call-arg]
        return lowering.results(total, self.folding.monoid.types)

    def finish_in_lanes(self, totals: Sequence[Expr], start: Int, end: Int) -> None:
        """Finishes these outputs, whose `totals` lie in scratch."""
        windows, lanes = self.windows, Lanes(self._kernel, self.folding.monoid, self._count)

        def vector(offset: Int, left: Int | None) -> None:
            at, scalar = (
                self.builder.let("at", start + offset),
                ScalarLowering(self.builder, windows.ranges, self.place, {}),
            )
            lowering = VectorLowering(lanes, scalar, windows.output, at, lanes.count if left is None else left)
            total = lowering.results(lanes.load_state(totals, offset), windows.monoid.types)
            lowering.knowing(dict(zip(windows.monoid.left, total, strict=True)))
            for stored in windows.stores:
                value = lowering.results([stored.value], [stored.tensor.dtype])
                lanes.store_state(
                    [stored.tensor.pointer], index_at(stored.offset, {**self.place, windows.output: at}), value, left
                )

        lanes.each_vector(end - start, vector)


class _ChannelLanes(Line):
    """Several vectors of channels. A state holds the parts of the first vector, then those of the next, and so on."""

    def __init__(self, layout: _Layout, kernel: CpuFunction, place: Mapping[Expr, Int]) -> None:
        super().__init__(kernel.builder, layout.windows, place, layout.monoid)
        self._lanes, count, let = Lanes(kernel, layout.monoid, layout.count), layout.count, self.builder.let
        self.folding = Lanes(kernel, Monoid.side_by_side([layout.monoid] * layout.vectors), count)
        self._starts = [let("channel", self.channel + number * count) for number in range(layout.vectors)]
        self._actives = [let("active", least(most(self.windows.channels - at, 0), count)) for at in self._starts]

    def _parts(self, state: State, number: int) -> State:
        parts = len(self.windows.monoid.types)
        return state[number * parts : (number + 1) * parts]

    def evaluated(
        self, roots: Sequence[Expr], types: Sequence[DataType], indices: Mapping[Expr, Int], total: State = ()
    ) -> State:
        windows, found = self.windows, list[Expr]()
        outer = {coord: at for coord, at in self.place.items() if coord is not windows.channel}
        scalar = ScalarLowering(self.builder, windows.ranges, {**outer, **indices}, {})
        for number, (start, active) in enumerate(zip(self._starts, self._actives, strict=True)):
            lowering = VectorLowering(self._lanes, scalar, windows.channel, start, active)
            own = lowering.results(self._parts(total, number), self._types(total))
            found += lowering.knowing(dict(zip(windows.monoid.left, own, strict=False))).results(roots, types)
        return tuple(found)

    def load(self, buffers: Sequence[Expr], offset: Int) -> State:
        steps = range(0, len(self._starts) * self._lanes.count, self._lanes.count)
        return tuple(part for step in steps for part in self._lanes.load_state(buffers, offset + step))

    def store(self, buffers: Sequence[Expr], offset: Int, state: State) -> None:
        for number in range(len(self._starts)):
            self._lanes.store_state(buffers, offset + number * self._lanes.count, self._parts(state, number))

    def finish(self, output: Int, total: State) -> None:
        stores, at = self.windows.stores, {self.windows.output: output}
        values = iter(self.evaluated([s.value for s in stores], [s.tensor.dtype for s in stores], at, total))
        for number, active in enumerate(self._actives):
            for stored in stores:
                offset = index_at(stored.offset, {**self.place, **at}) + number * self._lanes.count
                with self.builder.when(active > 0):
                    self._lanes.store_state([stored.tensor.pointer], offset, (next(values),), active)


class _Layout:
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
                parts = pyramid.parts_of(kernel.builder, level, block)
                with lines.each() as line:
                    pyramid.build(line, level, block, parts)
        kernels[0].workspaces += pyramid.table.tensors
        return pyramid, kernels


class _Lines:
    """Those of one plane, for `count` channels from `first` on."""

    def __init__(self, layout: _Layout, kernel: CpuFunction, place: dict[Expr, Int], first: Int, count: Int) -> None:
        self._layout, self._kernel, self._place, self._first, self._count = layout, kernel, place, first, count

    @contextmanager
    def each(self) -> Iterator[Line]:
        layout, builder, channel = self._layout, self._kernel.builder, self._layout.windows.channel
        if channel is None:
            yield _RowLanes(layout, self._kernel, self._place)
            return
        with builder.loop("group", ceil_div(self._count, layout.width)) as group:
            place = self._place | {channel: builder.let("channel", self._first + group * layout.width)}
            yield _ChannelLanes(layout, self._kernel, place)


class RowShares:
    """Cuts disjoint windows into `count` runs, each with about as many rows and outputs as the others."""

    def __init__(self, windows: BoundedWindows, channels: Int) -> None:
        self._windows, self._length = windows, most(_ITEM_ELEMENTS // most(channels, 1), _BLOCK_ROWS_OF_CHANNELS)
        self.count = ceil_div(windows.bounds.size + windows.outputs, self._length)

    def _cut(self, builder: Builder, number: Int) -> Expr:
        windows, work = self._windows, builder.let("work", number * self._length)
        cut = builder.var("cut", dtypes.int64, expr.convert(least(number, 1) * windows.outputs))
        with builder.when(within(number - 1, self.count - 1)):
            found = bisected(builder, 0, windows.outputs, lambda at: limits(builder, windows, at)[0] + at < work)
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
    layout, kernel = _Layout(windows, processor, False), CpuFunction(processor)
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
    layout, kernel = _Layout(windows, processor, True), CpuFunction(processor)
    room, builder = _ROUND_ROWS if windows.channel is None else _ROUND_ROWS_OF_CHANNELS, kernel.builder
    pyramid, levels = layout.pyramid(room)

    def allocate() -> list[Expr]:
        return [kernel.allocate("slots", dtype, (room + layout.count) * layout.width) for dtype in layout.monoid.types]

    with layout.each_item(kernel, ceil_div(windows.outputs, room), room, 1) as (chunk, lines), lines.each() as line:
        start = builder.let("start", chunk * room)
        end = builder.let("end", least(start + room, windows.outputs))
        scan = Rounds(line, pyramid, room, allocate, layout.width)
        divides = any(isinstance(node, expr.Div) for node in walk(stored.value for stored in windows.stores))
        if isinstance(line, _RowLanes) and divides:
            totals = allocate()
            scan.run(start, end, lambda output, total: line.store(totals, output - start, total))
            line.finish_in_lanes(totals, start, end)
        else:
            scan.run(start, end, line.finish)
    return Split([*levels, kernel])


def labelled_rows(stage: Stage, processor: Processor) -> Split:
    """Each part of the rows is combined into a table of its own. The parts depend on the sizes, not on the threads."""
    windows = bounded_windows(stage)
    require(windows.label is not None, "no label names a tap's window")
    require(not uses(windows.element, [windows.output]), "a tap's value depends on which output it serves")
    layout, size, outputs = _Layout(windows, processor, True), windows.bounds.size, windows.outputs
    parts = least(size // most(outputs * _ROWS_FOR_EACH_ENTRY, _FEWEST_PART_ROWS) + 1, _MOST_PARTS)
    table, length = Table(windows, layout.monoid, parts * outputs, layout.padded_channels), ceil_div(size, parts)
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
