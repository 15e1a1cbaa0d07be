"""CuPy arrays, which stay on their device and its current stream."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError
from graph_ops.runtime import strided
from graph_ops.runtime.outputs import Footprint, check_out
from graph_ops.runtime.plan import Plan, plan_for


def _allocate(size: int) -> tuple[Any, int]:
    workspace = sys.modules["cupy"].empty(size, "uint8")
    return workspace, workspace.data.ptr


def _launch(plan: Plan, arrays: Sequence[Any]) -> None:
    plan.launch([array.data.ptr for array in arrays], sys.modules["cupy"].cuda.get_current_stream().ptr, _allocate)


@dataclass
class CupyMemory:
    """Its device must be the current one."""

    device: int
    target: str | None
    tune: bool = False
    piece_bytes: int = strided.DEVICE_PIECE_BYTES

    def strides(self, array: Any) -> Any:
        return array.strides

    def is_native(self, array: Any) -> bool:
        return True

    def dense(self, array: Any) -> Any:
        return sys.modules["cupy"].ascontiguousarray(array)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))

    def run(self, problem: Problem, inputs: Sequence[Any], outputs: Sequence[Any], any_size: bool) -> None:
        _launch(plan_for(problem, self.target, self.device, self.tune, any_size), [*inputs, *outputs])


def run_plan_on_cupy(plan: Plan, x: Any) -> list[Any]:
    """For one dense input, which the plan was made for."""
    with x.device:
        outputs = [sys.modules["cupy"].empty(shape, dtype) for shape, dtype in plan.allocations]
        _launch(plan, [x, *outputs])
    return outputs


def check_cupy_arrays(problem: Problem, arrays: Sequence[Any], out: Sequence[Any] | None) -> None:
    if out is not None:
        kind = sys.modules["cupy"].ndarray
        check_out(problem, arrays, out, kind, lambda a: Footprint(a.data.ptr, a.shape, a.strides, a.itemsize))
    for array in (*arrays, *(out or ())):
        if array.device.id != arrays[0].device.id:
            raise ArgumentError(f"the arrays are on devices {arrays[0].device.id} and {array.device.id}; use one")


def run_on_cupy(
    problem: Problem, arrays: Sequence[Any], target: str | None, tune: bool, out: Sequence[Any] | None
) -> list[Any]:
    check_cupy_arrays(problem, arrays, out)
    memory, x = CupyMemory(arrays[0].device.id, target, tune), arrays[0]
    with x.device:
        wanted = list(out or map(memory.empty, problem.output_shapes, problem.output_dtypes))
        if not all(array.flags.c_contiguous for array in (x, *wanted)) and strided.takes(problem, x):
            strided.run(memory, problem, arrays, wanted)
            return wanted
        outputs = [array if array.flags.c_contiguous else memory.dense(array) for array in wanted]
        memory.run(problem, [*map(memory.dense, arrays)], outputs, False)
        for given, result in zip(wanted, outputs, strict=True):
            if given is not result:
                given[...] = result
    return wanted
