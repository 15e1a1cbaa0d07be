"""Passes along the contiguous axis, where the taps of one output lie in different lanes."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hidet.ir import expr

from ..expressions import Expr, State, call
from ..integers import Int, ceil_div, least
from ..ir import all_of, negated
from ..monoid import Monoid
from ..splitting import has_many_visits
from ..window import Adaptive, Axis, Covering, Interleaved, Sliding
from . import doubling
from .buffer import Buffer
from .formulas import SLACK_VECTORS
from .lanes import Lanes, Row
from .tile import Rows, Tile

SHIFTS = "shifts"  # the name of a pass that combines shifted vectors
_LONGEST_THINNED_STRIDE = 4  # up to here each tap is thinned, and then they are combined
_LONGEST_PICKED_STRIDE = 16  # up to here every position's window is combined, and shuffles pick those that are wanted
_FARTHEST_STEP = 1024  # in elements; a vector of outputs reads this many for each lane
_FOLDED_VISITS = 4  # to each element, up to which folding each window on its own is cheaper than doubling
_LONGEST_SHUFFLED_KERNEL = 1024  # beyond this, a pass over memory that scans by blocks is faster
_LONGEST_SHUFFLED_EXTENT = 1 << 14  # the buffered row is several times as long
_STEP_COST = 1.25  # a step of doubling also shuffles, and a tap mostly loads across two cache lines
_STEPS_OF_A_SCAN = 9  # what one costs, whatever the window
_MOST_TAPS = 64  # that are written out one by one
_LONG_ROW_VECTORS = 16  # from here on, the few vectors that cross an edge cost less than buffering the row
_MOST_STREAMED_LOADS = 8  # for an element of a row that is not buffered, whose code is then repeated six times
_MOST_PHASES = 5  # channels that a vector may start at, each with shuffles of its own
_MAX_SPREAD_TAPS = 64  # each is written out, with a shuffle and a mask


def _group(axis: Axis) -> int:
    return axis.group if isinstance(axis, Interleaved) else 1


def is_shuffled(axis: Axis) -> bool:
    """Whether its windows are made from shifted vectors."""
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


def _costs(axis: Sliding, monoid: Monoid) -> tuple[float, float]:
    """In combines for each vector of outputs: tap by tap, and by doubling."""
    by_taps = axis.kernel * (min(axis.stride, 2) if is_thinned(axis) else min(axis.stride, _LONGEST_PICKED_STRIDE))
    steps = len(doubling.steps_of(axis.kernel, monoid)) + (axis.stride > 1)
    return by_taps, (steps * _STEP_COST + 1) * axis.stride


def _row_costs(axis: Sliding, monoid: Monoid, lanes: int) -> tuple[float, float]:
    """Those of a whole row. Doubling starts a window's length early."""
    (by_taps, by_doubling), vectors = _costs(axis, monoid), ceil_div(axis.out, lanes)
    return by_taps * vectors, by_doubling * (vectors + ceil_div(axis.extent - 1 - axis.begin, lanes) / axis.stride)


def row_cost(axis: Sliding, monoid: Monoid, lanes: int) -> float:
    return _row_costs(axis, monoid, lanes)[doubles(axis, monoid, lanes)]


def doubles(axis: Sliding, monoid: Monoid, lanes: int = 0) -> bool:
    """The length of a row in `lanes` counts only where the order of combining cannot change a result."""
    is_free = monoid.idempotent and monoid.commutative and axis.is_static
    by_taps, by_doubling = _row_costs(axis, monoid, lanes) if lanes and is_free else _costs(axis, monoid)
    return by_doubling < by_taps or axis.kernel > _MOST_TAPS


def is_better_scanned(axis: Axis, monoid: Monoid) -> bool:
    """By the rule for a long axis, if there is no other axis to share a tile with."""
    is_plain = isinstance(axis, Sliding) and axis.stride == axis.dilation == 1 and has_many_visits(axis)
    return is_plain and len(doubling.steps_of(getattr(axis, "kernel", 1), monoid)) > _STEPS_OF_A_SCAN


def _padded(tile: Tile, taps: Row) -> Callable[[Int], State]:
    columns = tile.inputs[-1]
    return lambda first: tile.lanes.padded(taps, first, columns.start, columns.start + columns.length)


def _doubled(tile: Tile, axis: Sliding, source: Rows) -> Rows:
    """Rows of the windows that start at every position, indexed as the inputs are."""
    lanes, builder, outputs = tile.lanes, tile.builder, tile.outputs[-1]
    is_long = (tile.inputs[-1].bound or 0) >= _LONG_ROW_VECTORS * lanes.count
    if source.scratch is None and not (is_long and source.loads <= _MOST_STREAMED_LOADS):
        source = Buffer(tile, padding_gap(axis)).fill(source)

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)
        read = _padded(tile, taps) if source.scratch is None else lambda first: taps(first, False)
        first = builder.let("first", axis.origin(outputs.start // _group(axis) * _group(axis)))
        windows = doubling.streamed(lanes, axis, first, read)
        if axis.stride == 1:
            return lambda position, may_overrun: windows(position)
        positions = axis.span((outputs.bound or 0) + _group(axis)) - axis.extent + 1
        kept = lanes.allocate_state("windows", positions + SLACK_VECTORS * lanes.count)
        last = axis.origin(outputs.start + outputs.length - 1)
        with builder.loop("vector", (last - first) // lanes.count + 1) as vector:
            lanes.store_state(kept, vector * lanes.count, windows(first + vector * lanes.count))
        return lambda position, may_overrun: lanes.load_state(kept, position - first)

    return Rows(row, scratch=True)


def _thinned(lanes: Lanes, axis: Sliding, taps: Row, column: Int, may_overrun: bool) -> State:
    loaded: dict[int, list[State]] = {}
    states, held = [], list(range(lanes.count))
    for tap in range(axis.kernel):
        group, phase = divmod(tap * axis.dilation, axis.stride)
        if group not in loaded:
            first = axis.origin(column) + group * axis.stride
            loaded[group] = [taps(first + part * lanes.count, may_overrun) for part in range(axis.stride)]
        state, held = lanes.every_nth(loaded[group], phase)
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
    """Each tap is a shifted load, thinned by shuffles when there is a stride. The result is read once, in order."""
    axis, lanes, outputs = tile.axes[-1], tile.lanes, tile.outputs[-1]
    assert isinstance(axis, Sliding)
    loads = source.loads * axis.kernel
    recomputes = axis.kernel > axis.stride and (
        source.loads > 2 or axis.kernel > 4 or (source.loads > 1 and tile.has_passed)
    )
    if doubles(axis, lanes.monoid, lanes.count):
        source, axis = _doubled(tile, axis, source), replace(axis, kernel=1)
    elif source.scratch is None and (recomputes or padding_gap(axis) or not is_thinned(axis)):
        source = Buffer(tile, padding_gap(axis)).fill(source)
    overruns = source.scratch is None and axis.stride > 1
    if overruns and axis.is_static:
        overruns = (axis.out + (axis.extent - 1) // axis.stride) * axis.stride - axis.begin > axis.size

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def windows(first: Int) -> State:
            return lanes.combine_all([taps(first + tap * axis.dilation, False) for tap in range(axis.kernel)])

        def read(column: Int, may_overrun: bool) -> State:
            if is_thinned(axis):
                return _thinned(lanes, axis, taps, column, may_overrun)
            phases = _group(axis) // math.gcd(_group(axis), lanes.count)
            if axis.stride <= _LONGEST_PICKED_STRIDE and phases <= _MOST_PHASES:
                return _picked(lanes, axis, windows, column)
            count = least(outputs.start + outputs.length - column, lanes.count) if may_overrun else lanes.count
            return _one_at_a_time(lanes, axis, windows, column, count)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, loads, overruns)


def in_registers(lanes: Lanes, axis: Sliding, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row whose every column is a vector, combined as `shuffled` combines them."""
    if doubles(axis, lanes.monoid):
        return doubling.of_columns(lanes, axis, read)
    padding = lanes.identity()
    column = functools.cache(lambda at: read(at) if 0 <= at < axis.size else padding)
    origins = map(axis.origin, range(axis.out))
    return (lanes.combine_all([column(at + tap * axis.dilation) for tap in range(axis.kernel)]) for at in origins)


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
