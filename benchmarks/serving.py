"""A server's view: how long the slowest call takes while new image sizes arrive, from a cold cache."""

import io
import os
import tempfile
import time
import warnings

import numpy as np
import onnx
import torch
from networks import THREADS, random_network
from tabulate import tabulate

import graph_ops
from graph_ops.testing.peers import onnxruntime_runner

SIZES, CALLS = range(160, 280, 4), 40


def delays(run):
    """For each size, the milliseconds by which its slowest call exceeds its median."""
    run({"x": np.zeros((1, 3, 64, 64), np.float32)})
    for size in SIZES:
        inputs, times = {"x": np.ones((1, 3, size, size + 7), np.float32)}, []
        for _ in range(CALLS):
            start = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - start)
        yield (max(times) - np.median(times)) * 1e3


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (network, x), file = random_network("squeezenet1_0"), io.BytesIO()
    torch.onnx.export(network, (x,), file, input_names=["x"], dynamic_axes={"x": {2: "H", 3: "W"}}, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    with tempfile.TemporaryDirectory() as os.environ["GRAPH_OPS_CACHE"]:
        engines = {
            "ONNX Runtime": onnxruntime_runner(model, THREADS),
            "compile_onnx": graph_ops.compile_onnx(model, "cpu", THREADS).run,
        }
        rows = [[name, *np.percentile(list(delays(run)), [50, 100])] for name, run in engines.items()]
        print(tabulate(rows, ["engine", "typical worst delay (ms)", "worst"], "github", floatfmt=".1f"))
        graph_ops.compiler.background.stop()
