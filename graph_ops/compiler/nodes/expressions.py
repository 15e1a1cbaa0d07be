"""Turns terms into hidet expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hidet.ir import expr
from hidet.ir.type import data_type

from graph_ops._schedules.nodes import Expr, call, cast, repaired, rounded_mean
from graph_ops.definitions.dtypes import FLOATS, stored_as, widened
from graph_ops.definitions.terms import Term, number_of
from graph_ops.definitions.terms.operators import OPERATORS

_RIGHT_IDENTITIES = {"Multiply": 1, "Div": 1, "Sub": 0}  # `x + 0` is not here, because it changes -0.0


def _applied(name: str, args: Sequence[Expr]) -> Expr:
    """Builds hidet's nodes directly, because hidet's Python operators would fold `x * 0` and so lose a NaN."""
    if not name or name.islower():
        return call(name, *args) if name else args[0]
    first, last = (arg.value if isinstance(arg, expr.Constant) else None for arg in (args[0], args[-1]))
    if name == "Div" and first is not None and isinstance(last, float) and last:
        return args[0] / args[1]
    return args[0] if last is not None and last == _RIGHT_IDENTITIES.get(name) else getattr(expr, name)(*args)


class Translation:
    """Call it with a term. `leaves` gives the expressions that stand for each kind of leaf.

    `functions` gives the operators that depend on the window.
    """

    def __init__(self, leaves: Mapping[str, Sequence[Expr]], **functions: Callable[..., Expr]) -> None:
        self._leaves = leaves
        self._functions: dict[str, Callable[..., Expr]] = {
            "repaired": repaired,
            "rounded_mean": rounded_mean,
            **functions,
        }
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
        if term.op in self._functions:
            return self._functions[term.op](*map(self, term.args))
        value = _applied(OPERATORS[term.op].hidet, [*map(self, term.args)])
        # Every operation rounds to its own type, so fusing it changes no result.
        return cast(value, term.dtype) if term.dtype else value
