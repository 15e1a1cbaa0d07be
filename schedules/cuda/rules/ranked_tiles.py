"""The CUDA rule for the ranks of windows that are too large for the histograms in shared memory.

A thread block sorts a tile of the input in a workspace, and replaces each key by its rank. Each thread then slides a
window along a run of outputs. It keeps a pivot among the ranks and the count of its taps below that, and after each
move it walks the pivot to the wanted one, which is seldom far away.
"""

from __future__ import annotations

from collections.abc import Sequence

from hidet.ir import dtypes, expr

from ...algorithms.selecting import selection_of
from ...algorithms.sliding import changes_of, runs_of
from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, all_of, choose, within
from ...ir.expressions import Expr
from ...ir.integers import Int, ceil_div, flatten, least, power_of_two_from, product
from ...ir.selection import Selection
from ...ir.stage import Stage, require
from ...shared.access import Access, load, load_state, store, store_state
from ...window import Axis
from ..cost import GpuModel
from ..kernel import PLAIN_ORDER, THREADS, Candidate, LaunchSequence, Offer, shared_out, split

_LONGEST_RUN = 64
_FEWEST_TAPS = 16
_BLOCKS_FOR_EACH_SM = 4  # this many take turns at the workspace
_MOST_ELEMENTS = 1 << 22


def _extents(axes: Sequence[Axis], along: int, run: int) -> list[int]:
    """The outputs of a tile, with a run for each thread. It grows along the axis whose halo costs most."""
    extents = [run if number == along else 1 for number in range(len(axes))]
    for _ in range(THREADS.bit_length() - 1):
        waste = [
            axis.span(n) / (n * axis.stride) * (not axis.is_static or n < axis.out)
            for axis, n in zip(axes, extents, strict=True)
        ]
        extents[waste.index(max(waste))] *= 2
    return extents


class _Tile:
    def __init__(self, reduction: WindowReduction, selection: Selection, along: int, card: GpuModel) -> None:
        self._reduction, self._selection, self._axes, self._along, self._card = (
            reduction,
            selection,
            reduction.axes,
            along,
            card,
        )
        self._run = min(max(power_of_two_from(self._axes[along].visits) // 2, 2), _LONGEST_RUN)
        self.extents = _extents(self._axes, along, self._run)
        self._spans = [int(axis.span(n)) for axis, n in zip(self._axes, self.extents, strict=True)]
        self._pitches = [product(self._spans[number + 1 :]) for number in range(len(self._spans))]
        self._size, self._sorted = product(self._spans), power_of_two_from(product(self._spans))
        require(self._sorted <= _MOST_ELEMENTS, "the window is too large to sort a tile of it")
        self._code = dtypes.uint16 if 2 * self._sorted <= 1 << 16 else dtypes.int32

    def _load(self, plane: Int, origins: Sequence[Int]) -> None:
        """Each key is sorted with its position. Absent keys get a larger one, so that they sort last among equals."""
        builder, access = self._builder, self._access
        with shared_out(builder, self._thread, THREADS, self._sorted) as place:
            coords = [
                builder.let("at", o + at) for o, at in zip(origins, split(builder, place, self._spans), strict=True)
            ]
            element = access.accumulator()
            with builder.when(
                all_of(place < self._size, *(within(at, a.size) for at, a in zip(coords, self._axes, strict=True)))
            ):
                builder.assign_state(element, access.read(plane, coords))
            code = choose(element[0] > 0, place, place + self._sorted)
            store_state(builder, [self._presences, self._keys, self._codes], place, (*element[:2], code))

    def _sort(self) -> None:
        """A bitonic sort by key and then by code."""
        builder, arrays = self._builder, [self._keys, self._codes]
        with (
            builder.loop("level", self._sorted.bit_length() - 1, unroll=1) as level,
            builder.loop("pass", level + 1, unroll=1) as step,
        ):
            builder.do("barrier")
            apart = builder.let("apart", expr.convert(1) << (level - step))
            with shared_out(builder, self._thread, THREADS, self._sorted // 2) as pair:
                low = builder.let("low", 2 * pair - (pair & (apart - 1)))
                a, b = (load_state(builder, arrays, at) for at in (low, low + apart))
                is_after = expr.LogicalOr(b[0] < a[0], expr.LogicalAnd(a[0] == b[0], b[1] < a[1]))
                with builder.when(expr.NotEqual(is_after, (low >> (level + 1) & 1) == 1)):
                    store_state(builder, arrays, low, b)
                    store_state(builder, arrays, low + apart, a)
        builder.do("barrier")
        with shared_out(builder, self._thread, THREADS, self._sorted) as rank:
            store(builder, self._ranks, load(builder, self._codes, rank) & (self._sorted - 1), rank)
        builder.do("barrier")

    def _holds(self, rank: Int, corner: Sequence[Int]) -> Expr:
        """1 if the key with this rank is in the window whose first tap is at `corner`, and otherwise 0."""
        builder, footprint = self._builder, self._reduction.footprint()
        place = builder.let("place", load(builder, self._codes, rank) & (self._sorted - 1))
        offsets = [
            builder.let("tap", at - first) for at, first in zip(split(builder, place, self._spans), corner, strict=True)
        ]
        tests: list[Condition] = []
        for offset, axis in zip(offsets, self._axes, strict=True):
            tests += [within(offset, axis.extent), axis.dilation == 1 or offset % axis.dilation == 0]
        if not footprint.all():
            numbers = [offset // axis.dilation for offset, axis in zip(offsets, self._axes, strict=True)]
            tests.append(self._footprint[flatten(numbers, footprint.shape)] != 0)
        return builder.let("holds", choose(all_of(*tests), 1, 0))

    def _walk(self, pivot: Expr, below: Expr, wanted: Expr, corner: Sequence[Int]) -> Expr:
        """Leaves the pivot just after the wanted key, and returns that key."""
        builder = self._builder
        with builder.while_(below > wanted):
            builder.assign(pivot, pivot - 1)
            builder.assign(below, below - self._holds(pivot, corner))
        with builder.while_(below <= wanted):
            builder.assign(below, below + self._holds(pivot, corner))
            builder.assign(pivot, pivot + 1)
        return load(builder, self._keys, pivot - 1)

    def _slide(self, plane: Int, starts: Sequence[Int]) -> None:
        builder, access, axes, along, presence = (
            self._builder,
            self._access,
            self._axes,
            self._along,
            self._selection.types[0],
        )
        counts = [n // self._run if number == along else n for number, n in enumerate(self.extents)]
        local = [
            builder.let("output", at * (self._run if n == along else 1))
            for n, at in enumerate(split(builder, self._thread, counts))
        ]
        footprint, move = self._reduction.footprint(), axes[along].stride * self._pitches[along]
        distances = [axis.dilation * pitch for axis, pitch in zip(axes, self._pitches, strict=True)]
        runs, changes = runs_of(footprint, distances), changes_of(footprint, distances, move)
        run_table, change_table = builder.table("runs", [*runs.flat]), builder.table("changes", [*changes.flat])
        self._footprint: Expr = (
            None if footprint.all() else builder.table("footprint", [*footprint.astype(int).flat], dtypes.uint8)
        )
        first = builder.let(
            "first", sum(at * a.stride * pitch for at, a, pitch in zip(local, axes, self._pitches, strict=True))
        )
        pivot, below = (
            builder.var(hint, dtypes.int32, expr.convert(n)) for hint, n in (("pivot", self._size // 2), ("below", 0))
        )
        total = builder.var("total", presence, expr.convert(0))

        def count(place: Int, sign: type) -> None:
            builder.assign(below, sign(below, choose(load(builder, self._ranks, place) < pivot, 1, 0)))
            builder.assign(total, sign(total, load(builder, self._presences, place)))

        with builder.when(
            all_of(*(start + at < axis.out for start, at, axis in zip(starts, local, axes, strict=True)))
        ):
            with builder.loop("run", len(runs), unroll=1) as run, builder.loop("tap", run_table[2 * run + 1]) as tap:
                count(first + run_table[2 * run] + tap * distances[-1], expr.Add)
            with builder.loop(
                "step", least(axes[along].out - starts[along] - local[along], self._run), unroll=1
            ) as step:
                with builder.when(step > 0), builder.loop("change", len(changes)) as change:
                    for side, sign in enumerate((expr.Sub, expr.Add)):
                        count(first + (step - 1) * move + change_table[2 * change + side], sign)
                outputs = [at + step * (number == along) for number, at in enumerate(local)]
                corner, state = [at * axis.stride for at, axis in zip(outputs, axes, strict=True)], access.accumulator()
                with builder.when(total > 0):
                    for key, rank in zip(state[1:], self._selection.ranks_at(access, total), strict=True):
                        builder.assign(key, self._walk(pivot, below, builder.var("wanted", dtypes.int32, rank), corner))
                access.write(
                    plane, [start + at for start, at in zip(starts, outputs, strict=True)], (total, *state[1:])
                )

    def build(self, kernel: LaunchSequence) -> None:
        reduction, types = self._reduction, [*self._selection.types[:2], self._code, self._code]
        counts = [reduction.planes, *(ceil_div(axis.out, n) for axis, n in zip(self._axes, self.extents, strict=True))]
        tiles = product(counts)
        blocks = least(tiles, _BLOCKS_FOR_EACH_SM * self._card.multiprocessors)
        self._builder, block, self._thread = builder, _, _ = kernel.launch(blocks, THREADS, dtypes.int64)
        self._access, block = Access(builder, reduction), builder.let("block", block)
        self._presences, self._keys, self._codes, self._ranks = (
            builder.offset_pointer("tile", kernel.workspace(dtype, blocks * self._sorted), block * self._sorted)
            for dtype in types
        )
        with builder.loop("turn", ceil_div(tiles - block, blocks), unroll=1) as turn:
            plane, *numbers = builder.split("at", builder.let("tile", block + turn * blocks), counts)
            starts = [
                builder.let("start", number * extent) for number, extent in zip(numbers, self.extents, strict=True)
            ]
            self._load(plane, [axis.origin(start) for axis, start in zip(self._axes, starts, strict=True)])
            self._sort()
            self._slide(plane, starts)
            builder.do("barrier")


def ranked_tiles(stage: Stage, card: GpuModel) -> Offer:
    reduction, selection = selection_of(stage)
    require(selection.ranks, "a mode has no rank")
    along = max(reversed(range(len(reduction.axes))), key=lambda number: reduction.axes[number].visits)
    require(reduction.axes[along].overlap, "the windows do not overlap")
    require(reduction.footprint().sum() >= _FEWEST_TAPS, "the window is small")
    tile = _Tile(reduction, selection, along, card)
    return Offer(PLAIN_ORDER, [Candidate(f"ranked tile {tuple(tile.extents)}", tile.build)])
