"""Draws the speedups in `graph-ops bench --json`, read from stdin, and prints them as a table."""

import json
import sys

import matplotlib.pyplot as plt

from graph_ops.bench.report import as_table
from graph_ops.bench.suites import Result

results = [
    Result(row["name"], row["group"], row["seconds"], row["left_out"]) for row in json.load(sys.stdin)["results"]
]
print(as_table(results))
figure, axes = plt.subplots(figsize=(7, 0.26 * len(results) + 1), layout="constrained")
for group in dict.fromkeys(result.group for result in results):
    members = [result for result in results if result.group == group]
    bars = axes.barh(
        [result.name for result in members], [result.speedup - 1 for result in members], left=1, label=group
    )
    axes.bar_label(bars, [f"{result.speedup:.1f}x" for result in members], padding=2, fontsize=8)
axes.set(xscale="log", xlabel="speedup over the best peer", xlim=(0.7, 3 * max(result.speedup for result in results)))
axes.invert_yaxis()
axes.legend()
figure.savefig(sys.argv[1], dpi=90)
