"""Restates a box so that its size is an argument of the kernel. A sweep over sizes then shares one build."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graph_ops._schedules.window import Axis, Moving, power_of_two_from
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.requests import Request
from graph_ops.definitions.specs import PoolSpec, Problem, has_short_rows
from graph_ops.definitions.terms import mentions
from graph_ops.definitions.windows import Shape, TapCount
from graph_ops.errors import ArgumentError

# Each is a class of kernels. A variance needs float64 above the first, and a sum of bytes 32 bits above the second.
_VOLUMES = (64, 256, 2**15, 2**23)
_LENGTHS = (32, 2**10, 2**15)  # a float32 sum down more rows than the first is made in float64
_LARGEST_RANKED_VOLUME = 2**15


class RunTimeWindow(NamedTuple):
    statistic: Hashable  # the same for every size of window
    size: tuple[int, ...]
    problem: Problem
    is_exact: bool  # whether it gives the same bits as the kernel for this one size


def _class_of(value: int, classes: Sequence[int]) -> int | None:
    return next((bound for bound in classes if value <= bound), None)


def _is_exact(reducer: TracedReducer) -> bool:
    return bool(reducer.ranks) or reducer.idempotent or not set(reducer.state_dtypes) & set(FLOATS)


def _moving(axis: Axis, is_ranked: bool, is_last: bool) -> Axis | None:
    if axis.is_identity:
        return axis
    # A selection's blocks are as large as the bound, so its classes lie closer together.
    bound = power_of_two_from(max(axis.kernel, 16)) if is_ranked else _class_of(axis.kernel, _LENGTHS[is_last:])
    is_plain = bound is not None and axis.is_regular and axis.stride == axis.dilation == 1
    return Moving(axis.size, axis.out, axis.begin, axis.end, axis.kernel - 1, bound or 0) if is_plain else None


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
        or any(a.fit == "bins" for a in pooled)
    ):
        return None
    (branch,), size = spec.branches, tuple(axis.kernel for axis in pooled)
    reducer, is_global = branch.reducer, branch.axes[0].is_global
    if (
        branch.taps
        or branch.counted
        or not reducer.commutative
        or any(mentions(reducer.element, leaf) for leaf in ("position", "place"))
    ):
        return None
    axes = [a if is_global else _moving(a, bool(reducer.ranks), a is branch.axes[-1]) for a in branch.axes]
    volume = _class_of(math.prod(size), _VOLUMES)
    if reducer.ranks:
        volume = math.prod(axis.max_taps() or 1 for axis in axes if axis)
    if None in axes or volume is None or (reducer.ranks and volume > _LARGEST_RANKED_VOLUME) or math.prod(size) == 1:
        return None
    needs_all = reduction.min_count == math.prod(size) and not is_global
    reduction = reduction._replace(min_count=2) if needs_all else reduction
    try:
        taps = TapCount(volume, volume, False, needs_all=needs_all)
        problem = problem_of(request._replace(reduction=reduction, taps=taps), shapes, dtypes)
    except ArgumentError:  # only a window of this very size is sure to have enough taps, or to fit its accumulator
        return None
    assert isinstance(problem.spec, PoolSpec)
    if problem.failure != fixed.failure:
        return None
    own = replace(problem.spec.branches[0], axes=tuple(axis for axis in axes if axis))
    statistic = reduction, tuple(dtypes), tuple(axis and axis.mode for axis in request.window.axes), is_global
    return RunTimeWindow(
        statistic, size, replace(problem, spec=replace(problem.spec, branches=(own,))), _is_exact(reducer)
    )
