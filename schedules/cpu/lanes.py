"""Vector operations on reducer states: loads, stores, row loops and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType, data_type

from schedules.access import Access
from schedules.cpu.kernel import CpuKernel
from schedules.formula import Evaluator
from schedules.ir import Expr, State, call, stored_type, value_type
from schedules.task import Monoid
from schedules.window import Int

SHUFFLE_GROUP_BYTES = 16  # x86 shuffles are cheapest within each 128 bits of a register
PREFETCH_BYTES = 1024
_UNROLLED_VECTORS = 4

Row = Callable[[Int, bool], State]  # (column, whether lanes may lie past the row) -> vector state


class Lanes:
    def __init__(self, kernel: CpuKernel, access: Access, count: int, monoid: Monoid | None = None) -> None:
        self.kernel, self.builder, self.access, self.monoid = kernel, kernel.builder, access, monoid or access.monoid
        self.count = count
        self.width = max(dtype.nbytes for dtype in self.monoid.types)
        self.integer = data_type(f"int{8 * self.width}")
        self._group = min(SHUFFLE_GROUP_BYTES // self.width, count)

    def evaluator(self) -> Evaluator:
        return Evaluator(self.builder, self.count, {})

    def identity(self) -> State:
        return self.monoid.emit_identity(self.builder, self.count)

    def accumulator(self) -> State:
        return self.builder.copy_state("total", self.identity())

    def combine(self, earlier: State, later: State) -> State:
        return self.monoid.emit_combine(self.builder, earlier, later, self.count)

    def combine_all(self, states: Sequence[State]) -> State:
        total = states[0]
        for state in states[1:]:
            total = self.combine(total, state)
        return total

    def update(self, total: State, later: State) -> None:
        self.monoid.emit_update(self.builder, total, later, self.count)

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

    def load(self, buffer: Expr, offset: Int, may_overrun: bool = False) -> Expr:
        if may_overrun:
            value = call(f"load_before<{self.count}>", buffer + offset, self.kernel.ends[buffer])
        else:
            value = call(f"load<{self.count}>", buffer + offset)
        return self.builder.var("x", value_type(stored_type(buffer), self.count), value)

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

    def each_vector(self, length: Int, body: Callable[[Int, Int | None], None], guard_last: bool = False) -> None:
        """Calls `body(offset, None)` for full vectors, then `body(offset, lanes)` for what is left."""
        length = self.builder.let("length", length)
        full = self.builder.let("full", (length - 1 if guard_last else length) // self.count)
        short = isinstance(full, int) and full <= _UNROLLED_VECTORS
        with self.builder.loop("vector", full, unroll=_UNROLLED_VECTORS if short else 0) as vector:
            body(vector * self.count, None)
        left = self.builder.let("left", length - full * self.count)
        with self.builder.when(left > 0):
            body(full * self.count, left)

    def shuffle(self, a: State, b: State, picks: Sequence[int]) -> State:
        if list(picks) == list(range(self.count)):
            return a
        name = f"shuffle<{', '.join(map(str, picks))}>"
        return tuple(self.builder.var("mixed", x.type, call(name, x, y)) for x, y in zip(a, b, strict=True))

    def _unzip(self, phase: int, unit: int, group: int) -> list[int]:
        """Within each `group` of lanes: every other `unit` of one vector, then of the next."""
        return [
            vector + start + pair + phase * unit + lane
            for start in range(0, self.count, group)
            for vector in (0, self.count)
            for pair in range(0, group, 2 * unit)
            for lane in range(unit)
        ]

    def every_nth(self, vectors: Sequence[State], phase: int) -> tuple[State, list[int]]:
        """Elements `phase`, `phase + n`, ... of n consecutive vectors, and which each lane holds.

        For n of 2 and 4 the order depends on n alone, so it can be restored once, after combining.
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

    def fold_run(self, row: Row, first: Int, length: Int, total: State) -> None:
        """Combines `length` consecutive elements into the lanes of `total`."""

        def add(offset: Int, count: Int | None) -> None:
            state = row(first + offset, count is not None)
            self.update(total, state if count is None else self.keep_first(state, count))

        self.each_vector(length, add)

    def fold_lanes(self, count: Int, fill: Callable[[Int, State], None]) -> State:
        """Lane i is the combination of all the lanes that `fill(i, total)` accumulates."""
        builder = self.builder
        arrays = [builder.array("folds", value_type(dtype, self.count), self.count) for dtype in self.monoid.types]
        with builder.loop("lane", self.count) as lane:
            total = self.accumulator()
            with builder.when(lane < count):
                fill(lane, total)
            builder.assign_state([array[lane] for array in arrays], total)
        states = [tuple(builder.var("fold", a.type.dtype, a[lane]) for a in arrays) for lane in range(self.count)]
        while len(states) > 1:
            within_groups = self.count // len(states) < self._group
            unit, group = (1, self._group) if within_groups else (self._group, self.count)
            states = [
                self.combine_all([self.shuffle(a, b, self._unzip(phase, unit, group)) for phase in (0, 1)])
                for a, b in zip(states[::2], states[1::2], strict=True)
            ]
        return states[0]

    def input_row(self, offset: Int, position: Callable[[Int], Expr], count: Callable[[Int], Expr], ahead: int) -> Row:
        """The row at `offset` in the sources, prefetching `ahead` elements on."""

        def read(column: Int, may_overrun: bool) -> State:
            def load(source: Expr) -> Expr:
                if ahead:
                    self.builder.do("prefetch", source + (offset + column), ahead * stored_type(source).nbytes)
                return self.load(source, offset + column, may_overrun)

            return self.access.element(load, lambda: position(column), lambda: count(column), self.count)

        return read

    def plane_numbers(self, first: Int) -> Expr:
        return self.counting_from(first, dtypes.int64)
