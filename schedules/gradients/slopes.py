"""The derivatives of hidet's scalar operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr

from ..ir.expressions import Expr, call, called, children
from ..nodes import select


def _number(value: float) -> Expr:
    return expr.Constant(float(value), dtypes.float64)  # a literal takes the type of the other operand


ZERO, _ONE, _add, _sub, _mul, _div = _number(0), _number(1), expr.Add, expr.Sub, expr.Multiply, expr.Div


def _to_winner(takes_second: Expr, g: Expr) -> list[Expr]:
    return [select(takes_second, ZERO, g), select(takes_second, g, ZERO)]


def _of_power(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    of_base, of_exponent = _mul(b, call("pow", a, _sub(b, _ONE))), _mul(y, call("log", a))
    return [_mul(g, select(expr.Equal(own, ZERO), ZERO, slope)) for own, slope in ((b, of_base), (a, of_exponent))]


def _of_angle(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    scaled = _div(g, _add(_mul(a, a), _mul(b, b)))
    return [_mul(scaled, b), expr.Neg(_mul(scaled, a))]


def _of_remainder(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    return [g, _mul(g, _div(_sub(y, a), b))]


# Each is given the function's value and its argument, and returns its slope.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sqrt": lambda y, x: _div(_number(0.5), y),
    "exp": lambda y, x: y,
    "exp2": lambda y, x: _mul(y, _number(math.log(2))),
    "expm1": lambda y, x: _add(y, _ONE),
    "log": lambda y, x: _div(_ONE, x),
    "log2": lambda y, x: _div(_number(1 / math.log(2)), x),
    "log10": lambda y, x: _div(_number(1 / math.log(10)), x),
    "log1p": lambda y, x: _div(_ONE, _add(x, _ONE)),
    "erf": lambda y, x: _mul(_number(2 / math.sqrt(math.pi)), call("exp", expr.Neg(_mul(x, x)))),
    "sin": lambda y, x: call("cos", x),
    "cos": lambda y, x: expr.Neg(call("sin", x)),
    "tan": lambda y, x: _add(_mul(y, y), _ONE),
    "asin": lambda y, x: _div(_ONE, call("sqrt", _sub(_ONE, _mul(x, x)))),
    "acos": lambda y, x: _div(_number(-1), call("sqrt", _sub(_ONE, _mul(x, x)))),
    "atan": lambda y, x: _div(_ONE, _add(_mul(x, x), _ONE)),
    "sinh": lambda y, x: call("cosh", x),
    "cosh": lambda y, x: call("sinh", x),
    "tanh": lambda y, x: _sub(_ONE, _mul(y, y)),
    "asinh": lambda y, x: _div(_ONE, call("sqrt", _add(_mul(x, x), _ONE))),
    "acosh": lambda y, x: _div(_ONE, call("sqrt", _sub(_mul(x, x), _ONE))),
    "atanh": lambda y, x: _div(_ONE, _sub(_ONE, _mul(x, x))),
}
# Each is given the result's gradient, the result and the operands, and returns the operands' gradients.
_RULES: dict[object, Callable[..., list[Expr]]] = {
    expr.Add: lambda g, y, a, b: [g, g],
    expr.Sub: lambda g, y, a, b: [g, expr.Neg(g)],
    expr.Multiply: lambda g, y, a, b: [_mul(g, b), _mul(g, a)],
    expr.Div: lambda g, y, a, b: [_div(g, b), expr.Neg(_div(_mul(g, y), b))],
    expr.Neg: lambda g, y, a: [expr.Neg(g)],
    expr.Cast: lambda g, y, a: [g],
    expr.Mod: _of_remainder,
    "fmod": _of_remainder,
    "abs": lambda g, y, a: [select(expr.LessThan(a, ZERO), expr.Neg(g), select(expr.Equal(a, ZERO), ZERO, g))],
    "maximum": lambda g, y, a, b: _to_winner(expr.LessThan(a, b), g),
    "minimum": lambda g, y, a, b: _to_winner(expr.LessThan(b, a), g),
    "pow": _of_power,
    "atan2": _of_angle,
}


def has_slope(node: Expr) -> bool:
    """False for a comparison, a rounding and a cast to an integer."""
    if isinstance(node, expr.Cast):
        return bool(node.target_type.is_float())
    return called(node) in _SLOPES or (called(node) or type(node)) in _RULES


def operand_gradients(node: Expr, gradient: Expr) -> Sequence[Expr]:
    if called(node) in _SLOPES:
        return [_mul(gradient, _SLOPES[called(node)](node, *node.args))]
    return _RULES[called(node) or type(node)](gradient, node, *children(node))
