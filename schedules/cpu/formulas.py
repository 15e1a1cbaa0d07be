"""Evaluates a definition's arithmetic along a row, a vector of columns at a time.

What depends on the row alone is computed once for each row, and what is costly and depends on the column
alone once for each tile, in a table. An average's divisor is then one multiplication.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..access import Scalars
from ..analysis.ranges import slope
from ..expressions import Expr, Interner, State, dependencies, index_at, index_var, rewrite, substitute, uses, walk
from ..formula import Evaluator, dtype_of
from ..integers import Int, ceil_div
from ..ir import Builder, Condition, all_of, negated
from ..nodes import counted, window_parts
from ..window import Sliding
from .lanes import Lanes

SLACK_VECTORS = 18  # as far as a strided pass reads past a row's end


@dataclass(frozen=True)
class Range:
    start: Int
    length: Int
    bound: int | None  # on the length, when compiling


def _with_narrow_indices(formulas: State, variables: Sequence[Expr]) -> State:
    """An index that ends as int32 is computed in int32, whose vectors are half as wide."""

    def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
        inner = node.expr if isinstance(node, expr.Cast) and node.target_type == dtypes.int32 else None
        if not isinstance(inner, expr.Add | expr.Sub | expr.Multiply) or slope(inner, index_var("any"), variables) != 0:
            return None
        return type(inner)(*(rewritten(expr.Cast(part, dtypes.int32)) for part in (inner.a, inner.b)))

    return Interner()(rewrite(formulas, change))


def _is_indivisible(node: Expr) -> bool:
    return isinstance(node, expr.TensorElement) or counted(node) is not None


class RowFormulas:
    """`formulas` of the `row` variables, the `column` variable, and `vectors` that the caller supplies."""

    def __init__(
        self, lanes: Lanes, formulas: State, row: Sequence[Expr], column: Expr, vectors: Sequence[Expr], columns: Range
    ) -> None:
        self.lanes, self.builder, self.column, self.columns = lanes, lanes.builder, column, columns
        self.row_variables, self.formulas = row, _with_narrow_indices(formulas, [*row, column])
        made_from = dependencies(self.formulas, [*row, column, *vectors])

        def kind(node: Expr) -> str | None:
            if made_from[node] <= set(row):
                return "constant" if isinstance(node, expr.Constant) else "row"
            if node is column or (
                isinstance(node, expr.Cast) and node.expr is column and node.target_type.is_integer()
            ):
                return "column"
            if columns.bound is not None and made_from[node] == {column} and not self._is_contiguous(node):
                costly = any(
                    isinstance(part, expr.Call | expr.Div | expr.Mod | expr.TensorElement) for part in walk([node])
                )
                return "table" if costly else None
            return "lanes" if _is_indivisible(node) else None

        self._kinds = {node: kind(node) for node in walk(self.formulas, lambda node: kind(node) is None)}
        self._tables: dict[Expr, Expr] = {}

    def _all(self, kind: str) -> list[Expr]:
        return [node for node, own in self._kinds.items() if own == kind]

    def _is_contiguous(self, node: Expr) -> bool:
        return isinstance(node, expr.TensorElement) and slope(node.indices[0], self.column, self.row_variables) == 1

    def _scalar(self, node: Expr, indices: Mapping[Expr, Int]) -> Expr:
        return Scalars(self.builder, indices, {}, may_stray=True)(node)

    def _type(self, node: Expr) -> DataType:
        """As it is kept in memory."""
        dtype = dtype_of(Scalars(Builder(), dict.fromkeys([*self.row_variables, self.column], 0), {})(node))
        return dtypes.int32 if dtype == dtypes.boolean else dtype

    def _is_uniform(self, node: Expr, start: Int, length: Int) -> Condition:
        """Whether it only counts taps, and no window of these columns meets an edge."""
        counts = {part: window_parts(part.args[0]) for part in walk([node]) if counted(part) is not None}
        if uses(substitute([node], dict.fromkeys(counts, 0)), [self.column]):
            return False
        conditions = []
        for axis, output in filter(None, counts.values()):
            is_group = isinstance(output, expr.Div) and output.a is self.column and isinstance(output.b, expr.Constant)
            if not isinstance(axis, Sliding) or not (output is self.column or is_group):
                return False
            first, last = (axis.origin(index_at(output, {self.column: at})) for at in (start, start + length - 1))
            conditions += [first >= 0, last + axis.extent <= axis.size]
        return all_of(*conditions)

    def fill_tables(self, when: Condition) -> None:
        builder, lanes, columns = self.builder, self.lanes, self.columns
        for node in self._all("table"):
            dtype, length = self._type(node), (columns.bound or 0) + SLACK_VECTORS * lanes.count
            table = self._tables[node] = lanes.kernel.allocate("table", dtype, length)
            with builder.when(when):
                was_uniform, usual = (
                    builder.var("was_uniform", dtypes.boolean, expr.convert(False)),
                    builder.var("usual", dtype),
                )
                with builder.loop("vector", ceil_div(columns.length, lanes.count) + 1) as vector:
                    at = builder.let("at", vector * lanes.count)
                    is_uniform = self._is_uniform(node, columns.start + at, lanes.count)
                    with builder.when(all_of(is_uniform, negated(was_uniform))):
                        builder.assign(usual, self._scalar(node, {self.column: columns.start + at}))
                        builder.assign(was_uniform, expr.convert(True))
                    with builder.when(is_uniform):
                        builder.do("store", table + at, lanes.evaluator().cast(usual, dtype))
                    with builder.when(negated(is_uniform)), builder.loop("lane", lanes.count, unroll=1) as lane:
                        builder.assign(table[at + lane], self._scalar(node, {self.column: columns.start + at + lane}))

    def row(self, coords: Sequence[Int]) -> Callable[[Int, bool, Mapping[Expr, Expr], Sequence[DataType]], State]:
        """A function of a column, whether a read there may overrun its tensor, the vectors, and the results' types."""
        lanes, indices = self.lanes, dict(zip(self.row_variables, coords, strict=True))
        scalars = Scalars(self.builder, indices, {}, may_stray=True)
        known = {node: scalars(node) for node in self._all("row")}

        def varying(node: Expr, column: Int, may_overrun: bool) -> Expr:
            if self._is_contiguous(node):
                return lanes.load_tensor(
                    node.base, index_at(node.indices[0], indices | {self.column: column}), may_overrun
                )
            return lanes.lane_by_lane(
                [self._type(node)],
                lanes.count,
                lambda lane: [self._scalar(node, indices | {self.column: column + lane})],
            )[0]

        def at(column: Int, may_overrun: bool, vectors: Mapping[Expr, Expr], types: Sequence[DataType]) -> State:
            values = known | dict(vectors) | {node: varying(node, column, may_overrun) for node in self._all("lanes")}
            for node in self._all("column"):
                values[node] = lanes.counting_from(column, node.type if node is self.column else node.target_type)
            for node, table in self._tables.items():
                values[node] = lanes.load(table, column - self.columns.start)
            return Evaluator(self.builder, lanes.count, values).results(self.formulas, types)

        return at
