"""The CPU's one tile loop. It runs any list of passes on each tile of the outputs.

It owns the tiles and their halos, the input's borders and views, prefetching, and the speculation that a tile holds no
NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hidet.ir import dtypes

from ...analysis.reduction import WindowReduction
from ...instruction_sets import Processor
from ...ir.builder import Builder, Condition
from ...ir.integers import Int, ceil_div, least, product
from ...ir.stage import Stage, require
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes, lane_bytes
from ..vectors.row_formulas import Range
from ..vectors.transfer import element_cost, element_formulas, result_formulas, stored_row
from .buffer import Buffer
from .elementwise import ElementwisePass
from .gathering import gathered
from .nan_speculation import NanSpeculation
from .tile import Pass, PushedRows, Rows, Tile, real_part, taps_of
from .tile_input import TileInput

Rule = TypeVar("Rule", bound=Callable[[Stage, Processor], CpuFunction])
PASS_RULES: dict[Callable[[Stage, Processor], CpuFunction], int] = {}


def pass_rule(rank: int = 0) -> Callable[[Rule], Rule]:
    """Marks a function in `cpu/passes` as a rule. Those of lower rank are tried first."""

    def mark(rule: Rule) -> Rule:
        PASS_RULES[rule] = rank
        return rule

    return mark


@dataclass(frozen=True)
class Chain:
    """The `passes` take the sources of `first`, and give the values that `last` stores, on vectors of `lanes`."""

    first: WindowReduction
    passes: Sequence[Pass]
    last: WindowReduction
    lanes: int

    @staticmethod
    def of(reduction: WindowReduction, window: Pass, lanes: int, loaded: WindowReduction | None = None) -> Chain:
        """A window's pass, between the arithmetic of the reduction's elements and that of its results.

        A pass that needs only some parts of each element gives those as `loaded`.
        """
        cost, monoid = element_cost(reduction) - 1, window.monoid
        formulas = element_formulas(loaded or reduction)._replace(types=window.input_types)
        elements = ElementwisePass(formulas, reduction.sizes, monoid, cost)
        results = ElementwisePass(result_formulas(reduction), reduction.outs, monoid)
        return Chain(reduction, [elements, window, results], reduction, lanes)


@dataclass(frozen=True)
class Tiling:
    """`extents` are a tile's planes, and then its outputs on each axis."""

    extents: Sequence[Int]
    work: Int = 1  # about how many operations a tile takes, outside loops with checkpoints of their own
    order: Sequence[int] = ()  # in which the tiles' coordinates change, slowest first; by default, that of memory
    bounds: Sequence[int] = ()  # on the extents, if those are known only at run time
    capacity: int | None = None  # the most elements that a buffer then needs
    most_scratch_bytes: float = 12 << 20


def full_lanes(reduction: WindowReduction, processor: Processor) -> int:
    return processor.vector_bytes // lane_bytes(reduction.monoid)


def even_extent(total: Int, longest: int, multiple: int = 1) -> int:
    """The length of equal parts of a known total, so that no tile is nearly empty."""
    length = ceil_div(total, ceil_div(total, longest)) if isinstance(total, int) and total else longest
    return int(ceil_div(length, multiple) * multiple)


def _range(builder: Builder, tile: Int, extent: Int, bound: int, out: Int) -> Range:
    if isinstance(out, int) and isinstance(extent, int) and out <= extent:
        return Range(0, out, out)
    start = builder.let("start", tile * extent)
    is_even = isinstance(extent, int) and (extent == 1 or (isinstance(out, int) and out % extent == 0))
    return Range(start, extent if is_even else builder.let("length", least(out - start, extent)), bound)


def _inputs(builder: Builder, step: Pass, outputs: Sequence[Range]) -> Sequence[Range]:
    if isinstance(step, ElementwisePass):
        return outputs
    taps = [*map(taps_of, step.axes[:-1], outputs[1:]), step.columns_read(builder, outputs[-1])]
    rows = zip(step.axes, taps, outputs[1:], strict=True)
    return [outputs[0], *(same if axis.is_channels else real_part(builder, axis, read) for axis, read, same in rows)]


def _run(chain: Chain, lanes: Sequence[Lanes], outputs: Sequence[Range], are_new: Condition, tiling: Tiling) -> None:
    source, ranges = TileInput(lanes[0], chain.first), [outputs]
    for step in reversed(chain.passes):
        ranges.insert(0, _inputs(lanes[0].builder, step, ranges[0]))
    rows: Rows | PushedRows = Rows(source.row, view=source.views[-1], repeats_border=True)
    tile = None
    if source.views[-1].is_gathered and not tiling.capacity and all(span.bound is not None for span in ranges[0]):
        rows = gathered(Tile(lanes[0], chain.first.axes, ranges[0], ranges[0], are_new, source), chain.first)
    for number, step in enumerate(chain.passes):
        if tile and not isinstance(step, ElementwisePass) and number > 1:
            rows = Buffer(tile, types=step.input_types).filled(rows)  # a window reads each value several times
        tile = Tile(lanes[number], step.axes, ranges[number], ranges[number + 1], are_new, source, tiling.capacity)
        rows = step.run(tile, rows)  # type: ignore[arg-type]
        tile.reduced(*range(len(step.axes)))
        if number + 2 == len(chain.passes):  # pushing the totals tells the results which vectors are whole
            rows = tile.pushed(rows)
    assert isinstance(rows, PushedRows)
    rows.push(lambda coords: stored_row(lanes[-1], chain.last, coords, ahead=rows.elements_ahead))


def in_tiles(
    chains: Sequence[Chain],
    tiling: Tiling,
    processor: Processor,
    unrolled: bool = False,
    most_statements: float = math.inf,
) -> CpuFunction:
    """The chains' outputs have one shape. Without `unrolled`, the kernel gives up some speed for a shorter build."""
    kernel, outs = CpuFunction(processor, most_statements), [chains[0].last.planes, *chains[0].last.outs]
    builder, order = kernel.builder, tiling.order or range(len(outs))
    extents, prepared = [builder.let("extent", n) for n in tiling.extents], builder.var("prepared", dtypes.int64, -1)
    speculation = NanSpeculation(kernel, [(step.monoid, step.axes) for chain in chains for step in chain.passes])
    with kernel.each_item(product(map(ceil_div, outs, tiling.extents)), tiling.work) as item:
        found = builder.split("tile", item, [builder.let("tiles", ceil_div(outs[n], extents[n])) for n in order])
        numbers = [found[order.index(n)] for n in range(len(outs))]
        are_new = builder.var("new_columns", dtypes.boolean, prepared != numbers[-1])
        builder.assign(prepared, numbers[-1])
        places = zip(numbers, extents, tiling.bounds or tiling.extents, outs, strict=True)
        outputs = [_range(builder, *place) for place in places]
        for monoids in speculation.attempts():
            for chain in chains:
                lanes = [Lanes(kernel, next(monoids), chain.lanes, unrolled) for _ in chain.passes]
                _run(chain, lanes, outputs, are_new, tiling)
    require(kernel.scratch_bytes <= tiling.most_scratch_bytes, "a tile needs too much scratch memory")
    return kernel
