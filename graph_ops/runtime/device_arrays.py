"""CuPy arrays, which stay on their device and its current stream."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError
from graph_ops.runtime import gpu
from graph_ops.runtime.outputs import Footprint, check_out
from graph_ops.runtime.plan import plan_for


def run_on_cupy(
    problem: Problem, arrays: Sequence[Any], target: str | None, tune: bool, out: Sequence[Any] | None
) -> list[Any]:
    cupy = sys.modules["cupy"]
    if out is not None:
        check_out(
            problem, arrays, out, cupy.ndarray, lambda a: Footprint(gpu.address_of(a), a.shape, a.strides, a.itemsize)
        )
    for array in (*arrays, *(out or ())):
        if array.device.id != arrays[0].device.id:
            raise ArgumentError(f"the arrays are on devices {arrays[0].device.id} and {array.device.id}; use one")

    def allocate(size: int) -> tuple[Any, int]:
        workspace = cupy.empty(size, "uint8")
        return workspace, gpu.address_of(workspace)

    with arrays[0].device:
        plan = plan_for(problem, target, arrays[0].device.id, tune)
        inputs = [cupy.ascontiguousarray(array) for array in arrays]
        outputs = [
            out[n] if out is not None and out[n].flags.c_contiguous else cupy.empty(shape, numpy_dtype(dtype))
            for n, (shape, dtype) in enumerate(zip(problem.output_shapes, problem.output_dtypes, strict=True))
        ]
        plan.launch(
            [gpu.address_of(array) for array in (*inputs, *outputs)], cupy.cuda.get_current_stream().ptr, allocate
        )
        for given, result in zip(out or (), outputs, strict=False):
            if given is not result:
                given[...] = result
    return list(out or outputs)
