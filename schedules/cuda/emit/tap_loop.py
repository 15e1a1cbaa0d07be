"""The loop over a stencil's taps, for tiles whose windows are too large to unroll.

It takes one line of taps at a time, in unrolled *chunks*. The weights lie in shared memory, and the footprint is a word
of bits for each chunk.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hidet.ir import dtypes, expr

from ...algorithms.streaming import LONGEST_FLOAT32_CHAIN
from ...ir.builder import Builder, Condition, stored_type
from ...ir.expressions import Expr, State
from ...ir.integers import Int, ceil_div, least, product, replaced, round_up
from ...ir.monoid import Folding
from ...ir.stencil import Weighing
from ...shared.access import store_state
from ..kernel import shared_out
from .block_tile import BlockTile
from .runs import element_of, load_run, per_access, pointer_into

VECTOR = 4
_MOST_COPIES = 3  # of a chunk's code, for the patterns of a footprint
LONGEST_CHUNK = 32  # so that a footprint's bits for it fill a word


@dataclass(frozen=True, eq=False)
class TapLines:
    """A window with these `kernels` on a tile's axes, cut into lines `along` one of them."""

    kernels: Sequence[int]
    along: int
    chunk: int
    weighing: Weighing | None
    footprint: Any

    @property
    def length(self) -> int:
        return self.kernels[self.along]

    @property
    def count(self) -> int:
        return int(product(self.kernels)) // self.length

    @property
    def chunks(self) -> int:
        return self.count * int(ceil_div(self.length, self.chunk))

    @property
    def pitch(self) -> int:
        """From one line's weights to the next one's."""
        return int(round_up(self.length, VECTOR))

    @property
    def stored_weights(self) -> int:
        return self.count * self.pitch if self.weighing else 0


class Chunk(NamedTuple):
    first: list[Int]  # how far its first tap lies from the window's corner, on each of the tile's axes
    taps: dict[int, Condition]  # by their numbers in the chunk, with whether the footprint holds each
    weights: Callable[[int], State]


def vector_reader(builder: Builder, arrays: Sequence[Expr], offset: Int, last: int) -> Callable[[int], State]:
    """Gives the state at a distance of up to `last` from an aligned offset. Each vector is loaded when first needed."""
    starts = [pointer_into(builder, array, offset) for array in arrays]
    loaded = functools.cache(lambda start, first, length: load_run(builder, start, first, length, True))

    @functools.cache
    def state(at: int) -> State:
        found = []
        for start in starts:
            length = per_access(stored_type(start), VECTOR)
            while at // length * length + length > last + 1 and length > 1:  # the rest may be unwritten
                length //= 2
            run = loaded(start, at // length * length, length)
            found.append(element_of(builder, run, stored_type(start), at % length))
        return tuple(found)

    return state


class TapLoop:
    """It fills the `weights` arrays, one for each of the weighing's values. A barrier must follow."""

    def __init__(self, tile: BlockTile, lines: TapLines, weights: Sequence[Expr]) -> None:
        self._tile, self._builder, self._lines, self._weights = tile, tile.builder, lines, weights
        self._outer_kernels = replaced(lines.kernels, lines.along, 1)
        self._footprint = None
        if lines.footprint is not None:
            starts = range(0, lines.length, lines.chunk)
            parts = (line[at : at + lines.chunk] for line in lines.footprint.reshape(lines.count, -1) for at in starts)
            words = [sum(1 << tap for tap in np.flatnonzero(part).tolist()) for part in parts]
            self._words = np.reshape(words, (lines.count, -1))
            self._footprint = self._builder.table("footprint", words, dtypes.uint32)
        if lines.weighing:
            for job, values in self.each_weight():
                store_state(self._builder, weights, job, values[: len(weights)])

    def each_weight(self) -> Iterator[tuple[Int, State]]:
        """Yields a place in the weights' arrays and its values, inside a loop that the block shares out."""
        lines, tile, builder, stencil = self._lines, self._tile, self._builder, self._tile.access.reduction.stencil
        assert stencil and lines.weighing
        with shared_out(builder, tile.thread, tile.threads, lines.stored_weights) as job:
            line, tap = builder.split("at", job, [lines.count, lines.pitch])
            numbers = builder.split("number", line, self._outer_kernels)
            numbers = replaced(numbers, lines.along, least(tap, lines.length - 1))
            numbered = dict(zip(stencil.numbers, numbers[1:], strict=True))
            yield job, tile.access.weights(lines.weighing, numbered, 0, [0] * len(numbered))

    def _chunks(self, line: Int, corner: Sequence[Int], first: Int, length: int, is_last: bool) -> Iterator[Chunk]:
        """Yields inside a branch for each pattern of the footprint's bits, or for any but 0 if there are many."""
        lines, builder = self._lines, self._builder
        cases: list[tuple[Condition, dict[int, Condition]]] = [(True, dict.fromkeys(range(length), True))]
        if self._footprint is not None:
            word = line * (lines.chunks // lines.count) + first // lines.chunk
            bits = builder.var("bits", dtypes.uint32, self._footprint[word])
            words = self._words[:, -1] if is_last else self._words[:, : lines.length // lines.chunk]
            patterns = {
                int(pattern): [n for n in range(length) if pattern >> n & 1] for pattern in np.unique(words) if pattern
            }
            if sum(map(len, patterns.values())) <= _MOST_COPIES * length:
                cases = [(bits == pattern, dict.fromkeys(taps, True)) for pattern, taps in patterns.items()]
            else:
                cases = [(bits != 0, {tap: (bits >> tap) & 1 != 0 for tap in range(length)})]
        start = replaced(corner, lines.along, first * self._tile.axes[lines.along].dilation)
        for applies, taps in cases:
            with builder.when(applies):
                offset, last = line * lines.pitch + first, round_up(length, VECTOR) - 1
                yield Chunk(start, taps, vector_reader(builder, self._weights, offset, last))

    def totals(
        self, folding: Folding, outputs: int, add: Callable[[list[State], Chunk], None], is_blocked: bool
    ) -> list[State]:
        """`add` adds a chunk's taps to each output's total. Summing them in blocks bounds the rounding error."""
        lines, builder = self._lines, self._builder
        partials = totals = [folding.accumulator() for _ in range(outputs)]
        if is_blocked:
            partials = [folding.accumulator() for _ in totals]
            steps = builder.var("steps", dtypes.int32, expr.convert(0))

        def flush() -> None:
            for total, partial in zip(totals, partials, strict=True):
                folding.update(total, partial)
                builder.assign_state(partial, folding.identity())

        chunks, rest = divmod(lines.length, lines.chunk)
        with builder.loop("line", lines.count, unroll=1) as line:
            numbers = iter(builder.split("number", line, [n for n in self._outer_kernels if n > 1] or [1]))
            pairs = zip(self._outer_kernels, self._tile.axes, strict=True)
            corner = [builder.let("tap", next(numbers) * axis.dilation) if n > 1 else 0 for n, axis in pairs]
            with builder.loop("chunk", chunks, unroll=1) as chunk:
                for taps in self._chunks(line, corner, chunk * lines.chunk, lines.chunk, is_last=False):
                    add(partials, taps)
                if is_blocked:
                    builder.assign(steps, steps + 1)
                    with builder.when(steps == max(LONGEST_FLOAT32_CHAIN // (lines.chunk + rest), 1)):
                        builder.assign(steps, expr.convert(0))
                        flush()
            if rest:
                for taps in self._chunks(line, corner, chunks * lines.chunk, rest, is_last=True):
                    add(partials, taps)
        if is_blocked:
            flush()
        return totals
