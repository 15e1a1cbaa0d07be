"""Registers an operator so that it behaves as PyTorch's own do, under autograd, forward mode and torch.func.

`register_autograd` has no forward mode, and torch.func refuses the Function that it makes. So this is the kernel that
PyTorch generates for its own operators: it sees one level of transforms, and passes the call on to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from graph_ops.errors import ArgumentError

LIBRARY = torch.library.Library("graph_ops", "FRAGMENT")  # type: ignore[no-untyped-call]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """Every tensor argument has the batch first, if the first has one."""

    schema: str
    run: Function
    fake: Function
    rank: Function  # given the arguments: the first one's spatial axes
    save: Function  # (ctx, arguments, results)
    gradient: Function  # (ctx, gradients): one for each tensor argument, with lists flattened
    with_tangents: Function  # given the arguments, some of them dual
    shape_at: int | None = None  # an argument that is the result's whole shape


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [x for value in arguments for x in (value if isinstance(value, list) else [value]) if isinstance(x, Tensor)]


def has_tangent(*tensors: Tensor) -> bool:
    is_on = forward_ad._current_level >= 0
    return is_on and any(x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None for x in tensors)  # type: ignore[no-untyped-call]


def _autograd_kernel(operator: Operator, overload: Any) -> Function:
    def below(keys: Any, arguments: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, call: tuple[Any, Sequence[Any]], *_: Tensor) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            results = below(*call)
        operator.save(ctx, call[1], results)
        return tuple(results) if isinstance(results, list) else results

    methods = {"forward": forward, "backward": lambda ctx, *gradients: (None, *operator.gradient(ctx, *gradients))}
    recorded: Any = type(
        overload.__name__.replace(".", "_"), (_SingleLevelFunction,), {n: staticmethod(f) for n, f in methods.items()}
    )

    def kernel(keys: Any, *arguments: Any) -> Any:
        tensors = _tensors(arguments)
        if has_tangent(*tensors):
            return operator.with_tangents(*arguments)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            return below(keys, arguments)
        with enable_single_level_autograd_function():
            return recorded.apply((keys, arguments), *tensors)

    return kernel


def _batching_rule(operator: Operator, overload: Any) -> Function:
    """The mapped axis joins the batch, or stands for one."""

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        def leading(value: Any, dim: Any) -> Any:
            if isinstance(value, list):
                return list(map(leading, value, dim or [None] * len(value)))
            if not isinstance(value, Tensor):
                return value
            value = value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
            return value.flatten(0, 1) if has_batch else value

        has_batch = arguments[0].dim() - (dims[0] is not None) == operator.rank(*arguments) + 2
        batch = arguments[0].shape[dims[0] == 0] if has_batch else 1
        joined = list(map(leading, arguments, dims))
        if (at := operator.shape_at) is not None:
            joined[at] = [info.batch_size * batch, *arguments[at][has_batch:]]
        results = overload(*joined)
        parts = [results] if isinstance(results, Tensor) else results
        # A result with one axis stands for none.
        found = [
            (x.unflatten(0, (info.batch_size, batch)) if has_batch else x, 0) if x.dim() > 1 else (x, None)
            for x in parts
        ]
        return (
            found[0] if isinstance(results, Tensor) else tuple(type(results)(each) for each in zip(*found, strict=True))
        )

    return rule


def register(name: str, operator: Operator) -> None:
    def fake(*arguments: Any) -> Any:
        # One meta tensor sends a call here, and the empty result would pass for real.
        if len(devices := {str(tensor.device) for tensor in _tensors(arguments)}) > 1:
            raise ArgumentError(f"the tensors are on {' and '.join(sorted(devices))}; all must share a device")
        return operator.fake(*arguments)

    LIBRARY.define(name + operator.schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    overload = getattr(torch.ops.graph_ops, name).default
    torch.library.register_kernel(overload, ("cpu", "cuda"), operator.run, lib=LIBRARY)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    torch.library.register_vmap(overload, _batching_rule(operator, overload), lib=LIBRARY)
    LIBRARY.impl(name, _autograd_kernel(operator, overload), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]


def linear(first: Function) -> Function:
    """`with_tangents` for an operator that is linear in its first argument."""

    def rule(x: Tensor, *rest: Any) -> Any:
        primal, tangent = forward_ad.unpack_dual(x)  # type: ignore[no-untyped-call]
        return forward_ad.make_dual(first(primal, *rest), first(tangent, *rest))  # type: ignore[no-untyped-call]

    return rule
