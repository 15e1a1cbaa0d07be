"""Decides which grids are stored, so that each window is computed once and by the rule that suits it best.

Whether a stored grid then takes a whole workspace, or only a tile's worth, is decided later, in `grouping`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hidet.ir import expr
from hidet.ir.compute import GridCompute

from ..ir.builder import carrier
from ..ir.expressions import Expr, called, reads, walk
from ..ir.integers import Int, is_exactly
from ..ir.monoid import Monoid
from ..nodes import Bordered, KeptGrid, as_int, folds, window_parts
from .ranges import Ranges

_SHARED_KERNEL = 3  # windows up to this long share their loads; longer ones each need all the registers
_WORD_BYTES = 4


def sizes_of(shape: Sequence[Expr]) -> tuple[Int, ...]:
    return tuple(map(as_int, Ranges().normalised(shape)))


def is_pointwise(ranges: Ranges, indices: Sequence[Expr], sizes: Sequence[Int]) -> bool:
    """Whether each element is read by one output: its indices are the coordinates, in any order."""
    found = [ranges.polynomial(index) for index, size in zip(indices, sizes, strict=True) if not is_exactly(size, 1)]
    limits = [ranges.size(size) - 1 for size in sizes if not is_exactly(size, 1)]
    coords = {ranges.size(coord): last for coord, (_, last) in ranges.intervals.items() if last != 0}
    return len(found) == len(coords) and dict(zip(found, limits, strict=True)) == coords


def sharing_key(fold: Expr, is_vectorised: bool) -> object:
    """Equal for reductions that are better computed side by side, in one loop over their taps."""
    if type(fold.reduce_operation) is not Monoid or any(called(n) == "tap_number" for n in walk([fold.value])):
        return fold
    key: list[object] = []
    for extent in fold.shape:
        if parts := window_parts(extent):
            if is_vectorised and parts[0].kernel > max(_SHARED_KERNEL, parts[0].stride):
                return fold
            key += [type(parts[0]), *(Ranges().polynomial(field) for field in vars(parts[0]).values())]
        else:
            key.append(Ranges().polynomial(extent))
    borders = {(axis.mode, axis.begin) for read in reads([fold.value]) for axis in getattr(read.base, "view", ())}
    return *key, frozenset((mode, Ranges().polynomial(begin)) for mode, begin in borders if mode)


class _Read(NamedTuple):
    grid: Expr
    is_pointwise: bool
    is_in_fold: bool


def _bytes(node: Expr) -> int:
    return int(carrier(node.value.target_type if isinstance(node, GridCompute) else node.type.dtype).nbytes)


class Materialising:
    """`kept` grids are never inlined. With `is_vectorised`, work on narrow and on wide lanes is kept apart."""

    def __init__(self, outputs: Sequence[Expr], is_vectorised: bool) -> None:
        self._is_vectorised, self.kept = is_vectorised, set[Expr]()
        self._shared: set[Expr] = set()  # kept, but computed again by a neighbour, whose stage then merges with its own
        self._reads, self._depth = functools.cache(self._find_reads), functools.cache(self._find_depth)
        self._windows = functools.cache(self._find_windows)
        roots = dict.fromkeys(outputs)  # the grids that a stage will store
        for grid in self._grids(outputs):
            for read in self._reads(grid):
                if (self._windows(read.grid) and not self._joins(grid, read)) or self._narrows(read):
                    roots[read.grid] = None
        self._stored = set(roots)
        for cluster in self._clusters(list(roots)):
            self._separate(cluster)

    def is_inlined(self, grid: Expr, reader: Expr, is_read_once: bool) -> bool:
        """Whether the stage of `reader` may compute the grid itself."""
        if (grid in self.kept and grid not in self._shared) or isinstance(grid, KeptGrid):
            return False
        if self._windows(grid):
            return is_read_once and self._depth(grid) == self._depth(reader)
        return grid not in self._stored or not self._depth(grid)

    def _grids(self, outputs: Sequence[Expr]) -> list[Expr]:
        found, waiting = dict[Expr, None](), list(outputs)
        while waiting:
            if (grid := waiting.pop()) not in found:
                found[grid] = None
                waiting += [read.grid for read in self._reads(grid)]
        return list(found)

    def _find_reads(self, grid: Expr) -> list[_Read]:
        ranges, in_folds, found = (
            Ranges().counting(grid.axes, sizes_of(grid._shape)),
            set(walk(folds([grid.value]))),
            [],
        )
        for read in reads([grid.value]):
            base = read.base.inner if isinstance(read.base, Bordered) else read.base
            if isinstance(base, GridCompute):
                is_own = read not in in_folds and is_pointwise(ranges, read.indices, sizes_of(base._shape))
                found.append(_Read(base, is_own, read in in_folds))
        return found

    def _find_depth(self, grid: Expr) -> int:
        """The most reductions that lie, one after another, on a path to it."""
        depths = [self._depth(read.grid) + read.is_in_fold for read in self._reads(grid)]
        return max([*depths, int(bool(folds([grid.value])))])

    def _joins(self, grid: Expr, read: _Read) -> bool:
        return read.is_pointwise and self._depth(read.grid) == self._depth(grid)

    def _find_windows(self, grid: Expr) -> tuple[Expr, ...]:
        """The grids with reductions that computing it in one stage would inline."""
        inner = (window for read in self._reads(grid) if self._joins(grid, read) for window in self._windows(read.grid))
        return tuple(dict.fromkeys([*inner, *[grid] * bool(folds([grid.value]))]))

    def _widest(self, grid: Expr) -> int:
        """The widest lanes of the elementwise work that leads to it."""
        if folds([grid.value]):
            return _bytes(grid)
        casts = [int(carrier(n.target_type).nbytes) for n in walk([grid.value]) if isinstance(n, expr.Cast)]
        inner = (read.base for read in reads([grid.value]))
        return max([*casts, *(self._widest(n) if isinstance(n, GridCompute) else _bytes(n) for n in inner)])

    def _narrows(self, read: _Read) -> bool:
        is_narrow = self._is_vectorised and read.is_in_fold and _bytes(read.grid) < _WORD_BYTES
        if is_narrow and self._widest(read.grid) > 2 * _bytes(read.grid):
            self.kept.add(read.grid)
        return read.grid in self.kept

    def _clusters(self, roots: Sequence[Expr]) -> Iterator[list[Expr]]:
        """The sets of roots that share windows."""
        left = [root for root in roots if self._windows(root)]
        while left:
            cluster = [left.pop(0)]
            for root in cluster:
                joined = [other for other in left if set(self._windows(root)) & set(self._windows(other))]
                cluster += joined
                left = [other for other in left if other not in set(joined)]
            yield cluster

    def _separate(self, roots: Sequence[Expr]) -> None:
        """Windows that cannot share a loop are stored. A lone root still computes the last of them itself."""
        windows = list(dict.fromkeys(window for root in roots for window in self._windows(root)))
        if (
            len(windows) > 1
            and len({sharing_key(fold, self._is_vectorised) for w in windows for fold in folds([w.value])}) > 1
        ):
            self.kept.update(windows[: -1 if len(roots) == 1 else None])
            self.kept.update(roots)
            self._shared.update(root for root in roots if root not in set(windows))
        widest = max(map(self._widest, roots))
        for window in windows if self._is_vectorised else ():
            if _bytes(window) < _WORD_BYTES and widest > 2 * _bytes(window):
                self.kept.update([window, *roots])
