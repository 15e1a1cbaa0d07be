"""What is timed: each workload in one of several modes, or a whole model. Results are checked first."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

import graph_ops
from graph_ops.bench import timing
from graph_ops.bench.workloads import Workload
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import GraphOpsError
from graph_ops.testing import peers
from graph_ops.testing.comparison import difference, rounding_bound
from graph_ops.testing.models import feeds, node_model

OURS, COPY = "graph_ops", "copy"
_Calls = dict[str, Callable[[], Any]]


@dataclass
class Result:
    name: str
    group: str
    seconds: dict[str, float]
    left_out: dict[str, str] = field(default_factory=dict)  # peers that refused or were wrong

    @property
    def speedup(self) -> float | None:
        """Over the best peer."""
        others = [seconds for engine, seconds in self.seconds.items() if engine not in (OURS, COPY)]
        return min(others) / self.seconds[OURS] if others else None


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    groups = dict.fromkeys(result.group for result in results if result.speedup)
    return {g: statistics.geometric_mean(r.speedup for r in results if r.group == g and r.speedup) for g in groups}


def applies(workload: Workload, mode: str) -> bool:
    if mode == "channels-last":
        return workload.rank > 1
    return workload.op == "MaxPool" if mode == "indices" else mode == "forward" or workload.op != "MaxUnpool"


def _as_arrays(result: Any) -> list[Array]:
    return [np.asarray(part) for part in (result if isinstance(result, list | tuple) else [result])]


def _measure(
    name: str, group: str, calls: _Calls, expected: Sequence[Array], allowed: Sequence[Any], rounds: int
) -> Result:
    left_out = {}
    for engine, call in calls.items():
        if engine != COPY and (cause := difference(_as_arrays(call()), expected, allowed)):
            if engine == OURS:
                raise GraphOpsError(f"{name}: our result is wrong: {cause}")
            left_out[engine] = f"wrong: {cause}"
    timing.settle(calls[OURS])
    seconds = timing.time_interleaved(
        {engine: call for engine, call in calls.items() if engine not in left_out}, rounds
    )
    return Result(name, group, seconds, left_out)


def _onnx_peers(model: onnx.ModelProto, inputs: Mapping[str, Array], threads: int) -> tuple[_Calls, dict[str, str]]:
    calls: _Calls = {}
    refused = {}
    for engine, prepare in peers.installed_onnx_engines().items():
        try:
            call = partial(prepare(model, threads), inputs)
            call()
            calls[engine] = call
        except Exception as error:  # whatever a peer raises, it cannot run this
            refused[engine] = f"refused: {type(error).__name__}"
    return calls, refused


def _with_backward(call: Callable[..., Any], x: Any, gradient: Any) -> Any:
    import torch

    return torch.autograd.grad(call(x), x, gradient)[0]


def time_workload(workload: Workload, mode: str, threads: int, rounds: int = timing.ROUNDS) -> Result:
    import torch

    torch.set_num_threads(threads)
    inputs, refused = workload.inputs(), dict[str, str]()
    tensors, expected = list(map(torch.from_numpy, inputs)), [workload.expected(inputs)]
    extras = {"return_indices": True} if mode == "indices" else {}
    ours, theirs = workload.call(graph_ops, **extras), workload.call(torch.nn.functional, **extras)
    calls: _Calls = {OURS: partial(ours, *inputs), "pytorch": partial(theirs, *tensors)}
    if mode == "channels-last":
        layout = torch.channels_last if workload.rank == 2 else torch.channels_last_3d
        tensors = [tensor.contiguous(memory_format=layout) for tensor in tensors]
        calls = {OURS: partial(ours, *tensors), "pytorch": partial(theirs, *tensors)}
    elif mode == "backward":
        pair = tensors[0].requires_grad_(), torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(0))
        calls = {OURS: partial(_with_backward, ours, *pair), "pytorch": partial(_with_backward, theirs, *pair)}
    if mode in ("indices", "backward"):
        expected = _as_arrays(calls["pytorch"]())
    if mode == "forward":
        if form := workload.onnx_form():
            given = workload.onnx_inputs(inputs)
            others, refused = _onnx_peers(node_model(*form, given, opset=19), feeds(given), threads)
            calls |= others
        calls[COPY] = np.ones((sum(array.nbytes for array in (*inputs, *expected))) // 2, np.uint8).copy
    magnitudes = workload.expected([abs(inputs[0]), *inputs[1:]])
    allowed = [0 if "Max" in workload.op else rounding_bound(magnitudes), 0]
    if mode == "backward":  # against PyTorch, which rounds too
        allowed = [10 * rounding_bound(abs(expected[0]) + abs(expected[0]).mean())]
    result = _measure(workload.name, workload.group, calls, expected, allowed, rounds)
    result.left_out |= refused
    return result


def time_model(
    name: str, model: onnx.ModelProto, inputs: Mapping[str, Array], threads: int, placement: str, rounds: int
) -> Result:
    from graph_ops.testing.checking import Expectation

    ours = partial(graph_ops.compile_onnx(model, "cpu", threads, placement=placement).run, inputs)
    others, refused = _onnx_peers(model, inputs, threads)
    expected = Expectation(model, inputs)
    result = _measure(name, "model", {OURS: ours, **others}, expected.outputs, expected.allowed, rounds)
    result.left_out |= refused
    return result
