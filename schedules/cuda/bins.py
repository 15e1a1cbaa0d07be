"""One axis of windows that hardly overlap, of any length. Along contiguous memory, lanes of a warp share each one."""

from __future__ import annotations

from functools import partial

from ..access import Access
from ..analysis.windows import only_reduction
from ..expressions import State
from ..integers import Int, ceil_div, most, product
from ..reduction import Reduction
from ..stage import Stage, require
from ..window import spatial
from .kernel import THREADS, Candidate, CudaKernel
from .warps import fold_shuffles, lanes_for


def _build(reduction: Reduction) -> CudaKernel:
    kernel, axis, extents = CudaKernel("bins"), reduction.axes[0], [reduction.planes, *reduction.outs]
    shares = len(reduction.axes) == 1 and reduction.monoid.commutative
    group = lanes_for(axis.taps_at_any_size() or ceil_div(axis.size, most(axis.out, 1))) if shares else 1
    builder, block, thread = kernel.launch(ceil_div(product(extents) * group, THREADS))
    access, group = Access(builder, reduction), builder.let("group", group)
    item, member = builder.split("item", builder.let("number", block * THREADS + thread), [0, group])
    plane, output, *channel = builder.split("at", item, extents)
    total = access.accumulator()
    with builder.when(plane < reduction.planes):
        first, taps = (builder.let("reach", value) for value in axis.reach(output))

        def read(number: Int) -> State:
            return access.read(plane, [builder.let("tap", first + (number * group + member) * axis.step), *channel])

        builder.assign_state(
            total, access.fold(ceil_div(most(taps - member, 0), group), read, axis.max_taps(), unroll=4)
        )
    fold_shuffles(access, total, group)
    with builder.when(plane < reduction.planes), builder.when(member == 0):
        access.write(plane, [output, *channel], total)
    return kernel


def bins(stage: Stage, architecture: str) -> list[Candidate]:
    reduction = only_reduction(stage)
    require(len(spatial(reduction.axes)) == 1, "there are several axes")
    return [Candidate("a group of lanes for each output", 1.0, partial(_build, reduction))]
