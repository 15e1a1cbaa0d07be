"""Evaluates the arithmetic on sizes that the compiler leaves as nested lists."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Formula: TypeAlias = Any  # an int, ["size", number], or [operator, *formulas]


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0


_OPERATORS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Neg": operator.neg,
    "Multiply": operator.mul,
    "Div": _truncated,
    "Mod": lambda a, b: a - _truncated(a, b) * b,
    "floor_divide": lambda a, b: a // b if b else 0,
    "LessThan": operator.lt,
    "LessEqual": operator.le,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "LogicalAnd": lambda a, b: a and b,
    "LogicalOr": lambda a, b: a or b,
    "LogicalNot": operator.not_,
    "IfThenElse": lambda condition, a, b: a if condition else b,
    "least": min,
    "most": max,
    "reciprocal_of": lambda a: -1 if a == 1 else (2**64 - 1) // a if a else 0,  # the bits of an unsigned number
}


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "size":
        return int(sizes[formula[1]])
    return _OPERATORS[formula[0]](*(evaluate(part, sizes) for part in formula[1:]))


def sizes_in(formula: Formula) -> set[int]:
    if isinstance(formula, int):
        return set()
    return {formula[1]} if formula[0] == "size" else set[int]().union(*map(sizes_in, formula[1:]))
