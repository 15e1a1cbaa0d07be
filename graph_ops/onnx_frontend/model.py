"""A compiled model: our kernels and ONNX Runtime's sessions, run in turn."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.definitions.index_problems import check_rois, check_unpool_indices
from graph_ops.errors import ArgumentError, ArgumentTypeError, naming
from graph_ops.onnx_frontend.graph import to_array
from graph_ops.onnx_frontend.program import Program
from graph_ops.onnx_frontend.sessions import CUDA_PROVIDER, Session, provider_names
from graph_ops.onnx_frontend.tensors import DeviceTensor, on_device, on_host
from graph_ops.runtime import gpu
from graph_ops.runtime.plan import Plan, default_threads
from graph_ops.runtime.targets import Target, resolve_target
from graph_ops.taskgraph.operators import RoiOperator, UnpoolOperator
from graph_ops.taskgraph.steps import Step


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    threads: int | None = None
    providers: Sequence[Any] | None = None
    tune: bool = False


class _MisfitError(Exception):
    """A step that fusion made does not take these shapes, though the nodes that it stands for may."""


class _Kernel:
    """One step, with a plan for each shape that it has met."""

    def __init__(self, program: Program, step: Step, target: Target, threads: int) -> None:
        self.step, self._target, self._threads, self._inputs = step, target, threads, step.inputs
        self._is_fused = any(node not in program.graph.operators for node in step.covers)
        self._operator = step.parts[0].operator
        self.checks_values = isinstance(self._operator, UnpoolOperator | RoiOperator)
        self._plan_for = functools.lru_cache(memo.CAPACITY)(self._new_plan)
        known = program.known_problem(step)
        self._is_static = known is not None
        if known is not None and not known.is_empty:
            Plan(known, target, specialise=True).next_call()

    def _new_plan(self, sizes: tuple[Any, ...] | None, *inputs: tuple[tuple[int, ...], np.dtype[Any]]) -> Plan:
        shapes, dtypes = [shape for shape, _ in inputs], [dtype.name for _, dtype in inputs]
        try:
            with naming(self.step.title):
                problem = self.step.problem(shapes, dtypes, None if sizes is None else np.array(sizes, dtypes[2]))
        except ArgumentError:
            if self._is_fused:
                raise _MisfitError from None
            raise
        return Plan(problem, self._target, self._threads, self._is_static)

    def plan(self, inputs: Sequence[Any]) -> Plan:
        """Of the inputs, only indices, boxes and an output shape need to be on the host."""
        is_sized = len(inputs) == 3 and isinstance(self._operator, UnpoolOperator)
        try:
            key = tuple(inputs[2].flat) if is_sized else None, *[(x.shape, x.dtype) for x in inputs]
        except AttributeError:
            raise ArgumentTypeError(f"{self.step.title}: an input is not a tensor") from None
        plan = self._plan_for(*key)
        if not self.checks_values:
            return plan
        with naming(self.step.title):
            if isinstance(self._operator, UnpoolOperator):
                check_unpool_indices(inputs[1], math.prod(plan.problem.output_shapes[0]))
            elif isinstance(self._operator, RoiOperator):
                check_rois(inputs[1], inputs[0].shape[0])
        return plan

    def run(self, values: Mapping[str, Any]) -> list[Array]:
        inputs = [values[name] for name in self._inputs]
        plan = self.plan(inputs)
        return plan.run(inputs[: len(plan.problem.input_shapes)])

    def run_on_device(self, values: Mapping[str, Any], queue: gpu.Queue) -> list[DeviceTensor]:
        inputs = [values[name] for name in self._inputs]
        plan = self.plan([inputs[0], *(on_host(queue, x) for x in inputs[1:])] if self.checks_values else inputs)
        tensors = [on_device(queue, x) for x in inputs[: len(plan.problem.input_shapes)]]
        outputs = []
        for shape, dtype in zip(plan.problem.output_shapes, map(numpy_dtype, plan.problem.output_dtypes), strict=True):
            buffer = queue.allocate(math.prod(shape) * dtype.itemsize)
            outputs.append(DeviceTensor(int(buffer.handle), shape, dtype, (buffer, tensors)))
        plan.launch([tensor.address for tensor in (*tensors, *outputs)], gpu.LEGACY_STREAM, queue.workspace)
        return outputs


def _has_valid_steps(program: Program) -> bool:
    try:
        for step in program.steps:
            program.known_problem(step)
    except ArgumentError:
        return False
    return True


class CompiledModel:
    """What `compile_onnx` returns. Its public parts are `run`, `input_names`, `output_names` and `target`."""

    def __init__(self, program: Program, options: Options) -> None:
        threads = default_threads() if options.threads is None else options.threads
        if not isinstance(threads, int | np.integer) or isinstance(threads, bool):
            raise ArgumentTypeError(f"threads is {threads!r}; it must be an integer or None")
        if not 1 <= threads <= 1024:
            raise ArgumentError(f"threads is {threads}; it must be from 1 to 1024")
        if program.unfused and not _has_valid_steps(program):
            program = program.unfused()
        self._program, self._options, graph = program, options, program.graph
        self._runtime_on_gpu = provider_names(options.providers)[0] == CUDA_PROVIDER
        stays_on_host = options.target == "auto" and program.stretches and not self._runtime_on_gpu
        provider = options.providers[0] if options.providers and self._runtime_on_gpu else None
        device = int(provider[1].get("device_id", 0)) if isinstance(provider, tuple) else 0 if provider else None
        self._target = resolve_target("cpu" if stays_on_host else options.target, device, options.tune)
        self.target = self._target.name
        self.input_names = [name for name in graph.inputs if name not in graph.optional]
        self.output_names = list(graph.outputs)
        self._runners = [
            _Kernel(program, item, self._target, int(threads))
            if isinstance(item, Step)
            else Session(graph, item, int(threads), options.providers, alone=len(program.items) == 1)
            for item in program.items
        ]
        for runner in self._runners:
            if isinstance(runner, Session):
                runner.open_if_known()
        direct = {*graph.outputs, *(name for step in program.steps for name in step.inputs)}
        self._stored = {name: graph.constant(name) for name in direct & graph.constants}
        self._stored |= {name: to_array(graph.initializers[name]) for name in direct & graph.optional}
        self._passed_through = [name for name in graph.outputs if name in self._stored or name in graph.inputs]
        last_reader = {name: item for item in program.items for name in item.inputs if name not in graph.outputs}
        self._schedule = [
            (runner, item.outputs, [name for name, reader in last_reader.items() if reader is item])
            for runner, item in zip(self._runners, program.items, strict=True)
        ]

    @functools.cached_property
    def _unfused(self) -> CompiledModel:
        assert self._program.unfused
        return CompiledModel(self._program.unfused(), self._options)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in graph order, for `{name: array}`."""
        inputs = self._program.checked_inputs(inputs)
        if self._program.unfused is None:
            return self._run(inputs)
        if self._program.keeps_its_symbols(inputs):
            with contextlib.suppress(_MisfitError):
                return self._run(inputs)
        return self._unfused.run(inputs)  # so that fusion never changes which inputs are accepted

    def _run(self, inputs: Mapping[str, Any]) -> list[Any]:
        values: dict[str, Any] = {**self._stored, **inputs}
        for name in self._passed_through:  # the caller may change an output
            values[name] = values[name].copy()
        if self.target == "cuda":
            return self._run_on_device(values)
        for runner, outputs, finished in self._schedule:
            values.update(zip(outputs, runner.run(values), strict=True))
            for name in finished:
                values.pop(name, None)
        return [values[name] for name in self.output_names]

    def _run_on_device(self, values: dict[str, Any]) -> list[Any]:
        with gpu.queue(self._target.device) as queue:
            for runner, outputs, finished in self._schedule:
                if isinstance(runner, _Kernel):
                    results: list[Any] = runner.run_on_device(values, queue)
                elif self._runtime_on_gpu:
                    queue.wait()  # ONNX Runtime works on a stream of its own
                    results = runner.run_on_device(values, self._target.device)
                else:
                    results = runner.run({n: on_host(queue, values[n]) for n in runner.stretch.inputs if n in values})
                values.update(zip(outputs, results, strict=True))
                for name in finished:
                    values.pop(name, None)
            return [on_host(queue, values[name]) for name in self.output_names]
