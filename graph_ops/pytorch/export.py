"""While torch.onnx.export traces, our functions stand aside for the calls that it turns into ONNX nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graph_ops.definitions.calls import Call, window_of
from graph_ops.definitions.windows import SlidingWindow
from graph_ops.errors import ArgumentError


def is_under_way() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export()


def _sliding(call: Call, window: SlidingWindow, x: Tensor) -> Any:
    pads = [window.pads(axis, x.shape[axis - call.rank]) for axis in range(call.rank)]
    padding, divisor = [begin for begin, _ in pads], call.parameter if call.kind == "avg" else None
    native = all(begin == end <= kernel // 2 for (begin, end), kernel in zip(pads, window.kernel, strict=True))
    counts_padding = call.kind == "max" or call.count_include_pad or divisor is not None
    if (
        (not native and (window.ceil_mode or call.indices or not counts_padding))
        or (call.kind != "max" and max(window.dilation) > 1)
        or (call.kind == "lp" and any(padding))
        or (divisor is not None and window.ceil_mode)
    ):
        raise ArgumentError(f"PyTorch's exporter cannot write {call.kind} pooling over {window} with these options")
    if not native:
        sides = [side for pair in reversed(pads) for side in pair]
        x, padding = functional.pad(x, sides, value=-math.inf if call.kind == "max" else 0.0), [0] * call.rank
    function = getattr(functional, f"{call.kind}_pool{call.rank}d")
    if call.kind == "max":
        return function(
            x, window.kernel, window.stride, padding, window.dilation, window.ceil_mode, return_indices=call.indices
        )
    if call.kind == "lp":
        return function(x, call.parameter, window.kernel, window.stride, window.ceil_mode)
    mean = function(x, window.kernel, window.stride, padding, window.ceil_mode, bool(counts_padding))
    return mean if divisor is None else mean * (math.prod(window.kernel) / divisor)  # the exporter would drop it


def pool(call: Call, x: Tensor) -> Any:
    if call.channels_last:
        channels = -1 - call.rank
        result = pool(call._replace(channels_last=False), x.movedim(-1, channels))
        return tuple(part.movedim(channels, -1) for part in result) if call.indices else result.movedim(channels, -1)
    if call.kind == "min":
        result = pool(call._replace(kind="max"), -x)
        return (-result[0], result[1]) if call.indices else -result
    if call.adaptive:
        function = getattr(functional, f"adaptive_{call.kind}_pool{call.rank}d")
        return function(x, call.size, **({"return_indices": True} if call.indices else {}))
    window = window_of(call)
    assert isinstance(window, SlidingWindow)
    return _sliding(call, window, x)


def unpool(x: Tensor, indices: Tensor, window: SlidingWindow, size: Sequence[int], channels_last: bool) -> Any:
    pads = [window.pads(axis, 1) for axis in range(window.rank)]
    if channels_last or any(begin != end for begin, end in pads):
        raise ArgumentError("PyTorch's exporter cannot write unpooling with channels_last or uneven padding")
    function = getattr(functional, f"max_unpool{window.rank}d")
    return function(x, indices, window.kernel, window.stride, [begin for begin, _ in pads], list(size))
