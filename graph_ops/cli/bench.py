"""`graph-ops bench`."""

from __future__ import annotations

import os
from argparse import Namespace

from tqdm import tqdm

from graph_ops.bench import report, suites
from graph_ops.bench.workloads import workloads
from graph_ops.cli import files
from graph_ops.errors import ArgumentError
from graph_ops.onnx_frontend.program import Program


def main(arguments: Namespace) -> int:
    os.environ["GRAPH_OPS_THREADS"] = str(arguments.threads)
    if arguments.model:
        if arguments.group or arguments.only or arguments.mode != "forward":
            raise ArgumentError("--group, --only and --mode choose built-in workloads; leave them out with a model")
        graph = Program(arguments.model, shapes=dict(arguments.shape)).graph
        inputs, settings = (
            files.with_random_inputs(graph, {}),
            (arguments.threads, arguments.placement, arguments.rounds),
        )
        results = [
            suites.time_model(path.name, graph.model, inputs, *settings)
            for path in tqdm([arguments.model], leave=False)
        ]
    else:
        chosen = [
            w
            for w in workloads(*arguments.group or ("cnn", "wide"))
            if arguments.only in w.name and suites.applies(w, arguments.mode)
        ]
        if not chosen:
            raise ArgumentError(f"no workload matches --only {arguments.only!r} in mode {arguments.mode}")
        settings = (arguments.mode, arguments.threads, arguments.rounds)
        results = [suites.time_workload(workload, *settings) for workload in tqdm(chosen, unit="workload", leave=False)]
    print(report.as_json(results) if arguments.json else report.as_table(results))
    return 0
