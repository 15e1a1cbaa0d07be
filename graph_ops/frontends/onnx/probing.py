"""Recognises adaptive bins and local response normalisation by running the nodes on random data.

Exporters write these in many ways, with up to thousands of nodes. A set of nodes is tried only if its types prove that
it is linear, or that it only selects and takes maxima. Two such functions that agree on random data are the same.
Where sizes are symbolic, it is tried at several, of which one exceeds every number that its arithmetic on sizes holds.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import number_of
from graph_ops.definitions.windows import MAX_RANK, AxisWindow, into_bins
from graph_ops.errors import GraphOpsError
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import RANDOM, Graph, argument, attribute
from graph_ops.frontends.onnx.sessions import session_for_part
from graph_ops.graph.dataflow import Node, in_order
from graph_ops.graph.operators import LrnOperator, PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_MOVES = ("Gather", "GatherND", "Transpose", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Identity")
# For each reduction: the nodes that may take data, and the positions of the inputs at which they may.
_SUMMING = dict.fromkeys((*_MOVES, "ReduceSum", "Div"), (0,)) | {"Add": (0, 1), "Where": (1, 2)}
_MAXIMISING = dict.fromkeys((*_MOVES, "ReduceMax"), (0,)) | {"Max": (0, 1), "Where": (1, 2)}
_AVERAGING_CHANNELS = dict.fromkeys((*_MOVES, "Pad", "AveragePool"), (0,))
_TESTS_A_SIZE = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Min", "Max", "Clip", "Mod", "Div")
_SMALL_SIZES, _LARGEST_TESTED_SIZE, _MOST_ELEMENTS = (2, 3, 7, 11), 512, 1 << 27


def _only_moves(graph: Graph, node: Node) -> bool:
    """Whether it is the If with which the older exporter squeezes an axis of unknown size."""
    inner = [each.op for body in graph.bodies.get(node, ()) for each in body.nodes]
    return node.op == "If" and set(inner) <= {"Squeeze", "Identity", "Constant"}


def _region(graph: Graph, roots: Sequence[str], takes_data: Mapping[str, tuple[int, ...]]) -> set[str]:
    """The values that such nodes compute from the first root, with the help of constants and of the roots' shapes."""
    data, sizes = {roots[0]}, set[str]()
    for node in graph.nodes:
        given = [name for name in node.inputs if name not in graph.constants]
        is_arithmetic = node.op and node.op not in RANDOM and node not in graph.bodies
        reads_a_shape = node.op == "Shape" and (node.inputs[0] in data or node.inputs[0] in roots)
        if reads_a_shape or (given and sizes.issuperset(given) and is_arithmetic):
            sizes.update(node.outputs)
        elif given and all(name in data or name in sizes for name in given) and len(node.outputs) == 1:
            places = {number for number, name in enumerate(node.origin.input) if name in data}
            is_allowed = (
                places
                and places <= set(takes_data.get(node.op, ()))
                and (node.op != "Max" or len(places) == len(node.inputs))
            )
            data.update(node.outputs if is_allowed or (not places and _only_moves(graph, node)) else ())
    return data - {roots[0]}


def _nodes_for(graph: Graph, names: Sequence[str], roots: Sequence[str]) -> list[Node]:
    return in_order(names, lambda n: None if n in roots or n in graph.constants else graph.producers.get(n))


def _shapes_to_try(graph: Graph, nodes: Sequence[Node], root: str) -> list[tuple[int, ...]]:
    shape = graph.info(root).shape or ()
    unknown = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    tested = [graph.constant(name) for node in nodes if node.op in _TESTS_A_SIZE and unknown for name in node.inputs]
    largest = max(
        (int(abs(each).max(initial=0)) for each in tested if each is not None and each.dtype.kind == "i"), default=0
    )
    small = [{axis: _SMALL_SIZES[(axis + turn) % len(_SMALL_SIZES)] for axis in unknown} for turn in (0, 2)]
    choices = [*small, dict.fromkeys(unknown, 1), *(small[0] | {axis: 2 * largest + 25} for axis in unknown)]
    shapes = dict.fromkeys(tuple(int(each.get(axis, size or 0)) for axis, size in enumerate(shape)) for each in choices)
    can_try = largest <= _LARGEST_TESTED_SIZE and all(0 < math.prod(each) <= _MOST_ELEMENTS for each in shapes)
    return list(shapes) * can_try


def _trials(graph: Graph, names: Sequence[str], roots: Sequence[str]) -> list[tuple[Array, list[Array]]]:
    """Random values for the roots, each with what the nodes make of it. There are none if the nodes fail at a size."""
    random, dtype, found = np.random.default_rng(0), graph.info(roots[0]).dtype, []
    with contextlib.suppress(GraphOpsError):
        session = session_for_part(graph, names, roots, optimises=False)
        for shape in _shapes_to_try(graph, _nodes_for(graph, names, roots), roots[0]):
            x = random.random(shape, np.float32).astype(dtype) - 0.5
            found.append((x, session.run(dict.fromkeys(roots, x))))
        return found
    return []


def _agree(found: Array, expected: Array) -> bool:
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= 2e-5 * np.abs(expected).max())


def _in_bins(x: Array, axes: Sequence[AxisWindow], reduction: str) -> Array:
    for number, axis in reversed([*enumerate(axes, 2)]):
        size, rows, count = x.shape[number], np.moveaxis(x, number, 0), axis.bins
        bins = (rows[n * size // count : -(-(n + 1) * size // count)] for n in range(count))
        x = (
            np.stack([each.max(0) if reduction == "max" else each.mean(0, np.float64) for each in bins], number)
            if count
            else x
        )
    return x


def _bins_of(trials: Sequence[tuple[Array, Array]], reduction: str) -> tuple[AxisWindow, ...]:
    """The windows, if every trial's result is its input pooled into them."""
    if not trials or any(x.ndim != y.ndim or x.shape[:2] != y.shape[:2] or not y.size for x, y in trials):
        return ()
    is_kept = [all(x.shape[axis] == y.shape[axis] for x, y in trials) for axis in range(2, trials[0][0].ndim)]
    axes = tuple(
        AxisWindow() if kept else into_bins(n) for kept, n in zip(is_kept, trials[0][1].shape[2:], strict=True)
    )
    return axes if not all(is_kept) and all(_agree(y, _in_bins(x, axes, reduction)) for x, y in trials) else ()


def _gathered_values(graph: Graph) -> Iterator[str]:
    """The feature maps from which something is gathered, directly or after they are transposed."""
    for node in (node for node in graph.nodes if node.op in ("Gather", "GatherND")):
        names = [argument(node, 0)]
        while before := graph.produced_by(names[0], "Transpose"):
            names.insert(0, argument(before, 0))
        for name in names:
            info = graph.info(name)
            if (
                name not in graph.constants
                and info.dtype in ("float32", "float64")
                and 3 <= (info.rank or 0) <= MAX_RANK
            ):
                yield name


def _fills_with_lowest(graph: Graph, nodes: Sequence[Node], data: set[str]) -> bool:
    """Any other number could be the maximum of data that no trial has."""
    fills = [
        graph.constant(name)
        for node in nodes
        if node.op == "Where" and node.outputs[0] in data
        for name in node.inputs[1:]
        if name not in data
    ]
    return all(fill is not None and np.isneginf(fill).all() for fill in fills)


def recognise_bins(tasks: TaskGraph[Graph]) -> None:
    graph, explored = tasks.graph, set[str]()
    for root in (name for name in dict.fromkeys(_gathered_values(graph)) if name not in explored):
        for reduction, allowed, last in (("avg_pool", _SUMMING, "Div"), ("max", _MAXIMISING, "ReduceMax")):
            data = _region(graph, [root], allowed)
            ends = [node for node in graph.nodes if node.op == last and node.outputs[0] in data]
            trials = _trials(graph, [node.outputs[0] for node in ends], [root]) if ends else []
            for number, node in enumerate(ends):
                covers = _nodes_for(graph, node.outputs, [root])
                axes = _bins_of([(x, results[number]) for x, results in trials], reduction)
                if axes and (reduction != "max" or _fills_with_lowest(graph, covers, data)):
                    tasks.claim(
                        OperatorStep(node, [root], node.outputs, covers, PoolOperator(axes, Reduction(reduction)))
                    )
                    explored.update(name for each in covers for name in each.outputs)
                elif any(each.op in ("Add", "ReduceSum", "ReduceMax") and each.outputs[0] in data for each in covers):
                    tasks.unclaimed[node] = "it reduces gathered elements, but not as adaptive bins do at every size"


def _with_number(semantics: Elementwise, name: str, op: str) -> tuple[str, float] | None:
    """If the value is `op` of another and a constant: that other, and the constant."""
    node = semantics.graph.produced_by(name, op)
    orders = [node.inputs, node.inputs[::-1]][: 1 + (op != "Pow")] if node and len(node.inputs) == 2 else []
    is_single = (pair for pair in orders if semantics.is_single(pair[1]))
    return next(((other, float(number_of(term))) for other, n in is_single if (term := semantics.uniform(n))), None)


def _sums_channels(x: Array, window: AxisWindow) -> Array:
    padded = np.pad(x, [(0, 0), (window.begin, window.end), *[(0, 0)] * (x.ndim - 2)])
    total: Array = np.lib.stride_tricks.sliding_window_view(padded, window.kernel, 1).sum(-1, np.float64)
    return total


def recognise_lrn(tasks: TaskGraph[Graph], semantics: Elementwise) -> None:
    """PyTorch exports `x / (mean * alpha + bias) ** beta`, where an AveragePool takes the mean over `x * x`."""
    graph = tasks.graph
    for node in (node for node in graph.nodes if node.op == "Div" and len(node.inputs) == 2):
        x, power = node.inputs[0], _with_number(semantics, node.inputs[1], "Pow")
        base = power and _with_number(semantics, power[0], "Add")
        scaled = base and _with_number(semantics, base[0], "Mul")
        square = next(
            (reader.outputs[0] for reader in graph.readers[x] if reader.op == "Mul" and reader.inputs == [x, x]), ""
        )
        if not (power and base and scaled and square and graph.info(x).dtype == "float32" and graph.info(x).shape):
            continue
        is_linear = scaled[0] in _region(graph, [square, x], _AVERAGING_CHANNELS)
        pools = [each for each in _nodes_for(graph, scaled[:1], [square, x]) if each.op == "AveragePool"] * is_linear
        size = math.prod(attribute(pools[0], "kernel_shape")) if pools else 0
        trials, window = (
            _trials(graph, scaled[:1], [square, x]) if size else [],
            AxisWindow(size, 1, 1, size // 2, (size - 1) // 2),
        )
        if trials and all(_agree(y, _sums_channels(given, window) / size) for given, (y,) in trials):
            operator = LrnOperator(window, scaled[1] / size, power[1], base[1])
            tasks.claim(OperatorStep(node, [x], node.outputs, _nodes_for(graph, node.outputs, [x]), operator))
