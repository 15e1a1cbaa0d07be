"""What a strip's threads hold for each column: a state, or for narrow extremes and keys the values of two strips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ....algorithms.selecting import Selector, is_padded
from ....analysis.reduction import WindowReduction
from ....ir.builder import Builder, Condition, c_type, carrier, choose, stored_type
from ....ir.expressions import Expr, State, call, called, is_copy, without_casts
from ....ir.integers import Int
from ....ir.monoid import Folding
from ....ir.selection import Selection
from ....shared.access import Access
from ...cost import GpuModel
from ...emit.runs import element_of
from ...emit.traits import traits_of

_HALF_BITS = 16
BOTH_HALVES = 1 + (1 << _HALF_BITS)


class LoadedColumn(NamedTuple):
    """One column of one strip's row."""

    runs: Sequence[tuple[Expr, int]]  # for each source, the run that holds it and its lane there
    positions: Sequence[Int]
    is_real: Condition


def _is_plain_key(reduction: WindowReduction, selection: Selection, card: GpuModel) -> bool:
    """Whether the loaded values can be the keys. A NaN then spreads through the network, and needs no presence."""
    (variable, tensor), key = next(iter(reduction.sources.items())), reduction.element[1]
    if selection.nan_presence:
        if not (card.propagates_nan and selection.ranks and isinstance(key := without_casts(key), expr.IfThenElse)):
            return False
        key = key.else_expr
    has_one_fill = not is_padded(reduction) or all(place.mode != "constant" for place in reduction.view)
    is_same = is_copy(key, variable, tensor.dtype, carrier(tensor.dtype)) and selection.types[1] == carrier(
        tensor.dtype
    )
    return is_same and has_one_fill and len(reduction.sources) == 1 and not selection.has_gaps


class Elements:
    """A selection's element is its key, and then its presence unless every one is 1."""

    def __init__(self, reduction: WindowReduction, card: GpuModel) -> None:
        monoid, (variable, tensor) = reduction.monoid, next(iter(reduction.sources.items()))
        self.monoid, self.dtype = monoid, tensor.dtype
        self.selection = monoid if isinstance(monoid, Selection) else None
        self.fills: Sequence[Expr] = traits_of(reduction).fills
        self.types: Sequence[DataType] = reduction.element_types
        if self.selection:
            self.is_raw = _is_plain_key(reduction, self.selection, card)
            self.fills = monoid.identity[1:2] if self.is_raw else ()
            self.types = [monoid.types[1], *monoid.types[:1] * (not self.is_raw or is_padded(reduction))]
        else:
            is_extreme = called(monoid.combined[0]) in ("maximum", "minimum") and monoid.types == [carrier(self.dtype)]
            is_extreme = is_extreme and {*monoid.combined[0].args} == {*monoid.left, *monoid.right}
            is_loaded = is_copy(reduction.element[0], variable, self.dtype, carrier(self.dtype))
            is_unweighted = not (reduction.stencil and reduction.stencil.weighings)
            self.is_raw = is_extreme and is_loaded and is_unweighted and bool(self.fills or not is_padded(reduction))
        has_instruction = card.propagates_nan if self.dtype.is_float() else card.pairs_integers
        self.are_pairs = self.is_raw and self.dtype.nbytes <= 2 and has_instruction
        self.strips = 1 + self.are_pairs
        self.types = [dtypes.uint32] * len(self.types) if self.are_pairs else self.types

    def of(self, access: Access, plane: Int, loaded: Sequence[LoadedColumn]) -> State:
        """The element of one column, from each of the thread's strips."""
        builder, (runs, positions, is_real) = access.builder, loaded[0]
        if self.are_pairs:
            value = call(f"loaded_pair<{runs[0][1]}>", *(each.runs[0][0] for each in loaded))
            presence = sum(choose(each.is_real, 1 << _HALF_BITS * half, 0) for half, each in enumerate(loaded))
            return tuple(
                builder.var("pair", t, expr.convert(v)) for t, v in zip(self.types, (value, presence), strict=False)
            )
        pairs = zip(access.sources, runs, strict=True)
        values = {source: element_of(builder, run, stored_type(source), lane) for source, (run, lane) in pairs}
        if self.selection and self.is_raw:
            presences = (builder.var("presence", t, expr.convert(choose(is_real, 1, 0))) for t in self.types[1:])
            return *values.values(), *presences
        element = access.element(plane, positions, values.__getitem__, True)
        element = element if self.fills else access.or_padding(is_real, element)
        return element[1::-1] if self.selection else element

    def folding(self, builder: Builder) -> Folding:
        return _PairFolding(builder, self) if self.are_pairs else Folding(builder, self.monoid)

    def selector(self, builder: Builder) -> Selector:
        assert self.selection
        folding = Folding(builder, self.selection)
        if self.are_pairs:
            return _PairSelector(folding, self.selection, self)
        return (_NanSelector if self.is_raw and self.dtype.is_float() else Selector)(folding, self.selection)

    def half(self, builder: Builder, pair: Expr, half: int) -> Expr:
        return builder.var("x", carrier(self.dtype), call(f"half_of_pair<{half}, {c_type(self.dtype)}>", pair))

    def half_total(self, builder: Builder, pair: Expr, half: int) -> Expr:
        return builder.var("total", self.monoid.types[0], call(f"half_of_pair<{half}, uint16_t>", pair))

    def paired(self, builder: Builder, low: Expr, high: Expr) -> Expr:
        return builder.var("pair", dtypes.uint32, call(f"made_pair<{c_type(self.dtype)}>", low, high))

    def extreme(self, builder: Builder, name: str, a: Expr, b: Expr) -> Expr:
        return builder.var("pair", dtypes.uint32, call(f"{name}_of_pairs<{c_type(self.dtype)}>", a, b))

    def total(self, builder: Builder, state: State, strip: int) -> State:
        """One strip's total, as the reduction's results take it."""
        if not self.are_pairs:
            return state
        counted = [self.half_total(builder, state[0], strip)] if self.selection else []
        return *counted, *(self.half(builder, pair, strip) for pair in state[len(counted) :])


class _PairFolding(Folding):
    def __init__(self, builder: Builder, elements: Elements) -> None:
        super().__init__(builder, elements.monoid)
        self._elements = elements

    def identity(self) -> State:
        return (self._elements.paired(self.builder, *super().identity() * 2),)

    def combine(self, earlier: State, later: State) -> State:
        return (self._elements.extreme(self.builder, called(self.monoid.combined[0]), *earlier, *later),)


class _NanSelector(Selector):
    def extreme(self, is_higher: bool, a: Expr, b: Expr, lower: Expr | None = None) -> Expr:
        return self._builder.var("key", a.type, call("maximum" if is_higher else "minimum", a, b))


class _PairSelector(Selector):
    def __init__(self, folding: Folding, selection: Selection, elements: Elements) -> None:
        super().__init__(folding, selection)
        self._elements = elements

    def extreme(self, is_higher: bool, a: Expr, b: Expr, lower: Expr | None = None) -> Expr:
        return self._elements.extreme(self._builder, "maximum" if is_higher else "minimum", a, b)

    def is_usual(self, total: Expr) -> tuple[Condition, Expr]:
        return total == self._selection.usual_total * BOTH_HALVES, total

    def among_sorted(self, keys: Sequence[Expr], total: Expr, is_always_usual: bool) -> list[Expr]:
        builder, elements, halves = self._builder, self._elements, []
        for half in range(2):
            half_keys = [elements.half(builder, key, half) for key in keys]
            halves.append(super().among_sorted(half_keys, elements.half_total(builder, total, half), is_always_usual))
        return [elements.paired(builder, *both) for both in zip(*halves, strict=True)]
