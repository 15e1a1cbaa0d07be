"""The built-in pools and their gradients as torch.library operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from graph_ops import memo
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients import gradient_problem
from graph_ops.definitions.specs import Problem
from graph_ops.pytorch import autograd
from graph_ops.pytorch.registration import Operator, linear, register
from graph_ops.pytorch.routing import taken
from graph_ops.pytorch.settings import SCHEMA, Settings, pool_of, pooled_shape
from graph_ops.pytorch.tensors import execute


@memo.remembered
def _problem(settings: Settings, shape: tuple[int, ...], dtype: str, gradient: bool) -> Problem:
    pool = pool_of(settings, dtype)
    return gradient_problem(pool, shape, dtype) if gradient else pool.problem(shape, dtype)


def _pool(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings = Settings.of(arguments)
    results = execute(_problem(settings, tuple(x.shape), dtype_name(x), False), [x], settings.target, settings.tune)
    return results[0], results[1] if settings.index_dtype else x.new_empty(0, dtype=torch.int64)


def _fake_pool(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings = Settings.of(arguments)
    shape, index_dtype = pooled_shape(settings, x.shape), getattr(torch, settings.index_dtype or "int64")
    return x.new_empty(shape), x.new_empty(shape if settings.index_dtype else 0, dtype=index_dtype)


def _as_sum(settings: Settings) -> Settings:
    """The average that a norm is the root of, but for the kernel's volume."""
    return settings._replace(kind="avg", norm=None, count_include_pad=False)


def _norm_slope(y: Tensor, settings: Settings) -> Tensor:
    """The derivative of a norm by that average, over the power. It is 0 where the norm is, as in PyTorch."""
    assert settings.norm
    return torch.where(y == 0, 0, math.prod(settings.size) * torch.where(y == 0, 1, y) ** (1 - settings.norm))


def _pool_with_tangents(dual: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings, (x, tangent) = Settings.of(arguments), forward_ad.unpack_dual(dual)  # type: ignore[no-untyped-call]
    if settings.norm:  # composed, so that a backward pass through it sees the tangents too
        powers = dual.to(torch.promote_types(x.dtype, torch.float32)) ** settings.norm
        mean, none = autograd.pool(powers, _as_sum(settings))
        root = (math.prod(settings.size) * torch.where(mean == 0, 1, mean)) ** (1 / settings.norm)
        return torch.where(mean == 0, 0 if settings.norm > 0 else math.inf, root).to(x.dtype), none
    is_extreme = settings.kind in ("max", "min")
    y, indices = autograd.pool(x, settings._replace(index_dtype=settings.index_dtype or "int64" * is_extreme))
    if is_extreme:
        moved = taken(tangent, indices, len(settings.size), settings.channels_last, settings.target)
    else:
        moved = autograd.pool(tangent, settings)[0]
    return forward_ad.make_dual(y, moved), indices if settings.index_dtype else indices.new_empty(0)  # type: ignore[no-untyped-call]


def _pool_backward(
    gradient: Tensor, first: Tensor | None, second: Tensor | None, shape: Sequence[int], *arguments: Any
) -> Tensor:
    settings, tensors = Settings.of(arguments), [t for t in (gradient, first, second) if t is not None]
    if gradient.numel() == 0:
        return gradient.new_zeros(shape)
    problem = _problem(settings, tuple(shape), dtype_name(gradient), True)
    return execute(problem, tensors, settings.target, settings.tune)[0]


def _norm_gradient(gradient: Tensor, y: Tensor, x: Tensor, settings: Settings) -> Tensor:
    """What the kernel computes, in steps that can be differentiated."""
    assert settings.norm
    shares = autograd.pool_backward(gradient * _norm_slope(y, settings), None, None, x.shape, _as_sum(settings))
    return shares * x ** (settings.norm - 1)


def _backward_with_tangents(gradient: Tensor, first: Any, second: Any, shape: Sequence[int], *arguments: Any) -> Any:
    settings = Settings.of(arguments)
    if settings.kind == "lp":
        return _norm_gradient(gradient, first, second, settings)
    return linear(autograd.pool_backward)(gradient, first, second, shape, settings)


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = Settings.of(inputs[4:])
    ctx.save_for_backward(*(inputs[:3] if ctx.settings.kind == "lp" else inputs[1:2]))


def _second_gradient(ctx: Any, gradient: Tensor) -> Sequence[Tensor | None]:
    settings, saved = ctx.settings, ctx.saved_tensors
    if settings.kind == "avg":
        return [autograd.pool(gradient, settings)[0]]
    if settings.kind == "lp":
        found: Sequence[Tensor] = torch.func.vjp(lambda g, y, x: _norm_gradient(g, y, x, settings), *saved)[1](gradient)
        return found
    return taken(gradient, saved[0], len(settings.size), settings.channels_last, settings.target), None


for _name, _schema in (("pool", SCHEMA), ("adaptive_pool", SCHEMA.replace("int[] size", "SymInt[] size"))):
    register(
        _name,
        Operator(
            f"(Tensor input, {_schema}) -> (Tensor, Tensor)",
            _pool,
            _fake_pool,
            lambda x, kind, size, *_: len(size),
            lambda ctx, inputs, output: autograd.save(ctx, Settings.of(inputs[1:]), inputs[0], output),
            lambda ctx, gradient, _: [autograd.input_gradient(ctx, gradient)],
            _pool_with_tangents,
        ),
    )
    register(
        f"{_name}_backward",
        Operator(
            f"(Tensor gradient, Tensor? first, Tensor? second, SymInt[] shape, {_schema}) -> Tensor",
            _pool_backward,
            lambda gradient, first, second, shape, *_: gradient.new_empty(shape),
            lambda gradient, first, second, shape, kind, size, *_: len(size),
            _save_backward,
            _second_gradient,
            _backward_with_tangents,
            shape_at=3,
        ),
    )
