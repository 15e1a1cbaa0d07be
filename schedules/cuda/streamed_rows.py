"""The CUDA rule for large footprints and weights. `shared/streaming.py` has the method.

A thread block walks down a strip of columns. In each round it loads a few rows into shared memory, and each thread then
adds them to the slots of its own columns, which stay in registers. A thread's columns lie a block's width apart, so
shared reads have no bank conflicts and global accesses are coalesced.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hidet.ir import dtypes

from ..analysis.reduction import Feature
from ..analysis.windows import only_reduction
from ..ir.builder import all_of, stored_type, within
from ..ir.expressions import Expr, State
from ..ir.integers import Int, ceil_div, product, round_up
from ..ir.monoid import Folding
from ..ir.stage import Stage, require
from ..ir.stencil import Weighing
from ..shared.access import Access, load, load_state, store_state
from ..shared.chords import ChordEntry
from ..shared.streaming import StreamPlan, StreamStep, input_of
from .cost import WARP, GpuModel
from .kernel import SHARED_BYTES, Candidate, LaunchSequence, Offer, largest_index, shared_out, split
from .runs import element_of
from .views import view_loaders

_THREADS = 128
_SLOT_REGISTERS = 150
_USUAL_SLOT_REGISTERS = 72  # more columns for each thread would cost more in occupancy than they save
_LOADS_IN_FLIGHT = 32
_USUAL_SHARED_BYTES = 24 << 10
_UNROLLED_TAPS = 260
_FEWEST_ROWS, _HALOS_IN_A_STRIP = 32, 2
_WIDEST_MERGED_HALO = 512


class _Layout:
    """How many threads share a strip, how many columns each has, and how many steps a round takes."""

    def __init__(self, plan: StreamPlan) -> None:
        columns, self.rows = plan.reduction.axes[-1], plan.step_rows(1)[0] * plan.rows_of_a_tap
        length = columns.out if columns.is_static else 4 * _THREADS
        self.threads, words = (
            min(_THREADS, round_up(length, WARP)),
            max(plan.monoid.state_bytes // 4, len(plan.monoid.types)),
        )
        # Only weights are shared by a thread's columns, so a footprint gains little from having several.
        wanted = (4 if plan.stencil.weighings else 2, _USUAL_SLOT_REGISTERS // max(plan.pending * words, 1))
        self.copies = max(min(*wanted, length // self.threads), 1)
        self.width = self.threads * self.copies
        self.pitch = self.width + plan.halo * plan.group
        self.turns = ceil_div(self.pitch, self.threads)
        self.row_length = len(plan.input_phases) * (plan.levels + 1) * self.pitch
        step_bytes = self.rows * self.row_length * plan.buffered.state_bytes
        loads = self.rows * len(plan.input_phases) * self.turns * len(plan.reduction.sources)
        self.steps = max(min(_USUAL_SHARED_BYTES // step_bytes, _LOADS_IN_FLIGHT // loads), 1) if plan.pending else 1
        self.height = max(_HALOS_IN_A_STRIP * plan.pending, _FEWEST_ROWS) if plan.pending else 1
        self.height = round_up(self.height + plan.pending, self.steps) - plan.pending
        tables = (product(plan.weight_shape(w)) * v.type.nbytes for w in plan.stencil.weighings for v in w.weights)
        require(self.steps * step_bytes + sum(tables) <= SHARED_BYTES - 256, "the rows do not fit in shared memory")


class _Strip:
    """One thread block. It is also the `StreamMemory` of a step."""

    def __init__(self, plan: StreamPlan, layout: _Layout, kernel: LaunchSequence) -> None:
        self._plan, self._layout, self.copies, reduction = plan, layout, layout.copies, plan.reduction
        counts = [reduction.planes, *(reduction.outs[number] for number in plan.outer)]
        counts += [ceil_div(plan.stream.out, layout.height), ceil_div(reduction.outs[-1], layout.width)]
        index_type = kernel.index_type(largest_index([reduction]))
        self._builder, block, self._thread = builder, _, _ = kernel.launch(product(counts), layout.threads, index_type)
        plane, *outer, strip, tile = split(builder, block, counts)
        self._plane, self._outer = builder.let("plane", plane, dtypes.int64), [builder.let("at", at) for at in outer]
        self._top, self._left = builder.let("top", strip * layout.height), builder.let("left", tile * layout.width)
        self._access, self._folding = Access(builder, reduction), Folding(builder, plan.monoid)
        length = layout.steps * layout.rows * layout.row_length
        self._rows = [builder.array("rows", dtype, length, shared=True) for dtype in plan.buffered.types]
        self._tables = {variable: table for w in plan.stencil.weighings for variable, table in self._weight_tables(w)}
        self._slots = {
            place: self._folding.accumulator() for place in itertools.product(range(plan.pending), range(self.copies))
        }
        self._first: Int = 0
        self._output: Int = 0

    def _coords(self, outer: Sequence[Int], streamed: Int, column: Int) -> list[Int]:
        coords = [*outer, column]
        return (
            coords
            if self._plan.streamed is None
            else [*coords[: self._plan.streamed], streamed, *coords[self._plan.streamed :]]
        )

    def _weight_tables(self, weighing: Weighing) -> list[tuple[Expr, Expr]]:
        plan, builder, shape = self._plan, self._builder, self._plan.weight_shape(weighing)
        tables = [builder.array("weights", w.type, product(shape), shared=True) for w in weighing.weights]
        with shared_out(builder, self._thread, self._layout.threads, product(shape)) as job:
            variables = (plan.stencil.numbers[axis] for axis in plan.weight_axes(weighing))
            numbers = dict(zip(variables, builder.split("number", job, shape), strict=True))
            store_state(
                builder,
                tables,
                job,
                self._access.weights(weighing, numbers, self._plane, self._coords(self._outer, 0, 0)),
            )
        return list(zip(weighing.weights, tables, strict=True))

    def _table_start(self, row: Int, phase: int, level: int) -> Int:
        plan, layout = self._plan, self._layout
        return row * layout.row_length + (plan.input_phases.index(phase) * (plan.levels + 1) + level) * layout.pitch

    def distance(self, row: int, entry: ChordEntry) -> int:
        return int(self._table_start(row, entry.phase, entry.level) + entry.start * self._plan.group)

    def load(self, distance: Int, copy: int) -> State:
        return load_state(self._builder, self._rows, self._first + (distance + copy * self._layout.threads))

    def weights(self, weighing: Weighing, number: Int, copy: int) -> Sequence[Expr]:
        return [load(self._builder, self._tables[variable], number) for variable in weighing.weights]

    def carried(self, slot: int, copy: int) -> State:
        return self._slots[slot, copy]

    def keep(self, slot: int, copy: int, total: State) -> None:
        if slot:
            return self._builder.assign_state(self._slots[slot - 1, copy], total)
        column = self._builder.let("column", self._left + self._thread + copy * self._layout.threads)
        is_own = within(self._output - self._top, self._layout.height)
        with self._builder.when(
            all_of(is_own, self._output < self._plan.stream.out, column < self._plan.reduction.outs[-1])
        ):
            return self._access.write(self._plane, self._coords(self._outer, self._output, column), total)

    def _load_rows(self, first: Int) -> None:
        """Every load of a batch is issued before the first is used, so that they overlap."""
        plan, layout, builder, access = self._plan, self._layout, self._builder, self._access
        reduction, columns = plan.reduction, plan.reduction.axes[-1]
        loaders, rows = view_loaders(builder, reduction, self._plane, ()), []
        for row, numbers in itertools.product(
            range(layout.steps * plan.step_rows(1)[0]), itertools.product(*map(range, plan.outer_kernels))
        ):
            taps = [
                input_of(reduction.axes[n], *pair) for n, *pair in zip(plan.outer, self._outer, numbers, strict=True)
            ]
            position = builder.let("row", first + row)
            is_real = all_of(plan.streamed is None or within(position, plan.stream.size), *(real for _, real in taps))
            rows.append(([builder.let("at", at) for at, _ in taps], position, is_real))
        batch = min(max(_LOADS_IN_FLIGHT // (len(rows) * len(plan.input_phases)), 1), layout.turns)
        with builder.loop("batch", ceil_div(layout.turns, batch)) as number:
            loaded = []
            for turn, phase in itertools.product(range(batch), plan.input_phases):
                at = builder.let("at", (number * batch + turn) * layout.threads + self._thread)
                column = builder.let("column", columns.origin(self._left + at) + phase)
                is_needed = (layout.pitch % layout.threads == 0 and layout.turns % batch == 0) or at < layout.pitch
                is_inside = builder.var("is_inside", dtypes.boolean, all_of(is_needed, within(column, columns.size)))
                for row, (outer, position, is_real) in enumerate(rows):
                    coords, is_real = self._coords(outer, position, column), all_of(is_real, is_inside)
                    runs = [loader.load(coords, 1, is_real) for loader in loaders]
                    loaded.append((self._table_start(row, phase, 0) + at, is_needed, coords, is_real, runs))
            for offset, is_needed, coords, is_real, runs in loaded:
                values = {
                    s: element_of(builder, run, stored_type(s), 0) for s, run in zip(access.sources, runs, strict=True)
                }
                element = access.or_padding(is_real, access.element(self._plane, coords, values.__getitem__, True))
                with builder.when(is_needed):
                    store_state(builder, self._rows, offset, element)

    def _make_tables(self) -> None:
        plan, layout, builder = self._plan, self._layout, self._builder
        for level in range(plan.levels):
            builder.do("barrier")
            apart = plan.tap_step * plan.group << level
            with shared_out(
                builder, self._thread, layout.threads, layout.pitch - (2 * apart - plan.tap_step * plan.group)
            ) as at:
                for row, phase in itertools.product(range(layout.steps * layout.rows), plan.input_phases):
                    start = self._table_start(row, phase, level)
                    halves = [load_state(builder, self._rows, at + (start + shift)) for shift in (0, apart)]
                    store_state(builder, self._rows, at + (start + layout.pitch), self._folding.combine(*halves))

    def run(self) -> None:
        plan, layout, builder = self._plan, self._layout, self._builder
        taps = plan.columns.kernel * (1 if plan.is_separable else plan.stream.kernel * plan.rows_of_a_tap)
        first_input, first_output = plan.stream_start(self._top)
        with builder.loop("round", (layout.height + plan.pending) // layout.steps, unroll=1) as number:
            self._load_rows(builder.let("first", first_input + number * (layout.steps * plan.step_rows(1)[0])))
            self._make_tables()
            builder.do("barrier")
            with builder.loop("step", layout.steps, unroll=1) as step:
                self._first = builder.let("first", step * (layout.rows * layout.row_length) + self._thread)
                self._output = builder.let("output", first_output + number * layout.steps + step)
                StreamStep(plan, self._folding, self, 0, taps * self.copies <= _UNROLLED_TAPS * 4).emit(1)
            builder.do("barrier")


def streamed_rows(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.STENCIL)
    axes, weighings = reduction.axes, reduction.stencil.weighings if reduction.stencil else ()
    require(reduction.stencil and all(axis.slides for axis in axes), "the window is not a sliding stencil")
    require(not any(w.depends_on(reduction.taps[-1]) for w in weighings), "the weights differ between channels")
    merges = (
        reduction.has_channels_in_rows
        and axes[-2].stride == 1
        and axes[-1].size * axes[-2].extent <= _WIDEST_MERGED_HALO
    )
    plan = StreamPlan(
        reduction, merges, _SLOT_REGISTERS * 4 // max(reduction.monoid.state_bytes, 4 * len(reduction.monoid.types))
    )
    require(
        not plan.is_separable or product(plan.outer_kernels) == 1, "separable weights span more axes than it streams"
    )
    require(plan.rows_of_a_tap * plan.step_rows(1)[0] <= 2 * _LOADS_IN_FLIGHT, "a step takes too many rows")
    layout = _Layout(plan)
    label = f"strips of {layout.height} rows, {layout.copies} columns a thread, {layout.threads} threads"
    return Offer("streamed rows", [Candidate(label, lambda kernel: _Strip(plan, layout, kernel).run())])
