"""Counts what the kernels of the timed filters do, by stepping through their machine code on noise. It needs no GPU.

`filters` sets them beside the kernels in `timings/h100-studies.csv`, which were written directly in CUDA. `drawn` sets
their modelled time beside the time that was measured for the kernels before them. `fit` fits the cost model to the
timings. Nothing here is a timing of today's kernels.
"""

import argparse
import concurrent.futures
import dataclasses
import math
import multiprocessing
import re
import time

import numpy as np
from gpu_timings import ARCHITECTURE, plans_of, rows_of, todays_digest
from graph_ops._schedules.cuda import cost
from machine_code import Counts, disassemble, step_through, tables_of
from scipy.optimize import least_squares
from tabulate import tabulate
from timed_calls import filter_call
from tqdm import tqdm

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.runtime.cuda.grids import grids_of
from graph_ops.runtime.cuda.nvrtc import compile_cubin

CARD = cost.model_of(ARCHITECTURE)
_SAMPLED_THREADS = 1024
_NOISE_LENGTH = 1_000_003  # a prime, so that no two rows of a window repeat each other
_SLOW = 20  # times a copy


def noise(dtype):
    values = np.random.default_rng(0).random(_NOISE_LENGTH)
    scale = 1 if "float" in dtype else min(np.iinfo(dtype).max, 60000)
    return (values * scale).astype(numpy_dtype(dtype)).view(np.uint8)


@dataclasses.dataclass
class Launch:
    blocks: int
    block: cost.Block
    counts: Counts  # of the average block
    local_bytes: int

    def total(self, name):
        """Summed over the threads."""
        return self.blocks * getattr(self.counts, name) * cost.WARP


def counted(cubin, log, name, arguments, sample, blocks, threads, dynamic_bytes, contents):
    counts = step_through(disassemble(cubin)[name], arguments, sample, threads, contents | tables_of(cubin))
    counts = Counts(**{k: v if k == "dependent_loads" else v / len(sample) for k, v in vars(counts).items()})
    report = re.search(rf"(?s)entry function '{name}'.*?Used [^\n]*", log)[0]
    registers, shared, local = (
        max(map(int, re.findall(rf"(\d+) {what}", report)), default=0)
        for what in ("registers", "bytes smem", "bytes (?:stack frame|spill)")
    )
    slots = counts.instructions + counts.float64_instructions * (CARD.float64_slots - 1)
    moved = (counts.sectors_read + counts.sectors_stored) * cost.SECTOR_BYTES
    block = cost.Block(
        threads,
        registers,
        shared + dynamic_bytes,
        slots,
        counts.passes,
        moved,
        counts.dependent_loads,
        counts.half_rate_instructions,
    )
    return Launch(blocks, block, counts, local)


def sample_of(blocks, threads, sampled_threads=_SAMPLED_THREADS):
    return np.random.default_rng(0).choice(blocks, min(blocks, max(sampled_threads // threads, 3)), replace=False)


@dataclasses.dataclass
class Call:
    launches: list
    outputs: int
    memory_bytes: int
    rules: list
    label: str = ""
    build_seconds: float = 0

    def per_output(self):
        names = "instructions", "shared_accesses", "global_accesses"
        return [sum(launch.total(name) for launch in self.launches) / self.outputs for name in names]

    @property
    def main(self):
        return max(self.launches, key=lambda launch: launch.total("instructions"))

    def modelled(self, fit=cost.Fit()):  # noqa: B008
        moved = np.array([launch.blocks * launch.block.cache_bytes for launch in self.launches])
        shares = zip(self.launches, moved / moved.sum() * self.memory_bytes, strict=True)
        return sum(cost.fitted_time(CARD, launch.block, launch.blocks, share, fit) for launch, share in shares)


def counts_of(call, known=lambda workspaces: {}, sampled_threads=_SAMPLED_THREADS):
    """`known` gives the tensors whose values steer a kernel, by number. It takes the sizes of the workspaces."""
    ((problem, kernel, sizes),) = plans_of(
        filter_call(call) if isinstance(call, str) else call, lambda plan: (plan.problem, *plan.next_call())
    )
    start = time.process_time()
    (cubin, log), seconds = compile_cubin(kernel._source, ARCHITECTURE), time.process_time() - start
    grids, workspaces = grids_of(kernel.details, sizes)
    shapes, dtypes = problem.input_shapes + problem.output_shapes, problem.input_dtypes + problem.output_dtypes
    addresses = [(n + 1) << 36 for n in range(len(shapes) + len(workspaces) + bool(kernel.details["checks"]))]
    contents = {at: np.roll(noise(dtype), at >> 30) for at, dtype in zip(addresses, problem.input_dtypes, strict=False)}
    contents |= dict.fromkeys(addresses[len(problem.input_dtypes) :], np.int16([-1]))  # these are unknown
    contents |= {addresses[number]: array.view(np.uint8) for number, array in known(workspaces).items()}
    launches = [
        counted(
            cubin,
            log,
            f"pool_{n}",
            [*addresses, *integers],
            sample_of(blocks, threads, sampled_threads),
            blocks,
            threads,
            shared,
            contents,
        )
        for n, blocks, threads, integers, shared in grids
    ]
    moved = sum(math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
    outputs, label = math.prod(problem.output_shapes[0]), kernel.details["labels"][grids[-1].number]
    return Call(launches, outputs, moved + 2 * sum(workspaces), kernel.rules, label, seconds)


def filter_row(study):
    ours = counts_of(study["call"])
    theirs = [float(study[name]) for name in ("instructions", "shared accesses", "global accesses")]
    pairs = [f"{a:.3g} ({a / b:.2f})" for a, b in zip(ours.per_output(), theirs, strict=True)]
    occupancy = f"{ours.main.block.occupancy(CARD):.0%} ({float(study['occupancy']):.0%})"
    spills = max(launch.local_bytes for launch in ours.launches)
    times = round(ours.modelled()), round(float(study["time"]))
    return [study["call"], ours.rules[-1], *pairs, occupancy, spills, *times, round(ours.build_seconds, 1), ours.label]


def drawn_row(row):
    ours, before = counts_of(row["call"]), float(row["whole call"])
    times = round(before), round(ours.modelled()), round(before / ours.modelled(), 1)
    spills = max(launch.local_bytes for launch in ours.launches)
    return [
        row["call"],
        " ".join(ours.rules),
        round(ours.per_output()[0]),
        spills,
        *times,
        round(ours.build_seconds, 1),
        ours.label,
    ]


def timed_study(row):
    names = "threads,registers,shared bytes,block instructions,block transactions,block cache bytes,dependent loads"
    threads, registers, shared, *counts = (float(row[name]) for name in [*names.split(","), "half-rate instructions"])
    launch = Launch(int(row["blocks"]), cost.Block(int(threads), registers, int(shared), *counts), Counts(), 0)
    return Call([launch], 1, int(row["memory bytes"]), []), float(row["time on noise"] or row["time"])


def timed_filter(row):
    """None if the row's kernels have changed since it was timed."""
    is_current = row["kernels alone"] and todays_digest(row) == row["digest"]
    return (counts_of(row["call"]), float(row["kernels alone"])) if is_current else None


def fit_to(timed):
    """Prints the factors with the least error, and the errors with those and with today's."""

    def errors(factors):
        return np.log([call.modelled(cost.Fit(*factors)) / time for call, time in timed])

    found = least_squares(errors, cost.Fit(), bounds=([1, *[0] * 6], np.inf), loss="soft_l1", f_scale=0.1).x
    for fit in (cost.Fit(), cost.Fit(*found.round(2).tolist())):
        median, most = np.expm1(np.quantile(abs(errors(fit)), [0.5, 0.9]))
        print(f"{fit}: of {len(timed)} timings, half are within {median:.0%} and nine in ten within {most:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["filters", "drawn", "fit"])
    parser.add_argument("--only", default="", help="the calls that match this regular expression")
    parser.add_argument("--verbose", action="store_true", help="add NVRTC's seconds and the tiling")
    given = parser.parse_args()
    pool = concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    if given.table == "fit":
        filters = filter(None, pool.map(timed_filter, rows_of("h100-filters")))
        return fit_to([*map(timed_study, rows_of("h100-studies")), *filters])
    if given.table == "filters":
        rows, row_of = rows_of("h100-studies"), filter_row
        headers = ["call", "rule", "instructions (over the study's)", "shared accesses", "global accesses"]
        headers += ["occupancy (the study's)", "spilled bytes", "modelled", "the study, timed"]
    else:
        rows = [row for row in rows_of("h100-drawn") if float(row["whole call"]) > _SLOW * float(row["copy"])]
        row_of, headers = (
            drawn_row,
            ["call", "rules", "instructions", "spilled bytes", "timed before", "modelled", "ratio"],
        )
    rows, headers = (
        [row for row in rows if re.search(given.only, row["call"])],
        headers + ["build", "tiling"] * given.verbose,
    )
    with pool:
        found = [
            row[: len(headers)] for row in tqdm(pool.map(row_of, rows), total=len(rows), leave=False, disable=None)
        ]
    return print(tabulate(found, headers, "github"))


if __name__ == "__main__":
    main()
