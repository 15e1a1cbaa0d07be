"""Routing on the CPU. One thread fills a whole plane, in the definition's order, so it needs no atomics."""

from __future__ import annotations

from hidet.ir import dtypes, expr

from ..access import Scalars, load, store
from ..analysis.routes import Route, route_of
from ..expressions import index_var
from ..integers import ceil_div
from ..ir import STEPS_BETWEEN_CHECKPOINTS, carrier, is_half
from ..rules import Split
from ..stage import Stage, Store, Tensor, workspace
from .kernel import CpuKernel, each_output

_ITEM_ELEMENTS = 4096
_MOST_FLOAT32_ADDITIONS = 160  # each can lose 6e-8 of the total


def _scattering(route: Route, output: Tensor) -> CpuKernel:
    kernel, channels = CpuKernel(), route.channels
    builder, length = kernel.builder, route.size * channels
    with kernel.each_of(route.planes, ceil_div(_ITEM_ELEMENTS, length)) as number:
        plane = builder.offset_pointer("plane", output.pointer, number * length)
        builder.do("memset", plane, 0, length * output.dtype.nbytes)
        with (
            builder.blocks(route.count, STEPS_BETWEEN_CHECKPOINTS) as (first, count),
            builder.loop("source", count, unroll=4) as source,
            builder.loop("channel", channels) as channel,
        ):
            offset = builder.let("at", (number * route.count + first + source) * channels + channel)
            scalars = Scalars(builder, {route.offset: offset}, {})
            index, value = scalars.results([route.index, route.value], [dtypes.int64, output.dtype])
            with builder.when(expr.Cast(index, dtypes.uint64) < expr.Cast(expr.convert(route.size), dtypes.uint64)):
                target = index * channels + channel
                store(builder, plane, target, expr.Add(load(builder, plane, target), value) if route.adds else value)
            if not route.adds:
                with builder.otherwise():
                    builder.do("READ_OUT_OF_RANGE")
    return kernel


def scatter(stage: Stage, vector_bytes: int) -> CpuKernel | Split:
    """Sums that would round too often in the output's own type are made in a workspace."""
    route = route_of(stage)
    output, most = route.output, route.most_values or route.count
    is_long = not isinstance(most, int) or most > _MOST_FLOAT32_ADDITIONS
    wide = dtypes.float64 if is_long and output.dtype.is_float() else carrier(output.dtype)
    if not route.adds or wide == output.dtype or (is_half(output.dtype) and not is_long and most == 1):
        return _scattering(route, output)
    sums, at = workspace(wide, output.sizes), index_var("at")
    kernel = _scattering(route, sums)
    kernel.workspaces.append(sums)
    return Split(
        [kernel, each_output(Stage((at,), (output.length,), (Store(output, at, sums.at_checked_offset(at)),)))]
    )
