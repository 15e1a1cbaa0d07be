"""What both targets' rules for second moments need, once they choose the pivots themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from hidet.ir import dtypes, expr

from ..analysis.reduction import WindowReduction
from ..ir.expressions import Expr, called, rewrite, uses
from ..ir.moments import Moments
from ..ir.stage import require, with_values
from ..nodes import usual


def in_own_precision(reduction: WindowReduction, moments: Moments) -> WindowReduction:
    """Without what only extends its range. A division by the count becomes a product, since many outputs share it."""

    def is_of_count(node: Expr) -> bool:
        return uses([node], moments.left[:1]) and not uses([node], moments.left[1:])

    def narrowed(node: Expr, again: Callable[[Expr], Expr]) -> Expr | None:
        if isinstance(node, expr.Cast) and node.target_type == dtypes.float64:
            return expr.Cast(again(node.expr), moments.precision)
        if called(node) == "maximum" and is_of_count(node):  # unlike the helper, this folds where the count is known
            a, b = map(again, node.args)
            return expr.IfThenElse(expr.LessThan(a, b), b, a)
        if isinstance(node, expr.Div) and is_of_count(node.b):
            return expr.Multiply(again(node.a), expr.Div(expr.convert(1), again(node.b)))
        return None

    results = rewrite(usual(reduction.results), narrowed)
    require(not uses(results, moments.left[moments.parts :]), "a result needs the state at full range")
    plain = reduction.with_parts(range(moments.parts))
    return replace(plain, element=usual(plain.element), stores=with_values(reduction.stores, results))
