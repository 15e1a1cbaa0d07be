"""Fills a buffer with the elements of some columns of a row, together with their padding and border."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import dtypes

from ...ir.builder import Condition, all_of, choose, negated
from ...ir.expressions import Expr, State
from ...ir.integers import Int, least, most, round_up
from ...ir.views import ViewAxis
from ..vectors.lanes import Lanes, Row
from ..vectors.row_formulas import Range
from .tile import Rows, Tile

RowOpener = Callable[[bool], Row]  # it is told whether the row will be asked only for vectors that are wholly stored


class RowLoader:
    """The buffer starts at the first of the `columns`, which may reach beyond the input.

    Where a border repeats elements that are in the buffer anyway, it is copied from there by a table of their places.
    """

    def __init__(self, tile: Tile, source: Rows, columns: Range, lanes: Lanes | None = None) -> None:
        self._lanes = lanes = lanes or tile.lanes
        self._tile, self._source, self._builder = tile, source, tile.builder
        self._origin, self._span = columns.start, columns.length
        let, size, are_new = self._builder.let, tile.axes[-1].size, tile.new_columns
        view = source.view or ViewAxis(size, 1)
        self.real_columns = self._low, self._high = self._in_buffer(0, size)
        low, high = self._in_buffer(view.begin, view.begin + view.size) if view.mode else (self._low, self._high)
        self._sources, is_long = None, high - low >= lanes.count
        self._copied: Int = 0
        outer, self._left = (self._low, self._high), 0
        if view.mode not in ("", "constant") and source.repeats_border:
            reach = most(low - self._low, self._high - high) + view.group
            is_local = high - low >= (view.size if view.mode == "wrap" else least(reach, view.size))
            self._left = let("left", choose(is_local := all_of(is_local, is_long), low - self._low, 0))
            self._copied = let("copied", choose(is_local, self._left + self._high - high, 0))
            outer = choose(is_local, low, self._low), choose(is_local, high, self._high)
            self._sources = lanes.kernel.allocate("border", dtypes.int32, columns.bound or 0)
            with self._builder.when(are_new), self._builder.loop("border", self._copied) as number:
                position = self._origin + self._border_place(number)
                self._builder.assign(self._sources[number], view.index(position) + view.begin - self._origin)
        # The vectors that may cross the left edge of what is stored, and those that may cross the right.
        self._left_edge = let("edge", outer[0]), let("edge", choose(is_long, low, outer[1]))
        self._right_edge = let("edge", choose(is_long, high, outer[1])), let("edge", outer[1])

    def open(self, coords: Sequence[Int], is_interior: bool) -> Row:
        with self._tile.input.opening(False, is_interior):
            return self._source.row([self._builder.let("at", at) for at in coords])

    def _in_buffer(self, start: Int, stop: Int) -> tuple[Int, Int]:
        low = self._builder.let("low", least(most(start - self._origin, 0), self._span))
        return low, self._builder.let("high", most(least(stop - self._origin, self._span), low))

    def _border_place(self, number: Int) -> Int:
        return choose(number < self._left, self._low + number, self._high - self._copied + number)

    def _fill(self, buffers: Sequence[Expr], low: Int, high: Int, state: State) -> None:
        self._lanes.fill(high - low, buffers, low, lambda _: state)

    def load(self, buffers: Sequence[Expr], is_real: Condition, open_row: RowOpener, padding: State) -> None:
        """It may write up to a vector past the span."""
        builder, lanes, count = self._builder, self._lanes, self._lanes.count
        (first, low), (high, last) = self._left_edge, self._right_edge
        with builder.when(is_real):
            self._fill(buffers, 0, self._low, padding)
            with builder.loop("side", 2) as side:
                start, stop = (builder.let("edge", choose(side == 0, *ends)) for ends in ((first, high), (low, last)))
                with builder.when(start < stop):
                    row = open_row(False)
                    lanes.fill(stop - start, buffers, start, lambda at: row(self._origin + start + at, True))
            # The first and the last vector overlap their neighbours, which are aligned and read nothing past the row.
            row, aligned = open_row(True), builder.let("aligned", round_up(low, count))
            with builder.loop("end", choose(low < high, 2, 0)) as end:
                at = builder.let("at", choose(end == 0, low, high - count))
                lanes.store_state(buffers, at, row(self._origin + at, False))
            lanes.fill(
                high // count * count - aligned, buffers, aligned, lambda at: row(self._origin + aligned + at, False)
            )
            self._fill(buffers, self._high, most(self._span, self._high + 1), padding)
            if self._sources is not None:
                with builder.loop("border", self._copied) as number:
                    for buffer in buffers:
                        builder.assign(buffer[self._border_place(number)], buffer[self._sources[number]])
        with builder.when(negated(is_real)):
            self._fill(buffers, 0, self._span, padding)
