"""Plain descriptions of kernels. They key the cache, so running a cached kernel needs no hidet."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from graph_ops.definitions.reducers import Reducer
from schedules.window import Axis, Int


@dataclass(frozen=True)
class Term:
    """An elementwise expression: an ONNX operator's name, or source, operand, pooled or constant."""

    op: str
    dtype: str
    args: tuple[Term, ...] = ()
    value: int | str = 0  # which source, operand or pooled value; or a number as text, so -0.0 != 0.0

    @staticmethod
    def constant(value: float, dtype: str) -> Term:
        return Term("constant", dtype, value=repr(value))

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else Term("Cast", dtype, (self,))


@dataclass(frozen=True)
class Branch:
    """One pool: `results(reduce(element(sources)), operands)`."""

    axes: tuple[Axis, ...]
    reducer: Reducer
    element: Term
    results: tuple[Term, ...]
    counted: tuple[Axis, ...] = ()  # for a gradient, the forward axes


@dataclass(frozen=True)
class PoolSpec:
    """Inputs are the sources, shaped as the pool's input, then the operands, shaped as its output."""

    sources: tuple[str, ...]
    branches: tuple[Branch, ...]
    operands: tuple[str, ...] = ()
    concatenated: bool = False  # along the channels, into one output

    def map_axes(self, change: Callable[[Axis], Axis]) -> PoolSpec:
        branches = tuple(
            Branch(tuple(map(change, b.axes)), b.reducer, b.element, b.results, tuple(map(change, b.counted)))
            for b in self.branches
        )
        return PoolSpec(self.sources, branches, self.operands, self.concatenated)


@dataclass(frozen=True)
class IndexSpec:
    """An operator that reads an index or box tensor beside its values."""

    kind: str  # "unpool", "take", "extreme_gradient" or "roi_max"
    dtype: str
    index_dtype: str
    axes: tuple[Axis, ...]
    scale: float = 1.0

    def map_axes(self, change: Callable[[Axis], Axis]) -> IndexSpec:
        return replace(self, axes=tuple(map(change, self.axes)))


Spec: TypeAlias = PoolSpec | IndexSpec


def erase_sizes(spec: Spec) -> tuple[Spec, tuple[int, ...]]:
    """The spec of the kernel that takes its sizes at run time, and the sizes to give it."""
    sizes: list[Int] = []

    def erase(axis: Axis) -> Axis:
        sizes.extend(axis.sizes())
        return axis.with_sizes([None] * len(axis.size_fields))

    return spec.map_axes(erase), tuple(sizes)


@dataclass(frozen=True)
class Problem:
    """A checked call: the kernel, its leading integer arguments, and what to allocate."""

    spec: Spec
    counts: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    output_dtypes: tuple[str, ...]

    @property
    def is_empty(self) -> bool:
        return math.prod(self.output_shapes[0]) == 0
