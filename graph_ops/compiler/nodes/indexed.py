"""Compute nodes for the operators that read indices or random samples. Each is written as a gather."""

from __future__ import annotations

import functools
from collections.abc import Callable

from hidet.ir import expr
from hidet.ir.compute import tensor_input
from hidet.ir.type import data_type

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import (
    Expr,
    Monoid,
    call,
    cast,
    fold,
    grid,
    index_var,
    latest,
    points_to,
    select,
    size_symbol,
    window,
    within,
)
from graph_ops._schedules.window import Axis, Carried, channel_count, flatten, least, most, product, spatial
from graph_ops.compiler.nodes.bounded import Ranged, with_arrays
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.pooling import fold_window, monoid_of
from graph_ops.definitions.dtypes import widened
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.indices import with_indices
from graph_ops.definitions.reducers.statistics import Extreme, Sum
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import IndexSpec

_FARTHEST_CORNER = 2.0**29  # keeps the arithmetic on any box, even an infinite one, inside int64


def _traced(reducer: Reducer, spec: IndexSpec) -> TracedReducer:
    return TracedReducer.of(reducer, [widened(spec.dtype)], spec.dtype)


def whole_number(value: Expr) -> Expr:
    near = call("maximum", call("minimum", value, _FARTHEST_CORNER), -_FARTHEST_CORNER)
    return cast(select(value != value, -1, near), "int64")


def unpool(spec: IndexSpec, sizes: list[Expr]) -> Definition:
    planes, (count, size), channels = size_symbol("planes"), (a.size for a in spec.axes[:2]), channel_count(spec.axes)
    values = tensor_input("values", spec.dtype, [planes, count, channels])
    indices = tensor_input("indices", spec.index_dtype, [planes, count, channels])
    plane, position, channel, source = map(index_var, ("plane", "position", "channel", "source"))
    named, zero = points_to(indices[plane, source, channel], position), cast(0, spec.dtype)
    state = select(named, 1, 0), select(named, values[plane, source, channel], zero)
    _, value = fold(latest(spec.dtype), {source: count}, state)
    output = grid("result", [planes, size, channels], [plane, position, channel], value, spec.dtype)
    return Definition([values, indices], [output], [planes, *sizes])


def take(spec: IndexSpec, sizes: list[Expr]) -> Definition:
    planes, (size, count), channels = size_symbol("planes"), (a.size for a in spec.axes[:2]), channel_count(spec.axes)
    values = tensor_input("values", spec.dtype, [planes, size, channels])
    indices = tensor_input("indices", spec.index_dtype, [planes, count, channels])
    plane, position, channel = map(index_var, ("plane", "position", "channel"))
    index = indices[plane, position, channel]
    value = select(within(index, size), values[plane, index, channel], cast(0, spec.dtype))
    output = grid("result", [planes, count, channels], [plane, position, channel], value, spec.dtype)
    return Definition([values, indices], [output], [planes, *sizes])


def _gathered_along(number: int, spec: IndexSpec, gradient: Expr, index: Expr, is_last: bool) -> list[Expr]:
    """Gathers one axis, where the earlier ones are done. Gives the gradients, and then their indices unless `is_last`.

    Two windows that differ only along this axis, and chose the same position on it, chose the same element.
    """
    lengths = [axis.size if n < number else axis.out for n, axis in enumerate(spec.axes)]
    axes: list[Axis] = [Carried(length, length) for length in lengths]
    axes[number], sizes = spec.axes[number].transposed(), [axis.size for axis in spatial(spec.axes)]
    plane, coords, inner = index_var("plane"), [index_var("at") for _ in axes], product(sizes[number + 1 :])
    tap, position = index_var("tap"), flatten(coords[: number + 1], sizes[: number + 1])
    at = (plane, *coords[:number], tap, *coords[number + 1 :])
    chosen = index[at] if is_last else select(index[at] < 0, -1, index[at] // cast(inner, spec.index_dtype))
    is_chosen, wide = points_to(chosen, position), widened(spec.dtype)
    monoids = [monoid_of(_traced(Sum(), spec))]
    state = [select(is_chosen, gradient[at], 0)]
    if not is_last:
        none = expr.Constant(-1, data_type(spec.index_dtype))
        monoids.append(Monoid.of([none], lambda a, b: [call("maximum", *a, *b)], commutative=True, idempotent=True))
        state.append(select(is_chosen, index[at], none))
    totals = fold(Monoid.side_by_side(monoids), {tap: window(axes[number], coords[number])}, state)
    shape = [gradient.shape[0], *(axis.out for axis in axes)]
    dtypes = spec.dtype if is_last else wide, spec.index_dtype
    return [grid("result", shape, [plane, *coords], *pair) for pair in zip(totals, dtypes, strict=False)]


def extreme_gradient(spec: IndexSpec, sizes: list[Expr]) -> Definition:
    """Each element sums the gradients of the windows whose index points to it, in a fixed order."""
    planes, pooled = size_symbol("planes"), spatial(spec.axes)
    shape = [planes, *(axis.out for axis in spec.axes)]
    gradients = [tensor_input("gradient", spec.dtype, shape) for _ in range(spec.routes)]
    indices = [tensor_input("indices", spec.index_dtype, shape) for _ in gradients]
    if spec.routes_by_axis:
        gathered = [*gradients, *indices]
        for number in range(len(pooled)):
            gathered = _gathered_along(number, spec, gathered[0], gathered[1], number == len(pooled) - 1)
        return Definition([*gradients, *indices], gathered, [planes, *sizes])
    plane, coords = index_var("plane"), [index_var("at") for _ in spec.axes]
    position = flatten(coords[: len(pooled)], [axis.size for axis in pooled])
    bounds, (axes,) = with_arrays(spec.axes)
    has_one_window = isinstance(axes[0], Ranged) and axes[0].bounds.are_disjoint

    def share(window: list[Expr]) -> list[Expr]:
        at, shares = (plane, *window), []
        for index, gradient in zip(indices, gradients, strict=True):
            if has_one_window:  # a plain comparison then lets a row's channels share a vector
                shares.append(select(index[at] == cast(position, spec.index_dtype), gradient[at], 0))
            else:
                shares.append(select(points_to(index[at], position), gradient[at], 0))
        return [functools.reduce(expr.Add, shares)]

    adding = monoid_of(_traced(Sum(), spec))
    (total,) = fold_window(adding, [axis.transposed() for axis in axes], coords, share)
    output = grid("result", [planes, *(axis.size for axis in spec.axes)], [plane, *coords], total, spec.dtype)
    return Definition([*gradients, *indices, *bounds], [output], [planes, *sizes])


def fractional_max(spec: IndexSpec, sizes: list[Expr]) -> Definition:
    """As on PyTorch's CPU, window starts are computed in the samples' type, and in 2-D the width's sample is first."""
    planes, axes, rank = size_symbol("planes"), spec.axes, len(spec.axes)
    x = tensor_input("x", spec.dtype, [planes, *(axis.size for axis in axes)])
    samples = tensor_input("samples", spec.index_dtype, [planes, rank])
    plane, coords, taps, positions = index_var("plane"), [index_var("at") for _ in axes], {}, []

    def rounded(value: Expr) -> Expr:
        return cast(value, spec.index_dtype)

    for number, (axis, coord) in enumerate(zip(axes, coords, strict=True)):
        sample, last = samples[plane, 1 - number if rank == 2 else number], axis.size - axis.kernel
        pitch = rounded(rounded(last) / rounded(most(axis.out - 1, 1)))
        reached, first = (whole_number(rounded(at * pitch)) for at in (rounded(rounded(coord) + sample), sample))
        taps[tap := index_var("tap")] = axis.kernel
        positions.append(select(coord == axis.out - 1, last, least(most(reached - first, 0), last)) + tap)
    reducer = with_indices(_traced(Extreme(True), spec), "int64", "int64")
    element = Translation({"x": [x[(plane, *positions)]], "position": [flatten(positions, [a.size for a in axes])]})
    total = fold(monoid_of(reducer), taps, list(map(element, reducer.element)))
    results = zip(map(Translation({"total": total}), reducer.results), (spec.dtype, "int64"), strict=True)
    outputs = [grid("result", [planes, *(a.out for a in axes)], [plane, *coords], *result) for result in results]
    return Definition([x, samples], outputs, [planes, *sizes])


DEFINITIONS: dict[str, Callable[[IndexSpec, list[Expr]], Definition]] = {
    definition.__name__: definition for definition in (unpool, take, extreme_gradient, fractional_max)
}
