"""How the tile loop opens the rows of its input, through any view or border, and what it prefetches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...analysis.reduction import WindowReduction
from ...ir.integers import Int, round_up
from ..kernel import CACHE_LINE
from ..vectors.lanes import Lanes, Row
from ..vectors.transfer import loaded_row

_PREFETCH_BYTES = 1024  # about what one core reads from memory while it waits for one line
_FARTHEST_PREFETCH_BYTES = 4096  # one page; a line that is fetched further ahead may leave L1 before it is read


class TileInput:
    def __init__(self, lanes: Lanes, reduction: WindowReduction) -> None:
        self._lanes, self._reduction, self.views = lanes, reduction, reduction.stored_view
        self._prefetches, self._is_interior = True, False

    @contextmanager
    def opening(self, prefetches: bool, is_interior: bool = False) -> Iterator[None]:
        """Applies to the rows that are opened inside it, through any passes that compute them as they are read.

        A row that `is_interior` is asked only for vectors that are wholly stored, and skips the test for a border.
        """
        before = self._prefetches, self._is_interior
        self._prefetches, self._is_interior = self._prefetches and prefetches, is_interior
        yield
        self._prefetches, self._is_interior = before

    def _prefetch_distance(self) -> int:
        """In elements. It is whole strides of an outer axis, so it lands on a row that is read."""
        size = self._reduction.element_bytes
        for axis, view in zip(self._reduction.axes[:-1], self.views[1:], strict=False):
            step = axis.stride * view.pitch
            if isinstance(step, int) and 0 < step * size <= _FARTHEST_PREFETCH_BYTES:
                return int(round_up(_PREFETCH_BYTES // size, step))
            if isinstance(step, int) and axis.slides and min(axis.kernel, axis.stride) > 1:
                return 0  # with several distant streams, our prefetches only get in the hardware's way
        return _PREFETCH_BYTES // size

    def row(self, coords: Sequence[Int]) -> Row:
        ahead = self._prefetch_distance() * self._prefetches
        return loaded_row(self._lanes, self._reduction, coords, ahead, self._is_interior)

    def prefetcher(self, firsts: Sequence[Sequence[Int]], length: int) -> Callable[[Int], None]:
        """Returns a function that prefetches `length` columns, at a distance from each of these first elements."""
        builder, views = self._lanes.builder, self.views
        if views[-1].is_gathered:
            return lambda distance: None
        offsets = (sum((at - v.begin) * v.pitch for at, v in zip(first, views, strict=True)) for first in firsts)
        starts = [builder.let("ahead", offset) for offset in offsets]

        def prefetch(distance: Int) -> None:
            for tensor, start in itertools.product(self._reduction.sources.values(), starts):
                for ahead in range(0, length * tensor.dtype.nbytes, CACHE_LINE):
                    builder.do("prefetch", tensor.pointer, (start + distance) * tensor.dtype.nbytes + ahead)

        return prefetch
