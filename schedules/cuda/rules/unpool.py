"""Unpooling: each value claims its position, the last claim wins, and each position fetches its winner.

The atomic is an integer maximum, so the result does not depend on the order of the threads. A thread block keeps the
claims on a tile of positions and channels in shared memory. A first pass finds which inputs name each tile, and a
pool's indices lie so near their windows that those are few. Tiny and huge planes keep their claims in a workspace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.scatter import BAD_INDEX, Scatter, scatter_of
from ...ir.builder import Builder, Condition, all_of, carrier, choose, negated, within
from ...ir.expressions import Expr, call
from ...ir.integers import Int, ceil_div, least, most
from ...ir.stage import Stage, require
from ...shared.access import Scalars, load, store
from ..cost import WARP, GpuModel
from ..kernel import SHARED_BYTES, THREADS, Candidate, LaunchSequence, Offer, shared_out, split

_PER_THREAD = 4  # how many loads each thread keeps in flight
_NO_CLAIM = -1
_TILE, _TILE_THREADS = SHARED_BYTES // 4, 512
_TILE_CHANNELS = 16  # a sector of halves
_MOST_TILES = 256  # along a plane; with indices in no order, each would read them all
_FEW_TILES = 2  # these read all of their plane's indices, which costs no more than a first pass
_LARGEST_PLANE = 1 << 29  # so that its offsets fit 32 bits
_SMALLEST_TILE = 1024  # with a smaller one, most of a thread block would idle


def _offsets(kernel: LaunchSequence, total: Int, counter: DataType) -> tuple[Builder, list[Int]]:
    """Launches a kernel, and gives each thread's offsets, a block apart. Those past the end repeat the last element."""
    builder, block, thread = kernel.launch(ceil_div(total, THREADS * _PER_THREAD), THREADS, counter)
    first = builder.let("first", expr.Cast(block, counter) * (THREADS * _PER_THREAD) + thread)
    last = builder.let("last", total - 1)
    return builder, [builder.let("at", least(first + n * THREADS, last)) for n in range(_PER_THREAD)]


def _fetched(builder: Builder, route: Scatter, winners: Sequence[Expr], first: Int = 0) -> list[Expr]:
    values = [builder.var("value", carrier(route.output.dtype), expr.convert(0)) for _ in winners]
    for winner, value in zip(winners, values, strict=True):
        with builder.when(winner != _NO_CLAIM):
            builder.assign(value, Scalars(builder, {route.offset: first + winner}, {})(route.routes[0][1]))
    return values


def _index_at(builder: Builder, route: Scatter, offset: Int) -> Expr:
    return Scalars(builder, {route.offset: offset}, {})(route.routes[0][0])


class _Tiles:
    def __init__(self, route: Scatter) -> None:
        self._route, channels = route, route.channels
        self.width = (
            ceil_div(channels, ceil_div(channels, _TILE_CHANNELS)) if isinstance(channels, int) else _TILE_CHANNELS
        )
        self.count = most(ceil_div(route.size, _TILE // self.width), 1)
        self._length = most(ceil_div(route.size, self.count), 1)

    def _input_ranges(self, kernel: LaunchSequence, serves: Condition) -> Expr:
        """For each tile, the last input that names it and, counted from the plane's end, the first."""
        route, entries = self._route, choose(serves, 2 * self._route.planes * self.count, 0)
        ranges = kernel.workspace(dtypes.int32, entries)
        builder, offsets = _offsets(kernel, entries, kernel.index_type(entries))
        for offset in offsets:
            store(builder, ranges, offset, _NO_CLAIM)

        elements, in_a_warp = route.count * route.channels, 2 * _PER_THREAD * WARP
        blocks = ceil_div(elements, in_a_warp * (THREADS // WARP))
        builder, block, thread = kernel.launch(choose(serves, route.planes * blocks, 0), THREADS, dtypes.int32)
        plane, number = split(builder, block, [0, blocks])
        plane, last = builder.let("plane", plane, dtypes.int64), builder.let("last", elements - 1)
        first = builder.let("first", least((number * THREADS + thread) // WARP * in_a_warp, last))
        places = (least(first + n + thread % WARP, last) for n in range(0, in_a_warp, WARP))
        positions = [_index_at(builder, route, plane * elements + at) for at in places]
        for position in positions:
            builder.check_index(position, route.size, BAD_INDEX)
        positions = [builder.let("at", most(least(position, route.size - 1), 0)) for position in positions]
        ends = []
        for extreme in (least, most):
            found = builder.let("end", reduce(extreme, positions))
            for step in range(WARP.bit_length() - 1):
                found = builder.let("end", extreme(found, call("shuffle_xor", found, 1 << step)))
            ends.append(builder.let("tile", found // builder.let("length", self._length)))
        with shared_out(builder, thread % WARP, WARP, ends[1] + 1 - ends[0]) as step:
            entry = expr.Add(ranges, 2 * (plane * self.count + ends[0] + step))
            builder.do("raise_to", entry, builder.let("input", least(first + (in_a_warp - 1), last) // route.channels))
            builder.do("raise_to", entry + 1, builder.let("input", route.count - 1 - first // route.channels))
        return ranges

    def build(self, kernel: LaunchSequence, serves: Condition) -> None:
        route, width, slices = self._route, self.width, ceil_div(self._route.channels, self.width)
        has_ranges = all_of(serves, self.count > _FEW_TILES)
        ranges = None if has_ranges is False else self._input_ranges(kernel, has_ranges)
        blocks = choose(serves, route.planes * self.count * slices, 0)
        builder, block, thread = kernel.launch(blocks, _TILE_THREADS, dtypes.int32)
        plane, tile, part = split(builder, block, [0, self.count, slices])
        plane, each = builder.let("plane", plane, dtypes.int64), builder.let("each", self._length)
        start, channels = builder.let("start", tile * each), builder.let("channels", route.channels)
        length = builder.let("length", least(route.size - start, each))
        first, count = (builder.var("inputs", dtypes.int32, expr.convert(n)) for n in (0, route.count))
        if ranges is not None:
            with builder.when(has_ranges):
                last, from_end = (load(builder, ranges, 2 * (plane * self.count + tile) + n) for n in range(2))
                builder.assign(first, route.count - 1 - from_end)
                builder.assign(count, most(last + 1 - first, 0))
        winners = builder.array("winners", dtypes.int32, _TILE, shared=True)
        # Spare threads repeat the work of the last row and the last channel.
        rows = _TILE_THREADS // width
        row, lane = (builder.let("at", at) for at in split(builder, thread, [0, width]))
        lane = builder.let("lane", least(lane, channels - 1 - part * width))
        inputs = builder.let("inputs", plane * route.count * channels + (part * width + lane), dtypes.int64)
        output = (plane * route.size + start) * channels + (part * width + lane)
        output = builder.offset_pointer("output", route.output.pointer, output)

        @contextmanager
        def turns(total: Int) -> Iterator[list[Int]]:
            last = builder.let("last", total - 1)
            with builder.loop("turn", ceil_div(total, rows * _PER_THREAD), unroll=1) as turn:
                numbers = (turn * _PER_THREAD + n for n in range(_PER_THREAD))
                yield [builder.let("at", least(number * rows + row, last)) for number in numbers]

        with turns(length) as places:
            for place in places:
                store(builder, winners, place * width + lane, _NO_CLAIM)
        builder.do("barrier")
        with turns(count) as places:
            offsets = [builder.let("offset", (first + place) * channels) for place in places]
            for offset, position in [(offset, _index_at(builder, route, inputs + offset)) for offset in offsets]:
                builder.check_index(position, route.size, BAD_INDEX)
                with builder.when(all_of(position >= start, position < start + length)):
                    builder.do(
                        "raise_to", expr.Add(winners, builder.let("at", position - start) * width + lane), offset
                    )
        builder.do("barrier")
        with turns(length) as places:
            found = [load(builder, winners, place * width + lane) for place in places]
            for place, value in zip(places, _fetched(builder, route, found, inputs), strict=True):
                store(builder, output, place * channels, value)


def _in_a_workspace(route: Scatter, kernel: LaunchSequence, serves: Condition) -> None:
    channels, output, inputs = route.channels, route.output, route.planes * route.count * route.channels
    counter = kernel.index_type(most(inputs, output.length) // 2)
    inputs, outputs = choose(serves, inputs, 0), choose(serves, output.length, 0)
    winners = kernel.workspace(counter, outputs)

    builder, offsets = _offsets(kernel, outputs, counter)
    for offset in offsets:
        store(builder, winners, offset, _NO_CLAIM)

    builder, offsets = _offsets(kernel, inputs, counter)
    positions = [_index_at(builder, route, offset) for offset in offsets]
    size, width = builder.let("size", route.size), builder.let("channels", channels)
    for offset, position in zip(offsets, positions, strict=True):
        plane, _, channel = (builder.let("at", at) for at in split(builder, offset, [0, route.count, channels]))
        builder.check_index(position, size, BAD_INDEX)
        with builder.when(within(position, size)):
            builder.do("raise_to", winners + ((plane * size + builder.let("at", position)) * width + channel), offset)

    builder, offsets = _offsets(kernel, outputs, counter)
    found = [load(builder, winners, offset) for offset in offsets]
    for offset, value in zip(offsets, _fetched(builder, route, found), strict=True):
        store(builder, output.pointer, offset, value)


def _build(route: Scatter, kernel: LaunchSequence) -> None:
    tiles = _Tiles(route)
    fits = all_of(
        route.size * tiles.width >= _SMALLEST_TILE,
        tiles.count <= _MOST_TILES,
        route.count <= 2 * route.size,
        route.size * route.channels < _LARGEST_PLANE,
    )
    if fits is not False:
        tiles.build(kernel, fits)
    if fits is not True:
        _in_a_workspace(route, kernel, negated(fits))


def claims(stage: Stage, card: GpuModel) -> Offer:
    route = scatter_of(stage)
    require(not route.adds, "the values sent to a position are added")
    return Offer("exact", [Candidate("claims", partial(_build, route))])
