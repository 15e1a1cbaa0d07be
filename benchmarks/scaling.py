"""How cost grows with the window, the input and the number of sizes; and the fixed costs. Two threads."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from cuda_layers import benchmark_layers
from tabulate import tabulate
from torch.nn import functional

import graph_ops
from graph_ops.bench.suites import copy_of
from graph_ops.bench.timing import settle, time_interleaved
from graph_ops.runtime import cpu
from graph_ops.testing.models import node_model

THREADS = 2
MEMORY_PROBE = """import graph_ops, numpy, re
def status(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
x = numpy.ones((1, 3, 3238, 3238), "float32")
before = status("VmRSS")
y = graph_ops.avg_pool2d(x, 99, 1, 49)
print(status("VmHWM") - before - y.nbytes)"""


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def timed(**calls):
    for call in calls.values():
        settle(call)
    return time_interleaved(calls)


def elapsed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def windows():
    x = random(1, 3, 1024, 1024)
    for pool in (graph_ops.max_pool2d, graph_ops.avg_pool2d):
        seconds = timed(small=partial(pool, x, 9, 1, 4), large=partial(pool, x, 99, 1, 49))
        yield f"{pool.__name__} on 1x3x1024x1024: 99x99 over 9x9", f"{seconds['large'] / seconds['small']:.2f}x"


def inputs():
    """Each result is as large as its input, so the copy's is as fresh."""
    images = random(1, 3, 1024, 1024), random(1, 3, 3238, 3238)
    photographs = [(abs(random(n, n, 3)) * 50).astype(np.uint8) for n in (2048, 6476)]
    series = [random(n).astype(np.float64) for n in (1_500_000, 15_000_000)]
    pools = {
        "3x3 max": (images, lambda x: graph_ops.max_pool2d(x, 3, 1, 1)),
        "31x31 average": (images, lambda x: graph_ops.avg_pool2d(x, 31, 1, 15)),
        "15x15 erosion of RGB bytes": (photographs, lambda x: graph_ops.rolling(x, "min", (15, 15, 1))),
        "moving mean of 1000": (series, lambda x: graph_ops.rolling(x, "mean", 1000)),
    }
    for name, (arrays, pool) in pools.items():
        calls = [call for x in arrays for call in (partial(pool, x), copy_of(2 * x.nbytes, THREADS))]
        small, small_copy, large, large_copy = timed(**dict(zip("abcd", calls, strict=True))).values()
        yield (
            f"From 12 MB to ten times that: {name}",
            f"{large / small:.1f}x (the copy: {large_copy / small_copy:.1f}x)",
        )
    python("-c", MEMORY_PROBE)  # compiles
    yield (
        "Memory beyond input and output, 99x99 average of 126 MB, both threads",
        f"{int(python('-c', MEMORY_PROBE)) / 2**20:.1f} MB",
    )


def tiny_call():
    x = random(1, 1, 4, 4)
    seconds = timed(
        ours=partial(graph_ops.max_pool2d, x, 2), torch=partial(functional.max_pool2d, torch.from_numpy(x), 2)
    )
    yield "A warm call on a 1x1x4x4 array", f"{seconds['ours'] * 1e6:.1f} us (PyTorch: {seconds['torch'] * 1e6:.1f})"


def many_sizes():
    for size in (50, 51):  # builds the two kernels
        graph_ops.max_pool2d(random(1, 3, size, size), 3, 2, 1)
    images = [random(1, 3, 200 + number, 500 - number) for number in range(200)]
    ours = elapsed(lambda: [graph_ops.max_pool2d(x, 3, 2, 1).shape for x in images])
    theirs = elapsed(lambda: [functional.max_pool2d(torch.from_numpy(x), 3, 2, 1).shape for x in images])
    yield "200 new sizes near 1x3x300x400, 3x3 max, stride 2", f"{ours * 1e3:.0f} ms (PyTorch: {theirs * 1e3:.0f})"


def start_up():
    builds = [
        elapsed(partial(cpu.CpuKernel.build, layer.problems()[0].spec, cpu.host_variant()))
        for layer in benchmark_layers()
        if layer.group in ("cnn", "wide") and not layer.channels_last
    ]
    yield (
        "Compiling a `cnn` or `wide` kernel, hidet already imported",
        f"{statistics.median(builds):.2f} s (slowest: {max(builds[1:]):.2f})",
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        model = node_model("MaxPool", {"kernel_shape": [2, 2]}, [random(1, 1, 8, 8)])
        model.graph.node.append(onnx.helper.make_node("Sin", ["y0"], ["z"]))
        model.graph.output[0].name = "z"
        onnx.save(model, path)
        commands = (["-m", "graph_ops", "run", path], ["-c", "import onnx, onnxruntime"])
        ours, imports = (
            statistics.median(elapsed(partial(python, *command)) for _ in range(7)) for command in commands
        )
    yield "A new process running a cached model", f"{ours:.2f} s (importing onnx and ONNX Runtime: {imports:.2f})"


if __name__ == "__main__":
    os.environ["GRAPH_OPS_THREADS"] = str(THREADS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    torch.set_num_threads(THREADS)
    rows = [row for measure in (windows, inputs, tiny_call, many_sizes, start_up) for row in measure()]
    print(tabulate(rows, ["measure", "result"], "github"))
