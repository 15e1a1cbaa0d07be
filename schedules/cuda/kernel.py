"""What every CUDA rule produces, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hidet.ir import dtypes
from hidet.ir.type import DataType, OpaqueType

from ..access import Access
from ..expressions import Expr, State, call
from ..general import lower_output
from ..integers import Int, ceil_div, product
from ..ir import Builder, c_type, within
from ..reduction import Reduction
from ..stage import Stage, Tensor, workspace
from ..window import Axis, Channels, Sliding, spatial

THREADS = 256
WARP = 32
RUN_BYTES = 16
SHARED_BYTES = 48 << 10  # what every architecture gives a block without being asked
MAX_SMALL_TAPS = 27
MAX_SMALL_KERNEL = 12
_UNROLLED_TAPS = 4  # of a loop, to keep several loads in flight
_INT32_SAFE = 2**30  # leaves room for a tile that overhangs its tensor


@dataclass(frozen=True)
class Launch:
    builder: Builder
    blocks: Int


class CudaKernel:
    """Launches that run in order, all with the same arguments: tensors, workspaces, sizes."""

    def __init__(self, order: str = "last axis first") -> None:
        self.order = order  # kernels of one operator with the same `order` give the same bits
        self.workspaces: list[Tensor] = []
        self.launches: list[Launch] = []

    def workspace(self, dtype: DataType, length: Int) -> Expr:
        self.workspaces.append(workspace(dtype, [length]))
        return self.workspaces[-1].pointer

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
    """One way to run a stage. `cost` is a model's estimate, with 1 for moving each byte once."""

    label: str
    cost: float
    build: Callable[[], CudaKernel]


def each_output(stage: Stage) -> CudaKernel:
    kernel = CudaKernel("as written")
    with kernel.each_element(product(stage.shape)) as (builder, index):
        lower_output(builder, stage, index)
    return kernel


def index_type(reductions: Sequence[Reduction]) -> DataType:
    """32-bit arithmetic inside a plane, when that is known to be safe."""
    for reduction in reductions:
        if not all(axis.is_static for axis in reduction.axes):
            return dtypes.int64
        reach = [axis.size + axis.out + (axis.span(axis.out) or 0) for axis in reduction.axes]
        products = [axis.size * axis.out for axis in reduction.axes if not isinstance(axis, Sliding)]
        known = [product(size for size in tensor.sizes if isinstance(size, int)) for tensor in reduction.tensors]
        if max([product(reach) // 3 ** len(reach) * 27, *reach, *products, *known]) >= _INT32_SAFE:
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


def fold_axis(access: Access, axis: Axis, output: Int, read: Callable[[Int], State], unroll: bool = True) -> State:
    """Combines `read(position)` over one output's real taps, in order."""
    builder = access.builder
    if isinstance(axis, Channels):
        return read(output)
    if unroll and isinstance(axis, Sliding) and axis.kernel <= MAX_SMALL_KERNEL:
        total = access.accumulator()
        for tap in range(axis.kernel):
            position = builder.let("tap", axis.origin(output) + tap * axis.dilation)
            with builder.when(within(position, axis.size) if axis.may_miss(tap) else True):
                access.update(total, read(position))
        return total
    first, taps = (builder.let("reach", value) for value in axis.reach(output))
    copies = min(axis.max_taps() or _UNROLLED_TAPS, _UNROLLED_TAPS) if unroll else 1
    return access.fold(taps, lambda tap: read(builder.let("at", first + tap * axis.step)), axis.max_taps(), copies)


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
