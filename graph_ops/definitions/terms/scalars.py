"""The functions of `graph_ops.scalar`, which the built-in reducers are written with too."""

from __future__ import annotations

from typing import Any, TypeAlias

from graph_ops.definitions.dtypes import ALL
from graph_ops.definitions.terms.tracing import apply

Scalar: TypeAlias = Any


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """The greater value, or NaN if either is."""
    return apply("max", a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    """The lesser value, or NaN if either is."""
    return apply("min", a, b)


def absolute(x: Scalar) -> Scalar:
    return apply("abs", x)


def sqrt(x: Scalar) -> Scalar:
    return apply("sqrt", x)


def exp(x: Scalar) -> Scalar:
    return apply("exp", x)


def log(x: Scalar) -> Scalar:
    return apply("log", x)


def log1p(x: Scalar) -> Scalar:
    return apply("log1p", x)


def tanh(x: Scalar) -> Scalar:
    return apply("tanh", x)


def sigmoid(x: Scalar) -> Scalar:
    """`1 / (1 + exp(-x))`. No exponential here can overflow, so its gradient is finite too."""
    small = exp(where(x < 0, x * 1.0, x * -1.0))
    return where(x < 0, small, 1.0) / (1.0 + small)


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    return apply("where", condition, if_true, if_false)


def both(a: Scalar, b: Scalar) -> Scalar:
    return apply("logical_and", a, b)


def either(a: Scalar, b: Scalar) -> Scalar:
    return apply("logical_or", a, b)


def negate(condition: Scalar) -> Scalar:
    return apply("logical_not", condition)


def is_nan(x: Scalar) -> Scalar:
    return apply("ne", x, x)


def cast(x: Scalar, dtype: str) -> Scalar:
    name = getattr(dtype, "name", dtype)
    if name not in ALL:
        raise TypeError(f"cannot cast to {dtype!r}; the types are {', '.join(ALL)}")
    return apply("cast", x, dtype=name)
