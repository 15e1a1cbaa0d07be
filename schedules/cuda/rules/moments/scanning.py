"""A tile's passes, which hand on their sums in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType, PointerType

from ....ir.builder import Condition
from ....ir.expressions import Expr, State
from ....ir.integers import Int, flatten, product, replaced, round_up
from ...emit.block_tile import BlockTile
from ...emit.runs import addressed, element_of, load_run, store_run
from ...kernel import shared_out, split
from .layout import CONDITION, MomentsLayout, Scan
from .stencils import WeightedSumsPass
from .sums import Arithmetic, Read, Sums


class Arena:
    """The block's shared memory, which each phase divides afresh."""

    def __init__(self, tile: BlockTile, size: int) -> None:
        self._builder, self._size, self._used = tile.builder, size, 0
        self._bytes = tile.builder.array("arena", dtypes.uint8, size, shared=True)

    def clear(self) -> None:
        if self._used:
            self._builder.do("barrier")
        self._used = 0

    def array(self, dtype: DataType, length: int) -> Expr:
        start = expr.Cast(expr.Add(self._bytes, expr.convert(self._used)), PointerType(dtype))
        self._used += round_up(length * dtype.nbytes, 16)
        assert self._used <= self._size
        return self._builder.var("part", PointerType(dtype), start)


class _Table:
    """Holds `count` values at each offset. Floats move in pairs."""

    def __init__(self, tile: BlockTile, arena: Arena, dtype: DataType, count: int, length: int) -> None:
        self._builder, self._dtype, most = tile.builder, dtype, 8 // dtype.nbytes
        widths = [min(most, count - first) for first in range(0, count, most)]
        self._arrays = [(arena.array(dtype, length * width), width) for width in widths]

    def put(self, offset: Int, values: Sequence[Expr]) -> None:
        left = iter(values)
        for array, width in self._arrays:
            store_run(self._builder, *addressed(self._builder, array, offset * width), [*itertools.islice(left, width)])

    def get(self, offset: Int) -> State:
        runs = [
            (load_run(self._builder, *addressed(self._builder, array, offset * width), width, True), width)
            for array, width in self._arrays
        ]
        return tuple(element_of(self._builder, run, self._dtype, lane) for run, width in runs for lane in range(width))


def _offset(local: Sequence[Int], pitches: Sequence[int]) -> Int:
    return sum(at * pitch for at, pitch in zip(local, pitches, strict=True))


class Scanning:
    def __init__(self, layout: MomentsLayout, tile: BlockTile, arena: Arena) -> None:
        self._layout, self._tile, self._arena, self._builder = layout, tile, arena, tile.builder
        self.arithmetic = Arithmetic(tile.builder, layout.moments, layout.has_gaps)
        self.stencils = {s.number: WeightedSumsPass(layout, s, tile, self.arithmetic) for s in layout.scans if s.lines}

    def has_totals(self, scan: Scan) -> Condition:
        """Spare threads repeat the last job, unless it is a stencil's, which takes long."""
        return not scan.lines or self._tile.thread < product(self._layout.jobs(scan))

    def _table(self, count: int, length: int) -> _Table:
        return _Table(self._tile, self._arena, self._layout.moments.precision, count, length)

    def _input(self) -> Read:
        layout, tile, arithmetic = self._layout, self._tile, self.arithmetic
        if not layout.stages_input:
            return lambda places: [*map(arithmetic.of_element, tile.elements(places))]
        pitches = layout.pitches(layout.spans, layout.scans[0])
        table = self._table(layout.moments.inputs + layout.has_gaps, layout.spans[0] * pitches[0])

        def stage(read: Callable[..., Iterator[State]]) -> None:
            with tile.sweep(layout.spans) as places:
                for local, sums in zip(places, map(arithmetic.of_element, read(places)), strict=True):
                    table.put(_offset(local, pitches), [*sums.pivots, *[sums.count] * layout.has_gaps])

        def tap(local: Sequence[Int]) -> Sums:
            values = table.get(_offset(local, pitches))
            return Sums(values[-1], values[:-1]) if layout.has_gaps else Sums(1, values)

        tile.both_ways(stage)
        self._builder.do("barrier")
        return lambda places: [*map(tap, places)]

    def _kept(self, passes: int, job: Sequence[Int], totals: Sequence[Sums]) -> Read:
        """Stores the totals of the pass that has just run, for the next one."""
        layout, arithmetic, scan = self._layout, self.arithmetic, self._layout.scans[passes - 1]
        shape, inputs = layout.shape(passes), layout.moments.inputs
        pitches, grouped = (
            layout.pitches(shape, layout.scans[passes]),
            replaced(shape, scan.number, shape[scan.number] // scan.group),
        )
        totals = [arithmetic.centred(total) if layout.has_gaps and not scan.lines else total for total in totals]
        self._arena.clear()
        sums = self._table(layout.sums, shape[0] * pitches[0])
        pivots = self._table(inputs * layout.shares_pivots, product(grouped))
        with self._builder.when(self.has_totals(scan)):
            for number, total in enumerate(totals):
                local = replaced(job, scan.number, job[scan.number] * scan.outputs + number)
                sums.put(_offset(local, pitches), arithmetic.as_state(total)[-layout.sums :])
                if number % scan.group == 0:
                    group = replaced(job, scan.number, job[scan.number] * scan.groups + number // scan.group)
                    pivots.put(flatten(group, grouped), total.pivots)
        self._builder.do("barrier")

        def item(local: Sequence[Int]) -> Sums:
            group = flatten(replaced(local, scan.number, local[scan.number] // scan.group), grouped)
            values = sums.get(_offset(local, pitches))
            return arithmetic.of_state(
                (totals[0].count, *pivots.get(group), *values) if layout.shares_pivots else values
            )

        return lambda places: [*map(item, places)]

    def _total(self, read: Callable[[Sequence[Int]], list[Sums]], count: int) -> Sums:
        """The total of `count` items, about their mean. A long run is summed in chunks, each about its own mean."""
        builder, arithmetic, chunks = self._builder, self.arithmetic, count // CONDITION
        if chunks <= 2:
            items = read(range(count))
            return (
                arithmetic.total([arithmetic.total(items[n : n + CONDITION]) for n in range(0, count, CONDITION)])
                if chunks
                else arithmetic.total(items)
            )
        first = arithmetic.total(read([*range(CONDITION), *range(chunks * CONDITION, count)]))
        total = builder.copy_state("total", arithmetic.as_state(first))
        with builder.loop("chunk", chunks - 1, unroll=1) as chunk:
            chunk_total = arithmetic.total(read([(chunk + 1) * CONDITION + n for n in range(CONDITION)]))
            both = arithmetic.total(
                [arithmetic.of_state(total), chunk_total._replace(count=arithmetic.as_state(chunk_total)[0])]
            )
            builder.assign_state(total, arithmetic.as_state(both))
        found = arithmetic.of_state(total)
        return found if self._layout.has_gaps else found._replace(count=chunk_total.count // CONDITION * count)

    def _blocks(self, scan: Scan, read: Read) -> Callable[[Sequence[Int]], Sums]:
        """Totals each block of taps. Returns what gives the total of the whole blocks in a job's core."""
        layout, builder, arithmetic, shape = self._layout, self._builder, self.arithmetic, self._layout.blocks(scan)
        table = self._table(layout.moments.parts, product(shape))
        with shared_out(builder, self._tile.thread, layout.threads, product(shape)) as number:
            block = [
                builder.let("at", at) if n > 1 else 0
                for at, n in zip(split(builder, number, shape), shape, strict=True)
            ]
            first = (block[scan.number] + 1) * scan.block
            total = self._total(lambda taps: read([replaced(block, scan.number, first + n) for n in taps]), scan.block)
            table.put(number, arithmetic.as_state(total))
        builder.do("barrier")

        def block_total(local: Sequence[Int]) -> Sums:
            found = arithmetic.of_state(table.get(flatten(local, shape)))
            return found if layout.has_gaps else found._replace(count=total.count)

        return lambda job: self._total(
            lambda numbers: [block_total(replaced(job, scan.number, job[scan.number] + n)) for n in numbers],
            scan.blocks_in_core,
        )

    def _scanned(self, scan: Scan, job: Sequence[Int], read: Read) -> list[Sums]:
        """The totals of a job's windows."""
        arithmetic, (stride, kernel) = self.arithmetic, (scan.axis.stride, scan.axis.kernel)
        of_blocks = self._blocks(scan, read) if scan.blocks_in_core else None
        start, core = job[scan.number] * (scan.outputs * stride), range(scan.block - stride, kernel)

        def items(taps: Sequence[Int]) -> list[Sums]:
            return read([replaced(job, scan.number, start + tap) for tap in taps])

        is_short, span = len(core) < 3 * CONDITION and not of_blocks, range(scan.axis.span(scan.outputs))
        taps = [tap for tap in span if is_short or scan.groups > 1 or tap not in core]
        known, totals = dict(zip(taps, items(taps), strict=True)), []
        for first in range(0, scan.groups * scan.block, scan.block):

            def in_core(start: int, count: int, first: int = first) -> Sums:
                if is_short:
                    return self._total(lambda taps: [known[first + start + tap] for tap in taps], count)
                return self._total(lambda taps: items([first + start + tap for tap in taps]), count)

            if of_blocks:
                end = (scan.blocks_in_core + 1) * scan.block
                ends = [in_core(*part) for part in ((core.start, stride), (end, kernel - end)) if part[1]]
                middle = arithmetic.total([of_blocks(job), *ends])
            else:
                middle = in_core(core.start, len(core))
            outwards = (known[first + tap] for tap in reversed(range(core.start)))
            befores = [*itertools.accumulate(outwards, arithmetic.joined, initial=middle)][::-stride]
            after = None
            for number, before in enumerate(befores):
                for tap in range(kernel + (number - 1) * stride, kernel + number * stride) if number else ():
                    item = known[first + tap]
                    if after:
                        after = arithmetic.joined(after, item)
                    else:
                        after = item if self._layout.has_gaps else arithmetic.moved(item, middle.pivots)
                totals.append(arithmetic.joined(before, after) if after else before)
        return totals

    def run(self) -> tuple[list[list[Int]], list[Sums]]:
        """The local positions of the thread's outputs, and their totals."""
        layout, read = self._layout, self._input()
        for passes, scan in enumerate(layout.scans, 1):
            job, stencil = self._tile.coordinates(self._tile.thread, layout.jobs(scan)), self.stencils.get(scan.number)
            totals = stencil.totals(job, read, self.has_totals(scan)) if stencil else self._scanned(scan, job, read)
            if passes < len(layout.scans):
                read = self._kept(passes, job, totals)
        return [replaced(job, scan.number, job[scan.number] * scan.outputs + n) for n in range(scan.outputs)], totals
