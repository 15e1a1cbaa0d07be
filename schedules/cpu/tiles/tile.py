"""One work item of the separable rule: the ranges that it covers, and how it reads its input and writes its output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition
from ...ir.integers import Int, ceil_div, least, most, product, round_up
from ...window import Axis
from ..vectors.lanes import Lanes, Row
from ..vectors.row_formulas import Range
from ..vectors.transfer import Reader, Writer, element_cost

PREFETCH_BYTES = 1024  # about what one core reads from memory while it waits for one line
FARTHEST_PREFETCH_BYTES = 4096  # one page; a line that is fetched further ahead may leave L1 before it is read
_MOST_UNROLLED_VECTORS = 40  # unrolling a larger plane gains little, and takes long to build


@dataclass(frozen=True)
class Rows:
    """The partly reduced values between two passes. `row` takes a row's coordinates, starting with the plane."""

    row: Callable[[Sequence[Int]], Row]
    loads: int = 1  # how many loads one vector costs
    overruns: bool = False  # a row's last full vector may read past the tensor
    scratch: Any = None  # the Buffer that holds them, if they are not computed as they are read


class Tile:
    def __init__(
        self, lanes: Lanes, reduction: WindowReduction, outputs: Sequence[Range], new_columns: Condition
    ) -> None:
        """`new_columns` is true if this tile covers other columns than the last, so its tables must be refilled."""
        self.lanes, self.builder, self.reduction, self.axes = lanes, lanes.builder, reduction, reduction.axes
        self.outputs, self.new_columns = list(outputs), new_columns
        self._prefetches, self.has_passed = True, False
        self.inputs = [outputs[0], *map(self._input_range, self.axes, outputs[1:])]
        self.ranges = list(self.inputs)  # each pass turns one axis's range from inputs to outputs

    @contextmanager
    def rereading(self, rereads: bool) -> Iterator[None]:
        """If `rereads`, rows that are opened inside this context are already in cache, and are not prefetched."""
        before, self._prefetches = self._prefetches, self._prefetches and not rereads
        yield
        self._prefetches = before

    def _prefetch_distance(self, element_bytes: int) -> int:
        """How many elements ahead to prefetch.

        It is whole strides of an outer axis, so it lands on a row that is read.
        """
        for index, axis in enumerate(self.axes[:-1]):
            view = self.reduction.view
            pitch = view[index + 1].pitch if view else product(inner.size for inner in self.axes[index + 1 :])
            step = axis.stride * pitch
            if isinstance(step, int) and 0 < step * element_bytes <= FARTHEST_PREFETCH_BYTES:
                return int(round_up(PREFETCH_BYTES // element_bytes, step))
            if isinstance(step, int) and axis.slides and min(axis.kernel, axis.stride) > 1:
                return 0  # with several distant streams, our prefetches only get in the hardware's way
        return PREFETCH_BYTES // element_bytes

    def _input_range(self, axis: Axis, outputs: Range) -> Range:
        bound = axis.span(outputs.bound)
        if axis.is_channels:
            return outputs
        if axis.is_static and bound is not None:
            bound = min(bound, axis.size)
        start = self.builder.let("low", least(most(axis.origin(outputs.start), 0), axis.size))
        span = axis.span(outputs.length)
        stop = axis.size if span is None else least(axis.origin(outputs.start) + span, axis.size)
        return Range(start, self.builder.let("reads", most(stop - start, 0)), bound)

    def reduced(self, axis_index: int) -> None:
        self.ranges[axis_index + 1], self.has_passed = self.outputs[axis_index + 1], True

    @property
    def fits_scratch(self) -> bool:
        return all(span.bound is not None for span in self.ranges[1:])

    @contextmanager
    def each_row(self, skip_axis: int | None = None) -> Iterator[list[Int]]:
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

    def read_input(self) -> Rows:
        reader = Reader(self.lanes, self.reduction, self.inputs[-1], self.new_columns)
        ahead = self._prefetch_distance(self.reduction.element_bytes)
        return Rows(lambda coords: reader.row(coords, ahead * self._prefetches), element_cost(self.reduction))

    def write_output(self, source: Rows) -> None:
        columns = self.outputs[-1]
        writer = Writer(self.lanes, self.reduction, columns, self.new_columns)
        with self.each_row() as coords:
            writer.write_row(coords, source.row(coords), columns.start, columns.length, source.overruns)
