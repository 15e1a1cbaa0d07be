"""Rewrites one reduction as a window over a tensor, with an element that depends only on its position.

Only in that form can overlapping windows share work. Taps in the padding are taken out of the reduction, and their
contribution is added to its result instead. What depends on a tap's number is taken out too, as a stencil.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from hidet.ir import expr

from ..ir.builder import carrier, within
from ..ir.expressions import Expr, State, called, dependencies, index_var, reads, rewrite, substitute, uses, walk
from ..ir.integers import Int, is_exactly, product
from ..ir.monoid import Monoid
from ..ir.stage import Declined, Stage, require
from ..ir.stencil import Stencil
from ..nodes import cast, folds, points_to, real_taps, select, window_parts
from .borders import with_borders
from .domains import Domain, with_taps
from .geometry import Dimension, dimension_of
from .guards import are_same, decided, proved_inside
from .polynomial import Polynomial
from .ranges import Ranges
from .stages import ranges_of
from .stencils import as_weighing, factored, numbered, with_footprint

_NOT_THE_BOUNDS = "a guard is not the input's bounds"
_TAPS_PER_OUTPUT = 4
_Layout = list[tuple[Int, Polynomial]]  # each dimension's size and index


@dataclass(frozen=True)
class Lifted:
    dimensions: list[Dimension]
    monoid: Monoid
    element: State  # in terms of the positions; each read that is not `protected` is of a source
    result: State  # in terms of the stage's coordinates, and of `monoid.left` as the real taps' total
    stencil: Stencil | None = None  # it has a tap number for each dimension


@functools.cache
def _position(dimension: int) -> Expr:
    return index_var("position")


def _dimensions_that_matter(read: Expr, ranges: Ranges) -> list[int]:
    tensor = read.base
    return [
        number
        for number, (size, index) in enumerate(zip(tensor.sizes, read.indices, strict=True))
        if not is_exactly(size, 1) or ranges.polynomial(index) != 0 or (tensor.view and tensor.view[number].mode)
    ]


def _layout(read: Expr, ranges: Ranges) -> _Layout:
    require(all(ranges.polynomial(index) is not None for index in read.indices), "an index depends on the data")
    return [(read.base.sizes[n], ranges.size(read.indices[n])) for n in _dimensions_that_matter(read, ranges)]


def sources_of(domain: Domain) -> list[Expr]:
    """The reads that could give the fold its geometry."""
    unchecked = [read for read in reads([*domain.state, *domain.guides]) if not read.protected]
    return [read for read in unchecked if not domain.extents or uses([read], domain.extents)]


class _Lifting:
    def __init__(self, stage: Stage, domain: Domain) -> None:
        self.monoid, self.taps = domain.monoid, domain.extents
        self.numbers = {tap: index_var("number") for tap in self.taps}
        asked = {node: node.args[1] for node in walk(domain.state) if called(node) == "tap_number"}
        self.ranges = with_taps(ranges_of(stage), self.taps).where(dict.fromkeys(self.numbers.values(), (None, None)))
        state = substitute(domain.state, {node: self.numbers[tap] for node, tap in asked.items()})
        state = with_borders(state, dict(zip(stage.coords, stage.shape, strict=True)) | self.taps, self.ranges)
        self.state = self.ranges.normalised(decided(state, self.ranges))
        require(not folds([*self.state, *map(expr.convert, self.taps.values())]), "a reduction lies inside another")
        candidates = [_layout(read, self.ranges) for read in sources_of(replace(domain, state=self.state))]
        require(candidates, "the reduction reads no tensor at its taps")
        self.layout = max(candidates, key=lambda layout: sum(len(index.variables()) for _, index in layout))
        require(self.layout and not any(is_exactly(size, 0) for size, _ in self.layout), "the input is empty or scalar")
        shape = {coord: n for coord, n in zip(stage.coords, stage.shape, strict=True) if not is_exactly(n, 1)}
        self.dimensions = [
            dimension_of(index, size, _position(number), shape, self.taps, self.ranges)
            for number, (size, index) in enumerate(self.layout)
        ]
        moved = [variable for d in self.dimensions for variable in (d.coord, d.tap) if variable is not None]
        require(len(set(moved)) == len(moved), "a variable moves along several dimensions at once")
        require(len(moved) == len(shape) + len(self.taps), "no one read moves with every tap and every output")
        in_order = all(a is b for a, b in zip(self.taps, (v for v in moved if v in self.taps), strict=True))
        require(
            self.monoid.commutative or (in_order and all(map(window_parts, self.taps.values()))), "taps are reordered"
        )
        self.positions = [dimension.position for dimension in self.dimensions]
        self.solved = {variable: value for d in self.dimensions for variable, value in d.solved.items()}
        self.kernels: dict[Expr, int] = {
            self.numbers.get(d.tap, index_var("number")): d.axis.kernel for d in self.dimensions
        }
        self.ranges = self.ranges.counting(list(self.kernels), list(self.kernels.values()))
        self.inside = self.ranges.where({d.position: d.inside for d in self.dimensions}, self.solved)

    def _is_source(self, read: Expr) -> bool:
        lifted_fold, main = (
            [(self.ranges.size(n), at) for n, at in layout] for layout in (_layout(read, self.ranges), self.layout)
        )
        return lifted_fold == main

    def _of_positions(self, state: State) -> State:
        plane = Ranges().counting(self.positions, [size for size, _ in self.layout])
        plane = plane.counting(list(self.kernels), list(self.kernels.values()))
        pooled = {dimension.position for dimension in self.dimensions if not dimension.is_carried}
        for gap in map(self.inside.gap, walk(state)):
            require(gap is None or pooled.isdisjoint(gap.variables()), _NOT_THE_BOUNDS)

        def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
            if called(node) == "points_to" and not uses(node.args[1:], self.taps):
                return points_to(rewritten(node.args[0]), node.args[1])
            if isinstance(node, expr.TensorElement) and not node.protected:
                if self._is_source(node):
                    view = node.base.view and [node.base.view[n] for n in _dimensions_that_matter(node, self.ranges)]
                    return node.base.viewed([size for size, _ in self.layout], view).at(self.positions)
                return proved_inside(node.base.at([*map(rewritten, node.indices)]), plane)
            index = None if isinstance(node, expr.Constant) else self.inside.polynomial(node)
            if index is None:
                return None
            shared = index.is_integral and index.variables() <= {*self.positions, *self.kernels}
            require(shared, "an element's value depends on which window reads it")
            return expr.convert(index.as_int())

        return rewrite(state, change)

    def _ranked_by_position(self, state: State) -> tuple[State, State]:
        """Makes an arg_reduce track absolute positions, which windows can share.

        The window's start is subtracted later.
        """
        *values, total = self.monoid.left
        rank = self.inside.size(state[-1])
        scale = math.lcm(*(coefficient.denominator for coefficient in rank.terms.values()))
        moving = Polynomial(term for term in rank.terms.items() if Polynomial([term]).variables() & set(self.positions))
        restored = (total + ((rank - moving) * scale).as_int()) // scale
        result = select(total == self.monoid.identity[-1], total, restored)
        return (*state[:-1], expr.convert((moving * scale).as_int())), (*values, result)

    def _fill(self, state: State) -> State | None:
        """The state of a tap in the padding, or None if that is the identity."""
        anywhere = dict.fromkeys(self.positions, (None, None))
        fills = [
            decided(state, self.ranges.where({**anywhere, dimension.position: side}, self.solved))
            for dimension in self.dimensions
            for side in dimension.outside
        ]
        if all(all(map(are_same, fill, self.monoid.identity)) for fill in fills):
            return None
        for fill in fills:
            constant = not uses(fill[: len(fill) - self.monoid.ranked], [*self.taps, *self.kernels])
            require(constant and all(map(are_same, fill, fills[0])), f"{_NOT_THE_BOUNDS}, or there is none")
        return tuple(map(cast, fills[0], self.monoid.types))

    def _with_padding(self, total: State, fill: State) -> State:
        monoid, padded = self.monoid, [dimension for dimension in self.dimensions if dimension.outside]
        kernels = {d.position: d.axis.kernel for d in padded if d.axis.slides}
        require(len(kernels) == len(padded), "taps outside an adaptive bin change its result")
        real = {d.position: real_taps(d.axis, d.output) for d in self.dimensions if not d.is_carried}
        if monoid.is_sum:
            counts = ([kernels.get(position, taps) for position, taps in real.items()], real.values())
            missing = expr.Sub(*(product(cast(taps, monoid.types[0]) for taps in factors) for factors in counts))
            return (select(missing == 0, total[0], expr.Add(total[0], expr.Multiply(fill[0], missing))),)
        if not (monoid.idempotent and monoid.commutative):
            raise Declined("the padding is not the reduction's identity")
        extra = monoid.identity
        for dimension in padded:
            taps, fill_total = real[dimension.position], fill
            if monoid.ranked:
                first_padded = select(within(dimension.first, dimension.axis.size), taps, 0)
                fill_total = monoid.combine(
                    extra, substitute(fill, dict.fromkeys(self.taps, 0) | {dimension.tap: first_padded})
                )
            extra = tuple(
                select(taps < kernels[dimension.position], a, b) for a, b in zip(fill_total, extra, strict=True)
            )
        return monoid.combine(total, extra)

    def _with_tap_numbers(self) -> State:
        """The state with tap numbers in place of the taps of plain loops, wherever no output is involved."""
        numbers: dict[Expr, Int] = {}
        for d, number, (_, index) in zip(self.dimensions, self.kernels, self.layout, strict=True):
            if d.axis.slides and d.coord is not None and d.tap is not None and not window_parts(self.taps[d.tap]):
                numbers[d.tap] = number if (index.slope(d.tap) or 0) > 0 else d.axis.kernel - 1 - number
        outputs = [d.coord for d in self.dimensions if d.coord is not None and not d.is_carried]
        return self.state if self.monoid.ranked else numbered(self.state, numbers, outputs, self.ranges)

    def _with_centres(self, state: State) -> tuple[State, dict[Expr, Expr]]:
        """Replaces with a variable each value that is read for the output, and is the same at all its taps."""
        outputs = {d.coord for d in self.dimensions if d.coord is not None and not d.is_carried}
        made_from, centres = dependencies(state, [*outputs, *self.taps, *self.kernels]), dict[Expr, Expr]()

        def change(node: Expr, _: object) -> Expr | None:
            if not (made_from[node] and made_from[node] <= outputs and isinstance(node, expr.TensorElement)):
                return None
            centres[variable := expr.Var("centre", carrier(node.base.dtype))] = (
                node if node.protected else proved_inside(node, self.ranges)
            )
            return variable

        return rewrite(state, change), centres

    def _lifted_stencil(self, state: State, centres: Mapping[Expr, Expr]) -> Lifted:
        require(all(d.axis.is_periodic for d in self.dimensions), "taps differ in a window that does not slide")
        outputs = product(d.axis.out for d in self.dimensions if not d.is_carried)
        if isinstance(outputs, int) and not any(map(window_parts, self.taps.values())):
            require(
                outputs * _TAPS_PER_OUTPUT > product(self.kernels.values()), "a few long dot products are not a stencil"
            )
        monoid, numbers = self.monoid, tuple(self.kernels)
        footprint, state = with_footprint(state, monoid, self.kernels, self.ranges)
        moving = [v for d in self.dimensions if not d.is_carried for v in (d.coord, d.tap) if v is not None]
        if not centres and (linear := factored(state, monoid, numbers, moving, is_box=footprint is None)):
            state, weighings = linear
            element, fill = self._of_positions(decided(state, self.inside)), self._fill(state)
            weighings = tuple(w.with_weights(self._of_positions(tuple(w.weights.values()))) for w in weighings)
            padding = fill or monoid.identity
        else:
            fill, is_padded = self._fill(state), any(d.axis.is_padded for d in self.dimensions if not d.is_carried)
            pooled = [d.position for d in self.dimensions if not d.is_carried]
            state, outside = self._of_positions(decided(state, self.inside)), fill or monoid.identity
            element, weighing = as_weighing(state, monoid, numbers, pooled, outside if is_padded else None, centres)
            weighings, padding = (weighing,), tuple(expr.Constant(0, value.type) for value in weighing.inputs)
        require(not reads(fill or ()), "the padding is read from a tensor")
        stencil = Stencil(numbers, footprint, weighings, padding, fill is None, centres)
        return Lifted(self.dimensions, monoid, element, monoid.left, stencil)

    def lifted(self) -> Lifted:
        state, centres = self._with_centres(self._with_tap_numbers())
        if centres or uses(state, self.kernels):
            return self._lifted_stencil(state, centres)
        state, result = decided(self.state, self.inside), self.monoid.left
        if self.monoid.ranked:
            state, result = self._ranked_by_position(state)
        element, fill = self._of_positions(state), self._fill(self.state)
        return Lifted(self.dimensions, self.monoid, element, self._with_padding(result, fill) if fill else result)


def lift(stage: Stage, domains: Sequence[Domain]) -> list[Lifted]:
    outer = ranges_of(stage)

    def guided(domain: Domain) -> Domain:
        def extents(of: Domain) -> list[Polynomial | None]:
            return [outer.polynomial(extent) for extent in of.extents.values()]

        for other in domains:
            if not sources_of(domain) and extents(other) == extents(domain):
                taps = dict(zip(other.extents, domain.extents, strict=True))
                domain = replace(domain, guides=substitute(sources_of(other), taps))
        return domain

    return [_Lifting(stage, guided(domain).untangled(outer)).lifted() for domain in domains]
