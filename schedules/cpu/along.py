"""Passes along the contiguous axis, where the taps of one output lie in different lanes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hidet.ir import expr

from ..expressions import Expr, State, call
from ..integers import Int, ceil_div, least
from ..ir import all_of, negated
from ..monoid import Monoid
from ..window import Adaptive, Axis, Covering, Interleaved, Sliding
from .buffer import Buffer
from .lanes import Lanes, Row
from .tile import Rows, Tile

LEVELS = "levels"  # the name of a pass that combines by a tree of partial runs
_LONGEST_THINNED_STRIDE = 4  # up to here each tap is thinned, and then they are combined
_LONGEST_PICKED_STRIDE = 16  # up to here every position's window is combined, and shuffles pick those that are wanted
_FARTHEST_STEP = 1024  # in elements; a vector of outputs reads this many for each lane
_FOLDED_VISITS = 4  # to each element, up to which folding each window on its own is cheaper than levels
_LONGEST_SHUFFLED_KERNEL = 1024  # each level is another pass, and beyond this a scan by blocks is faster
_LONGEST_SHUFFLED_EXTENT = 1 << 14  # the buffered row is several times as long
_LEVEL_COST = 1.5  # a level's store and extra load, in combines
_MOST_PIECES = 32
_MOST_PHASES = 5  # channels that a vector may start at, each with shuffles of its own
_MAX_SPREAD_TAPS = 64

_Pieces = list[tuple[int, int]]


def _group(axis: Axis) -> int:
    return axis.group if isinstance(axis, Interleaved) else 1


def is_shuffled(axis: Axis) -> bool:
    """Whether its windows are made from a tree of partial runs."""
    if not isinstance(axis, Sliding) or axis.oversized or axis.stride * _group(axis) > _FARTHEST_STEP:
        return False
    is_bin = axis.dilation == 1 and axis.kernel <= _FOLDED_VISITS * axis.stride and axis.stride > _LONGEST_PICKED_STRIDE
    return not is_bin and axis.kernel <= _LONGEST_SHUFFLED_KERNEL and axis.extent <= _LONGEST_SHUFFLED_EXTENT


def is_thinned(axis: Axis) -> bool:
    return is_shuffled(axis) and _group(axis) == 1 and getattr(axis, "stride", 1) <= _LONGEST_THINNED_STRIDE


def is_spread(axis: Axis, lanes: Lanes) -> bool:
    widening = (isinstance(axis, Adaptive) and axis.widening) or (isinstance(axis, Covering) and axis.dilation == 1)
    few = not isinstance(axis, Covering) or axis.kernel <= _MAX_SPREAD_TAPS * axis.stride
    return widening and few and all(dtype.nbytes == lanes.width >= 4 for dtype in lanes.monoid.types)


def padding_gap(axis: Axis) -> int:
    """How far the taps of a shuffled pass reach past either end of a row."""
    if not (isinstance(axis, Sliding) and is_shuffled(axis)):
        return 0
    if not axis.is_static:
        return axis.extent - 1
    return int(max(axis.begin, axis.origin(axis.out - 1) + axis.extent - axis.size, 0))


def _may_overlap(monoid: Monoid) -> bool:
    return monoid.idempotent and monoid.commutative


def _pieces(kernel: int, radices: Sequence[int], may_overlap: bool) -> _Pieces:
    """(level, first tap) of the runs that make up a window. Level n holds runs of prod(radices[:n])."""
    pieces, tap = [], 0
    for level in range(len(radices), -1, -1):
        run = math.prod(radices[:level])
        while tap + run <= kernel:
            pieces.append((level, tap))
            tap += run
        if may_overlap and tap < kernel:
            return [*pieces, (level, kernel - run)]
    return pieces


def _cost(axis: Sliding, may_overlap: bool, radices: Sequence[int]) -> float:
    levels = sum(radix - 1 + _LEVEL_COST for radix in radices) * axis.stride
    combines_every_position = not is_thinned(axis) and axis.stride <= _LONGEST_PICKED_STRIDE
    return levels + len(_pieces(axis.kernel, radices, may_overlap)) * (axis.stride if combines_every_position else 1)


def shuffled_cost(axis: Sliding, monoid: Monoid) -> float:
    """In combines, for each vector of outputs."""
    return _cost(axis, _may_overlap(monoid), plan_levels(axis, _may_overlap(monoid)))


def plan_levels(axis: Sliding, may_overlap: bool) -> tuple[int, ...]:
    """The cheapest tree of partial runs; its cost grows with the logarithm of the window."""
    depths = range(axis.kernel.bit_length() // 2 + 2)
    trees = (tree for depth in depths for tree in itertools.combinations_with_replacement((2, 3, 4, 5), depth))
    fitting = (tree for tree in trees if math.prod(tree) <= axis.kernel <= math.prod(tree) * _MOST_PIECES)
    return min(fitting, key=functools.partial(_cost, axis, may_overlap))


def _level_rows(tile: Tile, axis: Sliding, buffer: Buffer, radices: Sequence[int]) -> Rows:
    """Rows whose states hold every level side by side, computed for a run of rows at a time."""
    lanes, builder = tile.lanes, tile.builder
    run = buffer.rows_per_run * buffer.pitch
    needed_later, levels = (
        {level for level, _ in _pieces(axis.kernel, radices, _may_overlap(lanes.monoid))},
        list[list[Expr]](),
    )
    for below in range(len(radices)):  # a level overwrites one that is done with, and so stays in cache
        is_new = below == 0 or below in needed_later
        levels.append(
            lanes.allocate_state("level", buffer.lead + run + buffer.slack + axis.extent) if is_new else levels[-1]
        )
    base = builder.var("run_start", builder.index_type, -run)

    def row(coords: Sequence[Int]) -> Row:
        start = buffer.offset(coords)
        with builder.when(start - base >= run):
            builder.assign(base, start)
            length = buffer.lead + (run if buffer.rows_per_run > 1 else buffer.columns.length + buffer.gap)
            lower = [builder.offset_pointer("below", part, start - buffer.lead) for part in buffer.parts]
            for depth, (level, radix) in enumerate(zip(levels, radices, strict=True)):
                distance = math.prod(radices[:depth]) * axis.dilation
                needed = length - (math.prod(radices[: depth + 1]) - 1) * axis.dilation
                with builder.loop("vector", ceil_div(needed, lanes.count), unroll=2) as vector:
                    at = vector * lanes.count
                    parts = [lanes.load_state(lower, at + part * distance) for part in range(radix)]
                    lanes.store_state(level, at, lanes.combine_all(parts))
                lower = level
        in_level = builder.let("in_level", start - base + buffer.lead - buffer.columns.start)
        starts = [start - buffer.columns.start] + [in_level] * len(levels)
        return lambda column, may_overrun: tuple(
            lanes.load(part, offset + column)
            for parts, offset in zip([buffer.parts, *levels], starts, strict=True)
            for part in parts
        )

    return Rows(row)


# The state of the runs of a level that start at each of a vector of columns, given whether it may overrun.
_Runs = Callable[[int, Int, bool], State]


def _thinned(lanes: Lanes, axis: Sliding, pieces: _Pieces, runs: _Runs, column: Int, may_overrun: bool) -> State:
    loaded: dict[tuple[int, int], list[State]] = {}
    states, held = [], list(range(lanes.count))
    for level, tap in pieces:
        group, phase = divmod(tap * axis.dilation, axis.stride)
        if (level, group) not in loaded:
            first = axis.origin(column) + group * axis.stride
            loaded[level, group] = [runs(level, first + part * lanes.count, may_overrun) for part in range(axis.stride)]
        state, held = lanes.every_nth(loaded[level, group], phase)
        states.append(state)
    total = lanes.combine_all(states)
    return lanes.shuffle(total, total, [held.index(lane) for lane in range(lanes.count)])


def _picked(lanes: Lanes, axis: Sliding, windows: Callable[[Int], State], column: Int) -> State:
    """`windows` start at each of a vector of positions. Which lanes are wanted depends on the column's channel."""
    builder, group, total = lanes.builder, _group(axis), lanes.accumulator()
    origin, phases = builder.let("origin", axis.origin(column)), range(0, group, math.gcd(group, lanes.count))
    unpadded = replace(axis, begin=0)
    for phase in phases:
        with builder.when(len(phases) == 1 or column % group == phase):
            wanted = [unpadded.origin(phase + lane) - unpadded.origin(phase) for lane in range(lanes.count)]
            state, done = windows(origin), 0
            picks = [at if at < lanes.count else lane for lane, at in enumerate(wanted)]
            while (done := bisect.bisect_left(wanted, wanted[done] + lanes.count)) < lanes.count:
                first = wanted[done]
                picks[done:] = [lanes.count + min(at - first, lanes.count - 1) for at in wanted[done:]]
                state, picks = lanes.shuffle(state, windows(origin + first), picks), list(range(lanes.count))
            builder.assign_state(total, lanes.shuffle(state, state, picks))
    return total


def _one_at_a_time(lanes: Lanes, axis: Sliding, windows: Callable[[Int], State], column: Int, count: Int) -> State:
    """A vector of windows gives one output's channels, which are stored over the spare lanes of the one before."""
    builder, group = lanes.builder, _group(axis)
    arrays = [builder.array("picked", dtype, 2 * (lanes.count + group)) for dtype in lanes.monoid.types]
    lanes.store_state(arrays, group - 1, lanes.identity())
    phase = builder.let("phase", column % group)
    with builder.loop("output", ceil_div(phase + count, group)) as output:
        origin = builder.let("origin", axis.origin(column - phase + output * group))
        for channel in range(0, group, lanes.count):
            lanes.store_state(arrays, output * group + channel, windows(origin + channel))
    return lanes.load_state(arrays, phase)


def shuffled(tile: Tile, source: Rows) -> Rows:
    """Each tap is a shifted load, thinned by shuffles when there is a stride."""
    axis, lanes, outputs = tile.axes[-1], tile.lanes, tile.outputs[-1]
    assert isinstance(axis, Sliding)
    radices = plan_levels(axis, _may_overlap(lanes.monoid))
    pieces, components = _pieces(axis.kernel, radices, _may_overlap(lanes.monoid)), len(lanes.monoid.types)
    recomputes = axis.kernel > axis.stride and (
        source.loads > 2 or axis.kernel > 4 or (source.loads > 1 and tile.has_passed)
    )
    if source.scratch is None and (radices or recomputes or padding_gap(axis) or not is_thinned(axis)):
        source = Buffer(tile, padding_gap(axis)).fill(source)
    overruns = source.scratch is None and axis.stride > 1
    if overruns and axis.is_static:
        overruns = (axis.out + (axis.extent - 1) // axis.stride) * axis.stride - axis.begin > axis.size
    if radices and source.scratch is not None:
        source = _level_rows(tile, axis, source.scratch, radices)

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def runs(level: int, column: Int, may_overrun: bool) -> State:
            return taps(column, may_overrun)[level * components : (level + 1) * components]

        def windows(first: Int) -> State:
            return lanes.combine_all([runs(level, first + tap * axis.dilation, False) for level, tap in pieces])

        def read(column: Int, may_overrun: bool) -> State:
            if is_thinned(axis):
                return _thinned(lanes, axis, pieces, runs, column, may_overrun)
            if (
                axis.stride <= _LONGEST_PICKED_STRIDE
                and _group(axis) // math.gcd(_group(axis), lanes.count) <= _MOST_PHASES
            ):
                return _picked(lanes, axis, windows, column)
            count = least(outputs.start + outputs.length - column, lanes.count) if may_overrun else lanes.count
            return _one_at_a_time(lanes, axis, windows, column, count)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, source.loads * axis.kernel, overruns)


def in_registers(lanes: Lanes, axis: Sliding, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row whose every column is a vector, combined as `shuffled` combines them."""
    may_overlap = _may_overlap(lanes.monoid)
    radices, padding = plan_levels(axis, may_overlap), lanes.identity()

    @functools.cache
    def run(level: int, column: int) -> State:
        if level == 0:
            return read(column) if 0 <= column < axis.size else padding
        distance = math.prod(radices[: level - 1]) * axis.dilation
        return combined([run(level - 1, column + part * distance) for part in range(radices[level - 1])])

    def combined(states: Sequence[State]) -> State:
        return padding if all(state is padding for state in states) else lanes.combine_all(states)

    pieces = _pieces(axis.kernel, radices, may_overlap)
    for output in range(axis.out):
        yield combined([run(level, axis.origin(output) + tap * axis.dilation) for level, tap in pieces])


def folded(tile: Tile, source: Rows) -> Rows:
    """Each output is reduced across the lanes of its own vectors: for bins that hardly overlap."""
    axis, lanes, builder, outputs = tile.axes[-1], tile.lanes, tile.builder, tile.outputs[-1]

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def read(column: Int, may_overrun: bool) -> State:
            def fill(lane: Int) -> State:
                first, length = (builder.let("reach", value) for value in axis.reach(column + lane))
                return lanes.fold_run(taps, first, length, axis.max_taps())

            return lanes.fold_lanes(outputs.start + outputs.length - column if may_overrun else lanes.count, fill)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, source.loads * lanes.count)


def gathered(tile: Tile, source: Rows) -> Rows:
    """Any window, in order. A vector of outputs whose taps are not whole vectors is done a lane at a time."""
    axis, lanes, builder, outputs = tile.axes[-1], tile.lanes, tile.builder, tile.outputs[-1]

    def folded_from(taps: Row, output: Int, may_overrun: bool) -> State:
        first, count = (builder.let("reach", value) for value in axis.reach(output))
        return lanes.fold(count, lambda tap: taps(first + tap * axis.step, may_overrun), axis.max_taps())

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def read(column: Int, may_overrun: bool) -> State:
            def first_lanes(lane: Int) -> list[Expr]:
                return [call("lane_at", value, 0) for value in folded_from(taps, column + lane, True)]

            total, in_step = lanes.accumulator(), False
            if isinstance(axis, Sliding) and axis.stride == 1 and not may_overrun:
                in_step = all_of(axis.origin(column) >= 0, axis.origin(column) + axis.span(lanes.count) <= axis.size)
            with builder.when(in_step):
                builder.assign_state(total, folded_from(taps, column, False))
            with builder.when(negated(in_step)):
                count = least(outputs.start + outputs.length - column, lanes.count)
                builder.assign_state(total, lanes.lane_by_lane(lanes.monoid.types, count, first_lanes))
            return total

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, source.loads * lanes.count)


def spread(tile: Tile, source: Rows) -> Rows:
    """More outputs than inputs: one load is permuted into place for each tap, from a table."""
    axis, lanes, builder, outputs = tile.axes[-1], tile.lanes, tile.builder, tile.outputs[-1]
    length = (outputs.bound or 0) + lanes.count
    picks, counts = (lanes.kernel.allocate(hint, lanes.integer, length) for hint in ("picks", "taps"))
    firsts = lanes.kernel.allocate("firsts", builder.index_type, length // lanes.count)
    with builder.when(tile.new_columns), builder.loop("vector", ceil_div(outputs.length, lanes.count)) as vector:
        base = builder.let("base", least(axis.origin(outputs.start + vector * lanes.count), axis.size - 1))
        builder.assign(firsts[vector], base)
        with builder.loop("lane", lanes.count) as lane:
            first, taps = axis.reach(outputs.start + vector * lanes.count + lane)
            builder.assign(picks[vector * lanes.count + lane], first - base)
            builder.assign(counts[vector * lanes.count + lane], taps)
    one_load = (axis.span(lanes.count) or 0) <= lanes.count

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def permuted(state: State, order: Expr) -> State:
            return tuple(builder.var("moved", value.type, call("permute", value, order)) for value in state)

        def read(column: Int, may_overrun: bool) -> State:
            at, binary = column - outputs.start, lanes.evaluator().binary
            order, count, base = (
                lanes.load(picks, at),
                lanes.load(counts, at),
                builder.let("base", firsts[at // lanes.count]),
            )
            total, loaded = lanes.identity(), taps(base, True)
            for tap in range(axis.max_taps() or 0):
                if one_load or tap == 0:
                    state = permuted(loaded, binary(expr.Add, order, expr.convert(tap)))
                else:
                    state = permuted(taps(base + tap, True), order)
                real = binary(expr.LessThan, expr.convert(tap), count)
                total = lanes.select(real, lanes.combine(total, state) if tap else state, total)
            return total

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, source.loads * 2)
