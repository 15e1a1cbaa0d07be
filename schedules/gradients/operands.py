"""Applies the table of derivatives to hidet's scalar expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr

from ..derivatives import RULES
from ..ir.expressions import Expr, call, called, children
from ..nodes import select

_NODES: dict[str, Callable[..., Expr]] = {
    "add": expr.Add,
    "sub": expr.Sub,
    "mul": expr.Multiply,
    "div": expr.Div,
    "rem": expr.Mod,
    "neg": expr.Neg,
    "cast": expr.Cast,
    "lt": expr.LessThan,
    "eq": expr.Equal,
    "ne": expr.NotEqual,
    "logical_or": expr.LogicalOr,
    "where": select,
}
_NAMES: dict[object, str] = {node: name for name, node in _NODES.items()}
_NAMES |= {"maximum": "max", "minimum": "min", "fmod": "rem"}


def _build(name: str, *arguments: Expr | float) -> Expr:
    # A float64 literal takes the type of the other operand.
    operands = [expr.Constant(each, dtypes.float64) if isinstance(each, float) else each for each in arguments]
    return _NODES[name](*operands) if name in _NODES else call(name, *operands)


def _name(node: Expr) -> str:
    return _NAMES.get(called(node) or type(node), called(node) or "")


def has_slope(node: Expr) -> bool:
    """False for a comparison, a rounding and a cast to an integer."""
    return bool(node.target_type.is_float()) if isinstance(node, expr.Cast) else _name(node) in RULES


def operand_gradients(node: Expr, gradient: Expr) -> Sequence[Expr]:
    return [rule(_build, gradient, node, *children(node)) for rule in RULES[_name(node)] if rule]
