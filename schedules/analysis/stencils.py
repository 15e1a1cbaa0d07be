"""Separates what depends on a tap's number, which is a footprint or weights, from what overlapping windows share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..ir.builder import Builder, carrier
from ..ir.evaluator import Evaluator, dtype_of
from ..ir.expressions import (
    Expr,
    Interner,
    State,
    children,
    dependencies,
    rewrite,
    substitute,
    uses,
    walk,
)
from ..ir.integers import product
from ..ir.monoid import Monoid
from ..ir.stage import require
from ..ir.stencil import Weighing
from ..nodes import cast, counted, select
from .guards import are_same, decided, literal
from .ranges import Ranges
from .tabulation import tabulated

_COMPARISONS = expr.LessThan | expr.LessEqual | expr.Equal | expr.NotEqual
_MOST_TAPS = 1 << 22
_MOST_CASES = 64  # of the distinct ways in which the guards on tap numbers come out


def numbered(state: State, numbers: Mapping[Expr, Any], outputs: Collection[Expr], ranges: Ranges) -> State:
    """Rewrites each index or guard that depends on taps, but not on which of the `outputs` reads them, by `numbers`."""

    def change(node: Expr, _: object) -> Expr | None:
        index = ranges.gap(node) if isinstance(node, _COMPARISONS) else ranges.polynomial(node)
        if index is None:
            return None
        return substitute([node], numbers)[0] if index.variables().isdisjoint(outputs) else node

    return rewrite(state, change)


def with_footprint(state: State, monoid: Monoid, kernels: Mapping[Expr, int], ranges: Ranges) -> tuple[Any, State]:
    """Evaluates the guards on tap numbers at every tap. Returns the footprint or None, and the state inside it."""
    require(product(kernels.values()) <= _MOST_TAPS, "the window has too many taps to list")
    grids = dict(zip(kernels, np.ix_(*map(np.arange, kernels.values())), strict=True))
    guards = [node for node in walk(state) if isinstance(node, _COMPARISONS) and uses([node], kernels)]
    tables = {guard: table for guard in guards if (table := tabulated(guard, grids)) is not None}
    if not tables:
        return None, state
    shape = tuple(kernels.values())
    outcomes = np.stack([np.broadcast_to(table, shape).ravel() for table in tables.values()], axis=1)
    cases, case_of_tap = np.unique(outcomes, axis=0, return_inverse=True)
    if len(cases) > _MOST_CASES:
        return None, state
    states = [decided(substitute(state, dict(zip(tables, map(bool, case), strict=True))), ranges) for case in cases]
    counts = [not all(map(are_same, case_state, monoid.identity)) for case_state in states]
    inside = [case_state for case_state, is_inside in zip(states, counts, strict=True) if is_inside]
    if not inside or not all(all(map(are_same, case_state, inside[0])) for case_state in inside):
        return None, state
    return None if all(counts) else np.array(counts)[case_of_tap.ravel()].reshape(shape), inside[0]


class _Product(NamedTuple):
    shared: Expr | None  # the factor that does not depend on tap numbers; None stands for 1
    weights: list[Expr]


def _product(
    node: Expr, parts: Sequence[_Product | None], numbers: frozenset[Expr], made_from: Mapping[Expr, frozenset[Expr]]
) -> _Product | None:
    """The node as a product of a shared factor and of weights, which depend on tap numbers but not on positions.

    `parts` are its last two children in that form.
    """
    if numbers.isdisjoint(made_from[node]):
        return _Product(node, [])
    if isinstance(node, expr.Multiply) and parts[0] and parts[1]:
        a, b = parts[0].shared, parts[1].shared
        shared = b if a is None else a if b is None else expr.Multiply(a, b)
        return _Product(shared, parts[0].weights + parts[1].weights)
    if isinstance(node, expr.Cast) and node.target_type in (dtypes.float32, dtypes.float64) and parts[0]:
        return _Product(None if parts[0].shared is None else cast(parts[0].shared, node.target_type), parts[0].weights)
    if made_from[node] <= numbers:
        return _Product(None, [node])
    if isinstance(node, expr.IfThenElse) and numbers.isdisjoint(made_from[node.cond]):
        for taken, zero in ((0, node.else_expr), (1, node.then_expr)):
            if literal(zero) == 0 and (branch := parts[taken]):
                branches = 1 if branch.shared is None else branch.shared, zero
                return _Product(select(node.cond, *branches[:: -1 if taken else 1]), branch.weights)
    return None


def _variables(types: Sequence[DataType], hint: str) -> State:
    return tuple(expr.Var(hint, dtype) for dtype in types)


def _scaling(monoid: Monoid, weights: Sequence[Sequence[Expr]]) -> Weighing:
    """The weighing that multiplies each component by the product of its `weights`."""
    inputs, variables, formula, intern = _variables(monoid.types, "shared"), dict[Expr, Expr](), [], Interner()
    for value, factors in zip(inputs, weights, strict=True):
        if factors:
            (weight,) = intern([functools.reduce(expr.Multiply, (cast(each, value.type) for each in factors))])
            value = expr.Multiply(variables.setdefault(weight, expr.Var("weight", value.type)), value)
        formula.append(value)
    return Weighing(inputs, {variable: weight for weight, variable in variables.items()}, tuple(formula), True)


def factored(
    state: State, monoid: Monoid, numbers: Sequence[Expr], positions: Sequence[Expr], is_box: bool
) -> tuple[State, tuple[Weighing, ...]] | None:
    """Takes weights out of the state as factors, if the monoid allows. In a box, each axis may get its own."""
    made_from = dependencies(state, [*numbers, *positions])
    found: dict[Expr, _Product | None] = {}
    for node in made_from:
        found[node] = _product(node, [found[child] for child in children(node)[-2:]], frozenset(numbers), made_from)
    products = [factored_part for part in state if (factored_part := found[part])]
    if len(products) < len(state):
        return None
    for part, factored_part in enumerate(products):
        if part in monoid.scaled:
            first = products[monoid.scaled[0]].weights
            if len(factored_part.weights) != len(first) or not all(map(are_same, factored_part.weights, first)):
                return None
        elif factored_part.weights and not monoid.adds(part):
            return None
    shared = tuple(cast(1 if p.shared is None else p.shared, t) for p, t in zip(products, monoid.types, strict=True))
    groups = [[factored_part.weights for factored_part in products]]
    if is_box and all(len(made_from[weight]) == 1 for factored_part in products for weight in factored_part.weights):
        groups = [
            [[w for w in factored_part.weights if number in made_from[w]] for factored_part in products]
            for number in numbers
        ]
    return shared, tuple(_scaling(monoid, group) for group in groups if any(group))


class _TypeProbe(Evaluator):
    """Only the types of what it emits matter, so a read stands for any value of its tensor's type."""

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, expr.TensorElement):
            return expr.Var("x", carrier(node.base.dtype))
        return expr.Var("taps", dtypes.int64) if counted(node) is not None else super().visit(node)


def stored_type_of(node: Expr) -> DataType:
    """The type in which an expression's value is kept in memory."""
    dtype = dtype_of(_TypeProbe(Builder(), 1, {})(node))
    return dtypes.int32 if dtype == dtypes.boolean else dtype


def as_weighing(
    state: State,
    monoid: Monoid,
    numbers: Sequence[Expr],
    positions: Sequence[Expr],
    fill: State | None,
    centres: Collection[Expr],
) -> tuple[State, Weighing]:
    """Splits any state into the values that windows share, and a weighing of those.

    With a `fill`, one more shared value says whether the tap is real. In the padding, all of them are 0.
    """
    state = Interner()(state)
    made_from, shared, weights = (
        dependencies(state, [*numbers, *positions, *centres]),
        dict[Expr, Expr](),
        dict[Expr, Expr](),
    )

    def change(node: Expr, _: Callable[[Expr], Expr]) -> Expr | None:
        if isinstance(node, expr.Constant):
            return node
        if not made_from[node].isdisjoint(centres):
            return None
        is_weight = made_from[node] <= set(numbers)
        if is_weight or made_from[node].isdisjoint(numbers):
            variable = expr.Var("weight" if is_weight else "shared", stored_type_of(node))
            (weights if is_weight else shared)[variable] = cast(node, variable.type)
            return variable
        require(not isinstance(node, expr.TensorElement), "a read depends on both the tap and its position")
        return None

    formula = rewrite(state, change)
    if fill is not None:
        shared[is_real := expr.Var("is_real", monoid.types[0])] = cast(1, monoid.types[0])
        formula = tuple(select(is_real != 0, a, b) for a, b in zip(formula, fill, strict=True))
    return tuple(shared.values()), Weighing(tuple(shared), weights, formula)
