"""The derivatives of scalar operators, for a reducer's recorded terms and for a task's expressions alike.

A rule takes a `Build`, a change `t`, the operator's result `y` and its arguments. It returns `t` times the slope by one
argument, which serves both as that argument's share of a tangent and as its gradient. This module needs no hidet.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

Build: TypeAlias = Callable[..., Any]  # applies the named operator to nodes and to Python floats
Rule: TypeAlias = Callable[..., Any]


def _same(f: Build, t: Any, *_: Any) -> Any:
    return t


def _negated(f: Build, t: Any, *_: Any) -> Any:
    return f("neg", t)


def _extreme(second_wins: Callable[[Build, Any, Any], Any]) -> tuple[Rule, Rule]:
    """A tie goes to the first argument, and a NaN in the second beats anything."""

    def takes_second(f: Build, a: Any, b: Any) -> Any:
        return f("logical_or", second_wins(f, a, b), f("ne", b, b))

    return (
        lambda f, t, y, a, b: f("where", takes_second(f, a, b), 0.0, t),
        lambda f, t, y, a, b: f("where", takes_second(f, a, b), t, 0.0),
    )


def _of_abs(f: Build, t: Any, y: Any, a: Any) -> Any:
    return f("where", f("lt", 0.0, a), t, f("where", f("lt", a, 0.0), f("neg", t), 0.0))


def _by_base(f: Build, t: Any, y: Any, a: Any, b: Any) -> Any:
    return f("mul", t, f("where", f("eq", b, 0.0), 0.0, f("mul", b, f("pow", a, f("sub", b, 1.0)))))


def _by_exponent(f: Build, t: Any, y: Any, a: Any, b: Any) -> Any:
    return f("mul", t, f("where", f("eq", a, 0.0), 0.0, f("mul", y, f("log", a))))


def _over_squared_radius(f: Build, t: Any, a: Any, b: Any) -> Any:
    return f("div", t, f("add", f("mul", a, a), f("mul", b, b)))


def _times(slope: Callable[[Build, Any, Any], Any]) -> tuple[Rule]:
    return (lambda f, t, y, a: f("mul", t, slope(f, y, a)),)


def _over(divisor: Callable[[Build, Any, Any], Any]) -> tuple[Rule]:
    return (lambda f, t, y, a: f("div", t, divisor(f, y, a)),)


_QUOTIENT = (lambda f, t, y, a, b: f("div", t, b)), (lambda f, t, y, a, b: f("div", f("mul", t, f("neg", y)), b))

# For each operator, a rule for each argument that has a derivative.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (_same, _same),
    "sub": (_same, _negated),
    "mul": (lambda f, t, y, a, b: f("mul", t, b), lambda f, t, y, a, b: f("mul", t, a)),
    "div": _QUOTIENT,
    "truediv": _QUOTIENT,
    "rem": (_same, lambda f, t, y, a, b: f("mul", t, f("div", f("sub", y, a), b))),
    "neg": (_negated,),
    "abs": (_of_abs,),
    "max": _extreme(lambda f, a, b: f("lt", a, b)),
    "min": _extreme(lambda f, a, b: f("lt", b, a)),
    "pow": (_by_base, _by_exponent),
    "atan2": (
        lambda f, t, y, a, b: f("mul", _over_squared_radius(f, t, a, b), b),
        lambda f, t, y, a, b: f("neg", f("mul", _over_squared_radius(f, t, a, b), a)),
    ),
    "sqrt": _over(lambda f, y, a: f("add", y, y)),
    "exp": _times(lambda f, y, a: y),
    "exp2": _times(lambda f, y, a: f("mul", y, math.log(2))),
    "expm1": _times(lambda f, y, a: f("add", y, 1.0)),
    "log": _over(lambda f, y, a: a),
    "log2": _over(lambda f, y, a: f("mul", a, math.log(2))),
    "log10": _over(lambda f, y, a: f("mul", a, math.log(10))),
    "log1p": _over(lambda f, y, a: f("add", a, 1.0)),
    "erf": _times(lambda f, y, a: f("mul", 2 / math.sqrt(math.pi), f("exp", f("neg", f("mul", a, a))))),
    "sin": _times(lambda f, y, a: f("cos", a)),
    "cos": _times(lambda f, y, a: f("neg", f("sin", a))),
    "tan": _times(lambda f, y, a: f("add", f("mul", y, y), 1.0)),
    "asin": _over(lambda f, y, a: f("sqrt", f("sub", 1.0, f("mul", a, a)))),
    "acos": _over(lambda f, y, a: f("neg", f("sqrt", f("sub", 1.0, f("mul", a, a))))),
    "atan": _over(lambda f, y, a: f("add", f("mul", a, a), 1.0)),
    "sinh": _times(lambda f, y, a: f("cosh", a)),
    "cosh": _times(lambda f, y, a: f("sinh", a)),
    "tanh": _times(lambda f, y, a: f("sub", 1.0, f("mul", y, y))),
    "asinh": _over(lambda f, y, a: f("sqrt", f("add", f("mul", a, a), 1.0))),
    "acosh": _over(lambda f, y, a: f("sqrt", f("sub", f("mul", a, a), 1.0))),
    "atanh": _over(lambda f, y, a: f("sub", 1.0, f("mul", a, a))),
    "where": (None, lambda f, t, y, c, a, b: f("where", c, t, 0.0), lambda f, t, y, c, a, b: f("where", c, 0.0, t)),
    "cast": (_same,),
    "with_gradient_of": (None, _same),
    "stop_gradient_where": (lambda f, t, y, a, c: f("where", c, 0.0, t), None),
}
