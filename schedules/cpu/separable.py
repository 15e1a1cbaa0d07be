"""The fast CPU rule: one vectorised pass per axis, over tiles that stay in cache."""

from __future__ import annotations

from collections.abc import Sequence

from hidet.ir import dtypes, expr

from schedules.access import Access
from schedules.cpu import across, along
from schedules.cpu.kernel import CpuKernel
from schedules.cpu.lanes import SHUFFLE_GROUP_BYTES, Lanes
from schedules.cpu.optimistic import assuming_no_nan
from schedules.cpu.tile import Buffer, Range, Stage, Tile
from schedules.ir import call
from schedules.rules import as_pool, require
from schedules.task import KernelTask, Monoid, Reduction
from schedules.window import Axis, Int, Sliding, ceil_div, least, product, round_up

TILE_BYTES = 8 << 10  # a quarter of a typical L1 cache, leaving room for the rows streaming through
ROW_BYTES = 16 << 10  # longer rows are cut
WIDE_TILE_BYTES = 1 << 20  # wide windows need taller tiles; this keeps them near L2
MAX_SCRATCH_BYTES = 12 << 20
_MAX_INLINED_LOADS = 9
_RUN_TIME_ROWS = 8


def _overlap(axis: Axis) -> int:
    return max(axis.extent - axis.stride, 0) if isinstance(axis, Sliding) and not axis.oversized else 0


def _reads(axis: Axis, outputs: int) -> int:
    span = axis.span(outputs) or outputs
    return int(min(span, axis.size) if axis.is_static else span)


def _even_split(axis: Axis, extent: int, unit: int) -> int:
    if axis.is_static:
        extent = ceil_div(axis.out, ceil_div(axis.out, extent))
    return int(round_up(extent, unit))


def _tile_extents(reduction: Reduction, lanes: int) -> list[int]:
    """Outputs per tile: planes, then each axis."""
    axes, first_pass = reduction.axes, reduction.pass_order()[0]
    state_bytes = sum(dtype.nbytes for dtype in reduction.monoid.types)
    last, row_limit, halo_share = axes[-1], ROW_BYTES // state_bytes // (1 if axes[-1].is_static else 2), 4
    while True:
        columns = max(row_limit * 64 // _reads(last, 64) if isinstance(last, Sliding) else row_limit, lanes)
        columns = _even_split(last, max(columns, halo_share * _overlap(last)), lanes)
        extents = [min(columns, last.out) if last.is_static else columns]
        size = state_bytes * max(_reads(last, extents[0]), lanes)
        for index in range(len(axes) - 2, -1, -1):
            axis = axes[index]
            unit = axis.kernel if isinstance(axis, Sliding) and across.is_scanned(axis) else 1
            extent = max(TILE_BYTES // size, 1 if index == first_pass else halo_share * _overlap(axis), 1)
            if not last.is_static and index == len(axes) - 2:
                extent = max(extent, _RUN_TIME_ROWS)
            extent = _even_split(axis, extent, unit)
            # Only a scan through memory writes the rows of a last block that lie past the output.
            extents.insert(0, min(extent, axis.out) if axis.is_static and unit <= across.MAX_REGISTER_SCAN else extent)
            size *= extents[0] if index == first_pass else _reads(axis, extents[0])
        if size <= WIDE_TILE_BYTES or row_limit <= 4 * lanes:
            return [max(TILE_BYTES // size, 1), *extents]
        row_limit //= 2
        halo_share = 4 if row_limit > 16 * lanes else 1


def _lane_count(reduction: Reduction, vector_bytes: int) -> int:
    """The host's width, less for rows that would leave most of it idle."""
    width, last = max(dtype.nbytes for dtype in reduction.monoid.types), reduction.axes[-1]
    while vector_bytes > SHUFFLE_GROUP_BYTES and along.is_shuffled(last) and last.is_static:
        if last.out * width > vector_bytes // 2:
            break
        vector_bytes //= 2
    return int(vector_bytes // width)


def _buffered(tile: Tile, stage: Stage) -> Stage:
    return Buffer(tile).fill(stage) if stage.buffer is None and tile.fits_scratch else stage


def _across(tile: Tile, index: int, stage: Stage, gap: int, aligned: bool) -> Stage:
    """Unless tiles are `aligned` to whole blocks of a scan, a scan's order of combining depends on the tile."""
    axis = tile.axes[index]
    if stage.loads > 1 and _overlap(axis) and stage.loads * (axis.max_taps() or 0) > _MAX_INLINED_LOADS:
        stage = _buffered(tile, stage)
    bounded = all(span.bound is not None for at, span in enumerate(tile.ranges) if at != index + 1)
    if bounded and isinstance(axis, Sliding) and across.is_scanned(axis):
        if axis.kernel <= across.MAX_REGISTER_SCAN and (aligned or tile.lanes.monoid.idempotent):
            return across.scanned_in_registers(tile, index, stage, gap)
        if aligned:
            return across.scanned(tile, index, stage, gap)
    if across.is_unrolled(axis):
        return across.unrolled(tile, index, stage)
    return across.swept(tile, index, stage, gap) if bounded else across.looped(tile, index, stage)


def _along(tile: Tile, stage: Stage) -> Stage:
    axis = tile.axes[-1]
    if along.is_shuffled(axis):
        require(tile.fits_scratch, "the rows that a tile reads have no bound")
        return along.shuffled(tile, stage)
    if stage.loads > 1:
        stage = _buffered(tile, stage)
    if along.is_spread(axis, tile.lanes):
        return along.spread(tile, stage)
    require(axis.step == 1, "the last axis is dilated, and strided too far for shuffles")
    require(tile.lanes.monoid.commutative, "the last axis needs a fold across lanes, and the reducer does not commute")
    return along.folded(tile, stage)


def _reduce(tile: Tile, aligned: bool) -> None:
    order, last = tile.access.reduction.pass_order(), len(tile.axes) - 1
    stage = tile.read_input()
    for step, index in enumerate(order):
        if index == last:
            stage = _along(tile, stage)
            stage = _buffered(tile, stage) if step + 1 < len(order) else stage
        else:
            gap = along.padding_gap(tile.axes[last]) if order[step + 1 : step + 2] == [last] else 0
            stage = _across(tile, index, stage, gap, aligned)
    tile.write_output(stage)


def _ranges(kernel: CpuKernel, tiles: Sequence[Int], extents: Sequence[int], outs: Sequence[Int]) -> list[Range]:
    ranges = []
    for tile, extent, out in zip(tiles, extents, outs, strict=True):
        start = kernel.builder.let("start", 0 if isinstance(out, int) and out <= extent else tile * extent)
        even = extent == 1 or (isinstance(out, int) and out % extent == 0)
        length = extent if even else kernel.builder.let("length", least(out - start, extent))
        ranges.append(Range(start, length, extent))
    return ranges


def separable(task: KernelTask, vector_bytes: int) -> CpuKernel:
    pool = as_pool(task)
    kernel, siblings = CpuKernel(task), pool.reductions
    builder = kernel.builder
    plans = [_tile_extents(reduction, _lane_count(reduction, vector_bytes)) for reduction in siblings]
    extents = max(plans, key=lambda plan: product(plan[1:]))
    outs = [task.planes, *(axis.out for axis in siblings[0].axes)]
    counts = [ceil_div(out, extent) for out, extent in zip(outs, extents, strict=True)]
    prepared = builder.var("prepared", dtypes.int64, -1)
    combines = [any(axis.max_taps() != 1 for axis in reduction.axes) for reduction in siblings]
    shortcuts = [assuming_no_nan(r.monoid) if needed else None for r, needed in zip(siblings, combines, strict=True)]
    hopeful = builder.var("hopeful", dtypes.boolean, call("can_notice_nan")) if any(shortcuts) else False
    with kernel.each_item(product(counts)) as item:
        # Column tiles change slowest, because gaps and tables are set up again for each.
        named = [builder.let("tiles", count) for count in (counts[-1], *counts[:-1])]
        column_tile, *others = builder.split("tile", item, named)
        new_columns = builder.var("new_columns", dtypes.boolean, prepared != column_tile)
        builder.assign(prepared, column_tile)
        ranges = _ranges(kernel, [*others, column_tile], extents, outs)

        def compute(monoids: Sequence[Monoid | None]) -> None:
            kernel.scratch_bytes = 0  # both versions lay scratch out alike, so they share its set-up
            for reduction, monoid in zip(siblings, monoids, strict=True):
                access = Access(builder, pool, reduction, kernel.pointers)
                lanes = Lanes(kernel, access, _lane_count(reduction, vector_bytes), monoid)
                _reduce(Tile(lanes, ranges, new_columns), aligned=len(siblings) == 1)

        if hopeful is not False:
            with builder.when(hopeful):
                compute(shortcuts)
                builder.assign(hopeful, expr.LogicalNot(call("met_nan")))
        with builder.when(hopeful is False or expr.LogicalNot(hopeful)):
            compute([None] * len(siblings))
    require(kernel.scratch_bytes <= MAX_SCRATCH_BYTES, f"a tile needs {kernel.scratch_bytes} bytes of scratch memory")
    return kernel
