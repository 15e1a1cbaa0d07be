"""What every CPU rule produces: a function over a range of work items, with private scratch memory."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType, OpaqueType

from ..instruction_sets import Processor
from ..ir.builder import STEPS_BETWEEN_CHECKPOINTS, Builder, free_variables, pointer
from ..ir.expressions import Expr, call, substitute
from ..ir.integers import Int, ceil_div, least, round_up
from ..ir.printer import Printer
from ..ir.stage import Tensor

CACHE_LINE = 64
_FAULT_RECORD_BYTES = 16
MOST_STATEMENTS = 4000  # g++ builds this many in about two seconds

POLL = expr.Var("is_interrupted", OpaqueType("Poll"))


def member_name(text: str) -> str:
    return f"member_{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"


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
        self.members: dict[str, int] = {}  # the text of each function that it calls, and where its scratch starts
        self.order: list[str] = []  # names how each axis's taps are combined; kernels that agree give the same bits

    def allocate(self, hint: str, dtype: DataType, length: int) -> Expr:
        buffer = pointer(hint, dtype)
        start = expr.Cast(self.scratch + self.scratch_bytes, buffer.type)
        self.buffers[self.scratch_bytes] = max(length * dtype.nbytes, self.buffers.get(self.scratch_bytes, 0))
        # The spare line lets a sanitizer see one buffer run into the next.
        self.scratch_bytes += round_up(length * dtype.nbytes, CACHE_LINE) + CACHE_LINE
        return self.builder.var(hint, buffer.type, start)

    def text(self, name: str, tensors_and_sizes: Sequence[Expr]) -> str:
        body = Builder()
        body.var("budget", dtypes.int64, STEPS_BETWEEN_CHECKPOINTS)
        body.add(self.builder.body())
        body.give(0)
        params = [*tensors_and_sizes, self.begin, self.end, self.scratch, POLL]
        return Printer("#pragma GCC unroll").function("__attribute__((noinline)) int", name, params, body.body())

    def call(self, member: CpuFunction, values: Mapping[Expr, Expr]) -> None:
        """Runs all of another function's items. Its free variables have these `values`, or else are ours too."""
        free = [
            each
            for each in free_variables(member.builder.body())
            if each not in {member.begin, member.end, member.scratch}
        ]
        text = member.text("MEMBER", free)
        if text not in self.members:
            self.members[text] = start = self.scratch_bytes
            self.buffers |= {start + offset: size for offset, size in member.buffers.items()}
            self.scratch_bytes += max(member.scratch_bytes, CACHE_LINE * bool(member.builder.checks))
            self.builder.checks |= member.builder.checks
        given = substitute([*free, 0, member.items], values)
        outcome = call(member_name(text), *given, self.scratch + self.members[text], POLL)
        with self.builder.when((status := self.builder.var("status", dtypes.int32, outcome)) != 0):
            if member.builder.checks:  # a fault's record lies at the start of a function's scratch
                self.builder.do("memmove", self.scratch, self.scratch + self.members[text], _FAULT_RECORD_BYTES)
            self.builder.give(status)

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
