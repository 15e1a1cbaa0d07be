"""Skewness and excess kurtosis, with the corrections for bias that pandas makes."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.moments import as_pivot
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.traced import TracedReducer, TypedValue
from graph_ops.definitions.terms import Term
from graph_ops.definitions.terms.scalars import Scalar, cast, maximum, sqrt, where
from graph_ops.definitions.terms.tracing import traced


def _shifted(sums: list[Scalar], gap: Scalar) -> list[Scalar]:
    """From the sums of each power of `d`, starting with the count, to those of `d + gap`."""
    sums = list(sums)
    for start in range(1, len(sums)):  # Pascal's triangle, a diagonal at a time
        for power in range(len(sums) - 1, start - 1, -1):
            sums[power] = sums[power] + gap * sums[power - 1]
    return sums


@dataclass
class _ShapeMoments(Reducer):
    """The state is the sums of the powers of `x - pivot`, from 0 up, and then the pivot, which is one of the taps."""

    degree: int
    dtype: str
    commutative = True

    @property
    def parts(self) -> int:
        return self.degree + 1 + len(as_pivot(traced(Term("x")), self.dtype, "float64")[0])

    def identity(self, dtype: str) -> Any:
        return (0,) * self.parts

    def map(self, x: Scalar) -> Any:
        pivot, distance = as_pivot(x, self.dtype, "float64")
        return cast(1, "float64"), *[distance] * self.degree, *pivot

    def combine(self, earlier: Any, later: Any) -> Any:
        count = self.degree + 1
        pivot = [where(earlier[0] > 0, *pair) for pair in zip(earlier[count:], later[count:], strict=True)]
        gap = where(later[0] > 0, functools.reduce(operator.add, map(operator.sub, later[count:], pivot)), 0)
        return *map(operator.add, earlier, _shifted(later[:count], gap)), *pivot

    def finish(self, state: Any, count: Scalar) -> Any:
        n = maximum(state[0], 1)
        _, _, second, *higher = (each / n for each in _shifted(state[: self.degree + 1], -state[1] / n))
        spread = where(second == 0, 1, second)  # equal values have the results that pandas gives them
        if self.degree == 3:
            value = higher[0] / (spread * sqrt(spread)) * sqrt(n * (n - 1)) / (n - 2)
        else:
            excess = (n * n - 1) * (higher[1] / spread / spread) - 3 * (n - 1) * (n - 1)
            value = where(second == 0, -3, excess / ((n - 2) * (n - 3)))
        return where(n < self.degree, math.nan, value)


def shape_moment(setting: Setting) -> TypedValue:
    reducer = _ShapeMoments(3 if setting.reduction.name == "skew" else 4, setting.dtype)
    found = TracedReducer.of(reducer, ["float64"] * reducer.parts, setting.result_dtype)
    return TypedValue(found, "float64", count=traced(Term("total")))
