"""Loads a reduction's elements, and stores its results, one vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hidet.ir import expr

from ...analysis.ranges import slope
from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, choose, is_half, value_type
from ...ir.evaluator import FLOAT_FUNCTIONS
from ...ir.expressions import Expr, State, call, called, dependencies, index_at
from ...ir.integers import Int, flatten, is_exactly
from ...ir.stage import Tensor
from ...ir.views import ViewAxis, is_stored, offset_in
from ...shared.access import store
from .lanes import Lanes, Row, lane_bytes
from .row_formulas import Range, RowFormulas

_SLOW_ELEMENT = 5  # a division or a math function takes about as long as this many loads
_WRITE_AHEAD_BYTES = 2048  # a store waits for its cache line, and the hardware prefetches less far for stores
ANY_COLUMNS = Range(0, None, None)


def element_cost(reduction: WindowReduction) -> int:
    """The cost of one element, counted in loads. A costly element is worth keeping in scratch."""
    made_from = dependencies(reduction.element, reduction.sources)
    steps = [node for node, own in made_from.items() if own and not isinstance(node, expr.Var | expr.Cast)]
    if any(isinstance(node, expr.Div) or called(node) in FLOAT_FUNCTIONS for node in steps):
        return _SLOW_ELEMENT
    return 1 + (bool(steps) or reduction.element_bytes < lane_bytes(reduction.monoid))


class Reader:
    """Loads elements. `new_columns` is true if the tables in scratch must be filled for these `columns`."""

    def __init__(
        self, lanes: Lanes, reduction: WindowReduction, columns: Range = ANY_COLUMNS, new_columns: Condition = False
    ) -> None:
        self.lanes, self.reduction = lanes, reduction
        *row, column = reduction.plane, *reduction.taps
        self._formulas = RowFormulas(lanes, reduction.element, row, column, list(reduction.sources), columns)
        self._formulas.fill_tables(new_columns)

    def _loader(
        self, tensor: Tensor, coords: Sequence[Int], ahead: Int, is_interior: bool
    ) -> Callable[[Int, bool], Expr]:
        lanes, builder, sizes = self.lanes, self.lanes.builder, self.reduction.sizes
        *outer, last = tensor.view or [ViewAxis(sizes[-1], 1)]
        offset = builder.let("input", offset_in(outer, coords) if outer else flatten([*coords, 0], [1, *sizes]))
        is_real = is_stored(outer, coords)
        if is_interior and is_real is True:
            offset, last = offset - last.begin, replace(last, mode="")
        if is_real is not True and last.mode in ("", "constant"):  # a row of the border is one that stores nothing
            last = replace(last, size=builder.let("stored", choose(is_real, last.size, 0)), mode="constant")
            is_real = True

        def load(column: Int, may_overrun: bool) -> Expr:
            if not is_exactly(ahead, 0):
                builder.do("prefetch", tensor.pointer + (offset + column), ahead * tensor.dtype.nbytes)
            if not last.mode:
                return lanes.load_tensor(tensor, offset + column, may_overrun)
            row = tensor.pointer + offset, column - last.begin, last.size, sizes[-1] - last.begin, tensor.fill
            loaded = call(f"load_bordered<{lanes.count}, {last.template_arguments}>", *row)
            if is_real is not True:
                loaded = choose(
                    is_real, loaded, lanes.evaluator().results([expr.convert(tensor.fill)], [tensor.dtype])[0]
                )
            return builder.var("x", value_type(tensor.dtype, lanes.count), loaded)

        return load

    def row(self, coords: Sequence[Int], ahead: Int = 0, is_interior: bool = False) -> Row:
        """A reader for one row, which prefetches `ahead` elements further on.

        If it `is_interior`, it is asked only for vectors that are wholly stored, and skips the test for a border.
        """
        loaders = {
            name: self._loader(tensor, coords, ahead, is_interior) for name, tensor in self.reduction.sources.items()
        }
        element = self._formulas.row(coords)

        def read(column: Int, may_overrun: bool) -> State:
            loaded = {name: load(column, may_overrun) for name, load in loaders.items()}
            # The caller's `may_overrun` is about the sources only, so any other tensor is always read with a check.
            return element(column, True, loaded, self.lanes.monoid.types)

        return read


def _unrounded(result: Expr, tensor: Tensor) -> Expr:
    """Drops a last cast to half precision, since the store rounds anyway."""
    while isinstance(result, expr.Cast) and is_half(tensor.dtype) and result.target_type == tensor.dtype:
        result = result.expr
    return result


class Writer:
    """Stores results. The lanes run along the last axis or, with `across_planes`, along the planes."""

    def __init__(
        self,
        lanes: Lanes,
        reduction: WindowReduction,
        columns: Range = ANY_COLUMNS,
        new_columns: Condition = False,
        across_planes: bool = False,
        ahead: Int | None = None,
    ) -> None:
        """`ahead` is how many elements further on to prefetch, if the writes do not simply go on along the row."""
        self.lanes, self.reduction, self.ahead = lanes, reduction, ahead
        variables = [reduction.plane, *reduction.coords]
        self._column = variables.pop(0 if across_planes else -1)
        self._row, self._total = variables, reduction.monoid.left
        results = tuple(map(_unrounded, reduction.results, (stored.tensor for stored in reduction.stores)))
        self._formulas = RowFormulas(lanes, results, variables, self._column, self._total, columns)
        self._formulas.fill_tables(new_columns)

    def row(self, coords: Sequence[Int]) -> Callable[[Int, State, Int | None], None]:
        """A writer for one row. It takes a column, the totals there, and how many lanes to store, or None for all."""
        lanes, builder, stores = self.lanes, self.lanes.builder, self.reduction.stores
        results, indices = self._formulas.row(coords), dict(zip(self._row, coords, strict=True))
        bases = [builder.let("output", index_at(stored.offset, indices | {self._column: 0})) for stored in stores]

        def write(column: Int, totals: State, left: Int | None) -> None:
            total = dict(zip(self._total, totals, strict=True))
            values = results(column, left is not None, total, [stored.tensor.dtype for stored in stores])
            for stored, base, value in zip(stores, bases, values, strict=True):
                if slope(stored.offset, self._column, self._row) == 1:
                    if left is None:
                        builder.do(
                            "prefetch",
                            stored.tensor.pointer + (base + column),
                            self.ahead * stored.tensor.dtype.nbytes if self.ahead is not None else _WRITE_AHEAD_BYTES,
                        )
                    lanes.store_state([stored.tensor.pointer], base + column, (value,), left)
                    continue
                with builder.loop("lane", lanes.count if left is None else left) as lane:
                    at = index_at(stored.offset, indices | {self._column: column + lane})
                    store(builder, stored.tensor.pointer, at, call("lane_at", value, lane))

        return write

    def write_row(self, coords: Sequence[Int], totals: Row, start: Int, length: Int, overruns: bool = False) -> None:
        write = self.row(coords)

        def vector(offset: Int, left: Int | None) -> None:
            column = self.lanes.builder.let("column", start + offset)
            write(column, totals(column, left is not None), left)

        self.lanes.each_vector(length, vector, overruns)
