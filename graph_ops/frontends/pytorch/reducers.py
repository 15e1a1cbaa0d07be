"""Records a user's reducer for a torch input, both eagerly and under torch.compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.overrides import TorchFunctionMode

from graph_ops.definitions.dtypes import ALL, dtype_name
from graph_ops.definitions.reducers import Reducer, recording
from graph_ops.definitions.reducers.user import check_parameter, check_reducer, recorded
from graph_ops.definitions.terms.tracing import Traced
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.dynamo import constant
from graph_ops.frontends.pytorch.jit_sizes import untraced

_DTYPE_NAMES = {getattr(torch, name): name for name in ALL}


class _KeepingGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.tolist, Tensor.__float__) and args[0].requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                "it turns a tensor that requires grad into a number; compute with the tensor, or detach it"
            )
        return func(*args, **(kwargs or {}))


_KEEPING_GRADIENTS = _KeepingGradients()


def _recorded_eagerly(reducer: Reducer, dtypes: tuple[str, ...], is_weighted: bool) -> tuple[str, list[Tensor]]:
    """This is `torch.compiler.disable` and `with _KeepingGradients()`, at a fraction of their cost.

    After a graph break, torch.compile runs our caller eagerly, but would still compile the trace piece by piece.
    """
    compiling = set_eval_frame(None)
    torch._C._push_on_torch_function_stack(_KEEPING_GRADIENTS)
    try:
        return recorded(reducer, *dtypes, is_weighted=is_weighted)
    finally:
        torch._C._pop_torch_function_stack()
        set_eval_frame(compiling)


def _recorded_by_dynamo(reducer: Reducer, dtypes: tuple[str, ...], is_weighted: bool) -> tuple[str, list[Tensor]]:
    """torch.compile follows the trace, and so guards everything that the reducer reads."""
    check_reducer(reducer, dtypes[0])
    symbols = {name: Traced("parameter", value=tensor) for name, tensor in recording.tensor_attributes(reducer).items()}
    leaves = recording.Leaves(lambda op, number: Traced(op, value=number))
    try:
        traced = recording.trace(
            recording.with_attributes(reducer, symbols) if symbols else reducer, leaves, len(dtypes), is_weighted
        )
    except Exception:  # it does more with a tensor than arithmetic, so it gets the real one
        traced = recording.trace(reducer, leaves, len(dtypes), is_weighted)
    found = recording.Recording(traced, dtypes, number=constant)
    return found.text(reducer, reducer.identity(found.first_state_dtype)), found.parameters


def flattened(parameter: Tensor, x: Any, channel_axis: int | None) -> Tensor:
    """The parameter in a shape that broadcasts to the planes and channels of `x`. A vector is checked later."""
    if parameter.dim() <= (channel_axis is not None):
        return parameter
    with untraced():
        check_parameter(parameter, x.shape, channel_axis)
    return parameter.reshape(() if channel_axis is None else -1)


def record(
    reducer: Reducer, inputs: Sequence[Tensor], channel_axis: int | None, is_weighted: bool
) -> tuple[str, list[Tensor]]:
    """The reducer's text, and its tensors on the input's device."""
    if not isinstance(x := inputs[0], Tensor):
        raise ArgumentError("torch.fx does not know the input's type, so make the module that uses a reducer a leaf")
    if torch.compiler.is_dynamo_compiling():
        text, tensors = _recorded_by_dynamo(reducer, tuple([dtype_name(each) for each in inputs]), is_weighted)
    else:
        dtypes = tuple([_DTYPE_NAMES.get(each.dtype) or dtype_name(each) for each in inputs])
        text, tensors = _recorded_eagerly(reducer, dtypes, is_weighted)
    return text, tensors and [
        flattened(p if p.device == x.device else p.to(x.device), x, channel_axis) for p in tensors
    ]
