"""Global pooling on the CPU: each lane of the result is one plane."""

from __future__ import annotations

from schedules.access import Access
from schedules.cpu.kernel import CpuKernel
from schedules.cpu.lanes import Lanes, Row
from schedules.ir import Expr, State
from schedules.rules import as_pool, only_reduction, require
from schedules.task import KernelTask
from schedules.window import Int, Whole, ceil_div, least

_CHAINS = 4  # independent accumulators, to hide the latency of combining
_STEPS_PER_BLOCK = 128  # blocks are summed apart, which keeps long sums accurate
_SMALL_PLANE = 4096


def _fold_plane(lanes: Lanes, row: Row, size: Int, total: State) -> None:
    builder, step_size = lanes.builder, _CHAINS * lanes.count
    steps = builder.let("steps", size // step_size)
    with builder.loop("block", ceil_div(steps, _STEPS_PER_BLOCK)) as block:
        first = builder.let("first", block * _STEPS_PER_BLOCK * step_size)
        chains = [builder.copy_state("chain", row(first + chain * lanes.count, False)) for chain in range(_CHAINS)]
        with builder.loop("step", least(steps - block * _STEPS_PER_BLOCK, _STEPS_PER_BLOCK) - 1) as step:
            for number, chain in enumerate(chains):
                lanes.update(chain, row(first + (step + 1) * step_size + number * lanes.count, False))
        lanes.update(total, lanes.combine(lanes.combine(*chains[:2]), lanes.combine(*chains[2:])))
    lanes.fold_run(row, steps * step_size, size - steps * step_size, total)


def whole_planes(task: KernelTask, vector_bytes: int) -> CpuKernel:
    reduction = only_reduction(task)
    require(len(reduction.axes) == 1 and isinstance(reduction.axes[0], Whole), "the window is not a contiguous plane")
    require(reduction.monoid.commutative, "the reducer does not commute")
    kernel, size = CpuKernel(task), reduction.axes[0].size
    builder, access = kernel.builder, Access(kernel.builder, as_pool(task), reduction, kernel.pointers)
    width = max(dtype.nbytes for dtype in reduction.monoid.types)
    lanes = Lanes(kernel, access, vector_bytes // width)
    # Large planes are items of their own, so that a few of them still spread over the threads.
    group = least(1 + _SMALL_PLANE * lanes.count // size, lanes.count)
    with kernel.each_item(ceil_div(task.planes, group)) as item:
        first = builder.let("first", item * group)
        planes = builder.let("planes_here", least(task.planes - first, group))

        def fill(lane: Int, total: State) -> None:
            def position(column: Int) -> Expr:
                return lanes.counting_from(column, reduction.position.type)

            offset = builder.let("input", (first + lane) * size)
            _fold_plane(lanes, lanes.input_row(offset, position, lambda _: None, ahead=0), size, total)

        results = access.results(
            lanes.fold_lanes(planes, fill),
            lambda operand: lanes.load(operand, first, may_overrun=True),
            lambda: lanes.plane_numbers(first),
            lambda: access.count([0]),
            lanes.count,
        )
        lanes.store_state(access.outputs, first, results, planes)
    return kernel
