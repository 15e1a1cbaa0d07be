"""How many outputs the separable rule takes at a time."""

from __future__ import annotations

from dataclasses import dataclass

from ..analysis.reduction import Reduction
from ..instruction_sets import Processor
from ..integers import ceil_div, product, round_up
from ..window import Axis, Sliding
from . import across, along
from .across import overlap
from .lanes import SHUFFLE_GROUP_BYTES, lane_bytes
from .transfer import element_cost

_TILES_IN_FIRST_CACHE = 4  # which leaves room for the rows that stream through
_ROWS_IN_FIRST_CACHE = 2  # a row and what is made from it; longer rows are cut
_TILES_IN_SECOND_CACHE = 2  # a scan reads its input twice, so that must stay there too
_OUTPUTS_PER_SHARED_INPUT = 4  # along an axis, so that neighbouring tiles repeat a quarter of the work at most
_RUN_TIME_ROWS = 8  # rows of unknown length may be short, and a tile of one would be all overhead
_NARROWEST_VECTORS = 4  # of a row; with fewer, its set-up outweighs its work
_NARROW_VECTORS = 16  # below this, a tile gives up height before more width
_SAMPLED_OUTPUTS = 64  # enough to tell how many inputs an output takes


@dataclass(frozen=True)
class Tiling:
    extents: list[int]  # outputs: planes, then each axis
    size: int  # in bytes, after the first pass
    repeats: float  # how many tiles do the first pass's work on each element


def largest_tile(processor: Processor) -> int:
    """In bytes. Wide windows need tall tiles, and spilling a little from the second cache still beats a split."""
    return max(processor.second_cache, 1 << 20)


def _reads(axis: Axis, outputs: int) -> int:
    span = axis.span(outputs) or outputs
    return int(min(span, axis.size) if axis.is_static else span)


def _even_split(axis: Axis, extent: int, unit: int) -> int:
    if axis.is_static:
        extent = ceil_div(axis.out, ceil_div(axis.out, extent))
    return int(round_up(extent, unit))


def lane_count(reduction: Reduction, vector_bytes: int) -> int:
    """The host's width, less for rows that would leave most of it idle."""
    width, last = lane_bytes(reduction.monoid), reduction.axes[-1]
    while vector_bytes > SHUFFLE_GROUP_BYTES and along.is_shuffled(last) and last.is_static:
        if last.out * width > vector_bytes // 2:
            break
        vector_bytes //= 2
    return vector_bytes // width


def _tiling(reduction: Reduction, lanes: int, tile_bytes: int, row_limit: int, share: int) -> Tiling:
    axes, first_pass, last = reduction.axes, reduction.pass_order()[0], reduction.axes[-1]
    if across.buffers(element_cost(reduction), axes[first_pass]):
        first_pass = -1  # the elements themselves are kept
    if isinstance(last, Sliding) and (along.is_shuffled(last) or last.stride > 1):
        row_limit = max(row_limit * _SAMPLED_OUTPUTS // _reads(last, _SAMPLED_OUTPUTS), share * overlap(last))
    columns = _even_split(last, max(row_limit, lanes), lanes)
    extents = [min(columns, last.out) if last.is_static else columns]
    size = reduction.monoid.state_bytes * max(_reads(last, extents[0]), lanes)
    for index in range(len(axes) - 2, -1, -1):
        axis, unit = axes[index], across.scan_length(axes[index])
        extent = max(tile_bytes // size, 1 if index == first_pass else share * overlap(axis), 1)
        if not last.is_static and index == len(axes) - 2:
            extent = max(extent, _RUN_TIME_ROWS)
        extent = _even_split(axis, extent, unit)
        extents.insert(0, min(extent, axis.out) if axis.is_static else extent)
        size *= extents[0] if index == first_pass else _reads(axis, extents[0])
    repeats = product(
        1 + overlap(axis) / (extent * axis.stride)
        for index, (axis, extent) in enumerate(zip(axes, extents, strict=True))
        if index != first_pass and isinstance(axis, Sliding) and not (axis.is_static and extent >= axis.out)
    )
    return Tiling([max(tile_bytes // size, 1), *extents], size, repeats)


def tiling_of(reduction: Reduction, lanes: int, processor: Processor) -> Tiling:
    """The widest tile that stays in cache."""
    tile_bytes, row_bytes = (processor.first_cache // n for n in (_TILES_IN_FIRST_CACHE, _ROWS_IN_FIRST_CACHE))
    row_limit = row_bytes // reduction.monoid.state_bytes // (1 if reduction.axes[-1].is_static else 2)
    while True:
        tiling = _tiling(reduction, lanes, tile_bytes, row_limit, _OUTPUTS_PER_SHARED_INPUT)
        is_narrow = row_limit <= _NARROW_VECTORS * lanes
        if is_narrow and tiling.size > largest_tile(processor):
            tiling = _tiling(reduction, lanes, tile_bytes, row_limit, 1)
        limit = largest_tile(processor) if is_narrow else processor.second_cache // _TILES_IN_SECOND_CACHE
        if tiling.size <= limit or row_limit <= _NARROWEST_VECTORS * lanes:
            return tiling
        row_limit //= 2
