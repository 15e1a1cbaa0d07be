"""What a built-in statistic is told, so that it can choose its accumulators."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graph_ops.definitions.dtypes import (
    FLOATS,
    stored_as,
    value_range,
    widened,
)
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.traced import Homogeneity, JointHomogeneity, TracedReducer, TypedValue
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import TapCount


class Setting(NamedTuple):
    reduction: Reduction
    dtype: str
    result_dtype: str
    taps: TapCount
    has_surrogates: bool = False

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.dtype, *self.reduction.other_dtypes

    @property
    def float_accumulator(self) -> str:
        is_narrow = self.dtype in FLOATS and all(
            input_dtype in (*FLOATS, "bool") and input_dtype != "float64" for input_dtype in self.dtypes
        )
        needs_range = self.result_dtype == "float64" or self.reduction.has_extreme_weights
        return "float32" if is_narrow and not needs_range else "float64"

    def in_floats(
        self, reducer: Reducer, wide: str, parts: int, homogeneity: Homogeneity | JointHomogeneity
    ) -> TypedValue:
        """Accumulators with no more range than the input's can overflow, so they get the `homogeneity` to repair it."""
        may_overflow = wide in self.dtypes or ("bfloat16" in self.dtypes and wide == "float32")
        found = TracedReducer.of(
            reducer, [wide] * parts, self.result_dtype, bool(self.reduction.weights), len(self.dtypes)
        )
        return TypedValue(replace(found, homogeneity=homogeneity) if may_overflow else found, wide, weight_dtype=wide)

    def in_own_type(self, reducer: Reducer) -> TypedValue:
        wide = stored_as(widened(self.dtype))
        return TypedValue(TracedReducer.of(reducer, [wide], self.result_dtype), wide, value_range(self.dtype))
