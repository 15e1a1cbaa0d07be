"""Times huge stride-1 windows against a window of 9 on the same input, and how long each takes to build.

Also times hidet's own max_pool2d task against the built-in operator.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import hidet
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

import graph_ops
from graph_ops.bench.timing import time_interleaved

CASES = [
    ((1, 1, 256, 256, 256), (31, 121)),
    ((1, 1, 3000, 3000), (101, 1501, 2999)),
    ((1, 1, 4_000_000), (1001, 8001, 1_000_000)),
]
KINDS = {
    "max": lambda rank: getattr(graph_ops, f"max_pool{rank}d"),
    "average": lambda rank: partial(getattr(graph_ops, f"avg_pool{rank}d"), count_include_pad=False),
    "max with indices": lambda rank: partial(getattr(graph_ops, f"max_pool{rank}d"), return_indices=True),
}


def first_call_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def windows(kind, shape, kernels, rounds):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    calls = {kernel: partial(KINDS[kind](len(shape) - 2), x, kernel, 1, "same") for kernel in (9, *kernels)}
    first = {kernel: first_call_seconds(call) for kernel, call in calls.items()}
    seconds = time_interleaved(calls, rounds)
    ratios = ", ".join(f"{kernel}: {seconds[kernel] / seconds[9]:.1f}" for kernel in kernels)
    return kind, "x".join(map(str, shape[2:])), seconds[9] * 1e3, ratios, max(first[k] - seconds[k] for k in calls)


def hidets_task(shape, rounds):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    task = graph_ops.compile_task(hidet.ops.max_pool2d(hidet.symbol(shape), 3, 2, 1).op.task, "cpu")
    seconds = time_interleaved({"task": partial(task, x), "ours": partial(graph_ops.max_pool2d, x, 3, 2, 1)}, rounds)
    return "x".join(map(str, shape)), seconds["task"] * 1e6, seconds["ours"] * 1e6, seconds["task"] / seconds["ours"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["GRAPH_OPS_CACHE"] = cold_cache
        rows = [hidets_task(shape, 8 * rounds) for shape in ((1, 64, 112, 112), (16, 64, 112, 112))]
        print(tabulate(rows, ["input", "hidet's task (us)", "built-in (us)", "ratio"], "github", floatfmt=".2f"), "\n")
        cases = [(kind, *case) for kind in KINDS for case in CASES]
        rows = [windows(*case, rounds) for case in tqdm(cases, leave=False)]
    print(
        tabulate(
            rows,
            ["pool", "input", "kernel 9 (ms)", "kernel: multiple of that", "slowest build (s)"],
            "github",
            floatfmt=".1f",
        )
    )


if __name__ == "__main__":
    main()
