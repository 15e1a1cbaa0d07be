"""Restates a box so that its size is an argument of the kernel. A sweep over sizes then shares one build."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graph_ops._schedules.window import LONGEST_SHARED_SUM, Axis, Moving, power_of_two_from
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import Branch, MinCount, PoolSpec, Problem, has_short_rows
from graph_ops.definitions.terms import mentions
from graph_ops.definitions.windows import Shape, TapCount
from graph_ops.errors import ArgumentError

# Each is a class of kernels. A variance needs float64 above the first, and a sum of bytes 32 bits above the second.
_VOLUMES = (64, 256, 2**15, 2**23)
_LENGTHS = (32, 2**10, 2**15)  # a float32 sum down more rows than the first is made in float64
_LARGEST_RANKED_VOLUME = 2**15
_SUMMED_TAP_BY_TAP, _FEWEST_MOMENTS = (3, 4), 10


class RunTimeWindow(NamedTuple):
    statistic: Hashable  # the same for every size of window
    size: tuple[int, ...]  # the window's, and then its `min_count`
    problem: Problem


def _class_of(value: int, classes: Sequence[int]) -> int | None:
    return next((bound for bound in classes if value <= bound), None)


def _sums_alike(axes: Sequence[Axis], reducer: TracedReducer) -> bool:
    """Whether a fixed kernel sums these windows in the same order as one that takes their lengths at run time."""
    if reducer.moments and (
        math.prod(a.kernel for a in axes) < _FEWEST_MOMENTS or any(a.kernel > _LENGTHS[0] for a in axes[:-1])
    ):
        return False
    return axes[-1].kernel <= LONGEST_SHARED_SUM and not any(axis.kernel in _SUMMED_TAP_BY_TAP for axis in axes)


def _moving(axis: Axis, is_ranked: bool, is_last: bool) -> Axis | None:
    if axis.is_identity:
        return axis
    # A selection's blocks are as large as the bound, so its classes lie closer together.
    bound = power_of_two_from(max(axis.kernel, 16)) if is_ranked else _class_of(axis.kernel, _LENGTHS[is_last:])
    is_plain = bound is not None and axis.is_regular and axis.stride == axis.dilation == 1
    return Moving(axis.size, axis.out, axis.begin, axis.end, axis.kernel - 1, bound or 0) if is_plain else None


def _moving_axes(branch: Branch) -> tuple[Axis, ...]:
    """Empty unless every axis can take its length at run time."""
    if branch.axes[0].is_global:
        return branch.axes
    axes = [_moving(axis, bool(branch.reducer.ranks), axis is branch.axes[-1]) for axis in branch.axes]
    return () if None in axes else tuple(filter(None, axes))


def run_time_window(
    request: Request, shapes: Sequence[Shape], dtypes: Sequence[str], fixed: Problem
) -> RunTimeWindow | None:
    """`fixed` is the request's own problem. It must be a box of stride 1, or one window over each whole plane."""
    spec, reduction, pooled = fixed.spec, request.reduction, request.window.pooled
    if (
        not isinstance(spec, PoolSpec)
        or fixed.is_empty
        or has_short_rows(spec)
        or request.gradient
        or request.window.bounds
        or any(a.fit == "bins" for a in pooled)
    ):
        return None
    branch, size = spec.branch, tuple(axis.kernel for axis in pooled)
    reducer, is_global = branch.reducer, branch.axes[0].is_global
    if (
        branch.taps
        or branch.counted
        or reducer.pivot
        or not reducer.commutative
        or not (reducer.is_exact or _sums_alike(branch.axes, reducer))
        or any(mentions(reducer.element, leaf) for leaf in ("position", "place"))
    ):
        return None
    axes = _moving_axes(branch)
    volume = _class_of(math.prod(size), _VOLUMES)
    if reducer.ranks:
        volume = math.prod(axis.max_taps() or 1 for axis in axes)
    if not axes or volume is None or (reducer.ranks and volume > _LARGEST_RANKED_VOLUME) or math.prod(size) == 1:
        return None
    fewest, taps = reduction.min_count, request.taps or request.window.tap_count(shapes[0])
    if taps.is_exact and not reduction.skips_taps and fewest <= taps.most:
        fewest = min(fewest, 1)  # every window has enough
    min_count = MinCount(min(fewest, volume + 1)) if fewest > 1 else None
    reduction = reduction._replace(min_count=min(fewest, 2))
    try:
        taps = TapCount(volume, volume, False, has_run_time_min_count=fewest > 1)
        problem = problem_of(request._replace(reduction=reduction, taps=taps), shapes, dtypes)
    except ArgumentError:  # only a window of this very size is sure to fit its accumulator
        return None
    assert isinstance(problem.spec, PoolSpec)
    # The axes are taken from the new problem, since it may keep a border that the fixed one turned into padding.
    general = problem.spec.branch
    if problem.failure != fixed.failure or general.counted or not (axes := _moving_axes(general)):
        return None
    if not reducer.is_exact and general.reducer.state_dtypes[0] != reducer.state_dtypes[0]:
        return None
    spec = replace(problem.spec, branch=replace(general, axes=axes), min_count=min_count)
    statistic = reduction, tuple(dtypes), tuple(axis and axis.mode for axis in request.window.axes), is_global
    return RunTimeWindow(statistic, (*size, fewest), replace(problem, spec=spec))
