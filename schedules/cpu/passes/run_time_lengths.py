"""The CPU rule for a box whose size is known only at run time, over one axis or two.

Along a row, each pass over a buffer in L1 makes runs four times as long. Down the rows it is van Herk's algorithm, on a
ring of rows that are turned into suffix totals whenever the ring is full.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from hidet.ir import dtypes, expr

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import within
from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, least, most, product, round_up
from ...ir.monoid import Monoid
from ...ir.stage import Stage, require
from ...ir.views import ViewAxis
from ..kernel import CpuFunction
from ..tiles.nan_speculation import NanSpeculation
from ..tiles.row_loader import RowLoader
from ..vectors.lanes import Lanes, Row, lane_bytes
from ..vectors.row_formulas import Range
from ..vectors.transfer import Writer

_RADIX, _MOST_LAST_RUNS = 4, 8  # a sum takes this many runs at the end, which is cheaper than two more passes
_ROW_BYTES, _RING_BYTES, _MOST_RING_BYTES = 8 << 10, 384 << 10, 4 << 20
_HALOS_IN_A_ROW, _HALOS_IN_A_STRIP, _FEWEST_ROWS = 3, 6, 64
_MOST_MERGED_CHANNELS = 16


class _RowWindows:
    """Reduces the windows along one row. `load` puts the row's elements, with their halo, into the buffers."""

    def __init__(self, lanes: Lanes, taps: Int, pitch: int, capacity: int) -> None:
        self._lanes, self._taps, self._pitch = lanes, taps, pitch
        self.buffers = lanes.allocate_state("runs", capacity)
        self._partial = [] if lanes.monoid.idempotent else lanes.allocate_state("partial", capacity)

    def _runs(self, at: Int, starts: Sequence[Int]) -> list[State]:
        return [self._lanes.load_state(self.buffers, at + start * self._pitch) for start in starts]

    def _with_runs(self, at: Int, done: Int, run: Int, count: Int, bound: int) -> State:
        """Adds `count` more runs to the total of a window's first `done` taps."""
        lanes, total = self._lanes, self._lanes.accumulator()
        with lanes.builder.when(done > 0):
            lanes.assign(total, lanes.load_state(self._partial, at))
        for number in range(bound):
            with lanes.builder.when(count > number):
                lanes.update(total, *self._runs(at, [done + number * run]))
        return total

    def totals(self, outputs: Int) -> Row:
        """Runs of a sum may not overlap, so it takes as many of each length as the digits of its length say."""
        lanes, builder, taps = self._lanes, self._lanes.builder, self._taps
        run, done = (builder.var(hint, dtypes.int64, expr.convert(n)) for hint, n in (("run", 1), ("done", 0)))

        def each_vector(length: Int, buffers: Sequence[expr.Expr], value: Callable[[Int], State]) -> None:
            with builder.loop("vector", ceil_div(length, lanes.count)) as vector:
                lanes.store_state(buffers, at := builder.let("at", vector * lanes.count), value(at))

        with builder.while_(run * (_MOST_LAST_RUNS if self._partial else _RADIX) < taps - done):
            if self._partial:
                with builder.when((digit := builder.let("digit", (taps - done) // run % _RADIX)) > 0):
                    each_vector(outputs, self._partial, lambda at: self._with_runs(at, done, run, digit, _RADIX - 1))
                builder.assign(done, done + digit * run)
            length = outputs + (taps - run * _RADIX) * self._pitch
            each_vector(
                length, self.buffers, lambda at: lanes.combine_all(self._runs(at, [n * run for n in range(_RADIX)]))
            )
            builder.assign(run, run * _RADIX)
        if self._partial:
            count = builder.let("count", (taps - done) // run)
            return lambda at, _: self._with_runs(at, done, run, count, _MOST_LAST_RUNS)
        starts = [builder.let("start", least(number * run, taps - run)) for number in range(_RADIX)]
        return lambda at, _: lanes.combine_all(self._runs(at, starts))


class _MovingKernel:
    def __init__(self, reduction: WindowReduction, streamed: int | None, processor: Processor) -> None:
        self.kernel, self._reduction, self._streamed = CpuFunction(processor), reduction, streamed
        self._builder, self._count = self.kernel.builder, processor.vector_bytes // lane_bytes(reduction.monoid)
        across, count, state = reduction.axes[-1], self._count, reduction.monoid.state_bytes
        self._down = None if streamed is None else reduction.axes[streamed]
        self._most_halo = (across.max_taps() or 1) * across.dilation if across.has_run_time_length else 0
        self._most_width = round_up(max(_ROW_BYTES // state, _HALOS_IN_A_ROW * self._most_halo), count)
        self._ring = max(_MOST_RING_BYTES // state, (self._down.max_taps() or 1) * 3 * count) if self._down else 0

    def _extents(self, let: Callable[[str, Int], Int]) -> tuple[Int, Int]:
        """An item's rows and columns of outputs. They are evened out, so that no item is nearly empty."""
        across, count, state, down = (
            self._reduction.axes[-1],
            self._count,
            self._reduction.monoid.state_bytes,
            self._down,
        )
        width = _ROW_BYTES // state
        if down:
            width = least(width, _RING_BYTES // state // down.full_taps)
        width = most(width, most(_HALOS_IN_A_ROW * across.overlap, count))
        if down:
            width = least(width, self._ring // down.full_taps - 2 * count)
        width = let("width", round_up(ceil_div(across.out, ceil_div(across.out, let("width", width))), count))
        strips = ceil_div(down.out, most(_HALOS_IN_A_STRIP * down.overlap, _FEWEST_ROWS)) if down else 0
        return let("height", ceil_div(down.out, strips)) if down else 1, width

    def _next_row(self, coords: Sequence[Int], origin: Int, width: Int) -> Int:
        """The offset of the elements that will be loaded after these."""
        sizes, view = [self._reduction.planes, *self._reduction.sizes], self._reduction.view
        view = view or tuple(ViewAxis(size, product(sizes[number + 1 :])) for number, size in enumerate(sizes))
        offset = sum((at - axis.begin) * axis.pitch for at, axis in zip([*coords, origin], view, strict=True))
        return self._builder.let(
            "ahead", offset + (width if self._streamed is None else view[1 + self._streamed].pitch)
        )

    def _item(
        self, coords: list[Int], rows: Int, columns: Range, are_new: expr.Expr, monoids: Sequence[Monoid]
    ) -> None:
        reduction, builder, across, count = self._reduction, self._builder, self._reduction.axes[-1], self._count
        lanes, capacity = Lanes(self.kernel, monoids[0], count, False), self._most_width + self._most_halo
        span = Range(
            builder.let("origin", across.origin(columns.start)),
            builder.let("span", across.span(columns.length)),
            capacity,
        )
        loader, writer = RowLoader(lanes, reduction, span, are_new), Writer(lanes, reduction, columns, are_new)
        windows = _RowWindows(lanes, builder.let("taps", across.full_taps), across.dilation, capacity + 3 * count)

        def row_at(at: Sequence[Int], is_real: expr.Expr) -> Row:
            loader.load(windows.buffers, is_real, partial(loader.reader.row, at, 0), lanes.identity())
            totals = windows.totals(columns.length) if across.has_run_time_length else None
            offsets = self._next_row(at, span.start, columns.length)

            def prefetching(column: Int, _: bool) -> State:
                for tensor in reduction.sources.values():
                    builder.do("prefetch", tensor.pointer, (offsets + column) * tensor.dtype.nbytes)
                return totals(column, False) if totals else lanes.load_state(windows.buffers, column)

            return prefetching

        def write(at: Sequence[Int], totals: Row) -> None:
            writer.write_row(at, lambda column, _: totals(column - columns.start, False), columns.start, columns.length)

        if self._streamed is None:
            write(coords, row_at(coords, True))
        else:
            self._stream(lanes, coords, 1 + self._streamed, rows, columns.length, row_at, write)

    def _stream(
        self,
        lanes: Lanes,
        coords: list[Int],
        place: int,
        rows: Int,
        width: Int,
        row_at: Callable[[Sequence[Int], expr.Expr], Row],
        write: Callable[[Sequence[Int], Row], None],
    ) -> None:
        builder, axis, count = self._builder, self._reduction.axes[place - 1], self._count
        wide, taps = lanes.for_run_of(axis.max_taps()), builder.let("taps", axis.full_taps)
        vectors = builder.let("vectors", ceil_div(width, count))
        pitch = builder.let(
            "pitch", (vectors + 1 - vectors % 2) * count
        )  # odd, so that rows fall in different cache sets
        ring, running = (
            lanes.allocate_state("ring", self._ring + self._most_width + 2 * count),
            wide.allocate_state("running", self._most_width),
        )

        def each_vector(body: Callable[[Int], None]) -> None:
            builder.each("vector", vectors, lambda vector: body(builder.let("at", vector * count)))

        def restart() -> None:
            each_vector(lambda at: wide.store_state(running, at, wide.identity()))

        def extended(at: Int, state: State, is_before: bool) -> State:
            pair = wide.load_state(running, at), wide.converted(state)
            wide.store_state(running, at, total := wide.combine(*pair[:: -1 if is_before else 1]))
            return lanes.converted(total)

        # The first block of rows has one too few, so that its suffixes are ready for the first output.
        slot = builder.var("slot", dtypes.int64, expr.convert(1))
        with builder.loop("row", axis.span(rows)) as row:
            builder.checkpoint(vectors * 16)
            position, own = builder.let("position", axis.origin(coords[place]) + row), builder.let("own", slot * pitch)
            totals = row_at([*coords[:place], position, *coords[place + 1 :]], within(position, axis.size))
            with builder.when(row < axis.overlap):
                each_vector(lambda at: lanes.store_state(ring, own + at, totals(at, False)))
            with builder.otherwise():

                def window(at: Int, _: bool) -> State:
                    lanes.store_state(ring, own + at, state := totals(at, False))
                    return lanes.combine(lanes.load_state(ring, own + pitch + at), extended(at, state, False))

                write([*coords[:place], coords[place] + row - axis.overlap, *coords[place + 1 :]], window)
            builder.assign(slot, slot + 1)
            with builder.when(slot == taps):
                restart()
                each_vector(lambda at: lanes.store_state(ring, taps * pitch + at, lanes.identity()))
                with builder.loop("back", taps - 1) as back:
                    start = builder.let("start", (taps - 1 - back) * pitch)
                    each_vector(
                        lambda at: lanes.store_state(
                            ring, start + at, extended(at, lanes.load_state(ring, start + at), True)
                        )
                    )
                restart()
                builder.assign(slot, 0)

    def build(self) -> CpuFunction:
        reduction, builder, let = self._reduction, self._builder, self._builder.let

        def counts_for(height: Int, width: Int) -> list[Int]:
            outer = [ceil_div(a.out, height) if a is self._down else a.out for a in reduction.axes[:-1]]
            return [reduction.planes, *outer, ceil_div(reduction.outs[-1], width)]

        (height, width), prepared = self._extents(let), builder.var("prepared", dtypes.int64, -1)
        speculation = NanSpeculation(self.kernel, [reduction])
        with self.kernel.each_item(product(counts_for(*self._extents(lambda _, value: value))), width) as item:
            *coords, tile = builder.split("item", item, [let("items", n) for n in counts_for(height, width)])
            are_new, start, rows = (
                builder.var("new_columns", dtypes.boolean, prepared != tile),
                let("start", tile * width),
                1,
            )
            builder.assign(prepared, tile)
            if self._down and self._streamed is not None:
                coords[1 + self._streamed] = first = let("first", coords[1 + self._streamed] * height)
                rows = let("rows", least(self._down.out - first, height))
            columns = Range(start, let("length", least(reduction.outs[-1] - start, width)), self._most_width)
            speculation.run(partial(self._item, coords, rows, columns, are_new))
        self.kernel.passes.append("moving")
        return self.kernel


def moving_windows(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.MOVING)
    require(reduction.features, "the window's length is fixed")
    require(all(a.has_run_time_length or a.is_identity for a in reduction.axes), "an axis has a fixed window")
    if reduction.has_channels_in_rows and reduction.sizes[-1] <= _MOST_MERGED_CHANNELS:
        reduction = reduction.with_channels_in_rows()
    streamed = [number for number, axis in enumerate(reduction.axes[:-1]) if axis.has_run_time_length]
    require(len(streamed) <= 1, "there are too many axes")
    return _MovingKernel(reduction, streamed[0] if streamed else None, processor).build()
