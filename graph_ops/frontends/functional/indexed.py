"""The functions that take indices or boxes beside their input."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import forks
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.index_problems import check_unpool_indices
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.windows import Window, into_bins
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.checks import integers
from graph_ops.frontends.functional.pooling import Pads, Sizes, named
from graph_ops.frontends.layer_arguments import FractionalArguments, UnpoolArguments, spatial_shape
from graph_ops.runtime.prepared import Arguments


def _values_on_host(arguments: Arguments, arrays: Sequence[Any], out: Any) -> Any:
    """The second input as a NumPy array, once its shape and type have passed. It is None if that input is on a GPU."""
    if not all(isinstance(array, np.ndarray) or array_kinds.is_torch(array) for array in arrays):
        return None
    memory = dispatch.shared_memory(arrays, out, "unpooling")
    problem_of(arguments.request(arrays), [tuple(array.shape) for array in arrays], [*map(dtype_name, arrays)])
    return memory.to_numpy(arrays[1]) if memory.storage(arrays[1]).device is None else None


def _max_unpool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        indices: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Pads = 0,
        output_size: Sequence[int] | None = None,
        *,
        out: Any = None,
        channels_last: bool = False,
        target: str | None = None,
        tune: bool = False,
    ) -> Any:
        """Puts each value where its index says, in a plane of zeros. Of equal indices the last wins."""
        arguments = UnpoolArguments(rank, channels_last, kernel_size, stride, padding, output_size)
        if out is None and array_kinds.is_torch(input) and not isinstance(indices, array_kinds.ArrayStandIn):
            return dispatch.for_torch().unpool(arguments, input, indices, target)
        # The kernel checks as it goes, which is faster, but by then it has changed `out`.
        if out is not None and (values := _values_on_host(arguments, (input, indices), out)) is not None:
            check_unpool_indices(values, math.prod(arguments.sizes(input.shape)))
        return dispatch.run(arguments, (input, indices), out, target, tune)

    return named(function, f"max_unpool{rank}d")


max_unpool1d, max_unpool2d, max_unpool3d = (_max_unpool(rank) for rank in (1, 2, 3))


def _fractional_max_pool(rank: int) -> Callable[..., Any]:
    def function(
        input: Any,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Any = None,
        *,
        target: str | None = None,
    ) -> Any:
        """The maximum of windows that start at random. `_random_samples` has one in [0, 1) for each plane and axis."""
        arguments = FractionalArguments(rank, kernel_size, output_size, output_ratio)
        if array_kinds.is_torch(input):
            return dispatch.for_torch().fractional(arguments, input, _random_samples, return_indices, target)
        array_kinds.kind_of(input)
        spatial_shape(input.shape, rank)
        samples, wanted = (
            array_kinds.given("_random_samples", _random_samples),
            ((*(1, *input.shape[:-rank])[-2:], rank), dtype_name(input)),
        )
        if samples is None and array_kinds.is_torch(array_kinds.like(input)):  # in a fused function
            samples = sys.modules["torch"].rand(wanted[0], dtype=input.dtype, device=input.device)
        elif samples is None:
            with forks.postponed:  # NumPy imports this module on first use
                drawn = np.random.random(wanted[0])
            samples = dispatch.as_array_like(input, drawn.astype(input.dtype))
        if (given := (getattr(samples, "shape", None), hasattr(samples, "dtype") and dtype_name(samples))) != wanted:
            raise ArgumentError(f"_random_samples has the shape and type {given}; they must be {wanted}")
        results = dispatch.run(arguments, (input, samples if len(input.shape) > rank + 1 else samples[0]), None, target)
        return results if return_indices else results[0]

    return named(function, f"fractional_max_pool{rank}d")


fractional_max_pool2d, fractional_max_pool3d = (_fractional_max_pool(rank) for rank in (2, 3))


def _into_bins(name: str, output_size: Sizes, spatial_scale: float) -> Request:
    if not isinstance(spatial_scale, (int, float, np.floating)):
        raise ArgumentTypeError(f"spatial_scale is {spatial_scale!r}; it must be a number")
    window = Window(tuple([into_bins(size) for size in integers("output_size", output_size, 2)]))
    return Request(window, Reduction(name, "", float(spatial_scale)))


def max_roi_pool(
    input: Any,
    rois: Any,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    *,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """The maximum of each bin of each box. Rows of `rois` are (batch, x1, y1, x2, y2); an empty bin gives 0."""
    return dispatch.run(_into_bins("roi_max", output_size, spatial_scale), (input, rois), out, target)


def _with_batch_indices(boxes: Sequence[Any], batch: int) -> Any:
    if not 0 < len(boxes) <= batch or any([len(each.shape) != 2 or each.shape[1] != 4 for each in boxes]):  # noqa: C419
        shapes = [tuple(each.shape) for each in boxes]
        raise ArgumentError(
            f"boxes has the shapes {shapes}; it must have an (L, 4) array for each of the {batch} images"
        )
    library = sys.modules["torch"] if array_kinds.is_torch(boxes[0]) else np
    if array_kinds.is_torch(boxes[0]) and boxes[0].itemsize < 4:  # the half types cannot number many images
        boxes = [each.float() for each in boxes]
    rows = [library.concatenate([library.full_like(each[:, :1], n), each], 1) for n, each in enumerate(boxes)]
    return library.concatenate(rows)


def roi_align(
    input: Any,
    boxes: Any,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """torchvision's: the mean of bilinear samples in each bin of each box. The input gets a gradient.

    Rows of `boxes` are (batch, x1, y1, x2, y2). It may also be a list with each image's boxes, as rows of four.
    """
    (samples,) = integers("sampling_ratio", sampling_ratio, 1, -(2**31))
    request = _into_bins("roi_align", output_size, spatial_scale)
    request = request._replace(reduction=request.reduction._replace(samples=max(samples, 0), is_aligned=bool(aligned)))
    if isinstance(boxes, (list, tuple)):
        boxes = _with_batch_indices(boxes, input.shape[0])
    return dispatch.run(request, (input, boxes), out, target)
