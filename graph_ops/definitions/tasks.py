"""Pooling as a hidet task: compute nodes that say what each output is, and nothing about how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.compute import GridCompute, tensor_input
from hidet.ir.tools import rewrite
from hidet.ir.type import data_type

from graph_ops import scalar
from graph_ops.definitions.dtypes import FLOATS, widened
from graph_ops.definitions.elementwise import Translation, stored_as
from graph_ops.definitions.reducers import Context, Reducer
from graph_ops.definitions.specs import Branch, PoolSpec
from graph_ops.errors import ArgumentError
from schedules.general import guarded
from schedules.ir import Expr, State
from schedules.task import Monoid, PoolTask, Reduction
from schedules.window import Axis, Channels, Int, flatten, spatial


def index_var(hint: str) -> Expr:
    return expr.Var(hint, dtypes.int64)


def size_symbol(name: str) -> Expr:
    return expr.SymbolVar(name, dtypes.int64)


def grid(name: str, shape: Sequence[Int], coords: Sequence[Expr], value: Expr, dtype: str) -> Expr:
    """hidet's own `compute` would simplify `value`, and so change its float arithmetic."""
    return GridCompute(name, [expr.convert(size) for size in shape], coords, scalar.cast(value, dtype))


def _as_state(value: Any, method: str, components: int | None = None) -> State:
    parts = value if isinstance(value, tuple) else (value,)
    if components not in (None, len(parts)) or not all(isinstance(part, expr.Expr | int | float) for part in parts):
        raise ArgumentError(f"the reducer's {method} returned {value!r}; it must return {components or 1} value(s)")
    return tuple(expr.convert(part) for part in parts)


def _unpacked(state: State) -> Any:
    return state if len(state) > 1 else state[0]


def monoid_of(reducer: Reducer, dtype: str) -> Monoid:
    types = [data_type(name) for name in reducer._state_dtypes(dtype)]
    left, right = (tuple(expr.Var(side, part) for part in types) for side in ("earlier", "later"))
    numbers = _as_state(reducer.identity(widened(dtype)), "identity", len(types))
    identity = tuple(expr.Constant(number.value, part) for number, part in zip(numbers, types, strict=True))
    combined = _as_state(reducer.combine(_unpacked(left), _unpacked(right)), "combine", len(types))
    return Monoid(identity, left, right, combined, reducer.commutative, reducer.idempotent)


def reduction_of(
    branch: Branch, sources: Sequence[Expr], operands: Sequence[Expr], outputs: Sequence[int]
) -> Reduction:
    reducer, dtype = branch.reducer, branch.element.dtype
    monoid = monoid_of(reducer, dtype)
    read, also_read = (
        {expr.Var(tensor.name, data_type(widened(tensor.type.dtype.name))): tensor for tensor in tensors}
        for tensors in (sources, operands)
    )
    context = Context(
        position=expr.Var("position", dtypes.int32 if monoid.types[-1] == dtypes.int32 else dtypes.int64),
        count=expr.Var("count", data_type(widened(dtype) if dtype in FLOATS else "int64")),
        plane=index_var("plane"),
        plane_shape=[axis.size for axis in spatial(branch.axes)],
    )
    x = Translation({"source": list(read)})(branch.element)
    element = _as_state(reducer._enter(x, context), "map", len(monoid.types))
    pooled = _as_state(reducer._leave(_unpacked(monoid.left), context), "finish")
    after = Translation({"pooled": pooled, "operand": list(also_read)})
    return Reduction(
        axes=branch.axes,
        monoid=monoid,
        sources=read,
        element=element,
        operands=also_read,
        results=tuple(after.stored(term) for term in branch.results),
        outputs=tuple(outputs),
        position=context.position,
        plane=context.plane,
        count=context.count,
        counted=branch.counted or branch.axes,
        count_padding=reducer.count_padding,
    )


def fold_window(monoid: Monoid, axes: Sequence[Axis], coords: Sequence[Int], element: Any) -> State:
    """Combines `element(positions)` over a window's real taps in row-major order, an axis at a time."""

    def fold(positions: list[Int]) -> State:
        if len(positions) == len(axes):
            return tuple(element(positions))
        axis, coord = axes[len(positions)], coords[len(positions)]
        if isinstance(axis, Channels):
            return fold([*positions, coord])
        (first, taps), tap = axis.reach(coord), index_var("tap")
        return monoid.fold(tap, taps, fold([*positions, first + tap * axis.step]))

    return fold([])


def _pooled(reduction: Reduction, plane: Expr, coords: Sequence[Expr]) -> State:
    """The definition of every pooling operator."""
    pooled_axes = spatial(reduction.axes)

    def element(positions: Sequence[Int]) -> Any:
        known = {variable: tensor[(plane, *positions)] for variable, tensor in reduction.sources.items()}
        offset = flatten(positions[: len(pooled_axes)], [axis.size for axis in pooled_axes])
        known[reduction.position] = expr.Cast(expr.convert(offset), reduction.position.type)
        if reduction.counted is not reduction.axes:
            known[reduction.count] = reduction.count_at(positions)
        return rewrite(reduction.element, known)

    state = fold_window(reduction.monoid, reduction.axes, coords, element)
    known = dict(zip(reduction.monoid.left, state, strict=True)) | {reduction.plane: plane}
    known |= {variable: tensor[(plane, *coords)] for variable, tensor in reduction.operands.items()}
    known[reduction.count] = reduction.count_at(coords)
    return tuple(rewrite(reduction.results, known))


def pool_task(spec: PoolSpec, sizes: list[Expr]) -> PoolTask:
    axes, planes = spec.branches[0].axes, size_symbol("planes")
    channels = size_symbol("channels") if spec.concatenated else None
    input_shape, outs = [planes, *(axis.size for axis in axes)], [axis.out for axis in axes]
    sources = [tensor_input("source", stored_as(dtype), input_shape) for dtype in spec.sources]
    operands = [tensor_input("operand", stored_as(dtype), [planes, *outs]) for dtype in spec.operands]
    plane, coords = index_var("plane"), [index_var("at") for _ in axes]
    reductions: list[Reduction] = []
    outputs: list[Expr] = []
    if channels is None:
        for branch in spec.branches:
            numbers = range(len(outputs), len(outputs) + len(branch.results))
            reductions.append(reduction_of(branch, sources, operands, numbers))
            for term, value in zip(branch.results, _pooled(reductions[-1], plane, coords), strict=True):
                outputs.append(grid("result", [planes, *outs], [plane, *coords], value, stored_as(term.dtype)))
    else:
        reductions = [reduction_of(branch, sources, operands, [0]) for branch in spec.branches]
        run, dtype = plane // channels, stored_as(spec.branches[0].results[0].dtype)
        source_plane, value = run // len(reductions) * channels + plane % channels, scalar.cast(0, dtype)
        for number, reduction in enumerate(reductions):
            value = guarded(run % len(reductions) == number, _pooled(reduction, source_plane, coords)[0], value)
        outputs.append(grid("result", [planes * len(reductions), *outs], [plane, *coords], value, dtype))
    task = PoolTask("pool", [*sources, *operands], outputs, [planes, *([] if channels is None else [channels]), *sizes])
    task.reductions, task.concatenated = tuple(reductions), channels
    return task
