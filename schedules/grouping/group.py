"""Bounds inference: along which axes a group can be cut into tiles, and what each member must compute for one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hidet.ir.type import DataType

from ..analysis.polynomial import Polynomial
from ..analysis.ranges import Ranges
from ..ir.expressions import Expr
from ..ir.integers import Int, is_exactly, product
from ..ir.stage import Declined, Store, Tensor, require, workspace
from ..ir.views import ViewAxis
from ..window import Axis
from .members import Address, Member, copy_of, dense_order, steps, with_copied_source

Dimension = tuple[Member, int]


class Reach(NamedTuple):
    """For the tile from `a` to `b`, inclusive: the positions from `a * scale - before` to `b * scale + after`."""

    scale: int = 1
    before: int = 0
    after: int = 0

    def length(self, extent: int) -> int:
        return (extent - 1) * self.scale + 1 + self.before + self.after

    def through(self, axis: Axis, view: ViewAxis) -> Reach:
        """What a window reads for these outputs. A reflection reaches as far on either side."""
        last, begin = axis.extent - 1, axis.begin + view.begin
        before, after = (begin, last - begin) if isinstance(begin, int) else (last, last)
        if view.mode in ("reflect", "mirror"):
            before = after = max(before, after)
        return Reach(self.scale * axis.stride, self.before * axis.stride + before, self.after * axis.stride + after)


@dataclass(eq=False)
class TileAxis:
    """The members' dimensions that move together. Unless it has an `obstacle`, tiles may cut it."""

    size: Int = None  # in the group's results
    reaches: dict[Dimension, Reach] = field(default_factory=dict)
    obstacle: str = ""

    @property
    def has_halo(self) -> bool:
        return any(reach.length(1) > reach.scale or reach.before for reach in self.reaches.values())


@dataclass(frozen=True, eq=False)
class Intermediate:
    """A tensor that exists only a tile at a time. Its `order` has the producer's dimensions, outermost first."""

    producer: Member
    dtype: DataType
    order: Sequence[int]
    pitches: Mapping[int, Polynomial]  # in the whole tensor, by which its readers' dimensions are matched

    def links(self, address: Address) -> dict[int, int]:
        """The producer's dimension for each of the reader's."""
        numbers = {pitch: number for number, pitch in self.pitches.items()}
        found = {n: numbers.get(pitch) for n, pitch in (address.pitches or {}).items()}
        is_plain = address.pitches is not None and None not in found.values() and len(found) == len(numbers)
        require(is_plain, "an intermediate is reshaped, or read at other positions than a window's")
        return {n: number for n, number in found.items() if number is not None}


def _obstacle(axis: Axis, view: ViewAxis, is_intermediate: bool) -> str:
    if not axis.is_regular:
        return "a window's taps do not lie near its output"
    if view.mode == "wrap" and is_intermediate:
        return "an intermediate wraps around"
    border = (Ranges().size(axis.size) - Ranges().size(view.size)).number
    if view.mode not in ("", "wrap") and (axis.is_padded or border is None or border >= axis.extent):
        return "a window lies wholly in a border"
    return ""


class Group:
    """Members that run in order on each tile. The `escaping` tensors are those that something else needs too.

    A member writes either intermediates, with their halos, or its own part of the results. So tiles never overlap in
    what they store, and an intermediate that escapes is copied.
    """

    def __init__(self, members: Sequence[Member], escaping: Collection[Expr]) -> None:
        written = [store.tensor.pointer for member in members for store in member.stores]
        self.members = [part for member in members for part in self._with_one_layout(member, set(written))]
        read = {address.tensor.pointer for member in self.members for address in member.inputs}
        require(all(written.count(pointer) <= 1 for pointer in read), "an intermediate is written in parts")
        self.intermediates: dict[Expr, Intermediate] = {}
        self.members = [part for member in self.members for part in self._with_copies(member, read, escaping)]
        producers = {each.producer for each in self.intermediates.values()}
        self.leaves = [member for member in self.members if member not in producers]
        self._axes = {(member, n): TileAxis() for member in self.members for n in range(len(member.shape))}
        self._join_dimensions()
        self.axes = [self._axes[self.leaves[-1], n] for n in range(len(self.leaves[-1].shape))]
        for axis in dict.fromkeys(self._axes.values()):
            try:
                self._infer(axis)
            except Declined as reason:
                axis.reaches, axis.obstacle = {}, str(reason)

    def axis_of(self, member: Member, number: int) -> TileAxis:
        return self._axes[member, number]

    def tensors_in_memory(self) -> list[Tensor]:
        read = (address.tensor for member in self.members for address in member.inputs)
        written = [store.tensor for leaf in self.leaves for store in leaf.stores]
        return [*written, *(tensor for tensor in read if tensor.pointer not in self.intermediates)]

    def intermediate_inputs(self, member: Member) -> Iterator[tuple[Address, Intermediate]]:
        for address in member.inputs:
            if intermediate := self.intermediates.get(address.tensor.pointer):
                yield address, intermediate

    def _with_one_layout(self, member: Member, written: Collection[Expr]) -> Iterator[Member]:
        """A window's sources share one view, so if one of them is an intermediate, all must be."""
        sources = member.window.sources if member.window else {}
        outside = [variable for variable, tensor in sources.items() if tensor.pointer not in written]
        for variable in outside if len(outside) < len(sources) else ():
            copying, member = with_copied_source(member, variable)
            yield copying
        yield member

    def _with_copies(self, member: Member, read: Collection[Expr], escaping: Collection[Expr]) -> list[Member]:
        if not any(store.tensor.pointer in read for store in member.stores):
            return [member]
        stores, copies, single = list[Store](), list[Member](), [is_exactly(size, 1) for size in member.shape]
        places = [0 if is_single else coord for coord, is_single in zip(member.coords, single, strict=True)]
        for store in member.stores:
            private = workspace(store.tensor.dtype, member.shape)
            is_read = store.tensor.pointer in read
            stores.append(
                Store(private, store.offset, store.value) if is_read else Store.at(private, places, store.value)
            )
            if store.tensor.pointer in escaping:
                copies.append(copy_of(private, stores[-1].offset, member.coords, member.shape, store))
        producer = member.with_stores(stores)
        for original, store in zip(member.stores, stores, strict=True):
            pitches = steps(store.offset, member.coords)
            length = original.tensor.length if original.tensor.pointer in read else product(member.shape)
            if pitches is None or (order := dense_order(pitches, member.shape, length)) is None:
                raise Declined("an intermediate is not stored densely")
            found = Intermediate(producer, store.tensor.dtype, order, pitches)
            self.intermediates |= {original.tensor.pointer: found, store.tensor.pointer: found}
        return [producer, *copies]

    def _join(self, first: Dimension, second: Dimension) -> None:
        kept, dropped = self._axes[first], self._axes[second]
        self._axes = {dimension: kept if axis is dropped else axis for dimension, axis in self._axes.items()}

    def _join_dimensions(self) -> None:
        for member in self.members:
            for address, intermediate in self.intermediate_inputs(member):
                for number, theirs in intermediate.links(address).items():
                    read = member.views[number].size if address.is_at_taps else member.shape[number]
                    is_whole = Ranges().size(read) == Ranges().size(intermediate.producer.shape[theirs])
                    require(is_whole, "only a part of an intermediate is read")
                    self._join((member, number), (intermediate.producer, theirs))
        last = self.leaves[-1]
        for leaf in self.leaves[:-1]:  # results that share no intermediate are matched by their shapes
            long = ([n for n, size in enumerate(each.shape) if not is_exactly(size, 1)] for each in (leaf, last))
            for ours, theirs in zip(*long, strict=False):
                known = [self._axes[last, n] for n in range(len(last.shape))]
                if Ranges().size(leaf.shape[ours]) != Ranges().size(last.shape[theirs]):
                    break
                if self._axes[leaf, ours] not in known:
                    self._join((last, theirs), (leaf, ours))

    def _infer(self, axis: TileAxis) -> None:
        """Works back from the results, so that each member covers what all its readers need."""
        for member in reversed(self.members):
            numbers = [n for n in range(len(member.shape)) if self._axes[member, n] is axis]
            require(len(numbers) <= 1, "an intermediate is transposed")
            if member in self.leaves:
                require(numbers, "a result does not have it")
                axis.size = member.shape[numbers[0]] if axis.size is None else axis.size
                require(
                    Ranges().size(axis.size) == Ranges().size(member.shape[numbers[0]]), "the results' sizes differ"
                )
                axis.reaches[member, numbers[0]] = Reach()
            for number in numbers:
                require((member, number) in axis.reaches, "a window reads all of it")
                self._pass_on(axis, member, number)

    def _pass_on(self, axis: TileAxis, member: Member, number: int) -> None:
        reach, window, view = axis.reaches[member, number], member.axes[number], member.views[number]
        is_intermediate = any(address.tensor.pointer in self.intermediates for address in member.sources)
        if obstacle := _obstacle(window, view, is_intermediate):
            raise Declined(obstacle)
        for address, intermediate in self.intermediate_inputs(member):
            if (theirs := intermediate.links(address).get(number)) is not None:
                needed = reach.through(window, view) if address.is_at_taps else reach
                known = axis.reaches.setdefault((intermediate.producer, theirs), needed)
                require(known.scale == needed.scale, "an intermediate is read at two strides")
                axis.reaches[intermediate.producer, theirs] = Reach(*map(max, known, needed))
