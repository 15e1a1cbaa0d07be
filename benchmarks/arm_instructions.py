"""Counts the instructions that each workload executes on Arm and with AVX2, under QEMU. These are not timings."""

import argparse
import os
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import emulation
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

import graph_ops
from graph_ops import compiler
from graph_ops.bench.workloads import filter_workloads, image_workloads, workloads
from graph_ops.runtime import kernels, plan

GROUPS = ("cnn", "image", "shapes")
_INSTRUCTION = re.compile(rb"0x([0-9a-f]+):  (?:[0-9a-f]{2,8} )+ *([.a-z].*)")
# A whole register, or a load of 8 bytes. One lane of a register does not count.
_IS_VECTOR = {
    "neon": re.compile(r"\bq\d|\bv\d+\.\d+[bhsd]|^(ld|st)\w+ +d\d"),
    "avx2": re.compile(r"^(?!\w+s[sd]\w? |vp(ins|ext)r).*%[xy]mm"),
}


def launches_of(call):
    """The spec, the tensors and the integers of each launch."""
    launches, specs, usual, kernel_for = [], {}, plan.Plan._launch_until_final, kernels.kernel_for

    def noted_kernel(spec, target):
        specs[kernel := kernel_for(spec, target)] = spec
        return kernel

    def noted_launch(self, addresses, openmp_threads):
        kernel, integers = self.next_call()
        launches.append((specs[kernel], [*map(np.copy, emulation.tensors_of(self, addresses))], integers))
        return usual(self, addresses, openmp_threads)

    graph_ops.memo.forget()
    with (
        mock.patch.object(kernels, "kernel_for", noted_kernel),
        mock.patch.object(plan.Plan, "_launch_until_final", noted_launch),
    ):
        call()
    return launches


def _read_log(path):
    """How often each instruction ran. QEMU lists a block when it translates it, and names it each time that it runs."""
    blocks, runs, block = {}, Counter(), None
    with open(path, "rb") as log:
        for line in log:
            if line.startswith(b"Trace"):
                runs[line] += 1
            elif line.startswith(b"IN:"):
                block = None
            elif match := _INSTRUCTION.match(line):
                if block is None:
                    block = blocks[int(match[1], 16)] = []
                block.append((int(match[1], 16), match[2].decode()))
    executed = Counter()
    for line, times in runs.items():
        executed.update(dict.fromkeys(blocks[int(line.split(b"/")[1], 16)], times))
    return executed


def executed(variant, spec, arrays, integers):
    """A count for each address and instruction, less those of a run with no steps."""
    source, details = compiler.generate(spec, "cpu", variant)
    binary, counts = emulation.built(source, variant, "-shared"), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as reader:
        os.mkfifo(log := f"{folder}/log")
        for given in (details, details | {"rules": []}):
            reading, options = reader.submit(_read_log, log), ["-d", "in_asm,exec,nochain", "-D", log]
            if outcome := emulation.run(binary, given, variant, arrays, integers, options=options)[0]:
                raise SystemExit(f"the kernel ended with {outcome}")
            counts.append(reading.result())
    return counts[0] - counts[1]


def calls(groups):
    for each in workloads(*groups):
        yield each.name, partial(lambda each: each.call(graph_ops)(*each.inputs()), each)
    for each in (*image_workloads(*groups), *filter_workloads(*groups)):
        yield each.name, partial(lambda each: each.call(each.input())(), each)


def row(name, call, shows_loops):
    launches, totals, shares = launches_of(call), [], []
    outputs = sum(arrays[-1].size for _, arrays, _ in launches)
    for variant, is_vector in _IS_VECTOR.items():
        counts = sum((executed(variant, *launch) for launch in launches), Counter())
        totals.append(counts.total() / outputs)
        shares.append(100 * sum(n for (_, text), n in counts.items() if is_vector.search(text)) / counts.total())
        for (address, text), times in sorted(counts.items()) if shows_loops else ():
            if times > max(counts.values()) / 8:
                print(f"{variant} {address:x} {times:9} {text}")
    return [name, *totals, totals[0] / totals[1], *shares]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--group", action="append")
    parser.add_argument("--loops", action="store_true", help="print the instructions that run most often")
    arguments = parser.parse_args()
    chosen = [each for each in calls(arguments.group or GROUPS) if not arguments.names or each[0] in arguments.names]
    rows = [row(*each, arguments.loops) for each in tqdm(chosen, leave=False, disable=None)]
    headers = ["workload", "NEON, for each output", "AVX2", "ratio", "vector share, NEON (%)", "AVX2 (%)"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
