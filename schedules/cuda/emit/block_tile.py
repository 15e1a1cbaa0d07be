"""What the rules that give each thread block an N-dimensional tile share: its place, its reads and its writes.

A tile's first dimension is the planes, so that one block can take several small ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import Condition, all_of, stored_type, within
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, product
from ...ir.views import is_stored, offset_in
from ...shared.access import Access
from ...window import Axis, Carried
from ..cost import Block, GpuModel
from ..kernel import Estimate, LaunchSequence, largest_index, split
from ..search.estimates import nominal, plane_bytes
from .runs import addressed, element_of, load_run, pointer_into

_BUSY = 0.8
_BATCH = 8  # loads that a thread issues before it uses the first


def tile_axes(reduction: WindowReduction) -> list[Axis]:
    return [Carried(reduction.planes, reduction.planes), *reduction.axes]


def spans_of(axes: Sequence[Axis], extents: Sequence[int]) -> list[int]:
    return [int(axis.span(extent)) for axis, extent in zip(axes, extents, strict=True)]


def useful_outputs(axes: Sequence[Axis], extents: Sequence[int]) -> float:
    """The outputs of an average tile, where those at the far edges hang over. A size that is not known is large."""
    return math.prod(
        max(axis.out, 1) / ceil_div(max(axis.out, 1), extent) if isinstance(axis.out, int) else extent
        for axis, extent in zip(axes, extents, strict=True)
    )


def grown(counts: Sequence[int], merit: Callable[[list[int]], float], doubles: bool = False) -> list[int]:
    """Raises one count at a time, for as long as that raises the `merit`, which is 0 for a tile that does not fit.

    Each step takes the most gain for its growth. Of equal ones it takes the innermost, which coalesces accesses.
    """
    counts, best = list(counts), merit(list(counts))
    while best:
        steps = []
        for axis, count in enumerate(counts):
            for larger in {2 * count} if doubles else {count + 1, count + max(count // 4, 1), 2 * count}:
                grown = [*counts[:axis], larger, *counts[axis + 1 :]]
                if (found := merit(grown)) > best * 1.0001:
                    steps.append((round(math.log(found / best) / math.log(larger / count), 3), axis, found, grown))
        if not steps:
            break
        *_, best, counts = max(steps)
    return counts


def tile_estimate(reduction: WindowReduction, outputs: float, block: Block) -> Estimate:
    """For blocks that each give this many `outputs`."""
    blocks = product(axis.out for axis in nominal(reduction)) / outputs
    return Estimate(block, blocks, plane_bytes([reduction]), 0)


class BlockTile:
    """Adds a launch with a block for each tile of `extents` outputs, which reads `spans` inputs.

    The assembler is held to about the registers of the estimated `block`.
    A *local* position is counted from the tile's corner.
    """

    def __init__(
        self,
        kernel: LaunchSequence,
        reduction: WindowReduction,
        extents: Sequence[int],
        spans: Sequence[int],
        block: Block,
        card: GpuModel,
    ) -> None:
        threads = block.threads
        self.axes, self.extents, self.spans, self.threads = tile_axes(reduction), extents, spans, threads
        counts = [ceil_div(axis.out, extent) for axis, extent in zip(self.axes, extents, strict=True)]
        index_type = kernel.index_type(largest_index([reduction]))
        self.builder, number, self.thread = kernel.launch(product(counts), threads, index_type, block.assured(card))
        builder, self.access = self.builder, Access(self.builder, reduction)
        plane, *numbers = split(builder, number, counts)
        self.starts = [builder.let("plane", expr.Cast(plane, dtypes.int64) * extents[0], dtypes.int64)]
        self.starts += [builder.let("start", n * extent) for n, extent in zip(numbers, extents[1:], strict=True)]
        pairs = zip(reduction.axes, self.starts[1:], strict=True)
        self._origins = [self.starts[0], *(builder.let("origin", axis.origin(start)) for axis, start in pairs)]
        self._views = reduction.stored_view
        inside: list[Condition] = []
        for axis, place, origin, span in zip(self.axes, self._views, self._origins, spans, strict=True):
            if span > 1 or not axis.is_identity or place.mode:
                inside += [origin >= place.begin, origin + span <= place.begin + place.size]
                inside += [origin >= 0, origin + span <= axis.size] * bool(place.mode and axis.is_padded)
        self._is_interior = builder.var("is_interior", dtypes.boolean, expr.convert(all_of(*inside)))
        corner = sum((at - place.begin) * place.pitch for at, place in zip(self._origins, self._views, strict=True))
        self._corners = [pointer_into(builder, source, corner) for source in self.access.sources]

    def _interior_offset(self, local: Sequence[Int]) -> Int:
        plane = local[0] if isinstance(local[0], int) else expr.Cast(local[0], dtypes.int64)
        return plane * self._views[0].pitch + sum(
            at * place.pitch for at, place in zip(local[1:], self._views[1:], strict=True)
        )

    def _loaded(self, local: Sequence[Int], is_interior: bool) -> tuple[list[Int], Condition, list[Expr]]:
        """The position, whether it is real, and the loads from each source."""
        builder, tensors = self.builder, self.access.reduction.sources.values()
        positions = [origin + at for origin, at in zip(self._origins, local, strict=True)]
        if is_interior:
            offset = self._interior_offset(local)
            return (
                positions,
                True,
                [load_run(builder, *addressed(builder, corner, offset), 1, True) for corner in self._corners],
            )
        rows = zip(self.axes, self._views, positions, self.spans, strict=True)
        is_real = all_of(
            *(
                within(at, axis.size)
                for axis, place, at, span in rows
                if (axis.is_padded if place.mode else span > 1 or not axis.is_identity)
            )
        )
        wanted = all_of(is_real, is_stored(self._views, positions))
        offset = builder.let("offset", offset_in(self._views, positions), dtypes.int64)
        return positions, is_real, [load_run(builder, t.pointer, offset, 1, wanted, t.fill) for t in tensors]

    def _elements(self, places: Sequence[Sequence[Int]], is_interior: bool, access: Access) -> Iterator[State]:
        for (plane, *taps), is_real, runs in [self._loaded(local, is_interior) for local in places]:
            pairs = zip(access.sources, runs, strict=True)
            values = {source: element_of(self.builder, run, stored_type(source), 0) for source, run in pairs}
            yield access.or_padding(is_real, access.element(plane, taps, values.__getitem__, True))

    def both_ways(self, emit: Callable[[Callable[..., Iterator[State]]], None]) -> None:
        """Calls `emit(read)` for a tile that meets no edge, and again for any other. `read` takes local positions."""

        def reader(is_interior: bool) -> Callable[..., Iterator[State]]:
            return lambda places, access=self.access: self._elements(places, is_interior, access)

        with self.builder.when(self._is_interior):
            emit(reader(True))
        with self.builder.otherwise():
            emit(reader(False))

    def elements(self, places: Sequence[Sequence[Int]]) -> list[State]:
        """The elements at these local positions. All their loads are issued before the first is used."""
        states = [tuple(self.builder.var("x", t) for t in self.access.reduction.element_types) for _ in places]

        def assign(read: Callable[..., Iterator[State]]) -> None:
            for state, element in zip(states, read(places), strict=True):
                self.builder.assign_state(state, element)

        self.both_ways(assign)
        return states

    @contextmanager
    def sweep(self, extents: Sequence[int]) -> Iterator[list[list[Int]]]:
        """Loops the block over a box of positions, in row-major order. Yields a batch of them for each thread.

        A thread keeps its place along the inner dimensions, unless that would leave many idle. Spare threads and
        turns repeat a position.
        """
        builder = self.builder
        cut = next(n for n in range(len(extents)) if product(extents[n + 1 :]) <= self.threads)
        step = min(self.threads // product(extents[cut + 1 :]), extents[cut])
        lanes, size = [step, *extents[cut + 1 :]], product(extents)
        if size < _BUSY * product(extents[:cut]) * ceil_div(extents[cut], step) * self.threads and size > self.threads:
            turns = ceil_div(size, self.threads * _BATCH)
            batch = ceil_div(size, self.threads * turns)
            with builder.loop("turn", turns, unroll=1) as turn:
                jobs = (least((turn * batch + n) * self.threads + self.thread, size - 1) for n in range(batch))
                yield [self.coordinates(builder.let("job", job, dtypes.int32), extents) for job in jobs]
            return
        first, *inner = self.coordinates(self.thread, lanes)
        counts, room, choices = [*extents[:cut], ceil_div(extents[cut], step)], _BATCH, list[list[Int]]()
        with ExitStack() as loops:
            for number, count in reversed([*enumerate(counts)]):
                turns = ceil_div(count, room)
                batch = ceil_div(count, turns)
                room, turn = room // batch, loops.enter_context(builder.loop("turn", turns, unroll=1))
                scale, start = (step, first) if number == cut else (1, 0)
                places = [(turn * batch + n) * scale + start for n in range(batch)]
                overhang = [((turns - 1) * batch + n + 1) * scale > extents[number] for n in range(batch)]
                pairs = zip(places, overhang, strict=True)
                choices.insert(0, [least(at, extents[number] - 1) if over else at for at, over in pairs])
            yield [[*outer, *inner] for outer in itertools.product(*choices)]

    def coordinates(self, job: Int, extents: Sequence[int]) -> list[Int]:
        """The row-major coordinates of a thread's job. Spare threads repeat the last one."""
        job = (
            self.builder.let("job", least(job, product(extents) - 1), dtypes.int32)
            if product(extents) < self.threads
            else job
        )
        found = iter(split(self.builder, job, [extent for extent in extents if extent > 1] or [1]))
        return [self.builder.let("at", next(found)) if extent > 1 else 0 for extent in extents]

    def output(self, local: Sequence[Int]) -> tuple[list[Int], Condition]:
        """The plane and coordinates of a local output, and whether there is such an output."""
        coords = [start + at for start, at in zip(self.starts, local, strict=True)]
        rows = zip(self.axes, coords, self.extents, strict=True)
        return coords, all_of(*(at < a.out for a, at, n in rows if n > 1 and not (a.is_static and a.out % n == 0)))

    def any(self, condition: Condition) -> Expr:
        """A barrier, which also says whether the condition holds in any thread."""
        return self.builder.var("holds_anywhere", dtypes.boolean, call("any_in_block", condition))
