"""Traces a user's reducer on every call, so that nothing it reads can go stale.

That is cheap because traced values are interned. A trace that repeats an earlier one only looks its operations up, and
ends on the same objects, whose identities then find the text.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from graph_ops import forks, memo
from graph_ops.definitions.dtypes import ALL
from graph_ops.definitions.reducers import Reducer, recording
from graph_ops.definitions.terms.tracing import InternTable, Traced, key_of, traced_class
from graph_ops.errors import ArgumentError, ArgumentTypeError

_MOST_KNOWN_VALUES = 1 << 16


class _Attribute(NamedTuple):
    """What an interned parameter holds in place of a tensor: its place among the reducer's tensor attributes."""

    number: int


class _Text(NamedTuple):
    """A trace's text, with what a later trace must match to share it."""

    text: str
    parameters: list[Any]  # each an `_Attribute`
    state_dtype: str  # what `identity` is told
    identity: Any  # what it returned


class _Traces:
    """Interned values, and the texts of the traces that were made of them."""

    def __init__(self, kind: type[Traced]) -> None:
        self.known, self.texts = (known := InternTable()), dict[tuple[Any, ...], _Text]()

        @functools.cache
        def leaf(op: str, number: int) -> Traced:
            return kind(op, value=_Attribute(number) if op == "parameter" else number, known=known)

        self.leaves = recording.Leaves(leaf)

    def keys(self, values: Any) -> list[Any]:
        known = self.known
        parts = values if type(values) is tuple else (values,)
        return [id(part) if getattr(part, "known", None) is known else key_of(part, known) for part in parts]


_traces: dict[type[Traced], _Traces] = memo.table()


def check_reducer(reducer: object, dtype: str) -> None:
    if not isinstance(reducer, Reducer):
        raise ArgumentTypeError(f"reducer is {reducer!r}; it must be an instance of a graph_ops.Reducer subclass")
    if dtype not in reducer.dtypes or dtype not in ALL:
        advice = f". To accept it, add {dtype!r} to the class's `dtypes`" * (dtype in ALL)
        raise ArgumentTypeError(
            f"input has type {dtype}; reducer {type(reducer).__name__} takes {', '.join(reducer.dtypes)}{advice}"
        )


def _recorded(
    reducer: Reducer, dtypes: tuple[str, ...], is_weighted: bool, tensors: Sequence[Any], traces: _Traces
) -> tuple[str, list[Any]]:
    element, combined, results = traced = recording.trace(reducer, traces.leaves, len(dtypes), is_weighted)
    flags = not reducer.commutative, not reducer.idempotent, not reducer.count_padding, str(reducer.result_dtype)
    key = (*traces.keys(element + combined + results), len(element), flags, dtypes)
    if tensors:
        with sys.modules["torch"]._C.DisableTorchFunction():  # the caller watches tensors through a slow mode
            key += tuple([tensor.dtype for tensor in tensors])
    found = traces.texts.get(key)
    if found is None or not _is_same(reducer.identity(found.state_dtype), found.identity, traces):
        with forks.postponed:  # numbering the values marks them, and other threads share them
            new = recording.Recording(traced, dtypes, lambda p: (tensors[p[0]] if type(p) is _Attribute else p).dtype)
        identity = reducer.identity(new.first_state_dtype)
        found = _Text(new.text(reducer, identity), new.parameters, new.first_state_dtype, identity)
        recording.parse(found.text, *dtypes)
        if None not in key and None not in traces.keys(identity):
            traces.texts[key] = found
    held = found.parameters
    return found.text, held and [tensors[each.number] if type(each) is _Attribute else each for each in held]


def _is_same(numbers: Any, earlier: Any, traces: _Traces) -> bool:
    return numbers is earlier or traces.keys(numbers) == traces.keys(earlier)


def recorded(reducer: Any, *dtypes: str, is_weighted: bool = False) -> tuple[str, list[Any]]:
    """The reducer's text, and the tensors that are its parameters. It is given each input's type."""
    check_reducer(reducer, dtypes[0])
    kind = traced_class()
    traces = _traces.get(kind)
    if traces is None or len(traces.known.operands) > _MOST_KNOWN_VALUES:
        traces = _traces[kind] = _Traces(kind)
    try:
        attributes = recording.tensor_attributes(reducer) if reducer.__dict__ and "torch" in sys.modules else None
        if attributes:
            tensors = [*attributes.values()]
            ids, symbols = [*map(id, tensors)], {}
            for name, tensor in attributes.items():  # two names for one tensor are one parameter
                symbols[name] = traces.leaves.make("parameter", ids.index(id(tensor)))
            try:
                return _recorded(recording.with_attributes(reducer, symbols), dtypes, is_weighted, tensors, traces)
            except Exception:  # it does more with a tensor than arithmetic, so it gets the real one
                pass
        return _recorded(reducer, dtypes, is_weighted, (), traces)
    except (NotImplementedError, TypeError, ArgumentError) as error:
        raise ArgumentError(f"reducer {type(reducer).__name__}: {error}") from error


def check_parameter(parameter: Any, shape: Sequence[int] = (), channel_axis: int | None = None) -> None:
    """A parameter holds one value, or one for each channel: as a vector, or shaped to broadcast along the channels."""
    given = tuple(parameter.shape)
    if math.prod(given) == 1:
        return
    if channel_axis is None or len(shape) < -channel_axis:
        raise ArgumentError(f"a tensor of the reducer has shape {given}; it must hold one value")
    channels = shape[channel_axis]
    along = (channels, *[1] * (-1 - channel_axis))
    if given != (channels,) and given != (*[1] * (len(given) - len(along)), *along):
        raise ArgumentError(
            f"a tensor of the reducer has shape {given}; it must hold one value, or one for each of {channels} "
            f"channels in the shape {' or '.join(dict.fromkeys(map(str, [(channels,), along])))}"
        )
