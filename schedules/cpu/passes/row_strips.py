"""Work items that walk down a strip of rows, with each row buffered in L1 together with its halo and padding.

The loops that read those buffers then need no bounds checks, and see neither borders nor strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hidet.ir import dtypes

from ...algorithms.streaming import StreamPlan, input_of
from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, all_of, choose, within
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, product, round_up
from ...ir.stage import require
from ..kernel import CACHE_LINE, CpuFunction
from ..tiles.row_loader import RowLoader
from ..vectors.lanes import Lanes, Row
from ..vectors.row_formulas import Range
from ..vectors.transfer import Writer

_SHARE_OF_L1 = 0.8  # the rest is left to the rows that stream through
_HALOS_IN_A_ROW = 2  # a strip is at least this many halos wide, even if it then outgrows L1
_HALOS_IN_A_STRIP = 10  # and this many high, since the rows before its first output are extra work
_FEWEST_ROWS = 64
_WIDEST_MERGED_HALO = 1 << 12
_LONGEST_SHUFFLED_STRIDE = 4
_UNROLLED_ROWS = 33
_MANY_CHANNELS = 64
_MOST_SCRATCH_BYTES = 12 << 20


def merges_channels(reduction: WindowReduction) -> bool:
    """Whether to take the columns and their channels as one long row."""
    if not reduction.has_channels_in_rows or not reduction.axes[-2].is_periodic:
        return False
    if reduction.axes[-2].stride > 1 and reduction.sizes[-1] >= _MANY_CHANNELS:
        return False  # they fill the lanes by themselves, and splitting a merged row into phases would only copy it
    weighings = reduction.stencil.weighings if reduction.stencil else ()
    is_per_channel = any(weighing.depends_on(reduction.taps[-1]) for weighing in weighings)
    return not is_per_channel and reduction.sizes[-1] * reduction.axes[-2].extent <= _WIDEST_MERGED_HALO


def _even_part(total: Int, longest: int, multiple: int) -> int:
    """The length of equal parts of a known total, or else the longest."""
    longest = round_up(longest, multiple)
    return int(round_up(ceil_div(total, ceil_div(total, longest)), multiple) if isinstance(total, int) else longest)


class RowStrips:
    """`counts` are how many input rows are buffered, and how many rows of totals wait to be written.

    A buffered row is `width` elements and a halo, for each phase of the stride and each level of tables. The caller
    computes `copies` vectors at a time, and keeps `other_bytes` in L1 for each column.
    """

    def __init__(
        self, kernel: CpuFunction, plan: StreamPlan, lanes: int, counts: tuple[int, int], copies: int, other_bytes: int
    ) -> None:
        self.kernel, self.builder, self.plan, self._counts = kernel, kernel.builder, plan, counts
        self.lanes, self._elements = (Lanes(kernel, monoid, lanes) for monoid in (plan.monoid, plan.buffered))
        axis, group, self._block = plan.columns, plan.group, copies * lanes
        self._phases, self._output_phases = plan.input_phases, len(plan.column_taps)
        self._stride = axis.stride if axis.slides else 1
        tables = counts[0] * len(self._phases) * (plan.levels + 1)
        totals = counts[1] * self._output_phases * (self._output_phases > 1)
        column_bytes = (tables + self._stride - 1) * plan.buffered.state_bytes + totals * plan.monoid.state_bytes
        fitting = int(kernel.processor.l1 * _SHARE_OF_L1) // (column_bytes + other_bytes)
        widest = max(fitting - plan.halo * group // 2, _HALOS_IN_A_ROW * plan.halo * group, 2 * self._block)
        # A gradient's first and last positions share their sources with the neighbouring strips.
        extra = 0 if axis.slides else 1
        columns = axis.out if axis.slides else ceil_div(axis.out, axis.stride)
        self._columns = _even_part(columns, ceil_div(widest, group), 1 if group > 1 else lanes)
        self.width = round_up((self._columns + extra) * group, self._block)
        spare = max(group, lanes) + lanes  # loops run on to the end of a vector, or of a group
        self.pitch = _odd_lines(self.width + plan.halo * group + spare, lanes)
        self._unsplit, self._longest_span = tables * self.pitch, (self.width + plan.halo * group) * self._stride
        unsplit_length = (self._longest_span + self._stride * spare) * (self._stride > 1)
        self.buffers = self._elements.allocate_state("rows", self._unsplit + unsplit_length)
        self._total_pitch = self.width + spare
        self._totals = self.lanes.allocate_state("totals", (totals + extra * self._output_phases) * self._total_pitch)
        require(kernel.scratch_bytes <= _MOST_SCRATCH_BYTES, "a strip needs too much scratch memory")

    def table_start(self, row: Int, phase: int, level: int) -> Int:
        return ((row * len(self._phases) + self._phases.index(phase)) * (self.plan.levels + 1) + level) * self.pitch

    @contextmanager
    def each_strip(self) -> Iterator[tuple[list[Int], Condition]]:
        """Yields the item's plane and first outputs, and whether its columns differ from the last item's."""
        plan, builder, reduction, axis = self.plan, self.builder, self.plan.reduction, self.plan.columns
        height = _even_part(plan.stream.out, max(_HALOS_IN_A_STRIP * plan.pending, _FEWEST_ROWS), 1)
        outputs = self._columns * self._output_phases
        # Outer coordinates change fastest, so that the rows which neighbouring items share are still in L2.
        counts = [reduction.planes, ceil_div(plan.stream.out, height), ceil_div(axis.out, outputs)]
        counts += [reduction.outs[number] for number in plan.outer]
        order = (
            [0, 1, 2, *range(3, len(counts))]
            if plan.pending or product(plan.outer_kernels) > 1
            else [0, *range(3, len(counts)), 1, 2]
        )
        prepared = builder.var("prepared", dtypes.int64, -1)
        with self.kernel.each_item(product(counts), self.width) as item:
            found = builder.split("item", item, [builder.let("items", counts[n]) for n in order])
            self._plane, strip, tile, *self._outer = (found[order.index(n)] for n in range(len(counts)))
            self._has_new_columns = builder.var("new_columns", dtypes.boolean, prepared != tile)
            builder.assign(prepared, tile)
            self.rows = self._range(strip, height, plan.stream.out)
            self._place_columns(self._range(tile, outputs, axis.out))
            yield [*self._coords(self._outer, self.rows.start), self._outputs.start], self._has_new_columns

    def _range(self, part: Int, length: int, total: Int) -> Range:
        if isinstance(total, int) and total <= length:
            return Range(0, total, total)
        start = self.builder.let("start", part * length)
        return Range(start, self.builder.let("length", least(total - start, length)), length)

    def _place_columns(self, outputs: Range) -> None:
        plan, let, axis, group = self.plan, self.builder.let, self.plan.columns, self.plan.group
        if axis.slides:
            first, count, self._skipped = axis.origin(outputs.start), outputs.length, 0
        else:
            first, self._skipped = (
                (outputs.start + axis.begin) // axis.stride - plan.halo,
                (outputs.start + axis.begin) % axis.stride,
            )
            count = ceil_div(outputs.length + self._skipped, axis.stride)
        self._outputs = Range(
            let("start", outputs.start * group), let("length", outputs.length * group), (outputs.bound or 0) * group
        )
        self._count, self._origin = let("columns", count), let("origin", first * group)
        self.length = let("length", (count + plan.halo) * group)  # of a buffered row, in each phase
        self.blocks = let("blocks", ceil_div(count * group, self._block))
        self._loader = RowLoader(
            self._elements,
            plan.loaded,
            Range(self._origin, let("span", (count + plan.halo) * self._stride * group), self._longest_span),
            self._has_new_columns,
        )
        ahead = None if plan.streamed is None else self._counts[1] * product(plan.reduction.outs[plan.streamed + 1 :])
        lanes = Lanes(self.kernel, plan.reduction.monoid, self.lanes.count)
        self._writer = Writer(lanes, plan.reduction, self._outputs, self._has_new_columns, ahead=ahead)

    def _coords(self, outer: Sequence[Int], streamed: Int) -> list[Int]:
        coords = list(outer)
        if self.plan.streamed is not None:
            coords.insert(self.plan.streamed, streamed)
        return [self._plane, *coords]

    def _input_row(self, position: Int, numbers: Sequence[Int]) -> tuple[list[Int], Condition]:
        """The row at this position of the streamed axis and these taps of the outer ones, and whether it is real."""
        plan, axes = self.plan, self.plan.reduction.axes
        taps = [input_of(axes[n], *pair) for n, *pair in zip(plan.outer, self._outer, numbers, strict=True)]
        is_real = all_of(plan.streamed is None or within(position, plan.stream.size), *(real for _, real in taps))
        return self._coords([at for at, _ in taps], position), is_real

    def _open(self, coords: Sequence[Int], is_interior: bool) -> Row:
        return self._loader.reader.row([self.builder.let("at", at) for at in coords], 0, is_interior)

    def _landing(self, row: Int) -> list[Expr]:
        """Where to load a row. A strided one is split into its phases from there."""
        start = self._unsplit if self._stride > 1 else self.table_start(row, 0, 0)
        return [self.builder.offset_pointer("row", part, start) for part in self.buffers]

    def load_row(self, row: Int, position: Int, numbers: Sequence[Int]) -> None:
        coords, is_real = self._input_row(position, numbers)
        padding = self._elements.converted(self.plan.padding)
        self._loader.load(self._landing(row), is_real, partial(self._open, coords), padding)

    def load_combined(
        self, row: Int, position: Int, add: Callable[[State | None, State, list[Int], Int], State]
    ) -> None:
        """Loads the total over the outer axes as one row. `add` takes a total, an element, its taps and column."""
        builder, lanes, kernels = self.builder, self.lanes, self.plan.outer_kernels
        padding = lanes.converted(self.plan.padding)

        def open_tap(numbers: list[Int], is_interior: bool) -> Row:
            coords, is_real = self._input_row(position, numbers)
            is_real = is_real if isinstance(is_real, bool) else builder.var("is_real", dtypes.boolean, is_real)
            read = self._open(coords, is_interior)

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
                lanes.assign(total, add(total, element(numbers), numbers, column - self._origin))
            return total

        def open_row(is_interior: bool) -> Row:
            if not is_interior or product(kernels) * len(lanes.monoid.types) > _UNROLLED_ROWS:
                return lambda column, overruns: in_a_loop(
                    lambda own: open_tap(own, is_interior)(column, overruns), column
                )
            rows = [(open_tap(list(own), True), list(own)) for own in itertools.product(*map(range, kernels))]

            def combined(column: Int, may_overrun: bool) -> State:
                total = lanes.identity()
                for read, numbers in rows:
                    total = add(total, read(column, may_overrun), numbers, column - self._origin)
                return total

            return combined

        if not self.plan.stencil.pads_with_identity:
            total_padding = in_a_loop(lambda numbers: padding, self._origin)
        else:
            total_padding = padding
        self._loader.load(self._landing(row), True, open_row, total_padding)

    def prefetcher(self, position: Int, rows: int) -> Callable[[Int], None]:
        """Returns a function of a column, which prefetches it in these rows of the input."""
        plan, reduction, builder = self.plan, self.plan.reduction, self.builder
        coords, _ = self._input_row(position, [kernel - 1 for kernel in plan.outer_kernels])
        sizes, view = [reduction.planes, *reduction.sizes], reduction.view
        pitches = [place.pitch for place in view] or [product(sizes[number + 1 :]) for number in range(len(sizes))]
        begins = [place.begin for place in view] or [0] * len(sizes)
        offset = sum(
            (at - begin) * pitch for at, begin, pitch in zip([*coords, self._origin], begins, pitches, strict=True)
        )
        pitch = self._longest_span if plan.streamed is None else pitches[plan.streamed + 1]
        starts = [builder.let("ahead", offset + (number + (plan.streamed is None)) * pitch) for number in range(rows)]

        def prefetch(column: Int) -> None:
            for tensor, start in itertools.product(reduction.sources.values(), starts):
                for ahead in range(0, self._block * self._stride * tensor.dtype.nbytes, CACHE_LINE):
                    builder.do(
                        "prefetch", tensor.pointer, (start + column * self._stride) * tensor.dtype.nbytes + ahead
                    )

        return prefetch if self._stride <= _LONGEST_SHUFFLED_STRIDE else lambda column: None

    def _copy_groups(self, parts: Sequence[Expr], to: tuple[Int, int], source: tuple[Int, int], groups: Int) -> None:
        """Each end is a start and a pitch. A group is copied in whole vectors, and the next overwrites the excess."""
        lanes, builder = self.lanes if self.plan.group > 1 else Lanes(self.kernel, self.plan.monoid, 1), self.builder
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

    def make_tables(self, lanes: Lanes, row: Int) -> None:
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
                with builder.loop("vector", ceil_div(length, lanes.count)) as vector:
                    at = builder.let("at", start + vector * lanes.count)
                    halves = (lanes.load_state(self.buffers, at + shift) for shift in (0, apart))
                    lanes.store_state(self.buffers, at + self.pitch, lanes.combine(*halves))

    def _is_own(self, output: Int) -> Condition:
        return within(output - self.rows.start, self.rows.length)

    def finisher(self, first: Int) -> Callable[[int, int, Int, State], None]:
        """Returns a function that takes a row after the output row `first`, a phase, a column, and the totals there.

        With several phases it only keeps them, for `write_phases`.
        """
        builder, columns, count = self.builder, self._outputs, self.lanes.count

        def keep(row: int, phase: int, column: Int, total: State) -> None:
            self.lanes.store_state(
                self._totals, (row * self._output_phases + phase) * self._total_pitch + column, total
            )

        if self._output_phases > 1:
            return keep
        outputs = [builder.let("output", first + row) for row in range(self._counts[1])]
        lengths = [builder.let("length", choose(self._is_own(output), columns.length, 0)) for output in outputs]
        writers = [self._writer.row(self._coords(self._outer, output)) for output in outputs]

        def write(row: int, phase: int, column: Int, total: State) -> None:
            with builder.when(call("is_usual", column + count <= lengths[row])):
                writers[row](columns.start + column, total, None)
            with builder.otherwise(), builder.when(column < lengths[row]):
                writers[row](columns.start + column, total, builder.let("left", lengths[row] - column))

        return write

    def _interleaved(self, start: Int) -> Int:
        """Merges the phases of a row of totals. Returns where the first output's total then lies."""
        lanes, phases, group = self.lanes, self._output_phases, self.plan.group
        merged = self._counts[1] * phases * self._total_pitch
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
        builder, columns = self.builder, self._outputs
        with (
            builder.loop("row", self._counts[1] * (self._output_phases > 1)) as row,
            builder.when(self._is_own(first + row)),
        ):
            start = builder.let(
                "totals", self._interleaved(row * (self._output_phases * self._total_pitch)) - columns.start
            )

            def totals(column: Int, may_overrun: bool) -> State:
                return self.lanes.load_state(self._totals, start + column)

            self._writer.write_row(self._coords(self._outer, first + row), totals, columns.start, columns.length)


def _odd_lines(length: int, lanes: int) -> int:
    """An odd number of vectors, so that the same column of several rows falls in different cache sets."""
    return int(ceil_div(length, lanes) | 1) * lanes
