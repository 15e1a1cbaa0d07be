"""What the passes that walk down a strip of rows share. Each row is buffered in L1 together with its halo and padding.

The loops that read those buffers then need no bounds checks, and see neither borders nor strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from hidet.ir import dtypes

from ...algorithms.streaming import StreamPlan, input_of
from ...analysis.reduction import WindowReduction
from ...instruction_sets import Processor
from ...ir.builder import Builder, Condition, all_of, choose, within
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, product, round_up
from ..kernel import CpuFunction
from ..tiles.loop import Chain, Tiling, even_extent, in_tiles
from ..tiles.row_loader import RowLoader
from ..tiles.tile import Pass, PushedRows, Rows, Tile
from ..vectors.lanes import Lanes, Row, RowWriter
from ..vectors.row_formulas import Range
from .doubling import lengthen_runs

_SHARE_OF_L1 = 0.8  # the rest is left to the rows that stream through
_HALOS_IN_A_ROW = 2  # a strip is at least this many halos wide, even if it then outgrows L1
_HALOS_IN_A_STRIP = 10  # and this many high, since the rows before its first output are extra work
_FEWEST_ROWS = 64
_WIDEST_MERGED_HALO = 1 << 12
_LONGEST_SHUFFLED_STRIDE = 4
_UNROLLED_ROWS = 33
_MANY_CHANNELS = 64


def stream_plan(reduction: WindowReduction, most_slots: int, combines: bool = True) -> StreamPlan:
    """Many channels under a stride fill the lanes alone, and splitting a merged row into phases would only copy it."""
    columns = reduction.axes[max(len(reduction.axes) - 2, 0)]
    most = min(_WIDEST_MERGED_HALO // columns.extent, _MANY_CHANNELS - 1 if columns.stride > 1 else _WIDEST_MERGED_HALO)
    return StreamPlan(reduction, reduction.merges_channels(most), most_slots, combines)


class StripPass(Pass):
    """`input_rows` are buffered at once, and a step finishes `output_rows`, in blocks of `copies` vectors of `lanes`.

    A buffered row is a strip's width and a halo, for each phase of the stride and each level of tables.
    """

    def __init__(self, plan: StreamPlan, lanes: int, input_rows: int, output_rows: int, copies: int = 1) -> None:
        super().__init__(plan.reduction.axes, plan.monoid)
        self.plan, self.lanes, self.output_rows, self.input_types = plan, lanes, output_rows, plan.buffered.types
        self.block, self.output_phases = copies * lanes, len(plan.column_taps)
        self.stride = plan.columns.stride if plan.columns.slides else 1
        self.tables = input_rows * len(plan.input_phases) * (plan.levels + 1)
        self.kept_rows = output_rows * self.output_phases * (self.output_phases > 1)

    def kernel(self, processor: Processor, other_bytes: int) -> CpuFunction:
        """The pass also keeps `other_bytes` in L1 for each column."""
        plan, axis, group = self.plan, self.plan.columns, self.plan.group
        other_bytes += (self.tables + self.stride - 1) * plan.buffered.state_bytes
        fitting = int(processor.l1 * _SHARE_OF_L1) // (other_bytes + self.kept_rows * plan.monoid.state_bytes)
        widest = max(fitting - plan.halo * group // 2, _HALOS_IN_A_ROW * plan.halo * group, 2 * self.block)
        multiple = 1 if group > 1 else self.lanes
        columns = even_extent(
            ceil_div(axis.out, self.output_phases), round_up(ceil_div(widest, group), multiple), multiple
        )
        extents, streamed = [*[1] * len(self.axes), columns * self.output_phases * group], list[int]()
        if plan.streamed is not None:
            streamed = [1 + plan.streamed]
            extents[1 + plan.streamed] = even_extent(
                plan.stream.out, max(_HALOS_IN_A_STRIP * plan.pending, _FEWEST_ROWS)
            )
        elif plan.outer and self.axes[-2].kernel > 1:
            extents[-2] = even_extent(self.axes[-2].out, _FEWEST_ROWS // 2)
        # Outer coordinates change fastest, so that the rows which neighbouring tiles share are still in L2.
        inner, outer = [*streamed, len(self.axes)], [1 + number for number in plan.outer]
        order = [0, *inner, *outer] if plan.pending or product(plan.outer_kernels) > 1 else [0, *outer, *inner]
        chain = Chain.of(plan.reduction, self, self.lanes, plan.loaded)
        return in_tiles([chain], Tiling(extents, columns * group, order), processor)

    def width(self, outputs: Range) -> int:
        """A gradient's first and last positions share their sources with the neighbouring strips."""
        columns = ceil_div(outputs.bound, self.plan.group * self.output_phases) + (not self.plan.columns.slides)
        return int(round_up(columns * self.plan.group, self.block))

    def place(self, outputs: Range) -> tuple[Int, Int, Int]:
        """The first column read, how many columns each phase has, and how many outputs lie before the first."""
        axis, start, length = self.plan.columns, outputs.start // self.plan.group, outputs.length // self.plan.group
        if axis.slides:
            return axis.origin(start), length, 0
        skipped = (start + axis.begin) % axis.stride
        return (start + axis.begin) // axis.stride - self.plan.halo, ceil_div(length + skipped, axis.stride), skipped

    def columns_read(self, builder: Builder, outputs: Range) -> Range:
        (first, count, _), halo, group = self.place(outputs), self.plan.halo, self.plan.group
        span = builder.let("span", (count + halo) * self.stride * group)
        return Range(builder.let("origin", first * group), span, (self.width(outputs) + halo * group) * self.stride)

    def run(self, tile: Tile, source: Rows) -> PushedRows:
        def push(open_row: Callable[[Sequence[Int]], RowWriter]) -> None:
            strips = RowStrips(self, tile, source, open_row)
            tile.reduced(*range(len(self.axes)))
            with tile.each_row(skip_axis=self.plan.streamed) as coords:
                strips.plane, strips.outer = coords[0], [coords[1 + number] for number in self.plan.outer]
                self.walk(strips)

        streamed, outs = self.plan.streamed, self.plan.reduction.outs
        return PushedRows(push, None if streamed is None else self.output_rows * product(outs[streamed + 1 :]))

    def walk(self, strips: RowStrips) -> None:
        """Emits the walk down one strip."""
        raise NotImplementedError


class RowStrips:
    """A tile's buffers, with the loads into them and the writes of finished rows."""

    plane: Int
    outer: list[Int]  # the outputs' coordinates on the axes that are not streamed

    def __init__(
        self, shape: StripPass, tile: Tile, source: Rows, open_row: Callable[[Sequence[Int]], RowWriter]
    ) -> None:
        self.plan = plan = shape.plan
        self.tile, self.builder, self.lanes, self._shape, self._open_row = (
            tile,
            tile.builder,
            tile.lanes,
            shape,
            open_row,
        )
        self._elements = Lanes(tile.lanes.kernel, plan.buffered, shape.lanes)
        self._phases, self._output_phases, self._stride = plan.input_phases, shape.output_phases, shape.stride
        self.outputs, self.rows = (
            tile.outputs[-1],
            Range(0, 1, 1) if plan.streamed is None else tile.outputs[1 + plan.streamed],
        )
        let, group, self.width = self.builder.let, plan.group, shape.width(self.outputs)
        self._read, (_, count, self._skipped) = (
            shape.columns_read(self.builder, self.outputs),
            shape.place(self.outputs),
        )
        self._count = let("columns", count)
        self.length = let("length", (self._count + plan.halo) * group)  # of a buffered row, in each phase
        self.blocks = let("blocks", ceil_div(self._count * group, shape.block))
        spare = max(group, shape.lanes) + shape.lanes  # loops run on to the end of a vector, or of a group
        self.pitch, self._total_pitch = (
            _odd_lines(self.width + plan.halo * group + spare, shape.lanes),
            self.width + spare,
        )
        self._unsplit = shape.tables * self.pitch
        unsplit_length = ((self._read.bound or 0) + self._stride * spare) * (self._stride > 1)
        self.buffers = self._elements.allocate_state("rows", self._unsplit + unsplit_length)
        kept_rows = shape.kept_rows + self._output_phases * (not plan.columns.slides)
        self._totals = self.lanes.allocate_state("totals", kept_rows * self._total_pitch)
        self._loader = RowLoader(tile, source, self._read, self._elements)

    def table_start(self, row: Int, phase: int, level: int) -> Int:
        return ((row * len(self._phases) + self._phases.index(phase)) * (self.plan.levels + 1) + level) * self.pitch

    def coords(self, outer: Sequence[Int], streamed: Int) -> list[Int]:
        coords = list(outer)
        if self.plan.streamed is not None:
            coords.insert(self.plan.streamed, streamed)
        return [self.plane, *coords]

    def _input_row(self, position: Int, numbers: Sequence[Int]) -> tuple[list[Int], Condition]:
        """The row at this position of the streamed axis and these taps of the outer ones, and whether it is real."""
        plan, axes = self.plan, self.plan.reduction.axes
        taps = [input_of(axes[n], *pair) for n, *pair in zip(plan.outer, self.outer, numbers, strict=True)]
        is_real = all_of(plan.streamed is None or within(position, plan.stream.size), *(real for _, real in taps))
        return self.coords([at for at, _ in taps], position), is_real

    def _landing(self, row: Int) -> list[Expr]:
        """Where to load a row. A strided one is split into its phases from there."""
        start = self._unsplit if self._stride > 1 else self.table_start(row, 0, 0)
        return [self.builder.offset_pointer("row", part, start) for part in self.buffers]

    def load_row(self, row: Int, position: Int, numbers: Sequence[Int]) -> None:
        coords, is_real = self._input_row(position, numbers)
        padding = self._elements.converted(self.plan.padding)
        self._loader.load(self._landing(row), is_real, partial(self._loader.open, coords), padding)

    def load_combined(
        self, row: Int, position: Int, add: Callable[[State | None, State, list[Int], Int], State]
    ) -> None:
        """Loads the total over the outer axes as one row. `add` takes a total, an element, its taps and column."""
        builder, lanes, kernels = self.builder, self.lanes, self.plan.outer_kernels
        padding = lanes.converted(self.plan.padding)

        def open_tap(numbers: list[Int], is_interior: bool) -> Row:
            coords, is_real = self._input_row(position, numbers)
            is_real = is_real if isinstance(is_real, bool) else builder.var("is_real", dtypes.boolean, is_real)
            read = self._loader.open(coords, is_interior)

            def or_padding(column: Int, may_overrun: bool) -> State:
                element = builder.copy_state("element", padding)
                with builder.when(is_real):
                    builder.assign_state(element, read(column, may_overrun))
                return element

            return or_padding

        def in_a_loop(element: Callable[[list[Int]], State], column: Int) -> State:
            total = lanes.accumulator()
            with builder.loop("tap", product(kernels)) as tap:
                numbers = builder.split("number", tap, kernels)
                lanes.assign(total, add(total, element(numbers), numbers, column - self._read.start))
            return total

        def open_row(is_interior: bool) -> Row:
            if not is_interior or product(kernels) * len(lanes.monoid.types) > _UNROLLED_ROWS:
                return lambda column, overruns: in_a_loop(
                    lambda tap_numbers: open_tap(tap_numbers, is_interior)(column, overruns), column
                )
            rows = [
                (open_tap(list(tap_numbers), True), list(tap_numbers))
                for tap_numbers in itertools.product(*map(range, kernels))
            ]

            def combined(column: Int, may_overrun: bool) -> State:
                total = lanes.identity()
                for read, numbers in rows:
                    total = add(total, read(column, may_overrun), numbers, column - self._read.start)
                return total

            return combined

        if not self.plan.stencil.pads_with_identity:
            total_padding = in_a_loop(lambda numbers: padding, self._read.start)
        else:
            total_padding = padding
        self._loader.load(self._landing(row), True, open_row, total_padding)

    def prefetcher(self, position: Int, rows: int) -> Callable[[Int], None]:
        """Returns a function of a column, which prefetches it in these rows of the input."""
        last_taps, skips = [kernel - 1 for kernel in self.plan.outer_kernels], self.plan.streamed is None
        if skips and last_taps[-1:] > [0]:  # the next row of outputs adds the row after its last tap
            last_taps[-1], skips = last_taps[-1] + 1, False
        firsts = [
            [*self._input_row(position + n, last_taps)[0], self._read.start + skips * (n + 1) * (self._read.bound or 0)]
            for n in range(rows * (self._stride <= _LONGEST_SHUFFLED_STRIDE))
        ]
        prefetch = self.tile.input.prefetcher(firsts, self._shape.block * self._stride)
        return lambda column: prefetch(column * self._stride)

    def _copy_groups(self, parts: Sequence[Expr], to: tuple[Int, int], source: tuple[Int, int], groups: Int) -> None:
        """Each end is a start and a pitch. A group is copied in whole vectors, and the next overwrites the excess."""
        lanes, builder = (
            self.lanes if self.plan.group > 1 else Lanes(self.lanes.kernel, self.plan.monoid, 1),
            self.builder,
        )
        with (
            builder.loop("group", groups) as group,
            builder.loop("vector", ceil_div(self.plan.group, lanes.count)) as vector,
        ):
            at = vector * lanes.count
            lanes.store_state(
                parts, to[0] + group * to[1] + at, lanes.load_state(parts, source[0] + group * source[1] + at)
            )

    def _split_into_phases(self, row: Int, source: Int) -> None:
        lanes, stride, group, columns = self._elements, self._stride, self.plan.group, self._count + self.plan.halo
        if group > 1 or stride > _LONGEST_SHUFFLED_STRIDE:
            for phase in self._phases:
                ends = (self.table_start(row, phase, 0), group), (source + phase * group, stride * group)
                self._copy_groups(self.buffers, *ends, columns)
            return
        with self.builder.loop("vector", ceil_div(columns, lanes.count)) as vector:
            at = self.builder.let("at", vector * lanes.count)
            loaded = [lanes.load_state(self.buffers, source + at * stride + n * lanes.count) for n in range(stride)]
            for phase in self._phases:
                lanes.store_state(self.buffers, self.table_start(row, phase, 0) + at, lanes.strided(loaded, phase))

    def make_tables(self, row: Int) -> None:
        """Splits a row that has just been loaded into its phases, and doubles its runs of taps."""
        plan, builder = self.plan, self.builder
        if self._stride > 1:
            self._split_into_phases(row, self._unsplit)
        for phase in self._phases:
            for level in range(plan.levels):
                start, apart = (
                    builder.let("table", self.table_start(row, phase, level)),
                    plan.tap_step * plan.group << level,
                )
                length = (self._count + plan.halo) * plan.group - (2 * apart - plan.tap_step * plan.group)
                lengthen_runs(self.lanes, self.buffers, (start, start + self.pitch), length, apart, 2)

    def _is_own(self, output: Int) -> Condition:
        return within(output - self.rows.start, self.rows.length)

    def finisher(self, first: Int) -> Callable[[int, int, Int, State], None]:
        """Returns a function that takes a row after the output row `first`, a phase, a column, and the totals there.

        With several phases it only keeps them, for `write_phases`.
        """
        builder, columns, count = self.builder, self.outputs, self.lanes.count

        def keep(row: int, phase: int, column: Int, total: State) -> None:
            self.lanes.store_state(
                self._totals, (row * self._output_phases + phase) * self._total_pitch + column, total
            )

        if self._output_phases > 1:
            return keep
        outputs = [builder.let("output", first + row) for row in range(self._shape.output_rows)]
        lengths = [builder.let("length", choose(self._is_own(output), columns.length, 0)) for output in outputs]
        writers = [self._open_row(self.coords(self.outer, output)) for output in outputs]

        def write(row: int, phase: int, column: Int, total: State) -> None:
            with builder.when(call("is_usual", column + count <= lengths[row])):
                writers[row](columns.start + column, total, None)
            with builder.otherwise(), builder.when(column < lengths[row]):
                writers[row](columns.start + column, total, builder.let("left", lengths[row] - column))

        return write

    def _interleaved(self, start: Int) -> Int:
        """Merges the phases of a row of totals. Returns where the first output's total then lies."""
        lanes, phases, group = self.lanes, self._output_phases, self.plan.group
        merged = self._shape.output_rows * phases * self._total_pitch
        if group == 1 and phases <= _LONGEST_SHUFFLED_STRIDE:
            with self.builder.loop("vector", ceil_div(self._count, lanes.count)) as vector:
                at = self.builder.let("at", vector * lanes.count)
                loaded = [lanes.load_state(self._totals, start + n * self._total_pitch + at) for n in range(phases)]
                for number, state in enumerate(lanes.interleaved(loaded)):
                    lanes.store_state(self._totals, merged + at * phases + number * lanes.count, state)
        else:
            with self.builder.loop("column", self._count) as column:
                ends = (merged + column * phases * group, group), (start + column * group, self._total_pitch)
                self._copy_groups(self._totals, *ends, phases)
        return merged + self._skipped * group

    def write_phases(self, first: Int) -> None:
        """Interleaves and finishes the rows of totals that were kept."""
        builder, columns = self.builder, self.outputs
        with (
            builder.loop("row", self._shape.output_rows * (self._output_phases > 1)) as row,
            builder.when(self._is_own(first + row)),
        ):
            start = builder.let(
                "totals", self._interleaved(row * (self._output_phases * self._total_pitch)) - columns.start
            )

            def totals(column: Int, may_overrun: bool) -> State:
                return self.lanes.load_state(self._totals, start + column)

            write = self._open_row(self.coords(self.outer, first + row))
            self.lanes.copy_row(totals, write, columns.start, columns.length)


def _odd_lines(length: int, lanes: int) -> int:
    """An odd number of vectors, so that the same column of several rows falls in different cache sets."""
    return int(ceil_div(length, lanes) | 1) * lanes
