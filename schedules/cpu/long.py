"""One very long axis on the CPU, a block of outputs at a time, at a cost that does not grow with the window."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..access import load_state
from ..expressions import Expr, State, call
from ..instruction_sets import Processor
from ..integers import Int, least, most, round_up
from ..ir import within
from ..reduction import Reduction
from ..rules import Split
from ..scan import Line, Middle, Slots, one_line, scan_block
from ..splitting import MOST_VISITS, Blocks, in_blocks, long_window
from ..stage import Stage
from ..window import Sliding, channel_count
from .kernel import CpuKernel
from .lanes import Lanes, Row, lane_bytes
from .transfer import Reader, Writer

_VECTORS_PER_BLOCK = 16  # enough to hide a block's set-up, and few enough for float32 sums
_BLOCKS_PER_ITEM = 16


class _Contiguous:
    """The axis lies along the lanes, so each vector is scanned by shifts of 1, 2, 4 and so on."""

    def __init__(self, lanes: Lanes, reduction: Reduction, axis: Sliding, blocks: Blocks) -> None:
        self.lanes, self.builder, self.reduction, self.axis, self.blocks = lanes, lanes.builder, reduction, axis, blocks
        self.far_length = round_up(blocks.extra - 1 + blocks.length, lanes.count)
        self.near, self.far = (lanes.allocate_state("scan", n + lanes.count) for n in (blocks.length, self.far_length))

    def _copy(self, row: Row, first: Int, length: int, parts: Sequence[Expr]) -> None:
        lanes, builder = self.lanes, self.builder
        low = builder.let("low", most(first, 0))
        real = builder.let("real", least(first + length, self.axis.size) - low)
        with builder.when(real < length), builder.loop("vector", length // lanes.count) as vector:
            lanes.store_state(parts, vector * lanes.count, lanes.identity())
        lanes.each_vector(
            most(real, 0),
            lambda at, left: lanes.store_state(parts, low - first + at, row(low + at, left is not None), left),
        )

    def _scan(self, parts: Sequence[Expr], length: int, start: State, backward: bool) -> None:
        lanes, count, carry = self.lanes, self.lanes.count, self.builder.copy_state("carry", start)

        def joined(own: State, other: State) -> State:
            return lanes.combine(own, other) if backward else lanes.combine(other, own)

        with self.builder.loop("vector", length // count) as vector:
            at = length - count - vector * count if backward else vector * count
            state = lanes.load_state(parts, at)
            for shift in (1 << level for level in range(count.bit_length() - 1)):
                pair, skipped = (
                    ((state, lanes.identity()), shift) if backward else ((lanes.identity(), state), count - shift)
                )
                state = joined(state, lanes.shuffle(*pair, range(skipped, skipped + count)))
            state = joined(state, carry)
            lanes.store_state(parts, at, state)
            self.builder.assign_state(
                carry, tuple(call("lane_of", part, 0 if backward else count - 1) for part in state)
            )

    def windows(self, plane: Int, block: Int, start: Int, outputs: Int) -> None:
        lanes, blocks, row = self.lanes, self.blocks, Reader(self.lanes, self.reduction).row([plane])
        core = load_state(self.builder, [tensor.pointer for tensor in blocks.cores], plane * blocks.count + block)
        origin = self.builder.let("origin", self.axis.origin(start))
        self._copy(row, origin, blocks.length, self.near)
        self._scan(self.near, blocks.length, lanes.identity(), backward=True)
        self._copy(row, origin + (blocks.between + 1) * blocks.length, self.far_length, self.far)
        self._scan(self.far, self.far_length, lanes.converted(core or lanes.monoid.identity), backward=False)

        def totals(column: Int, may_overrun: bool) -> State:
            suffix = lanes.load_state(self.near, column - start)
            return lanes.combine(suffix, lanes.load_state(self.far, column - start + (blocks.extra - 1)))

        Writer(lanes, self.reduction).write_row([plane], totals, start, outputs)


class _Channels:
    """Each lane is a channel, and scans on its own."""

    def __init__(self, lanes: Lanes, reduction: Reduction, axis: Sliding, blocks: Blocks) -> None:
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


def long_axis(stage: Stage, processor: Processor) -> Split:
    reduction, axis = long_window(stage)
    kernel, count = CpuKernel(processor), min(processor.vector_bytes // lane_bytes(reduction.monoid), MOST_VISITS)
    builder, lanes = kernel.builder, Lanes(kernel, reduction.monoid, count, unrolled=False)
    is_contiguous = len(reduction.axes) == 1
    length = count * min((axis.kernel - 1) // count, _VECTORS_PER_BLOCK) if is_contiguous else MOST_VISITS
    blocks = in_blocks(reduction, axis, length)
    scan = (_Contiguous if is_contiguous else _Channels)(lanes, reduction, axis, blocks)
    with kernel.each_of(
        reduction.planes * blocks.count,
        _BLOCKS_PER_ITEM if is_contiguous else 1,
        length * channel_count(reduction.axes),
    ) as number:
        plane, block = builder.split("block", number, [reduction.planes, blocks.count])
        start = builder.let("start", block * length)
        scan.windows(plane, block, start, builder.let("outputs", least(axis.out - start, length)))
    return Split([*blocks.stages, kernel])
