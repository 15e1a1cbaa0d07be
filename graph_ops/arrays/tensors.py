"""`rolling` and `coarsen` on PyTorch tensors."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from graph_ops.arrays import blocks
from graph_ops.arrays.jobs import Job, Reach, Request, job_of
from graph_ops.definitions.borders import stored_indices
from graph_ops.definitions.calls import Call
from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.recording import text_of
from graph_ops.definitions.terms import number_of
from graph_ops.errors import ArgumentError
from graph_ops.pytorch import functions
from graph_ops.pytorch.eager import is_ordinary
from graph_ops.pytorch.jit_sizes import is_tracing, scripted, untraced
from graph_ops.pytorch.tensors import memory_of, refuse_gradients


def _with_border(job: Job, x: Tensor) -> Tensor:
    for axis, (reach, size) in enumerate(zip(job.reaches, x.shape, strict=True)):
        if job.fill and reach.kernel > 1:
            pads = [*[0, 0] * (x.ndim - 1 - axis), reach.begin, reach.end]
            x = torch.nn.functional.pad(x, pads, value=number_of(job.fill))
        elif reach.kernel > 1:
            indices = stored_indices(-reach.begin, int(size) + reach.end, int(size), job.mode)
            x = x.index_select(axis, torch.from_numpy(indices).to(x.device))
    return x


def _through_operators(job: Job, x: Tensor, target: str | None) -> Tensor:
    """Autograd and PyTorch's transforms follow these. A border is a padded copy here."""
    shape, has_border = job.output_shape(job.shape), job.mode != "shrink"
    if is_tracing():  # the windows and reshapes below hold the sizes as constants
        x = scripted().with_shape(x, list(job.shape))
    if 0 in shape:
        return x.flatten()[:0].reshape(shape).to(getattr(torch, job.reducer.gives[0]))
    x, reaches = _with_border(job, x) if has_border else x, job.reaches or (Reach(),)
    groups = blocks.dimension_groups(reaches, [True] * len(reaches))
    sizes, windows = [math.prod(x.shape[g[0] : g[-1] + 1]) for g in groups], [reaches[group[0]] for group in groups]
    has_channels = len(windows) > 1 and windows[-1] == Reach()
    windows = windows[: len(windows) - has_channels]
    kernel, stride = [window.kernel for window in windows], [window.stride for window in windows]
    pads = [(0, 0) if has_border else (window.begin, window.end) for window in windows]
    call = Call(job.name, len(windows), has_channels, kernel, False, stride, pads)
    x = x.reshape(-1, *sizes)
    with torch.autocast(x.device.type, enabled=False) if x.is_cpu or x.is_cuda else contextlib.nullcontext():
        if job.name in ("max", "min"):
            pooled: Tensor = functions.pool(call, x, None, target, False)
        else:
            text = text_of(job.reducer)
            pooled = functions.reduce_recorded(call._replace(kind="user"), text, job.parameters, x, None, target, False)
    return pooled.reshape(shape)


def _pool_tensor(request: Request, x: Tensor, out: Any, target: str | None) -> Any:
    if not isinstance(x, Tensor):
        raise ArgumentError("torch.fx does not know the input's shape, so make the module that calls this a leaf")
    with functions.KeepingGradients(), untraced():
        job = job_of(request, x.shape, dtype_name(x))
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *job.parameters))
    if out is None and ((is_tracked and job.reducer.gives[0] in FLOATS) or not is_ordinary(x)):
        return _through_operators(job, x, target)
    if not is_ordinary(x):
        raise ArgumentError("out is given, which needs an ordinary tensor outside any trace or transform")
    if out is not None:
        refuse_gradients([x, out])
    return blocks.pool_array(job, memory_of(x), x, out, target)


def pool_tensor(request: Request, x: Tensor, out: Any, target: str | None) -> Any:
    """torch.compile leaves the call out of its graph."""
    pool: Any = torch.compiler.disable(_pool_tensor) if torch.compiler.is_dynamo_compiling() else _pool_tensor  # type: ignore[no-untyped-call]
    return pool(request, x, out, target)
