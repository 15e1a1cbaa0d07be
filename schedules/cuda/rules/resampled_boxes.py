"""Boxes that are resampled into bins, and the gradient of that, on CUDA. A thread's channels share its taps.

The gradient is a gather, so it needs no atomics. A warp has a tile of pixels, and tests 32 boxes at a time against it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.resampling import Resampling, TapList, resampling_of
from ...ir.builder import Builder, all_of, choose, negated
from ...ir.evaluator import Evaluator
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, most, power_of_two_from, round_up
from ...ir.monoid import Folding
from ...ir.stage import Stage, Tensor
from ...nodes import weighed
from ...shared.access import load, store
from ...shared.box_taps import BoxTaps
from ..cost import WARP, GpuModel
from ..emit.warps import fold_group
from ..kernel import THREADS, Candidate, LaunchSequence, Offer

_CHANNELS, _CHANNELS_OF_A_GRADIENT = 16, 32
_TILE = (4, 8)
_MOST_HELD_TAPS, _RUNS_FOR_HELD_TAPS = 8, 8


class _ChannelRun:
    """A thread's totals, for `count` channels from `first` on. Past the last channel, they repeat it."""

    def __init__(self, builder: Builder, resampling: Resampling, first: Int, count: int) -> None:
        self._builder, self._resampling, self._folding = builder, resampling, Folding(builder, resampling.monoid)
        self._first, self._real = first, builder.let("real", resampling.image.sizes[1] - first)
        self._totals = [self._folding.accumulator() for _ in range(count)]

    def _offsets(self, tensor: Tensor, number: Int, place: Sequence[Int], is_whole: bool) -> list[Int]:
        """In a whole run, the channels' offsets from the first are constants."""
        (_, channels, height, width), lanes = tensor.sizes, range(len(self._totals))
        start = self._builder.let("start", ((number * channels + self._first) * height + place[0]) * width + place[1])
        return [start + (lane if is_whole else least(lane, self._real - 1)) * (height * width) for lane in lanes]

    def add(self, tensor: Tensor, number: Int, taps: Sequence[Sequence[Expr]]) -> None:
        """A tap is a row, a column and a weight. The usual case, a whole run and no weight of 0, has its own code."""
        builder, resampling = self._builder, self._resampling
        is_usual = builder.var(
            "is_usual", dtypes.boolean, all_of(self._real >= len(self._totals), *(tap[2] != 0 for tap in taps))
        )
        for usual in (True, False):
            with builder.when(is_usual if usual else negated(is_usual)):
                for *place, weight in taps:
                    offsets = self._offsets(
                        tensor, number, [expr.Cast(expr.convert(at), dtypes.int64) for at in place], usual
                    )
                    values = [load(builder, tensor.pointer, offset) for offset in offsets]
                    element = (expr.Multiply if usual else weighed)(resampling.element, weight)
                    for total, value in zip(self._totals, values, strict=True):
                        self._folding.update(total, (Evaluator(builder, 1, {resampling.loaded: value})(element),))

    def fold_lanes(self, lane: Expr, group: int) -> None:
        for total in self._totals:
            fold_group(self._folding, total, lane, group, False)

    def store(self, tensor: Tensor, number: Int, place: Sequence[Int]) -> None:
        offsets = self._offsets(tensor, number, place, True)
        for lane, (total, offset) in enumerate(zip(self._totals, offsets, strict=True)):
            with self._builder.when(lane < self._real):
                store(self._builder, tensor.pointer, offset, total[0])


def _forward(resampling: Resampling, kernel: LaunchSequence) -> None:
    """A warp has a row of bins, whose lanes share out their columns. So a load reads along one row of the image.

    Taps cost far more to compute than to apply. If a lane has few, it keeps them in registers for several runs.
    """
    (down, across), (boxes, channels, *_) = resampling.axes, resampling.pooled.sizes
    group, held = max(WARP // power_of_two_from(across.bins), 1), 0
    if isinstance(across.count, int) and isinstance(down.count, int):
        group = math.gcd(group, across.count)
        held = down.count * across.count // group
    held, runs = (held, _RUNS_FOR_HELD_TAPS) if 0 < held <= _MOST_HELD_TAPS else (0, 1)
    extents = [boxes, ceil_div(channels, _CHANNELS * runs), down.bins, round_up(across.bins * group, WARP)]
    builder, (box, *rest) = kernel.each_job(extents, THREADS, dtypes.int64)
    with builder.when(box < boxes):
        taps, (part, row_of_bins, lane) = BoxTaps(builder, resampling, box), (builder.let("at", at) for at in rest)
        image, place = taps.image(), (row_of_bins, builder.let("bin", least(lane // group, across.bins - 1)))

        def each_tap(visit: Callable[[Sequence[Expr]], None]) -> None:
            with (
                taps.each_tap(across, place[1], bool(held), lane % group, group) as (column, second),
                taps.each_tap(down, place[0], bool(held)) as (row, first),
            ):
                visit((row, column, builder.var("weight", resampling.dtype, expr.Multiply(first, second))))

        kept = _kept(builder, each_tap, [dtypes.int32, dtypes.int32, resampling.dtype], held) if held else []
        with builder.loop("run", least(ceil_div(channels, _CHANNELS) - part * runs, runs) if held else 1, 1) as run:
            totals = _ChannelRun(builder, resampling, (part * runs + run) * _CHANNELS, _CHANNELS)
            if held:
                totals.add(resampling.image, image, kept)
            else:
                each_tap(lambda tap: totals.add(resampling.image, image, [tap]))
            totals.fold_lanes(lane, group)
            with builder.when(all_of(lane % group == 0, lane < across.bins * group)):
                totals.store(resampling.pooled, box, place)


def _kept(builder: Builder, each_tap: Callable[..., None], types: Sequence[DataType], count: int) -> list[State]:
    arrays, number = (
        [builder.array("kept", dtype, count) for dtype in types],
        builder.var("number", dtypes.int32, expr.convert(0)),
    )

    def keep(tap: Sequence[Expr]) -> None:
        builder.assign_state([array[number] for array in arrays], tuple(map(expr.Cast, tap, types)))
        builder.assign(number, number + 1)

    each_tap(keep)
    return [
        tuple(builder.var("tap", dtype, array[at]) for dtype, array in zip(types, arrays, strict=True))
        for at in range(count)
    ]


class _Reaches:
    """For each box: its image, and then along each axis the first and the last position of the box and of each bin."""

    def __init__(self, kernel: LaunchSequence, resampling: Resampling) -> None:
        self._boxes, self._axes = resampling.pooled.sizes[0], resampling.axes
        self._table = kernel.workspace(dtypes.int64, self._boxes * (1 + sum(2 + 2 * axis.bins for axis in self._axes)))
        builder, (box,) = kernel.each_job([self._boxes], WARP, dtypes.int64)
        with builder.when(box < self._boxes):
            taps = BoxTaps(builder, resampling, box)
            store(builder, self._table, box, taps.image())
            for axis in self._axes:
                whole = self._empty(builder, axis)
                with builder.loop("bin", axis.bins) as number:
                    own = self._empty(builder, axis)
                    with taps.each_tap(axis, number) as (position, _):
                        for ends in (whole, own):
                            builder.assign_state(ends, (least(ends[0], position), most(ends[1], position)))
                    self._store(builder, axis, box, number, own)
                self._store(builder, axis, box, -1, whole)

    @staticmethod
    def _empty(builder: Builder, axis: TapList) -> State:
        return tuple(builder.var("end", dtypes.int64, expr.convert(n)) for n in (axis.size, -1))

    def _offset(self, axis: TapList, box: Int, number: Int, side: int) -> Int:
        before = 0 if axis is self._axes[0] else 2 + 2 * self._axes[0].bins
        return (before + 3 + 2 * number + side) * self._boxes + box

    def _store(self, builder: Builder, axis: TapList, box: Int, number: Int, ends: State) -> None:
        for side, end in enumerate(ends):
            store(builder, self._table, self._offset(axis, box, number, side), end)

    def image(self, builder: Builder, box: Int) -> Expr:
        return load(builder, self._table, box)

    def meets(self, builder: Builder, axis: TapList, box: Int, number: Int, first: Int, last: Int) -> Expr:
        """Whether this bin, or with -1 the box, may have a tap from `first` to `last`."""
        low, high = (load(builder, self._table, self._offset(axis, box, number, side)) for side in (0, 1))
        return expr.BitwiseAnd(low <= last, first <= high)


def _backward(resampling: Resampling, kernel: LaunchSequence) -> None:
    reaches, axes, (batch, channels, *sizes) = _Reaches(kernel, resampling), resampling.axes, resampling.image.sizes
    extents = [batch, ceil_div(channels, _CHANNELS_OF_A_GRADIENT), *map(ceil_div, sizes, _TILE), WARP]
    builder, (image, *rest) = kernel.each_job(extents, THREADS, dtypes.int64)
    (run, *tile, lane), boxes = (builder.let("at", at) for at in rest), resampling.pooled.sizes[0]
    corner = [builder.let("corner", at * length) for at, length in zip(tile, _TILE, strict=True)]
    pixel = [
        builder.let("pixel", at + step) for at, step in zip(corner, (lane // _TILE[1], lane % _TILE[1]), strict=True)
    ]
    totals = _ChannelRun(builder, resampling, run * _CHANNELS_OF_A_GRADIENT, _CHANNELS_OF_A_GRADIENT)

    def weight_of(taps: BoxTaps, box: Int, side: int, number: Int) -> Expr:
        total = builder.var("weight", resampling.dtype, expr.convert(0))
        is_near = reaches.meets(builder, axes[side], box, number, pixel[side], pixel[side])
        with builder.when(is_near), taps.each_tap(axes[side], number) as (position, weight):
            builder.assign(total, expr.Add(total, choose(position == pixel[side], weight, 0)))
        return total

    with builder.loop("turn", ceil_div(boxes, WARP)) as turn:
        tested = builder.let("tested", least(turn * WARP + lane, boxes - 1))
        meets = [
            reaches.meets(builder, a, tested, -1, at, at + (n - 1))
            for a, at, n in zip(axes, corner, _TILE, strict=True)
        ]
        is_hit = all_of(turn * WARP + lane < boxes, reaches.image(builder, tested) == image, *meets)
        hits = builder.var("hits", dtypes.uint32, call("lanes_where", is_hit))
        with builder.while_(hits > 0):
            box = builder.let("box", turn * WARP + call("lowest_bit", hits))
            builder.assign(hits, hits & (hits - 1))
            taps, weights = BoxTaps(builder, resampling, box), builder.array("weights", resampling.dtype, axes[1].bins)
            builder.each(
                "bin", axes[1].bins, lambda number: builder.assign(weights[number], weight_of(taps, box, 1, number))
            )
            with (
                builder.loop("bin", axes[0].bins) as down,
                builder.when((weight := weight_of(taps, box, 0, down)) > 0),
                builder.loop("bin", axes[1].bins) as across,
            ):
                both = builder.var("weight", resampling.dtype, expr.Multiply(weight, weights[across]))
                with builder.when(both > 0):
                    totals.add(resampling.pooled, box, [(down, across, both)])
    with builder.when(all_of(image < batch, *(at < size for at, size in zip(pixel, sizes, strict=True)))):
        totals.store(resampling.image, image, pixel)


def resampled_boxes(stage: Stage, card: GpuModel) -> Offer:
    resampling = resampling_of(stage)
    label, build = (
        ("a warp for each tile", _backward) if resampling.is_transposed else ("a warp for each row of bins", _forward)
    )
    return Offer("resampled boxes", [Candidate(label, partial(build, resampling))])
