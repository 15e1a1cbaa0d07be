"""Walks and rewrites hidet expressions, leaving their arithmetic exactly as written.

Expressions are DAGs, so everything here visits a shared node only once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from hidet.ir import dtypes, expr
from hidet.ir.compute import ReduceCompute
from hidet.ir.type import DataType, FuncType

Expr: TypeAlias = Any  # hidet ships no type information
State: TypeAlias = tuple[Expr, ...]  # a reduction's accumulator, one value per component
_RING_OPERATIONS = {expr.Add: operator.add, expr.Sub: operator.sub, expr.Multiply: operator.mul}


class UnsupportedError(ValueError):
    """A definition uses something that cannot be lowered."""


def _first_type(types: Sequence[Any]) -> Any:
    return types[0] if types else dtypes.int64


def call(name: str, *args: Expr) -> Expr:
    """A call to a helper in the target's header, typed as its first argument."""
    signature = FuncType(type_infer_func=_first_type)  # not a lambda: hidet pickles tasks
    return expr.Call(expr.Var(None, signature, name), tuple(expr.convert(arg) for arg in args))


def called(node: Expr) -> str:
    """The function's name, or nothing if the node is not a call."""
    return str(node.func_var.name) if isinstance(node, expr.Call) else ""


def index_var(hint: str) -> Expr:
    return expr.Var(hint, dtypes.int64)


def children(node: Expr) -> Sequence[Expr]:
    if isinstance(node, expr.BinaryExpr):
        return node.a, node.b
    if isinstance(node, expr.UnaryExpr):
        return (node.a,)
    if isinstance(node, expr.Cast):
        return (node.expr,)
    if isinstance(node, expr.IfThenElse):
        return node.cond, node.then_expr, node.else_expr
    if isinstance(node, ReduceCompute):
        return *node.shape, node.value
    if isinstance(node, expr.TensorElement):
        return tuple(node.indices)
    return tuple(node.args) if isinstance(node, expr.Call) else ()


def with_children(node: Expr, parts: Iterable[Expr]) -> Expr:
    new = tuple(parts)
    if all(a is b for a, b in zip(new, children(node), strict=True)):
        return node
    if isinstance(node, expr.Cast):
        return expr.Cast(new[0], node.target_type)
    if isinstance(node, ReduceCompute):
        return ReduceCompute(node.name, new[:-1], node.axes, new[-1], node.reduce_operation, node.accumulate_dtype)
    if isinstance(node, expr.TensorElement):
        return expr.TensorElement(node.base, new, node.protected)
    return expr.Call(node.func_var, new) if isinstance(node, expr.Call) else type(node)(*new)


def walk(roots: Iterable[Expr], enters: Callable[[Expr], bool] = lambda node: True) -> list[Expr]:
    """Every node, in post-order. It descends only into the nodes that it `enters`."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for child in children(node) if enters(node) else ():
                visit(child)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def rewrite(roots: Iterable[Expr], change: Callable[[Expr, Callable[[Expr], Expr]], Expr | None]) -> State:
    """Rewrites top-down. `change(node, rewritten)` returns a replacement, or None to descend into the children."""
    done: dict[Expr, Expr] = {}

    def rewritten(node: Expr) -> Expr:
        if node not in done:
            changed = change(node, rewritten)
            done[node] = with_children(node, map(rewritten, children(node))) if changed is None else changed
        return done[node]

    return tuple(map(rewritten, roots))


def substitute(roots: Iterable[Expr], values: Mapping[Expr, Any]) -> State:
    return rewrite(map(expr.convert, roots), lambda node, _: expr.convert(values.get(node)))


def index_at(index: Any, values: Mapping[Expr, Any]) -> Any:
    """Substitutes values into index arithmetic. Constant parts fold to Python integers, which cannot overflow."""
    if isinstance(index, int | expr.Constant):
        return int(index)
    if isinstance(index, expr.Var):
        return values.get(index, index)
    parts = [index_at(child, values) for child in children(index)]
    if type(index) in _RING_OPERATIONS:
        return _RING_OPERATIONS[type(index)](*parts)
    return with_children(index, map(expr.convert, parts))


def dependencies(roots: Iterable[Expr], marked: Iterable[Expr]) -> dict[Expr, frozenset[Expr]]:
    """Maps each node to the `marked` nodes that it depends on."""
    wanted, found = set(marked), dict[Expr, frozenset[Expr]]()
    for node in walk(roots):
        found[node] = frozenset([node] if node in wanted else []).union(*(found[child] for child in children(node)))
    return found


def uses(roots: Iterable[Expr], variables: Iterable[Expr]) -> bool:
    return not set(variables).isdisjoint(walk(roots))


def reads(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(roots) if isinstance(node, expr.TensorElement)]


def without_casts(node: Expr) -> Expr:
    while isinstance(node, expr.Cast):
        node = node.expr
    return node


def is_count(node: Expr) -> bool:
    """Whether it is sure to be a whole number from 1 up, as an average's divisor is."""
    node = without_casts(node)
    if isinstance(node, expr.Constant):
        return bool(1 <= node.value <= 2**40 and node.value % 1 == 0)
    return called(node) == "tap_count" or (isinstance(node, expr.Multiply) and is_count(node.a) and is_count(node.b))


def _label(node: Expr) -> tuple[object, ...]:
    """The data that distinguishes this node from another of its class with the same children."""
    if isinstance(node, expr.Constant):
        return repr(node.value), getattr(node.type, "name", "string")
    if isinstance(node, expr.Cast):
        return (node.target_type.name,)
    if isinstance(node, expr.TensorElement):
        return id(node.base), node.protected
    if isinstance(node, ReduceCompute):
        return (id(node.reduce_operation),)
    return (called(node),) if children(node) else (id(node),)


class Interner:
    """Makes equal expressions one object, so that `is` compares them and each is computed once."""

    def __init__(self) -> None:
        self._known: dict[object, Expr] = {}
        self._bound: dict[tuple[int, int], Expr] = {}

    def __call__(self, roots: Iterable[Expr]) -> State:
        return rewrite(roots, self._intern)

    def _intern(self, node: Expr, interned: Callable[[Expr], Expr]) -> Expr:
        if isinstance(node, ReduceCompute):
            # Nested reductions get different variables.
            depth = sum(isinstance(inner, ReduceCompute) for inner in walk([node]))
            axes = [self._bound.setdefault((depth, n), index_var("tap")) for n in range(len(node.axes))]
            *shape, value = substitute(children(node), dict(zip(node.axes, axes, strict=True)))
            node = ReduceCompute(node.name, shape, axes, value, node.reduce_operation, node.accumulate_dtype)
        node = with_children(node, map(interned, children(node)))
        return self._known.setdefault((type(node), *_label(node), *map(id, children(node))), node)


def as_data(value: Any, sizes: Sequence[Expr]) -> Any:
    """Arithmetic on sizes as nested lists, which the runtime evaluates without hidet."""
    if isinstance(value, int | expr.Constant):
        return int(value)
    if isinstance(value, expr.Var):
        return ["size", [size.name for size in sizes].index(value.name)]
    if isinstance(value, expr.Cast):
        return as_data(value.expr, sizes)
    return [called(value) or type(value).__name__, *(as_data(part, sizes) for part in children(value))]


def is_copy(value: Expr, variable: Expr, *exact: DataType) -> bool:
    while isinstance(value, expr.Cast) and value.target_type in exact:
        value = value.expr
    return value is variable
