"""Normalises a reduction's loops, however they were written, to one tap variable for each dimension that it covers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hidet.ir import expr

from ..ir.expressions import Expr, State, called, index_var, substitute, walk
from ..ir.integers import Int
from ..ir.monoid import Monoid
from ..nodes import between_parts, select, window_parts
from .guards import literal
from .ranges import Ranges


def axis_size(extent: Int) -> Int:
    """How many positions a reduction's variable may take, over all outputs."""
    if parts := window_parts(extent):
        return parts[0].size
    return bounds.size if (bounds := between_parts(extent)) else extent


def with_taps(ranges: Ranges, extents: Mapping[Expr, Int]) -> Ranges:
    """Adds the ranges of these tap variables. A window's variable ranges over the positions of its axis."""
    return ranges.counting(list(extents), [*map(axis_size, extents.values())])


@dataclass(frozen=True)
class Domain:
    monoid: Monoid
    extents: dict[Expr, Int]
    state: State
    guides: State = ()  # a reduction that reads nothing, such as a count, takes its geometry from these reads

    def _with_tap_as(self, tap: Expr, value: Int, new: Mapping[Expr, Int]) -> Domain:
        items = [item for old in self.extents.items() for item in (new.items() if old[0] is tap else [old])]
        extents = {variable: substitute([extent], {tap: value})[0] for variable, extent in items}
        return Domain(self.monoid, extents, *(substitute(part, {tap: value}) for part in (self.state, self.guides)))

    def untangled(self, outer: Ranges) -> Domain:
        """Drops variables that take only one value, and splits a variable `r` that is used as `r // k` and `r % k`."""
        ranges = with_taps(outer, self.extents)
        indices = [index for index in map(ranges.polynomial, walk([*self.state, *self.guides])) if index is not None]
        quotients = [atom.parts for index in indices for atom in index.nested() if atom.kind == "quotient"]
        for tap, extent in self.extents.items():
            count = None if (size := ranges.polynomial(extent)) is None else size.number
            if count == 1:
                return self._with_tap_as(tap, 0, {}).untangled(outer)
            for dividend, divisor in quotients:
                if count and dividend == ranges.size(tap) and (run := divisor.number or 0) > 1 and count % run == 0:
                    slow, fast = index_var("tap"), index_var("tap")
                    return self._with_tap_as(tap, slow * run + fast, {slow: count // run, fast: run}).untangled(outer)
        return self


def _unnested(value: Expr, monoid: Monoid) -> tuple[dict[Expr, Int], Expr]:
    """Flattens directly nested reductions by the same monoid. Returns their taps, and the innermost element."""
    inner = value
    while isinstance(inner, expr.Cast) and inner.target_type == monoid.types[0]:
        inner = inner.expr
    if called(inner) == "component" and (fold := inner.args[0]).reduce_operation is monoid:
        extents, element = _unnested(fold.value.args[0], monoid)
        return dict(zip(fold.axes, fold.shape, strict=True)) | extents, element
    if isinstance(inner, expr.IfThenElse) and literal(inner.else_expr) == monoid.identity[0].value:
        extents, element = _unnested(inner.then_expr, monoid)
        if extents:
            return extents, select(inner.cond, element, inner.else_expr)
    return {}, value


def domain_of(fold: Expr) -> Domain:
    monoid, extents, state = fold.reduce_operation, dict(zip(fold.axes, fold.shape, strict=True)), fold.value.args
    if len(state) > 1:
        return Domain(monoid, extents, tuple(state))
    inner, element = _unnested(state[0], monoid)
    return Domain(monoid, extents | inner, (element,))
