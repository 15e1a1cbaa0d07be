"""The table of scalar operators. Tracing, type inference, law checking and lowering all read it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

_LONGEST_SHIFT = 256  # keeps Python's integers small; any shift past 64 overflows alike
_NUMPY_FUNCTIONS = ("ceil", "trunc", "exp2", "expm1", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_INVERTED = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")


class ScalarOperator(NamedTuple):
    """`kind` gives the result's type: "float" is always a float, and "comparison" and "logic" give a bool."""

    kind: Literal["arithmetic", "float", "bits", "comparison", "logic", "other"]
    evaluate: Callable[..., Any]  # on Python numbers
    hidet: str  # a class of `hidet.ir.expr`, or in lower case a function that both targets' headers define
    is_monotonic: bool = False  # on integer intervals, its extremes lie at the arguments' ends


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(np.float64, args))


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a / b if isinstance(a * b, float) else int(a / b)


_Row = ScalarOperator

OPERATORS: dict[str, ScalarOperator] = {
    "add": _Row("arithmetic", operator.add, "Add", True),
    "sub": _Row("arithmetic", operator.sub, "Sub", True),
    "mul": _Row("arithmetic", operator.mul, "Multiply", True),
    "neg": _Row("arithmetic", operator.neg, "Neg", True),
    "abs": _Row("arithmetic", abs, "abs"),
    "max": _Row("arithmetic", lambda a, b: b if b > a or b != b else a, "maximum", True),
    "min": _Row("arithmetic", lambda a, b: b if b < a or b != b else a, "minimum", True),
    # Python's `/`, `//` and `%`. They lower to the machine's operators, which agree with them on what the built-in
    # reducers divide. In a user's reducer, `python_semantics` first rewrites them with "div" and "rem".
    "truediv": _Row("float", _in_float64(np.divide), "Div"),
    "floordiv": _Row("arithmetic", operator.floordiv, "Div"),
    "mod": _Row("arithmetic", operator.mod, "Mod"),
    # The machine's operators, which round an integer quotient towards zero.
    "div": _Row("arithmetic", _truncated_quotient, "Div"),
    "rem": _Row("arithmetic", np.fmod, "Mod"),
    # (total, bound) or (total, bound, count): the quotient, rounded half to even. With no count, the bound divides.
    "divide_to_even": _Row("arithmetic", lambda total, *counts: round(total / counts[-1]), "divide_to_even"),
    "round": _Row("float", np.round, "round"),
    "floor": _Row("float", np.floor, "floor"),
    "sqrt": _Row("float", _in_float64(np.sqrt), "sqrt"),
    "exp": _Row("float", _in_float64(np.exp), "exp"),
    "log": _Row("float", _in_float64(np.log), "log"),
    "log1p": _Row("float", _in_float64(np.log1p), "log1p"),
    **{name: _Row("float", _in_float64(getattr(np, name)), name) for name in _NUMPY_FUNCTIONS},
    **{f"a{name}": _Row("float", _in_float64(getattr(np, f"arc{name}")), f"a{name}") for name in _INVERTED},
    "erf": _Row("float", math.erf, "erf"),
    "pow": _Row("float", _in_float64(np.power), "pow"),
    "and": _Row("bits", operator.and_, "BitwiseAnd"),
    "or": _Row("bits", operator.or_, "BitwiseOr"),
    "xor": _Row("bits", operator.xor, "BitwiseXor"),
    "invert": _Row("bits", operator.invert, "BitwiseNot", True),
    "lshift": _Row("bits", lambda a, b: a << min(max(b, 0), _LONGEST_SHIFT), "LeftShift", True),
    "rshift": _Row("bits", lambda a, b: a >> max(b, 0), "RightShift", True),
    # `a > b` and `a >= b` are recorded with their arguments swapped.
    "lt": _Row("comparison", operator.lt, "LessThan"),
    "le": _Row("comparison", operator.le, "LessEqual"),
    "eq": _Row("comparison", operator.eq, "Equal"),
    "ne": _Row("comparison", operator.ne, "NotEqual"),
    "logical_and": _Row("logic", lambda a, b: bool(a and b), "LogicalAnd"),
    "logical_or": _Row("logic", lambda a, b: bool(a or b), "LogicalOr"),
    "logical_not": _Row("logic", operator.not_, "LogicalNot"),
    "where": _Row("other", lambda condition, a, b: a if condition else b, "IfThenElse"),
    # These lower to their first argument. A cast's conversion comes from the term's own `dtype`.
    "cast": _Row("other", lambda a: a, ""),
    "stop_gradient": _Row("other", lambda a: a, ""),
    "with_gradient_of": _Row("other", lambda a, surrogate: a, ""),
    "stop_gradient_where": _Row("other", lambda a, condition: a, ""),
}
