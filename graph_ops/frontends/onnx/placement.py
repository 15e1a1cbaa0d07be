"""Decides which pools to leave with ONNX Runtime: for its blocked layout, or under `placement="fastest"`.

The rates are nanoseconds on two AVX2 cores, from `graph-ops bench` and benchmarks/networks.py. Only their ratios
matter.
"""

from __future__ import annotations

import math

from graph_ops._schedules.window import ceil_div
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.definitions.windows import AxisWindow
from graph_ops.frontends.onnx.converters import OPERATORS
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import LrnOperator, PoolOperator, RoiOperator
from graph_ops.graph.steps import Step, TaskGraph

_POOLING_OPS = (*OPERATORS, "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum")
_OURS_PER_BYTE = 0.03
_VECTOR_TAP = 0.04  # ONNX Runtime's cost for a tap in its blocked layout
_SCALAR_TAP = 0.6  # the same with indices, dilation, or anything but 2-D float32
_CUT_PER_BYTE = 0.1  # the cost of changing layout or device around our node
_CUT = 20_000  # the fixed cost of that: two more nodes, and fusions that are lost
_KEEPS_A_LAYOUT = (
    "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "BatchNormalization", "Add", "Sum",
    "Mul", "Concat", "Resize", "Identity",
)  # fmt: skip
_BETTER_FUSED = ("Sub", "Neg", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where")
_ASSUMED_SIZE = 64  # of a symbolic axis other than the batch
_LONGEST_RUNTIME_SUM = 1 << 12  # beyond this many taps, its running float32 sums drift by over 1e-5
_RUNTIME_OPSETS: dict[str, tuple[float, float]] = {
    "AveragePool": (7, math.inf),
    "LpPool": (2, math.inf),
    "GlobalLpPool": (2, 21),
    "MaxRoiPool": (1, 21),
}
# Each type, and the first opset that has it.
_RUNTIME_MAX_POOL_TYPES: dict[str, float] = {"float64": 8, "int8": 12, "uint8": 12}


def _elements(graph: Graph, name: str, rank: int) -> int:
    shape = graph.info(name).shape or (None,) * rank
    return math.prod(size if isinstance(size, int) else _ASSUMED_SIZE if axis else 1 for axis, size in enumerate(shape))


def _runtime_gets_axis_right(axis: AxisWindow, size: object, opset: int) -> bool:
    padding, kernel, stride, dilation = (axis.begin, axis.end), axis.kernel, axis.stride, axis.dilation
    if axis.has_automatic_padding:
        return dilation == 1 and stride <= kernel
    if max(padding) >= kernel:
        return False
    may_skip_the_input = dilation > 1 and any(padding)
    # Before opset 22, its shape inference counts a last window that its kernel drops.
    may_drop = axis.fit == "ceil" and opset < 22 and padding[1] + stride > axis.extent
    if not isinstance(size, int):
        return not may_skip_the_input and not may_drop
    last_start = ceil_div(size + sum(padding) - axis.extent, stride) * stride
    return not (may_skip_the_input and size < dilation) and not (may_drop and last_start >= size + padding[0])


def _is_quantised_average(graph: Graph, node: Node) -> bool:
    """ONNX Runtime would fuse such a node into an integer kernel, which rounds differently and refuses `dilations`."""
    before = graph.producers.get(node.inputs[0])
    return "Average" in node.op and before is not None and before.origin.op_type == "DequantizeLinear"


def _is_long_sum(graph: Graph, node: Node) -> bool:
    operator = graph.operators[node]
    if "Max" in node.op or not isinstance(operator, PoolOperator):
        return False
    if operator.axes:
        return math.prod(axis.kernel for axis in operator.axes) > _LONGEST_RUNTIME_SUM
    return _elements(graph, node.inputs[0], 4) > _LONGEST_RUNTIME_SUM * _elements(graph, node.outputs[0], 2)


def runtime_can_run(graph: Graph, node: Node) -> bool:
    return (
        _runtime_understands(graph, node) and not _is_quantised_average(graph, node) and not _is_long_sum(graph, node)
    )


def _runtime_understands(graph: Graph, node: Node) -> bool:
    """Whether ONNX Runtime takes the node and gets its geometry right; see docs/operators.md."""
    operator, info = graph.operators[node], graph.info(node.inputs[0])
    first, last = _RUNTIME_OPSETS.get(node.op, (1, math.inf))
    if info.dtype not in ("float32", "float16"):
        first = _RUNTIME_MAX_POOL_TYPES.get(str(info.dtype), math.inf) if node.op == "MaxPool" else math.inf
    axes = () if isinstance(operator, RoiOperator) else operator.axes
    if not first <= graph.opset <= last or (len(axes) + 2 if axes else info.rank or 0) > 5:
        return False
    if node.op == "RoiAlign":
        return bool(attribute(node, "mode", b"avg") == b"avg")
    if isinstance(operator, LrnOperator):
        return info.rank == 4 and operator.window.kernel % 2 == 1 and min(operator.scale, operator.beta) > 0
    if argument(node, 2):
        return False
    if not axes or not isinstance(operator, PoolOperator):
        return True
    if axes[0].has_automatic_padding and attribute(node, "ceil_mode"):
        return False
    sizes = info.shape[2:] if info.shape and info.rank == len(axes) + 2 else (None,) * len(axes)
    return all(_runtime_gets_axis_right(axis, size, graph.opset) for axis, size in zip(axes, sizes, strict=True))


def laid_out_values(graph: Graph) -> set[str]:
    """Those that ONNX Runtime is likely to keep in its convolutions' layout: blocked, or for int8 channels-last."""
    laid_out = set[str]()
    for node in graph.nodes:
        keeps = node.op in (*_KEEPS_A_LAYOUT, *OPERATORS) or str(node.origin.op_type).endswith("Linear")
        keeps = keeps or str(node.origin.op_type).startswith("QLinear")
        if node.op in ("Conv", "QLinearConv") or (keeps and not laid_out.isdisjoint(node.inputs)):
            laid_out.update(node.outputs)
    return laid_out


def among_convolutions(graph: Graph) -> list[Node]:
    """The pools that it is likely to run in that layout."""
    laid_out, found = laid_out_values(graph), []
    for node in graph.operators:
        is_plain = node.op.endswith(("MaxPool", "AveragePool")) and len(node.outputs) == 1
        follows = node.inputs[0] in laid_out
        if follows and is_plain and graph.info(node.inputs[0]).rank == 4 and _runtime_understands(graph, node):
            has_type = graph.info(node.inputs[0]).dtype in ("float32", "int8", "uint8")
            is_alone = not any(reader.op in _BETTER_FUSED for reader in graph.readers[node.outputs[0]])
            found += [node] * (has_type and is_alone and not _is_quantised_average(graph, node))
    return found


def _runtime_cost(graph: Graph, node: Node) -> float:
    operator = graph.operators.get(node)
    axes = operator.axes if isinstance(operator, PoolOperator) else ()
    if not axes:
        return _elements(graph, node.inputs[0], 4) * 4 * _OURS_PER_BYTE
    scalar = len(node.outputs) > 1 or any(axis.dilation > 1 for axis in axes) or len(axes) != 2 or node.op == "LpPool"
    taps = _elements(graph, node.outputs[0], len(axes) + 2) * math.prod(axis.kernel for axis in axes)
    return taps * (_SCALAR_TAP if scalar else _VECTOR_TAP)


def _is_worth_the_cut(tasks: TaskGraph[Graph], step: Step) -> bool:
    graph = tasks.graph

    def size(name: str) -> int:
        return _elements(graph, name, 4) * numpy_dtype(graph.info(name).dtype or "float32").itemsize

    def is_read_by_runtime(name: str) -> bool:
        return any(not any(output in tasks.claims for output in reader.outputs) for reader in graph.readers[name])

    entering = [name for name in step.inputs if isinstance(tasks.producer(name), Node) and name not in graph.constants]
    leaving = [name for name in step.outputs if is_read_by_runtime(name)]
    if not entering and not leaving:
        return True
    ours = sum(map(size, {*step.inputs, step.outputs[-1], *leaving})) * _OURS_PER_BYTE
    cut = _CUT + sum(map(size, {*entering, *leaving})) * _CUT_PER_BYTE
    return sum(_runtime_cost(graph, node) for node in step.covers) > ours + cut


def place_for_speed(tasks: TaskGraph[Graph], is_elsewhere: bool) -> None:
    """Returns to ONNX Runtime each step whose changes of layout or device would cost more than our kernel saves.

    It repeats, because returning a fused step can expose a simpler one behind it.
    """
    graph = tasks.graph
    cuts = set(graph.nodes if is_elsewhere else among_convolutions(graph))
    while True:
        returned = [
            step
            for step in tasks.steps()
            if all(runtime_can_run(graph, node) for node in step.covers if node in graph.operators)
            and not cuts.isdisjoint(step.covers)
            and not _is_worth_the_cut(tasks, step)
        ]
        if not returned:
            return
        for step in returned:
            tasks.claims = {name: owner for name, owner in tasks.claims.items() if owner is not step}
            reason = "changing layout around it would cost more than our kernel saves"
            tasks.unclaimed |= {node: reason for node in step.covers if node.op in _POOLING_OPS}
