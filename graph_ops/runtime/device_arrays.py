"""CuPy arrays, which stay on their device and its current stream."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError
from graph_ops.runtime.outputs import Footprint, check_out
from graph_ops.runtime.plan import Plan, plan_for


def _allocate(size: int) -> tuple[Any, int]:
    workspace = sys.modules["cupy"].empty(size, "uint8")
    return workspace, workspace.data.ptr


def _launch(plan: Plan, arrays: Sequence[Any], outputs: Sequence[Any]) -> None:
    cupy = sys.modules["cupy"]
    inputs = [cupy.ascontiguousarray(array) for array in arrays]
    plan.launch([array.data.ptr for array in (*inputs, *outputs)], cupy.cuda.get_current_stream().ptr, _allocate)


def run_plan_on_cupy(plan: Plan, x: Any) -> list[Any]:
    """For one input, which the plan was made for."""
    with x.device:
        outputs = [sys.modules["cupy"].empty(shape, dtype) for shape, dtype in plan.allocations]
        _launch(plan, [x], outputs)
    return outputs


def run_on_cupy(
    problem: Problem, arrays: Sequence[Any], target: str | None, tune: bool, out: Sequence[Any] | None
) -> list[Any]:
    cupy = sys.modules["cupy"]
    if out is not None:
        check_out(problem, arrays, out, cupy.ndarray, lambda a: Footprint(a.data.ptr, a.shape, a.strides, a.itemsize))
    for array in (*arrays, *(out or ())):
        if array.device.id != arrays[0].device.id:
            raise ArgumentError(f"the arrays are on devices {arrays[0].device.id} and {array.device.id}; use one")
    with arrays[0].device:
        plan = plan_for(problem, target, arrays[0].device.id, tune)
        outputs = [
            out[n] if out is not None and out[n].flags.c_contiguous else cupy.empty(shape, dtype)
            for n, (shape, dtype) in enumerate(plan.allocations)
        ]
        _launch(plan, arrays, outputs)
        for given, result in zip(out or (), outputs, strict=False):
            if given is not result:
                given[...] = result
    return list(out or outputs)
