"""From a function's arguments to an operator call. torch.compile traces through all of this."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

import graph_ops.pytorch.operators  # noqa: F401  (registers them)
from graph_ops import memo
from graph_ops.definitions import calls, recording
from graph_ops.definitions.calls import Call
from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.index_problems import check_unpool_indices, unpool_problem
from graph_ops.definitions.layouts import Layout
from graph_ops.definitions.pools import Pool
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.tracing import Traced
from graph_ops.definitions.user_reducers import check_parameter, check_reducer, recorded
from graph_ops.definitions.windows import SlidingWindow
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.pytorch import autograd, conventions, export
from graph_ops.pytorch.conventions import autocast, is_stored_channels_last
from graph_ops.pytorch.eager import PreparedCall, is_ordinary
from graph_ops.pytorch.jit_sizes import (
    as_numbers,
    holds_tensors,
    is_tracing,
    scripted,
    stacked,
    traced_settings,
    untraced,
)
from graph_ops.pytorch.reducers import PreparedReduction, spread
from graph_ops.pytorch.settings import Settings, geometry_of, settings_of
from graph_ops.pytorch.tensors import execute, memory_of, refuse_gradients
from graph_ops.runtime.outputs import as_outputs, single_or_tuple

__all__ = ["fractional", "memory_of", "pool", "reduce", "refuse_gradients", "unpool"]  # what `dispatch` calls

_INT32_ELEMENTS = 2**30
_DTYPE_NAMES = {getattr(torch, name): name for name in FLOATS}

# As `torch.compiler.assume_constant_result` does, which would import the whole compiler.
for _function in (recording.first_state_dtype, recording.as_text):
    vars(_function)["_dynamo_marked_constant"] = True


def _in_fx(function: Callable[..., Any], x: Proxy, *arguments: Any) -> Any:
    """One node, which calls `function` when the graph runs."""
    return x.tracer.create_proxy("call_function", function, (x, *arguments), {})


def pool_node(x: Tensor, call: Sequence[Any], out: Any, target: str | None, tune: bool) -> Any:
    return pool(Call(*call), x, out, target, tune)


def unpool_node(x: Tensor, call: Sequence[Any], *rest: Any) -> Any:
    return unpool(Call(*call), x, *rest)


def fractional_node(x: Tensor, rank: int, *rest: Any) -> Any:
    return fractional(rank, x, *rest)


def _check_target(target: object) -> None:
    if target is not None and not isinstance(target, str):
        raise ArgumentTypeError(f"target is {target!r}; it must be a string")


def _resolved(call: Call, x: Tensor, target: str | None, tune: bool) -> tuple[Pool, Settings, bool]:
    """Also whether `x` is to be pooled with its channels moved last, where they are stored."""
    permuted, index_dtype = _is_permuted(call, x), _index_dtype(call, x)
    layout = permuted or bool(call.channels_last), index_dtype
    pool = calls.pool_from(call.kind, calls.window_of(call), *layout, bool(call.count_include_pad), call.parameter)
    return pool, settings_of(call.kind, pool, target, bool(tune)), permuted


def _is_permuted(call: Call, x: Tensor) -> bool:
    with untraced():
        return not call.channels_last and is_stored_channels_last(x, call.rank)


def _index_dtype(call: Call, x: Tensor) -> str:
    """A trace must be the same with gradients on and off, so there the backward pass finds the indices again."""
    if call.indices:
        return "int64"
    if call.kind in ("max", "min") and x.requires_grad and torch.is_grad_enabled() and not is_tracing():
        return "int32" if x.numel() < _INT32_ELEMENTS else "int64"  # only the gradient sees them
    return ""


def _norm_by_tensor(call: Call, x: Tensor, target: str | None, tune: bool) -> Any:
    """As PyTorch composes it, so that the exponent gets a gradient."""
    mean = pool(call._replace(kind="avg", parameter=None), x.pow(call.parameter), None, target, tune)
    volume = math.prod(calls.per_axis("kernel_size", call.size, call.rank))
    return (mean.sign() * mean.abs().relu() * volume).pow(1.0 / call.parameter)


def pool(call: Call, x: Tensor, out: Any, target: str | None, tune: bool) -> Any:
    if isinstance(x, Proxy):
        return _in_fx(pool_node, x, tuple(call), out, target, tune)
    _check_target(target)
    if out is not None:
        call, given = _with_numbers(call), (tuple(x.shape), dtype_name(x))
        problem = memo.recall((call.key(), *given), calls.problem_of, call, *given)
        return single_or_tuple(execute(problem, [x], target, tune, as_outputs(out)))
    if call.kind == "lp" and isinstance(call.parameter, Tensor):
        return _norm_by_tensor(call, x, target, tune)
    is_eager = not torch.compiler.is_compiling() and is_ordinary(x)
    if not is_eager and export.is_under_way():
        return export.pool(call, x)
    x = autocast(x, call.rank == 3 and (call.adaptive or not call.indices), on_cuda=call.kind == "lp")
    if call.kind == "lp" and math.isinf(calls.checked_norm(call.parameter)):
        x, call = x.abs(), Call("max" if call.parameter > 0 else "min", *call[1:-1])
    if call.rank != 2 and conventions.gives_contiguous(call, x) and _is_permuted(call, x):
        results = pool(call._replace(channels_last=True), x.movedim(1, -1), None, target, tune)
        moved = [conventions.channels_second(y).contiguous() for y in (results if call.indices else [results])]
        return tuple(moved) if call.indices else moved[0]
    if is_eager:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        key = (call.key(), x.shape, x.stride(), x.dtype, x.get_device(), needs_gradient, target, tune)
        prepared = memo.recall(
            key, lambda: not holds_tensors(call) and PreparedCall(x, *_resolved(call, x, target, tune))
        )
        if not prepared:  # a tensor's value can change
            return pool(_with_numbers(call), x, None, target, tune)
        results = prepared(x, needs_gradient)
        return tuple(results) if call.indices else results[0]
    has_tensors = holds_tensors(call)
    _, settings, permuted = _resolved(_with_numbers(call) if has_tensors else call, x, target, tune)
    x = x.movedim(1, -1) if permuted else x
    if has_tensors and is_tracing():
        values, indices = scripted().pool(x, *traced_settings(call, settings))
    else:
        values, indices = autograd.pool(x, settings)
    values = conventions.channels_second(values) if permuted else values
    return (values, conventions.channels_second(indices) if permuted else indices) if call.indices else values


def _with_numbers(call: Call) -> Call:
    return Call(*map(as_numbers, call))


class KeepingGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.tolist, Tensor.__float__) and args[0].requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                "it turns a tensor that requires grad into a number; compute with the tensor, or detach it"
            )
        return func(*args, **(kwargs or {}))


_KEEPING_GRADIENTS = KeepingGradients()


def reduce(call: Call, x: Tensor, out: Any, target: str | None, tune: bool) -> Any:
    """The call's parameter is a user's reducer."""
    reducer = call.parameter
    if isinstance(x, Proxy):
        raise ArgumentError("torch.fx does not know the input's type, so make the module that calls pool a leaf")
    _check_target(target)
    if torch.compiler.is_dynamo_compiling():
        text, parameters = _recorded_by_dynamo(reducer, dtype_name(x))
    else:
        text, parameters = _recorded_eagerly(reducer, _DTYPE_NAMES.get(x.dtype) or dtype_name(x))
    return reduce_recorded(call, text, parameters, x, out, target, tune)


def _recorded_eagerly(reducer: Reducer, dtype: str) -> tuple[str, list[Tensor]]:
    """This is `torch.compiler.disable` and `with KeepingGradients()`, at a fraction of their cost.

    After a graph break, torch.compile runs our caller eagerly, but would still compile the trace piece by piece.
    """
    compiling = set_eval_frame(None)
    torch._C._push_on_torch_function_stack(_KEEPING_GRADIENTS)
    try:
        return recorded(reducer, dtype)
    finally:
        torch._C._pop_torch_function_stack()
        set_eval_frame(compiling)


def _recorded_by_dynamo(reducer: Reducer, dtype: str) -> tuple[str, list[Tensor]]:
    """torch.compile follows the trace, and so guards everything that the reducer reads."""
    check_reducer(reducer, dtype)
    symbols = {name: Traced("parameter", value=tensor) for name, tensor in recording.tensor_attributes(reducer).items()}
    leaves = recording.Leaves(lambda op, number: Traced(op, value=number))
    try:
        traced = recording.trace(recording.with_attributes(reducer, symbols) if symbols else reducer, leaves)
    except Exception:  # it does more with a tensor than arithmetic, so it gets the real one
        traced = recording.trace(reducer, leaves)
    found = recording.Recording(traced, dtype, number=torch.fx.experimental.symbolic_shapes.guard_scalar)
    return found.text(reducer, reducer.identity(found.first_state_dtype)), found.parameters


def reduce_recorded(
    call: Call, text: str, parameters: Sequence[Tensor], x: Tensor, out: Any, target: str | None, tune: bool
) -> Any:
    if out is None and not torch.compiler.is_compiling() and is_ordinary(x):
        is_on = torch.is_grad_enabled()
        key = text, call.window_key(), x.shape, x.stride(), x.dtype, x.get_device(), target, tune
        tracked: tuple[Any, ...] = (is_on and x.requires_grad,)
        for tensor in parameters:
            tracked += type(tensor), tensor.shape, is_on and tensor.requires_grad
        if prepared := memo.recall((key, tracked), _prepared_reduction, call, text, x, parameters, target, tune):
            return prepared(x, parameters)
    call = Call(*call[:-1], text)
    if out is None:
        return _reduce_by_operator(call, x, parameters, target, tune)
    problem = calls.problem_of(call, tuple(x.shape), dtype_name(x))
    return execute(problem, [x, *_spread_all(call, x, parameters)], target, tune, as_outputs(out))[0]


def _prepared_reduction(
    call: Call, text: str, x: Tensor, parameters: Sequence[Tensor], target: str | None, tune: bool
) -> Any:
    """False for a call that has to go through the operator."""
    call = Call(*call[:-1], text)
    if holds_tensors(call) or not all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in parameters):
        return False
    is_on = torch.is_grad_enabled() and recording.result_dtype(call.parameter, dtype_name(x)) in FLOATS
    needs = tuple(is_on and tensor.requires_grad for tensor in (x, *parameters))
    return PreparedReduction(x, parameters, *_user_settings(call, x, target, tune), needs)


def _user_settings(call: Call, x: Tensor, target: str | None, tune: bool) -> tuple[Settings, bool]:
    permuted, geometry = _is_permuted(call, x), geometry_of(calls.window_of(call))
    return Settings.of(
        (call.parameter, *geometry, False, None, None, permuted or bool(call.channels_last), "", target, bool(tune))
    ), permuted


def _spread_all(call: Call, x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    shape, dtypes = (
        Layout.of(x.shape, call.rank, bool(call.channels_last)).unpooled,
        [dtype_name(p) for p in parameters],
    )
    with untraced():
        for parameter in parameters:
            check_parameter(parameter, x.shape, call.channel_axis)
    dtypes = list(recording.parameter_dtypes(dtype_name(x), dtypes))
    return [spread(p, shape, getattr(torch, dtype), x.device) for p, dtype in zip(parameters, dtypes, strict=True)]


def _reduce_by_operator(call: Call, x: Tensor, parameters: Sequence[Tensor], target: str | None, tune: bool) -> Any:
    if export.is_under_way():
        raise ArgumentError("ONNX has no operator for your own reducer, so this model cannot be exported")
    has_tensors = holds_tensors(call)
    settings, permuted = _user_settings(_with_numbers(call) if has_tensors else call, x, target, tune)
    tensors = x.movedim(1, -1) if permuted else x, _spread_all(call, x, parameters)
    if has_tensors and is_tracing():
        y = scripted().reduce(*tensors, *traced_settings(call, settings))
    else:
        y = torch.ops.graph_ops.reduce(*tensors, *settings)
    return conventions.channels_second(y) if permuted else y


def unpool(call: Call, x: Tensor, indices: Any, output_size: Any, out: Any, target: str | None) -> Any:
    if isinstance(x, Proxy):
        return _in_fx(unpool_node, x, tuple(call), indices, output_size, out, target)
    if not isinstance(indices, Tensor):
        raise ArgumentTypeError(f"indices is a {type_name(indices)}; with a torch input it must be a tensor")
    window = calls.window_of(_with_numbers(call) if holds_tensors(call) else call)
    assert isinstance(window, SlidingWindow)
    with untraced():
        if indices.shape != x.shape:
            raise ArgumentError(f"indices has shape {tuple(indices.shape)}, but the input has shape {tuple(x.shape)}")
        layout = Layout.of(x.shape, call.rank, bool(call.channels_last))
        size = calls.unpooled_sizes(window, layout.spatial, as_numbers(output_size))
    if out is not None:
        problem = unpool_problem(layout, size, dtype_name(x), tuple(indices.shape), dtype_name(indices))
        if indices.device.type == "cpu":
            check_unpool_indices(indices.numpy(), math.prod(size))
        return execute(problem, [x, indices], target, False, as_outputs(out))[0]
    if export.is_under_way():
        return export.unpool(x, indices, window, size, call.channels_last)
    x, permuted = autocast(x, on_cpu=True, on_cuda=False), call.rank < 3 and _is_permuted(call, x)
    x, indices = (tensor.movedim(1, -1) if permuted else tensor for tensor in (x, indices))
    rest = permuted or bool(call.channels_last), target
    if is_tracing():
        spatial = Layout.of(x.shape, call.rank, rest[0]).spatial
        sizes = window.unpooled_sizes(spatial) if output_size is None else output_size[-call.rank :]
        y = scripted().unpool(x, indices, stacked(sizes), *rest)
    else:
        y = torch.ops.graph_ops.unpool(x, indices, size, *rest)
    return conventions.channels_second(y) if permuted else y


def fractional(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    output_size: Any,
    output_ratio: Any,
    return_indices: bool,
    samples: Any,
    target: str | None,
) -> Any:
    if isinstance(x, Proxy):
        return _in_fx(fractional_node, x, rank, kernel_size, output_size, output_ratio, return_indices, samples, target)
    if export.is_under_way():
        raise ArgumentError("ONNX has no fractional max pooling, so this model cannot be exported")
    layout = Layout.of(x.shape, rank, False)
    with untraced():
        kernel = calls.integers("kernel_size", as_numbers(kernel_size), rank)
        size = calls.fractional_sizes(x.shape[-rank:], as_numbers(output_size), output_ratio)
    wanted = (*(1, *layout.planes)[-2:], rank)
    if samples is None:  # drawn as PyTorch draws them, so that a seed gives the same windows
        samples = torch.rand(wanted, dtype=x.dtype, device=x.device)
    with untraced():
        batch = x.shape[0] if x.dim() == rank + 2 else 1
        if (
            not isinstance(samples, Tensor)
            or samples.dim() != 3
            or samples.shape[0] < batch
            or samples.shape[1:] != (x.shape[-1 - rank], rank)
        ):
            raise ArgumentError(
                f"_random_samples is {getattr(samples, 'shape', samples)}; it must be a tensor of shape {wanted}"
            )
    samples = samples[: wanted[0]] if x.dim() == rank + 2 else samples[0]
    x, samples = (autocast(tensor, on_cpu=True, on_cuda=False) for tensor in (x, samples))
    if is_tracing() and holds_tensors(output_size):
        sizes = stacked(calls.per_axis("output_size", output_size, rank))
        results = scripted().fractional_pool(x, samples.detach(), list(kernel), sizes, target)
    else:
        results = torch.ops.graph_ops.fractional_pool(x, samples.detach(), kernel, size, target)
    return results if return_indices else results[0]
