"""What every CUDA rule produces, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType, OpaqueType

from schedules.access import Access, tensor_pointers
from schedules.ir import Builder, Expr, State, c_type, call, carrier, pointer, stored_type, within
from schedules.task import KernelTask, PoolTask, Reduction
from schedules.window import Axis, Channels, Int, Sliding, ceil_div, product, spatial

THREADS = 256
WARP = 32
RUN_BYTES = 16
SHARED_BYTES = 48 << 10  # what every architecture gives a block without being asked
MAX_SMALL_TAPS = 27
MAX_SMALL_KERNEL = 12


@dataclass(frozen=True)
class Launch:
    builder: Builder
    blocks: Int


class CudaKernel:
    """Launches that run in order, all with the same arguments: tensors, workspaces, sizes."""

    def __init__(self, task: KernelTask, order: str = "last axis first") -> None:
        self.task = task
        self.order = order  # kernels of one operator with the same `order` give the same bits
        self.pointers = tensor_pointers(task)
        self.workspaces: dict[Expr, Int] = {}
        self.launches: list[Launch] = []

    def workspace(self, dtype: DataType, length: Int) -> Expr:
        buffer = pointer("workspace", dtype)
        self.workspaces[buffer] = length
        return buffer

    def launch(self, blocks: Int, index_type: DataType = dtypes.int64) -> tuple[Builder, Expr, Expr]:
        """A builder for the body, the block's index as int64, and the thread's."""
        builder = Builder(index_type)
        self.launches.append(Launch(builder, blocks))
        return (
            builder,
            builder.var("block", dtypes.int64, call("block_index")),
            builder.var("thread", dtypes.int32, call("thread_index")),
        )

    @contextmanager
    def each_element(self, total: Int) -> Iterator[tuple[Builder, Expr]]:
        builder, block, thread = self.launch(ceil_div(total, THREADS))
        index = builder.let("index", block * THREADS + thread)
        with builder.when(index < total):
            yield builder, index


@dataclass(frozen=True)
class Candidate:
    """One way to run a task. `cost` is a model's estimate, with 1 for moving each byte once."""

    label: str
    cost: float
    build: Callable[[], CudaKernel]


def index_type(task: PoolTask) -> DataType:
    """32-bit arithmetic inside a plane, when that is known to be safe."""
    for reduction in task.reductions:
        if not all(axis.is_static for axis in reduction.axes):
            return dtypes.int64
        reach = [axis.size + axis.out + (axis.span(axis.out) or 0) for axis in reduction.axes]
        products = [axis.size * axis.out for axis in reduction.axes if not isinstance(axis, Sliding)]
        if max([product(reach) // 3 ** len(reach) * 27, *reach, *products]) >= 2**30:
            return dtypes.int64
    return dtypes.int32


def is_wide(reduction: Reduction) -> bool:
    """Whether separate passes beat visiting every tap."""
    taps = [axis.kernel if isinstance(axis, Sliding) else axis.max_taps() or 1 for axis in spatial(reduction.axes)]
    return bool(product(taps) > MAX_SMALL_TAPS or max(taps) > MAX_SMALL_KERNEL)


def run_length(dtypes_moved: Sequence[DataType], *multiples: Int) -> int:
    """The most elements that one aligned access can move, if rows start at these multiples."""
    length = RUN_BYTES // max(dtype.nbytes for dtype in dtypes_moved)
    while length > 1 and not all(isinstance(multiple, int) and multiple % length == 0 for multiple in multiples):
        length //= 2
    return int(length)


def run_type(dtype: DataType, length: int) -> OpaqueType:
    return OpaqueType(f"Run<{c_type(dtype)}, {length}>")


def load(builder: Builder, buffer: Expr, offset: Int) -> Expr:
    return builder.var("x", carrier(stored_type(buffer)), call("load<1>", expr.Add(buffer, expr.convert(offset))))


def store(builder: Builder, buffer: Expr, offset: Int, value: Expr) -> None:
    builder.do("store", expr.Add(buffer, expr.convert(offset)), value)


def load_state(builder: Builder, buffers: Sequence[Expr], offset: Int) -> State:
    return tuple(load(builder, buffer, offset) for buffer in buffers)


def store_state(builder: Builder, buffers: Sequence[Expr], offset: Int, state: State) -> None:
    for buffer, value in zip(buffers, state, strict=True):
        store(builder, buffer, offset, value)


def read_tap(access: Access, coords: Sequence[Int], load_source: Callable[[Expr], Expr]) -> State:
    return access.element(load_source, lambda: access.position(coords), lambda: access.count(coords))


def read_global(access: Access, plane: Int, coords: Sequence[Int]) -> State:
    return read_tap(access, coords, lambda source: load(access.builder, source, access.source_offset(plane, coords)))


def finish(access: Access, plane: Int, coords: Sequence[Int], state: State) -> State:
    builder, offset = access.builder, access.operand_offset(plane, coords)
    return access.results(state, lambda operand: load(builder, operand, offset), plane, lambda: access.count(coords))


def write_global(access: Access, plane: Int, coords: Sequence[Int], state: State) -> None:
    store_state(
        access.builder, access.outputs, access.output_offset(plane, coords), finish(access, plane, coords, state)
    )


def fold_axis(access: Access, axis: Axis, output: Int, read: Callable[[Int], State], unroll: bool = True) -> State:
    """Combines `read(position)` over one output's real taps, in order."""
    builder, monoid = access.builder, access.monoid
    if isinstance(axis, Channels):
        return read(output)
    total = builder.copy_state("total", monoid.emit_identity(builder))
    if unroll and isinstance(axis, Sliding) and axis.kernel <= MAX_SMALL_KERNEL:
        for tap in range(axis.kernel):
            position = builder.let("tap", axis.origin(output) + tap * axis.dilation)
            with builder.when(within(position, axis.size) if axis.may_miss(tap) else True):
                monoid.emit_update(builder, total, read(position))
        return total
    first, taps = (builder.let("reach", value) for value in axis.reach(output))
    with builder.loop("tap", taps, unroll=4 if unroll else 1) as tap:
        monoid.emit_update(builder, total, read(builder.let("at", first + tap * axis.step)))
    return total


def fold_window(
    access: Access, coords: Sequence[Int], read: Callable[[list[Int]], State], unroll: bool = True
) -> State:
    def fold(positions: list[Int]) -> State:
        index = len(positions)
        if index == len(coords):
            return read(positions)
        return fold_axis(access, access.axes[index], coords[index], lambda at: fold([*positions, at]), unroll)

    return fold([])


@contextmanager
def shared_out(builder: Builder, thread: Expr, total: Int) -> Iterator[Int]:
    """The block's threads take `total` jobs in turn."""
    with builder.loop("turn", ceil_div(total, THREADS), unroll=1) as turn:
        job = builder.let("job", turn * THREADS + thread)
        with builder.when((isinstance(total, int) and total % THREADS == 0) or job < total):
            yield job
