"""Global pooling on the CPU: each lane of the result is one plane."""

from __future__ import annotations

from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, least, most
from ...ir.stage import Stage, require
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes, Row, lane_bytes
from ..vectors.transfer import Reader, Writer

_CHAINS = 4  # independent accumulators, to hide the latency of combining
_STEPS_PER_BLOCK = 64  # each block is summed separately, which keeps long sums accurate
_SMALL_PLANE = 4096


def _fold_plane(lanes: Lanes, row: Row, size: Int) -> State:
    builder, step_size = lanes.builder, _CHAINS * lanes.count
    steps = builder.let("steps", size // step_size)

    def fold_block(block: Int) -> State:
        builder.checkpoint(_STEPS_PER_BLOCK * _CHAINS)
        first = builder.let("first", block * _STEPS_PER_BLOCK * step_size)
        chains = [builder.copy_state("chain", row(first + chain * lanes.count, False)) for chain in range(_CHAINS)]
        with builder.loop("step", least(steps - block * _STEPS_PER_BLOCK, _STEPS_PER_BLOCK) - 1) as step:
            for number, chain in enumerate(chains):
                lanes.update(chain, row(first + (step + 1) * step_size + number * lanes.count, False))
        return lanes.combine(lanes.combine(*chains[:2]), lanes.combine(*chains[2:]))

    rest = lanes.fold_run(row, steps * step_size, size - steps * step_size, step_size)
    if isinstance(steps, int) and not steps:
        return rest
    return lanes.combine(lanes.fold(ceil_div(steps, _STEPS_PER_BLOCK), fold_block), rest)


def whole_planes(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage)
    require(len(reduction.axes) == 1 and reduction.axes[0].is_global, "the window is not a contiguous plane")
    require(reduction.monoid.commutative, "the reducer does not commute")
    kernel, size = CpuFunction(processor), reduction.axes[0].size
    builder, lanes = (
        kernel.builder,
        Lanes(kernel, reduction.monoid, processor.vector_bytes // lane_bytes(reduction.monoid)),
    )
    reader, writer = Reader(lanes, reduction), Writer(lanes, reduction, lanes_along=0)
    # A large plane is a work item of its own, so that even a few of them spread over the threads.
    group = least(1 + _SMALL_PLANE * lanes.count // most(size, 1), lanes.count)
    with kernel.each_item(ceil_div(reduction.planes, group), _CHAINS * group) as item:
        first = builder.let("first", item * group)
        planes = builder.let("planes_here", least(reduction.planes - first, group))
        totals = lanes.fold_lanes(planes, lambda lane: _fold_plane(lanes, reader.row([first + lane]), size))
        writer.write_row([0], lambda column, may_overrun: totals, first, planes)
    return kernel
