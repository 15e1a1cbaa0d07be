"""What `compile_onnx` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.onnx_frontend.direct import DirectModel
from graph_ops.onnx_frontend.inputs import Inputs
from graph_ops.onnx_frontend.mixed import MixedModel
from graph_ops.onnx_frontend.program import Program
from graph_ops.onnx_frontend.sessions import CUDA_PROVIDER, Settings, provider_names
from graph_ops.runtime.plan import default_threads
from graph_ops.runtime.targets import resolve_target


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    threads: int | None = None
    providers: Sequence[Any] | None = None
    tune: bool = False


class CompiledModel:
    """Its public parts are `run`, `input_names`, `output_names` and `target`."""

    def __init__(self, program: Program, options: Options) -> None:
        threads = default_threads() if options.threads is None else options.threads
        if not isinstance(threads, int | np.integer) or isinstance(threads, bool):
            raise ArgumentTypeError(f"threads is {threads!r}; it must be an integer or None")
        if not 1 <= threads <= 1024:
            raise ArgumentError(f"threads is {threads}; it must be from 1 to 1024")
        graph, runtime_on_gpu = program.graph, provider_names(options.providers)[0] == CUDA_PROVIDER
        stays_on_host = options.target == "auto" and program.runtime_nodes and not runtime_on_gpu
        provider = options.providers[0] if options.providers and runtime_on_gpu else None
        device = int(provider[1].get("device_id", 0)) if isinstance(provider, tuple) else 0 if provider else None
        target = resolve_target("cpu" if stays_on_host else options.target, device, options.tune)
        self.target = target.name
        self.input_names = [name for name in graph.inputs if name not in graph.optional]
        self.output_names = list(graph.outputs)
        self._inputs = Inputs(graph)
        self._runner = (
            MixedModel(program, target, Settings(int(threads), options.providers))
            if program.runtime_nodes
            else DirectModel(program, target, int(threads))
        )

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in graph order, for `{name: array}`."""
        return self._runner.run(self._inputs.checked(inputs))
