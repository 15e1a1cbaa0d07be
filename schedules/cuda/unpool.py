"""Unpooling: each value claims its position, the last claim wins, and each position fetches its winner.

The atomic is an integer maximum, so the result does not depend on the order of the threads. Claims are kept in shared
memory if a plane has few tiles, since each tile reads all of its plane's indices; otherwise in a workspace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.scatter import BAD_INDEX, Scatter, scatter_of
from ..ir.builder import Builder, Condition, all_of, carrier, choose, negated, within
from ..ir.expressions import Expr
from ..ir.integers import Int, ceil_div, is_exactly, least, most
from ..ir.stage import Stage, require
from ..shared.access import Scalars, load, store
from .cost import GpuModel
from .kernel import SHARED_BYTES, THREADS, Candidate, LaunchSequence, Offer, split

_PER_THREAD = 4  # how many loads each thread keeps in flight
_NO_CLAIM = -1
_TILE, _TILE_THREADS, _MOST_TILES = SHARED_BYTES // 4, 512, 8
_SMALLEST_PLANE = 1024  # with a smaller plane, most of a thread block would idle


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


def _in_shared_memory(route: Scatter, kernel: LaunchSequence, serves: Condition) -> None:
    tiles = most(ceil_div(route.size, _TILE), 1)
    builder, block, thread = kernel.launch(choose(serves, route.planes * tiles, 0), _TILE_THREADS, dtypes.int32)
    plane, tile = split(builder, block, [0, tiles])
    plane, each = builder.let("plane", plane, dtypes.int64), builder.let("each", ceil_div(route.size, tiles))
    start, inputs = builder.let("start", tile * each), builder.let("inputs", plane * route.count, dtypes.int64)
    length = builder.let("length", least(route.size - start, each))
    winners = builder.array("winners", dtypes.int32, _TILE, shared=True)
    output = builder.offset_pointer("output", route.output.pointer, plane * route.size + start)

    @contextmanager
    def turns(total: Int) -> Iterator[list[Int]]:
        last = builder.let("last", total - 1)
        with builder.loop("turn", ceil_div(total, _TILE_THREADS * _PER_THREAD), unroll=1) as turn:
            numbers = (turn * _PER_THREAD + n for n in range(_PER_THREAD))
            yield [builder.let("at", least(number * _TILE_THREADS + thread, last)) for number in numbers]

    with turns(length) as offsets:
        for offset in offsets:
            store(builder, winners, offset, _NO_CLAIM)
    builder.do("barrier")
    with turns(route.count) as offsets:
        positions = [Scalars(builder, {route.offset: inputs + offset}, {})(route.routes[0][0]) for offset in offsets]
        for offset, position in zip(offsets, positions, strict=True):
            builder.check_index(position, route.size, BAD_INDEX)
            with builder.when(all_of(position >= start, position < start + length)):
                builder.do("raise_to", expr.Add(winners, builder.let("at", position - start)), offset)
    builder.do("barrier")
    with turns(length) as offsets:
        found = [load(builder, winners, offset) for offset in offsets]
        for offset, value in zip(offsets, _fetched(builder, route, found, inputs), strict=True):
            store(builder, output, offset, value)


def _in_a_workspace(route: Scatter, kernel: LaunchSequence, serves: Condition) -> None:
    channels, output, inputs = route.channels, route.output, route.planes * route.count * route.channels
    counter = kernel.index_type(most(inputs, output.length) // 2)
    inputs, outputs = choose(serves, inputs, 0), choose(serves, output.length, 0)
    winners = kernel.workspace(counter, outputs)

    builder, offsets = _offsets(kernel, outputs, counter)
    for offset in offsets:
        store(builder, winners, offset, _NO_CLAIM)

    builder, offsets = _offsets(kernel, inputs, counter)
    positions = [Scalars(builder, {route.offset: offset}, {})(route.routes[0][0]) for offset in offsets]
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
    sizes = route.size >= _SMALLEST_PLANE, route.size <= _MOST_TILES * _TILE, route.count <= 2 * route.size
    fits = all_of(is_exactly(route.channels, 1), *sizes)
    if fits is not False:
        _in_shared_memory(route, kernel, fits)
    if fits is not True:
        _in_a_workspace(route, kernel, negated(fits))


def claims(stage: Stage, card: GpuModel) -> Offer:
    route = scatter_of(stage)
    require(not route.adds, "the values sent to a position are added")
    return Offer("exact", [Candidate("claims", partial(_build, route))])
