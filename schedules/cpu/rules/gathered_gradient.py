"""The gradient of a maximum on the CPU, as a gather.

For a vector of input positions, it compares each covering window's saved index with those positions, and adds the
window's gradient where they match. Windows are added in row-major order, as in `scatter`, so both rules give the same
bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from hidet.ir import dtypes, expr

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.scatter import scatter_of
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import Condition, all_of, value_type
from ...ir.evaluator import Evaluator
from ...ir.expressions import Expr, State, call, called, index_at, substitute, walk
from ...ir.integers import Int, ceil_div, flatten, least, most, product
from ...ir.stage import Stage, Tensor, require
from ...window import Axis
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.transfer import Writer
from .scatter import IN_WINDOW_ORDER

_MOST_TAPS = 27  # for a larger window, scattering each value costs less than these comparisons
_LONGEST_STRIDE = 4  # interleaving the results takes a number of shuffles that grows as the stride squared
_VECTORS_PER_ITEM = 256  # enough work to hide the divisions that find an item's coordinates

_Window = tuple[list[Int], Condition]  # a window's output coordinates, and whether it exists


class _GradientGather:
    def __init__(self, lanes: Lanes, reduction: WindowReduction) -> None:
        self.lanes, self.builder, self.reduction = lanes, lanes.builder, reduction
        asked = [node for node in walk(reduction.element) if called(node) == "points_to"]
        is_wide = any(tensor.dtype == dtypes.int64 for tensor in reduction.sources.values())
        self.position, self.lane_position = (
            asked[0].args[1],
            expr.Var("position", dtypes.int64 if is_wide else dtypes.int32),
        )
        tests = {
            node: expr.Equal(expr.Cast(node.args[0], self.lane_position.type), self.lane_position) for node in asked
        }
        self.element = substitute(reduction.element, tests)
        self.writer = Writer(lanes, reduction)

    def _windows(self, coords: Sequence[Int]) -> list[_Window]:
        """The windows that may cover these coordinates of the outer axes."""
        options = []
        for axis, coord in zip(self.reduction.axes, coords, strict=False):
            first, count = (self.builder.let("reach", value) for value in axis.reach(coord))
            options.append([(first + tap * axis.step, tap < count) for tap in range(axis.max_taps() or 0)])
        return [([at for at, _ in taps], all_of(*(real for _, real in taps))) for taps in itertools.product(*options)]

    def _row_start(self, plane: Int, window: Sequence[Int]) -> Int:
        return self.builder.let("start", flatten([plane, *window, 0], [1, *self.reduction.sizes]))

    def _position(self, coords: Sequence[Int]) -> Expr:
        at = index_at(self.position, dict(zip(self.reduction.coords, coords, strict=False)))
        return self.builder.var("position", self.lane_position.type, expr.convert(at))

    def _share(self, load: Callable[[Tensor], Expr], position: Expr) -> State:
        values = {variable: load(tensor) for variable, tensor in self.reduction.sources.items()}
        evaluator = Evaluator(self.builder, self.lanes.count, {**values, self.lane_position: position})
        return evaluator.results(self.element, self.lanes.monoid.types)

    def channels(self, plane: Int, coords: Sequence[Int]) -> None:
        """Computes one position, with a channel in each lane."""
        lanes, position = self.lanes, self._position(coords)
        windows = [(self._row_start(plane, window), is_real) for window, is_real in self._windows(coords)]

        def totals(column: Int, may_overrun: bool) -> State:
            total = lanes.accumulator()
            for start, is_real in windows:
                with self.builder.when(is_real):
                    load = partial(lanes.load_tensor, offset=start + column, may_overrun=may_overrun)
                    lanes.update(total, self._share(load, position))
            return total

        self.writer.write_row([plane, *coords], totals, 0, self.reduction.outs[-1])

    def row(self, plane: Int, coords: Sequence[Int]) -> None:
        """Computes one row, with a stride's worth of positions in each lane.

        Each phase of the stride gets a vector of its own, and the vectors are interleaved before they are stored.
        """
        lanes, builder, axis = self.lanes, self.builder, self.reduction.axes[-1]
        stride, shifts = _shifts(axis)
        windows = [(self._row_start(plane, window), is_real) for window, is_real in self._windows(coords)]
        evaluator, first = lanes.evaluator(), self._position([*coords, 0])

        def vectors(step: Int, is_inside: bool) -> None:
            numbers = lanes.counting_from(step, self.lane_position.type)
            corner = evaluator.binary(expr.Add, evaluator.binary(expr.Multiply, numbers, expr.convert(stride)), first)
            totals = [lanes.accumulator() for _ in shifts]
            for start, is_real in windows:
                with builder.when(is_real):
                    for shift in sorted(set().union(*shifts)):
                        loaded = {
                            t: self._load(t, start + step + shift, is_inside) for t in self.reduction.sources.values()
                        }
                        for phase in (phase for phase, phase_shifts in enumerate(shifts) if shift in phase_shifts):
                            share = self._share(
                                loaded.__getitem__, evaluator.binary(expr.Add, corner, expr.convert(phase))
                            )
                            if not is_inside:
                                share = lanes.keep_between(share, 0 - step - shift, axis.size - step - shift)
                            lanes.update(totals[phase], share)
            for part, total in enumerate(lanes.interleaved(totals)):
                start = builder.let("column", step * stride + part * lanes.count)
                length = lanes.count if is_inside else builder.let("length", least(axis.out - start, lanes.count))
                with builder.when(length > 0):
                    self.writer.write_row([plane, *coords], lambda *_, total=total: total, start, length)

        every = set().union(*shifts)
        count, lowest = ceil_div(axis.out, stride * lanes.count), ceil_div(max(-min(every), 0), lanes.count)
        highest = max(min(axis.size - max(every), axis.out // stride) // lanes.count, lowest)
        for begin, end, is_inside in ((0, lowest, False), (lowest, highest, True), (highest, count, False)):
            with builder.loop("vector", min(end, count) - begin) as vector:
                vectors((begin + vector) * lanes.count, is_inside)

    def _load(self, tensor: Tensor, offset: Int, is_inside: bool) -> Expr:
        if is_inside:
            return self.lanes.load(tensor.pointer, offset)
        loaded = call(
            f"load_bordered<{self.lanes.count}, Border::constant, 1>", tensor.pointer, offset, tensor.length, 0, 0
        )
        return self.builder.var("x", value_type(tensor.dtype, self.lanes.count), loaded)


def _shifts(axis: Axis) -> tuple[int, list[list[int]]]:
    """Returns the stride and, for each phase of it, the offsets of the windows that cover a position of that phase."""
    taps = range(0, axis.kernel * axis.dilation, axis.dilation)
    if axis.slides:
        return 1, [[tap - axis.begin for tap in taps]]
    gaps = ([phase + axis.begin - tap for tap in taps] for phase in range(axis.stride))
    return axis.stride, [[gap // axis.stride for gap in phase_gaps if gap % axis.stride == 0] for phase_gaps in gaps]


def gathered_gradient(stage: Stage, processor: Processor) -> CpuFunction:
    route, reduction = scatter_of(stage), only_reduction(stage, Feature.ROUTED)
    axes, last = reduction.axes, reduction.axes[-1]
    require(route.adds and all(axis.is_periodic for axis in axes), "the windows do not slide")
    require(math.prod(axis.kernel for axis in axes) <= _MOST_TAPS, "the window is large")
    kernel, count = CpuFunction(processor), processor.vector_bytes // lane_bytes(reduction.monoid)
    if last.is_channels:
        require(not last.is_static or 2 * last.size >= count, "there are few channels")
    else:
        require(last.is_static, "the rows' length is known only at run time")
        require(last.stride <= _LONGEST_STRIDE and 2 * last.size >= count, "a row has few windows")
    kernel.order.append(IN_WINDOW_ORDER)
    gather, rows = (
        _GradientGather(Lanes(kernel, reduction.monoid, count), reduction),
        [reduction.planes, *reduction.outs[:-1]],
    )
    looped = rows[-1] if len(rows) > 1 else 1  # the innermost rows are a loop, which avoids a division for each
    vectors = looped * ceil_div(last.out, count)
    outer = rows[:-1] if len(rows) > 1 else rows
    with kernel.each_of(product(outer), ceil_div(_VECTORS_PER_ITEM, most(vectors, 1)), vectors) as number:
        plane, *coords = kernel.builder.split("at", number, outer)
        with kernel.builder.loop("row", looped) as row:
            (gather.channels if last.is_channels else gather.row)(plane, [*coords, row][: len(rows) - 1])
    return kernel
