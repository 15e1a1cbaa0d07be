"""The cost model of a group, and its choice of tile. It weighs the work that halos repeat against trips to memory.

Costs are in bytes: how many a copy would move in the same time. No choice here depends on the size of an axis that
tiles cut, since the tiles decide a sum's last bits, and those must be the same in the kernel for any size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..ir.builder import stored_type
from ..ir.integers import Int, is_exactly, product, round_up
from ..ir.stage import Declined, require
from .group import Group, Intermediate, Reach, TileAxis
from .members import Member

_FEW_CHANNELS = 64  # an innermost axis this short is never cut
_HEIGHTS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SPILL = 3  # an intermediate that leaves the chip is written, read, and pushes others out
_TYPICAL_SIZE = 1024  # of an axis that stays whole, and whose size is known only at run time


class Machine(Protocol):
    """What the model knows of a target."""

    is_vectorised: bool
    tile_bytes: int  # a tile's intermediates should fit in this much
    most_tile_bytes: int
    plane_bytes: int  # small planes are put together until they have about this much
    row_multiple: int  # of a tile's innermost axis, in elements
    row_bytes: tuple[int, int, int, int]  # the lengths to try for a tile's innermost axis

    def pitch(self, length: int) -> int:
        """The room for a row of an intermediate."""

    def work(self, member: Member) -> float:
        """The cost of each of its outputs, when it reads and writes on chip. It may decline."""

    def alone(self, work: float, moved: float) -> float:
        """The cost of a member as a kernel of its own, from that work and the bytes that it then moves."""

    def overhead(self, member: Member, lengths: Sequence[int], is_in_memory: bool) -> float:
        """The cost of starting it on a region with these lengths, and of each row."""

    def private_bytes(self, member: Member, lengths: Sequence[int]) -> int:
        """The room that it needs beside the intermediates."""


class Slot(NamedTuple):
    """Room for one intermediate at a time."""

    holders: list[Intermediate]
    elements: int


def _slots(group: Group, elements: Mapping[Intermediate, int]) -> list[Slot]:
    """An intermediate takes the room of one whose last reader has run. Only one of the same type will do, since spare
    lanes compute on what they find there."""
    last_reader = {each: n for n, member in enumerate(group.members) for _, each in group.intermediate_inputs(member)}
    slots: list[Slot] = []
    for each, count in elements.items():
        written = group.members.index(each.producer)
        free = (
            n
            for n, (holders, _) in enumerate(slots)
            if holders[-1].dtype == each.dtype and last_reader.get(holders[-1], math.inf) < written
        )
        if (number := next(free, None)) is None:
            slots.append(Slot([each], count))
        else:
            slots[number] = Slot([*slots[number].holders, each], max(slots[number].elements, count))
    return slots


@dataclass(frozen=True)
class GroupTiling:
    """`extents` bound a tile on the axes that are cut. Along `planes`, it takes as many as fit at run time."""

    group: Group
    machine: Machine
    extents: Mapping[TileAxis, int]
    planes: TileAxis | None = None

    def _length(self, member: Member, number: int, reach: Reach | None = None) -> int:
        axis, size = self.group.axis_of(member, number), member.shape[number]
        if axis in self.extents:
            return (reach or axis.reaches[member, number]).length(self.extents[axis])
        return size if isinstance(size, int) else _TYPICAL_SIZE

    def lengths(self, member: Member) -> list[int]:
        """Of the region that it computes for a tile."""
        return [self._length(member, number) for number in range(len(member.shape))]

    def bounds(self, intermediate: Intermediate) -> dict[int, int]:
        """Its length on each dimension. Intermediates of one shape get the same, so that a window can read several."""
        member, found = intermediate.producer, {}
        for number in intermediate.order:
            axis, size = self.group.axis_of(member, number), member.shape[number]
            if axis not in self.extents:
                require(isinstance(size, int), f"a tile needs all of an axis of any size, as {axis.obstacle}")
                found[number] = size
                continue
            scale = axis.reaches[member, number].scale
            longest = max(reach.length(self.extents[axis]) for reach in axis.reaches.values() if reach.scale == scale)
            found[number] = self.machine.pitch(longest) if axis is self.rows else longest
        return found

    @property
    def rows(self) -> TileAxis | None:
        """The innermost axis that is cut, unless that is the planes."""
        return next((axis for axis in [*self.extents][-1:] if axis is not self.planes), None)

    def slots(self, clamps: bool = False) -> list[Slot]:
        """With `clamps`, no intermediate gets more room than its whole size."""
        elements = {}
        for each in self.group.intermediates.values():
            sizes, bounds = each.producer.shape, self.bounds(each)
            elements[each] = product(
                min(n, sizes[d]) if clamps and isinstance(sizes[d], int) else n for d, n in bounds.items()
            )
        return _slots(self.group, elements)

    @property
    def bytes(self) -> int:
        private = max(self.machine.private_bytes(member, self.lengths(member)) for member in self.group.members)
        return private + sum(slot.elements * int(slot.holders[0].dtype.nbytes) for slot in self.slots())

    def _outputs(self) -> int:
        return max(int(product(self.lengths(self.group.leaves[-1]))), 1)

    def _owned(self, member: Member) -> list[int]:
        """The same without the halos."""
        reaches = (self.group.axis_of(member, n).reaches.get((member, n), Reach()) for n in range(len(member.shape)))
        return [self._length(member, n, Reach(reach.scale, 0, reach.scale - 1)) for n, reach in enumerate(reaches)]

    def _traffic(self) -> Iterator[tuple[object, float]]:
        """The bytes of each tensor in memory that a tile reads or writes. Its halo is likely to be in cache."""
        for member in self.group.members:
            owned = self._owned(member)
            for address in member.inputs:
                if address.tensor.pointer not in self.group.intermediates:
                    moved = (
                        owned[n] * (_spread(member, n) if address.is_at_taps else 1) for n in address.pitches or ()
                    )
                    yield address.tensor.pointer, product(moved) * address.tensor.dtype.nbytes
            for store in member.stores if member in self.group.leaves else ():
                yield store, 2 * product(owned) * stored_type(store.tensor.pointer).nbytes  # a line is read first

    @property
    def repeats(self) -> float:
        """The work of a tile, over what it would be with no halos."""
        bare = sum(self.machine.work(member) * product(self._owned(member)) for member in self.group.members)
        return float(self._work() / max(bare, 1))

    def _work(self) -> float:
        return sum(self.machine.work(member) * product(self.lengths(member)) for member in self.group.members)

    def cost_apart(self) -> float:
        """The cost if each member were a kernel of its own."""
        members = (member for member in self.group.members if not member.is_copy)
        return sum(_cost_alone(each, self.machine) * product(self._owned(each)) for each in members) / self._outputs()

    def gain(self) -> float:
        """For each element of the first member, so that groups which start alike can be compared."""
        first = next(member for member in self.group.members if not member.is_copy)
        return (self.cost_apart() - self.cost()) * self._outputs() / max(int(product(self._owned(first))), 1)

    def cost(self) -> float:
        """For each element of the last result."""
        machine, group, starting = self.machine, self.group, 0.0
        for member in group.members:
            is_in_memory = any(a.tensor.pointer not in group.intermediates for a in member.sources)
            starting += machine.overhead(member, self.lengths(member), is_in_memory or member in group.leaves)
        starting *= min(max(self.bytes, 1) / machine.plane_bytes, 1) if self.planes else 1
        held = sum(product(self.lengths(each.producer)) * each.dtype.nbytes for each in {*group.intermediates.values()})
        spilled = _SPILL * held * max(1 - machine.tile_bytes / max(self.bytes, 1), 0)
        return (self._work() + starting + spilled + sum(dict(self._traffic()).values())) / self._outputs()

    @property
    def label(self) -> str:
        sizes = (
            "planes" if axis is self.planes else str(self.extents.get(axis, "all"))
            for axis in self.group.axes
            if not is_exactly(axis.size, 1)
        )
        return " x ".join(sizes)


def _spread(member: Member, number: int) -> float:
    """How many inputs a window takes in for each output."""
    axis = member.axes[number]
    return axis.stride if axis.slides else _typical(axis.size) / (_typical(axis.out) if axis.is_static else 1)


def _typical(size: Int) -> int:
    return max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE


def _candidates(group: Group, machine: Machine) -> Iterator[GroupTiling]:
    axes = [axis for axis in group.axes if not axis.obstacle and not is_exactly(axis.size, 1)]
    if len(axes) > 1 and axes[-1] is group.axes[-1] and _typical(axes[-1].size) <= _FEW_CHANNELS:
        axes = axes if any(not m.axes[n].is_identity for m, n in axes[-1].reaches) else axes[:-1]

    def is_plane(axis: TileAxis) -> bool:
        is_innermost = axis is group.axes[-1] and all(n + 1 == len(member.shape) for member, n in axis.reaches)
        return not is_innermost and all(member.axes[n].is_identity for member, n in axis.reaches)

    planes = list(itertools.takewhile(is_plane, axes))
    fixed, cut = dict.fromkeys(planes, 1), axes[len(planes) :]
    if not cut:
        yield GroupTiling(group, machine, fixed, planes[-1] if planes else None)
        return
    inner = product(_typical(size) for size in group.leaves[-1].shape[group.axes.index(cut[-1]) + 1 :])
    widest = max(address.tensor.dtype.nbytes for member in group.members for address in member.inputs)
    columns = {round_up(max(size // (widest * inner), 1), machine.row_multiple) for size in machine.row_bytes}
    if len(cut) == 1:
        columns |= {length << shift for length in columns for shift in (2, 4)}
    heights = [_HEIGHTS[:: max(len(cut) - 1, 1)]] * len(cut[:-1])
    for extents in itertools.product(*heights, sorted(columns)):
        yield GroupTiling(group, machine, fixed | dict(zip(cut, extents, strict=True)), planes[-1] if planes else None)


def best_tiling(group: Group, machine: Machine) -> GroupTiling:
    candidates = list(_candidates(group, machine))
    if not candidates[0].extents and not all(isinstance(size, int) for m in group.members for size in m.shape):
        raise Declined(f"no axis can be cut into tiles, as {next((a.obstacle for a in group.axes), 'there is none')}")
    fitting = [tiling for tiling in candidates if tiling.bytes <= machine.most_tile_bytes]
    obstacles = [f", as {axis.obstacle}" for axis in group.axes if axis.obstacle]
    require(fitting, f"no tile of it fits on chip{''.join(obstacles[:1])}")
    return min(fitting, key=GroupTiling.cost)


def _cost_alone(member: Member, machine: Machine) -> float:
    """For each of its outputs, if it runs as a kernel of its own. Writing a fresh workspace costs a third more."""
    moved = sum(
        address.tensor.dtype.nbytes
        * (product(_spread(member, n) for n in address.pitches) if address.is_at_taps else 1)
        for address in {address.tensor.pointer: address for address in member.inputs}.values()
        if address.pitches is not None and len(address.pitches) >= sum(not is_exactly(n, 1) for n in member.shape)
    )
    stored = sum(store.tensor.dtype.nbytes * (3 if store.tensor.role == "workspace" else 2) for store in member.stores)
    return machine.alone(machine.work(member), moved + stored)
