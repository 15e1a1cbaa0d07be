"""The rule for stencils with more taps than can be unrolled.

A tile and its weights lie in shared memory, and the loop over the taps stays a loop. Each thread computes a run of
outputs along the last pooled axis, so that one load serves many multiplications.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hidet.ir import dtypes
from hidet.ir.type import DataType

from ...algorithms.streaming import LONGEST_FLOAT32_CHAIN
from ...analysis.reduction import Feature
from ...analysis.windows import only_reduction
from ...ir.builder import all_of, negated, stored_type
from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, product, replaced
from ...ir.stage import Stage, require
from ...shared.access import store_state
from ..cost import SECTOR_BYTES, WARP, Block, GpuModel
from ..emit.block_tile import BlockTile, grown, spans_of, tile_axes, tile_estimate, useful_outputs
from ..emit.repairs import Attempts, Repairs
from ..emit.runs import per_access, pointer_into, store_run
from ..emit.tap_loop import LONGEST_CHUNK, VECTOR, Chunk, TapLines, TapLoop, vector_reader
from ..emit.traits import traits_of, words_of
from ..kernel import IS_ALIGNED, PLAIN_ORDER, Candidate, Estimate, LaunchSequence, Offer

_RUNS = (4, 12, 20)  # odd numbers of vectors, so that neighbouring threads' loads fall in different banks
_THREADS = (32, 64, 128, 256)
_MOST_EMITTED = 900
_MOST_HELD_WORDS = 80
_FEWEST_TAPS = 9
_LOAD_INSTRUCTIONS = 6


def _longest_run(repairs: Repairs) -> int:
    words = words_of(repairs.plain.monoid.types)
    return max(run for run in _RUNS if run == VECTOR or 2 * run * words <= _MOST_HELD_WORDS)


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
        length = (ceil_div(self.spans[self.along], VECTOR) | 1) * VECTOR
        return [1 if n == self.along else length * product(lines[n + 1 :]) for n in range(len(lines))]

    @property
    def length(self) -> int:
        return self.spans[0] * self.pitches[0]

    @functools.cached_property
    def lines(self) -> TapLines:
        """Their chunks do not depend on the layout, since the blocks of taps are whole chunks."""
        plain, kernels = self.repairs.plain, [axis.kernel for axis in tile_axes(self.repairs.plain)]
        assert plain.stencil
        unrolled = _MOST_EMITTED // (_longest_run(self.repairs) * traits_of(plain).tap_instructions())
        chunk = min(max(unrolled // VECTOR, 1) * VECTOR, LONGEST_CHUNK, kernels[self.along])
        return TapLines(kernels, self.along, chunk, next(iter(plain.stencil.weighings), None), plain.stencil.footprint)

    @property
    def weight_types(self) -> list[DataType]:
        return [variable.type for variable in self.lines.weighing.weights] if self.lines.weighing else []

    @property
    def shared_bytes(self) -> int:
        elements, weights = (
            sum(t.nbytes for t in types) for types in (self.repairs.plain.element_types, self.weight_types)
        )
        return int(self.length * elements + self.lines.stored_weights * weights)

    def estimate(self, card: GpuModel) -> Estimate:
        plain, axes = self.repairs.plain, tile_axes(self.repairs.plain)
        entering, _, finishing = traits_of(plain).instructions
        taps, steps, chunk = product(self.lines.kernels), self.lines.chunks, self.lines.chunk
        words, slots = words_of(plain.element_types), card.float64_slots if dtypes.float64 in plain.monoid.types else 1
        read = (self.run * axes[self.along].stride + chunk * axes[self.along].dilation) * words
        loaded, outputs = product(self.spans) / self.threads, useful_outputs(axes, self.extents)
        instructions = taps * self.run * traits_of(plain).tap_instructions() * slots + steps * (
            (read + chunk) / VECTOR + 8
        )
        instructions += loaded * (_LOAD_INSTRUCTIONS + entering + words) + self.run * (finishing + 4) + 80
        transactions = steps * (read + chunk / VECTOR) + loaded * (1 + words) + self.run * 4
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
        self._layout = layout
        self._tile = tile = BlockTile(kernel, plain, layout.extents, layout.spans, layout.estimate(card).block, card)
        self._builder = builder = tile.builder
        self._attempts = Attempts(builder, layout.repairs)
        self._arrays = [builder.array("tile", dtype, layout.length, shared=True) for dtype in plain.element_types]
        weights = [builder.array("weights", t, layout.lines.stored_weights, shared=True) for t in layout.weight_types]
        self._taps = TapLoop(tile, layout.lines, weights)
        counts = tile.coordinates(tile.thread, layout.counts)
        self._local = replaced(counts, layout.along, builder.let("at", counts[layout.along] * layout.run))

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

    def _totals(self) -> list[State]:
        layout, builder, access, axes = self._layout, self._builder, self._tile.access, self._tile.axes
        axis, weighing = axes[layout.along], layout.lines.weighing
        corner = builder.let("corner", self._offset([at * a.stride for at, a in zip(self._local, axes, strict=True)]))

        def add(totals: Sequence[State], chunk: Chunk) -> None:
            places = {tap: [n * axis.stride + tap * axis.dilation for n in range(layout.run)] for tap in chunk.taps}
            values = vector_reader(builder, self._arrays, corner + self._offset(chunk.first), places[max(places)][-1])
            for tap, tap_place in places.items():
                states, weights = [*map(values, tap_place)], chunk.weights(tap)
                with builder.when(chunk.taps[tap]):
                    for total, state in zip(totals, states, strict=True):
                        if weighing:
                            access.assign(total, weighing.accumulated(access, total, state, weights))
                        else:
                            access.update(total, state)

        return self._taps.totals(access, layout.run, add, _is_blocked(layout.repairs))

    def _write(self, totals: Sequence[State]) -> None:
        layout, builder, tile, plain = self._layout, self._builder, self._tile, self._layout.repairs.plain
        outputs = [
            tile.output(replaced(self._local, layout.along, self._local[layout.along] + n)) for n in range(layout.run)
        ]
        (plane, *first), is_worker = outputs[0][0], tile.thread < product(layout.counts)
        self._attempts.watch(
            plane,
            [(output_run[0][1:], total) for output_run, total in zip(outputs, totals, strict=True)],
            outputs[0][1],
        )
        is_whole = all_of(
            layout.along == len(tile.axes) - 1 and traits_of(plain).stores_densely,
            plain.outs[-1] % VECTOR == 0,
            IS_ALIGNED,
            self._attempts.number == 0,
        )
        with builder.when(all_of(is_worker, is_whole)):
            results = [
                tile.access.results(plane, output_run[0][1:], total, True)
                for output_run, total in zip(outputs, totals, strict=True)
            ]
            for part, (output, offset) in enumerate(
                zip(tile.access.outputs, tile.access.output_offsets(plane, first), strict=True)
            ):
                start, length = pointer_into(builder, output, offset), per_access(stored_type(output), VECTOR)
                for at in range(0, layout.run, length):
                    values = [result[part] for result in results[at : at + length]]
                    store_run(builder, start, at, values, wanted=outputs[at][1])
        with builder.when(all_of(is_worker, negated(is_whole))):
            for ((plane, *coords), is_real), total in zip(outputs, totals, strict=True):
                with builder.when(is_real):
                    self._attempts.write(plane, coords, total)

    def run(self) -> None:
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
            f"tile {tuple(layout.extents)}, {layout.run} outputs a thread, {layout.threads} threads",
            functools.partial(_build, layout, card),
            layout.estimate(card),
        )
        for layout in layouts
    ]
    return Offer("in blocks of taps" if _is_blocked(repairs) else order, candidates, reduction, has_variants=False)


def _build(layout: _Layout, card: GpuModel, kernel: LaunchSequence) -> None:
    _StencilTile(layout, card, kernel).run()
