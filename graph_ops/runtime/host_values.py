"""Gets a small host array, such as weights, to a GPU by passing its values as the arguments of a kernel.

A few weights go straight to the kernel that uses them. Otherwise a kernel of its own stores them in device memory.

Unlike a copy, a launch never waits, and can be captured in a CUDA graph. Unlike a cached copy, its result cannot be
stale, and needs no ordering between streams.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops._schedules.window import ceil_div
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.definitions.specs import ArgumentsSpec, ChainSpec, PoolSpec, Problem
from graph_ops.runtime.memory import Memory, TensorForm
from graph_ops.runtime.plan import Plan, RunStatus
from graph_ops.runtime.targets import resolve_target

_WORD_BYTES = 8
_LAUNCH_BYTES = (128, 2048)  # there is a kernel for each; a launch's arguments may take 4 KB in all
_MOST_LAUNCHED_BYTES = 1 << 20  # a larger array, such as a table's bounds, is copied in the usual way
_MOST_CARRIED_BYTES = 2048  # they stay in the constant cache


def can_carry(forms: Sequence[TensorForm]) -> bool:
    return 0 < sum(math.prod(form.shape) * numpy_dtype(form.dtype).itemsize for form in forms) <= _MOST_CARRIED_BYTES


def carried_bytes(values: Array, dtype: str) -> bytes:
    with np.errstate(over="ignore"):
        content: bytes = values.astype(numpy_dtype(dtype), copy=False).tobytes()
    return content + bytes(-len(content) % _WORD_BYTES)


@memo.remembered
def carrying(plan: Plan, count: int, content: bytes) -> Plan:
    """The same plan, but its last `count` inputs are weights that each launch carries, and have this content."""
    problem = plan.problem
    assert isinstance(problem.spec, PoolSpec | ChainSpec)
    return plan.for_problem(
        replace(
            problem,
            spec=replace(problem.spec, carries_weights=True),
            input_shapes=problem.input_shapes[:-count],
            input_dtypes=problem.input_dtypes[:-count],
            carried=tuple(np.frombuffer(content, np.int64).tolist()),
        ),
        any_size=isinstance(problem.spec, ChainSpec),
    )


@memo.remembered
def _plan(content: bytes, dtype: str, device: int) -> Plan:
    words, count = tuple(np.frombuffer(content, np.int64).tolist()), len(content) // numpy_dtype(dtype).itemsize
    spec = ArgumentsSpec(len(content) // _WORD_BYTES)
    return Plan(Problem(spec, words, (), ((count,),), (dtype,), ()), resolve_target(None, device))


def on_device(memory: Memory, values: Array, dtype: str) -> Any:
    """The values, converted to `dtype`, as a dense array of the memory's kind."""
    with np.errstate(over="ignore"):
        values = values.astype(numpy_dtype(dtype), copy=False)
    if memory.device is None or values.nbytes > _MOST_LAUNCHED_BYTES:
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
