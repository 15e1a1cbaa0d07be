"""Straight-line code for the patch of outputs that one thread computes. Each load and partial total is emitted once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir import dtypes

from ...algorithms.selecting import Column, Selector, columns_of, is_always_usual
from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, all_of, c_type, stored_type
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, product, replaced
from ...ir.selection import Selection
from ...ir.stencil import Stencil, Weighing
from ...shared.access import Access
from .patterns import TapPattern, early_outputs, first_origin, pattern_of
from .runs import TapLoader, element_of, per_access, pointer_into, run_type, store_run
from .traits import traits_of
from .views import ViewTapLoader, row_run, row_shift

Offsets = tuple[int, ...]
_CARRIED = TapPattern()


def pitches_of(sizes: Sequence[Int]) -> list[Int]:
    return [product(sizes[index + 1 :]) for index in range(len(sizes))]


@dataclass(frozen=True)
class PatchShape:
    """The outputs of one thread. It reduces the axes in `order`, and leaves the others as they are."""

    reduction: WindowReduction
    order: tuple[int, ...]
    extents: Offsets

    @functools.cached_property
    def lines(self) -> list[TapPattern]:
        axes, monoid = self.reduction.axes, self.reduction.monoid
        return [pattern_of(axis, monoid) if index in self.order else _CARRIED for index, axis in enumerate(axes)]

    @functools.cached_property
    def reads(self) -> list[Offsets]:
        return [line.reads(extent) for line, extent in zip(self.lines, self.extents, strict=True)]

    @functools.cached_property
    def steps(self) -> list[int]:
        """How far apart the origins of neighbouring patches are."""
        return [line.travel(extent) for line, extent in zip(self.lines, self.extents, strict=True)]

    def packs(self, run: int) -> bool:
        """Whether half-precision values are combined in packed pairs, until the last axis is reduced."""
        return bool(traits_of(self.reduction).packed) and run > 1

    def load_run(self, *multiples: Int) -> int:
        """The vector length for loads from global memory."""
        return row_run(self.reduction, self.steps[-1], *multiples)

    def patches(self) -> list[Int]:
        """How many patches cover a plane's outputs, along each axis."""
        axes = self.reduction.axes
        return [ceil_div(axis.out + early_outputs(axis), n) for axis, n in zip(axes, self.extents, strict=True)]


@dataclass(frozen=True)
class Place:
    """Where a thread's patch lies. `origins` bounds every thread's origin along each axis, where that is known."""

    plane: Int
    origin: Sequence[Int]
    corner: Sequence[Int]
    origins: Sequence[tuple[Int, Int]]

    @staticmethod
    def numbered(access: Access, shape: PatchShape, plane: Int, numbers: Sequence[Int]) -> Place:
        let, rows = access.builder.let, list(zip(access.axes, numbers, shape.steps, shape.extents, strict=True))
        return Place(
            plane,
            [let("origin", number * step + first_origin(axis)) for axis, number, step, _ in rows],
            [let("corner", number * extent - early_outputs(axis)) for axis, number, _, extent in rows],
            [
                (first_origin(axis), first_origin(axis) + (count - 1) * step)
                for (axis, _, step, _), count in zip(rows, shape.patches(), strict=True)
            ],
        )


def input_taps(access: Access, place: Place, planes: Sequence[tuple[Expr, Int]], run: int) -> TapLoader:
    """A loader for the patch's inputs. `planes` gives each source's buffer, and the plane's number in it.

    It checks bounds only on the sides that some thread can cross.
    """
    builder, sizes = access.builder, [access.builder.let("size", axis.size) for axis in access.axes]

    reduction, fills = access.reduction, traits_of(access.reduction).fills

    @functools.cache
    def is_inside(index: int, offset: int) -> Condition:
        if reduction.view and reduction.view[index + 1].mode and not access.axes[index].is_padded:
            return True  # a border has a value at every position, so there is nothing to check
        (low, high), size, position = place.origins[index], sizes[index], place.origin[index] + offset
        after_start = (isinstance(low, int) and low + offset >= 0) or position >= 0
        before_end = (isinstance(high, int) and isinstance(size, int) and high + offset < size) or position < size
        if isinstance(after_start, bool) or isinstance(before_end, bool):
            inside = all_of(after_start, before_end)
        else:
            inside = call("is_below", position, size)
        return inside if isinstance(inside, bool) else builder.var("inside", dtypes.boolean, inside)

    def is_real(offsets: Offsets) -> Condition:
        return all_of(*map(is_inside, itertools.count(), offsets))

    skew = (place.origins[-1][0] - row_shift(reduction)) % run if run > 1 else 0
    if reduction.view:
        return ViewTapLoader(builder, reduction, place.plane, place.origin, run, skew, is_real, fills)
    pitches = [builder.let("pitch", pitch) for pitch in pitches_of(sizes)]
    offset = builder.let("offset", sum(at * pitch for at, pitch in zip(place.origin, pitches, strict=True)))
    length = builder.let("length", product(sizes))
    starts = [pointer_into(builder, buffer, plane * length + offset) for buffer, plane in planes]
    return TapLoader(builder, starts, pitches, run, skew, is_real, fills)


class Patch:
    """Emits one patch. If its `place` has no origin, it reads an earlier pass's states, not the sources."""

    def __init__(self, access: Access, shape: PatchShape, taps: TapLoader, place: Place) -> None:
        self.access, self.builder, self.shape, self._stencil = access, access.builder, shape, shape.reduction.stencil
        self._taps, self._place, self._traits = taps, place, traits_of(access.reduction)
        self._order = [index for index in shape.order if shape.lines[index] != _CARRIED]
        last = len(shape.extents) - 1
        # The first axes in the order, up to this many, are reduced in packed pairs.
        self._paired = [*self._order, last].index(last) if shape.packs(taps.run) else -1
        self.has_pairs = self._paired == len(self._order) and taps.skew % 2 == 0
        taps.load(shape.reads, self._paired >= 0)
        self._values, self._value = functools.cache(taps.values), functools.cache(self._value_at)
        self._line, self._chord = functools.cache(self._totals), functools.cache(self._chord_total)
        self._weights, self._column = functools.cache(self._weights_at), functools.cache(self._sorted_column)
        self._selector = Selector(access, access.monoid) if isinstance(access.monoid, Selection) else None

    def _entered(self, offsets: Offsets, outputs: Offsets = ()) -> State:
        place, values = self._place, self._values(offsets)
        if not place.origin:
            return tuple(values)
        is_real, sources = self._taps.is_real(offsets), dict(zip(self.access.sources, values, strict=True))
        positions = [at + offset for at, offset in zip(place.origin, offsets, strict=True)]
        coords = [at + offset for at, offset in zip(place.corner, outputs, strict=False)]
        may_stray = is_real is not True or bool(self.shape.reduction.view)
        state = self.access.element(place.plane, positions, sources.__getitem__, may_stray, coords)
        return state if self._traits.fills else self.access.or_padding(is_real, state)

    def _combined_pairs(self, a: State, b: State) -> State:
        return (self.builder.var("pair", a[0].type, call(self._traits.packed, a[0], b[0])),)

    def _totals(self, level: int, offsets: Offsets, in_pairs: bool) -> dict[Offsets, State]:
        index = self._order[level - 1]
        return self.shape.lines[index].totals(
            self.shape.extents[index],
            lambda tap: self._value(level - 1, tuple(replaced(offsets, index, tap)), in_pairs),
            self._combined_pairs if in_pairs else self.access.combine,
        )

    def _value_at(self, level: int, offsets: Offsets, in_pairs: bool) -> State:
        """The partial total after `level` axes. `offsets` are outputs on those axes, and taps on the rest."""
        if level <= self._paired and not in_pairs:
            lane = (offsets[-1] + self._taps.skew) % 2
            (pair,) = self._value(level, (*offsets[:-1], offsets[-1] - lane), True)
            return (element_of(self.builder, pair, self._traits.kept_types[0], lane),)
        if level == 0:
            return (self._taps.pair(offsets),) if in_pairs else self._entered(offsets)
        index = self._order[level - 1]
        window = self.shape.lines[index].windows(self.shape.extents[index])[offsets[index]]
        if self._stencil and (weighing := self._stencil.along(index)):
            total = None
            for tap, number in zip(window, self.shape.lines[index].numbers(offsets[index]), strict=True):
                value = self._value(level - 1, tuple(replaced(offsets, index, tap)), False)
                total = self._weighed(
                    total, value, weighing, tuple(replaced([0] * len(offsets), index, number)), offsets
                )
            return total or self.access.identity()
        return (
            self._line(level, tuple(replaced(offsets, index, 0)), in_pairs)[window] if window else self._empty(in_pairs)
        )

    def _empty(self, in_pairs: bool) -> State:
        identity, dtype = self.access.identity(), self._traits.kept_types[0]
        if not in_pairs:
            return identity
        return (self.builder.var("pair", run_type(dtype, 2), call(f"filled<{c_type(dtype)}, 2>", identity[0])),)

    def _weights_at(self, weighing: Weighing, numbers: Offsets, outputs: Offsets) -> State:
        assert self._stencil
        coords = [at + offset for at, offset in zip(self._place.corner, outputs, strict=True)]
        return self.access.weights(
            weighing, dict(zip(self._stencil.numbers, numbers, strict=True)), self._place.plane, coords
        )

    def _weighed(
        self, total: State | None, value: State, weighing: Weighing, numbers: Offsets, outputs: Offsets
    ) -> State:
        weighted_outputs = tuple(
            at * weighing.depends_on(tap) for at, tap in zip(outputs, self.shape.reduction.taps, strict=True)
        )
        return weighing.accumulated(self.access, total, value, self._weights(weighing, numbers, weighted_outputs))

    def _chord_total(self, taps: tuple[Offsets, ...]) -> State:
        """A row of a footprint grows from its middle, so that the patch's other rows can share its inner part."""
        if len(taps) == 1:
            return self._value(0, taps[0], False)
        return self.access.combine_all([self._chord(part) for part in (taps[:1], taps[1:-1], taps[-1:]) if part])

    def _stencil_total(self, stencil: Stencil, outputs: Offsets) -> State:
        rows = zip(self.shape.lines, self.shape.extents, outputs, strict=True)
        along = [zip(line.windows(extent)[output], line.numbers(output), strict=True) for line, extent, output in rows]
        every = (tuple(zip(*pairs, strict=True)) for pairs in itertools.product(*along))
        taps = {at: numbers for at, numbers in every if stencil.footprint is None or stencil.footprint[numbers]}
        if not stencil.weighings:
            last = max(self._order, default=0)
            chords = [self._chord(tuple(row_taps)) for _, row_taps in itertools.groupby(taps, lambda at: at[:last])]
            return self.access.combine_all(chords or [self.access.identity()])
        total = None
        for at, numbers in taps.items():
            total = self._weighed(total, self._value(0, at, False), stencil.weighings[0], numbers, outputs)
        return total or self.access.identity()

    def _sorted_column(self, selector: Selector, taps: tuple[Offsets, ...]) -> Column:
        elements = [self._value(0, at, False) for at in taps]
        keys = selector.sorted(lambda tap: elements[tap][1], len(taps))
        return Column(len(taps), keys.__getitem__, selector.added([element[0] for element in elements]))

    def _selected(self, selector: Selector, outputs: Offsets) -> State:
        """Windows that are neighbours in the patch share their sorted columns."""
        rows = zip(self.shape.lines, self.shape.extents, outputs, strict=True)
        windows, reduction = [line.windows(extent)[output] for line, extent, output in rows], self.shape.reduction
        columns = [
            self._column(
                selector,
                tuple(tuple(along_axis[n] for along_axis, n in zip(windows, numbers, strict=True)) for numbers in taps),
            )
            for taps in columns_of(reduction)
        ]
        state = self.access.accumulator()
        selector.select(columns, is_always_usual(reduction), functools.partial(self.builder.assign_state, state))
        return state

    def state(self, outputs: Offsets) -> State:
        if self._selector and self._order:
            return self._selected(self._selector, outputs)
        if self._stencil and not self._stencil.is_separable and self._order:
            return self._stencil_total(self._stencil, outputs)
        if not self.access.reduction.is_routed_by_index:
            return self._value(len(self._order), outputs, False)
        rows = zip(self.shape.lines, self.shape.extents, outputs, strict=True)
        taps = itertools.product(*(line.windows(extent)[output] for line, extent, output in rows))
        return self.access.combine_all([self.access.identity(), *(self._entered(at, outputs) for at in taps)])

    def _runs(self, length: int) -> list[list[Offsets]]:
        everything = list(itertools.product(*map(range, self.shape.extents)))
        return [everything[start : start + length] for start in range(0, len(everything), length)]

    def _pairs(self, run: Sequence[Offsets]) -> list[Expr]:
        return [self._value(len(self._order), outputs, True)[0] for outputs in run[::2]]

    def keep(self, starts: Sequence[Expr], pitches: Sequence[int], run: int) -> None:
        """Stores the raw totals, for a later pass."""
        in_pairs = self.has_pairs and run > 1
        totals = {} if in_pairs else {outputs: self.state(outputs) for (outputs,) in self._runs(1)}
        for part, start in enumerate(starts):
            runs = self._runs(per_access(stored_type(start), run))
            values = [
                self._pairs(output_run) if in_pairs else [totals[outputs][part] for outputs in output_run]
                for output_run in runs
            ]
            for output_run, stored in zip(runs, values, strict=True):
                offset = sum(at * pitch for at, pitch in zip(output_run[0], pitches, strict=True))
                store_run(self.builder, start, offset, stored, in_pairs)

    def write(
        self,
        plane: Int,
        corner: Sequence[Int],
        covered: Sequence[Int],
        run: int,
        mirrors: Sequence[Expr] = (),
    ) -> None:
        """Finishes and stores the outputs. All the patches reach as far as `covered`, which may be past the output.

        `mirrors`, if given, point at the patch's corner in shared arrays that are written instead of the outputs.
        """
        access, builder = self.access, self.builder
        in_pairs = self.has_pairs and run > 1 and self._traits.stores_totals

        @functools.cache
        def is_inside(index: int, offset: int) -> Condition:
            axis, position = access.axes[index], corner[index] + offset
            if not axis.is_static:
                return call("is_below", position, axis.out)
            return covered[index] - self.shape.extents[index] + offset < axis.out or position < axis.out

        def coords(outputs: Offsets) -> list[Int]:
            return [at + offset for at, offset in zip(corner, outputs, strict=True)]

        def inside(outputs: Offsets) -> Condition:
            return all_of(*map(is_inside, itertools.count(), outputs))

        def results(outputs: Offsets) -> State:
            return access.results(plane, coords(outputs), self.state(outputs), inside(outputs) is not True)

        @functools.cache
        def start(part: int, outputs: Offsets) -> Expr:
            return pointer_into(builder, access.outputs[part], access.output_offsets(plane, coords(outputs))[part])

        def address(part: int, outputs: Offsets) -> tuple[Expr, int]:
            """A pointer and a constant offset. The offset is free, since it is an immediate of the store."""
            pitches = self._traits.store_pitches[part]
            base = tuple(0 if pitch else at for at, pitch in zip(outputs, pitches, strict=True))
            step = sum(at * (pitch or 0) for at, pitch in zip(outputs, pitches, strict=True))
            return mirrors[part] if mirrors else start(part, base), step

        runs = [output_run for output_run in self._runs(run) if inside(output_run[0]) is not False]
        values = [
            [(pair,) for pair in self._pairs(output_run)] if in_pairs else [*map(results, output_run)]
            for output_run in runs
        ]
        for output_run, finished in zip(runs, values, strict=True):
            for part in range(len(access.outputs)):
                buffer, offset = address(part, output_run[0])
                length = len(finished) if in_pairs else per_access(stored_type(buffer), run)
                for first in range(0, len(finished), length):
                    stored = [result[0 if in_pairs else part] for result in finished[first : first + length]]
                    store_run(builder, buffer, offset + first, stored, in_pairs, inside(output_run[0]))
