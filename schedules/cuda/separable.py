"""Wide windows: one pass per axis inside one kernel, through shared memory.

A long axis of stride 1 is scanned (van Herk/Gil-Werman), so its cost does not grow with the window.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hidet.ir import dtypes

from schedules.access import Access
from schedules.cuda import cost
from schedules.cuda.kernel import (
    SHARED_BYTES,
    THREADS,
    WARP,
    Candidate,
    CudaKernel,
    fold_axis,
    index_type,
    is_wide,
    load_state,
    read_global,
    shared_out,
    store_state,
    write_global,
)
from schedules.ir import Expr, State, all_of, within
from schedules.rules import as_pool, require
from schedules.task import KernelTask, PoolTask, Reduction
from schedules.window import Axis, Int, Sliding, ceil_div, flatten, least, most, product, round_up

_MIN_SCANNED_KERNEL = 5
_LONGEST_WALK = 5  # tiles that a block takes in turn along the first axis, their shared rows still cached
_Read = Callable[[Sequence[Int]], State]  # from the plane and a position on each axis


def _segment(axis: Axis) -> int:
    """Outputs that one thread scans. Odd, so that neighbouring threads use different banks."""
    if isinstance(axis, Sliding) and axis.stride == axis.dilation == 1 and not axis.oversized:
        return axis.kernel - 1 + axis.kernel % 2 if axis.kernel >= _MIN_SCANNED_KERNEL else 1
    return 1


@dataclass(frozen=True)
class _Pass:
    axis: int | None  # None copies
    bounds: tuple[int, ...]  # of the result: planes, then each axis
    pitch: int  # of the result's rows in shared memory; 0 if it goes straight to the output

    @property
    def length(self) -> int:
        return int(product(self.bounds[:-1]) * self.pitch)


def _plan(reduction: Reduction, tile: Sequence[int]) -> list[_Pass]:
    axes, last = reduction.axes, len(reduction.axes) - 1
    order: list[int | None] = [*reduction.pass_order()]
    order = [None, *order] if order[0] == last else order  # only a copy reads rows in a coalesced way
    spans: list[Int] = [axis.span(extent) for axis, extent in zip(axes, tile[1:], strict=True)]
    bounds = [
        tile[0],
        *(min(span, axis.size) if axis.is_static else span for axis, span in zip(axes, spans, strict=True)),
    ]
    passes = []
    for step, index in enumerate(order):
        if index is not None:
            bounds[index + 1] = tile[index + 1]
        pitch = bounds[-1]
        if order[step + 1 : step + 2] == [last]:
            # Threads take consecutive segments, row after row; this pitch keeps their banks apart across rows.
            advance = round_up(tile[-1], _segment(axes[-1])) * getattr(axes[-1], "stride", 1)
            pitch += (advance - pitch) % WARP
        elif index == last:
            pitch = round_up(pitch, _segment(axes[-1]))
        final = step == len(order) - 1 and index is not None and _segment(axes[index]) == 1
        passes.append(_Pass(index, tuple(bounds), 0 if final else pitch))
    return passes


def _arenas(plans: Sequence[Sequence[_Pass]]) -> list[int]:
    """Passes write two arenas in turn."""
    return [max((step.length for plan in plans for step in plan[turn::2]), default=0) for turn in (0, 1)]


class _Tile:
    def __init__(self, access: Access, thread: Expr, starts: Sequence[Int], lengths: Sequence[Int]) -> None:
        self.access, self.builder, self.thread = access, access.builder, thread
        self.output_starts, self.output_lengths = starts, lengths
        self.starts, self.lengths = list(starts), list(lengths)
        for index, axis in enumerate(access.axes, 1):
            origin = axis.origin(starts[index])
            self.starts[index] = self.builder.let("low", most(origin, 0))
            stop = least(origin + axis.span(lengths[index]), axis.size)
            self.lengths[index] = self.builder.let("reads", stop - self.starts[index])

    def _each(self, extents: Sequence[int], steps: Sequence[int], body: Callable[[list[Int]], None]) -> None:
        with shared_out(self.builder, self.thread, product(extents)) as job:
            local = [at * step for at, step in zip(self.builder.split("local", job, extents), steps, strict=True)]
            with self.builder.when(all_of(*(at < length for at, length in zip(local, self.lengths, strict=True)))):
                plane = self.builder.let("plane", self.starts[0] + local[0], dtypes.int64)
                body(
                    [plane, *(self.builder.let("at", s + at) for s, at in zip(self.starts[1:], local[1:], strict=True))]
                )

    def _scan(
        self, index: int, read: _Read, coords: list[Int], arena: Sequence[Expr], offset: Callable[[Sequence[Int]], Int]
    ) -> None:
        axis, builder, monoid = self.access.axes[index], self.builder, self.access.monoid
        assert isinstance(axis, Sliding)
        first = coords[index + 1]
        count = builder.let("outputs", least(self.starts[index + 1] + self.lengths[index + 1] - first, _segment(axis)))

        def moved(position: Int) -> list[Int]:
            return [*coords[: index + 1], position, *coords[index + 2 :]]

        suffix = builder.copy_state("suffix", monoid.emit_identity(builder))
        with builder.loop("back", axis.kernel, unroll=4) as back:
            tap = builder.let("tap", axis.kernel - 1 - back)
            with builder.when(within(axis.origin(first) + tap, axis.size)):
                longer = monoid.emit_combine(builder, read(moved(axis.origin(first) + tap)), suffix)
                builder.assign_state(suffix, builder.copy_state("next", longer))
            with builder.when(tap < count):
                store_state(builder, arena, offset(moved(first + tap)), suffix)
        prefix = builder.copy_state("prefix", monoid.emit_identity(builder))
        with builder.loop("on", count - 1, unroll=4) as on:
            position = builder.let("tap", axis.origin(first) + axis.kernel + on)
            with builder.when(within(position, axis.size)):
                monoid.emit_update(builder, prefix, read(moved(position)))
            at = builder.let("slot", offset(moved(first + 1 + on)))
            store_state(builder, arena, at, monoid.emit_combine(builder, load_state(builder, arena, at), prefix))

    def _run_pass(self, step: _Pass, read: _Read, arena: Sequence[Expr]) -> _Read:
        access, builder, index = self.access, self.builder, step.axis
        steps = [1] * len(step.bounds)
        if index is not None:
            self.starts[index + 1], self.lengths[index + 1] = (
                self.output_starts[index + 1],
                self.output_lengths[index + 1],
            )
            steps[index + 1] = _segment(access.axes[index])
        extents = [ceil_div(bound, size) for bound, size in zip(step.bounds, steps, strict=True)]
        if index is None:
            extents[-1] = step.pitch
        elif index + 2 < len(extents) and extents[-1] >= WARP // 2:
            extents[-1] = round_up(extents[-1], WARP)  # a warp that straddled two rows would collide in the banks
        starts = list(self.starts)

        def offset(coords: Sequence[Int]) -> Int:
            local = [builder.let("local", at - start) for at, start in zip(coords, starts, strict=True)]
            return flatten(local, [*step.bounds[:-1], step.pitch])

        def compute(coords: list[Int]) -> None:
            if index is None:
                return store_state(builder, arena, offset(coords), read(coords))
            if steps[index + 1] > 1:
                return self._scan(index, read, coords, arena, offset)
            before, after = coords[: index + 1], coords[index + 2 :]
            state = fold_axis(access, access.axes[index], coords[index + 1], lambda at: read([*before, at, *after]))
            if step.pitch:
                return store_state(builder, arena, offset(coords), state)
            return write_global(access, coords[0], coords[1:], state)

        self._each(extents, steps, compute)
        builder.do("barrier")
        return lambda coords: load_state(builder, arena, offset(coords))

    def run(self, plan: Sequence[_Pass], arenas: Sequence[Sequence[Expr]]) -> None:
        def read(coords: Sequence[Int]) -> State:
            return read_global(self.access, coords[0], coords[1:])

        for number, step in enumerate(plan):
            read = self._run_pass(step, read, arenas[number % 2])  # type: ignore[assignment]
        if plan[-1].pitch:
            extents = [*plan[-1].bounds[:-1], plan[-1].pitch]
            self._each(extents, [1] * len(extents), lambda at: write_global(self.access, at[0], at[1:], read(at)))
            self.builder.do("barrier")


def _build(task: PoolTask, tile: tuple[int, ...], walk: int) -> CudaKernel:
    # Siblings share a tile, so their scans start where it does rather than at multiples of a segment.
    kernel = CudaKernel(task, "separable" if len(task.reductions) == 1 else f"separable {tile}")
    outs = [task.planes, *(axis.out for axis in task.reductions[0].axes)]
    counts = [ceil_div(out, extent) for out, extent in zip(outs, tile, strict=True)]
    counts[1] = ceil_div(counts[1], walk)
    builder, block, thread = kernel.launch(product(counts), index_type(task))
    plans = [_plan(reduction, tile) for reduction in task.reductions]
    types = task.reductions[0].monoid.types
    arenas = [[builder.array("arena", dtype, length, True) for dtype in types if length] for length in _arenas(plans)]
    tiles = builder.split("tile", block, counts)
    with builder.loop("step", walk, unroll=1) as step:
        numbers = [tiles[0], tiles[1] * walk + step, *tiles[2:]]
        starts = [builder.let("first", numbers[0] * tile[0], dtypes.int64)]
        starts += [builder.let("start", number * extent) for number, extent in zip(numbers[1:], tile[1:], strict=True)]
        lengths = [
            builder.let("length", least(out - s, extent)) for out, s, extent in zip(outs, starts, tile, strict=True)
        ]
        with builder.when(lengths[1] > 0):
            for reduction, plan in zip(task.reductions, plans, strict=True):
                _Tile(Access(builder, task, reduction, kernel.pointers), thread, starts, lengths).run(plan, arenas)
    return kernel


def _extents(axis: Axis, is_last: bool) -> list[int]:
    out, unit = cost.nominal_out(axis), _segment(axis)
    wishes = (32, 64, 128, 256, 512, 1024, 4096) if is_last else (1, 2, 4, 8, 14, 20, 32, 64, 128, 256)
    return sorted({round_up(ceil_div(out, ceil_div(out, wish)), unit) for wish in wishes})


def _cost(task: PoolTask, tile: tuple[int, ...], walk: int) -> float | None:
    plans = [_plan(reduction, tile) for reduction in task.reductions]
    widest = max(task.reductions, key=lambda reduction: product(axis.span(1) for axis in reduction.axes))
    shared = sum(_arenas(plans)) * sum(dtype.nbytes for dtype in widest.monoid.types)
    if shared > SHARED_BYTES - 256:
        return None
    axes, element_bytes = widest.axes, max(tensor.type.dtype.nbytes for tensor in widest.sources.values())
    outputs = tile[0] * product(
        min(extent, cost.nominal_out(axis)) for axis, extent in zip(axes, tile[1:], strict=True)
    )
    shrink = product(axis.size / axis.out if axis.is_static else getattr(axis, "stride", 1) for axis in axes)
    moved, instructions = outputs * element_bytes * (1 + shrink), 0
    for reduction, plan in zip(task.reductions, plans, strict=True):
        for step in plan:
            axis = None if step.axis is None else reduction.axes[step.axis]
            segment = _segment(axis) if axis else 1
            per_job = 12 + (14 * segment if segment > 1 else 4 * ((axis.max_taps() or 1) if axis else 1))
            instructions += round_up(ceil_div(product(step.bounds), segment), THREADS) * per_job
    reread = cost.rereads(axes, [tile[1] * walk, *tile[2:]], element_bytes)
    return cost.estimate(reread, instructions / moved / len(plans), moved * walk * tile[0] ** 0.5) + 0.5 * reread


def separable(task: KernelTask, architecture: str) -> list[Candidate]:
    pool = as_pool(task)
    siblings, axes = pool.reductions, pool.reductions[0].axes
    slides = all(isinstance(axis, Sliding) for axis in axes)
    require(len(siblings) > 1 or is_wide(siblings[0]) or not slides, "the window is small")
    require(len(axes) <= 4, "there are too many axes")
    require(all(axis.span(1) is not None for sibling in siblings for axis in sibling.axes), "a bin's size is not known")
    require(
        all(sibling.monoid.types == siblings[0].monoid.types for sibling in siblings), "the siblings' states differ"
    )
    tiles = itertools.product((1, 2, 4, 8, 16), *(_extents(axis, axis is axes[-1]) for axis in axes))
    candidates = []
    for tile, walk in itertools.product(tiles, range(1, _LONGEST_WALK + 1)):
        whole = all(extent >= cost.nominal_out(axis) for axis, extent in zip(axes, tile[1:], strict=True))
        useful = (whole or tile[0] == 1) and (walk == 1 or tile[1] * (walk - 1) < cost.nominal_out(axes[0]))
        if useful and (value := _cost(pool, tile, walk)) is not None:
            candidates.append(Candidate(f"tile {tile}, walk {walk}", value, partial(_build, pool, tile, walk)))
    require(candidates, "no tile fits in shared memory")
    return candidates
