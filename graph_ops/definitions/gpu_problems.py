"""Restates a problem for a GPU, which has no status flags, cannot be waited for, and gathers where a CPU scatters."""

from __future__ import annotations

import math
from dataclasses import replace

from graph_ops.definitions.repairs import with_repairs_marked
from graph_ops.definitions.specs import IndexSpec, PoolSpec, Problem

_MOST_GATHERED_WINDOWS = 36  # for each element; more tests than this cost more than a pass over a workspace


def _reporting_failures(problem: Problem) -> Problem:
    """Reading an array of failure flags would wait for the kernel."""
    if not problem.failure:
        return problem
    assert isinstance(problem.spec, PoolSpec)
    spec, shapes, dtypes = replace(problem.spec, reports_failure=True), problem.output_shapes, problem.output_dtypes
    return replace(problem, spec=spec, output_shapes=shapes[:-1], output_dtypes=dtypes[:-1], failure="")


def for_a_gpu(problem: Problem) -> Problem:
    spec = problem.spec
    if isinstance(spec, IndexSpec) and spec.is_plain_extreme and spec.index_dtype in ("int32", "int64"):
        visits = [-(-axis.kernel // axis.stride) for axis in spec.axes if axis.is_regular]
        if len(visits) == len(spec.axes) and math.prod(visits) > max(_MOST_GATHERED_WINDOWS, 2 * max(visits)):
            return replace(problem, spec=replace(spec, routes_by_axis=True))
    return _reporting_failures(with_repairs_marked(problem))


def with_planar_results(problem: Problem) -> Problem:
    """Stores a channels-last pool's results row-major. Threads then write a few sectors, and not one whole line."""
    spec, rank = problem.spec, len(problem.order)
    if not (
        isinstance(spec, PoolSpec) and problem.order == (0, *range(2, rank), 1) and problem.output_shapes[0][-1] > 1
    ):
        return problem
    return replace(problem, spec=replace(spec, stores_planar=True))
