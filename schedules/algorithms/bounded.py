"""Windows whose bounds are data, for any monoid and both targets. Nothing is ever subtracted from a total.

A *pyramid* holds the totals of aligned blocks of rows, of blocks of those, and so on. Any range is then two short runs
from each level. That shares out a long segment, since its blocks are reduced in parallel, and it lets a moving window
start anywhere.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.bounded import BoundedWindows
from ..ir.builder import Builder, Condition, choose
from ..ir.expressions import Expr, State, index_at
from ..ir.integers import Int, ceil_div, flatten, least, most
from ..ir.monoid import Folding, Monoid
from ..ir.stage import workspace
from ..shared.access import load_state, store, store_state
from ..shared.general import ScalarLowering
from .searching import bisected

_FEW_TAPS = 4  # a window this short costs less by itself than as part of a round


def limits(builder: Builder, windows: BoundedWindows, output: Int) -> tuple[Int, Int]:
    """This window's first row and its stop."""
    return ScalarLowering(builder, windows.ranges, {windows.output: output}, {}).clamped(windows.bounds)


class Line:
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
        lowering.values |= zip(self.windows.monoid.left, lowering.results(total, self._types(total)), strict=False)
        return lowering.results(roots, types)

    def _types(self, total: State) -> list[DataType]:
        return self.windows.monoid.types if total else []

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


class Table:
    """A workspace with `length` states for each plane and each of `channels`."""

    def __init__(self, windows: BoundedWindows, monoid: Monoid, length: Int, channels: Int) -> None:
        self._shape = windows.planes, length, channels
        self.tensors = [workspace(dtype, self._shape) for dtype in monoid.types]

    def _place(self, line: Line, number: Int) -> tuple[list[Expr], Int]:
        offset = line.builder.let("at", flatten([line.plane, number, line.channel], self._shape), dtypes.int64)
        return [tensor.pointer for tensor in self.tensors], offset

    def load(self, line: Line, number: Int) -> State:
        return line.load(*self._place(line, number))

    def store(self, line: Line, number: Int, state: State) -> None:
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
        self.table = Table(windows, monoid, length, channels)

    def _fold_run(self, line: Line, level: int, first: Int, stop: Int, output: Int) -> State:
        """Combines rows if the level is -1, and otherwise blocks."""
        if level < 0:
            return line.fold_rows(first, stop, output)
        return line.fold(first, stop, lambda block: self.table.load(line, self._starts[level] + block))

    def parts_of(self, builder: Builder, level: int, block: Int) -> tuple[Int, Int, Int]:
        """The run that a block combines, and a window that holds it. If none does, its rows are not read."""
        first, length = builder.let("first", block * self._factors[level]), self._factors[level]
        if level:
            return first, first + length, 0
        after = bisected(builder, 1, self._windows.outputs, lambda at: limits(builder, self._windows, at)[0] <= first)
        output = builder.let("output", after - 1)
        low, high = limits(builder, self._windows, output)
        is_held = expr.LogicalAnd(expr.convert(low <= first), expr.convert(first + length <= high))
        return first, builder.let("stop", choose(is_held, first + length, first)), output

    def build(self, line: Line, level: int, block: Int, parts: tuple[Int, Int, Int]) -> None:
        self.table.store(line, self._starts[level] + block, line.completed(self._fold_run(line, level - 1, *parts)))

    def fold(self, line: Line, first: Int, stop: Int, output: Int, level: int = -1) -> State:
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


class Rounds:
    """Overlapping windows, at two combines for each row and one for each output, whatever their lengths.

    A *round* is some consecutive windows that all hold one range, its core. Each is then a suffix of the rows before
    the core, the core, and a prefix of the rows after it. `allocate` gives buffers for `room + 1` states, which lie
    `pitch` elements apart.
    """

    def __init__(self, line: Line, pyramid: Pyramid, room: int, allocate: Callable[[], list[Expr]], pitch: int) -> None:
        self._line, self._builder, self._pyramid, self._room, self._pitch = line, line.builder, pyramid, room, pitch
        self._windows = windows = line.windows
        self._suffixes = None if windows.slope_of(windows.bounds.first) == 0 else allocate()
        self._prefixes = None if windows.slope_of(windows.bounds.stop) in (0, 1) else allocate()

    def _limits(self, output: Int) -> tuple[Int, Int]:
        return limits(self._builder, self._windows, output)

    def _scan(self, slots: Sequence[Expr], total: State, first: Int, count: Int, is_backward: bool) -> None:
        """Slot n gets the total of the rows before `first + n`, or backwards of those from there on."""
        line, folding, total = self._line, self._line.folding, self._builder.copy_state("running", total)
        line.store(slots, count * self._pitch if is_backward else 0, total)
        with self._builder.loop("step", count) as step:
            number = self._builder.let("number", count - 1 - step if is_backward else step)
            element = line.element(first + number)
            folding.assign(total, folding.combine(element, total) if is_backward else folding.combine(total, element))
            line.store(slots, (number + (not is_backward)) * self._pitch, total)

    def _slot(self, slots: Sequence[Expr], number: Int, count: Int) -> State:
        return self._line.load(slots, self._builder.let("slot", least(most(number, 0), count) * self._pitch))

    def _round(self, start: Int, end: Int, first: Int, stop: Int, finish: Callable[[Int, State], None]) -> None:
        builder, line, folding = self._builder, self._line, self._line.folding
        last_first, last_stop = self._limits(builder.let("last", end - 1))
        before = builder.let("before", least(most(last_first - first, 0), least(stop - first, self._room)))
        after = builder.let("after", least(most(last_stop - stop, 0), self._room))
        total = self._pyramid.fold(line, builder.let("core", first + before), stop, start)
        grows = self._windows.slope_of(self._windows.bounds.stop) == 1
        if self._suffixes:
            self._scan(self._suffixes, folding.identity() if grows or self._prefixes else total, first, before, True)
        if self._prefixes:
            self._scan(self._prefixes, total, stop, after, False)

        def write(output: Int) -> None:
            (low, high), parts = self._limits(output), list[State]()
            if self._suffixes:
                parts.append(self._slot(self._suffixes, low - first, before))
            if self._prefixes or grows:
                parts.append(self._slot(self._prefixes, high - stop, after) if self._prefixes else total)
            finish(output, folding.combine_all(parts))

        write(start)
        with builder.loop("step", end - start - 1) as step:
            if grows:
                folding.update(total, line.element(stop + step))
            write(builder.let("output", start + 1 + step))

    def run(self, start: Int, end: Int, finish: Callable[[Int, State], None]) -> None:
        """Calls `finish` with each output from `start` to `end`, and its total."""
        builder, output = self._builder, self._builder.var("output", dtypes.int64, expr.convert(start))
        with builder.while_(output < end):
            (first, stop), following = self._limits(output), builder.var("following", dtypes.int64, output + 1)

            def joins(other: Expr) -> Condition:
                low, high = (builder.var("end", dtypes.int64, expr.convert(n)) for n in self._limits(other))
                return expr.BitwiseAnd(low <= least(stop, first + self._room), high <= stop + self._room)

            with builder.when(expr.convert(stop - first > _FEW_TAPS)):
                builder.assign(following, bisected(builder, following, end, joins))
            self._round(output, following, first, stop, finish)
            builder.assign(output, following)
