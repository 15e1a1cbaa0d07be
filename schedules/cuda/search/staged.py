"""For small planes of odd width: whole planes are staged through shared memory, so that global accesses are aligned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import Builder, stored_type
from ...ir.expressions import Expr
from ...ir.integers import Int, ceil_div, flatten, least, product, round_up
from ...shared.access import Access, load, store
from ..cost import LINE_BYTES, WARP, Block
from ..emit.patch import Patch, PatchShape, Place, input_taps
from ..emit.runs import LONGEST_RUN, RUN_BYTES, load_run, pointer_into, run_length
from ..emit.traits import traits_of
from ..kernel import SHARED_BYTES, Candidate, Estimate, LaunchSequence, shared_out, split
from .direct import THREAD_COUNTS, store_run_of, whole_patches
from .estimates import PatchCost, input_side, output_side, plane_bytes

_BLOCK_BYTES = (4 << 10, 10 << 10, 20 << 10, 40 << 10)
_MOST_COPY_TURNS = 12
_PATCHES_TRIED = 6


def _copy(
    builder: Builder, thread: Expr, threads: int, ends: Sequence[tuple[Expr, Int]], length: Int, most: int, run: int
) -> None:
    """Copies `length` elements, which is no more than `most`. Every load is issued before the first store."""
    (source, source_start), (target, target_start) = ends
    firsts = [builder.let("first", (turn * threads + thread) * run) for turn in range(ceil_div(most, threads * run))]
    runs = [load_run(builder, source, source_start + first, run, first + run <= length) for first in firsts]
    for first, value in zip(firsts, runs, strict=True):
        builder.do("store_run", expr.Add(target, expr.convert(target_start + first)), value, first + run <= length)
    with builder.when(run > 1 and thread < length % run):
        last = length - 1 - thread
        store(builder, target, target_start + last, load(builder, source, source_start + last))


def _build(shape: PatchShape, group: int, threads: int, kernel: LaunchSequence) -> None:
    reduction, patches = shape.reduction, shape.patches()
    builder, block, thread = kernel.launch(ceil_div(reduction.planes, group), threads, dtypes.int32)
    access, first = (
        Access(builder, reduction),
        builder.let("first", expr.Cast(block, dtypes.int64) * group, dtypes.int64),
    )
    planes = builder.let("planes_here", least(reduction.planes - first, group))

    def mirrors(tensors: Sequence[Expr], size: int) -> list[Expr]:
        return [builder.array("mirror", stored_type(tensor), group * size, shared=True) for tensor in tensors]

    def copy(tensors: Sequence[Expr], copies: Sequence[Expr], size: int, direction: int) -> None:
        for tensor, mirror in zip(tensors, copies, strict=True):
            run = kernel.run(run_length(group * size, longest=RUN_BYTES // stored_type(tensor).nbytes))
            ends = [(tensor, first * size), (mirror, 0)][::direction]
            _copy(builder, thread, threads, ends, planes * size, group * size, run)

    sizes = product(reduction.sizes), product(reduction.outs)
    inputs, outputs = mirrors(access.sources, sizes[0]), mirrors(access.outputs, sizes[1])
    copy(access.sources, inputs, sizes[0], 1)
    builder.do("barrier")
    with shared_out(builder, thread, threads, planes * product(patches)) as job:
        local, *numbers = split(builder, job, [group, *patches])
        local, plane = builder.let("local", local), builder.let("plane", first + local, dtypes.int64)
        place = Place.numbered(access, shape, plane, numbers)
        taps = input_taps(access, place, [(mirror, local) for mirror in inputs], shape.load_run())
        Patch(access, shape, taps, place).write(
            plane,
            place.corner,
            [count * extent for count, extent in zip(patches, shape.extents, strict=True)],
            store_run_of(shape),
            [
                pointer_into(builder, mirror, flatten([local, *place.corner], [1, *reduction.outs]))
                for mirror in outputs
            ],
        )
    builder.do("barrier")
    copy(access.outputs, outputs, sizes[1], -1)


def candidates(siblings: Sequence[WindowReduction]) -> Iterator[Candidate]:
    reduction = siblings[0]
    if (
        len(siblings) > 1
        or reduction.view
        or not all(axis.is_static for axis in reduction.axes)
        or not traits_of(reduction).stores_densely
    ):
        return
    sides = input_side(reduction, 1), output_side(reduction, 1)
    lengths = [product(side.sizes) * dtype.nbytes for side in sides for dtype in side.dtypes]
    size, unit = sum(lengths), RUN_BYTES // run_length(*lengths, longest=RUN_BYTES)
    is_aligned = all(side.sizes[-1] * dtype.nbytes % RUN_BYTES == 0 for side in sides for dtype in side.dtypes)
    groups = {round_up(max(wish // size, 1), unit) for wish in _BLOCK_BYTES}
    groups = {group for group in groups if not is_aligned and group * size <= SHARED_BYTES - 256}
    costs = [
        PatchCost(
            shape, input_side(reduction, shape.load_run(), True), output_side(reduction, store_run_of(shape), True)
        )
        for shape in (whole_patches(reduction) if groups else ())
    ]
    costs = [cost for cost in costs if cost.is_modest]
    for cost in sorted(costs, key=lambda cost: product(cost.shape.patches()) * cost.instructions)[:_PATCHES_TRIED]:
        patches = cost.shape.patches()
        for group, threads in ((group, threads) for group in sorted(groups) for threads in THREAD_COUNTS):
            turns = [ceil_div(group * length, threads * RUN_BYTES) for length in lengths]
            if max(turns) <= _MOST_COPY_TURNS:
                jobs, moved = ceil_div(group * product(patches), WARP), group * size
                instructions = jobs * cost.instructions + threads / WARP * (50 + 8 * sum(turns))
                counts = (
                    instructions,
                    jobs * cost.passes(patches) + 2 * moved / LINE_BYTES,
                    moved,
                    1 + cost.dependent_loads,
                )
                block = Block(threads, max(cost.registers, 20 + 4 * max(turns)), moved, *counts)
                label = f"{group} planes staged, patch {cost.shape.extents}, {threads} threads"
                build = partial(_build, cost.shape, group, threads)
                yield Candidate(
                    label,
                    build,
                    Estimate(block, 1 / group, plane_bytes(siblings), LONGEST_RUN * max(turns) + cost.elements),
                )
