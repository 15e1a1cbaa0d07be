"""A problem bound to a target. Every kernel is launched from here."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from graph_ops import memo
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.gpu_problems import for_a_gpu
from graph_ops.definitions.reducers.full_range import suffers_from_underflow
from graph_ops.definitions.repairs import repairable_reducers
from graph_ops.definitions.specs import Problem, bounds_of
from graph_ops.errors import ArgumentError
from graph_ops.runtime import cpu, cuda
from graph_ops.runtime.kernels import ANY_KERNEL, SizedKernel, Sizing, sized_kernel
from graph_ops.runtime.memory import Memory, raw_view
from graph_ops.runtime.memory.gate import Gate, forms_of
from graph_ops.runtime.targets import Target

MOST_WORKSPACE_BYTES = 48 << 20
SMALL_BYTES = 64 << 10  # copying an array this small is faster than choosing a kernel for its strides
_ELEMENTS_PER_THREAD = 1 << 15  # less work than this takes about as long as waking a thread


def default_threads() -> int:
    text = os.environ.get("GRAPH_OPS_THREADS")
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"GRAPH_OPS_THREADS is {text!r}; it must be a whole number above 0")
    return int(text)


class RunStatus(enum.Enum):
    DONE = enum.auto()
    FLOAT_RANGE_EXCEEDED = enum.auto()  # it ran, but some results must be recomputed; see `definitions/repairs.py`
    WRONG_LAYOUT = enum.auto()  # nothing ran, because an array must be copied, or the failure flags need an array
    WORKSPACE_TOO_LARGE = enum.auto()  # nothing ran


_DONE = RunStatus.DONE


class Plan:
    """`is_worker` marks one of many calls that Dask runs side by side, so it gets one thread."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        threads: int | None = None,
        sizing: Sizing = ANY_KERNEL,
        is_worker: bool = False,
    ) -> None:
        self._sizing = sizing
        self.problem, self.target, self.is_worker, self._most_threads = problem, target, is_worker, threads
        self.gate = Gate(forms_of(problem))
        self.results = self.gate.forms[len(problem.input_shapes) :][: -1 if problem.failure else None]
        self._prepared: tuple[Any, Any] | None = None
        # A `cpu.Launch` or a `cuda.Launch`. Until `is_settled`, each call first asks which kernel to use.
        self.launch: Callable[..., Any] = self._launch_until_final
        self.is_settled = False
        self.view_plans: dict[Any, Plan] = {}  # by the inputs' layouts: the plans that have read such views in place
        self._is_empty, self._is_on_cpu = problem.is_empty, target.name == "cpu"
        elements = sum(map(math.prod, (*problem.input_shapes, *problem.output_shapes)))
        first = self.gate.forms[0]
        is_small = math.prod(first.shape) * numpy_dtype(first.dtype).itemsize < SMALL_BYTES
        self.copies_views = is_small and not problem.failure and not problem.order
        self._useful_threads = max(elements // _ELEMENTS_PER_THREAD, 1)
        self.threads = min(1 if is_worker else threads or default_threads(), self._useful_threads)
        reducers = repairable_reducers(problem.spec)
        decays = (bounds := bounds_of(problem.spec)) is not None and bounds.decay  # old weights are meant to underflow
        underflows = not decays and any(map(suffers_from_underflow, reducers))
        self._watched_flags = cpu.OVERFLOW * bool(reducers) | cpu.UNDERFLOW * underflows

    @memo.lazy_property
    def kernel(self) -> SizedKernel:
        """The kernel is built on first use, after every check has passed."""
        return sized_kernel(self.problem.spec, self.target, self._sizing, self.is_worker)

    @memo.lazy_property
    def workspace_bytes(self) -> int:
        """The CPU kernel's workspace. On a GPU it counts as 0, since the device's allocator has its own limit."""
        if self._is_empty or not self._is_on_cpu:
            return 0
        kernel, sizes = self.kernel.current
        return int(kernel.workspace_bytes(len(self.gate.forms), self.problem.counts + sizes))

    def next_call(self) -> tuple[Any, tuple[int, ...]]:
        """The kernel and its integer arguments."""
        kernel, sizes = self.kernel.next_call()
        return kernel, self.problem.counts + sizes + self.problem.carried

    def run(
        self, memory: Memory, given: Sequence[Any], allocated: Sequence[Any] = (), bounds_workspace: bool = True
    ) -> RunStatus:
        """The arrays are the inputs, then the outputs. The `allocated` ones are last, and were made to fit."""
        if self.problem.failure and len(given) + len(allocated) < len(self.gate.forms):
            return RunStatus.WRONG_LAYOUT
        addresses = self.gate.addresses(memory, given, allocated)
        if addresses is None:
            return RunStatus.WRONG_LAYOUT
        if self._is_empty:
            return _DONE
        if not self._is_on_cpu:
            if memory.device is None:
                self.run_on_host_memory(addresses)
            else:
                self.launch(addresses, memory.stream(), memory.workspace)
            return _DONE
        if bounds_workspace and self.workspace_bytes > MOST_WORKSPACE_BYTES:
            return RunStatus.WORKSPACE_TOO_LARGE
        exceeded = self.launch(addresses, memory.openmp_threads())
        return RunStatus.FLOAT_RANGE_EXCEEDED if exceeded else _DONE

    def run_on_host_memory(self, addresses: Sequence[int]) -> None:
        """Runs a CUDA kernel in the simulator, or on copies of the tensors. The addresses have been checked."""
        arrays = []
        for address, form in zip(addresses, self.gate.forms, strict=True):
            size = numpy_dtype(form.dtype).itemsize
            arrays.append(raw_view(address, form.shape, [stride * size for stride in form.strides], size))
        inputs, outputs = arrays[: len(self.problem.input_shapes)], arrays[len(self.problem.input_shapes) :]
        if self.target.name == "cuda":
            cuda.run_on_host_arrays(self.launch, self.target.device, inputs, outputs)
        else:
            kernel, sizes = self.next_call()
            kernel.run_on_host_arrays(inputs, outputs, sizes)

    def _launch_until_final(self, *arguments: Any) -> Any:
        if self._is_empty:
            return None
        is_final, (kernel, sizes) = self.kernel.is_final, self.next_call()
        if (prepared := self._prepared) is None or prepared[0] is not kernel:
            if self._is_on_cpu:
                threads = self.threads, self._useful_threads
                launch = kernel.prepare(len(self.gate.forms), sizes, *threads, self._watched_flags)
            else:
                launch = kernel.prepare(sizes, self.target.device)
            prepared = self._prepared = kernel, launch
        if is_final:
            self.launch, self.is_settled = prepared[1], True
        return prepared[1](*arguments)

    def for_problem(self, problem: Problem, any_size: bool = False) -> Plan:
        """A plan with the same settings, for a part of this problem or a variant of it."""
        return shared_plan(problem, self.target, Sizing(any_size), self.is_worker, self._most_threads)


@memo.remembered
def shared_plan(
    problem: Problem, target: Target, sizing: Sizing = ANY_KERNEL, is_worker: bool = False, threads: int | None = None
) -> Plan:
    return Plan(problem if target.name == "cpu" else for_a_gpu(problem), target, threads, sizing, is_worker)
