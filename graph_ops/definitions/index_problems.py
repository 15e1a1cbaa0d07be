"""The problems of the operators that take indices or boxes beside their input. Their windows give the output's size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graph_ops._schedules.window import Adaptive, Fractional, Whole
from graph_ops.definitions.dtypes import ALL, FLOATS, Array, float_info, numpy_dtype, require_dtype
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import IndexSpec, Problem
from graph_ops.definitions.windows import Shape, check_size
from graph_ops.errors import ArgumentError


def check_unpool_indices(indices: Array, size: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise ArgumentError(f"indices holds {wrong}, but the positions it may name are 0 to {size - 1}")


def check_rois(rois: Array, batch: int) -> None:
    for number in np.flatnonzero(~(np.isfinite(rois).all(axis=1) & (rois[:, 0] >= 0) & (rois[:, 0] < batch)))[:1]:
        row = [float(value) for value in rois[number]]
        raise ArgumentError(f"row {number} of rois is {row}; it must be finite, with a batch id from 0 to {batch - 1}")


def _moving(request: Request, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    """Unpooling puts each value at the position in its plane that its index names, and zeros elsewhere.

    "take" is its transpose: each output is the element that its index names, or zero if that is out of range.
    """
    request = request._replace(window=request.window._replace(may_be_empty=True))
    name, geometry = request.reduction.name, Geometry.of(request, shapes[0])
    require_dtype(dtypes[0], ALL)
    require_dtype(dtypes[1], ("int64", "int32"), "indices")
    if name == "unpool" and str(shapes[1]) != str(shapes[0]):  # as text, since hidet's symbols have no truth value
        raise ArgumentError(f"indices has shape {tuple(shapes[1])}, but the input has shape {tuple(shapes[0])}")
    axes = geometry.with_channels([Whole(math.prod(geometry.spatial)), Whole(math.prod(geometry.pooled))])
    # Values are only moved, so one kernel serves every type of the same width.
    spec = IndexSpec(name, f"uint{8 * numpy_dtype(dtypes[0]).itemsize}", dtypes[1], axes)
    inputs = geometry.input_shape, geometry.input_shape if name == "unpool" else geometry.output_shape
    outputs = (geometry.output_shape,)
    return Problem(spec, geometry.counts, inputs, outputs, (dtypes[0],), tuple(dtypes), order=geometry.order)


def _fractional_max(request: Request, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    """The second input has a random sample for each plane and axis."""
    geometry, dtype = Geometry.of(request, shapes[0]), dtypes[0]
    require_dtype(dtype, FLOATS)
    kernel = [axis.kernel for axis in request.window.pooled]
    places = list(zip(geometry.spatial, geometry.pooled, kernel, strict=True))
    if any(not 1 <= out <= size - k + 1 for size, out, k in places):
        raise ArgumentError(
            f"output_size is {list(geometry.pooled)}; with kernel_size {kernel} on the sizes {list(geometry.spatial)}, "
            "each must be from 1 to size - kernel + 1"
        )
    precision = min(2 ** (float_info(dtype).nmant - 1), 2**30)
    spec = IndexSpec("fractional_max", dtype, dtype, tuple(Fractional(n, o, False, k, precision) for n, o, k in places))
    inputs, outputs = (geometry.input_shape, (*geometry.planes, len(kernel))), (geometry.output_shape,) * 2
    return Problem(spec, geometry.counts, inputs, outputs, (dtype, "int64"), (dtype, dtype))


def fractional_gradient_problem(forward: Problem) -> Problem:
    """Sends each output's gradient to the element that its index names."""
    assert isinstance(forward.spec, IndexSpec)
    spec, dtypes = replace(forward.spec, kind="extreme_gradient", index_dtype="int64"), forward.output_dtypes
    return Problem(spec, forward.counts, forward.output_shapes, forward.input_shapes[:1], dtypes[:1], dtypes)


def _roi_max(request: Request, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    (shape, boxes), scale = map(tuple, shapes), request.reduction.argument or 0.0
    require_dtype(dtypes[0], FLOATS)
    require_dtype(dtypes[1], FLOATS, "rois")
    if len(shape) != 4 or 0 in shape[2:]:
        raise ArgumentError(f"the input has shape {shape}; it must be (N, C, H, W) with H and W above 0")
    if boxes[1:] != (5,):
        raise ArgumentError(f"rois has shape {boxes}; it must be (R, 5), each row (batch, x1, y1, x2, y2)")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"spatial_scale is {scale}; it must be positive and finite")
    pooled = [axis.bins for axis in request.window.pooled]
    check_size("the output", output := (boxes[0], shape[1], *pooled))
    spec = IndexSpec("roi_max", dtypes[0], dtypes[1], tuple(map(Adaptive, shape[2:], pooled)), scale)
    return Problem(spec, (boxes[0], *shape[:2]), (shape, boxes), (output,), (dtypes[0],), tuple(dtypes))


INDEX_OPERATORS: dict[str, Callable[[Request, Sequence[Shape], Sequence[str]], Problem]] = {
    "unpool": _moving,
    "take": _moving,
    "fractional_max": _fractional_max,
    "roi_max": _roi_max,
}
