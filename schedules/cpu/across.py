"""Passes over an outer axis, where each tap is a whole row and lanes never mix.

The order of combining depends on the window alone, never on sizes or tiles, so specialised and
run-time-size kernels give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..expressions import Expr, State
from ..integers import Int, ceil_div, least, most, replaced
from ..ir import Condition, all_of, within
from ..monoid import LONGEST_FLOAT32_RUN
from ..scan import Line, Slots, scan_block, scan_in_registers
from ..splitting import has_many_visits
from ..stage import require
from ..window import Axis, Covering, Sliding, Whole
from .buffer import Buffer, buffered
from .lanes import Lanes, Row
from .tile import Rows, Tile

FOLD = "fold"  # the name of a pass that combines its taps one after another
VISITS_EVERY_TAP = "the window is long, and each output would visit every tap"
MAX_UNROLLED_TAPS = 7  # each is a stream from memory, with an address in a register of its own
MIN_SCANNED_KERNEL = 5  # a scan takes two loads and three combines an output, whatever the kernel
_MOST_STREAMS = 29  # rows that a scan in registers reads at once; more outrun the hardware's prefetcher
_MOST_SWEPT_VISITS = 4  # to each row under a stride; a scan makes two, and keeps more in scratch
_LONGEST_SCANNED_STRIDE = 16  # a step of the scan reads this many rows at once
_MAX_UNROLLED_ROWS = 32  # of a plane that is scanned in straight-line code, which takes long to build
_ROWS_PER_SWEEP = 4  # which share one load and store of the total
_MAX_INLINED_LOADS = 9  # that are repeated for each output; more cost more than a trip through scratch
_MOST_LOADS = 64  # for one vector of a pass that is not buffered
_LONGEST_GLOBAL_RUN = 4 * LONGEST_FLOAT32_RUN  # it stands for all the axes, and so may round as much as they would


def overlap(axis: Axis) -> int:
    """The inputs that neighbouring outputs share."""
    return max(axis.extent - axis.stride, 0) if isinstance(axis, Sliding) and not axis.oversized else 0


def scan_length(axis: Axis) -> int:
    """The outputs in a block of the axis's scan; 1 if it is not scanned. A dilated one interleaves several scans."""
    if not isinstance(axis, Sliding) or axis.oversized:
        return 1
    if axis.stride > 1:
        is_worth_it = axis.stride <= _LONGEST_SCANNED_STRIDE and axis.kernel > _MOST_SWEPT_VISITS * axis.stride
        return int(ceil_div(axis.kernel, axis.stride)) if is_worth_it and axis.dilation == 1 else 1
    shortest = MIN_SCANNED_KERNEL if axis.dilation == 1 else MAX_UNROLLED_TAPS + 1
    return axis.kernel * axis.dilation if axis.kernel >= shortest else 1


def is_unrolled(axis: Axis) -> bool:
    taps = axis.kernel if isinstance(axis, Sliding) else axis.max_taps()
    return taps is not None and taps <= MAX_UNROLLED_TAPS


def buffers(loads: int, axis: Axis) -> bool:
    """Whether rows that cost this many loads are kept, because the axis's windows would each compute them again."""
    is_shared = overlap(axis) or isinstance(axis, Covering) or getattr(axis, "widening", False)
    taps = 2 if scan_length(axis) > 1 else axis.max_taps() or 0
    return bool(loads > 1 and is_shared and (loads * taps > _MAX_INLINED_LOADS or loads > _MAX_INLINED_LOADS // 2))


def _tap(tile: Tile, index: int, position: Int, may_miss: bool) -> tuple[Int, Condition]:
    """Where a tap is read, and whether. Repeating the row at the edge, where that is harmless, spares a branch."""
    axis, rows = tile.axes[index], tile.inputs[index + 1]
    assert isinstance(axis, Sliding)
    repeats = tile.lanes.monoid.idempotent and axis.dilation == 1 and not axis.oversized
    if may_miss and repeats and not isinstance(position, int):
        return tile.builder.let("tap", least(most(position, 0), rows.start + rows.length - 1)), True
    position = tile.builder.let("tap", position)
    return position, within(position, axis.size) if may_miss else True


def _unrolled_taps(tile: Tile, index: int, output: Int) -> list[tuple[Int, Condition]]:
    let, axis = tile.builder.let, tile.axes[index]
    if isinstance(axis, Sliding):
        taps = range(axis.kernel)
        return [_tap(tile, index, axis.origin(output) + tap * axis.dilation, axis.may_miss(tap)) for tap in taps]
    first, taps = (let("reach", value) for value in axis.reach(output))
    return [(first + tap * axis.step, tap < taps) for tap in range(axis.max_taps() or 0)]


def unrolled(tile: Tile, index: int, source: Rows) -> Rows:
    """A few taps, combined in registers by whoever reads this stage."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder

    def row(coords: Sequence[Int]) -> Row:
        taps = []
        for number, (at, real) in enumerate(_unrolled_taps(tile, index, coords[index + 1])):
            with tile.rereading(isinstance(axis, Sliding) and number < axis.kernel - axis.stride):
                taps.append((source.row(replaced(coords, index + 1, at)), real))

        def read(column: Int, may_overrun: bool) -> State:
            total = lanes.accumulator()
            for tap, (tap_row, real) in enumerate(taps):
                with builder.when(real):
                    (lanes.update if tap else builder.assign_state)(total, tap_row(column, may_overrun))
            return total

        return read

    tile.reduced(index)
    return Rows(row, source.loads * (axis.max_taps() or 1), source.overruns)


def looped(tile: Tile, index: int, source: Rows) -> Rows:
    """Any number of taps, for when no bounded buffer can hold the result."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder

    def row(coords: Sequence[Int]) -> Row:
        first, taps = (builder.let("reach", value) for value in axis.reach(coords[index + 1]))

        def read(column: Int, may_overrun: bool) -> State:
            def tap_vector(tap: Int) -> State:
                return source.row(replaced(coords, index + 1, first + tap * axis.step))(column, may_overrun)

            return lanes.fold(taps, tap_vector, axis.max_taps())

        return read

    tile.reduced(index)
    return Rows(row, source.loads * (MAX_UNROLLED_TAPS + 1), source.overruns)


def _by_strides(lanes: Lanes, axis: Sliding, rows: Line) -> Line:
    """A stride of rows as one tap. The first window's last is cut short, and the later ones go on from there."""
    size = ceil_div(axis.kernel, axis.stride)

    def read(tap: Int) -> State:
        start, total = tap * axis.stride - tap // size * (size * axis.stride - axis.kernel), lanes.accumulator()
        for row in range(axis.stride):
            is_kept = row <= (axis.kernel - 1) % axis.stride or tap != size - 1
            with lanes.builder.when(all_of(is_kept, rows.is_real(start + row))):
                lanes.update(total, rows.read(start + row))
        return total

    return Line(lambda tap: True, read) if axis.stride > 1 else rows


class _Pass:
    """A pass that leaves its result in a buffer. `coords` choose a row, and its methods move along the axis."""

    def __init__(self, tile: Tile, index: int, source: Rows, gap: int) -> None:
        tile.reduced(index)
        self.tile, self.index, self.source, self.buffer = tile, index, source, Buffer(tile, gap)
        self.lanes, self.builder, self.outputs = tile.lanes, tile.builder, tile.outputs[index + 1]

    def input_row(self, coords: Sequence[Int], position: Int, rereads: bool = False) -> Row:
        with self.tile.rereading(rereads):
            return self.source.row(replaced(coords, self.index + 1, position))

    def result_offset(self, coords: Sequence[Int], output: Int) -> Int:
        return self.buffer.offset(replaced(coords, self.index + 1, output))

    def assign_row(self, lanes: Lanes, parts: Sequence[Expr], start: Int, value: Callable[[Int], State]) -> None:
        self.buffer.each_vector(lambda at, read: lanes.store_state(parts, start + at, value(at)))

    def sum_rows(self, coords: Sequence[Int], start: Int, first: Int, taps: Int) -> None:
        lanes, builder, parts = self.lanes, self.builder, self.buffer.parts
        axis = self.tile.axes[self.index]
        is_even = isinstance(count := axis.reach(coords[self.index + 1])[1], int) and count % _ROWS_PER_SWEEP == 0
        self.assign_row(lanes, parts, start, lambda at: lanes.identity())
        with builder.loop("sweep", ceil_div(taps, _ROWS_PER_SWEEP)) as sweep:
            with builder.when((axis.max_taps() or math.inf) > _LONGEST_GLOBAL_RUN):
                builder.checkpoint(self.buffer.pitch // lanes.count)
            numbers = [sweep * _ROWS_PER_SWEEP + tap for tap in range(_ROWS_PER_SWEEP)]
            rows = [self.input_row(coords, first + tap * axis.step) for tap in numbers]

            def add(at: Int, read: Callable[[Row], State]) -> None:
                total = builder.copy_state("total", lanes.load_state(parts, start + at))
                for tap, tap_row in zip(numbers, rows, strict=True):
                    with builder.when(is_even or tap < taps):
                        lanes.update(total, read(tap_row))
                lanes.store_state(parts, start + at, total)

            self.buffer.each_vector(add, self.source.overruns)

    def scan_rows(self, coords: Sequence[Int], axis: Sliding, first: Int, running: Sequence[Expr]) -> None:
        """One block's windows. Each step of the scan takes a stride of whole rows, so memory is read in order."""
        lanes, builder, parts, size = self.lanes, self.builder, self.buffer.parts, ceil_div(axis.kernel, axis.stride)
        wide = lanes.for_run_of(size)
        origin, left = self.builder.let("origin", axis.origin(first)), self.outputs.start + self.outputs.length - first

        def sweep(total: State, step: Callable[[Line, Slots], None]) -> None:
            hoist = builder.hoister()  # the compiler would work out addresses again for each vector

            def column(at: Int, read: Callable[[Row], State]) -> None:
                def slot(output: Int) -> Int:
                    return hoist(lambda: self.result_offset(coords, first + output * axis.dilation)) + at

                def keep(output: Int, state: State) -> None:
                    lanes.store_state(parts, slot(output), state)

                def is_real(offset: Int) -> Condition:
                    return within(origin + offset * axis.dilation, axis.size)

                def row(offset: Int) -> State:
                    return read(hoist(lambda: self.input_row(coords, origin + offset * axis.dilation)))

                line = _by_strides(lanes, axis, Line(is_real, row))
                builder.assign_state(total, wide.load_state(running, at))
                step(line, Slots(keep, lambda output: lanes.load_state(parts, slot(output)), keep))
                wide.store_state(running, at, total)

            self.buffer.each_vector(column, self.source.overruns)

        steps = ceil_div(_ROWS_PER_SWEEP, axis.stride * self.source.loads) if lanes.unrolled else 1
        scan_block(lanes, sweep, size, builder.let("outputs", least(ceil_div(left, axis.dilation), size)), steps=steps)

    def scan_columns(self, coords: Sequence[Int], axis: Sliding, first: Int) -> None:
        """One block's windows, a vector of columns at a time."""
        builder, size, outputs = self.builder, axis.kernel, self.outputs
        count = builder.let("outputs", outputs.start + outputs.length - first)
        starts = [self.result_offset(coords, first + output) for output in range(size)]
        taps = [
            _tap(self.tile, self.index, axis.origin(first) + n, axis.is_padded or n >= size)
            for n in range(2 * size - 1)
        ]
        rows = [self.input_row(coords, position, tap < size - 1) for tap, (position, _) in enumerate(taps)]

        def column(at: Int, read: Callable[[Row], State]) -> None:
            line, wanted = (
                Line(lambda tap: taps[tap][1], lambda tap: read(rows[tap])),
                min(size, count) if isinstance(count, int) else size,
            )
            for output, window in enumerate(scan_in_registers(self.lanes, line, size, wanted)):
                with builder.when((outputs.bound or 0) % size == 0 or output < count):
                    self.lanes.store_state(self.buffer.parts, starts[output] + at, window)

        self.buffer.each_vector(column, self.source.overruns)


def swept(tile: Tile, index: int, source: Rows, gap: int) -> Rows:
    """Many taps, added to a buffered row a few whole rows at a time. Long sums go by blocks."""
    axis, lanes, builder, own = tile.axes[index], tile.lanes, tile.builder, _Pass(tile, index, source, gap)
    parts, length = own.buffer.parts, _LONGEST_GLOBAL_RUN if isinstance(axis, Whole) else LONGEST_FLOAT32_RUN
    wide = lanes if (axis.max_taps() or math.inf) <= length else lanes.for_run_of(None)
    with tile.each_row() as coords:
        first, taps = (builder.let("reach", value) for value in axis.reach(coords[index + 1]))
        start = own.buffer.offset(coords)
        if wide is lanes:
            own.sum_rows(coords, start, first, taps)
        else:
            totals = wide.allocate_state("totals", own.buffer.pitch)
            own.assign_row(wide, totals, 0, lambda at: wide.identity())
            with builder.blocks(taps, length) as (done, rows):
                own.sum_rows(coords, start, first + done * axis.step, rows)
                own.assign_row(
                    wide,
                    totals,
                    0,
                    lambda at: wide.combine(wide.load_state(totals, at), lanes.load_state(parts, start + at)),
                )
            own.assign_row(lanes, parts, start, lambda at: lanes.converted(wide.load_state(totals, at)))
    return own.buffer.as_rows()


def scanned(tile: Tile, index: int, source: Rows, gap: int) -> Rows:
    axis, builder, own = tile.axes[index], tile.builder, _Pass(tile, index, source, gap)
    assert isinstance(axis, Sliding)
    length = scan_length(axis)
    running = tile.lanes.for_run_of(length // axis.dilation).allocate_state("running", own.buffer.pitch)
    with (
        tile.each_row(skip_axis=index) as coords,
        builder.loop("block", ceil_div(own.outputs.length, length)) as block,
        builder.loop(
            "phase", least(own.outputs.length - block * length, axis.dilation) if axis.dilation > 1 else 1
        ) as phase,
    ):
        own.scan_rows(coords, axis, builder.let("first", own.outputs.start + block * length + phase), running)
    return own.buffer.as_rows()


def scanned_in_registers(tile: Tile, index: int, source: Rows, gap: int) -> Rows:
    axis, builder, own = tile.axes[index], tile.builder, _Pass(tile, index, source, gap)
    assert isinstance(axis, Sliding)
    outputs, size = own.outputs, axis.kernel
    with tile.each_row(skip_axis=index) as coords:
        if tile.lanes.unrolled and isinstance(outputs.start, int) and outputs.length <= _MAX_UNROLLED_ROWS:
            for first in range(0, outputs.length, size):  # which rows are padding is then known when compiling
                own.scan_columns(coords, axis, first)
        else:
            with builder.loop("block", ceil_div(outputs.length, size)) as block:
                own.scan_columns(coords, axis, builder.let("first", outputs.start + block * size))
    return own.buffer.as_rows()


def best_pass(tile: Tile, index: int, rows: Rows, gap: int, aligned: bool) -> Rows:
    """Unless tiles are `aligned` to whole blocks of a scan, a scan's order of combining depends on the tile."""
    axis, lanes = tile.axes[index], tile.lanes
    loads = rows.loads * (axis.max_taps() or 0)
    is_bulky = rows.loads > 2 and loads > (_MOST_LOADS if lanes.unrolled else _MAX_INLINED_LOADS) and tile.has_passed
    if buffers(rows.loads, axis) or is_bulky:
        rows = buffered(tile, rows)
    bounded = all(span.bound is not None for at, span in enumerate(tile.ranges) if at != index + 1)
    if bounded and scan_length(axis) > 1 and (aligned or lanes.monoid.idempotent):
        lanes.kernel.passes.append("scan")
        in_registers = lanes.unrolled and getattr(axis, "stride", 1) == 1 and 2 * scan_length(axis) - 1 <= _MOST_STREAMS
        in_registers &= scan_length(axis) * len(lanes.monoid.types) < lanes.kernel.processor.registers
        return (scanned_in_registers if in_registers else scanned)(tile, index, rows, gap)
    require(not has_many_visits(axis), VISITS_EVERY_TAP)
    lanes.kernel.passes.append(FOLD)
    if is_unrolled(axis) and rows.loads * (axis.max_taps() or 0) <= _MOST_LOADS:
        return unrolled(tile, index, rows)
    require(bounded or rows.loads < _MOST_LOADS, "loops of unknown length would nest too deeply")
    return swept(tile, index, rows, gap) if bounded else looped(tile, index, rows)
