"""Copies a tile's input into dense scratch, if it is a view with reversed, dropped or strided columns or channels."""

from __future__ import annotations

from dataclasses import replace

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import choose
from ...ir.integers import Int, ceil_div, least, most
from ...ir.views import is_stored, offset_in
from ...shared.access import store_state
from ..vectors.transfer import loaded_elements
from .buffer import Buffer
from .tile import Rows, Tile

_GATHER_BYTES = 128  # at least the size of a RowGather


def gathered(tile: Tile, reduction: WindowReduction) -> Rows:
    builder, columns, (*outer, last) = tile.builder, tile.inputs[-1], reduction.view
    tensors, members = list(reduction.sources.values()), last.members
    buffer = Buffer(tile, types=[tensor.dtype for tensor in tensors])
    gathers = [tile.lanes.kernel.allocate("gather", dtypes.uint8, _GATHER_BYTES) for _ in tensors]
    with builder.when(tile.new_columns):
        for tensor, gather in zip(tensors, gathers, strict=True):
            size = tensor.dtype.nbytes
            strides = last.pitch * size, (last.pitch if members == 1 else last.run_pitch) * size
            builder.add_text(
                "((RowGather*){})->prepare({}, {}, {}, {});", gather, *map(expr.convert, (size, members, *strides))
            )
    # The whole runs that are stored go by shuffles, and the rest one at a time.
    stop = columns.start + columns.length
    first = builder.let(
        "first", least(ceil_div(most(columns.start - last.begin, 0), members) * members + last.begin, stop)
    )
    runs = builder.let("runs", most(least(stop, last.begin + last.size) - first, 0) // members)
    with tile.each_row() as coords:
        start, count = (
            buffer.offset(coords) - columns.start,
            builder.let("runs", choose(is_stored(outer, coords), runs, 0)),
        )
        offset: Int = builder.let("input", offset_in(outer, coords) + replace(last, mode="").offset(first))
        for tensor, gather, part in zip(tensors, gathers, buffer.parts, strict=True):
            ends = tensor.pointer + offset, part + (start + first)
            builder.add_text(
                "((RowGather*){})->copy({}, {}, {}, {});",
                gather,
                *ends,
                *map(expr.convert, (count, outer[-1].pitch * tensor.dtype.nbytes)),
            )
        with builder.loop("rest", columns.length - count * members) as rest:
            column = builder.let(
                "column", columns.start + rest + choose(columns.start + rest < first, 0, count * members)
            )
            store_state(
                builder, buffer.parts, start + column, tuple(loaded_elements(builder, reduction, [*coords, column]))
            )
    return Rows(buffer.as_rows().row)
