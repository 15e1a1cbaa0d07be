"""Each thread reads its patch's inputs from global memory and writes its outputs there, with no shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from ...analysis.reduction import WindowReduction
from ...ir.integers import ceil_div, product
from ...shared.access import Access
from ..cost import WARP, Block
from ..emit.patch import Patch, PatchShape, Place, input_taps
from ..emit.patterns import pattern_of
from ..emit.runs import run_length
from ..emit.traits import traits_of
from ..kernel import Candidate, Estimate, LaunchSequence, largest_index
from .estimates import PatchCost, bytes_read, input_side, nominal, output_side, plane_bytes

THREAD_COUNTS = (64, 128, 256)
_WISHES = (1, 2, 4, 8, 16)
_LARGEST_PATCH = 128


def extents_along(length: int, unit: int, is_last: bool) -> list[int]:
    """Multiples of `unit` that cut `length` evenly. Along the last axis they are powers of two, to stay aligned."""
    units = ceil_div(length, unit)
    wishes = [wish for wish in _WISHES if wish == 1 or (wish < 2 * units and wish * unit <= (8 if is_last else 16))]
    return sorted({unit * (wish if is_last else ceil_div(units, ceil_div(units, wish))) for wish in wishes})


def whole_patches(reduction: WindowReduction) -> Iterator[PatchShape]:
    """The candidate patches that reduce every axis in one pass."""
    axes, last = nominal(reduction), len(reduction.axes) - 1
    units = [pattern_of(axis, reduction.monoid).unit for axis in axes]
    order = tuple(dict.fromkeys([*reduction.pass_order(), last]))
    for extents in itertools.product(*(extents_along(a.out, units[n], n == last) for n, a in enumerate(axes))):
        if product(extents) <= _LARGEST_PATCH:
            yield PatchShape(reduction, order, extents)


def store_run_of(shape: PatchShape) -> int:
    return run_length(shape.extents[-1], longest=traits_of(shape.reduction).store_run)


def _build(shape: PatchShape, threads: int, kernel: LaunchSequence) -> None:
    reduction, patches = shape.reduction, shape.patches()
    index_type = kernel.index_type(largest_index([reduction]))
    builder, (plane, *numbers) = kernel.each_job([reduction.planes, *patches], threads, index_type)
    with builder.when(plane < reduction.planes):
        access = Access(builder, reduction)
        place = Place.numbered(access, shape, plane, numbers)
        taps = input_taps(access, place, [(source, plane) for source in access.sources], kernel.run(shape.load_run()))
        covered = [count * extent for count, extent in zip(patches, shape.extents, strict=True)]
        Patch(access, shape, taps, place).write(plane, place.corner, covered, kernel.run(store_run_of(shape)))


def _block_bytes(shape: PatchShape, patches: Sequence[int], threads: float) -> float:
    tile = list[float]()
    for count, extent in zip(reversed(patches), reversed(shape.extents), strict=True):
        tile.insert(0, extent * min(count, threads))
        threads = max(threads / count, 1)
    return threads * bytes_read(shape.reduction, shape.lines, tile)


def candidates(siblings: Sequence[WindowReduction]) -> Iterator[Candidate]:
    reduction, memory_bytes = siblings[0], plane_bytes(siblings)
    for shape in whole_patches(reduction) if len(siblings) == 1 else ():
        cost = PatchCost(shape, input_side(reduction, shape.load_run()), output_side(reduction, store_run_of(shape)))
        if not cost.is_modest:
            continue
        patches = [ceil_div(axis.out, n) for axis, n in zip(nominal(reduction), shape.extents, strict=True)]
        passes, stored = cost.passes(patches), cost.bytes_stored(patches)
        for threads in THREAD_COUNTS:
            warps, read = threads // WARP, _block_bytes(shape, patches, threads)
            counts = cost.instructions * warps, passes * warps, read + stored * warps, cost.dependent_loads
            estimate = Estimate(
                Block(threads, cost.registers, 0, *counts), product(patches) / threads, memory_bytes, cost.elements
            )
            yield Candidate(f"patch {shape.extents}, {threads} threads", partial(_build, shape, threads), estimate)
