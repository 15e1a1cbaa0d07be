"""The analysis's result, and the fast rules' input: a window over planes, with its arithmetic."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from hidet.ir import expr
from hidet.ir.type import DataType

from ..ir.expressions import Expr, State, called, index_var, reads, substitute, walk
from ..ir.integers import Int, flatten, product, unflatten
from ..ir.monoid import Monoid
from ..ir.selection import Selection
from ..ir.stage import Stage, Store, Tensor, require, with_values, workspace
from ..ir.stencil import Stencil
from ..ir.views import ViewAxis
from ..nodes import cast, fold, in_footprint, select, tap_number, window
from ..window import Axis, Interleaved, spatial
from .ranges import Ranges, is_dense


class Feature(enum.Enum):
    """What a rule must know about in order to take a window. The value is its reason to decline otherwise."""

    ROUTED = "values are chosen by an index"
    STENCIL = "the taps have a footprint or weights"
    MOVING = "the window's length is known only at run time"
    CENTRED = "a tap's value depends on which output it serves"
    SELECTION = "it selects among the values, and does not combine them"


@dataclass(frozen=True, eq=False)
class WindowReduction:
    planes: Int
    axes: tuple[Axis, ...]
    monoid: Monoid
    plane: Expr
    taps: tuple[Expr, ...]  # a variable for the input position on each axis
    coords: tuple[Expr, ...]  # a variable for the output position on each axis
    sources: dict[Expr, Tensor]  # each variable stands for its tensor's element at the plane and the taps
    element: State  # in terms of the sources, the plane and the taps
    stores: tuple[Store, ...]  # in terms of the total (`monoid.left`), the plane and the coordinates
    stencil: Stencil | None = None
    plane_class: Literal["small", "usual", "large"] = "usual"  # what a cost model should assume of run-time sizes

    @property
    def features(self) -> list[Feature]:
        others = [Feature.MOVING] * any(axis.has_run_time_length for axis in self.axes)
        others += [Feature.CENTRED] * bool(self.stencil and self.stencil.centres)
        if isinstance(self.monoid, Selection):  # the rules for selections all know of footprints
            return [Feature.SELECTION, *others]
        return [Feature.ROUTED] * self.is_routed_by_index + [Feature.STENCIL] * bool(self.stencil) + others

    def footprint(self) -> Any:
        """A boolean array of the taps that count, with a dimension for each axis."""
        if self.stencil is None or self.stencil.footprint is None:
            return np.ones([axis.kernel for axis in self.axes], bool)
        return self.stencil.footprint

    @property
    def visits_every_tap(self) -> bool:
        """Whether the window cannot be reduced one axis at a time."""
        if isinstance(self.monoid, Selection):
            return True
        return self.is_routed_by_index or (self.stencil is not None and not self.stencil.is_separable)

    @property
    def element_types(self) -> list[DataType]:
        """An element is a state, unless a weighing makes one of it."""
        weighings = self.stencil.weighings if self.stencil else ()
        return [variable.type for variable in weighings[0].inputs] if weighings else self.monoid.types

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
    def view(self) -> tuple[ViewAxis, ...]:
        """The sources' view of the planes and each axis, or nothing if they are dense. All sources share one view."""
        return next((tensor.view for tensor in self.sources.values() if tensor.view), ())

    @property
    def stored_view(self) -> tuple[ViewAxis, ...]:
        """The view, or one that describes dense sources."""
        sizes = [self.planes, *self.sizes]
        return self.view or tuple(ViewAxis(size, product(sizes[number + 1 :])) for number, size in enumerate(sizes))

    def merges_channels(self, most: int) -> bool:
        """Whether up to this many channels can join the last pooled axis as one row, so that no lane is idle."""
        weighings = self.stencil.weighings if self.stencil else ()
        if not self.has_channels_in_rows or self.sizes[-1] > most or self.is_routed_by_index:
            return False
        repeats = self.axes[-2].is_periodic or self.axes[-2].has_run_time_length
        return repeats and not any(weighing.depends_on(self.taps[-1]) for weighing in weighings)

    @property
    def has_channels_in_rows(self) -> bool:
        """Whether the last pooled axis and a fixed number of channels lie in memory as one row."""
        last = self.axes[-1]
        return (
            last.is_channels
            and last.is_static
            and (not self.view or self.view[-1].is_gathered or is_dense(*self.view[-2:]))
        )

    @functools.cached_property
    def is_routed_by_index(self) -> bool:
        """Whether this is the gradient of a maximum, where a saved index decides if a tap counts for an output."""
        return any(called(node) == "points_to" for node in walk(self.element))

    def with_parts(self, parts: Sequence[int]) -> WindowReduction:
        """Keeps only these components of the state, whose weighings must be linear. The stores are left as they are."""

        def picked(state: State) -> State:
            return tuple(state[part] for part in parts)

        if stencil := self.stencil:
            weighings = tuple(replace(w, inputs=picked(w.inputs), formula=picked(w.formula)) for w in stencil.weighings)
            stencil = replace(stencil, weighings=weighings, padding=picked(stencil.padding))
        return replace(self, monoid=self.monoid.only(parts), element=picked(self.element), stencil=stencil)

    def pass_order(self) -> list[int]:
        """The order in which to reduce the axes. Outer axes first is cheaper, but needs a commutative reducer."""
        order = list(range(len(spatial(self.axes))))
        return order if self.monoid.commutative else order[::-1]

    def keeping_totals(self, axes: Sequence[Axis]) -> tuple[WindowReduction, list[Tensor]]:
        """The first half of a split: it reduces these elements over `axes`, and stores the raw totals in workspaces."""
        kept = [workspace(dtype, [self.planes, *(axis.out for axis in axes)]) for dtype in self.monoid.types]
        taps, coords = (
            tuple([*variables, index_var("channel")][: len(axes)]) for variables in (self.taps, self.coords)
        )
        stores = (Store.at(t, [self.plane, *coords], part) for t, part in zip(kept, self.monoid.left, strict=True))
        return replace(self, axes=tuple(axes), taps=taps, coords=coords, stores=tuple(stores)), kept

    def over_totals(self, kept: Sequence[Tensor], axes: Sequence[Axis]) -> WindowReduction:
        """The second half of a split: it reduces the `kept` totals over `axes`, and computes the results."""
        sources = {expr.Var("kept", tensor.dtype): tensor for tensor in kept}
        return replace(self, axes=tuple(axes), sources=sources, element=tuple(sources))

    def with_channels_in_rows(self) -> WindowReduction:
        """Merges the channels into the last pooled axis, whose window becomes dilated."""
        *outer, axis, channels = self.axes
        scaled = vars(axis.with_sizes(size * channels.size for size in axis.sizes()))
        scaled["dilation"] = axis.dilation * channels.size
        last = Interleaved(**scaled, group=channels.size) if axis.stride > 1 else type(axis)(**scaled)
        joined = self._with_last_axis(last, len(outer))
        sources = {
            variable: t.viewed(
                [self.planes, *joined.sizes], t.view and (*t.view[:-2], t.view[-2].with_channels(t.view[-1]))
            )
            for variable, t in self.sources.items()
        }
        return replace(joined, sources=sources)

    def flattened(self) -> WindowReduction:
        """Treats each plane as one row.

        The result is only for reading elements and writing results; it has no window.
        """
        return self._with_last_axis(Axis(product(self.sizes), product(self.outs)), 0)

    def element_as(self, sibling: WindowReduction) -> State:
        """This reduction's element, in terms of the sibling's variables."""
        theirs = {tensor.pointer: variable for variable, tensor in sibling.sources.items()}
        moved = dict(zip((self.plane, *self.taps), (sibling.plane, *sibling.taps), strict=True))
        return substitute(
            self.element, moved | {variable: theirs[tensor.pointer] for variable, tensor in self.sources.items()}
        )

    def _with_last_axis(self, last: Axis, kept: int) -> WindowReduction:
        """Replaces all the axes after the first `kept` with `last`."""
        axes, moved = (*self.axes[:kept], last), dict[Expr, Int]()
        taps, coords = ((*variables[:kept], index_var("column")) for variables in (self.taps, self.coords))
        for old, new, lengths in ((self.taps, taps, self.sizes), (self.coords, coords, self.outs)):
            moved |= dict(zip(old[kept:], unflatten(new[-1], lengths[kept:]), strict=True))
        sizes = [self.planes, *(a.size for a in axes), *(a.out for a in axes)]
        ranges = Ranges().counting([self.plane, *taps, *coords], sizes)
        offsets = ranges.normalised(substitute([store.offset for store in self.stores], moved))
        stores = tuple(map(Store, (store.tensor for store in self.stores), offsets, substitute(self.results, moved)))
        element, stencil = substitute(self.element, moved), self.stencil and self.stencil.substituted(moved)
        if stencil:  # the axes that join the last one have a single tap
            footprint = (
                None if stencil.footprint is None else stencil.footprint.reshape(stencil.footprint.shape[: kept + 1])
            )
            stencil = replace(stencil, numbers=stencil.numbers[: kept + 1], footprint=footprint)
        return replace(self, axes=axes, taps=taps, coords=coords, element=element, stores=stores, stencil=stencil)

    def _tap_state(self) -> State:
        """The element with the stencil applied, as compute nodes."""
        state, stencil = self.element, self.stencil
        if stencil is None:
            return state
        require(stencil.pads_with_identity, "the padding is not the reduction's identity")
        for weighing in stencil.weighings:
            state = substitute(map(cast, weighing.applied(state), self.monoid.types), stencil.centres)
        if stencil.footprint is not None:
            bits = "".join("01"[int(bit)] for bit in stencil.footprint.flat)
            is_inside = in_footprint(bits, flatten(stencil.numbers, stencil.footprint.shape))
            state = tuple(select(is_inside, *pair) for pair in zip(state, self.monoid.identity, strict=True))
        return substitute(
            state, dict(zip(stencil.numbers, map(tap_number, self.axes, self.coords, self.taps), strict=True))
        )

    def as_stage(self) -> Stage:
        places = list(zip(self.axes, self.taps, self.coords, strict=True))
        values = {
            variable: tensor.viewed([self.planes, *self.sizes], tensor.view).at([self.plane, *self.taps])
            for variable, tensor in self.sources.items()
        }
        carried = {tap: coord for axis, tap, coord in places if axis.is_identity}
        windows = {tap: window(axis, coord) for axis, tap, coord in places if not axis.is_identity}
        total = fold(self.monoid, windows, substitute(substitute(self._tap_state(), values), carried))
        results = substitute(self.results, dict(zip(self.monoid.left, total, strict=True)))
        return Stage((self.plane, *self.coords), (self.planes, *self.outs), with_values(self.stores, results))
