"""Moments under weights or a footprint. Each output visits every tap, and has a pivot of its own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from hidet.ir import dtypes, expr

from ....algorithms.streaming import LONGEST_FLOAT32_CHAIN
from ....ir.builder import Condition
from ....ir.expressions import Expr, State, call
from ....ir.integers import Int, product, replaced, unflatten
from ....ir.monoid import Folding, Monoid
from ...emit.block_tile import BlockTile
from ...emit.tap_loop import Chunk, TapLoop
from .layout import MomentsLayout, Scan
from .sums import Arithmetic, Read, Sums

_SAMPLED = 7
_MOST_TURNS = 3  # the second pivot is within a few roundings of the mean, and the third is the nearest float to it
_MOST_CANCELLED = 0.875  # of a sum of products, by the term that moves it to the mean


class WeightedSumsPass:
    """It stores its weights, so a barrier must come before `totals`."""

    def __init__(self, layout: MomentsLayout, scan: Scan, tile: BlockTile, arithmetic: Arithmetic) -> None:
        assert scan.lines
        self._moments, self._scan, self._lines, self._tile = layout.moments, scan, scan.lines, tile
        self._builder, self._arithmetic, length = tile.builder, arithmetic, scan.lines.stored_weights
        weights = [tile.builder.array("weights", layout.moments.precision, length, shared=True)] if length else []
        self._has_every_tap = scan is layout.scans[0] and not layout.has_gaps
        self.taps = TapLoop(tile, scan.lines, weights)

    def _taps_from(self, job: Sequence[Int], read: Read, first: Sequence[Int]) -> Callable[[int], list[Sums]]:
        """Gives each output's tap at a distance along the line from `first`. Each value is read once."""
        scan, pairs = self._scan, zip(self._tile.axes, self._lines.kernels, strict=True)
        steps = [axis.stride if kernel > 1 else 1 for axis, kernel in pairs]
        steps[scan.number] *= scan.outputs
        start = [at * step + tap for at, step, tap in zip(job, steps, first, strict=True)]
        item = functools.cache(lambda n: read([replaced(start, scan.number, start[scan.number] + n)])[0])
        return lambda tap: [item(tap + n * scan.axis.stride) for n in range(scan.outputs)]

    def _first_pivots(self, job: Sequence[Int], read: Read) -> list[State]:
        """The mean of a few taps at the middle of the footprint's fullest line. It is seldom far from the window's."""
        lines, arithmetic = self._lines, self._arithmetic
        footprint = np.ones(lines.kernels, bool) if lines.footprint is None else lines.footprint
        rows = footprint.reshape(lines.count, lines.length)
        line = max(range(lines.count), key=lambda n: (rows[n].sum(), -abs(2 * n + 1 - lines.count)))
        sampled = sorted(np.flatnonzero(rows[line]).tolist(), key=lambda n: abs(2 * n + 1 - lines.length))[:_SAMPLED]
        taps = self._taps_from(job, read, unflatten(line, replaced(lines.kernels, lines.along, 1)))
        return [arithmetic.mean_pivots(samples) for samples in zip(*map(taps, sampled), strict=True)]

    def _sums_about(self, job: Sequence[Int], read: Read, pivots: Sequence[State]) -> list[State]:
        """Each output's total weight, firsts and seconds."""
        builder, arithmetic, moments = self._builder, self._arithmetic, self._moments
        zeros = [moments.precision.zero] * (moments.parts - moments.inputs)

        def add(totals: Sequence[State], chunk: Chunk) -> None:
            taps = self._taps_from(job, read, chunk.first)
            for tap, counts in chunk.taps.items():
                items, weights = taps(tap), chunk.weights(tap)
                with builder.when(counts):
                    for total, item, item_pivots in zip(totals, items, pivots, strict=True):
                        builder.assign_state(total, arithmetic.with_tap(total, item, item_pivots, *weights))

        folding = Folding(builder, Monoid.of(zeros, lambda a, b: [*map(expr.Add, a, b)]))
        is_blocked = moments.precision == dtypes.float32 and product(self._lines.kernels) > LONGEST_FLOAT32_CHAIN
        found = self.taps.totals(folding, len(pivots), add, is_blocked)
        return [(found[0][0], *first_pivots[1:]) for first_pivots in found] if self._has_every_tap else found

    def totals(self, job: Sequence[Int], read: Read, is_worker: Condition) -> list[Sums]:
        """A pivot that proves to be far from its mean moves there, and the thread sums its taps again."""
        builder, arithmetic, moments = self._builder, self._arithmetic, self._moments
        zero, *zeros = [moments.precision.zero] * (moments.parts - moments.inputs)
        states = (
            builder.copy_state("total", (zero, *first_pivots, *zeros)) for first_pivots in self._first_pivots(job, read)
        )
        totals, turn = [*map(arithmetic.of_state, states)], builder.var("turn", dtypes.int32, expr.convert(0))
        goes_on = builder.var("goes_on", dtypes.boolean, expr.convert(is_worker))
        with builder.while_(goes_on):
            for total, sums in zip(
                totals, self._sums_about(job, read, [total.pivots for total in totals]), strict=True
            ):
                builder.assign_state((total.count, *total.firsts, *total.seconds), sums)
            builder.assign(turn, turn + 1)
            builder.assign(goes_on, expr.convert(False))
            for total in totals:
                shifts = arithmetic.mean_shifts(total)
                moves = builder.var("moves", dtypes.boolean, self._is_far(total, shifts) & (turn < _MOST_TURNS))
                builder.assign(goes_on, goes_on | moves)
                for pivot, shift in zip(total.pivots, shifts, strict=True):
                    builder.assign(pivot, expr.IfThenElse(moves, expr.Add(pivot, shift), pivot))
        return totals

    def _is_far(self, total: Sums, shifts: Sequence[Expr]) -> Expr:
        limit = expr.Constant(_MOST_CANCELLED, self._moments.precision)
        tests = (
            limit * call("absolute", second) < call("absolute", expr.Multiply(total.firsts[a], shifts[b]))
            for (a, b), second in zip(self._moments.pairs, total.seconds, strict=True)
        )
        return self._builder.var("is_far", dtypes.boolean, functools.reduce(operator.or_, tests))
