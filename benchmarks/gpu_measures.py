"""What benchmarks/gpu_check.py runs on the card. Each function checks or times one thing, and returns a row's cells."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from cuda_traffic import needed_bytes
from gpu_timings import digest_of
from timed_calls import call_of_layer

import graph_ops
from graph_ops.runtime.cuda import CudaKernel
from graph_ops.runtime.tuning import TunedKernel

CALLS_PER_GRAPH = 8
SHARE_OF_MEMORY = 128  # an input takes at most this fraction of the card, which is still many times its L2
SLOW_CALL_MICROSECONDS = 20_000  # such a call is timed once


@dataclasses.dataclass
class Place:
    """The card, or for a rehearsal the simulator, with small inputs and no timings."""

    is_real: bool
    only_builds: bool = False  # each engine is called once, and nothing is timed

    @property
    def device(self):
        return "cuda" if self.is_real else "cpu"

    @property
    def extras(self):
        return {} if self.is_real else {"target": "cuda-sim"}

    def fitted(self, layer):
        """With a smaller batch, and in a rehearsal smaller planes, if the input is too large."""
        budget = torch.cuda.mem_get_info()[1] // SHARE_OF_MEMORY if self.is_real else 0
        batch, *rest = (
            layer.shape if self.is_real else [1, min(layer.shape[1], 8), *(min(n, 40) for n in layer.shape[2:])]
        )
        batch = max(min(batch, budget // (math.prod(rest) * getattr(torch, layer.dtype).itemsize)), 1)
        return dataclasses.replace(layer, shape=(batch, *rest))

    def input_of(self, layer):
        stored = (layer.shape[0], *layer.shape[2:], layer.shape[1]) if layer.channels_last else layer.shape
        x = torch.randn(stored, dtype=getattr(torch, layer.dtype), device=self.device)
        return x.movedim(-1, 1) if layer.channels_last else x


def _assert_close(actual, expected):
    """PyTorch's half gradients round after each addition, and ours once."""
    loose = {"atol": 2e-2, "rtol": 2e-2} if getattr(expected, "dtype", None) in (torch.float16, torch.bfloat16) else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **loose)


def every_type(place):
    """Reaches the PTX for halves, NaN, and the division by a count, none of which the simulator runs."""
    for dtype, last in itertools.product((torch.float32, torch.float16, torch.bfloat16, torch.float64), (False, True)):
        x = torch.randn(2, 16, 24, 32, device=place.device).to(dtype)
        x = x.contiguous(memory_format=torch.channels_last) if last else x
        x[0, 0, 0, 0], x[1, 1, 5, 5] = math.nan, math.inf
        for name, arguments in (("max_pool2d", (3, 2, 1)), ("avg_pool2d", (3, 1, 1, False, False))):
            _assert_close(getattr(graph_ops, name)(x, *arguments, **place.extras), getattr(F, name)(x, *arguments))
    return ["right"]


def streams_graphs_and_unaligned_views(place):
    x = torch.randn(2 * 3 * 32 * 32 + 1, device="cuda")[1:].view(2, 3, 32, 32)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph_ops.max_pool2d(x, 3, 2, 1, tune=True)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = graph_ops.max_pool2d(x, 3, 2, 1, tune=True)
    x.normal_()
    graph.replay()
    _assert_close(y, F.max_pool2d(x, 3, 2, 1))
    return ["right"]


def cupy_arrays(place):
    import cupy

    x = np.random.default_rng(0).standard_normal((2, 3, 200, 300), np.float32)
    calls = (lambda x: graph_ops.max_pool2d(x[..., 1:], 3, 2, 1), lambda x: graph_ops.adaptive_avg_pool2d(x, 1))
    for call, stream in itertools.product(calls, (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True))):
        with stream:
            np.testing.assert_allclose(call(cupy.asarray(x)).get(), call(x), atol=1e-6)
    return ["right"]


def weights_in_a_graph(place):
    """Host weights, a border's gradient and a result that is checked for overflow must all be captured."""
    x, weights = torch.rand(64, 80, device="cuda"), (graph_ops.gaussian(1),) * 2

    def run(x):
        y = graph_ops.rolling(leaf := x.detach().requires_grad_(), "mean", weights=weights, mode="reflect")
        return y, *torch.autograd.grad(y, leaf, y.detach()), graph_ops.rolling((x * 1000).long(), "sum", 3)

    run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(x)
    x.uniform_()
    graph.replay()
    _assert_close([y.cpu() for y in results], run(x.cpu()))
    return ["right"]


def _network(library, **extras):
    def run(x):
        pooled, indices = library.max_pool2d(x.sin(), 2, return_indices=True, **extras)
        unpooled = library.max_unpool2d(library.avg_pool2d(pooled, 3, 1, 1, **extras), indices, 2, **extras)
        return library.adaptive_avg_pool2d(library.max_pool2d(unpooled, 3, 2, 1, **extras), (3, 5), **extras)

    return run


def _compare_training(place, ours):
    x = torch.randn(2, 8, 28, 36, device=place.device, requires_grad=True)
    for found, expected in zip(
        *((y := run(x), *torch.autograd.grad(y, x, y)) for run in (ours, _network(F))), strict=True
    ):
        _assert_close(found, expected)
    return ["right"]


def gradients(place):
    return _compare_training(place, _network(graph_ops, **place.extras))


def under_torch_compile(place):
    backend = "inductor" if place.is_real else "aot_eager"
    return _compare_training(place, torch.compile(_network(graph_ops, **place.extras), fullgraph=True, backend=backend))


def _device_microseconds(call, inputs):
    """By device events around a captured graph, so that no engine's launch overhead counts."""
    for x in inputs[:3]:
        call(x)
    torch.cuda.synchronize()
    calls, times = max(len(inputs), CALLS_PER_GRAPH), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for x in itertools.islice(itertools.cycle(inputs), calls):
            call(x)
    for _ in range(5):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000 / calls)
    return statistics.median(times)


def _copy_microseconds(size):
    """The time to move so many bytes, half of them in each direction. `clone` in a graph reaches only 80% of this."""
    x = torch.empty(size // 8, device="cuda")
    return _device_microseconds(torch.neg, _outsizing_l2(x))


def _outsizing_l2(x):
    """Copies of the input. Taken in turn, none is still in L2."""
    return [x, *(x.clone() for _ in range(3 * torch.cuda.get_device_properties().L2_cache_size // x.nbytes))]


def _engine(layer, library, compiles=False, **extras):
    """In training it gives the input's gradient, with the result as the result's."""
    moves = library is graph_ops and layer.channels_last and len(layer.size) == 1  # torch has no such memory format
    call = layer.call(library, **extras, **{"channels_last": True} if moves else {})
    forward = (lambda x: call(x.mT).mT) if moves else torch.compile(call, dynamic=False) if compiles else call

    def train(x):
        y = forward(x := x.detach().requires_grad_())
        return torch.autograd.grad(y, x, y.detach())[0]

    return train if layer.trains else forward


def layer_times(place, layer):
    layer = place.fitted(layer)
    x, ours, eager = place.input_of(layer), _engine(layer, graph_ops, **place.extras), _engine(layer, F)
    _assert_close(ours(x), eager(x))
    shape, digest = "x".join(map(str, layer.shape)), digest_of(call_of_layer(layer))
    if not place.is_real:
        return [shape, *["-"] * 6, digest]
    torch.compiler.reset()
    engines = ours, _engine(layer, graph_ops, tune=True), eager, _engine(layer, F, compiles=True)
    if place.only_builds:
        with _tuning_nothing():
            return [engine(x).shape for engine in engines]
    times = [_device_microseconds(engine, _outsizing_l2(x)) for engine in engines]
    copy = _copy_microseconds(int(sum(map(needed_bytes, layer.problems()))))
    return [shape, *times, copy, 100 * copy / times[0], digest]


def _tuning_nothing():
    """Builds the candidates without timing them, since a winner that was chosen on a busy card would be cached."""

    def prepare(kernel, sizes, device):
        return CudaKernel(kernel.candidates()[0]).prepare(sizes, device)

    return mock.patch.object(TunedKernel, "prepare", prepare)


def image_times(place, image):
    """The result is checked at sampled outputs. CuPy is not captured in a graph, so each call is timed by events."""
    if not place.is_real:
        image = dataclasses.replace(
            image, shape=[min(size, 12000 if len(image.shape) == 1 else 70) for size in image.shape]
        )
    x = image.input()
    given = torch.from_numpy(x).to(place.device)
    ours = functools.partial(image.call(given), **place.extras)
    outputs = image.samples(x, ours().shape)
    error = 0.51 if x.dtype.kind == "u" and image.how == "mean" else 1e-5
    np.testing.assert_allclose(ours().cpu().numpy()[outputs], image.expected(x, outputs), 1e-5, error)
    shape, digest = "x".join(map(str, image.shape)), digest_of(image.call(x))
    if not place.is_real:
        return [shape, *["-"] * 4, digest]
    import cupy
    import cupyx.scipy.ndimage

    peer = image.by_ndimage(cupyx.scipy.ndimage, cupy.asarray, x)
    theirs = peer and functools.partial(peer, cupy.asarray(x))
    if place.only_builds:  # CuPy builds a kernel for the window, whatever the input's size
        return peer and peer(cupy.asarray(x[tuple(slice(64) for _ in x.shape)])).shape
    times = [_event_microseconds(call) if call else "-" for call in (ours, theirs)]
    copy = _copy_microseconds(x.nbytes + ours().nbytes)
    return [shape, *times, copy, 100 * copy / times[0], digest]


def _event_microseconds(call):
    """L2 is flushed before each call, which also keeps the device busy while the host launches."""
    flush, times = (
        torch.empty(4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda"),
        [],
    )
    for _ in range(7):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(4):
            flush.zero_()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000)
        if len(times) == 1 and times[0] > SLOW_CALL_MICROSECONDS:
            break
    return statistics.median(times)


def call_times(place, layer):
    """Microseconds for each of many calls in a row, with no graph: the slower of the host and the device."""
    x, row = place.input_of(layer := place.fitted(layer)), []
    for engine in (_engine(layer, graph_ops, **place.extras), _engine(layer, F)):
        for calls in (20, 1000) if place.is_real and not place.only_builds else (1,):
            start = time.perf_counter()
            for _ in range(calls):
                engine(x)
            torch.get_device_module(place.device).synchronize()
        row.append((time.perf_counter() - start) / calls * 1e6 if place.is_real else "not timed")
    return row
