"""Runs a model that consists only of our own steps, with no ONNX Runtime session."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.graph import to_array
from graph_ops.frontends.onnx.program import Program
from graph_ops.runtime import faults
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.cuda.buffers import BufferMemory
from graph_ops.runtime.execution import execute, fill
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.targets import Target
from graph_ops.shipping.kernels import StepKernel

_MOST_SPARES = 4
_LARGEST_SPARE_BYTES = 16 << 20


class _Spares(threading.local):
    """Intermediate arrays, kept for the next run. If they were freed, their pages would go back to the system."""

    def __init__(self) -> None:
        self._arrays: deque[Array] = deque(maxlen=_MOST_SPARES)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        for _ in range(len(self._arrays)):
            array = self._arrays.popleft()
            if array.shape == shape and array.dtype == dtype:
                return array
            self._arrays.append(array)
        return np.empty(shape, dtype)

    def give(self, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_SPARE_BYTES:
            self._arrays.append(value)


_spares = _Spares()


def _run_on_host(kernel: StepKernel, inputs: Sequence[Any], memory: Memory) -> list[Any]:
    plan = kernel.checked_plan(inputs)
    outputs = [_spares.take(form.shape, numpy_dtype(form.dtype)) for form in plan.results]
    try:
        fill(plan, memory, inputs[: len(kernel.descriptor.input_dtypes)], outputs)
    except ArgumentError as error:  # `naming` would cost every call a microsecond
        raise ArgumentError(f"{kernel.descriptor.title}: {error}") from None
    return outputs


def _run_on_device(kernel: StepKernel, inputs: Sequence[Any], memory: Memory) -> list[Any]:
    count = len(kernel.descriptor.input_dtypes)
    shapes = [x if isinstance(x, np.ndarray) else memory.to_numpy(x) for x in inputs[count:]]
    plan = kernel.checked_plan([*inputs[:count], *shapes])
    tensors = [memory.from_numpy(x) if isinstance(x, np.ndarray) else memory.dense(x) for x in inputs[:count]]
    return execute(plan, memory, tensors)


class DirectModel:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        graph, self.target, self._outputs = program.graph, target, program.graph.outputs
        read = {*graph.outputs, *(name for step in program.steps for name in step.inputs)}
        self._stored = {name: graph.constant(name) for name in read & graph.constants}
        self._stored |= {
            name: to_array(program.weights.inlined(graph.initializers[name])) for name in read & graph.optional
        }
        self._passed_through = [name for name in graph.outputs if name in self._stored or name in graph.inputs]
        between = {name for step in program.steps for name in step.outputs} - {*graph.outputs}
        last_reader = {name: step for step in program.steps for name in step.inputs if name in between}
        self._schedule = [
            (
                StepKernel(descriptor, target, threads),
                step.inputs,
                step.outputs,
                [name for name, reader in last_reader.items() if reader is step],
            )
            for step, descriptor in program.descriptors.items()
        ]

    def _run(self, inputs: Mapping[str, Any], memory: Memory) -> list[Any]:
        values: dict[str, Any] = {**self._stored, **inputs}
        run = _run_on_host if memory.device is None else _run_on_device
        for name in self._passed_through:  # copied, because the caller may change an output
            values[name] = copy.deepcopy(values[name])
        for kernel, reads, writes, finished in self._schedule:
            values.update(zip(writes, run(kernel, [values[name] for name in reads], memory), strict=True))
            for name in finished:
                _spares.give(values.pop(name))
        return [values[name] for name in self._outputs]

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self.target.name != "cuda":
            return self._run(inputs, HOST)
        with gpu.queue(self.target.device) as queue:
            outputs = self._run(inputs, memory := BufferMemory(queue, self.target.device))
            faults.on_device(self.target.device).check(is_later_call=False)
            return [value if isinstance(value, np.ndarray) else memory.to_numpy(value) for value in outputs]

    def run_on_device(self, inputs: Mapping[str, Any], memory: Memory) -> list[Any]:
        """Some inputs may be NumPy arrays, and then so may some outputs."""
        return self._run(inputs, memory)
