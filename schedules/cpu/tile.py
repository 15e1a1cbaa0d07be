"""One work item of the separable rule: its ranges, its scratch buffers, and its input and output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from hidet.ir import expr

from schedules.cpu.lanes import PREFETCH_BYTES, Lanes, Row
from schedules.ir import Condition, Expr, State, all_of, stored_type
from schedules.window import Axis, Channels, Int, Sliding, ceil_div, flatten, least, most, product, round_up

FARTHEST_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Range:
    start: Int
    length: Int
    bound: int | None  # on the length, when compiling


@dataclass(frozen=True)
class Stage:
    """A value for each position, partly reduced. Coordinates lead with the plane."""

    row: Callable[[Sequence[Int]], Row]
    loads: int = 1  # what one vector costs
    overruns: bool = False  # a row's last full vector may read past the tensor
    buffer: Buffer | None = None


class Tile:
    def __init__(self, lanes: Lanes, outputs: Sequence[Range], new_columns: Condition) -> None:
        """`new_columns` is false while the last axis's range is the one that scratch was set up for."""
        self.lanes, self.builder, self.access = lanes, lanes.builder, lanes.access
        self.axes = lanes.access.axes
        self.outputs, self.new_columns = list(outputs), new_columns
        self._prefetches = True
        self.inputs = [outputs[0], *map(self._input_range, self.axes, outputs[1:])]
        self.ranges = list(self.inputs)  # each pass turns one axis's range from inputs to outputs

    @contextmanager
    def rereading(self, rereads: bool) -> Iterator[None]:
        """Rows opened inside were read a moment ago, so they prefetch nothing."""
        before, self._prefetches = self._prefetches, self._prefetches and not rereads
        yield
        self._prefetches = before

    def _prefetch_distance(self, element_bytes: int) -> int:
        """Whole steps of an outer axis, so that it lands on a row that will be read, even under a stride."""
        for index, axis in enumerate(self.axes[:-1]):
            step = getattr(axis, "stride", 1) * product(inner.size for inner in self.axes[index + 1 :])
            if isinstance(step, int) and step * element_bytes <= FARTHEST_PREFETCH_BYTES:
                return int(round_up(PREFETCH_BYTES // element_bytes, step))
            if isinstance(step, int) and isinstance(axis, Sliding) and min(axis.kernel, axis.stride) > 1:
                return 0  # several distant streams keep the hardware's prefetcher busy, and ours gets in its way
        return PREFETCH_BYTES // element_bytes

    def _input_range(self, axis: Axis, outputs: Range) -> Range:
        bound = axis.span(outputs.bound)
        if isinstance(axis, Channels):
            return outputs
        if axis.is_static and bound is not None:
            bound = min(bound, axis.size)
        start = self.builder.let("low", least(most(axis.origin(outputs.start), 0), axis.size))
        span = axis.span(outputs.length)
        stop = axis.size if span is None else least(axis.origin(outputs.start) + span, axis.size)
        return Range(start, self.builder.let("reads", most(stop - start, 0)), bound)

    def reduced(self, axis_index: int) -> None:
        self.ranges[axis_index + 1] = self.outputs[axis_index + 1]

    @property
    def fits_scratch(self) -> bool:
        return all(span.bound is not None for span in self.ranges[1:])

    @contextmanager
    def each_row(self, skip_axis: int | None = None) -> Iterator[list[Int]]:
        with ExitStack() as loops:
            yield [
                span.start
                + (0 if index - 1 == skip_axis else loops.enter_context(self.builder.loop("row", span.length)))
                for index, span in enumerate(self.ranges[:-1])
            ]

    def _counts(self, columns: Range) -> Callable[[Sequence[Int]], Callable[[Int], Expr]]:
        """Divisors for a row's vectors: a factor for the row, times a table over its columns."""
        reduction, builder, lanes = self.access.reduction, self.builder, self.lanes
        last, dtype = reduction.counted[-1], reduction.count.type

        def factor(column: Int) -> Int:
            return last.count(column, reduction.count_padding)

        if isinstance(factor(expr.Var("column", builder.index_type)), int):
            return lambda coords: partial(lambda count, column: count, self.access.count([*coords, 0]))
        if columns.bound is not None:
            table = lanes.kernel.allocate("counts", dtype, columns.bound + 8 * lanes.count)
            with builder.when(self.new_columns):
                self._fill_counts(table, last, columns, factor)

        def for_row(coords: Sequence[Int]) -> Callable[[Int], Expr]:
            row_factor = self.access.count(coords)

            def at(column: Int) -> Expr:
                if columns.bound is not None:
                    return lanes.evaluator().binary(
                        expr.Multiply, lanes.load(table, column - columns.start), row_factor
                    )
                few = lanes.kernel.allocate("counts", dtype, lanes.count)
                with builder.loop("lane", lanes.count) as lane:
                    builder.assign(few[lane], factor(column + lane))
                return lanes.evaluator().binary(expr.Multiply, lanes.load(few, 0), row_factor)

            return at

        return for_row

    def _fill_counts(self, table: Expr, axis: Axis, columns: Range, factor: Callable[[Int], Int]) -> None:
        builder, lanes = self.builder, self.lanes
        whole = False
        if isinstance(axis, Sliding):
            ends = (columns.start, columns.start + columns.length - 1)
            whole = all_of(*(factor(column) >= axis.kernel for column in ends))
            full = lanes.evaluator().cast(expr.convert(axis.kernel), stored_type(table))
            with builder.loop("vector", ceil_div(columns.length, lanes.count) + 1) as vector:
                builder.do("store", table + vector * lanes.count, full)
        edge = not whole if isinstance(whole, bool) else expr.LogicalNot(whole)
        with builder.when(edge), builder.loop("column", columns.length + lanes.count) as column:
            builder.assign(table[column], factor(columns.start + column))

    def read_input(self) -> Stage:
        access, lanes, reduction = self.access, self.lanes, self.access.reduction
        counts = self._counts(self.inputs[-1]) if reduction.uses(reduction.element, reduction.count) else None
        element_bytes = max(stored_type(source).nbytes for source in access.sources.values())

        def row(coords: Sequence[Int]) -> Row:
            offset = self.builder.let("input", access.source_offset(coords[0], [*coords[1:], 0]))

            def position(column: Int) -> Expr:
                start = access.position([*coords[1:], column])
                return start if isinstance(self.axes[-1], Channels) else lanes.counting_from(start, start.type)

            count = counts(coords[1:]) if counts else lambda column: None
            return lanes.input_row(offset, position, count, self._prefetch_distance(element_bytes) * self._prefetches)

        return Stage(row)

    def write_output(self, stage: Stage) -> None:
        access, lanes, reduction = self.access, self.lanes, self.access.reduction
        columns = self.outputs[-1]
        counts = self._counts(columns) if reduction.uses(reduction.results, reduction.count) else None
        with self.each_row() as coords:
            row = stage.row(coords)
            count = counts(coords[1:]) if counts else lambda column: None
            plane = self.builder.var("plane", reduction.plane.type, coords[0])
            operand = self.builder.let("operand", access.operand_offset(plane, [*coords[1:], 0]))
            output = self.builder.let("output", access.output_offset(plane, [*coords[1:], 0]))

            def write(offset: Int, left: Int | None) -> None:
                column, is_tail = self.builder.let("column", columns.start + offset), left is not None
                results = access.results(
                    row(column, is_tail),
                    lambda tensor: lanes.load(tensor, operand + column, is_tail),
                    plane,
                    lambda: count(column),
                    lanes.count,
                )
                lanes.store_state(access.outputs, output + column, results, left)

            lanes.each_vector(columns.length, write, stage.overruns)


class Buffer:
    """Scratch for the tile's present ranges. Rows are aligned, with `gap` identities between them."""

    def __init__(self, tile: Tile, gap: int = 0) -> None:
        self.tile, self.lanes, self.gap = tile, tile.lanes, gap
        *self.rows, self.columns = tile.ranges
        self.row_count = product(span.bound for span in self.rows)
        self.pitch = round_up((self.columns.bound or 0) + gap, self.lanes.count)
        self.lead = round_up(gap, self.lanes.count)
        self.slack = 8 * self.lanes.count + gap  # lanes past a row's end are read, then discarded
        extra_rows = self.rows_per_run - 1
        length = self.lead + (self.row_count + extra_rows) * self.pitch + self.slack
        self.parts = self.lanes.allocate_state("buffer", length)
        with tile.builder.when(all_of(tile.new_columns, gap > 0)):
            self._fill_gaps()

    @property
    def rows_per_run(self) -> int:
        """How many rows to treat as one flat run, so that short ones waste no lanes."""
        if not isinstance(self.columns.length, int) or not self.gap:
            return 1
        return int(ceil_div(self.row_count, ceil_div(self.row_count * self.pitch, 1024)))

    def _fill_gaps(self) -> None:
        builder, lanes = self.tile.builder, self.lanes
        identity, data_end = lanes.identity(), self.columns.length // lanes.count
        with builder.loop("row", self.row_count) as row:
            with builder.loop("vector", self.lead // lanes.count) as vector:
                lanes.store_state(self.parts, row * self.pitch + vector * lanes.count, identity)
            with builder.loop("vector", ceil_div(self.columns.length + self.gap, lanes.count) - data_end) as vector:
                offset = self.lead + row * self.pitch + (data_end + vector) * lanes.count
                lanes.store_state(self.parts, offset, identity)

    def offset(self, coords: Sequence[Int]) -> Int:
        """Where the first column of a row is."""
        local = [coord - span.start for coord, span in zip(coords, self.rows, strict=True)]
        row = flatten(local, [span.bound for span in self.rows])
        return self.tile.builder.let("buffered", self.lead + row * self.pitch)

    def each_vector(self, body: Callable[[Int, Callable[[Row], State]], None], overruns: bool = False) -> None:
        """Calls `body(offset, read)` along a row; `read(row)` gives lanes past the end the identity."""

        def visit(offset: Int, left: Int | None) -> None:
            def read(row: Row) -> State:
                state = row(self.columns.start + offset, left is not None)
                return state if left is None or not self.gap else self.lanes.keep_first(state, left)

            body(offset, read)

        self.lanes.each_vector(self.columns.length, visit, overruns)

    def fill(self, stage: Stage) -> Stage:
        with self.tile.each_row() as coords:
            row, start = stage.row(coords), self.offset(coords)
            self.each_vector(lambda at, read: self.lanes.store_state(self.parts, start + at, read(row)), stage.overruns)
        return self.stage()

    def stage(self) -> Stage:
        def row(coords: Sequence[Int]) -> Row:
            start = self.offset(coords) - self.columns.start
            return lambda column, may_overrun: self.lanes.load_state(self.parts, start + column)

        return Stage(row, buffer=self)
