"""Sends a call to the code for its kind of array."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.calls import Call, problem_of
from graph_ops.definitions.dtypes import Array, dtype_name
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.user_reducers import check_parameter, recorded
from graph_ops.errors import ArgumentTypeError
from graph_ops.runtime.device_arrays import run_on_cupy, run_plan_on_cupy
from graph_ops.runtime.host_arrays import run_on_host
from graph_ops.runtime.outputs import as_outputs, single_or_tuple
from graph_ops.runtime.plan import Plan, plan_for
from graph_ops.runtime.strided import SMALL_BYTES
from graph_ops.runtime.targets import resolve_target

_ARRAY_TYPES = (
    ("NumPy", "numpy", "ndarray"),
    ("PyTorch", "torch", "Tensor"),
    ("CuPy", "cupy", "ndarray"),
    ("hidet", "hidet", "Tensor"),
)

# Given each input's shape and type name.
Describe = Callable[[Sequence[tuple[int, ...]], Sequence[str]], Problem]


def is_torch(x: object) -> bool:
    """Also what stands for a tensor while torch.fx traces."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, (torch.Tensor, torch.fx.Proxy))


def for_torch() -> Any:
    import graph_ops.pytorch.functions

    return graph_ops.pytorch.functions


def kind_of(x: object) -> str:
    for kind, module, name in _ARRAY_TYPES:
        if module in sys.modules and isinstance(x, getattr(sys.modules[module], name)):
            return kind
    raise ArgumentTypeError(f"an input is a {type(x).__name__}; it must be a NumPy, PyTorch, CuPy or hidet array")


def run(describe: Describe, arrays: Sequence[Any], out: Any, target: str | None, tune: bool) -> Any:
    """Runs any problem on arrays of one kind, without autograd."""
    kind, *others = [*map(kind_of, arrays)] or ["NumPy"]
    if any(other != kind for other in others):
        raise ArgumentTypeError(f"the inputs are of the kinds {[kind, *others]}; use one")
    if kind == "hidet":
        from graph_ops.hidet_plugin.operator import apply

        return single_or_tuple(apply(describe, arrays, out))
    problem = describe([tuple(array.shape) for array in arrays], [dtype_name(array) for array in arrays])
    if kind == "NumPy":
        if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
            raise ArgumentTypeError("the input is a masked array, whose mask would be lost; pass its .filled(value)")
        results = run_on_host(Plan(problem, resolve_target(target or "cpu", tune=tune)), arrays, as_outputs(out))
    elif kind == "PyTorch":
        from graph_ops.pytorch.tensors import run_problem

        results = run_problem(problem, arrays, target, tune, as_outputs(out))
    else:
        results = run_on_cupy(problem, arrays, target, tune, as_outputs(out))
    return single_or_tuple(results)


@memo.remembered
def _host_plan(problem: Problem, target: str | None, tune: bool) -> Plan:
    return Plan(problem, resolve_target(target or "cpu", tune=tune))


def pool(call: Call, x: Any, out: Any, target: str | None, tune: bool) -> Any:
    if type(x) is not np.ndarray:
        if is_torch(x):
            return for_torch().pool(call, x, out, target, tune)
        if out is None and type(x) is getattr(sys.modules.get("cupy"), "ndarray", None) and x.flags.c_contiguous:
            plan = memo.recall(
                (call.key(), x.shape, x.dtype, x.device.id, target, tune),
                lambda: plan_for(problem_of(call, x.shape, x.dtype.name), target, x.device.id, tune),
            )
            return single_or_tuple(run_plan_on_cupy(plan, x))
        return run(lambda shapes, dtypes: problem_of(call, shapes[0], dtypes[0]), [x], out, target, tune)
    plan = memo.recall(
        (call.key(), x.shape, x.dtype, target, tune),
        lambda: Plan(problem_of(call, x.shape, x.dtype.name), resolve_target(target or "cpu", tune=tune)),
    )
    results = plan.run((x,)) if out is None and x.nbytes < SMALL_BYTES else run_on_host(plan, (x,), as_outputs(out))
    return results[0] if len(results) == 1 else tuple(results)


def as_array_like(x: Any, values: Array) -> Any:
    if kind_of(x) == "hidet":
        raise ArgumentTypeError("the input is a hidet tensor, which cannot take a tensor parameter or random samples")
    with x.device if kind_of(x) == "CuPy" else contextlib.nullcontext():
        return sys.modules["cupy"].asarray(values) if kind_of(x) == "CuPy" else values


def parameters_like(x: Any, parameters: Sequence[Any], problem: Problem) -> list[Any]:
    """A reducer's tensors as the problem's other inputs."""
    arrays = []
    for tensor, shape, dtype in zip(parameters, problem.input_shapes[1:], problem.input_dtypes[1:], strict=True):
        check_parameter(tensor, shape[-1])
        values = tensor.detach().to("cpu", getattr(sys.modules["torch"], dtype)).numpy()
        arrays.append(as_array_like(x, np.full(shape, values.ravel())))
    return arrays


def reduce(call: Call, x: Any, out: Any, target: str | None, tune: bool) -> Any:
    """The call's parameter is a user's reducer."""
    if is_torch(x):
        return for_torch().reduce(call, x, out, target, tune)
    kind_of(x)
    text, parameters = recorded(call.parameter, dtype := dtype_name(x))
    call = call._replace(parameter=text)
    if not parameters:
        return pool(call, x, out, target, tune)
    problem = memo.recall((call.key(), tuple(x.shape), dtype), lambda: problem_of(call, x.shape, dtype))
    arrays = [x, *parameters_like(x, parameters, problem)]
    if type(x) is np.ndarray:
        return run_on_host(_host_plan(problem, target, tune), arrays, as_outputs(out))[0]
    return run(lambda *_: problem, arrays, out, target, tune)
