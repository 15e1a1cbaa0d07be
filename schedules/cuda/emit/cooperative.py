"""Cooperative reduction in loops, for global windows, adaptive bins, and windows whose size is given at run time.

Several lanes of a warp share one window. A large window is also cut into parts, so that a few windows still fill the
GPU. The split depends only on the window, never on the batch, so results are reproducible.

Each thread takes the same window in several planes or channels, which keeps more loads in flight and computes the
window's bounds only once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, all_of, choose, negated, stored_type
from ...ir.expressions import Expr, State
from ...ir.integers import Int, ceil_div, flatten, is_exactly, least, most, product
from ...ir.monoid import Folding, Monoid
from ...shared.access import Access, load_state, store_state
from ...window import Axis, channel_count, spatial
from ..cost import WARP
from ..kernel import THREADS, LaunchSequence, largest_index
from .runs import LONGEST_RUN, RUN_BYTES, element_of, per_access, run_length, store_run
from .traits import traits_of
from .views import view_loaders
from .warps import fold_group, lanes_for

LOADS_IN_A_STEP = 4  # how many loads a lane issues together, along the last pooled axis
_STEPS_IN_A_PART = 4
_SMALL_WINDOW = 256  # a window of up to this many taps is never cut into parts
_MOST_PARTS = 1024
_LANES_BESIDE_CHANNELS = 8  # lanes that share a window in channels-last data; the warp's others take other channels
_BLOCK_WIDE = 512  # a global window that takes this many loads is shared by a whole thread block
UNROLLED_STEPS = 4


def _typical_taps(axis: Axis) -> Int:
    return axis.taps_at_any_size() or ceil_div(axis.size, most(axis.out, 1))


class WindowSplit:
    """How a window is divided among lanes and into parts. The last pooled axis is counted in runs of `run` taps."""

    def __init__(self, axes: Sequence[Axis], reduction: WindowReduction) -> None:
        pooled, self.has_channels = spatial(axes), len(spatial(axes)) < len(axes)
        self.is_whole_row = len(axes) == 1 and axes[0].is_global and reduction.monoid.commutative
        self.run = min(RUN_BYTES // reduction.element_bytes, LONGEST_RUN) if self.is_whole_row else 1
        self.taps = [_typical_taps(axis) for axis in pooled]
        self.taps[-1] = ceil_div(self.taps[-1], self.run)
        self.in_step = LOADS_IN_A_STEP * (2 if self.has_channels and len(pooled) == 1 else 1)
        self.lanes: list[Int] = [1] * len(pooled)
        if reduction.monoid.commutative:
            largest = _LANES_BESIDE_CHANNELS if self.has_channels else WARP
            self.lanes[-1] = lanes_for(self.taps[-1], LOADS_IN_A_STEP * (1 + self.has_channels), largest)
            if self.is_whole_row:
                self.lanes[-1] = choose(self.taps[-1] >= _BLOCK_WIDE, THREADS, self.lanes[-1])
            elif len(pooled) > 1:
                self.lanes[-2] = least(lanes_for(self.taps[-2], LOADS_IN_A_STEP), largest // self.lanes[-1])
        self.group = product(self.lanes)
        self.parts: Int = 1
        if not all(axis.taps_at_any_size() for axis in pooled) or product(self.taps) > _SMALL_WINDOW:
            wanted = ceil_div(
                product(self.taps), self.group * LOADS_IN_A_STEP * _STEPS_IN_A_PART * (2 - self.has_channels)
            )
            self.parts = most(least(least(wanted, ceil_div(self.taps[0], self.lanes[0])), _MOST_PARTS), 1)


@dataclass(frozen=True)
class ThreadShare:
    planes: int  # how many one thread takes
    channels: int
    threads: int


class CooperativeKernel:
    def __init__(self, reduction: WindowReduction, shape: ThreadShare, kernel: LaunchSequence) -> None:
        self.reduction, self.shape, self.kernel = reduction, shape, kernel
        self.sharing, self.traits = WindowSplit(reduction.axes, reduction), traits_of(reduction)
        self.index_type, self.channels = kernel.index_type(largest_index([reduction])), channel_count(reduction.axes)
        self.slots = list(itertools.product(range(shape.planes), range(shape.channels)))
        self.outputs = reduction.planes * product(reduction.outs)
        self.has_parts = not is_exactly(self.sharing.parts, 1)
        kept = choose(self.sharing.parts > 1, self.outputs * self.sharing.parts, 0)
        self.partials = [kernel.workspace(dtype, kept) for dtype in reduction.monoid.types if self.has_parts]

    def _loaded(
        self, access: Access, plane: Int, taps: Sequence[Int], length: int, is_real: Condition
    ) -> list[dict[Expr, Expr]]:
        """Loads `length` neighbouring elements from each source."""
        found: list[dict[Expr, Expr]] = [{} for _ in range(length)]
        for source, runs in zip(access.sources, self.runs[plane], strict=True):
            dtype = stored_type(source)
            step = self.kernel.run(per_access(dtype, length))
            for first in range(0, length, step):
                run = runs.load([*taps[:-1], taps[-1] + first], step, is_real)
                for lane in range(step):
                    found[first + lane][source] = element_of(access.builder, run, dtype, lane)
        return found

    def _states(
        self,
        access: Access,
        planes: Sequence[Int],
        coords: Sequence[Int],
        taps: list[Int],
        is_real: Condition,
        length: int,
    ) -> list[State]:
        """The states of `length` neighbouring elements, in each of the planes."""
        states = []
        for plane in planes:
            for number, values in enumerate(self._loaded(access, plane, taps, length, is_real)):
                at = [*taps[:-1], taps[-1] + number]
                state = access.element(plane, at, values.__getitem__, is_real is not True, coords)
                states.append(state if self.traits.fills else access.or_padding(is_real, state))
        return states

    def _run_of_taps(
        self, access: Access, planes: Sequence[Int], number: Int, is_real: Condition, is_whole: bool
    ) -> list[State]:
        """The total of run `number` in each plane. Unless it `is_whole`, the run may reach past the row's end."""
        length, size = self.sharing.run, self.sizes[0]
        if is_whole:
            states = self._states(access, planes, [0], [number * length], is_real, length)
            return [access.combine_all(states[start : start + length]) for start in range(0, len(states), length)]
        taps = [access.builder.let("tap", number * length + lane) for lane in range(length)]
        each = [self._states(access, planes, [0], [tap], all_of(is_real, tap < size), 1) for tap in taps]
        return [access.combine_all(states) for states in zip(*each, strict=True)]

    def _fold(
        self,
        access: Access,
        wide: Folding,
        planes: Sequence[Int],
        coords: Sequence[Int],
        part: Int,
        members: Sequence[Int],
        whole_runs: bool,
    ) -> State:
        """Reduces one lane's taps in a single loop.

        A counter for each axis carries into the next, which avoids division.
        """
        builder, sharing, let = access.builder, self.sharing, access.builder.let
        axes, firsts, counts, bounds = spatial(self.axes), [], [], []
        for index, (axis, lanes) in enumerate(zip(axes, self.lanes, strict=True)):
            first, taps = (let("reach", value) for value in axis.reach(coords[index]))
            taps, bound = let("taps", ceil_div(taps, sharing.run)), axis.max_taps()
            if index == 0 and self.has_parts:
                each = let("each", ceil_div(taps, self.parts))
                first, taps = first + part * each * axis.step, let("taps", most(least(taps - part * each, each), 0))
                bound = bound and isinstance(self.parts, int) and ceil_div(bound, self.parts)
            firsts.append(let("first", first + members[index] * axis.step))
            counts.append(let("count", ceil_div(most(taps - members[index], 0), lanes)))
            is_known = bound and isinstance(lanes, int)
            bounds.append(ceil_div(ceil_div(bound, sharing.run), lanes) if is_known else None)
        in_step = min(bounds[-1] or sharing.in_step, sharing.in_step)

        def step(numbers: Sequence[Int]) -> State:
            totals = []
            for load in range(in_step):
                load_numbers = [*numbers[:-1], numbers[-1] * in_step + load]
                is_real = all_of(*(number < count for number, count in zip(load_numbers, counts, strict=True)))
                rows = zip(firsts, load_numbers, self.lanes, axes, strict=True)
                taps = [let("tap", first + number * lanes * axis.step) for first, number, lanes, axis in rows]
                if sharing.is_whole_row:
                    states = self._run_of_taps(access, planes, taps[0], is_real, whole_runs)
                else:
                    states = self._states(
                        access, planes, coords, [*taps, *coords[len(taps) :]], is_real, self.shape.channels
                    )
                totals.append(tuple(itertools.chain(*states)))
            return wide.combine_all(totals)

        most_steps = [*bounds[:-1], bounds[-1] and ceil_div(bounds[-1], in_step)]
        bound = product(most_steps) if all(most_steps) else None
        if bound and bound <= UNROLLED_STEPS:
            return wide.combine_all(
                [wide.identity(), *map(step, itertools.product(*(range(n or 0) for n in most_steps)))]
            )
        steps = [*counts[:-1], let("steps", ceil_div(counts[-1], in_step))]
        counters = [builder.var("counter", builder.index_type, expr.convert(0)) for _ in steps[1:] and steps]

        def read(number: Int) -> State:
            state = step(counters or [number])
            carry: Int = 1
            for counter, limit in zip(counters[::-1], steps[::-1], strict=False):
                moved = let("moved", counter + carry)
                builder.assign(counter, choose(moved == limit, 0, moved))
                carry = let("carry", choose(moved == limit, 1, 0))
            return state

        return wide.fold(product(steps), read, bound, unroll=1)

    def _write(
        self, access: Access, planes: Sequence[Int], coords: Sequence[Int], totals: Sequence[State], first: Int
    ) -> None:
        builder, width = access.builder, self.shape.channels
        run = self.kernel.run(run_length(width, longest=self.traits.store_run))
        places = [(planes[plane], [*coords[:-1], coords[-1] + channel]) for plane, channel in self.slots]
        results = [access.results(*place, total) for place, total in zip(places, totals, strict=True)]
        for start in range(0, len(places), run):
            with builder.when(start < width or first + start // width < self.reduction.planes):
                for part, (output, offset) in enumerate(
                    zip(access.outputs, access.output_offsets(*places[start]), strict=True)
                ):
                    length = per_access(stored_type(output), run)
                    for at in range(0, run, length):
                        store_run(
                            builder,
                            output,
                            offset + at,
                            [result[part] for result in results[start + at : start + at + length]],
                        )

    def _fold_parts(self) -> None:
        reduction, shape, sharing = self.reduction, self.shape, self.sharing
        outs = [*reduction.outs[:-1], reduction.outs[-1] // shape.channels]
        groups = ceil_div(reduction.planes, shape.planes)
        extents = [groups, sharing.parts, *outs, *sharing.lanes]
        builder, (number, part, *rest) = self.kernel.each_job(extents, shape.threads, self.index_type)
        let, access, members = builder.let, Access(builder, reduction), rest[len(outs) :]
        self.axes = [axis.with_sizes(let("size", size) for size in axis.sizes()) for axis in reduction.axes]
        self.sizes, self.lanes = [axis.size for axis in self.axes], [let("lanes", n) for n in sharing.lanes]
        self.parts, coords = let("parts", sharing.parts), [*rest[: len(outs) - 1], rest[len(outs) - 1] * shape.channels]
        # Spare threads repeat the last plane, since every lane must reach the shuffles.
        first = let("first", number * shape.planes, dtypes.int64)
        planes = [let("plane", least(first + n, reduction.planes - 1), dtypes.int64) for n in range(shape.planes)]
        sized = replace(reduction, axes=tuple(self.axes))
        self.runs = {plane: view_loaders(builder, sized, plane, self.traits.fills) for plane in planes}
        wide = Folding(builder, Monoid.side_by_side([reduction.monoid] * len(self.slots)))
        total, lengths = wide.accumulator(), [self.sizes[0], *(place.pitch for place in reduction.view[:1])]
        is_even = all_of(*(length % sharing.run == 0 for length in lengths))
        for whole_runs in (True, False) if sharing.is_whole_row else (True,):
            with builder.when(not sharing.is_whole_row or (is_even if whole_runs else negated(is_even))):
                builder.assign_state(total, self._fold(access, wide, planes, coords, part, members, whole_runs))
        fold_group(wide, total, expr.convert(members[-1]), product(self.lanes), sharing.is_whole_row)
        width = len(reduction.monoid.types)
        totals = [total[start : start + width] for start in range(0, len(total), width)]
        with builder.when(all_of(number < groups, *(member == 0 for member in members))):
            with builder.when(self.parts == 1):
                self._write(access, planes, coords, totals, first)
            with builder.when(self.has_parts and self.parts > 1):
                for (plane, channel), slot_total in zip(self.slots, totals, strict=True) if self.has_parts else ():
                    at = [first + plane, *coords[:-1], coords[-1] + channel, part]
                    with builder.when(plane == 0 or at[0] < reduction.planes):
                        store_state(builder, self.partials, flatten(at, [1, *reduction.outs, self.parts]), slot_total)

    def _fold_partials(self) -> None:
        reduction, parts = self.reduction, self.sharing.parts
        lanes = lanes_for(parts, LOADS_IN_A_STEP) if reduction.monoid.commutative else 1
        extents = [choose(parts > 1, reduction.planes, 0), *reduction.outs, lanes]
        builder, (plane, *coords, member) = self.kernel.each_job(extents, THREADS, self.index_type)
        access, lanes, parts = Access(builder, reduction), builder.let("lanes", lanes), builder.let("parts", parts)
        start = builder.let("start", flatten([plane, *coords], [1, *reduction.outs]) * parts + member, dtypes.int64)
        count = builder.let("count", choose(plane < reduction.planes, ceil_div(most(parts - member, 0), lanes), 0))

        def step(number: Int) -> State:
            states = []
            for at in (number * 2 * LOADS_IN_A_STEP + load for load in range(2 * LOADS_IN_A_STEP)):
                loaded = load_state(builder, self.partials, start + least(at, count - 1) * lanes)
                states.append(access.or_padding(at < count, loaded))
            return access.combine_all(states)

        total = access.fold(ceil_div(count, 2 * LOADS_IN_A_STEP), step, unroll=1)
        fold_group(access, total, member, lanes, may_be_block=False)
        with builder.when(all_of(plane < reduction.planes, member == 0)):
            access.write(plane, coords, total)

    def build(self) -> None:
        self._fold_parts()
        if self.has_parts:
            self._fold_partials()
