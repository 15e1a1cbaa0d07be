"""Evaluates index arithmetic at many points at once, to learn by exhaustion what would be hard to prove."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from hidet.ir import dtypes, expr

from ..ir.expressions import Expr, called, children, walk


def _truncated(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


_OPERATIONS: dict[object, Callable[..., Any]] = {
    expr.Add: operator.add, expr.Sub: operator.sub, expr.Multiply: operator.mul, expr.Neg: operator.neg,
    expr.Div: _truncated, expr.Mod: np.fmod, "floor_divide": operator.floordiv, "abs": abs,
    "least": np.minimum, "minimum": np.minimum, "most": np.maximum, "maximum": np.maximum,
    expr.LessThan: operator.lt, expr.LessEqual: operator.le, expr.Equal: operator.eq, expr.NotEqual: operator.ne,
    expr.LogicalAnd: np.logical_and, expr.LogicalOr: np.logical_or, expr.LogicalNot: np.logical_not,
    expr.IfThenElse: np.where,
}  # fmt: skip
_CASTS = {dtypes.int32: np.int32, dtypes.int64: np.int64, dtypes.boolean: np.bool_}


def tabulated(root: Expr, values: Mapping[Expr, Any]) -> Any:
    """The expression's value for arrays of its variables, or None unless it is integer arithmetic on those alone."""
    found = dict(values)
    for node in (node for node in walk([root]) if node not in found):
        parts = [found[child] for child in children(node) if child in found]
        if called(node) == "footprint_at" and parts:
            found[node] = np.frombuffer(node.args[1].value.encode(), np.uint8)[parts[0]] - ord("0")
        if len(parts) < len(children(node)):
            continue
        if isinstance(node, expr.Constant) and isinstance(node.value, int):
            found[node] = np.int64(node.value)
        elif isinstance(node, expr.Cast) and node.target_type in _CASTS:
            found[node] = np.asarray(parts[0]).astype(_CASTS[node.target_type]).astype(np.int64)
        elif operation := _OPERATIONS.get(called(node) or type(node)):
            with np.errstate(divide="ignore"):  # NumPy then gives 0, as our kernels do
                found[node] = operation(*parts)
    return found.get(root)
