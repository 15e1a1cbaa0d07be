"""Evaluates a definition's arithmetic along a row, one vector of columns at a time.

Subexpressions that depend only on the row are computed once for each row. Costly ones that depend only on the column go
into a table, once for each tile. An average's divisor then costs one multiplication.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.ranges import slope
from ...ir.builder import Builder, Condition, all_of, negated, value_type
from ...ir.evaluator import Evaluator, dtype_of
from ...ir.expressions import Expr, Interner, State, dependencies, index_at, index_var, rewrite, substitute, uses, walk
from ...ir.integers import Int, ceil_div
from ...nodes import counted, window_parts
from ...shared.access import Scalars
from .lanes import Lanes, Row, RowWriter

SLACK_VECTORS = 18  # how far a strided pass may read past the end of a row
_LONG_ROW = 2048  # a work item holds one row this long, so a table for it would be read only once
_NARROWEST_COUNTING_LANE = 8  # in bytes; with narrower lanes, a vector of int64 indices would not fit a register
_COSTLY = expr.Call | expr.Div | expr.Mod | expr.TensorElement


@dataclass(frozen=True)
class Range:
    start: Int
    length: Int
    bound: int | None  # a compile-time bound on the length


ANY_COLUMNS = Range(0, None, None)


class Formulas(NamedTuple):
    """`values` of these `types`, in terms of the `row` variables, the `column` variable, and the vectors `inputs`."""

    values: State
    types: Sequence[DataType]
    row: Sequence[Expr]
    column: Expr
    inputs: Sequence[Expr]


def _with_narrow_indices(formulas: State, variables: Sequence[Expr]) -> State:
    """Computes in int32 any index that is cast to int32 in the end, since those vectors are half as wide."""

    def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
        inner = node.expr if isinstance(node, expr.Cast) and node.target_type == dtypes.int32 else None
        if not isinstance(inner, expr.Add | expr.Sub | expr.Multiply) or slope(inner, index_var("any"), variables) != 0:
            return None
        return type(inner)(*(rewritten(expr.Cast(part, dtypes.int32)) for part in (inner.a, inner.b)))

    return Interner()(rewrite(formulas, change))


def _is_indivisible(node: Expr) -> bool:
    return isinstance(node, expr.TensorElement) or counted(node) is not None


def _counts(node: Expr) -> dict[Expr, Any]:
    """Maps each tap count in the expression to its axis and its output."""
    return {part: window_parts(part.args[0]) for part in walk([node]) if counted(part) is not None}


class RowFormulas:
    """`new_columns` is true if the tables in scratch must be filled for these `columns`."""

    def __init__(
        self, lanes: Lanes, formulas: Formulas, columns: Range = ANY_COLUMNS, new_columns: Condition = False
    ) -> None:
        values, self._types, row, column, self._inputs = formulas
        self.lanes, self.builder, self.column, self.columns = lanes, lanes.builder, column, columns
        self.row_variables, self.formulas = row, _with_narrow_indices(values, [*row, column])
        made_from = dependencies(self.formulas, [*row, column, *self._inputs])
        is_read_once = columns.bound is None or (len(row) == 1 and columns.bound >= _LONG_ROW)

        def kind(node: Expr) -> str | None:
            if made_from[node] <= set(row):
                return "constant" if isinstance(node, expr.Constant) else "row"
            if node is column or (
                isinstance(node, expr.Cast) and node.expr is column and node.target_type.is_integer()
            ):
                return "column"
            if made_from[node] == {column} and not self._is_contiguous(node):
                costly = any(isinstance(part, _COSTLY) for part in walk([node]))
                if costly and is_read_once and self._is_uniform(node, column, 1) is not False:
                    return "edges"
                if columns.bound is not None:
                    return "table" if costly else None
            return "lanes" if _is_indivisible(node) else None

        self._kinds = {node: kind(node) for node in walk(self.formulas, lambda node: kind(node) is None)}
        self._tables: dict[Expr, Expr] = {}
        self._fill_tables(new_columns)

    def _all(self, kind: str) -> list[Expr]:
        return [node for node, node_kind in self._kinds.items() if node_kind == kind]

    def _is_contiguous(self, node: Expr) -> bool:
        return isinstance(node, expr.TensorElement) and slope(node.indices[0], self.column, self.row_variables) == 1

    def _scalar(self, node: Expr, indices: Mapping[Expr, Int]) -> Expr:
        return Scalars(self.builder, indices, {}, may_stray=True)(node)

    def _type(self, node: Expr) -> DataType:
        """The type in which the node's value is stored in a table."""
        dtype = dtype_of(Scalars(Builder(), dict.fromkeys([*self.row_variables, self.column], 0), {})(node))
        return dtypes.int32 if dtype == dtypes.boolean else dtype

    def _is_uniform(self, node: Expr, start: Int, length: Int) -> Condition:
        """Whether the node is the same in all these columns: it only counts taps, and no window here meets an edge."""
        counts = _counts(node)
        if uses(substitute([node], dict.fromkeys(counts, 0)), [self.column]):
            return False
        conditions = []
        for axis, output in counts.values():
            is_group = isinstance(output, expr.Div) and output.a is self.column and isinstance(output.b, expr.Constant)
            if axis.full_taps is None or not (output is self.column or is_group):
                return False
            first, last = (axis.origin(index_at(output, {self.column: at})) for at in (start, start + length - 1))
            conditions += [first >= 0, last + axis.span(1) <= axis.size]
        return all_of(*conditions)

    def _lane_by_lane(self, node: Expr, indices: Mapping[Expr, Int], start: Int) -> Expr:
        def scalars(lane: Int) -> list[Expr]:
            return [self._scalar(node, {**indices, self.column: start + lane})]

        return self.lanes.lane_by_lane([self._type(node)], self.lanes.count, scalars)[0]

    def _of_columns(self, node: Expr, start: Int) -> Expr:
        builder, lanes, dtype = self.builder, self.lanes, self._type(node)
        value, is_uniform = (
            builder.var("value", value_type(dtype, lanes.count)),
            self._is_uniform(node, start, lanes.count),
        )
        if is_uniform is not False:
            (whole,) = substitute(
                [node],
                {
                    part: expr.Cast(expr.convert(axis.full_taps), dtypes.int64)
                    for part, (axis, _) in _counts(node).items()
                },
            )
            with builder.when(is_uniform):
                builder.assign(value, lanes.evaluator().cast(self._scalar(whole, {}), dtype))
        with builder.when(negated(is_uniform)):
            if is_uniform is False or lanes.width < _NARROWEST_COUNTING_LANE:
                builder.assign(value, self._lane_by_lane(node, {}, start))
            else:
                formula = substitute([node], {part: expr.convert(counted(part)) for part in _counts(node)})
                columns = {self.column: lanes.counting_from(start, self.column.type)}
                builder.assign(value, *Evaluator(builder, lanes.count, columns).results(formula, [dtype]))
        return value

    def _fill_tables(self, when: Condition) -> None:
        builder, lanes, columns = self.builder, self.lanes, self.columns
        for node in self._all("table"):
            dtype, length = self._type(node), (columns.bound or 0) + SLACK_VECTORS * lanes.count
            table = self._tables[node] = lanes.kernel.allocate("table", dtype, length)
            with builder.when(when), builder.loop("vector", ceil_div(columns.length, lanes.count) + 1) as vector:
                at = builder.let("at", vector * lanes.count)
                builder.do("store", table + at, self._of_columns(node, columns.start + at))

    def reader(self, coords: Sequence[Int], inputs: Row) -> Row:
        """The caller's `may_overrun` is about the inputs only, so any other tensor is always read with a check."""
        values = self._in_row(coords)
        return lambda column, may_overrun: values(column, True, inputs(column, may_overrun))

    def writer(self, coords: Sequence[Int], write: RowWriter) -> RowWriter:
        values = self._in_row(coords)
        return lambda column, inputs, left: write(column, values(column, left is not None, inputs), left)

    def _in_row(self, coords: Sequence[Int]) -> Callable[[Int, bool, State], State]:
        lanes, indices = self.lanes, dict(zip(self.row_variables, coords, strict=True))
        scalars = Scalars(self.builder, indices, {}, may_stray=True)
        known = {node: scalars(node) for node in self._all("row")}

        def varying(node: Expr, column: Int, may_overrun: bool) -> Expr:
            if self._is_contiguous(node):
                return lanes.load_tensor(
                    node.base, index_at(node.indices[0], indices | {self.column: column}), may_overrun
                )
            return self._lane_by_lane(node, indices, column)

        def at(column: Int, may_overrun: bool, inputs: State) -> State:
            values = known | dict(zip(self._inputs, inputs, strict=True))
            values |= {node: varying(node, column, may_overrun) for node in self._all("lanes")}
            values |= {node: self._of_columns(node, column) for node in self._all("edges")}
            for node in self._all("column"):
                values[node] = lanes.counting_from(column, node.type if node is self.column else node.target_type)
            for node, table in self._tables.items():
                values[node] = lanes.load(table, column - self.columns.start)
            return Evaluator(self.builder, lanes.count, values).results(self.formulas, self._types)

        return at
