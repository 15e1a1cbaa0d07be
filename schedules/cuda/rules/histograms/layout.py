"""The tiles that the histogram rule offers, and what each costs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....algorithms.selecting import is_always_usual
from ....analysis.reduction import WindowReduction
from ....ir.integers import ceil_div, power_of_two_from, product, replaced, round_up
from ....ir.selection import Selection
from ....window import Axis
from ...cost import SECTOR_BYTES, WARP, Block, GpuModel
from ...emit.block_tile import grown, spans_of, tile_axes, tile_estimate, useful_outputs
from ...kernel import Estimate

BINS = 256
MEMBERS_AT_ONCE = 8  # one load of places
MOST_TAPS = 2**16 - 1  # a counter has at most 16 bits
_THREADS = (32, 64, 128, 256, 512)
_ITEMS = (16, 32)  # that each thread sorts; each takes two registers
_SMALLEST_SORT, _LARGEST_SORT = 1 << 10, 1 << 14  # two places are added in the halves of a word
_RUNS = (8, 16, 32, 64, 128)
_DIGIT_WORDS = 128  # of each warp, in `radix_sort`
# Instructions, as counted in the machine code.
_COUNTING, _SORTING_A_BYTE, _LOADING, _FINDING_A_BIN, _TESTING_MEMBERS, _WRITING = 10, 44, 20, 110, 36, 24
_SCANNING_A_BIN, _HALF_RATE = 3, 0.4
_USUAL_ROUNDS = 2  # there is one for each 256 keys that repeat


@dataclass(frozen=True, eq=False)
class SlidingWindow:
    """A selection, with the tile's axis that it slides `along`."""

    reduction: WindowReduction
    selection: Selection
    along: int

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return tile_axes(self.reduction)

    @functools.cached_property
    def mask(self) -> Any:
        """The footprint, spread over the positions that the window spans."""
        mask = np.zeros([axis.extent for axis in self.axes], bool)
        mask[tuple(slice(None, None, axis.dilation) for axis in self.axes)] = self.reduction.footprint()
        return mask

    @functools.cached_property
    def chords(self) -> list[tuple[list[int], int]]:
        """The first position and the length of each run of taps in the direction of sliding."""
        edges = np.argwhere(np.diff(np.moveaxis(self.mask, self.along, -1), prepend=False, append=False)).tolist()
        return [
            ([*first[: self.along], first[-1], *first[self.along : -1]], last[-1] - first[-1])
            for first, last in zip(edges[::2], edges[1::2], strict=True)
        ]

    @functools.cached_property
    def changes(self) -> int:
        """How many taps enter in each step."""
        return sum(min(length, self.axes[self.along].stride) for _, length in self.chords)

    @functools.cached_property
    def taps(self) -> int:
        return int(self.mask.sum())

    @property
    def is_sorted(self) -> bool:
        return bool(self.selection.types[1].nbytes > 1)

    @property
    def is_mode(self) -> bool:
        return not self.selection.ranks

    @property
    def has_presences(self) -> bool:
        return bool(self.selection.nan_presence) or not is_always_usual(self.reduction)

    @property
    def counter_bits(self) -> int:
        """A bin of sorted keys has few members, so its count is small."""
        return 8 if self.taps < 256 or (self.is_sorted and not self.is_mode) else 16


@dataclass(frozen=True, eq=False)
class HistogramLayout:
    window: SlidingWindow
    spans: tuple[int, ...]
    threads: int

    @functools.cached_property
    def extents(self) -> list[int]:
        pairs = zip(self.window.axes, self.spans, strict=True)
        found = [(span - axis.extent) // axis.stride + 1 for axis, span in pairs]
        return [min(n, a.out) if isinstance(a.out, int) else n for n, a in zip(found, self.window.axes, strict=True)]

    @functools.cached_property
    def size(self) -> int:
        return int(product(self.spans))

    @property
    def lines(self) -> int:
        return int(product(self.extents)) // self.extents[self.window.along]

    @functools.cached_property
    def run(self) -> int:
        """A thread's outputs. Where threads follow each other along a line, an odd run spreads them over banks."""
        run = ceil_div(self.extents[self.window.along], max(self.threads // self.lines, 1))
        return int(run | (self.lines < WARP))

    @property
    def jobs(self) -> list[int]:
        return replaced(self.extents, self.window.along, ceil_div(self.extents[self.window.along], self.run))

    @property
    def bins(self) -> int:
        return min(BINS, self.size // MEMBERS_AT_ONCE) if self.window.is_sorted and not self.window.is_mode else BINS

    @property
    def scratch_words(self) -> int:
        """The counters take the place of the sort's arrays."""
        sorting = self.window.is_sorted * (self.size * 3 // 2 + self.threads // WARP * _DIGIT_WORDS)
        return max(self.bins * self.window.counter_bits // 32 * self.threads, sorting)

    @property
    def shared_bytes(self) -> int:
        window = self.window
        each = 1 + window.is_mode + window.has_presences + window.is_sorted * (2 + 5 * window.is_mode)
        footprint = self.size // 8 * (window.is_sorted and not window.mask.all())
        return 4 * self.scratch_words + int(round_up(self.size, 16)) * each + footprint + 64

    def estimate(self) -> Estimate:
        window, outputs = self.window, useful_outputs(self.window.axes, self.extents)
        items, key_bytes = self.size / self.threads, window.selection.types[1].nbytes
        counted = window.taps + (self.run - 1) * 2 * window.changes
        if window.is_mode:
            rounds = _USUAL_ROUNDS if window.is_sorted else 1
            sliding: float = rounds * (counted * (_COUNTING + 2) + self.run * BINS * _SCANNING_A_BIN)
            transactions = rounds * (counted * 2 + self.run * BINS * window.counter_bits / 32)
        else:
            loads = window.is_sorted * (self.size / self.bins / MEMBERS_AT_ONCE * 0.8 + 1)
            testing = loads * _TESTING_MEMBERS * (1 if window.mask.all() else 1.7)
            sliding = counted * _COUNTING + self.run * len(window.selection.ranks) * (_FINDING_A_BIN + testing)
            transactions = counted * 2 + self.run * len(window.selection.ranks) * (6 + loads * 8)
        sorting = window.is_sorted * key_bytes
        instructions = (
            sliding + items * (_LOADING + sorting * _SORTING_A_BYTE) + self.run * _WRITING + self.bins / 2 + 100
        )
        # An access by a warp whose lanes lie a run apart, or in different lines of memory, takes a cycle for each.
        scattered = WARP / min(self.jobs[-1] if window.along < len(self.jobs) - 1 else 1, WARP)
        gathered = WARP / min(self.spans[-1], WARP) * (1 + window.selection.types[1].nbytes // 8)
        transactions += items * (2 + gathered + sorting * 16) + self.run * scattered * (1 + window.is_sorted)
        line = self.spans[-1] * window.reduction.element_bytes
        moved = (self.size + outputs) * window.reduction.element_bytes * (1 + SECTOR_BYTES / line)
        warps, registers = self.threads // WARP, 2 * items + 52 if window.is_sorted else 40 + min(window.changes, 32)
        counts = instructions * warps, transactions * warps, moved, items / 8, _HALF_RATE * instructions * warps
        return tile_estimate(window.reduction, outputs, Block(self.threads, registers, self.shared_bytes, *counts))


def _sorted_spans(window: SlidingWindow, size: int, threads: int) -> Iterator[list[int]]:
    """Powers of two, so that a place is a field of bits for each axis."""

    def merit(per_sector: int, spans: list[int]) -> float:
        layout = HistogramLayout(window, tuple(spans), threads)
        fits = product(spans) <= size and layout.lines <= threads
        return float(fits * useful_outputs(window.axes, layout.extents) * min(spans[-1], per_sector) ** 1.5)

    # A tile of one column has the smallest halo, but one of several uses more of each sector that it reads.
    for per_sector in (1, SECTOR_BYTES // window.reduction.element_bytes)[: 1 + window.axes[-1].is_identity]:
        merit_of = functools.partial(merit, per_sector)
        spans = grown([power_of_two_from(axis.extent) for axis in window.axes], merit_of, doubles=True)
        if merit_of(spans):  # a small array may not fill the tile
            yield replaced(spans, window.along, spans[window.along] * size // product(spans))


def _byte_spans(window: SlidingWindow, run: int, threads: int) -> Iterator[list[int]]:
    def extents_of(jobs: list[int]) -> list[int]:
        return replaced(jobs, window.along, jobs[window.along] * run)

    def merit(jobs: list[int]) -> float:
        outputs, spans = useful_outputs(window.axes, extents_of(jobs)), spans_of(window.axes, extents_of(jobs))
        # Threads along the last axis share their words of bins, and coalesce their stores.
        is_across = min(jobs[-1] * (jobs[-2] if window.along < len(jobs) - 2 else 1), WARP) ** 0.5
        return float((product(jobs) <= threads) * outputs * is_across * (outputs / product(spans)) ** 0.25)

    yield spans_of(window.axes, extents_of(grown([1] * len(window.axes), merit)))


def layouts_of(window: SlidingWindow, card: GpuModel) -> Iterator[HistogramLayout]:
    for threads, count in itertools.product(_THREADS, _ITEMS if window.is_sorted else _RUNS):
        if window.is_sorted and not _SMALLEST_SORT <= threads * count <= _LARGEST_SORT:
            continue
        for spans in (
            _sorted_spans(window, threads * count, threads) if window.is_sorted else _byte_spans(window, count, threads)
        ):
            layout = HistogramLayout(window, tuple(spans), threads)
            if layout.shared_bytes <= card.block_shared_bytes:
                yield layout
