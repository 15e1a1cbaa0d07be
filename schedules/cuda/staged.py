"""Small or odd-width planes: whole planes are copied to shared memory as one aligned run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hidet.ir import dtypes, expr

from ..access import Access, load, store
from ..analysis.windows import reductions_of
from ..expressions import Expr, State, call
from ..integers import Int, ceil_div, flatten, least, product, round_up
from ..ir import stored_type
from ..reduction import Reduction
from ..stage import Stage, require
from ..window import Sliding
from .kernel import RUN_BYTES, THREADS, Candidate, CudaKernel, fold_window, index_type, is_wide, run_length, shared_out

_MAX_STAGED_BYTES = 32 << 10
_PREFERRED_STAGED_BYTES = 12 << 10  # enough loads in flight, with room for eight blocks on a multiprocessor


def _build(siblings: Sequence[Reduction], group: int) -> CudaKernel:
    kernel, total, sizes, outs = CudaKernel(), siblings[0].planes, siblings[0].sizes, siblings[0].outs
    builder, block, thread = kernel.launch(ceil_div(total, group), index_type(siblings))
    accesses = [Access(builder, reduction) for reduction in siblings]
    first = builder.let("first", block * group, dtypes.int64)
    planes = builder.let("planes_here", least(total - first, group))
    staged: dict[Expr, Expr] = {}
    for source in accesses[0].sources:
        dtype, length = stored_type(source), builder.let("length", planes * product(sizes))
        staged[source] = builder.array("staged", dtype, group * product(sizes), shared=True)
        start, run = builder.offset_pointer("start", source, first * product(sizes)), run_length([dtype])
        runs = builder.let("runs", expr.IfThenElse(call("is_aligned", start), length // run, expr.convert(0)))
        with builder.loop("turn", ceil_div(group * product(sizes) // run, THREADS), unroll=8) as turn:
            number = builder.let("run", turn * THREADS + thread)
            with builder.when(number < runs):
                copied = call(f"load_run<{run}>", start + number * run)
                builder.do("store_run", expr.Add(staged[source], number * run), copied)
        with shared_out(builder, thread, length - runs * run) as job:
            store(builder, staged[source], runs * run + job, load(builder, start, runs * run + job))
    builder.do("barrier")
    with shared_out(builder, thread, planes * product(outs)) as job:
        local, *coords = builder.split("at", job, [group, *outs])
        plane = builder.let("plane", first + local, dtypes.int64)
        for access in accesses:

            def read(positions: list[Int]) -> State:
                offset = flatten([local, *positions], [group, *sizes])
                return access.element(plane, positions, lambda source: load(builder, staged[source], offset))

            access.write(plane, coords, fold_window(access, coords, read))
    return kernel


def staged_planes(stage: Stage, architecture: str) -> list[Candidate]:
    siblings = reductions_of(stage)
    reduction = siblings[0]
    axes, moved = reduction.axes, [tensor.dtype for tensor in reduction.sources.values()]
    require(all(axis.is_static for sibling in siblings for axis in sibling.axes), "the plane's size is not known")
    require(not any(is_wide(sibling) for sibling in siblings), "the window is wide")
    elements = product(axis.size for axis in axes)
    plane_bytes = elements * sum(dtype.nbytes for dtype in moved)
    require(plane_bytes <= _MAX_STAGED_BYTES, "a plane does not fit in shared memory")
    slides = len(siblings) == 1 and all(isinstance(axis, Sliding) for axis in axes)
    require(not slides or run_length(moved, axes[-1].size) < run_length(moved), "rows are aligned already")
    unit = RUN_BYTES // min(dtype.nbytes for dtype in moved) // run_length(moved, elements)
    unit = unit if unit * plane_bytes <= _MAX_STAGED_BYTES else 1
    groups = {round_up(ceil_div(size, plane_bytes), unit) for size in (4 << 10, _PREFERRED_STAGED_BYTES, 24 << 10)}
    return [
        Candidate(
            f"{group} planes a block",
            1 + abs(group * plane_bytes / _PREFERRED_STAGED_BYTES - 1) / 10,
            partial(_build, siblings, group),
        )
        for group in sorted(groups | {unit})
        if group * plane_bytes <= _MAX_STAGED_BYTES
    ]
