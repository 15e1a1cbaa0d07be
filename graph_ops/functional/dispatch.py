"""Sends a call to the code for its kind of array, and remembers the plans."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentTypeError
from graph_ops.functional.arguments import Call, pool_of
from graph_ops.runtime.kernels import resolve_target
from graph_ops.runtime.plan import Plan

_REMEMBERED_PLANS = 4096
_ARRAY_TYPES = (
    ("NumPy", "numpy", "ndarray"),
    ("PyTorch", "torch", "Tensor"),
    ("CuPy", "cupy", "ndarray"),
    ("hidet", "hidet", "Tensor"),
)
_plans: dict[Any, Any] = {}
Prepared = TypeVar("Prepared")

# Given each input's shape and type name.
Describe = Callable[[Sequence[tuple[int, ...]], Sequence[str]], Problem]


def is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def _kind(x: object) -> str:
    for kind, module, name in _ARRAY_TYPES:
        if module in sys.modules and isinstance(x, getattr(sys.modules[module], name)):
            return kind
    raise ArgumentTypeError(f"an input is a {type(x).__name__}; it must be a NumPy, PyTorch, CuPy or hidet array")


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.") if _kind(x) == "PyTorch" else str(x.dtype.name)


def as_outputs(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, tuple | list) else (out,)


def single_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def run(describe: Describe, arrays: Sequence[Any], out: Any, target: str | None, tune: bool) -> Any:
    """Runs any problem on arrays of one kind, without autograd."""
    kind, *others = map(_kind, arrays)
    if any(other != kind for other in others):
        raise ArgumentTypeError(f"the inputs are of the kinds {[kind, *others]}; use one")
    if kind == "hidet":
        from graph_ops.hidet_plugin.operator import apply

        return single_or_tuple(apply(describe, arrays, out))
    problem = describe([tuple(array.shape) for array in arrays], [dtype_name(array) for array in arrays])
    if kind == "NumPy":
        if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
            raise ArgumentTypeError("the input is a masked array, whose mask would be lost; pass its .filled(value)")
        results = Plan(problem, resolve_target(target or "cpu", tune=tune)).run(arrays, as_outputs(out))
    elif kind == "PyTorch":
        from graph_ops.pytorch.tensors import run_problem

        results = run_problem(problem, arrays, target, tune, as_outputs(out))
    else:
        from graph_ops.runtime.device_arrays import run_on_cupy

        results = run_on_cupy(problem, arrays, target, tune, as_outputs(out))
    return single_or_tuple(results)


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def remembered(key: Any, prepare: Callable[[], Prepared]) -> Prepared:
    """A key holds the window's type too, because 2.0 equals 2 but is not a valid size."""
    try:
        found: Prepared | None = _plans.get(key)
    except TypeError:
        try:
            key = _hashable(key)
            found = _plans.get(key)
        except TypeError:
            return prepare()  # no such argument is valid, and the checks will say which it is
    if found is None:
        if len(_plans) >= _REMEMBERED_PLANS:
            _plans.clear()
        found = _plans[key] = prepare()
    return found


def pool(call: Call, x: Any, out: Any, target: str | None, tune: bool) -> Any:
    if type(x) is not np.ndarray:
        if is_torch(x) and call.kind != "user":
            import graph_ops.pytorch.functions

            return graph_ops.pytorch.functions.pool(call, x, out, target, tune)
        return run(lambda shapes, dtypes: pool_of(call).problem(shapes[0], dtypes[0]), [x], out, target, tune)
    plan = remembered(
        (call, x.shape, x.dtype, target, tune, type(call.size)),
        lambda: Plan(pool_of(call).problem(x.shape, x.dtype.name), resolve_target(target or "cpu", tune=tune)),
    )
    results = plan.run((x,), None if out is None else as_outputs(out))
    return results[0] if len(results) == 1 else tuple(results)
