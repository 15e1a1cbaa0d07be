"""Benchmark results as a table or as JSON."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from tabulate import tabulate

from graph_ops.bench.suites import COPY, OURS, UNFUSED, Result, by_group, geometric_means


def as_json(results: Sequence[Result]) -> str:
    rows = [asdict(result) | {"speedup": result.speedup} for result in results]
    return json.dumps({"results": rows, "geometric_means": geometric_means(results)}, indent=1)


def _summary(group: str, results: Sequence[Result]) -> str:
    leads, copies = [r.speedup or 1 for r in results], [r.copies for r in results if r.copies]
    text = f"{group}: {statistics.geometric_mean(leads):.2f}x the best peer (geometric mean)"
    text += f", median {statistics.median(leads):.2f}x, worst {min(leads):.2f}x"
    if gains := [r.seconds[UNFUSED] / r.seconds[OURS] for r in results if UNFUSED in r.seconds]:
        text += f"; {statistics.geometric_mean(gains):.2f}x our separate calls, worst {min(gains):.2f}x"
    return text + (f"; {statistics.geometric_mean(copies):.2f}x the copy's time" if copies else "")


def _table(results: Sequence[Result]) -> str:
    engines = sorted(dict.fromkeys(engine for r in results for engine in r.seconds), key=lambda name: name == COPY)
    rows = [
        [result.name, *(result.seconds[e] * 1e6 if e in result.seconds else None for e in engines), result.speedup]
        for result in results
    ]
    headers = ["workload", *(f"{engine} (us)" for engine in engines), "speedup"]
    return tabulate(rows, headers, "github", floatfmt=["", *[".0f"] * len(engines), ".2f"], missingval="-")


def as_table(results: Sequence[Result]) -> str:
    """One table for each group, since the groups have different peers."""
    tables = [
        _table([r for r in results if r.group == group]) + "\n" for group in dict.fromkeys(r.group for r in results)
    ]
    notes = [f"{r.name}: {engine} left out, {why}" for r in results for engine, why in r.left_out.items()]
    return "\n".join([*tables, *itertools.starmap(_summary, by_group(results).items()), *notes])
