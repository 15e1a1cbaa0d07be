"""Reads taps and writes results for the fast rules, applying the definition's arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import expr

from schedules.formula import Evaluator
from schedules.ir import Builder, Expr, State, pointer, stored_type
from schedules.task import KernelTask, PoolTask, Reduction
from schedules.window import Int, flatten, product, spatial


def tensor_pointers(task: KernelTask) -> dict[Expr, Expr]:
    """One kernel parameter for each of the task's tensors, in order."""
    return {
        tensor: pointer(tensor.name, tensor.type.dtype, read_only=index < len(task.inputs))
        for index, tensor in enumerate(task.params)
    }


class Access:
    """One reduction's view of the kernel's tensors. Plane offsets are always 64-bit."""

    def __init__(self, builder: Builder, task: PoolTask, reduction: Reduction, pointers: dict[Expr, Expr]) -> None:
        self.builder, self.task, self.reduction, self.monoid = builder, task, reduction, reduction.monoid
        self.axes = reduction.axes
        self.sizes = [axis.size for axis in self.axes]
        self.outs = [axis.out for axis in self.axes]
        self.sources = {variable: pointers[tensor] for variable, tensor in reduction.sources.items()}
        self.operands = {variable: pointers[tensor] for variable, tensor in reduction.operands.items()}
        self.outputs = [pointers[task.outputs[index]] for index in reduction.outputs]

    def source_offset(self, plane: Int, coords: Sequence[Int]) -> Int:
        return plane * product(self.sizes) + flatten(coords, self.sizes)

    def operand_offset(self, plane: Int, coords: Sequence[Int]) -> Int:
        return plane * product(self.outs) + flatten(coords, self.outs)

    def output_offset(self, plane: Int, coords: Sequence[Int]) -> Int:
        return self.operand_offset(self.task.output_plane(self.reduction, plane), coords)

    def position(self, coords: Sequence[Int]) -> Expr:
        rank = len(spatial(self.axes))
        offset = expr.convert(flatten(coords[:rank], self.sizes[:rank]))
        return self.builder.var("position", self.reduction.position.type, offset)

    def count(self, coords: Sequence[Int]) -> Expr:
        return self.builder.var("count", self.reduction.count.type, self.reduction.count_at(coords))

    def element(
        self, load: Callable[[Expr], Expr], position: Callable[[], Expr], count: Callable[[], Expr], lanes: int = 1
    ) -> State:
        """The state of one tap. `load` is given each source's pointer."""
        bindings = {variable: load(source) for variable, source in self.sources.items()}
        bindings |= {self.reduction.position: position, self.reduction.count: count}
        return Evaluator(self.builder, lanes, bindings).results(self.reduction.element, self.monoid.types)

    def results(
        self, state: State, load: Callable[[Expr], Expr], plane: Expr, count: Callable[[], Expr], lanes: int = 1
    ) -> State:
        """The values to store, one for each output. `load` is given each operand's pointer."""
        bindings = {variable: load(operand) for variable, operand in self.operands.items()}
        bindings |= dict(zip(self.monoid.left, state, strict=True))
        bindings |= {self.reduction.plane: plane, self.reduction.count: count}
        types = [stored_type(output) for output in self.outputs]
        return Evaluator(self.builder, lanes, bindings).results(self.reduction.stored_results(), types)
