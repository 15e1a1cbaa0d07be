"""Hoists arithmetic on run-time sizes to the host, since it is the same in every thread.

The host also computes the reciprocal of each such divisor, because a GPU takes twenty instructions to divide and three
to multiply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hidet.ir import dtypes, expr, stmt
from hidet.ir.type import DataType

from ...ir.builder import EXPRESSION_FIELDS, statements_in
from ...ir.expressions import Expr, Interner, call, called, children, rewrite, uses, with_children

_ARITHMETIC = (expr.Add, expr.Sub, expr.Multiply, expr.Div, expr.Mod, expr.Neg)
_CONDITIONS = (
    expr.LessThan,
    expr.LessEqual,
    expr.Equal,
    expr.NotEqual,
    expr.LogicalAnd,
    expr.LogicalOr,
    expr.LogicalNot,
)
_PROMOTIONS = ("int32", "uint32", "int64", "uint64")  # C promotes two operands to the later of their types


class Hoisting:
    """Rewrites a body in place. `arguments` are the integers that it then takes, as formulas of the sizes."""

    def __init__(self, body: Any, sizes: Sequence[Expr]) -> None:
        self._formulas: dict[Expr, Expr | None] = {size: size for size in sizes}
        self._types: dict[Expr, DataType | None] = {}
        self._sizes, self._interned, self._parameters = set(sizes), Interner(), dict[Expr, Expr]()
        statements = list(statements_in(body))
        assigned = {statement.var for statement in statements if isinstance(statement, stmt.AssignStmt)}
        for statement in statements:
            if isinstance(statement, stmt.DeclareStmt) and statement.init is not None and statement.var not in assigned:
                self._formulas[statement.var] = self._formula(statement.init) if self._type(statement.var) else None
            for field in EXPRESSION_FIELDS:
                if getattr(statement, field, None) is not None:
                    setattr(statement, field, rewrite([getattr(statement, field)], self._hoisted)[0])
            if isinstance(statement, stmt.BufferStoreStmt):
                statement.indices = rewrite(statement.indices, self._hoisted)
        self.arguments = {parameter: formula for formula, parameter in self._parameters.items()}

    def _type(self, node: Expr) -> DataType | None:
        """The node's type in C, or None if it is not an index."""
        if node not in self._types:
            found = [getattr(node, "target_type", None) or getattr(node, "type", None)]
            if isinstance(node, (*_ARITHMETIC, expr.IfThenElse)) or called(node) in ("least", "most", "floor_divide"):
                found = list(map(self._type, children(node)[-2:]))
            is_index = all(isinstance(each, DataType) and each.name in _PROMOTIONS for each in found)
            self._types[node] = max(found, key=lambda each: _PROMOTIONS.index(each.name)) if is_index else None  # type: ignore[union-attr]
        return self._types[node]

    def _formula(self, node: Expr) -> Expr | None:
        if node not in self._formulas:
            parts = [self._formula(child) for child in children(node)]
            is_known = all(part is not None for part in parts) and not isinstance(node, expr.Var)
            is_known = is_known and bool(self._type(node) or isinstance(node, _CONDITIONS))
            self._formulas[node] = None
            if is_known:
                self._formulas[node] = parts[0] if isinstance(node, expr.Cast) else with_children(node, parts)
        return self._formulas[node]

    def _parameter(self, formula: Expr) -> Expr:
        (formula,) = self._interned([formula])
        return self._parameters.setdefault(
            formula, formula if formula in self._sizes else expr.Var("given", dtypes.int64)
        )

    def _hoisted(self, node: Expr, hoisted: Callable[[Expr], Expr]) -> Expr | None:
        dtype = self._type(node)
        if dtype is None or isinstance(node, expr.Constant):
            return None
        if (formula := self._formula(node)) is not None:
            if isinstance(node, expr.Var):
                return self._parameter(node) if node in self._sizes else node
            return expr.Cast(self._parameter(formula), dtype) if self._varies(formula) else None
        if isinstance(node, expr.Div | expr.Mod) and self._type(node.a) in (dtypes.int32, dtypes.uint32):
            divisor = self._formula(node.b)
            if divisor is not None and self._varies(divisor):
                quotient = call("divide_by", hoisted(node.a), self._parameter(call("reciprocal_of", divisor)))
                quotient = expr.Cast(quotient, dtype)
                if isinstance(node, expr.Div):
                    return quotient
                return expr.Sub(hoisted(node.a), expr.Multiply(quotient, hoisted(node.b)))
        return None

    def _varies(self, formula: Expr) -> bool:
        return uses([formula], self._sizes)
