"""Lines in vector lanes. Channels lie in the lanes, and without any the rows of a range do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hidet.ir.type import DataType

from ....analysis.bounded import BoundedWindows
from ....ir.expressions import Expr, State, index_at, reads, uses
from ....ir.integers import Int, ceil_div, flatten, least, most
from ....ir.monoid import Monoid
from ....shared.bounded import RowLine
from ....shared.general import ScalarLowering
from ...vectors.lanes import Lanes
from ...vectors.lowering import VectorLowering

_ROWS_AHEAD = 16  # of rows that are read through an index
_BYTES_AHEAD = 512  # along a row of many channels


def prefetch_rows(line: RowLine, indices: Mapping[Expr, Int], row: Int, offsets: Sequence[int]) -> None:
    """The processor follows consecutive addresses by itself, but neither an index nor a walk down a wide array."""
    windows, builder = line.windows, line.builder
    for read in reads(windows.element):
        if not uses([read], [windows.tap]) or (windows.channel is not None and not uses([read], [windows.channel])):
            continue
        if (is_indirect := bool(reads(read.indices))) or not isinstance(windows.channels, int):
            ahead = least(row + _ROWS_AHEAD, windows.bounds.size - 1) if is_indirect else row
            scalar = ScalarLowering(builder, windows.ranges, {**line.place, **indices, windows.tap: ahead}, {})
            address = read.base.pointer + flatten(scalar.integers(*read.indices), read.base.sizes)
            with builder.when(is_indirect or windows.channels * read.base.dtype.nbytes > _BYTES_AHEAD):
                for offset in offsets:
                    builder.do("prefetch", address, offset * read.base.dtype.nbytes + _BYTES_AHEAD * (not is_indirect))


class RowLanes(RowLine):
    def __init__(self, lanes: Lanes, windows: BoundedWindows, place: Mapping[Expr, Int]) -> None:
        super().__init__(lanes.builder, windows, place, lanes.monoid)
        self.lanes = lanes

    def along(self, variable: Expr, start: Int, left: Int | None, **indices: Int) -> VectorLowering:
        """With `left` lanes in use, or all of them."""
        known = {**self.place, **{getattr(self.windows, name): at for name, at in indices.items()}}
        scalar, start = ScalarLowering(self.builder, self.windows.ranges, known, {}), self.builder.let("at", start)
        return VectorLowering(self.lanes, scalar, variable, start, self.lanes.count if left is None else left)

    def elements(self, row: Int, left: Int | None, output: Int = 0) -> State:
        windows = self.windows
        state = self.along(windows.tap, row, left, output=output).results(windows.element, windows.monoid.types)
        return self.lanes.converted(state) if left is None else self.lanes.keep_first(self.lanes.converted(state), left)

    def fold_rows(self, first: Int, stop: Int, output: Int) -> State:
        lanes, builder, commutes = self.lanes, self.builder, self.windows.monoid.commutative
        full = builder.let("full", (stop - first) // lanes.count)

        def vector(number: Int, left: Int | None = None) -> State:
            state = self.elements(first + number * lanes.count, left, output)
            return state if commutes else lanes.in_first_lane(state)

        total = builder.copy_state("total", lanes.fold(full, vector))
        with builder.when((left := builder.let("left", stop - first - full * lanes.count)) > 0):
            lanes.update(total, vector(full, left))
        return lanes.first_lane(lanes.in_first_lane(total) if commutes else total)

    def finish_each(self, output: Int, left: Int | None, totals: State) -> None:
        """Each lane has the total of one output."""
        windows, lowering = self.windows, self.along(self.windows.output, output, left)
        lowering.knowing(dict(zip(windows.monoid.left, lowering.results(totals, windows.monoid.types), strict=True)))
        for stored in windows.stores:
            offset = index_at(stored.offset, {**self.place, windows.output: output})
            value = lowering.results([stored.value], [stored.tensor.dtype])
            self.lanes.store_state([stored.tensor.pointer], offset, value, left)


class ChannelLanes(RowLine):
    """Several vectors of channels. A state holds the parts of the first vector, then those of the next, and so on."""

    def __init__(self, lanes: Lanes, windows: BoundedWindows, place: Mapping[Expr, Int], vectors: int) -> None:
        super().__init__(lanes.builder, windows, place, lanes.monoid)
        self._lanes, let = lanes, self.builder.let
        self.folding = Lanes(lanes.kernel, Monoid.side_by_side([lanes.monoid] * vectors), lanes.count)
        self._steps = range(0, vectors * lanes.count, lanes.count)
        self._actives = [
            let("active", least(most(windows.channels - self.channel - n, 0), lanes.count)) for n in self._steps
        ]
        # A spare vector repeats the last real one, so that it touches no other row's memory.
        last = (ceil_div(windows.channels, lanes.count) - 1) * lanes.count
        self._starts = [let("channel", least(self.channel + step, last)) for step in self._steps]

    def _parts(self, state: State, number: int) -> State:
        parts = len(self.windows.monoid.types)
        return state[number * parts : (number + 1) * parts]

    def evaluated(
        self, roots: Sequence[Expr], types: Sequence[DataType], indices: Mapping[Expr, Int], total: State = ()
    ) -> State:
        windows, found = self.windows, list[Expr]()
        outer = {coord: at for coord, at in self.place.items() if coord is not windows.channel}
        scalar = ScalarLowering(self.builder, windows.ranges, {**outer, **indices}, {})
        for number, (start, active) in enumerate(zip(self._starts, self._actives, strict=True)):
            lowering = VectorLowering(self._lanes, scalar, windows.channel, start, active)
            own = lowering.results(self._parts(total, number), windows.monoid.types if total else [])
            found += lowering.knowing(dict(zip(windows.monoid.left, own, strict=False))).results(roots, types)
        return tuple(found)

    def element(self, row: Int, output: Int = 0) -> State:
        prefetch_rows(self, {self.windows.output: output}, row, self._steps)
        return super().element(row, output)

    def load(self, buffers: Sequence[Expr], offset: Int) -> State:
        return tuple(part for step in self._steps for part in self._lanes.load_state(buffers, offset + step))

    def store(self, buffers: Sequence[Expr], offset: Int, state: State) -> None:
        for number, step in enumerate(self._steps):
            self._lanes.store_state(buffers, offset + step, self._parts(state, number))

    def finish(self, output: Int, total: State) -> None:
        stores, at = self.windows.stores, {self.windows.output: output}
        values = iter(self.evaluated([s.value for s in stores], [s.tensor.dtype for s in stores], at, total))
        for step, active in zip(self._steps, self._actives, strict=True):
            for stored in stores:
                offset = index_at(stored.offset, {**self.place, **at}) + step
                with self.builder.when(active > 0):
                    self._lanes.store_state([stored.tensor.pointer], offset, (next(values),), active)
