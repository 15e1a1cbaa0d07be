"""Runs a group on the CPU. A thread takes a tile, and calls each member's own kernel on it, through scratch in L2.

A member is lowered by the ordinary rules, as a stage whose sizes are arguments. So every rule can be a part of a chain,
each with the inner tiles that suit it, and members that are alike share one function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..analysis.ranges import largest
from ..grouping.members import Member, operation_counts
from ..grouping.tile import GroupTile, TileGrid
from ..grouping.tiling import GroupTiling
from ..instruction_sets import Processor
from ..ir.builder import all_of, carrier
from ..ir.expressions import Expr, State
from ..ir.integers import Int, product, round_up
from ..ir.moments import Moments
from ..ir.selection import Selection
from ..ir.stage import Stage, Tensor, require
from ..nodes import size_symbol
from ..shared.rules import Schedule
from .kernel import CpuFunction

# In bytes of a copy, for each byte of a lane. They were fitted to the times of 1080p filters with AVX2.
_OPERATION, _SLOW_OPERATION, _AXIS, _WEIGHTED_TAP, _SELECTED_TAP = 0.04, 0.6, 0.45, 0.09, 0.3
_MOST_SELECTED = 400  # the sliding methods cost about this much for any window
_CALL, _ROW, _ROW_IN_MEMORY, _ROW_OF_A_VARIANCE = 6000, 300, 1500, 4000


def _arithmetic(roots: State) -> float:
    plain, slow = operation_counts(roots)
    return plain * _OPERATION + slow * _SLOW_OPERATION


@functools.lru_cache(256)
def _work(member: Member) -> float:
    width = max(carrier(address.tensor.dtype).nbytes for address in member.inputs) if member.inputs else 1
    cost = width * (_arithmetic(member.values) + _AXIS / 2 * len(member.inputs))
    if not (window := member.window):
        return float(cost)
    pooled, stencil = [axis for axis in window.axes if not axis.is_identity], window.stencil
    taps = [axis.kernel if axis.slides else 1 for axis in pooled]
    if isinstance(window.monoid, Selection):
        return float(cost + min(_SELECTED_TAP * width * product(taps), _MOST_SELECTED))
    if stencil and stencil.centres:
        each = product(taps) * _arithmetic(stencil.weighings[0].formula)
    elif stencil is None:
        each = _AXIS * len(pooled) * product(axis.stride for axis in pooled)
    else:
        each = _WEIGHTED_TAP * (sum(taps) if stencil.is_separable or not stencil.weighings else product(taps))
    return float(cost + window.monoid.state_bytes * each + width * _arithmetic(window.element))


class CpuMachine:
    is_vectorised, row_multiple, row_bytes = True, 16, (1 << 10, 2 << 10, 4 << 10, 8 << 10)

    def __init__(self, processor: Processor) -> None:
        self.tile_bytes, self.plane_bytes, self.most_tile_bytes = processor.l2 * 5 // 8, processor.l2 // 8, 8 << 20

    def pitch(self, length: int) -> int:
        return int(round_up(length, self.row_multiple))

    def alone(self, work: float, moved: float) -> float:
        return work + moved

    def work(self, member: Member) -> float:
        return _work(member)

    def overhead(self, member: Member, lengths: Sequence[int], is_in_memory: bool) -> float:
        row = next((n for n in reversed(range(len(lengths))) if product(lengths[n:]) >= self.row_multiple), 0)
        halos = (1 + axis.overlap / (2 * length) for axis, length in zip(member.axes, lengths, strict=True) if length)
        repeated = (product(halos) - 1) * product(lengths) * _work(member)  # its first pass covers its own halo
        is_variance = member.window is not None and isinstance(member.window.monoid, Moments)
        each_row = (_ROW_IN_MEMORY if is_in_memory else _ROW) + _ROW_OF_A_VARIANCE * is_variance
        return float(_CALL + product(lengths[:row]) * each_row + repeated)

    def private_bytes(self, member: Member, lengths: Sequence[int]) -> int:
        return 0


class _Arguments:
    """Turns each value of the tile into a parameter of the member's kernels."""

    def __init__(self) -> None:
        self._symbols: dict[Expr, Expr] = {}
        self.values: dict[Expr, Expr] = {}
        self.bounds: dict[str, int] = {}  # by the symbols' names

    def integer(self, hint: str, value: Int, bound: int | None = None) -> Int:
        if isinstance(value, int):
            return value
        if value not in self._symbols:
            self._symbols[value] = symbol = size_symbol(f"tile_{hint}{len(self.values)}")
            self.values[symbol] = value
        if bound is not None:
            self.bounds[self._symbols[value].name] = bound
        return self._symbols[value]

    def tensor(self, like: Tensor, address: Expr) -> Tensor:
        self.values[like.pointer] = address
        return like


def in_one_kernel(
    tiling: GroupTiling, processor: Processor, lower: Callable[[Stage], Schedule[CpuFunction]]
) -> CpuFunction:
    kernel, grid = CpuFunction(processor), TileGrid(tiling)
    builder, members = kernel.builder, tiling.group.members
    arrays = [kernel.allocate("tile", slot.holders[0].dtype, slot.elements) for slot in grid.slots]
    kernel.order += [f"tiles of {tiling.label}"] * (tiling.rows is not None)
    outside = {address.tensor.pointer for member in members for address in member.inputs}
    outside |= {store.tensor.pointer for member in members for store in member.stores}
    with kernel.each_item(product(grid.counts), int(tiling.cost())) as item:
        numbers = builder.split("tile", item, [builder.let("tiles", count) for count in grid.counts])
        tile = GroupTile(grid, builder, numbers[: len(grid.counts)], arrays)
        idle = tile.keep_in_results()
        for member in (member for member in members if member not in idle):
            arguments = _Arguments()
            schedule = lower(tile.restated(member, arguments).as_stage())
            for tensor in schedule.workspaces(each for step in schedule.steps for each in step.kernel.workspaces):
                if tensor.pointer not in outside:
                    room = kernel.allocate("workspace", tensor.dtype, largest(tensor.length, arguments.bounds))
                    arguments.values[tensor.pointer] = room
            with builder.when(all_of(*(span.length > 0 for span in tile.spans[member].values()))):
                for step in schedule.steps:
                    kernel.call(step.kernel, arguments.values)
                    kernel.order += step.kernel.order or [step.rule]
    require(kernel.scratch_bytes <= 2 * tiling.machine.most_tile_bytes, "its members need too much scratch memory")
    return kernel
