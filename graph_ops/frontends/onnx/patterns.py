"""Recognises pooling in the forms that exporters write. Every rewrite keeps every result the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import MAX_RANK, AxisWindow
from graph_ops.frontends.onnx.bins import recognise_bins
from graph_ops.frontends.onnx.blurs import recognise_blurs
from graph_ops.frontends.onnx.converters import OPERATORS
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.gathered_windows import border_of, recognise_window_statistics
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.frontends.onnx.lrn import recognise_lrn
from graph_ops.frontends.onnx.pads import padding_of, with_border
from graph_ops.frontends.onnx.reductions import recognise_reductions
from graph_ops.frontends.onnx.segments import recognise_segments
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_KEEPS_A_FEATURE_MAP = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "BatchNormalization", "Add", "Mul")


def _follows_convolution(graph: Graph, name: str) -> bool:
    while node := graph.produced_by(name, *_KEEPS_A_FEATURE_MAP):
        name = argument(node, 0)
    return graph.produced_by(name, "Conv", "ConvTranspose", *OPERATORS) is not None


def _is_normalisation(graph: Graph, node: Node) -> bool:
    """A mean that is subtracted from its own input, or a mean of squares."""
    x, square = node.inputs[0], graph.produced_by(node.inputs[0], "Pow", "Mul")
    centres = any(reader.op == "Sub" and x in reader.inputs for reader in graph.readers[node.outputs[0]])
    return centres or (square is not None and (square.op == "Pow" or len(set(square.inputs)) == 1))


def _global_reductions(tasks: TaskGraph[Graph]) -> None:
    graph = tasks.graph
    for node in graph.nodes:
        if node.op not in ("ReduceMean", "ReduceMax") or not argument(node, 0) or node.outputs[0] in graph.constants:
            continue
        info, axes = graph.info(node.inputs[0]), graph.integers(node, "axes", 1)
        rank = info.rank or 0
        if not 3 <= rank <= MAX_RANK + 2 or sorted(a + rank * (a < 0) for a in axes or []) != list(range(2, rank)):
            continue
        if _is_normalisation(graph, node) or (rank == 3 and not _follows_convolution(graph, node.inputs[0])):
            tasks.unclaimed[node] = "it is a normalisation or a reduction over features, not a pool"
        elif info.dtype in FLOATS or (node.op == "ReduceMax" and info.dtype in ("int8", "uint8")):
            reduction = Reduction("avg_pool" if node.op == "ReduceMean" else "max")
            pool = PoolOperator((), reduction, empty_axes=tuple(range(rank - 2)))
            tasks.claim(
                OperatorStep(node, node.inputs[:1], node.outputs, [node], pool, not attribute(node, "keepdims", 1))
            )


def _without_padding(graph: Graph, step: OperatorStep, pool: PoolOperator) -> OperatorStep | None:
    """The step that also does the work of the Pad, or of the Gather of a border, that comes before it."""
    node = graph.produced_by(step.inputs[0], "Pad", "Gather")
    if node is None or not pool.axes or any(axis.fit == "bins" for axis in pool.axes):
        return None
    found = (padding_of if node.op == "Pad" else border_of)(graph, node, len(pool.axes))
    folded = found and with_border(pool, *found, graph.info(x := argument(node, 0)).dtype)
    return replace(step, operator=folded, inputs=[x, *step.inputs[1:]], covers=[node, *step.covers]) if folded else None


def _pads(tasks: TaskGraph[Graph]) -> None:
    while steps := [new for each in tasks.plain_pools() if (new := _without_padding(tasks.graph, *each))]:
        for step in steps:
            tasks.claim(step)


def _between(
    tasks: TaskGraph[Graph],
    ops: tuple[str, str],
    rewrite: Callable[[Graph, Node, PoolOperator, Node], PoolOperator | None],
) -> None:
    """Replaces `ops[1](pool(ops[0](x)))` with one pool of x, where `rewrite` allows it."""
    graph = tasks.graph
    for step, pool in tasks.plain_pools():
        before, (name,) = graph.produced_by(step.inputs[0], ops[0]), step.outputs
        for after in graph.readers[name] if before and argument(before, 0) and not step.drops_axes else ():
            assert before is not None
            if after.op == ops[1] and argument(after, 0) == name and (rewritten := rewrite(graph, before, pool, after)):
                covers = [before, *step.covers, after]
                tasks.claim(
                    OperatorStep(step.node, [argument(before, 0), *step.inputs[1:]], after.outputs, covers, rewritten)
                )


def _quantised(graph: Graph, before: Node, pool: PoolOperator, after: Node) -> PoolOperator | None:
    dtype = graph.info(argument(before, 0)).dtype
    scales = [graph.constant(argument(node, 1)) for node in (before, after)]
    zeros = [graph.constant(argument(node, 2)) if argument(node, 2) else np.zeros(()) for node in (before, after)]
    numbers = [value.item() for value in (*scales, *zeros) if value is not None and value.size == 1]
    if not pool.is_maximum or len(numbers) < 4 or any(s is None or s.dtype != np.float32 for s in scales):
        return None
    if pool.fill is not None:  # the constant is not quantised
        return None
    same = numbers[0] == numbers[1] and numbers[2] == numbers[3] and dtype == graph.info(after.outputs[0]).dtype
    return pool if same and 1e-30 < numbers[0] < 1e30 and dtype in ("int8", "uint8", "int16", "uint16") else None


def _transposed(graph: Graph, before: Node, pool: PoolOperator, after: Node) -> PoolOperator | None:
    perm = attribute(before, "perm", [])
    last = len(perm) - 1 if isinstance(perm, list) else 0
    matches = (
        last >= 2 and perm == [0, last, *range(1, last)] and attribute(after, "perm") == [0, *range(2, last + 1), 1]
    )
    return replace(pool, channels_last=True) if matches else None


def _unbatched(graph: Graph, before: Node, pool: PoolOperator, after: Node) -> PoolOperator | None:
    first_axis = [[0], [-(len(pool.axes) + 2)]] if pool.axes else [[0]]
    matches = all(graph.integers(node, "axes", 1) in first_axis for node in (before, after))
    return replace(pool, batched=False) if matches and pool.batched else None


def _of_one_row(graph: Graph, before: Node, pool: PoolOperator, after: Node) -> PoolOperator | None:
    """A 1-D pool that is written as a 2-D pool of a single row, as a maximum over a dynamic length is exported."""
    if len(pool.axes) != 2 or pool.channels_last or not pool.batched or pool.empty_axes or pool.weight_axes:
        return None
    rows, columns = pool.axes
    matches = all(graph.integers(node, "axes", 1) in ([2], [-2]) for node in (before, after))
    return replace(pool, axes=(columns,)) if matches and rows == AxisWindow(fit=columns.fit) else None


def recognise(tasks: TaskGraph[Graph], semantics: Elementwise) -> None:
    recognise_bins(tasks)
    recognise_window_statistics(tasks)
    recognise_segments(tasks)
    recognise_lrn(tasks, semantics)
    recognise_blurs(tasks)
    _global_reductions(tasks)
    recognise_reductions(tasks, semantics)
    _pads(tasks)
    _between(tasks, ("DequantizeLinear", "QuantizeLinear"), _quantised)
    _between(tasks, ("Transpose", "Transpose"), _transposed)
    _between(tasks, ("Unsqueeze", "Squeeze"), _of_one_row)
    _between(tasks, ("Unsqueeze", "Squeeze"), _unbatched)
