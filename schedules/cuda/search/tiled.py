"""Searches for a tile, for the passes that compute it, and for each pass's patch."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...analysis.reduction import WindowReduction
from ...ir.integers import ceil_div, product, round_up
from ..cost import WARP, Block
from ..emit.patch import PatchShape
from ..emit.patterns import TapPattern, first_origin, pattern_of
from ..emit.runs import LONGEST_RUN, RUN_BYTES, run_length
from ..emit.tile_passes import BlockTiling, TilePass, build
from ..emit.traits import traits_of
from ..emit.views import row_run, row_shift
from ..kernel import SHARED_BYTES, Candidate, Estimate
from .direct import THREAD_COUNTS, extents_along, store_run_of
from .estimates import PatchCost, Side, bytes_read, input_side, nominal, output_side, plane_bytes

_Orders = tuple[tuple[int, ...], ...]  # the axes that each pass reduces; a pass with none only copies

_FEWEST_OUTPUTS, _MOST_OUTPUTS = 32, 1 << 14  # in a tile
_TILES_OF_A_SIZE, _PATCHES_OF_A_SIZE = 3, 3
_LARGEST_PATCH = 64
_FEW_TAPS = 9  # a window with no more taps than this is best done in one pass
_MOST_REREADS = 5  # if halos read the input more often, a pass over memory for each axis is cheaper
_LIGHT_INSTRUCTIONS = 64
_INSTRUCTIONS_PER_PASS = 3  # when choosing a patch, one L1 transaction weighs as much as this many instructions


def _structures(reduction: WindowReduction) -> list[_Orders]:
    axes, last = reduction.axes, len(reduction.axes) - 1
    lines = [pattern_of(axis, reduction.monoid) for axis in axes]
    pooled = [index for index in reduction.pass_order() if lines[index] != TapPattern()]
    carried = tuple(index for index in range(len(axes)) if index not in pooled)
    splits: list[list[tuple[int, ...]]] = [[tuple(pooled)]]
    if product(line.kernel for line in lines) > _FEW_TAPS and not reduction.visits_every_tap:
        splits += [[tuple(pooled[:cut]), tuple(pooled[cut:])] for cut in range(1, len(pooled))]
        splits += [[(index,) for index in pooled]] * (len(pooled) > 2)
    # Copy to shared memory first if neighbouring threads would read far apart, or reread unaligned rows many times.
    is_awkward = lines[last].advance > 4 or (lines[last].kernel > 4 and row_run(reduction) < 4)
    if is_awkward and not reduction.visits_every_tap:
        splits += [[(), *split] for split in splits if last in split[0]]
    if traits_of(reduction).store_run * reduction.element_bytes < RUN_BYTES and last in pooled:
        splits += [[*split, ()] for split in splits]
    return [((*split[0], *carried), *split[1:]) for split in splits]


def _tiles(siblings: Sequence[WindowReduction]) -> list[tuple[int, tuple[int, ...], float]]:
    """For each tile size, the planes and extents that waste least, and the bytes that such a block reads."""
    axes = nominal(siblings[0])
    every = [[pattern_of(axis, sibling.monoid) for axis in sibling.axes] for sibling in siblings]
    widest = max(range(len(siblings)), key=lambda number: product(line.span(1) for line in every[number]))

    def options(index: int) -> set[int]:
        out, unit = axes[index].out, math.lcm(*(lines[index].unit for lines in every))
        wishes = [1 << power for power in range(_MOST_OUTPUTS.bit_length()) if 1 << power < out]
        if not siblings[0].axes[index].is_static:
            return {round_up(wish, unit) for wish in wishes}
        even = [(ceil_div(out, ceil_div(out, wish)), min(wish, LONGEST_RUN)) for wish in wishes]
        whole = round_up(out, unit)
        return {min(round_up(extent, math.lcm(unit, multiple)), whole) for extent, multiple in even} | {whole}

    by_size: dict[int, list[tuple[float, int, tuple[int, ...], float]]] = {}
    outputs, needed = (
        product(axis.out for axis in axes),
        product(axis.size for axis in axes) * siblings[0].element_bytes,
    )
    for extents in itertools.product(*(sorted(options(index)) for index in range(len(axes)))):
        size = product(extents)
        tiles = product(ceil_div(axis.out, extent) for axis, extent in zip(axes, extents, strict=True))
        if size > _MOST_OUTPUTS or (size < _FEWEST_OUTPUTS and tiles > 1):
            continue
        read = bytes_read(siblings[widest], every[widest], extents)
        spans = product(line.span(extent) for line, extent in zip(every[widest], extents, strict=True))
        row_bytes = (
            spans * siblings[0].element_bytes
            if tiles == 1
            else every[widest][-1].span(extents[-1]) * siblings[0].element_bytes
        )
        waste = tiles * (read / needed + size / outputs + spans * siblings[0].element_bytes / needed) + 16 / row_bytes
        for planes in (1 << power for power in range(8 if tiles == 1 else 1)):
            if _FEWEST_OUTPUTS <= planes * size <= _MOST_OUTPUTS or planes == 1:
                by_size.setdefault((planes * size).bit_length(), []).append((waste, planes, extents, planes * read))
    return [tile[1:] for tiles in by_size.values() for tile in heapq.nsmallest(_TILES_OF_A_SIZE, tiles)]


@dataclass(frozen=True)
class _PlannedPass:
    step: TilePass
    cost: PatchCost
    warps: int  # how many warp-sized jobs the pass has
    turns: int


class _PassChain:
    """The passes of one sibling, for one way of assigning the axes to passes."""

    def __init__(self, reduction: WindowReduction, orders: _Orders) -> None:
        self.reduction, self.orders, self.axes = reduction, orders, nominal(reduction)
        self.last = len(self.axes) - 1
        self.last_line = pattern_of(reduction.axes[-1], reduction.monoid)
        # The passes before the one that reduces the last axis start their rows at an aligned column.
        self.row_run = min(row_run(reduction), RUN_BYTES // reduction.element_bytes)
        self.options = [self._options(number) for number in range(len(orders))]

    def _options(self, number: int) -> list[PatchCost]:
        reduction, order, is_final = self.reduction, self.orders[number], number == len(self.orders) - 1
        kept, by_size = traits_of(reduction).kept_types, dict[int, list[PatchCost]]()
        rows = [
            extents_along(
                max(axis.out, 1 if is_final else 2),
                pattern_of(axis, reduction.monoid).unit if index in order else 1,
                index == self.last,
            )
            for index, axis in enumerate(self.axes)
        ]
        rows = [sorted({*row, *(n for n in (2, 4, 8) if n % row[0] == 0 and n < row[-1])}) for row in rows]
        for extents in (extents for extents in itertools.product(*rows) if product(extents) <= _LARGEST_PATCH):
            shape, tile = PatchShape(reduction, order, extents), [64] * len(extents)
            if number == 0:
                source = input_side(reduction, shape.load_run(*[self.row_run] * (self.last not in order)))
            else:
                source = Side(kept, tile, run_length(shape.steps[-1]), is_shared=True)
            sink = (
                output_side(reduction, store_run_of(shape))
                if is_final
                else Side(kept, tile, run_length(extents[-1]), True)
            )
            cost = PatchCost(shape, source, sink, enters=number == 0, finishes=is_final)
            if cost.is_modest:
                by_size.setdefault(product(extents).bit_length(), []).append(cost)

        def per_output(cost: PatchCost) -> float:
            counts = [max(min(axis.out, 64) / n, 1) for axis, n in zip(self.axes, cost.shape.extents, strict=True)]
            return _effort(cost, counts) / math.prod(cost.shape.extents)

        return [cost for costs in by_size.values() for cost in heapq.nsmallest(_PATCHES_OF_A_SIZE, costs, per_output)]

    def plan(self, planes: int, extents: tuple[int, ...], threads: int) -> list[_PlannedPass] | None:
        """Chooses each pass's patch, from the last pass back, since each must cover all that the next one reads."""
        is_cut = [
            not sized.is_static or extent < axis.out
            for sized, axis, extent in zip(self.reduction.axes, self.axes, extents, strict=True)
        ]
        aligned = run_length(self.last_line.travel(extents[-1])) if is_cut[-1] else LONGEST_RUN
        needed, multiple, chosen = list(extents), 1, list[_PlannedPass]()
        for number in reversed(range(len(self.orders))):
            skew = 0
            if number and self.last in self.orders[number] and self.row_run > 1:
                skew = (first_origin(self.reduction.axes[-1]) - row_shift(self.reduction)) % min(self.row_run, aligned)
            options: list[tuple[Any, ...]] = []
            for cost in self.options[number]:
                patch = cost.shape.extents
                if not chosen and any(cut and n % extent for cut, n, extent in zip(is_cut, needed, patch, strict=True)):
                    continue
                width = round_up(needed[-1], math.lcm(multiple, patch[-1]))
                counts = tuple(map(ceil_div, [*needed[:-1], width], patch))
                jobs = planes * product(counts)
                turns, warps = ceil_div(jobs, threads), ceil_div(jobs, WARP)
                waiting = turns * (cost.instructions / 2 + 150 * cost.dependent_loads) * threads / WARP
                options.append((warps * _effort(cost, counts) + waiting, len(options), counts, warps, turns, cost))
            if not options:
                return None
            *_, counts, warps, turns, cost = min(options)
            run = cost.load_run if number else min(cost.load_run, aligned)
            step = TilePass(cost.shape, counts, run, skew, cost.instructions <= _LIGHT_INSTRUCTIONS)
            chosen.insert(0, _PlannedPass(step, cost, warps, turns))
            needed, multiple = [line.span(n) for line, n in zip(cost.shape.lines, step.covers, strict=True)], run
            needed[-1] += skew
        return chosen


def _effort(cost: PatchCost, counts: Sequence[float]) -> float:
    """The cost of one warp's job, counted in instructions."""
    passes, stored = _traffic(cost, tuple(min(count, WARP) for count in counts))
    return float(cost.instructions + _INSTRUCTIONS_PER_PASS * passes + stored / 8)


@functools.lru_cache(1 << 14)
def _traffic(cost: PatchCost, counts: tuple[float, ...]) -> tuple[float, float]:
    return cost.passes(counts), cost.bytes_stored(counts)


def _block(tiling: BlockTiling, choices: Sequence[_PlannedPass], read: float) -> Block:
    traffic = [_traffic(c.cost, tuple(min(count, WARP) for count in c.step.counts)) for c in choices]
    return Block(
        tiling.threads,
        max(choice.cost.registers for choice in choices),
        sum(dtype.nbytes * length + RUN_BYTES for (_, _, dtype), length in tiling.arenas().items()),
        sum(choice.warps * choice.cost.instructions for choice in choices)
        + tiling.threads / WARP * (20 + 8 * len(choices)),
        sum(choice.warps * passes for choice, (passes, _) in zip(choices, traffic, strict=True)),
        read + sum(choice.warps * stored for choice, (_, stored) in zip(choices, traffic, strict=True)),
        sum(choice.turns * choice.cost.dependent_loads for choice in choices),
    )


def candidates(siblings: Sequence[WindowReduction]) -> Iterator[Candidate]:
    axes, memory_bytes, tiles = nominal(siblings[0]), plane_bytes(siblings), _tiles(siblings)
    structures = [_structures(sibling) for sibling in siblings]
    offered = []
    for number in range(max(map(len, structures))):
        chains = [
            _PassChain(sibling, choices[number % len(choices)])
            for sibling, choices in zip(siblings, structures, strict=True)
        ]
        for (planes, extents, read), threads in itertools.product(tiles, THREAD_COUNTS):
            plans = [plan for chain in chains if (plan := chain.plan(planes, extents, threads))]
            if len(plans) < len(chains):
                continue
            tiling = BlockTiling(planes, extents, threads, [[choice.step for choice in plan] for plan in plans])
            block = _block(tiling, [choice for plan in plans for choice in plan], read)
            blocks = product(ceil_div(axis.out, extent) for axis, extent in zip(axes, extents, strict=True)) / planes
            patches = " then ".join(str(step.shape.extents) for step in tiling.chains[-1])
            label = f"tile {(planes, *extents)}, patches {patches}, {threads} threads"
            if block.shared_bytes <= SHARED_BYTES:
                offered.append(
                    (
                        read * blocks,
                        Candidate(
                            label,
                            partial(build, tiling),
                            Estimate(block, blocks, memory_bytes, max(plan[0].cost.elements for plan in plans)),
                        ),
                    )
                )
    if any(read <= _MOST_REREADS * memory_bytes / 2 for read, _ in offered):
        yield from (candidate for _, candidate in offered)
