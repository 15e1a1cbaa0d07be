"""The passes that a strip runs. Each takes a round's rows and gives rows, and keeps what it must in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from hidet.ir import expr
from hidet.ir.type import DataType

from ....algorithms.chords import Chord, ChordEntry, ChordPlan, chords_of
from ....algorithms.networks import sorter
from ....algorithms.selecting import Column, operations_of
from ....algorithms.streaming import feeds_of, pending_of
from ....ir.builder import Builder
from ....ir.expressions import Expr, State
from ....ir.monoid import Folding
from ....ir.stencil import Weighing
from ....window import Axis, Sliding
from ...emit.traits import weighed_instructions, words_of
from .elements import BOTH_HALVES, Elements

# Gives the state at a layer and a column. Columns count from the thread's first, and reach into its neighbours'. There
# is a layer for each tap of the axes that are neither the rows nor the columns.
Row = Callable[[int, int], State]
Weights = Callable[[Weighing, tuple[int, ...]], Sequence[Expr]]  # at the tap of a row, a layer and a column
SINGLE_TAP = Sliding(1, 1)


class Work(NamedTuple):
    """What one column of outputs costs."""

    instructions: float  # for each output
    emitted: float  # the same, with those in branches that are seldom taken
    carried_words: float  # between rounds
    scratch_words: float  # for the output that is being computed


class RegisterPass:
    """Its window is `rows` down the strip and `columns` across it. It gives states of the `types`."""

    rows: Axis = SINGLE_TAP
    columns: Axis = SINGLE_TAP
    types: Sequence[DataType]
    keeps_rows = False  # whether what it carries is copied, unless a round has as many rows as it keeps
    most_rows = 8  # in a round; the assembler overlaps their work, which takes registers
    work: Work

    def column_of(self, output: int, tap: int) -> int:
        pixel, channel = divmod(output, self.columns.group)
        return pixel * self.columns.stride * self.columns.group + channel + tap * self.columns.dilation

    def begin(self, builder: Builder, weights: Weights, rows: int, columns: int) -> None:
        """Declares what it carries, for rounds that take this many `rows` and give this many `columns`."""
        raise NotImplementedError

    def run(self, rows: Iterable[Row]) -> Iterator[Row]:
        raise NotImplementedError


def _as_row(states: Sequence[State]) -> Row:
    return lambda _, column: states[column]


class _SlotPass(RegisterPass):
    """Adds each row to the partial total of every window that holds it. `algorithms/streaming.py` calls those slots."""

    def __init__(self, elements: Elements, rows: Axis, columns: Axis) -> None:
        self._elements, self.rows, self.columns = elements, rows, columns
        self.types = elements.types if elements.are_pairs else elements.monoid.types

    def _work(self, instructions: float, scratch_states: int = 1) -> Work:
        words = words_of(self.types)
        return Work(instructions, instructions, pending_of(self.rows) * words, scratch_states * words)

    def begin(self, builder: Builder, weights: Weights, rows: int, columns: int) -> None:
        self._folding: Folding = self._elements.folding(builder)
        self._slots = [[self._folding.accumulator() for _ in range(pending_of(self.rows))] for _ in range(columns)]

    def _added(self, total: State | None, row: Row, number: int, column: int) -> State | None:
        """The total, with this row's share as the window's row of this number."""
        raise NotImplementedError

    def run(self, rows: Iterable[Row]) -> Iterator[Row]:
        totals: list[list[Any]] = [[*slot_row] for slot_row in self._slots]
        for step in zip(*[iter(rows)] * self.rows.stride, strict=True):
            for column, open_totals in enumerate(totals):
                open_totals.append(None)
                for slot, feeds in enumerate(feeds_of(self.rows, 1)):
                    for row, number in feeds:
                        open_totals[slot] = self._added(open_totals[slot], step[row], number, column)
            yield _as_row([open_totals.pop(0) or self._folding.identity() for open_totals in totals])
        for carried, total in zip(itertools.chain(*self._slots), itertools.chain(*totals), strict=True):
            self._folding.assign(carried, total or self._folding.identity())


class WeightsPass(_SlotPass):
    """Weighs the taps one by one. `footprint` has a dimension for the rows, the layers and the columns."""

    def __init__(self, elements: Elements, rows: Axis, columns: Axis, footprint: Any, weighing: Weighing) -> None:
        super().__init__(elements, rows, columns)
        self._weighing, self._taps = (
            weighing,
            [[*map(tuple, np.argwhere(footprint_row).tolist())] for footprint_row in footprint],
        )
        self.work = self._work(footprint.sum() * weighed_instructions(elements.monoid, weighing))

    def begin(self, builder: Builder, weights: Weights, rows: int, columns: int) -> None:
        super().begin(builder, weights, rows, columns)
        taps = [(number, *tap) for number, row_taps in enumerate(self._taps) for tap in row_taps]
        self._weights = {tap: weights(self._weighing, tap) for tap in taps}

    def _added(self, total: State | None, row: Row, number: int, column: int) -> State | None:
        for layer, tap in self._taps[number]:
            value = row(layer, self.column_of(column, tap))
            total = self._weighing.accumulated(self._folding, total, value, self._weights[number, layer, tap])
        return total


class ChordsPass(_SlotPass):
    """A footprint. Each chord of a row is a shorter one and a few taps more; see `algorithms/chords.py`."""

    most_rows = 4

    def __init__(self, elements: Elements, rows: Axis, columns: Axis, footprint: Any) -> None:
        super().__init__(elements, rows, columns)
        self._chords = [
            tuple(chord for layer, line in enumerate(footprint_row) for chord in self._chords_in(layer, line))
            for footprint_row in footprint
        ]
        layers = [
            {chord for row_chords in self._chords for chord in row_chords if chord.phase == n}
            for n in range(len(footprint[0]))
        ]
        self._plans = [ChordPlan(layer_rows, 0, 1, False, True) for layer_rows in layers]
        combines = sum(len(parts) - 1 for plan in self._plans for parts in plan.parts.values())
        combines += sum(max(len(row_chords) - 1, 0) for row_chords in set(self._chords))
        each = weighed_instructions(elements.monoid, None)
        self.work = self._work((combines * rows.stride + len(footprint)) * each, len(set(self._chords)))

    @staticmethod
    def _chords_in(layer: int, line: Any) -> tuple[Chord, ...]:
        """A chord's phase is its layer here."""
        return chords_of(((layer, tap) for tap in np.flatnonzero(line).tolist()), 1)

    def begin(self, builder: Builder, weights: Weights, rows: int, columns: int) -> None:
        super().begin(builder, weights, rows, columns)
        self._total = functools.cache(self._total_of)

    def _total_of(self, row: Row, column: int, part: Any, is_tap: bool = False) -> State:
        """The total of a tap, of a chord, or of a tuple of chords."""
        if is_tap:
            return row(part.phase, self.column_of(column, part.start))
        parts = self._plans[part.phase].parts[part] if isinstance(part, Chord) else part
        return self._folding.combine_all(
            [self._total(row, column, part, isinstance(part, ChordEntry)) for part in parts]
        )

    def _added(self, total: State | None, row: Row, number: int, column: int) -> State | None:
        if not self._chords[number]:
            return total
        share = self._total(row, column, self._chords[number])
        return self._folding.combine(total, share) if total else share


class SelectionPass(RegisterPass):
    """Sorts each row's taps once, and merges a window's sorted rows in a network of its own.

    Windows share nothing but those sorted rows.
    """

    keeps_rows, most_rows = True, 4

    def __init__(self, elements: Elements, rows: Axis, columns: Axis, footprint: Any, is_always_usual: bool) -> None:
        assert elements.selection
        self._elements, self.rows, self.columns, self._is_always_usual = elements, rows, columns, is_always_usual
        lines = [tuple(map(tuple, np.argwhere(footprint_row).tolist())) for footprint_row in footprint]
        # For each of the window's rows: how far it lies from the first row of the step that ends it, and its taps.
        lag = pending_of(rows) * rows.stride
        self._lines = [(number * rows.dilation - lag, taps) for number, taps in enumerate(lines) if taps]
        selected = elements.selection.types
        self.types = [elements.types[0]] * len(selected) if elements.are_pairs else selected
        heights, key_words = tuple(len(taps) for _, taps in self._lines), words_of(elements.types[:1])
        usual, emitted = operations_of(elements.selection, heights, is_always_usual)
        sorting = sum(sorter(len(taps)).operations for taps in {taps for _, taps in self._lines}) * rows.stride
        counting = (len(elements.types) - 1) * (max(heights) + len(heights)) / 2
        carried = sum(len(taps) * key_words + len(elements.types) - 1 for _, taps in self._kept(rows.stride))
        each = 1 if key_words == 1 else 3
        self.work = Work((usual + sorting) * each + counting, emitted + sorting, carried, 2 * sum(heights) * key_words)

    def _kept(self, rows: int) -> list[tuple[int, Any]]:
        """The sorted lines of earlier rounds that this one or a later one reads, oldest first."""
        firsts = ((step + offset, taps) for step in range(0, rows, self.rows.stride) for offset, taps in self._lines)
        return sorted({(at, taps) for first, taps in firsts for at in range(first, 0, rows)})

    def begin(self, builder: Builder, weights: Weights, rows: int, columns: int) -> None:
        self._builder, self._selector, types = builder, self._elements.selector(builder), self._elements.types
        self._rows, self._columns = rows, columns
        self._carried = {
            (*line, column): tuple(
                builder.var("kept", t, expr.convert(0)) for t in [*[types[0]] * len(line[1]), *types[1:]]
            )
            for line in self._kept(rows)
            for column in range(columns)
        }

    def _sorted(self, row: Row, taps: Sequence[tuple[int, int]], column: int) -> State:
        """The keys in order, and then any presence."""
        states = [row(layer, self.column_of(column, tap)) for layer, tap in taps]
        presences = [self._selector.added([state[1] for state in states])] if len(states[0]) > 1 else []
        return *self._selector.sorted(lambda n: states[n][0], len(states)), *presences

    def _column(self, line: State, height: int) -> Column:
        whole = height * (BOTH_HALVES if self._elements.are_pairs else 1)
        presence = line[height] if line[height:] else self._builder.var("presence", self.types[0], expr.convert(whole))
        return Column(height, line.__getitem__, presence)

    def run(self, rows: Iterable[Row]) -> Iterator[Row]:
        builder, lines, stride = self._builder, dict(self._carried), self.rows.stride
        for at, row in enumerate(rows):
            wanted = dict.fromkeys(taps for offset, taps in self._lines if (at - offset) % stride == 0)
            for taps, column in itertools.product(wanted, range(self._columns)):
                lines[at, taps, column] = self._sorted(row, taps, column)
            if (at + 1) % stride == 0:
                states = [tuple(builder.var("selected", t) for t in self.types) for _ in range(self._columns)]
                for column, state in enumerate(states):
                    window_lines = [
                        self._column(lines[at + 1 - stride + n, taps, column], len(taps)) for n, taps in self._lines
                    ]
                    self._selector.select(
                        window_lines, self._is_always_usual, functools.partial(builder.assign_state, state)
                    )
                yield _as_row(states)
        for (at, taps, column), kept in self._carried.items():
            builder.assign_state(kept, lines[at + self._rows, taps, column])
