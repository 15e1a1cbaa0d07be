"""Recognises a reduction along one axis whose windows start and stop where the data says, or are cumulative."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from hidet.ir import expr

from ..ir.expressions import Expr, State, called, reads, substitute, uses, without_casts
from ..ir.integers import Int, product
from ..ir.monoid import Monoid
from ..ir.stage import Stage, Store, require, with_values
from ..nodes import BISECTION, Between, between_parts, folds, window_parts, with_states
from .guards import are_same
from .polynomial import Polynomial
from .ranges import Ranges
from .stages import ranges_of

_SHORTEST_SCAN = 16  # a shorter cumulative axis costs less tap by tap


@dataclass(frozen=True, eq=False)
class BoundedWindows:
    stage: Stage
    monoid: Monoid
    tap: Expr
    element: State  # in terms of the tap and the stage's coordinates
    stores: tuple[Store, ...]  # in terms of the total (`monoid.left`) and the coordinates
    output: Expr  # the coordinate that numbers the windows
    bounds: Between
    label: Expr | None = None  # if given, the bounds are the whole axis, and this names the one window that takes a tap

    @functools.cached_property
    def extents(self) -> dict[Expr, Int]:
        return dict(zip(self.stage.coords, self.stage.shape, strict=True))

    @property
    def outputs(self) -> Int:
        return self.extents[self.output]

    @property
    def channel(self) -> Expr | None:
        """The innermost coordinate, unless that is the output."""
        return None if self.stage.coords[-1] is self.output else self.stage.coords[-1]

    @property
    def channels(self) -> Int:
        return 1 if self.channel is None else self.extents[self.channel]

    @property
    def plane_extents(self) -> dict[Expr, Int]:
        """Every other coordinate."""
        return {coord: n for coord, n in self.extents.items() if coord is not self.output and coord is not self.channel}

    @property
    def planes(self) -> Int:
        return product(self.plane_extents.values())

    @functools.cached_property
    def ranges(self) -> Ranges:
        return ranges_of(self.stage).counting([self.tap], [self.bounds.size])

    @property
    def is_disjoint(self) -> bool:
        return self.bounds.order == "disjoint"

    @property
    def shares_elements(self) -> bool:
        """Whether a tap has the same state in every window that holds it."""
        return self.is_disjoint or not uses(self.element, [self.output])

    def slope_of(self, end: Expr) -> int | None:
        """How far this end moves from one output to the next, if that is constant."""
        found = self.ranges.polynomial(end)
        return None if found is None else found.slope(self.output)


def _cumulative(stage: Stage, fold: Expr) -> tuple[Between, State]:
    """hidet writes a scan with an extent that grows or shrinks, or else with a guard that compares tap and output."""
    (tap,), (extent,), state, outer = fold.axes, fold.shape, tuple(fold.value.args), ranges_of(stage)
    first, stop, ranges = Polynomial(), outer.polynomial(extent), outer.counting([tap], [extent])
    require(stop is not None and len(state) == 1, "the window is not cumulative")
    assert stop is not None
    choice = without_casts(state[0])
    if isinstance(choice, expr.IfThenElse) and isinstance(choice.cond, expr.LessThan | expr.LessEqual):
        gap, is_identity = ranges.gap(choice.cond), are_same(choice.else_expr, fold.reduce_operation.identity[0])
        if gap is not None and (slope := gap.slope(tap)) in (-1, 1) and is_identity:
            margin = gap - ranges.size(tap) * slope + isinstance(choice.cond, expr.LessEqual)
            first, limit = (margin * -1 + 1, stop) if slope > 0 else (first, margin)
            require(outer.never_negative(stop - limit), "the window is not cumulative")
            stop, state = limit, substitute(state, {choice: choice.then_expr})
    indices = (ranges.polynomial(index) for read in reads(state) for index in read.indices)
    if (index := next((each for each in indices if each is not None and each.slope(tap) == 1), None)) is not None:
        shift = index - ranges.size(tap)
        first, stop, state = (
            first + shift,
            stop + shift,
            ranges.normalised(substitute(state, {tap: tap - shift.as_int()})),
        )
    moving = [coord for coord in stage.coords if first.slope(coord) != 0 or stop.slope(coord) != 0]
    require(
        len(moving) == 1 and {first.slope(moving[0]), stop.slope(moving[0])} == {0, 1}, "the window is not cumulative"
    )
    outputs = stage.shape[[coord is moving[0] for coord in stage.coords].index(True)]
    require(not isinstance(outputs, int) or outputs >= _SHORTEST_SCAN, "the axis is short")
    require(outer.never_negative(first) and outer.never_negative(stop - first), "the window may leave its axis")
    low, high = (expr.convert(end.as_int()) for end in (first, stop))
    size = outer.size(substitute([high], {moving[0]: outputs - 1})[0]).as_int()
    return Between(low, high, size, "rising"), state


def bounded_windows(stage: Stage) -> BoundedWindows:
    found = folds(stage.values)
    require(len(found) == 1 and len(found[0].axes) == 1, "it is not one reduction along one axis")
    (fold,), label = found, None
    monoid, state, bounds = fold.reduce_operation, tuple(fold.value.args), between_parts(fold.shape[0])
    require(not window_parts(fold.shape[0]) and monoid is not BISECTION, "the data does not give the bounds")
    if bounds is None:
        bounds, state = _cumulative(stage, fold)
    ends = [bounds.first, bounds.stop]
    if bounds.order == "any":
        is_labelled = all(isinstance(part, expr.IfThenElse) and called(part.cond) == "points_to" for part in state)
        require(is_labelled and not uses(ends, stage.coords), "the bounds are in no order")
        (label, *ends), state = state[0].cond.args, tuple(part.then_expr for part in state)
    moving = [coord for coord in stage.coords if uses(ends, [coord])]
    require(len(moving) == 1, "the bounds do not move along one axis")
    stores = with_values(stage.stores, with_states(stage.values, {fold: monoid.left}))
    return BoundedWindows(stage, monoid, fold.axes[0], state, stores, moving[0], bounds, label)
