"""A long window over a series, in one pass: a thread block scans a tile of it in shared memory.

Each thread takes a block of neighbouring elements, and totals its prefixes and suffixes. A window is then a suffix of
one block, the totals of the next few, and a prefix of another. The tile is loaded and stored with coalesced accesses.
"""

from __future__ import annotations

import itertools
from functools import partial

from hidet.ir import dtypes

from ...analysis.reduction import WindowReduction
from ...ir.builder import all_of, stored_type, within
from ...ir.integers import ceil_div, power_of_two_from
from ...ir.stage import Stage, require
from ...shared.access import Access, load_state, store_state
from ...shared.splitting import long_window
from ..cost import WARP, GpuModel
from ..emit.runs import element_of
from ..emit.views import view_loaders
from ..kernel import SHARED_BYTES, THREADS, Candidate, LaunchSequence, Offer, largest_index, split

_LONGEST_BLOCK = 15  # it is odd, so that threads hit different shared-memory banks
_WINDOWS_IN_A_TILE = 4  # so that the halo adds about a quarter


def _build(reduction: WindowReduction, length: int, threads: int, kernel: LaunchSequence) -> None:
    (axis,), tile = reduction.axes, threads * length
    outputs = (tile - axis.kernel + 1) // length * length
    counts = [reduction.planes, ceil_div(axis.out, outputs)]
    builder, block, thread = kernel.launch(
        counts[0] * counts[1], threads, kernel.index_type(largest_index([reduction]) + tile)
    )
    plane, number = split(builder, block, counts)
    access, plane, start = (
        Access(builder, reduction),
        builder.let("plane", plane, dtypes.int64),
        builder.let("start", number * outputs),
    )
    shared, loaders = (
        [builder.array("tile", dtype, tile, shared=True) for dtype in reduction.monoid.types],
        view_loaders(builder, reduction, plane, ()),
    )
    positions = [builder.let("at", axis.origin(start) + turn * threads + thread) for turn in range(length)]
    runs = [[loader.load([at], 1, within(at, axis.size)) for loader in loaders] for at in positions]
    for turn, (at, source_runs) in enumerate(zip(positions, runs, strict=True)):
        values = {
            s: element_of(builder, run, stored_type(s), 0) for s, run in zip(access.sources, source_runs, strict=True)
        }
        element = access.or_padding(within(at, axis.size), access.element(plane, [at], values.__getitem__, True))
        store_state(builder, shared, turn * threads + thread, element)
    builder.do("barrier")
    first = builder.let("first", thread * length)
    elements = [load_state(builder, shared, first + tap) for tap in range(length)]
    for tap, prefix in enumerate(itertools.accumulate(elements, access.combine)):
        store_state(builder, shared, first + tap, prefix)
    suffixes = [*itertools.accumulate(elements[::-1], lambda later, element: access.combine(element, later))][::-1]
    totals, (between, rest) = (
        [builder.copy_state("total", suffix) for suffix in suffixes],
        divmod(axis.kernel - 1, length),
    )
    builder.do("barrier")
    with builder.when(first < outputs):
        middle = access.fold(between - 1, lambda n: load_state(builder, shared, first + (n + 2) * length - 1), unroll=4)
        longer = access.combine(middle, load_state(builder, shared, first + (between + 1) * length - 1))
        for tap, total in enumerate(totals):
            head = access.combine(total, middle if tap + rest < length else longer)
            access.assign(total, access.combine(head, load_state(builder, shared, first + (tap + axis.kernel - 1))))
    builder.do("barrier")
    for tap, total in enumerate(totals):
        store_state(builder, shared, first + tap, total)
    builder.do("barrier")
    for turn in range(ceil_div(outputs, threads)):
        at = builder.let("at", turn * threads + thread)
        with builder.when(all_of((turn + 1) * threads <= outputs or at < outputs, start + at < axis.out)):
            access.write(plane, [start + at], load_state(builder, shared, at))


def shared_scan(stage: Stage, card: GpuModel) -> Offer:
    reduction, axis = long_window(stage)
    require(
        len(reduction.axes) == 1 and axis.stride == axis.dilation == 1, "the window is not over neighbouring elements"
    )
    room = min(SHARED_BYTES // (THREADS * reduction.monoid.state_bytes), _LONGEST_BLOCK)
    length = room - 1 + room % 2
    require(2 * axis.kernel <= THREADS * length, "the window is too long for a tile in shared memory")
    threads = min(max(power_of_two_from(ceil_div(_WINDOWS_IN_A_TILE * axis.kernel, length)), WARP), THREADS)
    label = f"tile of {threads} blocks of {length}"
    return Offer(label, [Candidate(label, partial(_build, reduction, length, threads))])
