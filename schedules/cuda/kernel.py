"""What every CUDA rule produces, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.reduction import Reduction
from ..expressions import Expr, call
from ..integers import Int, ceil_div, most, product
from ..ir import Builder, Condition, all_of
from ..nodes import size_symbol
from ..stage import Tensor, workspace
from ..window import Adaptive, Covering, Sliding
from .cost import Block

THREADS = 256
SHARED_BYTES = 48 << 10  # what every architecture gives a block without being asked
IS_ALIGNED = size_symbol("is_aligned")  # whether every tensor starts at a multiple of 16 bytes; only the host sees it
_INT32_SAFE = 2**30  # leaves room for a tile that overhangs its tensor


@dataclass(frozen=True)
class Launch:
    builder: Builder
    blocks: Int
    threads: int


class CudaKernel:
    """Launches that run in order.

    It may assume what is nearly always so. The host checks that, and otherwise runs a `cautious` build, which may not.
    """

    def __init__(self, cautious: bool) -> None:
        self.cautious = cautious
        self.assumptions: list[Condition] = []
        self.workspaces: list[Tensor] = []
        self.launches: list[Launch] = []

    def assumes(self, condition: Condition) -> bool:
        if isinstance(condition := all_of(condition), bool):
            return condition
        if not self.cautious and not any(condition is known for known in self.assumptions):
            self.assumptions.append(condition)
        return not self.cautious

    def run(self, length: int) -> int:
        """How many elements of a tensor to move at once, where their offset allows `length`."""
        return length if length > 1 and self.assumes(IS_ALIGNED) else 1

    def index_type(self, largest: Int) -> DataType:
        return dtypes.int32 if self.assumes(largest < _INT32_SAFE) else dtypes.int64

    def workspace(self, dtype: DataType, length: Int) -> Expr:
        self.workspaces.append(workspace(dtype, [length]))
        return self.workspaces[-1].pointer

    def launch(self, blocks: Int, threads: int, index_type: DataType) -> tuple[Builder, Expr, Expr]:
        """A builder for the body, the block's index, and the thread's."""
        builder = Builder(index_type)
        self.launches.append(Launch(builder, blocks, threads))
        block, thread = (builder.var(hint, dtypes.int32, call(f"{hint}_index")) for hint in ("block", "thread"))
        return builder, block, thread

    def each_job(self, extents: Sequence[Int], threads: int, index_type: DataType) -> tuple[Builder, list[Int]]:
        """A thread for each position in `extents`. The first is 64-bit, and spare threads get one that is too large."""
        total = product(extents)
        builder, block, thread = self.launch(ceil_div(total, threads), threads, index_type)
        counter = dtypes.uint32 if self.assumes(total < 2**32 - threads) else dtypes.uint64
        number = builder.var("number", counter, expr.Add(expr.Cast(block, counter) * threads, thread))
        first, *rest = split(builder, number, extents)
        return builder, [builder.let("first", first, dtypes.int64), *rest]


def split(builder: Builder, number: Int, extents: Sequence[Int]) -> list[Int]:
    """Row-major coordinates, by unsigned division, which takes fewer instructions."""
    if isinstance(number, int):
        return builder.split("at", number, extents)
    unsigned = dtypes.uint32 if number.type.nbytes == 4 else dtypes.uint64
    divisors = [n if isinstance(n, int) else builder.var("extent", unsigned, n) for n in extents[1:]]
    return builder.split("at", builder.var("number", unsigned, number), [0, *divisors])


def largest_index(reductions: Sequence[Reduction]) -> Int:
    """A bound on the integers that are computed inside a plane."""
    bound: Int = 0
    for reduction in reductions:
        axes = reduction.axes
        reaches = [most(axis.size, axis.span(axis.out)) if isinstance(axis, Sliding) else axis.size for axis in axes]
        bound += product(reaches) + product(reduction.outs)
        bound += sum(most(place.pitch, 0 - place.pitch) * (place.size + 1) for place in reduction.view[1:])
        bound += sum(axis.begin + axis.kernel * axis.dilation for axis in axes if isinstance(axis, Sliding | Covering))
        bound += sum(axis.size * (axis.out + 1) for axis in axes if isinstance(axis, Adaptive))
    return bound


@dataclass(frozen=True)
class Estimate:
    """`blocks` and `memory_bytes` are for one plane."""

    block: Block
    blocks: float
    memory_bytes: float
    elements: float  # that a thread loads at once. In a cautious build each takes a register


@dataclass(frozen=True)
class Candidate:
    """One way to run a stage. `build` fills in a kernel."""

    label: str
    build: Callable[[CudaKernel], None]
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Offer:
    """A rule's candidates, which all give the same bits. So do two offers for one operator with the same `order`."""

    order: str
    candidates: Sequence[Candidate]
    reduction: Reduction | None = None  # whose size chooses among them, if they have estimates


@contextmanager
def shared_out(builder: Builder, thread: Expr, threads: int, total: Int, unroll: int = 1) -> Iterator[Int]:
    """The block's threads take `total` jobs in turn."""
    with builder.loop("turn", ceil_div(total, threads), unroll) as turn:
        job = builder.let("job", turn * threads + thread)
        with builder.when((isinstance(total, int) and total % threads == 0) or job < total):
            yield job
