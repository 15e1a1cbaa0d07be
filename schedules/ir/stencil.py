"""What tells a window's taps apart: a footprint that leaves some out, and weights that differ between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hidet.ir import expr

from .evaluator import Evaluator
from .expressions import Expr, State, call, substitute, uses
from .monoid import Folding, Monoid


@dataclass(frozen=True, eq=False)
class Weighing:
    """Turns a value that windows share into the state of one tap: `formula`, in terms of `inputs` and `weights`."""

    inputs: State
    weights: Mapping[Expr, Expr]  # each variable's value, which depends on tap numbers and on the plane or channel
    formula: State
    is_linear: bool = False  # it multiplies a state's components, so it may be applied to a partial total instead

    def depends_on(self, variable: Expr) -> bool:
        return uses(self.weights.values(), [variable])

    def applied(self, inputs: Sequence[Expr]) -> State:
        return substitute(self.formula, {**dict(zip(self.inputs, inputs, strict=True)), **self.weights})

    def substituted(self, values: Mapping[Expr, Any]) -> Weighing:
        return self.with_weights(substitute(self.weights.values(), values))

    def with_weights(self, values: Sequence[Expr]) -> Weighing:
        return replace(self, weights=dict(zip(self.weights, values, strict=True)))

    def at_tap(self, folding: Folding, inputs: State, weights: Sequence[Expr], centres: Mapping[Expr, Expr]) -> State:
        """Emits the tap's state, given the values of the stencil's centres."""
        bindings = dict(zip((*self.inputs, *self.weights), (*inputs, *weights), strict=True)) | dict(centres)
        return Evaluator(folding.builder, folding.count, bindings).results(self.formula, folding.monoid.types)

    def accumulated(self, folding: Folding, total: State | None, inputs: State, weights: Sequence[Expr]) -> State:
        """Emits the tap's state, combined after `total` if there is one."""
        monoid = folding.monoid
        bindings = dict(zip((*self.inputs, *self.weights), (*inputs, *weights), strict=True))
        bindings |= zip(monoid.left, total or (), strict=False)
        formula = self.formula if total is None else _combined(self, monoid)
        return Evaluator(folding.builder, folding.count, bindings).results(formula, monoid.types)


@functools.lru_cache(16)
def _combined(weighing: Weighing, monoid: Monoid) -> State:
    """`combine(total, tap)`, with a fused multiply-add for each weighted sum."""
    combined = monoid.combine(monoid.left, weighing.formula)
    return tuple(
        call("multiply_add", tap.a, tap.b, monoid.left[part])
        if weighing.is_linear and monoid.adds(part) and isinstance(tap, expr.Multiply)
        else combined[part]
        for part, tap in enumerate(weighing.formula)
    )


@dataclass(frozen=True, eq=False)
class Stencil:
    """A tap's state is the window's element, passed through each of the `weighings` in turn."""

    numbers: State  # for each axis, a variable for the tap's number
    footprint: Any  # None, or a boolean array with a dimension for each axis
    weighings: tuple[Weighing, ...]
    padding: State  # the element of a tap outside the input
    pads_with_identity: bool = True  # whether such a tap adds nothing
    # The variables of the one weighing that depend on which output a tap serves, and their values at that output.
    centres: Mapping[Expr, Expr] = field(default_factory=dict)

    def axes_of(self, weighing: Weighing) -> list[int]:
        return [axis for axis, number in enumerate(self.numbers) if weighing.depends_on(number)]

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether the axes can be reduced one at a time. If not, there is at most one weighing."""
        return self.footprint is None and all(w.is_linear and len(self.axes_of(w)) == 1 for w in self.weighings)

    def along(self, axis: int) -> Weighing | None:
        """A separable stencil's weighing for this axis."""
        return next((weighing for weighing in self.weighings if weighing.depends_on(self.numbers[axis])), None)

    def only(self, axes: Collection[int]) -> Stencil | None:
        """The part of a separable stencil that lies along these axes."""
        weighings = tuple(filter(None, map(self.along, axes)))
        return replace(self, weighings=weighings) if weighings else None

    def with_weighings(self, weighings: tuple[Weighing, ...], change: Callable[[State], State]) -> Stencil:
        """`change` is applied to the values of the centres."""
        centres = dict(zip(self.centres, change(tuple(self.centres.values())), strict=True))
        return replace(self, weighings=weighings, centres=centres)

    def substituted(self, values: Mapping[Expr, Any]) -> Stencil:
        weighings = tuple(weighing.substituted(values) for weighing in self.weighings)
        return self.with_weighings(weighings, lambda centres: substitute(centres, values))
