"""Tasks that follow indices or boxes. All are in gather form: each output is defined on its own."""

from __future__ import annotations

from collections.abc import Callable

from hidet.ir.compute import tensor_input

from graph_ops import scalar
from graph_ops.definitions.dtypes import widened
from graph_ops.definitions.reducers import Average, Extreme
from graph_ops.definitions.specs import IndexSpec
from graph_ops.definitions.tasks import grid, index_var, monoid_of, size_symbol
from schedules.general import guarded
from schedules.ir import Expr, all_of, call, within
from schedules.task import KernelTask, Monoid, RouteTask
from schedules.window import Int, ceil_div, channel_count, flatten, least, most, product, spatial

_FARTHEST_CORNER = 2.0**29  # keeps the arithmetic on any box, even an infinite one, inside int64


def _routed(task: RouteTask, monoid: Monoid | None, values: Int, outputs: Int, channels: int) -> RouteTask:
    task.monoid, task.values_per_plane, task.outputs_per_plane, task.channels = monoid, values, outputs, channels
    return task


def unpool(spec: IndexSpec, sizes: list[Expr]) -> KernelTask:
    planes, (count, size), channels = size_symbol("planes"), (a.size for a in spec.axes[:2]), channel_count(spec.axes)
    values = tensor_input("values", spec.dtype, [planes, count, channels])
    indices = tensor_input("indices", spec.index_dtype, [planes, count, channels])
    plane, position, channel, source = map(index_var, ("plane", "position", "channel", "source"))
    hit = scalar.where(indices[plane, source, channel] == position, source, -1)
    (last,) = monoid_of(Extreme(), "int64").fold(source, count, (hit,))
    value = guarded(last >= 0, values[plane, last, channel], scalar.cast(0, spec.dtype))
    output = grid("result", [planes, size, channels], [plane, position, channel], value, spec.dtype)
    return _routed(RouteTask("unpool", [values, indices], [output], [planes, *sizes]), None, count, size, channels)


def take(spec: IndexSpec, sizes: list[Expr]) -> KernelTask:
    planes, (size, count), channels = size_symbol("planes"), (a.size for a in spec.axes[:2]), channel_count(spec.axes)
    values = tensor_input("values", spec.dtype, [planes, size, channels])
    indices = tensor_input("indices", spec.index_dtype, [planes, count, channels])
    plane, position, channel = map(index_var, ("plane", "position", "channel"))
    index = indices[plane, position, channel]
    value = guarded(within(index, size), values[plane, index, channel], scalar.cast(0, spec.dtype))
    output = grid("result", [planes, count, channels], [plane, position, channel], value, spec.dtype)
    return KernelTask("take", [values, indices], [output], [planes, *sizes])


def extreme_gradient(spec: IndexSpec, sizes: list[Expr]) -> KernelTask:
    """Each element sums the gradients of the windows that chose it, in the windows' order."""
    planes, pooled = size_symbol("planes"), spatial(spec.axes)
    gradient = tensor_input("gradient", spec.dtype, [planes, *(axis.out for axis in spec.axes)])
    indices = tensor_input("indices", spec.index_dtype, gradient.shape)
    plane, coords = index_var("plane"), [index_var("at") for _ in spec.axes]
    position = flatten(coords[: len(pooled)], [axis.size for axis in pooled])
    adding = monoid_of(Average(), spec.dtype)
    reaches = [axis.transposed().reach(coord) for axis, coord in zip(pooled, coords, strict=False)]
    # One flat fold, not one for each axis, so that a scatter in output order gives the same bits.
    flat, window = index_var("window"), list(coords)
    rest = flat
    for number in reversed(range(len(pooled))):
        first, taps = reaches[number]
        window[number] = first + rest % most(taps, 1) * pooled[number].transposed().step
        rest = rest // most(taps, 1)
    share = scalar.where(indices[(plane, *window)] == position, gradient[(plane, *window)], 0)
    (total,) = adding.fold(flat, product(taps for _, taps in reaches), (share,))
    output = grid("result", [planes, *(axis.size for axis in spec.axes)], [plane, *coords], total, spec.dtype)
    task = RouteTask("extreme_gradient", [gradient, indices], [output], [planes, *sizes])
    counts = product(axis.out for axis in pooled), product(axis.size for axis in pooled)
    return _routed(task, adding, *counts, channel_count(spec.axes))


def roi_max(spec: IndexSpec, sizes: list[Expr]) -> KernelTask:
    boxes, batch, channels = map(size_symbol, ("boxes", "batch", "channels"))
    image = tensor_input("image", spec.dtype, [batch, channels, *(axis.size for axis in spec.axes)])
    rois = tensor_input("rois", spec.index_dtype, [boxes, 5])
    box, channel, *coords = map(index_var, ("box", "channel", "row", "column"))

    def whole_number(value: Expr) -> Expr:
        near = scalar.maximum(scalar.minimum(value, _FARTHEST_CORNER), -_FARTHEST_CORNER)
        return scalar.cast(scalar.where(scalar.is_nan(value), -1, near), "int64")

    bins: list[tuple[Expr, Expr]] = []
    for axis, coord, field in zip(spec.axes, coords, (2, 1), strict=True):
        start, stop = (whole_number(call("round", rois[box, at] * spec.scale)) for at in (field, field + 2))
        length = most(stop - start + 1, 1)
        edges = start + coord * length // axis.out, start + ceil_div((coord + 1) * length, axis.out)
        low, high = (least(most(edge, 0), axis.size) for edge in edges)
        bins.append((low, high - low))
    item, largest = whole_number(rois[box, 0]), monoid_of(Extreme(), spec.dtype)
    row, column = index_var("row"), index_var("column")
    element = image[item, channel, bins[0][0] + row, bins[1][0] + column]
    (value,) = largest.fold(row, bins[0][1], largest.fold(column, bins[1][1], (element,)))
    value = guarded(
        all_of(within(item, batch), bins[0][1] > 0, bins[1][1] > 0), value, scalar.cast(0, widened(spec.dtype))
    )
    output = grid("result", [boxes, channels, *(a.out for a in spec.axes)], [box, channel, *coords], value, spec.dtype)
    return KernelTask("roi_max", [image, rois], [output], [boxes, batch, channels, *sizes])


DEFINITIONS: dict[str, Callable[[IndexSpec, list[Expr]], KernelTask]] = {
    definition.__name__: definition for definition in (unpool, take, extreme_gradient, roi_max)
}
