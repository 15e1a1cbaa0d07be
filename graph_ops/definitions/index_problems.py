"""The problems of the operators that take indices or boxes beside their input. Their windows give the output's size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from graph_ops._schedules.window import Fractional, Whole, is_exactly
from graph_ops.definitions.dtypes import ALL, FLOATS, Array, float_info, numpy_dtype, require_dtype, widened
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import IndexSpec, Problem, RegionSpec
from graph_ops.definitions.windows import Shape, check_size
from graph_ops.errors import ArgumentError

_MOST_BINS = 1024


def check_unpool_indices(indices: Array, size: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise ArgumentError(f"indices holds {wrong}, but the positions it may name are 0 to {size - 1}")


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


def _regions(request: Request, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    """The boxes follow the input, and then any batch indices. A gradient's window gives the image's batch and size."""
    reduction, (shape, boxes, *indices) = request.reduction, map(tuple, shapes)
    kind, scale = reduction.name.removeprefix("roi_"), reduction.argument or 0.0
    require_dtype(dtypes[0], FLOATS)
    require_dtype(dtypes[1], FLOATS, "rois")
    if len(shape) != 4 or 0 in shape[2:]:
        raise ArgumentError(f"the input has shape {shape}; it must be (N, C, H, W) with H and W above 0")
    if boxes[1:] != (5 - len(indices),):
        row = "(x1, y1, x2, y2)" if indices else "(batch, x1, y1, x2, y2)"
        raise ArgumentError(f"rois has shape {boxes}; it must be (R, {5 - len(indices)}), each row {row}")
    if indices:
        require_dtype(dtypes[2], ("int64",), "batch_indices")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"spatial_scale is {scale}; it must be positive and finite")
    sizes, dtype = [axis.bins for axis in request.window.pooled], dtypes[0]
    image, pooled = shape, (boxes[0], shape[1], *sizes)
    if kind == "align_gradient":
        image, pooled, dtype = (sizes[0], shape[1], *sizes[1:]), (boxes[0], *shape[1:]), widened(dtype)
    if kind != "max" and not (max(pooled[2:]) <= _MOST_BINS and 0 <= reduction.samples <= _MOST_BINS):
        raise ArgumentError(
            f"output_size is {pooled[2:]} and sampling_ratio {reduction.samples}; each may be up to {_MOST_BINS}"
        )
    if is_exactly(image[0], 0) and not is_exactly(boxes[0], 0):
        raise ArgumentError("the batch index of box 0 is out of range, since the input has no image")
    given, output = (pooled, image) if kind == "align_gradient" else (image, pooled)
    check_size("the output", output)
    axes, options = tuple(map(Whole, image[2:])), (reduction.samples, reduction.is_aligned, bool(indices))
    spec = RegionSpec(kind, dtypes[0], dtypes[1], axes, pooled[2:], scale, *options)
    return Problem(
        spec, (boxes[0], *image[:2]), (given, boxes, *[boxes[:1]] * len(indices)), (output,), (dtype,), tuple(dtypes)
    )


REGION_OPERATORS = ("roi_max", "roi_align", "roi_align_max", "roi_align_gradient")
INDEX_OPERATORS: dict[str, Callable[[Request, Sequence[Shape], Sequence[str]], Problem]] = {
    "unpool": _moving,
    "take": _moving,
    "fractional_max": _fractional_max,
    **dict.fromkeys(REGION_OPERATORS, _regions),
}
