"""Checks the operators that take indices or boxes, and works out their results."""

from __future__ import annotations

import math

import numpy as np

from graph_ops._schedules.window import Adaptive, Fractional, Whole
from graph_ops.definitions.dtypes import ALL, FLOATS, Array, float_info, numpy_dtype, require_dtype
from graph_ops.definitions.layouts import Layout, Shape
from graph_ops.definitions.specs import IndexSpec, Problem
from graph_ops.definitions.windows import check_size
from graph_ops.errors import ArgumentError


def check_unpool_indices(indices: Array, size: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise ArgumentError(f"indices holds {wrong}, but the positions it may name are 0 to {size - 1}")


def check_rois(rois: Array, batch: int) -> None:
    for number in np.flatnonzero(~(np.isfinite(rois).all(axis=1) & (rois[:, 0] >= 0) & (rois[:, 0] < batch)))[:1]:
        row = [float(value) for value in rois[number]]
        raise ArgumentError(f"row {number} of rois is {row}; it must be finite, with a batch id from 0 to {batch - 1}")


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
    return Problem(spec, layout.counts, (shape, shape), (layout.resized(spatial),), (dtype,), (dtype, index_dtype))


def take_problem(layout: Layout, spatial: Shape, dtype: str, index_dtype: str) -> Problem:
    """Each output is the element of its plane that its index names, or zero for no element."""
    require_dtype(dtype, ALL)
    require_dtype(index_dtype, ("int64", "int32"), "indices")
    axes = layout.with_channels([Whole(math.prod(layout.spatial)), Whole(math.prod(spatial))])
    shapes = (layout.resized(layout.spatial), layout.resized(spatial))
    return Problem(
        IndexSpec("take", _bits(dtype), index_dtype, axes),
        layout.counts,
        shapes,
        shapes[1:],
        (dtype,),
        (dtype, index_dtype),
    )


def _fractional_axes(layout: Layout, kernel: Shape, pooled: Shape, dtype: str) -> tuple[Fractional, ...]:
    require_dtype(dtype, FLOATS)
    if any(not 1 <= out <= size - k + 1 for size, k, out in zip(layout.spatial, kernel, pooled, strict=True)):
        raise ArgumentError(
            f"output_size is {list(pooled)}; with kernel_size {list(kernel)} on the sizes {list(layout.spatial)}, "
            "each must be from 1 to size - kernel + 1"
        )
    precision = min(2 ** (float_info(dtype).nmant - 1), 2**30)
    return tuple(
        Fractional(n, out, False, k, precision) for n, k, out in zip(layout.spatial, kernel, pooled, strict=True)
    )


def fractional_problem(shape: Shape, dtype: str, kernel: Shape, pooled: Shape) -> Problem:
    """Its second input has a sample for each plane and axis, and always a batch."""
    layout = Layout.of(shape, len(kernel), False)
    spec = IndexSpec("fractional_max", dtype, dtype, _fractional_axes(layout, kernel, pooled, dtype))
    inputs = tuple(shape), (*(1, *layout.planes)[-2:], len(kernel))
    return Problem(spec, layout.counts, inputs, (layout.resized(pooled),) * 2, (dtype, "int64"), (dtype, dtype))


def fractional_gradient_problem(shape: Shape, dtype: str, kernel: Shape, pooled: Shape) -> Problem:
    layout = Layout.of(shape, len(kernel), False)
    spec = IndexSpec("extreme_gradient", dtype, "int64", _fractional_axes(layout, kernel, pooled, dtype))
    return Problem(spec, layout.counts, (layout.resized(pooled),) * 2, (tuple(shape),), (dtype,), (dtype, "int64"))


def roi_problem(shape: Shape, dtype: str, roi_shape: Shape, roi_dtype: str, pooled: Shape, scale: float) -> Problem:
    require_dtype(dtype, FLOATS)
    require_dtype(roi_dtype, FLOATS, "rois")
    if len(shape) != 4 or 0 in shape[2:]:
        raise ArgumentError(f"the input has shape {tuple(shape)}; it must be (N, C, H, W) with H and W above 0")
    if tuple(roi_shape[1:]) != (5,):
        raise ArgumentError(f"rois has shape {tuple(roi_shape)}; it must be (R, 5), each row (batch, x1, y1, x2, y2)")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"spatial_scale is {scale}; it must be positive and finite")
    output = (roi_shape[0], shape[1], *pooled)
    check_size("the output", output)
    spec = IndexSpec("roi_max", dtype, roi_dtype, tuple(map(Adaptive, shape[2:], pooled)), scale)
    return Problem(
        spec,
        (roi_shape[0], shape[0], shape[1]),
        (tuple(shape), tuple(roi_shape)),
        (output,),
        (dtype,),
        (dtype, roi_dtype),
    )
