"""Gives a `Bounded` axis the reads of its arrays, so that the definitions can treat it like any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hidet.ir import expr
from hidet.ir.compute import tensor_input

from graph_ops._schedules.nodes import (
    Expr,
    Monoid,
    State,
    all_of,
    between,
    bisection,
    cast,
    checked,
    fold,
    grid,
    index_var,
    points_to,
    select,
    with_unguarded_reads,
    within,
)
from graph_ops._schedules.window import Axis, Int, least, most
from graph_ops.definitions.bounds import Bounded

_BAD_OFFSET = "offsets is wrong at position {index}: it must not decrease, and must lie from 0 to {size}"
_BAD_ID = "ids is out of range at position {index}: each must be at least 0, and below the count {size}"
_ROWS_PER_GUESS = 16


def _read(tensor: Expr, index: Int) -> Expr:
    return cast(tensor[expr.convert(index)], "int64")


def _kept(length: Int, value: Callable[[Expr], Expr]) -> Expr:
    at = index_var("at")
    return grid("bounds", [length], [at], value(at), "int32", is_kept=True)


def _at_most(rising: Callable[[Expr], Int], count: Int, rows: Int) -> Expr:
    """For each row, how many of `count` rising values are at most its number. A coarse search narrows the fine one."""
    guesses = _kept(
        rows // _ROWS_PER_GUESS + 2, lambda n: bisection(0, count, count, lambda at: rising(at) <= n * _ROWS_PER_GUESS)
    )

    def counted(row: Expr) -> Expr:
        low, high = (_read(guesses, row // _ROWS_PER_GUESS + side) for side in (0, 1))
        return low + bisection(low, high, count, lambda at: rising(at) <= row)

    return _kept(rows, counted)


@dataclass(frozen=True, eq=False)
class Ranged(Bounded):
    """`arrays` are the tensors of its bounds. A transpose also has the grids that it `found` from them."""

    arrays: tuple[Expr, ...] = ()
    found: tuple[Expr, ...] = ()
    only_tap: str = ""  # if given, only that tap of a segment is read

    @staticmethod
    def of(axis: Bounded, arrays: Sequence[Expr]) -> Axis:
        rows, outputs = (axis.out, axis.size) if axis.is_transposed else (axis.size, axis.out)
        forward = Ranged(rows, outputs, axis.bounds, False, tuple(arrays))
        return forward.transposed() if axis.is_transposed else forward

    def transposed(self) -> Ranged:
        kind, (rows, outputs), found = self.bounds.kind, self.sizes(), list[Expr]()
        if kind == "spans":
            found.append(_at_most(lambda at: self.ends(at)[1], outputs, rows))
        if kind in ("offsets", "spans", "trailing"):
            found.append(_at_most(lambda at: self.ends(at)[0], outputs + int(kind == "offsets"), rows))
        return replace(self, size=outputs, out=rows, is_transposed=True, found=tuple(found))

    def ends(self, index: Int) -> tuple[Int, Int]:
        """A window's first position and its stop. With sorted ids, those are places in their order."""
        kind, arrays = self.bounds.kind, self.found if self.is_transposed else self.arrays
        if kind in ("offsets", "sorted_ids"):
            offsets = self.arrays[2 * (kind == "sorted_ids")]
            return _read(offsets, index), _read(offsets, index + 1)
        if kind == "spans":
            return _read(arrays[0], index), _read(arrays[1], index)
        if kind == "trailing":
            return (index, _read(arrays[0], index)) if self.is_transposed else (_read(arrays[0], index), index + 1)
        return (0, index + 1) if (kind == "so_far") != self.is_transposed else (index, self.size)

    def reach(self, index: Int) -> tuple[Int, Int]:
        first, stop = (0, self.size) if self.bounds.kind == "ids" else self.ends(index)
        return first, stop - first

    def row_at(self, place: Expr) -> Expr:
        return _read(self.arrays[1], place) if self.bounds.kind == "sorted_ids" else place

    def place_of(self, row: Expr, output: Int) -> Expr:
        """Undoes `row_at`, for a row of this output. The order is stable, so rows rise within each id."""
        if self.bounds.kind != "sorted_ids":
            return row
        first, stop = self.ends(output)
        return first + bisection(first, stop, self.size, lambda place: self.row_at(place) < row)

    def owner(self, row: Int) -> tuple[Expr, Expr]:
        """For the transpose of disjoint windows: whether any holds this row, and which one, or else any."""
        output = _read(self.found[0], row) - 1 if self.found else _read(self.arrays[0], row)
        return within(output, self.size), least(most(output, 0), self.size - 1)

    @property
    def runs_backwards(self) -> bool:
        return self.bounds.is_reversed != self.is_transposed

    def decay_at(self, row: Expr) -> Expr:
        return self.arrays[-1][expr.convert(0) if self.bounds.decay == "constant" else row + int(self.runs_backwards)]

    def _checked_ends(self, output: Expr) -> tuple[Expr, Expr]:
        (first, stop), size, outputs = self.ends(output), self.size, self.out
        if self.bounds.kind == "offsets":
            return (
                checked(first, within(first, size + 1), output, size, _BAD_OFFSET),
                checked(stop, all_of(first <= stop, stop <= size), output + 1, size, _BAD_OFFSET),
            )
        # Ids out of range are sorted before the first window, or after the last.
        return (
            checked(first, expr.LogicalOr(output > 0, first <= 0), self.row_at(expr.convert(0)), outputs, _BAD_ID),
            checked(stop, expr.LogicalOr(output + 1 < outputs, size <= stop), self.row_at(size - 1), outputs, _BAD_ID),
        )

    def fold(self, monoid: Monoid, output: Expr, element: Callable[[Expr], Sequence[Expr]], name: str) -> State:
        """Combines `element(position)` over an output's window."""
        tap = index_var("tap")

        def if_any(condition: Expr, state: Sequence[Expr]) -> State:
            return tuple(
                select(condition, cast(x, none.type), none) for x, none in zip(state, monoid.identity, strict=True)
            )

        if not self.bounds.are_disjoint:
            return fold(monoid, {tap: between(*self.ends(output), self.size, "rising")}, element(tap), name)
        if self.is_transposed:
            has_owner, owner = self.owner(output)
            has_owner, *state = with_unguarded_reads([has_owner, *element(owner)])
            return if_any(has_owner, state)
        if self.bounds.kind == "ids":
            label = _read(self.arrays[0], tap)
            is_ours = points_to(checked(label, within(label, self.out), tap, self.out, _BAD_ID), output)
            return fold(monoid, {tap: between(0, self.size, self.size)}, if_any(is_ours, element(tap)), name)
        first, stop = self._checked_ends(output)
        ends = {"first": (first, least(first + 1, stop)), "last": (most(first, stop - 1), stop)}.get(
            self.only_tap, (first, stop)
        )
        return fold(monoid, {tap: between(*ends, self.size, "disjoint")}, element(self.row_at(tap)), name)


def with_arrays(*groups: Sequence[Axis]) -> tuple[list[Expr], list[tuple[Axis, ...]]]:
    """The input tensors of the one `Bounded` axis among these, if there is any, and the same axes with their reads."""
    axis = next((axis for axes in groups for axis in axes if isinstance(axis, Bounded)), None)
    shapes = axis.bounds.shapes(*axis.sizes()[:: -1 if axis.is_transposed else 1]) if axis else []
    arrays = [tensor_input("bounds", *form) for form in zip(axis.bounds.dtypes if axis else (), shapes, strict=True)]
    return arrays, [tuple(Ranged.of(a, arrays) if isinstance(a, Bounded) else a for a in axes) for axes in groups]
