"""Recognises the window along one dimension of a tensor from the index that reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from ..ir.expressions import Expr
from ..ir.integers import Int
from ..ir.stage import Declined, require
from ..nodes import window_parts
from ..window import Adaptive, Axis, Sliding, Whole, sliding
from .polynomial import Atom, Polynomial
from .ranges import Interval, Ranges

_MOST_COMPARED_BINS = 1024  # bins that are written in an unfamiliar way are compared one by one


@dataclass(frozen=True)
class Dimension:
    axis: Axis
    position: Expr
    coord: Expr | None  # None if there is one output
    tap: Expr | None
    solved: Mapping[Expr, Polynomial]  # the tap (or, with none, the coordinate) in terms of the position
    inside: Interval  # the positions that the axis reads
    outside: list[Interval] = field(default_factory=list)  # positions beyond those that the definition also visits
    first: Int = 0  # the position of the definition's tap 0
    is_flipped: bool = False  # the coordinate runs against the axis's outputs
    is_carried: bool = False  # each output reads its own position

    @property
    def output(self) -> Int:
        return 0 if self.coord is None else self.axis.out - 1 - self.coord if self.is_flipped else self.coord


def unclipped(edge: Polynomial, kind: str, limit: Polynomial) -> Polynomial:
    """Returns `e` if the edge is `least(e, limit)` or `most(e, limit)`, and otherwise the edge itself."""
    for atom in edge.atoms():
        options = [part + edge - atom for part in atom.parts] if atom.kind == kind else []
        if limit in options and edge.split(atom)[0] == 1:
            return options[options[0] == limit]
    return edge


class _Recogniser:
    def __init__(self, ranges: Ranges, size: Int, found: Dimension, out: Int) -> None:
        self.ranges, self.size, self.found, self.out, self.coord = ranges, size, found, out, found.coord
        self.limit = ranges.size(size)

    def sliding(self, lowest: Polynomial, kernel: int | None, dilation: int) -> Dimension | None:
        """`lowest` is the position where an output's window starts."""
        ranges, coord = self.ranges, self.coord
        stride = 1 if coord is None else lowest.slope(coord)
        if not stride or kernel is None or kernel < 1:
            return None
        travel = (ranges.size(self.out) - 1) * abs(stride)
        start = lowest if coord is None else lowest.split(Atom.of(coord))[1] - (travel if stride < 0 else 0)
        extent = (kernel - 1) * dilation + 1
        begin, end = (self._pad(pad, extent) for pad in (start * -1, start + travel + extent - self.limit))
        axis = sliding(self.size, self.out, kernel, abs(stride), dilation, begin, end)
        axis = replace(axis, begin=(start * -1).as_int(), end=max(end, 0))
        return replace(self.found, axis=axis, is_flipped=stride < 0)

    def _pad(self, pad: Polynomial, extent: int) -> int:
        """The pad as a number. For a symbolic one, it only matters whether it is shorter than the window."""
        return extent - self.ranges.never_negative(pad * -1 + extent - 1) if pad.number is None else pad.number

    def padded(self, index: Polynomial, lowest: Polynomial, kernel: int | None, dilation: int) -> Dimension | None:
        found, proves = self.sliding(lowest, kernel, dilation), self.ranges.never_negative
        sides = [((None, Polynomial.of(-1)), index), ((self.limit, None), self.limit - 1 - index)]
        return found and replace(found, outside=[side for side, margin in sides if not proves(margin)])

    def clipped(self, index: Polynomial, first: Polynomial, taps: Polynomial) -> Dimension | None:
        """A sliding window whose loop stops at the input's edges."""
        start, stop = unclipped(first, "most", Polynomial()), unclipped(first + taps, "least", self.limit)
        return self.sliding(start, (stop - start).number, 1) if self.ranges.is_within(index, self.limit) else None

    def _agree(self, a: Polynomial, b: Polynomial) -> bool:
        def at(output: int, edge: Expr) -> Polynomial | None:
            return Ranges(solved={self.coord: Polynomial.of(output)}).polynomial(edge)

        if a == b or not (isinstance(self.out, int) and self.out <= _MOST_COMPARED_BINS):
            return a == b
        difference = (a - b).as_int()
        return all(at(output, difference) == 0 for output in range(self.out))

    def adaptive(self, first: Polynomial, taps: Polynomial) -> Dimension | None:
        """An adaptive bin, whose loop runs either over the bin itself or over the longest bin with a guard."""
        axis = Adaptive(self.size, self.out)
        axis = replace(axis, widening=axis.is_static and self.out > self.size)
        if self.coord is None:
            return None
        start, length = map(self.ranges.size, axis.reach(self.coord))
        if not self._agree(first, start):
            return None
        if self._agree(taps, length):
            return replace(self.found, axis=axis)
        if not axis.is_static or (taps.number or 0) < (axis.max_taps() or 0):
            return None
        return replace(self.found, axis=axis, inside=(first, first + length - 1), outside=[(first + length, None)])


def dimension_of(
    index: Polynomial, size: Int, position: Expr, shape: Mapping[Expr, Int], extents: Mapping[Expr, Int], ranges: Ranges
) -> Dimension:
    """`shape` gives the extent of each output coordinate, and `extents` that of each tap."""
    (tap, *other_taps), limit = [tap for tap in extents if tap in index.variables()] or [None], ranges.size(size)
    window = None if tap is None else window_parts(extents[tap])
    taps = ranges.polynomial(1 if tap is None else window[1] if window else extents[tap])
    if taps is None:
        raise Declined("the window's extent depends on the data")
    coord, *other_coords = (index.variables() | taps.variables()) - {tap} or [None]
    require(not other_taps and not other_coords and (coord is None or coord in shape), "an index mixes directions")
    out, unknown = 1 if coord is None else shape[coord], tap if tap is not None else coord
    step = 1 if unknown is None else index.slope(unknown)
    if not step:
        raise Declined("an index does not move by a constant step")
    rest = index if unknown is None else index.split(Atom.of(unknown))[1]
    solved = {} if unknown is None else {unknown: (Polynomial.of(Atom.of(position)) - rest) * Fraction(1, step)}
    first = index if tap is None else rest
    found = Dimension(Whole(size), position, coord, tap, solved, (Polynomial(), limit - 1), first=first.as_int())
    if window:
        is_own = taps == (0 if coord is None else ranges.size(coord)) and ranges.size(window[0].out) == ranges.size(out)
        require(is_own and rest == 0 and step == 1 and ranges.size(window[0].size) == limit, "a window is shifted")
        return replace(found, axis=window[0])
    if tap is None and rest == 0 and step == 1 and ranges.size(out) == limit:
        return replace(found, axis=Sliding(size, size), is_carried=True)
    lowest = first + (taps - 1) * min(step, 0)
    if coord is None and lowest == 0 and abs(step) == 1 and taps == limit:
        return found
    recogniser = _Recogniser(ranges, size, found, out)
    recognised = recogniser.padded(index, lowest, taps.number, abs(step))
    if recognised is None and step == 1:
        recognised = recogniser.clipped(index, first, taps) or recogniser.adaptive(first, taps)
    if recognised is None:
        raise Declined("the window neither slides with a fixed size nor is an adaptive bin")
    return recognised
