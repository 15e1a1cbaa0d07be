"""A reduction's arithmetic, and the IR that combines its states."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.compute import ReduceOperation
from hidet.ir.type import DataType

from .builder import STEPS_BETWEEN_CHECKPOINTS, Builder
from .evaluator import Evaluator
from .expressions import Expr, State, substitute, uses
from .integers import Int

# Each float32 addition can lose 6e-8 of the total. With at most this many in a row on each of five axes, the error
# stays within 1e-5.
LONGEST_FLOAT32_RUN = 32


@dataclass(frozen=True, eq=False)
class Monoid(ReduceOperation):
    """An associative `combined(left, right)` on states of one or more components."""

    identity: State
    left: State
    right: State
    combined: State
    commutative: bool = False
    idempotent: bool = False
    ranked: bool = False  # the last component is an index that only breaks ties, so it can be offset afterwards
    # Multiplying these components of two states by a weight multiplies the same components of their combination.
    scaled: tuple[int, ...] = ()

    @staticmethod
    def of(identity: Sequence[Expr], combine: Callable[[State, State], Sequence[Expr]], **properties: Any) -> Monoid:
        """The identity's constants give the state's types."""
        left, right = (tuple(expr.Var(side, part.type) for part in identity) for side in ("earlier", "later"))
        return Monoid(tuple(identity), left, right, tuple(combine(left, right)), **properties)

    @staticmethod
    def side_by_side(monoids: Sequence[Monoid]) -> Monoid:
        def combine(left: State, right: State) -> list[Expr]:
            combined: list[Expr] = []
            for monoid in monoids:
                span = slice(len(combined), len(combined) + len(monoid.left))
                combined += monoid.combine(left[span], right[span])
            return combined

        return Monoid.of(
            [part for monoid in monoids for part in monoid.identity],
            combine,
            commutative=all(monoid.commutative for monoid in monoids),
            idempotent=all(monoid.idempotent for monoid in monoids),
        )

    @property
    def types(self) -> list[DataType]:
        return [variable.type for variable in self.left]

    @property
    def state_bytes(self) -> int:
        return sum(dtype.nbytes for dtype in self.types)

    @property
    def is_sum(self) -> bool:
        (first, *others), variables = self.combined, {*self.left, *self.right}
        return not others and isinstance(first, expr.Add) and {first.a, first.b} == variables

    @property
    def is_exact(self) -> bool:
        """Whether every order of combining gives the same bits."""
        return self.commutative and (self.idempotent or not any(dtype.is_float() for dtype in self.types))

    def is_independent(self, part: int) -> bool:
        """Whether this component neither reads another nor is read by one."""
        operands = self.left[part], self.right[part]
        others = [variable for variable in (*self.left, *self.right) if variable not in set(operands)]
        rest = [formula for number, formula in enumerate(self.combined) if number != part]
        return not uses(self.combined[part : part + 1], others) and not uses(rest, operands)

    def adds(self, part: int) -> bool:
        """Whether this component is a plain sum of its own."""
        formula, operands = self.combined[part], {self.left[part], self.right[part]}
        return isinstance(formula, expr.Add) and {formula.a, formula.b} == operands and self.is_independent(part)

    def only(self, parts: Sequence[int]) -> Monoid:
        """The monoid of these components, which must not read the others."""
        fields = (
            [formulas[part] for part in parts] for formulas in (self.identity, self.left, self.right, self.combined)
        )
        scaled = tuple(parts.index(part) for part in self.scaled if part in parts)
        identity, left, right, combined = map(tuple, fields)
        return Monoid(identity, left, right, combined, self.commutative, self.idempotent, False, scaled)

    def __str__(self) -> str:
        return "fold"

    def combine(self, earlier: State, later: State) -> State:
        return substitute(self.combined, dict(zip((*self.left, *self.right), (*earlier, *later), strict=True)))

    def for_run_of(self, count: Int | None) -> Monoid:
        """This monoid, widened to float64 if a run of `count` combines in float32 would round too much."""
        short = isinstance(count, int) and count <= LONGEST_FLOAT32_RUN
        if short or self.idempotent or dtypes.float32 not in self.types:
            return self
        identity = [expr.Constant(c.value, dtypes.float64) if c.type == dtypes.float32 else c for c in self.identity]
        wide = Monoid.of(identity, self.combine)
        return replace(self, identity=wide.identity, left=wide.left, right=wide.right, combined=wide.combined)


class Folding:
    """Emits a monoid's operations, on scalars or on vectors of `count` lanes."""

    def __init__(self, builder: Builder, monoid: Monoid, count: int = 1) -> None:
        self.builder, self.monoid, self.count = builder, monoid, count

    def evaluator(self) -> Evaluator:
        return Evaluator(self.builder, self.count, {})

    def for_run_of(self, count: Int | None) -> Folding:
        monoid = self.monoid.for_run_of(count)
        return self if monoid is self.monoid else Folding(self.builder, monoid, self.count)

    def converted(self, state: State) -> State:
        return self.evaluator().results(state, self.monoid.types)

    def identity(self) -> State:
        return self.converted(self.monoid.identity)

    def accumulator(self) -> State:
        return self.builder.copy_state("total", self.identity())

    def combine(self, earlier: State, later: State) -> State:
        states = (*self.converted(earlier), *self.converted(later))
        bindings = dict(zip((*self.monoid.left, *self.monoid.right), states, strict=True))
        return Evaluator(self.builder, self.count, bindings).results(self.monoid.combined, self.monoid.types)

    def combine_all(self, states: Sequence[State]) -> State:
        return functools.reduce(self.combine, states)

    def assign(self, total: State, state: State) -> None:
        # Copy first, because one component's new value may be another's old value.
        self.builder.assign_state(total, self.builder.copy_state("next", state) if len(total) > 1 else state)

    def update(self, total: State, later: State) -> None:
        self.assign(total, self.combine(total, later))

    def fold(self, count: Int, read: Callable[[Int], State], bound: Int | None = None, unroll: int = 0) -> State:
        """Combines `read(0)` to `read(count - 1)` in order, a block at a time if there may be many."""
        builder, count = self.builder, self.builder.let("count", count)
        bound = count if isinstance(count, int) else bound
        wide = self.for_run_of(bound)
        length = STEPS_BETWEEN_CHECKPOINTS if wide is self else LONGEST_FLOAT32_RUN

        def run(first: Int, length: Int) -> State:
            total = self.accumulator()
            builder.each("step", length, lambda step: self.update(total, read(first + step)), unroll)
            return total

        if isinstance(bound, int) and bound <= length:
            with builder.when(bound > LONGEST_FLOAT32_RUN):
                builder.checkpoint(count)
            return run(0, count)
        total = wide.accumulator()
        with builder.blocks(count, length) as (first, steps):
            wide.update(total, run(first, steps))
        return builder.copy_state("total", self.converted(total))
