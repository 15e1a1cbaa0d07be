"""`make gpu-check`: the operator suite on the GPU and under compute-sanitizer, then timings.

--simulate rehearses the same steps on the simulator, with small inputs and no timings.
"""

import argparse
import dataclasses
import itertools
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

import graph_ops
from graph_ops import compiler
from graph_ops.bench.workloads import workloads
from graph_ops.runtime import gpu

ROOT = Path(__file__).parents[1]
SUITE = [
    "tests/functional",
    "tests/fusion",
    "tests/onnx_frontend/test_conformance.py",
    "tests/pytorch/test_functions.py",
    "tests/runtime/test_gpu.py",
]
SANITISED = ["tests/schedules/test_cuda.py", "tests/functional/test_indexed.py"]
CALLS_PER_GRAPH = 8


def run_tests(paths, keywords, target, prefix=(), workers="auto"):
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-n", workers, "-k", keywords, *paths]
    return (
        "passed"
        if subprocess.run(command, cwd=ROOT, env=os.environ | {"GRAPH_OPS_TEST_TARGETS": target}).returncode == 0
        else "FAILED"
    )


def device_seconds(call, inputs):
    """By device events around a captured graph, so that no engine's launch overhead counts."""
    for x in inputs[:3]:
        call(x)
    torch.cuda.synchronize()
    graph, calls = torch.cuda.CUDAGraph(), max(len(inputs), CALLS_PER_GRAPH)
    with torch.cuda.graph(graph):
        for x in itertools.islice(itertools.cycle(inputs), calls):
            call(x)
    seconds = []
    for _ in range(5):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        seconds.append(start.elapsed_time(stop) / 1000 / calls)
    return statistics.median(seconds)


def fitted(workload, budget):
    """With fewer planes, if the input is over the budget in bytes."""
    plane_bytes = math.prod(workload.shape[2:]) * getattr(torch, workload.dtype).itemsize
    planes = max(budget // plane_bytes, 1)
    return (
        workload
        if planes >= math.prod(workload.shape[:2])
        else dataclasses.replace(workload, shape=[1, planes, *workload.shape[2:]])
    )


def measure(workload, simulate):
    device = "cpu" if simulate else "cuda"
    workload = fitted(workload, 1 << 16 if simulate else torch.cuda.mem_get_info()[1] // 12)
    x = torch.randn(workload.shape, dtype=getattr(torch, workload.dtype), device=device)
    eager = workload.call(torch.nn.functional)
    ours = workload.call(graph_ops, **({"target": "cuda-sim"} if simulate else {"tune": True}))
    y = ours(x)
    torch.testing.assert_close(y, eager(x))
    row = [
        workload.name,
        ", ".join(compiler.generate(workload.problem().spec, "cuda", "sm_90")[1]["rules"]),
        "x".join(map(str, x.shape)),
    ]
    if simulate:
        return row
    copies = -(-3 * torch.cuda.get_device_properties().L2_cache_size // x.nbytes)  # in turn, they outsize L2
    inputs, moved = [x, *(x.clone() for _ in range(copies - 1))], x.nbytes + y.nbytes
    torch.compiler.reset()
    engines = (ours, eager, torch.compile(eager, dynamic=False), torch.clone)
    mine, plain, compiled, copy = (device_seconds(engine, inputs) * 1e6 for engine in engines)
    copy *= moved / (2 * x.nbytes)
    return [*row, mine, plain, compiled, copy, 100 * copy / mine]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", default="", help="the workloads whose names hold this")
    parser.add_argument("--tests", default="cuda or real_gpu", help="pytest's -k for the suite")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.md"))
    arguments = parser.parse_args()
    if not arguments.simulate and not (gpu.is_usable() and torch.cuda.is_available()):
        parser.exit(1, "no usable GPU; --simulate rehearses the steps without one\n")
    target = "cuda-sim" if arguments.simulate else "cuda"
    outcomes = {
        "operator suite": run_tests(
            SUITE[:1] if arguments.simulate else SUITE,
            arguments.tests,
            target,
            workers="0" if arguments.simulate else "auto",
        )
    }
    if arguments.simulate or not shutil.which("compute-sanitizer"):
        outcomes["compute-sanitizer"] = "not run (it needs a GPU and the CUDA toolkit)"
    else:
        for tool in ("memcheck", "racecheck"):
            prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            outcomes[tool] = run_tests(SANITISED, "run_time_sizes or last_of_equal", target, prefix, "0")
    rows = [
        measure(w, arguments.simulate)
        for w in tqdm([w for w in workloads("gpu", "cnn", "wide") if arguments.only in w.name])
    ]
    headers = ["workload", "rule", "input", "graph_ops (us)", "eager", "torch.compile", "copy", "% of copy"]
    title = (
        "The simulator: results were checked, and nothing was timed"
        if arguments.simulate
        else torch.cuda.get_device_name()
    )
    report = "\n".join(
        [
            title,
            "",
            *(f"- {name}: {outcome}" for name, outcome in outcomes.items()),
            "",
            tabulate(rows, headers[: len(rows[0])] if rows else (), "github", floatfmt=".1f"),
            "",
        ]
    )
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(report)
    print(report)
    return "FAILED" in outcomes.values()


if __name__ == "__main__":
    sys.exit(main())
