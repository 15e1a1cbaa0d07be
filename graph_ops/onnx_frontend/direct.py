"""A model that is all ours, which runs with no session."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.onnx_frontend.graph import to_array
from graph_ops.onnx_frontend.program import Program
from graph_ops.runtime import gpu
from graph_ops.runtime.plan import plain
from graph_ops.runtime.targets import Target
from graph_ops.shipping.kernels import StepKernel

_MOST_SPARES = 4
_LARGEST_SPARE_BYTES = 16 << 20


class _Spares(threading.local):
    """Values between steps, kept for the next run. Freed together, their pages would go back to the system."""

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


@dataclass(frozen=True)
class _OnDevice:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    buffer: Any


def _on_host(queue: gpu.Queue, value: Any) -> Any:
    if not isinstance(value, _OnDevice):
        return value
    queue.download(int(value.buffer.handle), array := np.empty(value.shape, value.dtype))
    return array


def _run_on_host(kernel: StepKernel, inputs: Sequence[Any], _: None) -> list[Any]:
    plan = kernel.checked_plan(inputs)
    outputs = [_spares.take(shape, dtype) for shape, dtype in plan.allocations]
    plan.run_into([*map(plain, inputs[: len(kernel.descriptor.input_dtypes)])], outputs)
    return outputs


def _run_on_device(kernel: StepKernel, inputs: Sequence[Any], queue: gpu.Queue) -> list[Any]:
    has_values_to_check = kernel.descriptor.kind != "pool"
    plan = kernel.checked_plan([inputs[0], *(_on_host(queue, x) if has_values_to_check else x for x in inputs[1:])])
    buffers = [
        x.buffer if isinstance(x, _OnDevice) else queue.upload(plain(x))
        for x in inputs[: len(plan.problem.input_shapes)]
    ]
    outputs = [
        _OnDevice(shape, dtype, queue.allocate(math.prod(shape) * dtype.itemsize)) for shape, dtype in plan.allocations
    ]
    addresses = [int(buffer.handle) for buffer in (*buffers, *(output.buffer for output in outputs))]
    plan.launch(addresses, gpu.LEGACY_STREAM, queue.workspace)
    return outputs


class DirectModel:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        graph, self._target, self._outputs = program.graph, target, program.graph.outputs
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

    def _run(self, inputs: Mapping[str, Any], run: Any, queue: gpu.Queue | None) -> list[Any]:
        values: dict[str, Any] = {**self._stored, **inputs}
        for name in self._passed_through:  # the caller may change an output
            values[name] = values[name].copy()
        for kernel, reads, writes, finished in self._schedule:
            values.update(zip(writes, run(kernel, [values[name] for name in reads], queue), strict=True))
            for name in finished:
                _spares.give(values.pop(name))
        return [values[name] for name in self._outputs]

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self._target.name != "cuda":
            return self._run(inputs, _run_on_host, None)
        with gpu.queue(self._target.device) as queue:
            return [_on_host(queue, value) for value in self._run(inputs, _run_on_device, queue)]
