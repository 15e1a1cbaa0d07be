"""`graph-ops bench`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from graph_ops.bench import report, suites
from graph_ops.bench.chains import CHAINS
from graph_ops.bench.ragged import RAGGED
from graph_ops.bench.workloads import filter_workloads, image_workloads, workloads
from graph_ops.cli import files
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.program import Program


def _jobs(arguments: Namespace) -> list[Callable[[], suites.Result]]:
    threads, rounds, mode = arguments.threads, arguments.rounds, arguments.mode
    if arguments.model:
        if arguments.group or arguments.only or mode != "forward":
            raise ArgumentError("--group, --only and --mode choose built-in workloads; leave them out with a model")
        program = Program(arguments.model, shapes=dict(arguments.shape))
        model = arguments.model.name, program.whole_model(), files.with_random_inputs(program.graph, {})
        return [partial(suites.time_model, *model, threads, arguments.placement, rounds)]
    groups, jobs = arguments.group or ("cnn", "wide"), dict[str, Callable[[], suites.Result]]()
    for layer in (layer for layer in workloads(*groups) if suites.applies(layer, mode)):
        jobs[layer.name] = partial(suites.time_workload, layer, mode, threads, rounds)
    for image in image_workloads(*groups) if mode == "forward" else ():
        jobs[image.name] = partial(suites.time_image, image, threads, rounds)
    for each in filter_workloads(*groups) if mode == "forward" else ():
        jobs[each.name] = partial(suites.time_filter, each, threads, rounds)
    for chain in CHAINS if mode == "forward" and "chains" in groups else ():
        jobs[chain.name] = partial(suites.time_chain, chain, threads, rounds)
    for ragged in RAGGED if mode == "forward" and "ragged" in groups else ():
        jobs[ragged.name] = partial(suites.time_ragged, ragged, threads, rounds)
    if not (chosen := [job for name, job in jobs.items() if arguments.only in name]):
        raise ArgumentError(f"no workload matches --only {arguments.only!r} in mode {mode}")
    return chosen


def main(arguments: Namespace) -> int:
    variables = "GRAPH_OPS_THREADS", "HL_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS"
    os.environ.update(dict.fromkeys(variables, str(arguments.threads)))
    with tqdm(_jobs(arguments), unit="workload", leave=False) as jobs:
        results = [job() for job in jobs]
    print(report.as_json(results) if arguments.json else report.as_table(results))
    return 0
