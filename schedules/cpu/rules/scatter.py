"""Scatters on the CPU. One thread fills a whole plane, in the definition's order, so it needs no atomics."""

from __future__ import annotations

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.scatter import BAD_INDEX, Scatter, scatter_of
from ...instruction_sets import Processor
from ...ir.builder import STEPS_BETWEEN_CHECKPOINTS, carrier
from ...ir.expressions import Expr, call
from ...ir.integers import Int, ceil_div
from ...ir.stage import Stage, workspace
from ...shared.access import Scalars, load, store
from ..kernel import CpuFunction

IN_WINDOW_ORDER = "in window order"  # the name of the pass
_ITEM_ELEMENTS = 4096
_MOST_FLOAT32_ADDITIONS = 160  # each addition can lose 6e-8 of the total


def _summed_as(route: Scatter) -> DataType:
    dtype, most = route.output.dtype, route.most_values or route.count
    is_long = not isinstance(most, int) or most > _MOST_FLOAT32_ADDITIONS
    return dtype if not route.adds else dtypes.float64 if is_long and dtype.is_float() else carrier(dtype)


def _sums(kernel: CpuFunction, route: Scatter, dtype: DataType, number: Int) -> Expr:
    """An accumulator plane in a wider type than the output's. A small one goes in scratch, where it stays in cache."""
    length = route.size * route.channels
    if isinstance(length, int) and length * dtype.nbytes <= kernel.processor.l2:
        return kernel.allocate("sums", dtype, length)
    kernel.workspaces.append(workspace(dtype, [route.planes, length]))
    return kernel.builder.offset_pointer("sums", kernel.workspaces[-1].pointer, number * length)


def _narrow(kernel: CpuFunction, sums: Expr, plane: Expr, length: Int, dtype: DataType) -> None:
    builder, count = kernel.builder, kernel.processor.vector_bytes // dtype.nbytes
    builder.each(
        "vector",
        length // count,
        lambda n: builder.do("store", plane + n * count, call(f"load<{count}>", sums + n * count)),
    )
    builder.each(
        "rest", length % count, lambda n: store(builder, plane, length - 1 - n, load(builder, sums, length - 1 - n))
    )


def scatter(stage: Stage, processor: Processor) -> CpuFunction:
    """Sums that would round too often in the output's own type are made in a wider one."""
    route, kernel = scatter_of(stage), CpuFunction(processor)
    builder, channels, length, dtype = kernel.builder, route.channels, route.size * route.channels, _summed_as(route)
    kernel.order += [IN_WINDOW_ORDER] * (dtype == carrier(route.output.dtype))
    with kernel.each_of(route.planes, ceil_div(_ITEM_ELEMENTS, length)) as number:
        plane = builder.offset_pointer("plane", route.output.pointer, number * length)
        sums = plane if dtype == route.output.dtype else _sums(kernel, route, dtype, number)
        builder.do("memset", sums, 0, length * dtype.nbytes)
        with (
            builder.blocks(route.count, STEPS_BETWEEN_CHECKPOINTS) as (first, count),
            builder.loop("source", count, unroll=4) as source,
            builder.loop("channel", channels) as channel,
        ):
            offset = builder.let("at", (number * route.count + first + source) * channels + channel)
            scalars = Scalars(builder, {route.offset: offset}, {})
            for pair in route.routes:
                index, value = scalars.results(pair, [dtypes.int64, dtype])
                with builder.when(expr.Cast(index, dtypes.uint64) < expr.Cast(expr.convert(route.size), dtypes.uint64)):
                    target = index * channels + channel
                    store(builder, sums, target, expr.Add(load(builder, sums, target), value) if route.adds else value)
                if not route.adds:
                    with builder.otherwise():
                        builder.check_index(index, route.size, BAD_INDEX)
        if sums is not plane:
            _narrow(kernel, sums, plane, length, dtype)
    return kernel
