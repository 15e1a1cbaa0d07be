"""Unpooling: each value claims its position, the last claim wins, and each position fetches its winner.

The atomic is an integer maximum, so the result does not depend on the order of the threads.
"""

from __future__ import annotations

from functools import partial

from hidet.ir import dtypes

from ..access import Scalars, load, store
from ..analysis.routes import Route, route_of
from ..ir import within
from ..stage import Stage, require
from .kernel import Candidate, CudaKernel


def _build(route: Route) -> CudaKernel:
    kernel, channels, output = CudaKernel(), route.channels, route.output
    winners = kernel.workspace(dtypes.int64, output.length)
    with kernel.each_element(output.length) as (builder, index):
        store(builder, winners, index, -1)
    with kernel.each_element(route.planes * route.count * channels) as (builder, index):
        plane, _, channel = builder.split("at", index, [route.planes, route.count, channels])
        position = Scalars(builder, {route.offset: index}, {})(route.index)
        with builder.when(within(position, route.size)):
            builder.do("raise_to", winners + ((plane * route.size + position) * channels + channel), index)
    with kernel.each_element(output.length) as (builder, index):
        winner = load(builder, winners, index)
        with builder.when(winner >= 0):
            store(builder, output.pointer, index, Scalars(builder, {route.offset: winner}, {})(route.value))
        with builder.otherwise():
            store(builder, output.pointer, index, 0)
    return kernel


def claims(stage: Stage, architecture: str) -> list[Candidate]:
    route = route_of(stage)
    require(not route.adds, "the values sent to a position are added")
    return [Candidate("three passes", 1.0, partial(_build, route))]
