"""Shrinks a failing case. Hypothesis's shrinker would need a rerun of the search that found it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.testing.cases import Case

# Each attribute, and its least value.
_PER_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0, "pooled_shape": 1}


def _with_arrays(case: Case, change: Callable[[Array], Array]) -> Case:
    x = np.ascontiguousarray(change(case.inputs[0]))
    if case.op_type == "MaxUnpool":  # its indices keep their order, and come to lie in range
        order = np.argsort(np.argsort(change(case.inputs[1]).ravel()))
        return replace(case, inputs=(x, order.reshape(x.shape)))
    return replace(case, inputs=(x, *case.inputs[1:]))


def _smaller_tensors(case: Case) -> Iterator[Case]:
    shape, rank = case.inputs[0].shape, case.inputs[0].ndim - 2
    for axis in range(rank if rank > 1 and case.op_type != "RoiAlign" else 0):
        attributes = {
            name: [v for n, v in enumerate(value) if n % rank != axis] if name in _PER_AXIS else value
            for name, value in case.attributes.items()
        }
        for index in {0, shape[axis + 2] - 1}:
            yield replace(_with_arrays(case, lambda x, a=axis, i=index: x.take(i, a + 2)), attributes=attributes)  # type: ignore[misc]
    for axis, size in enumerate(shape):
        for length in sorted({1, size // 2, size - 3, size - 2, size - 1} & set(range(1, size))):
            for start in (0, size - length):
                yield _with_arrays(case, lambda x, a=axis, s=start, n=length: x.take(range(s, s + n), a))  # type: ignore[misc]


def _lowered(attributes: dict[str, Any], name: str, number: int, value: int) -> dict[str, Any]:
    return attributes | {name: [*attributes[name][:number], value, *attributes[name][number + 1 :]]}


def _smaller_windows(case: Case) -> Iterator[Case]:
    """Shrinks a kernel together with one of its pads, since shrinking either alone may leave no valid case."""
    kernel = case.attributes.get("kernel_shape", [])
    for number, pad in enumerate(case.attributes.get("pads", [])):
        axis = number % len(kernel)
        if pad > 0 and kernel[axis] > 1:
            smaller = _lowered(case.attributes, "kernel_shape", axis, kernel[axis] - 1)
            yield replace(case, attributes=_lowered(smaller, "pads", number, pad - 1))


def _simpler(case: Case) -> Iterator[Case]:
    yield from _smaller_tensors(case)
    yield from _smaller_windows(case)
    for name, least in _PER_AXIS.items():
        values = case.attributes.get(name, [])
        for number, value in enumerate(values):
            for smaller in sorted({least, value - 1} & set(range(least, value))):
                yield replace(case, attributes=_lowered(case.attributes, name, number, smaller))
    x = case.inputs[0]
    counting = np.where(np.isfinite(x.astype(np.float64)), np.arange(1, x.size + 1).reshape(x.shape), x).astype(x.dtype)
    if counting.tobytes() != x.tobytes():
        yield replace(case, inputs=(counting, *case.inputs[1:]))


def shrink(case: Case, still_fails: Callable[[Case], bool], seconds: float) -> Case:
    """Shrinks until no single step makes the case smaller, or time is up."""
    deadline = time.monotonic() + seconds
    while smaller := next((c for c in _simpler(case) if time.monotonic() < deadline and still_fails(c)), None):
        case = smaller
    return case
