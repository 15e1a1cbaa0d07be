"""A group's members: single windows or elementwise loops, and how each addresses its tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hidet.ir import expr

from ..analysis.guards import proved_inside
from ..analysis.materialising import sharing_key
from ..analysis.polynomial import Atom, Polynomial
from ..analysis.ranges import Ranges
from ..analysis.reduction import WindowReduction
from ..analysis.stages import hoisted, ranges_of
from ..analysis.windows import unmerged_reductions
from ..ir.evaluator import FLOAT_FUNCTIONS
from ..ir.expressions import Expr, State, called, index_var, reads, substitute, walk
from ..ir.integers import Int, flatten, is_exactly, product
from ..ir.stage import Declined, Stage, Store, Tensor, require, with_values, workspace
from ..ir.views import ViewAxis
from ..nodes import folds
from ..window import Axis, Sliding

_OPERATIONS = expr.BinaryExpr | expr.IfThenElse | expr.Call


class Address(NamedTuple):
    """A tensor, and for each of a member's dimensions that moves through it, the distance between neighbours."""

    tensor: Tensor
    pitches: Mapping[int, Polynomial] | None  # None if the offset is more than such steps
    is_at_taps: bool = False  # the dimensions move with a window's taps, and not with its outputs


@dataclass(frozen=True, eq=False)
class Member:
    """Its reads and stores are at flat offsets, apart from the sources of its `window`."""

    title: str
    coords: tuple[Expr, ...]
    shape: tuple[Int, ...]
    stores: tuple[Store, ...]
    window: WindowReduction | None = None

    @property
    def is_copy(self) -> bool:
        """Whether grouping added it."""
        return self.title == "copy"

    @functools.cached_property
    def axes(self) -> Sequence[Axis]:
        return self.window.axes if self.window else [Sliding(size, size) for size in self.shape]

    @functools.cached_property
    def views(self) -> Sequence[ViewAxis]:
        return self.window.stored_view[1:] if self.window else [ViewAxis(size, 0) for size in self.shape]

    @property
    def values(self) -> State:
        return tuple(store.value for store in self.stores)

    @property
    def tap_values(self) -> State:
        """What is evaluated at each tap, or for each tap's number."""
        stencil = self.window and self.window.stencil
        weights = [value for each in (stencil.weighings if stencil else ()) for value in each.weights.values()]
        return (*self.window.element, *weights, *(stencil.centres.values() if stencil else ())) if self.window else ()

    @functools.cached_property
    def sources(self) -> list[Address]:
        views = enumerate(self.views)
        pitches = {n: Ranges().size(view.pitch) for n, view in views if not is_exactly(view.size, 1)}
        return [Address(tensor, pitches, True) for tensor in (self.window.sources.values() if self.window else ())]

    @functools.cached_property
    def reads(self) -> dict[Expr, Address]:
        """Those beside the sources."""
        found = {read: Address(read.base, steps(read.indices[0], self.coords)) for read in reads(self.values)}
        for read in reads(self.tap_values):
            assert self.window
            at_taps = steps(read.indices[0], self.window.taps)
            at_output = steps(read.indices[0], self.coords) if at_taps is None else None
            found[read] = Address(read.base, at_output if at_taps is None else at_taps, at_taps is not None)
        return found

    @functools.cached_property
    def inputs(self) -> list[Address]:
        return [*self.sources, *self.reads.values()]

    def with_stores(self, stores: Sequence[Store]) -> Member:
        return replace(self, stores=tuple(stores), window=self.window and replace(self.window, stores=tuple(stores)))

    def as_stage(self) -> Stage:
        return self.window.as_stage() if self.window else Stage(self.coords, self.shape, self.stores)


def operation_counts(roots: State) -> tuple[int, int]:
    """How many plain operations they take, and how many divisions and functions."""
    found = [n for n in walk(roots, lambda n: not isinstance(n, expr.TensorElement)) if isinstance(n, _OPERATIONS)]
    slow = sum(isinstance(node, expr.Div) or called(node) in FLOAT_FUNCTIONS for node in found)
    return len(found) - slow, slow


def steps(offset: Expr, variables: Sequence[Expr]) -> dict[int, Polynomial] | None:
    """Each variable's factor, if the offset is only a sum of such multiples."""
    rest, found = Ranges(dict.fromkeys(variables, (None, None))).polynomial(offset), {}
    for number, variable in enumerate(variables):
        if rest is not None and variable in rest.variables():
            found[number], rest = rest.split(Atom.of(variable))
    return found if rest == 0 and not any(factor.variables() for factor in found.values()) else None


def dense_order(pitches: Mapping[int, Polynomial] | None, shape: Sequence[Int], length: Int) -> list[int] | None:
    """The dimensions from the outermost in memory to the innermost, if they fill a tensor of this length exactly."""
    order, inner, left = list[int](), Polynomial.of(1), dict(pitches or {})
    while (number := next((n for n, pitch in left.items() if pitch == inner), None)) is not None:
        order, inner = [number, *order], left.pop(number) * Ranges().size(shape[number])
    return order if pitches is not None and not left and inner == Ranges().size(length) else None


def copy_of(source: Tensor, offset: Expr, coords: Sequence[Expr], shape: Sequence[Int], store: Store) -> Member:
    stored = replace(store, value=source.at_checked_offset(offset))
    return Member("copy", tuple(coords), tuple(shape), (stored,))


def with_copied_source(member: Member, variable: Expr) -> tuple[Member, Member]:
    """A member that copies one of this window's sources, and the window over that copy."""
    assert member.window
    source, shape = member.window.sources[variable], [view.size for view in member.views]
    require(dense_order(member.sources[0].pitches, shape, product(shape)) is not None, "an input is not dense")
    coords, copy = [index_var("at") for _ in shape], workspace(source.dtype, shape)
    places = [0 if is_exactly(size, 1) else coord for coord, size in zip(coords, shape, strict=True)]
    copying = copy_of(source, flatten(places, shape), coords, shape, Store.at(copy, places, None))
    viewed = copy.viewed(source.sizes, source.view)
    viewed.fill = source.fill
    return copying, replace(member, window=replace(member.window, sources=member.window.sources | {variable: viewed}))


def _elementwise(stage: Stage) -> Member:
    ranges = ranges_of(stage)
    flat = {read: proved_inside(read, ranges) for read in reads(stage.values) if not read.protected}
    stores = with_values(stage.stores, substitute(stage.values, flat))
    single = {coord: 0 for coord, size in zip(stage.coords, stage.shape, strict=True) if is_exactly(size, 1)}
    stores = tuple(Store(store.tensor, *substitute([store.offset, store.value], single)) for store in stores)
    kept = [pair for pair in zip(stage.coords, stage.shape, strict=True) if pair[0] not in single]
    return Member("elementwise", tuple(coord for coord, _ in kept), tuple(size for _, size in kept), stores)


def _title(stage: Stage, window: WindowReduction) -> str:
    names = dict.fromkeys(fold.name for fold in folds(stage.values))
    pooled = [axis for axis in window.axes if not axis.is_identity]
    extent = "x".join(str(axis.kernel) if axis.slides else "all" if axis.is_global else "bins" for axis in pooled)
    return f"{' and '.join(names)} over {extent or 1}"


def _separated(stage: Stage, is_vectorised: bool) -> Iterator[Stage]:
    """Stages whose reductions share their loop."""
    by_key: dict[object, list[Store]] = {}
    for store in stage.stores:
        found = folds([store.value])
        if len(keys := {sharing_key(fold, is_vectorised) for fold in found}) > 1:
            first, rest = hoisted(stage, found[0])
            yield from (first, *_separated(rest, is_vectorised))
            return
        by_key.setdefault(keys.pop() if keys else None, []).append(store)
    yield from (replace(stage, stores=tuple(stores)) for stores in by_key.values())


@functools.lru_cache(64)
def _outcome(stage: Stage, is_vectorised: bool) -> list[Member] | str:
    members = []
    try:
        for part in _separated(stage, is_vectorised):
            if not folds(part.values):
                members.append(_elementwise(part))
            for window in unmerged_reductions(part) if folds(part.values) else ():
                require(not window.is_routed_by_index, "values are chosen by an index")
                members.append(Member(_title(part, window), window.coords, tuple(window.outs), window.stores, window))
    except Declined as reason:
        return str(reason)
    return members


def members_of(stage: Stage, is_vectorised: bool) -> list[Member]:
    if isinstance(outcome := _outcome(stage, is_vectorised), str):
        raise Declined(outcome)
    return outcome
