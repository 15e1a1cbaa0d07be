"""NumPy arrays of any layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError
from graph_ops.runtime import strided
from graph_ops.runtime.outputs import check_out, host_footprint
from graph_ops.runtime.plan import Plan, is_plain, plain, shared_plan
from graph_ops.runtime.targets import Target


@dataclass
class HostMemory:
    """A `worker` is one of many that a scheduler runs side by side, on blocks of many sizes."""

    target: Target
    is_worker: bool = False
    piece_bytes: int = strided.HOST_PIECE_BYTES

    def strides(self, array: Array) -> Sequence[int]:
        return array.strides

    def is_native(self, array: Array) -> bool:
        """Only dense arrays cross to a card."""
        return is_plain(array) if self.target.name == "cuda" else array.flags.aligned and array.dtype.isnative

    def dense(self, array: Array) -> Array:
        return plain(array)

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def run(self, problem: Problem, inputs: Sequence[Array], outputs: Sequence[Array], any_size: bool) -> None:
        shared_plan(problem, self.target, any_size or self.is_worker, self.is_worker).run_into(inputs, outputs)


def check_host_out(problem: Problem, inputs: Sequence[Array], out: Sequence[Any]) -> None:
    check_out(problem, inputs, out, np.ndarray, host_footprint)
    if not all(array.flags.writeable for array in out):
        raise ArgumentError("out is read-only")


def run_on_host(plan: Plan, inputs: Sequence[Array], out: Sequence[Any] | None) -> list[Array]:
    if out is None:
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.allocations]
    else:
        check_host_out(plan.problem, inputs, outputs := list(out))
    if not all(map(is_plain, (*inputs[:1], *(out or ())))) and inputs and strided.takes(plan.problem, inputs[0]):
        strided.run(HostMemory(plan.target), plan.problem, [*map(np.asarray, inputs)], [*map(np.asarray, outputs)])
        return outputs
    results = outputs if out is None else [*map(plain, outputs)]
    plan.run_into([*map(plain, inputs)], results)
    for array, result in zip(out or (), results, strict=False):
        if result is not array:
            array[...] = result
    return outputs
