"""Wide windows: one pass per axis inside one kernel, through shared memory.

A long axis of stride 1 is scanned (van Herk/Gil-Werman), so its cost does not grow with the window.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hidet.ir import dtypes

from ..access import Access, load_state, store_state
from ..analysis.windows import reductions_of
from ..expressions import Expr, State
from ..integers import Int, ceil_div, flatten, least, most, product, replaced, round_up
from ..ir import all_of, within
from ..reduction import Reduction
from ..scan import Line, Slots, one_line, scan_block
from ..splitting import has_many_visits
from ..stage import Stage, require
from ..window import Axis, Sliding
from . import cost
from .kernel import SHARED_BYTES, THREADS, WARP, Candidate, CudaKernel, fold_axis, index_type, is_wide, shared_out

_MIN_SCANNED_KERNEL = 5
_MAX_SCANNED_KERNEL = 128  # one thread scans a whole segment, so longer ones leave most of a block idle
_MOST_REREADS = 4  # beyond this, a pass over memory for each axis is cheaper
# A block takes up to this many tiles in turn along the first axis, their shared rows still cached. By then it has
# saved four fifths of what can be saved, and a longer walk leaves fewer blocks.
_LONGEST_WALK = 5
_TILE_PLANES = (1, 2, 4, 8, 16)
_TILE_COLUMNS = (32, 64, 128, 256, 512, 1024, 4096)
# Powers of two, with 14 and 20 for 16: with a halo, they are the sides of the 3-D tiles that fill shared memory.
_TILE_ROWS = (1, 2, 4, 8, 14, 20, 32, 64, 128, 256)
_Read = Callable[[Sequence[Int]], State]  # from the plane and a position on each axis


def _segment(axis: Axis) -> int:
    """Outputs that one thread scans. Odd, so that neighbouring threads use different banks."""
    if isinstance(axis, Sliding) and axis.stride == axis.dilation == 1 and not axis.oversized:
        return axis.kernel - 1 + axis.kernel % 2 if _MIN_SCANNED_KERNEL <= axis.kernel <= _MAX_SCANNED_KERNEL else 1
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
        axis, builder = self.access.axes[index], self.builder
        assert isinstance(axis, Sliding)
        first = coords[index + 1]
        count = builder.let("outputs", least(self.starts[index + 1] + self.lengths[index + 1] - first, _segment(axis)))

        origin = builder.let("origin", axis.origin(first))

        def slot(output: Int) -> Int:
            return offset(replaced(coords, index + 1, first + output))

        def keep(output: Int, state: State) -> None:
            store_state(builder, arena, slot(output), state)

        line = Line(
            lambda tap: within(origin + tap, axis.size), lambda tap: read(replaced(coords, index + 1, origin + tap))
        )
        slots = Slots(keep, lambda output: load_state(builder, arena, slot(output)), keep)
        scan_block(self.access, one_line(line, slots), axis.kernel, count, unroll=4)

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
            return access.write(coords[0], coords[1:], state)

        self._each(extents, steps, compute)
        builder.do("barrier")
        return lambda coords: load_state(builder, arena, offset(coords))

    def run(self, plan: Sequence[_Pass], arenas: Sequence[Sequence[Expr]]) -> None:
        def read(coords: Sequence[Int]) -> State:
            return self.access.read(coords[0], coords[1:])

        for number, step in enumerate(plan):
            read = self._run_pass(step, read, arenas[number % 2])  # type: ignore[assignment]
        if plan[-1].pitch:
            extents = [*plan[-1].bounds[:-1], plan[-1].pitch]
            self._each(extents, [1] * len(extents), lambda at: self.access.write(at[0], at[1:], read(at)))
            self.builder.do("barrier")


def _build(siblings: Sequence[Reduction], tile: tuple[int, ...], walk: int) -> CudaKernel:
    # Siblings share a tile, so their scans start where it does rather than at multiples of a segment.
    kernel = CudaKernel("separable" if len(siblings) == 1 else f"separable {tile}")
    outs = [siblings[0].planes, *siblings[0].outs]
    counts = [ceil_div(out, extent) for out, extent in zip(outs, tile, strict=True)]
    counts[1] = ceil_div(counts[1], walk)
    builder, block, thread = kernel.launch(product(counts), index_type(siblings))
    plans = [_plan(reduction, tile) for reduction in siblings]
    types = siblings[0].monoid.types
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
            for reduction, plan in zip(siblings, plans, strict=True):
                _Tile(Access(builder, reduction), thread, starts, lengths).run(plan, arenas)
    return kernel


def _extents(axis: Axis, is_last: bool) -> list[int]:
    out, unit = cost.nominal_out(axis), _segment(axis)
    wishes = _TILE_COLUMNS if is_last else _TILE_ROWS
    return sorted({round_up(ceil_div(out, ceil_div(out, wish)), unit) for wish in wishes})


def _cost(siblings: Sequence[Reduction], tile: tuple[int, ...], walk: int) -> float | None:
    plans = [_plan(reduction, tile) for reduction in siblings]
    widest = max(siblings, key=lambda reduction: product(axis.span(1) for axis in reduction.axes))
    shared = sum(_arenas(plans)) * widest.monoid.state_bytes
    if shared > SHARED_BYTES - 256:
        return None
    axes, element_bytes = widest.axes, widest.element_bytes
    outputs = tile[0] * product(
        min(extent, cost.nominal_out(axis)) for axis, extent in zip(axes, tile[1:], strict=True)
    )
    shrink = product(axis.size / axis.out if axis.is_static else getattr(axis, "stride", 1) for axis in axes)
    moved, instructions = outputs * element_bytes * (1 + shrink), 0
    for reduction, plan in zip(siblings, plans, strict=True):
        for step in plan:
            axis = None if step.axis is None else reduction.axes[step.axis]
            segment = _segment(axis) if axis else 1
            per_job = 12 + (14 * segment if segment > 1 else 4 * ((axis.max_taps() or 1) if axis else 1))
            instructions += round_up(ceil_div(product(step.bounds), segment), THREADS) * per_job
    reread = cost.rereads(axes, [tile[1] * walk, *tile[2:]], element_bytes)
    if reread > _MOST_REREADS:
        return None
    return cost.estimate(reread, instructions / moved / len(plans), moved * walk * tile[0] ** 0.5) + 0.5 * reread


def separable(stage: Stage, architecture: str) -> list[Candidate]:
    siblings = reductions_of(stage)
    axes, every_axis = siblings[0].axes, [axis for sibling in siblings for axis in sibling.axes]
    slides = all(isinstance(axis, Sliding) for axis in axes)
    require(len(siblings) > 1 or is_wide(siblings[0]) or not slides, "the window is small")
    require(len(axes) <= 4, "there are too many axes")
    require(all(axis.span(1) is not None for axis in every_axis), "a bin's size is not known")
    require(
        not any(has_many_visits(axis) and _segment(axis) == 1 for axis in every_axis), "an axis is too long to scan"
    )
    require(
        all(sibling.monoid.types == siblings[0].monoid.types for sibling in siblings), "the siblings' states differ"
    )
    tiles = itertools.product(_TILE_PLANES, *(_extents(axis, n == len(axes) - 1) for n, axis in enumerate(axes)))
    candidates = []
    for tile, walk in itertools.product(tiles, range(1, _LONGEST_WALK + 1)):
        whole = all(extent >= cost.nominal_out(axis) for axis, extent in zip(axes, tile[1:], strict=True))
        useful = (whole or tile[0] == 1) and (walk == 1 or tile[1] * (walk - 1) < cost.nominal_out(axes[0]))
        if useful and (value := _cost(siblings, tile, walk)) is not None:
            candidates.append(Candidate(f"tile {tile}, walk {walk}", value, partial(_build, siblings, tile, walk)))
    require(candidates, "no tile fits in shared memory without reading its input many times")
    return candidates
