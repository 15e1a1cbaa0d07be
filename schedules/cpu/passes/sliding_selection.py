"""The passes for the order statistics of large windows, whose methods are in `selections.h`.

Each loads a tile's keys with their halo, and then slides a window along each row of the tile's outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from hidet.ir import dtypes

from ...algorithms.selecting import selection_of
from ...algorithms.sliding import changes_of, runs_of
from ...analysis.reduction import Feature, WindowReduction
from ...instruction_sets import Processor
from ...ir.builder import Builder, Condition, all_of, c_type, within
from ...ir.expressions import Expr, call
from ...ir.integers import Int, ceil_div, flatten, least, product
from ...ir.monoid import Folding
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ...window import Axis, Sliding, spatial
from ..kernel import CpuFunction
from ..tiles.loop import Chain, Tiling, even_extent, full_lanes, in_tiles, pass_rule
from ..tiles.row_loader import RowLoader
from ..tiles.tile import Pass, Rows, Tile
from ..vectors.lanes import Lanes, Row
from ..vectors.row_formulas import Range

_MERGED_CHANNELS, _CHANNEL_BYTES = 16, 64  # more channels than the first are taken a cache line at a time
_HALOS_IN_A_BLOCK = 3  # a larger block spends less on its halo, but its window's ranks lie further apart
_FEWEST_OUTPUTS = 2500
_USUAL_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 25
_HISTOGRAM_WIDTH, _HISTOGRAM_HEIGHT = 256, 256
_MOST_HISTOGRAM_TAPS = 2**15 - 1


def _longest(axis: Axis) -> Axis:
    """A window of run-time length gets blocks that hold the longest one."""
    return Sliding(axis.size, axis.out, axis.max_taps() or 1) if axis.has_run_time_length else axis


class SlidingPass(Pass):
    """`extents` are a tile's outputs along each pooled axis. Its `group` of channels lies innermost."""

    def __init__(self, reduction: WindowReduction, selection: Selection, extents: Sequence[int]) -> None:
        self.selection, self.pooled, last = selection, reduction.axes[: len(extents)], reduction.axes[-1]
        is_merged = reduction.merges_channels(_MERGED_CHANNELS)
        self._has_channel_rows, self.unmerged = last.is_channels and not is_merged, reduction
        self.group: int = (
            last.size if is_merged else _CHANNEL_BYTES // selection.types[1].nbytes if last.is_channels else 1
        )
        self._reduction = reduction.with_channels_in_rows() if is_merged else reduction
        super().__init__(self._reduction.axes, selection)
        self.input_types = selection.types[:2]
        self.extents = [even_extent(axis.out, n) for axis, n in zip(self.pooled, extents, strict=True)]
        self.spans = [int(_longest(axis).span(n)) for axis, n in zip(self.pooled, self.extents, strict=True)]
        require(product(self.spans) * self.group <= _MOST_ELEMENTS, "the window is too large for scratch memory")

    def in_tiles(self, processor: Processor) -> CpuFunction:
        *outer, last = self.extents
        extents = [1, *outer, last, self.group] if self._has_channel_rows else [1, *outer, last * self.group]
        chain = Chain.of(
            self._reduction, self, full_lanes(self._reduction, processor), self._reduction.with_parts([0, 1])
        )
        size = product(self.spans) * self.group
        return in_tiles([chain], Tiling(extents, size, most_scratch_bytes=math.inf), processor)

    def columns_read(self, builder: Builder, outputs: Range) -> Range:
        if self._has_channel_rows:
            return outputs
        axis, group = self.pooled[-1], self.group
        start, length = axis.origin(outputs.start // group) * group, axis.span(outputs.length // group) * group
        return Range(builder.let("origin", start), builder.let("span", length), self.spans[-1] * group)

    def select(self, lengths: Sequence[Int], spans: Sequence[Int], channels: Int) -> None:
        """Emits the selection in a tile with these numbers of outputs, of inputs and of channels."""
        raise NotImplementedError

    def run(self, tile: Tile, source: Rows) -> Rows:
        self.kernel, self.builder = kernel, builder = tile.lanes.kernel, tile.builder
        lanes, group, outer = tile.lanes, self.group, len(self.axes) - 1
        taps, spare = Lanes(kernel, self.selection.only([0, 1]), lanes.count), 2 * lanes.count + group
        self.presences, self.keys = taps.allocate_state("block", product(self.spans) * group + spare)
        self._results = lanes.allocate_state("selected", product(self.extents) * group + spare)
        self._tabulate_ranks(tile.new_columns)
        kernel.order = ["a selection"]
        outputs, columns = tile.outputs[1:-1], tile.outputs[-1]
        lengths = [span.length for span in outputs] + [builder.let("length", columns.length // group)] * (
            outer < len(self.pooled)
        )
        spans = [builder.let("span", axis.span(length)) for axis, length in zip(self.pooled, lengths, strict=True)]
        loader = RowLoader(tile, source, self.columns_read(builder, columns), taps)
        with self.each_row(spans[:outer]) as row:
            places = zip(self.pooled, outputs, row, strict=False)
            coords = [builder.let("at", axis.origin(span.start) + at) for axis, span, at in places]
            is_real = all_of(*(within(at, axis.size) for at, axis in zip(coords, self.pooled, strict=False)))
            offset = flatten([*row, 0][: len(self.pooled)], self.spans) * group
            buffers = [builder.offset_pointer("row", part, offset) for part in (self.presences, self.keys)]
            loader.load(buffers, is_real, partial(loader.open, [tile.outputs[0].start, *coords]), taps.identity())
        self.select(lengths, spans, columns.length if self._has_channel_rows else group)

        def selected_row(coords: Sequence[Int]) -> Row:
            local = [at - span.start for at, span in zip(coords[1:], outputs, strict=True)]
            offset = builder.let(
                "selected", flatten([*local, 0][: len(self.pooled)], self.extents) * group - columns.start
            )
            return lambda column, _: lanes.load_state(self._results, offset + column)

        return Rows(selected_row)

    def _tabulate_ranks(self, is_stale: Condition) -> None:
        builder, selection, whole = self.builder, self.selection, self.unmerged
        taps = int(whole.footprint().sum()) if whole.stencil else product(_longest(a).kernel for a in self.pooled)
        self._ranks = self.kernel.allocate("ranks", dtypes.int32, (taps + 1) * len(selection.ranks))
        with (
            builder.when(is_stale),
            builder.loop("total", least(taps, product(a.full_taps for a in self.pooled)) + 1) as total,
        ):
            ranks = selection.ranks_at(Folding(builder, selection), builder.var("total", selection.types[0], total))
            for part, rank in enumerate(ranks):
                builder.assign(self._ranks[total * len(ranks) + part], rank)

    def structure(self, name: str, size: int, most_bytes: int) -> Callable[..., None]:
        """Places one of the header's structures in scratch memory. Returns a function that calls a method of it."""
        presence, key = map(c_type, self.selection.types[:2])
        kind = f"{name}<{key}, {presence}, {len(self.selection.ranks)}, {size}>"
        memory = self.kernel.allocate("state", dtypes.uint8, most_bytes)
        self.builder.add_text(f"static_assert(sizeof({kind}) <= {most_bytes});")
        self.builder.add_text(f"auto& sliding = *({kind}*){{}};", memory)
        return lambda method, *args: self.builder.do(f"sliding.{method}", *args)

    def selected(self, outputs: Sequence[Int], channel: Int) -> Expr:
        """Where the results of the row of outputs at these coordinates in the block go."""
        at = self.builder.let("at", flatten([*outputs, 0], self.extents) * self.group + channel)
        totals, *keys = (part + at for part in self._results)
        fields = totals, keys[0], keys[-1], self._ranks, self.group
        return call("selected_into", *fields)

    @contextmanager
    def each_row(self, lengths: Sequence[Int]) -> Iterator[list[Int]]:
        with self.builder.loop("row", product(lengths)) as row:
            yield self.builder.split("at", row, lengths) if lengths else []


class RankedPass(SlidingPass):
    """Ranks a tile's values once, and slides a set of flags over those ranks."""

    def _listed(self, pitches: Sequence[int]) -> Expr:
        """The window's `WindowTaps`, in constant tables."""
        footprint, last = self.unmerged.footprint().reshape([axis.kernel for axis in self.pooled]), self.pooled[-1]
        distances = [axis.dilation * pitch for axis, pitch in zip(self.pooled, pitches, strict=True)]
        runs = runs_of(footprint, distances)
        changes = changes_of(footprint, distances, last.stride) if self.extents[-1] > 1 else np.zeros((0, 2), int)
        tables = (
            self.builder.table(hint, [*rows.flat] or [0]) for hint, rows in (("runs", runs), ("changes", changes))
        )
        return call("window_taps", next(tables), len(runs), last.dilation, next(tables), len(changes), last.stride)

    def _listed_at_run_time(self) -> Expr:
        builder, (*outer, length) = self.builder, [axis.full_taps for axis in self.pooled]
        most_rows = product(_longest(axis).kernel for axis in self.pooled[:-1])
        runs, changes = (self.kernel.allocate(hint, dtypes.int32, 2 * most_rows) for hint in ("runs", "changes"))
        with builder.loop("row", rows := builder.let("rows", product(outer))) as row:
            start = builder.let("start", flatten([*(builder.split("tap", row, outer) if outer else []), 0], self.spans))
            places = [runs[2 * row], runs[2 * row + 1], changes[2 * row], changes[2 * row + 1]]
            builder.assign_state(places, (start, length, start, start + length))
        return call("window_taps", runs, rows, 1, changes, rows, 1)

    def select(self, lengths: Sequence[Int], spans: Sequence[Int], channels: Int) -> None:
        builder, size, axes = self.builder, product(self.spans), [*map(_longest, self.pooled)]
        pitches = [product(self.spans[number + 1 :]) for number in range(len(axes))]
        taps = self._listed_at_run_time() if Feature.MOVING in self.unmerged.features else self._listed(pitches)
        state = self.structure("RankedBlock", size, size * (36 + 16 * (not self.selection.ranks) + 1) + 512)
        with builder.loop("channel", channels) as channel:
            state("clear")
            with self.each_row(spans[:-1]) as row:
                at = builder.let("at", flatten([*row, 0], self.spans))
                first = builder.let("first", at * self.group + channel)
                state(f"add_row<{self.group}>", at, self.keys + first, self.presences + first, spans[-1])
            state("rank")
            with self.each_row(lengths[:-1]) as row:
                builder.checkpoint(lengths[-1] * product(axis.kernel for axis in axes[:-1]) + axes[-1].kernel)
                origin = sum(at * axis.stride * pitch for at, axis, pitch in zip(row, axes, pitches, strict=False))
                state("select", taps, origin, lengths[-1], self.selected(row, channel))


class HistogramPass(SlidingPass):
    """Perreault and Hébert's method: a histogram for each column, which slides down the rows."""

    def select(self, lengths: Sequence[Int], spans: Sequence[Int], channels: Int) -> None:
        builder, width, (*outer, down, across) = self.builder, self.spans[-1], self.pooled
        state = self.structure("ColumnHistograms", width, 32 * 17 * (width + 2))

        def change_rows(first: Int, count: Int, sign: int) -> None:
            with self.each_row([*(axis.full_taps for axis in outer), count]) as (*taps, row):
                at = [*(tap * axis.dilation for tap, axis in zip(taps, outer, strict=True)), first + row, 0]
                offset = builder.let("first", flatten(at, self.spans) * self.group + channel)
                state(f"change_row<{self.group}, {sign}>", self.keys + offset, self.presences + offset, spans[-1])

        with builder.loop("channel", channels) as channel:
            state("clear")
            change_rows(0, down.overlap, 1)
            with builder.loop("row", lengths[-2]) as row:
                builder.checkpoint(width * 16)
                change_rows(row * down.stride + down.overlap, down.stride, 1)
                state("select", across.full_taps, lengths[-1], self.selected([*[0] * len(outer), row], channel))
                change_rows(row * down.stride, down.stride, -1)


@pass_rule(50)
def column_histograms(stage: Stage, processor: Processor) -> CpuFunction:
    reduction, selection = selection_of(stage, Feature.MOVING)
    axes = [*map(_longest, spatial(reduction.axes))]
    require(selection.types[1].nbytes == 1 and selection.ranks, "it is not a rank of 8-bit values")
    require(reduction.stencil is None and len(axes) > 1, "the window is not a box of several axes")
    *outer, down, across = axes
    require(across.stride == across.dilation == down.dilation == 1 and down.overlap, "the window is strided or dilated")
    require(product(axis.kernel for axis in axes) <= _MOST_HISTOGRAM_TAPS, "a bin could overflow")
    require(across.kernel > 2, "the window is narrow")
    height = max(_HISTOGRAM_HEIGHT, 4 * down.overlap) // down.stride + 1
    extents = [*[1] * len(outer), height, max(_HISTOGRAM_WIDTH, 3 * across.overlap)]
    return HistogramPass(reduction, selection, extents).in_tiles(processor)


@pass_rule(60)
def ranked_blocks(stage: Stage, processor: Processor) -> CpuFunction:
    reduction, selection = selection_of(stage, Feature.MOVING)
    axes = [*map(_longest, spatial(reduction.axes))]
    extents = [max(ceil_div(_HALOS_IN_A_BLOCK * axis.overlap, axis.stride), 1) for axis in axes]
    while product(a.span(n) for a, n in zip(axes, extents, strict=True)) > _USUAL_ELEMENTS and any(
        n * a.stride > max(a.overlap, a.stride) for a, n in zip(axes, extents, strict=True)
    ):
        extents = [max(n * 3 // 4, 1) for n in extents]
    inner = product(axis.span(n) for axis, n in zip(axes[:-1], extents, strict=False))
    extents[-1] = max(extents[-1], _FEWEST_OUTPUTS // (inner * axes[-1].stride))
    return RankedPass(reduction, selection, extents).in_tiles(processor)
