"""Estimates the cost model's counts for a patch, without building it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hidet.ir.type import DataType

from ...algorithms.networks import sorter
from ...algorithms.selecting import columns_of, is_always_usual, operations_of
from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, is_half
from ...ir.integers import product
from ...ir.selection import Selection
from ...window import Axis, spatial
from ..cost import LINE_BYTES, SECTOR_BYTES, WARP, units_touched
from ..emit.patch import PatchShape, pitches_of
from ..emit.patterns import TapPattern, first_origin
from ..emit.runs import per_access, pieces
from ..emit.traits import traits_of

# The outputs per axis to assume, by the planes' class and rank, where sizes are given at run time. They are odd, so
# that no tile is chosen just because it divides them.
_NOMINAL_OUTPUTS = {"small": {1: 101, 2: 19, 3: 11}, "usual": {1: 1001, 2: 47, 3: 31}, "large": {2: 509, 3: 127}}
_MOST_REGISTERS = 180  # of the 255 registers that a thread may have
_MOST_STATEMENTS = 1000  # keeps the build near a second
_BASE_REGISTERS = 14
_BORDER_REGISTERS = 48  # for the elements of a border, which are loaded one by one
_ARITHMETIC_PER_LOAD_BATCH = 400  # after this much arithmetic, ptxas delays some loads, which adds a stall


def nominal(reduction: WindowReduction) -> list[Axis]:
    """The axes, with typical sizes in place of those that are given at run time."""
    out = _NOMINAL_OUTPUTS[reduction.plane_class].get(len(spatial(reduction.axes)), 11)
    return [axis if axis.is_static else axis.typical(out) for axis in reduction.axes]


def other_plane_classes(reduction: WindowReduction) -> Iterator[tuple[Literal["small", "large"], Condition]]:
    """Each with the condition that a call's planes are nearer to its nominal size than to the usual one."""
    axes = spatial(reduction.axes)
    outputs, usual = product(axis.out for axis in axes), _NOMINAL_OUTPUTS["usual"].get(len(axes), 0)
    for name in ("small", "large"):
        if nominal := _NOMINAL_OUTPUTS[name].get(len(axes)):
            between = round((nominal * usual) ** (len(axes) / 2))
            yield name, outputs < between if nominal < usual else outputs > between


def plane_bytes(reductions: Sequence[WindowReduction]) -> float:
    """The bytes of one plane that must cross the memory bus."""
    first, axes = reductions[0], nominal(reductions[0])
    read = product(min(axis.size, axis.out * (axis.max_taps() or 1)) for axis in axes[:-1]) * axes[-1].size
    stored = sum(store.tensor.dtype.nbytes for reduction in reductions for store in reduction.stores)
    return float(read * sum(t.dtype.nbytes for t in first.sources.values()) + product(a.out for a in axes) * stored)


def bytes_read(reduction: WindowReduction, lines: Sequence[TapPattern], extents: Sequence[float]) -> float:
    """The bytes that an average block reads, in whole sectors, if each computes a tile of these extents."""
    axes, rows = nominal(reduction), list[float]()
    for axis, line, extent in zip(axes, lines, extents, strict=True):
        tiles, sample = max(axis.out / extent, 1), min(math.ceil(extent), 32)
        wanted = len(line.reads(sample)) + (extent - sample) * min(line.advance, line.kernel) / line.period
        wanted = line.span(math.ceil(extent)) if axis is axes[-1] else wanted
        rows.append(
            min(wanted, axis.size, (axis.size + (tiles - 1) * max(wanted - extent * axis.size / axis.out, 0)) / tiles)
        )
    cut = max((index for index, axis in enumerate(axes) if rows[index] < axis.size), default=0)
    pitch = pitches_of([axis.size for axis in axes])[cut]
    total = 0.0
    for tensor in reduction.sources.values():
        size = tensor.dtype.nbytes
        is_aligned = pitch * size % SECTOR_BYTES == 0 or rows[cut] == axes[cut].size
        is_aligned = is_aligned or (lines[cut] == TapPattern() and rows[cut] * size % SECTOR_BYTES == 0)
        total += product(rows[:cut]) * (product(rows[cut:]) * size + (0 if is_aligned else SECTOR_BYTES - size))
    return total


@dataclass(frozen=True)
class Side:
    """The arrays that a patch reads or writes."""

    dtypes: Sequence[DataType]
    sizes: Sequence[int]
    run: int
    is_shared: bool = False


def input_side(reduction: WindowReduction, run: int, is_shared: bool = False) -> Side:
    dtypes = [tensor.dtype for tensor in reduction.sources.values()]
    return Side(dtypes, [axis.size for axis in nominal(reduction)], run, is_shared)


def output_side(reduction: WindowReduction, run: int, is_shared: bool = False) -> Side:
    dtypes = [store.tensor.dtype for store in reduction.stores]
    return Side(dtypes, [axis.out for axis in nominal(reduction)], run, is_shared)


class PatchCost:
    """The cost of one patch. `instructions` and `registers` are per thread.

    If it `enters`, its source holds the input and not states. If it `finishes`, its sink holds the results.
    """

    def __init__(self, shape: PatchShape, source: Side, sink: Side, enters: bool = True, finishes: bool = True) -> None:
        reduction, traits = shape.reduction, traits_of(shape.reduction)
        self.shape, self.load_run, self._source, self._sink = shape, source.run, source, sink
        last, packs, outputs = len(shape.extents) - 1, shape.packs(source.run), product(shape.extents)
        skew = (
            first_origin(reduction.axes[-1]) % source.run if reduction.axes[-1].is_static and last in shape.order else 0
        )
        rows, counts = product(map(len, shape.reads[:-1])), [len(reads) for reads in shape.reads]
        self.elements = product(counts) * len(source.dtypes)
        self._loads = [
            (rows, length * dtype.nbytes)
            for dtype in source.dtypes
            for _, length in set(pieces(shape.reads[-1], per_access(dtype, source.run), skew, 1 + packs).values())
        ]
        self._stores = [(outputs / per_access(d, sink.run), per_access(d, sink.run) * d.nbytes) for d in sink.dtypes]
        entering, combining, finishing = traits.instructions
        is_guarded = enters and any(axis.is_padded for axis in reduction.axes)
        entering = (entering + (is_guarded and not traits.fills) * len(reduction.monoid.types)) * enters
        unpacking = sum(dtype.nbytes < 4 for dtype in source.dtypes) * (not packs)
        arithmetic = product(counts) * (unpacking + entering * (not reduction.is_routed_by_index))
        if reduction.is_routed_by_index:
            taps = product(sum(map(len, line.windows(n))) for line, n in zip(shape.lines, shape.extents, strict=True))
            arithmetic += taps * (combining + 2) + outputs
        stencil, weights = reduction.stencil, 0
        emitted = held_keys = 0.0
        if isinstance(selection := reduction.monoid, Selection):
            heights = tuple(map(len, columns_of(reduction)))
            usual, emitted = (outputs * n for n in operations_of(selection, heights, is_always_usual(reduction)))
            columns = min(outputs * len(heights), product(counts) * max(outputs / max(shape.extents), 1) / max(heights))
            arithmetic += usual + columns * sorter(max(heights)).operations
            emitted, held_keys = (
                (emitted - usual) / 2,
                (columns * max(heights) + sum(heights) / 2) * max(selection.types[1].nbytes / 4, 1),
            )
        elif stencil and not stencil.is_separable and shape.order:
            taps = product(sum(map(len, line.windows(n))) for line, n in zip(shape.lines, shape.extents, strict=True))
            share = 1 if stencil.footprint is None else stencil.footprint.mean()
            weights = product(line.kernel for line in shape.lines) * bool(stencil.weighings)
            arithmetic += taps * share * combining * (1 if weights else 0.5 + 0.5 / outputs)
        for index in () if reduction.visits_every_tap else shape.order:
            line, extent = shape.lines[index], shape.extents[index]
            if packs and index == last and line != TapPattern():
                arithmetic, packs = arithmetic + product(counts), False
            is_weighted = bool(stencil and stencil.along(index))
            combines = sum(map(len, line.windows(extent))) if is_weighted else line.grouping(extent)[0]
            arithmetic += product(counts) / max(counts[index], 1) * combines * combining / (1 + packs)
            weights += line.kernel * is_weighted
            counts[index] = extent
        if not (packs and (traits.stores_totals or not finishes)):
            arithmetic += outputs * (finishing * finishes + packs + sum(map(is_half, sink.dtypes)) * 0.6)
        loads, stores = (sum(count for count, _ in accesses) for accesses in (self._loads, self._stores))
        words = sum(count * max(length / 4, 1) for count, length in self._loads)
        held = held_keys or outputs * reduction.monoid.state_bytes / 4 / (1 + packs)
        addressing = 0 if all(axis.is_static for axis in reduction.axes) else 3
        moving = weights + loads * (1 + is_guarded + addressing * enters) + words * is_guarded * 0.6
        moving += stores * (1.5 + 2 * addressing * finishes)
        placing = 7 * len(shape.extents) + (10 + 20 * addressing) * (enters + finishes)
        is_row_copy = last == 0 and not shape.order  # a copy's unrolled iterations share their address arithmetic
        self.instructions = arithmetic + moving + placing / (1 + 3 * is_row_copy)
        self.registers = (
            _BASE_REGISTERS
            + weights / 2
            + max(words, held)
            + min(words, held) / 3
            + arithmetic / 40
            + loads * addressing / 6
        )
        if enters and reduction.view and reduction.view[-1].mode not in ("", "constant") and source.run > 1:
            self.registers += min(self.elements, _BORDER_REGISTERS)
        self.dependent_loads = (0 if source.is_shared else max(1, arithmetic / _ARITHMETIC_PER_LOAD_BATCH)) + (
            finishes and traits.reads_beside and source.is_shared
        )
        if addressing and enters and not traits.fills:  # loads then wait for one of the few predicate registers
            self.dependent_loads += loads / 2
        self.is_modest = self.registers <= _MOST_REGISTERS and arithmetic + emitted + loads <= _MOST_STATEMENTS
        self.is_modest |= bool(held_keys) and outputs == 1  # the rule has bounded one window's registers already

    def _units(
        self, unit: int, side: Side, steps: Sequence[int], counts: Sequence[float], length: int, size: int
    ) -> float:
        apart = [step * pitch * size for step, pitch in zip(steps, pitches_of(side.sizes), strict=True)]
        lanes = [*zip(reversed(counts), reversed(apart), strict=True), (WARP, product(side.sizes) * size)]
        if not side.is_shared:
            is_aligned = all(count <= 1 or step % SECTOR_BYTES == 0 for count, step in lanes[1:-1]) and side.run > 1
            return units_touched(unit, length, lanes, is_aligned)
        width = max(length, 4)
        step = next(step for count, step in lanes if count > 1)
        conflicts = math.gcd(max(step // width, 1), LINE_BYTES // width)
        return width / 4 * max(conflicts, 1 if lanes[0][0] >= LINE_BYTES / width else 1.7)

    def passes(self, counts: Sequence[float]) -> float:
        """One warp's L1 or shared-memory transactions, if there are `counts` patches along each axis."""
        sides = (self._source, self.shape.steps, self._loads), (self._sink, self.shape.extents, self._stores)
        return sum(
            count * self._units(LINE_BYTES, side, steps, counts, length, min(length, side.dtypes[0].nbytes))
            for side, steps, accesses in sides
            for count, length in accesses
        )

    def bytes_stored(self, counts: Sequence[float]) -> float:
        """The bytes that one warp sends to L2. L1 does not merge stores."""
        sink = self._sink
        return SECTOR_BYTES * sum(
            count * self._units(SECTOR_BYTES, sink, self.shape.extents, counts, length, dtype.nbytes)
            for dtype, (count, length) in zip(sink.dtypes, self._stores, strict=True)
            if not sink.is_shared
        )
