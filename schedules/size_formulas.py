"""Arithmetic on sizes as nested sequences, which need no hidet. They are evaluated here, or printed as C."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    # The bits of 2**64 - 1, as a signed number.
    "reciprocal_of": lambda a: -1 if a == 1 else (2**64 - 1) // a if a else 0,
}


_IN_C = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Neg": "- {0}",
    "Multiply": "{0} * {1}",
    "Div": "{1} ? {0} / {1} : 0",
    "Mod": "{1} ? {0} % {1} : {0}",
    "floor_divide": "{1} ? {0} / {1} - ({0} % {1} && ({0} < 0) != ({1} < 0)) : 0",
    "LessThan": "{0} < {1}",
    "LessEqual": "{0} <= {1}",
    "Equal": "{0} == {1}",
    "NotEqual": "{0} != {1}",
    "LogicalAnd": "{0} && {1}",
    "LogicalOr": "{0} || {1}",
    "LogicalNot": "!{0}",
    "IfThenElse": "{0} ? {1} : {2}",
    "least": "{0} < {1} ? {0} : {1}",
    "most": "{0} < {1} ? {1} : {0}",
    "reciprocal_of": "{0} ? UINT64_MAX / {0} : 0",
}


@dataclass(frozen=True)
class Size:
    """A symbolic size. Arithmetic on it records a formula."""

    formula: Formula

    def __repr__(self) -> str:
        return "?"

    @staticmethod
    def applied(name: str, *sizes: Size | int) -> Size | int:
        formula = (name, *map(formula_of, sizes))
        return Size(formula) if sizes_in(formula) else evaluate(formula, ())


def _method(name: str, reflected: bool) -> Callable[[Size, Size | int], Size | int]:
    return lambda a, b: Size.applied(name, b, a) if reflected else Size.applied(name, a, b)


for _python, _name in (("add", "Add"), ("sub", "Sub"), ("mul", "Multiply"), ("floordiv", "floor_divide")):
    setattr(Size, f"__{_python}__", _method(_name, False))
    setattr(Size, f"__r{_python}__", _method(_name, True))


def formula_of(size: Size | int) -> Formula:
    return size.formula if isinstance(size, Size) else int(size)


class Statements:
    """Prints formulas as C, computing each common subexpression once. `leaves` gives the C text of a size."""

    def __init__(self, leaves: Callable[[int], str]) -> None:
        self.lines: list[str] = []
        self._leaves, self._names = leaves, dict[str, str]()

    def __call__(self, formula: Formula) -> str:
        if isinstance(formula, int):
            return f"INT64_C({int(formula)})" if abs(formula) >= 2**15 else str(int(formula))
        if formula[0] == "size":
            return self._leaves(formula[1])
        text = _IN_C[formula[0]].format(*map(self, formula[1:]))
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"const int64_t {self._names[text]} = {text};")
        return self._names[text]


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "size":
        return sizes[int(formula[1])]
    return _OPERATORS[formula[0]](*(evaluate(part, sizes) for part in formula[1:]))


def sizes_in(formula: Formula) -> set[int]:
    if isinstance(formula, int):
        return set()
    return {formula[1]} if formula[0] == "size" else set[int]().union(*map(sizes_in, formula[1:]))
