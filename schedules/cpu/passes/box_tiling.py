"""How many outputs of a box a tile holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...analysis.reduction import WindowReduction
from ...instruction_sets import Processor
from ...ir.integers import Int, ceil_div, least, most, product, round_up
from ...ir.stage import require
from ...window import Axis
from ..tiles.loop import Tiling, even_extent
from ..vectors.lanes import SHUFFLE_GROUP_BYTES, lane_bytes
from ..vectors.transfer import element_cost
from . import inner_axis, outer_axis

_TILES_IN_L1 = 4  # a tile takes this fraction of L1, which leaves room for the rows that stream through
_ROWS_IN_L1 = 2  # a row and its result must fit in L1 together; longer rows are cut
_TILES_IN_L2 = 2  # a scan reads its input twice, so the input must stay in L2 beside the tile
_OUTPUTS_PER_SHARED_INPUT = 4  # a tile is this many times as long as its halo, so that halos add a quarter at most
_RUN_TIME_ROWS = 8  # rows of unknown length may be short, and a tile of one row would be all overhead
_NARROWEST_VECTORS = 4  # a narrower row costs more to set up than to compute
_NARROW_VECTORS = 16  # once rows are this narrow, a tile gives up height instead of width
# For a window of run-time size: the bytes of a tile's row, and the bytes that its scan's buffer aims at.
_ROW_BYTES, _SCAN_BYTES = 8 << 10, 384 << 10
_MOST_BUFFERED_TAPS = 1 << 20
_SAMPLED_OUTPUTS = 64  # enough to tell how many inputs an output takes


@dataclass(frozen=True)
class BoxTile:
    extents: list[int]  # the tile's outputs: its planes, then its length on each axis
    size: int  # in bytes, after the first pass
    repeats: float  # how many tiles, on average, read each element


def largest_tile(processor: Processor) -> int:
    """In bytes.

    Wide windows need tall tiles, and spilling a little from L2 is still faster than splitting the stage.
    """
    return max(processor.l2, 1 << 20)


def _reads(axis: Axis, outputs: int) -> int:
    span = axis.span(outputs) or outputs
    return int(min(span, axis.size) if axis.is_static else span)


def lane_count(reduction: WindowReduction, vector_bytes: int) -> int:
    """The host's vector width, or a narrower one for rows that would leave most lanes idle."""
    width, last = lane_bytes(reduction.monoid), reduction.axes[-1]
    while vector_bytes > SHUFFLE_GROUP_BYTES and inner_axis.is_shuffled(last) and last.is_static:
        if last.out * width > vector_bytes // 2:
            break
        vector_bytes //= 2
    return vector_bytes // width


def _tiling(reduction: WindowReduction, lanes: int, tile_bytes: int, row_limit: int, share: int) -> BoxTile:
    axes, first_pass, last = reduction.axes, reduction.pass_order()[0], reduction.axes[-1]
    if outer_axis.buffers(element_cost(reduction), axes[first_pass]):
        first_pass = -1  # the tile buffers the elements themselves
    if last.slides and (inner_axis.is_shuffled(last) or last.stride > 1):
        row_limit = max(row_limit * _SAMPLED_OUTPUTS // _reads(last, _SAMPLED_OUTPUTS), share * last.overlap)
    columns = even_extent(last.out, max(row_limit, lanes), lanes)
    extents = [min(columns, last.out) if last.is_static else columns]
    size = reduction.monoid.state_bytes * max(_reads(last, extents[0]), lanes)
    for index in range(len(axes) - 2, -1, -1):
        axis, unit = axes[index], outer_axis.scan_length(axes[index])
        extent = max(tile_bytes // size, 1 if index == first_pass else share * axis.overlap, 1)
        if not last.is_static and index == len(axes) - 2:
            extent = max(extent, _RUN_TIME_ROWS)
        extent = even_extent(axis.out, extent, unit)
        extents.insert(0, min(extent, axis.out) if axis.is_static else extent)
        size *= extents[0] if index == first_pass else _reads(axis, extents[0])
    repeats = product(
        1 + axis.overlap / (extent * axis.stride)
        for index, (axis, extent) in enumerate(zip(axes, extents, strict=True))
        if index != first_pass and axis.slides and not (axis.is_static and extent >= axis.out)
    )
    return BoxTile([max(tile_bytes // size, 1), *extents], size, repeats)


def tile_of(reduction: WindowReduction, lanes: int, processor: Processor) -> BoxTile:
    """The widest tile that stays in cache."""
    tile_bytes, row_bytes = (processor.l1 // n for n in (_TILES_IN_L1, _ROWS_IN_L1))
    if reduction.stored_view[-1].is_gathered:  # each tile copies its halo again, so it is taller, and lies in L2
        tile_bytes = processor.l2 // (4 * _TILES_IN_L2)
    row_limit = row_bytes // reduction.monoid.state_bytes // (1 if reduction.axes[-1].is_static else 2)
    while True:
        tiling = _tiling(reduction, lanes, tile_bytes, row_limit, _OUTPUTS_PER_SHARED_INPUT)
        is_narrow = row_limit <= _NARROW_VECTORS * lanes
        if is_narrow and tiling.size > largest_tile(processor):
            tiling = _tiling(reduction, lanes, tile_bytes, row_limit, 1)
        limit = largest_tile(processor) if is_narrow else processor.l2 // _TILES_IN_L2
        if tiling.size <= limit or row_limit <= _NARROWEST_VECTORS * lanes:
            return tiling
        row_limit //= 2


def block_tiling(axes: Sequence[Axis], size: int, lanes: int, fewest_rows: int = _RUN_TIME_ROWS) -> Tiling:
    """For a window along the rows, down one outer axis, or both, whose lengths may be known only at run time.

    A tile is a whole number of windows high. Each of its elements takes `size` bytes.
    """
    *outer, across = axes
    pooled = [axis for axis in outer if not axis.is_identity]
    require(len(pooled) <= 1, "there are too many axes")
    most_halo = (across.most_span(1) or 1) - 1
    widest = round_up(max(_ROW_BYTES // size, _OUTPUTS_PER_SHARED_INPUT * most_halo), lanes)
    width, capacity = most(_ROW_BYTES // size, _OUTPUTS_PER_SHARED_INPUT * across.overlap), widest
    extents: list[Int] = [1] * (len(outer) + 1)
    bounds = list(extents)
    for down in pooled:
        place, tallest = (
            1 + [axis is down for axis in outer].index(True),
            (down.taps_at_any_size() or 1) + _RUN_TIME_ROWS,
        )
        require(
            (tallest - _RUN_TIME_ROWS) * most_halo <= _MOST_BUFFERED_TAPS * across.dilation, "no tile stays in cache"
        )
        extents[place], bounds[place] = round_up(fewest_rows, down.full_taps), tallest
        capacity = max(_SCAN_BYTES // size * 8, tallest * (most_halo * 5 // 4 + 4 * lanes))
        width = least(width, most(_SCAN_BYTES // size // extents[place], _OUTPUTS_PER_SHARED_INPUT * across.overlap))
        width = least(most(width, lanes), capacity // extents[place] - across.overlap - 2 * lanes)
    width = round_up(ceil_div(across.out, ceil_div(across.out, width)), lanes)
    return Tiling([*extents, width], product(extents) * width, (), [*bounds, widest], capacity, math.inf)
