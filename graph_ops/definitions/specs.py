"""Plain descriptions of kernels. They key the cache, so running a cached kernel needs no hidet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

from graph_ops._schedules.window import Axis, Channels, Int, Sized, Sliding
from graph_ops.definitions.arithmetic import TracedReducer
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.terms import Term

Resize: TypeAlias = Callable[[Any], Any]  # from a Sized record to one of its own kind


@dataclass(frozen=True)
class Border(Sized):
    """An axis has only `size` stored elements, from position `begin`. The rest follow scipy.ndimage's `mode`."""

    size: Int
    begin: Int
    mode: str

    size_fields: ClassVar[tuple[str, ...]] = ("size", "begin")


@dataclass(frozen=True)
class Pitch(Sized):
    elements: Int

    size_fields: ClassVar[tuple[str, ...]] = ("elements",)


@dataclass(frozen=True)
class Branch:
    """One pool: `results(reduce(element(sources)), operands)`."""

    axes: tuple[Axis, ...]
    reducer: Reducer
    element: Term
    results: tuple[Term, ...]
    counted: tuple[Axis, ...] = ()  # the windows whose taps are counted, if not these: a gradient's, or untrimmed ones

    @staticmethod
    def of(
        axes: tuple[Axis, ...],
        reducer: Reducer,
        element: Term,
        results: tuple[Term, ...],
        counted: tuple[Axis, ...] = (),
    ) -> Branch:
        """A window far longer than its input is trimmed, so that its cost follows the input's size."""
        trimmed = tuple(axis.trimmed() if isinstance(axis, Sliding) else axis for axis in axes)
        return Branch(trimmed, reducer, element, results, counted or (() if trimmed == axes else axes))


@dataclass(frozen=True)
class PoolSpec:
    """Inputs are the sources, shaped as the pool's input, then the operands, shaped as its output.

    Then come the parameters, which have a value for each plane and channel.
    """

    sources: tuple[str, ...]
    branches: tuple[Branch, ...]
    operands: tuple[str, ...] = ()
    concatenated: bool = False  # along the channels, into one output
    parameters: tuple[str, ...] = ()
    borders: tuple[Border | None, ...] = ()  # of the sources, on each axis
    fill: Term | None = None  # the first source's value in a constant border. The others' is 0
    pitches: tuple[Pitch | None, ...] = ()  # of the sources' planes, and of each axis, where they are not dense

    def map_axes(self, change: Resize) -> PoolSpec:
        branches = tuple(
            Branch(tuple(map(change, b.axes)), b.reducer, b.element, b.results, tuple(map(change, b.counted)))
            for b in self.branches
        )
        borders = tuple(border and change(border) for border in self.borders)
        pitches = tuple(pitch and change(pitch) for pitch in self.pitches)
        return replace(self, branches=branches, borders=borders, pitches=pitches)


@dataclass(frozen=True)
class IndexSpec:
    """An operator that reads an index or box tensor beside its values."""

    kind: str  # "unpool", "take", "extreme_gradient", "fractional_max" or "roi_max"
    dtype: str
    index_dtype: str
    axes: tuple[Axis, ...]
    scale: float = 1.0

    def map_axes(self, change: Resize) -> IndexSpec:
        return replace(self, axes=tuple(map(change, self.axes)))


@dataclass(frozen=True)
class ChainSpec:
    """The input's gradient for any reducer, from the result's, the input and the parameters."""

    dtype: str
    axes: tuple[Axis, ...]
    taps: tuple[int, ...]  # a bound for each pooled axis
    reducer: TracedReducer

    def map_axes(self, change: Resize) -> ChainSpec:
        return replace(self, axes=tuple(map(change, self.axes)))


@dataclass(frozen=True)
class SourceSpec:
    """A user's task, which is known by the source generated from it."""

    source: str
    details: dict[str, Any] = field(hash=False)

    def map_axes(self, change: Resize) -> SourceSpec:
        return self


Spec: TypeAlias = PoolSpec | IndexSpec | ChainSpec | SourceSpec


def erase_sizes(spec: Spec, only_symbolic: bool = False) -> tuple[Spec, tuple[Int, ...]]:
    """The spec of the kernel that takes its sizes at run time, and the sizes to give it. Channels seldom vary."""
    sizes: list[Int] = []

    def erase(axis: Sized) -> Sized:
        if axis.is_static and (only_symbolic or type(axis) is Channels):
            return axis
        sizes.extend(axis.sizes())
        return axis.with_sizes([None] * len(axis.size_fields))

    return spec.map_axes(erase), tuple(sizes)


def with_sizes(spec: Spec, sizes: Iterable[int]) -> Spec:
    """Undoes `erase_sizes`."""
    left = iter(sizes)
    return spec.map_axes(lambda a: a if a.is_static else a.with_sizes([next(left) for _ in a.size_fields]))


@dataclass(frozen=True)
class Problem:
    """A checked call: the kernel, its leading integer arguments, and what to allocate."""

    spec: Spec
    counts: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    output_dtypes: tuple[str, ...]
    input_dtypes: tuple[str, ...]
    failure: str = ""  # if given, the last output holds flags, and this is the error to raise if any is set

    @property
    def is_empty(self) -> bool:
        return all(0 in shape for shape in self.output_shapes)
