"""The loop that walks down a strip, a round of rows at a time, and runs a list of passes on them.

It owns the borders, the halo, the exchange of columns between threads, and the stores. The next round's rows load while
this one's are reduced. Whether a thread's columns move as vectors is decided at run time, so one build serves any
alignment.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hidet.ir import dtypes, expr

from ....algorithms.streaming import input_of
from ....ir.builder import Condition, all_of, c_type, carrier, choose, negated, stored_type, within
from ....ir.expressions import Expr, State, call, index_at, reads, substitute, uses
from ....ir.integers import Int, ceil_div, least, most, product, unflatten
from ....ir.stage import with_values
from ....ir.stencil import Weighing
from ....shared.access import Access, load
from ....shared.constant_totals import TABLE
from ...emit.repairs import Attempts
from ...emit.runs import element_of, load_run, per_access, pointer_into, run_length, run_type, store_run
from ...emit.traits import traits_of
from ...kernel import IS_ALIGNED, LaunchSequence, largest_index, split
from .elements import LoadedColumn
from .layout import ColumnExchange, StripLayout
from .passes import Row


class _Place:
    """A team's strip, and a thread's columns in it. With paired elements, the team also has the next strip down."""

    def __init__(self, kernel: LaunchSequence, layout: StripLayout) -> None:
        plan, reduction = layout.plan, layout.plan.reduction
        counts = [reduction.planes, *(reduction.outs[number] for number in plan.outer)]
        across, self._streamed = ceil_div(reduction.outs[-1], layout.width), plan.streamed
        height = layout.height(product(counts) * across)
        counts += [ceil_div(reduction.outs[plan.streamed], height * plan.elements.strips), across]
        index_type = kernel.index_type(largest_index([reduction]))
        self.builder, block, self.thread = builder, _, _ = kernel.launch(
            ceil_div(product(counts), layout.teams),
            layout.threads,
            index_type,
            layout.estimate.block.assured(plan.card),
        )
        self.member, team, is_real = self.thread, block, True
        if layout.teams > 1:
            team_number, self.member = (builder.let("at", at) for at in split(builder, self.thread, [1, layout.team]))
            team = builder.let("team", expr.Cast(block, dtypes.int64) * layout.teams + team_number, dtypes.int64)
            is_real = all_of(team_number < layout.teams, team < product(counts))
            team = builder.let("team", least(team, product(counts) - 1), dtypes.int64)
        plane, *outer, strip, tile = split(builder, team, counts)
        self.plane, self.outer = builder.let("plane", plane, dtypes.int64), [builder.let("at", at) for at in outer]
        self.height = builder.let("height", height)
        first = builder.let("top", builder.let("strip", strip) * (self.height * plan.elements.strips))
        self.tops = [builder.let("top", first + self.height * number) for number in range(plan.elements.strips)]
        self.left = builder.let("left", builder.let("tile", tile) * layout.width)
        self.is_writer = all_of(is_real, self.member < layout.team - layout.spare_threads)

    def coords(self, outer: Sequence[Int], row: Int, column: Int) -> list[Int]:
        return [*outer[: self._streamed], row, *outer[self._streamed :], column]


class _Loader:
    """Keeps one round's rows in registers."""

    def __init__(self, layout: StripLayout, place: _Place) -> None:
        plan, reduction, builder = layout.plan, layout.plan.reduction, place.builder
        self._layout, self._place, self._builder = layout, place, builder
        plane, *views = reduction.stored_view
        self._down, self._down_view, across, last = (
            reduction.axes[plan.streamed],
            views[plan.streamed],
            reduction.axes[-1],
            views[-1],
        )
        self._run, tensors = run_length(layout.columns), list(reduction.sources.values())
        self._starts = [pointer_into(builder, tensor.pointer, place.plane * plane.pitch) for tensor in tensors]
        has_constant = any(view.mode == "constant" for view in views)
        self._fills = [t.fill for t in tensors] if has_constant else plan.elements.fills or [0] * len(tensors)
        first = builder.let("column", across.origin(place.left) - layout.skew + place.member * layout.columns)
        # A thread that lies wholly past the last window loads the row's start, which needs no border.
        is_idle = first >= across.origin(across.out - 1) + across.extent
        self._first = first = builder.let("column", choose(is_idle, last.begin, first))
        stored = builder.let("stored", first - last.begin)
        is_whole = all_of(
            self._run == 1 or IS_ALIGNED,
            *(view.pitch % self._run == 0 for view in (plane, *views[:-1])),
            stored >= 0,
            stored + layout.columns <= last.size,
            stored % self._run == 0,
        )
        self._stored = stored
        self._is_whole = False if is_whole is False else builder.var("is_whole", dtypes.boolean, is_whole)
        columns = [first + column for column in range(layout.columns)]
        self._offsets = [builder.let("offset", last.index(at)) for at in columns]
        self._are_real = [not across.is_padded or across.is_identity or within(at, across.size) for at in columns]
        self._are_stored = [
            all_of(real, last.holds(at)) if last.mode else within(at, across.size)
            for at, real in zip(columns, self._are_real, strict=True)
        ]
        self._layers = []  # the positions on the outer axes, their offset, and whether they are real and stored
        for numbers in itertools.product(*(range(reduction.axes[n].kernel) for n in plan.outer)):
            taps = [
                input_of(reduction.axes[n], *pair) for n, *pair in zip(plan.outer, place.outer, numbers, strict=True)
            ]
            pairs = [(views[n], builder.let("at", at)) for n, (at, _) in zip(plan.outer, taps, strict=True)]
            offset = builder.let("offset", sum(view.index(at) * view.pitch for view, at in pairs))
            is_real = all_of(*(real for _, real in taps))
            self._layers.append(([at for _, at in pairs], offset, is_real, all_of(*(v.holds(at) for v, at in pairs))))
        self._rows = [*itertools.product(range(layout.rows), range(plan.layers), range(plan.elements.strips))]
        self._held = {
            row: [
                [builder.var("held", run_type(t.dtype, n)) for _ in range(layout.columns // n)]
                for t in tensors
                for n in [per_access(t.dtype, self._run)]
            ]
            for row in self._rows
        }

    def _row(self, first: Int, row: int, layer: int, strip: int) -> tuple[Int, Condition]:
        """A row's position, and whether it is real. `first` counts the rows of the earlier rounds."""
        at = self._builder.let("row", self._down.origin(self._place.tops[strip]) + first + row)
        return at, all_of(self._layers[layer][2], not self._down.is_padded or within(at, self._down.size))

    def fetch(self, first: Int) -> None:
        builder, view, rows = self._builder, self._down_view, []
        for row, layer, strip in self._rows:
            (at, is_real), (_, offset, _, holds) = self._row(first, row, layer, strip), self._layers[layer]
            wanted = all_of(is_real, holds, view.holds(at) if view.mode else within(at, self._down.size))
            rows.append((builder.let("offset", offset + view.index(at) * view.pitch), wanted))

        def each_run() -> Iterator[tuple[Expr, Expr, Int, Condition, Expr, range]]:
            for (offset, wanted), held in zip(rows, self._held.values(), strict=True):
                for start, fill, runs in zip(self._starts, self._fills, held, strict=True):
                    length = self._layout.columns // len(runs)
                    for number, run in enumerate(runs):
                        yield run, start, offset, wanted, fill, range(number * length, (number + 1) * length)

        def one_by_one() -> None:
            loaded = [
                [
                    load_run(builder, start, offset + self._offsets[n], 1, all_of(wanted, self._are_stored[n]), fill)
                    for n in run_columns
                ]
                for _, start, offset, wanted, fill, run_columns in each_run()
            ]
            for (run, start, *_), lanes in zip(each_run(), loaded, strict=True):
                values = (element_of(builder, lane, stored_type(start), 0) for lane in lanes)
                builder.assign(run, call(f"run_of<{c_type(stored_type(start))}>", *values))

        if self._is_whole is False:
            return one_by_one()
        with builder.when(self._is_whole):
            for run, start, offset, wanted, fill, run_columns in each_run():
                builder.assign(
                    run,
                    load_run(builder, start, offset + self._stored + run_columns.start, len(run_columns), wanted, fill),
                )
        with builder.otherwise():
            return one_by_one()

    def rows(self, first: Int, attempts: Attempts) -> list[Row]:
        """The elements of the rows that were fetched last."""
        layout, builder, elements = self._layout, self._builder, self._layout.plan.elements
        rows = {row: self._row(first, *row) for row in self._rows}

        def element(access: Access, row: int, layer: int, column: int) -> State:
            loaded = []
            for strip in range(elements.strips):
                (at, is_real), held = rows[row, layer, strip], self._held[row, layer, strip]
                runs = [
                    (registers[column * len(registers) // layout.columns], column % (layout.columns // len(registers)))
                    for registers in held
                ]
                positions = self._place.coords(self._layers[layer][0], at, self._first + column)
                loaded.append(LoadedColumn(runs, positions, all_of(is_real, self._are_real[column])))
            return elements.of(access, self._place.plane, loaded)

        places = itertools.product(range(layout.rows), range(layout.plan.layers), range(layout.columns))
        states = {place: builder.copy_state("x", element(attempts.access, *place)) for place in places}
        for access in attempts.each_retry():
            for place, state in states.items():
                builder.assign_state(state, element(access, *place))
        return [functools.partial(lambda *place: states[place], row) for row in range(layout.rows)]


class _Exchanger:
    def __init__(self, exchange: ColumnExchange, layout: StripLayout, place: _Place) -> None:
        self._exchange, self._builder, builder = exchange, place.builder, place.builder
        self._pitch = layout.threads * exchange.columns
        self._length = exchange.rows * exchange.layers * self._pitch
        types = exchange.types if exchange.neighbours else ()
        self._arrays = [builder.array("rows", dtype, 2 * self._length, shared=True) for dtype in types]
        self._home = builder.let("own", place.thread * exchange.columns)
        # The block's last threads have too few neighbours. They give no outputs, so any others will do.
        self._near = builder.let(
            "near", least(place.thread, layout.threads - 1 - exchange.neighbours) * exchange.columns
        )

    def shared(self, rows: Iterable[Row], side: Int) -> list[Row]:
        """The same rows, which now also give the neighbours' columns."""
        exchange, builder, kept = self._exchange, self._builder, []
        home, near = (builder.let("at", side * self._length + at) for at in (self._home, self._near))
        for number, row in enumerate(rows):
            kept.append(row)
            for layer, (part, array) in itertools.product(range(exchange.layers), enumerate(self._arrays)):
                length = per_access(stored_type(array), run_length(exchange.columns))
                for first in range(0, exchange.columns, length):
                    values = [row(layer, first + lane)[part] for lane in range(length)]
                    store_run(builder, array, home + ((number * exchange.layers + layer) * self._pitch + first), values)
        if self._arrays:
            builder.do("barrier")
        loaded = functools.cache(lambda array, offset, length: load_run(builder, array, near + offset, length, True))

        @functools.cache
        def state(number: int, layer: int, column: int) -> State:
            if (column := column + exchange.skew) < exchange.columns:
                return kept[number](layer, column)
            found = []
            for array in self._arrays:
                start, length = exchange.pieces(stored_type(array))[column]
                run = loaded(array, (number * exchange.layers + layer) * self._pitch + start, length)
                found.append(element_of(builder, run, stored_type(array), column - start))
            return tuple(found)

        return [functools.partial(state, number) for number in range(len(kept))]


class _Writer:
    def __init__(self, layout: StripLayout, place: _Place, attempts: Attempts) -> None:
        plan, reduction, builder = layout.plan, layout.plan.reduction, place.builder
        self._plan, self._place, self._builder, self._attempts = plan, place, builder, attempts
        self._columns, length = layout.shapes[-1][1], reduction.outs[-1]
        self._first, self._run = (
            builder.let("column", place.left + place.member * self._columns),
            run_length(self._columns),
        )
        self._may_be_whole = all_of(traits_of(reduction).stores_densely, length % self._run == 0)
        self._is_whole = all_of(self._may_be_whole, self._run == 1 or IS_ALIGNED, self._first + self._columns <= length)
        self._is_real = all_of(place.is_writer, self._first < length)
        self._heights = [
            builder.let("height", least(place.height, reduction.outs[plan.streamed] - top)) for top in place.tops
        ]
        loaded = {read: value for read in reads(reduction.results) if (value := self._hoisted(read)) is not None}
        self._tabled = [read for read in reads(reduction.results) if read.base.name == TABLE and read not in loaded]
        self._offsets = [builder.var("table_row", dtypes.int64, expr.convert(-1)) for _ in place.tops]
        self._totals = [
            [
                {read: builder.var("total", carrier(read.base.dtype)) for read in self._tabled}
                for _ in range(self._columns)
            ]
            for _ in place.tops
        ]

        def access(totals: dict[Expr, Expr]) -> Access:
            stores = with_values(reduction.stores, substitute(reduction.results, loaded | totals))
            return Access(builder, replace(reduction, stores=stores))

        self._accesses = [[*map(access, row_totals)] for row_totals in self._totals]

    def _load_totals(self, strip: int, coords: Sequence[Sequence[Int]]) -> None:
        """Rows that meet no edge share their constant totals, so those stay in registers."""
        if not self._tabled:
            return
        builder, reduction, table = self._builder, self._plan.reduction, self._tabled[0]
        variables = reduction.plane, *reduction.coords  # after a split, the planes include an outer axis
        places = (dict(zip(variables, (self._place.plane, *output), strict=True)) for output in coords)
        offsets = [index_at(table.indices[0], output_place) for output_place in places]
        with builder.when((offset := builder.let("offset", offsets[0])) != self._offsets[strip]):
            builder.assign(self._offsets[strip], offset)
            for totals, at in zip(self._totals[strip], offsets, strict=True):
                for read, total in totals.items():
                    builder.assign(total, load(builder, read.base.pointer, most(least(at, table.base.length - 1), 0)))

    def _hoisted(self, read: Expr) -> Expr | None:
        """Loads what every output reads, such as a total weight, only once."""
        reduction = self._plan.reduction
        if uses(read.indices, [reduction.plane, *reduction.coords]):
            return None
        return load(self._builder, read.base.pointer, index_at(read.indices[0], {}))

    def begin(self) -> None:
        is_fast = all_of(self._is_whole, self._attempts.number == 0)
        self._is_fast, self._is_slow = (
            self._builder.var("stores", dtypes.boolean, expr.convert(all_of(self._is_real, condition)))
            for condition in (is_fast, negated(is_fast))
        )

    def write(self, row: Row, number: Int) -> None:
        """`number` counts the strip's output rows, and is negative while the slots are filling."""
        builder, place, access = self._builder, self._place, self._attempts.access
        for strip, (top, height) in enumerate(zip(place.tops, self._heights, strict=True)):
            is_real = builder.var("is_real", dtypes.boolean, within(number, height))
            coords = [place.coords(place.outer, top + number, self._first + n) for n in range(self._columns)]
            totals = [self._plan.elements.total(builder, row(0, n), strip) for n in range(self._columns)]
            outputs = [*zip(coords, totals, strict=True)]
            self._attempts.watch(place.plane, outputs, is_real)
            if self._may_be_whole is not False:
                self._load_totals(strip, coords)
                pairs = zip(self._accesses[strip], outputs, strict=True)
                results = [access_of_output.results(place.plane, *output, True) for access_of_output, output in pairs]
                offset = builder.let("offset", access.output_offsets(0, coords[0])[0])
                start = place.plane * product(self._plan.reduction.outs)
                for part, output in enumerate(access.outputs):
                    length = per_access(stored_type(output), self._run)
                    for first in range(0, self._columns, length):
                        values = [result[part] for result in results[first : first + length]]
                        store_run(
                            builder,
                            pointer_into(builder, output, start),
                            offset + first,
                            values,
                            wanted=all_of(self._is_fast, is_real),
                        )
            with builder.when(all_of(self._is_slow, is_real)):
                for output_coords, total in outputs:
                    with builder.when(output_coords[-1] < self._plan.reduction.outs[-1]):
                        self._attempts.write(place.plane, output_coords, total)


def build(layout: StripLayout, kernel: LaunchSequence) -> None:
    plan, place = layout.plan, _Place(kernel, layout)
    builder, reduction, rows_out = place.builder, plan.reduction, layout.shapes[-1][0]
    attempts, loader = Attempts(builder, plan.repairs), _Loader(layout, place)
    exchangers = [_Exchanger(each, layout, place) if each else None for each in layout.exchanges]
    writer = _Writer(layout, place, attempts)

    def weights(weighing: Weighing, tap: tuple[int, ...]) -> Sequence[Expr]:
        assert reduction.stencil
        layer = unflatten(tap[1], [reduction.axes[number].kernel for number in plan.outer])
        numbers = dict(zip(reduction.stencil.numbers, place.coords(layer, tap[0], tap[2]), strict=True))
        return attempts.access.weights(weighing, numbers, place.plane, place.coords(place.outer, 0, 0))

    rounds = builder.let("rounds", (place.height + plan.lag) // rows_out)
    with attempts.loop():
        writer.begin()
        for window, (rows, _), (_, columns) in zip(plan.passes, layout.shapes, layout.shapes[1:], strict=False):
            window.begin(builder, weights, rows, columns)
        loader.fetch(0)
        with builder.loop("round", rounds, unroll=1) as number, ExitStack() as branches:
            stream: Iterable[Row] = loader.rows(number * layout.rows, attempts)
            with builder.when(number + 1 < rounds):
                loader.fetch((number + 1) * layout.rows)
            first = builder.let("output", number * rows_out - plan.lag)
            for window, exchanger in zip(plan.passes, exchangers, strict=True):
                stream = exchanger.shared(stream, number % 2) if exchanger else stream
                # A last pass that carries nothing can wait for real rows.
                if window is plan.passes[-1] and window.rows.is_identity:
                    branches.enter_context(builder.when(first + rows_out > 0))
                stream = window.run(stream)
            for step, row in enumerate(stream):
                writer.write(row, builder.let("output", first + step))
