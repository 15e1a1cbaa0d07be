"""Scratch memory for a tile's partly reduced rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir.type import DataType

from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, flatten, product, round_up
from ..vectors.lanes import Row, RowWriter
from ..vectors.row_formulas import SLACK_VECTORS
from .tile import PushedRows, Rows, Tile

_MARGIN_VECTORS = 3  # some passes read before a row's start, by part of a vector and a group of channels


class Buffer:
    """Scratch for the tile's current ranges. Rows are vector-aligned, and padded with `gap` identity elements."""

    def __init__(self, tile: Tile, gap: int = 0, types: Sequence[DataType] = ()) -> None:
        self.tile, self.lanes, self.gap, count = tile, tile.lanes, gap, tile.lanes.count
        *self.rows, self.columns = tile.ranges
        *self._heights, width = (span.length if tile.capacity else span.bound or 0 for span in tile.ranges)
        self.row_count, self.pitch = product(self._heights), tile.builder.let("pitch", round_up(width + gap, count))
        self.most_pitch = round_up((self.columns.bound or 0) + gap, count)
        self.lead = round_up(gap, count) + _MARGIN_VECTORS * count
        slack = SLACK_VECTORS * count + gap  # lanes past a row's end are read, then discarded
        length = self.lead + (tile.capacity or self.row_count * self.pitch) + slack
        self.parts = [self.lanes.kernel.allocate("buffer", dtype, length) for dtype in types or self.lanes.monoid.types]
        if gap:
            with tile.builder.when(tile.new_columns):
                self._fill_gaps()

    def _fill_gaps(self) -> None:
        builder, lanes = self.tile.builder, self.lanes
        identity, data_end = lanes.identity(), self.columns.length // lanes.count
        with builder.loop("row", self.row_count) as row:
            with builder.loop("vector", ceil_div(self.gap, lanes.count)) as vector:
                lanes.store_state(self.parts, self.lead + row * self.pitch - (vector + 1) * lanes.count, identity)
            with builder.loop("vector", ceil_div(self.columns.length + self.gap, lanes.count) - data_end) as vector:
                offset = self.lead + row * self.pitch + (data_end + vector) * lanes.count
                lanes.store_state(self.parts, offset, identity)

    def offset(self, coords: Sequence[Int]) -> Int:
        """The offset of a row's first column."""
        local = [coord - span.start for coord, span in zip(coords, self.rows, strict=True)]
        row = flatten(local, self._heights)
        return self.tile.builder.let("buffered", self.lead + row * self.pitch)

    def each_vector(self, body: Callable[[Int, Callable[[Row], State]], None], overruns: bool = False) -> None:
        """Calls `body(offset, read)` along a row; `read(row)` gives lanes past the end the identity."""

        def visit(offset: Int, left: Int | None) -> None:
            def read(row: Row) -> State:
                state = row(self.columns.start + offset, left is not None)
                return state if left is None or not self.gap else self.lanes.keep_first(state, left)

            body(offset, read)

        self.lanes.each_vector(self.columns.length, visit, overruns)

    def fill(self, source: Rows) -> Rows:
        with self.tile.each_row() as coords:
            row, start = source.row(coords), self.offset(coords)
            self.each_vector(
                lambda at, read: self.lanes.store_state(self.parts, start + at, read(row)), source.overruns
            )
        return self.as_rows()

    def filled(self, source: Rows | PushedRows) -> Rows:
        """The same for rows that may be pushed. It leaves no gaps."""

        def open_row(coords: Sequence[Int]) -> RowWriter:
            start = self.offset(coords) - self.columns.start
            return lambda column, state, left: self.lanes.store_state(self.parts, start + column, state, left)

        self.tile.pushed(source).push(open_row)
        return self.as_rows()

    def as_rows(self) -> Rows:
        def row(coords: Sequence[Int]) -> Row:
            start = self.offset(coords) - self.columns.start
            return lambda column, may_overrun: self.lanes.load_state(self.parts, start + column)

        return Rows(row, scratch=self)


def buffered(tile: Tile, rows: Rows) -> Rows:
    return Buffer(tile).fill(rows) if rows.scratch is None and tile.fits_scratch else rows
