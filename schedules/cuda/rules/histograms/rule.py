"""Slides each thread's histogram along a run of outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import OpaqueType

from ....algorithms.selecting import selection_of
from ....ir.builder import Condition, all_of, choose
from ....ir.expressions import Expr
from ....ir.integers import Int, ceil_div, flatten, least, product, replaced, round_up
from ....ir.stage import Stage, require
from ....shared.access import load, store
from ...cost import GpuModel
from ...emit.block_tile import BlockTile, tile_axes
from ...kernel import PLAIN_ORDER, Candidate, LaunchSequence, Offer
from .binning import NO_BIN, ByteBinning, SortedBinning
from .layout import BINS, MOST_TAPS, HistogramLayout, SlidingWindow, layouts_of

_FEWEST_TAPS = 16
_MOST_UNROLLED = 64  # chords
_BATCH = 16  # loads that are issued before the first is used
_SCANNED_AT_ONCE = 16  # bins, in `Histogram::fullest`
Visit = Callable[[Expr, int], None]  # takes a tap's value, and 1 if the tap enters the window or -1 if it leaves


class _Slider:
    def __init__(self, layout: HistogramLayout, card: GpuModel, kernel: LaunchSequence) -> None:
        self._layout, self._window, window, along = layout, layout.window, layout.window, layout.window.along
        self._tile = tile = BlockTile(
            kernel, window.reduction, layout.extents, layout.spans, layout.estimate().block, card
        )
        self._builder, self._binning = builder, _ = (
            tile.builder,
            (SortedBinning if window.is_sorted else ByteBinning)(layout, tile),
        )
        jobs = tile.coordinates(tile.thread, layout.jobs)
        self._local = replaced(jobs, along, builder.let("at", jobs[along] * layout.run))
        self._pitch, self._stride = product(layout.spans[along + 1 :]), window.axes[along].stride
        origin = [at * axis.stride for at, axis in zip(self._local, window.axes, strict=True)]
        self._corner = builder.let("corner", flatten(origin, layout.spans), dtypes.int32)
        left = least(window.axes[along].out - tile.starts[along], layout.extents[along]) - self._local[along]
        self._steps = builder.let("steps", least(left, layout.run), dtypes.int32)
        self._chords = [(flatten(first, layout.spans), length) for first, length in window.chords]
        self._histogram = builder.var("histogram", OpaqueType(f"Histogram<{window.counter_bits}, {layout.threads}>"))
        builder.add_text("{}.words = {} + {};", self._histogram, self._binning.scratch, tile.thread)
        self._present, self._nans = (builder.var("count", dtypes.int32, expr.convert(n)) for n in (window.taps, 0))

    def _method(self, name: str, *arguments: Int, result: Expr | None = None) -> None:
        text = f"{{}}.{name}({', '.join(['{}'] * len(arguments))});"
        given = self._histogram, *map(expr.convert, arguments)
        self._builder.add_text(*((text, *given) if result is None else ("{} = " + text, result, *given)))

    def _visit(self, array: Expr, corner: Int, taps: Sequence[tuple[Int, int, Condition]], visit: Visit) -> None:
        """Each tap is its distance from the corner, its sign, and whether it is wanted."""
        for first in range(0, len(taps), _BATCH):
            batch = taps[first : first + _BATCH]
            values = [load(self._builder, array, corner + distance) for distance, _, _ in batch]
            for value, (_, sign, is_wanted) in zip(values, batch, strict=True):
                with self._builder.when(is_wanted):
                    visit(value, sign)

    def _each_tap(self, array: Expr, visit: Visit) -> None:
        """Visits the taps of the thread's first window."""
        builder, longest = self._builder, max(length for _, length in self._chords)
        if len(self._chords) > _MOST_UNROLLED:
            table = builder.table("chords", [*itertools.chain(*self._chords)])
            with builder.loop("chord", len(self._chords), unroll=1) as chord:
                start = builder.let("start", self._corner + table[2 * chord])
                with builder.loop("tap", table[2 * chord + 1], unroll=4) as tap:
                    visit(load(builder, array, start + tap * self._pitch), 1)
            return
        at_once = max(min(_BATCH // 2 // len(self._chords), longest), 1)
        with builder.loop("turn", ceil_div(longest, at_once), unroll=1) as turn:
            taps = []
            for (start, length), n in itertools.product(self._chords, range(at_once)):
                tap, is_whole = turn * at_once + n, round_up(longest, at_once) - at_once + n < length
                taps.append(
                    (start + (tap if is_whole else least(tap, length - 1)) * self._pitch, 1, is_whole or tap < length)
                )
            self._visit(array, self._corner, taps, visit)

    def _each_change(self, array: Expr, corner: Int, visit: Visit) -> None:
        """Visits the taps that leave and enter when the window at `corner` moves on."""
        pairs = [
            (start + n * self._pitch, start + (max(length, self._stride) + n) * self._pitch)
            for start, length in self._chords
            for n in range(min(length, self._stride))
        ]
        if len(pairs) <= _MOST_UNROLLED:
            return self._visit(
                array, corner, [(at, s, True) for pair in pairs for at, s in zip(pair, (-1, 1), strict=True)], visit
            )
        table = self._builder.table("changes", [*itertools.chain(*pairs)])
        with self._builder.loop("change", len(pairs), unroll=4) as change:
            return self._visit(array, corner, [(table[2 * change], -1, True), (table[2 * change + 1], 1, True)], visit)

    def _presence(self, value: Expr, sign: int) -> None:
        """`_present` starts from the number of taps, as if none were absent."""
        builder, kind = self._builder, expr.Add if sign > 0 else expr.Sub
        if self._window.selection.nan_presence:
            builder.assign(self._nans, kind(self._nans, choose(value < 0, 1, 0)))
        builder.assign(self._present, kind(self._present, choose(value > 0, 0, -1)))

    def _slide(self, count: Visit, slides_presences: Condition, finish: Callable[[Int, Int], None]) -> None:
        """Calls `finish` with the step and the corner of each window."""
        builder, binning = self._builder, self._binning
        counts_presences = all_of(binning.presences is not None, slides_presences, binning.has_absent)
        self._each_tap(binning.bins, count)
        if counts_presences is not False:
            with builder.when(counts_presences):
                self._each_tap(binning.presences, self._presence)
        with builder.loop("step", self._steps, unroll=1) as step:
            corner = builder.let("corner", self._corner + step * (self._stride * self._pitch), dtypes.int32)
            finish(step, corner)
            with builder.when(step + 1 < self._steps):
                self._each_change(binning.bins, corner, count)
                if counts_presences is not False:
                    with builder.when(counts_presences):
                        self._each_change(binning.presences, corner, self._presence)

    def _total(self) -> Expr:
        selection = self._window.selection
        total, dtype = expr.Cast(self._present, selection.types[0]), selection.types[0]
        if selection.nan_presence:
            total = total + expr.Cast(self._nans, dtype) * expr.Constant(selection.nan_presence, dtype)
        return self._builder.var("total", dtype, total)

    def _write(self, step: Int, total: Expr, keys: Sequence[Expr]) -> None:
        along = self._window.along
        (plane, *coords), _ = self._tile.output(replaced(self._local, along, self._local[along] + step))
        self._tile.access.write(plane, coords, (total, *keys))

    def _ranks(self) -> None:
        builder, binning, selection = self._builder, self._binning, self._window.selection

        def finish(step: Int, corner: Int) -> None:
            total, keys = self._total(), list[Expr]()
            with builder.when(all_of(binning.presences is not None, binning.has_absent)):
                builder.assign_state(ranks, selection.ranks_at(self._tile.access, total))
            for wanted in ranks:
                keys.append(key := builder.var("key", selection.types[1], keys[0] if keys else None))
                with builder.when(wanted is ranks[0] or wanted != ranks[0]):
                    rank, number = builder.var("rank", dtypes.int32, wanted), builder.var("bin", dtypes.uint32)
                    self._method("bin_of", rank, result=number)
                    builder.assign(key, binning.key_of(number, rank, corner))
            self._write(step, total, keys)

        ranks = builder.copy_state("rank", selection.ranks_at(self._tile.access, self._total()))
        middle = flatten([axis.extent // 2 for axis in self._window.axes], self._layout.spans)
        self._method("clear", self._layout.bins, load(builder, binning.bins, self._corner + middle))
        self._slide(lambda value, sign: self._method(f"count<{sign}>", value), True, finish)

    def _modes(self) -> None:
        builder, binning, is_sorted = self._builder, self._binning, self._window.is_sorted
        leaders = builder.array("leaders", dtypes.uint32, self._layout.size, shared=True) if is_sorted else None
        with builder.loop("round", ceil_div(binning.count, BINS) if is_sorted else 1, unroll=1) as number:
            first = builder.var("first", dtypes.uint32, expr.convert(number * BINS))
            bins = builder.let(
                "bins", round_up(least(binning.count - number * BINS, BINS), _SCANNED_AT_ONCE), dtypes.int32
            )
            is_last = not is_sorted or (number + 1) * BINS >= binning.count

            def count(value: Expr, sign: int) -> None:
                bin_number = builder.var("bin", dtypes.uint32, value - first)
                with builder.when(not (is_sorted or self._window.has_presences) or bin_number < BINS):
                    self._method(f"count<{sign}>", bin_number)

            def finish(step: Int, corner: Int) -> None:
                best = builder.var("best", dtypes.uint32, expr.convert(0))
                if leaders is not None:
                    with builder.when(number > 0):
                        builder.assign(best, load(builder, leaders, corner))
                self._method("fullest", bins, first, best, result=best)
                if leaders is not None:
                    store(builder, leaders, corner, best)
                with builder.when(is_last):
                    self._write(step, self._total(), [binning.mode_of(NO_BIN - (best & NO_BIN), best >> 16, corner)])

            self._method("clear", bins, 0)
            self._slide(count, is_last, finish)

    def run(self) -> None:
        with self._builder.when(
            all_of(self._tile.thread < product(self._layout.jobs), self._tile.output(self._local)[1])
        ):
            self._modes() if self._window.is_mode else self._ranks()


def _build(layout: HistogramLayout, card: GpuModel, kernel: LaunchSequence) -> None:
    _Slider(layout, card, kernel).run()


def histograms(stage: Stage, card: GpuModel) -> Offer:
    reduction, selection = selection_of(stage)
    axes = tile_axes(reduction)
    require(all(axis.is_regular for axis in axes), "most taps miss the input")
    require(
        product(axis.extent for axis in axes) <= card.block_shared_bytes, "the window does not fit in shared memory"
    )
    windows = [SlidingWindow(reduction, selection, along) for along, axis in enumerate(axes) if axis.overlap]
    require(windows, "the windows do not overlap")
    window = min(windows, key=lambda candidate: candidate.changes)
    require(_FEWEST_TAPS <= window.taps <= MOST_TAPS, "the window has too few taps or too many")
    candidates = [
        Candidate(
            f"histograms in a tile of {layout.spans}, {layout.threads} threads",
            functools.partial(_build, layout, card),
            layout.estimate(),
        )
        for layout in layouts_of(window, card)
    ]
    require(candidates, "no tile fits in shared memory")
    return Offer(PLAIN_ORDER, candidates, reduction, has_variants=False)
