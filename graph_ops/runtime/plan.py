"""A problem bound to a target: allocates the results and runs the kernel."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.definitions.specs import Problem, Spec, erase_sizes
from graph_ops.errors import ArgumentError
from graph_ops.runtime import cuda
from graph_ops.runtime.kernels import SizedKernel, kernel_for_a_call, sized_kernel
from graph_ops.runtime.targets import Target, resolve_target

_ELEMENTS_PER_THREAD = 1 << 15  # less takes about as long as waking a thread
_OBJECT_HEADER_BYTES = object.__basicsize__
_read_pointer = ctypes.c_int64.from_address


def default_threads() -> int:
    text = os.environ.get("GRAPH_OPS_THREADS")
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"GRAPH_OPS_THREADS is {text!r}; it must be a whole number above 0")
    return int(text)


def is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def plain(array: Array) -> Array:
    """The same values, dense and in the machine's byte order."""
    return array if is_plain(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def address_of(array: Array) -> int:
    """NumPy's ABI puts the data pointer first after the object header. `.ctypes.data` takes five times as long."""
    return _read_pointer(id(array) + _OBJECT_HEADER_BYTES).value


class Plan:
    """`general` is a kernel that is sure to exist, with the sizes that it takes."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        threads: int | None = None,
        general: tuple[Spec, tuple[int, ...]] | None = None,
        specialises: bool = True,
    ) -> None:
        self.problem, self.target, self._specialises = problem, target, specialises
        self._general = (problem.spec, ()) if target.tune else general
        self._prepared: tuple[Any, cuda.Launch] | None = None
        # Queues the kernel on device memory, without waiting.
        self.launch: cuda.Launch = self._launch_until_final
        self._is_empty = problem.is_empty
        self.allocations = list(zip(problem.output_shapes, map(numpy_dtype, problem.output_dtypes), strict=True))
        elements = sum(map(math.prod, (*problem.input_shapes, *problem.output_shapes)))
        self._useful_threads = max(elements // _ELEMENTS_PER_THREAD, 1)
        self._threads = min(threads or default_threads(), self._useful_threads)

    @functools.cached_property
    def kernel(self) -> SizedKernel:
        """It is built on first use, after every check has passed."""
        if self._general:
            return sized_kernel(*self._general, self.target, self._specialises)
        return kernel_for_a_call(self.problem.spec, self.target)

    def next_call(self) -> tuple[Any, tuple[int, ...]]:
        """The kernel and its integer arguments."""
        kernel, sizes = self.kernel.next_call()
        return kernel, self.problem.counts + sizes

    def run_with_openmp(self, addresses: Sequence[int], threads: int) -> None:
        if not self._is_empty:
            kernel, sizes = self.next_call()
            kernel.run(addresses, sizes, min(threads, self._useful_threads), openmp=True)

    def run_into(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Every array has the problem's shape, type and layout."""
        if self._is_empty:
            return
        if self.target.name == "cuda":
            cuda.run_on_host_arrays(self.launch, self.target.device, inputs, outputs)
            return
        kernel, sizes = self.next_call()
        if self.target.name == "cpu":
            kernel.run([*map(address_of, inputs), *map(address_of, outputs)], sizes, self._threads)
        else:
            kernel.run_on_host_arrays(inputs, outputs, sizes)

    def _launch_until_final(self, addresses: Sequence[int], stream: int, allocate: cuda.Allocate | None) -> None:
        if self._is_empty:
            return
        is_final, (kernel, sizes) = self.kernel.is_final, self.next_call()
        if (prepared := self._prepared) is None or prepared[0] is not kernel:
            prepared = self._prepared = kernel, kernel.prepare(sizes, self.target.device)
        if is_final:
            self.launch = prepared[1]
        prepared[1](addresses, stream, allocate)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = [np.empty(shape, dtype) for shape, dtype in self.allocations]
        self.run_into([*map(plain, inputs)], outputs)
        return outputs


@memo.remembered
def shared_plan(problem: Problem, target: Target, any_size: bool = False, is_worker: bool = False) -> Plan:
    """One of a scheduler's workers has one thread, and builds no kernels in the background."""
    general = erase_sizes(problem.spec) if any_size else None
    return Plan(problem, target, 1 if is_worker else None, general, specialises=not is_worker)


@memo.remembered
def plan_for(problem: Problem, target: str | None, device: int | None, tune: bool, any_size: bool = False) -> Plan:
    """For arrays that stay where they are: on this GPU, or with None on the host."""
    if device is None:
        return shared_plan(problem, resolve_target("cpu" if target in (None, "auto") else target, tune=tune), any_size)
    if target not in (None, "auto", "cuda"):
        raise ArgumentError(f"target is {target!r}, but the input is on a GPU; move it, or leave target out")
    return shared_plan(problem, resolve_target("cuda", device, tune), any_size)
