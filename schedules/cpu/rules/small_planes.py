"""The CPU rule for small planes: each lane is a plane, so that short rows waste no lanes and taps need no shuffles.

It combines in the separable rule's order, so either may take the other's place without changing a bit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from ...analysis.reduction import WindowReduction
from ...analysis.windows import reductions_of
from ...instruction_sets import Processor
from ...ir.builder import Condition, TooLongError
from ...ir.expressions import Expr, Interner, State
from ...ir.integers import Int, ceil_div, flatten, least, product, round_up
from ...ir.monoid import Monoid
from ...ir.stage import Declined, Stage, require
from ...window import Channels
from ..kernel import MOST_STATEMENTS, CpuFunction
from ..passes import inner_axis, outer_axis
from ..tiles.nan_speculation import NanSpeculation
from ..tiles.tile import Rows, Tile
from ..tiles.tile_input import TileInput
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.row_formulas import Range
from ..vectors.transfer import Reader, Writer

_SQUARES_AHEAD = 2  # how far to prefetch, since the hardware cannot follow so many short streams
_TRANSPOSITION_COST = 3  # in combines, for each stage of the shuffle network, with its loads and stores
_ROW_COST = 3  # in combines: the overhead of masking a row's end and storing it in parts
_SIBLING_ROW_COST = 8  # the same for siblings, whose rows are not unrolled and so compute their addresses
_LONGEST_ROW = 32  # each row is unrolled completely


class _Group:
    """A group of planes, one in each lane. Scratch holds one vector for each position in the plane."""

    def __init__(self, lanes: Lanes, reduction: WindowReduction, first: Int, count: Int, is_first: Condition) -> None:
        self.lanes, self.builder, self.reduction = lanes, lanes.builder, reduction
        flat = reduction.flattened()
        self.first, self.count, (self.size,), (self.out,) = first, count, flat.sizes, flat.outs
        self.reader = Reader(lanes, flat, Range(0, self.size, self.size), is_first)
        self.writer = Writer(lanes, flat, Range(0, self.out, self.out), is_first)

    def _allocate(self, hint: str, positions: int) -> list[Expr]:
        return self.lanes.allocate_state(hint, round_up(positions, self.lanes.count) * self.lanes.count)

    def _copy(self) -> None:
        with self.builder.loop("plane", self.count) as plane:
            at = [self.first + plane]
            self.writer.write_row(at, self.reader.row(at), 0, self.out)

    def read(self) -> list[Expr]:
        lanes, builder, size, reader = self.lanes, self.builder, self.size, self.reader
        parts = self._allocate("elements", size)

        def square(at: Int, left: Int | None) -> None:
            with builder.loop("plane", lanes.count) as plane:
                row = reader.row([self.first + least(plane, self.count - 1)], _SQUARES_AHEAD * lanes.count)
                lanes.store_state(parts, (at + plane) * lanes.count, row(at, left is not None))
            self._transpose(parts, at)

        lanes.each_vector(size, square)
        return parts

    def _transpose(self, parts: Sequence[Expr], position: Int) -> None:
        for part in parts:
            self.builder.do(f"transpose<{self.lanes.count}>", part + position * self.lanes.count)

    def _along(self, tile: Tile, source: Rows) -> list[Expr]:
        lanes, axis = self.lanes, self.reduction.axes[-1]
        totals = self._allocate("totals", self.out)
        with tile.each_row(skip_axis=len(self.reduction.axes) - 1) as (_, *outer, _):
            start = self.builder.let("row_start", flatten([*outer, 0], self.reduction.outs) * lanes.count)
            windows = inner_axis.in_registers(lanes, axis, lambda column: source.row([0, *outer, column])(0, False))
            for column, total in enumerate(windows):
                lanes.store_state(totals, start + column * lanes.count, total)
        return totals

    def _reduce(self, planes: Sequence[Expr], aligned: bool) -> list[Expr]:
        lanes, reduction = self.lanes, self.reduction
        axes = (*reduction.axes, Channels(lanes.count, lanes.count))
        ranges = [Range(0, length, length) for length in (1, *(axis.out for axis in axes))]
        inputs = [Range(0, length, length) for length in (1, *(axis.size for axis in axes))]
        tile = Tile(lanes, axes, inputs, ranges, False, TileInput(lanes, reduction))

        def row(coords: Sequence[Int]) -> Callable[[Int, bool], State]:
            start = flatten(coords[1:], reduction.sizes) * lanes.count
            return lambda column, may_overrun: lanes.load_state(planes, start)

        rows = Rows(row)
        for index in range(len(reduction.axes) - 1):
            rows = outer_axis.best_pass(tile, index, rows, 0, aligned)
        outer_axis.note_order(tile, reduction.axes[-1], inner_axis.order_of(reduction.axes[-1], lanes.monoid))
        return self._along(tile, rows)

    def _write(self, totals: Sequence[Expr]) -> None:
        lanes, size, writer = self.lanes, self.out, self.writer
        with self.builder.loop("square", ceil_div(size, lanes.count)) as square:
            self._transpose(totals, square * lanes.count)
        with self.builder.loop("plane", self.count) as plane:
            writer.write_row(
                [self.first + plane],
                lambda column, may_overrun: lanes.load_state(totals, (column + plane) * lanes.count),
                0,
                size,
            )

    def pool(self, elements: Sequence[Expr] | None, aligned: bool) -> None:
        return self._copy() if elements is None else self._write(self._reduce(elements, aligned))


def _is_copy(reduction: WindowReduction) -> bool:
    return all(axis.is_identity for axis in reduction.axes)


def _build(siblings: Sequence[WindowReduction], count: int, processor: Processor) -> CpuFunction:
    kernel, planes = CpuFunction(processor, MOST_STATEMENTS), siblings[0].planes
    builder = kernel.builder
    speculation, same, first_sibling = (
        NanSpeculation(kernel, [(each.monoid, each.axes) for each in siblings]),
        Interner(),
        siblings[0],
    )

    def compute(monoids: Sequence[Monoid], first: Int, here: Int, is_first: Condition) -> None:
        loaded: dict[tuple[object, ...], list[Expr]] = {}
        parts = []
        for reduction, monoid in zip(siblings, monoids, strict=True):
            group, elements = _Group(Lanes(kernel, monoid, count), reduction, first, here, is_first), None
            if not _is_copy(reduction):
                key = (*map(id, same(reduction.element_as(first_sibling))), *monoid.types)
                elements = loaded[key] = loaded.get(key) or group.read()
            parts.append(functools.partial(group.pool, elements, aligned=len(siblings) == 1))
        kernel.one_after_another(parts)

    with kernel.each_item(ceil_div(planes, count), len(siblings) * product(siblings[0].sizes)) as item:
        first = builder.let("first", item * count)
        here = builder.let("planes_here", least(planes - first, count))
        for monoids in speculation.attempts():
            compute([*monoids], first, here, item == kernel.begin)
    return kernel


def _is_worth_transposing(siblings: Sequence[WindowReduction], count: int) -> bool:
    """Compares the cost of pooling row by row with that of transposing. Siblings share the input's transposition."""
    windows = [(r.axes[-1], r.monoid) for r in siblings if not _is_copy(r)]
    sizes, outs = siblings[0].sizes, siblings[0].outs
    overhead = _ROW_COST if len(siblings) == 1 else _SIBLING_ROW_COST
    per_row = sum(overhead + inner_axis.row_cost(axis, monoid, count) for axis, monoid in windows)
    in_rows = per_row * math.prod(outs[:-1]) * count
    return bool(in_rows > _TRANSPOSITION_COST * math.log2(count) * (math.prod(sizes) + len(windows) * math.prod(outs)))


def small_planes(stage: Stage, processor: Processor) -> CpuFunction:
    siblings = reductions_of(stage)
    first, count = siblings[0], processor.vector_bytes // max(lane_bytes(reduction.monoid) for reduction in siblings)
    axes = [axis for reduction in siblings for axis in reduction.axes]
    require(all(axis.is_regular and not axis.is_channels for axis in axes), "the windows do not slide over planes")
    require(all(axis.is_static for axis in axes), "the planes' size is known only at run time")
    require(not first.view, "the planes are not dense")
    require(all(inner_axis.is_deinterleaved(reduction.axes[-1]) for reduction in siblings), "the stride is long")
    require(all(reduction.monoid.commutative for reduction in siblings), "the reducer does not commute")
    largest = max(math.prod(first.sizes), math.prod(first.outs)) * count * first.monoid.state_bytes
    require(
        max(first.sizes[-1], first.outs[-1]) <= _LONGEST_ROW and largest <= processor.l1,
        "the planes are large",
    )
    require(not isinstance(first.planes, int) or first.planes >= count, "there are few planes")
    require(_is_worth_transposing(siblings, count), "transposing would cost more than the rows' passes")
    try:
        return _build(siblings, count, processor)
    except TooLongError:
        raise Declined("one kernel would take too long to build") from None
