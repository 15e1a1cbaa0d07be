"""Unpooling: each value claims its position, the last claim wins, and each position fetches its winner.

The atomic is an integer maximum, so the result does not depend on the order of the threads.
"""

from __future__ import annotations

from functools import partial

from hidet.ir import expr
from hidet.ir.type import DataType

from ..access import Scalars, load, store
from ..analysis.routes import Route, route_of
from ..integers import Int, ceil_div, least, most
from ..ir import Builder, carrier, within
from ..stage import Stage, require
from .cost import Card
from .kernel import THREADS, Candidate, CudaKernel, Offer, split

_PER_THREAD = 4  # loads in flight
_NO_CLAIM = -1


def _offsets(kernel: CudaKernel, total: Int, counter: DataType) -> tuple[Builder, list[Int]]:
    """Each thread's elements, a block apart. Spare ones repeat the last, which changes nothing."""
    builder, block, thread = kernel.launch(ceil_div(total, THREADS * _PER_THREAD), THREADS, counter)
    first = builder.let("first", expr.Cast(block, counter) * (THREADS * _PER_THREAD) + thread)
    last = builder.let("last", total - 1)
    return builder, [builder.let("at", least(first + n * THREADS, last)) for n in range(_PER_THREAD)]


def _build(route: Route, kernel: CudaKernel) -> None:
    channels, output, inputs = route.channels, route.output, route.planes * route.count * route.channels
    counter = kernel.index_type(most(inputs, output.length) // 2)
    winners = kernel.workspace(counter, output.length)

    builder, offsets = _offsets(kernel, output.length, counter)
    for offset in offsets:
        store(builder, winners, offset, _NO_CLAIM)

    builder, offsets = _offsets(kernel, inputs, counter)
    positions = [Scalars(builder, {route.offset: offset}, {})(route.index) for offset in offsets]
    size, width = builder.let("size", route.size), builder.let("channels", channels)
    for offset, position in zip(offsets, positions, strict=True):
        plane, _, channel = (builder.let("at", at) for at in split(builder, offset, [0, route.count, channels]))
        with builder.when(within(position, size)):
            builder.do("raise_to", winners + ((plane * size + builder.let("at", position)) * width + channel), offset)

    builder, offsets = _offsets(kernel, output.length, counter)
    found = [load(builder, winners, offset) for offset in offsets]
    values = [builder.var("value", carrier(output.dtype), expr.convert(0)) for _ in offsets]
    for winner, value in zip(found, values, strict=True):
        with builder.when(winner != _NO_CLAIM):
            builder.assign(value, Scalars(builder, {route.offset: winner}, {})(route.value))
    for offset, value in zip(offsets, values, strict=True):
        store(builder, output.pointer, offset, value)


def claims(stage: Stage, card: Card) -> Offer:
    route = route_of(stage)
    require(not route.adds, "the values sent to a position are added")
    return Offer("exact", [Candidate("three passes", partial(_build, route))])
