"""Passes over an outer axis, where each tap is a whole row and lanes never mix.

The order of combining depends on the window alone, never on sizes or tiles, so specialised and
run-time-size kernels give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...algorithms.scan import Line, Slots, scan_block, scan_in_registers
from ...ir.builder import Condition, all_of, within
from ...ir.expressions import Expr, State
from ...ir.integers import Int, ceil_div, is_exactly, least, most, replaced
from ...ir.monoid import LONGEST_FLOAT32_RUN
from ...ir.stage import require
from ...shared.splitting import has_many_visits
from ...window import Axis
from ..tiles.buffer import Buffer, buffered
from ..tiles.tile import Rows, Tile
from ..vectors.lanes import Lanes, Row

FOLD = "fold"  # the name of a pass that combines its taps one after another
VISITS_EVERY_TAP = "the window is long, and each output would visit every tap"
MAX_UNROLLED_TAPS = 7  # each tap is a stream from memory, and needs a register for its address
MIN_SCANNED_KERNEL = 5  # a scan costs two loads and three combines for each output, for any kernel
_MOST_STREAMS = 29  # a scan in registers reads this many rows at once; the hardware prefetcher cannot follow more
# Under a stride, visiting each row up to this many times is cheaper than a scan, which visits it twice.
_MOST_SWEPT_VISITS = 4
_LONGEST_SCANNED_STRIDE = 16  # each step of a strided scan reads this many rows at once
_MAX_UNROLLED_ROWS = 32  # a taller plane takes too long to build as straight-line code
_ROWS_PER_SWEEP = 4  # these rows share one load and one store of the accumulator
_MAX_INLINED_LOADS = 9  # repeating more loads than this for each output costs more than going through scratch
_MOST_LOADS = 64  # the most loads that one vector of an unbuffered pass may take
# A global pool has only one axis, so it may spend the rounding error that several axes would.
_LONGEST_GLOBAL_RUN = 4 * LONGEST_FLOAT32_RUN


def note_order(tile: Tile, axis: Axis, method: str) -> None:
    """Names how the kernel combines this axis's taps. One tap has no order."""
    if axis.taps_at_any_size() != 1:
        tile.lanes.kernel.order.append(f"{method} of stride {axis.stride}")


def scan_length(axis: Axis) -> Int:
    """The number of outputs in one block of the axis's scan, or 1 if it is not scanned.

    A dilated axis interleaves `dilation` independent scans.
    """
    if not axis.is_regular:
        return axis.full_taps if axis.has_run_time_length else 1
    if axis.stride > 1:
        is_worth_it = axis.stride <= _LONGEST_SCANNED_STRIDE and axis.kernel > _MOST_SWEPT_VISITS * axis.stride
        return int(ceil_div(axis.kernel, axis.stride)) if is_worth_it and axis.dilation == 1 else 1
    shortest = MIN_SCANNED_KERNEL if axis.dilation == 1 else MAX_UNROLLED_TAPS + 1
    return axis.kernel * axis.dilation if axis.kernel >= shortest else 1


def is_scanned(axis: Axis) -> bool:
    return not is_exactly(scan_length(axis), 1)


def is_unrolled(axis: Axis) -> bool:
    taps = axis.kernel if axis.slides else axis.max_taps()
    return taps is not None and taps <= MAX_UNROLLED_TAPS


def buffers(loads: int, axis: Axis) -> bool:
    """Whether to keep input rows in scratch, because they cost this many `loads` and several windows read each one."""
    if axis.has_run_time_length:  # they would take twice the room of the scan's own rows
        return False
    taps = 2 if is_scanned(axis) else axis.max_taps() or 0
    return bool(
        loads > 1 and axis.reuses_inputs and (loads * taps > _MAX_INLINED_LOADS or loads > _MAX_INLINED_LOADS // 2)
    )


def _tap(tile: Tile, index: int, position: Int, may_miss: bool) -> tuple[Int, Condition]:
    """A tap's row, and the condition for reading it.

    An idempotent reducer rereads the edge row, and needs no branch.
    """
    axis, rows = tile.axes[index], tile.inputs[index + 1]
    repeats = tile.lanes.monoid.idempotent and axis.dilation == 1 and not axis.oversized
    if may_miss and repeats and not isinstance(position, int):
        return tile.builder.let("tap", least(most(position, 0), rows.start + rows.length - 1)), True
    position = tile.builder.let("tap", position)
    return position, within(position, axis.size) if may_miss else True


def _unrolled_taps(tile: Tile, index: int, output: Int) -> list[tuple[Int, Condition]]:
    let, axis = tile.builder.let, tile.axes[index]
    if axis.slides:
        taps = range(axis.kernel)
        return [_tap(tile, index, axis.origin(output) + tap * axis.dilation, axis.may_miss(tap)) for tap in taps]
    first, taps = (let("reach", value) for value in axis.reach(output))
    return [(first + tap * axis.step, tap < taps) for tap in range(axis.max_taps() or 0)]


def unrolled(tile: Tile, index: int, source: Rows) -> Rows:
    """For a few taps. Nothing is stored: the next pass combines them in registers as it reads."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder

    def row(coords: Sequence[Int]) -> Row:
        taps = []
        for number, (at, real) in enumerate(_unrolled_taps(tile, index, coords[index + 1])):
            with tile.input.opening(prefetches=not axis.slides or number >= axis.kernel - axis.stride):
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
    """For any number of taps, when the tile has no static bound and so cannot be buffered."""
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


def _by_strides(lanes: Lanes, axis: Axis, rows: Line) -> Line:
    """Treats each group of `stride` rows as one tap, so that a strided window can be scanned.

    If the stride does not divide the kernel, the block's last group is shorter, and the next block starts right after
    it.
    """
    size = ceil_div(axis.kernel, axis.stride)

    def read(tap: Int) -> State:
        start, total = tap * axis.stride - tap // size * (size * axis.stride - axis.kernel), lanes.accumulator()
        for row in range(axis.stride):
            is_kept = row <= (axis.kernel - 1) % axis.stride or tap != size - 1
            with lanes.builder.when(all_of(is_kept, rows.is_real(start + row))):
                lanes.update(total, rows.read(start + row))
        return total

    return Line(lambda tap: True, read) if axis.stride > 1 else rows


def _most_steps(axis: Axis) -> int:
    return int(ceil_div(axis.taps_at_any_size(), axis.stride))


class _BufferedPass:
    """A pass that leaves its result in scratch. Its methods take the `coords` of a row, and move along the axis."""

    def __init__(self, tile: Tile, index: int, source: Rows, gap: int) -> None:
        tile.reduced(index)
        self.tile, self.index, self.source, self.buffer = tile, index, source, Buffer(tile, gap)
        self.lanes, self.builder, self.outputs = tile.lanes, tile.builder, tile.outputs[index + 1]

    def input_row(self, coords: Sequence[Int], position: Int, rereads: bool = False) -> Row:
        with self.tile.input.opening(prefetches=not rereads):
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

    def scan_rows(self, coords: Sequence[Int], axis: Axis, first: Int, running: Sequence[Expr]) -> None:
        """Scans one block of windows. Each step reads whole rows, so memory is read in order."""
        lanes, builder, parts, size = self.lanes, self.builder, self.buffer.parts, ceil_div(axis.full_taps, axis.stride)
        wide = lanes.for_run_of(_most_steps(axis))
        origin, left = self.builder.let("origin", axis.origin(first)), self.outputs.start + self.outputs.length - first

        def sweep(total: State, step: Callable[[Line, Slots], None]) -> None:
            hoist = builder.hoister()  # otherwise the compiler recomputes row addresses for each vector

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
        outputs = builder.let("outputs", least(ceil_div(left, axis.dilation), size))
        scan_block(lanes, sweep, size, outputs, steps=steps, bound=_most_steps(axis))

    def scan_columns(self, coords: Sequence[Int], axis: Axis, first: Int) -> None:
        """Scans one block of windows in registers, one vector of columns at a time."""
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
    """For many taps: adds a few whole rows at a time into a buffered row. A long float32 sum is added up in blocks."""
    axis, lanes, builder, sweeps = tile.axes[index], tile.lanes, tile.builder, _BufferedPass(tile, index, source, gap)
    parts, length = sweeps.buffer.parts, _LONGEST_GLOBAL_RUN if axis.is_global else LONGEST_FLOAT32_RUN
    wide = lanes if (axis.max_taps() or math.inf) <= length else lanes.for_run_of(None)
    with tile.each_row() as coords:
        first, taps = (builder.let("reach", value) for value in axis.reach(coords[index + 1]))
        start = sweeps.buffer.offset(coords)
        if wide is lanes:
            sweeps.sum_rows(coords, start, first, taps)
        else:
            totals = wide.allocate_state("totals", sweeps.buffer.most_pitch)
            sweeps.assign_row(wide, totals, 0, lambda at: wide.identity())
            with builder.blocks(taps, length) as (done, rows):
                sweeps.sum_rows(coords, start, first + done * axis.step, rows)
                sweeps.assign_row(
                    wide,
                    totals,
                    0,
                    lambda at: wide.combine(wide.load_state(totals, at), lanes.load_state(parts, start + at)),
                )
            sweeps.assign_row(lanes, parts, start, lambda at: lanes.converted(wide.load_state(totals, at)))
    return sweeps.buffer.as_rows()


def scanned(tile: Tile, index: int, source: Rows, gap: int) -> Rows:
    axis, builder, sweeps = tile.axes[index], tile.builder, _BufferedPass(tile, index, source, gap)
    length = builder.let("block", scan_length(axis))
    running = tile.lanes.for_run_of(_most_steps(axis)).allocate_state("running", sweeps.buffer.most_pitch)
    with (
        tile.each_row(skip_axis=index) as coords,
        builder.loop("block", ceil_div(sweeps.outputs.length, length)) as block,
        builder.loop(
            "phase", least(sweeps.outputs.length - block * length, axis.dilation) if axis.dilation > 1 else 1
        ) as phase,
    ):
        sweeps.scan_rows(coords, axis, builder.let("first", sweeps.outputs.start + block * length + phase), running)
    return sweeps.buffer.as_rows()


def scanned_in_registers(tile: Tile, index: int, source: Rows, gap: int) -> Rows:
    axis, builder, sweeps = tile.axes[index], tile.builder, _BufferedPass(tile, index, source, gap)
    outputs, size = sweeps.outputs, axis.kernel
    with tile.each_row(skip_axis=index) as coords:
        if tile.lanes.unrolled and isinstance(outputs.start, int) and outputs.length <= _MAX_UNROLLED_ROWS:
            for first in range(0, outputs.length, size):  # unrolled, so that it is known which rows are padding
                sweeps.scan_columns(coords, axis, first)
        else:
            with builder.loop("block", ceil_div(outputs.length, size)) as block:
                sweeps.scan_columns(coords, axis, builder.let("first", outputs.start + block * size))
    return sweeps.buffer.as_rows()


def best_pass(tile: Tile, index: int, rows: Rows, gap: int, aligned: bool) -> Rows:
    """Chooses the pass for an outer axis.

    A scan that rounds is allowed only if tiles are `aligned` to its blocks. Otherwise results would depend on the
    tiling.
    """
    axis, lanes = tile.axes[index], tile.lanes
    loads = rows.loads * (axis.max_taps() or 0)
    is_bulky = rows.loads > 2 and loads > (_MOST_LOADS if lanes.unrolled else _MAX_INLINED_LOADS) and tile.has_passed
    if buffers(rows.loads, axis) or is_bulky:
        rows = buffered(tile, rows)
    bounded = all(span.bound is not None for at, span in enumerate(tile.ranges) if at != index + 1)
    if bounded and is_scanned(axis) and (aligned or lanes.monoid.idempotent):
        note_order(tile, axis, "scan")
        in_registers = (
            lanes.unrolled and axis.slides and axis.stride == 1 and 2 * scan_length(axis) <= _MOST_STREAMS + 1
        )
        in_registers = (
            in_registers and scan_length(axis) * len(lanes.monoid.types) < 2 * lanes.kernel.processor.registers
        )
        return (scanned_in_registers if in_registers else scanned)(tile, index, rows, gap)
    require(not has_many_visits(axis), VISITS_EVERY_TAP)
    note_order(tile, axis, FOLD)
    if is_unrolled(axis) and rows.loads * (axis.max_taps() or 0) <= _MOST_LOADS:
        return unrolled(tile, index, rows)
    require(bounded or rows.loads < _MOST_LOADS, "loops of unknown length would nest too deeply")
    return swept(tile, index, rows, gap) if bounded else looped(tile, index, rows)
