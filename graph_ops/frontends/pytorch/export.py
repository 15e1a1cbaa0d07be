"""While torch.onnx.export traces, a request becomes PyTorch's own calls, which the exporter can write as ONNX nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graph_ops.definitions.requests import Request
from graph_ops.definitions.windows import AxisWindow, Window
from graph_ops.errors import ArgumentError
from graph_ops.frontends.layer_arguments import UnpoolArguments
from graph_ops.frontends.pytorch import export_reducers, export_segments, export_taps
from graph_ops.frontends.pytorch.dynamo import constant_result
from graph_ops.frontends.pytorch.export_nodes import is_fixed, onnx_node, refusal
from graph_ops.frontends.pytorch.export_windows import (
    AxisOrder,
    floor_pads,
    function_named,
    is_global,
    sliding_arguments,
)
from graph_ops.frontends.pytorch.jit_sizes import is_tracing, untraced

_FAMILIES = {"max": "max_pool", "min": "max_pool", "avg_pool": "avg_pool", "mean": "avg_pool", "lp_pool": "lp_pool"}
# The types for which ONNX Runtime has the nodes that each family becomes.
_TYPES = {
    "max_pool": (torch.float16, torch.float32, torch.float64),
    "avg_pool": (torch.float16, torch.float32),
    "lp_pool": (torch.float32,),
}


@constant_result
def _is_in_onnx_export() -> bool:
    """torch.compile's tracer would answer PyTorch's own function with False."""
    return bool(torch.onnx.is_in_onnx_export())


def is_under_way() -> bool:
    """Both exporters trace. That is asked first, because `is_in_onnx_export` takes as long as a small kernel."""
    if not torch.compiler.is_dynamo_compiling():
        return (torch._C._is_tracing() or torch.compiler.is_exporting()) and _is_in_onnx_export()
    if _is_in_onnx_export():
        # The default exporter tries this tracer after a refusal, and reports that refusal only if this fails too.
        raise refusal("it needs torch.export's non-strict mode")
    return False


def _has_a_layer(request: Request, x: Tensor) -> bool:
    """Whether one of PyTorch's pooling functions computes the request, in nodes that are right at every size."""
    reduction, axes, family = request.reduction, request.window.pooled, _FAMILIES.get(request.reduction.name, "")
    has_options = reduction.skips_taps or reduction.min_count > 1 or reduction.result_dtype or reduction.weights
    is_plain = not (has_options or request.window.footprint or any(axis.mode for axis in axes))
    if not (is_plain and x.dtype in _TYPES.get(family, ()) and 1 <= len(axes) <= 3):
        return False
    if any(axis.fit == "bins" for axis in axes):
        return is_global(request.window)
    for axis in axes:
        begin, end = axis.begin, axis.end
        if axis.has_automatic_padding or not begin == end <= axis.kernel // 2:
            return False
        if (family != "max_pool" and axis.dilation > 1) or (family == "lp_pool" and begin):
            return False
    return not (family == "avg_pool" and reduction.argument is not None and axes[0].fit == "ceil")


def _layer(request: Request, x: Tensor) -> Any:
    reduction, axes, family = request.reduction, request.window.pooled, _FAMILIES[request.reduction.name]
    options = {"return_indices": True} if reduction.index_dtype else {}
    if any(axis.fit == "bins" for axis in axes):
        return getattr(functional, f"adaptive_{family}{len(axes)}d")(x, 1, **options)
    kernel, stride, dilation = sliding_arguments(axes)
    padding, ceil_mode = [int(axis.begin) for axis in axes], axes[0].fit == "ceil"
    function = function_named(family, x)
    if family == "max_pool":
        return function(x, kernel, stride, padding, dilation, ceil_mode, **options)
    if family == "lp_pool":
        return function(x, reduction.argument, kernel, stride, ceil_mode)
    divisor = reduction.argument
    mean = function(x, kernel, stride, padding, ceil_mode, reduction.count_padding or divisor is not None)
    return mean if divisor is None else mean * (math.prod(kernel) / divisor)  # the exporter would drop the divisor


def _resolved(window: Window, axis: AxisWindow, size: Any) -> AxisWindow:
    """The same windows, with the kernel and the pads that a node's attributes need, if the size allows."""
    if axis.has_automatic_padding and (is_fixed(size) or axis.stride == 1):
        begin, end = floor_pads(axis, size)
        return axis._replace(begin=begin, end=end, fit="floor")
    if _may_not_fit(window, axis) and not is_fixed(size):
        return axis._replace(fit="ceil")  # the ragged last output is sliced off afterwards
    is_even = axis.fit == "bins" and is_fixed(size) and is_fixed(axis.bins) and axis.bins and size % axis.bins == 0
    return AxisWindow(size // axis.bins, size // axis.bins) if is_even else axis


def _may_not_fit(window: Window, axis: AxisWindow) -> bool:
    """Whether a short input has no output. ONNX Runtime gives it one."""
    return window.may_be_empty and axis.fit == "floor" and axis.output_size(1) < 1


def _depends_on_sizes(window: Window) -> bool:
    return not is_global(window) and any(
        axis.fit not in ("floor", "ceil") or axis.mode in ("reflect", "mirror", "wrap") or _may_not_fit(window, axis)
        for axis in window.pooled
    )


def _at_sizes(request: Request, tensors: Sequence[Tensor], shape: Sequence[Any]) -> Sequence[Tensor]:
    window, layout = request.window, AxisOrder(request.window, tensors[0])
    pairs = list(zip(window.axes, shape[len(shape) - len(window.axes) :], strict=True))
    if not is_global(window):
        request = request._replace(
            window=window._replace(axes=tuple(a and _resolved(window, a, size) for a, size in pairs))
        )
    if _has_a_layer(request, tensors[0]):
        x, is_minimum = layout.apply(tensors[0]), request.reduction.name == "min"
        found = _layer(request, -x if is_minimum else x)
        values, *indices = found if isinstance(found, tuple) else [found]
        results: Sequence[Tensor] = [*map(layout.undo, (-values if is_minimum else values, *indices))]
    elif request.reduction.name in export_taps.STATISTICS:
        results = export_taps.pool(request, tensors[0], [size for axis, size in pairs if axis])
    else:
        results = export_reducers.pool(request, tensors, [size for axis, size in pairs if axis])
    kept: list[Any] = [
        slice(a.output_size(n) if a and _may_not_fit(window, a) and not is_fixed(n) else None) for a, n in pairs
    ]
    return (
        [y[(*[slice(None)] * (y.dim() - len(kept)), *kept)] for y in results]
        if any(each.stop is not None for each in kept)
        else results
    )


class _BySizes(torch.autograd.Function):
    """Chooses between two forms of a result. The older exporter knows the dynamic sizes only as it writes nodes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pooled: Sequence[int], fixed: Tensor, general: Tensor | str) -> Tensor:
        return fixed.clone()

    @staticmethod
    def symbolic(graph: Any, x: Any, pooled: Sequence[int], fixed: Any, general: Any) -> Any:
        sizes = x.type().varyingSizes()
        if sizes and all(sizes[number] is not None for number in pooled):
            return fixed
        if isinstance(general, str):
            raise ArgumentError(general)
        return general


def _as_a_layer(request: Request, rank: int) -> Request:
    """Gives windows of one tap to the unpooled axes after the channels, so that they need not be moved."""
    axes, pooled = request.window.over(rank), request.window.pooled
    if not 3 <= rank <= 5 or any(axes[:2]) or request.parameters or request.window.footprint or not pooled:
        return request
    if request.reduction.index_dtype or is_global(request.window):
        return request
    single = AxisWindow(fit="ceil" if pooled[0].fit == "ceil" else "floor")
    return request._replace(window=request.window._replace(axes=(None, *(axis or single for axis in axes[2:]))))


def _regions(request: Request, x: Tensor, boxes: Tensor, compute: Callable[..., Sequence[Tensor]]) -> Tensor:
    reduction, bins = request.reduction, [int(axis.bins) for axis in request.window.pooled]
    attributes: dict[str, Any] = {"spatial_scale": float(reduction.argument or 0)}
    shape, boxes = (boxes.shape[0], x.shape[1], *bins), boxes if boxes.dtype == x.dtype else boxes.to(x.dtype)
    if reduction.name == "roi_max":
        return onnx_node("MaxRoiPool", (x, boxes), attributes | {"pooled_shape": bins}, shape, lambda *a: compute(a)[0])
    mode = "half_pixel" if reduction.is_aligned else "output_half_pixel"
    attributes |= {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": int(reduction.samples)}

    def joined(x: Tensor, corners: Tensor, images: Tensor) -> Tensor:
        return compute((x, torch.cat([images[:, None].to(corners.dtype), corners], 1)))[0]

    inputs = (x, boxes[:, 1:], boxes[:, 0].long())
    return onnx_node("RoiAlign", inputs, attributes | {"coordinate_transformation_mode": mode}, shape, joined)


def pool(request: Request, tensors: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
    """`compute` gives the results of some tensors with our own kernels."""
    x = tensors[0]
    if request.window.bounds:
        return export_segments.pool(request, tensors)
    if request.reduction.name in ("roi_align", "roi_max"):
        return [_regions(request, x, tensors[1], compute)]
    request = _as_a_layer(request, x.dim())
    if not (is_tracing() and _depends_on_sizes(request.window)):
        return _at_sizes(request, tensors, x.shape)
    with untraced():
        shape = tuple(x.shape)
    fixed = _at_sizes(request, tensors, shape)
    try:
        general: Sequence[Tensor | str] = _at_sizes(request, tensors, x.shape)
    except ArgumentError as error:
        general = [str(error)] * len(fixed)
    pooled = [number for number, axis in enumerate(request.window.over(x.dim())) if axis]
    choose: Any = _BySizes.apply
    return [choose(x, pooled, *forms) for forms in zip(fixed, general, strict=True)]


def unpool(arguments: UnpoolArguments, x: Tensor, indices: Tensor) -> Any:
    with untraced():
        axes, sizes = arguments.axes(), arguments.sizes(x.shape)
    if arguments.channels_last or any(axis.begin != axis.end for axis in axes):
        raise ArgumentError("PyTorch's exporter cannot write unpooling with channels_last or uneven padding")
    kernel, stride, _, padding = zip(*(axis[:4] for axis in axes), strict=True)
    return getattr(functional, f"max_unpool{arguments.rank}d")(x, indices, kernel, stride, padding, sizes)
