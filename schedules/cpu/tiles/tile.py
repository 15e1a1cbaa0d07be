"""What a pass sees of one work item: the ranges that it reads and writes, and the rows that it takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ...ir.builder import Builder, Condition
from ...ir.integers import Int, ceil_div, least, most
from ...ir.monoid import Monoid
from ...ir.views import ViewAxis
from ...window import Axis
from ..vectors.lanes import Lanes, Row, RowWriter
from ..vectors.row_formulas import Range
from .tile_input import TileInput

_MOST_UNROLLED_VECTORS = 40  # unrolling a larger plane gains little, and takes long to build


@dataclass(frozen=True)
class Rows:
    """Rows that the next pass pulls. `row` takes a row's coordinates, starting with the plane."""

    row: Callable[[Sequence[Int]], Row]
    loads: int = 1  # how many loads one vector costs
    overruns: bool = False  # a row's last full vector may read past the tensor
    scratch: Any = None  # the Buffer that holds them, if they are not computed as they are read
    view: ViewAxis | None = None  # that of the input's last axis, until a pass mixes columns
    repeats_border: bool = False  # whether a column in that border equals the stored column that it stands for


@dataclass(frozen=True)
class PushedRows:
    """Rows that come in the order that a pass chooses. `push` takes a function that opens a row for writing."""

    push: Callable[[Callable[[Sequence[Int]], RowWriter]], None]
    elements_ahead: Int | None = None  # from a row that is being written to the one to prefetch


class Pass:
    """Takes rows and gives rows. It has a window on each of the `axes`, and combines taps by the `monoid`."""

    def __init__(self, axes: Sequence[Axis], monoid: Monoid) -> None:
        self.axes, self.monoid = axes, monoid
        self.input_types = monoid.types

    def columns_read(self, builder: Builder, outputs: Range) -> Range:
        """The columns that these outputs read, which may reach into the padding."""
        return taps_of(self.axes[-1], outputs)

    def run(self, tile: Tile, source: Rows) -> Rows | PushedRows:
        """Emits the pass. It may ask `source` for any real row and column in `tile.inputs`."""
        raise NotImplementedError


def taps_of(axis: Axis, outputs: Range) -> Range:
    return Range(axis.origin(outputs.start), axis.span(outputs.length), axis.most_span(outputs.bound))


def real_part(builder: Builder, axis: Axis, taps: Range) -> Range:
    """The positions in this range that are not padding."""
    bound = min(taps.bound, axis.size) if axis.is_static and taps.bound is not None else taps.bound
    start = builder.let("low", least(most(taps.start, 0), axis.size))
    stop = axis.size if taps.length is None else least(taps.start + taps.length, axis.size)
    return Range(start, builder.let("reads", most(stop - start, 0)), bound)


@dataclass
class Tile:
    """`inputs` and `outputs` have a range for the planes, and one for each axis."""

    lanes: Lanes
    axes: Sequence[Axis]
    inputs: Sequence[Range]
    outputs: Sequence[Range]
    new_columns: Condition  # true if the last tile covered other columns, so that tables must be filled again
    input: TileInput
    capacity: int | None = None  # if the ranges' bounds are loose, the most elements that a buffer needs

    def __post_init__(self) -> None:
        self.builder, self.has_passed = self.lanes.builder, False
        self.ranges = list(self.inputs)  # `reduced` turns one axis's range from inputs to outputs

    def reduced(self, *axes: int) -> None:
        for index in axes:
            self.ranges[index + 1] = self.outputs[index + 1]
            self.has_passed = self.has_passed or not self.axes[index].is_identity

    @property
    def fits_scratch(self) -> bool:
        return all(span.bound is not None for span in self.ranges[1:])

    @contextmanager
    def each_row(self, skip_axis: int | None = None) -> Iterator[list[Int]]:
        """Loops over the current ranges of all but the last axis. The skipped one stays at its start."""
        with ExitStack() as loops:

            def row(span: Range, is_innermost: bool) -> Int:
                unroll = span.length if is_innermost and self._has_small_planes else 0
                return loops.enter_context(self.builder.loop("row", span.length, unroll))

            yield [
                span.start + (0 if index - 1 == skip_axis else row(span, index == len(self.axes) - 1))
                for index, span in enumerate(self.ranges[:-1])
            ]

    @property
    def _has_small_planes(self) -> bool:
        """Whether to unroll the rows. For a short row, computing its address and borders costs more than pooling it."""
        rows, columns = (span.length for span in self.ranges[-2:])
        if not (self.lanes.unrolled and len(self.axes) > 1 and isinstance(rows, int) and isinstance(columns, int)):
            return False
        is_whole = isinstance(self.ranges[-2].start, int) and not self.axes[-1].is_channels
        return is_whole and rows * ceil_div(columns, self.lanes.count) <= _MOST_UNROLLED_VECTORS

    def pushed(self, rows: Rows | PushedRows) -> PushedRows:
        """Rows that are pulled go in memory's order, each from left to right."""
        if isinstance(rows, PushedRows):
            return rows

        def push(open_row: Callable[[Sequence[Int]], RowWriter]) -> None:
            columns = self.ranges[-1]
            with self.each_row() as coords:
                self.lanes.copy_row(rows.row(coords), open_row(coords), columns.start, columns.length, rows.overruns)

        return PushedRows(push)
