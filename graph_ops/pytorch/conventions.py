"""What PyTorch's own pooling does beside computing: its layouts and its autocast types."""

from __future__ import annotations

import torch
from torch import Tensor

from graph_ops.definitions.calls import Call


def is_stored_channels_last(x: Tensor, rank: int) -> bool:
    """PyTorch's own test: strides that grow from the channels, through the last axis, back to the batch."""
    if rank > 3 or x.dim() != rank + 2 or x.stride(1) == 0:
        return False
    least = x.stride(1)
    for axis in (1, *range(rank + 1, 1, -1), 0):
        if x.shape[axis] == 0 or x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.shape[axis]
    return True


def gives_contiguous(call: Call, x: Tensor) -> bool:
    """Whatever the input's layout. Callers may count on it, with `view`."""
    is_extreme = call.kind in ("max", "min") and not call.adaptive
    if call.rank == 1:
        return is_extreme and x.is_cpu and not call.indices and not (x.requires_grad and torch.is_grad_enabled())
    return call.rank == 3 and not is_extreme


def autocast(x: Tensor, on_cpu: bool, on_cuda: bool) -> Tensor:
    """PyTorch's own operators run in float32 in these cases, so ours return the same type."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    widens = on_cpu if x.device.type == "cpu" else on_cuda and x.device.type == "cuda"
    return x.float() if widens and torch.is_autocast_enabled(x.device.type) else x


def channels_second(x: Tensor) -> Tensor:
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))
