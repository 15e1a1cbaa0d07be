"""What `compile_onnx` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops import forks
from graph_ops.definitions.dtypes import ALL, dtype_name
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.onnx.direct import DirectModel
from graph_ops.frontends.onnx.inputs import Inputs
from graph_ops.frontends.onnx.mixed import MixedModel
from graph_ops.frontends.onnx.program import Program
from graph_ops.frontends.onnx.sessions import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    Settings,
    has_cuda_provider,
    on_host,
    provider_names,
)
from graph_ops.runtime.memory.host import HOST
from graph_ops.runtime.plan import default_threads
from graph_ops.runtime.targets import Target, check_target, resolve_target


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    threads: int | None = None
    providers: Sequence[Any] | None = None
    tune: bool = False


def _gpu_of(providers: Sequence[Any] | None) -> int | None:
    """The GPU on which ONNX Runtime runs its nodes, or None if its first provider is another."""
    if provider_names(providers)[0] != CUDA_PROVIDER or not providers:
        return None
    return int(providers[0][1].get("device_id", 0)) if isinstance(providers[0], tuple) else 0


class CompiledModel:
    """Its public parts are `run`, `input_names`, `output_names` and `target`."""

    def __init__(self, program: Program, options: Options) -> None:
        threads = default_threads() if options.threads is None else options.threads
        if not isinstance(threads, int | np.integer) or isinstance(threads, bool):
            raise ArgumentTypeError(f"threads is {threads!r}; it must be an integer or None")
        if not 1 <= threads <= 1024:
            raise ArgumentError(f"threads is {threads}; it must be from 1 to 1024")
        check_target(options.target)
        graph, self._options, self._threads = program.graph, options, int(threads)
        self.input_names = [name for name in graph.inputs if name not in graph.optional]
        self.output_names = list(graph.outputs)
        self._inputs = Inputs(graph)
        runtime_gpu = _gpu_of(options.providers)
        follows_runtime = options.target == "cuda" or (options.target == "auto" and program.needs_runtime)
        target = resolve_target(options.target, runtime_gpu if follows_runtime else None, options.tune)
        self.target = target.name
        self._runner = self._new_runner(program, target, options.providers)
        # Inputs on a GPU get a runner of their own when they first come, if one can be made.
        may_move = not program.needs_runtime or (options.providers is None and has_cuda_provider())
        self._program = program if may_move else None
        is_on_gpu = target.name == "cuda" and (runtime_gpu is not None or not program.needs_runtime)
        self._by_gpu = {target.device: self._runner} if is_on_gpu else {}

    def _new_runner(self, program: Program, target: Target, providers: Any) -> DirectModel | MixedModel:
        if program.needs_runtime:
            return MixedModel(program, target, Settings(self._threads, providers))
        return DirectModel(program, target, self._threads)

    def _runner_on(self, device: int) -> DirectModel | MixedModel | None:
        """None if ONNX Runtime runs the model's other nodes somewhere else."""
        if device not in self._by_gpu:
            target = resolve_target(self._options.target, device, self._options.tune)
            with forks.postponed:
                if self._program and device not in self._by_gpu:
                    providers = [(CUDA_PROVIDER, {"device_id": device}), CPU_PROVIDER]
                    self._by_gpu[device] = self._new_runner(self._program, target, providers)
        return self._by_gpu.get(device)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in graph order, for `{name: array}`. PyTorch or CuPy inputs give that kind, on their device."""
        values, memory = self._inputs.checked(inputs)
        if memory is HOST:
            return self._runner.run(values)
        with memory.current():
            if memory.device is not None and (runner := self._runner_on(memory.device)):
                outputs = runner.run_on_device(values, memory)
            else:
                outputs = self._runner.run(on_host(values, memory))
            is_numeric = [isinstance(y, np.ndarray) and dtype_name(y) in ALL for y in outputs]
            return [memory.from_numpy(y) if moves else y for y, moves in zip(outputs, is_numeric, strict=True)]
