"""Recognises adaptive bins that an exporter wrote as gathers, by probing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import MAX_RANK, AxisWindow, into_bins
from graph_ops.frontends.onnx.graph import Graph, argument
from graph_ops.frontends.onnx.probing import MOVING, Kind, Prober, Trial, agree, nodes_for, region
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

# Mul is not among them, because a factor of zero would spread a NaN that our kernel leaves out.
_SUMMING: Kind = {**MOVING, "ReduceSum": (0,), "ReduceMean": (0,), "Div": (0,), "Add": (0, 1), "Where": (1, 2)}
_MAXIMISING: Kind = {**MOVING, "ReduceMax": (0,), "Where": (1, 2)}


def gathered_values(graph: Graph) -> Iterator[str]:
    """The feature maps from which something is gathered, directly or after they are transposed."""
    for node in (node for node in graph.nodes if node.op in ("Gather", "GatherND")):
        names = [argument(node, 0)]
        while before := graph.produced_by(names[0], "Transpose"):
            names.insert(0, argument(before, 0))
        for name, info in zip(names, map(graph.info, names), strict=True):
            if (
                name not in graph.constants
                and info.dtype in ("float32", "float64")
                and 3 <= (info.rank or 0) <= MAX_RANK
            ):
                yield name


def _in_bins(x: Array, axes: Sequence[AxisWindow], reduction: str) -> Array:
    for number, count in ((number, axis.bins) for number, axis in enumerate(axes, 2) if axis.bins):
        size, rows = x.shape[number], np.moveaxis(x, number, 0)
        bins = (rows[n * size // count : -(-(n + 1) * size // count)] for n in range(count))
        x = np.stack([each.max(0) if reduction == "max" else each.mean(0, np.float64) for each in bins], number)
    return x


def _bins_of(trials: Sequence[Trial], name: str, reduction: str) -> tuple[AxisWindow, ...]:
    """The windows, if this result of every trial is its input pooled into them."""
    pairs = [(x, results[name]) for x, results in trials if results]
    if not pairs or len(pairs) < len(trials) or any(x.ndim != y.ndim or not y.size for x, y in pairs):
        return ()
    is_kept = [all(x.shape[axis] == y.shape[axis] for x, y in pairs) for axis in range(2, pairs[0][0].ndim)]
    axes = tuple(AxisWindow() if kept else into_bins(n) for kept, n in zip(is_kept, pairs[0][1].shape[2:], strict=True))
    return axes if not all(is_kept) and all(agree(y, _in_bins(x, axes, reduction)) for x, y in pairs) else ()


def _fills_with_lowest(graph: Graph, nodes: Sequence[Node], data: set[str]) -> bool:
    """Any other number could be the maximum of data that no trial has."""
    choices = (name for node in nodes if node.op == "Where" and node.outputs[0] in data for name in node.inputs[1:])
    fills = [graph.constant(name) for name in choices if name not in data]
    return all(fill is not None and np.isneginf(fill).all() for fill in fills)


def recognise_bins(tasks: TaskGraph[Graph]) -> None:
    graph, explored = tasks.graph, set[str]()
    for root in (name for name in dict.fromkeys(gathered_values(graph)) if name not in explored):
        for reduction, kind, last in (
            ("avg_pool", _SUMMING, ("Div", "ReduceMean")),
            ("max", _MAXIMISING, ("ReduceMax",)),
        ):
            data = region(graph, [root], kind)
            ends = [node for node in graph.nodes if node.op in last and node.outputs[0] in data]
            trials = Prober(graph, [node.outputs[0] for node in ends], [root]).trials()
            for node in ends:
                covers, axes = nodes_for(graph, node.outputs, [root]), _bins_of(trials, node.outputs[0], reduction)
                reducing = {each.op for each in covers if each.outputs[0] in data} & {"Add", "ReduceSum", *last} - {
                    "Div"
                }
                if axes and (reduction != "max" or _fills_with_lowest(graph, covers, data)):
                    tasks.claim(
                        OperatorStep(node, [root], node.outputs, covers, PoolOperator(axes, Reduction(reduction)))
                    )
                    explored.update(name for each in covers for name in each.outputs)
                elif reducing and any(each.op.startswith("Gather") for each in covers):
                    tasks.unclaimed[node] = "it reduces gathered elements, but not as adaptive bins do at every size"
