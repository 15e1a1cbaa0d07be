"""The pass for a box: a window with no weights or footprint, which is reduced one axis at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction, reductions_of
from ...instruction_sets import Processor
from ...ir.builder import TooLongError, is_half
from ...ir.expressions import uses
from ...ir.integers import product
from ...ir.stage import Declined, Stage, require
from ...shared.splitting import has_many_visits
from ...window import spatial
from ..kernel import MOST_STATEMENTS, CpuFunction
from ..tiles.buffer import buffered
from ..tiles.loop import Chain, Tiling, full_lanes, in_tiles, pass_rule
from ..tiles.tile import Pass, Rows, Tile
from . import inner_axis, outer_axis
from .box_tiling import block_tiling, lane_count, largest_tile, tile_of

_FEW_VECTORS = 2  # with this many vectors of channels, a partly idle last one matters little
_TALL_ROWS = 8  # a tile with this many rows amortises the set-up of its tables
_MOST_REPEATS = 2  # if halos repeat more work than this, a pass over memory for each axis is cheaper


def _along(tile: Tile, rows: Rows) -> tuple[str, Rows]:
    axis, monoid = tile.axes[-1], tile.lanes.monoid
    if axis.has_run_time_length:
        return inner_axis.order_of(axis, monoid), inner_axis.of_run_time_length(tile, rows)
    if inner_axis.is_shuffled(axis):
        require(tile.fits_scratch, "the rows that a tile reads have no bound")
        return inner_axis.order_of(axis, monoid), inner_axis.shuffled(tile, rows)
    require(not has_many_visits(axis), outer_axis.VISITS_EVERY_TAP)
    is_spread = inner_axis.is_spread(axis, tile.lanes)
    rows = buffered(tile, rows) if rows.loads > 1 and (tile.has_passed or is_spread) else rows
    if is_spread:
        return outer_axis.FOLD, inner_axis.spread(tile, rows)
    if axis.step == 1 and monoid.commutative and not (axis.slides and axis.stride == 1):
        return "lanes", inner_axis.folded(tile, rows)
    return outer_axis.FOLD, inner_axis.gathered(tile, rows)


class BoxPass(Pass):
    """If it `has_aligned_tiles`, each starts where a block of its scans does."""

    def __init__(self, reduction: WindowReduction, has_aligned_tiles: bool) -> None:
        super().__init__(reduction.axes, reduction.monoid)
        self._order, self._has_aligned_tiles = reduction.pass_order(), has_aligned_tiles

    def run(self, tile: Tile, source: Rows) -> Rows:
        rows, order, last = source, self._order, len(self.axes) - 1
        for step, index in enumerate(order):
            if index == last:
                method, rows = _along(tile, rows)
                outer_axis.note_order(tile, self.axes[last], method)
                rows = buffered(tile, rows) if step + 1 < len(order) else rows
            else:
                gap = inner_axis.padding_gap(self.axes[last]) if order[step + 1 : step + 2] == [last] else 0
                rows = outer_axis.best_pass(tile, index, rows, gap, self._has_aligned_tiles)
        return rows


def _with_merged_channels(siblings: Sequence[WindowReduction], processor: Processor) -> Sequence[WindowReduction]:
    """A few channels that would leave lanes idle, as in a colour image, join the rows."""
    for reduction in siblings:
        lanes = full_lanes(reduction, processor)
        if not reduction.merges_channels(_FEW_VECTORS * lanes) or reduction.sizes[-1] % lanes == 0:
            return siblings
        axis = reduction.with_channels_in_rows().axes[-1]
        if not (axis.has_run_time_length or (reduction.axes[-2].slides and inner_axis.is_shuffled(axis))):
            return siblings
    return [reduction.with_channels_in_rows() for reduction in siblings]


@pass_rule(10)
def moving_windows(stage: Stage, processor: Processor) -> CpuFunction:
    """A box of stride 1 whose size is known only at run time. It combines in the same order as `separable`."""
    reduction = only_reduction(stage, Feature.MOVING)
    require(reduction.features, "the window's length is fixed")
    require(all(a.has_run_time_length or a.is_identity for a in reduction.axes), "an axis has a fixed window")
    (reduction,) = _with_merged_channels([reduction], processor)
    chain = Chain.of(reduction, BoxPass(reduction, True), full_lanes(reduction, processor))
    return in_tiles(
        [chain], block_tiling(reduction.axes, reduction.monoid.state_bytes, chain.lanes), processor, unrolled=True
    )


@pass_rule(20)
def separable(stage: Stage, processor: Processor) -> CpuFunction:
    siblings: Sequence[WindowReduction] = reductions_of(stage)
    if len(siblings) == len(siblings[0].axes) == 1:
        require(not inner_axis.is_better_scanned(siblings[0].axes[0], siblings[0].monoid), "a scan would cost less")
    varies_by_channel = any(r.axes[-1].is_channels and uses(r.results, r.coords[-1:]) for r in siblings)
    siblings = _with_merged_channels(siblings, processor)
    chains = [Chain.of(r, BoxPass(r, len(siblings) == 1), lane_count(r, processor.vector_bytes)) for r in siblings]
    tiles = [tile_of(chain.first, chain.lanes, processor) for chain in chains]
    if can_split := len(siblings) > 1 or len(spatial(siblings[0].axes)) > 1:
        require(max(tile.size for tile in tiles) <= largest_tile(processor), "no tile stays in cache")
        require(max(tile.repeats for tile in tiles) <= _MOST_REPEATS, "tiles would repeat each other's work")
    extents = max((tile.extents for tile in tiles), key=lambda extents: product(extents[1:]))
    # Tiles normally go in memory order, so that a new page is filled while the system's zeros are still in cache. But
    # short tiles would then spend their time rebuilding tables, so for those the column tile changes slowest.
    has_cheap_tables = inner_axis.is_shuffled(siblings[0].axes[-1]) and not varies_by_channel
    sets_up_cheaply = has_cheap_tables or product(extents[:-1]) >= _TALL_ROWS
    order = () if sets_up_cheaply else (len(extents) - 1, *range(len(extents) - 1))
    tiling = Tiling(extents, max(tile.size * tile.extents[0] for tile in tiles) // processor.vector_bytes, order)
    # Converting a half-precision value takes a dozen instructions, so those kernels get half the statements. A pass
    # into a workspace is not unrolled, since it waits for memory anyway.
    most = MOST_STATEMENTS // (2 if any(is_half(tensor.dtype) for tensor in siblings[0].tensors) else 1)
    if not any(store.tensor.role == "workspace" for store in stage.stores):
        with contextlib.suppress(TooLongError):
            return in_tiles(chains, tiling, processor, True, most)
    try:
        return in_tiles(chains, tiling, processor, False, most if can_split else math.inf)
    except TooLongError:
        raise Declined("one kernel would take too long to build") from None
