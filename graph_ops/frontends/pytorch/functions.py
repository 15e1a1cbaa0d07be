"""Our functions on torch tensors, with PyTorch's conventions: autocast types, output layouts and random samples.

torch.compile traces through all of this.
"""

from __future__ import annotations

import marshal
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

import graph_ops.frontends.pytorch.chains
import graph_ops.frontends.pytorch.stored_operators  # noqa: F401  (these two register operators)
from graph_ops import memo
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.frontends.checks import per_axis
from graph_ops.frontends.layer_arguments import FractionalArguments, PoolArguments, UnpoolArguments, spatial_shape
from graph_ops.frontends.pytorch import export
from graph_ops.frontends.pytorch.autograd import apply, warm_apply
from graph_ops.frontends.pytorch.jit_sizes import is_tracing, untraced
from graph_ops.frontends.pytorch.reducers import flattened, record
from graph_ops.frontends.pytorch.taps import as_weights, can_read, constant_footprint, is_compiling, with_unit_peak
from graph_ops.frontends.pytorch.tasks import run_task
from graph_ops.frontends.pytorch.tensors import (
    are_ordinary,
    fingerprint,
    memory_of,
    needs_gradients,
    refuse_gradients,
)
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple
from graph_ops.runtime.prepared import Arguments, prepared

# `dispatch.for_torch()` returns this module, and these are the names that the other frontends call.
__all__ = [
    "Tensor",
    "as_weights",
    "can_read",
    "constant_footprint",
    "flattened",
    "fractional",
    "is_compiling",
    "is_tracing",
    "layer",
    "memory_of",
    "needs_gradients",
    "record",
    "refuse_gradients",
    "run",
    "run_task",
    "unpool",
    "untraced",
    "warm_layer",
    "with_unit_peak",
]

_HALVES = (torch.float16, torch.bfloat16)
_PLAIN_TYPES = (int, float, bool, str, type(None))
_MARSHAL_VERSION = 2  # later ones give other bytes where an object is shared
_is_grad_enabled, _has_autocast = torch.is_grad_enabled, torch._C._is_any_autocast_enabled
_warm_layers = memo.table()


def _in_fx(function: Callable[..., Any], arguments: Any, x: Proxy, *rest: Any) -> Any:
    """One node, which calls `function` when the graph runs."""
    return x.tracer.create_proxy("call_function", function, (arguments, x, *rest), {})


def _into(arguments: Arguments, tensors: Sequence[Any], out: Sequence[Any], target: str | None, tune: bool) -> Any:
    memory = memory_of(*tensors)
    refuse_gradients("out=", [*tensors, *out])
    return prepared(arguments, memory, tensors, target, tune)(memory, tensors, out)


def run(arguments: Arguments, tensors: Sequence[Any], out: Sequence[Any] | None, target: str | None, tune: bool) -> Any:
    """The results, as a sequence."""
    x = tensors[0]
    if isinstance(x, Proxy):
        return [_in_fx(run_alone, arguments, x, out, target, tune, *tensors[1:])]
    if out is not None:
        into: Any = torch.compiler.disable(_into) if torch.compiler.is_dynamo_compiling() else _into  # type: ignore[no-untyped-call]
        return into(arguments, tensors, out, target, tune)
    if export.is_under_way():
        with untraced():
            request = arguments.request(tensors)
        return export.pool(request, tensors, lambda given: apply(request, given, target, tune))
    return apply(arguments, tensors, target, tune)


def run_alone(arguments: Arguments, x: Tensor, out: Any, target: str | None, tune: bool, *others: Tensor) -> Any:
    return single_or_tuple(run(arguments, (x, *others), as_outputs(out), target, tune))


def _is_widened(x: Tensor, on_cpu: bool, on_cuda: bool) -> bool:
    """Under autocast PyTorch's own operators run in float32 in these cases, so ours return the same type."""
    if x.dtype not in _HALVES:
        return False
    widens = on_cpu if x.device.type == "cpu" else on_cuda and x.device.type == "cuda"
    return widens and torch.is_autocast_enabled(x.device.type)


def _autocast(x: Tensor, on_cpu: bool, on_cuda: bool) -> Tensor:
    return x.float() if _is_widened(x, on_cpu, on_cuda) else x


def _layer_is_widened(arguments: PoolArguments, x: Tensor) -> bool:
    on_cpu = arguments.rank == 3 and (arguments.adaptive or not arguments.indices)
    return _is_widened(x, on_cpu, on_cuda=arguments.name == "lp_pool")


def _gives_contiguous(arguments: PoolArguments, x: Tensor) -> bool:
    """Whether PyTorch's result is contiguous even for a channels-last input. Callers may count on that, with `view`."""
    is_extreme = arguments.name in ("max", "min") and not arguments.adaptive
    if arguments.rank == 1:
        return is_extreme and x.is_cpu and not arguments.indices and not (x.requires_grad and torch.is_grad_enabled())
    return arguments.rank == 3 and not is_extreme


def _norm_by_tensor(arguments: PoolArguments, x: Tensor, target: str | None, tune: bool) -> Any:
    """Composed as PyTorch composes it, so that the exponent gets a gradient."""
    mean = layer(arguments._replace(name="avg_pool", argument=None), x.pow(arguments.argument), None, target, tune)
    volume = math.prod(per_axis("kernel_size", arguments.size, arguments.rank))
    return (mean.sign() * mean.abs().relu() * volume).pow(1.0 / arguments.argument)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN_TYPES


def warm_layer(fields: tuple[Any, ...], x: Tensor, out: Any, target: str | None, tune: bool) -> Any:
    """`layer`, given the fields of its arguments. A call that repeats an earlier one only allocates and launches."""
    if out is not None or not are_ordinary(inputs := (x,)):
        return layer(PoolArguments(*fields), x, out, target, tune)
    is_recorded = x.requires_grad and _is_grad_enabled()
    try:  # unlike a tuple, these bytes tell 2 from 2.0 and from True, and can stand for a list
        key = marshal.dumps((fields, target, tune), _MARSHAL_VERSION), is_recorded, _has_autocast(), fingerprint(inputs)
    except ValueError:
        return layer(PoolArguments(*fields), x, out, target, tune)
    if found := _warm_layers.get(key):
        results = found[0](x if is_recorded else inputs)
        return tuple(results) if found[1] else results[0]
    result = layer(arguments := PoolArguments(*fields), x, out, target, tune)
    is_copied = _gives_contiguous(arguments, x) and not x.is_contiguous()
    if _is_plain((fields, target, tune)) and not (is_copied or _layer_is_widened(arguments, x)):
        call = warm_apply(arguments, x, target, tune)
        memo.remember(_warm_layers, key, call and (call, arguments.indices))
    return result


def layer(arguments: PoolArguments, x: Tensor, out: Any, target: str | None, tune: bool) -> Any:
    """A function that torch.nn.functional has too."""
    if isinstance(x, Proxy):
        return _in_fx(layer, arguments, x, out, target, tune)
    if out is not None:
        return run_alone(arguments, x, out, target, tune)
    if arguments.name == "lp_pool" and isinstance(arguments.argument, Tensor):
        return _norm_by_tensor(arguments, x, target, tune)
    x = x.float() if _layer_is_widened(arguments, x) else x
    gives_contiguous = _gives_contiguous(arguments, x)
    if gives_contiguous and are_ordinary((x,)) and not needs_gradients([x]):  # our operator's layouts are fixed
        arguments = arguments._replace(prefers_planar=not x.is_contiguous())
    results = run(arguments, (x,), None, target, tune)
    if gives_contiguous:
        results = [y.contiguous() for y in results]
    return tuple(results) if arguments.indices else results[0]


def unpool(arguments: UnpoolArguments, x: Tensor, indices: Any, target: str | None) -> Any:
    if isinstance(x, Proxy):
        return _in_fx(unpool, arguments, x, indices, target)
    if not isinstance(indices, Tensor):
        raise ArgumentTypeError(f"indices is a {type_name(indices)}; with a torch input it must be a tensor")
    if export.is_under_way():
        return export.unpool(arguments, x, indices)
    if is_tracing() and arguments.output_size is None:  # computed here, where the trace follows the input's sizes
        with untraced():
            axes = arguments.axes()
        spatial = zip(axes, spatial_shape(x.shape, arguments.rank, arguments.channels_last), strict=True)
        arguments = arguments._replace(output_size=[axis.unpooled_size(size) for axis, size in spatial])
    return apply(arguments, (_autocast(x, on_cpu=True, on_cuda=False), indices), target, False)[0]


def fractional(
    arguments: FractionalArguments, x: Tensor, samples: Any, return_indices: bool, target: str | None
) -> Any:
    if isinstance(x, Proxy):
        return _in_fx(fractional, arguments, x, samples, return_indices, target)
    rank = arguments.rank
    spatial_shape(x.shape, rank)
    wanted = (*(1, *x.shape[:-rank])[-2:], rank)
    if samples is None:  # drawn as PyTorch draws them, so that a seed gives the same windows
        samples = torch.rand(wanted, dtype=x.dtype, device=x.device)
    with untraced():
        batch, is_volume = x.shape[0] if x.dim() == rank + 2 else 1, isinstance(samples, Tensor) and samples.dim() == 3
        if not is_volume or samples.shape[0] < batch or samples.shape[1:] != (x.shape[-1 - rank], rank):
            raise ArgumentError(
                f"_random_samples is {getattr(samples, 'shape', samples)}; it must be a tensor of shape {wanted}"
            )
    samples = samples[: wanted[0]] if x.dim() == rank + 2 else samples[0]
    inputs = [_autocast(tensor, on_cpu=True, on_cuda=False) for tensor in (x, samples.detach())]
    results = run(arguments, inputs, None, target, False)
    return tuple(results) if return_indices else results[0]
