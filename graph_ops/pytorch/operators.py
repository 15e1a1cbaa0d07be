"""The torch.library operators, with their shapes for fake tensors and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops import memo
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients import gradient_problem
from graph_ops.definitions.index_problems import check_unpool_indices, take_problem, unpool_problem
from graph_ops.definitions.layouts import Layout
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, GraphOpsError, KernelFaultError
from graph_ops.pytorch import autograd
from graph_ops.pytorch.settings import Settings, pool_of
from graph_ops.pytorch.tensors import execute

_SETTINGS = (
    "str kind, int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool count_include_pad, "
    "int? divisor, float? norm, bool channels_last, str index_dtype, str? target, bool tune"
)
_ROUTING = "Tensor input, Tensor indices, SymInt[] size, bool channels_last, str? target"


@memo.remembered
def _problem(settings: Settings, shape: tuple[int, ...], dtype: str, gradient: bool) -> Problem:
    return gradient_problem(pool_of(settings), shape, dtype) if gradient else pool_of(settings).problem(shape, dtype)


def _pool(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings = Settings.of(arguments)
    results = execute(_problem(settings, tuple(x.shape), dtype_name(x), False), [x], settings.target, settings.tune)
    return results[0], results[1] if settings.index_dtype else x.new_empty(0, dtype=torch.int64)


def _fake_pool(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings = Settings.of(arguments)
    shape = pool_of(settings).output_shape(x.shape)
    return x.new_empty(shape), x.new_empty(
        shape if settings.index_dtype else 0, dtype=getattr(torch, settings.index_dtype or "int64")
    )


def _pool_backward(
    gradient: Tensor, first: Tensor | None, second: Tensor | None, shape: Sequence[int], *arguments: Any
) -> Tensor:
    settings, tensors = Settings.of(arguments), [t for t in (gradient, first, second) if t is not None]
    if gradient.numel() == 0:
        return gradient.new_zeros(shape)
    problem = _problem(settings, tuple(shape), dtype_name(gradient), True)
    return execute(problem, tensors, settings.target, settings.tune)[0]


def _fake_pool_backward(
    gradient: Tensor, first: Tensor | None, second: Tensor | None, shape: Sequence[int], *arguments: Any
) -> Tensor:
    _require_one_device(gradient, first, second)
    return gradient.new_empty(shape)


def _require_one_device(*tensors: Tensor | None) -> None:
    """One meta tensor sends a call to the fake kernel, whose empty result would pass for real."""
    if len(devices := {str(tensor.device) for tensor in tensors if tensor is not None}) > 1:
        raise ArgumentError(f"the tensors are on {' and '.join(sorted(devices))}; all must share a device")


def _save_pool(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    autograd.save(ctx, Settings(*inputs[1:]), inputs[0], output)


def _pool_gradient(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return autograd.input_gradient(ctx, gradient), *[None] * len(ctx.settings)


def _save_pool_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = Settings(*inputs[4:])
    ctx.save_for_backward(inputs[1])


def _pool_second_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    settings, (indices,) = ctx.settings, ctx.saved_tensors
    if settings.kind == "lp":
        raise GraphOpsError("Lp pooling has no second derivative in graph_ops")
    if settings.kind == "avg":
        result = torch.ops.graph_ops.pool(gradient, *settings)[0]
    else:
        size = Layout.of(indices.shape, len(settings.size), settings.channels_last).spatial
        result = torch.ops.graph_ops.take(gradient, indices, size, settings.channels_last, settings.target)
    return result, *[None] * (3 + len(settings))


def _unpool(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    layout = Layout.of(tuple(x.shape), len(size), channels_last)
    problem = unpool_problem(layout, tuple(size), dtype_name(x), tuple(indices.shape), dtype_name(indices))
    if indices.device.type == "cpu" and target not in (None, "cpu"):
        check_unpool_indices(indices.numpy(), math.prod(size))
    try:
        return execute(problem, [x, indices], target, False)[0]
    except KernelFaultError:
        check_unpool_indices(indices.numpy(), math.prod(size))
        raise


def _take(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    layout = Layout.of(tuple(x.shape), len(size), channels_last)
    problem = take_problem(layout, tuple(size), dtype_name(x), dtype_name(indices))
    return execute(problem, [x, indices], target, False)[0]


def _fake_routed(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    _require_one_device(x, indices)
    return x.new_empty(Layout.of(x.shape, len(size), channels_last).resized(size))


def _save_unpool(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, indices, size, ctx.channels_last, ctx.target = inputs
    ctx.size = Layout.of(x.shape, len(size), ctx.channels_last).spatial
    ctx.save_for_backward(indices)


def _unpool_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.graph_ops.take(gradient, *ctx.saved_tensors, ctx.size, ctx.channels_last, ctx.target), *[None] * 4


def _no_gradient(ctx: Any, gradient: Tensor) -> None:
    raise GraphOpsError("graph_ops has no second derivative of unpooling, or third of max pooling")


def _register(name: str, schema: str, run: Any, fake: Any, gradient: Any, save: Any) -> None:
    qualified = f"graph_ops::{name}"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_kernel(qualified, ("cpu", "cuda"), run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, gradient, setup_context=save)


_register("pool", f"(Tensor input, {_SETTINGS}) -> (Tensor, Tensor)", _pool, _fake_pool, _pool_gradient, _save_pool)
_register(
    "pool_backward",
    f"(Tensor gradient, Tensor? first, Tensor? second, SymInt[] shape, {_SETTINGS}) -> Tensor",
    _pool_backward,
    _fake_pool_backward,
    _pool_second_gradient,
    _save_pool_backward,
)
_register("unpool", f"({_ROUTING}) -> Tensor", _unpool, _fake_routed, _unpool_gradient, _save_unpool)
_register("take", f"({_ROUTING}) -> Tensor", _take, _fake_routed, _no_gradient, None)
