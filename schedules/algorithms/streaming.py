"""The arithmetic of a stencil whose input rows stream past. The slots serve both targets, and the rest the CPU.

Each input row is loaded once, into a buffer that includes its halo. Its share of every window that holds it is then
added to that window's *slot*, which keeps a partial total until the window's last row arrives. This is the transposed
form of an FIR filter, for any monoid. The axes have three roles:

| Axis | How its taps are visited |
|---|---|
| The columns, which are last | Shifted reads of the row's buffer. A stride first splits the row into phases |
| The streamed axis | Through the slots |
| Any other | Each step loads a row for every tap. With separable weights, those rows are combined as they are loaded |
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..analysis.reduction import WindowReduction
from ..ir.builder import Builder, Condition, all_of, within
from ..ir.expressions import Expr, State, walk
from ..ir.integers import Int, ceil_div, product
from ..ir.monoid import Folding, Monoid
from ..ir.stage import require
from ..ir.stencil import Stencil, Weighing
from ..window import Axis, Sliding
from .chords import Chord, ChordEntry, ChordPlan, cheapest_plans, chords_of

LONGEST_FLOAT32_CHAIN = 160  # each addition can lose 6e-8 of the total
_TAPS_IN_A_BLOCK = 96  # a longer row is summed a block at a time, for the same reason
_FEW_ROWS = 3  # loading this many again for each output row costs less than carrying their slots
_CHAINS = 12  # partial totals that are held in registers at once
_MOST_UNROLLED_CHORDS = 700


class ColumnTap(NamedTuple):
    number: int
    phase: int
    offset: int  # in the phase's own elements


class Feed(NamedTuple):
    """One of a step's input rows, and the tap of the streamed axis that takes it to a slot."""

    row: int
    number: int


def input_of(axis: Axis, output: Int, number: Int) -> tuple[Int, Condition]:
    """The position that this tap of an output reads, and whether it is real."""
    if axis.slides:
        position = axis.origin(output) + number * axis.dilation
        return position, not axis.is_padded or axis.is_identity or within(position, axis.size)
    shifted = output + axis.begin - number * axis.dilation
    return shifted // axis.stride, all_of(shifted >= 0, shifted % axis.stride == 0, shifted // axis.stride < axis.size)


def pending_of(axis: Axis) -> int:
    """How many slots are carried from one step to the next."""
    overlap = max(axis.extent - axis.stride, 0)
    return int(ceil_div(overlap, axis.stride)) if axis.slides else overlap


def step_rows_of(axis: Axis, periods: int) -> tuple[int, int]:
    """How many input rows a step of this many strides takes, and how many output rows it finishes."""
    return (periods * axis.stride, periods) if axis.slides else (periods, periods * axis.stride)


def feeds_of(axis: Axis, periods: int) -> list[list[Feed]]:
    """What a step adds to each slot. The first slots are then finished, and the rest move down."""
    (inputs, outputs), pending = step_rows_of(axis, periods), pending_of(axis)
    slots: list[list[Feed]] = [[] for _ in range(outputs + pending)]
    for row, number in itertools.product(range(inputs), range(axis.kernel)):
        if not axis.slides:
            slots[row * axis.stride + number * axis.dilation].append(Feed(row, number))
        elif (row - number * axis.dilation) % axis.stride == 0:
            slots[(row - number * axis.dilation) // axis.stride + pending].append(Feed(row, number))
    return slots


class StreamPlan:
    """The roles of a stencil's axes. With `merges_channels`, each column is a `group` of channels.

    A caller that never `combines` taps, as in a selection, uses only the roles and the layout of the rows.
    """

    def __init__(
        self, reduction: WindowReduction, merges_channels: bool, most_slots: int, combines: bool = True
    ) -> None:
        self.group: int
        self.group, self.columns = (
            (reduction.sizes[-1], reduction.axes[-2]) if merges_channels else (1, reduction.axes[-1])
        )
        self.reduction = reduction = reduction.with_channels_in_rows() if merges_channels else reduction
        *rows, _ = reduction.axes
        monoid = reduction.monoid
        self.stencil = stencil = reduction.stencil or Stencil((), None, (), monoid.identity)
        # Slots see their taps in order only if the streamed axis is the outermost that has any.
        pooled = [number for number, axis in enumerate(rows) if axis.kernel > 1]
        options = pooled[::-1] if monoid.commutative else pooled[:1]
        self.streamed = next((n for n in options if rows[n].reuses_inputs and rows[n].extent <= most_slots), None)
        if (
            stencil.weighings
            and stencil.is_separable
            and monoid.commutative
            and product(a.kernel for a in rows) <= _FEW_ROWS
        ):
            self.streamed = None
        self.stream = Sliding(1, 1) if self.streamed is None else rows[self.streamed]
        self.outer = [number for number in range(len(rows)) if number != self.streamed]
        self.outer_kernels = [rows[number].kernel for number in self.outer]
        # Separable weights reduce the outer axes first, which would reorder the taps of any other monoid.
        self.is_separable = stencil.is_separable and monoid.commutative and combines
        require(self.is_separable or len(stencil.weighings) <= 1, "the weighings must be applied in another order")
        self.rows_of_a_tap = 1 if self.is_separable else product(self.outer_kernels)
        chain = max(self.stream.kernel, product(self.outer_kernels))
        self.monoid = monoid.for_run_of(chain) if chain > LONGEST_FLOAT32_CHAIN and combines else monoid
        types = self.monoid.types if self.is_separable or not stencil.weighings else reduction.element_types
        # What the row buffers hold. Only states are ever combined there.
        self.buffered = self.monoid if types == self.monoid.types else _without_arithmetic(stencil.weighings[0])
        self.loaded, self.padding = reduction, stencil.padding
        self.chords = [] if stencil.weighings or not combines else self._plan_chords()
        self.levels = self.chords[0].levels if self.chords else 0

    def load_only(self, parts: Sequence[int]) -> None:
        """Leaves the other parts of the element out of the row buffers."""
        self.loaded = self.reduction.with_parts(parts)
        self.buffered, self.padding = self.loaded.monoid, tuple(self.padding[part] for part in parts)

    @property
    def pending(self) -> int:
        return pending_of(self.stream)

    def step_rows(self, periods: int) -> tuple[int, int]:
        return step_rows_of(self.stream, periods)

    def stream_start(self, output: Int) -> tuple[Int, Int]:
        """For a strip that starts at this output: its first input row, and the output row of the first slot."""
        axis = self.stream
        if axis.slides:
            return axis.origin(output), output - self.pending
        first = (output + axis.begin) // axis.stride - (axis.extent - 1) // axis.stride
        return first, first * axis.stride - axis.begin

    @functools.cached_property
    def column_taps(self) -> list[list[ColumnTap]]:
        """The taps of each phase of the outputs. Only the gradient of a strided window has more than one phase."""
        axis, reaches = self.columns, list(enumerate(range(0, self.columns.extent, self.columns.dilation)))
        if axis.slides:
            return [[ColumnTap(number, at % axis.stride, at // axis.stride) for number, at in reaches]]
        return [
            [
                ColumnTap(n, 0, self.halo + (phase - at) // axis.stride)
                for n, at in reaches
                if (phase - at) % axis.stride == 0
            ]
            for phase in range(axis.stride)
        ]

    @property
    def halo(self) -> int:
        """How far past its own column, in each phase, an output reads."""
        return (self.columns.extent - 1) // self.columns.stride

    @property
    def input_phases(self) -> list[int]:
        return sorted({tap.phase for taps in self.column_taps for tap in taps})

    @property
    def tap_step(self) -> int:
        """The distance between neighbouring taps of one phase."""
        return self.columns.dilation // math.gcd(self.columns.dilation, self.columns.stride)

    @functools.cached_property
    def footprint(self) -> np.ndarray:
        """Its dimensions are the outer taps, the streamed axis and the columns."""
        shape = product(self.outer_kernels), self.stream.kernel, self.columns.kernel
        if self.stencil.footprint is None:
            return np.ones(shape, bool)
        order = [*self.outer, *[self.streamed] * (self.streamed is not None), -1]
        found: np.ndarray = self.stencil.footprint.transpose(order).reshape(shape)
        return found

    @functools.cache  # noqa: B019  (a plan lasts for one build)
    def row_chords(self, phase: int, outer: int, number: int) -> tuple[Chord, ...]:
        taps = [tap[1:] for tap in self.column_taps[phase] if self.footprint[outer, number, tap.number]]
        return chords_of(sorted(taps) if self.monoid.commutative else taps, self.tap_step)

    def _plan_chords(self) -> list[ChordPlan]:
        rows = list(itertools.product(range(len(self.column_taps)), range(self.stream.kernel)))
        distinct = [{self.row_chords(p, outer, n) for p, n in rows} for outer in range(self.rows_of_a_tap)]
        self.unrolls_chords = (
            sum(len(chords) for footprint_rows in distinct for chords in footprint_rows) <= _MOST_UNROLLED_CHORDS // 2
        )
        chords = [{chord for row in footprint_rows for chord in row} for footprint_rows in distinct]
        may_overlap = self.monoid.idempotent and self.monoid.commutative
        plans = cheapest_plans(chords, self.tap_step, may_overlap, nests=self.unrolls_chords)
        if self.unrolls_chords and sum(plan.loads(plan.parts) for plan in plans) > _MOST_UNROLLED_CHORDS:
            self.unrolls_chords = False
            return cheapest_plans(chords, self.tap_step, may_overlap, nests=False)
        return plans

    def weight_axes(self, weighing: Weighing) -> list[int]:
        """The axes of a weighing's table, outermost first."""
        if self.is_separable:
            return self.stencil.axes_of(weighing)
        return [*self.outer, *([] if self.streamed is None else [self.streamed]), len(self.reduction.axes) - 1]

    def weight_shape(self, weighing: Weighing) -> list[int]:
        axes = [*self.reduction.axes[:-1], self.columns]
        return [axes[number].kernel for number in self.weight_axes(weighing)]

    def along(self, axis: int | None) -> Weighing | None:
        return self.stencil.along(axis) if axis is not None and self.stencil.weighings else None

    def statements_of_a_tap(self) -> int:
        formulas = [*self.monoid.combined, *(part for w in self.stencil.weighings[:1] for part in w.formula)]
        return len([node for node in walk(formulas) if not hasattr(node, "hint")]) + len(self.buffered.types)


def _without_arithmetic(weighing: Weighing) -> Monoid:
    return Monoid(weighing.inputs, weighing.inputs, weighing.inputs, weighing.inputs)


class StreamMemory(Protocol):
    """Where a target keeps things. A step computes a few independent `copies`, each for other columns."""

    copies: int

    def distance(self, row: int, entry: ChordEntry) -> int:
        """How far a table entry lies from the first buffer's start."""

    def load(self, distance: Int, copy: int) -> State: ...

    def weights(self, weighing: Weighing, number: Int, copy: int) -> Sequence[Expr]: ...

    def carried(self, slot: int, copy: int) -> State: ...

    def keep(self, slot: int, copy: int, total: State) -> None:
        """Takes a slot's total after the step. It is called for the slots in rising order."""


class _Chain(NamedTuple):
    """One row's weighted taps, for one copy. Its weights start at `first_weight` in their table."""

    row: int
    copy: int
    first_weight: int = 0


class StreamStep:
    """Emits one step, for one phase of the outputs. It unrolls a row's taps if that takes few enough statements."""

    def __init__(self, plan: StreamPlan, folding: Folding, memory: StreamMemory, phase: int, unrolls: bool) -> None:
        self._plan, self._folding, self._memory, self._phase, self._unrolls = plan, folding, memory, phase, unrolls
        self._taps, self._copies = plan.column_taps[phase], range(memory.copies)
        self._load, self._weights = functools.cache(memory.load), functools.cache(memory.weights)
        self._chord, self._row_total = functools.cache(self._chord_total), functools.cache(self._chords_total)

    def emit(self, periods: int) -> None:
        plan, slots = self._plan, feeds_of(self._plan.stream, periods)
        if not plan.stencil.weighings:
            shares = self._by_chords(slots)
        else:
            shares = self._separably(slots) if plan.is_separable else self._tap_by_tap(slots)
        for slot, copy, total in shares:
            self._memory.keep(slot, copy, total or self._folding.identity())

    def _carried(self, slot: int, copy: int) -> State | None:
        return self._memory.carried(slot, copy) if slot < self._plan.pending else None

    def _joined(self, total: State | None, later: State | None) -> State | None:
        return self._folding.combine(total, later) if total and later else total or later

    def _added(self, total: State | None, value: State, weighing: Weighing | None, weights: Sequence[Expr]) -> State:
        if weighing:
            return weighing.accumulated(self._folding, total, value, weights)
        return self._folding.combine(total, value) if total else value

    # A footprint

    def _chord_total(self, row: int, copy: int, part: Chord | ChordEntry, is_entry: bool) -> State:
        if isinstance(part, ChordEntry):
            return self._load(self._memory.distance(row, part), copy)
        parts = self._plan.chords[row % self._plan.rows_of_a_tap].parts[part]
        return self._folding.combine_all([self._chord(row, copy, part, isinstance(part, ChordEntry)) for part in parts])

    def _chords_total(self, chords: tuple[tuple[int, Chord], ...]) -> list[State | None]:
        """The total of these chords, each in a buffered row, for every copy."""
        plan, folding, builder = self._plan, self._folding, self._folding.builder
        if not chords:
            return [None for _ in self._copies]
        if plan.unrolls_chords:
            return [folding.combine_all([self._chord(r, copy, c, False) for r, c in chords]) for copy in self._copies]
        entries = [(r, entry) for r, chord in chords for entry in plan.chords[r % plan.rows_of_a_tap].parts[chord]]
        table = builder.table("entries", [self._memory.distance(r, ChordEntry(*entry)) for r, entry in entries])

        def read(number: Int) -> State:
            distance = builder.let("distance", table[number])
            return tuple(value for copy in self._copies for value in self._memory.load(distance, copy))

        together = Folding(builder, Monoid.side_by_side([folding.monoid] * len(self._copies)), folding.count)
        return [
            *_split(
                _blocked(together, len(entries), lambda total, n: together.combine(total, read(n))), len(self._copies)
            )
        ]

    def _by_chords(self, slots: Sequence[Sequence[Feed]]) -> Iterator[tuple[int, int, State | None]]:
        plan, count = self._plan, self._plan.rows_of_a_tap
        for slot, feeds in enumerate(slots):
            rows = (
                [(row * count + n, chord) for n in range(count) for chord in plan.row_chords(self._phase, n, number)]
                for row, number in feeds
            )
            shares = [self._row_total(tuple(chords)) for chords in rows]
            for copy in self._copies:
                yield (
                    slot,
                    copy,
                    functools.reduce(self._joined, (share[copy] for share in shares), self._carried(slot, copy)),
                )

    # Weights

    def _rows(self, chains: Sequence[_Chain], weighing: Weighing | None, rows: int = 1) -> list[State | None]:
        """Each chain's total over its row's taps, and over those of the next buffered rows if `rows` is above 1."""
        plan, memory, builder = self._plan, self._memory, self._folding.builder
        weights_apart = plan.stream.kernel * plan.columns.kernel
        if self._unrolls or len(self._taps) < 2:
            totals: list[State | None] = [None] * len(chains)
            for outer, tap, (n, chain) in itertools.product(range(rows), self._taps, enumerate(chains)):
                number = outer * weights_apart + chain.first_weight + tap.number
                if plan.stencil.footprint is None or plan.footprint.flat[number]:
                    value = self._load(memory.distance(chain.row + outer, ChordEntry(*tap[1:], 0)), chain.copy)
                    weights = self._weights(weighing, number, chain.copy) if weighing else ()
                    totals[n] = self._added(totals[n], value, weighing, weights)
            return totals
        require(plan.stencil.footprint is None, "a large window has both a footprint and weights")
        starts = [memory.distance(row, ChordEntry(*tap[1:], 0)) for row in range(rows) for tap in self._taps]
        numbers = [outer * weights_apart + tap.number for outer in range(rows) for tap in self._taps]
        start_of, number_of = (_sequence(builder, table) for table in (starts, numbers))
        first = ChordEntry(plan.input_phases[0], 0, 0)

        def added(total: State, step: Int) -> State:
            start, number = builder.let("distance", start_of(step)), builder.let("number", number_of(step))
            load = functools.cache(
                lambda row, copy: memory.load(start + (memory.distance(row, first) - memory.distance(0, first)), copy)
            )
            weights = functools.cache(lambda at, copy: memory.weights(weighing, number + at, copy) if weighing else ())
            pairs = zip(_split(total, len(chains)), chains, strict=True)
            found = (
                self._added(total_so_far, load(c.row, c.copy), weighing, weights(c.first_weight, c.copy))
                for total_so_far, c in pairs
            )
            return tuple(itertools.chain(*found))

        together = Folding(builder, Monoid.side_by_side([self._folding.monoid] * len(chains)), self._folding.count)
        return [*_split(_blocked(together, len(starts), added), len(chains))]

    def _separably(self, slots: Sequence[Sequence[Feed]]) -> Iterator[tuple[int, int, State | None]]:
        plan = self._plan
        chains = sorted({_Chain(feed.row, copy) for feeds in slots for feed in feeds for copy in self._copies})
        rows = dict(zip(chains, self._rows(chains, plan.along(len(plan.reduction.axes) - 1)), strict=True))
        weighing = plan.along(plan.streamed)
        for (slot, feeds), copy in itertools.product(enumerate(slots), self._copies):
            total = self._carried(slot, copy)
            for row, number in feeds:
                if value := rows[_Chain(row, copy)]:
                    total = self._added(
                        total, value, weighing, self._weights(weighing, number, copy) if weighing else ()
                    )
            yield slot, copy, total

    def _tap_by_tap(self, slots: Sequence[Sequence[Feed]]) -> Iterator[tuple[int, int, State | None]]:
        plan, count = self._plan, self._plan.rows_of_a_tap
        at_once = max(_CHAINS // (len(self._copies) * max(map(len, slots)) * len(plan.monoid.types)), 1)
        at_once = ceil_div(len(slots), ceil_div(len(slots), at_once))
        for first in range(0, len(slots), at_once):
            chains = {
                (slot, copy): [_Chain(row * count, copy, number * plan.columns.kernel) for row, number in feeds]
                for slot, feeds in enumerate(slots[first : first + at_once], first)
                for copy in self._copies
            }
            every = list(itertools.chain(*chains.values()))
            totals = dict(zip(every, self._rows(every, plan.stencil.weighings[0], count) if every else (), strict=True))
            for place, chain in chains.items():
                yield *place, functools.reduce(self._joined, map(totals.__getitem__, chain), self._carried(*place))


def _split(states: State, count: int) -> list[State]:
    length = len(states) // count
    return [states[start : start + length] for start in range(0, len(states), length)]


def _sequence(builder: Builder, values: Sequence[int]) -> Callable[[Int], Int]:
    """The n-th value, by arithmetic if they are evenly spaced, or else from a table."""
    if len(set(np.diff(values))) == 1:
        return lambda number: number * (values[1] - values[0]) + values[0]
    table = builder.table("steps", values)
    return lambda number: table[number]


def _blocked(folding: Folding, count: int, added: Callable[[State, Int], State]) -> State:
    """Loops over `count` taps. Many are summed a block at a time, which bounds the rounding error."""
    builder = folding.builder

    def run(first: Int, steps: Int) -> State:
        total = folding.accumulator()
        builder.each("tap", steps, lambda step: folding.assign(total, added(total, first + step)))
        return total

    if count <= _TAPS_IN_A_BLOCK:
        return run(0, count)
    total = folding.accumulator()
    with builder.blocks(count, max(_TAPS_IN_A_BLOCK, math.isqrt(count))) as (first, steps):
        folding.update(total, run(first, steps))
    return total
