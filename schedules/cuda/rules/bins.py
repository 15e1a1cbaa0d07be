"""The rules for global windows and for bins, and the tilings that they offer."""

from __future__ import annotations

import itertools
from functools import partial

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...ir.integers import ceil_div, product
from ...ir.stage import Stage, require
from ...shared.splitting import MOST_VISITS
from ...window import channel_count, spatial
from ..cost import LINE_BYTES, WARP, Block, GpuModel
from ..emit.cooperative import LOADS_IN_A_STEP, UNROLLED_STEPS, CooperativeKernel, ThreadShare, WindowSplit
from ..emit.runs import RUN_BYTES
from ..emit.traits import traits_of
from ..emit.views import row_run, row_shift
from ..kernel import THREADS, Candidate, Estimate, LaunchSequence, Offer
from ..search.estimates import nominal, plane_bytes

_MOST_VALUES = 16  # the most state components that one thread holds
_MOST_VISITS = 16  # if each element lies in more windows, reducing one axis at a time is cheaper


def _estimate(reduction: WindowReduction, shape: ThreadShare) -> Estimate:
    axes, traits = nominal(reduction), traits_of(reduction)
    sharing, values, is_static = (
        WindowSplit(axes, reduction),
        shape.planes * shape.channels,
        all(a.is_static for a in reduction.axes),
    )
    each = [ceil_div(taps, lanes) for taps, lanes in zip(sharing.taps, sharing.lanes, strict=True)]
    loads = max(product(each) / sharing.parts, 1)
    steps = max(product(each[:-1]) * ceil_div(each[-1], sharing.in_step) / sharing.parts, 1)
    entering, combining, finishing = traits.instructions
    per_load = shape.planes * 4 + 4 + values * sharing.run * (1 + entering + combining)
    shuffles = (sharing.group.bit_length() - 1) * values * (combining + len(reduction.monoid.types))
    instructions = loads * per_load + shuffles + values * (finishing + 3) + len(axes) * (25 if is_static else 100)
    length = sharing.run * shape.channels * reduction.element_bytes
    at_once = loads if steps <= UNROLLED_STEPS and is_static else min(loads, sharing.in_step)
    jobs = product(axis.out for axis in axes) * sharing.parts * sharing.group / values
    warps, memory_bytes = shape.threads / WARP, plane_bytes([reduction])
    spread = max(min(LOADS_IN_A_STEP, each[-1]) * length * WARP / LINE_BYTES, 1) if shape.channels == 1 else 4
    passes = (loads * spread + 1) * shape.planes
    registers = 30 + values * 2 + at_once * shape.planes * max(length / 4, 1)
    counts = instructions * warps, passes * warps, memory_bytes / jobs * shape.threads, loads / at_once
    return Estimate(
        Block(shape.threads, min(registers, 255), 0, *counts),
        jobs / shape.threads,
        memory_bytes,
        at_once * values * sharing.run,
    )


def _offer(reduction: WindowReduction) -> Offer:
    sharing, parts = WindowSplit(reduction.axes, reduction), len(reduction.monoid.types)
    longest = min(
        row_run(reduction, channel_count(reduction.axes), row_shift(reduction)), RUN_BYTES // reduction.element_bytes
    )
    may_be_block = not isinstance(sharing.group, int) or sharing.group == THREADS
    shapes = [
        ThreadShare(planes, channels, threads)
        for planes, channels in itertools.product((1, 2, 4, 8), (1, 2, 4, 8))
        if channels <= longest
        and (planes == channels == 1 or planes * channels * parts * max(sharing.run // 2, 1) <= _MOST_VALUES)
        for threads in ((THREADS,) if may_be_block and sharing.is_whole_row else (64, THREADS))
    ]

    def candidate(shape: ThreadShare) -> Candidate:
        label = f"{shape.planes} planes and {shape.channels} channels a thread, {shape.threads} threads"
        return Candidate(label, partial(_build, reduction, shape), _estimate(reduction, shape))

    return Offer("by lanes", list(map(candidate, shapes)), reduction)


def _build(reduction: WindowReduction, shape: ThreadShare, kernel: LaunchSequence) -> None:
    CooperativeKernel(reduction, shape, kernel).build()


def whole_planes(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage)
    require([axis.is_global for axis in spatial(reduction.axes)] == [True], "the window is not the whole plane")
    return _offer(reduction)


def bins(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.ROUTED)
    visits = product(axis.visits for axis in reduction.axes)
    allowed = MOST_VISITS if len(spatial(reduction.axes)) == 1 else _MOST_VISITS
    require(visits <= allowed or reduction.is_routed_by_index, "the windows overlap too much")
    return _offer(reduction)
