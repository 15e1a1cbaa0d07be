"""The CPU rule for the order statistics of large blocks and of adaptive bins, whose methods are in `counting.h`.

Such windows share few taps, so each is handled alone. It is read where it lies, a few times over, and its keys are
counted in a table of bounded size.
"""

from __future__ import annotations

from contextlib import ExitStack

from hidet.ir import dtypes, expr
from hidet.ir.type import OpaqueType

from ...analysis.reduction import Feature
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.builder import c_type
from ...ir.expressions import call
from ...ir.integers import most, power_of_two_from, product
from ...ir.selection import Selection
from ...ir.stage import Declined, Stage, require
from ...shared.access import Access
from ..kernel import CpuFunction

# With fewer taps, sorting a block of windows together is faster. Wide keys take more passes to count.
_FEWEST_NARROW_TAPS, _FEWEST_WIDE_TAPS = 512, 2048
_RANK_BINS, _MODE_BINS = 1 << 16, 1 << 20
_TAPS_IN_AN_ITEM = 1 << 14
_TAPS_BETWEEN_CHECKPOINTS = 1 << 16


def counted_windows(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.SELECTION)
    axes, selection = reduction.axes, reduction.monoid
    if not isinstance(selection, Selection):
        raise Declined("it is not an order statistic")
    require(reduction.stencil is None, "the window has a footprint")
    if all(axis.slides for axis in axes):
        require(not any(axis.overlap for axis in axes), "the windows overlap")
        fewest = _FEWEST_NARROW_TAPS if selection.types[1].nbytes <= 2 else _FEWEST_WIDE_TAPS
        require(product(axis.kernel for axis in axes) >= fewest, "the window is small")
    kernel, (presence_type, key_type) = CpuFunction(processor), selection.types[:2]
    builder, access = kernel.builder, Access(kernel.builder, reduction)
    bounds = [axis.max_taps() for axis in axes]
    taps = _MODE_BINS if None in bounds else product(bounds)
    bins = min(power_of_two_from(max(2 * taps, 256)), _RANK_BINS if selection.ranks else _MODE_BINS)
    method = "RankSearch" if selection.ranks else "ModeSearch"
    kind = f"{method}<{c_type(key_type)}, {'uint64_t' if presence_type.nbytes > 4 else 'uint32_t'}, {bins}>"
    table = kernel.allocate("table", dtypes.uint64, bins * (1 if selection.ranks else 2))
    outputs = [reduction.planes, *reduction.outs]
    with kernel.each_of(product(outputs), most(_TAPS_IN_AN_ITEM // taps, 1)) as number:
        plane, *coords = builder.split("at", number, outputs)
        reaches = [[builder.let("reach", each) for each in a.reach(at)] for a, at in zip(axes, coords, strict=True)]
        search = builder.var("search", OpaqueType(kind), call(kind, table, product(count for _, count in reaches)))
        total = builder.var("total", dtypes.int64, expr.convert(0))
        with builder.while_(call("needs_a_pass", search)):
            builder.assign(total, 0)
            with ExitStack() as loops:
                positions = []
                for axis, (first, count) in zip(axes, reaches, strict=True):
                    if not axis.is_identity:
                        skipped, count = loops.enter_context(builder.blocks(count, _TAPS_BETWEEN_CHECKPOINTS))
                        first = first + (skipped + loops.enter_context(builder.loop("tap", count))) * axis.step
                    positions.append(builder.let("position", first))
                presence, key, *_ = access.read(plane, positions)
                builder.assign(total, expr.Add(total, presence))
                with builder.when(presence > 0):
                    builder.do("count_key", search, key)
            ranks = selection.ranks_at(access, builder.var("total", presence_type, total))
            builder.do("end_pass", search, *ranks[:1], *ranks[-1:])
        keys = [builder.var("key", key_type, call("found_key", search, n)) for n in range(len(selection.types) - 1)]
        access.write(plane, coords, (builder.var("total", presence_type, total), *keys))
    kernel.order = ["a selection"]
    return kernel
