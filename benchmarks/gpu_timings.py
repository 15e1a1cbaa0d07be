"""Says which of the recorded GPU timings still describe today's kernels. It needs NVRTC, and no GPU.

Each row of `benchmarks/timings` has a digest of the machine code that was timed, and of its launch sizes.
"""

import argparse
import concurrent.futures
import csv
import hashlib
import io
import multiprocessing
from pathlib import Path
from unittest import mock

from elftools.elf.elffile import ELFFile
from tabulate import tabulate
from timed_calls import filter_call, layer_call
from tqdm import tqdm

from graph_ops import memo
from graph_ops.runtime import cache, kernels, plan
from graph_ops.runtime.cuda import devices, nvrtc
from graph_ops.runtime.cuda.grids import grids_of

FOLDER = Path(__file__).with_name("timings")
ARCHITECTURE = "sm_90"
NVRTC_VERSION = (13, 0)  # another assembles the same source differently


def rows_of(table):
    with (FOLDER / f"{table}.csv").open() as file:
        return list(csv.DictReader(file))


def plans_of(call, noted=lambda plan: plan):
    """The plans that a call would run on a GPU, in a program that uses one size, or what is `noted` of each."""
    found = []
    with (
        mock.patch.object(plan.Plan, "run_on_host_memory", lambda self, addresses: found.append(noted(self))),
        mock.patch.object(kernels, "_is_cached", lambda spec, target: False),
    ):
        memo.forget()
        call(target="cuda-sim")
    memo.forget()
    return found


def launches_of(call):
    """The source and the grid of each launch."""
    calls = plans_of(call, plan.Plan.next_call)
    return [(kernel._source, grid) for kernel, sizes in calls for grid in grids_of(kernel.details, sizes)[0]]


def cubin_of(source):
    key = cache.key_of("cubin", source, devices.nvrtc_version())
    return cache.get_or_build(key, lambda: cache.Entry(nvrtc.compile_cubin(source, ARCHITECTURE)[0], {})).binary


def digest_of(call):
    digest = hashlib.sha256()
    for source, grid in launches_of(call):
        digest.update(ELFFile(io.BytesIO(cubin_of(source))).get_section_by_name(f".text.pool_{grid.number}").data())
        digest.update(f"{grid.blocks} {grid.threads}".encode())
    return digest.hexdigest()[:16]


def call_of(row):
    return layer_call(row["layer"], row["input"]) if "layer" in row else filter_call(row["call"])


def todays_digest(row):
    return digest_of(call_of(row))


def main():
    tables = sorted(path.stem for path in FOLDER.glob("*.csv") if "digest" in rows_of(path.stem)[0])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=tables, help=f"any of {', '.join(tables)}; by default, all")
    parser.add_argument("--only", default="", help="the rows whose names hold this")
    given, summary = parser.parse_args(), []
    if devices.nvrtc_version() != NVRTC_VERSION:
        print(f"The digests are of NVRTC {NVRTC_VERSION}'s code, and this is {devices.nvrtc_version()}.")
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for table in given.tables:
            rows = [row for row in rows_of(table) if given.only in row.get("layer", row.get("call"))]
            digests = tqdm(pool.map(todays_digest, rows), table, len(rows), leave=False)
            changed = [row for row, digest in zip(rows, digests, strict=True) if digest != row["digest"]]
            print("".join(f"{table}: changed: {row.get('layer', row.get('call'))}\n" for row in changed), end="")
            summary.append([table, len(rows), len(rows) - len(changed), len(changed)])
    print(tabulate(summary, ["table", "rows", "still describe today's kernels", "changed since"], "github"))


if __name__ == "__main__":
    main()
