"""The pass for the order statistics of small windows: a selection network, with an output in each vector lane.

A column that several windows share is sorted once. Short ones stay in registers, and the others go through buffers.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np
from hidet.ir import expr

from ...algorithms.networks import sorter
from ...algorithms.selecting import Column, Selector, is_always_usual, is_padded, operations_of, selection_of
from ...algorithms.streaming import ColumnTap
from ...analysis.guards import literal
from ...analysis.reduction import WindowReduction
from ...instruction_sets import Processor
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, product
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ..kernel import CpuFunction
from ..tiles.loop import full_lanes, pass_rule
from .row_strips import RowStrips, StripPass, stream_plan

_MOST_TAPS = 169
_MOST_STATEMENTS = 4200
# The sliding methods take about this many cycles for each output, and a network one for each vector operation.
_HISTOGRAM_CYCLES, _RANKED_CYCLES = 64, 110
_TALLEST_IN_REGISTERS = 4
_ROWS_OF_A_STEP = 8  # a step loads its rows' halo again, so it takes several

_Rows = tuple[tuple[int, int], ...]  # a column's taps, each by its number on the streamed axis and on the outer ones


class NetworkPass(StripPass):
    def __init__(self, reduction: WindowReduction, selection: Selection, processor: Processor) -> None:
        self.is_always_usual, self._selection = is_always_usual(reduction), selection
        self._has_presences = is_padded(reduction) or literal(reduction.element[0]) != 1
        plan = stream_plan(reduction, _MOST_TAPS, combines=False)
        plan.load_only([0, 1] if self._has_presences else [1])
        taps = ((tap, np.argwhere(plan.footprint[:, :, tap.number].T)) for tap in plan.column_taps[0])
        self.columns: list[tuple[ColumnTap, _Rows]] = [
            (tap, tuple((number, outer) for number, outer in rows.tolist())) for tap, rows in taps if len(rows)
        ]
        uses = Counter((tap.phase, rows) for tap, rows in self.columns)
        self._shared = [(phase, rows) for (phase, rows), count in uses.items() if count > 1 and len(rows) > 1]
        self.sorting = sum(sorter(len(rows)).operations for _, rows in uses)
        self._step_rows = 1 if plan.streamed is None else _ROWS_OF_A_STEP
        super().__init__(
            plan, full_lanes(reduction, processor), plan.stream.span(self._step_rows) * plan.rows_of_a_tap, 1
        )
        is_narrow = max(tap.offset for tap, _ in self.columns) * plan.group < self.lanes
        is_short = all(len(rows) <= _TALLEST_IN_REGISTERS for _, rows in uses)
        self._in_registers = (
            self._shared.pop() if is_narrow and is_short and len(uses) == len(self._shared) == 1 else None
        )

    def _sort(self, rows: _Rows, phase: int, first: Int, offset: Int) -> tuple[list[Expr], Expr]:
        """A column's sorted keys, and its total presence. `first` is the buffered row of the window's first tap."""
        plan, strips, lanes = self.plan, self._strips, self._lanes
        places = [
            strips.table_start(first + number * plan.stream.dilation * plan.rows_of_a_tap + outer, phase, 0) + offset
            for number, outer in rows
        ]
        keys = self._selector.sorted(lambda tap: lanes.load(strips.buffers[-1], places[tap]), len(rows))
        if not self._has_presences:
            return keys, lanes.evaluator().cast(expr.convert(len(rows)), self._selection.types[0])
        return keys, self._selector.added([lanes.load(strips.buffers[0], place) for place in places])

    def _column(self, tap: ColumnTap, rows: _Rows, first: Int, column: Int) -> Column:
        lanes, offset = self._lanes, column + tap.offset * self.plan.group
        if (tap.phase, rows) not in self._shared:
            keys, presence = self._sort(rows, tap.phase, first, offset)
            return Column(len(rows), keys.__getitem__, presence)
        presences, sorted_keys = self._sorted[tap.phase, rows]
        presence = (
            lanes.load(presences, offset)
            if self._has_presences
            else lanes.evaluator().cast(expr.convert(len(rows)), self._selection.types[0])
        )
        return Column(len(rows), lambda rank: lanes.load(sorted_keys, offset + rank * self._strips.pitch), presence)

    def _buffered_columns(self, first: Int) -> Callable[[Int], list[Column]]:
        """Sorts the shared columns of a whole row. Returns a function that gives the columns of a vector of windows."""
        strips, builder = self._strips, self._lanes.builder
        for (phase, rows), (presences, sorted_keys) in self._sorted.items():
            with builder.loop("vector", ceil_div(strips.length, self.lanes)) as vector:
                keys, presence = self._sort(rows, phase, first, at := builder.let("at", vector * self.lanes))
                for rank, key in enumerate(keys):
                    builder.do("store", sorted_keys + (at + rank * strips.pitch), key)
                if self._has_presences:
                    builder.do("store", presences + at, presence)
        return lambda at: [self._column(tap, rows, first, at) for tap, rows in self.columns]

    def _slid_columns(self, phase: int, rows: _Rows, first: Int) -> Callable[[Int], list[Column]]:
        """The same for consecutive vectors, by sliding along two vectors of sorted columns."""
        builder = self._lanes.builder

        def sorted_at(at: Int) -> State:
            keys, presence = self._sort(rows, phase, first, at)
            return (*keys, presence)

        held = builder.copy_state("column", sorted_at(0))

        def columns(at: Int) -> list[Column]:
            low, high = builder.copy_state("low", held), sorted_at(at + self.lanes)
            builder.assign_state(held, high)
            slid = (self._lanes.slid(low, high, tap.offset * self.plan.group) for tap, _ in self.columns)
            return [Column(len(rows), keys.__getitem__, keys[-1] if self._has_presences else high[-1]) for keys in slid]

        return columns

    def _output_row(self, first: Int, output: Int, ahead: Int) -> None:
        strips, builder, held = self._strips, self._lanes.builder, self._in_registers
        columns = self._slid_columns(*held, first) if held else self._buffered_columns(first)
        prefetch, write = strips.prefetcher(ahead, self.plan.stream.stride), strips.finisher(output)
        with builder.loop("vector", strips.blocks) as vector:
            prefetch(at := builder.let("at", vector * self.lanes))
            self._selector.select(columns(at), self.is_always_usual, functools.partial(write, 0, 0, at))

    @property
    def sorted_bytes(self) -> int:
        presence, key, *_ = self._selection.types
        return sum(len(rows) * key.nbytes + presence.nbytes for _, rows in self._shared)

    def walk(self, strips: RowStrips) -> None:
        self._strips, self._lanes = strips, strips.lanes
        plan, lanes, builder, kernel = self.plan, strips.lanes, strips.builder, strips.lanes.kernel
        outputs, stream, (presence, key, *_) = self._step_rows, plan.stream, self._selection.types
        self._selector = Selector(lanes, self._selection, lambda mask: call("is_zero", expr.BitwiseNot(mask)))
        self._sorted = {
            column: (
                kernel.allocate("presences", presence, strips.pitch),
                kernel.allocate("sorted", key, len(column[1]) * strips.pitch),
            )
            for column in self._shared
        }
        with builder.loop("step", ceil_div(strips.rows.length, outputs)) as step:
            start = builder.let("start", strips.rows.start + step * outputs)
            rows, origin = (
                builder.let("rows", least(strips.rows.length - step * outputs, outputs)),
                builder.let("origin", stream.origin(start)),
            )
            builder.checkpoint(strips.blocks * outputs * self._selection.usual_total)
            with builder.loop("row", stream.span(rows)) as row, builder.loop("tap", plan.rows_of_a_tap) as tap:
                numbers = builder.split("number", tap, plan.outer_kernels) if plan.outer else []
                strips.load_row(row * plan.rows_of_a_tap + tap, origin + row, numbers)
                strips.make_tables(row * plan.rows_of_a_tap + tap)
            with builder.loop("row", rows) as row:
                first = builder.let("first", row * (stream.stride * plan.rows_of_a_tap))
                self._output_row(first, start + row, origin + stream.span(outputs) + row * stream.stride)
        kernel.order = ["a selection"]  # every method gives the same result


@pass_rule(40)
def selection_network(stage: Stage, processor: Processor) -> CpuFunction:
    reduction, selection = selection_of(stage)
    is_small = (
        product(axis.kernel for axis in reduction.axes) <= 4 * _MOST_TAPS and reduction.footprint().sum() <= _MOST_TAPS
    )
    require(is_small, "the window is too large for a network")
    networks = NetworkPass(reduction, selection, processor)
    usual, emitted = operations_of(
        selection, tuple(len(rows) for _, rows in networks.columns), networks.is_always_usual
    )
    require(emitted + networks.sorting <= _MOST_STATEMENTS, "the network would take too long to build")
    has_histograms = (
        selection.types[1].nbytes == 1
        and selection.ranks
        and reduction.stencil is None
        and networks.plan.streamed is not None
    )
    cycles = (usual + networks.sorting) / networks.lanes
    require(
        cycles <= (_HISTOGRAM_CYCLES if has_histograms else _RANKED_CYCLES) * (1 if selection.ranks else 2),
        "a sliding selection costs less",
    )
    return networks.kernel(processor, networks.sorted_bytes)
