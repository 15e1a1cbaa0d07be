"""Windows that the data defines: how their time grows on a CPU, and CUDA segments by the model. It needs no GPU."""

import argparse
from functools import partial

import numpy as np
from kernel_counts import CARD, counts_of
from tabulate import tabulate

import graph_ops
from graph_ops.bench.timing import time_interleaved

ELEMENTS = 1 << 26
LENGTHS = {
    "about 25": lambda random, count: random.poisson(25, count),
    "about 100,000": lambda random, count: random.poisson(100_000, count // 1000),
    "skewed": lambda random, count: (8 * random.pareto(1.0, count)).astype(np.int64),
    "half in one": lambda random, count: np.append(count * 5, random.poisson(25, count)),
}


def growth():
    random = np.random.default_rng(0)
    x, times = random.standard_normal(10_000_000), np.cumsum(random.exponential(1, 10_000_000))
    for how in ("mean", "std", "max", "median"):

        def call(rows, span, how=how):
            return partial(graph_ops.rolling, x[:rows], how, span, by=times[:rows], align="trailing")

        spans = [3 * 10**power for power in range(6)]
        seconds = time_interleaved({"few": call(len(x) // 10, 300)} | {span: call(len(x), span) for span in spans}, 3)
        yield how, seconds[300] / seconds["few"], *(seconds[span] * 1e3 for span in spans)


def steering(offsets, workspaces):
    """The offsets, and the last workspace, where an earlier launch says which segment holds each block of rows."""
    last = np.flatnonzero(workspaces)[-1]
    length = offsets[-1] // (workspaces[last] // 4)
    firsts = np.arange(workspaces[last] // 4) * length
    holders = np.searchsorted(offsets, firsts, "right") - 1
    return {1: offsets, 3 + last: np.where(offsets[holders + 1] >= firsts + length, holders, -1).astype(np.int32)}


def modelled():
    for channels in (1, 3, 64):
        x = np.zeros((ELEMENTS // channels, channels), np.float32)
        for name, lengths in LENGTHS.items():
            offsets = np.append(0, np.cumsum(lengths(np.random.default_rng(0), len(x) // 10)))
            offsets = np.append(offsets[offsets < len(x)], len(x))
            counts = counts_of(partial(graph_ops.segments, x, "mean", offsets), partial(steering, offsets), 1 << 13)
            memory = (x.nbytes + offsets.nbytes + 4 * counts.outputs) / CARD.memory_bandwidth
            yield channels, name, memory, counts.modelled(), counts.modelled() / memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["growth", "cuda"])
    if parser.parse_args().part == "growth":
        headers = ["", "ten times the rows", *(f"span {3 * 10**power} (ms)" for power in range(6))]
        print(tabulate(growth(), headers, "github", floatfmt=".1f"))
    else:
        headers = ["channels", "lengths", "memory time (us)", "modelled (us)", "ratio"]
        print(tabulate(modelled(), headers, "github", floatfmt=".2f"))
