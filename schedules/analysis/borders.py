"""Recognises an index that is clamped, reflected or wrapped, and turns its read into one of a view with a border."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from hidet.ir import expr

from ..ir.expressions import Expr, State, index_at, reads, substitute, uses
from ..ir.integers import Int, least, most, product
from ..ir.views import ViewAxis
from ..window import stored_positions
from .geometry import unclipped
from .polynomial import Polynomial
from .ranges import Ranges
from .tabulation import tabulated

_MOST_TABULATED = 1 << 24


class _BorderedIndex(NamedTuple):
    """The position, counted from the start of a border that is `begin` long before the input and `end` after it."""

    position: Int
    begin: int = 0
    end: int = 0
    mode: str = ""


def _by_exhaustion(index: Expr, size: int, extents: Mapping[Expr, int]) -> _BorderedIndex | None:
    """Guesses the unfolded index from the middle of the array, and then tries each mode at every output and tap."""
    grids = dict(zip(extents, np.ix_(*map(np.arange, extents.values())), strict=True))
    values = tabulated(index, grids) if product(extents.values()) <= _MOST_TABULATED else None
    if values is None:
        return None
    middle = tuple((extent - 1) // 2 for extent in extents.values())
    slopes = [int(np.diff(values, axis=axis)[middle]) for axis in range(len(middle))]
    offset = int(values[middle] - np.dot(slopes, middle))
    unfolded = offset + sum(slope * grid for slope, grid in zip(slopes, grids.values(), strict=True))
    begin, end = max(-int(np.min(unfolded)), 0), max(int(np.max(unfolded)) + 1 - size, 0)
    position = sum(slope * variable for slope, variable in zip(slopes, extents, strict=True)) + (offset + begin)
    for mode in ("nearest", "reflect", "mirror", "wrap"):
        if np.array_equal(values, stored_positions(np.asarray(unfolded), size, mode)):
            return _BorderedIndex(position, begin, end, mode)
    return None


def _clamped(index: Polynomial, size: Int, extents: Mapping[Expr, Int], ranges: Ranges) -> _BorderedIndex | None:
    last, unfolded = ranges.size(size - 1), index
    for kind, limit in (("least", last), ("most", Polynomial()), ("least", last)):
        unfolded = unclipped(unfolded, kind, limit)
    slopes, at = [unfolded.slope(variable) for variable in extents], unfolded.as_int()
    if not all(slopes) or index not in map(ranges.size, (least(most(at, 0), size - 1), most(least(at, size - 1), 0))):
        return None
    corners = (
        {v: n - 1 if (slope or 0) * sign > 0 else 0 for (v, n), slope in zip(extents.items(), slopes, strict=True)}
        for sign in (-1, 1)
    )
    low, high = (ranges.size(index_at(at, corner)) for corner in corners)
    begin, end = (low * -1).number, (high - last).number
    if begin is None or end is None:
        return None
    return _BorderedIndex(at + max(begin, 0), max(begin, 0), max(end, 0), "nearest")


def _bordered(index: Expr, size: Int, extents: Mapping[Expr, Int], ranges: Ranges) -> _BorderedIndex:
    used_extents, polynomial = {v: n for v, n in extents.items() if uses([index], [v])}, ranges.polynomial(index)
    if len(used_extents) != 2 or (
        polynomial is not None and all(polynomial.slope(variable) for variable in used_extents)
    ):
        return _BorderedIndex(index)
    lengths = {
        variable: (length and length.number) or 0
        for variable, length in zip(used_extents, map(ranges.polynomial, used_extents.values()), strict=True)
    }
    if isinstance(size, int) and size > 0 and min(lengths.values()) > 1:
        return _by_exhaustion(index, size, lengths) or _BorderedIndex(index)
    is_plain = polynomial is not None and all(ranges.polynomial(extent) is not None for extent in used_extents.values())
    return (polynomial and is_plain and _clamped(polynomial, size, used_extents, ranges)) or _BorderedIndex(index)


def with_borders(state: State, extents: Mapping[Expr, Int], ranges: Ranges) -> State:
    """`extents` has the stage's coordinates and the reduction's taps. All the bordered reads must agree."""
    changed, kinds = dict[Expr, Expr](), set[Sequence[object]]()
    for read in (read for read in reads(state) if not read.protected and not read.base.view):
        sizes = read.base.sizes
        found = [_bordered(index, size, extents, ranges) for index, size in zip(read.indices, sizes, strict=True)]
        if any(axis.mode for axis in found):
            pitches = [product(sizes[number + 1 :]) for number in range(len(sizes))]
            view = [ViewAxis(n, pitch, a.begin, a.mode) for a, n, pitch in zip(found, sizes, pitches, strict=True)]
            tensor = read.base.viewed([n + (a.begin + a.end) for a, n in zip(found, sizes, strict=True)], view)
            changed[read] = tensor.at([expr.convert(axis.position) for axis in found])
            kinds.add(tuple(axis[1:] for axis in found))
    return substitute(state, changed) if len(kinds) == 1 else state
