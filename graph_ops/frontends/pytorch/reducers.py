"""Records a user's reducer for a torch input, both eagerly and under torch.compile."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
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
from graph_ops.frontends.pytorch.tensors import parameter_for

_DTYPE_NAMES = {getattr(torch, name): name for name in ALL}
_DYNAMO_FOLLOWS_REDUCERS = torch.__version__ >= "2.12.1"  # PyTorch's version compares as a version, and not as text
_NEEDS_A_LATER_TORCH = "graph_ops: compiling a Reducer with fullgraph=True needs PyTorch 2.12.1 or later"
_TENSOR_METHODS = frozenset(name for name in dir(Tensor) if callable(getattr(Tensor, name, None)))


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


def _unwrapped(value: Any) -> Any:
    return value.node[2] if isinstance(value, _TensorLeaf) else value


def _called(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = function(*[_unwrapped(each) for each in args], **{name: _unwrapped(kwargs[name]) for name in kwargs})
    return _TensorLeaf("parameter", value=result) if isinstance(result, Tensor) else result


class _RecordedLeaf(Traced):
    """A tensor on which only arithmetic is done. torch.compile can catch this error, but not one of its own."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError("PyTorch is called on a parameter")


class _TensorLeaf(Traced):
    """A tensor on which PyTorch can still be called, as in `self.raw.exp()`. The result is another parameter.

    Eagerly the tensor itself serves, but torch.compile cannot multiply a tensor by a traced value.
    """

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_METHODS:
            return lambda *args, **kwargs: _called(getattr(self.node[2], name), args, kwargs)
        return _called(getattr, (self, name), {})

    def __getitem__(self, index: Any) -> Any:
        return _called(operator.getitem, (self, index), {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _called(function, args, kwargs or {})


def _on_tensors(name: str, function: Any, is_reflected: bool) -> Any:
    """Arithmetic with a number or another tensor is done by PyTorch. With any other traced value it is recorded."""

    def method(self: _TensorLeaf, other: Any) -> Any:
        if isinstance(other, Traced) and not isinstance(other, _TensorLeaf):
            return getattr(Traced, name)(Traced(*self.node), other)
        return _called(function, (other, self) if is_reflected else (self, other), {})

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _prefix in ("", "r"):
        _method = f"__{_prefix}{_name}__"
        setattr(_TensorLeaf, _method, _on_tensors(_method, getattr(operator, _name), bool(_prefix)))


def _recorded_by_dynamo(reducer: Reducer, dtypes: tuple[str, ...], is_weighted: bool) -> tuple[str, list[Tensor]]:
    """torch.compile follows the trace, and so guards everything that the reducer reads."""
    check_reducer(reducer, dtypes[0])
    leaves, tensors = (
        recording.Leaves(lambda op, number: Traced(op, value=number)),
        recording.tensor_attributes(reducer),
    )

    def traced_with(leaf: type[Traced]) -> Any:
        symbols = {name: leaf("parameter", value=tensor) for name, tensor in tensors.items()}
        given = recording.with_attributes(reducer, symbols) if symbols else reducer
        return recording.trace(given, leaves, len(dtypes), is_weighted)

    try:
        traced = traced_with(_RecordedLeaf)
    except Exception:  # it does more with a tensor than arithmetic
        traced = traced_with(_TensorLeaf)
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
    if isinstance(x := inputs[0], torch.fx.Proxy):
        raise ArgumentError("torch.fx does not know the input's type, so make the module that uses a reducer a leaf")
    if torch.compiler.is_dynamo_compiling():
        recorder = _recorded_by_dynamo
        if not _DYNAMO_FOLLOWS_REDUCERS:
            torch._dynamo.graph_break(msg=_NEEDS_A_LATER_TORCH)
            recorder = torch.compiler.disable(_recorded_eagerly)  # type: ignore[no-untyped-call]
        text, tensors = recorder(reducer, tuple([dtype_name(each) for each in inputs]), is_weighted)
    else:
        dtypes = tuple([_DTYPE_NAMES.get(each.dtype) or dtype_name(each) for each in inputs])
        text, tensors = _recorded_eagerly(reducer, dtypes, is_weighted)
    return text, tensors and [flattened(parameter_for(p, x), x, channel_axis) for p in tensors]
