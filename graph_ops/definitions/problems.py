"""From a request and its arrays' shapes and types to the problem that a kernel solves. Nothing is computed here."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graph_ops._schedules.window import Axis, spatial
from graph_ops.definitions.dtypes import FLOATS, widened
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.gradients.tangents import with_tangents
from graph_ops.definitions.index_problems import INDEX_OPERATORS, REGION_OPERATORS
from graph_ops.definitions.reducers.full_range import with_full_range
from graph_ops.definitions.reducers.indices import position_dtype, with_indices
from graph_ops.definitions.reducers.order_statistics import MOST_SELECTED_TAPS, SELECTING_STATISTICS
from graph_ops.definitions.reducers.resolve import reducer_for, result_dtype, value_count
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.specs import Branch, PoolSpec, Problem, source_terms
from graph_ops.definitions.terms import Term, can_hold, constant_of, leaves, mentions, substituted, term
from graph_ops.definitions.windows import AxisWindow, Shape
from graph_ops.errors import ArgumentError, ArgumentTypeError


def _cannot_hold_border(request: Request, dtype: str) -> list[bool]:
    """For each input, whether the value of a constant border fits only the result's float type, and not its own."""
    window, reduction = request.window, request.reduction
    has_border = any(axis.mode == "constant" for axis in window.pooled)
    may_widen = has_border and not reduction.text and result_dtype(reduction, dtype) in FLOATS
    return [may_widen and not can_hold(each, window.fill) for each in (dtype, *reduction.other_dtypes)]


def _reading(reducer: TracedReducer, inputs: Mapping[Term, Term]) -> TracedReducer:
    pivot = reducer.pivot and _reading(reducer.pivot, inputs)
    return replace(reducer, element=substituted(reducer.element, inputs), pivot=pivot)


def reducer_of(request: Request, dtype: str, shape: Shape | None = None, has_surrogates: bool = False) -> TracedReducer:
    """The request's reducer, without indices. With no shape, its accumulators suit an input of any size."""
    reduction, taps = request.reduction, request.taps or request.window.tap_count(shape)
    if shape is None and reduction.name in SELECTING_STATISTICS:  # a window that really has more is refused by shape
        taps = taps._replace(most=min(taps.most, MOST_SELECTED_TAPS))
    widened = {}
    if any(flags := _cannot_hold_border(request, dtype)):  # those inputs are read as float64
        value, result = constant_of("cval", request.window.fill, "float64"), result_dtype(reduction, dtype)
        inputs = itertools.compress(leaves("x", len(flags)), flags)
        widened = {x: term("where", Term("is_in_constant_border"), value, x.cast("float64")) for x in inputs}
        given = zip((dtype, *reduction.other_dtypes), flags, strict=True)
        dtype, *others = ("float64" if flag else each for each, flag in given)
        reduction = reduction._replace(other_dtypes=tuple(others), result_dtype=result)
    decays = bool(request.window.bounds and request.window.bounds.decay)
    reducer = reducer_for(reduction, dtype, taps, has_surrogates and not request.tangents, decays)
    if has_surrogates and decays:  # the transposed windows of a gradient know only the true weights
        reducer = replace(reducer, total_weight=None)
    if widened:
        reducer = _reading(with_full_range(reducer), widened)  # a later rescaling would miss the border's value
    if request.centre is None and not reducer.pivot and mentions(reducer.element, "center"):
        raise ArgumentError(f"{reduction.name or 'the reducer'} reads a window's center, and only rolling has one")
    for has_tangent in request.tangents:
        reducer = with_tangents(reducer, has_tangent[: len(has_tangent) - request.bound_arrays])
    return reducer


def fills_of(request: Request, dtype: str) -> tuple[Term, ...]:
    """Each array's value in a constant border. Taps there count, so they are not masked."""
    window, reduction = request.window, request.reduction
    if not any(axis.mode == "constant" for axis in window.pooled):
        return ()
    inputs = zip((dtype, *reduction.other_dtypes), _cannot_hold_border(request, dtype), strict=True)
    masks = [Term.constant(0, "bool")] * reduction.is_masked + [Term.constant(1, "bool")] * reduction.has_where
    return *(constant_of("cval", 0 if is_replaced else window.fill, each) for each, is_replaced in inputs), *masks


def _only_repeats_real_taps(axis: AxisWindow) -> bool:
    """Whether every element that a window finds in the border is also among that window's real taps."""
    longest = {"nearest": axis.kernel - 1, "reflect": axis.kernel // 2, "mirror": (axis.kernel - 1) // 2}
    is_plain = axis[2:5] == (1, 0, 0) and axis.fit == "floor"
    return is_plain and max(axis.border) <= longest.get(axis.mode, -1)


def without_redundant_borders(request: Request, reducer: TracedReducer) -> Request:
    """Repeated taps do not change a maximum, so its border may become padding, which is cheaper."""
    ignores_repeats = (
        reducer.idempotent
        and reducer.commutative
        and not (mentions(reducer.results, "count") or mentions(reducer.element, "place"))
    )
    bordered = [axis for axis in request.window.pooled if axis.mode]
    if (
        request.window.footprint
        or request.weight_axes
        or request.centre is not None
        or not (bordered and ignores_repeats and all(map(_only_repeats_real_taps, bordered)))
    ):
        return request
    axes = tuple(AxisWindow(a.kernel, a.stride, 1, *a.border) if a and a.mode else a for a in request.window.axes)
    return request._replace(window=request.window._replace(axes=axes))


def may_flatten(request: Request, reducer: TracedReducer) -> bool:
    """Whether a window that is the whole plane may be taken as one global axis."""
    return request.reduction.index_numbering != "column-major" and not reducer.ranks


def branch_of(
    request: Request, reducer: TracedReducer, geometry: Geometry, inputs: Sequence[Term], axes: Sequence[Axis] = ()
) -> Branch:
    """The pool, with its indices if the request asks for them. By default it has the geometry's own `axes`."""
    reduction, axes = request.reduction, axes or geometry.axes(may_flatten(request, reducer))
    if reduction.index_dtype:
        rank_dtype = position_dtype(inputs[0].dtype, geometry.plane_size)
        reducer = with_indices(
            reducer, rank_dtype, reduction.index_dtype, reduction.index_numbering, len(spatial(axes))
        )
    return Branch.of(axes, reducer, inputs, (), geometry.taps)


def pool_problem(geometry: Geometry, branch: Branch, sources: Sequence[str], fills: tuple[Term, ...]) -> Problem:
    spec = PoolSpec(tuple(sources), branch, geometry.borders(), fills)
    inputs = (geometry.input_shape,) * len(sources) + geometry.parameter_shapes(len(spec.parameters))
    results = tuple(result.dtype for result in branch.results)
    outputs, dtypes = (geometry.output_shape,) * len(results), (*sources, *spec.parameters)
    return Problem(spec, geometry.counts, inputs, outputs, results, dtypes, branch.reducer.failure, geometry.order)


def check_inputs(reduction: Reduction, dtypes: Sequence[str]) -> None:
    """A stored request was typed for its inputs, but a program may be run on others."""
    wanted = *reduction.other_dtypes, *["bool"] * (reduction.is_masked + reduction.has_where)
    if tuple(dtypes[1 : 1 + len(wanted)]) != wanted:
        raise ArgumentTypeError(
            f"the arrays have the types {list(dtypes)}; those after the first must be {list(wanted)}"
        )


def problem_of(request: Request, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Problem:
    """The problem for a request that has no `gradient`. Those that do are resolved in `gradients/backward.py`."""
    if request.reduction.name in INDEX_OPERATORS:
        return INDEX_OPERATORS[request.reduction.name](request, shapes, dtypes)
    check_inputs(request.reduction, dtypes)
    reducer, sources = reducer_of(request, dtypes[0], shapes[0]), dtypes[: len(dtypes) - request.parameters]
    geometry = Geometry.of(without_redundant_borders(request, reducer), shapes[0])
    branch = branch_of(request, reducer, geometry, source_terms(sources))
    return pool_problem(geometry, branch, sources, fills_of(request, dtypes[0]))


def results_of(request: Request, shapes: Sequence[Shape], dtype: str) -> list[tuple[Shape, str]]:
    """The shape and type of each result. Unlike `problem_of`, it does not fix the value of PyTorch's symbolic sizes."""
    reduction, shape = request.reduction, request.window.output_shape(shapes[0])
    if reduction.name == "roi_align_gradient":
        return [(shape, widened(dtype))]
    if reduction.name in REGION_OPERATORS:
        shape = (shapes[1][0], *shape[1:])
    return [(shape, each) for each in result_dtypes(reduction, dtype)]


def result_dtypes(reduction: Reduction, dtype: str) -> list[str]:
    return [*[result_dtype(reduction, dtype)] * value_count(reduction, dtype), *filter(None, [reduction.index_dtype])]
