"""Functions for writing a reducer. They build hidet expressions, and import hidet on first use.

Python's arithmetic and comparison operators work on the same values.
"""

from __future__ import annotations

from typing import Any, TypeAlias

__all__ = [
    "Scalar", "absolute", "both", "cast", "either", "exp", "is_nan", "log", "log1p", "maximum", "minimum",
    "negate", "power", "sqrt", "where",
]  # fmt: skip

Scalar: TypeAlias = Any
_LARGEST_MULTIPLIED_POWER = 64


def _call(name: str, *args: Scalar) -> Scalar:
    from schedules.ir import call

    return call(name, *args)


def _node(kind: str, *args: Scalar) -> Scalar:
    from hidet.ir import expr

    return getattr(expr, kind)(*map(expr.convert, args))


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """The greater value, or NaN if either is."""
    return _call("maximum", a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    """The lesser value, or NaN if either is."""
    return _call("minimum", a, b)


def absolute(x: Scalar) -> Scalar:
    return _call("abs", x)


def sqrt(x: Scalar) -> Scalar:
    return _call("sqrt", x)


def exp(x: Scalar) -> Scalar:
    return _call("exp", x)


def log(x: Scalar) -> Scalar:
    return _call("log", x)


def log1p(x: Scalar) -> Scalar:
    return _call("log1p", x)


def power(x: Scalar, exponent: float) -> Scalar:
    """`x ** exponent`. Small whole exponents become multiplications."""
    if exponent == 0.5:
        return sqrt(x)
    if not 0 < abs(exponent) <= _LARGEST_MULTIPLIED_POWER or exponent != int(exponent):
        return _call("pow", x, float(exponent)) if exponent else where(True, 1.0, x)
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    return _node("IfThenElse", condition, if_true, if_false)


def both(a: Scalar, b: Scalar) -> Scalar:
    return _node("LogicalAnd", a, b)


def either(a: Scalar, b: Scalar) -> Scalar:
    return _node("LogicalOr", a, b)


def negate(condition: Scalar) -> Scalar:
    return _node("LogicalNot", condition)


def is_nan(x: Scalar) -> Scalar:
    return _node("NotEqual", x, x)


def cast(x: Scalar, dtype: str) -> Scalar:
    from hidet.ir import expr
    from hidet.ir.type import data_type

    return expr.Cast(expr.convert(x), data_type(dtype))
