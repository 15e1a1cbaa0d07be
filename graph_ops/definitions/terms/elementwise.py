"""NumPy's and PyTorch's elementwise functions as terms, by NumPy's names where it has one.

A function is given its operands' type and then the operands, which are converted already. The libraries differ only in
how they choose that type. Where a function has a kink, its form here gives PyTorch's gradient.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from graph_ops.definitions.dtypes import FLOATS, float_info, numpy_dtype, widened
from graph_ops.definitions.terms import Term, scalars
from graph_ops.definitions.terms.scalars import Scalar, both, cast, either, is_nan, where
from graph_ops.definitions.terms.tracing import apply, power, terms_of, traced


class ElementwiseFunction(NamedTuple):
    """`kind` is PyTorch's rule for the types: the operands' own, a float, integers only, or a boolean result."""

    kind: Literal["same", "float", "bits", "test", "logic"]
    formula: Callable[..., Scalar]
    arity: int = 1


def _bits(dtype: str) -> int:
    return 8 * numpy_dtype(dtype).itemsize


def _wrapping(function: Callable[..., Scalar], on_booleans: Any = None) -> Callable[..., Scalar]:
    """Signed overflow is undefined in C, so signed integers are computed as unsigned ones."""

    def formula(dtype: str, *operands: Scalar) -> Scalar:
        if dtype == "bool":
            return on_booleans(*operands)
        return function(*(cast(x, f"u{dtype}") if dtype.startswith("int") else x for x in operands))

    return formula


def _on_floats(function: Callable[[Scalar], Scalar]) -> Callable[[str, Scalar], Scalar]:
    return lambda dtype, x: function(x) if dtype in FLOATS else x


def _named(name: str) -> Callable[..., Scalar]:
    return lambda dtype, *operands: apply(name, *operands)


def _signs_differ(rest: Scalar, divisor: Scalar) -> Scalar:
    return both(rest != 0, (rest < 0) != (divisor < 0))


def _remainder(dtype: str, a: Scalar, b: Scalar) -> Scalar:
    rest = apply("rem", a, b)
    return rest if dtype.startswith("u") else where(_signs_differ(rest, b), rest + b, rest)


def _floor_divide(dtype: str, a: Scalar, b: Scalar) -> Scalar:
    rest = apply("rem", a, b)
    if dtype not in FLOATS:
        quotient = apply("div", a, b)
        return quotient if dtype.startswith("u") else where(_signs_differ(rest, b), quotient - 1, quotient)
    quotient = (a - rest) / b  # `floor(a / b)` would make 1 // 0.1 ten
    return where(b == 0, a / b, apply("floor", where(_signs_differ(rest, b), quotient - 1, quotient) + 0.5))


def _rint(dtype: str, x: Scalar) -> Scalar:
    if dtype not in FLOATS:
        return x
    whole_from = 2.0 ** float_info(widened(dtype)).nmant  # adding this rounds half to even
    rounded = (abs(x) + whole_from) - whole_from
    return where(
        both(abs(x) < whole_from, x != 0),
        apply("stop_gradient", where(x < 0, -rounded, rounded)),
        apply("stop_gradient", x),
    )


def _extreme(name: str, on_booleans: Callable[..., Scalar], skips_nan: bool = False) -> Callable[..., Scalar]:
    def formula(dtype: str, a: Scalar, b: Scalar) -> Scalar:
        if dtype not in FLOATS:
            return on_booleans(a, b) if dtype == "bool" else apply(name, a, b)
        if skips_nan:
            return where(is_nan(a), b, where(is_nan(b), a, apply(name, a, b)))
        return apply("with_gradient_of", apply(name, a, b), where(a == b, (a + b) * 0.5, apply(name, a, b)))

    return formula


def _shift(name: str) -> Callable[[str, Scalar, Scalar], Scalar]:
    def formula(dtype: str, a: Scalar, count: Scalar) -> Scalar:
        is_short = cast(count, f"uint{_bits(dtype)}") < _bits(dtype)
        shifted = apply(name, a, where(is_short, count, _bits(dtype) - 1))
        return shifted if name == "rshift" and dtype.startswith("int") else where(is_short, shifted, 0)

    return formula


def _bitwise(name: str, on_booleans: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda dtype, *operands: on_booleans(*operands) if dtype == "bool" else apply(name, *operands)


def _comparison(compare: Callable[[Scalar, Scalar], Scalar]) -> ElementwiseFunction:
    return ElementwiseFunction("test", lambda dtype, a, b: compare(a, b), 2)


def _hypot(dtype: str, a: Scalar, b: Scalar) -> Scalar:
    """The operands are scaled by a power of two where their squares would leave the type's range."""
    limit, step = (2.0**500, 2.0**600) if dtype == "float64" else (2.0**50, 2.0**90)
    larger, one = scalars.maximum(abs(a), abs(b)), cast(1, widened(dtype))
    scale = where(larger > limit, one / step, where(larger < 1 / limit, one * step, one))
    length = scalars.sqrt((a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale
    return where(either(abs(a) == math.inf, abs(b) == math.inf), math.inf, length)


def _sign(dtype: str, x: Scalar) -> Scalar:
    return apply("stop_gradient", where(x > 0, cast(1, dtype), where(x < 0, cast(-1, dtype), x + 0)))


def _copysign(dtype: str, a: Scalar, b: Scalar) -> Scalar:
    return where(either(b < 0, 1 / b < 0), -abs(a), abs(a))  # the reciprocal shows the sign of a zero


def _nan_to_num(dtype: str, x: Scalar, nan: Scalar, high: Scalar, low: Scalar) -> Scalar:
    return where(is_nan(x), nan, where(x == math.inf, high, where(x == -math.inf, low, x)))


_Row = ElementwiseFunction
_FLOAT_FUNCTIONS = (
    "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh",
)  # fmt: skip

FUNCTIONS: dict[str, ElementwiseFunction] = {
    "add": _Row("same", _wrapping(operator.add, either), 2),
    "subtract": _Row("same", _wrapping(operator.sub), 2),
    "multiply": _Row("same", _wrapping(operator.mul, both), 2),
    "negative": _Row("same", _wrapping(operator.neg)),
    "positive": _Row("same", lambda dtype, x: x),
    "square": _Row("same", _wrapping(lambda x: x * x, lambda x: x)),
    "absolute": _Row("same", lambda dtype, x: x if dtype == "bool" else abs(x)),
    "fabs": _Row("float", lambda dtype, x: abs(x)),
    "sign": _Row("same", lambda dtype, x: x if dtype == "bool" else _sign(dtype, x)),
    "divide": _Row("float", _named("div"), 2),
    "reciprocal": _Row("float", lambda dtype, x: apply("div", cast(1, dtype), x)),
    "floor_divide": _Row("same", _floor_divide, 2),
    "remainder": _Row("same", _remainder, 2),
    "fmod": _Row("same", _named("rem"), 2),
    "power": _Row("same", _named("pow"), 2),
    "maximum": _Row("same", _extreme("max", either), 2),
    "minimum": _Row("same", _extreme("min", both), 2),
    "fmax": _Row("same", _extreme("max", either, skips_nan=True), 2),
    "fmin": _Row("same", _extreme("min", both, skips_nan=True), 2),
    "at_least": _Row("same", _bitwise("max", either), 2),  # these two are the sides of `clip`
    "at_most": _Row("same", _bitwise("min", both), 2),
    "relu": _Row("same", lambda dtype, x: apply("max", cast(0, dtype), x)),
    "rint": _Row("same", _rint),
    **{name: _Row("same", _on_floats(lambda x, name=name: apply(name, x))) for name in ("floor", "ceil", "trunc")},  # type: ignore[misc]
    **{name: _Row("float", _named(name)) for name in _FLOAT_FUNCTIONS},
    **{f"arc{name}": _Row("float", _named(f"a{name}")) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": _Row("float", _named("atan2"), 2),
    "copysign": _Row("float", _copysign, 2),
    "hypot": _Row("float", _hypot, 2),
    "rsqrt": _Row("float", lambda dtype, x: 1.0 / scalars.sqrt(x)),
    "sigmoid": _Row("float", lambda dtype, x: scalars.sigmoid(x)),
    "deg2rad": _Row("float", lambda dtype, x: x * (math.pi / 180)),
    "rad2deg": _Row("float", lambda dtype, x: x * (180 / math.pi)),
    "bitwise_and": _Row("bits", _bitwise("and", both), 2),
    "bitwise_or": _Row("bits", _bitwise("or", either), 2),
    "bitwise_xor": _Row("bits", _bitwise("xor", operator.ne), 2),
    "invert": _Row("bits", _bitwise("invert", scalars.negate)),
    "left_shift": _Row("bits", _shift("lshift"), 2),
    "right_shift": _Row("bits", _shift("rshift"), 2),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "greater": _comparison(operator.gt),
    "greater_equal": _comparison(operator.ge),
    "equal": _comparison(operator.eq),
    "not_equal": _comparison(operator.ne),
    "isnan": _Row("test", lambda dtype, x: is_nan(x)),
    "isinf": _Row("test", lambda dtype, x: abs(x) == math.inf if dtype in FLOATS else x != x),
    "isfinite": _Row("test", lambda dtype, x: abs(x) < math.inf if dtype in FLOATS else x == x),
    "logical_and": _Row("logic", lambda dtype, a, b: both(cast(a, "bool"), cast(b, "bool")), 2),
    "logical_or": _Row("logic", lambda dtype, a, b: either(cast(a, "bool"), cast(b, "bool")), 2),
    "logical_xor": _Row("logic", lambda dtype, a, b: cast(a, "bool") != cast(b, "bool"), 2),
    "logical_not": _Row("logic", lambda dtype, x: scalars.negate(cast(x, "bool"))),
    "where": _Row("same", lambda dtype, condition, a, b: where(condition, a, b), 3),
    "nan_to_num": _Row("same", _nan_to_num, 4),
    "detach": _Row("same", _named("stop_gradient")),
    "astype": _Row("same", lambda dtype, x: x),
}


def converted(value: Term, dtype: str) -> Term:
    """A float goes to a narrow integer by way of a wider one, so that it wraps as it does in both libraries."""
    if value.dtype in FLOATS and dtype in ("int8", "uint8", "int16", "uint16", "uint32"):
        value = value.cast("int64" if dtype == "uint32" else "int32")
    return value.cast(dtype)


def elementwise_term(
    name: str, dtype: str, operand_dtypes: Sequence[str], operands: Sequence[Term], exponent: Any
) -> Term:
    """With an `exponent`, it is that constant power of the one operand."""
    given = [traced(converted(*pair)) for pair in zip(operands, operand_dtypes, strict=True)]
    if exponent is not None:
        formula = _wrapping(lambda x: power(x, exponent) if exponent else where(x == x, 1, 1), lambda x: x)
        return terms_of(formula(operand_dtypes[0], *given))[0].cast(dtype)
    if {*operand_dtypes} == {"int64", "uint64"}:  # NumPy compares these exactly, so a negative one is below any other
        signed = given[operand_dtypes.index("int64")]
        stand_ins = (cast(-1 if each is signed else 0, "int32") for each in given)
        outcomes = (FUNCTIONS[name].formula("", *pair) for pair in (stand_ins, (cast(x, "uint64") for x in given)))
        return terms_of(where(signed < 0, *outcomes))[0].cast(dtype)
    return terms_of(FUNCTIONS[name].formula(operand_dtypes[-1], *given))[0].cast(dtype)
