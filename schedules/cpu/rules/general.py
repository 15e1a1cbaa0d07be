"""The last CPU rule. It lowers any stage as it is written, with one of its loops in vector lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from hidet.ir import dtypes, expr
from hidet.ir.compute import ReduceCompute

from ...analysis.domains import with_taps
from ...analysis.ranges import Ranges, slope
from ...analysis.stages import ranges_of
from ...instruction_sets import Processor
from ...ir.builder import carrier, within
from ...ir.evaluator import FLOAT_FUNCTIONS
from ...ir.expressions import (
    Expr,
    State,
    call,
    called,
    dependencies,
    index_at,
    index_var,
    reads,
    rewrite,
    substitute,
    uses,
    walk,
)
from ...ir.integers import Int, ceil_div, flatten, least, product
from ...ir.monoid import Monoid
from ...ir.selection import Selection
from ...ir.stage import Stage, Store, with_values
from ...nodes import folds, is_fold, select, unguarded, window_parts, with_tap_arithmetic
from ...shared.access import store
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes
from ..vectors.lowering import VectorFolding, VectorLowering, folds_in_lanes, is_vector_step, lane_step

_OUTPUTS_PER_ITEM, _REDUCTIONS_PER_ITEM = 4096, 64
_TYPICAL_TAPS = 16  # the weight of what lies inside a reduction of unknown length


def _guarded_again(state: State, tap: Expr, is_real: Expr) -> State:
    """What is `unguarded` can be computed at any real tap, but a plain loop also visits the padding."""

    def change(node: Expr, _: object) -> Expr | None:
        if called(node) != "unguarded" or not uses(reads([node]), [tap]):
            return None
        return unguarded(select(is_real, node.args[0], 0))

    return rewrite(state, change)


def _with_plain_loops(stage: Stage, coord: Expr | None) -> Stage:
    """Turns each window that slides with `coord` into a loop over its whole kernel, which is the same in every lane."""

    def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
        if not is_fold(node):
            return None
        axes, shape, (value,) = list(node.axes), list(node.shape), [node.value]
        for depth, parts in enumerate(map(window_parts, node.shape)):
            if parts and parts[0].is_regular and uses([parts[1]], [coord]):
                (axis, output), tap, number = parts, axes[depth], index_var("number")
                position = axis.origin(output) + number * axis.dilation
                state = _guarded_again(value.args, tap, within(tap, axis.size)) if axis.is_padded else value.args
                asked = [part for part in walk(state) if called(part) == "tap_number" and part.args[1] is tap]
                state = substitute(state, {tap: position} | dict.fromkeys(asked, number))
                pairs = zip(state, node.reduce_operation.identity, strict=True)
                state = tuple(select(within(position, axis.size), *pair) for pair in pairs) if axis.is_padded else state
                axes[depth], shape[depth], value = number, expr.convert(axis.kernel), call("state", *state)
        return ReduceCompute(node.name, shape, axes, rewritten(value), node.reduce_operation, node.accumulate_dtype)

    return replace(stage, stores=with_values(stage.stores, with_tap_arithmetic(rewrite(stage.values, change))))


def with_long_rows(stage: Stage) -> Stage:
    """Merges the last two loops for as long as every tensor is dense across them, so that rows are long."""
    ranges = ranges_of(stage)

    def flat(node: Expr, _: object) -> Expr | None:
        if not isinstance(node, expr.TensorElement) or node.protected or node.base.view:
            return None
        is_inside = all(map(ranges.is_within, map(ranges.polynomial, node.indices), map(ranges.size, node.base.sizes)))
        return node.base.at_checked_offset(flatten(node.indices, node.base.sizes)) if is_inside else None

    stage = replace(stage, stores=with_values(stage.stores, rewrite(stage.values, flat)))
    while len(stage.coords) > 1:
        (*kept, outer, inner), joined, length = stage.coords, index_var("at"), stage.shape[-1]
        roots = [part for stored in stage.stores for part in (stored.offset, stored.value)]
        indices = [n for n in walk(roots, lambda n: ranges.polynomial(n) is None) if ranges.polynomial(n) is not None]
        moved = substitute(indices, {outer: 0, inner: outer * length + inner})
        if any(ranges.polynomial(a) != ranges.polynomial(b) for a, b in zip(indices, moved, strict=True)):
            break
        stores = (Store(s.tensor, *substitute([s.offset, s.value], {outer: 0, inner: joined})) for s in stage.stores)
        stage = Stage((*kept, joined), (*stage.shape[:-2], stage.shape[-2] * length), tuple(stores))
        ranges = ranges_of(stage)
    return stage


def _lane_count(stage: Stage, processor: Processor) -> int:
    nodes = walk(stage.values, lambda node: not isinstance(node, expr.TensorElement))
    types = [stored.tensor.dtype for stored in stage.stores] + [read.base.dtype for read in reads(stage.values)]
    types += [dtype for node in nodes if is_fold(node) for dtype in node.reduce_operation.types]
    types += [node.target_type for node in nodes if isinstance(node, expr.Cast) and node.target_type.is_float()]
    return processor.vector_bytes // max(4, *(int(carrier(dtype).nbytes) for dtype in types))


def _cost(roots: list[Expr], coord: Expr | None, ranges: Ranges, lanes: int) -> float:
    """Roughly the cycles for each output, if the lanes run along `coord`, or with None along innermost reductions."""
    cost = 0.0
    for node in walk(roots, lambda node: not is_fold(node)):
        if is_fold(node):
            inner = with_taps(ranges, dict(zip(node.axes, node.shape, strict=True)))
            if coord is None or uses(node.shape, [coord]) or isinstance(node.reduce_operation, Selection):
                inner_cost = _cost([node.value], node.axes[-1] if folds_in_lanes(node, ranges) else None, inner, lanes)
                cost += _TYPICAL_TAPS * inner_cost + 1
            else:
                cost += _TYPICAL_TAPS * _cost([node.value], coord, inner, lanes)
        elif isinstance(node, expr.TensorElement):
            cost += 1 / lanes if coord is not None and is_vector_step(lane_step(node, coord, ranges)) else 1
        else:
            cost += (1 if coord is None else 1 / lanes) / 4
    return cost


def _options(stage: Stage, lanes: int) -> Iterator[tuple[float, int, Stage]]:
    """Each loop that could run in the lanes, with its cost. The number -1 stands for the reductions' own loops."""
    ranges, is_gather = ranges_of(stage), any(reads(read.indices) for read in reads(stage.values))
    for number, (coord, extent) in reversed(list(enumerate(zip(stage.coords, stage.shape, strict=True)))):
        plain_stage = _with_plain_loops(stage, coord)
        scattered = sum(slope(stored.offset, coord, stage.coords) != 1 for stored in plain_stage.stores)
        idle = lanes / min(extent, lanes) if isinstance(extent, int) and extent else 1
        if number < len(stage.coords) - 1 and is_gather and not isinstance(extent, int):
            idle = lanes  # a gather's planes would look the cheapest, but there is often only one
        yield _cost(list(plain_stage.values), coord, ranges, lanes) * idle + scattered, number, plain_stage
    if folds(stage.values) or not stage.coords:
        stage = _with_plain_loops(stage, None)
        yield _cost(list(stage.values), None, ranges, lanes) + len(stage.stores), -1, stage


def _invariants(stage: Stage, column: Expr) -> list[Expr]:
    """What is the same along a row, and is sure to be evaluated. The C++ compiler will not move it past the stores."""
    made_from = dependencies(stage.values, [column])
    guards = expr.IfThenElse | expr.LogicalAnd | expr.LogicalOr | ReduceCompute | expr.Call

    def enters(node: Expr) -> bool:
        return bool(made_from[node]) and (not isinstance(node, guards) or called(node) in FLOAT_FUNCTIONS)

    return [node for node in walk(stage.values, enters) if not made_from[node]]


def general(stage: Stage, processor: Processor) -> CpuFunction:
    kernel, count = CpuFunction(processor), _lane_count(stage, processor)
    _, number, stage = min(_options(with_long_rows(stage), count), key=lambda option: option[0])
    builder, types = kernel.builder, [stored.tensor.dtype for stored in stage.stores]
    per_item = _REDUCTIONS_PER_ITEM if folds(stage.values) else _OUTPUTS_PER_ITEM
    # A fold whose length differs between lanes runs for one lane at a time, with its taps in the lanes.
    is_along_taps = number < 0 or all(
        uses(fold.shape, stage.coords[number : number + 1]) for fold in folds(stage.values)
    )
    kernel.order.append(f"general, in lanes along {'taps' if is_along_taps else 'outputs'}")

    def lowering_at(coords: dict[Expr, Int]) -> VectorFolding:
        lowering = VectorFolding(builder, ranges_of(stage), coords, {})
        lowering.lanes_for = lambda monoid: Lanes(kernel, monoid, count)
        return lowering

    if number < 0:
        with kernel.each_item(product(stage.shape), 1) as index:
            coords = dict(zip(stage.coords, builder.split("at", index, stage.shape), strict=False))
            for stored, value in zip(stage.stores, lowering_at(coords).results(stage.values, types), strict=True):
                store(builder, stored.tensor.pointer, index_at(stored.offset, coords), value)
        return kernel
    column, length = stage.coords[number], stage.shape[number]
    rows = {coord: extent for coord, extent in zip(stage.coords, stage.shape, strict=True) if coord is not column}
    counts = [*rows.values(), ceil_div(length, per_item)]
    lanes = Lanes(
        kernel,
        Monoid.of(
            [expr.Constant(0, dtypes.int32 if count * 4 == processor.vector_bytes else dtypes.int64)], lambda a, b: a
        ),
        count,
    )
    with kernel.each_item(product(counts), per_item // count) as item:
        *at, chunk = builder.split("at", item, counts)
        coords, first = dict(zip(rows, at, strict=True)), builder.let("first", chunk * per_item)
        scalar = lowering_at(coords)
        for node in _invariants(stage, column):
            scalar(node)
        with builder.loop("vector", ceil_div(least(length - first, per_item), count)) as vector:
            start = builder.let("start", first + vector * count)
            is_full = isinstance(length, int) and length % count == 0
            active = count if is_full else builder.let("active", least(length - start, count))
            values = VectorLowering(lanes, scalar.nested(scalar.ranges, {}), column, start, active).results(
                stage.values, types
            )
            for stored, value in zip(stage.stores, values, strict=True):
                if slope(stored.offset, column, rows) == 1:
                    offset = index_at(stored.offset, coords | {column: start})
                    lanes.store_state([stored.tensor.pointer], offset, (value,), None if is_full else active)
                    continue
                with builder.loop("lane", active) as lane:
                    offset = index_at(stored.offset, coords | {column: start + lane})
                    store(builder, stored.tensor.pointer, offset, call("lane_at", value, lane))
    return kernel
