"""Emits a small window's order statistics as a selection network, on scalars or on vectors, for both targets.

Each column of the window is sorted first, so that a caller can share that work among the windows that hold the column.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from hidet.ir import expr

from ..analysis.reduction import Feature, WindowReduction
from ..analysis.windows import only_reduction
from ..ir.builder import Condition, all_of
from ..ir.expressions import Expr, State, call
from ..ir.monoid import Folding
from ..ir.selection import Selection
from ..ir.stage import Declined, Stage, require
from .networks import Network, network_for, sorter

Keys = Callable[[int], Expr]  # loads a column's key with this rank


class Column(NamedTuple):
    height: int
    keys: Keys
    presence: Expr  # the column's total


def selection_of(stage: Stage, *accepted: Feature) -> tuple[WindowReduction, Selection]:
    reduction = only_reduction(stage, Feature.SELECTION, Feature.STENCIL, *accepted)
    if not isinstance(reduction.monoid, Selection):
        raise Declined("it is not an order statistic")
    require(all(axis.slides or axis.has_run_time_length for axis in reduction.axes), "the window does not slide")
    return reduction, reduction.monoid


def is_padded(reduction: WindowReduction) -> bool:
    return any(axis.is_padded and not axis.is_identity for axis in reduction.axes)


def is_always_usual(reduction: WindowReduction) -> bool:
    """Whether all of each window's taps are present, so that the ranks are constants. A NaN still shows in the sum of
    the presences, which it makes negative."""
    return not is_padded(reduction) and isinstance(reduction.monoid, Selection) and not reduction.monoid.has_gaps


@functools.lru_cache(16)
def columns_of(reduction: WindowReduction) -> list[list[tuple[int, ...]]]:
    """The tap numbers of each column, which is one tap of the last axis that has several."""
    footprint = reduction.footprint()
    last = max((axis for axis, length in enumerate(footprint.shape) if length > 1), default=0)
    taps = sorted(map(tuple, np.argwhere(footprint).tolist()), key=lambda numbers: numbers[last])
    return [list(column) for _, column in itertools.groupby(taps, lambda numbers: numbers[last])]


def _networks(selection: Selection, heights: tuple[int, ...], is_always_usual: bool) -> tuple[Network | None, ...]:
    """The network for a whole window, and the one for any total. Either may be None, if the other does for all."""
    taps = sum(heights)
    has_usual = selection.ranks and selection.usual_total == taps and not selection.has_gaps
    usual = network_for(heights, selection.usual_ranks) if has_usual else None
    if usual and is_always_usual:
        return usual, None
    return usual, network_for(heights, tuple(range(selection.highest_rank(taps) + 1)))


def operations_of(selection: Selection, heights: tuple[int, ...], is_always_usual: bool) -> tuple[int, int]:
    """The operations that a usual window runs once its columns are sorted, and how many are emitted for it."""
    usual, other = _networks(selection, heights, is_always_usual)
    picking = 0 if other is None else other.operations + len(other.results) * (2 * len(selection.ranks) or 6)
    return usual.operations if usual else picking, picking + (usual.operations if usual else 0)


class Selector:
    """`everywhere` turns a condition in each lane into one for all lanes."""

    def __init__(
        self, folding: Folding, selection: Selection, everywhere: Callable[[Expr], Condition] = all_of
    ) -> None:
        self._folding, self._selection, self._everywhere = folding, selection, everywhere
        self._builder, self._scalar = folding.builder, folding.evaluator()

    def extreme(self, is_higher: bool, a: Expr, b: Expr, lower: Expr | None = None) -> Expr:
        """One half of a compare-exchange. Some types find the higher key faster, given the `lower` one."""
        given = [key for key in (a, b, lower) if key is not None]
        return self._builder.var("key", a.type, call("higher_key" if is_higher else "lower_key", *given))

    def _applied(self, network: Network, read: Keys) -> list[Expr]:
        return network.apply(read, functools.partial(self.extreme, False), functools.partial(self.extreme, True))

    def added(self, presences: Sequence[Expr]) -> Expr:
        total = presences[0]
        for presence in presences[1:]:
            total = self._scalar.binary(expr.Add, total, presence)
        return total

    def sorted(self, keys: Keys, count: int) -> list[Expr]:
        return self._applied(sorter(count), keys)

    def _picked(self, keys: Sequence[Expr], total: Expr) -> list[Expr]:
        found, scalar = [], self._scalar
        for rank in self._selection.ranks_at(self._folding, total):
            key = keys[0]
            for place, other in enumerate(keys[1:], 1):
                key = scalar.select(scalar.binary(expr.Equal, rank, expr.convert(place)), other, key)
            found.append(key)
        return found

    def _mode(self, keys: Sequence[Expr], total: Expr, is_always_usual: bool) -> Expr:
        """The key that ends the first longest run of equal keys."""
        scalar, one = self._scalar, expr.convert(1)
        run = longest = scalar.cast(one, self._selection.types[0])
        mode = keys[0]
        for place in range(1, len(keys)):
            repeats = scalar.binary(expr.Equal, keys[place], keys[place - 1])
            run = scalar.select(repeats, scalar.binary(expr.Add, run, one), one)
            if not is_always_usual:
                run = scalar.select(scalar.binary(expr.LessThan, expr.convert(place), total), run, one)
            is_longer = scalar.binary(expr.LessThan, longest, run)
            mode, longest = scalar.select(is_longer, keys[place], mode), scalar.select(is_longer, run, longest)
        return mode

    def among_sorted(self, keys: Sequence[Expr], total: Expr, is_always_usual: bool) -> list[Expr]:
        """The selected keys of a window with any total."""
        return self._picked(keys, total) or [self._mode(keys, total, is_always_usual)]

    def is_usual(self, total: Expr) -> tuple[Condition, Expr]:
        """Whether the usual ranks serve this total, and the total in that case."""
        scalar, count, dtype = self._scalar, expr.convert(self._selection.usual_total), self._selection.types[0]
        if not dtype.signedness():
            return self._everywhere(scalar.binary(expr.Equal, total, count)), scalar.cast(count, dtype)
        # The key of a window with a negative total does not matter.
        settled = scalar.select(scalar.binary(expr.LessThan, total, expr.convert(0)), count, total)
        return self._everywhere(scalar.binary(expr.Equal, settled, count)), total

    def select(self, columns: Sequence[Column], is_always_usual: bool, finish: Callable[[State], None]) -> None:
        """Calls `finish` with the selection's results, once in each branch."""
        selection, builder = self._selection, self._builder
        places = [(column, rank) for column in columns for rank in range(column.height)]
        total = self.added([column.presence for column in columns])
        usual, other = _networks(selection, tuple(column.height for column in columns), is_always_usual)

        def keys_of(network: Network) -> list[Expr]:
            return self._applied(network, lambda wire: places[wire][0].keys(places[wire][1]))

        def with_any_total(network: Network) -> None:
            finish((total, *self.among_sorted(keys_of(network), total, is_always_usual)))

        if usual is None or other is None:
            return with_any_total(other) if other else finish((total, *keys_of(usual or sorter(1))))
        is_usual, usual_total = self.is_usual(total)
        with builder.when(is_usual):
            finish((usual_total, *keys_of(usual)))
        with builder.otherwise():
            return with_any_total(other)
