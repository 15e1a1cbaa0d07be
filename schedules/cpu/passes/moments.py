"""The variance or covariance of a box that skips no element, in the data's own precision.

A tile is as high as the window, so all its windows hold one row. That row is the pivot of plain sums down the columns.
Along a row, runs of columns are then merged by Chan's formula, each as a pivot, its mean's distance from that, and its
sum of squares about the mean. Their counts follow from the geometry, so most merges have constant coefficients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hidet.ir import dtypes, expr

from ...algorithms.moments import in_own_precision
from ...analysis.guards import literal
from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import Condition, all_of, negated
from ...ir.evaluator import Evaluator
from ...ir.expressions import Expr, State, call, rewrite, uses
from ...ir.integers import Int, least, most
from ...ir.moments import Moments
from ...ir.monoid import Monoid
from ...ir.stage import Declined, Stage, require, with_values
from ...nodes import cast
from ..kernel import CpuFunction
from ..tiles.loop import Chain, in_tiles, pass_rule
from ..tiles.row_loader import RowLoader
from ..tiles.tile import Pass, Rows, Tile, taps_of
from ..vectors.lanes import Row
from . import outer_axis
from .box_tiling import block_tiling

_RADIX = 4
_FEWEST_TAPS = 10
# In float32, the sums down a column can lose 6e-8 for each row, and the merges as much for the root of the taps.
_MOST_ROWS, _MOST_COLUMNS, _MOST_TAPS = 64, 1024, 1 << 15
_MOST_MERGED_CHANNELS = 16
_FAR = 1 << 24  # beyond any window


class _RowMerger:
    """`_runs` holds each run's means and products along one row, and `_partial` those of each window's first taps."""

    def __init__(self, tile: Tile, source: Rows, pivot_row: Sequence[Int], moments: Moments) -> None:
        self._tile, self._builder, self._axis, lanes = tile, tile.builder, tile.axes[-1], tile.lanes
        self._lanes, self._taps, self._dtype = lanes, taps_of(self._axis, tile.outputs[-1]), lanes.monoid.types[0]
        length, self._pairs, inputs = (self._taps.bound or 0) + 3 * lanes.count, moments.pairs, moments.inputs
        self._runs, self._partial = (lanes.allocate_state("runs", length) for _ in range(2))
        self._pivots = [lanes.kernel.allocate("pivots", self._dtype, length) for _ in range(inputs)]
        self._loader = RowLoader(tile, source, self._taps)
        self._loader.load(
            self._pivots, True, functools.partial(self._loader.open, pivot_row), lanes.identity()[:inputs]
        )
        # The padding takes the nearest real pivot, which lies in every window that reaches there.
        builder, group, (real, stop) = self._builder, self._axis.dilation, self._loader.real_columns
        for pivots in self._pivots:
            with builder.loop("pad", real) as pad:
                builder.assign(pivots[real - 1 - pad], pivots[real - 1 - pad + group])
            with builder.loop("pad", self._taps.length - stop) as pad:
                builder.assign(pivots[stop + pad], pivots[stop + pad - group])

    def pivots(self, column: Int) -> State:
        return self._lanes.load_state(self._pivots, column - self._taps.start)

    def _merged(self, total: State, pivots: State, start: Int, share: Expr, weight: Expr) -> State:
        """Chan's formula, for the total so far and the run at `start`."""
        run, count = self._lanes.load_state(self._runs, start), len(pivots)
        parts = zip(self._lanes.load_state(self._pivots, start), pivots, run, total, strict=False)
        gaps = [self._value(expr.Add(expr.Sub(a, b), expr.Sub(mean, known))) for a, b, mean, known in parts]
        means = (call("multiply_add", gap, share, known) for gap, known in zip(gaps, total, strict=False))
        products = (
            call("multiply_add", expr.Multiply(gaps[a], weight), gaps[b], expr.Add(known, own))
            for (a, b), known, own in zip(self._pairs, total[count:], run[count:], strict=True)
        )
        return tuple(map(self._value, (*means, *products)))

    def _value(self, formula: Expr) -> Expr:
        return self._lanes.evaluator().results([formula], [self._dtype])[0]

    def _real_taps(self, at: Int) -> Callable[[Int], Expr]:
        """Gives how many of the first taps from each lane's position are real."""
        group, position, lane = self._axis.dilation, self._taps.start + at, self._lanes.counting_from(0, dtypes.int32)
        distances = (
            self._builder.let("left", most(least(end - position, _FAR), -_FAR), dtypes.int32)
            for end in (0, self._axis.size)
        )
        before, room = (
            self._value(call("maximum", distance + (group - 1) - lane, 0) // group) for distance in distances
        )

        def real(taps: Int) -> Expr:
            limit = self._builder.var("taps", self._dtype, expr.convert(taps))
            return self._value(call("minimum", room, limit) - call("minimum", before, limit))

        return real

    def _coefficients(self, earlier: Expr, both: Expr, lanes: int) -> State:
        share = (both - earlier) / call("maximum", both, 1.0)
        return Evaluator(self._builder, lanes, {}).results([share, earlier * share], [self._dtype] * 2)

    def _merger(self, done: Int, run: Int, count: Int, most_count: int) -> Callable[[Int], State]:
        """Returns what gives a position's count, means and products: of `done` taps, and then of `count` runs."""
        lanes, builder, group, taps = (
            self._lanes,
            self._builder,
            self._axis.dilation,
            self._builder.let("taps", done + count * run),
        )
        ends = [builder.let("end", done + number * run) for number in range(most_count + 1)]

        def as_float(number: Int) -> Expr:
            return builder.var("taps", self._dtype, expr.convert(number))

        usual = [
            tuple(map(self._value, self._coefficients(as_float(ends[n]), as_float(ends[n + 1]), 1)))
            for n in range(most_count)
        ]

        def merged(at: Int, coefficients: Callable[[int], State]) -> State:
            pivots, total = lanes.load_state(self._pivots, at), lanes.accumulator()
            with builder.when(done > 0):
                builder.assign_state(total, lanes.load_state(self._partial, at))
            with builder.when(done == 0):
                builder.assign_state(total, lanes.load_state(self._runs, at))
            for number in range(most_count):
                with builder.when(all_of(count > number, number > 0 or done > 0)):
                    lanes.assign(total, self._merged(total, pivots, at + ends[number] * group, *coefficients(number)))
            return total

        def at_position(at: Int) -> State:
            position, found = (
                self._taps.start + at,
                builder.copy_state("merged", (self._value(as_float(taps)), *lanes.identity())),
            )
            is_inside: Condition = all_of(
                position >= 0, position + (lanes.count - group) + taps * group <= self._axis.size
            )
            is_inside = not (self._axis.has_run_time_length or self._axis.is_padded) or is_inside
            with builder.when(is_inside):
                builder.assign_state(found[1:], merged(at, usual.__getitem__))
            with builder.when(negated(is_inside)):
                real = self._real_taps(at)
                total = merged(at, lambda n: self._coefficients(real(ends[n]), real(ends[n + 1]), lanes.count))
                builder.assign_state(found, (real(taps), *total))
            return found

        return at_position

    def _levels(self, taps: Int) -> Iterator[Int]:
        """Yields the lengths of the runs that are to be made longer, inside a loop if `taps` is not a constant."""
        self._run: Int = 1 if isinstance(taps, int) else self._builder.var("run", dtypes.int64, expr.convert(1))
        while isinstance(taps, int) and self._run * 2 * _RADIX <= taps:
            yield self._run
            self._run *= _RADIX
        if not isinstance(taps, int):
            with self._builder.while_(self._run * (2 * _RADIX) <= taps):
                yield self._run
                self._builder.assign(self._run, self._run * _RADIX)

    def windows(self, columns: Callable[[bool], Row]) -> Callable[[Int], State]:
        """`columns` gives each one's means and products. A window takes as many runs of a length as its digits say."""
        lanes, builder, outputs, group = self._lanes, self._builder, self._tile.outputs[-1].length, self._axis.dilation
        self._loader.load(self._runs, True, columns, lanes.identity())
        taps = builder.let("taps", self._axis.full_taps)
        for run in self._levels(taps):
            with builder.when((digit := builder.let("digit", taps // run % _RADIX)) > 0):
                first = self._merger(builder.let("done", taps % run), run, digit, _RADIX - 1)
                lanes.fill(outputs, self._partial, 0, lambda at, first=first: first(at)[1:])  # type: ignore[misc]
            longer = self._merger(0, run, _RADIX, _RADIX)
            lanes.fill(outputs + (taps - run * _RADIX) * group, self._runs, 0, lambda at, longer=longer: longer(at)[1:])  # type: ignore[misc]
        return self._merger(
            builder.let("done", taps % self._run), self._run, builder.let("count", taps // self._run), 2 * _RADIX - 1
        )


class MomentsPass(Pass):
    """Takes the elements' values. Gives each window's count, pivots and first moments of 0, and its products."""

    def __init__(self, reduction: WindowReduction, moments: Moments, down: int | None) -> None:
        parts = moments.inputs + len(moments.pairs)
        sums = Monoid.of([moments.precision.zero] * parts, lambda a, b: [*map(expr.Add, a, b)], commutative=True)
        super().__init__(reduction.axes, sums)
        self.input_types, self._down, self._moments = [moments.precision] * moments.inputs, down, moments

    def run(self, tile: Tile, source: Rows) -> Rows:
        lanes, builder, down, dtype = tile.lanes, tile.builder, self._down, self.monoid.types[0]
        pivot_row = [span.start for span in tile.outputs[:-1]]
        if down is not None:
            last = self.axes[down].origin(pivot_row[down + 1]) + self.axes[down].full_taps - 1
            pivot_row[down + 1] = builder.let("pivot_row", least(last, self.axes[down].size - 1))
        merger, pairs = _RowMerger(tile, source, pivot_row, self._moments), self._moments.pairs

        def about_pivots(coords: Sequence[Int]) -> Row:
            values = source.row(coords)

            def sums(column: Int, may_overrun: bool) -> State:
                gaps = [*map(expr.Sub, values(column, may_overrun), merger.pivots(column))]
                return lanes.converted((*gaps, *(expr.Multiply(gaps[a], gaps[b]) for a, b in pairs)))

            return sums

        sums = Rows(about_pivots) if down is None else outer_axis.best_pass(tile, down, Rows(about_pivots), 0, True)
        lanes.kernel.order.append("moments")

        def row(coords: Sequence[Int]) -> Row:
            rows = builder.var(
                "rows", dtype, expr.convert(1 if down is None else self.axes[down].reach(coords[down + 1])[1])
            )
            share = builder.var("share", dtype, expr.Div(dtype.one, rows))

            def columns(is_interior: bool) -> Row:
                with tile.input.opening(True, is_interior):
                    totals = sums.row(coords)

                def for_each_row(column: Int, may_overrun: bool) -> State:
                    found = totals(column, may_overrun)
                    means = [expr.Multiply(first, share) for first in found[: -len(pairs)]]
                    products = (
                        expr.Multiply(call("multiply_add", expr.Neg(found[a]), means[b], second), share)
                        for (a, b), second in zip(pairs, found[-len(pairs) :], strict=True)
                    )
                    return lanes.converted((*means, *products))

                return for_each_row

            windows = merger.windows(columns)

            def read(column: Int, may_overrun: bool) -> State:
                count, *found = (expr.Multiply(each, rows) for each in windows(column - tile.outputs[-1].start))
                state = count, *[dtype.zero] * (2 * self._moments.inputs), *found[-len(pairs) :]
                return lanes.evaluator().results(state, [dtype] * len(state))

            return read

        return Rows(row)


@pass_rule(5)
def box_moments(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.MOVING)
    if not (isinstance(moments := reduction.monoid, Moments) and moments.is_repaired):
        raise Declined("it is not a variance that the runtime would repair")
    require(literal(reduction.element[0]) == 1, "some elements are skipped")
    if (
        reduction.merges_channels(_MOST_MERGED_CHANNELS)
        and reduction.axes[-2].stride == reduction.axes[-2].dilation == 1
    ):
        group, reduction = reduction.sizes[-1], reduction.with_channels_in_rows()
    else:
        group = 1
    *outer, across = axes = reduction.axes
    pooled = [number for number, axis in enumerate(outer) if not axis.is_identity]
    is_plain = all((a.is_regular or a.has_run_time_length) and a.stride == 1 for a in axes) and across.dilation == group
    require(
        is_plain and len(pooled) <= 1 and all(a.dilation == 1 for a in outer),
        "it is not a box of stride 1 over two axes",
    )
    rows, columns = outer[pooled[0]].taps_at_any_size() or 1 if pooled else 1, across.taps_at_any_size() or 1
    require(rows * columns >= _FEWEST_TAPS, "the window is small")
    is_short = rows <= _MOST_ROWS and columns <= _MOST_COLUMNS and rows * columns <= _MOST_TAPS
    moments = moments if is_short else replace(moments, precision=dtypes.float64)
    plain, inputs = in_own_precision(reduction, moments), moments.inputs
    pivots, firsts = moments.left[1 : 1 + inputs], set(moments.left[1 + inputs : 1 + 2 * inputs])
    require(not uses(plain.results, pivots), "a split keeps the pivot, for its next stage")
    results = rewrite(
        plain.results, lambda n, _: moments.precision.zero if isinstance(n, expr.Multiply) and n.a in firsts else None
    )
    plain, lanes = (
        replace(plain, stores=with_values(plain.stores, results)),
        processor.vector_bytes // moments.precision.nbytes,
    )
    window = MomentsPass(plain, moments, pooled[0] if pooled else None)
    values = tuple(_narrow(value, moments) for value in plain.element[1 : 1 + inputs])
    chain = Chain.of(plain, window, lanes, replace(plain, element=values))
    return in_tiles(
        [chain], block_tiling(plain.axes, inputs * moments.precision.nbytes, lanes, 1), processor, unrolled=True
    )


def _narrow(value: Expr, moments: Moments) -> Expr:
    """Without its cast to the definition's wider type."""
    return cast(
        value.expr if isinstance(value, expr.Cast) and value.target_type == dtypes.float64 else value, moments.precision
    )
