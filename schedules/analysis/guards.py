"""Simplifies expressions by removing the guards that the ranges of their indices decide."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from hidet.ir import dtypes, expr

from ..ir.builder import negated
from ..ir.expressions import Expr, Interner, State, reads, rewrite, with_children
from ..ir.integers import flatten
from ..ir.stage import require
from ..nodes import select
from .ranges import Ranges


def literal(node: Expr) -> float | None:
    """The value of a constant, if every cast around it is certain to keep it."""
    if not isinstance(node, expr.Cast):
        return node.value if isinstance(node, expr.Constant) else None
    value, dtype = literal(node.expr), node.target_type
    if value is None or value in (0, 1):
        return value
    if dtype.is_float():
        return value if math.isinf(value) else None
    fits = isinstance(value, int) and dtype.name != "bool" and dtype.min_value.value <= value <= dtype.max_value.value
    return value if fits else None


def are_same(a: Expr, b: Expr) -> bool:
    first, second = Interner()([a, b])
    return first is second or (literal(a) is not None and literal(a) == literal(b))


def decided(roots: Iterable[Expr], ranges: Ranges) -> State:
    def change(node: Expr, simplified: Callable[[Expr], Expr]) -> Expr | None:
        if (outcome := ranges.decide(node)) is not None:
            return expr.convert(outcome)
        if isinstance(node, expr.Cast) and node.target_type == dtypes.boolean:
            inner = simplified(node.expr)
            return expr.convert(bool(inner.value)) if isinstance(inner, expr.Constant) else with_children(node, [inner])
        if isinstance(node, expr.LogicalNot):
            return expr.convert(negated(simplified(node.a)))
        if isinstance(node, expr.LogicalAnd | expr.LogicalOr):
            a, b = simplified(node.a), simplified(node.b)
            for known, other in ((a, b), (b, a)):
                if isinstance(known, expr.Constant):
                    return other if bool(known) == isinstance(node, expr.LogicalAnd) else known
        if isinstance(node, expr.IfThenElse) and (ranges.compares_indices(node.cond) or not reads([node.cond])):
            condition, branches = simplified(node.cond), (node.then_expr, node.else_expr)
            if isinstance(condition, expr.Constant):
                return simplified(branches[not condition])
            a, b = map(simplified, branches)
            return a if are_same(a, b) else select(condition, a, b)
        return None

    return rewrite(roots, change)


def proved_inside(read: Expr, ranges: Ranges) -> Expr:
    """Rewrites the read as one that needs no bounds check, or declines if that cannot be proved."""
    indices = [ranges.polynomial(index) for index in read.indices]
    inside = all(map(ranges.is_within, indices, map(ranges.size, read.base.sizes)))
    require(inside and not read.base.view, "a read beside the window is not provably inside its tensor")
    return read.base.at_checked_offset(flatten(read.indices, read.base.sizes))
