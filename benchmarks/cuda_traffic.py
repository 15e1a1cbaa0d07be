"""Counts each workload's memory traffic in the simulator, and its registers on four architectures.

These are counts, not timings. The batch is cut to about a million elements.
"""

import argparse
import math
import re

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from graph_ops import compiler
from graph_ops.bench.workloads import workloads
from graph_ops.runtime.cuda import compile_cubin
from graph_ops.runtime.simulator import SimulatedKernel
from graph_ops.testing import reference

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100")
SECTOR = 32


def needed_sectors(workload, x):
    """The input sectors that the result depends on."""
    needed = np.ones(x.shape, bool)
    for number, axis in enumerate(reference.node_axes(workload.op, workload.attrs, x.shape[2:]), 2):
        read = np.zeros(x.shape[number], bool)
        read[[position for taps in axis.positions for position in taps]] = True
        needed &= read.reshape(-1, *[1] * (x.ndim - number - 1))
    return int(np.logical_or.reduceat(needed.ravel(), range(0, x.size, SECTOR // x.itemsize)).sum())


def measure(workload, rule=None, elements=1 << 20):
    """The rule; sectors read over sectors needed; the useful share of stored sectors; bank passes over the ideal."""
    planes = min(math.prod(workload.shape[:2]), -(-elements // math.prod(workload.shape[2:])))
    x = np.ones((1, planes, *workload.shape[2:]), workload.dtype)
    problem = workload.problem(x.shape)
    kernel = SimulatedKernel(SimulatedKernel.build(problem.spec, "sm_90", rule))
    counts = kernel.traffic([x], [np.empty(problem.output_shapes[0], x.dtype)], problem.counts)
    banks = counts.shared_cost / counts.shared_ideal if counts.shared_ideal else None
    stored = counts.bytes_stored / SECTOR / counts.sectors_stored
    return ", ".join(kernel.rules), counts.sectors_read / needed_sectors(workload, x), stored, banks


def resources(workload):
    """The most registers, and the most bytes of stack or spills, on any architecture."""
    logs = "".join(
        compile_cubin(compiler.generate(workload.problem().spec, "cuda", arch)[0], arch)[1] for arch in ARCHITECTURES
    )
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", logs)
    return max(map(int, re.findall(r"Used (\d+) registers", logs))), max(map(int, local))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the workloads whose names hold this")
    only = parser.parse_args().only
    rows = [
        [workload.name, *measure(workload), *resources(workload), *measure(workload, "general")[1:3]]
        for workload in tqdm([w for w in workloads("cnn", "wide", "gpu") if only in w.name], leave=False)
    ]
    headers = ["workload", "rule", "reads", "stores", "banks", "registers", "local bytes", "general: reads", "stores"]
    print(tabulate(rows, headers, "github", floatfmt=".2f", missingval="-"))


if __name__ == "__main__":
    main()
