"""How cost grows with the window, the input and the number of sizes; and the fixed costs. Two threads."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from cuda_layers import benchmark_layers
from tabulate import tabulate
from torch.nn import functional

import graph_ops
from graph_ops.bench.suites import copy_of
from graph_ops.bench.timing import ROUNDS, settle, time_interleaved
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


def side(elements):
    return round(elements**0.5)


# Each makes an input of so many bytes, and pools it into a result as large.
GROWING = {
    "3x3 max": (lambda n: random(1, 3, *[side(n / 12)] * 2), lambda x: graph_ops.max_pool2d(x, 3, 1, 1)),
    "31x31 average": (lambda n: random(1, 3, *[side(n / 12)] * 2), lambda x: graph_ops.avg_pool2d(x, 31, 1, 15)),
    "15x15 erosion of RGB bytes": (
        lambda n: np.random.default_rng(0).integers(0, 256, (*[side(n / 3)] * 2, 3), np.uint8),
        lambda x: graph_ops.rolling(x, "min", (15, 15, 1)),
    ),
    "moving mean of 1000": (lambda n: random(n // 8).astype(np.float64), lambda x: graph_ops.rolling(x, "mean", 1000)),
}


def growth(name, megabytes):
    make, pool = GROWING[name]
    arrays = [make(times * megabytes << 20) for times in (1, 10)]
    calls = [call for x in arrays for call in (partial(pool, x), copy_of(2 * x.nbytes, THREADS))]
    for call in calls[::2]:
        settle(call)
    small, small_copy, large, large_copy = time_interleaved(dict(enumerate(calls)), 3 * ROUNDS).values()
    return name, megabytes, small / small_copy, large / large_copy, large / small, large_copy / small_copy


def memory():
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
    with tempfile.TemporaryDirectory() as cold, mock.patch.dict(os.environ, GRAPH_OPS_CACHE=cold):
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
    rows = [row for measure in (windows, memory, tiny_call, many_sizes, start_up) for row in measure()]
    print(tabulate(rows, ["measure", "result"], "github"))
    rows = [growth(name, megabytes) for megabytes in (12, 48) for name in GROWING]
    headers = ["pool", "input (MiB)", "time over the copy's", "at ten times", "our growth", "the copy's growth"]
    print("", tabulate(rows, headers, "github", floatfmt=["", "", ".2f", ".2f", ".1f", ".1f"]), sep="\n")
