"""Small windows: each thread computes a box of outputs in registers, from 16-byte loads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir import dtypes, expr

from schedules.access import Access
from schedules.cuda import cost
from schedules.cuda.kernel import (
    THREADS,
    Candidate,
    CudaKernel,
    finish,
    fold_window,
    index_type,
    is_wide,
    load_state,
    read_global,
    read_tap,
    run_length,
    run_type,
    write_global,
)
from schedules.ir import Condition, Expr, State, all_of, c_type, call, carrier, is_half, stored_type
from schedules.rules import as_pool, only_reduction, require
from schedules.task import KernelTask, PoolTask, Reduction
from schedules.window import Channels, Int, Sliding, ceil_div, product

_MAX_LIVE_VALUES = 160  # of the 255 registers that a thread may have
_MAX_STATEMENTS = 1500  # keeps the compile near a second
_PACKED_FUNCTIONS = ("maximum", "minimum")


@dataclass(frozen=True)
class _Shape:
    box: tuple[int, ...]  # outputs per thread along each axis
    load_run: int
    walk: int  # boxes that a thread takes in turn along the first axis, their shared rows still cached


def _packed_function(reduction: Reduction) -> str | None:
    """The helper that combines two halves in one instruction, if the definition is nothing more."""
    monoid, (variable, tensor) = reduction.monoid, next(iter(reduction.sources.items()))
    combined = monoid.combined[0]
    plain = is_half(tensor.type.dtype) and len(monoid.combined) == 1 and reduction.element[0] is variable
    if plain and isinstance(combined, expr.Call) and set(combined.args) == {*monoid.left, *monoid.right}:
        return str(combined.func_var.name) if combined.func_var.name in _PACKED_FUNCTIONS else None
    return None


class _Box:
    """Straight-line code for one thread's outputs. Each load and partial result is emitted once."""

    def __init__(self, access: Access, shape: _Shape, plane: Expr, corner: Sequence[Int]) -> None:
        self.access, self.builder, self.shape, self.corner = access, access.builder, shape, corner
        self.axes: list[Sliding] = list(access.axes)  # type: ignore[arg-type]
        self.base = self.builder.let("plane_start", plane * product(access.sizes), dtypes.int64)
        self.packed = _packed_function(access.reduction) if shape.load_run > 1 and len(self.axes) > 1 else None
        self.origin = [self.builder.let("origin", axis.origin(at)) for axis, at in zip(self.axes, corner, strict=True)]
        self.skew = -self.axes[-1].begin % shape.load_run if shape.load_run > 1 else 0
        self.run = functools.cache(self._run)
        self.reduced = functools.cache(self._reduced)
        self.packed_run = functools.cache(self._packed_run)

    def _taps(self, index: int, output: int) -> list[int]:
        axis = self.axes[index]
        return [output * axis.stride + tap * axis.dilation for tap in range(axis.kernel)]

    def _is_real(self, offsets: Sequence[int]) -> Condition:
        """Only the sides that some thread can cross are checked."""
        checks = []
        for axis, origin, offset, extent in zip(self.axes, self.origin, offsets, self.shape.box, strict=True):
            if not axis.is_static or offset < axis.begin:
                checks.append(origin + offset >= 0)
            if not axis.is_static or axis.origin((axis.out - 1) // extent * extent) + offset >= axis.size:
                checks.append(origin + offset < axis.size)
        return all_of(*checks)

    def _coords(self, offsets: Sequence[int]) -> list[Int]:
        return [origin + offset for origin, offset in zip(self.origin, offsets, strict=True)]

    def _run(self, source: Expr, offsets: tuple[int, ...]) -> Expr:
        """An aligned run lies wholly inside its row or wholly outside."""
        dtype, length = stored_type(source), self.shape.load_run
        fill = self.access.monoid.emit_identity(self.builder)[0] if self.packed else 0
        run = self.builder.var("run", run_type(dtype, length), call(f"run_of<{c_type(dtype)}>", *[fill] * length))
        with self.builder.when(self._is_real(offsets)):
            address = source + self.base + self.access.source_offset(0, self._coords(offsets))
            self.builder.assign(run, call(f"load_run<{length}>", address))
        return run

    def _split_run(self, offset: int) -> tuple[int, int]:
        lane = (offset + self.skew) % self.shape.load_run
        return offset - lane, lane

    def _element(self, run: Expr, source: Expr, lane: int) -> Expr:
        return self.builder.var("x", carrier(stored_type(source)), call(f"element<{lane}>", run))

    def _tap(self, offsets: tuple[int, ...]) -> State:
        start, lane = self._split_run(offsets[-1])
        run_offsets = (*offsets[:-1], start)
        state = read_tap(self.access, self._coords(offsets), lambda s: self._element(self.run(s, run_offsets), s, lane))
        real = self._is_real(run_offsets)
        if real is True:
            return state
        identity = self.access.monoid.emit_identity(self.builder)
        real = expr.convert(real)
        return tuple(
            self.builder.var("x", a.type, expr.IfThenElse(real, a, b)) for a, b in zip(state, identity, strict=True)
        )

    def _combine_all(self, states: Sequence[State]) -> State:
        return functools.reduce(lambda a, b: self.access.monoid.emit_combine(self.builder, a, b), states)

    def _reduced(self, offsets: tuple[int, ...], outputs: tuple[int, ...]) -> State:
        """The leading axes at input `offsets`, the rest reduced to `outputs`."""
        if not outputs:
            return self._tap(offsets)
        return self._combine_all(
            [self.reduced((*offsets, tap), outputs[1:]) for tap in self._taps(len(offsets), outputs[0])]
        )

    def _packed_run(self, offsets: tuple[int, ...], outputs: tuple[int, ...], start: int) -> Expr:
        """The outer axes reduced two halves at a time, before anything is unpacked."""
        if not outputs:
            return self.run(next(iter(self.access.sources.values())), (*offsets, start))
        runs = [self.packed_run((*offsets, tap), outputs[1:], start) for tap in self._taps(len(offsets), outputs[0])]
        return functools.reduce(lambda a, b: self.builder.var("packed", a.type, call(str(self.packed), a, b)), runs)

    def state(self, outputs: tuple[int, ...]) -> State:
        if not self.packed:
            return self.reduced((), outputs)
        source, taps = next(iter(self.access.sources.values())), self._taps(len(outputs) - 1, outputs[-1])
        columns = [(self.packed_run((), outputs[:-1], start), lane) for start, lane in map(self._split_run, taps)]
        return self._combine_all([(self._element(run, source, lane),) for run, lane in columns])


class _Kernel:
    def __init__(self, task: PoolTask, shape: _Shape) -> None:
        self.task, self.shape, self.kernel = task, shape, CudaKernel(task)
        reduction = task.reductions[0]
        self.outs = [axis.out for axis in reduction.axes]
        self.boxes = [ceil_div(out, extent) for out, extent in zip(self.outs, shape.box, strict=True)]
        self.boxes[0] = ceil_div(self.boxes[0], shape.walk)
        blocks = ceil_div(task.planes * product(self.boxes), THREADS)
        self.builder, self.block, self.thread = self.kernel.launch(blocks, index_type(task))
        self.access = Access(self.builder, task, reduction, self.kernel.pointers)
        self.rows = list(itertools.product(*map(range, shape.box[:-1])))
        self.width = shape.box[-1]

    def _place(self, thread: Int, step: Int) -> tuple[Expr, list[Int], Condition]:
        """A thread's plane, its first output, and whether it has any."""
        number = self.builder.let("number", self.block * THREADS + thread, dtypes.int64)
        plane, in_plane = self.builder.split("box", number, [self.task.planes, product(self.boxes)])
        first, *rest = self.builder.split("box", in_plane, self.boxes)
        boxes = [first * self.shape.walk + step, *rest]
        corner = [self.builder.let("corner", box * extent) for box, extent in zip(boxes, self.shape.box, strict=True)]
        return plane, corner, all_of(plane < self.task.planes, self.shape.walk == 1 or corner[0] < self.outs[0])

    def _at(self, corner: Sequence[Int], offsets: Sequence[Int]) -> tuple[list[Int], Condition]:
        coords = [start + offset for start, offset in zip(corner, offsets, strict=True)]
        ragged = [
            not isinstance(out, int) or out % extent for out, extent in zip(self.outs, self.shape.box, strict=True)
        ]
        return coords, all_of(*(at < out for at, out, check in zip(coords, self.outs, ragged, strict=True) if check))

    def _store_runs(self, buffers: Sequence[Expr], offset: Int, results: Sequence[State]) -> None:
        for part, buffer in enumerate(buffers):
            dtype = stored_type(buffer)
            length = run_length([dtype], self.width)
            for start in range(0, self.width, length):
                run = call(f"run_of<{c_type(dtype)}>", *(result[part] for result in results[start : start + length]))
                self.builder.do("store_run", expr.Add(buffer, expr.convert(offset + start)), run)

    def _direct(self, step: Int) -> None:
        plane, corner, active = self._place(self.thread, step)
        with self.builder.when(active):
            box = _Box(self.access, self.shape, plane, corner)
            for row in self.rows:
                states = [box.state((*row, column)) for column in range(self.width)]
                coords, inside = self._at(corner, (*row, 0))
                with self.builder.when(inside):
                    results = [
                        finish(self.access, plane, [*coords[:-1], coords[-1] + c], s) for c, s in enumerate(states)
                    ]
                    self._store_runs(self.access.outputs, self.access.output_offset(plane, coords), results)

    def _exchanged(self, step: Int) -> None:
        """Output rows that are not aligned go through shared memory, so that each warp still stores a whole line."""
        builder, per_row = self.builder, THREADS * self.width
        shared = [
            builder.array("exchange", dtype, len(self.rows) * per_row, True) for dtype in self.access.monoid.types
        ]
        plane, corner, active = self._place(self.thread, step)
        with builder.when(active):
            box = _Box(self.access, self.shape, plane, corner)
            for number, row in enumerate(self.rows):
                states = [box.state((*row, column)) for column in range(self.width)]
                self._store_runs(shared, number * per_row + self.thread * self.width, states)
        builder.do("barrier")
        with builder.loop("turn", self.width, unroll=1) as turn:
            slot = builder.let("slot", turn * THREADS + self.thread)
            plane, corner, active = self._place(slot // self.width, step)
            for number, row in enumerate(self.rows):
                coords, inside = self._at(corner, (*row, slot % self.width))
                with builder.when(all_of(active, inside)):
                    write_global(self.access, plane, coords, load_state(builder, shared, number * per_row + slot))
        if self.shape.walk > 1:
            builder.do("barrier")

    def _unaligned(self, step: Int) -> None:
        plane, corner, active = self._place(self.thread, step)
        with self.builder.when(active), self.builder.loop("output", product(self.shape.box), unroll=1) as output:
            coords, inside = self._at(corner, self.builder.split("in_box", output, self.shape.box))
            with self.builder.when(inside):
                state = fold_window(self.access, coords, lambda at: read_global(self.access, plane, at), unroll=False)
                write_global(self.access, plane, coords, state)

    def build(self) -> CudaKernel:
        builder, vectorised = self.builder, self.shape.load_run > 1 or self.width > 1
        tensors = [*self.access.sources.values(), *self.access.outputs]
        with builder.loop("step", self.shape.walk, unroll=1) as step:
            with builder.when(all_of(*(call("is_aligned", tensor) for tensor in tensors if vectorised))):
                (self._direct if self.width == 1 or self.outs[-1] % self.width == 0 else self._exchanged)(step)
            if vectorised:
                with builder.otherwise():
                    self._unaligned(step)
        return self.kernel


def _build(task: PoolTask, shape: _Shape) -> CudaKernel:
    return _Kernel(task, shape).build()


def _cost(reduction: Reduction, shape: _Shape) -> float | None:
    axes: list[Sliding] = list(reduction.axes)  # type: ignore[arg-type]
    reads = [
        len({o * a.stride + t * a.dilation for o in range(n) for t in range(a.kernel)})
        for a, n in zip(axes, shape.box, strict=True)
    ]
    combines = sum(product([*reads[:i], *shape.box[i:]]) * (axis.kernel - 1) for i, axis in enumerate(axes))
    parts, state_bytes = len(reduction.monoid.types), sum(dtype.nbytes for dtype in reduction.monoid.types)
    outputs, element_bytes = product(shape.box), max(t.type.dtype.nbytes for t in reduction.sources.values())
    live = (
        product(reads) * len(reduction.sources) * max(element_bytes / 4, 1 / shape.load_run, 0.5)
        + outputs * state_bytes / 4
    )
    exchanged = shape.box[-1] > 1 and axes[-1].out % shape.box[-1]
    too_large = live > _MAX_LIVE_VALUES or (combines + product(reads)) * parts**2 > _MAX_STATEMENTS
    if outputs > 1 and (too_large or (exchanged and outputs * THREADS * state_bytes > 32 << 10)):
        return None
    threads, block = THREADS, list[int]()
    for axis, extent in zip(reversed(axes), reversed(shape.box), strict=True):
        boxes = ceil_div(cost.nominal_out(axis), extent)
        block.insert(0, extent * min(boxes, threads))
        threads = max(threads // boxes, 1)
    block[0] *= shape.walk
    moved = outputs * element_bytes * (1 + product(min(axis.stride, axis.kernel) for axis in axes))
    idle = product(
        ceil_div(cost.nominal_out(a), n) * n / cost.nominal_out(a) for a, n in zip(axes, shape.box, strict=True)
    )
    loads = product(reads[:-1]) * ceil_div(reads[-1] + shape.load_run - 1, shape.load_run)
    instructions = idle * (40 + 6 * loads + combines * parts**2 + outputs * (12 if exchanged else 3)) / moved
    return cost.estimate(cost.rereads(axes, block, element_bytes), instructions, moved * THREADS * shape.walk)


def register_tiles(task: KernelTask, architecture: str) -> list[Candidate]:
    reduction, pool = only_reduction(task), as_pool(task)
    axes, last = reduction.axes, reduction.axes[-1]
    require(
        all(isinstance(axis, Sliding) and not axis.oversized for axis in axes),
        "the window does not slide over real taps",
    )
    require(not is_wide(reduction) and len(axes) <= 4, "the window has too many taps or axes to unroll")
    assert isinstance(last, Sliding)
    moved = [tensor.type.dtype for tensor in reduction.sources.values()]
    load_run = min(run_length(moved, last.size), 8)
    widths = [width for width in (1, 2, 4, 8) if width <= load_run and width * last.stride % load_run == 0]
    heights = [[n for n in (1, 2, 4, 8) if n < 2 * cost.nominal_out(axis)] for axis in axes[:-1]]
    walks = (1, 2, 4, 8, 16) if len(axes) - isinstance(last, Channels) > 1 else (1,)
    shapes = [_Shape(box, load_run, walk) for box in itertools.product(*heights, widths) for walk in walks]
    costs = {shape: _cost(reduction, shape) for shape in [*shapes, _Shape((1,) * len(axes), 1, 1)]}
    return [
        Candidate(f"box {s.box}, runs of {s.load_run}, walk {s.walk}", value, functools.partial(_build, pool, s))
        for s, value in costs.items()
        if value is not None
    ]
