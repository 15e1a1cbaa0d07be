"""Windows whose bounds are data, on CUDA. A thread takes one channel. Where those are few, several share a range."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hidet.ir import dtypes, expr
from hidet.ir.type import TensorType

from ...algorithms.searching import search
from ...analysis.bounded import BoundedWindows, bounded_windows
from ...ir.builder import Builder, Condition, choose
from ...ir.expressions import Expr, State
from ...ir.integers import Int, ceil_div, is_exactly, least, most
from ...ir.monoid import Folding, Monoid
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ...nodes import cast
from ...shared.access import load, store
from ...shared.bounded import Pyramid, Rounds, RowLine, limits
from ...shared.general import ScalarLowering
from ..cost import WARP, GpuModel
from ..emit.warps import fold_group, lanes_for
from ..kernel import THREADS, Candidate, LaunchSequence, Offer, split

_LOADS_PER_LANE = _LOADS_IN_FLIGHT = 16
_SEGMENT_FACTORS, _SEGMENT_FACTORS_OF_CHANNELS = (512, 512, 512), (128, 64, 64)
_ROUND_ROWS, _ROUND_FACTORS = 16, (16, 16, 16, 16, 16)


class _SharedLine(RowLine):
    """A `group` of neighbouring threads takes turns along each run. Spare ones repeat a job, and store nothing."""

    def __init__(self, kernel: LaunchSequence, windows: BoundedWindows, monoid: Monoid, count: Int, group: Int) -> None:
        total, channels = windows.planes * count * windows.channels, windows.channels
        builder, block, thread = kernel.launch(ceil_div(total * group, THREADS), THREADS, dtypes.int64)
        self._group = builder.let("group", group, dtypes.int32)
        self._lane = builder.let("lane", 0 if is_exactly(group, 1) else thread & (self._group - 1), dtypes.int32)
        counter = dtypes.uint32 if kernel.assumes(total * group < 2**32 - THREADS) else dtypes.uint64
        job = builder.var("job", counter, expr.Cast(block, counter) * THREADS + thread)
        bits = sum(choose(group > 1 << bit, 1, 0) for bit in range(WARP.bit_length() - 1))
        job = builder.var("job", counter, job >> builder.let("bits", bits, dtypes.int32))
        self.is_real, job = (
            builder.var("is_real", dtypes.boolean, job < total),
            builder.let("job", least(job, total - 1), counter),
        )
        planes = [1 if kernel.assumes(windows.planes < 2) else size for size in windows.plane_extents.values()]
        has_planes = not all(is_exactly(size, 1) for size in planes)
        at = split(builder, job, [*planes, count, channels] if has_planes else [count, channels])
        *plane, self.number, channel = (builder.let("at", each) for each in [0] * len(planes) * (not has_planes) + at)
        place = dict(zip(windows.plane_extents, plane, strict=True))
        super().__init__(
            builder, windows, place if windows.channel is None else place | {windows.channel: channel}, monoid
        )

    def fold_in(self, folding: Folding, first: Int, stop: Int, read: Callable[[Int], State]) -> State:
        """Several loads are in flight at once. They are combined first, which also keeps rounding errors small."""
        builder, group, total = self.builder, self._group, folding.accumulator()
        start = builder.var("start", dtypes.int64, expr.convert(first + self._lane))
        left = builder.var("left", dtypes.int32, stop - start)
        with builder.while_(left > 0):
            states = [folding.accumulator() for _ in range(max(_LOADS_IN_FLIGHT // len(total), 1))]
            for number, state in enumerate(states):
                with builder.when(number == 0 or left > number * group):
                    builder.assign_state(state, read(start + number * group))
            folding.update(total, folding.combine_all(states))
            builder.assign_state([start, left], (start + len(states) * group, left - len(states) * group))
        return total

    def fold(self, first: Int, stop: Int, read: Callable[[Int], State]) -> State:
        return self.fold_in(self.folding, first, stop, read)

    def completed_in(self, folding: Folding, total: State) -> State:
        total = self.builder.copy_state("total", total)
        fold_group(folding, total, self._lane, self._group, may_be_block=False)
        return total

    def completed(self, total: State) -> State:
        return self.completed_in(self.folding, total)

    def load(self, buffers: Sequence[Expr], offset: Int) -> State:
        if not isinstance(buffers[0].type, TensorType):
            return super().load(buffers, offset)
        return tuple(self.builder.var("kept", array.type.dtype, array[offset]) for array in buffers)

    def store(self, buffers: Sequence[Expr], offset: Int, state: State) -> None:
        """An array is the thread's own, and a pointer is to global memory."""
        if isinstance(buffers[0].type, TensorType):
            self.builder.assign_state([array[offset] for array in buffers], state)
        else:
            super().store(buffers, offset, state)

    @property
    def writes(self) -> Condition:
        return expr.LogicalAnd(expr.convert(self.is_real), expr.convert(self._lane == 0))


def _group(windows: BoundedWindows, rows: Int) -> Int:
    """How many threads share a run of this many rows. Many channels fill a warp's loads by themselves."""
    if not windows.monoid.commutative or windows.channel is None:
        return lanes_for(rows, _LOADS_PER_LANE) if windows.monoid.commutative else 1
    return choose(windows.channels < WARP // 2, lanes_for(rows, _LOADS_PER_LANE), 1)


def _pyramid(kernel: LaunchSequence, windows: BoundedWindows, monoid: Monoid, factors: tuple[int, ...]) -> Pyramid:
    pyramid = Pyramid(windows, monoid, factors, windows.channels, 2 * factors[0])
    kernel.workspaces += pyramid.table.tensors
    # Finding a block's window takes a long chain of loads, so one thread does that for all the block's channels.
    holders = kernel.workspace(dtypes.int32, pyramid.counts[0])
    builder, (block,) = kernel.each_job([pyramid.counts[0]], THREADS, dtypes.int64)
    with builder.when(block < pyramid.counts[0]):
        store(builder, holders, block, cast(pyramid.holder(builder, block), dtypes.int32))
    for level, (count, factor) in enumerate(zip(pyramid.counts, factors, strict=True)):
        line = _SharedLine(kernel, windows, monoid, count, _group(windows, factor // 2))
        pyramid.build(line, level, line.number, 0 if level else load(line.builder, holders, line.number))
    return pyramid


def _usual_length(windows: BoundedWindows) -> Int:
    return windows.bounds.size // most(windows.outputs, 1)


def _segments(windows: BoundedWindows, kernel: LaunchSequence) -> None:
    is_shared = windows.channel is None and windows.monoid.commutative
    pyramid = _pyramid(kernel, windows, windows.monoid, _SEGMENT_FACTORS if is_shared else _SEGMENT_FACTORS_OF_CHANNELS)
    line = _SharedLine(kernel, windows, windows.monoid, windows.outputs, _group(windows, _usual_length(windows)))
    line.finish(
        line.number, line.completed(pyramid.fold(line, *limits(line.builder, windows, line.number), line.number))
    )


def _rounds(windows: BoundedWindows, kernel: LaunchSequence) -> None:
    monoid = windows.monoid.for_run_of(None)
    pyramid = _pyramid(kernel, windows, monoid, _ROUND_FACTORS)
    line = _SharedLine(kernel, windows, monoid, ceil_div(windows.outputs, _ROUND_ROWS), 1)
    builder = line.builder

    def allocate() -> list[Expr]:
        return [builder.array("slots", dtype, _ROUND_ROWS + 1) for dtype in monoid.types]

    with builder.when(line.is_real):
        start = builder.let("start", line.number * _ROUND_ROWS)
        end = builder.let("end", least(start + _ROUND_ROWS, windows.outputs))
        Rounds(line, pyramid, _ROUND_ROWS, allocate, 1).run(start, end)


def _searched_segments(windows: BoundedWindows, selection: Selection, kernel: LaunchSequence) -> None:
    line = _SharedLine(kernel, windows, selection, windows.outputs, _group(windows, _usual_length(windows)))
    builder: Builder = line.builder
    (first, stop), (presence, key, *_) = limits(builder, windows, line.number), windows.element

    def reduce(monoid: Monoid, element: Callable[[Expr, Expr], Expr], values: Mapping[Expr, Expr]) -> Expr:
        def read(row: Int) -> State:
            indices = {**line.place, windows.output: line.number, windows.tap: builder.let("row", row)}
            lowering = ScalarLowering(builder, windows.ranges, indices, values)
            return lowering.results([element(presence, cast(key, selection.types[1]))], monoid.types)

        folding = Folding(builder, monoid)
        return line.completed_in(folding, line.fold_in(folding, first, stop, read))[0]

    line.finish(line.number, search(builder, selection, reduce, dtypes.int32))


def bounded(stage: Stage, card: GpuModel) -> Offer:
    windows = bounded_windows(stage)
    require(windows.label is None, "the taps of a window are not a range")
    require(windows.shares_elements, "a tap's value depends on which output it serves")
    if isinstance(selection := windows.monoid, Selection):
        require(windows.is_disjoint and selection.ranks, "neighbouring threads can search their own windows")
        return Offer(
            "searched", [Candidate("a search for each segment", partial(_searched_segments, windows, selection))]
        )
    label, build = ("segments", _segments) if windows.is_disjoint else ("rounds", _rounds)
    return Offer(label, [Candidate(f"{label}, over a pyramid of totals", partial(build, windows))])
