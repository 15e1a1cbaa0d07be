"""The functions of `graph_ops.scalar`, which the built-in reducers are written with too."""

from __future__ import annotations

from typing import Any, TypeAlias

from graph_ops.definitions.dtypes import ALL
from graph_ops.definitions.tracing import apply, term_of, traced

Scalar: TypeAlias = Any
_LARGEST_MULTIPLIED_POWER = 64


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """The greater value, or NaN if either is."""
    return apply("Max", a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    """The lesser value, or NaN if either is."""
    return apply("Min", a, b)


def absolute(x: Scalar) -> Scalar:
    return apply("Abs", x)


def sqrt(x: Scalar) -> Scalar:
    return apply("Sqrt", x)


def exp(x: Scalar) -> Scalar:
    return apply("exp", x)


def log(x: Scalar) -> Scalar:
    return apply("log", x)


def log1p(x: Scalar) -> Scalar:
    return apply("log1p", x)


def power(x: Scalar, exponent: float) -> Scalar:
    """`x ** exponent`. Small whole exponents become multiplications."""
    if exponent == 0.5:
        return sqrt(x)
    if not 0 < abs(exponent) <= _LARGEST_MULTIPLIED_POWER or exponent != int(exponent):
        return apply("pow", x, float(exponent)) if exponent else where(True, 1.0, x)
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    return apply("Where", condition, if_true, if_false)


def both(a: Scalar, b: Scalar) -> Scalar:
    return apply("And", a, b)


def either(a: Scalar, b: Scalar) -> Scalar:
    return apply("Or", a, b)


def negate(condition: Scalar) -> Scalar:
    return apply("Not", condition)


def is_nan(x: Scalar) -> Scalar:
    return apply("ne", x, x)


def cast(x: Scalar, dtype: str) -> Scalar:
    name = getattr(dtype, "name", dtype)
    if name not in ALL:
        raise TypeError(f"cannot cast to {dtype!r}; the types are {', '.join(ALL)}")
    return traced(term_of(x).cast(name))
