"""Finds a stage's reductions: planes, then the pooled axes, then any channels, in the order of the input's memory."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from hidet.ir import expr

from ..ir.builder import carrier
from ..ir.expressions import Expr, Interner, State, index_var, reads, rewrite, substitute
from ..ir.integers import Int, is_exactly, product, unflatten
from ..ir.monoid import Monoid
from ..ir.selection import Selection
from ..ir.stage import Declined, Stage, Store, Tensor, require
from ..ir.stencil import Stencil
from ..ir.views import ViewAxis
from ..nodes import between_parts, folds, with_states
from ..window import Axis, Channels, Sliding, Whole
from .domains import domain_of
from .geometry import Dimension
from .guards import proved_inside
from .lifting import Lifted, lift
from .ranges import Ranges, is_dense
from .reduction import Feature, WindowReduction
from .stages import ranges_of

MOST_SIBLINGS = 6  # the most windows in one kernel, or reductions over one window; each adds to the build time


def _key(values: Sequence[Int]) -> tuple[object, ...]:
    return tuple(map(Ranges().size, values))


def _geometry(lifted: Lifted) -> tuple[object, ...]:
    def fields(axis: Axis) -> list[Int]:
        return [getattr(axis, field.name) for field in dataclasses.fields(axis)]

    windows = ((type(d.axis), _key(fields(d.axis)), id(d.coord), d.is_flipped) for d in lifted.dimensions)
    return *windows, lifted.stencil, isinstance(lifted.monoid, Selection) and lifted.monoid


def _runs(dimensions: Sequence[Dimension], views: Sequence[Sequence[ViewAxis]]) -> list[list[Dimension]]:
    """Groups the dimensions: first those of the planes, then those of each axis.

    Neighbours that are contiguous in memory are merged if both are unpooled, or both are global.
    """
    runs = [[dimensions[0]]]
    for number, pair in enumerate(itertools.pairwise(dimensions)):
        alike = all(d.is_carried for d in pair) or all(d.axis.is_global for d in pair)
        if alike and all(not view[number].mode and is_dense(*view[number : number + 2]) for view in views):
            runs[-1].append(pair[1])
        else:
            runs.append([pair[1]])
    if len(runs) == 1 and dimensions[0].is_carried:
        return [runs[0][:-1], runs[0][-1:]]
    return runs if dimensions[0].is_carried else [[], *runs]


def _in_runs(tensor: Tensor, runs: Sequence[Sequence[Dimension]]) -> Tensor:
    if not tensor.view:
        return tensor
    places = iter(tensor.view)
    view = [functools.reduce(ViewAxis.joined, [next(places) for _ in run] or [ViewAxis(1, 0)]) for run in runs]
    return tensor.viewed([product(dimension.axis.size for dimension in run) for run in runs], view)


def _axis(run: Sequence[Dimension], may_be_channels: bool, may_trim: bool) -> Axis:
    axis, size = run[0].axis, product(dimension.axis.size for dimension in run)
    if run[0].is_carried:
        return (Channels if may_be_channels else Sliding)(size, size)
    return Whole(size) if axis.is_global else axis.trimmed() if may_trim else axis


def _over_runs(stencil: Stencil, runs: Sequence[Sequence[Dimension]], axes: Sequence[Axis], ranges: Ranges) -> Stencil:
    """Keeps one tap number for each axis. Dimensions are merged only where they have a single tap."""
    numbers = tuple(stencil.numbers[stop - 1] for stop in itertools.accumulate(map(len, runs)))[1:]
    ranges, kernels = ranges.counting(numbers, [axis.kernel for axis in axes]), [axis.kernel for axis in axes]
    weighings = tuple(w.with_weights(ranges.normalised(w.weights.values())) for w in stencil.weighings)
    footprint = None if stencil.footprint is None else stencil.footprint.reshape(kernels)
    return dataclasses.replace(stencil, numbers=numbers, footprint=footprint, weighings=weighings)


def _with_reads(roots: Sequence[Expr], replacement: Callable[[Expr], Expr]) -> State:
    return rewrite(roots, lambda node, _: replacement(node) if isinstance(node, expr.TensorElement) else None)


def _reduction(stage: Stage, lifted: Mapping[Expr, Lifted], stores: Sequence[Store], merges: bool) -> WindowReduction:
    """Merges reductions over the same window into one, whose state holds all of theirs."""
    parts = list(lifted.values())
    monoid = parts[0].monoid if len(parts) == 1 else Monoid.side_by_side([part.monoid for part in parts])
    views = [read.base.view for part in parts for read in reads(part.element) if read.base.view]
    runs = _runs(parts[0].dimensions, views) if merges else [[], *([each] for each in parts[0].dimensions)]
    stencil, plane = parts[0].stencil, index_var("plane")
    axes = tuple(_axis(run, len(runs) > 2 and run is runs[-1], stencil is None) for run in runs[1:])
    taps, coords = (tuple(index_var(hint) for _ in axes) for hint in ("tap", "at"))
    planes, moved = product(dimension.axis.size for dimension in runs[0]), dict[Expr, Int]()
    for run, tap, coord in zip(runs, (plane, *taps), (plane, *coords), strict=True):
        places = (unflatten(tap, [d.axis.size for d in run]), unflatten(coord, [d.axis.out for d in run]))
        for dimension, position, output in zip(run, *places, strict=True):
            moved[dimension.position] = position
            if dimension.coord is not None:
                moved[dimension.coord] = dimension.axis.out - 1 - output if dimension.is_flipped else output
    sizes = [planes, *(axis.size for axis in axes), *(axis.out for axis in axes)]
    ranges, sources = Ranges().counting([plane, *taps, *coords], sizes), dict[Expr, tuple[Expr, Tensor]]()

    def as_variable(read: Expr) -> Expr:
        variable = expr.Var("x", carrier(read.base.dtype))
        return (
            read if read.protected else sources.setdefault(read.base.pointer, (variable, _in_runs(read.base, runs)))[0]
        )

    element = ranges.normalised(
        substitute(_with_reads([e for part in parts for e in part.element], as_variable), moved)
    )
    require(sources, "no element reads the tensor")
    components = iter(monoid.left)
    states = {
        fold: substitute(part.result, dict(zip(part.monoid.left, components, strict=False)))
        for fold, part in lifted.items()
    }
    results = with_states([store.value for store in stores], states)
    results = _with_reads(results, lambda read: read if read.protected else proved_inside(read, ranges_of(stage)))
    results = _with_reads(substitute(results, moved), lambda read: ranges.normalised([read])[0])
    offsets = ranges.normalised(substitute([store.offset for store in stores], moved))
    stored = tuple(map(Store, (store.tensor for store in stores), offsets, Interner()(results)))
    if stencil:
        stencil = _over_runs(stencil.substituted(moved), runs, axes, ranges)
    return WindowReduction(
        planes, axes, monoid, plane, taps, coords, dict(sources.values()), Interner()(element), stored, stencil
    )


def _analyse(stage: Stage, merges: bool = True) -> tuple[WindowReduction, ...]:
    single = {coord: 0 for coord, size in zip(stage.coords, stage.shape, strict=True) if is_exactly(size, 1)}
    placed = substitute([part for store in stage.stores for part in (store.offset, store.value)], single)
    stores = list(map(Store, (store.tensor for store in stage.stores), placed[::2], placed[1::2]))
    found = folds(placed)
    require(found, "there is no reduction")
    require(not any(between_parts(extent) for fold in found for extent in fold.shape), "the data gives the bounds")
    lifted = dict(zip(found, lift(stage, [domain_of(fold) for fold in found]), strict=True))
    windows: dict[object, tuple[dict[Expr, Lifted], list[Store]]] = {}
    for fold, part in lifted.items():
        windows.setdefault(_geometry(part), ({}, []))[0][fold] = part
    for store in stores:
        geometries = {_geometry(lifted[fold]) for fold in folds([store.value]) or found[:1]}
        require(len(geometries) == 1, "a result combines different windows")
        windows[geometries.pop()][1].append(store)
    require(
        max(len(windows), *(len(indices) for indices, _ in windows.values())) <= MOST_SIBLINGS,
        "there are many siblings",
    )
    reductions = tuple(_reduction(stage, *window, merges) for window in windows.values())
    frames = {
        (_key([r.planes, *r.sizes, *r.outs]), len(r.pass_order()), frozenset(t.pointer for t in r.sources.values()))
        for r in reductions
    }
    require(len(frames) == 1, "sibling windows read different tensors, or different axes")
    return reductions


@functools.lru_cache(8)
def _outcome(stage: Stage) -> tuple[WindowReduction, ...] | str:
    """The stage's reductions, or the reason that it has none. It is cached because every rule asks."""
    try:
        return _analyse(stage)
    except Declined as reason:
        return str(reason)


def has_reductions(stage: Stage, *accepted: Feature) -> bool:
    outcome = _outcome(stage)
    return not isinstance(outcome, str) and all(set(accepted).issuperset(r.features) for r in outcome)


def reductions_of(stage: Stage, *accepted: Feature) -> tuple[WindowReduction, ...]:
    """One for each window in the stage. These siblings have the same sources, planes and shapes.

    It declines for a window with a feature that the caller has not `accepted`.
    """
    outcome = _outcome(stage)
    if isinstance(outcome, str):
        raise Declined(outcome)
    for feature in (feature for reduction in outcome for feature in reduction.features):
        require(feature in accepted, feature.value)
    return outcome


def unmerged_reductions(stage: Stage) -> tuple[WindowReduction, ...]:
    """The same with one plane, and an axis for each dimension of the sources."""
    return _analyse(stage, merges=False)


def only_reduction(stage: Stage, *accepted: Feature) -> WindowReduction:
    reduction, *siblings = reductions_of(stage, *accepted)
    require(not siblings, "there are sibling windows")
    return reduction
