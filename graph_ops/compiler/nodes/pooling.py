"""Pooling as compute nodes. They say what each output is; the scheduler decides how to compute it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hidet.ir import expr
from hidet.ir.compute import tensor_input
from hidet.ir.type import data_type

from graph_ops._schedules.generate import Definition, Tensor, ViewAxis
from graph_ops._schedules.nodes import (
    Bordered,
    Expr,
    Moments,
    Monoid,
    Selection,
    State,
    all_of,
    cast,
    fold,
    grid,
    in_footprint,
    index_var,
    select,
    size_symbol,
    tap_count,
    tap_number,
    window,
    within,
)
from graph_ops._schedules.window import Axis, Int, flatten, product, spatial, unflatten
from graph_ops.compiler.nodes.bounded import Ranged, with_arrays
from graph_ops.compiler.nodes.expressions import Translation
from graph_ops.compiler.nodes.peepholes import with_shared_exponentials
from graph_ops.definitions.dtypes import FLOATS, count_dtype, stored_as
from graph_ops.definitions.reducers.decay import with_decay
from graph_ops.definitions.reducers.traced import COUNT_AS_STATE, TracedReducer
from graph_ops.definitions.specs import Branch, Broadcast, PoolSpec, TapLayout, WindowSpec
from graph_ops.definitions.terms import number_of, subterms


def monoid_of(reducer: TracedReducer) -> Monoid:
    combined = with_shared_exponentials(reducer.combined)

    def combine(earlier: State, later: State) -> list[Expr]:
        return list(map(Translation({"earlier": earlier, "later": later}), combined))

    types = map(data_type, reducer.state_dtypes)
    identity = [expr.Constant(number_of(term), dtype) for term, dtype in zip(reducer.identity, types, strict=True)]
    if ranks := reducer.ranks:
        usual = {name: value for name, value in ranks._asdict().items() if name != "formulas"}
        return Selection.with_ranks(
            identity, lambda total: [*map(Translation({"total": [total]}), ranks.formulas)], **usual
        )
    monoid = Monoid.of(
        identity, combine, commutative=reducer.commutative, idempotent=reducer.idempotent, scaled=reducer.scaled
    )
    if layout := reducer.moments:
        return Moments(
            **vars(monoid), pairs=layout.pairs, precision=data_type(layout.precision), is_repaired=layout.is_repaired
        )
    return monoid


def fold_window(
    monoid: Monoid,
    axes: Sequence[Axis],
    coords: Sequence[Expr],
    element: Callable[[list[Expr]], Sequence[Expr]],
    name: str = "total",
) -> State:
    """Combines `element(positions)` over an output's real taps. A channel's position is its own coordinate."""
    if isinstance(axes[0], Ranged):
        return axes[0].fold(monoid, coords[0], lambda tap: element([tap, *coords[1:]]), name)
    windows = {index_var("tap"): window(axis, coord) for axis, coord in zip(spatial(axes), coords, strict=False)}
    return fold(monoid, windows, element([*windows, *coords[len(windows) :]]), name)


def window_count(axes: Sequence[Axis], coords: Sequence[Int], padding: bool, dtype: str) -> Expr:
    if isinstance(axes[0], Ranged):
        return cast(axes[0].count(coords[0], padding), dtype)
    factors = [tap_count(axis, coord, padding) for axis, coord in zip(spatial(axes), coords, strict=False)]
    constant = product(factor for factor in factors if isinstance(factor, int))
    count = expr.Constant(float(constant) if dtype in FLOATS else constant, data_type(dtype))
    for factor in factors:
        count = count if isinstance(factor, int) else count * cast(factor, dtype)
    return count


def count_leaves(branch: Branch, coords: Sequence[Int]) -> list[Expr]:
    """The leaf "count", then `COUNT_AS_STATE`, and for bounds from the data `REAL_TAPS`."""
    axes, reducer = branch.counted or branch.axes, branch.reducer
    counts = [window_count(axes, coords, reducer.count_padding, count_dtype(branch.inputs[0].dtype))]
    is_read = COUNT_AS_STATE in subterms((*reducer.element, *reducer.results))
    counts.append(window_count(axes, coords, False, reducer.state_dtypes[0]) if is_read else None)
    return counts + ([axes[0].reach(coords[0])[1]] if isinstance(axes[0], Ranged) else [])


def with_bounds(branch: Branch) -> tuple[Branch, list[Expr]]:
    """The branch as the data bounds it, and the tensors of those bounds."""
    arrays, (axes, counted) = with_arrays(branch.axes, branch.counted)
    axis, reducer = axes[0], branch.reducer
    if isinstance(axis, Ranged):
        axes = (replace(axis, only_tap=reducer.only_tap), *axes[1:])
        reducer = with_decay(reducer, axis.runs_backwards) if axis.bounds.decay else reducer
    return replace(branch, axes=axes, counted=counted, reducer=reducer), arrays


def decay_leaf(axes: Sequence[Axis], positions: Sequence[Int]) -> dict[str, list[Expr]]:
    return {"decay": [axes[0].decay_at(positions[0])]} if isinstance(axes[0], Ranged) and axes[0].bounds.decay else {}


class Parameters:
    """A reducer's parameters as tensors. Each has a value for every plane and channel, or else for every tap."""

    def __init__(self, branch: Branch, planes: Sequence[Int], carries_weights: bool = False) -> None:
        self._axes, self._layout, dtypes = branch.axes, branch.taps or TapLayout(), branch.reducer.parameter_dtypes
        self.planes = planes
        self.long_axes = [number for number, axis in enumerate(branch.axes) if axis.kernel > 1]
        self.along = [
            weight_axes and [self.long_axes[n] for n in weight_axes]
            for weight_axes in self._layout.weight_axes or [None] * len(dtypes)
        ]
        channels = [axis.size for axis in branch.axes[len(spatial(branch.axes)) :]]
        shapes = (
            [*planes, *channels] if weight_axes is None else [self._axes[n].kernel for n in weight_axes]
            for weight_axes in self.along
        )
        self.tensors = [
            Tensor("weights", data_type(dtype), shape, "argument")
            if carries_weights and weight_axes is not None
            else tensor_input("parameter", dtype, shape)
            for dtype, shape, weight_axes in zip(dtypes, shapes, self.along, strict=True)
        ]

    def tap_numbers(self, coords: Sequence[Int], positions: Sequence[Int]) -> list[Int]:
        """On each axis, the number in the forward window of the tap that joins this output to this position."""
        found = []
        for axis, coord, position in zip(self._axes, coords, positions, strict=True):
            number = tap_number(axis, coord, position) if self._layout != TapLayout() else 0
            found.append(axis.kernel - 1 - number if self._layout.is_transposed and axis.slides else number)
        return found

    def at(self, plane: Sequence[Int], coords: Sequence[Int], numbers: Sequence[Int] = ()) -> list[Expr]:
        """Without tap `numbers`, weights are not available."""
        place = *plane, *coords[len(spatial(self._axes)) :]
        return [
            read(tensor, place if weight_axes is None else [numbers[n] for n in weight_axes])
            if weight_axes is None or numbers
            else None
            for tensor, weight_axes in zip(self.tensors, self.along, strict=True)
        ]

    def centres(self, sources: Sequence[Expr], plane: Sequence[Int], coords: Sequence[Int]) -> list[Expr]:
        """Each source's element at the output's own position, which is always stored."""
        numbers = dict(zip(self.long_axes, self._layout.centre or (), strict=False))
        rows = enumerate(zip(self._axes, coords, strict=True))
        own = (at if isinstance(a, Ranged) else a.origin(at) + numbers.get(n, 0) * a.dilation for n, (a, at) in rows)
        place = [*plane, *own]
        return [read_stored(source, place) for source in sources] if self._layout.centre is not None else []

    def is_in_footprint(self, numbers: Sequence[Int]) -> Expr:
        if not self._layout.footprint:
            return True
        return in_footprint(self._layout.footprint, flatten(numbers, [axis.kernel for axis in self._axes]))


def read(tensor: Expr, indices: Sequence[Int]) -> Expr:
    return expr.TensorElement(tensor, tuple(map(expr.convert, indices)))


def read_stored(tensor: Expr, indices: Sequence[Int]) -> Expr:
    """A read that is promised to be in bounds, and not in a border."""
    if isinstance(tensor, _Expanded):
        tensor, indices = tensor.stored, tensor[indices].indices
    elif isinstance(tensor, Bordered):
        tensor, indices = tensor.inner, [at - axis.begin for at, axis in zip(indices, tensor.view, strict=True)]
    return expr.TensorElement(tensor, tuple(map(expr.convert, indices)), protected=True)


def or_identity(condition: Expr, state: Sequence[Expr], monoid: Monoid) -> list[Expr]:
    if condition is True:
        return list(state)
    return [select(condition, cast(part, none.type), none) for part, none in zip(state, monoid.identity, strict=True)]


def _place(axes: Sequence[Axis], positions: Sequence[Int]) -> Int:
    """A number for each position, which rises in row-major order within any window."""
    if not all(axis.slides for axis in axes):
        return flatten(positions[: len(axes)], [axis.size for axis in axes])
    return flatten(
        [(at + axis.begin) // axis.dilation for at, axis in zip(positions, axes, strict=False)],
        [a.kernel for a in axes],
    )


def _place_in_window(axes: Sequence[Axis], coords: Sequence[Int], place: Expr) -> Expr:
    """The row-major number of the tap with this `_place`. Taps in the padding are numbered too."""
    if isinstance(axes[0], Ranged):
        return axes[0].place_of(place, coords[0]) - axes[0].reach(coords[0])[0]
    if all(axis.slides for axis in axes):
        return place - _place(axes, [axis.origin(coord) for axis, coord in zip(axes, coords, strict=False)])
    reaches = [axis.reach(coord) for axis, coord in zip(axes, coords, strict=False)]
    taps = [at - first for at, (first, _) in zip(unflatten(place, [axis.size for axis in axes]), reaches, strict=True)]
    return flatten(taps, [count for _, count in reaches])


def border_leaf(spec: WindowSpec, positions: Sequence[Int]) -> dict[str, list[Expr]]:
    """The value of the leaf "is_in_constant_border" at these positions."""
    pairs = zip(spec.borders, positions, strict=False)
    is_stored = all_of(*(within(at - b.begin, b.size) for b, at in pairs if b and b.mode == "constant"))
    return {
        "is_in_constant_border": [is_stored is False if isinstance(is_stored, bool) else expr.LogicalNot(is_stored)]
    }


def pooled_values(
    spec: PoolSpec,
    branch: Branch,
    sources: Sequence[Expr],
    operands: Sequence[Expr],
    parameters: Parameters,
    plane: Sequence[Expr],
    coords: Sequence[Expr],
    name: str = "total",
) -> State:
    """One branch's results at one output. This is the definition of every pooling operator."""
    reducer, sizes = branch.reducer, [axis.size for axis in spatial(branch.axes)]
    position_dtype = "int32" if {"int32", "int64"} & {*reducer.state_dtypes} == {"int32"} else "int64"

    def element(positions: list[Expr]) -> list[Expr]:
        numbers = parameters.tap_numbers(coords, positions)
        given = {"source": [source[(*plane, *positions)] for source in sources]}
        given["parameter"] = parameters.at(plane, positions, numbers)
        position = cast(flatten(positions[: len(sizes)], sizes), position_dtype)
        inputs = list(map(Translation(given), branch.inputs))
        leaves = {"x": inputs, "position": [position], "count": count_leaves(branch, positions)}
        leaves |= {"place": [_place(spatial(branch.axes), positions)], "operand": beside, "center": centres}
        leaves |= border_leaf(spec, positions) | decay_leaf(branch.axes, positions)
        state = list(map(Translation(given | leaves), reducer.element))
        return or_identity(parameters.is_in_footprint(numbers), state, monoid)

    monoid, beside = monoid_of(reducer), [operand[(*plane, *coords)] for operand in operands]
    centres = parameters.centres(sources, plane, coords) if branch.taps else []
    if pivot := reducer.pivot:
        at, first = (
            [index_var("at") for _ in (*plane, *coords)],
            Branch.of(branch.axes, pivot, branch.inputs, (), branch.taps),
        )
        value = pooled_values(spec, first, sources, (), parameters, at[: len(plane)], at[len(plane) :], "median")[0]
        shape = [*parameters.planes, *(axis.out for axis in branch.axes)]
        centres = [read(grid("pivot", shape, at, value, pivot.result_dtypes[0], is_kept=True), [*plane, *coords])]
    total = fold_window(monoid, branch.axes, coords, element, name)
    known = {
        "total": total,
        "count": count_leaves(branch, coords),
        "plane": [flatten(plane, parameters.planes)],
        "plane_shape": sizes,
        "operand": beside,
    }
    known["is_in_constant_border"] = [False]  # a gradient's result reads an input where it is stored
    if spec.min_count:
        known["min_count"] = [cast(spec.min_count.taps, "int32")]
    known["position"] = [
        cast(flatten(coords[: len(sizes)], [axis.out for axis in spatial(branch.axes)]), position_dtype)
    ]
    finish = Translation(
        known | {"parameter": parameters.at(plane, coords)},
        place_in_window=partial(_place_in_window, spatial(branch.axes), coords),
    )
    return tuple(map(Translation({"pooled": list(map(finish, reducer.results)), "operand": beside}), branch.results))


@dataclass(frozen=True)
class _Expanded:
    """Is indexed like a tensor of the full shape, and reads the one that is stored."""

    stored: Expr
    broadcast: Broadcast

    @staticmethod
    def of(tensor: Expr, broadcast: Broadcast) -> _Expanded:
        sizes = (1 if is_single else size for size, is_single in zip(tensor.shape[1:], broadcast.axes, strict=True))
        return _Expanded(tensor_input(tensor.name, tensor.type.dtype, [broadcast.planes, *sizes]), broadcast)

    def __getitem__(self, at: Sequence[Int]) -> Expr:
        broadcast = self.broadcast
        places = (0 if is_single else place for place, is_single in zip(at[1:], broadcast.axes, strict=True))
        return read(self.stored, [at[0] // broadcast.repeats % broadcast.planes, *places])


def source_view(spec: WindowSpec, shape: Sequence[Int]) -> list[ViewAxis]:
    """The `shape` includes the borders, which are not stored."""
    view: list[ViewAxis] = []
    borders = [*[None] * (len(shape) - len(spec.borders)), *spec.borders]
    for size, border, given in reversed([*itertools.zip_longest(shape, borders, spec.pitches)]):
        pitch = given.elements if given else view[0].size * view[0].pitch if view else 1
        view.insert(0, ViewAxis(border.size, pitch, border.begin, border.mode) if border else ViewAxis(size, pitch))
    return [*view[:-1], replace(view[-1], is_gathered=len(spec.pitches) == len(shape))]


def border_values(spec: WindowSpec) -> list[Expr]:
    return [*map(Translation({}), spec.fills), *[0] * (len(spec.sources) - len(spec.fills))]


def source_inputs(spec: WindowSpec, planes: Sequence[Int], axes: Sequence[Axis]) -> list[Expr]:
    """The tensors that the windows slide over."""
    shape, types = [*planes, *(axis.size for axis in axes)], [data_type(stored_as(dtype)) for dtype in spec.sources]
    if not any((*spec.borders, *spec.pitches)):
        return [tensor_input("source", dtype, shape) for dtype in types]
    view, fills = source_view(spec, shape), border_values(spec)
    return [Tensor("source", dtype, shape, "input", view, fill) for dtype, fill in zip(types, fills, strict=False)]


def pool_definition(spec: PoolSpec, sizes: list[Expr]) -> Definition:
    (branch, bounds), planes, plane = with_bounds(spec.branch), size_symbol("planes"), index_var("plane")
    outs, coords = [axis.out for axis in branch.axes], [index_var("at") for _ in branch.axes]
    sources = source_inputs(spec, [planes], branch.axes)
    operands = [tensor_input("operand", stored_as(dtype), [planes, *outs]) for dtype in spec.operands]
    given = [
        _Expanded.of(t, broadcast) if broadcast else t
        for t, broadcast in itertools.zip_longest([*sources, *operands], spec.broadcasts)
    ]
    parameters = Parameters(branch, [planes], spec.carries_weights)
    values = pooled_values(spec, branch, given[: len(sources)], given[len(sources) :], parameters, [plane], coords)
    if spec.stores_planar:
        outs, coords = [outs[-1], *outs[:-1]], [coords[-1], *coords[:-1]]
    outputs = [
        grid("result", [planes, *outs], [plane, *coords], value, stored_as(term.dtype))
        for value, term in zip(values, branch.results, strict=True)
    ]
    stored = [each.stored if isinstance(each, _Expanded) else each for each in given]
    failures = [branch.reducer.failure] * spec.reports_failure
    return Definition([*stored, *parameters.tensors, *bounds], outputs, [planes, *sizes], failures)
