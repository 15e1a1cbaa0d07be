"""Windows whose bounds are data, for any monoid and both targets. Nothing is ever subtracted from a total.

A *pyramid* holds the totals of aligned blocks of rows, of blocks of those, and so on. Any range is then two short runs
from each level. That shares out a long segment, since its blocks are reduced in parallel, and it lets a moving window
start anywhere.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..algorithms.searching import bisected
from ..analysis.bounded import BoundedWindows
from ..ir.builder import Builder, Condition, choose
from ..ir.expressions import Expr, State, index_at
from ..ir.integers import Int, ceil_div, flatten, least, most
from ..ir.monoid import Folding, Monoid
from ..ir.stage import workspace
from .access import load_state, store, store_state
from .general import ScalarLowering

_FEW_TAPS = 4  # a window this short costs less by itself than as part of a round


def limits(builder: Builder, windows: BoundedWindows, output: Int) -> tuple[Int, Int]:
    """This window's first row and its stop."""
    return ScalarLowering(builder, windows.ranges, {windows.output: output}, {}).clamped(windows.bounds)


def first_row(builder: Builder, windows: BoundedWindows, output: Int) -> Expr:
    """The same unclamped, for a search that only compares it."""
    return ScalarLowering(builder, windows.ranges, {windows.output: output}, {}).integers(windows.bounds.first)[0]


class RowLine:
    """The rows of one plane and one channel, whose coordinates are `place`. A subclass may take several at once.

    Totals are in the types of `monoid`, which may be wider than the definition's.
    """

    def __init__(self, builder: Builder, windows: BoundedWindows, place: Mapping[Expr, Int], monoid: Monoid) -> None:
        self.builder, self.windows, self.place, self.folding = builder, windows, place, Folding(builder, monoid)
        self.plane = flatten([place[coord] for coord in windows.plane_extents], [*windows.plane_extents.values()])
        self.channel = 0 if windows.channel is None else place[windows.channel]

    def evaluated(
        self, roots: Sequence[Expr], types: Sequence[DataType], indices: Mapping[Expr, Int], total: State = ()
    ) -> State:
        lowering = ScalarLowering(self.builder, self.windows.ranges, {**self.place, **indices}, {})
        lowering.values |= zip(
            self.windows.monoid.left, lowering.results(total, self.windows.monoid.types if total else []), strict=False
        )
        return lowering.results(roots, types)

    def element(self, row: Int, output: Int = 0) -> State:
        windows, row = self.windows, self.builder.let("row", row, dtypes.int64)
        indices = {windows.tap: row, windows.output: output}
        return self.folding.converted(self.evaluated(windows.element, windows.monoid.types, indices))

    def fold(self, first: Int, stop: Int, read: Callable[[Int], State]) -> State:
        return self.folding.fold(stop - first, lambda step: read(first + step))

    def fold_rows(self, first: Int, stop: Int, output: Int) -> State:
        return self.fold(first, stop, lambda row: self.element(row, output))

    def completed(self, total: State) -> State:
        """Where several threads share each `fold`, this combines their totals."""
        return total

    @property
    def writes(self) -> Condition:
        return True

    def load(self, buffers: Sequence[Expr], offset: Int) -> State:
        return load_state(self.builder, buffers, offset)

    def store(self, buffers: Sequence[Expr], offset: Int, state: State) -> None:
        with self.builder.when(self.writes):
            store_state(self.builder, buffers, offset, state)

    def finish(self, output: Int, total: State) -> None:
        stores, at = self.windows.stores, {self.windows.output: output}
        with self.builder.when(self.writes):
            values = self.evaluated([s.value for s in stores], [s.tensor.dtype for s in stores], at, total)
            for stored, value in zip(stores, values, strict=True):
                store(self.builder, stored.tensor.pointer, index_at(stored.offset, {**self.place, **at}), value)


class StateTable:
    """A workspace with `length` states for each plane and each of `channels`."""

    def __init__(self, windows: BoundedWindows, monoid: Monoid, length: Int, channels: Int) -> None:
        self._shape = windows.planes, length, channels
        self.tensors = [workspace(dtype, self._shape) for dtype in monoid.types]

    def _place(self, line: RowLine, number: Int) -> tuple[list[Expr], Int]:
        offset = line.builder.let("at", flatten([line.plane, number, line.channel], self._shape), dtypes.int64)
        return [tensor.pointer for tensor in self.tensors], offset

    def load(self, line: RowLine, number: Int) -> State:
        return line.load(*self._place(line, number))

    def store(self, line: RowLine, number: Int, state: State) -> None:
        line.store(*self._place(line, number), state)


class Pyramid:
    """A block of level n is `factors[n]` of the level below. An axis of up to `flat_size` rows gets no blocks."""

    def __init__(
        self, windows: BoundedWindows, monoid: Monoid, factors: Sequence[int], channels: Int, flat_size: int
    ) -> None:
        size, self._windows, self._factors = windows.bounds.size, windows, factors
        covered = size * least(size // (flat_size + 1), 1)
        self.counts = [covered // math.prod(factors[: level + 1]) for level in range(len(factors))]
        *self._starts, length = itertools.accumulate(self.counts, initial=0)
        self.table = StateTable(windows, monoid, length, channels)

    def _fold_run(self, line: RowLine, level: int, first: Int, stop: Int, output: Int) -> State:
        """Combines rows if the level is -1, and otherwise blocks."""
        if level < 0:
            return line.fold_rows(first, stop, output)
        return line.fold(first, stop, lambda block: self.table.load(line, self._starts[level] + block))

    def holder(self, builder: Builder, block: Int) -> Expr:
        """A window that holds this block of the lowest level, or -1. Then the block's rows need not be read."""
        windows, first = self._windows, builder.let("first", block * self._factors[0])
        after = bisected(builder, 1, windows.outputs, lambda at: first_row(builder, windows, at) <= first)
        low, high = limits(builder, windows, output := builder.let("output", after - 1))
        is_held = expr.LogicalAnd(expr.convert(low <= first), expr.convert(first + self._factors[0] <= high))
        return builder.var("holder", dtypes.int64, choose(is_held, output, -1))

    def build(self, line: RowLine, level: int, block: Int, holder: Int) -> None:
        first, length = line.builder.let("first", block * self._factors[level]), self._factors[level]
        stop = line.builder.let("stop", first + choose(holder >= 0, length, 0))
        total = self._fold_run(line, level - 1, first, stop, most(holder, 0))
        self.table.store(line, self._starts[level] + block, line.completed(total))

    def fold(self, line: RowLine, first: Int, stop: Int, output: Int, level: int = -1) -> State:
        """The total of a range that lies within the window `output`."""
        builder, folding = line.builder, line.folding
        if level + 1 == len(self._factors):
            return self._fold_run(line, level, first, stop, output)
        factor = self._factors[level + 1]
        low = builder.var("low", dtypes.int64, expr.convert(ceil_div(first, factor)))
        high = builder.var("high", dtypes.int64, expr.convert(least(stop // factor, self.counts[level + 1])))
        before = builder.let("stop", choose(low < high, low * factor, stop))
        total = builder.copy_state("total", self._fold_run(line, level, first, before, output))
        with builder.when(low < high):
            folding.update(total, self.fold(line, low, high, output, level + 1))
            folding.update(total, self._fold_run(line, level, builder.let("first", high * factor), stop, output))
        return total


class Round(NamedTuple):
    """The outputs from `start` to `end`. The first one's window is `first` to `stop`, and they all hold its core."""

    start: Int
    end: Int
    first: Int
    stop: Int
    before: Int  # how many rows of the first window lie before the core
    after: Int  # and of the last one after it


class Rounds:
    """Overlapping windows, at two combines for each row and one for each output, whatever their lengths.

    A *round* is some consecutive windows that all hold one range, its core. Each is then a suffix of the rows before
    the core, the core, and a prefix of the rows after it. `allocate` gives buffers for `room + 1` states, which lie
    `pitch` elements apart.
    """

    def __init__(
        self, line: RowLine, pyramid: Pyramid, room: int, allocate: Callable[[], list[Expr]], pitch: int
    ) -> None:
        self.line, self.builder, self.windows = line, line.builder, line.windows
        self._pyramid, self._room, self._pitch = pyramid, room, pitch
        self.first_slope, self.stop_slope = map(self.windows.slope_of, self.windows.bounds[:2])
        self.suffixes = [] if self.first_slope == 0 else allocate()
        self.prefixes = allocate() if self.stores_prefixes() else []

    def stores_prefixes(self) -> bool:
        """A window that ends one row later each time needs only a running total."""
        return self.stop_slope not in (0, 1)

    def limits(self, output: Int) -> tuple[Int, Int]:
        return limits(self.builder, self.windows, output)

    def scan(self, slots: Sequence[Expr], total: State, first: Int, count: Int, is_backward: bool) -> None:
        """Slot n gets the total of the rows before `first + n`, or backwards of those from there on."""
        line, folding, total = self.line, self.line.folding, self.builder.copy_state("running", total)
        line.store(slots, count * self._pitch if is_backward else 0, total)
        with self.builder.loop("step", count) as step:
            number = self.builder.let("number", count - 1 - step if is_backward else step)
            element = line.element(first + number)
            folding.assign(total, folding.combine(element, total) if is_backward else folding.combine(total, element))
            line.store(slots, (number + (not is_backward)) * self._pitch, total)

    def write(self, turn: Round, core: State) -> None:
        builder, line = self.builder, self.line

        def slot(slots: Sequence[Expr], number: Int, count: Int) -> State:
            return line.load(slots, builder.let("slot", least(most(number, 0), count) * self._pitch))

        with builder.loop("step", turn.end - turn.start) as step:
            low, high = self.limits(output := builder.let("output", turn.start + step))
            parts = [slot(self.suffixes, low - turn.first, turn.before)] if self.suffixes else []
            if self.prefixes:
                parts.append(slot(self.prefixes, high - turn.stop, turn.after))
            elif self.stop_slope:
                with builder.when(step > 0):
                    line.folding.update(core, line.element(turn.stop + step - 1))
                parts.append(core)
            line.finish(output, line.folding.combine_all(parts))

    def take_short(self, output: Expr, end: Int, following: Expr) -> None:
        """If the next windows are short, this computes them, and sets `following` to the output after them."""
        first, stop = self.limits(output)
        with self.builder.when(expr.convert(stop - first <= _FEW_TAPS)):
            self.line.finish(output, self.line.fold_rows(first, stop, output))
            self.builder.assign(following, output + 1)

    def _take_round(self, output: Expr, end: Int, following: Expr) -> None:
        builder, (first, stop), room = self.builder, self.limits(output), self._room

        def joins(other: Expr) -> Condition:
            low, high = (builder.var("end", dtypes.int64, expr.convert(n)) for n in self.limits(other))
            return expr.BitwiseAnd(low <= least(stop, first + room), high <= stop + room)

        # Most rounds are about as long as their windows, so a nearer bound usually saves half of the search.
        nearer = builder.let("nearer", least(output + 2 * (stop - first) + 1, end - 1))
        limit = builder.let("limit", choose(joins(nearer), end, nearer))
        builder.assign(following, bisected(builder, output + 1, limit, joins))
        last_first, last_stop = self.limits(builder.let("last", following - 1))
        before = builder.let("before", least(most(last_first - first, 0), least(stop - first, room)))
        after = builder.let("after", least(most(last_stop - stop, 0), room))
        core = self._pyramid.fold(self.line, builder.let("core", first + before), stop, output)
        if self.suffixes:
            self.scan(
                self.suffixes, core if self.stop_slope == 0 else self.line.folding.identity(), first, before, True
            )
        if self.prefixes:
            self.scan(self.prefixes, core, stop, after, False)
        self.write(Round(output, following, first, stop, before, after), core)

    def run(self, start: Int, end: Int) -> None:
        builder, output = self.builder, self.builder.var("output", dtypes.int64, expr.convert(start))
        with builder.while_(output < end):
            following = builder.var("following", dtypes.int64, output)
            if self.suffixes and self.stop_slope != 0:
                self.take_short(output, end, following)
            with builder.when(following == output):
                self._take_round(output, end, following)
            builder.assign(output, following)
