"""Sends a call to the code for its kind of array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import forks, memo
from graph_ops.array_kinds import for_torch, is_torch, kind_of, memory_of, shared_memory
from graph_ops.definitions.calls import Call, problem_of
from graph_ops.definitions.dtypes import Array, dtype_name
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.user_reducers import check_parameter, recorded
from graph_ops.errors import ArgumentTypeError
from graph_ops.runtime.device_arrays import CupyMemory
from graph_ops.runtime.execution import execute
from graph_ops.runtime.host_arrays import HOST
from graph_ops.runtime.outputs import as_outputs, single_or_tuple
from graph_ops.runtime.plan import Plan, plan_for
from graph_ops.runtime.targets import check_target

# Given each input's shape and type name.
Describe = Callable[[Sequence[tuple[int, ...]], Sequence[str]], Problem]


def run(describe: Describe, arrays: Sequence[Any], out: Any, target: str | None, tune: bool) -> Any:
    """Runs any problem on arrays of one kind, without autograd."""
    if all(kind_of(array) == "hidet" for array in arrays):
        with forks.postponed:
            from graph_ops.hidet_plugin.operator import apply
        return single_or_tuple(apply(describe, arrays, out))
    check_target(target)
    memory = shared_memory(arrays, out)
    problem = describe([tuple(array.shape) for array in arrays], [dtype_name(array) for array in arrays])
    with memory.current():
        return single_or_tuple(execute(plan_for(problem, target, memory.device, tune), memory, arrays, as_outputs(out)))


def _plan(call: Call, x: Any, device: int | None, target: str | None, tune: bool) -> Plan:
    return memo.recall((call.key(), x.shape, x.dtype, device, target, tune), _new_plan, call, x, device, target, tune)


def _new_plan(call: Call, x: Any, device: int | None, target: str | None, tune: bool) -> Plan:
    check_target(target)
    return plan_for(problem_of(call, tuple(x.shape), dtype_name(x)), target, device, bool(tune))


def pool(call: Call, x: Any, out: Any, target: str | None, tune: bool, parameters: Sequence[Any] = ()) -> Any:
    """`parameters` are the tensors of a user's reducer."""
    if type(x) is np.ndarray:
        plan = _plan(call, x, None, target, tune)
        inputs = [x, *_parameters_like(x, parameters, plan.problem)] if parameters else (x,)
        results = execute(plan, HOST, inputs, out if out is None else as_outputs(out))
    elif is_torch(x):
        return for_torch().pool(call, x, out, target, tune)
    elif kind_of(x) == "CuPy":
        with (memory := CupyMemory(x.device)).current():
            plan = _plan(call, x, memory.device, target, tune)
            results = execute(plan, memory, [x, *_parameters_like(x, parameters, plan.problem)], as_outputs(out))
    else:
        beside = _parameters_like(x, parameters, problem_of(call, x.shape, dtype_name(x))) if parameters else []
        return run(lambda shapes, dtypes: problem_of(call, shapes[0], dtypes[0]), [x, *beside], out, target, tune)
    return results[0] if len(results) == 1 else tuple(results)


def as_array_like(x: Any, values: Array) -> Any:
    if kind_of(x) == "hidet":
        raise ArgumentTypeError("the input is a hidet tensor, which cannot take a tensor parameter or random samples")
    memory = memory_of(x)
    with memory.current():
        return memory.from_numpy(values)


def _parameters_like(x: Any, parameters: Sequence[Any], problem: Problem) -> list[Any]:
    """A reducer's tensors as the problem's other inputs."""
    arrays = []
    for tensor, shape, dtype in zip(parameters, problem.input_shapes[1:], problem.input_dtypes[1:], strict=True):
        values = tensor.detach().to("cpu", getattr(sys.modules["torch"], dtype)).numpy()
        arrays.append(as_array_like(x, np.full(shape, values.ravel())))
    return arrays


def reduce(call: Call, x: Any, out: Any, target: str | None, tune: bool) -> Any:
    """The call's parameter is a user's reducer."""
    if type(x) is not np.ndarray:
        if is_torch(x):
            return for_torch().reduce(call, x, out, target, tune)
        kind_of(x)
    text, parameters = recorded(call.parameter, dtype_name(x))
    for parameter in parameters if len(x.shape) > call.rank > 0 else ():  # otherwise the shape is what is refused
        check_parameter(parameter, x.shape, call.channel_axis)
    return pool(Call(*call[:-1], text), x, out, target, tune, parameters)
