"""What the analysis finds in a stage, and the fast rules lower: a window over planes, and its arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hidet.ir import expr

from ..expressions import Expr, State, called, index_var, reads, substitute, walk
from ..integers import Int, product, unflatten
from ..monoid import Monoid
from ..nodes import fold, window
from ..stage import Stage, Store, Tensor, with_values, workspace
from ..views import Placement
from ..window import Axis, Channels, Interleaved, Sliding, spatial
from .ranges import Ranges, is_dense


@dataclass(frozen=True, eq=False)
class Reduction:
    planes: Int
    axes: tuple[Axis, ...]
    monoid: Monoid
    plane: Expr
    taps: tuple[Expr, ...]  # a position on each axis of the input
    coords: tuple[Expr, ...]  # and of the output
    sources: dict[Expr, Tensor]  # each variable is its tensor's element at the plane and the taps
    element: State  # of the sources, the plane and the taps
    stores: tuple[Store, ...]  # of the total (`monoid.left`), the plane and the coordinates

    @property
    def sizes(self) -> list[Int]:
        return [axis.size for axis in self.axes]

    @property
    def outs(self) -> list[Int]:
        return [axis.out for axis in self.axes]

    @property
    def results(self) -> State:
        return tuple(store.value for store in self.stores)

    @property
    def tensors(self) -> list[Tensor]:
        beside = [read.base for read in reads([*self.element, *self.results])]
        return [*self.sources.values(), *beside, *(store.tensor for store in self.stores)]

    @property
    def element_bytes(self) -> int:
        return int(max(tensor.dtype.nbytes for tensor in self.sources.values()))

    @property
    def view(self) -> tuple[Placement, ...]:
        """Of the planes and each axis, if a source has one. All that do have the same."""
        return next((tensor.view for tensor in self.sources.values() if tensor.view), ())

    @property
    def has_channels_in_rows(self) -> bool:
        """Whether the last pooled axis and a fixed number of channels lie in memory as one row."""
        last = self.axes[-1]
        return isinstance(last, Channels) and last.is_static and (not self.view or is_dense(*self.view[-2:]))

    @functools.cached_property
    def is_chosen_by_index(self) -> bool:
        """Whether an index says which window a tap counts for. Elements then depend on the coordinates too."""
        return any(called(node) == "names" for node in walk(self.element))

    def pass_order(self) -> list[int]:
        """The pooled axes in turn. Outer ones first is cheaper, but only a commutative reducer allows it."""
        order = list(range(len(spatial(self.axes))))
        return order if self.monoid.commutative else order[::-1]

    def keeping_totals(self, axes: Sequence[Axis]) -> tuple[Reduction, list[Tensor]]:
        """These elements over other windows, with the totals left unfinished in workspaces."""
        kept = [workspace(dtype, [self.planes, *(axis.out for axis in axes)]) for dtype in self.monoid.types]
        taps, coords = (tuple([*own, index_var("channel")][: len(axes)]) for own in (self.taps, self.coords))
        stores = (Store.at(t, [self.plane, *coords], part) for t, part in zip(kept, self.monoid.left, strict=True))
        return replace(self, axes=tuple(axes), taps=taps, coords=coords, stores=tuple(stores)), kept

    def over_totals(self, kept: Sequence[Tensor], axes: Sequence[Axis]) -> Reduction:
        """These results from other windows, whose elements are the totals that were kept."""
        sources = {expr.Var("kept", tensor.dtype): tensor for tensor in kept}
        return replace(self, axes=tuple(axes), sources=sources, element=tuple(sources))

    def with_channels_in_rows(self) -> Reduction:
        """The last pooled axis and the channels as one axis with a dilated window."""
        *outer, axis, channels = self.axes
        assert isinstance(axis, Sliding)
        scaled = axis.with_sizes(size * channels.size for size in axis.sizes())
        scaled = replace(scaled, dilation=axis.dilation * channels.size)
        last = Interleaved(**vars(scaled), group=channels.size) if axis.stride > 1 else scaled
        joined = self._with_last_axis(last, len(outer))
        sources = {
            variable: t.viewed([self.planes, *joined.sizes], t.view and (*t.view[:-2], t.view[-2].joined(t.view[-1])))
            for variable, t in self.sources.items()
        }
        return replace(joined, sources=sources)

    def flattened(self) -> Reduction:
        """A plane as one row, for reading elements and writing results. It has no window."""
        return self._with_last_axis(Axis(product(self.sizes), product(self.outs)), 0)

    def element_as(self, sibling: Reduction) -> State:
        """The element, of that sibling's variables."""
        theirs = {tensor.pointer: variable for variable, tensor in sibling.sources.items()}
        moved = dict(zip((self.plane, *self.taps), (sibling.plane, *sibling.taps), strict=True))
        return substitute(self.element, moved | {own: theirs[tensor.pointer] for own, tensor in self.sources.items()})

    def _with_last_axis(self, last: Axis, kept: int) -> Reduction:
        """The axes after the first `kept` become one."""
        axes, moved = (*self.axes[:kept], last), dict[Expr, Int]()
        taps, coords = ((*own[:kept], index_var("column")) for own in (self.taps, self.coords))
        for old, new, lengths in ((self.taps, taps, self.sizes), (self.coords, coords, self.outs)):
            moved |= dict(zip(old[kept:], unflatten(new[-1], lengths[kept:]), strict=True))
        sizes = [self.planes, *(a.size for a in axes), *(a.out for a in axes)]
        ranges = Ranges().counting([self.plane, *taps, *coords], sizes)
        offsets = ranges.normalised(substitute([store.offset for store in self.stores], moved))
        stores = tuple(map(Store, (store.tensor for store in self.stores), offsets, substitute(self.results, moved)))
        return replace(
            self, axes=axes, taps=taps, coords=coords, element=substitute(self.element, moved), stores=stores
        )

    def as_stage(self) -> Stage:
        places = list(zip(self.axes, self.taps, self.coords, strict=True))
        values = {
            variable: tensor.viewed([self.planes, *self.sizes], tensor.view).at([self.plane, *self.taps])
            for variable, tensor in self.sources.items()
        }
        carried = {tap: coord for axis, tap, coord in places if axis.is_identity}
        windows = {tap: window(axis, coord) for axis, tap, coord in places if not axis.is_identity}
        total = fold(self.monoid, windows, substitute(substitute(self.element, values), carried))
        results = substitute(self.results, dict(zip(self.monoid.left, total, strict=True)))
        return Stage((self.plane, *self.coords), (self.planes, *self.outs), with_values(self.stores, results))
