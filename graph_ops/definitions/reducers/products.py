"""Products, whose partial results may leave their type's range where the whole does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.setting import Setting
from graph_ops.definitions.reducers.traced import TracedReducer, TypedValue
from graph_ops.definitions.terms.scalars import Scalar, both, cast, maximum, minimum, where

_STEP = 2.0**500  # two factors within this and its inverse have a normal product
_BEYOND_INTEGERS = 2.0**100


def _normalised(factor: Scalar, steps: Scalar) -> tuple[Scalar, Scalar]:
    is_large, is_small, one = abs(factor) > _STEP, both(abs(factor) < 1 / _STEP, factor != 0), cast(1, "float64")
    scale = where(is_large, one / _STEP, where(is_small, one * _STEP, one))
    return factor * scale, steps + where(is_large, one, where(is_small, -one, 0))


class _FloatProduct(Reducer):
    """The state is a factor of moderate size, and how many times `_STEP` multiplies it."""

    commutative = True

    def identity(self, dtype: str) -> Any:
        return 1, 0

    def map(self, x: Scalar) -> Any:
        return _normalised(*_normalised(cast(x, "float64"), cast(0, "float64")))

    def combine(self, earlier: Any, later: Any) -> Any:
        return _normalised(earlier[0] * later[0], earlier[1] + later[1])

    def finish(self, state: Any, count: Scalar) -> Any:
        product, steps = state
        for step in range(4):  # more of them than this give infinity or zero
            product = where(steps > step, product * _STEP, where(steps < -step, product * (1 / _STEP), product))
        return product


@dataclass
class _IntegerProduct(Reducer):
    """The product modulo 2^64, and an estimate of the real one, which differs by that much if it has wrapped."""

    dtype: str
    commutative = True

    def identity(self, dtype: str) -> Any:
        return 1, 1

    def map(self, x: Scalar) -> Any:
        return cast(cast(x, self.dtype), "uint64"), cast(x, "float64")

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier[0] * later[0], maximum(minimum(earlier[1] * later[1], _BEYOND_INTEGERS), -_BEYOND_INTEGERS)

    def finish(self, state: Any, count: Scalar) -> Any:
        exact = cast(state[0], self.dtype)
        return exact, abs(cast(exact, "float64") - state[1]) > 2.0**62


def product(setting: Setting) -> TypedValue:
    if setting.dtype in FLOATS or setting.result_dtype in FLOATS:
        return TypedValue(TracedReducer.of(_FloatProduct(), ["float64"] * 2, setting.result_dtype), "float64")
    dtype = "uint64" if setting.dtype.startswith("u") else "int64"
    return TypedValue(TracedReducer.of(_IntegerProduct(dtype), ["uint64", "float64"], setting.result_dtype), dtype)
