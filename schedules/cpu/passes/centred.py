"""The pass for a window whose taps depend on the output that they serve, as in a bilateral filter.

Such windows share only their elements. Those are buffered with their halo, and each vector of outputs visits every tap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from hidet.ir import expr

from ...algorithms.selecting import Column, Selector, is_always_usual, operations_of
from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import all_of, within
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, flatten, product, round_up
from ...ir.monoid import Monoid
from ...ir.selection import Selection
from ...ir.stage import Declined, Stage, require
from ...shared.access import Scalars, load, store
from ..kernel import CpuFunction
from ..tiles.loop import Chain, Tiling, even_extent, in_tiles, pass_rule
from ..tiles.row_loader import RowLoader
from ..tiles.tile import Pass, Rows, Tile, taps_of
from ..vectors.lanes import Lanes, Row, lane_bytes
from ..vectors.row_formulas import Formulas, RowFormulas

_ROW_BYTES, _ROWS, _SERIES_BYTES = 1 << 10, 16, 16 << 10
_MOST_MERGED_CHANNELS = 16
_UNROLLED_TAPS = 25
_MOST_STATEMENTS = 6000


class CentredPass(Pass):
    def __init__(self, reduction: WindowReduction) -> None:
        super().__init__(reduction.axes, reduction.monoid)
        assert reduction.stencil
        self._reduction, self._stencil, (self._weighing,) = reduction, reduction.stencil, reduction.stencil.weighings
        self.input_types, self.taps = reduction.element_types, np.argwhere(reduction.footprint()).tolist()

    def _weights(self, tile: Tile) -> list[Expr]:
        """A table for each of the weighing's values, with an entry for each tap."""
        builder, reduction, kernels = tile.builder, self._reduction, [axis.kernel for axis in self.axes]
        tables = [tile.lanes.kernel.allocate("weights", each.type, len(self.taps)) for each in self._weighing.weights]
        numbers = builder.table("numbers", [flatten(tap, kernels) for tap in self.taps])
        with builder.loop("tap", len(self.taps) * bool(tables)) as tap:
            places = zip((reduction.plane, *reduction.taps), (span.start for span in tile.outputs), strict=True)
            indices = zip(
                self._stencil.numbers, builder.split("number", builder.let("tap", numbers[tap]), kernels), strict=True
            )
            scalars = Scalars(builder, {**dict(places), **dict(indices)}, {}, may_stray=True)
            for table, (variable, value) in zip(tables, self._weighing.weights.items(), strict=True):
                store(builder, table, tap, *scalars.results([value], [variable.type]))
        return tables

    def _total(self, lanes: Lanes, state: Callable[[Int], State]) -> State:
        count = len(self.taps)
        if not isinstance(self.monoid, Selection):
            return lanes.fold(count, state, count, count if count <= _UNROLLED_TAPS else 2)
        selector, total = (
            Selector(lanes, self.monoid, lambda mask: call("is_zero", expr.BitwiseNot(mask))),
            lanes.accumulator(),
        )
        columns = [Column(1, [key].__getitem__, presence) for presence, key, *_ in map(state, range(count))]
        selector.select(columns, is_always_usual(self._reduction), functools.partial(lanes.builder.assign_state, total))
        return total

    def run(self, tile: Tile, source: Rows) -> Rows:
        lanes, builder, reduction, (*outer, last) = tile.lanes, tile.builder, self._reduction, self.axes
        *rows, columns = map(taps_of, self.axes, tile.outputs[1:])
        shape = [*(span.bound or 0 for span in rows), round_up(columns.bound or 0, lanes.count) + 2 * lanes.count]
        elements = Lanes(
            lanes.kernel, Monoid.of([expr.Constant(0, t) for t in self.input_types], lambda a, b: a), lanes.count
        )
        buffers, loader = elements.allocate_state("taps", product(shape)), RowLoader(tile, source, columns, elements)
        with builder.loop("row", product(span.length for span in rows)) as row:
            local = builder.split("row", row, [span.length for span in rows])[: len(rows)]
            at = [span.start + offset for span, offset in zip(rows, local, strict=True)]
            is_real = all_of(*(within(position, axis.size) for position, axis in zip(at, outer, strict=True)))
            into = [builder.offset_pointer("row", part, flatten([*local, 0], shape)) for part in buffers]
            opened = functools.partial(loader.open, [tile.outputs[0].start, *at])
            loader.load(into, is_real, opened, elements.converted(self._stencil.padding))
        distances = [
            flatten([n * axis.dilation for n, axis in zip(tap, self.axes, strict=True)], shape) for tap in self.taps
        ]
        table, weights, variables = (
            builder.table("distances", distances),
            self._weights(tile),
            list(self._stencil.centres),
        )
        *row_variables, column_variable = reduction.plane, *reduction.coords
        values = tuple(self._stencil.centres.values())
        centres = RowFormulas(
            lanes, Formulas(values, [each.type for each in variables], row_variables, column_variable, [])
        )

        def windows(coords: Sequence[Int]) -> Row:
            local = [axis.origin(at) - span.start for axis, at, span in zip(outer, coords[1:], rows, strict=True)]
            start, own = (
                builder.let("start", flatten([*local, -last.begin - columns.start], shape)),
                centres.reader(coords, lambda *_: ()),
            )

            def read(column: Int, may_overrun: bool) -> State:
                builder.checkpoint(len(self.taps))
                known = dict(zip(variables, own(column, may_overrun), strict=True))

                def state(tap: Int) -> State:
                    element = lanes.load_state(
                        buffers, start + column + (distances[tap] if isinstance(tap, int) else table[tap])
                    )
                    return self._weighing.at_tap(lanes, element, [load(builder, each, tap) for each in weights], known)

                return self._total(lanes, state)

            return read

        lanes.kernel.order.append("tap by tap")
        return Rows(windows)


@pass_rule(60)
def centred_taps(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.STENCIL, Feature.SELECTION, Feature.CENTRED)
    if not (reduction.stencil and reduction.stencil.centres):
        raise Declined("no tap depends on its output")
    require(all(axis.is_regular for axis in reduction.axes), "the window does not slide")
    if reduction.merges_channels(_MOST_MERGED_CHANNELS) and reduction.axes[-2].stride == 1:
        reduction = reduction.with_channels_in_rows()
    assert reduction.stencil
    *outer, last = reduction.axes
    require(last.stride == 1, "the last axis has a stride")
    require(not reduction.stencil.weighings[0].depends_on(reduction.taps[-1]), "its parameters differ along a row")
    window, width = (
        CentredPass(reduction),
        max(lane_bytes(reduction.monoid), *(t.nbytes for t in reduction.element_types)),
    )
    if isinstance(selection := reduction.monoid, Selection):
        require(len(window.taps) ** 1.5 <= _MOST_STATEMENTS, "the window is too large for a network")
        emitted = operations_of(selection, (1,) * len(window.taps), is_always_usual(reduction))[1]
        require(emitted <= _MOST_STATEMENTS, "the network would take too long to build")
    lanes, pooled = processor.vector_bytes // width, [not axis.is_identity for axis in outer]
    heights = [even_extent(axis.out, _ROWS) if is_pooled else 1 for axis, is_pooled in zip(outer, pooled, strict=True)]
    columns = even_extent(last.out, (_ROW_BYTES if any(pooled) else _SERIES_BYTES) // width, lanes)
    return in_tiles([Chain.of(reduction, window, lanes)], Tiling([1, *heights, columns]), processor)
