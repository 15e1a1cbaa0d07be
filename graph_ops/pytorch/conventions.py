"""What PyTorch's own pooling does beside computing: its layouts, its autocast types, and the sizes that it takes."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from graph_ops.definitions.calls import Call, per_axis
from graph_ops.pytorch.settings import Settings


def is_stored_channels_last(x: Tensor, rank: int) -> bool:
    """PyTorch's own test: strides that grow from the channels, through the last axis, back to the batch."""
    if rank not in (2, 3) or x.dim() != rank + 2 or x.stride(1) == 0:
        return False
    least = x.stride(1)
    for axis in (1, *range(rank + 1, 1, -1), 0):
        if x.shape[axis] == 0 or x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.shape[axis]
    return True


def autocast(x: Tensor, on_cpu: bool, on_cuda: bool) -> Tensor:
    """PyTorch's own operators run in float32 in these cases, so ours return the same type."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    widens = on_cpu if x.device.type == "cpu" else on_cuda and x.device.type == "cuda"
    return x.float() if widens and torch.is_autocast_enabled(x.device.type) else x


def holds_tensors(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(holds_tensors(item) for item in value)
    return isinstance(value, Tensor)


def as_numbers(value: Any) -> Any:
    if isinstance(value, Tensor):
        with untraced():
            return value.tolist()
    return [as_numbers(item) for item in value] if isinstance(value, (list, tuple)) else value


def untraced() -> Any:
    """A context for checks, in which sizes are numbers even while torch.jit.trace runs."""
    return torch.jit._disable_tracing() if torch.jit.is_tracing() else contextlib.nullcontext()  # type: ignore[attr-defined,no-untyped-call]


def channels_second(x: Tensor) -> Tensor:
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))


def stacked(values: Any) -> Tensor:
    return torch.stack([value if isinstance(value, Tensor) else torch.full((), value) for value in values])


def traced_geometry(call: Call, settings: Settings) -> Tensor:
    """The settings' sizes in a row, taken from the call's own tensors so that a trace follows them."""
    sizes = [-1 if size is None else size for size in per_axis("size", call.size, call.rank)]
    if call.adaptive:
        return stacked(sizes)
    strides = per_axis("stride", call.stride, call.rank) if isinstance(call.stride, Tensor) or call.stride else sizes
    pads = list(settings.padding)
    if holds_tensors(call.padding):
        axes = (
            [call.padding]
            if call.rank == 1 and isinstance(call.padding, (list, tuple)) and len(call.padding) == 2
            else call.padding
        )
        pads = [side for pair in per_axis("padding", axes, call.rank) for side in per_axis("padding", pair, 2)]
    return stacked([*sizes, *strides, *pads, *per_axis("dilation", call.dilation, call.rank)])
