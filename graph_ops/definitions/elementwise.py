"""Turns terms into hidet expressions, with ONNX's meaning for each operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hidet.ir import expr
from hidet.ir.type import data_type

from graph_ops import scalar
from graph_ops.definitions.dtypes import FLOATS, widened
from graph_ops.definitions.specs import Term
from graph_ops.scalar import Scalar

# Node classes rather than Python's operators, which would fold `x * 0` and lose a NaN.
_OPERATORS: dict[str, Callable[..., Scalar]] = {
    "Add": expr.Add,
    "Sub": expr.Sub,
    "Mul": expr.Multiply,
    "Div": expr.Div,
    "Neg": expr.Neg,
    "Abs": scalar.absolute,
    "Sqrt": scalar.sqrt,
    "Max": scalar.maximum,
    "Min": scalar.minimum,
    "Relu": lambda x: scalar.maximum(x, 0),
    "Equal": expr.Equal,
    "Less": expr.LessThan,
    "LessOrEqual": expr.LessEqual,
    "Greater": lambda a, b: expr.LessThan(b, a),
    "GreaterOrEqual": lambda a, b: expr.LessEqual(b, a),
    "And": scalar.both,
    "Or": scalar.either,
    "Xor": expr.NotEqual,
    "Not": scalar.negate,
    "Where": scalar.where,
    "Cast": lambda x: x,
}


def stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Translation:
    """`leaves` gives the values of "source", "operand" and "pooled" terms."""

    def __init__(self, leaves: Mapping[str, Sequence[Scalar]]) -> None:
        self._leaves = leaves
        self._done: dict[Term, Scalar] = {}

    def __call__(self, term: Term) -> Scalar:
        if term not in self._done:
            self._done[term] = self._translate(term)
        return self._done[term]

    def _translate(self, term: Term) -> Scalar:
        if term.op == "constant":
            number = float(term.value) if term.dtype in FLOATS else int(term.value)
            return scalar.cast(expr.Constant(number, data_type(stored_as(widened(term.dtype)))), widened(term.dtype))
        if term.op in self._leaves:
            value = self._leaves[term.op][int(term.value)]
            return scalar.cast(value, term.dtype) if term.op == "pooled" or term.dtype == "bool" else value
        args = [self(arg) for arg in term.args]
        value = scalar.power(args[0], float(term.value)) if term.op == "Pow" else _OPERATORS[term.op](*args)
        # Every step rounds to its own type, as it would unfused.
        return scalar.cast(value, term.dtype)

    def stored(self, term: Term) -> Scalar:
        return scalar.cast(self(term), "uint8") if term.dtype == "bool" else self(term)
