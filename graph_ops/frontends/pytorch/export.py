"""While torch.onnx.export traces, a request becomes PyTorch's own calls, which the exporter can write as ONNX nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError
from graph_ops.frontends.layer_arguments import UnpoolArguments
from graph_ops.frontends.pytorch.jit_sizes import untraced

_FAMILIES = {"max": "max_pool", "avg_pool": "avg_pool", "mean": "avg_pool", "lp_pool": "lp_pool"}


def is_under_way() -> bool:
    """Both exporters trace. That is asked first, because `is_in_onnx_export` takes as long as a small kernel."""
    is_traced = not torch.compiler.is_dynamo_compiling() and (torch._C._is_tracing() or torch.compiler.is_exporting())
    return is_traced and torch.onnx.is_in_onnx_export()


def _sliding(reduction: Reduction, axes: Sequence[AxisWindow], x: Tensor) -> Any:
    family, rank, indices = _FAMILIES[reduction.name], len(axes), bool(reduction.index_dtype)
    kernel, stride, dilation = ([*map(int, own)] for own in zip(*(axis[:3] for axis in axes), strict=True))
    pads, ceil_mode = [axis.pads(size) for axis, size in zip(axes, x.shape[-rank:], strict=True)], axes[0].fit == "ceil"
    padding, divisor = [begin for begin, _ in pads], reduction.argument if family == "avg_pool" else None
    is_native = all(begin == end <= length // 2 for (begin, end), length in zip(pads, kernel, strict=True))
    counts_padding = family == "max_pool" or reduction.count_padding or divisor is not None
    if (
        (not is_native and (ceil_mode or indices or not counts_padding))
        or (family != "max_pool" and max(dilation) > 1)
        or (family == "lp_pool" and any(padding))
        or (divisor is not None and ceil_mode)
    ):
        raise ArgumentError(
            f"PyTorch's exporter cannot write {family} with kernel {kernel}, pads {pads} and these options"
        )
    if not is_native:
        sides = [side for pair in reversed(pads) for side in pair]
        x, padding = functional.pad(x, sides, value=-math.inf if family == "max_pool" else 0.0), [0] * rank
    function = getattr(functional, f"{family}{rank}d")
    if family == "max_pool":
        return function(x, kernel, stride, padding, dilation, ceil_mode, return_indices=indices)
    if family == "lp_pool":
        return function(x, reduction.argument, kernel, stride, ceil_mode)
    mean = function(x, kernel, stride, padding, ceil_mode, counts_padding)
    return mean if divisor is None else mean * (math.prod(kernel) / divisor)  # the exporter would drop the divisor


def _over_last_axes(reduction: Reduction, axes: Sequence[AxisWindow], x: Tensor) -> Sequence[Tensor]:
    if reduction.name == "min":
        values, *indices = _over_last_axes(reduction._replace(name="max"), axes, -x)
        return -values, *indices
    if x.dim() - len(axes) not in (1, 2):
        (y,) = _over_last_axes(reduction, axes, x.reshape(-1, 1, *x.shape[-len(axes) :]))
        return [y.reshape(*x.shape[: -len(axes)], *y.shape[2:])]
    if any(axis.fit == "bins" for axis in axes):
        function = getattr(functional, f"adaptive_{_FAMILIES[reduction.name]}{len(axes)}d")
        sizes = [axis.bins if axis.fit == "bins" else None for axis in axes]
        found = function(x, sizes, **({"return_indices": True} if reduction.index_dtype else {}))
    else:
        found = _sliding(reduction, axes, x)
    return found if isinstance(found, tuple) else [found]


def has_a_layer(request: Request) -> bool:
    """Whether one of PyTorch's pooling functions computes the request."""
    reduction, axes = request.reduction, request.window.pooled
    has_options = reduction.skips_taps or reduction.min_count > 1 or reduction.result_dtype or reduction.weights
    is_plain = not (has_options or request.window.footprint or any(axis.mode for axis in axes))
    return reduction.name in (*_FAMILIES, "min") and is_plain and 1 <= len(axes) <= 3


def pool(request: Request, x: Tensor) -> Sequence[Tensor]:
    reduction, axes = request.reduction, request.window.pooled
    given = [number - x.dim() for number, axis in enumerate(request.window.over(x.dim())) if axis is not None]
    if given == list(range(-len(axes), 0)):
        return _over_last_axes(reduction, axes, x)
    order = [*(number for number in range(x.dim()) if number - x.dim() not in given), *(x.dim() + n for n in given)]
    return [y.permute([*map(order.index, range(x.dim()))]) for y in _over_last_axes(reduction, axes, x.permute(order))]


def unpool(arguments: UnpoolArguments, x: Tensor, indices: Tensor) -> Any:
    with untraced():
        axes, sizes = arguments.axes(), arguments.sizes(x.shape)
    if arguments.channels_last or any(axis.begin != axis.end for axis in axes):
        raise ArgumentError("PyTorch's exporter cannot write unpooling with channels_last or uneven padding")
    kernel, stride, _, padding = zip(*(axis[:4] for axis in axes), strict=True)
    return getattr(functional, f"max_unpool{arguments.rank}d")(x, indices, kernel, stride, padding, sizes)
