"""Runs a group as one kernel. A thread block takes a tile, and its members hand on their values in shared memory."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from hidet.ir import expr, stmt

from ..analysis.reduction import Feature, WindowReduction
from ..analysis.windows import only_reduction
from ..grouping.group import Group
from ..grouping.members import Member, members_of, operation_counts
from ..grouping.tile import GroupTile, TileGrid
from ..grouping.tiling import GroupTiling, best_tiling
from ..ir.builder import Builder
from ..ir.expressions import Expr, State
from ..ir.integers import Int, least, most, product
from ..ir.moments import Moments
from ..ir.selection import Selection
from ..ir.stage import Stage, Tensor, require
from .cost import WARP, GpuModel
from .emit.members import BlockMember, is_by_axis, pooled_axes, private_arrays, run_length
from .emit.repairs import Repairs
from .kernel import THREADS, Candidate, LaunchSequence, Offer, split

_LONGEST_KERNEL, _MOST_SELECTED_TAPS = 33, 81  # both are unrolled
# In instructions: finding a job's place, one load from the arrays or from shared memory, and a division or a function.
_JOB, _GLOBAL_LOAD, _SHARED_LOAD, _SLOW_OPERATION = 14, 7, 3, 12
_RESIDENT_BLOCKS = 3
_ROW_BYTES = 64  # a row's ends waste about this much


def _instructions(roots: State) -> int:
    plain, slow = operation_counts(roots)
    return plain + slow * _SLOW_OPERATION


@functools.lru_cache(256)
def _plain(member: Member) -> WindowReduction | None:
    return member.window and Repairs.of(member.window).plain


@functools.lru_cache(256)
def _issued(member: Member) -> float:
    """Instructions for each output."""
    if not (window := _plain(member)):
        return _JOB + _instructions(member.values) + _SHARED_LOAD * (len(member.reads) + len(member.stores))
    require(all(axis.is_regular for axis in window.axes), "a thread block takes only sliding windows")
    require(not isinstance(window.monoid, Moments), "a variance has a faster kernel of its own")
    parts, combine = len(window.monoid.types), _instructions(window.monoid.combined)
    cost = float(_instructions(window.results) + _SHARED_LOAD * (len(member.reads) + len(member.stores)))
    element = _GLOBAL_LOAD * len(window.sources) + _instructions(window.element)
    if not is_by_axis(window):
        taps, is_selection = int(window.footprint().sum()), isinstance(window.monoid, Selection)
        require(not is_selection or taps <= _MOST_SELECTED_TAPS, "the window is too large for a network")
        weighing = sum(_instructions(each.formula) for each in (window.stencil.weighings if window.stencil else ()))
        return (
            cost + 2 * _JOB + element + taps * (_SHARED_LOAD + weighing + (taps**0.5 * 2 if is_selection else combine))
        )
    for step, number in enumerate(pooled_axes(window)):
        axis, run = window.axes[number], run_length(window, number)
        require(axis.kernel <= _LONGEST_KERNEL, "the window is too long to unroll")
        combines = 3 if run == axis.kernel else axis.kernel
        loads = axis.span(run) * (element if step == 0 else _SHARED_LOAD * parts)
        cost += (_JOB + loads) / run + combines * combine + _SHARED_LOAD * parts
    return cost


class GpuMachine:
    is_vectorised, row_multiple, row_bytes = False, WARP, (128, 256, 512, 1024)

    def __init__(self, card: GpuModel) -> None:
        self.tile_bytes = self.most_tile_bytes = card.shared_bytes // _RESIDENT_BLOCKS - (2 << 10)
        self.plane_bytes = self.tile_bytes // 4
        self._bytes_per_instruction = card.memory_bandwidth / (card.multiprocessors * 4 * WARP * card.megahertz)

    def pitch(self, length: int) -> int:
        return length | 1  # so that a column lies in all the banks

    def work(self, member: Member) -> float:
        """An integer that is rounded from a float sum must come from the window's own kernel, which fixes its order."""
        window = member.window
        is_rounded = window and not window.monoid.is_exact and window.stencil and not window.stencil.centres
        require(
            not (is_rounded and any(not s.tensor.dtype.is_float() for s in member.stores)),
            "it rounds a sum to integers",
        )
        return _issued(member) * self._bytes_per_instruction

    def alone(self, work: float, moved: float) -> float:
        return max(work / 2, moved)  # those rules keep more in registers, and hide their work behind the loads

    def overhead(self, member: Member, lengths: Sequence[int], is_in_memory: bool) -> float:
        halos = product(1 + axis.overlap / (2 * max(n, 1)) for axis, n in zip(member.axes, lengths, strict=True))
        idle = THREADS * 2 + (halos - 1) * product(lengths)
        return float(idle * self.work(member) + is_in_memory * product(lengths[:-1]) * _ROW_BYTES)

    def private_bytes(self, member: Member, lengths: Sequence[int]) -> int:
        self.work(member)  # it declines the windows that have no bound
        arrays = private_arrays(window, lengths, True) if (window := _plain(member)) else []
        return int(sum(product(shape) * dtype.nbytes for shape, types in arrays for dtype in types))


class _Variables:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def integer(self, hint: str, value: Int, bound: int | None = None) -> Int:
        return value if type(value) is expr.Var else self._builder.let(hint, value)

    def tensor(self, like: Tensor, address: Expr) -> Tensor:
        self._builder.add(stmt.DeclareStmt(like.pointer, address))
        return like


def _build(tiling: GroupTiling, kernel: LaunchSequence) -> None:
    grid, group = TileGrid(tiling), tiling.group
    largest = functools.reduce(most, (tensor.length for tensor in group.tensors_in_memory()))
    builder, block, thread = kernel.launch(product(grid.counts), THREADS, kernel.index_type(largest))
    arrays = [builder.array("tile", slot.holders[0].dtype, slot.elements, shared=True) for slot in grid.slots]
    numbers = [builder.let("tile", number) for number in split(builder, block, grid.counts)]
    tile, needs, room = GroupTile(grid, builder, numbers[: len(grid.counts)], arrays), {}, Counter[object]()
    for member in group.members:  # the members take turns with one array for each pass and part
        window, lengths = _plain(member), grid.most_lengths(member)
        needs[member] = private_arrays(window, lengths, member in group.leaves) if window else []
        for step, (shape, types) in enumerate(needs[member]):
            room |= Counter({(step, part, dtype): product(shape) for part, dtype in enumerate(types)})
    private = {key: builder.array("totals", key[2], length, shared=True) for key, length in room.items()}  # type: ignore[index]
    for member in group.members:
        given = [
            (shape, [private[step, *key] for key in enumerate(types)])
            for step, (shape, types) in enumerate(needs[member])
        ]
        bounds = [
            builder.let("bound", least(n, size))
            for n, size in zip(grid.most_lengths(member), member.shape, strict=True)
        ]
        BlockMember(builder, thread, tile.restated(member, _Variables(builder)), bounds, given).emit()


def in_one_kernel(tiling: GroupTiling, card: GpuModel, lower: object = None) -> Offer:
    is_bounded = all(
        isinstance(n, int) or tiling.group.axis_of(m, d) in tiling.extents
        for m in tiling.group.members
        for d, n in enumerate(m.shape)
    )
    require(is_bounded, "a tile would need all of an axis of any size")
    candidate = Candidate(f"a group in tiles of {tiling.label}", functools.partial(_build, tiling))
    candidate.build(trial := LaunchSequence(conservative=False))
    require(
        trial.launches[0].builder.shared_bytes <= card.block_shared_bytes, "its members need too much shared memory"
    )
    return Offer(f"in tiles of {tiling.label}", [candidate])


def centred_taps(stage: Stage, card: GpuModel) -> Offer:
    """A window whose taps depend on their output is a group of one."""
    reduction = only_reduction(stage, Feature.STENCIL, Feature.SELECTION, Feature.CENTRED)
    require(Feature.CENTRED in reduction.features, "no tap depends on its output")
    group = Group(members_of(stage, False), {store.tensor.pointer for store in stage.stores})
    return in_one_kernel(best_tiling(group, GpuMachine(card)), card)
