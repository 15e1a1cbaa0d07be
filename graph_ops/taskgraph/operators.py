"""The pooling operators of a graph, before the shapes of their inputs are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graph_ops.definitions.borders import Bordering
from graph_ops.definitions.dtypes import FLOATS, require_dtype
from graph_ops.definitions.index_problems import roi_problem, unpool_problem
from graph_ops.definitions.layouts import Layout, Shape
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.reducers import Extreme, Reducer
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.windows import AdaptiveWindow, SlidingWindow, check_rank, is_symbolic
from graph_ops.errors import ArgumentError


@dataclass(frozen=True)
class PoolOperator:
    window: SlidingWindow | None  # None: global, over however many axes the input has
    reducer: Reducer
    channels_last: bool = False
    batched: bool = True
    empty_axes: tuple[int, ...] = ()  # spatial axes that may have no elements, since it stands for a Pad or a reduction
    bordering: Bordering | None = None

    @property
    def keeps_size(self) -> bool:
        return self.window is not None and self.window.keeps_size and not self.bordering

    def bind(self, shape: Sequence[int], dtype: str) -> Pool:
        rank = len(shape) - 1 - self.batched
        if not isinstance(self.reducer, Extreme):
            require_dtype(dtype, FLOATS)
        if rank != (self.window.rank if self.window else max(rank, 1)):
            wanted = f"{self.window.rank}, as kernel_shape has" if self.window else "at least 1"
            raise ArgumentError(f"the input has shape {tuple(shape)}; its spatial axes must number {wanted}")
        check_rank(rank)
        return Pool(self.window or AdaptiveWindow((1,) * rank), self.reducer, self.channels_last)

    def without_indices(self) -> PoolOperator:
        return replace(self, reducer=Extreme(self.reducer.largest)) if isinstance(self.reducer, Extreme) else self


@dataclass(frozen=True)
class UnpoolOperator:
    window: SlidingWindow

    def problem(self, shape: Shape, dtypes: Sequence[str], requested: Shape) -> Problem:
        """`requested` is the output's shape, if the node has that input."""
        window = self.window
        if len(shape) != window.rank + 2:
            raise ArgumentError(f"the input has shape {tuple(shape)}, but kernel_shape has {window.rank} values")
        sizes = window.unpooled_sizes(shape[2:])
        if dtypes[2:]:
            require_dtype(dtypes[2], ("int64",), "output_shape")
        result = [*shape[:2], *(requested[2:] if dtypes[2:] else sizes)]
        if len(result) != len(shape) or any(not is_symbolic(n) and n < 1 for n in result[2:]):
            raise ArgumentError(f"the output's shape would be {result[:12]}, which does not suit an input of {shape}")
        # The indices address the whole tensor, so it is one plane.
        return unpool_problem(Layout((), tuple(shape), ()), tuple(result), dtypes[0], shape, dtypes[1])


@dataclass(frozen=True)
class RoiOperator:
    pooled_shape: tuple[int, ...]
    scale: float

    def problem(self, shape: Shape, dtypes: Sequence[str], boxes: Shape) -> Problem:
        return roi_problem(shape, dtypes[0], (*boxes, 5), dtypes[1], self.pooled_shape, self.scale)


Operator: TypeAlias = PoolOperator | UnpoolOperator | RoiOperator
