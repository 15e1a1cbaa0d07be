"""The values that a reducer's methods are called with. They record what is done to them, and need no hidet."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from graph_ops.definitions.terms import Term

# Python's operators, which keep hidet's habit of folding `x * 0` and `x + 0`.
BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_HIDET_BINARY = {
    "Add": "Add", "Sub": "Sub", "Multiply": "Mul", "Div": "Div", "Mod": "mod", "LessThan": "Less", "Equal": "Equal",
    "LessEqual": "LessOrEqual", "NotEqual": "Xor", "LogicalAnd": "And", "LogicalOr": "Or", "BitwiseAnd": "and",
    "BitwiseOr": "or", "BitwiseXor": "xor", "LeftShift": "lshift", "RightShift": "rshift",
}  # fmt: skip
_HIDET_UNARY = {"Neg": "Neg", "LogicalNot": "Not", "BitwiseNot": "BitwiseNot"}


class Traced:
    __array_ufunc__ = None  # so that NumPy's scalars leave `2 * x` to us
    __hash__ = object.__hash__

    def __init__(self, term: Term) -> None:
        self.term = term

    def __repr__(self) -> str:
        return f"<traced {self.term.op}>"

    def __bool__(self) -> bool:
        raise TypeError("Python's if, and, or, max and min cannot see a traced value; use those of graph_ops.scalar")

    def __neg__(self) -> Any:
        return apply("Neg", self)


def _method(op: str, reflected: bool = False) -> Callable[[Traced, Any], Any]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


for _op in (*BINARY_OPERATORS, *COMPARISONS):
    setattr(Traced, f"__{_op}__", _method(_op))
for _op in BINARY_OPERATORS:
    setattr(Traced, f"__r{_op}__", _method(_op, reflected=True))


@functools.cache
def _also_a_hidet_variable(expr: Any) -> type[Traced]:
    """For a reducer that is written with hidet's own `if_then_else` and the like."""
    return type("Traced", (Traced, expr.Var), {"hint": "x", "name": None, "type": sys.modules["hidet.ir"].float32})


def traced(term: Term) -> Any:
    expr = sys.modules.get("hidet.ir.expr")
    return (_also_a_hidet_variable(expr) if expr else Traced)(term)


def _from_hidet(node: Any) -> Term:
    kind = type(node).__name__
    if kind == "Constant":
        return Term.constant(node.value, "" if node.type.name in ("int32", "float32", "bool") else node.type.name)
    if kind == "Cast":
        return term_of(node.expr).cast(node.target_type.name)
    if kind == "IfThenElse":
        return Term("Where", args=tuple(map(term_of, (node.cond, node.then_expr, node.else_expr))))
    if kind in _HIDET_BINARY:
        return Term(_HIDET_BINARY[kind], args=(term_of(node.a), term_of(node.b)))
    if kind in _HIDET_UNARY:
        return Term(_HIDET_UNARY[kind], args=(term_of(node.a),))
    raise TypeError(f"hidet's {node.func_var.name if kind == 'Call' else kind} cannot be used; see graph_ops.scalar")


def term_of(value: Any) -> Term:
    if isinstance(value, Traced):
        return value.term
    if isinstance(value, numbers.Real | np.bool_):
        return Term.constant(value.item() if isinstance(value, np.generic) else value)  # type: ignore[arg-type]
    if type(value).__module__.startswith("hidet."):
        return _from_hidet(value)
    raise TypeError(f"{value!r} is neither a number nor a traced value")


def apply(op: str, *args: Any) -> Any:
    return traced(Term(op, args=tuple(map(term_of, args))))
