"""Combining the totals of several threads."""

from __future__ import annotations

from ...ir.builder import choose
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int
from ...ir.monoid import Folding
from ...shared.access import load_state, store_state
from ..cost import WARP
from ..kernel import THREADS

_DISTANCES = (16, 8, 4, 2, 1)


def lanes_for(loads: Int, loads_per_lane: int, largest: Int = WARP) -> Int:
    """How many threads share this many loads."""
    group = largest
    for smaller in _DISTANCES:
        if not isinstance(largest, int) or smaller < largest:
            group = choose(loads <= smaller * loads_per_lane, smaller, group)
    return group


def fold_group(folding: Folding, total: State, thread: Expr, group: Int, may_be_block: bool) -> None:
    """Reduces each `group` of threads into its first. A group is part of a warp, or the whole thread block."""
    builder = folding.builder

    def shuffle(distance: int) -> None:
        other = tuple(builder.var("other", value.type, call("shuffle_xor", value, distance)) for value in total)
        folding.update(total, other)

    for distance in _DISTANCES:
        with builder.when(group > distance):
            shuffle(distance)
    with builder.when(may_be_block and group == THREADS):
        warps = THREADS // WARP
        shared = [builder.array("totals", dtype, warps, shared=True) for dtype in folding.monoid.types]
        with builder.when(thread % WARP == 0):
            store_state(builder, shared, thread // WARP, total)
        builder.do("barrier")
        with builder.when(thread == 0):
            builder.assign_state(total, folding.combine_all([load_state(builder, shared, n) for n in range(warps)]))
