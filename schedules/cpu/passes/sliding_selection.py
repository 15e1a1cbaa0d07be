"""The CPU rules for the order statistics of large windows, whose methods are in `selections.h`.

A work item loads a block of the input with its halo, and then slides a window along each row of the block's outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from hidet.ir import dtypes

from ...algorithms.selecting import selection_of
from ...algorithms.sliding import changes_of, runs_of
from ...analysis.reduction import Feature, WindowReduction
from ...instruction_sets import Processor
from ...ir.builder import all_of, c_type, within
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, flatten, least, product
from ...ir.monoid import Folding
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ...window import Axis, Sliding
from ..kernel import CpuFunction
from ..tiles.row_loader import RowLoader
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.row_formulas import Range
from ..vectors.transfer import Writer

_MERGED_CHANNELS, _CHANNEL_BYTES = 16, 64  # more channels than the first are taken a cache line at a time
_HALOS_IN_A_BLOCK = 3  # a larger block spends less on its halo, but its window's ranks lie further apart
_FEWEST_OUTPUTS = 2500
_USUAL_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 25
_HISTOGRAM_WIDTH, _HISTOGRAM_HEIGHT = 256, 256
_MOST_HISTOGRAM_TAPS = 2**15 - 1


def _longest(axis: Axis) -> Axis:
    """A window of run-time length gets blocks that hold the longest one."""
    return Sliding(axis.size, axis.out, axis.max_taps() or 1) if axis.has_run_time_length else axis


class _Blocks:
    """`extents` are a block's outputs along each pooled axis. Its `group` of channels lies innermost."""

    def __init__(
        self, reduction: WindowReduction, selection: Selection, processor: Processor, extents: list[int]
    ) -> None:
        self.kernel = kernel = CpuFunction(processor)
        self.builder, self.selection, last = kernel.builder, selection, reduction.axes[-1]
        self.axes = reduction.axes[: len(extents)]
        self._is_merged = reduction.has_channels_in_rows and last.size <= _MERGED_CHANNELS
        self.group: int = (
            1 if not last.is_channels else last.size if self._is_merged else _CHANNEL_BYTES // selection.types[1].nbytes
        )
        self._reduction = reduction.with_channels_in_rows() if self._is_merged else reduction
        self._has_channel_rows = last.is_channels and not self._is_merged
        self.extents, self.spans = extents, [int(_longest(a).span(n)) for a, n in zip(self.axes, extents, strict=True)]
        require(
            product(self.spans) * self.group <= _MOST_ELEMENTS, "the window is too large for a block in scratch memory"
        )
        count = processor.vector_bytes // lane_bytes(selection)
        self._lanes, self._taps = Lanes(kernel, selection, count), Lanes(kernel, selection.only([0, 1]), count)
        spare = 2 * count + self.group  # a row is loaded and read in whole vectors
        self.tallies, self.keys = self._taps.allocate_state("block", product(self.spans) * self.group + spare)
        self._results = self._lanes.allocate_state("selected", product(extents) * self.group + spare)
        self.types = f"{c_type(selection.types[1])}, {c_type(selection.types[0])}, {len(selection.ranks)}"
        taps = int(reduction.footprint().sum()) if reduction.stencil else product(_longest(a).kernel for a in self.axes)
        self._ranks = kernel.allocate("ranks", dtypes.int32, (taps + 1) * len(selection.ranks))
        with self.builder.loop("total", least(taps, product(a.full_taps for a in self.axes)) + 1) as total:
            ranks = selection.ranks_at(
                Folding(self.builder, selection), self.builder.var("total", selection.types[0], total)
            )
            for part, rank in enumerate(ranks):
                self.builder.assign(self._ranks[total * len(ranks) + part], rank)
        kernel.passes = ["a selection"]

    def structure(self, name: str, size: int, most_bytes: int) -> Callable[..., None]:
        """Places one of the header's structures in scratch memory. Returns a function that calls a method of it."""
        kind, memory = f"{name}<{self.types}, {size}>", self.kernel.allocate("state", dtypes.uint8, most_bytes)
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

    def _row_range(self, starts: Sequence[Int], lengths: Sequence[Int], bound: int, channels: Range) -> Range:
        if self._has_channel_rows:
            return channels
        return Range(
            self.builder.let("start", starts[-1] * self.group),
            self.builder.let("length", lengths[-1] * self.group),
            bound * self.group,
        )

    @contextmanager
    def each_block(self) -> Iterator[tuple[list[Int], list[Int], Int]]:
        """Loads a block, and yields its numbers of outputs, of inputs and of channels. Then it writes the results."""
        builder, reduction, let, group = self.builder, self._reduction, self.builder.let, self.group
        channels = reduction.sizes[-1] if self._has_channel_rows else group
        counts = [
            reduction.planes,
            *(ceil_div(a.out, n) for a, n in zip(self.axes, self.extents, strict=True)),
            ceil_div(channels, group),
        ]
        with self.kernel.each_item(product(counts), product(self.spans) * group) as item:
            plane, *numbers, channel_block = builder.split("block", item, [let("blocks", count) for count in counts])
            starts = [let("start", number * extent) for number, extent in zip(numbers, self.extents, strict=True)]
            lengths = [
                let("length", least(a.out - start, n))
                for a, start, n in zip(self.axes, starts, self.extents, strict=True)
            ]
            origins = [let("origin", axis.origin(start)) for axis, start in zip(self.axes, starts, strict=True)]
            spans = [let("span", axis.span(length)) for axis, length in zip(self.axes, lengths, strict=True)]
            own = Range(
                let("channel", channel_block * group),
                let("channels", least(channels - channel_block * group, group)),
                group,
            )
            outer = len(self.axes) - (not self._has_channel_rows)
            loader = RowLoader(
                self._taps, reduction.with_parts([0, 1]), self._row_range(origins, spans, self.spans[-1], own), True
            )
            with self.each_row(spans[:outer]) as row:
                coords = [let("at", origin + at) for origin, at in zip(origins, row, strict=False)]
                is_real = all_of(*(within(at, axis.size) for at, axis in zip(coords, self.axes, strict=False)))
                offset = flatten([*row, 0][: len(self.axes)], self.spans) * group
                buffers = [builder.offset_pointer("row", part, offset) for part in (self.tallies, self.keys)]
                loader.load(buffers, is_real, partial(loader.reader.row, [plane, *coords], 0), self._taps.identity())
            yield lengths, spans, own.length
            columns = self._row_range(starts, lengths, self.extents[-1], own)
            writer = Writer(self._lanes, reduction, columns, True)
            with self.each_row(lengths[:outer]) as row:
                offset = let("selected", flatten([*row, 0][: len(self.axes)], self.extents) * group - columns.start)

                def totals(column: Int, may_overrun: bool) -> State:
                    return self._lanes.load_state(self._results, offset + column)

                coords = [start + at for start, at in zip(starts, row, strict=False)]
                writer.write_row([plane, *coords], totals, columns.start, columns.length)


def _pooled_axes(reduction: WindowReduction) -> int:
    return len(reduction.axes) - reduction.axes[-1].is_channels


def _evenly(reduction: WindowReduction, extents: Sequence[int]) -> list[int]:
    pairs = zip(reduction.axes, extents, strict=False)
    return [int(ceil_div(axis.out, ceil_div(axis.out, n))) if axis.is_static else n for axis, n in pairs]


def _listed(reduction: WindowReduction, blocks: _Blocks, pitches: Sequence[int]) -> Expr:
    """The window's `WindowTaps`, in constant tables."""
    footprint, last = reduction.footprint().reshape([axis.kernel for axis in blocks.axes]), blocks.axes[-1]
    distances = [axis.dilation * pitch for axis, pitch in zip(blocks.axes, pitches, strict=True)]
    runs = runs_of(footprint, distances)
    changes = changes_of(footprint, distances, last.stride) if blocks.extents[-1] > 1 else np.zeros((0, 2), int)
    tables = (blocks.builder.table(hint, [*rows.flat] or [0]) for hint, rows in (("runs", runs), ("changes", changes)))
    return call("window_taps", next(tables), len(runs), last.dilation, next(tables), len(changes), last.stride)


def _listed_at_run_time(reduction: WindowReduction, blocks: _Blocks, pitches: Sequence[int]) -> Expr:
    builder, (*outer, length) = blocks.builder, [axis.full_taps for axis in blocks.axes]
    most_rows = product(_longest(axis).kernel for axis in blocks.axes[:-1])
    runs, changes = (blocks.kernel.allocate(hint, dtypes.int32, 2 * most_rows) for hint in ("runs", "changes"))
    with builder.loop("row", rows := builder.let("rows", product(outer))) as row:
        start = builder.let("start", flatten([*(builder.split("tap", row, outer) if outer else []), 0], blocks.spans))
        builder.assign_state(
            [runs[2 * row], runs[2 * row + 1], changes[2 * row], changes[2 * row + 1]],
            (start, length, start, start + length),
        )
    return call("window_taps", runs, rows, 1, changes, rows, 1)


def ranked_blocks(stage: Stage, processor: Processor) -> CpuFunction:
    reduction, selection = selection_of(stage, Feature.MOVING)
    axes = [*map(_longest, reduction.axes[: _pooled_axes(reduction)])]
    extents = [max(ceil_div(_HALOS_IN_A_BLOCK * axis.overlap, axis.stride), 1) for axis in axes]
    while product(a.span(n) for a, n in zip(axes, extents, strict=True)) > _USUAL_ELEMENTS and any(
        n * a.stride > max(a.overlap, a.stride) for a, n in zip(axes, extents, strict=True)
    ):
        extents = [max(n * 3 // 4, 1) for n in extents]
    inner = product(axis.span(n) for axis, n in zip(axes[:-1], extents, strict=False))
    extents[-1] = max(extents[-1], _FEWEST_OUTPUTS // (inner * axes[-1].stride))
    blocks = _Blocks(reduction, selection, processor, _evenly(reduction, extents))
    builder, size = blocks.builder, product(blocks.spans)
    pitches = [product(blocks.spans[number + 1 :]) for number in range(len(axes))]
    taps = (_listed_at_run_time if Feature.MOVING in reduction.features else _listed)(reduction, blocks, pitches)
    state = blocks.structure("RankedBlock", size, size * (36 + 16 * (not selection.ranks) + 1) + 512)
    with blocks.each_block() as (lengths, spans, channels), builder.loop("channel", channels) as channel:
        state("clear")
        with blocks.each_row(spans[:-1]) as row:
            at = builder.let("at", flatten([*row, 0], blocks.spans))
            first = builder.let("first", at * blocks.group + channel)
            state(f"add_row<{blocks.group}>", at, blocks.keys + first, blocks.tallies + first, spans[-1])
        state("rank")
        with blocks.each_row(lengths[:-1]) as row:
            builder.checkpoint(lengths[-1] * product(axis.kernel for axis in axes[:-1]) + axes[-1].kernel)
            origin = sum(at * axis.stride * pitch for at, axis, pitch in zip(row, axes, pitches, strict=False))
            state("select", taps, origin, lengths[-1], blocks.selected(row, channel))
    return blocks.kernel


def column_histograms(stage: Stage, processor: Processor) -> CpuFunction:
    reduction, selection = selection_of(stage, Feature.MOVING)
    own, axes = reduction.axes[: _pooled_axes(reduction)], [*map(_longest, reduction.axes[: _pooled_axes(reduction)])]
    require(selection.types[1].nbytes == 1 and selection.ranks, "it is not a rank of 8-bit values")
    require(reduction.stencil is None and len(axes) > 1, "the window is not a box of several axes")
    *outer, down, across = axes
    require(across.stride == across.dilation == down.dilation == 1 and down.overlap, "the window is strided or dilated")
    require(product(axis.kernel for axis in axes) <= _MOST_HISTOGRAM_TAPS, "a bin could overflow")
    require(across.kernel > 2, "the window is narrow")
    extents = [
        *[1] * len(outer),
        max(_HISTOGRAM_HEIGHT, 4 * down.overlap) // down.stride + 1,
        max(_HISTOGRAM_WIDTH, 3 * across.overlap),
    ]
    blocks = _Blocks(reduction, selection, processor, _evenly(reduction, extents))
    builder, width = blocks.builder, blocks.spans[-1]
    state = blocks.structure("ColumnHistograms", width, 32 * 17 * (width + 2))
    with blocks.each_block() as (lengths, spans, channels), builder.loop("channel", channels) as channel:

        def change_rows(first: Int, count: Int, sign: int) -> None:
            with blocks.each_row([*(axis.full_taps for axis in own[:-2]), count]) as (*taps, row):
                at = [*(tap * axis.dilation for tap, axis in zip(taps, outer, strict=True)), first + row, 0]
                offset = builder.let("first", flatten(at, blocks.spans) * blocks.group + channel)
                state(f"change_row<{blocks.group}, {sign}>", blocks.keys + offset, blocks.tallies + offset, spans[-1])

        state("clear")
        change_rows(0, own[-2].overlap, 1)
        with builder.loop("row", lengths[-2]) as row:
            builder.checkpoint(width * 16)
            change_rows(row * down.stride + own[-2].overlap, down.stride, 1)
            state("select", own[-1].full_taps, lengths[-1], blocks.selected([*[0] * len(outer), row], channel))
            change_rows(row * down.stride, down.stride, -1)
    return blocks.kernel
