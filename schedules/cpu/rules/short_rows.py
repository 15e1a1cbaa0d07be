"""The CPU rule for a pooled axis of a few elements, such as a pixel's channels.

A vector holds several whole rows. One shuffle then gives the same tap of all their outputs.
"""

from __future__ import annotations

import numpy as np
from hidet.ir import expr

from ...analysis.ranges import slope
from ...analysis.reduction import WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import Builder, carrier
from ...ir.evaluator import Evaluator, dtype_of
from ...ir.expressions import Expr, index_at, reads, uses, walk
from ...ir.integers import Int, ceil_div, is_exactly, least, most
from ...ir.stage import Stage, require
from ...nodes import counted
from ...shared.access import Scalars
from ...shared.rules import Split
from ...window import LONG_NEIGHBOUR, SHORT_ROW, Sliding, stored_positions
from ..kernel import CpuFunction
from ..vectors.lanes import SHUFFLE_GROUP_BYTES, Lanes, lane_bytes

_MOST_TAPS = 16
_VECTORS_PER_ITEM = 2048


def _lane_count(reduction: WindowReduction, processor: Processor) -> int:
    """Narrow lanes can be shuffled in one instruction only within 16 bytes."""
    width = max(lane_bytes(reduction.monoid), *(carrier(tensor.dtype).nbytes for tensor in reduction.tensors))
    crosses_groups = width >= (2 if processor.vector_bytes == 64 else 4)
    return int((processor.vector_bytes if crosses_groups else SHUFFLE_GROUP_BYTES) // width)


def _stored_taps(reduction: WindowReduction, size: int) -> list[list[int]]:
    """For each output, the stored elements that it reads, in order."""
    axis, view = reduction.axes[0], reduction.view[-1] if reduction.view else None
    taps = [range(first, first + count * axis.step, axis.step) for first, count in map(axis.reach, range(axis.out))]
    if view is None or not view.mode:
        return [list(positions) for positions in taps]
    return [stored_positions(np.asarray(positions, int) - view.begin, size, view.mode).tolist() for positions in taps]


def _kernel(reduction: WindowReduction, size: int, count: int, processor: Processor) -> CpuFunction:
    kernel, out, (coord,) = CpuFunction(processor), reduction.outs[0], reduction.coords
    builder, lanes, rows = kernel.builder, Lanes(kernel, reduction.monoid, count), count // max(size, out)
    taps, types = _stored_taps(reduction, size), [store.tensor.dtype for store in reduction.stores]
    kernel.order.append("short rows")

    def by_output(node: Expr) -> Expr:
        dtype = dtype_of(Scalars(Builder(), {coord: 0}, {})(node))
        return lanes.lane_by_lane([dtype], count, lambda lane: [Scalars(builder, {coord: lane % out}, {})(node)])[0]

    def is_leaf(node: Expr) -> bool:
        return (
            node is coord
            or counted(node) is not None
            or (isinstance(node, expr.Cast) and counted(node.expr) is not None)
        )

    known = {node: by_output(node) for node in walk(reduction.results, lambda node: not is_leaf(node)) if is_leaf(node)}

    def vector(row: Int, left: Int | None) -> None:
        loaded = {x: lanes.load_tensor(t, row * size, left is not None) for x, t in reduction.sources.items()}
        state = Evaluator(builder, count, loaded).results(reduction.element, lanes.monoid.types)
        shuffled = []
        for tap in range(max(map(len, taps))):
            picks = [
                n * size + positions[tap] if tap < len(positions) else count for n in range(rows) for positions in taps
            ]
            shuffled.append(lanes.shuffle(state, lanes.identity(), [*picks, *[0] * (count - len(picks))]))
        totals = dict(zip(lanes.monoid.left, lanes.combine_all(shuffled or [lanes.identity()]), strict=True))
        values = Evaluator(builder, count, known | totals).results(reduction.results, types)
        lanes.store_state(
            [store.tensor.pointer for store in reduction.stores],
            row * out,
            values,
            None if left is None else left * out,
        )

    with kernel.each_item(ceil_div(reduction.planes, length := rows * _VECTORS_PER_ITEM), _VECTORS_PER_ITEM) as item:
        first = builder.let("first", item * length)
        here = builder.let("rows", least(reduction.planes - first, length))
        whole = builder.let(
            "whole", most(here - ceil_div(count, min(size, out)), 0) // rows
        )  # these may write past their rows
        with builder.loop("vector", whole) as number:
            vector(builder.let("row", first + number * rows), None)
        with builder.loop("vector", ceil_div(here, rows) - whole) as number:
            done = builder.let("done", (whole + number) * rows)
            vector(builder.let("row", first + done), builder.let("left", least(here - done, rows)))
    return kernel


def short_rows(stage: Stage, processor: Processor) -> CpuFunction | Split:
    reduction = only_reduction(stage)
    (*others, axis), view, count = reduction.axes, reduction.view, _lane_count(reduction, processor)
    size = view[-1].size if view else axis.size
    require(
        axis.is_static and not axis.is_identity and isinstance(size, int), "the last axis has no window of a fixed size"
    )
    require(0 < min(size, axis.out) <= max(size, axis.out) <= min(count, SHORT_ROW), "the rows are not short")
    require(
        (axis.max_taps() or 0) <= _MOST_TAPS and not (view and view[-1].mode == "constant"),
        "the window reaches too far",
    )
    # A workspace's rows may be short only at some sizes, and a sum's order must not change with the size.
    require(any(tensor.role == "input" for tensor in reduction.tensors), "it reads only totals of earlier stages")
    require(not uses(reduction.element, [reduction.plane, *reduction.taps]), "an element depends on its position")
    if others:
        is_long = not others[-1].is_static or others[-1].size >= LONG_NEIGHBOUR
        require(is_long and not view, "the axis before it is short too")
        first, kept = reduction.keeping_totals([*(Sliding(a.size, a.size) for a in others), axis])
        return Split([first.as_stage(), reduction.over_totals(kept, [*others, Sliding(axis.out, axis.out)]).as_stage()])
    variables = [reduction.plane, *reduction.coords]
    is_dense = not view or all(
        isinstance(place.pitch, int) and place.pitch == pitch for place, pitch in zip(view, (size, 1), strict=True)
    )
    is_dense = is_dense and all(
        slope(store.offset, reduction.plane, variables) == axis.out
        and (axis.out == 1 or slope(store.offset, variables[1], variables) == 1)
        and is_exactly(index_at(store.offset, dict.fromkeys(variables, 0)), 0)
        for store in reduction.stores
    )
    require(
        is_dense and not reads(reduction.results) and not uses(reduction.results, variables[:1]),
        "the rows are not alike",
    )
    return _kernel(reduction, size, count, processor)
