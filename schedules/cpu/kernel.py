"""What every CPU rule produces: a function over a range of work items, with private scratch memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from schedules.access import tensor_pointers
from schedules.ir import Builder, Expr, pointer
from schedules.task import KernelTask
from schedules.window import Int, product, round_up

CACHE_LINE = 64


class CpuKernel:
    def __init__(self, task: KernelTask) -> None:
        self.task = task
        self.builder = Builder()
        self.pointers = tensor_pointers(task)
        self.begin, self.end = expr.Var("begin", dtypes.int64), expr.Var("end", dtypes.int64)
        self.scratch = pointer("scratch", dtypes.uint8)
        self.scratch_bytes = 0
        self.items: Int = 0
        self.ends = {
            self.pointers[tensor]: self.builder.offset_pointer("limit", self.pointers[tensor], product(tensor.shape))
            for tensor in task.inputs
        }

    def allocate(self, hint: str, dtype: DataType, length: int) -> Expr:
        buffer = pointer(hint, dtype)
        start = expr.Cast(self.scratch + self.scratch_bytes, buffer.type)
        self.scratch_bytes += round_up(length * dtype.nbytes, CACHE_LINE)
        return self.builder.var(hint, buffer.type, start)

    @contextmanager
    def each_item(self, items: Int) -> Iterator[Expr]:
        self.items = items
        with self.builder.loop("step", self.end - self.begin) as step:
            yield self.builder.let("item", self.begin + step)
