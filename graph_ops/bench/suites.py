"""What is timed: each workload in one of several modes, or a whole model. Results are checked first."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

import graph_ops
from graph_ops.bench import chain_peers, filter_peers, rank_peers, timing
from graph_ops.bench.chains import MARGIN, ChainWorkload, Operations
from graph_ops.bench.filters import FilterWorkload
from graph_ops.bench.images import ImageWorkload, peers_for
from graph_ops.bench.peers import Peers, calls_of
from graph_ops.bench.ragged import RaggedWorkload
from graph_ops.bench.ranks import RankWorkload
from graph_ops.bench.workloads import Workload
from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.errors import GraphOpsError
from graph_ops.testing import peers
from graph_ops.testing.comparison import difference, rounding_bound
from graph_ops.testing.models import feeds, node_model

OURS, UNFUSED, COPY = "graph_ops", "unfused", "copy"
_SLICES, _MOST_LAG = 10, 4
_Calls = dict[str, Callable[[], Any]]


@dataclass
class Result:
    name: str
    group: str
    seconds: dict[str, float]
    left_out: dict[str, str] = field(default_factory=dict)  # peers that refused or were wrong

    @property
    def speedup(self) -> float | None:
        """The best peer's time divided by ours."""
        others = [seconds for engine, seconds in self.seconds.items() if engine not in (OURS, UNFUSED, COPY)]
        return min(others) / self.seconds[OURS] if others else None

    @property
    def copies(self) -> float | None:
        """Our time, as a multiple of the copy's."""
        return self.seconds[OURS] / self.seconds[COPY] if COPY in self.seconds else None


def by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The results that have a peer, by group."""
    compared = [result for result in results if result.speedup]
    return {group: [r for r in compared if r.group == group] for group in dict.fromkeys(r.group for r in compared)}


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    return {
        group: statistics.geometric_mean(r.speedup or 1 for r in members)
        for group, members in by_group(results).items()
    }


def applies(workload: Workload, mode: str) -> bool:
    if workload.is_on_tensors:
        return mode == "forward"
    if mode == "channels-last":
        return workload.rank > 1
    return workload.op == "MaxPool" if mode == "indices" else mode == "forward" or workload.op != "MaxUnpool"


def _as_array(part: Any) -> Array:
    if str(getattr(part, "dtype", "")) == "torch.bfloat16":
        return np.asarray(part.float()).astype(numpy_dtype("bfloat16"))
    return np.asarray(part)


def _as_arrays(result: Any) -> list[Array]:
    return [*map(_as_array, result if isinstance(result, list | tuple) else [result])]


def copy_of(moved_bytes: int, threads: int) -> Callable[[], Any]:
    """A copy that reads half of `moved_bytes` and writes the other half into a new array, on PyTorch's threads."""
    import torch

    torch.set_num_threads(threads)
    source = torch.from_numpy(np.ones(moved_bytes // 8, np.float32))
    return lambda: torch.from_numpy(np.empty(len(source), np.float32)).copy_(source)


def _measure(
    name: str,
    group: str,
    calls: _Calls,
    expected: Sequence[Array],
    allowed: Sequence[Any],
    rounds: int,
    leniency: Any = 0,
    checked: Callable[[Any], list[Array]] = _as_arrays,
) -> Result:
    """Checks the results, and times the calls.

    A peer may be off by `leniency` more than we may, so that one which rounds less carefully is still timed.
    """
    left_out = {}
    for engine, call in calls.items():
        bounds = allowed if engine == OURS else [allowed[0] + leniency, *allowed[1:]]
        if engine != COPY and (cause := difference(checked(call()), expected, bounds)):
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
        except Exception as error:  # a peer that raises anything cannot run this workload
            refused[engine] = f"refused: {type(error).__name__}"
    return calls, refused


def _with_backward(call: Callable[..., Any], x: Any, gradient: Any) -> Any:
    import torch

    return torch.autograd.grad(call(x), x, gradient)[0]


def _time_training(workload: Workload, threads: int, rounds: int) -> Result:
    """Times a layer on tensors, with its backward pass if it has one. Results are checked against float64."""
    import torch

    layout = (torch.channels_last, torch.channels_last_3d)[workload.rank == 3]
    layout, random = layout if workload.channels_last else torch.contiguous_format, torch.Generator().manual_seed(0)

    def tensor(shape: Sequence[int]) -> Any:
        return torch.randn(shape, generator=random).to(getattr(torch, workload.dtype), memory_format=layout)

    pools = {OURS: workload.call(graph_ops), "pytorch": workload.call(torch.nn.functional)}
    x = tensor(workload.shape)
    y, given = pools["pytorch"](x), [x]
    if workload.backward:
        pools = {engine: partial(_with_backward, pool) for engine, pool in pools.items()}
        given = [x.requires_grad_(), tensor(y.shape)]
    exact, magnitudes = (
        pools["pytorch"](*(t.double() for t in (*given[:-1], last))) for last in (given[-1], given[-1].abs())
    )
    expected, sizes = (_as_array(result.to(x.dtype)) for result in (exact, magnitudes))
    calls: _Calls = {engine: partial(pool, *given) for engine, pool in pools.items()}
    calls[COPY] = copy_of((x.nbytes + y.nbytes) * len(given), threads)
    bound = rounding_bound(sizes)
    return _measure(workload.name, workload.group, calls, [expected], [bound], rounds, 10 * bound)


def time_image(workload: ImageWorkload, threads: int, rounds: int = timing.ROUNDS) -> Result:
    x = workload.input()
    exact, is_exact = workload.expected(x), workload.how in ("max", "min")
    calls = {OURS: workload.call(x), **peers_for(workload, x, threads)}
    calls[COPY] = copy_of(x.nbytes + exact.size * x.itemsize, threads)
    if x.dtype.kind == "f":
        expected, allowed, leniency = exact.astype(x.dtype), 1e-5, 1e-4
    else:  # the reference's own rounding may tip a tie, and SciPy truncates after each axis
        expected, allowed, leniency = np.rint(exact).astype(x.dtype), abs(exact % 1 - 0.5) < 1e-6, x.ndim
    return _measure(workload.name, workload.group, calls, [expected], [allowed * (not is_exact)], rounds, leniency)


def _contenders(workload: FilterWorkload, x: Array, threads: int) -> tuple[_Calls, dict[str, str]]:
    """Some peers would take minutes, so each is first timed on a slice, and only those near the best go on."""
    peers: Peers[Any, Array] = rank_peers.PEERS if isinstance(workload, RankWorkload) else filter_peers.PEERS
    part = x[: max(len(x) // _SLICES, len(workload.kernel))]
    seconds = {
        name: min(timeit.repeat(call, number=1, repeat=2))
        for name, call in calls_of(peers, workload, part, threads).items()
    }
    lags = {name: taken / min(seconds.values()) for name, taken in seconds.items()}
    calls = {name: call for name, call in calls_of(peers, workload, x, threads).items() if lags[name] <= _MOST_LAG}
    return calls, {
        name: f"{lag:.0f}x the best peer's time on a slice" for name, lag in lags.items() if name not in calls
    }


def time_filter(workload: FilterWorkload, threads: int, rounds: int = timing.ROUNDS) -> Result:
    """A peer may be off by more than we may: OpenCV rounds weights to 8 bits, and SciPy truncates after each axis."""
    x = workload.input()
    (others, slow), ours = _contenders(workload, x, threads), workload.call(x)
    calls, outputs = {OURS: ours, **others}, workload.samples(x, ours().shape)
    exact, is_rounded = workload.expected(x, outputs), workload.how in ("sum", "mean") or bool(np.isnan(x).any())
    scale = 1 if x.dtype.kind == "f" else np.iinfo(x.dtype).max
    units = 0 if x.dtype.kind == "f" else 1 if "weights" in workload.taps else 0.5
    allowed = (1e-5 * scale + units) * is_rounded

    def checked(result: Any) -> list[Array]:
        return [np.asarray(result)[outputs].astype(np.float64)]

    calls[COPY] = copy_of(x.nbytes + ours().nbytes, threads)
    leniency = (1e-4 if x.dtype.kind == "f" else 3) * is_rounded
    result = _measure(workload.name, workload.group, calls, [exact], [allowed], rounds, leniency, checked)
    result.left_out |= slow
    return result


def time_chain(workload: ChainWorkload, threads: int, rounds: int = timing.ROUNDS) -> Result:
    """The reference is our separate calls in float64, which the tests compare with SciPy."""
    inputs, function = workload.inputs(), partial(workload.function, Operations())
    calls: _Calls = {OURS: partial(graph_ops.fuse(function), *inputs), UNFUSED: partial(function, *inputs)}
    calls |= calls_of(chain_peers.PEERS, workload, inputs, threads)
    calls[COPY] = copy_of(sum(x.nbytes for x in (*inputs, calls[OURS]())), threads)

    def checked(result: Any) -> list[Array]:
        return [np.asarray(result)[MARGIN:-MARGIN, MARGIN:-MARGIN].astype(np.float64)]

    exact = checked(function(*(x if x.dtype.kind == "u" else x.astype(np.float64) for x in inputs)))
    timing.settle(calls[UNFUSED])
    return _measure(
        workload.name, workload.group, calls, exact, [workload.allowed], rounds, 9 * workload.allowed, checked
    )


def time_ragged(workload: RaggedWorkload, threads: int, rounds: int = timing.ROUNDS) -> Result:
    import torch

    torch.set_num_threads(threads)
    calls = workload.calls(threads)

    def checked(result: Any) -> list[Array]:
        return [np.asarray(result, np.float64)]

    expected, allowed = checked([*calls.values()][1]()), workload.allowed
    return _measure(workload.name, workload.group, calls, expected, [allowed], rounds, 99 * allowed, checked)


def time_workload(workload: Workload, mode: str, threads: int, rounds: int = timing.ROUNDS) -> Result:
    import torch

    torch.set_num_threads(threads)
    if workload.is_on_tensors:
        return _time_training(workload, threads, rounds)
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
        calls |= workload.array_peers(inputs[0], threads) if workload.group == "wide" else {}
        calls[COPY] = copy_of(sum(array.nbytes for array in (*inputs, *expected)), threads)
    magnitudes = workload.expected([abs(inputs[0]), *inputs[1:]])
    allowed = [0 if "Max" in workload.op else rounding_bound(magnitudes), 0]
    if mode == "backward":  # the reference here is PyTorch, which rounds too
        allowed = [10 * rounding_bound(abs(expected[0]) + abs(expected[0]).mean())]
    result = _measure(workload.name, workload.group, calls, expected, allowed, rounds, 10 * allowed[0])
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
