"""The functions that take indices or boxes beside their input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import array_kinds, dispatch, forks
from graph_ops.definitions.calls import Call, fractional_sizes, integers, sliding_window, unpooled_sizes
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.index_problems import (
    check_rois,
    check_unpool_indices,
    fractional_problem,
    roi_problem,
    unpool_problem,
)
from graph_ops.definitions.layouts import Layout
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.windows import is_symbolic
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.functional.pooling import Pads, Sizes, named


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
        if channels_last and isinstance(output_size, (list, tuple)) and len(output_size) == rank + 2:
            output_size = output_size[1:-1]
        if array_kinds.is_torch(input):
            call = Call("unpool", rank, channels_last, kernel_size, False, stride, padding)
            return array_kinds.for_torch().unpool(call, input, indices, output_size, out, target)
        window = sliding_window(rank, kernel_size, stride, padding, 1, False)

        def sizes_for(shape: Sequence[int]) -> tuple[Layout, tuple[int, ...]]:
            layout = Layout.of(shape, rank, bool(channels_last))
            return layout, tuple(
                n if is_symbolic(n) else int(n) for n in unpooled_sizes(window, layout.spatial, output_size)
            )

        def describe(shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]) -> Problem:
            problem = unpool_problem(*sizes_for(shapes[0]), dtypes[0], shapes[1], dtypes[1])
            # The kernel checks as it goes, which is faster, but by then it has changed `out`.
            if isinstance(indices, np.ndarray) and out is not None:
                check_unpool_indices(indices, math.prod(sizes_for(shapes[0])[1]))
            return problem

        return dispatch.run(describe, [input, indices], out, target, tune)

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
        if array_kinds.is_torch(input):
            arguments = input, kernel_size, output_size, output_ratio, return_indices, _random_samples
            return array_kinds.for_torch().fractional(rank, *arguments, target)
        array_kinds.kind_of(input)
        pooled = fractional_sizes(Layout.of(input.shape, rank, False).spatial, output_size, output_ratio)
        problem = fractional_problem(input.shape, dtype_name(input), integers("kernel_size", kernel_size, rank), pooled)
        samples, wanted = _random_samples, (problem.input_shapes[1], dtype_name(input))
        if samples is None:
            with forks.postponed:  # NumPy imports this module on first use
                drawn = np.random.random(wanted[0])
            samples = dispatch.as_array_like(input, drawn.astype(input.dtype))
        if (given := (getattr(samples, "shape", None), hasattr(samples, "dtype") and dtype_name(samples))) != wanted:
            raise ArgumentError(f"_random_samples has the shape and type {given}; they must be {wanted}")
        results = dispatch.run(lambda *_: problem, [input, samples], None, target, False)
        return results if return_indices else results[0]

    return named(function, f"fractional_max_pool{rank}d")


fractional_max_pool2d, fractional_max_pool3d = (_fractional_max_pool(rank) for rank in (2, 3))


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
    pooled = integers("output_size", output_size, 2)
    if not isinstance(spatial_scale, int | float | np.floating):
        raise ArgumentTypeError(f"spatial_scale is {spatial_scale!r}; it must be a number")

    def describe(shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]) -> Problem:
        problem = roi_problem(shapes[0], dtypes[0], shapes[1], dtypes[1], pooled, float(spatial_scale))
        if isinstance(rois, np.ndarray):
            check_rois(rois, shapes[0][0])
        elif array_kinds.is_torch(rois) and rois.device.type == "cpu":
            check_rois(rois.detach().double().numpy(), shapes[0][0])
        return problem

    return dispatch.run(describe, [input, rois], out, target, False)
