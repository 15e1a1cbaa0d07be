"""The one autograd path. Eager calls record its node directly, and traced ones through the operator's autograd kernel.

`torch.library.register_autograd` has no forward mode, and torch.func refuses the Function that it makes. So the kernel
here is like those that PyTorch generates: it sees one level of transforms, and passes the call on to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from graph_ops import memo
from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.index_problems import REGION_OPERATORS
from graph_ops.definitions.reducers.resolve import result_dtype
from graph_ops.definitions.requests import Request
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.derivatives import (
    BackwardDerivative,
    Derivative,
    MoveDerivative,
    PoolDerivative,
    RoiDerivative,
    Tensors,
)
from graph_ops.frontends.pytorch.encoding import decode, encode
from graph_ops.frontends.pytorch.jit_sizes import untraced
from graph_ops.frontends.pytorch.operator import LIBRARY, POOLING, call_operator
from graph_ops.frontends.pytorch.tensors import are_ordinary, fingerprint, memory_on, unpack_dual
from graph_ops.runtime.prepared import Arguments, prepared


class Pooling(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, forward: Callable[[Tensors], Tensors], *inputs: Tensor) -> Any:
        results = forward(inputs)
        ctx.derivative = derivative
        # Setting these two costs less than calling `set_materialize_grads` and `save_for_backward`.
        ctx.materialize_grads = False
        ctx.to_save = saved = derivative.saved(inputs, results)
        visible = tuple(results[: derivative.visible])
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*saved)
            ctx.results = len(visible)
        if derivative.values and len(visible) > derivative.values:
            ctx.mark_non_differentiable(*visible[derivative.values :])
        return visible

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        derivative, saved, key = ctx.derivative, ctx.saved_tensors, None
        if derivative.warm_calls is not None and not torch.is_grad_enabled():
            tensors = gradients[0], *saved
            if are_ordinary(tensors) and (call := derivative.warm_calls.get(key := fingerprint(tensors))):
                return None, None, *call(tensors)
        found = derivative.vjp(saved, gradients) if any(gradient is not None for gradient in gradients) else ()
        if key is not None:
            memo.remember(derivative.warm_calls, key, derivative.warm_backward(tensors))
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> Any:
        # PyTorch turns forward mode off here, which would hide the tangents of outer transforms too.
        with forward_ad._set_fwd_grad_enabled(True):
            found = ctx.derivative.jvp([unpack_dual(x).primal for x in ctx.saved_tensors], tangents)
        return *found, *[None] * (ctx.results - len(found))


record: Any = Pooling.apply  # type: ignore[attr-defined]


def _derivative(
    request: Request, inputs: Tensors, needs: tuple[bool, ...], target: str | None, tune: bool, is_eager: bool
) -> Derivative | None:
    """None if the result has no gradient."""
    name, run = request.reduction.name, partial(apply, target=target, tune=tune)
    if request.is_backward:
        return BackwardDerivative(request, inputs, needs, run)
    if name in ("unpool", "take"):
        return MoveDerivative(request, inputs, needs, run)
    if name in ("roi_align", "roi_align_gradient"):
        return RoiDerivative(request, inputs, needs, run) if needs[0] else None
    if name in REGION_OPERATORS:
        raise ArgumentError("a tensor requires grad, but RoI pooling has no gradient")
    needs = (needs[0], False) if name == "fractional_max" else needs
    if not any(needs) or result_dtype(request.reduction, dtype_name(inputs[0])) not in FLOATS:
        return None
    return PoolDerivative(
        request, inputs, needs, run, is_eager and inputs[0].is_cpu and target in (None, "auto", "cpu")
    )


def _prepare_recording(
    arguments: Arguments, inputs: Tensors, needs: tuple[bool, ...], target: str | None, tune: bool
) -> tuple[Derivative | None, Any]:
    request, memory = arguments.request(inputs), memory_on(inputs[0].device)
    derivative = _derivative(request, inputs, needs, target, tune, is_eager=True)
    if isinstance(derivative, PoolDerivative) and derivative.values == 1 and all(needs):
        backward = derivative.backward
        derivative.warm_calls = {}
        derivative.warm_backward = lambda given: prepared(backward, memory, given, target, tune).warm(memory, given)
    return derivative, prepared(derivative.forward if derivative else request, memory, inputs, target, tune)


def _eager(arguments: Arguments, inputs: Tensors, target: str | None, tune: bool) -> tuple[Derivative | None, Any, Any]:
    """The derivative to record, if any, the prepared call, and the memory that it takes."""
    memory = memory_on(inputs[0].device)
    if torch.is_grad_enabled() and True in (needs := tuple([x.requires_grad for x in inputs])):
        key = arguments.key(), memory.layouts(inputs), memory.device, target, tune, needs
        return *memo.recall(key, _prepare_recording, arguments, inputs, needs, target, tune), memory
    return None, prepared(arguments, memory, inputs, target, tune), memory


def apply(arguments: Arguments, inputs: Tensors, target: str | None, tune: bool) -> Tensors:
    """Ordinary eager calls skip PyTorch's dispatcher, which would cost more than a small kernel does."""
    if not are_ordinary(inputs):
        with untraced():
            request = arguments.request(inputs)
        return call_operator(request, inputs, target, tune)
    derivative, call, memory = _eager(arguments, inputs, target, tune)
    results: Tensors = record(derivative, partial(call, memory), *inputs) if derivative else call(memory, inputs)
    return results


def warm_apply(arguments: Arguments, x: Tensor, target: str | None, tune: bool) -> Callable[[Any], Tensors] | None:
    """What `apply` comes to, in the present grad mode, for an ordinary tensor with the fingerprint of this one.

    If a gradient is recorded it takes the tensor, and otherwise a tuple of it. It is None until the kernel is settled.
    """
    derivative, call, memory = _eager(arguments, (x,), target, tune)
    forward: Callable[[Any], Tensors] | None = call.warm(memory, (x,))
    if forward is None or not (torch.is_grad_enabled() and x.requires_grad):
        return forward
    return partial(record, derivative, forward) if derivative else None


def with_gradients(inputs: Tensors) -> tuple[bool, ...]:
    """For each tensor, whether reverse or forward mode follows it."""
    is_reverse, is_forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    return tuple(
        (is_reverse and x.requires_grad)
        or (is_forward and x.is_floating_point() and unpack_dual(x).tangent is not None)
        for x in inputs
    )


def below_autograd(operator: Any, keys: Any, tensors: Tensors, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, list(tensors), *arguments)


def recorded(derivative: Derivative, forward: Callable[[Tensors], Tensors], inputs: Tensors) -> list[Tensor]:
    """For an autograd kernel, which sees one level of transforms."""

    def with_outer_levels(tensors: Tensors) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return forward(tensors)

    with enable_single_level_autograd_function():
        return list(record(derivative, with_outer_levels, *inputs))


def _autograd_kernel(
    keys: Any, inputs: Tensors, text: str, sizes: Sequence[int], target: str | None, tune: bool
) -> Any:
    needs = with_gradients(inputs)
    derivative = _derivative(decode(text, sizes), inputs, needs, target, tune, is_eager=False) if any(needs) else None
    if derivative is None:
        return below_autograd(POOLING, keys, inputs, text, sizes, target, tune)
    arguments = *encode(derivative.forward), target, tune
    return recorded(derivative, lambda tensors: below_autograd(POOLING, keys, tensors, *arguments), inputs)


LIBRARY.impl("pooling", _autograd_kernel, "Autograd", with_keyset=True)
