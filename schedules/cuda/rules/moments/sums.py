"""The arithmetic of second moments about a pivot that the rule chooses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hidet.ir import expr

from ....ir.builder import Builder
from ....ir.expressions import Expr, State, call
from ....ir.integers import Int
from ....ir.moments import Moments


class Sums(NamedTuple):
    count: Any  # an int if every tap is known to be present
    pivots: State
    firsts: State = ()  # these two are empty for a single tap, where they are 0
    seconds: State = ()


Read = Callable[[Sequence[Sequence[Int]]], list[Sums]]  # the sums at some local positions


class Arithmetic:
    def __init__(self, builder: Builder, moments: Moments, has_gaps: bool) -> None:
        self._builder, self._moments, self._has_gaps = builder, moments, has_gaps

    def _let(self, value: Any) -> Expr:
        return self._builder.var("t", self._moments.precision, self._number(value))

    def _number(self, value: Any) -> Expr:
        return expr.Constant(float(value), self._moments.precision) if isinstance(value, int | float) else value

    def _fused(self, a: Any, b: Expr, total: Expr | None) -> Expr:
        a = self._number(a)
        return self._let(expr.Multiply(a, b) if total is None else call("multiply_add", a, b, total))

    def _added(self, a: State, b: State) -> State:
        return tuple(self._let(expr.Add(*pair)) for pair in zip(a, b, strict=True)) if a else b

    def _share(self, count: Any) -> Expr:
        """Its reciprocal, or 0 where no tap counts."""
        if isinstance(count, int):
            return self._number(1 / count)
        return self._let(expr.IfThenElse(count != 0, expr.Div(self._number(1), count), self._number(0)))

    def mean_shifts(self, sums: Sums) -> State:
        """From each pivot to its input's mean."""
        share = self._share(sums.count)
        return tuple(self._fused(share, first, None) for first in sums.firsts)

    def mean_pivots(self, parts: Sequence[Sums]) -> State:
        """About the mean of these taps, and exactly their value if they are equal."""
        return self.total([Sums(part.count, part.pivots) for part in parts]).pivots

    def with_tap(self, sums: State, tap: Sums, pivots: State, weight: Expr | None = None) -> State:
        """The count, firsts and seconds about these pivots, with one more tap."""
        seconds = 1 + self._moments.inputs
        if weight is None:
            moved = self.moved(tap, pivots, sums[seconds:])
            return *self._added(sums[:seconds], (self._number(moved.count), *moved.firsts)), *moved.seconds
        moved = self.moved(tap, pivots)
        values = moved.count, *moved.firsts, *moved.seconds
        return tuple(self._fused(value, weight, total) for value, total in zip(values, sums, strict=True))

    def of_element(self, element: State) -> Sums:
        count, *pivots = (
            self._let(expr.Cast(part, self._moments.precision)) for part in element[: 1 + self._moments.inputs]
        )
        return Sums(count if self._has_gaps else 1, tuple(pivots))

    def moved(self, sums: Sums, pivots: State, onto: State = ()) -> Sums:
        """The same taps about other pivots. The seconds are added `onto` others, which saves an instruction."""
        gaps = [self._let(expr.Sub(*pair)) for pair in zip(sums.pivots, pivots, strict=True)]
        is_one = isinstance(sums.count, int) and sums.count == 1
        old = sums.firsts or [None] * len(gaps)
        firsts = gaps if is_one else [self._fused(sums.count, *pair) for pair in zip(gaps, old, strict=True)]
        seconds = []
        for (a, b), total in zip(
            self._moments.pairs, self._added(onto, sums.seconds) if sums.seconds else onto or [None] * 3, strict=False
        ):
            if not sums.firsts:
                seconds.append(self._fused(gaps[a], firsts[b], total))
            elif a == b:
                seconds.append(self._fused(gaps[a], self._let(expr.Add(old[a], firsts[a])), total))
            else:
                seconds.append(self._fused(gaps[a], old[b], self._fused(gaps[b], firsts[a], total)))
        return Sums(sums.count, pivots, tuple(firsts), tuple(seconds))

    def joined(self, near: Sums, far: Sums) -> Sums:
        """Both, about the pivots of the `near` taps unless there are none."""
        pivots = near.pivots
        if self._has_gaps:
            pivots = tuple(
                self._let(expr.IfThenElse(near.count > 0, *pair)) for pair in zip(pivots, far.pivots, strict=True)
            )
        count = self._let(expr.Add(near.count, far.count)) if self._has_gaps else near.count + far.count
        if far.pivots is pivots:
            return Sums(count, pivots, self._added(near.firsts, far.firsts), self._added(near.seconds, far.seconds))
        far = self.moved(far, pivots, near.seconds)
        return Sums(count, pivots, self._added(near.firsts, far.firsts), far.seconds)

    def centred(self, sums: Sums) -> Sums:
        """The same taps about their mean, as nearly as a float holds it."""
        if not sums.firsts:
            return sums
        share = self._share(sums.count)
        return self.moved(sums, tuple(self._fused(share, *pair) for pair in zip(sums.firsts, sums.pivots, strict=True)))

    def filled(self, sums: Sums) -> Sums:
        """With its zeros spelled out. They are NaN for a tap that is not finite."""
        return sums if sums.firsts else self.moved(sums, sums.pivots)

    def total(self, parts: Sequence[Sums]) -> Sums:
        return self.centred(functools.reduce(self.joined, parts))

    def as_state(self, sums: Sums) -> State:
        sums = self.filled(sums)
        return self._let(sums.count), *sums.pivots, *sums.firsts, *sums.seconds

    def of_state(self, state: State) -> Sums:
        inputs = self._moments.inputs
        return Sums(state[0], state[1 : 1 + inputs], state[1 + inputs : 1 + 2 * inputs], state[1 + 2 * inputs :])
