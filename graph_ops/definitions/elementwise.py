"""Turns terms into hidet expressions. An operator with an ONNX name has ONNX's meaning."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hidet.ir import expr
from hidet.ir.type import data_type

from graph_ops._schedules.nodes import Expr, call, cast
from graph_ops.definitions.dtypes import FLOATS, widened
from graph_ops.definitions.terms import Term, number_of
from graph_ops.definitions.tracing import BINARY_OPERATORS, COMPARISONS, power, term_of, traced

# Node classes rather than Python's operators, which would fold `x * 0` and lose a NaN.
_OPERATORS: dict[str, Callable[..., Expr]] = {
    "Add": expr.Add,
    "Sub": expr.Sub,
    "Mul": expr.Multiply,
    "Div": expr.Div,
    "Rem": expr.Mod,
    "Neg": expr.Neg,
    "Abs": partial(call, "abs"),
    "Sqrt": partial(call, "sqrt"),
    "Max": partial(call, "maximum"),
    "Min": partial(call, "minimum"),
    "Relu": lambda x: call("maximum", x, 0),
    "Equal": expr.Equal,
    "Less": expr.LessThan,
    "LessOrEqual": expr.LessEqual,
    "Greater": lambda a, b: expr.LessThan(b, a),
    "GreaterOrEqual": lambda a, b: expr.LessEqual(b, a),
    "And": expr.LogicalAnd,
    "Or": expr.LogicalOr,
    "Xor": expr.NotEqual,
    "Not": expr.LogicalNot,
    "BitwiseNot": expr.BitwiseNot,
    "Where": expr.IfThenElse,
    "Cast": lambda x: x,
    **{name: partial(call, name) for name in ("exp", "log", "log1p", "pow", "round", "divide_to_even")},
    **{name: getattr(operator, f"__{name}__") for name in (*BINARY_OPERATORS, *COMPARISONS)},
}


def stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Translation:
    """`leaves` gives the values of each kind of leaf."""

    def __init__(self, leaves: Mapping[str, Sequence[Expr]]) -> None:
        self._leaves = leaves
        self._done: dict[Term, Expr] = {}

    def __call__(self, term: Term) -> Expr:
        if term not in self._done:
            self._done[term] = self._translate(term)
        return self._done[term]

    def _translate(self, term: Term) -> Expr:
        if term.op == "constant":
            if not term.dtype:
                return expr.convert(number_of(term))
            number = float(number_of(term)) if term.dtype in FLOATS else int(number_of(term))
            return cast(expr.Constant(number, data_type(stored_as(widened(term.dtype)))), widened(term.dtype))
        if term.op in self._leaves:
            value = expr.convert(self._leaves[term.op][int(term.value)])
            return cast(value, term.dtype) if term.op == "pooled" or term.dtype == "bool" else value
        if term.op == "Pow":
            value = self(term_of(power(traced(term.args[0]), float(term.value))))
        else:
            value = _OPERATORS[term.op](*map(self, term.args))
        # Every step rounds to its own type, as it would unfused.
        return cast(value, term.dtype) if term.dtype else value
