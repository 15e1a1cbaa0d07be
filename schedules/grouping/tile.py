"""One tile of a group: the region that each member computes, and the member restated on that region alone.

So restated, a member is an ordinary window over small tensors, with its borders wherever the array's edges are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from hidet.ir import expr

from ..analysis.ranges import Ranges, is_dense
from ..ir.builder import Builder
from ..ir.expressions import Expr, State, index_at, is_copy, rewrite
from ..ir.integers import Int, ceil_div, is_exactly, least, most, product, round_up
from ..ir.stage import Store, Tensor
from ..ir.views import ViewAxis
from ..nodes import window, window_parts
from ..window import Axis, Sliding, Unpadded
from .group import Intermediate, TileAxis
from .members import Address, Member, steps
from .tiling import GroupTiling, Slot

MOST_PLANES = 256
_PLANES_IN_LANES = 16  # a rule may put a plane in each lane of a vector


class Span(NamedTuple):
    start: Int
    length: Int


class Binder(Protocol):
    """Hands a value that is computed for each tile to a member's code."""

    def integer(self, hint: str, value: Int, bound: int | None = None) -> Int: ...

    def tensor(self, like: Tensor, address: Expr) -> Tensor:
        """A tensor with the shape and view of `like`, which starts at this address."""


class TileGrid:
    """How a call's sizes are cut into tiles. Nothing is emitted here, since the host needs their number too."""

    def __init__(self, tiling: GroupTiling) -> None:
        self.tiling, self.extents = tiling, dict[TileAxis, Int]()
        for axis, extent in tiling.extents.items():  # equal parts, so that no tile is nearly empty
            even = ceil_div(most(axis.size, 1), ceil_div(most(axis.size, 1), extent))
            self.extents[axis] = round_up(even, tiling.machine.row_multiple) if axis is tiling.rows else even
        self._factor = 1  # how many of the largest planes a tile has room for
        self.slots = slots = tiling.slots(clamps=True)
        if planes := tiling.planes:
            held = sum(slot.elements * slot.holders[0].dtype.nbytes for slot in slots)
            held += max(
                tiling.machine.private_bytes(member, self.most_lengths(member)) for member in tiling.group.members
            )
            self._factor = factor = max(min(tiling.machine.plane_bytes // max(held, 1), MOST_PLANES), 1)
            self.slots = [Slot(holders, elements * factor) for holders, elements in slots]
            self.extents[planes] = self._fitting_planes(planes)

    def _fitting_planes(self, planes: TileAxis) -> Int:
        group = self.tiling.group
        count = MOST_PLANES if self.tiling.machine.is_vectorised else self._factor  # a block's own arrays are fixed
        for slot in self.slots:
            for each in slot.holders:
                count = least(count, slot.elements // most(product(self.lengths(each).values()), 1))
        for member in (member for member in group.members if member.sources):
            sizes = (view.size for n, view in enumerate(member.views) if not self._is_plane(group.axis_of(member, n)))
            count = least(count, self.tiling.machine.plane_bytes // most(product(sizes) * _widest(member), 1))
        count = most(least(count, _PLANES_IN_LANES), count // _PLANES_IN_LANES * _PLANES_IN_LANES)
        return most(least(count, planes.size), 1)

    def _is_plane(self, axis: TileAxis) -> bool:
        order = list(self.extents)
        return axis in order and self.tiling.planes in order[order.index(axis) :]

    def lengths(self, intermediate: Intermediate) -> dict[int, Int]:
        """Its room on each dimension, for one plane."""
        shape, bounds = intermediate.producer.shape, self.tiling.bounds(intermediate)
        return {number: least(bound, shape[number]) for number, bound in bounds.items()}

    def most_lengths(self, member: Member) -> list[int]:
        """Bounds on its region, in a tile that has room for its largest planes."""
        found = []
        for number, (length, size) in enumerate(zip(self.tiling.lengths(member), member.shape, strict=True)):
            length *= self._factor if self.tiling.group.axis_of(member, number) is self.tiling.planes else 1
            found.append(min(length, size) if isinstance(size, int) else length)
        return found

    def is_cut(self, axis: TileAxis) -> bool:
        extent = self.extents.get(axis)
        return extent is not None and not (
            isinstance(extent, int) and isinstance(axis.size, int) and axis.size <= extent
        )

    @property
    def counts(self) -> list[Int]:
        return [ceil_div(axis.size, extent) for axis, extent in self.extents.items()]


def _widest(member: Member) -> int:
    return int(max(address.tensor.dtype.nbytes for address in member.sources))


def _stored_span(axis: Axis, view: ViewAxis, outputs: Span, let: Callable[[str, Int], Int]) -> Span:
    """The stored elements that these outputs read, directly or through a border."""
    if axis.is_identity and not view.mode:
        return outputs
    if view.mode == "wrap":
        return Span(0, view.size)
    low = axis.origin(outputs.start) - view.begin
    high = low + axis.span(outputs.length)
    if view.mode in ("reflect", "mirror"):
        low, high = least(low, 2 * view.size - 1 - high), most(high, 1 - low)
    start = let("low", most(low, 0))
    return Span(start, let("stored", most(least(high, view.size) - start, 0)))


class GroupTile:
    """Emits the regions of the tile with these `numbers`. `arrays` has the memory of each of the grid's slots."""

    def __init__(self, grid: TileGrid, builder: Builder, numbers: Sequence[Int], arrays: Sequence[Expr]) -> None:
        self._grid, self._group, self._let = grid, grid.tiling.group, builder.let
        self._arrays = {each: array for slot, array in zip(grid.slots, arrays, strict=True) for each in slot.holders}
        own: dict[TileAxis, Span] = {}
        for (axis, extent), number in zip(grid.extents.items(), numbers, strict=True):
            if grid.is_cut(axis):
                start = self._let("start", number * (extent := self._let("extent", extent)))
                own[axis] = Span(
                    start, 1 if is_exactly(extent, 1) else self._let("length", least(axis.size - start, extent))
                )
        self.spans: dict[Member, dict[int, Span]] = {}  # on the dimensions that are cut
        self._read: dict[Member, dict[int, Span]] = {}
        needs: dict[tuple[Member, int], list[Span]] = {}
        for member in reversed(self._group.members):
            cut = {n: axis for n in range(len(member.shape)) if (axis := self._group.axis_of(member, n)) in own}
            self.spans[member] = spans = {n: self._hull(needs.get((member, n), [own[axis]])) for n, axis in cut.items()}
            self._read[member] = {n: _stored_span(member.axes[n], member.views[n], spans[n], self._let) for n in cut}
            for address, intermediate in self._group.intermediate_inputs(member):
                for number, theirs in intermediate.links(address).items():
                    if span := (self._read[member] if address.is_at_taps else spans).get(number):
                        needs.setdefault((intermediate.producer, theirs), []).append(span)
        self._pitches = {each: self._pitches_of(each) for each in self._arrays}

    def _copied(self, member: Member) -> Intermediate | None:
        """The intermediate that the member only copies to a result, if that has no halo."""
        (store, *others), dtype = member.stores, member.stores[0].tensor.dtype
        if member.window or others or not any(is_copy(store.value, read, dtype) for read in member.reads):
            return None
        for address, found in self._group.intermediate_inputs(member):
            is_aligned = found.dtype == dtype and found.links(address) == {n: n for n in found.order}
            own, theirs = self.spans[member], self.spans[found.producer]
            if is_aligned and own.keys() == theirs.keys() and all(own[n] is theirs[n] for n in own):
                return found
        return None

    def keep_in_results(self) -> list[Member]:
        """Puts such intermediates in the results instead of in scratch. Returns the members that are then idle."""
        idle: dict[Intermediate, Member] = {}
        for member in self._group.leaves:
            if (kept := self._copied(member)) is None or kept in idle or not kept.order:
                continue
            (store,), coords, origin = member.stores, member.coords, dict.fromkeys(member.coords, 0)
            first = index_at(store.offset, origin)
            pitches = steps(store.offset - first, coords) or {}
            if {*pitches} != {*kept.order} or pitches[kept.order[-1]] != 1:
                continue
            self._pitches[kept] = {
                n: pitch.number or self._let("pitch", index_at(store.offset, origin | {coords[n]: 1}) - first)
                for n, pitch in pitches.items()
            }
            start = index_at(store.offset, origin | {coords[n]: span.start for n, span in self.spans[member].items()})
            self._arrays[kept], idle[kept] = expr.Add(store.tensor.pointer, expr.convert(start)), member
        return list(idle.values())

    def _hull(self, spans: Sequence[Span]) -> Span:
        if all(span is spans[0] for span in spans):
            return spans[0]
        start = self._let("start", functools.reduce(least, (span.start for span in spans)))
        return Span(start, self._let("length", functools.reduce(most, (s.start + s.length for s in spans)) - start))

    def _pitches_of(self, intermediate: Intermediate) -> dict[int, Int]:
        pitches, inner, lengths = {}, 1, self._grid.lengths(intermediate)
        for number in reversed(intermediate.order):
            pitches[number] = inner = self._let("pitch", inner)
            inner = inner * lengths[number]
        return pitches

    def _in_room(self, intermediate: Intermediate, links: Mapping[int, int], starts: Mapping[int, Int]) -> Expr:
        """The address of the element at these `starts`, which are on a reader's dimensions."""
        spans, pitches = self.spans[intermediate.producer], self._pitches[intermediate]
        moves = ((starts[n] - spans[theirs].start) * pitches[theirs] for n, theirs in links.items() if theirs in spans)
        return expr.Add(self._arrays[intermediate], expr.convert(sum(moves)))

    def restated(self, member: Member, binder: Binder) -> Member:
        return _Restating(self, member, binder).member


class _Restating:
    def __init__(self, tile: GroupTile, member: Member, binder: Binder) -> None:
        self._tile, self._binder, self._whole, self._group = tile, binder, member, tile._group
        self._spans, bounds = tile.spans[member], tile._grid.tiling.lengths(member)
        self._axes, self._firsts = list(member.axes), dict[int, Int]()
        for number, span in self._spans.items():
            is_planes = self._group.axis_of(member, number) is tile._grid.tiling.planes
            self._axes[number] = self._cut(number, span, MOST_PLANES if is_planes else bounds[number])
        stores = tuple(map(self._store, member.stores, self._moved(member.values)))
        self.member = found = replace(member, shape=tuple(axis.out for axis in self._axes), stores=stores)
        if reduction := member.window:
            sources = dict(zip(reduction.sources, map(self._source, member.sources), strict=True))
            element, stencil = self._moved(reduction.element), reduction.stencil
            if stencil:
                weighings = tuple(w.with_weights(self._moved(tuple(w.weights.values()))) for w in stencil.weighings)
                stencil = stencil.with_weighings(weighings, self._moved)
            changes = {"axes": tuple(self._axes), "sources": sources, "element": element, "stencil": stencil}
            self.member = replace(found, window=replace(reduction, stores=stores, **changes))  # type: ignore[arg-type]

    def _cut(self, number: int, span: Span, bound: int) -> Axis:
        axis, bind, let = self._whole.axes[number], self._binder.integer, self._tile._let
        out, self._firsts[number] = bind("out", span.length, bound), let("first", axis.origin(span.start))
        if axis.is_identity:
            return type(axis)(out, out)
        first, length, fields = self._firsts[number], axis.span(span.length), (axis.kernel, axis.stride, axis.dilation)
        if not axis.is_padded:
            return Unpadded(bind("size", length, axis.span(bound)), out, *fields)
        self._firsts[number] = low = let("low", most(first, 0))
        size = bind("size", least(first + length, axis.size) - low, axis.span(bound))
        return Sliding(size, out, *fields, bind("begin", low - first, axis.extent), axis.end)

    def _starts(self, is_at_taps: bool) -> dict[int, Int]:
        return self._firsts if is_at_taps else {number: span.start for number, span in self._spans.items()}

    def _in_tile(self, intermediate: Intermediate, links: Mapping[int, int], is_at_taps: bool) -> tuple[Tensor, Expr]:
        """The intermediate from this member's first element on, and the offset into that."""
        tile, reduction, bind = self._tile, self._whole.window, self._binder.integer
        variables = reduction.taps if reduction and is_at_taps else self._whole.coords
        pitches = {n: bind("pitch", tile._pitches[intermediate][theirs]) for n, theirs in links.items()}
        sizes = [axis.size if is_at_taps else axis.out for axis in self._axes]
        like = Tensor("tile", intermediate.dtype, [1 + sum((sizes[n] - 1) * p for n, p in pitches.items())], "output")
        tensor = self._binder.tensor(like, tile._in_room(intermediate, links, self._starts(is_at_taps)))
        return tensor, expr.convert(sum(variables[n] * pitch for n, pitch in pitches.items()))

    def _moved(self, roots: State) -> State:
        """Expressions of the whole arrays' positions, as those of the region's."""
        whole, bind = self._whole, self._binder.integer
        taps = whole.window.taps if whole.window else whole.coords

        def change(node: Expr, _: object) -> Expr | None:
            if isinstance(node, expr.TensorElement) and (found := self._group.intermediates.get(node.base.pointer)):
                address = whole.reads[node]
                tensor, offset = self._in_tile(found, found.links(address), address.is_at_taps)
                return tensor.at_checked_offset(offset)
            for number, span in self._spans.items():
                parts = window_parts(node)
                if parts and parts[1] is whole.coords[number] and _is_same(parts[0], whole.axes[number]):
                    return window(self._axes[number], parts[1])
                if node is whole.coords[number] or node is taps[number]:
                    return node + bind("start", span.start if node is whole.coords[number] else self._firsts[number])
            return None

        return rewrite(roots, change)

    def _store(self, store: Store, value: Expr) -> Store:
        if self._whole in self._group.leaves:
            return Store(store.tensor, self._moved((store.offset,))[0], value)
        intermediate = self._group.intermediates[store.tensor.pointer]
        return Store(*self._in_tile(intermediate, {number: number for number in intermediate.order}, False), value)

    def _source(self, address: Address) -> Tensor:
        tile, whole, bind, tensor = self._tile, self._whole, self._binder.integer, address.tensor
        stored, views = tile._read[whole], list(whole.views)
        starts = {number: span.start for number, span in stored.items()}
        if intermediate := self._group.intermediates.get(tensor.pointer):
            links, inner = intermediate.links(address), 1
            for number in reversed(range(len(views))):  # a dimension of one element takes the pitch of a dense one
                inner = bind("pitch", tile._pitches[intermediate][links[number]]) if number in links else inner
                views[number], inner = replace(views[number], pitch=inner), inner * views[number].size
            first = tile._in_room(intermediate, links, starts)
        else:
            first = expr.Add(tensor.pointer, expr.convert(sum(at * views[n].pitch for n, at in starts.items())))
        for number, span in stored.items():
            view = views[number]
            begin = bind("begin", view.begin + span.start - self._firsts[number]) if view.mode else 0
            views[number] = replace(
                view, begin=begin, size=bind("stored", span.length) if view.mode else self._axes[number].size
            )
        is_plain = is_exactly(views[-1].pitch, 1) and not views[0].mode and all(map(is_dense, views, views[1:]))
        layout = () if is_plain else (ViewAxis(1, 0), *views)
        like = Tensor("source", tensor.dtype, [1, *(axis.size for axis in self._axes)], "input", layout, tensor.fill)
        return self._binder.tensor(like, first)


def _is_same(a: Axis, b: Axis) -> bool:
    def key(axis: Axis) -> list[object]:
        return [*map(Ranges().polynomial, vars(axis).values())]

    return a.node_name == b.node_name and key(a) == key(b)
