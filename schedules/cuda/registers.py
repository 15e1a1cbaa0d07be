"""Small windows: each thread computes a box of outputs in registers, from 16-byte loads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir import dtypes, expr

from ..access import Access, load_state
from ..analysis.ranges import Ranges
from ..analysis.windows import only_reduction
from ..expressions import Expr, State, call, walk
from ..integers import Int, ceil_div, product
from ..ir import Condition, all_of, c_type, carrier, is_half, stored_type
from ..reduction import Reduction
from ..stage import Stage, require
from ..window import Channels, Sliding
from . import cost
from .kernel import THREADS, Candidate, CudaKernel, fold_window, index_type, is_wide, run_length, run_type

_MAX_LIVE_VALUES = 160  # of the 255 registers that a thread may have
_MAX_STATEMENTS = 1500  # keeps the compile near a second
_PLAIN_ARITHMETIC = 32  # nodes of a definition that the limit above allows for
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
    element = reduction.element[0]
    while isinstance(element, expr.Cast) and element.target_type == dtypes.float32:
        element = element.expr
    plain = is_half(tensor.dtype) and len(monoid.combined) == 1 and element is variable
    if plain and isinstance(combined, expr.Call) and set(combined.args) == {*monoid.left, *monoid.right}:
        return str(combined.func_var.name) if combined.func_var.name in _PACKED_FUNCTIONS else None
    return None


def _stores_runs(reduction: Reduction, width: int) -> bool:
    """Whether this many neighbouring outputs are always an aligned run of each tensor that they go to."""
    variables, column = [reduction.plane, *reduction.coords], reduction.coords[-1]
    ranges = Ranges().counting(variables, [reduction.planes, *reduction.outs])
    rests = [ranges.size(store.offset) - ranges.size(column) for store in reduction.stores]
    aligned = all(column not in rest.variables() and all(c % width == 0 for c in rest.terms.values()) for rest in rests)
    return width == 1 or (aligned and isinstance(reduction.outs[-1], int) and reduction.outs[-1] % width == 0)


class _Box:
    """Straight-line code for one thread's outputs. Each load and partial result is emitted once."""

    def __init__(self, access: Access, shape: _Shape, plane: Expr, corner: Sequence[Int]) -> None:
        self.access, self.builder, self.shape, self.plane = access, access.builder, shape, plane
        self.axes: list[Sliding] = list(access.axes)  # type: ignore[arg-type]
        self.base = self.builder.let("plane_start", plane * product(access.reduction.sizes), dtypes.int64)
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
        fill = self.access.identity()[0] if self.packed else 0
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
        real = self._is_real(run_offsets)
        state = self.access.element(
            self.plane,
            self._coords(offsets),
            lambda s: self._element(self.run(s, run_offsets), s, lane),
            real is not True,
        )
        if real is True:
            return state
        identity = self.access.identity()
        real = expr.convert(real)
        return tuple(
            self.builder.var("x", a.type, expr.IfThenElse(real, a, b)) for a, b in zip(state, identity, strict=True)
        )

    def _reduced(self, offsets: tuple[int, ...], outputs: tuple[int, ...]) -> State:
        """The leading axes at input `offsets`, the rest reduced to `outputs`."""
        if not outputs:
            return self._tap(offsets)
        return self.access.combine_all(
            [self.reduced((*offsets, tap), outputs[1:]) for tap in self._taps(len(offsets), outputs[0])]
        )

    def _packed_run(self, offsets: tuple[int, ...], outputs: tuple[int, ...], start: int) -> Expr:
        """The outer axes reduced two halves at a time, before anything is unpacked."""
        if not outputs:
            return self.run(self.access.sources[0], (*offsets, start))
        runs = [self.packed_run((*offsets, tap), outputs[1:], start) for tap in self._taps(len(offsets), outputs[0])]
        return functools.reduce(lambda a, b: self.builder.var("packed", a.type, call(str(self.packed), a, b)), runs)

    def state(self, outputs: tuple[int, ...]) -> State:
        if not self.packed:
            return self.reduced((), outputs)
        source, taps = self.access.sources[0], self._taps(len(outputs) - 1, outputs[-1])
        columns = [(self.packed_run((), outputs[:-1], start), lane) for start, lane in map(self._split_run, taps)]
        return self.access.combine_all([(self._element(run, source, lane),) for run, lane in columns])


class _Kernel:
    def __init__(self, reduction: Reduction, shape: _Shape) -> None:
        self.planes, self.outs, self.shape, self.kernel = reduction.planes, reduction.outs, shape, CudaKernel()
        self.boxes = [ceil_div(out, extent) for out, extent in zip(self.outs, shape.box, strict=True)]
        self.boxes[0] = ceil_div(self.boxes[0], shape.walk)
        blocks = ceil_div(self.planes * product(self.boxes), THREADS)
        self.builder, self.block, self.thread = self.kernel.launch(blocks, index_type([reduction]))
        self.access = Access(self.builder, reduction)
        self.rows = list(itertools.product(*map(range, shape.box[:-1])))
        self.width = shape.box[-1]

    def _place(self, thread: Int, step: Int) -> tuple[Expr, list[Int], Condition]:
        """A thread's plane, its first output, and whether it has any."""
        number = self.builder.let("number", self.block * THREADS + thread, dtypes.int64)
        plane, in_plane = self.builder.split("box", number, [self.planes, product(self.boxes)])
        first, *rest = self.builder.split("box", in_plane, self.boxes)
        boxes = [first * self.shape.walk + step, *rest]
        corner = [self.builder.let("corner", box * extent) for box, extent in zip(boxes, self.shape.box, strict=True)]
        return plane, corner, all_of(plane < self.planes, self.shape.walk == 1 or corner[0] < self.outs[0])

    def _at(self, corner: Sequence[Int], offsets: Sequence[Int]) -> tuple[list[Int], Condition]:
        coords = [start + offset for start, offset in zip(corner, offsets, strict=True)]
        ragged = [
            not isinstance(out, int) or out % extent for out, extent in zip(self.outs, self.shape.box, strict=True)
        ]
        return coords, all_of(*(at < out for at, out, check in zip(coords, self.outs, ragged, strict=True) if check))

    def _store_runs(self, buffers: Sequence[Expr], offsets: Sequence[Int], results: Sequence[State]) -> None:
        for part, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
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
                        self.access.results(plane, [*coords[:-1], coords[-1] + c], s) for c, s in enumerate(states)
                    ]
                    self._store_runs(self.access.outputs, self.access.output_offsets(plane, coords), results)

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
                self._store_runs(shared, [number * per_row + self.thread * self.width] * len(shared), states)
        builder.do("barrier")
        with builder.loop("turn", self.width, unroll=1) as turn:
            slot = builder.let("slot", turn * THREADS + self.thread)
            plane, corner, active = self._place(slot // self.width, step)
            for number, row in enumerate(self.rows):
                coords, inside = self._at(corner, (*row, slot % self.width))
                with builder.when(all_of(active, inside)):
                    self.access.write(plane, coords, load_state(builder, shared, number * per_row + slot))
        if self.shape.walk > 1:
            builder.do("barrier")

    def _unaligned(self, step: Int) -> None:
        plane, corner, active = self._place(self.thread, step)
        with self.builder.when(active), self.builder.loop("output", product(self.shape.box), unroll=1) as output:
            coords, inside = self._at(corner, self.builder.split("in_box", output, self.shape.box))
            with self.builder.when(inside):
                state = fold_window(self.access, coords, lambda at: self.access.read(plane, at), unroll=False)
                self.access.write(plane, coords, state)

    def build(self) -> CudaKernel:
        builder, vectorised = self.builder, self.shape.load_run > 1 or self.width > 1
        tensors = [*self.access.sources, *self.access.outputs]
        with builder.loop("step", self.shape.walk, unroll=1) as step:
            with builder.when(all_of(*(call("is_aligned", tensor) for tensor in tensors if vectorised))):
                (self._direct if _stores_runs(self.access.reduction, self.width) else self._exchanged)(step)
            if vectorised:
                with builder.otherwise():
                    self._unaligned(step)
        return self.kernel


def _build(reduction: Reduction, shape: _Shape) -> CudaKernel:
    return _Kernel(reduction, shape).build()


def _cost(reduction: Reduction, shape: _Shape, exchanged: bool, arithmetic: int) -> float | None:
    axes: list[Sliding] = list(reduction.axes)  # type: ignore[arg-type]
    reads = [
        len({o * a.stride + t * a.dilation for o in range(n) for t in range(a.kernel)})
        for a, n in zip(axes, shape.box, strict=True)
    ]
    combines = sum(product([*reads[:i], *shape.box[i:]]) * (axis.kernel - 1) for i, axis in enumerate(axes))
    parts, state_bytes = len(reduction.monoid.types), reduction.monoid.state_bytes
    outputs, element_bytes = product(shape.box), reduction.element_bytes
    live = (
        product(reads) * len(reduction.sources) * max(element_bytes / 4, 1 / shape.load_run, 0.5)
        + outputs * state_bytes / 4
    )
    statements = (combines + product(reads)) * parts**2 + max(arithmetic - _PLAIN_ARITHMETIC, 0) * product(reads)
    too_large = live > _MAX_LIVE_VALUES or statements > _MAX_STATEMENTS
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


def register_tiles(stage: Stage, architecture: str) -> list[Candidate]:
    reduction = only_reduction(stage)
    axes, last = reduction.axes, reduction.axes[-1]
    require(
        all(isinstance(axis, Sliding) and not axis.oversized for axis in axes),
        "the window does not slide over real taps",
    )
    require(not is_wide(reduction) and len(axes) <= 4, "the window has too many taps or axes to unroll")
    assert isinstance(last, Sliding)
    moved = [tensor.dtype for tensor in reduction.sources.values()]
    load_run = min(run_length(moved, last.size), 8)
    widths = [width for width in (1, 2, 4, 8) if width <= load_run and width * last.stride % load_run == 0]
    heights = [[n for n in (1, 2, 4, 8) if n < 2 * cost.nominal_out(axis)] for axis in axes[:-1]]
    walks = (1, 2, 4, 8, 16) if len(axes) - isinstance(last, Channels) > 1 else (1,)
    shapes = [_Shape(box, load_run, steps) for box in itertools.product(*heights, widths) for steps in walks]
    exchanged = {width: not _stores_runs(reduction, width) for width in (1, *widths)}
    arithmetic, smallest = len(walk([*reduction.element, *reduction.results])), _Shape((1,) * len(axes), 1, 1)
    costs = {shape: _cost(reduction, shape, exchanged[shape.box[-1]], arithmetic) for shape in [*shapes, smallest]}
    return [
        Candidate(f"box {s.box}, runs of {s.load_run}, walk {s.walk}", value, functools.partial(_build, reduction, s))
        for s, value in costs.items()
        if value is not None
    ]
