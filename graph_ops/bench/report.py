"""Benchmark results as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict

from tabulate import tabulate

from graph_ops.bench.suites import Result, geometric_means


def as_json(results: Sequence[Result]) -> str:
    rows = [asdict(result) | {"speedup": result.speedup} for result in results]
    return json.dumps({"results": rows, "geometric_means": geometric_means(results)}, indent=1)


def as_table(results: Sequence[Result]) -> str:
    engines = list(dict.fromkeys(engine for result in results for engine in result.seconds))
    rows = [
        [result.name, *(result.seconds[e] * 1e6 if e in result.seconds else None for e in engines), result.speedup]
        for result in results
    ]
    headers = ["workload", *(f"{engine} (us)" for engine in engines), "speedup"]
    table = tabulate(rows, headers, "github", floatfmt=["", *[".0f"] * len(engines), ".2f"], missingval="-")
    means = [f"{group}: {mean:.2f}x the best peer (geometric mean)" for group, mean in geometric_means(results).items()]
    notes = [f"{r.name}: {engine} left out, {why}" for r in results for engine, why in r.left_out.items()]
    return "\n".join([table, "", *means, *notes])
