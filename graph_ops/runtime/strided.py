"""Runs a pool on arrays that are not dense: in place if their last axis is contiguous, or else a piece at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from graph_ops._schedules.window import Adaptive, Axis, Channels, Columns, Sliding, Whole, ceil_div, spatial
from graph_ops.definitions.borders import stored_indices
from graph_ops.definitions.reducers import IndexedExtreme
from graph_ops.definitions.specs import Border, Pitch, PoolSpec, Problem

SMALL_BYTES = 64 << 10  # copying this takes less than choosing a kernel for its strides
HOST_PIECE_BYTES, DEVICE_PIECE_BYTES = 2 << 20, 128 << 20  # to stay in cache, and to fill a card
_OUTPUTS_PER_SHARED_INPUT = 4  # in a piece, so that its halo adds a quarter at most


class Memory(Protocol):
    """One kind of array, on one device."""

    piece_bytes: int

    def strides(self, array: Any) -> Sequence[int]:
        """In bytes."""

    def is_native(self, array: Any) -> bool:
        """Whether a kernel could use its elements where they are."""

    def dense(self, array: Any) -> Any: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Any: ...

    def run(self, problem: Problem, inputs: Sequence[Any], outputs: Sequence[Any], any_size: bool) -> None:
        """With `any_size`, by the kernel that takes its sizes at run time."""


def takes(problem: Problem, x: Any) -> bool:
    """Whether it is a pool of `x` alone, not a gradient, and too large to be simply copied."""
    spec = problem.spec
    is_pool = isinstance(spec, PoolSpec) and len(spec.sources) == 1 and not (spec.operands or spec.branches[0].counted)
    return is_pool and x.nbytes >= SMALL_BYTES


def _steps(memory: Memory, array: Any) -> list[float]:
    """In elements. An axis of one element gets the step that it would have in a dense array."""
    steps: list[float] = []
    inner = 1.0
    for size, stride in zip(reversed(array.shape), reversed(memory.strides(array)), strict=True):
        steps.insert(0, inner if size == 1 else stride / array.itemsize)
        inner = steps[0] * size
    return steps


def joins(memory: Memory, array: Any, axis: int) -> bool:
    """Whether this axis and the next are one in memory."""
    steps = _steps(memory, array)
    return bool(steps[axis] == steps[axis + 1] * array.shape[axis + 1])


def is_dense(memory: Memory, array: Any) -> bool:
    wanted = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    return memory.is_native(array) and _steps(memory, array) == wanted


@dataclass(frozen=True)
class _Cut:
    """Part of one dimension: what is read, what is written, and the axis and border between them."""

    read: Any
    written: slice
    axis: Axis | None = None
    border: Border | None = None


def _cut(axis: Axis | None, border: Border | None, start: int, stop: int) -> _Cut:
    written = slice(start, stop)
    if axis is None or stop - start == axis.out:
        return _Cut(slice(None) if axis else written, written, axis, border)
    if isinstance(axis, Channels):
        return _Cut(written, written, Columns(stop - start, stop - start))
    assert isinstance(axis, Sliding)
    first = axis.origin(start)
    low, high = max(first, 0), min(first + axis.span(stop - start), axis.size)
    part = replace(axis, size=high - low, out=stop - start, begin=low - first, end=axis.end * (high == axis.size))
    if border is None:
        return _Cut(slice(low, high), written, part)
    low, high = low - border.begin, high - border.begin
    if border.mode == "constant" or (low >= 0 and high <= border.size):
        kept = range(border.size)[max(low, 0) : max(high, 0)]
        return _Cut(slice(kept.start, kept.stop), written, part, Border(len(kept), max(-low, 0), border.mode))
    return _Cut(stored_indices(low, high, border.size, border.mode), written, part, Border(high - low, 0, border.mode))


class _Run:
    """Every array has the planes' dimensions, and then one for each axis. A parameter has one only for channels."""

    def __init__(self, memory: Memory, problem: Problem, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        assert isinstance(problem.spec, PoolSpec)
        self.memory, self.problem, self.spec, (self.branch,) = memory, problem, problem.spec, problem.spec.branches
        sizes, axes = [size for size in inputs[0].shape if size != 1], self.branch.axes
        self.planes = next(sizes[:n] for n in range(len(sizes) + 1) if math.prod(sizes[:n]) == problem.counts[0])
        channels = axes[len(spatial(axes)) :]
        if isinstance(axes[0], Whole):
            pooled = sizes[len(self.planes) : len(sizes) - len(channels)]
            shaped = inputs[0].reshape(sizes)
            if not all(joins(memory, shaped, len(self.planes) + n) for n in range(len(pooled) - 1)):
                axes = (*(Adaptive(size, 1) for size in pooled), *channels)
        self.axes, self.borders = axes, [*self.spec.borders, *[None] * len(axes)][: len(axes)]
        stored = [(border or axis).size for axis, border in zip(axes, self.borders, strict=True)]
        count = len(self.spec.sources)
        self.sources = [array.reshape([*self.planes, *stored]) for array in inputs[:count]]
        self.parameters = [array.reshape([*self.planes, *(a.size for a in channels)]) for array in inputs[count:]]
        self.outs = [*self.planes, *(axis.out for axis in axes)]
        self.outputs = [array.reshape(self.outs) for array in outputs]

    def _launch(self, spec: PoolSpec, inputs: Sequence[Any], outputs: Sequence[Any], any_size: bool) -> None:
        planes = math.prod(outputs[0].shape[: -len(self.axes)])
        read, written = (tuple(tuple(array.shape) for array in arrays) for arrays in (inputs, outputs))
        problem = replace(self.problem, spec=spec, counts=(planes,), input_shapes=read, output_shapes=written)
        self.memory.run(problem, inputs, outputs, any_size)

    def _spec(self, axes: Sequence[Any], borders: Sequence[Border | None]) -> PoolSpec:
        branches = (replace(self.branch, axes=tuple(axes)),)
        return replace(self.spec, branches=branches, borders=tuple(borders) if any(borders) else ())

    def in_place(self) -> bool:
        """False if it cannot be done. Leading dimensions that are not one in memory take a call each."""
        memory, first, lead = self.memory, self.sources[0], len(self.planes)
        steps = _steps(memory, first)
        if not all(memory.is_native(each) and _steps(memory, each) == steps for each in self.sources):
            return False
        looped = max((axis + 1 for axis in range(lead - 1) if not joins(memory, first, axis)), default=0)
        is_small = looped and math.prod(first.shape[looped:]) * first.itemsize < SMALL_BYTES
        if is_small or steps[-1] != 1 or not all(is_dense(memory, each) for each in self.outputs):
            return False
        pitches = [
            None if axis < 0 or joins(memory, first, axis) else Pitch(int(steps[axis]))
            for axis in range(lead - 1, first.ndim - 1)
        ]
        spec = replace(self._spec(self.axes, self.borders), pitches=tuple(pitches) if any(pitches) else ())
        for at in itertools.product(*map(range, self.planes[:looped])):
            inputs = [*(each[at] for each in self.sources), *(memory.dense(each[at]) for each in self.parameters)]
            self._launch(spec, inputs, [each[at] for each in self.outputs], False)
        return True

    def _extents(self, axes: Sequence[Axis | None]) -> list[int]:
        """A piece's outputs. The dimensions that are farthest apart in memory are cut first."""
        first, extents, reads = self.sources[0], list(self.outs), list(self.sources[0].shape)
        steps = _steps(self.memory, first)
        counts_from_the_start = isinstance(self.branch.reducer, IndexedExtreme) or self.branch.counted
        for number in sorted(range(len(axes)), key=lambda number: -abs(steps[number])):
            axis, out = axes[number], self.outs[number]
            fewest = 1
            if axis and not isinstance(axis, Channels):
                if not isinstance(axis, Sliding) or axis.oversized or counts_from_the_start:
                    continue
                fewest = max(ceil_div(_OUTPUTS_PER_SHARED_INPUT * (axis.extent - axis.stride), axis.stride), 1)
            wanted = out * self.memory.piece_bytes // (math.prod(reads) * first.itemsize)
            extents[number] = ceil_div(out, ceil_div(out, max(wanted, fewest)))
            reads[number] = ceil_div(reads[number] * extents[number], out)
            if wanted >= fewest:
                break
        return extents

    def in_pieces(self, check: Callable[[Any], None] | None) -> None:
        memory, lead = self.memory, len(self.planes)
        axes, borders = [*[None] * lead, *self.axes], [*[None] * lead, *self.borders]
        cuts = [
            [_cut(axis, border, start, min(start + extent, out)) for start in range(0, out, extent)]
            for axis, border, out, extent in zip(axes, borders, self.outs, self._extents(axes), strict=True)
        ]
        for piece in itertools.product(*cuts):
            written = tuple(cut.written for cut in piece)
            inputs = [_taken(each, [cut.read for cut in piece]) for each in self.sources]
            inputs += [each[(*written[:lead], *written[-1:])[: each.ndim]] for each in self.parameters]
            wanted = [each[written] for each in self.outputs]
            outputs = [
                wanted[n] if n < len(wanted) and is_dense(memory, wanted[n]) else memory.empty(wanted[0].shape, dtype)
                for n, dtype in enumerate(self.problem.output_dtypes)
            ]
            spec = self._spec([cut.axis for cut in piece[lead:]], [cut.border for cut in piece[lead:]])
            self._launch(spec, [*map(memory.dense, inputs)], outputs, any(len(own) > 1 for own in cuts))
            if check:
                check(outputs[-1])
            for array, result in zip(wanted, outputs, strict=False):
                if array is not result:
                    array[...] = result


def _taken(array: Any, reads: Sequence[Any]) -> Any:
    array = array[tuple(read if isinstance(read, slice) else slice(None) for read in reads)]
    for axis, read in enumerate(reads):
        array = array if isinstance(read, slice) else array[(*[slice(None)] * axis, read)]
    return array


def run(
    memory: Memory,
    problem: Problem,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    check: Callable[[Any], None] | None = None,
) -> None:
    """With a `check`, the last result is given to that a piece at a time, and is not among the `outputs`."""
    if not problem.is_empty:
        pool = _Run(memory, problem, inputs, outputs)
        if check or not pool.in_place():
            pool.in_pieces(check)
