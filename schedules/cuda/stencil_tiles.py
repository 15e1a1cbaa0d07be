"""The rule for stencils with more taps than can be unrolled.

A tile and its weights lie in shared memory, and the loop over the taps stays a loop. Each thread computes a run of
outputs along the last pooled axis, so that one load serves many multiplications.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from hidet.ir import dtypes, expr

from ..analysis.reduction import Feature
from ..analysis.windows import only_reduction
from ..ir.builder import all_of, negated, stored_type
from ..ir.expressions import Expr, State
from ..ir.integers import Int, ceil_div, least, product, replaced, round_up
from ..ir.stage import Stage, require
from ..shared.access import store_state
from ..shared.streaming import LONGEST_FLOAT32_CHAIN
from .block_tile import BlockTile, grown, spans_of, tile_axes, tile_estimate, useful_outputs
from .cost import SECTOR_BYTES, WARP, Block, GpuModel
from .kernel import IS_ALIGNED, PLAIN_ORDER, Candidate, Estimate, LaunchSequence, Offer, shared_out
from .repairs import Attempts, Repairs
from .runs import element_of, load_run, per_access, pointer_into, store_run
from .traits import traits_of, words_of

_VECTOR = 4
_RUNS = (4, 12, 20)  # odd numbers of vectors, so that neighbouring threads' loads fall in different banks
_THREADS = (32, 64, 128, 256)
_LONGEST_CHUNK = 32  # taps that are unrolled; a footprint's bits for them fill a word
_MOST_EMITTED = 900
_MOST_HELD_WORDS = 80
_FEWEST_TAPS = 9
_LOAD_INSTRUCTIONS = 6


def _longest_run(repairs: Repairs) -> int:
    words = words_of(repairs.plain.monoid.types)
    return max(run for run in _RUNS if run == _VECTOR or 2 * run * words <= _MOST_HELD_WORDS)


@dataclass(frozen=True, eq=False)
class _Layout:
    """`counts` are the threads along each of the tile's axes, and each has a `run` of outputs `along` one."""

    repairs: Repairs
    along: int
    run: int
    counts: tuple[int, ...]
    threads: int

    @functools.cached_property
    def extents(self) -> list[int]:
        return replaced(self.counts, self.along, self.counts[self.along] * self.run)

    @functools.cached_property
    def spans(self) -> list[int]:
        return spans_of(tile_axes(self.repairs.plain), self.extents)

    @functools.cached_property
    def pitches(self) -> list[int]:
        """The axis `along` is innermost in shared memory, and a line is an odd number of vectors."""
        lines = replaced(self.spans, self.along, 1)
        length = (ceil_div(self.spans[self.along], _VECTOR) | 1) * _VECTOR
        return [1 if n == self.along else length * product(lines[n + 1 :]) for n in range(len(lines))]

    @property
    def length(self) -> int:
        return self.spans[0] * self.pitches[0]

    @functools.cached_property
    def kernels(self) -> list[int]:
        return [axis.kernel for axis in tile_axes(self.repairs.plain)]

    @property
    def rows(self) -> int:
        """How many lines of taps a window has."""
        return int(product(self.kernels)) // self.kernels[self.along]

    @property
    def weights_length(self) -> int:
        return self.rows * int(round_up(self.kernels[self.along], _VECTOR))

    @property
    def shared_bytes(self) -> int:
        plain = self.repairs.plain
        assert plain.stencil
        weights = sum(variable.type.nbytes for weighing in plain.stencil.weighings for variable in weighing.weights)
        return int(self.length * sum(dtype.nbytes for dtype in plain.element_types) + self.weights_length * weights)

    @property
    def chunk(self) -> int:
        """It does not depend on the layout, since the blocks of taps are whole chunks."""
        unrolled = _MOST_EMITTED // (_longest_run(self.repairs) * traits_of(self.repairs.plain).tap_instructions())
        return min(max(unrolled // _VECTOR, 1) * _VECTOR, _LONGEST_CHUNK, self.kernels[self.along])

    def estimate(self, card: GpuModel) -> Estimate:
        plain, axes = self.repairs.plain, tile_axes(self.repairs.plain)
        entering, _, finishing = traits_of(plain).instructions
        taps, steps = product(self.kernels), self.rows * ceil_div(self.kernels[self.along], self.chunk)
        words, slots = words_of(plain.element_types), card.float64_slots if dtypes.float64 in plain.monoid.types else 1
        read = (self.run * axes[self.along].stride + self.chunk * axes[self.along].dilation) * words
        loaded, outputs = product(self.spans) / self.threads, useful_outputs(axes, self.extents)
        instructions = taps * self.run * traits_of(plain).tap_instructions() * slots + steps * (
            (read + self.chunk) / _VECTOR + 8
        )
        instructions += loaded * (_LOAD_INSTRUCTIONS + entering + words) + self.run * (finishing + 4) + 80
        transactions = steps * (read + self.chunk / _VECTOR) + loaded * (1 + words) + self.run * 4
        line = self.spans[-1] * plain.element_bytes
        moved = (product(self.spans) + outputs) * plain.element_bytes * (1 + SECTOR_BYTES / line)
        warps, registers = (
            self.threads // WARP,
            40 + self.run * ((1 + _is_blocked(self.repairs)) * words_of(plain.monoid.types) + words),
        )
        block = Block(
            self.threads, registers, self.shared_bytes, instructions * warps, transactions * warps, moved, loaded / 8
        )
        return tile_estimate(plain, outputs, block)


class _StencilTile:
    def __init__(self, layout: _Layout, card: GpuModel, kernel: LaunchSequence) -> None:
        plain = layout.repairs.plain
        assert plain.stencil
        self._layout, self._stencil = layout, plain.stencil
        self._tile = tile = BlockTile(kernel, plain, layout.extents, layout.spans, layout.estimate(card).block, card)
        self._builder, self._attempts = builder, _ = tile.builder, Attempts(tile.builder, layout.repairs)
        self._weighing = next(iter(plain.stencil.weighings), None)
        self._arrays = [builder.array("tile", dtype, layout.length, shared=True) for dtype in plain.element_types]
        variables = self._weighing.weights if self._weighing else ()
        self._weights = [builder.array("weights", v.type, layout.weights_length, shared=True) for v in variables]
        counts = tile.coordinates(tile.thread, layout.counts)
        self._local = replaced(counts, layout.along, builder.let("at", counts[layout.along] * layout.run))
        self._outer_kernels = replaced(layout.kernels, layout.along, 1)

    def _store_weights(self) -> None:
        layout, tile, builder = self._layout, self._tile, self._builder
        if self._weighing:
            with shared_out(builder, tile.thread, layout.threads, layout.weights_length) as job:
                row, tap = builder.split("at", job, [layout.rows, layout.weights_length // layout.rows])
                numbers = builder.split("number", row, self._outer_kernels)
                numbers = replaced(numbers, layout.along, least(tap, layout.kernels[layout.along] - 1))
                numbered = dict(zip(self._stencil.numbers, numbers[1:], strict=True))
                store_state(
                    builder, self._weights, job, tile.access.weights(self._weighing, numbered, 0, [0] * len(numbered))
                )

    def _store_elements(self) -> None:
        layout, builder = self._layout, self._builder

        def stage(read: Callable[..., Iterator[State]]) -> None:
            with self._tile.sweep(layout.spans) as places:
                states = [builder.copy_state("x", state) for state in read(places)]
                for access in self._attempts.each_retry():
                    for state, element in zip(states, read(places, access), strict=True):
                        builder.assign_state(state, element)
                for local, state in zip(places, states, strict=True):
                    store_state(builder, self._arrays, self._offset(local), state)

        self._tile.both_ways(stage)

    def _offset(self, local: Sequence[Int]) -> Int:
        return sum(at * pitch for at, pitch in zip(local, self._layout.pitches, strict=True))

    def _reader(self, arrays: Sequence[Expr], offset: Int, wanted: Sequence[int]) -> Callable[[int], State]:
        """Gives the states at the `wanted` distances, and loads each vector when it is first needed."""
        builder = self._builder
        starts = [pointer_into(builder, array, offset) for array in arrays]
        loaded = functools.cache(lambda start, first, length: load_run(builder, start, first, length, True))

        @functools.cache
        def state(at: int) -> State:
            found = []
            for start in starts:
                length = per_access(stored_type(start), _VECTOR)
                while at // length * length + length > max(wanted) + 1 and length > 1:  # the rest may be unwritten
                    length //= 2
                run = loaded(start, at // length * length, length)
                found.append(element_of(builder, run, stored_type(start), at % length))
            return tuple(found)

        return state

    def _add_chunk(self, totals: Sequence[State], row: Int, line: Int, first: Int, count: int) -> None:
        """Adds `count` taps of a row, from the one at `first`."""
        layout, builder, access, axis = (
            self._layout,
            self._builder,
            self._tile.access,
            self._tile.axes[self._layout.along],
        )
        places = [[n * axis.stride + tap * axis.dilation for n in range(layout.run)] for tap in range(count)]
        values = self._reader(self._arrays, line + first * axis.dilation, [*itertools.chain(*places)])
        weights = self._reader(
            self._weights, row * (layout.weights_length // layout.rows) + first, range(round_up(count, _VECTOR))
        )
        bits = None
        if self._stencil.footprint is not None:
            chunks = ceil_div(axis.kernel, layout.chunk)
            bits = builder.var("bits", dtypes.uint32, self._footprint[row * chunks + first // layout.chunk])
        for tap, own in enumerate(places):
            states, weight = [*map(values, own)], weights(tap)
            with builder.when(bits is None or (bits >> tap) & 1 != 0):
                for total, state in zip(totals, states, strict=True):
                    if self._weighing:
                        access.assign(total, self._weighing.accumulated(access, total, state, weight))
                    else:
                        access.update(total, state)

    def _totals(self) -> list[State]:
        layout, builder, access, axes = self._layout, self._builder, self._tile.access, self._tile.axes
        if self._stencil.footprint is not None:
            lines = self._stencil.footprint.reshape(layout.rows, -1)
            parts = (
                line[first : first + layout.chunk] for line in lines for first in range(0, len(line), layout.chunk)
            )
            words = [sum(1 << tap for tap in np.flatnonzero(part).tolist()) for part in parts]
            self._footprint = builder.table("footprint", words, dtypes.uint32)
        partials = totals = [access.accumulator() for _ in range(layout.run)]
        if is_blocked := _is_blocked(layout.repairs):
            partials, steps = (
                [access.accumulator() for _ in totals],
                builder.var("steps", dtypes.int32, expr.convert(0)),
            )

        def flush() -> None:
            for total, partial in zip(totals, partials, strict=True):
                access.update(total, partial)
                builder.assign_state(partial, access.identity())

        corner = builder.let(
            "corner", self._offset([at * axis.stride for at, axis in zip(self._local, axes, strict=True)])
        )
        chunks, rest = divmod(layout.kernels[layout.along], layout.chunk)
        with builder.loop("row", layout.rows, unroll=1) as row:
            found = iter(builder.split("number", row, [n for n in self._outer_kernels if n > 1] or [1]))
            taps = [
                next(found) * axis.dilation if n > 1 else 0 for n, axis in zip(self._outer_kernels, axes, strict=True)
            ]
            line = builder.let("line", corner + self._offset(taps))
            with builder.loop("chunk", chunks, unroll=1) as chunk:
                self._add_chunk(partials, row, line, chunk * layout.chunk, layout.chunk)
                if is_blocked:
                    builder.assign(steps, steps + 1)
                    with builder.when(steps == max(LONGEST_FLOAT32_CHAIN // (layout.chunk + rest), 1)):
                        builder.assign(steps, expr.convert(0))
                        flush()
            if rest:
                self._add_chunk(partials, row, line, chunks * layout.chunk, rest)
        if is_blocked:
            flush()
        return totals

    def _write(self, totals: Sequence[State]) -> None:
        layout, builder, tile, plain = self._layout, self._builder, self._tile, self._layout.repairs.plain
        outputs = [
            tile.output(replaced(self._local, layout.along, self._local[layout.along] + n)) for n in range(layout.run)
        ]
        (plane, *first), is_worker = outputs[0][0], tile.thread < product(layout.counts)
        self._attempts.watch(
            plane, [(own[0][1:], total) for own, total in zip(outputs, totals, strict=True)], outputs[0][1]
        )
        is_whole = all_of(
            layout.along == len(tile.axes) - 1 and traits_of(plain).stores_densely,
            plain.outs[-1] % _VECTOR == 0,
            IS_ALIGNED,
            self._attempts.number == 0,
        )
        with builder.when(all_of(is_worker, is_whole)):
            results = [
                tile.access.results(plane, own[0][1:], total, True) for own, total in zip(outputs, totals, strict=True)
            ]
            for part, (output, offset) in enumerate(
                zip(tile.access.outputs, tile.access.output_offsets(plane, first), strict=True)
            ):
                start, length = pointer_into(builder, output, offset), per_access(stored_type(output), _VECTOR)
                for at in range(0, layout.run, length):
                    values = [result[part] for result in results[at : at + length]]
                    store_run(builder, start, at, values, wanted=outputs[at][1])
        with builder.when(all_of(is_worker, negated(is_whole))):
            for ((plane, *coords), is_real), total in zip(outputs, totals, strict=True):
                with builder.when(is_real):
                    self._attempts.write(plane, coords, total)

    def run(self) -> None:
        self._store_weights()
        with self._attempts.loop():
            self._store_elements()
            self._builder.do("barrier")
            self._write(self._totals())


def _is_blocked(repairs: Repairs) -> bool:
    """Whether the taps are summed a block at a time, which bounds the rounding error."""
    monoid, taps = repairs.plain.monoid, repairs.plain.footprint().sum()
    return dtypes.float32 in monoid.types and not monoid.idempotent and taps > LONGEST_FLOAT32_CHAIN


def _layouts(repairs: Repairs, along: int, card: GpuModel) -> Iterator[_Layout]:
    axes = tile_axes(repairs.plain)
    for run, threads in itertools.product(_RUNS, _THREADS):

        def merit(counts: list[int], run: int = run, threads: int = threads) -> float:
            layout = _Layout(repairs, along, run, tuple(counts), threads)
            if product(counts) > threads or layout.shared_bytes > card.block_shared_bytes:
                return 0
            # Each element is loaded once and used by many taps, so a halo matters far less than an idle thread.
            loaded = product(layout.spans) * (1 + SECTOR_BYTES / repairs.plain.element_bytes / layout.spans[-1])
            return float(useful_outputs(axes, layout.extents) * (useful_outputs(axes, layout.extents) / loaded) ** 0.25)

        counts = grown([1] * len(axes), merit, doubles=True)
        if merit(counts) and run <= _longest_run(repairs):
            yield _Layout(repairs, along, run, tuple(counts), threads)


def stencil_tiles(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.STENCIL)
    stencil = reduction.stencil
    require(stencil and all(axis.is_regular for axis in reduction.axes), "the window is not a sliding stencil")
    assert stencil
    pooled = [number for number, axis in enumerate(reduction.axes, 1) if axis.kernel > 1]
    require(product(axis.kernel for axis in reduction.axes) >= _FEWEST_TAPS, "the window is small")
    require(not stencil.is_separable or len(pooled) == 1, "separable weights are cheaper one axis at a time")
    places = [reduction.plane, *reduction.taps]
    require(not any(w.depends_on(at) for w in stencil.weighings for at in places), "the weights differ between outputs")
    repairs = Repairs.of(reduction)
    layouts = list(_layouts(repairs, pooled[-1], card))
    require(layouts, "no tile fits in shared memory")
    order = PLAIN_ORDER if stencil.weighings or repairs.plain.monoid.is_exact else "tap by tap"
    candidates = [
        Candidate(
            f"tile {tuple(own.extents)}, {own.run} outputs a thread, {own.threads} threads",
            functools.partial(_build, own, card),
            own.estimate(card),
        )
        for own in layouts
    ]
    return Offer("in blocks of taps" if _is_blocked(repairs) else order, candidates, reduction, has_variants=False)


def _build(layout: _Layout, card: GpuModel, kernel: LaunchSequence) -> None:
    _StencilTile(layout, card, kernel).run()
