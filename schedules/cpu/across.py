"""Passes over an outer axis, where each tap is a whole row and lanes never mix.

The order of combining depends on the window alone, never on sizes or tiles, so specialised and
run-time-size kernels give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from schedules.cpu.lanes import Row
from schedules.cpu.tile import Buffer, Stage, Tile
from schedules.ir import Condition, State, within
from schedules.window import Axis, Int, Sliding, ceil_div, least

MAX_UNROLLED_TAPS = 7
MIN_SCANNED_KERNEL = 5  # a scan takes two loads and three combines an output, whatever the kernel
MAX_REGISTER_SCAN = 15  # x86-64 has 16 vector registers
_MAX_UNROLLED_ROWS = 32
_ROWS_PER_SWEEP = 4


def is_scanned(axis: Sliding) -> bool:
    return axis.kernel >= MIN_SCANNED_KERNEL and axis.stride == axis.dilation == 1 and not axis.oversized


def is_unrolled(axis: Axis) -> bool:
    taps = axis.kernel if isinstance(axis, Sliding) else axis.max_taps()
    return taps is not None and taps <= MAX_UNROLLED_TAPS


def _moved(coords: Sequence[Int], index: int, position: Int) -> list[Int]:
    return [*coords[: index + 1], position, *coords[index + 2 :]]


def _unrolled_taps(tile: Tile, axis: Axis, output: Int) -> list[tuple[Int, Condition]]:
    let = tile.builder.let
    if isinstance(axis, Sliding):
        positions = [let("tap", axis.origin(output) + tap * axis.dilation) for tap in range(axis.kernel)]
        return [(at, within(at, axis.size) if axis.may_miss(tap) else True) for tap, at in enumerate(positions)]
    first, taps = (let("reach", value) for value in axis.reach(output))
    return [(first + tap * axis.step, tap < taps) for tap in range(axis.max_taps() or 0)]


def unrolled(tile: Tile, index: int, source: Stage) -> Stage:
    """A few taps, combined in registers by whoever reads this stage."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder

    def row(coords: Sequence[Int]) -> Row:
        taps = []
        for number, (at, real) in enumerate(_unrolled_taps(tile, axis, coords[index + 1])):
            with tile.rereading(isinstance(axis, Sliding) and number < axis.kernel - axis.stride):
                taps.append((source.row(_moved(coords, index, at)), real))

        def read(column: Int, may_overrun: bool) -> State:
            total = lanes.accumulator()
            for tap, (tap_row, real) in enumerate(taps):
                with builder.when(real):
                    (lanes.update if tap else builder.assign_state)(total, tap_row(column, may_overrun))
            return total

        return read

    tile.reduced(index)
    return Stage(row, source.loads * (axis.max_taps() or 1), source.overruns)


def looped(tile: Tile, index: int, source: Stage) -> Stage:
    """Any number of taps, for when no bounded buffer can hold the result."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder

    def row(coords: Sequence[Int]) -> Row:
        first, taps = (builder.let("reach", value) for value in axis.reach(coords[index + 1]))

        def read(column: Int, may_overrun: bool) -> State:
            total = lanes.accumulator()
            with builder.loop("tap", taps) as tap:
                lanes.update(total, source.row(_moved(coords, index, first + tap * axis.step))(column, may_overrun))
            return total

        return read

    tile.reduced(index)
    return Stage(row, source.loads * (MAX_UNROLLED_TAPS + 1), source.overruns)


def swept(tile: Tile, index: int, source: Stage, gap: int) -> Stage:
    """Many taps, added to a buffered row a few whole rows at a time, so memory is read in order."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder
    tile.reduced(index)
    buffer = Buffer(tile, gap)
    with tile.each_row() as coords:
        first, taps = (builder.let("reach", value) for value in axis.reach(coords[index + 1]))
        start = buffer.offset(coords)
        buffer.each_vector(lambda at, read: lanes.store_state(buffer.parts, start + at, lanes.identity()))
        with builder.loop("sweep", ceil_div(taps, _ROWS_PER_SWEEP)) as sweep:
            numbers = [sweep * _ROWS_PER_SWEEP + tap for tap in range(_ROWS_PER_SWEEP)]
            rows = [source.row(_moved(coords, index, first + tap * axis.step)) for tap in numbers]

            def add(at: Int, read: Callable[[Row], State]) -> None:
                total = builder.copy_state("total", lanes.load_state(buffer.parts, start + at))
                for tap, tap_row in zip(numbers, rows, strict=True):
                    with builder.when(tap < taps):
                        lanes.update(total, read(tap_row))
                lanes.store_state(buffer.parts, start + at, total)

            buffer.each_vector(add, source.overruns)
    return buffer.stage()


def scanned(tile: Tile, index: int, source: Stage, gap: int) -> Stage:
    """Van Herk/Gil-Werman: a window is a suffix of one block of rows and a prefix of the next.

    Nothing is ever subtracted, so a NaN or a huge value reaches only the windows that hold it.
    """
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder
    assert isinstance(axis, Sliding)
    tile.reduced(index)
    buffer, outputs, size = Buffer(tile, gap), tile.outputs[index + 1], axis.kernel
    running = lanes.allocate_state("running", buffer.pitch)

    def scan(coords: Sequence[Int], output: Int, position: Int, backward: bool) -> None:
        with tile.rereading(backward):
            row, start = source.row(_moved(coords, index, position)), buffer.offset(_moved(coords, index, output))
        real = within(position, axis.size)

        def step(at: Int, read: Callable[[Row], State]) -> None:
            total = builder.copy_state("total", lanes.load_state(running, at))
            with builder.when(real):
                pair = (read(row), total) if backward else (total, read(row))
                builder.assign_state(total, builder.copy_state("next", lanes.combine(*pair)))
                lanes.store_state(running, at, total)
            window = total if backward else lanes.combine(lanes.load_state(buffer.parts, start + at), total)
            lanes.store_state(buffer.parts, start + at, window)

        buffer.each_vector(step, source.overruns)

    def restart() -> None:
        buffer.each_vector(lambda at, read: lanes.store_state(running, at, lanes.identity()))

    with tile.each_row(skip_axis=index) as coords, builder.loop("block", ceil_div(outputs.length, size)) as block:
        first = builder.let("first", outputs.start + block * size)
        restart()
        with builder.loop("back", size) as back:
            output = builder.let("output", first + (size - 1) - back)
            scan(coords, output, builder.let("tap", axis.origin(output)), backward=True)
        restart()
        with builder.loop("on", least(outputs.length - block * size, size) - 1) as on:
            output = builder.let("output", first + 1 + on)
            scan(coords, output, builder.let("tap", axis.origin(output) + size - 1), backward=False)
    return buffer.stage()


def scanned_in_registers(tile: Tile, index: int, source: Stage, gap: int) -> Stage:
    """The same scan for a kernel whose block of suffixes fits in registers, a vector of columns at a time."""
    axis, lanes, builder = tile.axes[index], tile.lanes, tile.builder
    assert isinstance(axis, Sliding)
    tile.reduced(index)
    buffer, outputs, size = Buffer(tile, gap), tile.outputs[index + 1], axis.kernel

    def scan(coords: Sequence[Int], first: Int) -> None:
        count = builder.let("outputs", outputs.start + outputs.length - first)
        starts = [buffer.offset(_moved(coords, index, first + output)) for output in range(size)]
        positions = [axis.origin(first) + tap for tap in range(2 * size - 1)]
        rows = []
        for tap, position in enumerate(positions):
            with tile.rereading(tap < size - 1):
                rows.append(source.row(_moved(coords, index, position)))

        def column(at: Int, read: Callable[[Row], State]) -> None:
            def extended(total: State | None, tap: int) -> State | None:
                real = within(positions[tap], axis.size) if axis.is_padded or tap >= size else True
                if real is False:
                    return total
                longer = builder.copy_state("run", total or lanes.identity())
                with builder.when(real):
                    state = read(rows[tap])
                    if total:
                        state = lanes.combine(state, total) if tap < size else lanes.combine(total, state)
                    builder.assign_state(longer, state)
                return longer

            suffixes: list[State | None] = [None]
            for tap in reversed(range(size)):
                suffixes.insert(0, extended(suffixes[0], tap))
            prefix = None
            for output in range(min(size, count) if isinstance(count, int) else size):
                prefix = extended(prefix, size - 1 + output) if output else None
                window = lanes.combine_all([part for part in (suffixes[output], prefix) if part] or [lanes.identity()])
                with builder.when((outputs.bound or 0) % size == 0 or output < count):
                    lanes.store_state(buffer.parts, starts[output] + at, window)

        buffer.each_vector(column, source.overruns)

    with tile.each_row(skip_axis=index) as coords:
        if isinstance(outputs.start, int) and outputs.length <= _MAX_UNROLLED_ROWS:
            for first in range(0, outputs.length, size):  # which rows are padding is then known when compiling
                scan(coords, first)
        else:
            with builder.loop("block", ceil_div(outputs.length, size)) as block:
                scan(coords, builder.let("first", outputs.start + block * size))
    return buffer.stage()
