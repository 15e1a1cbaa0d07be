"""Global windows: warp and block reductions. Large planes are cut into chunks, so a few still fill the card.

How a plane is divided depends on its size alone, never on the batch, so results repeat exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from schedules.access import Access
from schedules.cuda.kernel import (
    THREADS,
    WARP,
    Candidate,
    CudaKernel,
    load_state,
    read_global,
    read_tap,
    run_length,
    run_type,
    store_state,
    write_global,
)
from schedules.ir import Builder, Expr, State, all_of, c_type, call, carrier, choose, stored_type
from schedules.rules import as_pool, only_reduction, require
from schedules.task import KernelTask, PoolTask
from schedules.window import Int, Whole, ceil_div, channel_count, least, most, round_up

_CHUNK = 16384
_MAX_CHUNKS = 512
_LOADS_PER_THREAD = 4
_BLOCK_WIDE = 4096  # from this size on, a whole block shares a chunk


def _fold_shuffles(access: Access, total: State, group: Int) -> None:
    builder = access.builder
    for distance in (16, 8, 4, 2, 1):
        with builder.when(group > distance):
            other = tuple(builder.var("other", value.type, call("shuffle_xor", value, distance)) for value in total)
            access.monoid.emit_update(builder, total, other)


def _fold_shared(access: Access, total: State, thread: Expr, count: int, distance: int) -> None:
    """The first `distance` threads each add the totals of the `count - 1` threads that far apart."""
    builder = access.builder
    shared = [builder.array("totals", dtype, THREADS, shared=True) for dtype in access.monoid.types]
    store_state(builder, shared, thread, total)
    builder.do("barrier")
    with builder.when(thread < distance), builder.loop("other", count - 1, unroll=8) as other:
        access.monoid.emit_update(builder, total, load_state(builder, shared, thread + (other + 1) * distance))


def _fold_contiguous(
    access: Access, plane: Expr, span: Sequence[Int], member: Int, group: Int, run: int, total: State
) -> None:
    builder, (start, stop) = access.builder, span
    with builder.loop("step", ceil_div(most(stop - start - member * run, 0), group * run), unroll=4) as step:
        at = builder.let("at", start + (step * group + member) * run)
        runs = {}
        for source in access.sources.values():
            address = builder.offset_pointer("address", source, access.source_offset(plane, [at]))
            runs[source] = builder.var("run", run_type(stored_type(source), run))
            with builder.when(run == 1 or call("is_aligned", source)):
                builder.assign(runs[source], call(f"load_run<{run}>", address))
            if run > 1:
                with builder.otherwise():
                    singly = (call("load<1>", address + lane) for lane in range(run))
                    builder.assign(runs[source], call(f"run_of<{c_type(stored_type(source))}>", *singly))
        for lane in range(run):

            def element(source: Expr) -> Expr:
                return builder.var("x", carrier(stored_type(source)), call(f"element<{lane}>", runs[source]))

            access.monoid.emit_update(builder, total, read_tap(access, [at + lane], element))


def _group_size(size: Int, run: Int) -> Int:
    group: Int = choose(size >= _BLOCK_WIDE, THREADS, WARP)
    for smaller in (16, 8, 4, 2, 1):
        group = choose(size <= smaller * _LOADS_PER_THREAD * run, smaller, group)
    return group


def _build(task: PoolTask) -> CudaKernel:
    reduction, kernel = task.reductions[0], CudaKernel(task, "whole")
    size, channels = reduction.axes[0].size, channel_count(reduction.axes)
    longest_run = min(run_length([tensor.type.dtype for tensor in reduction.sources.values()]), 8)
    across = min(1 << (channels - 1).bit_length(), WARP)  # channels side by side in a block
    chunk = round_up(most(_CHUNK // across, ceil_div(size, _MAX_CHUNKS)), longest_run)
    chunks, channel_groups = ceil_div(size, chunk), ceil_div(channels, across)
    cut = chunks > 1
    partials = [
        kernel.workspace(dtype, choose(cut, task.planes * chunks * channels, 0)) for dtype in reduction.monoid.types
    ]
    run = choose(size % longest_run == 0, longest_run, 1)
    group = _group_size(size, run) if channels == 1 else THREADS
    builder, block, thread = kernel.launch(ceil_div(task.planes * chunks * channel_groups * group, THREADS))
    access, group = Access(builder, task, reduction, kernel.pointers), builder.let("group", group)
    item, member = builder.split("item", builder.let("number", block * THREADS + thread), [0, group])
    plane, part, channel_group = builder.split(
        "item", item, [task.planes, builder.let("chunks", chunks), channel_groups]
    )
    span = builder.let("start", part * chunk), builder.let("stop", least((part + 1) * chunk, size))
    total, channel = (
        builder.copy_state("total", access.monoid.emit_identity(builder)),
        channel_group * across + member % across,
    )
    active = all_of(plane < task.planes, channel < channels if channels > 1 else True)
    with builder.when(active):
        if channels > 1:
            with builder.loop(
                "step", ceil_div(most(span[1] - span[0] - member // across, 0), THREADS // across), unroll=8
            ) as step:
                row = builder.let("row", span[0] + step * (THREADS // across) + member // across)
                access.monoid.emit_update(builder, total, read_global(access, plane, [row, channel]))
        for length in sorted({1, longest_run}) if channels == 1 else ():
            with builder.when(run == length):
                _fold_contiguous(access, plane, span, member, group, length, total)
    with builder.when(group == THREADS):
        distance = across if channels > 1 else WARP
        _fold_shared(access, total, thread, THREADS // distance, distance)
    if channels == 1:
        _fold_shuffles(access, total, group)
    with builder.when(all_of(active, member < across)):
        with builder.when(cut):
            store_state(builder, partials, (plane * chunks + part) * channels + channel % channels, total)
        with builder.when(chunks == 1):
            write_global(access, plane, [0, channel][: len(access.axes)], total)
    if cut is not False:
        with kernel.each_element(choose(cut, task.planes * channels, 0)) as (builder, index):
            _fold_partials(
                Access(builder, task, reduction, kernel.pointers), builder, partials, index, chunks, channels
            )
    return kernel


def _fold_partials(
    access: Access, builder: Builder, partials: Sequence[Expr], index: Expr, chunks: Int, channels: int
) -> None:
    plane, channel = builder.split("item", index, [0, channels])
    total = builder.copy_state("total", access.monoid.emit_identity(builder))
    with builder.loop("part", chunks, unroll=16) as part:
        access.monoid.emit_update(
            builder, total, load_state(builder, partials, (plane * chunks + part) * channels + channel)
        )
    write_global(access, plane, [0, channel][: len(access.axes)], total)


def whole_planes(task: KernelTask, architecture: str) -> list[Candidate]:
    reduction = only_reduction(task)
    require(isinstance(reduction.axes[0], Whole), "the window is not the whole plane")
    require(reduction.monoid.commutative, "the reducer does not commute")
    return [Candidate("tree", 1.0, partial(_build, as_pool(task)))]
