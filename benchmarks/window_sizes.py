"""Times a sweep over 100 window sizes from a cold cache, and run-time sizes against sizes that are compiled in."""

import os
import tempfile
import time
from functools import partial

import numpy as np
from tabulate import tabulate

import graph_ops
from graph_ops import memo
from graph_ops.bench.timing import time_interleaved

SERIES, FRAME = (2_000_000,), (1080, 1920)
CASES = [
    ("mean", SERIES, "float64"),
    ("max", SERIES, "float32"),
    ("mean", FRAME, "float32"),
    ("mean", FRAME, "uint8"),
    ("max", FRAME, "uint8"),
]
COMPARED = (7, 21, 100)


def row(how, shape, dtype):
    x = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    call = partial(graph_ops.rolling, x, how)
    with tempfile.TemporaryDirectory() as os.environ["GRAPH_OPS_CACHE"]:
        memo.forget()
        start = time.perf_counter()
        for size in range(2, 102):
            call(size)
        sweep = time.perf_counter() - start
        calls = {size: partial(call, size) for size in COMPARED}
        at_run_time = time_interleaved(calls, 2)
        memo.forget()  # these are now the statistic's first sizes
        for each in calls.values():
            each()
        compiled_in = time_interleaved(calls, 2)
    return [how, "x".join(map(str, shape)), dtype, sweep, *(at_run_time[size] / compiled_in[size] for size in COMPARED)]


if __name__ == "__main__":
    os.environ["GRAPH_OPS_SPECIALISE"] = "0"
    headers = ["statistic", "input", "type", "100 sizes (s)", *(f"size {size}" for size in COMPARED)]
    print(tabulate([row(*case) for case in CASES], headers, "github", ".1f"))
