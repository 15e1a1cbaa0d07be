"""Loads a reduction's elements, and stores its results, one vector at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hidet.ir import expr

from ...analysis.ranges import slope
from ...analysis.reduction import WindowReduction
from ...ir.builder import Builder, carrier, choose, is_half, value_type
from ...ir.evaluator import FLOAT_FUNCTIONS
from ...ir.expressions import Expr, State, call, called, dependencies, index_at
from ...ir.integers import Int, is_exactly, least
from ...ir.stage import Tensor
from ...ir.views import is_stored, offset_in
from ...shared.access import load_element, store
from .lanes import Lanes, Row, RowWriter, lane_bytes
from .row_formulas import Formulas, RowFormulas

_SLOW_ELEMENT = 5  # a division or a math function takes about as long as this many loads
_WRITE_AHEAD_BYTES = 2048  # a store waits for its cache line, and the hardware prefetches less far for stores


def element_cost(reduction: WindowReduction) -> int:
    """The cost of one element, counted in loads. A costly element is worth keeping in scratch."""
    made_from = dependencies(reduction.element, reduction.sources)
    steps = [node for node, variables in made_from.items() if variables and not isinstance(node, expr.Var | expr.Cast)]
    if any(isinstance(node, expr.Div) or called(node) in FLOAT_FUNCTIONS for node in steps):
        return _SLOW_ELEMENT
    return 1 + (bool(steps) or reduction.element_bytes < lane_bytes(reduction.monoid))


def element_formulas(reduction: WindowReduction) -> Formulas:
    *row, column = reduction.plane, *reduction.taps
    return Formulas(reduction.element, reduction.element_types, row, column, list(reduction.sources))


def result_formulas(reduction: WindowReduction, lanes_along: int = -1) -> Formulas:
    """A last cast to half precision is dropped, since the store rounds anyway."""
    row, types, values = [reduction.plane, *reduction.coords], [store.tensor.dtype for store in reduction.stores], []
    for value, dtype in zip(reduction.results, types, strict=True):
        while isinstance(value, expr.Cast) and is_half(dtype) and value.target_type == dtype:
            value = value.expr
        values.append(value)
    column = row.pop(lanes_along)
    return Formulas(tuple(values), types, row, column, reduction.monoid.left)


def loaded_elements(builder: Builder, reduction: WindowReduction, place: Sequence[Int]) -> list[Expr]:
    sizes = [reduction.planes, *reduction.sizes]
    return [load_element(builder, each.viewed(sizes, reduction.view), place) for each in reduction.sources.values()]


def loaded_row(
    lanes: Lanes, reduction: WindowReduction, coords: Sequence[Int], ahead: Int = 0, is_interior: bool = False
) -> Row:
    """Gives a vector from each source, and prefetches `ahead` elements further on.

    If it `is_interior`, it is asked only for vectors that are wholly stored, and skips the test for a border.
    """
    builder, (*outer, last) = lanes.builder, reduction.stored_view
    if last.is_gathered:  # the tile loop copies such rows by shuffles instead
        return lambda column, _: lanes.lane_by_lane(
            [carrier(tensor.dtype) for tensor in reduction.sources.values()],
            lanes.count,
            lambda lane: loaded_elements(builder, reduction, [*coords, least(column + lane, reduction.sizes[-1] - 1)]),
        )
    offset, is_real = builder.let("input", offset_in(outer, coords)), is_stored(outer, coords)
    if is_interior and is_real is True:
        offset, last = offset - last.begin, replace(last, mode="")
    if is_real is not True and last.mode in ("", "constant"):  # a row of the border is one that stores nothing
        last = replace(last, size=builder.let("stored", choose(is_real, last.size, 0)), mode="constant")
        is_real = True

    def load(tensor: Tensor, column: Int, may_overrun: bool) -> Expr:
        if not is_exactly(ahead, 0):
            builder.do("prefetch", tensor.pointer + (offset + column), ahead * tensor.dtype.nbytes)
        if not last.mode:
            return lanes.load_tensor(tensor, offset + column, may_overrun)
        row = tensor.pointer + offset, column - last.begin, last.size, reduction.sizes[-1] - last.begin, tensor.fill
        loaded = call(f"load_bordered<{lanes.count}, {last.template_arguments}>", *row)
        if is_real is not True:
            loaded = choose(is_real, loaded, *lanes.evaluator().results([expr.convert(tensor.fill)], [tensor.dtype]))
        return builder.var("x", value_type(tensor.dtype, lanes.count), loaded)

    return lambda column, may_overrun: tuple(load(each, column, may_overrun) for each in reduction.sources.values())


def stored_row(
    lanes: Lanes, reduction: WindowReduction, coords: Sequence[Int], lanes_along: int = -1, ahead: Int | None = None
) -> RowWriter:
    """`ahead` is how many elements further on to prefetch, if the writes do not simply go on along the row."""
    builder, row = lanes.builder, [reduction.plane, *reduction.coords]
    along = row.pop(lanes_along)
    indices = dict(zip(row, coords, strict=True))
    bases = [builder.let("output", index_at(stored.offset, indices | {along: 0})) for stored in reduction.stores]

    def write(column: Int, values: State, left: Int | None) -> None:
        for stored, base, value in zip(reduction.stores, bases, values, strict=True):
            output, size = stored.tensor.pointer, stored.tensor.dtype.nbytes
            if slope(stored.offset, along, row) == 1:
                if left is None:
                    builder.do(
                        "prefetch", output + (base + column), _WRITE_AHEAD_BYTES if ahead is None else ahead * size
                    )
                lanes.store_state([output], base + column, (value,), left)
                continue
            with builder.loop("lane", lanes.count if left is None else left) as lane:
                at = index_at(stored.offset, indices | {along: column + lane})
                store(builder, output, at, call("lane_at", value, lane))

    return write


class Reader(RowFormulas):
    """For a rule with a loop of its own: loads rows, and computes their elements."""

    def __init__(self, lanes: Lanes, reduction: WindowReduction, *columns: Any) -> None:
        super().__init__(lanes, element_formulas(reduction), *columns)
        self._reduction = reduction

    def row(self, coords: Sequence[Int], ahead: Int = 0) -> Row:
        return self.reader(coords, loaded_row(self.lanes, self._reduction, coords, ahead))


class Writer(RowFormulas):
    """Likewise, computes results from totals and stores them. The lanes may run along the planes, which are 0."""

    def __init__(self, lanes: Lanes, reduction: WindowReduction, *columns: Any, lanes_along: int = -1) -> None:
        super().__init__(lanes, result_formulas(reduction, lanes_along), *columns)
        self._reduction, self._along = reduction, lanes_along

    def write_row(self, coords: Sequence[Int], totals: Row, start: Int, length: Int) -> None:
        write = self.writer(coords, stored_row(self.lanes, self._reduction, coords, self._along))
        self.lanes.copy_row(totals, write, start, length)
