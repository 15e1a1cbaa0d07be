"""Pooling as compute nodes, which say what each output is, and nothing about how."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hidet.ir import expr
from hidet.ir.compute import tensor_input
from hidet.ir.type import data_type

from graph_ops._schedules.generate import Definition, Placement, Tensor
from graph_ops._schedules.nodes import (
    Expr,
    Monoid,
    State,
    call,
    cast,
    fold,
    grid,
    index_var,
    select,
    size_symbol,
    tap_count,
    window,
)
from graph_ops._schedules.window import Axis, Int, flatten, product, spatial
from graph_ops.definitions.arithmetic import COUNT_AS_STATE, Arithmetic, arithmetic_of
from graph_ops.definitions.dtypes import FLOATS, count_dtype
from graph_ops.definitions.elementwise import Translation, stored_as
from graph_ops.definitions.specs import Branch, PoolSpec
from graph_ops.definitions.terms import number_of, parts_of


def monoid_of(arithmetic: Arithmetic) -> Monoid:
    def combine(earlier: State, later: State) -> list[Expr]:
        return list(map(Translation({"earlier": earlier, "later": later}), arithmetic.combined))

    types = map(data_type, arithmetic.state_dtypes)
    identity = [expr.Constant(number_of(term), dtype) for term, dtype in zip(arithmetic.identity, types, strict=True)]
    return Monoid.of(identity, combine, commutative=arithmetic.commutative, idempotent=arithmetic.idempotent)


def fold_window(
    monoid: Monoid, axes: Sequence[Axis], coords: Sequence[Expr], element: Callable[[list[Expr]], Sequence[Expr]]
) -> State:
    """Combines `element(positions)` over an output's real taps. A channel's position is its own coordinate."""
    windows = {index_var("tap"): window(axis, coord) for axis, coord in zip(spatial(axes), coords, strict=False)}
    return fold(monoid, windows, element([*windows, *coords[len(windows) :]]))


def window_count(axes: Sequence[Axis], coords: Sequence[Int], padding: bool, dtype: str) -> Expr:
    factors = [tap_count(axis, coord, padding) for axis, coord in zip(spatial(axes), coords, strict=False)]
    constant = product(factor for factor in factors if isinstance(factor, int))
    count = expr.Constant(float(constant) if dtype in FLOATS else constant, data_type(dtype))
    for factor in factors:
        count = count if isinstance(factor, int) else count * cast(factor, dtype)
    return count


def _count(branch: Branch, coords: Sequence[Int]) -> Expr:
    dtype = count_dtype(branch.element.dtype)
    return window_count(branch.counted or branch.axes, coords, branch.reducer.count_padding, dtype)


def parameter_inputs(dtypes: Sequence[str], planes: Sequence[Int], axes: Sequence[Axis]) -> list[Expr]:
    channels = [axis.size for axis in axes[len(spatial(axes)) :]]
    return [tensor_input("parameter", dtype, [*planes, *channels]) for dtype in dtypes]


def parameters_at(
    parameters: Sequence[Expr], plane: Sequence[Int], at: Sequence[Int], axes: Sequence[Axis]
) -> list[Expr]:
    return [parameter[(*plane, *at[len(spatial(axes)) :])] for parameter in parameters]


def _pooled(
    branch: Branch,
    sources: Sequence[Expr],
    operands: Sequence[Expr],
    parameters: Sequence[Expr],
    plane: Sequence[Expr],
    coords: Sequence[Expr],
) -> State:
    """The definition of every pooling operator."""
    sizes = [axis.size for axis in spatial(branch.axes)]
    arithmetic = arithmetic_of(branch.reducer, branch.element.dtype, len(sizes))
    position_dtype = "int32" if {"int32", "int64"} & {*arithmetic.state_dtypes} == {"int32"} else "int64"

    def element(positions: list[Expr]) -> list[Expr]:
        read = {"source": [source[(*plane, *positions)] for source in sources]}
        read["parameter"], x = (
            parameters_at(parameters, plane, positions, branch.axes),
            Translation(read)(branch.element),
        )
        position = cast(flatten(positions[: len(sizes)], sizes), position_dtype)
        leaves = {"x": [x], "position": [position], "count": [_count(branch, positions)]}
        return list(map(Translation(read | leaves), arithmetic.element))

    total = fold_window(monoid_of(arithmetic), branch.axes, coords, element)
    beside = [operand[(*plane, *coords)] for operand in operands]
    counts = [_count(branch, coords)]
    if COUNT_AS_STATE in parts_of(arithmetic.results):
        counts.append(window_count(branch.counted or branch.axes, coords, False, arithmetic.state_dtypes[0]))
    known = {"total": total, "count": counts, "plane": plane, "plane_shape": sizes, "operand": beside}
    finish = Translation(known | {"parameter": parameters_at(parameters, plane, coords, branch.axes)})
    return tuple(map(Translation({"pooled": list(map(finish, arithmetic.results)), "operand": beside}), branch.results))


def _over_one_input(branches: Sequence[Branch]) -> list[Branch]:
    """Where sizes are symbols, siblings must have the same ones."""
    shapes = [{"size": axis.size, "out": axis.out} for axis in branches[0].axes]
    return [replace(b, axes=tuple(replace(a, **s) for a, s in zip(b.axes, shapes, strict=True))) for b in branches]


def _sources(spec: PoolSpec, planes: Sequence[Int], axes: Sequence[Axis]) -> list[Expr]:
    shape, types = [*planes, *(axis.size for axis in axes)], [data_type(stored_as(dtype)) for dtype in spec.sources]
    if not any((*spec.borders, *spec.pitches)):
        return [tensor_input("source", dtype, shape) for dtype in types]
    view: list[Placement] = []
    for size, border, given in reversed([*itertools.zip_longest(shape, (None, *spec.borders), spec.pitches)]):
        pitch = given.elements if given else view[0].size * view[0].pitch if view else 1
        view.insert(0, Placement(border.size, pitch, border.begin, border.mode) if border else Placement(size, pitch))
    fills = [Translation({})(spec.fill) if spec.fill else 0, *[0] * len(types)]
    return [Tensor("source", dtype, shape, "input", view, fill) for dtype, fill in zip(types, fills, strict=False)]


def pool_definition(spec: PoolSpec, sizes: list[Expr]) -> Definition:
    branches, counts = _over_one_input(spec.branches), [size_symbol("planes")]
    axes, leading = branches[0].axes, list(counts)
    if spec.concatenated:
        counts.append(size_symbol("channels"))
        leading = [call("floor_divide", *counts), counts[1]]
    outs, plane, coords = [a.out for a in axes], [index_var("plane") for _ in leading], [index_var("at") for _ in axes]
    sources = _sources(spec, leading, axes)
    operands = [tensor_input("operand", stored_as(dtype), [*leading, *outs]) for dtype in spec.operands]
    parameters = parameter_inputs(spec.parameters, leading, axes)
    values = [value for branch in branches for value in _pooled(branch, sources, operands, parameters, plane, coords)]
    dtypes = [stored_as(term.dtype) for branch in branches for term in branch.results]
    if spec.concatenated:
        part, joined = index_var("part"), values[-1]
        for number in reversed(range(len(values) - 1)):
            joined = select(part < number + 1, values[number], joined)
        shape = [leading[0], len(values), leading[1], *outs]
        outputs = [grid("result", shape, [plane[0], part, plane[1], *coords], joined, dtypes[0])]
    else:
        outputs = [
            grid("result", [*leading, *outs], [*plane, *coords], v, d) for v, d in zip(values, dtypes, strict=True)
        ]
    return Definition([*sources, *operands, *parameters], outputs, [*counts, *sizes])
