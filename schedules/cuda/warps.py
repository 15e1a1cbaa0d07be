"""Combining the totals of several threads."""

from __future__ import annotations

from ..access import Access, load_state, store_state
from ..expressions import Expr, State, call
from ..integers import Int
from ..ir import choose
from .kernel import THREADS, WARP

_LOADS_PER_THREAD = 4
_DISTANCES = (16, 8, 4, 2, 1)


def lanes_for(loads: Int, largest: Int = WARP) -> Int:
    """How many threads share this many loads."""
    group = largest
    for smaller in _DISTANCES:
        group = choose(loads <= smaller * _LOADS_PER_THREAD, smaller, group)
    return group


def fold_shuffles(access: Access, total: State, group: Int) -> None:
    """Every lane of each `group` ends with their total. The whole warp must call it."""
    builder = access.builder
    for distance in _DISTANCES:
        with builder.when(group > distance):
            other = tuple(builder.var("other", value.type, call("shuffle_xor", value, distance)) for value in total)
            access.update(total, other)


def fold_shared(access: Access, total: State, thread: Expr, distance: int) -> None:
    """The first `distance` threads of the block each add the totals of the threads that far apart."""
    builder = access.builder
    shared = [builder.array("totals", dtype, THREADS, shared=True) for dtype in access.monoid.types]
    store_state(builder, shared, thread, total)
    builder.do("barrier")
    with builder.when(thread < distance):
        folded = access.fold(
            THREADS // distance, lambda n: load_state(builder, shared, thread + n * distance), unroll=8
        )
        builder.assign_state(total, folded)
