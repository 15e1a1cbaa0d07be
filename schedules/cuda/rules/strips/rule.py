"""Turns a window into a list of passes, and offers the layouts that fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
from hidet.ir import dtypes

from ....algorithms.selecting import is_always_usual
from ....algorithms.streaming import LONGEST_FLOAT32_CHAIN
from ....analysis.reduction import Feature, WindowReduction
from ....analysis.windows import only_reduction
from ....ir.integers import product
from ....ir.selection import Selection
from ....ir.stage import Stage, require
from ...cost import GpuModel
from ...emit.repairs import Repairs
from ...kernel import PLAIN_ORDER, Candidate, Offer
from .elements import Elements
from .layout import StripLayout, StripPlan
from .loop import build
from .passes import SINGLE_TAP, ChordsPass, RegisterPass, SelectionPass, WeightsPass

_COLUMNS, _ROWS, _THREADS = (1, 2, 4, 8), (1, 2, 4, 8), (64, 128, 256)
_MOST_REGISTERS = 236  # of the 255 that a thread may have
_MOST_EMITTED = 5000  # arithmetic instructions in a round; more take long to build, and overflow the instruction cache
_MOST_OUTPUTS = 32  # of a thread in a round; the assembler overlaps them, which takes registers
_MOST_SELECTED_TAPS = 64
_MOST_LAYERS, _MOST_SLOTS = 64, 200
_WIDEST_MERGED_HALO = 256


def _merges_channels(reduction: WindowReduction) -> bool:
    has_rows = any(axis.kernel > 1 for axis in reduction.axes[:-2])
    return has_rows and reduction.merges_channels(_WIDEST_MERGED_HALO // reduction.axes[-2].extent)


def _passes(reduction: WindowReduction, elements: Elements, streamed: int) -> list[RegisterPass]:
    stencil, rows, columns = reduction.stencil, reduction.axes[streamed], reduction.axes[-1]
    footprint = np.moveaxis(reduction.footprint(), streamed, 0).reshape(rows.kernel, -1, columns.kernel)
    require(footprint.shape[1] <= _MOST_LAYERS and rows.extent <= _MOST_SLOTS, "the window has too many rows")
    if isinstance(reduction.monoid, Selection):
        require(footprint.sum() <= _MOST_SELECTED_TAPS, "the window's keys do not fit in registers")
        return [SelectionPass(elements, rows, columns, footprint, is_always_usual(reduction))]
    assert stencil
    is_float32 = dtypes.float32 in reduction.monoid.types and not reduction.monoid.idempotent
    down, across = stencil.along(streamed), stencil.along(len(reduction.axes) - 1)
    if stencil.is_separable:
        chain = max(rows.kernel, columns.kernel)
    else:
        chain = footprint.sum() if stencil.weighings else max(footprint.shape)
    require(not is_float32 or chain <= LONGEST_FLOAT32_CHAIN, "so many taps in a row would round too much")
    if not stencil.weighings:
        return [ChordsPass(elements, rows, columns, footprint)]
    if not stencil.is_separable:
        return [WeightsPass(elements, rows, columns, footprint, stencil.weighings[0])]
    require(reduction.monoid.commutative, "reducing the rows first would reorder the taps")
    is_plane = footprint.shape[1] == 1 and down and (across or columns.is_identity)
    require(is_plane, "separable weights do not lie along the rows and the columns alone")
    assert down
    passes: list[RegisterPass] = [WeightsPass(elements, rows, SINGLE_TAP, footprint[:, :, :1], down)]
    return [*passes, WeightsPass(elements, SINGLE_TAP, columns, footprint[:1], across)] if across else passes


def _layouts(plan: StripPlan) -> Iterator[StripLayout]:
    rows, columns = plan.reduction.axes[plan.streamed], plan.reduction.axes[-1]
    unit = columns.stride * columns.group
    heights = [height for height in _ROWS if height <= min(step.most_rows for step in plan.passes)]
    for width, height, threads in itertools.product(_COLUMNS, heights, _THREADS):
        layout = StripLayout(plan, width * unit, height * rows.stride, threads)
        if (
            layout.columns <= 2 * max(_COLUMNS)
            and 2 * layout.spare_threads <= threads
            and layout.emitted <= _MOST_EMITTED
            and height * width <= _MOST_OUTPUTS
            and layout.shared_bytes <= plan.card.block_shared_bytes
        ):
            yield layout


def strips(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.STENCIL, Feature.SELECTION)
    is_selection, stencil = isinstance(reduction.monoid, Selection), reduction.stencil
    require(stencil or is_selection, "the window has no weights, footprint or ranks")
    require(all(axis.is_regular for axis in reduction.axes), "the window does not slide")
    require(product(axis.visits for axis in reduction.axes) > 1, "the windows do not overlap")
    weighings = stencil.weighings if stencil else ()
    require(not any(w.depends_on(reduction.taps[-1]) for w in weighings), "the weights differ between channels")
    reduction = reduction.with_channels_in_rows() if _merges_channels(reduction) else reduction
    pooled = [number for number, axis in enumerate(reduction.axes[:-1]) if axis.kernel > 1]
    require(pooled, "the window lies along the rows")
    repairs = Repairs.of(reduction)
    elements = Elements(repairs.plain, card)
    plan = StripPlan(repairs, elements, _passes(repairs.plain, elements, pooled[0]), pooled[0], card)
    every = sorted(_layouts(plan), key=lambda layout: layout.registers)
    layouts = [layout for layout in every if layout.registers <= _MOST_REGISTERS]
    if not (layouts or is_selection or weighings):  # chords that spill a little are still cheaper than every tap
        layouts = [layout for layout in every if layout.registers <= min(every[0].registers, 2 * _MOST_REGISTERS)]
    candidates = [
        Candidate(
            f"strips of {layout.columns} columns a thread, {layout.rows} rows a round, {layout.threads} threads",
            partial(build, layout),
            layout.estimate,
        )
        for layout in layouts
    ]
    require(candidates, "no strip fits in registers and shared memory")
    is_plain = is_selection or weighings or repairs.plain.monoid.is_exact
    return Offer(PLAIN_ORDER if is_plain else "by chords", candidates, reduction, has_variants=False)
