"""Recognises pooling in the forms that exporters write. Every rewrite keeps every result the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, limits, numpy_dtype
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import MAX_ATTRIBUTE, MAX_RANK
from graph_ops.frontends.onnx.blurs import recognise_blurs
from graph_ops.frontends.onnx.converters import OPERATORS
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.frontends.onnx.probing import recognise_bins, recognise_lrn
from graph_ops.frontends.onnx.reductions import recognise_reductions
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_KEEPS_A_FEATURE_MAP = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "BatchNormalization", "Add", "Mul")
_PAD_MODES = {b"constant": "constant", b"reflect": "mirror", b"edge": "nearest", b"wrap": "wrap"}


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


def _padding(graph: Graph, pad: Node, rank: int) -> tuple[str, list[tuple[int, int]], float] | None:
    """The mode, (begin, end) for each spatial axis, and a constant's value."""
    pads = graph.integers(pad, "pads" if graph.opset > 1 else "paddings", 1)
    axes = graph.integers(pad, "axes", 3) if argument(pad, 3) else list(range(rank + 2))
    mode = _PAD_MODES.get(attribute(pad, "mode", b"constant"))
    has_value = argument(pad, 2) and mode == "constant"
    value = graph.constant(argument(pad, 2)) if has_value else np.asarray(attribute(pad, "value", 0.0))
    if mode is None or pads is None or axes is None or value is None:
        return None
    if len(pads) != 2 * len(axes) or value.size != 1 or not all(0 <= size < MAX_ATTRIBUTE // 2 for size in pads):
        return None
    by_axis = {axis % (rank + 2): (pads[n], pads[n + len(axes)]) for n, axis in enumerate(axes)}
    sides = [by_axis.get(axis, (0, 0)) for axis in range(rank + 2)]
    return (mode, sides[2:], value.item()) if sides[:2] == [(0, 0)] * 2 else None


def _with_padding(
    pool: PoolOperator, added: list[tuple[int, int]], value: float, dtype: str | None
) -> PoolOperator | None:
    """The same pool with the Pad folded into its own padding, or None if that would change the result."""
    axes, reduction = pool.axes, pool.reduction
    # ceil_mode drops a last window that starts in the padding, but not one that starts in a Pad's output.
    if axes[0].has_automatic_padding or (axes[0].fit == "ceil" and any(end for _, end in added)):
        return None
    is_padded = any(axis.begin or axis.end for axis in axes)
    if reduction.name == "avg_pool" and value == 0 and (reduction.count_padding or not is_padded):
        reduction = reduction._replace(count_padding=True)
    elif not (
        (pool.is_maximum and value == limits(dtype or "float32")[0])
        or (reduction.name == "norm" and value == 0 and (reduction.argument or 0) > 0)
        or (reduction.name == "sum" and value == 0)
    ):
        return None
    longer = tuple(
        a._replace(begin=a.begin + begin, end=a.end + end) for a, (begin, end) in zip(axes, added, strict=True)
    )
    return replace(pool, axes=longer, reduction=reduction)


def _with_border(
    pool: PoolOperator, mode: str, added: list[tuple[int, int]], value: float, dtype: str | None
) -> PoolOperator | None:
    axes = tuple(
        a._replace(border=sides, mode=mode) if any(sides) else a for a, sides in zip(pool.axes, added, strict=True)
    )
    if mode != "constant":
        return replace(pool, axes=axes)
    pool = replace(pool, empty_axes=tuple(number for number, sides in enumerate(added) if any(sides)))
    if (folded := _with_padding(pool, added, value, dtype)) or dtype is None:
        return folded
    fill = float(np.array(value).astype(numpy_dtype(dtype))) if dtype in FLOATS else int(value)
    return replace(pool, axes=axes, fill=fill)


def _pads(tasks: TaskGraph[Graph]) -> None:
    graph = tasks.graph
    for step, pool in tasks.plain_pools():
        pad = graph.produced_by(step.inputs[0], "Pad")
        found = (
            pad and pool.axes and all(axis.fit != "bins" for axis in pool.axes) and _padding(graph, pad, len(pool.axes))
        )
        if pad and found and (folded := _with_border(pool, *found, graph.info(argument(pad, 0)).dtype)):
            tasks.claim(
                replace(step, operator=folded, inputs=[argument(pad, 0), *step.inputs[1:]], covers=[pad, *step.covers])
            )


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


def recognise(tasks: TaskGraph[Graph], semantics: Elementwise) -> None:
    recognise_bins(tasks)
    recognise_lrn(tasks, semantics)
    recognise_blurs(tasks)
    _global_reductions(tasks)
    recognise_reductions(tasks, semantics)
    _pads(tasks)
    _between(tasks, ("DequantizeLinear", "QuantizeLinear"), _quantised)
    _between(tasks, ("Transpose", "Transpose"), _transposed)
    _between(tasks, ("Unsqueeze", "Squeeze"), _unbatched)
