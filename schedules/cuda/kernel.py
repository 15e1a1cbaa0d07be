"""What every CUDA rule produces, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.reduction import WindowReduction
from ..ir.builder import Builder, Condition, all_of
from ..ir.expressions import Expr, call
from ..ir.integers import Int, ceil_div, most, product
from ..ir.stage import Tensor, workspace
from ..nodes import size_symbol
from .cost import Block

THREADS = 256
SHARED_BYTES = 48 << 10  # the static shared memory that every architecture allows a block
IS_ALIGNED = size_symbol("is_aligned")  # whether every tensor starts at a multiple of 16 bytes; only the host sees it
# The order of a window whose taps are combined one axis at a time, or one by one if they do not factor by axis. It
# also stands for any order where the order cannot change the result.
PLAIN_ORDER = "an axis at a time"
_INT32_SAFE = 2**30  # leaves room for a tile that overhangs its tensor


@dataclass(frozen=True)
class Launch:
    builder: Builder
    blocks: Int
    threads: int
    resident: int = 1  # the assembler must leave registers for this many blocks on a multiprocessor

    @property
    def qualifier(self) -> str:
        return f"KERNEL_WITH_ROOM({self.threads}, {self.resident})" if self.resident > 1 else f"KERNEL({self.threads})"

    @property
    def dynamic_bytes(self) -> int:
        """The shared memory that the launch must ask for, because the kernel cannot declare so much."""
        return self.builder.shared_bytes if self.builder.shared_bytes > SHARED_BYTES else 0


class LaunchSequence:
    """Kernel launches that run in order.

    They may assume conditions that nearly always hold, such as alignment. The host checks those, and if one fails it
    runs the `conservative` build, which assumes nothing.
    """

    def __init__(self, conservative: bool) -> None:
        self.conservative = conservative
        self.assumptions: list[Condition] = []
        self.workspaces: list[Tensor] = []
        self.launches: list[Launch] = []

    def assumes(self, condition: Condition) -> bool:
        if isinstance(condition := all_of(condition), bool):
            return condition
        if not self.conservative and not any(condition is known for known in self.assumptions):
            self.assumptions.append(condition)
        return not self.conservative

    def run(self, length: int) -> int:
        """The vector length to use where offsets allow `length`. Above 1, it assumes that the tensors are aligned."""
        return length if length > 1 and self.assumes(IS_ALIGNED) else 1

    def index_type(self, largest: Int) -> DataType:
        return dtypes.int32 if self.assumes(largest < _INT32_SAFE) else dtypes.int64

    def workspace(self, dtype: DataType, length: Int) -> Expr:
        self.workspaces.append(workspace(dtype, [length]))
        return self.workspaces[-1].pointer

    def launch(self, blocks: Int, threads: int, index_type: DataType, resident: int = 1) -> tuple[Builder, Expr, Expr]:
        """Adds a launch. Returns a builder for its body, the block's index, and the thread's index."""
        builder = Builder(index_type)
        self.launches.append(Launch(builder, blocks, threads, resident))
        block, thread = (builder.var(hint, dtypes.int32, call(f"{hint}_index")) for hint in ("block", "thread"))
        return builder, block, thread

    def each_job(self, extents: Sequence[Int], threads: int, index_type: DataType) -> tuple[Builder, list[Int]]:
        """Adds a launch with a thread for each position in `extents`, and returns a builder and that position.

        The first coordinate is 64-bit. In the last block's spare threads it is out of range.
        """
        total = product(extents)
        builder, block, thread = self.launch(ceil_div(total, threads), threads, index_type)
        counter = dtypes.uint32 if self.assumes(total < 2**32 - threads) else dtypes.uint64
        number = builder.var("number", counter, expr.Add(expr.Cast(block, counter) * threads, thread))
        first, *rest = split(builder, number, extents)
        return builder, [builder.let("first", first, dtypes.int64), *rest]


def split(builder: Builder, number: Int, extents: Sequence[Int]) -> list[Int]:
    """Row-major coordinates, computed by unsigned division, which takes fewer instructions."""
    if isinstance(number, int):
        return builder.split("at", number, extents)
    unsigned = dtypes.uint32 if number.type.nbytes == 4 else dtypes.uint64
    divisors = [n if isinstance(n, int) else builder.var("extent", unsigned, n) for n in extents[1:]]
    return builder.split("at", builder.var("number", unsigned, number), [0, *divisors])


def largest_index(reductions: Sequence[WindowReduction]) -> Int:
    """A bound on the integers that are computed inside a plane."""
    bound: Int = 0
    for reduction in reductions:
        axes = reduction.axes
        reaches = [most(axis.size, axis.span(axis.out)) if axis.slides else axis.size for axis in axes]
        bound += product(reaches) + product(reduction.outs)
        bound += sum(most(place.pitch, 0 - place.pitch) * (place.size + 1) for place in reduction.view[1:])
        bound += sum(axis.largest_index() for axis in axes)
    return bound


@dataclass(frozen=True)
class Estimate:
    """`blocks` and `memory_bytes` are for one plane."""

    block: Block
    blocks: float
    memory_bytes: float
    elements: float  # how many a thread loads at once; in a conservative build each takes a register


@dataclass(frozen=True)
class Candidate:
    """One way to run a stage. Its label and its estimate are plain data, and `build` fills in a kernel."""

    label: str
    build: Callable[[LaunchSequence], None] = field(compare=False, repr=False)
    estimate: Estimate | None = None

    def as_data(self) -> dict[str, Any]:
        """For JSON. Tuning stores it beside its timing, from which the model can be fitted again."""
        if not (estimate := self.estimate):
            return {"label": self.label}
        counts = asdict(estimate.block) | {"blocks": estimate.blocks, "memory_bytes": estimate.memory_bytes}
        return {"label": self.label} | {name: float(count) for name, count in counts.items()}


@dataclass(frozen=True)
class Offer:
    """A rule's candidates, which all give the same bits. Two offers with the same `order` give the same bits too."""

    order: str
    candidates: Sequence[Candidate]
    reduction: WindowReduction | None = None  # its size chooses among candidates that have estimates
    has_variants: bool = True  # if not, one candidate serves every size, because each takes long to build
    rivals: Sequence[Candidate] = ()  # the best of other rules that give the same bits, for tuning to time
    by_planes: Sequence[tuple[Condition, Offer]] = ()  # these serve instead where the planes' sizes meet a condition


@contextmanager
def shared_out(builder: Builder, thread: Expr, threads: int, total: Int, unroll: int = 1) -> Iterator[Int]:
    """A block-stride loop over `total` jobs."""
    with builder.loop("turn", ceil_div(total, threads), unroll) as turn:
        job = builder.let("job", turn * threads + thread)
        with builder.when((isinstance(total, int) and total % threads == 0) or job < total):
            yield job
