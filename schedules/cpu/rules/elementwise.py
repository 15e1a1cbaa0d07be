"""The rule for a stage with no reduction, whose tensors are all read along its rows or once for each."""

from __future__ import annotations

from hidet.ir import dtypes, expr

from ...analysis.ranges import slope
from ...instruction_sets import Processor
from ...ir.builder import carrier
from ...ir.expressions import called, index_at, reads, substitute, uses, walk
from ...ir.integers import Int, ceil_div, least, product
from ...ir.monoid import Monoid
from ...ir.stage import Stage, require
from ...nodes import folds
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes
from ..vectors.row_formulas import Formulas, RowFormulas
from .general import with_long_rows

_OUTPUTS_PER_ITEM = 8192
_SHORTEST_ROW = 16
_AHEAD_BYTES = 2048


def elementwise(stage: Stage, processor: Processor) -> CpuFunction:
    require(stage.coords and not folds(stage.values), "there is a reduction, or only one result")
    stage = with_long_rows(stage)
    (*row, column), (*rows, length), found = stage.coords, stage.shape, reads(stage.values)
    require(not isinstance(length, int) or length >= _SHORTEST_ROW, "the rows are short")
    steps = [slope(read.indices[0], column, row) if read.protected else None for read in found]
    require(
        {*steps} <= {0, 1} and all(slope(s.offset, column, row) == 1 for s in stage.stores), "it gathers or scatters"
    )
    bare = substitute(stage.values, dict.fromkeys(found, 0))
    require(
        not uses(bare, stage.coords) and "checked" not in map(called, walk(bare)),
        "it computes with indices",
    )
    types = [store.tensor.dtype for store in stage.stores]
    moving = [node for node in walk(stage.values) if isinstance(node, expr.Cast) and uses([node], [column])]
    widths = [
        *types,
        *(n.target_type for n in moving),
        *(r.base.dtype for r, step in zip(found, steps, strict=True) if step),
    ]
    kernel, widest = CpuFunction(processor), max(map(carrier, widths), key=lambda dtype: dtype.nbytes)
    monoid = Monoid.of([expr.Constant(0, dtypes.uint8 if widest == dtypes.boolean else widest)], lambda a, b: a)
    lanes, builder = Lanes(kernel, monoid, processor.vector_bytes // widest.nbytes), kernel.builder
    formulas, counts = (
        RowFormulas(lanes, Formulas(stage.values, types, row, column, [])),
        [*rows, ceil_div(length, _OUTPUTS_PER_ITEM)],
    )
    with kernel.each_item(product(counts), _OUTPUTS_PER_ITEM // lanes.count) as item:
        *coords, chunk = builder.split("at", item, counts)
        indices, first = (
            dict(zip(row, coords, strict=True)) | {column: 0},
            builder.let("first", chunk * _OUTPUTS_PER_ITEM),
        )
        bases = [builder.let("output", index_at(store.offset, indices)) for store in stage.stores]

        def store_all(at: Int, values: tuple[expr.Expr, ...], left: Int | None) -> None:
            for store, base, value in zip(stage.stores, bases, values, strict=True):
                builder.do("prefetch", store.tensor.pointer + (base + at), _AHEAD_BYTES)
                lanes.store_state([store.tensor.pointer], base + at, (value,), left)

        write = formulas.writer(coords, store_all)
        lanes.copy_row(lambda at, may_overrun: (), write, first, least(length - first, _OUTPUTS_PER_ITEM))
    return kernel
