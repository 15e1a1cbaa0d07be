"""A hidet task as JSON, which stored programs hold. Unlike a pickle, reading it runs nobody's code.

Each node is a row: its class, then its fields. A field that is a node is the number of an earlier row.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from hidet.ir import compute, expr
from hidet.ir.compute import reduce_operations
from hidet.ir.type import data_type, tensor_type

from ..ir.expressions import Expr, UnsupportedError, call, called, children

_VERSION = 1
_OPERATORS = (
    "Add", "Sub", "Multiply", "Div", "FloorDiv", "Mod", "Neg", "LessThan", "LessEqual", "Equal", "NotEqual",
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "LeftShift", "RightShift", "LogicalAnd", "LogicalOr",
    "LogicalNot", "IfThenElse",
)  # fmt: skip


class TaskNodes(NamedTuple):
    """The parts of a `hidet.ir.Task` that say what it computes."""

    name: str
    inputs: list[Expr]
    outputs: list[Expr]
    assertions: list[tuple[Expr, str]]


def _fields(node: Expr) -> tuple[list[Any], list[Expr]]:
    """The plain fields, and those that are nodes."""
    if isinstance(node, expr.Constant):
        return [node.type.name, (float if node.type.is_float() else int)(node.value)], []
    if isinstance(node, expr.Var):
        return [node.type.name, node.name or node.hint], []
    if isinstance(node, compute.ScalarInput):
        return [node.dtype.name, node.name], []
    if isinstance(node, compute.TensorInput):
        return [node.type.dtype.name, node.name], [*node.shape]
    if isinstance(node, compute.GridCompute):
        return [node.name], [node.value, *node._shape, *node.axes]
    if isinstance(node, compute.ReduceCompute):
        return [type(node.reduce_operation).__name__, node.accumulate_dtype.name], [node.value, *node.shape, *node.axes]
    if isinstance(node, compute.ArgReduceCompute):
        return [type(node.reduce_operation).__name__, node.index_dtype.name], [node.value, node.extent, node.axis]
    if isinstance(node, expr.TensorElement):
        return [bool(node.protected)], [node.base, *node.indices]
    if isinstance(node, expr.Let):
        return [], [node.var, node.value, node.body]
    return [node.target_type.name] if isinstance(node, expr.Cast) else [called(node)] * bool(called(node)), [
        *children(node)
    ]


def _operation(name: str) -> Any:
    return {kind.__name__: kind for kind in reduce_operations.ReduceOperation.__subclasses__()}[name]()


def _halves(parts: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], ...]:
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


_CONSTRUCTORS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(expr, name) for name in (*_OPERATORS, "Let")},
    "Constant": lambda dtype, value: expr.Constant(bool(value) if dtype == "bool" else value, data_type(dtype)),
    "Var": lambda dtype, hint: expr.Var(hint, data_type(dtype)),
    "SymbolVar": lambda dtype, name: expr.SymbolVar(name, data_type(dtype)),
    "ScalarInput": lambda dtype, name: compute.ScalarInput(name, data_type(dtype)),
    "TensorInput": lambda dtype, name, *shape: compute.TensorInput(name, tensor_type(dtype, shape)),
    "GridCompute": lambda name, value, *parts: compute.GridCompute(name, *_halves(parts), value),
    "ReduceCompute": lambda kind, dtype, value, *parts: compute.ReduceCompute(
        "total", *_halves(parts), value, _operation(kind), data_type(dtype)
    ),
    "ArgReduceCompute": lambda kind, dtype, value, extent, axis: compute.ArgReduceCompute(
        "index", extent, axis, value, _operation(kind), data_type(dtype)
    ),
    "TensorElement": lambda protected, base, *indices: expr.TensorElement(base, indices, protected),
    "Cast": lambda dtype, value: expr.Cast(value, data_type(dtype)),
    "Call": call,
}


def recorded(task: Any) -> str:
    """The task must be one that `ImportedTask` takes."""
    rows, numbers = list[Any](), dict[Expr, int]()

    def number_of(node: Expr) -> int:
        if (node := expr.convert(node)) not in numbers:
            plain, parts = _fields(node)
            kind = next(base.__name__ for base in type(node).__mro__ if base.__name__ in _CONSTRUCTORS)
            rows.append([kind, plain, [*map(number_of, parts)]])
            numbers[node] = len(rows) - 1
        return numbers[node]

    inputs, outputs = ([*map(number_of, nodes)] for nodes in (task.inputs, task.outputs))
    assertions = [(number_of(test), str(text or test)) for test, text in task.assertions]
    return json.dumps([_VERSION, str(task.name), rows, inputs, outputs, assertions], separators=(",", ":"))


def restored(text: str) -> TaskNodes:
    nodes: list[Expr] = []
    try:
        version, name, rows, inputs, outputs, assertions = json.loads(text)
        if version != _VERSION:
            raise ValueError(f"it has the version {version!r}, and so needs a later graph_ops")
        for kind, plain, parts in rows:
            nodes.append(_CONSTRUCTORS[kind](*plain, *(nodes[number] for number in parts)))
        tensors = ([nodes[number] for number in numbers] for numbers in (inputs, outputs))
        return TaskNodes(str(name), next(tensors), next(tensors), [(nodes[test], text) for test, text in assertions])
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        raise UnsupportedError(f"the stored task cannot be read: {error}") from None
