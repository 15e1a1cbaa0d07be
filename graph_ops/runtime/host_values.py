"""Puts a small host array, such as weights, on a GPU by passing its values as the arguments of a kernel.

Unlike a copy, a launch never waits, and can be captured in a CUDA graph. Unlike a cached copy, its result cannot be
stale, and needs no ordering between streams.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops._schedules.window import ceil_div
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.definitions.specs import ArgumentsSpec, Problem
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.plan import Plan, RunStatus
from graph_ops.runtime.targets import resolve_target

_WORD_BYTES = 8
_LAUNCH_BYTES = (128, 2048)  # there is a kernel for each; a launch's arguments may take 4 KB in all


@memo.remembered
def _plan(content: bytes, dtype: str, device: int) -> Plan:
    words, count = tuple(np.frombuffer(content, np.int64).tolist()), len(content) // numpy_dtype(dtype).itemsize
    spec = ArgumentsSpec(len(content) // _WORD_BYTES)
    return Plan(Problem(spec, words, (), ((count,),), (dtype,), ()), resolve_target(None, device), general=(spec, ()))


def on_device(memory: Memory, values: Array, dtype: str) -> Any:
    """The values, converted to `dtype`, as a dense array of the memory's kind."""
    with np.errstate(over="ignore"):
        values = values.astype(numpy_dtype(dtype), copy=False)
    if memory.device is None:
        return memory.from_numpy(values)
    content = values.tobytes()
    length = next((size for size in _LAUNCH_BYTES if len(content) <= size), _LAUNCH_BYTES[-1])
    launches, count = ceil_div(len(content), length), length // values.itemsize
    array = memory.empty([launches * count], dtype)
    for number in range(launches):
        part = content[number * length : (number + 1) * length].ljust(length, b"\0")
        status = _plan(part, dtype, memory.device).run(memory, [array[number * count : (number + 1) * count]])
        assert status is RunStatus.DONE
    return array[: math.prod(values.shape)].reshape(values.shape)
