"""Models each layer's time on an H100, from counts taken in its real machine code. Nothing here is a timing.

Ends with status 1 if a layer misses an aim. docs/gpu-performance.md explains the columns.
"""

import argparse
import math
import re
import sys
from dataclasses import dataclass

import numpy as np
from cuda_images import images, ranks
from cuda_layers import benchmark_layers, network_layers
from graph_ops._schedules.cuda import cost
from machine_code import disassemble, step_through
from tabulate import tabulate
from tqdm import tqdm

from graph_ops import compiler
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.specs import PoolSpec, erase_sizes
from graph_ops.runtime.cuda.grids import grids_of
from graph_ops.runtime.cuda.nvrtc import compile_cubin

ARCHITECTURE = "sm_90"
CARD = cost.model_of(ARCHITECTURE)
LANES_PER_MICROSECOND = CARD.multiprocessors * 4 * cost.WARP * CARD.megahertz
SAMPLED_BLOCKS = 24
BETWEEN_LAUNCHES = 1.0  # microseconds
# The data decides how long these variants' loops run, so they get no time here. `kernel_counts.py` gives them data.
DATA_DEPENDENT = "ranked tile|histograms|a group of threads"


def needed_bytes(problem):
    """The sectors of the inputs that the results depend on, and the results."""
    inputs, outputs = (
        sum(math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in zip(*tensors, strict=True))
        for tensors in ((problem.input_shapes, problem.input_dtypes), (problem.output_shapes, problem.output_dtypes))
    )
    axes = problem.spec.branch.axes if isinstance(problem.spec, PoolSpec) else ()
    pitch = numpy_dtype(problem.input_dtypes[0]).itemsize
    for axis in reversed(axes if any(axis.stride > 1 or axis.step > 1 for axis in axes) else ()):
        read = np.zeros(axis.size, bool)
        for first, taps in map(axis.reach, range(axis.out)):
            read[first : first + taps * axis.step : axis.step] = True
        inputs *= np.logical_or.reduceat(read, range(0, axis.size, max(cost.SECTOR_BYTES // pitch, 1))).mean()
        pitch *= axis.size
    return inputs + outputs


@dataclass
class Modelled:
    """One problem. `launches` holds each one's label, blocks and average block."""

    launches: list
    outputs: int
    local_bytes: int  # of stack or spills, in any variant
    memory: float
    issue: float | None
    whole: float | None

    def misses(self):
        aims = {
            "issue": self.issue <= max(0.6 * self.memory, 2),
            "whole": self.whole <= 1.25 * self.memory + 4,
            "blocks": self.outputs < 100_000 or self.launches[0][1] >= CARD.multiprocessors,
            "spills": self.local_bytes == 0,
        }
        return [name for name, is_met in aims.items() if not is_met]


def local_bytes(log):
    return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)))


def average_block(kernel, report, arguments, blocks, threads, dynamic_bytes=0):
    sample = np.random.default_rng(0).choice(blocks, min(blocks, SAMPLED_BLOCKS), replace=False)
    counts, shared = step_through(kernel, arguments, sample, threads), re.search(r"(\d+) bytes smem", report)
    totals = counts.instructions, counts.passes, (counts.sectors_read + counts.sectors_stored) * cost.SECTOR_BYTES
    resources = threads, int(report.split()[0]), int(shared[1]) if shared else dynamic_bytes
    return cost.Block(*resources, *(total / len(sample) for total in totals), counts.dependent_loads)


def model(problem, any_size=False, rule=None, candidate=0):
    spec, sizes = erase_sizes(problem.spec) if any_size else (problem.spec, ())
    source, details = compiler.generate(spec, "cuda", ARCHITECTURE, rule, candidate)
    (cubin, log), sizes = compile_cubin(source, ARCHITECTURE), problem.counts + sizes
    kernels, reports = disassemble(cubin), dict(re.findall(r"(?s)entry function '(\w+)'.*?Used ([^\n]*)", log))
    (grids, workspaces), needed = grids_of(details, sizes), needed_bytes(problem)
    known = math.prod(problem.output_shapes[0]), local_bytes(log), needed / CARD.memory_bandwidth
    if any(re.match(DATA_DEPENDENT, label) for label in details["labels"]):
        return Modelled([], *known, None, None)
    buffers = len(problem.input_shapes) + len(problem.output_shapes) + len(workspaces) + bool(details["checks"])
    addresses, launches = [(number + 1) << 36 for number in range(buffers)], []
    for number, blocks, threads, integers, shared in grids:
        block = average_block(
            kernels[name := f"pool_{number}"], reports[name], [*addresses, *integers], blocks, threads, shared
        )
        launches.append((details["labels"][number], blocks, block))
    # A workspace is written and read back. Launches share those bytes in proportion to what they move.
    moved = np.array([blocks * block.cache_bytes for _, blocks, block in launches])
    shares = moved / moved.sum() * (needed + 2 * sum(workspaces))
    times = [cost.times(CARD, block, blocks, share) for (_, blocks, block), share in zip(launches, shares, strict=True)]
    whole = sum(each.whole for each in times) + BETWEEN_LAUNCHES * (len(times) - 1)
    return Modelled(launches, *known, sum(each.issue for each in times), whole)


def rows_of(layer, any_size, verbose):
    for name, problem in zip((layer.name, layer.name.replace("training", "gradient")), layer.problems(), strict=False):
        found = model(problem, any_size)
        label, blocks, block = found.launches[0]
        instructions = sum(n * each.instructions for _, n, each in found.launches) * cost.WARP / found.outputs
        row = [name, blocks, f"{block.occupancy(CARD):.0%}", round(instructions), block.dependent_loads]
        row += [found.memory, found.issue, found.whole, ", ".join(found.misses())]
        caches = cost.times(CARD, block, blocks, 0)
        yield row + [caches.l1, caches.l2, block.registers, label] * verbose


def image_row(image, verbose):
    found = model(*image.problems())
    if found.whole is None:
        return [image.name, None, found.memory, *[None] * 4, "spills" * bool(found.local_bytes)]
    arithmetic = image.least_instructions() * found.outputs / LANES_PER_MICROSECOND
    instructions = sum(n * each.instructions for _, n, each in found.launches) * cost.WARP / found.outputs
    ratio = found.whole / max(found.memory, arithmetic)
    misses = ", ".join(["whole"] * bool(ratio > 2 and image.group == "images") + ["spills"] * bool(found.local_bytes))
    row = [image.name, round(instructions), found.memory, arithmetic, found.issue, found.whole, ratio, misses]
    details = (f"{label}: {n} blocks, {block}, {cost.times(CARD, block, n, 0)}" for label, n, block in found.launches)
    return row + ["\n".join(details)] * verbose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the layers whose names match this regular expression")
    parser.add_argument("--networks", action="store_true", help="layers that are not among the benchmark's")
    parser.add_argument("--images", action="store_true", help="calls of `rolling` on frames and volumes")
    parser.add_argument("--ranks", action="store_true", help="medians, quantiles and modes")
    parser.add_argument("--any-size", action="store_true", help="the kernels that take their sizes at run time")
    parser.add_argument("--verbose", action="store_true", help="add the caches' times, registers and the variant")
    given = parser.parse_args()
    if given.images or given.ranks:
        calls = images() if given.images else ranks()
        rows = [image_row(each, given.verbose) for each in calls if re.search(given.only, each.name)]
        headers = ["call", "instructions", "memory", "arithmetic", "issue", "whole", "ratio", "misses"]
        print(tabulate(rows, headers + ["launches"] * given.verbose, "github", floatfmt=".1f", missingval="-"))
        return any(row[len(headers) - 1] for row in rows)
    layers = [
        each for each in (network_layers if given.networks else benchmark_layers)() if re.search(given.only, each.name)
    ]
    rows = [
        row
        for layer in tqdm(layers, leave=False, disable=None)
        for row in rows_of(layer, given.any_size, given.verbose)
    ]
    headers = ["layer", "blocks", "occupancy", "instructions", "loads", "memory", "issue", "whole", "misses"]
    print(tabulate(rows, headers + ["L1", "L2", "registers", "variant"] * given.verbose, "github", floatfmt=".1f"))
    return any(row[len(headers) - 1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
