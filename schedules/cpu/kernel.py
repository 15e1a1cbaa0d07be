"""What every CPU rule produces: a function over a range of work items, with private scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..instruction_sets import Processor
from ..ir.builder import Builder, pointer
from ..ir.expressions import Expr
from ..ir.integers import Int, ceil_div, least, round_up
from ..ir.stage import Tensor

CACHE_LINE = 64
MOST_STATEMENTS = 4000  # g++ builds this many in about two seconds


class CpuFunction:
    def __init__(self, processor: Processor, most_statements: float = math.inf) -> None:
        self.processor = processor
        self.builder = Builder(most_statements=most_statements)
        self.begin, self.end = expr.Var("begin", dtypes.int64), expr.Var("end", dtypes.int64)
        self.scratch = pointer("scratch", dtypes.uint8)
        self.scratch_bytes = 0
        self.buffers: dict[int, int] = {}  # each one's offset in scratch, and its bytes
        self.items: Int = 0
        self.workspaces: list[Tensor] = []
        self.order: list[str] = []  # names how each axis's taps are combined; kernels that agree give the same bits

    def allocate(self, hint: str, dtype: DataType, length: int) -> Expr:
        buffer = pointer(hint, dtype)
        start = expr.Cast(self.scratch + self.scratch_bytes, buffer.type)
        self.buffers[self.scratch_bytes] = max(length * dtype.nbytes, self.buffers.get(self.scratch_bytes, 0))
        # The spare line lets a sanitizer see one buffer run into the next.
        self.scratch_bytes += round_up(length * dtype.nbytes, CACHE_LINE) + CACHE_LINE
        return self.builder.var(hint, buffer.type, start)

    def one_after_another(self, parts: Iterable[Callable[[], None]]) -> None:
        """Emits the parts so that they reuse the same scratch, which stays in cache. None may rely on its contents."""
        start = end = self.scratch_bytes
        for part in parts:
            self.scratch_bytes = start
            part()
            end = max(end, self.scratch_bytes)
        self.scratch_bytes = end

    @contextmanager
    def each_item(self, items: Int, work: Int) -> Iterator[Expr]:
        """`work` is about how many operations an item takes, outside any loops with checkpoints of their own."""
        self.items = items
        with self.builder.loop("step", self.end - self.begin) as step:
            self.builder.checkpoint(work)
            yield self.builder.let("item", self.begin + step)

    @contextmanager
    def each_of(self, total: Int, per_item: Int, work_each: Int = 1) -> Iterator[Expr]:
        """Loops from 0 to `total`, with `per_item` consecutive numbers in each work item."""
        with self.each_item(ceil_div(total, per_item), per_item * work_each) as item:
            first = self.builder.let("first", item * per_item)
            with self.builder.loop("step", least(total - first, per_item)) as step:
                yield self.builder.let("number", first + step)
