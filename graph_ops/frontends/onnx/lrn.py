"""Recognises local response normalisation as PyTorch exports it: `x / (mean * alpha + bias) ** beta`.

An AveragePool takes the mean over `x * x`, between nodes that move the channels. Those are probed.
"""

from __future__ import annotations

import math

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.terms import number_of
from graph_ops.definitions.windows import AxisWindow
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import Graph, attribute
from graph_ops.frontends.onnx.probing import MOVING, Kind, Prober, agree, nodes_for, region
from graph_ops.graph.operators import LrnOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_AVERAGING: Kind = {**MOVING, "Pad": (0,), "AveragePool": (0,)}


def _with_number(semantics: Elementwise, name: str, op: str) -> tuple[str, float] | None:
    """If the value is `op` of another and a constant: that other, and the constant."""
    node = semantics.graph.produced_by(name, op)
    for other, number in (
        [node.inputs, node.inputs[::-1]][: 1 + (op != "Pow")] if node and len(node.inputs) == 2 else []
    ):
        if semantics.is_single(number) and (term := semantics.uniform(number)):
            return other, float(number_of(term))
    return None


def _channel_means(x: Array, window: AxisWindow) -> Array:
    padded = np.pad(x, [(0, 0), (window.begin, window.end), *[(0, 0)] * (x.ndim - 2)])
    means: Array = np.mean([padded[:, tap : tap + x.shape[1]] for tap in range(window.kernel)], 0)
    return means


def _window(graph: Graph, x: str, mean: str) -> AxisWindow | None:
    """The channels over which `mean` averages the squares of `x`, if that is what it does."""
    squares = [reader.outputs[0] for reader in graph.readers[x] if reader.op == "Mul" and reader.inputs == [x, x]]
    if not squares or mean not in region(graph, roots := [squares[0], x], _AVERAGING):
        return None
    pools = [node for node in nodes_for(graph, [mean], roots) if node.op == "AveragePool"]
    size = math.prod(attribute(pools[0], "kernel_shape")) if pools else 1
    window, trials = AxisWindow(size, begin=size // 2, end=(size - 1) // 2), Prober(graph, [mean], roots).trials()
    return window if trials and all(agree(y.get(mean), _channel_means(given, window)) for given, y in trials) else None


def recognise_lrn(tasks: TaskGraph[Graph], semantics: Elementwise) -> None:
    graph = tasks.graph
    for node in (node for node in graph.nodes if node.op == "Div" and len(node.inputs) == 2):
        x, power = node.inputs[0], _with_number(semantics, node.inputs[1], "Pow")
        base = power and _with_number(semantics, power[0], "Add")
        scaled = base and _with_number(semantics, base[0], "Mul")
        has_channels = graph.info(x).dtype == "float32" and (graph.info(x).rank or 0) > 2
        if power and base and scaled and has_channels and (window := _window(graph, x, scaled[0])):
            operator = LrnOperator(window, scaled[1] / window.kernel, power[1], base[1])
            tasks.claim(OperatorStep(node, [x], node.outputs, nodes_for(graph, node.outputs, [x]), operator))
