"""Routing on the CPU. One thread fills a whole plane, in the definition's order, so it needs no atomics."""

from __future__ import annotations

from hidet.ir import dtypes, expr

from schedules.cpu.kernel import CpuKernel
from schedules.ir import call, carrier, is_half, stored_type
from schedules.rules import Declined, require
from schedules.task import KernelTask, RouteTask
from schedules.window import ceil_div, least

_ITEM_ELEMENTS = 4096


def scatter(task: KernelTask, vector_bytes: int) -> CpuKernel:
    if not isinstance(task, RouteTask):
        raise Declined("the task does not route values by index")
    kernel = CpuKernel(task)
    builder, (values, indices, output) = kernel.builder, kernel.pointers.values()
    dtype, channels, size = stored_type(output), task.channels, task.outputs_per_plane
    require(task.monoid is None or not is_half(dtype), "sums in place would round at every step")
    group = ceil_div(_ITEM_ELEMENTS, size * channels)
    with kernel.each_item(ceil_div(task.planes, group)) as item:
        first = builder.let("first", item * group)
        with builder.loop("plane", least(task.planes - first, group)) as step:
            plane = builder.offset_pointer("plane", output, (first + step) * size * channels)
            builder.do("memset", plane, 0, size * channels * dtype.nbytes)
            with (
                builder.loop("source", task.values_per_plane, unroll=4) as source,
                builder.loop("channel", channels) as channel,
            ):
                at = builder.let("at", ((first + step) * task.values_per_plane + source) * channels + channel)
                index = builder.let("index", indices[at])
                value = builder.var("value", carrier(dtype), call("load<1>", values + at))
                with builder.when(expr.Cast(index, dtypes.uint64) < expr.Cast(expr.convert(size), dtypes.uint64)):
                    target = plane + (index * channels + channel)
                    if task.monoid is not None:
                        so_far = builder.var("so_far", dtype, call("load<1>", target))
                        (value,) = task.monoid.emit_combine(builder, (so_far,), (value,))
                    builder.do("store", target, value)
                if task.monoid is None:
                    with builder.otherwise():
                        builder.give(1)
    return kernel
