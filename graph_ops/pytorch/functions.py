"""From a function's arguments to an operator call. torch.compile traces through all of this."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import graph_ops.pytorch.operators  # noqa: F401  (registers them)
from graph_ops import memo
from graph_ops.definitions import calls
from graph_ops.definitions.calls import Call
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.index_problems import check_unpool_indices, unpool_problem
from graph_ops.definitions.layouts import Layout
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.windows import SlidingWindow
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.pytorch import export
from graph_ops.pytorch.eager import PreparedCall, is_ordinary
from graph_ops.pytorch.settings import Settings, settings_of
from graph_ops.pytorch.tensors import run_problem
from graph_ops.runtime.outputs import as_outputs, single_or_tuple

_INT32_ELEMENTS = 2**30


def _is_stored_channels_last(x: Tensor, rank: int) -> bool:
    return rank in (2, 3) and x.dim() == rank + 2 and x.stride(1) == 1 and not x.is_contiguous()


def _autocast(x: Tensor, on_cpu: bool, on_cuda: bool) -> Tensor:
    """PyTorch's own operators run in float32 in these cases, so ours return the same type."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    widens = on_cpu if x.device.type == "cpu" else on_cuda and x.device.type == "cuda"
    return x.float() if widens and torch.is_autocast_enabled(x.device.type) else x


def _refuse_forward_mode(x: Tensor) -> None:
    if forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
        raise ArgumentError("the input has a tangent, and graph_ops has no forward-mode derivative")


def _resolved(call: Call, x: Tensor, target: str | None, tune: bool) -> tuple[Pool, Settings, bool]:
    """Also whether `x` is to be pooled with its channels moved last, where they are stored."""
    permuted, index_dtype = not call.channels_last and _is_stored_channels_last(x, call.rank), _index_dtype(call, x)
    layout = permuted or bool(call.channels_last), index_dtype
    pool = calls.pool_from(call.kind, calls.window_of(call), *layout, bool(call.count_include_pad), call.parameter)
    return pool, settings_of(call.kind, pool, target, bool(tune)), permuted


def _index_dtype(call: Call, x: Tensor) -> str:
    if call.indices:
        return "int64"
    if call.kind in ("max", "min") and x.requires_grad and torch.is_grad_enabled():
        return "int32" if x.numel() < _INT32_ELEMENTS else "int64"  # only the gradient sees them
    return ""


def _prepared(call: Call, x: Tensor, needs_gradient: bool, target: str | None, tune: bool) -> PreparedCall:
    key = (call.key(), x.shape, x.stride(), x.dtype, x.get_device(), needs_gradient, target, tune)
    return memo.recall(key, lambda: PreparedCall(x, *_resolved(call, x, target, tune)))


def pool(call: Call, x: Tensor, out: Any, target: str | None, tune: bool) -> Any:
    if target is not None and not isinstance(target, str):
        raise ArgumentTypeError(f"target is {target!r}; it must be a string")
    if out is not None:
        problem = calls.pool_of(call).problem(tuple(x.shape), dtype_name(x))
        return single_or_tuple(run_problem(problem, [x], target, tune, as_outputs(out)))
    is_eager = not torch.compiler.is_compiling() and is_ordinary(x)
    if not is_eager and torch.onnx.is_in_onnx_export():
        return export.pool(call, x)
    x = _autocast(x, on_cpu=call.rank == 3, on_cuda=call.kind == "lp")
    if call.kind == "lp" and math.isinf(calls.checked_norm(call.parameter)):
        x, call = x.abs(), Call("max" if call.parameter > 0 else "min", *call[1:-1])
    if is_eager:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        results = _prepared(call, x, needs_gradient, target, tune)(x, needs_gradient)
        return tuple(results) if call.indices else results[0]
    _refuse_forward_mode(x)
    _, settings, permuted = _resolved(call, x, target, tune)
    values, indices = torch.ops.graph_ops.pool(x.movedim(1, -1) if permuted else x, *settings)
    values = values.movedim(-1, 1) if permuted else values
    return (values, indices.movedim(-1, 1) if permuted else indices) if call.indices else values


def unpool(
    x: Tensor, indices: Any, window: SlidingWindow, output_size: Any, channels_last: bool, out: Any, target: str | None
) -> Any:
    if not isinstance(indices, Tensor):
        raise ArgumentTypeError(f"indices is a {type(indices).__name__}; with a torch input it must be a tensor")
    if indices.shape != x.shape:
        raise ArgumentError(f"indices has shape {tuple(indices.shape)}, but the input has shape {tuple(x.shape)}")
    layout = Layout.of(x.shape, window.rank, bool(channels_last))
    size = calls.unpooled_sizes(window, layout.spatial, output_size)
    if out is not None:
        problem = unpool_problem(layout, size, dtype_name(x), tuple(indices.shape), dtype_name(indices))
        if indices.device.type == "cpu":
            check_unpool_indices(indices.numpy(), math.prod(size))
        return run_problem(problem, [x, indices], target, False, as_outputs(out))[0]
    if torch.onnx.is_in_onnx_export():
        return export.unpool(x, indices, window, size, channels_last)
    _refuse_forward_mode(x)
    x = _autocast(x, on_cpu=True, on_cuda=False)
    if not channels_last and _is_stored_channels_last(x, window.rank):
        return torch.ops.graph_ops.unpool(x.movedim(1, -1), indices.movedim(1, -1), size, True, target).movedim(-1, 1)
    return torch.ops.graph_ops.unpool(x, indices, size, bool(channels_last), target)
