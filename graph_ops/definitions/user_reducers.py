"""Traces a user's reducer on every call, so that nothing it reads can go stale.

That is cheap because traced values are interned. A trace that repeats an earlier one only looks its operations up, and
ends on the same objects, whose identities then find the text.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from graph_ops import forks, memo
from graph_ops.definitions import recording
from graph_ops.definitions.dtypes import ALL
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.tracing import Known, Traced, key_of, traced_class
from graph_ops.errors import ArgumentError, ArgumentTypeError

_MOST_KNOWN_VALUES = 1 << 16


class _Attribute(NamedTuple):
    """What an interned parameter holds in place of a tensor: its place among the reducer's tensor attributes."""

    number: int


class _Traces:
    """Interned values, and the texts of the traces that were made of them."""

    def __init__(self, kind: type[Traced]) -> None:
        self.kind = kind
        self.known: Known = {}
        self.texts: dict[tuple[Any, ...], tuple[str, list[Any], str, list[Any]]] = {}

    def leaf(self, op: str, number: int) -> Traced:
        found = self.known.get((op, number))
        if found is None:
            held = _Attribute(number) if op == "parameter" else number
            found = self.known.setdefault((op, number), self.kind(op, value=held, known=self.known))
        return found

    def keys(self, values: Any) -> list[Any]:
        known = self.known
        return [key_of(value, known) for value in (values if type(values) is tuple else (values,))]


_traces: dict[type[Traced], _Traces] = memo.table()


def check_reducer(reducer: object, dtype: str) -> None:
    if not isinstance(reducer, Reducer):
        raise ArgumentTypeError(f"reducer is {reducer!r}; it must be an instance of a graph_ops.Reducer subclass")
    if dtype not in reducer.dtypes or dtype not in ALL:
        advice = f". To accept it, add {dtype!r} to the class's `dtypes`" * (dtype in ALL)
        raise ArgumentTypeError(
            f"input has type {dtype}; reducer {type(reducer).__name__} takes {', '.join(reducer.dtypes)}{advice}"
        )


def _recorded(reducer: Reducer, dtype: str, tensors: Sequence[Any], traces: _Traces) -> tuple[str, list[Any]]:
    element, combined, results = traced = recording.trace(reducer, traces.leaf)
    flags = not reducer.commutative, not reducer.idempotent, not reducer.count_padding, str(reducer.result_dtype)
    key = (*traces.keys(element + combined + results), flags, dtype, *[tensor.dtype for tensor in tensors])
    text, held, state_dtype, identity = traces.texts.get(key) or ("", [], "", [])
    if not text or traces.keys(reducer.identity(state_dtype)) != identity:
        with forks.postponed:  # numbering the values marks them, and other threads share them
            found = recording.Recording(traced, dtype, lambda p: (tensors[p[0]] if type(p) is _Attribute else p).dtype)
        numbers = reducer.identity(found.first_state_dtype)
        text, held = found.text(reducer, numbers), found.parameters
        recording.parse(text, dtype)
        if None not in key and None not in (identity := traces.keys(numbers)):
            traces.texts[key] = text, held, found.first_state_dtype, identity
    return text, [tensors[each.number] if type(each) is _Attribute else each for each in held]


def recorded(reducer: Any, dtype: str) -> tuple[str, list[Any]]:
    """The reducer's text, and the tensors that are its parameters."""
    check_reducer(reducer, dtype)
    kind = traced_class()
    traces = _traces.get(kind)
    if traces is None or len(traces.known) > _MOST_KNOWN_VALUES:
        traces = _traces[kind] = _Traces(kind)
    try:
        attributes = recording.tensor_attributes(reducer) if "torch" in sys.modules and reducer.__dict__ else None
        if attributes:
            tensors = list(attributes.values())
            ids = [*map(id, tensors)]  # two names for one tensor are one parameter
            symbols = {name: traces.leaf("parameter", ids.index(id(tensor))) for name, tensor in attributes.items()}
            with contextlib.suppress(Exception):  # if it does more with a tensor than arithmetic, it gets the real one
                return _recorded(recording.with_attributes(reducer, symbols), dtype, tensors, traces)
        return _recorded(reducer, dtype, (), traces)
    except (NotImplementedError, TypeError, ArgumentError) as error:
        raise ArgumentError(f"reducer {type(reducer).__name__}: {error}") from error


def check_parameter(parameter: Any, shape: Sequence[int] = (), channel_axis: int | None = None) -> None:
    """It holds one value, or one for each channel: as a vector, or shaped to broadcast along the channels."""
    given = tuple(parameter.shape)
    if parameter.numel() == 1:
        return
    if channel_axis is None:
        raise ArgumentError(f"a tensor of the reducer has shape {given}; it must hold one value")
    channels = shape[channel_axis]
    along = (channels, *[1] * (-1 - channel_axis))
    if given != (channels,) and given != (*[1] * (len(given) - len(along)), *along):
        raise ArgumentError(
            f"a tensor of the reducer has shape {given}; it must hold one value, or one for each of {channels} "
            f"channels in the shape {' or '.join(dict.fromkeys(map(str, [(channels,), along])))}"
        )
