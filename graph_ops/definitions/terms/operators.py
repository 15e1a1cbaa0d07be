"""The table of scalar operators. Tracing, type inference, law checking, differentiation and lowering all read it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from graph_ops.definitions.terms import ONE, ZERO, Term, number_of, term

# Given one argument's tangent, the result, and all the arguments, it returns that argument's share of the result's
# tangent.
TangentRule: TypeAlias = Callable[..., Term]
_LONGEST_SHIFT = 256  # keeps Python's integers small; any shift past 64 overflows alike


class ScalarOperator(NamedTuple):
    """`kind` gives the result's type: "float" is always a float, and "comparison" and "logic" give a bool."""

    kind: Literal["arithmetic", "float", "bits", "comparison", "logic", "other"]
    evaluate: Callable[..., Any]  # on Python numbers
    hidet: str  # a class of `hidet.ir.expr`, or in lower case a function that both targets' headers define
    tangents: tuple[TangentRule | None, ...] = ()  # one for each argument that has a derivative
    is_monotonic: bool = False  # on integer intervals, its extremes lie at the arguments' ends


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(np.float64, args))


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a / b if isinstance(a * b, float) else int(a / b)


def _where(condition: Term, a: Term, b: Term = ZERO) -> Term:
    return term("where", condition, a, b)


def _extreme_tangents(second_wins: Callable[[Term, Term], Term]) -> tuple[TangentRule, TangentRule]:
    """A tie goes to the first argument, and a NaN in the second beats anything."""

    def takes_second(a: Term, b: Term) -> Term:
        return term("logical_or", second_wins(a, b), term("ne", b, b))

    return (lambda t, y, a, b: _where(takes_second(a, b), ZERO, t)), (lambda t, y, a, b: _where(takes_second(a, b), t))


def _abs_tangent(t: Term, y: Term, a: Term) -> Term:
    return _where(term("lt", ZERO, a), t, _where(term("lt", a, ZERO), -t))


def _base_tangent(t: Term, y: Term, a: Term, b: Term) -> Term:
    lower = Term.constant(number_of(b) - 1.0, b.dtype) if b.op == "constant" else b - ONE
    return t * _where(term("eq", b, ZERO), ZERO, b * term("pow", a, lower))


def _exponent_tangent(t: Term, y: Term, a: Term, b: Term) -> Term:
    return t * _where(term("eq", a, ZERO), ZERO, y * term("log", a))


def _same(t: Term, *_: Term) -> Term:
    return t


def _negated(t: Term, *_: Term) -> Term:
    return -t


_PRODUCT = (lambda t, y, a, b: t * b), (lambda t, y, a, b: t * a)
_QUOTIENT = (lambda t, y, a, b: t / b), (lambda t, y, a, b: t * -y / b)
_MAXIMUM, _MINIMUM = _extreme_tangents(lambda a, b: term("lt", a, b)), _extreme_tangents(lambda a, b: term("lt", b, a))
_CHOICE = None, (lambda t, y, c, a, b: _where(c, t)), (lambda t, y, c, a, b: _where(c, ZERO, t))
_Row = ScalarOperator

OPERATORS: dict[str, ScalarOperator] = {
    "add": _Row("arithmetic", operator.add, "Add", (_same, _same), True),
    "sub": _Row("arithmetic", operator.sub, "Sub", (_same, _negated), True),
    "mul": _Row("arithmetic", operator.mul, "Multiply", _PRODUCT, True),
    "neg": _Row("arithmetic", operator.neg, "Neg", (_negated,), True),
    "abs": _Row("arithmetic", abs, "abs", (_abs_tangent,)),
    "max": _Row("arithmetic", lambda a, b: b if b > a or b != b else a, "maximum", _MAXIMUM, True),
    "min": _Row("arithmetic", lambda a, b: b if b < a or b != b else a, "minimum", _MINIMUM, True),
    # Python's `/`, `//` and `%`. They lower to the machine's operators, which agree with them on what the built-in
    # reducers divide. In a user's reducer, `python_semantics` first rewrites them with "div" and "rem".
    "truediv": _Row("float", _in_float64(np.divide), "Div", _QUOTIENT),
    "floordiv": _Row("arithmetic", operator.floordiv, "Div"),
    "mod": _Row("arithmetic", operator.mod, "Mod"),
    # The machine's operators, which round an integer quotient towards zero.
    "div": _Row("arithmetic", _truncated_quotient, "Div", _QUOTIENT),
    "rem": _Row("arithmetic", np.fmod, "Mod", (_same, lambda t, y, a, b: t * ((y - a) / b))),
    # (total, bound) or (total, bound, count): the quotient, rounded half to even. With no count, the bound divides.
    "divide_to_even": _Row("arithmetic", lambda total, *counts: round(total / counts[-1]), "divide_to_even"),
    "round": _Row("float", np.round, "round"),
    "floor": _Row("float", np.floor, "floor"),
    "sqrt": _Row("float", _in_float64(np.sqrt), "sqrt", (lambda t, y, a: t / (y + y),)),
    "exp": _Row("float", _in_float64(np.exp), "exp", (lambda t, y, a: t * y,)),
    "log": _Row("float", _in_float64(np.log), "log", (lambda t, y, a: t / a,)),
    "log1p": _Row("float", _in_float64(np.log1p), "log1p", (lambda t, y, a: t / (a + ONE),)),
    "pow": _Row("float", _in_float64(np.power), "pow", (_base_tangent, _exponent_tangent)),
    "and": _Row("bits", operator.and_, "BitwiseAnd"),
    "or": _Row("bits", operator.or_, "BitwiseOr"),
    "xor": _Row("bits", operator.xor, "BitwiseXor"),
    "invert": _Row("bits", operator.invert, "BitwiseNot", (), True),
    "lshift": _Row("bits", lambda a, b: a << min(max(b, 0), _LONGEST_SHIFT), "LeftShift", (), True),
    "rshift": _Row("bits", lambda a, b: a >> max(b, 0), "RightShift", (), True),
    # `a > b` and `a >= b` are recorded with their arguments swapped.
    "lt": _Row("comparison", operator.lt, "LessThan"),
    "le": _Row("comparison", operator.le, "LessEqual"),
    "eq": _Row("comparison", operator.eq, "Equal"),
    "ne": _Row("comparison", operator.ne, "NotEqual"),
    "logical_and": _Row("logic", lambda a, b: bool(a and b), "LogicalAnd"),
    "logical_or": _Row("logic", lambda a, b: bool(a or b), "LogicalOr"),
    "logical_not": _Row("logic", operator.not_, "LogicalNot"),
    "where": _Row("other", lambda condition, a, b: a if condition else b, "IfThenElse", _CHOICE),
    # These lower to their first argument. A cast's conversion comes from the term's own `dtype`.
    "cast": _Row("other", lambda a: a, "", (_same,)),
    "stop_gradient": _Row("other", lambda a: a, ""),
    "with_gradient_of": _Row("other", lambda a, surrogate: a, "", (None, _same)),
    "stop_gradient_where": _Row("other", lambda a, condition: a, "", (lambda t, y, a, c: _where(c, ZERO, t), None)),
}
