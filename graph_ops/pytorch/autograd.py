"""What a pool saves for its gradient, and the gradient, for eager calls and for the operator alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.pytorch.settings import Settings


def pool(x: Tensor, settings: Settings) -> Any:
    """An adaptive pool's size may be a symbol, which only the newer operators take."""
    return (torch.ops.graph_ops.pool if settings.stride else torch.ops.graph_ops.adaptive_pool)(x, *settings)


def pool_backward(
    gradient: Tensor, first: Tensor | None, second: Tensor | None, shape: Sequence[int], settings: Settings
) -> Tensor:
    operator = torch.ops.graph_ops.pool_backward if settings.stride else torch.ops.graph_ops.adaptive_pool_backward
    found: Tensor = operator(gradient, first, second, shape, *settings)
    return found


def save(ctx: Any, settings: Settings, x: Tensor, results: Sequence[Tensor], permuted: bool = False) -> None:
    """`permuted` tensors have their channels second, and are pooled with them moved last."""
    ctx.settings, ctx.permuted = settings, permuted
    ctx.shape = (x.shape[0], *x.shape[2:], x.shape[1]) if permuted else x.shape
    ctx.set_materialize_grads(False)
    if settings.kind != "avg":
        ctx.save_for_backward(*((results[1],) if settings.index_dtype else (results[0], x)))


def input_gradient(
    ctx: Any, gradient: Tensor | None, short_cut: Callable[..., Tensor | None] | None = None
) -> Tensor | None:
    """The `short_cut` gives None where the call has to go through the operator."""
    if gradient is None:
        return None
    settings, saved = ctx.settings, ctx.saved_tensors
    if short_cut and (result := short_cut(gradient, *saved)) is not None:
        return result
    gradient, *saved = (tensor.movedim(1, -1) if ctx.permuted else tensor for tensor in (gradient, *saved))
    saved = [tensor.int() if tensor.dtype == torch.uint16 else tensor for tensor in saved]  # as the operators take them
    if settings.kind in ("max", "min") and not settings.index_dtype:  # traced while nothing required grad
        settings = settings._replace(index_dtype="int64")
        saved = [pool(saved[1].detach(), settings)[1]]
    first, second = [*saved, None, None][:2]
    found = pool_backward(gradient, first, second, ctx.shape, settings)
    return found.movedim(-1, 1) if ctx.permuted else found
