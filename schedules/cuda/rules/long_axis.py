"""One very long axis on CUDA: each thread scans a block of outputs, at a cost that does not grow with the window."""

from __future__ import annotations

from functools import partial

from hidet.ir import dtypes

from ...algorithms.scan import Line, Middle, Slots, one_line, scan_block
from ...analysis.reduction import WindowReduction
from ...ir.builder import all_of, within
from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, least, product
from ...ir.stage import Stage, require
from ...shared.access import Access, load_state, store_state
from ...shared.rules import Split
from ...shared.splitting import Blocks, in_blocks, long_window
from ...window import Axis, channel_count
from ..cost import GpuModel
from ..kernel import SHARED_BYTES, THREADS, Candidate, LaunchSequence, Offer

# Short enough to sum in float32. The length is odd, so that threads hit different shared-memory banks.
_LONGEST_BLOCK = 31


def _build(reduction: WindowReduction, axis: Axis, blocks: Blocks, kernel: LaunchSequence) -> None:
    length, is_contiguous = blocks.length, len(reduction.axes) == 1
    extents = [reduction.planes, blocks.count, channel_count(reduction.axes)]
    builder, block, thread = kernel.launch(ceil_div(product(extents), THREADS), THREADS, dtypes.int64)
    access, block = Access(builder, reduction), builder.let("block", block)
    shared = [builder.array("slots", dtype, THREADS * length, shared=True) for dtype in reduction.monoid.types]

    def place(thread: Int) -> tuple[Int, Int, list[Int]]:
        """A thread's plane, its first output, and its channel if there are any."""
        plane, number, channel = builder.split("at", builder.let("number", block * THREADS + thread), extents)
        return plane, builder.let("start", number * length), [] if is_contiguous else [channel]

    def keep(output: Int, state: State) -> None:
        store_state(builder, shared, thread * length + output, state)

    plane, start, channel = place(thread)
    with builder.when(plane < reduction.planes):
        origin = builder.let("origin", axis.origin(start))
        line = Line(
            lambda tap: within(origin + tap, axis.size), lambda tap: access.read(plane, [origin + tap, *channel])
        )
        finish = keep if is_contiguous else lambda output, total: access.write(plane, [start + output, *channel], total)
        slots = Slots(keep, lambda output: load_state(builder, shared, thread * length + output), finish)
        core = load_state(builder, [tensor.pointer for tensor in blocks.cores], block * THREADS + thread)
        middle = Middle(core or access.identity(), blocks.between * length, blocks.extra)
        outputs = builder.let("outputs", least(axis.out - start, length))
        scan_block(access, one_line(line, slots), length, outputs, unroll=4, middle=middle)
    if is_contiguous:  # the results go through shared memory, so that the stores are coalesced
        builder.do("barrier")
        with builder.loop("turn", length, unroll=1) as turn:
            slot = builder.let("slot", turn * THREADS + thread)
            plane, start, _ = place(slot // length)
            output = builder.let("output", start + slot % length)
            with builder.when(all_of(plane < reduction.planes, output < axis.out)):
                access.write(plane, [output], load_state(builder, shared, slot))


def long_axis(stage: Stage, card: GpuModel) -> Split:
    reduction, axis = long_window(stage)
    room = min(SHARED_BYTES // (THREADS * reduction.monoid.state_bytes), _LONGEST_BLOCK)
    require(room >= 3, "the reducer's state is too large for shared memory")
    blocks = in_blocks(reduction, axis, room - 1 + room % 2)
    scan = Candidate(f"blocks of {blocks.length}", partial(_build, reduction, axis, blocks))
    return Split([*blocks.stages, Offer("blocks", [scan])])
