"""Checks a call against its input's shape and type, and works out its results. Nothing is computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graph_ops.definitions.dtypes import ALL, FLOATS, numpy_dtype, require_dtype, widened
from graph_ops.definitions.reducers import Average, AverageGradient, IndexedExtreme, Norm, Reducer
from graph_ops.definitions.specs import Branch, IndexSpec, PoolSpec, Problem, Term
from graph_ops.definitions.windows import Window, check_size
from graph_ops.errors import ArgumentError
from schedules.window import Adaptive, Axis, Channels, Int, Whole

Shape: TypeAlias = tuple[Int, ...]
_INT32_PLANE = 2**30


@dataclass(frozen=True)
class Layout:
    """A shape taken apart: `(*planes, *spatial)`, or `(*planes, *spatial, channels)`."""

    planes: Shape
    spatial: Shape
    channels: Shape

    @staticmethod
    def of(shape: Sequence[Int], rank: int, channels_last: bool) -> Layout:
        if len(shape) not in (rank + 1, rank + 2):
            raise ArgumentError(
                f"the input has shape {tuple(shape)}; {rank}-D pooling takes {rank + 2} axes, or {rank + 1} unbatched"
            )
        stop = len(shape) - channels_last
        return Layout(tuple(shape[: stop - rank]), tuple(shape[stop - rank : stop]), tuple(shape[stop:]))

    def resized(self, spatial: Sequence[Int]) -> Shape:
        return (*self.planes, *spatial, *self.channels)

    def with_channels(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return (*axes, *(Channels(count, count) for count in self.channels if count != 1))

    @property
    def counts(self) -> tuple[int, ...]:
        return (math.prod(self.planes),)


@dataclass(frozen=True)
class Pool:
    """A pooling operator: a window and a reducer."""

    window: Window
    reducer: Reducer
    channels_last: bool = False
    absolute: bool = False  # pool |x|
    index_dtype: str = "int64"

    def layout(self, shape: Sequence[Int]) -> Layout:
        return Layout.of(shape, self.window.rank, self.channels_last)

    def output_shape(self, shape: Sequence[Int]) -> Shape:
        layout = self.layout(shape)
        return layout.resized(self.window.output_sizes(layout.spatial))

    def branch(self, shape: Sequence[int], element: Term, has_siblings: bool = False) -> Branch:
        """Its results are the pooled value, and the index if the reducer has one."""
        require_dtype(element.dtype, self.reducer.dtypes)
        check_size("the input", shape)
        check_size("the output", self.output_shape(shape))
        layout, reducer, dtype = self.layout(shape), self.reducer, element.dtype
        element = Term("Abs", dtype, (element,)) if self.absolute else element
        element = element.cast("uint8") if dtype == "bool" else element
        results = [Term("pooled", element.dtype).cast(dtype)]
        if isinstance(reducer, IndexedExtreme):
            wide = numpy_dtype(dtype).itemsize == 8 or math.prod(layout.spatial) > _INT32_PLANE
            column_major = layout.spatial if reducer.column_major else ()
            reducer = replace(reducer, rank_dtype="int64" if wide else "int32", column_major=column_major)
            results.append(Term("pooled", self.index_dtype, value=1))
        axes = self.window.axes(layout.spatial, may_flatten=not has_siblings)
        return Branch(layout.with_channels(axes), reducer, element, tuple(results))

    def problem(self, shape: Sequence[int], dtype: str) -> Problem:
        branch = self.branch(shape, Term("source", dtype))
        dtypes = tuple(result.dtype for result in branch.results)
        shapes = (self.output_shape(shape),) * len(dtypes)
        return Problem(PoolSpec((dtype,), (branch,)), self.layout(shape).counts, (tuple(shape),), shapes, dtypes)

    def gradient(self, shape: Sequence[int], dtype: str) -> Problem:
        """The gradient for an input of `shape`, gathered from the windows that hold each element.

        Its inputs are the output's gradient, then an extreme's indices, or a norm's output and input.
        """
        layout, reducer, shape, pooled_shape = self.layout(shape), self.reducer, tuple(shape), self.output_shape(shape)
        forward = layout.with_channels(self.window.axes(layout.spatial))
        if isinstance(reducer, IndexedExtreme):
            routed = IndexSpec("extreme_gradient", dtype, self.index_dtype, forward)
            return Problem(routed, layout.counts, (pooled_shape,) * 2, (shape,), (dtype,))
        backward = tuple(axis.transposed() for axis in forward)
        if isinstance(reducer, Average):
            sharing = AverageGradient(reducer.count_padding, reducer.divisor)
            branch = Branch(backward, sharing, Term("source", dtype), (Term("pooled", dtype),), forward)
            return Problem(PoolSpec((dtype,), (branch,)), layout.counts, (pooled_shape,), (shape,), (dtype,))
        assert isinstance(reducer, Norm)
        spec = PoolSpec((dtype, dtype), (_norm_gradient(reducer, dtype, backward, forward),), (dtype,))
        return Problem(spec, layout.counts, (pooled_shape, pooled_shape, shape), (shape,), (dtype,))


def _norm_gradient(norm: Norm, dtype: str, backward: tuple[Axis, ...], forward: tuple[Axis, ...]) -> Branch:
    """dy/dx = (volume / count) * y**(1 - p) * x**(p - 1), and 0 where y is 0."""
    wide = widened(dtype)
    gradient, y = (Term("source", dtype, value=index).cast(wide) for index in range(2))
    zero = Term.constant(0.0, wide)

    def times(a: Term, b: Term) -> Term:
        return Term("Mul", wide, (a, b))

    def power(base: Term, exponent: float) -> Term:
        return Term("Pow", wide, (base,), repr(exponent))

    share = times(times(gradient, Term.constant(float(norm.volume or 1), wide)), power(y, 1.0 - norm.p))
    element = Term("Where", wide, (Term("Equal", "bool", (y, zero)), zero, share))
    result = times(Term("pooled", wide), power(Term("operand", dtype).cast(wide), norm.p - 1.0))
    return Branch(backward, AverageGradient(), element, (result.cast(dtype),), forward)


def _bits(dtype: str) -> str:
    """Operators that only move values need one kernel for each width."""
    return f"uint{8 * numpy_dtype(dtype).itemsize}"


def _check_indices(shape: Shape, index_shape: Shape, index_dtype: str) -> None:
    require_dtype(index_dtype, ("int64", "int32"), "indices")
    if tuple(index_shape) != tuple(shape):
        raise ArgumentError(f"indices has shape {tuple(index_shape)}, but the input has shape {tuple(shape)}")


def unpool_problem(layout: Layout, spatial: Shape, dtype: str, index_shape: Shape, index_dtype: str) -> Problem:
    """Each value goes to the position in its plane that its index names; the rest is zero."""
    require_dtype(dtype, ALL)
    shape = layout.resized(layout.spatial)
    _check_indices(shape, index_shape, index_dtype)
    check_size("the output", layout.resized(spatial))
    axes = layout.with_channels([Whole(math.prod(layout.spatial)), Whole(math.prod(spatial))])
    spec = IndexSpec("unpool", _bits(dtype), index_dtype, axes)
    return Problem(spec, layout.counts, (shape, shape), (layout.resized(spatial),), (dtype,))


def take_problem(layout: Layout, spatial: Shape, dtype: str, index_dtype: str) -> Problem:
    """Each output is the element of its plane that its index names, or zero for no element."""
    axes = layout.with_channels([Whole(math.prod(layout.spatial)), Whole(math.prod(spatial))])
    shapes = (layout.resized(layout.spatial), layout.resized(spatial))
    return Problem(IndexSpec("take", _bits(dtype), index_dtype, axes), layout.counts, shapes, shapes[1:], (dtype,))


def roi_problem(shape: Shape, dtype: str, roi_shape: Shape, roi_dtype: str, pooled: Shape, scale: float) -> Problem:
    require_dtype(dtype, FLOATS)
    require_dtype(roi_dtype, FLOATS, "rois")
    if len(shape) != 4 or 0 in shape[2:]:
        raise ArgumentError(f"the input has shape {tuple(shape)}; it must be (N, C, H, W) with H and W above 0")
    if len(roi_shape) != 2 or roi_shape[1] != 5:
        raise ArgumentError(f"rois has shape {tuple(roi_shape)}; it must be (R, 5), each row (batch, x1, y1, x2, y2)")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"spatial_scale is {scale}; it must be positive and finite")
    output = (roi_shape[0], shape[1], *pooled)
    check_size("the output", output)
    spec = IndexSpec("roi_max", dtype, roi_dtype, tuple(map(Adaptive, shape[2:], pooled)), scale)
    return Problem(spec, (roi_shape[0], shape[0], shape[1]), (tuple(shape), tuple(roi_shape)), (output,), (dtype,))
