"""The operators that move values by index: unpooling, its gradient, and fractional max pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from graph_ops.definitions import index_problems
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.index_problems import take_problem, unpool_problem
from graph_ops.definitions.layouts import Layout
from graph_ops.pytorch.registration import Operator, linear, register
from graph_ops.pytorch.tensors import execute

_OPERATORS = torch.ops.graph_ops
_ROUTING = "(Tensor input, Tensor indices, SymInt[] size, bool channels_last, str? target) -> Tensor"


def taken(x: Tensor, indices: Tensor, rank: int, channels_last: bool, target: str | None) -> Tensor:
    found: Tensor = _OPERATORS.take(
        x, indices, Layout.of(indices.shape, rank, channels_last).spatial, channels_last, target
    )
    return found


def _unpool(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    layout = Layout.of(tuple(x.shape), len(size), channels_last)
    problem = unpool_problem(layout, tuple(size), dtype_name(x), tuple(indices.shape), dtype_name(indices))
    return execute(problem, [x, indices], target, False)[0]


def _take(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    layout = Layout.of(tuple(x.shape), len(size), channels_last)
    problem = take_problem(layout, tuple(size), dtype_name(x), dtype_name(indices))
    return execute(problem, [x, indices], target, False)[0]


def _fake_routed(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
    return x.new_empty(Layout.of(x.shape, len(size), channels_last).resized(size))


def _save_routed(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, indices, size, ctx.channels_last, ctx.target = inputs
    ctx.layout = Layout.of(x.shape, len(size), ctx.channels_last)
    ctx.save_for_backward(indices)


def _unpool_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return taken(gradient, ctx.saved_tensors[0], len(ctx.layout.spatial), ctx.channels_last, ctx.target), None


def _take_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    """Any number of indices may be equal, with no window to bound them."""
    layout, (indices,) = ctx.layout, ctx.saved_tensors
    axis, size = len(layout.planes), math.prod(layout.spatial)
    flat = (*layout.planes, math.prod(indices.shape[axis : axis + len(layout.spatial)]), *layout.channels)
    gradient, indices = gradient.reshape(flat), indices.long().reshape(flat)
    is_real, zeros = (indices >= 0) & (indices < size), gradient.new_zeros((*layout.planes, size, *layout.channels))
    added = zeros.scatter_add(axis, indices * is_real, torch.where(is_real, gradient, 0))
    return added.reshape(layout.resized(layout.spatial)), None


def _fractional(x: Tensor, samples: Tensor, kernel: Sequence[int], size: Sequence[int], target: str | None) -> Any:
    problem = index_problems.fractional_problem(tuple(x.shape), dtype_name(x), tuple(kernel), tuple(size))
    return tuple(execute(problem, [x, samples[None] if x.dim() == len(size) + 1 else samples], target, False))


def _fake_fractional(x: Tensor, samples: Tensor, kernel: Sequence[int], size: Sequence[int], _: object) -> Any:
    shape = Layout.of(x.shape, len(size), False).resized(size)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _save_fractional(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.rest = inputs[0].shape, inputs[2], inputs[4]
    ctx.save_for_backward(output[1])


def _fractional_with_tangents(dual: Tensor, samples: Tensor, kernel: Any, size: Any, target: str | None) -> Any:
    (x, tangent), samples = forward_ad.unpack_dual(dual), samples.detach()  # type: ignore[no-untyped-call]
    y, indices = _OPERATORS.fractional_pool(x, samples, kernel, size, target)
    return y if tangent is None else forward_ad.make_dual(y, taken(tangent, indices, len(size), False, target)), indices  # type: ignore[no-untyped-call]


def _fractional_backward(gradient: Tensor, indices: Tensor, shape: Any, kernel: Any, target: str | None) -> Tensor:
    pooled = tuple(gradient.shape[-len(kernel) :])
    problem = index_problems.fractional_gradient_problem(tuple(shape), dtype_name(gradient), tuple(kernel), pooled)
    return execute(problem, [gradient, indices], target, False)[0]


def _save_fractional_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.rest = len(inputs[3]), False, inputs[4]
    ctx.save_for_backward(inputs[1])


for _name, _run, _gradient in (("unpool", _unpool, _unpool_gradient), ("take", _take, _take_gradient)):
    _with_tangents = linear(lambda *given, name=_name: getattr(_OPERATORS, name)(*given))
    register(
        _name, Operator(_ROUTING, _run, _fake_routed, lambda *a: len(a[2]), _save_routed, _gradient, _with_tangents)
    )
register(
    "fractional_pool",
    Operator(
        "(Tensor input, Tensor samples, int[] kernel, SymInt[] size, str? target) -> (Tensor, Tensor)",
        _fractional,
        _fake_fractional,
        lambda *given: len(given[2]),
        _save_fractional,
        lambda ctx, gradient, _: (_OPERATORS.fractional_pool_backward(gradient, *ctx.saved_tensors, *ctx.rest), None),
        _fractional_with_tangents,
    ),
)
register(
    "fractional_pool_backward",
    Operator(
        "(Tensor gradient, Tensor indices, SymInt[] shape, int[] kernel, str? target) -> Tensor",
        _fractional_backward,
        lambda gradient, indices, shape, *_: gradient.new_empty(shape),
        lambda *given: len(given[3]),
        _save_fractional_backward,
        lambda ctx, gradient: (taken(gradient, ctx.saved_tensors[0], *ctx.rest), None),
        linear(lambda *given: _OPERATORS.fractional_pool_backward(*given)),
        shape_at=2,
    ),
)
