"""A user's reducer is traced once, and again only when something that it reads has changed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from graph_ops import memo
from graph_ops.definitions.dtypes import require_dtype
from graph_ops.definitions.recording import record, tensor_attributes, with_traced_attributes
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.snapshots import Snapshot, UnknowableError
from graph_ops.definitions.tracing import traced_class
from graph_ops.errors import ArgumentError, ArgumentTypeError

_PROTOCOL = [name for name in vars(Reducer) if not name.startswith("_")]
_PLAIN = {type(None), bool, int, str}
_known: dict[Any, tuple[str, list[str], Snapshot]] = memo.table()


def check_reducer(reducer: object, dtype: str) -> None:
    if not isinstance(reducer, Reducer):
        raise ArgumentTypeError(f"reducer is {reducer!r}; it must be an instance of a graph_ops.Reducer subclass")
    require_dtype(dtype, reducer.dtypes)


@functools.cache
def _module_records() -> set[str]:
    return set(vars(sys.modules["torch"].nn.Module())) - {"training"}


def _fingerprint(value: Any, held: list[object]) -> Any:
    """By value, so that a new reducer like the last needs no trace. What is not a value is `held`, to be watched."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return value.hex()
    if kind is tuple or kind is list:
        return kind, *[_fingerprint(item, held) for item in value]
    held.append(value)
    return id(value)


def _key(reducer: Reducer, dtype: str, held: list[object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    own = reducer.__dict__
    tensor_type: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if "_modules" in own:
        own = (
            {name: own[name] for name in own.keys() - _module_records()} | own["_modules"] | tensor_attributes(reducer)
        )
    key: list[Any] = [type(reducer), dtype, *own]
    tensors: dict[str, Any] = {}
    for name, value in own.items():
        if isinstance(value, tensor_type):
            # Two names for one tensor are one parameter.
            key.append((value.dtype, *[other is value for other in tensors.values()]) if tensors else value.dtype)
            tensors[name] = value
        else:
            key.append(_fingerprint(value, held))
    return tuple(key), tensors


def recorded(reducer: Any, dtype: str, watching: Callable[[], Any] = contextlib.nullcontext) -> tuple[str, list[Any]]:
    """Its text and its parameters. `watching` is the context of a trace that computes with real tensors."""
    if isinstance(reducer, Reducer):
        key, tensors = _key(reducer, dtype, [])
        if (known := _known.get(key)) and known[2].holds():
            return known[0], [tensors[name] for name in known[1]]
    check_reducer(reducer, dtype)
    try:
        with watching():
            try:
                text, parameters = record(with_traced_attributes(reducer, traced_class()), dtype, traced_class())
            except Exception:
                if not tensors:
                    raise
                return record(reducer, dtype, traced_class())  # it does more with a tensor than arithmetic
    except (NotImplementedError, TypeError, ArgumentError) as error:
        raise ArgumentError(f"reducer {type(reducer).__name__}: {error}") from error
    held: list[object] = []
    key, tensors = _key(reducer, dtype, held)
    names = {id(tensor): name for name, tensor in tensors.items()}
    with contextlib.suppress(UnknowableError, KeyError, ValueError):
        if len(_known) >= memo.CAPACITY:
            _known.clear()
        _known[key] = text, [names[id(tensor)] for tensor in parameters], Snapshot([type(reducer), *held], _PROTOCOL)
    return text, parameters


def check_parameter(parameter: Any, channels: int) -> None:
    count = parameter.numel()
    if count != 1 and (count != channels or count not in parameter.shape):
        raise ArgumentError(
            f"a tensor of the reducer has shape {tuple(parameter.shape)}; "
            f"it must hold one value, or one for each of {channels} channels"
        )
