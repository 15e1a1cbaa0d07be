"""Draws the speedups in `graph-ops bench --json`, read from stdin, and prints them as a table."""

import json
import sys

import matplotlib.pyplot as plt

from graph_ops.bench.report import as_table
from graph_ops.bench.suites import Result, by_group

results = [
    Result(row["name"], row["group"], row["seconds"], row["left_out"]) for row in json.load(sys.stdin)["results"]
]
print(as_table(results))
groups = by_group(results)
figure, panels = plt.subplots(1, 2, figsize=(12, 0.13 * len(results) + 1), sharex=True, layout="constrained")
for number, (group, members) in enumerate(groups.items()):
    axes = panels[int(results.index(members[0]) >= len(results) / 2)]
    names, leads = [result.name for result in members], [result.speedup for result in members]
    bars = axes.barh(names, [lead - 1 for lead in leads], left=1, label=group, color=f"C{number}")
    axes.bar_label(bars, [f"{lead:.1f}x" for lead in leads], padding=2, fontsize=8)
for axes in panels:
    axes.set(xscale="log", xlabel="speedup over the best peer", xlim=(0.7, 3 * max(r.speedup for r in results)))
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.legend()
figure.savefig(sys.argv[1], dpi=80)
