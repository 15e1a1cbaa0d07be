"""The transpose of a read: for each element of a tensor, the sum over the loop iterations that read it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.domains import Domain, with_taps
from ..analysis.geometry import dimension_of
from ..analysis.plain_hidet import monoid_of
from ..analysis.ranges import Ranges
from ..ir.builder import Condition, all_of, within
from ..ir.expressions import Expr, index_var, substitute
from ..ir.integers import Int, flatten, is_exactly, least, most, product, unflatten
from ..ir.stage import Declined, Stage, Store, Tensor, require, workspace
from ..ir.views import ViewAxis
from ..nodes import cast, fold, select, window


@dataclass(frozen=True)
class Loops:
    """What surrounds an expression: a stage's coordinates, a reduction's taps, and the conditions of its branches."""

    coords: Mapping[Expr, Int]
    taps: Mapping[Expr, Int] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()

    @property
    def ranges(self) -> Ranges:
        return with_taps(Ranges().counting(list(self.coords), list(self.coords.values())), self.taps)


class _Solution:
    """Solves each index of a read for one loop variable. The other variables remain as the loops of a sum."""

    def __init__(self, read: Expr, loops: Loops, positions: Sequence[Expr]) -> None:
        self._loops, self._ranges = loops, loops.ranges
        self.remaining: dict[Expr, Int] = {**loops.coords, **loops.taps}
        self.solved: dict[Expr, Int] = {}
        self.conditions: list[Condition] = []
        sizes, shape = read.base.sizes, list(loops.coords.values())
        require(
            all(self._ranges.polynomial(index) is not None for index in read.indices), "an index depends on the data"
        )
        flat = ((read.indices, sizes), (list(loops.coords), shape), ([product(sizes)], [1]), ([product(shape)], [1]))
        offset, read_offset, length, iterations = (self._ranges.size(flatten(*pair)) for pair in flat)
        if offset == read_offset and length == iterations and len(sizes) != len(shape) and not loops.taps:  # a reshape
            self.solved, self.remaining = (
                dict(zip(loops.coords, unflatten(flatten(positions, sizes), shape), strict=True)),
                {},
            )
            return
        for index, size, position in zip(read.indices, sizes, positions, strict=True):
            if not is_exactly(size, 1):
                self._solve(index, size, position)

    def _unknown(self, index: Expr, size: Int, position: Expr) -> Expr | None:
        """A window is solved for its tap, and its coordinate then runs over the windows that cover the position."""
        polynomial = self._ranges.size(index)
        with contextlib.suppress(Declined):
            found = dimension_of(polynomial, size, position, self._loops.coords, self._loops.taps, self._ranges)
            is_free = all(variable is not None and variable in self.remaining for variable in (found.coord, found.tap))
            if is_free and not found.is_flipped:
                self.remaining[found.coord] = window(found.axis.transposed(), position)
                return found.tap
        return next((variable for variable in self.remaining if polynomial.slope(variable)), None)

    def _solve(self, index: Expr, size: Int, position: Expr) -> None:
        unknown = self._unknown(index, size, position)
        if unknown is None:
            require(
                self._ranges.size(index).variables().isdisjoint(self.remaining),
                "an index does not move by a constant step",
            )
            self.conditions.append(expr.Equal(expr.convert(index), position))
            return
        step, (rest,) = (
            self._ranges.size(index).slope(unknown) or 1,
            substitute(self._ranges.normalised([index]), {unknown: 0}),
        )
        distance = position - rest if step > 0 else rest - position
        self.solved[unknown], extent = distance // abs(step), {**self._loops.coords, **self._loops.taps}[unknown]
        self.conditions += [within(distance, extent * abs(step)), abs(step) == 1 or distance % abs(step) == 0]
        del self.remaining[unknown]

    def placed(self, value: Int) -> Expr:
        for _ in self.solved:  # one solution may mention a variable that was solved later
            (value,) = substitute([value], self.solved)
        return expr.convert(value)


def _summed(value: Expr, loops: Mapping[Expr, Int], dtype: DataType) -> Expr:
    return fold(monoid_of("sum", dtype), loops, [value])[0] if loops else value


def _stage(tensor: Tensor, coords: Sequence[Expr], value: Expr) -> Stage:
    return Stage(tuple(coords), tensor.sizes, (Store.at(tensor, coords, value),))


def _stored_index(view: ViewAxis, position: Int) -> Int:
    if view.mode == "nearest":
        return least(most(position - view.begin, 0), view.size - 1)
    period = {"wrap": view.size, "reflect": 2 * view.size, "mirror": max(2 * view.size - 2, 1)}[view.mode]
    phase = (position + -view.begin % period) % period
    return phase if view.mode == "wrap" else least(phase, period - (view.mode == "reflect") - phase)


def _with_digits_apart(read: Expr, gradient: Expr, loops: Loops) -> tuple[Expr, Expr, Loops]:
    """Splits a coordinate that is used as `n // k` and `n % k`, as in flattening and upsampling."""
    domain = Domain(monoid_of("sum", dtypes.int64), dict(loops.coords), (read, gradient, *loops.guards))
    domain = domain if loops.taps else domain.untangled(Ranges())
    read, gradient, *guards = domain.state
    return read, gradient, Loops(domain.extents, loops.taps, tuple(guards))


def _folded_in(padded: Tensor, number: int, read: Expr) -> Stage:
    """Adds each position in the border along one dimension to the element that it repeats."""
    view, coords, tap = read.base.view[number], [index_var("at") for _ in padded.sizes], index_var("tap")

    def at(position: Int) -> Expr:
        return padded.at([*coords[:number], position, *coords[number + 1 :]])

    outside, zero = tap + select(tap < view.begin, 0, view.size), cast(0, padded.dtype)
    repeated = select(expr.Equal(_stored_index(view, outside), coords[number]), at(outside), zero)
    total = expr.Add(
        at(coords[number] + view.begin), _summed(repeated, {tap: padded.sizes[number] - view.size}, padded.dtype)
    )
    return _stage(
        workspace(padded.dtype, [*padded.sizes[:number], view.size, *padded.sizes[number + 1 :]]), coords, total
    )


def transposed(read: Expr, gradient: Expr, loops: Loops, dtype: DataType) -> list[Stage]:
    """The last of these stages stores what the read adds to the gradient of its tensor."""
    read, gradient, loops = _with_digits_apart(read, gradient, loops)
    positions = [index_var("at") for _ in read.indices]
    solution, value, zero = _Solution(read, loops, positions), cast(gradient, dtype), cast(0, dtype)
    for condition in reversed([all_of(*solution.conditions), *loops.guards]):
        value = value if condition is True else select(condition, value, zero)
    remaining = {variable: solution.placed(extent) for variable, extent in solution.remaining.items()}
    stages = [_stage(workspace(dtype, read.base.sizes), positions, _summed(solution.placed(value), remaining, dtype))]
    for number in (number for number, axis in enumerate(read.base.view) if axis.mode):
        stages.append(_folded_in(stages[-1].stores[0].tensor, number, read))
    return stages
