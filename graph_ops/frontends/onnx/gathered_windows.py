"""Recognises, by probing, what is written with a Gather of positions: borders, and variances and medians of windows.

A Gather of (outputs, taps) positions is what `Tensor.unfold` becomes, and what our own exporter writes.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import AxisWindow
from graph_ops.frontends.onnx.bins import gathered_values
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.frontends.onnx.pads import Padding, padding_of
from graph_ops.frontends.onnx.probing import MOVING, Kind, Prober, Trial, agree, nodes_for, region
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_ON_TAPS: Kind = {**MOVING, "Pad": (0,), "ReduceSum": (0,), "Mul": (0, 1), "Div": (0,)}
_ALGEBRAIC: Kind = {**_ON_TAPS, "Where": (1, 2), "Sub": (0, 1), **dict.fromkeys(("ReduceMean", "Pow", "Sqrt"), (0,))}
_SORTING: Kind = {
    **_ON_TAPS,
    "Where": (0, 1, 2),
    "Add": (0, 1),
    **dict.fromkeys(("TopK", "GatherElements", "IsNaN"), (0,)),
}
_VARIANCES = [Reduction(name, ddof=ddof) for name in ("var", "std") for ddof in (0, 1)]
_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
_CHECKED_PLANES = 3  # NumPy's medians are slow


def border_of(graph: Graph, node: Node, rank: int) -> Padding | None:
    """What a Gather adds to one of `rank` spatial axes, if it only adds a border."""
    x, (y,), axis = argument(node, 0), node.outputs, attribute(node, "axis", 0) % (rank + 2)
    if axis < 2 or graph.info(x).rank != rank + 2 or y not in region(graph, [x], {"Gather": (0,)}):
        return None
    trials = Prober(graph, [positions := node.inputs[1]], [x]).trials()
    pairs = [(np.arange(given.shape[axis]), results.get(positions, np.zeros(()))) for given, results in trials]
    added = pairs[0][1].size - pairs[0][0].size if pairs else 0
    for (mode, in_numpy), begin in itertools.product(_NUMPY_MODES.items(), range(added + 1) if added > 0 else ()):
        sides = (begin, added - begin)
        if all(np.array_equal(np.pad(plain, sides, in_numpy), found) for plain, found in pairs):  # type: ignore[call-overload]
            return mode, [sides if number == axis else (0, 0) for number in range(2, rank + 2)], 0
    return None


def _sliding(positions: Array) -> AxisWindow | None:
    if positions.ndim != 2 or not positions.size:
        return None
    (outputs, kernel), steps = positions.shape, positions - positions[0, 0]
    stride, dilation = int(steps[1, 0]) if outputs > 1 else kernel, int(steps[0, 1]) if kernel > 1 else 1
    return AxisWindow(kernel, stride, dilation) if min(stride, dilation) > 0 else None


def _planes(x: Array) -> Array:
    planes = x.reshape(-1, *x.shape[2:])
    chosen: Array = planes[np.unique(np.linspace(0, len(planes) - 1, _CHECKED_PLANES).astype(int))]
    return chosen


def _pooled(planes: Array, axes: Sequence[AxisWindow], reduction: Reduction) -> Array:
    def taps(values: Array, outside: float) -> Array:
        padded = np.pad(values, [(0, 0), *((axis.begin, axis.end) for axis in axes)], constant_values=outside)
        windows = np.lib.stride_tricks.sliding_window_view(padded, [a.extent for a in axes], range(1, padded.ndim))  # type: ignore[call-overload]
        chosen = windows[
            :, *(slice(None, None, a.stride) for a in axes), *(slice(None, None, a.dilation) for a in axes)
        ]
        rows: Array = chosen.reshape(*chosen.shape[: padded.ndim], -1)
        return rows

    with warnings.catch_warnings(action="ignore"):
        rows = taps(planes.astype(np.float64), np.nan)
        found = np.nanmedian(rows, -1) if reduction.name == "median" else np.nanvar(rows, -1, ddof=reduction.ddof)
    return np.where(np.isnan(taps(planes, 0)).any(-1), np.nan, np.sqrt(found) if reduction.name == "std" else found)


def _computes(trials: Sequence[Trial], name: str, pool: PoolOperator) -> bool:
    shapes = [(*x.shape[:2], *map(AxisWindow.output_size, pool.axes, x.shape[2:])) for x, _ in trials]
    fitting = [
        (x, results.get(name), shape) for (x, results), shape in zip(trials, shapes, strict=True) if min(shape) > 0
    ]
    return bool(fitting) and all(
        y is not None and y.shape == shape and agree(_planes(y), _pooled(_planes(x), pool.axes, pool.reduction))
        for x, y, shape in fitting
    )


def _guesses(windows: Sequence[AxisWindow], sides: Sequence[tuple[int, int]]) -> Iterator[tuple[AxisWindow, ...]]:
    """Transposes hide which axis each window is on."""
    for places in itertools.permutations(range(len(sides)), len(windows)):
        on_axis = dict(zip(places, windows, strict=True))
        yield tuple(on_axis.get(n, AxisWindow())._replace(begin=begin, end=end) for n, (begin, end) in enumerate(sides))


def _positions(graph: Graph, nodes: Sequence[Node], data: set[str]) -> list[str]:
    gathers = (node for node in nodes if node.op == "Gather" and node.outputs[0] in data)
    return [node.inputs[1] for node in gathers if graph.info(node.inputs[1]).rank == 2]


def _steps(graph: Graph, root: str, sides: Sequence[tuple[int, int]], sign: str) -> Iterator[OperatorStep]:
    """`sign` is the node that tells which statistic to look for, and `sides` the padding that it would leave out."""
    data, rank = region(graph, [root], _SORTING if sign == "TopK" else _ALGEBRAIC), graph.info(root).rank
    ends = [name for node in graph.nodes for name in node.outputs if name in data and graph.info(name).rank == rank]
    covers = {name: nodes_for(graph, [name], [root]) for name in ends}
    ends = [name for name in ends if _positions(graph, covers[name], data) and sign in {n.op for n in covers[name]}]
    everything = nodes_for(graph, ends, [root])
    prober = Prober(graph, list(dict.fromkeys([*ends, *_positions(graph, everything, data)])), [root])
    trials = prober.trials()
    if trials and any(node.op == "IsNaN" for node in everything):
        trials.append(prober.run(np.where(trials[0].x > 0.48, np.nan, trials[0].x)))
    for name in ends if trials and trials[0].results else ():
        found = [_sliding(trials[0].results[each]) for each in _positions(graph, covers[name], data)]
        guesses = _guesses([window for window in found if window], sides) if all(found) else ()
        pools = itertools.starmap(
            PoolOperator, itertools.product(guesses, [Reduction("median")] if sign == "TopK" else _VARIANCES)
        )
        if pool := next((pool for pool in pools if _computes(trials, name, pool)), None):
            yield OperatorStep(graph.producers[name], [root], [name], covers[name], pool)


def recognise_window_statistics(tasks: TaskGraph[Graph]) -> None:
    graph, explored = tasks.graph, set[str]()
    for name in (name for name in dict.fromkeys(gathered_values(graph)) if name not in explored):
        rank, pad = (graph.info(name).rank or 0) - 2, graph.produced_by(name, "Pad")
        roots, padding = [(name, [(0, 0)] * rank)], pad and padding_of(graph, pad, rank)
        roots += [(argument(pad, 0), padding[1])] if pad and padding and padding[0] == "constant" else []
        for (root, sides), sign in itertools.product(roots, ("Sub", "TopK")):
            for step in _steps(graph, root, sides, sign):
                tasks.claim(step)
                explored.update(output for node in step.covers for output in node.outputs)
