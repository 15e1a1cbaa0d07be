"""Vector operations on reducer states: loads, stores, row loops and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import expr
from hidet.ir.type import DataType, data_type

from ...ir.builder import all_of, negated, stored_type, value_type
from ...ir.evaluator import Evaluator, dtype_of
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, most
from ...ir.monoid import Folding, Monoid
from ...ir.stage import Tensor
from ..kernel import CpuFunction

SHUFFLE_GROUP_BYTES = 16  # shuffles are cheapest within each 128 bits of a vector
_UNROLLED_VECTORS = 4

Row = Callable[[Int, bool], State]  # (column, whether lanes may lie past the row) -> vector state
RowWriter = Callable[[Int, State, Int | None], None]  # (column, vector state, how many lanes or None for all)


def lane_bytes(monoid: Monoid) -> int:
    return int(max(dtype.nbytes for dtype in monoid.types))


class Lanes(Folding):
    """Emits code on vectors of `count` lanes. Without `unrolled`, it gives up some speed for a shorter build."""

    def __init__(self, kernel: CpuFunction, monoid: Monoid, count: int, unrolled: bool = True) -> None:
        super().__init__(kernel.builder, monoid, count)
        self.kernel, self.unrolled, self.width = kernel, unrolled, lane_bytes(monoid)
        self.integer = data_type(f"int{8 * self.width}")
        self._group = min(SHUFFLE_GROUP_BYTES // self.width, count)

    def for_run_of(self, count: Int | None) -> Lanes:
        monoid = self.monoid.for_run_of(count)
        if monoid is not self.monoid and (self.width > 4 or self.count < 4):  # its lanes are already 8 bytes wide
            return Lanes(self.kernel, monoid, self.count, self.unrolled)
        return self if monoid is self.monoid else _Halves(self.kernel, monoid, self.count, self.unrolled)

    def converted(self, state: State) -> State:
        """Converts a state to this monoid's types. It also accepts the two-halves form from `for_run_of`."""
        types = self.monoid.types
        if len(state) <= len(types):
            return super().converted(state)
        halves = Evaluator(self.builder, self.count // 2, {}).results(state, types * 2)
        pairs = zip(types, halves, halves[len(types) :], strict=False)
        return tuple(self.builder.var("wide", value_type(t, self.count), call("joined", a, b)) for t, a, b in pairs)

    def select(self, mask: Expr, chosen: State, other: State) -> State:
        return tuple(self.evaluator().select(mask, a, b) for a, b in zip(chosen, other, strict=True))

    def counting_from(self, start: Expr, dtype: DataType) -> Expr:
        vector = value_type(dtype, self.count)
        iota = self.builder.var("lane", vector, call(f"iota<{vector.cpp_name}>"))
        return self.evaluator().binary(expr.Add, iota, self.builder.var("start", dtype, start))

    def keep_first(self, state: State, count: Int) -> State:
        """Replaces the lanes from `count` on with the identity."""
        limit = self.builder.var("kept", self.integer, count)
        mask = self.evaluator().binary(expr.LessThan, self.counting_from(0, self.integer), limit)
        return self.select(mask, state, self.identity())

    def keep_between(self, state: State, low: Int, high: Int) -> State:
        """Replaces the lanes before `low`, and those from `high` on, with the identity."""
        limit = self.builder.var("skipped", self.integer, expr.convert(low))
        mask = self.evaluator().binary(expr.LessThan, self.counting_from(0, self.integer), limit)
        return self.select(mask, self.identity(), self.keep_first(state, high))

    def load(self, buffer: Expr, offset: Int) -> Expr:
        loaded = call(f"load<{self.count}>", buffer + offset)
        return self.builder.var("x", value_type(stored_type(buffer), self.count), loaded)

    def load_tensor(self, tensor: Tensor, offset: Int, may_overrun: bool) -> Expr:
        if not may_overrun:
            return self.load(tensor.pointer, offset)
        loaded = call(f"load_before<{self.count}>", tensor.pointer + offset, tensor.pointer + tensor.length)
        return self.builder.var("x", value_type(tensor.dtype, self.count), loaded)

    def lane_by_lane(self, types: Sequence[DataType], count: Int, scalars: Callable[[Int], Sequence[Expr]]) -> State:
        """Vectors whose first `count` lanes are `scalars(lane)`."""
        arrays = [self.builder.array("lanes", dtype, self.count) for dtype in types]
        for array, dtype in zip(arrays, types, strict=True):
            self.builder.do("store", array, self.evaluator().cast(expr.convert(0), dtype))
        with self.builder.loop("lane", count, unroll=1) as lane:
            self.builder.assign_state([array[lane] for array in arrays], tuple(scalars(lane)))
        return self.load_state(arrays, 0)

    def padded(self, row: Row, first: Int, low: Int, high: Int) -> State:
        """Loads the vector at `first`. Lanes outside `low` to `high` are not read, and get the identity."""
        builder, state = self.builder, self.accumulator()
        is_inside = all_of(first >= low, first + self.count <= high)
        with builder.when(call("is_usual", is_inside)):
            builder.assign_state(state, row(first, False))
        with builder.when(all_of(negated(is_inside), first + self.count > low, first < high, low < high)):
            start = builder.let("start", most(first, low))
            real = self.keep_first(row(start, True), least(high - start, self.count))
            moved = tuple(builder.var("moved", x.type, call("moved_up", x, start - first)) for x in real)
            builder.assign_state(state, self.keep_between(moved, start - first, self.count))
        return state

    def slid(self, low: State, high: State, skipped: int) -> State:
        """Concatenates two vectors, and takes one vector's worth of lanes after the first `skipped`."""
        pairs = zip(low, high, strict=True)
        return tuple(self.builder.var("mixed", a.type, call(f"slid<{skipped}>", a, b)) for a, b in pairs)

    def scanned(self, state: State, carry: State, backward: bool = False) -> State:
        """Returns the inclusive scan of `state`, starting from `carry`. Then it adds the whole vector to `carry`."""

        def joined(nearer: State, other: State) -> State:
            return self.combine(nearer, other) if backward else self.combine(other, nearer)

        for shift in (1 << level for level in range(self.count.bit_length() - 1)):
            pair = (state, self.identity()) if backward else (self.identity(), state)
            state = joined(state, self.slid(*pair, shift if backward else self.count - shift))
        scanned, last = self.builder.copy_state("scanned", joined(state, carry)), 0 if backward else self.count - 1
        whole = tuple(self.builder.var("whole", x.type, call("lane_of", x, last)) for x in state)
        self.assign(carry, joined(whole, carry))  # taking a lane of `scanned` would lengthen the dependency chain
        return scanned

    def in_first_lane(self, state: State) -> State:
        """Lane 0 of the result is the total of all the lanes, in order."""
        for distance in (1 << level for level in range(self.count.bit_length() - 1)):
            state = self.combine(state, self.shuffle(state, state, [lane ^ distance for lane in range(self.count)]))
        return state

    def first_lane(self, state: State) -> State:
        return tuple(self.builder.var("total", dtype_of(part), call("lane_at", part, 0)) for part in state)

    def load_state(self, buffers: Sequence[Expr], offset: Int) -> State:
        return tuple(self.load(buffer, offset) for buffer in buffers)

    def store_state(self, buffers: Sequence[Expr], offset: Int, state: State, count: Int | None = None) -> None:
        for buffer, value in zip(buffers, state, strict=True):
            if count is None:
                self.builder.do("store", buffer + offset, value)
            else:
                self.builder.do("store_first", buffer + offset, value, count)

    def allocate_state(self, hint: str, length: int) -> list[Expr]:
        return [self.kernel.allocate(hint, dtype, length) for dtype in self.monoid.types]

    def _unroll(self, vectors: Int) -> int:
        return _UNROLLED_VECTORS if self.unrolled and isinstance(vectors, int) and vectors <= _UNROLLED_VECTORS else 0

    def each_vector(self, length: Int, body: Callable[[Int, Int | None], None], guard_last: bool = False) -> None:
        """Calls `body(offset, None)` for full vectors, then `body(offset, lanes)` for what is left."""
        length = self.builder.let("length", length)
        full = self.builder.let("full", (length - 1 if guard_last else length) // self.count)
        with self.builder.loop("vector", full, self._unroll(full)) as vector:
            body(vector * self.count, None)
        left = self.builder.let("left", length - full * self.count)
        with self.builder.when(left > 0):
            body(full * self.count, left)

    def copy_row(self, row: Row, write: RowWriter, start: Int, length: Int, overruns: bool = False) -> None:
        def vector(offset: Int, left: Int | None) -> None:
            column = self.builder.let("column", start + offset)
            write(column, row(column, left is not None), left)

        self.each_vector(length, vector, overruns)

    def fill(self, length: Int, buffers: Sequence[Expr], start: Int, value: Callable[[Int], State]) -> None:
        """Stores `value(offset)` at each offset from `start`, and may write up to a vector past the length."""
        with self.builder.loop("vector", ceil_div(length, self.count)) as vector:
            offset = self.builder.let("at", vector * self.count)
            self.store_state(buffers, start + offset, value(offset))

    def shuffle(self, a: State, b: State, picks: Sequence[int]) -> State:
        if list(picks) == list(range(self.count)):
            return a
        name = f"shuffle<{', '.join(map(str, picks))}>"
        return tuple(self.builder.var("mixed", x.type, call(name, x, y)) for x, y in zip(a, b, strict=True))

    def _unzip(self, phase: int, unit: int, group: int) -> list[int]:
        """Shuffle indices that take every other `unit` of lanes from two vectors, separately within each `group`."""
        return [
            vector + start + pair + phase * unit + lane
            for start in range(0, self.count, group)
            for vector in (0, self.count)
            for pair in range(0, group, 2 * unit)
            for lane in range(unit)
        ]

    def every_nth(self, vectors: Sequence[State], phase: int) -> tuple[State, list[int]]:
        """Takes elements `phase`, `phase + n`, ... from n consecutive vectors. Also returns which one each lane holds.

        For n of 2 and 4 the lanes come out permuted, the same way for each phase, so the caller can undo that once
        after combining.
        """
        stride = len(vectors)
        if stride == 3:
            owners = {(lane * 3 + phase) % self.count: (lane * 3 + phase) // self.count for lane in range(self.count)}
            merged = vectors[0]
            for index in (1, 2):
                blend = [lane + self.count * (owners[lane] == index) for lane in range(self.count)]
                merged = self.shuffle(merged, vectors[index], blend)
            picks = [(lane * 3 + phase) % self.count for lane in range(self.count)]
            return self.shuffle(merged, merged, picks), list(range(self.count))
        held = [list(range(index * self.count, (index + 1) * self.count)) for index in range(stride)]
        while len(vectors) > 1:
            picks = self._unzip(phase % 2, 1, self._group if self._group >= stride else self.count)
            vectors = [self.shuffle(a, b, picks) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
            held = [[(a + b)[pick] for pick in picks] for a, b in zip(held[::2], held[1::2], strict=True)]
            phase //= 2
        return vectors[0], [element // stride for element in held[0]]

    def strided(self, vectors: Sequence[State], phase: int) -> State:
        """As `every_nth`, with the lanes in order."""
        state, held = self.every_nth(vectors, phase)
        return self.shuffle(state, state, [held.index(lane) for lane in range(self.count)])

    def interleaved(self, vectors: Sequence[State]) -> list[State]:
        """Lane 0 of each vector, then lane 1 of each, and so on."""
        found = []
        for part in range(len(vectors)):
            places = [divmod(part * self.count + lane, len(vectors)) for lane in range(self.count)]
            state, picks = vectors[0], [lane for lane, _ in places]
            for number, vector in enumerate(vectors[1:], 1):
                taken = [
                    self.count + lane if source_number == number else at
                    for at, (lane, source_number) in zip(picks, places, strict=True)
                ]
                state, picks = self.shuffle(state, vector, taken), list(range(self.count))
            found.append(state)
        return found

    def fold_run(self, row: Row, first: Int, length: Int, bound: int | None) -> State:
        """Combines `length` consecutive elements, at most `bound`, into the lanes of one vector."""
        full = self.builder.let("full", length // self.count)
        vectors = None if bound is None else ceil_div(bound, self.count)
        total = self.fold(full, lambda vector: row(first + vector * self.count, False), vectors, self._unroll(full))
        left = self.builder.let("left", length - full * self.count)
        with self.builder.when(left > 0):
            self.update(total, self.keep_first(row(first + full * self.count, True), left))
        return total

    def fold_lanes(self, count: Int, fill: Callable[[Int], State], bound: int | None = None) -> State:
        """Returns a vector whose lane i, for i < `count` <= `bound`, is the horizontal reduction of `fill(i)`."""
        builder, used = self.builder, min(bound or self.count, self.count)
        arrays = [builder.array("folds", value_type(dtype, self.count), used) for dtype in self.monoid.types]
        with builder.loop("lane", used) as lane:
            total = self.accumulator()
            with builder.when(lane < count):
                builder.assign_state(total, fill(lane))
            builder.assign_state([array[lane] for array in arrays], total)
        states = [tuple(builder.var("fold", a.type.dtype, a[lane]) for a in arrays) for lane in range(used)]
        width = self.count
        while width > 1:
            within_groups, width = self.count // width < self._group, width // 2
            unit, group = (1, self._group) if within_groups else (self._group, self.count)
            states = [
                self.combine_all([self.shuffle(a, b, self._unzip(phase, unit, group)) for phase in (0, 1)])
                for a, b in zip(states[::2], [*states[1::2], states[-1]], strict=False)
            ]
        return states[0]


class _Halves(Lanes):
    """A state that was widened to float64, held as two vectors: its low lanes and its high lanes.

    GCC passes a vector that is wider than a register through memory, which is several times slower.
    """

    def __init__(self, kernel: CpuFunction, monoid: Monoid, count: int, unrolled: bool) -> None:
        super().__init__(kernel, Monoid.side_by_side([monoid, monoid]), count // 2, unrolled)

    def converted(self, state: State) -> State:
        if len(state) < len(self.monoid.types):
            state = tuple(
                self.builder.var("part", value_type(dtype_of(value), self.count), call(f"half<{number}>", value))
                for number in (0, 1)
                for value in state
            )
        return super().converted(state)

    def allocate_state(self, hint: str, length: int) -> list[Expr]:
        return super().allocate_state(hint, length // 2)

    def load_state(self, buffers: Sequence[Expr], offset: Int) -> State:
        return super().load_state(buffers, offset // 2)

    def store_state(self, buffers: Sequence[Expr], offset: Int, state: State, count: Int | None = None) -> None:
        super().store_state(buffers, offset // 2, state, count)
