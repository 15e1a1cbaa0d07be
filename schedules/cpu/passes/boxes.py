"""The fast CPU rule: one vectorised pass per axis, over tiles that stay in cache."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from hidet.ir import dtypes

from ...analysis.reduction import WindowReduction
from ...analysis.windows import reductions_of
from ...instruction_sets import Processor
from ...ir.builder import Condition, TooLongError, is_half
from ...ir.integers import Int, ceil_div, least, product
from ...ir.monoid import Monoid
from ...ir.stage import Declined, Stage, require
from ...shared.splitting import has_many_visits
from ...window import spatial
from ..kernel import MOST_STATEMENTS, CpuFunction
from ..tiles.buffer import buffered
from ..tiles.nan_speculation import NanSpeculation
from ..tiles.tile import Rows, Tile
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.row_formulas import Range
from . import inner_axis, outer_axis
from .box_tiling import lane_count, largest_tile, tiling_of

MAX_SCRATCH_BYTES = 12 << 20
_FEW_VECTORS = 2  # with this many vectors of channels, a partly idle last one matters little
_TALL_ROWS = 8  # a tile with this many rows amortises the set-up of its tables
_MOST_REPEATS = 2  # if halos repeat more work than this, a pass over memory for each axis is cheaper


def _along(tile: Tile, rows: Rows) -> tuple[str, Rows]:
    axis = tile.axes[-1]
    if inner_axis.is_shuffled(axis):
        require(tile.fits_scratch, "the rows that a tile reads have no bound")
        return inner_axis.SHIFTS, inner_axis.shuffled(tile, rows)
    require(not has_many_visits(axis), outer_axis.VISITS_EVERY_TAP)
    rows = (
        buffered(tile, rows) if rows.loads > 1 and (tile.has_passed or inner_axis.is_spread(axis, tile.lanes)) else rows
    )
    if inner_axis.is_spread(axis, tile.lanes):
        return outer_axis.FOLD, inner_axis.spread(tile, rows)
    if axis.step == 1 and tile.lanes.monoid.commutative and not (axis.slides and axis.stride == 1):
        return "lanes", inner_axis.folded(tile, rows)
    return outer_axis.FOLD, inner_axis.gathered(tile, rows)


def _reduce(tile: Tile, aligned: bool) -> None:
    order, last = tile.reduction.pass_order(), len(tile.axes) - 1
    rows = tile.read_input()
    for step, index in enumerate(order):
        if index == last:
            name, rows = _along(tile, rows)
            tile.lanes.kernel.passes.append(name)
            rows = buffered(tile, rows) if step + 1 < len(order) else rows
        else:
            gap = inner_axis.padding_gap(tile.axes[last]) if order[step + 1 : step + 2] == [last] else 0
            rows = outer_axis.best_pass(tile, index, rows, gap, aligned)
    tile.write_output(rows)


class _Kernel:
    def __init__(
        self, siblings: Sequence[WindowReduction], processor: Processor, unrolled: bool, most_statements: float
    ) -> None:
        vector_bytes = processor.vector_bytes
        self.kernel, self.siblings, self.unrolled = CpuFunction(processor, most_statements), siblings, unrolled
        self.builder, self.lanes = self.kernel.builder, [lane_count(reduction, vector_bytes) for reduction in siblings]
        tilings = [tiling_of(*each, processor) for each in zip(siblings, self.lanes, strict=True)]
        if len(siblings) > 1 or len(spatial(siblings[0].axes)) > 1:
            require(max(tiling.size for tiling in tilings) <= largest_tile(processor), "no tile stays in cache")
            require(max(tiling.repeats for tiling in tilings) <= _MOST_REPEATS, "tiles would repeat each other's work")
        self.extents = max((tiling.extents for tiling in tilings), key=lambda extents: product(extents[1:]))
        self.work = max(tiling.size * tiling.extents[0] for tiling in tilings) // vector_bytes
        self.outs = [siblings[0].planes, *siblings[0].outs]

    def _range(self, tile: Int, extent: int, out: Int) -> Range:
        start = self.builder.let("start", 0 if isinstance(out, int) and out <= extent else tile * extent)
        even = extent == 1 or (isinstance(out, int) and out % extent == 0)
        return Range(start, extent if even else self.builder.let("length", least(out - start, extent)), extent)

    def _compute(self, monoids: Sequence[Monoid], ranges: Sequence[Range], new_columns: Condition) -> None:
        for reduction, monoid, count in zip(self.siblings, monoids, self.lanes, strict=True):
            lanes = Lanes(self.kernel, monoid, count, self.unrolled)
            _reduce(Tile(lanes, reduction, ranges, new_columns), aligned=len(self.siblings) == 1)
        require(self.kernel.scratch_bytes <= MAX_SCRATCH_BYTES, "a tile needs too much scratch memory")

    def build(self) -> CpuFunction:
        builder, siblings = self.builder, self.siblings
        counts = [ceil_div(out, extent) for out, extent in zip(self.outs, self.extents, strict=True)]
        prepared = builder.var("prepared", dtypes.int64, -1)
        speculation = NanSpeculation(self.kernel, siblings)
        with self.kernel.each_item(product(counts), self.work) as item:
            # Tiles normally go in memory order, so that a new page is filled while the system's zeros are still in
            # cache. But short tiles would then spend their time rebuilding tables, so for those the column tile changes
            # slowest.
            sets_up_cheaply = inner_axis.is_shuffled(siblings[0].axes[-1]) or product(self.extents[:-1]) >= _TALL_ROWS
            place = len(counts) - 1 if sets_up_cheaply else 0
            named = [builder.let("tiles", count) for count in (*counts[:place], counts[-1], *counts[place:-1])]
            others = builder.split("tile", item, named)
            column_tile = others.pop(place)
            new_columns = builder.var("new_columns", dtypes.boolean, prepared != column_tile)
            builder.assign(prepared, column_tile)
            ranges = list(map(self._range, [*others, column_tile], self.extents, self.outs))
            speculation.run(lambda monoids: self._compute(monoids, ranges, new_columns))
        return self.kernel


def _wastes_lanes_on_channels(reduction: WindowReduction, processor: Processor) -> bool:
    """Whether there are too few channels to fill vectors, as in a colour image. They are then merged into the rows."""
    if not reduction.has_channels_in_rows or not reduction.axes[-2].slides:
        return False
    vectors, rest = divmod(reduction.sizes[-1] * lane_bytes(reduction.monoid), processor.vector_bytes)
    return bool(rest and vectors < _FEW_VECTORS) and inner_axis.is_shuffled(reduction.with_channels_in_rows().axes[-1])


def separable(stage: Stage, processor: Processor) -> CpuFunction:
    siblings = reductions_of(stage)
    if len(siblings) == len(siblings[0].axes) == 1:
        require(not inner_axis.is_better_scanned(siblings[0].axes[0], siblings[0].monoid), "a scan would cost less")
    if all(_wastes_lanes_on_channels(reduction, processor) for reduction in siblings):
        siblings = tuple(reduction.with_channels_in_rows() for reduction in siblings)
    splits = len(siblings) > 1 or len(spatial(siblings[0].axes)) > 1
    # Converting a half-precision value takes a dozen instructions, so those kernels get half the statements. A pass
    # into a workspace is not unrolled, since it waits for memory anyway.
    most = MOST_STATEMENTS // (2 if any(is_half(tensor.dtype) for tensor in siblings[0].tensors) else 1)
    if not any(store.tensor.role == "workspace" for store in stage.stores):
        with contextlib.suppress(TooLongError):
            return _Kernel(siblings, processor, True, most).build()
    try:
        return _Kernel(siblings, processor, False, most if splits else math.inf).build()
    except TooLongError:
        raise Declined("one kernel would take too long to build") from None
