"""Passes along the contiguous axis, where the taps of one output lie in different lanes."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from hidet.ir import expr

from ...algorithms.doubling import of_columns, steps_of
from ...ir.builder import all_of, negated
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least
from ...ir.monoid import Monoid
from ...shared.splitting import has_many_visits
from ...window import LONGEST_SHARED_SUM, Axis
from ..tiles.buffer import Buffer
from ..tiles.row_loader import RowLoader
from ..tiles.tile import Rows, Tile, taps_of
from ..vectors.lanes import Lanes, Row
from ..vectors.row_formulas import SLACK_VECTORS
from . import doubling

_LONGEST_DEINTERLEAVED_STRIDE = 4  # up to this stride, load whole vectors and keep every s-th lane with a shuffle
_LONGEST_PICKED_STRIDE = 16  # up to this stride, compute the window at every position, and shuffle out the wanted ones
_FARTHEST_STEP = 1024  # the largest stride, in elements, for which shuffles are used
_FOLDED_VISITS = 4  # if each element lies in at most this many windows, reducing each window alone beats doubling
_LONGEST_SHUFFLED_KERNEL = 1024  # for a longer kernel, the blocked scan of `long_axis` is faster
_LONGEST_SHUFFLED_EXTENT = 1 << 14  # a longer extent would need too large a row buffer
_STEP_COST = 1.25  # the cost of one doubling step, which needs a shuffle, relative to one unaligned tap
_STEPS_OF_A_SCAN = 9  # the cost of a scan in doubling steps, for any window
_MOST_TAPS = 64  # the longest window that is unrolled tap by tap
_LONG_ROW_VECTORS = 16  # in a row this long, masking the few vectors at its edges is cheaper than buffering it
# A row whose elements cost more loads is buffered, because streaming repeats their code six times.
_MOST_STREAMED_LOADS = 8
_MOST_PHASES = 5  # A vector may start at this many different channels; each case needs its own shuffles
_MAX_SPREAD_TAPS = 64  # each tap is unrolled, with a shuffle and a mask


def is_shuffled(axis: Axis) -> bool:
    """Whether this axis is computed from shifted vector loads, by `shuffled`."""
    if not axis.is_regular or axis.stride * axis.group > _FARTHEST_STEP:
        return False
    is_bin = axis.dilation == 1 and axis.kernel <= _FOLDED_VISITS * axis.stride and axis.stride > _LONGEST_PICKED_STRIDE
    return not is_bin and axis.kernel <= _LONGEST_SHUFFLED_KERNEL and axis.extent <= _LONGEST_SHUFFLED_EXTENT


def is_deinterleaved(axis: Axis) -> bool:
    return is_shuffled(axis) and axis.group == 1 and axis.stride <= _LONGEST_DEINTERLEAVED_STRIDE


def is_spread(axis: Axis, lanes: Lanes) -> bool:
    is_gradient = axis.is_periodic and not axis.slides
    widening = axis.widening or (is_gradient and axis.dilation == 1)
    few = not is_gradient or axis.kernel <= _MAX_SPREAD_TAPS * axis.stride
    return widening and few and all(dtype.nbytes == lanes.width >= 4 for dtype in lanes.monoid.types)


def padding_gap(axis: Axis) -> int:
    """How far the taps of a shuffled pass reach past either end of a row."""
    if not is_shuffled(axis) or not axis.is_padded:
        return 0
    if not axis.is_static:
        return axis.extent - 1
    return int(max(axis.begin, axis.origin(axis.out - 1) + axis.extent - axis.size, 0))


def _costs(axis: Axis, monoid: Monoid) -> tuple[float, float]:
    """The cost of one vector of outputs, counted in combines: first tap by tap, then by doubling."""
    by_taps = axis.kernel * (
        min(axis.stride, 2) if is_deinterleaved(axis) else min(axis.stride, _LONGEST_PICKED_STRIDE)
    )
    steps = len(steps_of(axis.kernel, monoid)) + (axis.stride > 1)
    return by_taps, (steps * _STEP_COST + 1) * axis.stride


def _row_costs(axis: Axis, monoid: Monoid, lanes: int) -> tuple[float, float]:
    """The same two costs for a whole row. Doubling must start one window's length before the first output."""
    (by_taps, by_doubling), vectors = _costs(axis, monoid), ceil_div(axis.out, lanes)
    return by_taps * vectors, by_doubling * (vectors + ceil_div(axis.extent - 1 - axis.begin, lanes) / axis.stride)


def row_cost(axis: Axis, monoid: Monoid, lanes: int) -> float:
    return _row_costs(axis, monoid, lanes)[doubles(axis, monoid, lanes)]


def doubles(axis: Axis, monoid: Monoid, lanes: int = 0) -> bool:
    """Whether to use doubling. The row's length matters only if the order of combining cannot change a result."""
    is_free = monoid.idempotent and monoid.commutative and axis.is_static
    by_taps, by_doubling = _row_costs(axis, monoid, lanes) if lanes and is_free else _costs(axis, monoid)
    return by_doubling < by_taps or axis.kernel > _MOST_TAPS


def order_of(axis: Axis, monoid: Monoid) -> str:
    """That of `shuffled`, `in_registers` and `of_run_time_length`."""
    return "doubling" if axis.has_run_time_length or axis.kernel == 2 or doubles(axis, monoid) else "shifts"


def is_better_scanned(axis: Axis, monoid: Monoid) -> bool:
    """Whether the `long_axis` rule would be faster, given that this is the only axis."""
    is_plain = axis.stride == axis.dilation == 1 and has_many_visits(axis)
    is_plain = is_plain and (monoid.is_exact or axis.kernel > LONGEST_SHARED_SUM)
    return is_plain and len(steps_of(axis.kernel, monoid)) > _STEPS_OF_A_SCAN


def _padded(tile: Tile, taps: Row) -> Callable[[Int], State]:
    columns = tile.inputs[-1]
    return lambda first: tile.lanes.padded(taps, first, columns.start, columns.start + columns.length)


def _doubled(tile: Tile, axis: Axis, source: Rows) -> Rows:
    """Computes by doubling the window that starts at every input position, whatever the stride."""
    lanes, builder, outputs = tile.lanes, tile.builder, tile.outputs[-1]
    is_long = (tile.inputs[-1].bound or 0) >= _LONG_ROW_VECTORS * lanes.count
    if source.scratch is None and not (is_long and source.loads <= _MOST_STREAMED_LOADS):
        source = Buffer(tile, padding_gap(axis)).fill(source)

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)
        read = _padded(tile, taps) if source.scratch is None else lambda first: taps(first, False)
        first = builder.let("first", axis.origin(outputs.start // axis.group * axis.group))
        windows = doubling.streamed(lanes, axis, first, read)
        if axis.stride == 1:
            return lambda position, may_overrun: windows(position)
        positions = (axis.span((outputs.bound or 0) + axis.group) or 0) - axis.extent + 1
        kept = lanes.allocate_state("windows", positions + SLACK_VECTORS * lanes.count)
        last = axis.origin(outputs.start + outputs.length - 1)
        with builder.loop("vector", (last - first) // lanes.count + 1) as vector:
            lanes.store_state(kept, vector * lanes.count, windows(first + vector * lanes.count))
        return lambda position, may_overrun: lanes.load_state(kept, position - first)

    return Rows(row, scratch=True)


def _deinterleaved(lanes: Lanes, axis: Axis, taps: Row, column: Int, may_overrun: bool) -> State:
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


def _picked(lanes: Lanes, axis: Axis, windows: Callable[[Int], State], column: Int) -> State:
    """Shuffles the outputs of a strided axis out of `windows`, which gives the window at each of a vector of positions.

    With interleaved channels, which lanes are wanted depends on the channel that the column starts at.
    """
    builder, group, total = lanes.builder, axis.group, lanes.accumulator()
    origin, phases = builder.let("origin", axis.origin(column)), range(0, group, math.gcd(group, lanes.count))
    unpadded = axis.with_sizes([axis.size, axis.out, 0, 0])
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


def _one_at_a_time(lanes: Lanes, axis: Axis, windows: Callable[[Int], State], column: Int, count: Int) -> State:
    """For long strides: loads one output's channels at a time, each store overwriting the unused lanes of the last."""
    builder, group = lanes.builder, axis.group
    arrays = [builder.array("picked", dtype, 2 * (lanes.count + group)) for dtype in lanes.monoid.types]
    lanes.store_state(arrays, group - 1, lanes.identity())
    phase = builder.let("phase", column % group)
    with builder.loop("output", ceil_div(phase + count, group)) as output:
        origin = builder.let("origin", axis.origin(column - phase + output * group))
        for channel in range(0, group, lanes.count):
            lanes.store_state(arrays, output * group + channel, windows(origin + channel))
    return lanes.load_state(arrays, phase)


def shuffled(tile: Tile, source: Rows) -> Rows:
    """Each tap is a shifted load, deinterleaved by shuffles if there is a stride.

    The caller must read each row of the result once, from left to right.
    """
    axis, lanes, outputs = tile.axes[-1], tile.lanes, tile.outputs[-1]
    loads = source.loads * axis.kernel
    recomputes = axis.kernel > axis.stride and (
        source.loads > 2 or axis.kernel > 4 or (source.loads > 1 and tile.has_passed)
    )
    if doubles(axis, lanes.monoid, lanes.count):
        source, axis = _doubled(tile, axis, source), type(axis)(**vars(axis) | {"kernel": 1})
    elif source.scratch is None and (recomputes or padding_gap(axis) or not is_deinterleaved(axis)):
        source = Buffer(tile, padding_gap(axis)).fill(source)
    overruns = source.scratch is None and axis.stride > 1
    if overruns and axis.is_static:
        overruns = (axis.out + (axis.extent - 1) // axis.stride) * axis.stride - axis.begin > axis.size

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def windows(first: Int) -> State:
            return lanes.combine_all([taps(first + tap * axis.dilation, False) for tap in range(axis.kernel)])

        def read(column: Int, may_overrun: bool) -> State:
            if is_deinterleaved(axis):
                return _deinterleaved(lanes, axis, taps, column, may_overrun)
            phases = axis.group // math.gcd(axis.group, lanes.count)
            if axis.stride <= _LONGEST_PICKED_STRIDE and phases <= _MOST_PHASES:
                return _picked(lanes, axis, windows, column)
            count = least(outputs.start + outputs.length - column, lanes.count) if may_overrun else lanes.count
            return _one_at_a_time(lanes, axis, windows, column, count)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, loads, overruns)


def of_run_time_length(tile: Tile, source: Rows) -> Rows:
    axis, lanes, outputs = tile.axes[-1], tile.lanes, tile.outputs[-1]
    taps = taps_of(axis, outputs)
    loader, length = RowLoader(tile, source, taps), (taps.bound or 0) + 3 * lanes.count
    runs, partial = (lanes.allocate_state("runs", length) for _ in range(2))

    def row(coords: Sequence[Int]) -> Row:
        loader.load(runs, True, functools.partial(loader.open, coords), lanes.identity())
        totals = doubling.in_a_buffer(lanes, axis, runs, [] if lanes.monoid.idempotent else partial, outputs.length)
        following = [[*coords, taps.start + outputs.length]] * bool(source.view)
        prefetch = tile.input.prefetcher(following, lanes.count)

        def read(column: Int, may_overrun: bool) -> State:
            prefetch(column - outputs.start)
            return totals(column - outputs.start, False)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row)


def in_registers(lanes: Lanes, axis: Axis, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row that has one vector for each column.

    They combine in the same order as in `shuffled`.
    """
    if doubles(axis, lanes.monoid):
        return of_columns(lanes, axis, read)
    padding = lanes.identity()
    column = functools.cache(lambda at: read(at) if 0 <= at < axis.size else padding)
    origins = map(axis.origin, range(axis.out))
    return (lanes.combine_all([column(at + tap * axis.dilation) for tap in range(axis.kernel)]) for at in origins)


def folded(tile: Tile, source: Rows) -> Rows:
    """For bins that hardly overlap: each output loads its taps as vectors, and reduces them across the lanes."""
    axis, lanes, builder, outputs = tile.axes[-1], tile.lanes, tile.builder, tile.outputs[-1]

    def row(coords: Sequence[Int]) -> Row:
        taps = source.row(coords)

        def read(column: Int, may_overrun: bool) -> State:
            def fill(lane: Int) -> State:
                first, length = (builder.let("reach", value) for value in axis.reach(column + lane))
                return lanes.fold_run(taps, first, length, axis.max_taps())

            count = outputs.start + outputs.length - column if may_overrun else lanes.count
            return lanes.fold_lanes(count, fill, outputs.bound if may_overrun else None)

        return read

    tile.reduced(len(tile.axes) - 1)
    return Rows(row, source.loads * lanes.count)


def gathered(tile: Tile, source: Rows) -> Rows:
    """The fallback for any window, which keeps the taps' order.

    Outputs near an edge are computed one lane at a time.
    """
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
            if axis.slides and axis.stride == 1 and not may_overrun:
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
    """For an axis with more outputs than inputs: a table of indices permutes one load into place for each tap."""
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
