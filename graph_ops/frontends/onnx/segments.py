"""Recognises `segments` as our exporter writes it, by probing: a ScatterElements at positions that offsets give."""

from __future__ import annotations

import itertools

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.frontends.onnx.probing import (
    MOVING,
    Kind,
    Prober,
    agree,
    nodes_for,
    random_values,
    region,
    shapes_to_try,
)
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import SegmentOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_REDUCTIONS = {b"add": ("sum", np.add, 0.0), b"max": ("max", np.maximum, -np.inf), b"min": ("min", np.minimum, np.inf)}
_SCATTERING: Kind = {**MOVING, "ScatterElements": (0, 2), "ReduceSum": (0,), "Add": (0, 1)}
_LONGEST_PATH = 12  # from the positions back to the offsets


def _offsets(graph: Graph, scatter: Node, axis: int) -> str | None:
    """The offsets that are tallied to give its positions. If they were constant, an exporter may have folded them."""
    name, sizes = scatter.inputs[1], graph.info(scatter.outputs[0]).shape
    for _ in range(_LONGEST_PATH):
        if (node := graph.producers.get(name)) and node.op == "ScatterElements":
            checked = graph.produced_by(argument(node, 1), "Where")
            return argument(checked, 2) if checked else argument(node, 1)
        if name in graph.constants and sizes and isinstance(count := sizes[axis], int):
            positions = np.asarray(graph.constant(name))
            ids = (
                positions[tuple(slice(None if n == axis else 1) for n in range(len(sizes)))]
                if positions.ndim == len(sizes)
                else positions
            )
            return graph.add_constant(f"{name} (offsets)", np.searchsorted(ids.ravel(), np.arange(1, count)))
        if node is None:
            break
        name = argument(node, 0)
    return None


def _is_segments(graph: Graph, scatter: Node, name: str, offsets: str, axis: int) -> bool:
    x, (_, combine, identity) = argument(scatter, 2), _REDUCTIONS[attribute(scatter, "reduction")]
    if (
        graph.info(offsets).dtype != "int64"
        or graph.info(offsets).rank != 1
        or name not in region(graph, [x], _SCATTERING, [offsets])
    ):
        return False
    prober, random, fixed = Prober(graph, [name], [x, offsets]), np.random.default_rng(0), graph.constant(offsets)
    shapes = shapes_to_try(graph, nodes_for(graph, [name], [x, offsets]), x)
    shapes = [shape for shape in shapes if fixed is None or fixed.max(initial=0) <= shape[axis]]
    for turn, shape in enumerate(shapes * 2):
        count = graph.info(offsets).sizes() or (2 + 3 * turn,)
        bounds: Array = np.sort(random.integers(0, shape[axis] + 1, count)) if fixed is None else fixed
        rows = np.moveaxis(values := random_values(graph, x, shape), axis, 0)
        totals = [combine.reduce(rows[a:b], 0, np.float64, initial=identity) for a, b in itertools.pairwise(bounds)]
        if not totals or not agree(prober.run(values, bounds).results.get(name), np.stack(totals, axis)):
            return False
    return bool(shapes)


def recognise_segments(tasks: TaskGraph[Graph]) -> None:
    graph = tasks.graph
    for node in (node for node in graph.nodes if node.op == "ScatterElements" and len(node.inputs) == 3):
        info, reduction = graph.info(x := node.inputs[2]), _REDUCTIONS.get(attribute(node, "reduction"))
        if not (reduction and info.rank and info.dtype in ("float32", "float64")) or x in graph.constants:
            continue
        tasks.unclaimed[node] = "it scatters by ids that may be in any order, or negative"
        offsets = _offsets(graph, node, axis := attribute(node, "axis", 0) % info.rank)
        for reader in (reader for reader in graph.readers[node.outputs[0]] if reader.op == "Slice"):
            if offsets and _is_segments(graph, node, reader.outputs[0], offsets, axis):
                operator, covers = (
                    SegmentOperator(axis, reduction[0], reduction[2]),
                    nodes_for(graph, reader.outputs, [x, offsets]),
                )
                tasks.claim(OperatorStep(node, [x, offsets], reader.outputs, covers, operator))
