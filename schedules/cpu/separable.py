"""The fast CPU rule: one vectorised pass per axis, over tiles that stay in cache."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from hidet.ir import dtypes, expr

from ..analysis.windows import reductions_of
from ..expressions import call
from ..integers import Int, ceil_div, least, product
from ..ir import Condition, TooLongError, is_half, negated
from ..monoid import Monoid
from ..reduction import Reduction
from ..splitting import has_many_visits
from ..stage import Declined, Stage, require
from ..window import Sliding, spatial
from . import across, along
from .buffer import Buffer
from .formulas import Range
from .kernel import CpuKernel
from .lanes import Lanes
from .optimistic import assuming_no_nan
from .tile import Rows, Tile
from .tiling import WIDE_TILE_BYTES, lane_count, overlap, tiling_of

MAX_SCRATCH_BYTES = 12 << 20
_MOST_REPEATS = 2  # beyond this, a pass over memory for each axis is cheaper
_MAX_INLINED_LOADS = 9
_MOST_LOADS = 64  # for one vector of a pass that is not buffered
_MOST_STATEMENTS = 4000  # which g++ builds in about two seconds
_VISITS_EVERY_TAP = "the window is long, and each output would visit every tap"


def _buffered(tile: Tile, rows: Rows) -> Rows:
    return Buffer(tile).fill(rows) if rows.scratch is None and tile.fits_scratch else rows


def _across(tile: Tile, index: int, rows: Rows, gap: int, aligned: bool) -> tuple[str, Rows]:
    """Unless tiles are `aligned` to whole blocks of a scan, a scan's order of combining depends on the tile."""
    axis, unrolled = tile.axes[index], tile.lanes.unrolled
    loads = rows.loads * (axis.max_taps() or 0)
    if rows.loads > 1 and loads > (_MAX_INLINED_LOADS if overlap(axis) or not unrolled else _MOST_LOADS):
        rows = _buffered(tile, rows)
    bounded = all(span.bound is not None for at, span in enumerate(tile.ranges) if at != index + 1)
    if bounded and across.scan_length(axis) > 1 and (aligned or tile.lanes.monoid.idempotent):
        in_registers = unrolled and across.scan_length(axis) <= across.MAX_REGISTER_SCAN
        return "scan", (across.scanned_in_registers if in_registers else across.scanned)(tile, index, rows, gap)
    require(not has_many_visits(axis), _VISITS_EVERY_TAP)
    if across.is_unrolled(axis) and rows.loads * (axis.max_taps() or 0) <= _MOST_LOADS:
        return "fold", across.unrolled(tile, index, rows)
    require(bounded or rows.loads < _MOST_LOADS, "loops of unknown length would nest too deeply")
    return "fold", across.swept(tile, index, rows, gap) if bounded else across.looped(tile, index, rows)


def _along(tile: Tile, rows: Rows) -> tuple[str, Rows]:
    axis = tile.axes[-1]
    if along.is_shuffled(axis):
        require(tile.fits_scratch, "the rows that a tile reads have no bound")
        return "levels", along.shuffled(tile, rows)
    require(not has_many_visits(axis), _VISITS_EVERY_TAP)
    rows = _buffered(tile, rows) if rows.loads > 1 else rows
    if along.is_spread(axis, tile.lanes):
        return "fold", along.spread(tile, rows)
    if axis.step == 1 and tile.lanes.monoid.commutative and not (isinstance(axis, Sliding) and axis.stride == 1):
        return "lanes", along.folded(tile, rows)
    return "fold", along.gathered(tile, rows)


def _reduce(tile: Tile, aligned: bool) -> None:
    order, last = tile.reduction.pass_order(), len(tile.axes) - 1
    rows = tile.read_input()
    for step, index in enumerate(order):
        if index == last:
            name, rows = _along(tile, rows)
            rows = _buffered(tile, rows) if step + 1 < len(order) else rows
        else:
            gap = along.padding_gap(tile.axes[last]) if order[step + 1 : step + 2] == [last] else 0
            name, rows = _across(tile, index, rows, gap, aligned)
        tile.lanes.kernel.passes.append(name)
    tile.write_output(rows)


class _Kernel:
    def __init__(
        self, siblings: Sequence[Reduction], vector_bytes: int, unrolled: bool, most_statements: float
    ) -> None:
        self.kernel, self.siblings, self.unrolled = CpuKernel(most_statements), siblings, unrolled
        self.builder, self.lanes = self.kernel.builder, [lane_count(reduction, vector_bytes) for reduction in siblings]
        tilings = list(map(tiling_of, siblings, self.lanes))
        if len(siblings) > 1 or len(spatial(siblings[0].axes)) > 1:
            require(max(tiling.size for tiling in tilings) <= WIDE_TILE_BYTES, "no tile stays in cache")
            require(max(tiling.repeats for tiling in tilings) <= _MOST_REPEATS, "tiles would repeat each other's work")
        self.extents = max((tiling.extents for tiling in tilings), key=lambda extents: product(extents[1:]))
        self.work = max(tiling.size * tiling.extents[0] for tiling in tilings) // vector_bytes
        self.outs = [siblings[0].planes, *siblings[0].outs]

    def _range(self, tile: Int, extent: int, out: Int) -> Range:
        start = self.builder.let("start", 0 if isinstance(out, int) and out <= extent else tile * extent)
        even = extent == 1 or (isinstance(out, int) and out % extent == 0)
        return Range(start, extent if even else self.builder.let("length", least(out - start, extent)), extent)

    def _compute(self, monoids: Sequence[Monoid | None], ranges: Sequence[Range], new_columns: Condition) -> None:
        self.kernel.scratch_bytes = 0  # both versions lay scratch out alike, so they share its set-up
        self.kernel.passes.clear()
        for reduction, monoid, count in zip(self.siblings, monoids, self.lanes, strict=True):
            lanes = Lanes(self.kernel, monoid or reduction.monoid, count, self.unrolled)
            _reduce(Tile(lanes, reduction, ranges, new_columns), aligned=len(self.siblings) == 1)
        require(self.kernel.scratch_bytes <= MAX_SCRATCH_BYTES, "a tile needs too much scratch memory")

    def build(self) -> CpuKernel:
        builder, siblings = self.builder, self.siblings
        counts = [ceil_div(out, extent) for out, extent in zip(self.outs, self.extents, strict=True)]
        prepared = builder.var("prepared", dtypes.int64, -1)
        shortcuts = [assuming_no_nan(r.monoid) if any(a.max_taps() != 1 for a in r.axes) else None for r in siblings]
        hopeful = builder.var("hopeful", dtypes.boolean, call("can_notice_nan")) if any(shortcuts) else False
        with self.kernel.each_item(product(counts), self.work) as item:
            # Column tiles change slowest, because gaps and tables are set up again for each.
            named = [builder.let("tiles", count) for count in (counts[-1], *counts[:-1])]
            column_tile, *others = builder.split("tile", item, named)
            new_columns = builder.var("new_columns", dtypes.boolean, prepared != column_tile)
            builder.assign(prepared, column_tile)
            ranges = list(map(self._range, [*others, column_tile], self.extents, self.outs))
            if hopeful is not False:
                with builder.when(hopeful):
                    self._compute(shortcuts, ranges, new_columns)
                    builder.assign(hopeful, expr.LogicalNot(call("met_nan")))
            with builder.when(negated(hopeful)):
                self._compute([None] * len(siblings), ranges, new_columns)
        return self.kernel


def separable(stage: Stage, vector_bytes: int) -> CpuKernel:
    siblings = reductions_of(stage)
    splits = len(siblings) > 1 or len(spatial(siblings[0].axes)) > 1
    # Halves take a dozen instructions to convert. A pass into a workspace waits for memory anyway.
    most = _MOST_STATEMENTS // (2 if any(is_half(tensor.dtype) for tensor in siblings[0].tensors) else 1)
    if not any(store.tensor.role == "workspace" for store in stage.stores):
        with contextlib.suppress(TooLongError):
            return _Kernel(siblings, vector_bytes, True, most).build()
    try:
        return _Kernel(siblings, vector_bytes, False, most if splits else math.inf).build()
    except TooLongError:
        raise Declined("one kernel would take too long to build") from None
