"""One very long axis on the CPU, a block of outputs at a time, at a cost that does not grow with the window."""

from __future__ import annotations

from functools import partial

from ...algorithms.scan import Line, Middle, Slots, one_line, scan_block
from ...analysis.reduction import WindowReduction
from ...instruction_sets import Processor
from ...ir.builder import within
from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, least
from ...ir.monoid import LONGEST_FLOAT32_RUN
from ...ir.stage import Stage
from ...shared.access import load_state
from ...shared.rules import Split
from ...shared.splitting import MOST_VISITS, Blocks, in_blocks, long_window
from ...window import Axis, channel_count
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.transfer import Reader, Writer

_VECTORS_PER_BLOCK = 256  # a block has up to twice this many, and its suffix totals stay in L1
_VECTORS_PER_ITEM = 1024


class _LaneScan:
    """The axis lies along the lanes, so each vector gets a prefix scan by shifts of 1, 2, 4 and so on."""

    def __init__(self, lanes: Lanes, reduction: WindowReduction, axis: Axis, blocks: Blocks) -> None:
        self.lanes, self.builder, self.reduction, self.axis, self.blocks = lanes, lanes.builder, reduction, axis, blocks
        self.suffixes = lanes.allocate_state("suffixes", blocks.length)

    def windows(self, plane: Int, block: Int, start: Int, outputs: Int) -> None:
        lanes, builder, blocks, axis = self.lanes, self.builder, self.blocks, self.axis
        row, origin = Reader(lanes, self.reduction).row([plane]), builder.let("origin", axis.origin(start))
        suffix = lanes.accumulator()
        with builder.loop("vector", blocks.length // lanes.count) as vector:
            at = builder.let("at", blocks.length - (vector + 1) * lanes.count)
            taps = lanes.padded(row, origin + at, 0, axis.size)
            lanes.store_state(self.suffixes, at, lanes.scanned(taps, suffix, backward=True))
        core = load_state(builder, [tensor.pointer for tensor in blocks.cores], plane * blocks.count + block)
        prefix = builder.copy_state("prefix", lanes.converted(core or lanes.monoid.identity))
        far = builder.let("far", origin + (axis.kernel - blocks.extra))
        with builder.loop("vector", ceil_div(blocks.extra - 1, lanes.count)) as vector:
            shared = least(far + (blocks.extra - 1), axis.size)
            lanes.scanned(lanes.padded(row, far + vector * lanes.count, 0, shared), prefix)

        def totals(column: Int, may_overrun: bool) -> State:
            taps = lanes.padded(row, builder.let("last_tap", axis.origin(column) + (axis.kernel - 1)), 0, axis.size)
            return lanes.combine(lanes.load_state(self.suffixes, column - start), lanes.scanned(taps, prefix))

        Writer(lanes, self.reduction).write_row([plane], totals, start, outputs)


class _ChannelScan:
    """The channels lie along the lanes, so each lane runs a scan of its own."""

    def __init__(self, lanes: Lanes, reduction: WindowReduction, axis: Axis, blocks: Blocks) -> None:
        self.lanes, self.reduction, self.axis, self.blocks = lanes, reduction, axis, blocks
        self.slots, self.channels = lanes.allocate_state("slots", blocks.length * lanes.count), reduction.sizes[-1]

    def _vector(self, plane: Int, block: Int, start: Int, outputs: Int, channel: Int, left: Int | None) -> None:
        lanes, blocks, origin = self.lanes, self.blocks, self.axis.origin(start)
        reader, writer = Reader(lanes, self.reduction), Writer(lanes, self.reduction)
        offset = (plane * blocks.count + block) * self.channels + channel
        core = tuple(lanes.load_tensor(tensor, offset, left is not None) for tensor in blocks.cores)

        def finish(output: Int, total: State) -> None:
            writer.write_row([plane, start + output], lambda *_: total, channel, lanes.count if left is None else left)

        line = Line(
            lambda tap: within(origin + tap, self.axis.size),
            lambda tap: reader.row([plane, origin + tap])(channel, left is not None),
        )
        slots = Slots(
            lambda output, state: lanes.store_state(self.slots, output * lanes.count, state),
            lambda output: lanes.load_state(self.slots, output * lanes.count),
            finish,
        )
        middle = Middle(core or lanes.identity(), blocks.between * blocks.length, blocks.extra)
        scan_block(lanes, one_line(line, slots), blocks.length, outputs, middle=middle)

    def windows(self, plane: Int, block: Int, start: Int, outputs: Int) -> None:
        self.lanes.each_vector(self.channels, partial(self._vector, plane, block, start, outputs))


def _block_length(lanes: Lanes, axis: Axis) -> int:
    """A block length that nearly divides the window. A short window is one block, and needs no pass for the middle."""
    usual = _VECTORS_PER_BLOCK if lanes.for_run_of(None) is lanes else LONGEST_FLOAT32_RUN // 2
    vectors = (axis.kernel - 1) // lanes.count
    return lanes.count * (vectors // max(vectors // usual, 1))


def long_axis(stage: Stage, processor: Processor) -> Split:
    reduction, axis = long_window(stage)
    kernel, count = CpuFunction(processor), min(processor.vector_bytes // lane_bytes(reduction.monoid), MOST_VISITS)
    builder, lanes = kernel.builder, Lanes(kernel, reduction.monoid, count, unrolled=False)
    is_contiguous = len(reduction.axes) == 1
    length = _block_length(lanes, axis) if is_contiguous else MOST_VISITS
    blocks = in_blocks(reduction, axis, length)
    scan = (_LaneScan if is_contiguous else _ChannelScan)(lanes, reduction, axis, blocks)
    with kernel.each_of(
        reduction.planes * blocks.count,
        ceil_div(_VECTORS_PER_ITEM * count, length) if is_contiguous else 1,
        length * channel_count(reduction.axes),
    ) as number:
        plane, block = builder.split("block", number, [reduction.planes, blocks.count])
        start = builder.let("start", block * length)
        scan.windows(plane, block, start, builder.let("outputs", least(axis.out - start, length)))
    return Split([*blocks.stages, kernel])
