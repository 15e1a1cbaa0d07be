"""The pass for footprints and weights. `algorithms/streaming.py` has the method; this gives it memory in L1."""

from __future__ import annotations

from collections.abc import Sequence

from ...algorithms.chords import ChordEntry
from ...algorithms.streaming import StreamPlan, StreamStep
from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.expressions import Expr, State, uses
from ...ir.integers import Int, ceil_div, product
from ...ir.stage import Stage, require
from ...ir.stencil import Weighing
from ...shared.access import Scalars, load, store
from ..kernel import CpuFunction
from ..tiles.loop import pass_rule
from ..tiles.nan_speculation import screening
from ..tiles.tile import PushedRows, Rows, Tile
from ..vectors.lanes import lane_bytes
from .row_strips import RowStrips, StripPass, stream_plan

_MOST_SLOTS = 320  # each slot is a few statements; a taller window loads its rows again instead
_UNROLLED_STATEMENTS = 2800
_INDEPENDENT_CHAINS = 4  # enough to hide most of a multiply-add's latency


class _Blocking:
    """How many strides of rows, and how many vectors of columns, one step of the innermost loop computes."""

    def __init__(self, plan: StreamPlan, registers: int) -> None:
        rows, columns = plan.stream.kernel, plan.columns.kernel
        cost, wanted = plan.statements_of_a_tap(), max(_INDEPENDENT_CHAINS // len(plan.monoid.types), 1)
        if plan.chords:
            taps = rows + plan.step_rows(1)[0] * sum(2 * chords.loads(chords.parts) for chords in plan.chords)
            self.unrolls = plan.unrolls_chords
        else:
            taps = rows + plan.step_rows(1)[0] * columns if plan.is_separable else rows * columns * plan.rows_of_a_tap
            self.unrolls = taps * cost * (1 if plan.pending else wanted) <= _UNROLLED_STATEMENTS // 4
            if plan.stencil.weighings and not plan.is_separable and rows * columns > 3 * registers:
                self.unrolls = False  # a loop shares each weight's load among more outputs
        if not self.unrolls:
            taps = rows * (1 if plan.is_separable else 4)
        fits = [n for n in (4, 2, 1) if n <= wanted and n * taps * cost <= _UNROLLED_STATEMENTS] or [1]
        self.periods = fits[0] if plan.pending and (self.unrolls or plan.is_separable) else 1
        is_short = plan.columns.is_static and plan.columns.out * plan.group < 128
        self.copies = 1 if is_short or (self.unrolls and plan.pending) else max(min(wanted // self.periods, fits[0]), 1)
        if not (self.unrolls or plan.chords or plan.is_separable) and rows >= 2 * wanted:
            self.copies = min(self.copies, 2)


class _WeightTables:
    """Each weighing's values at every tap. Weights that differ between channels have a row for each tap."""

    def __init__(self, strips: RowStrips) -> None:
        self._strips, self._plan, self._tables = strips, strips.plan, dict[Expr, Expr]()
        self._held: dict[tuple[Weighing, int], list[Expr]] = {}
        for weighing in self._plan.stencil.weighings:
            length = product(self._plan.weight_shape(weighing)) * self._width(weighing)
            self._tables |= {w: strips.lanes.kernel.allocate("weights", w.type, length) for w in weighing.weights}

    def _width(self, weighing: Weighing) -> int:
        """A narrow weight is kept as a whole vector, since broadcasting one takes a shuffle."""
        if weighing.depends_on(self._plan.reduction.taps[-1]):
            return self._strips.width
        return self._strips.lanes.count if any(weight.type.nbytes < 4 for weight in weighing.weights) else 1

    def fill(self) -> None:
        strips, builder, reduction = self._strips, self._strips.builder, self._plan.reduction
        places = [*strips.coords(strips.outer, strips.rows.start), strips.outputs.start]
        for weighing in self._plan.stencil.weighings:
            shape, width = self._plan.weight_shape(weighing), self._width(weighing)
            numbers = [self._plan.stencil.numbers[axis] for axis in self._plan.weight_axes(weighing)]
            moves = uses(weighing.weights.values(), [reduction.plane, *reduction.taps[:-1]])
            with builder.when(moves or strips.tile.new_columns), builder.loop("weight", product(shape) * width) as at:
                *taps, column = builder.split("number", at, [*shape, width])
                indices = zip(
                    (*numbers, reduction.plane, *reduction.taps),
                    (*taps, *places[:-1], places[-1] + column),
                    strict=True,
                )
                scalars = Scalars(builder, dict(indices), {}, may_stray=True)
                for variable, value in weighing.weights.items():
                    store(builder, self._tables[variable], at, scalars.results([value], [variable.type])[0])

    def hold(self) -> None:
        """A few weights stay in registers. The compiler cannot tell that no store changes their table."""
        shapes = {weighing: product(self._plan.weight_shape(weighing)) for weighing in self._plan.stencil.weighings}
        is_shared = not any(weighing.depends_on(self._plan.reduction.taps[-1]) for weighing in shapes)
        if (
            is_shared
            and sum(n * len(weighing.weights) for weighing, n in shapes.items())
            <= self._strips.lanes.kernel.processor.registers // 2
        ):
            self._held = {
                (weighing, n): self.at(weighing, n, 0) for weighing, count in shapes.items() for n in range(count)
            }

    def at(self, weighing: Weighing, number: Int, column: Int) -> list[Expr]:
        if isinstance(number, int) and (weighing, number) in self._held:
            return self._held[weighing, number]
        lanes, width = self._strips.lanes, self._width(weighing)
        if width > 1:
            column = column if weighing.depends_on(self._plan.reduction.taps[-1]) else 0
            return [lanes.load(self._tables[variable], number * width + column) for variable in weighing.weights]
        scalars = [load(lanes.builder, self._tables[variable], number) for variable in weighing.weights]
        return [lanes.evaluator().cast(value, value.type) for value in scalars]


class _ColumnMemory:
    """One turn of the innermost loop. A vector's slots lie together, so that they share no cache set."""

    def __init__(self, stream: _Stream, column: Int, phase: int) -> None:
        self._stream, self._strips, self._column, self._phase = stream, stream.strips, column, phase
        self.copies, self._lanes = stream.blocking.copies, stream.strips.lanes
        self._rows = [self._lanes.builder.offset_pointer("row", part, column) for part in self._strips.buffers]
        first = (column * len(stream.plan.column_taps) + phase * self.copies * self._lanes.count) * stream.plan.pending
        self._slots = [self._lanes.builder.offset_pointer("slots", part, first) for part in stream.slots]

    def distance(self, row: int, entry: ChordEntry) -> int:
        return int(self._strips.table_start(row, entry.phase, entry.level) + entry.start * self._stream.plan.group)

    def load(self, distance: Int, copy: int) -> State:
        return self._lanes.load_state(self._rows, distance + copy * self._lanes.count)

    def weights(self, weighing: Weighing, number: Int, copy: int) -> Sequence[Expr]:
        return self._stream.weights.at(weighing, number, self._column + copy * self._lanes.count)

    def _slot(self, slot: int, copy: int) -> int:
        return (slot * self.copies + copy) * self._lanes.count

    def carried(self, slot: int, copy: int) -> State:
        return self._lanes.load_state(self._slots, self._slot(slot, copy))

    def keep(self, slot: int, copy: int, total: State) -> None:
        finished = self._stream.plan.step_rows(self._stream.blocking.periods)[1]
        if slot < finished:
            self._stream.finish(slot, self._phase, self._column + copy * self._lanes.count, total)
        else:
            self._lanes.store_state(self._slots, self._slot(slot - finished, copy), total)


class _Stream:
    def __init__(self, strips: RowStrips, blocking: _Blocking) -> None:
        self.plan, self.blocking, self.strips, self.lanes = strips.plan, blocking, strips, strips.lanes
        self._slot_rows = self.plan.pending * len(self.plan.column_taps)
        self.slots = strips.lanes.allocate_state("slots", self._slot_rows * strips.width)
        self.weights = _WeightTables(strips)

    def _added(self, total: State | None, value: State, numbers: list[Int], column: Int) -> State:
        """Adds an element at these taps of the outer axes, for a separable stencil."""
        plan, lanes = self.plan, self.lanes
        weighed = [(own, n) for axis, n in zip(plan.outer, numbers, strict=True) if (own := plan.along(axis))]
        for place, (weighing, number) in enumerate(weighed, 1):
            weights = self.weights.at(weighing, number, column)
            value = weighing.accumulated(lanes, total if place == len(weighed) else None, value, weights)
        return lanes.combine(total, value) if total and not weighed else value

    def _load_rows(self, first: Int) -> None:
        plan, strips, builder = self.plan, self.strips, self.lanes.builder
        with (
            builder.loop("row", plan.step_rows(self.blocking.periods)[0]) as row,
            builder.loop("tap", plan.rows_of_a_tap) as tap,
        ):
            if plan.is_separable and product(plan.outer_kernels) > 1:
                strips.load_combined(row, first + row, self._added)
            else:
                numbers = builder.split("number", tap, plan.outer_kernels) if plan.outer else []
                strips.load_row(row * plan.rows_of_a_tap + tap, first + row, numbers)
            strips.make_tables(row * plan.rows_of_a_tap + tap)

    def walk(self) -> None:
        plan, strips, lanes, builder, blocking = self.plan, self.strips, self.lanes, self.lanes.builder, self.blocking
        self.weights.fill()
        self.weights.hold()
        inputs, outputs = plan.step_rows(blocking.periods)
        first_input, first_output = (builder.let("first", at) for at in plan.stream_start(strips.rows.start))
        lanes.fill(
            self._slot_rows * strips.blocks * blocking.copies * lanes.count, self.slots, 0, lambda _: lanes.identity()
        )
        with builder.loop("step", ceil_div(strips.rows.start + strips.rows.length - first_output, outputs)) as step:
            builder.checkpoint(strips.blocks * (plan.stream.kernel + plan.columns.kernel) * inputs)
            self._load_rows(builder.let("first", first_input + step * inputs))
            prefetch = strips.prefetcher(first_input + (step + 1) * inputs, inputs)
            self.finish = strips.finisher(output := builder.let("first", first_output + step * outputs))
            with builder.loop("block", strips.blocks) as block:
                column = builder.let("column", block * (blocking.copies * lanes.count))
                prefetch(column)
                for phase in range(len(plan.column_taps)):
                    StreamStep(plan, lanes, _ColumnMemory(self, column, phase), phase, blocking.unrolls).emit(
                        blocking.periods
                    )
            strips.write_phases(output)


class StencilPass(StripPass):
    def __init__(self, plan: StreamPlan, processor: Processor) -> None:
        self._blocking = blocking = _Blocking(plan, processor.registers)
        lanes = processor.vector_bytes // max(map(lane_bytes, (plan.monoid, plan.buffered)))
        inputs, outputs = plan.step_rows(blocking.periods)
        super().__init__(plan, lanes, inputs * plan.rows_of_a_tap, outputs, blocking.copies)

    def run(self, tile: Tile, source: Rows) -> PushedRows:
        if self.plan.stencil.pads_with_identity and not self.plan.stencil.weighings:
            tile.lanes, source = screening(tile.lanes, source)
        return super().run(tile, source)

    def walk(self, strips: RowStrips) -> None:
        strips.lanes.kernel.order.append(f"streamed along {self.plan.streamed}, in groups of {self.plan.group}")
        _Stream(strips, self._blocking).walk()


def in_strips(reduction: WindowReduction, processor: Processor) -> CpuFunction:
    plan = stream_plan(reduction, _MOST_SLOTS)
    slot_bytes = plan.pending * len(plan.column_taps) * plan.monoid.state_bytes
    return StencilPass(plan, processor).kernel(processor, slot_bytes)


@pass_rule(30)
def streamed_rows(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.STENCIL)
    require(reduction.stencil, "the taps are all alike")
    return in_strips(reduction, processor)
