"""Lowers a task's compute definition as written, for one output position. Shared by both targets."""

from __future__ import annotations

from hidet.ir import expr
from hidet.ir.compute import ReduceCompute

from schedules.formula import Evaluator, dtype_of
from schedules.ir import Builder, Expr, State, call, carrier, stored_type
from schedules.task import KernelTask
from schedules.window import Int, flatten, product


class ComputeLowering(Evaluator):
    """Adds tensor reads, reductions and branches that run only when taken."""

    def __init__(self, builder: Builder, pointers: dict[Expr, Expr], bindings: dict[Expr, Expr]) -> None:
        super().__init__(builder, 1, bindings)
        self.pointers = pointers

    def _nested(self, bindings: dict[Expr, Expr]) -> ComputeLowering:
        """What is computed inside a loop or branch must not be reused outside it."""
        return ComputeLowering(self.builder, self.pointers, self.values | bindings)

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, expr.TensorElement):
            source = self.pointers[node.base]
            offset = self(expr.convert(flatten(node.indices, node.base.shape)))
            return self.builder.var("x", carrier(stored_type(source)), call("load<1>", source + offset))
        if isinstance(node, ReduceCompute):
            return self._reduce(node)
        if isinstance(node, expr.Call) and node.func_var.name == "component":
            return self(node.args[0])[int(node.args[1])]
        if isinstance(node, expr.Call) and node.func_var.name == "guarded":
            return self._branch(*node.args)
        return super().visit(node)

    def _reduce(self, node: ReduceCompute) -> State:
        monoid = node.reduce_operation
        total = self.builder.copy_state("total", monoid.emit_identity(self.builder))
        with self.builder.loop("tap", self(node.shape[0])) as tap:
            inner = self._nested({node.axes[0]: expr.convert(tap)})
            monoid.emit_update(self.builder, total, inner.results(node.value.args, monoid.types))
        return total

    def _branch(self, if_false: Expr, condition: Expr, if_true: Expr) -> Expr:
        otherwise = self(if_false)
        result = self.builder.var("chosen", dtype_of(otherwise), otherwise)
        with self.builder.when(self(condition)):
            self.builder.assign(result, self._nested({})(if_true))
        return result


def guarded(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Like a select, but `if_true` is not evaluated, so not read from memory, unless chosen."""
    return call("guarded", if_false, condition, if_true)


def output_count(task: KernelTask) -> Int:
    return product(int(extent) if isinstance(extent, expr.Constant) else extent for extent in task.outputs[0].shape)


def lower_output(builder: Builder, task: KernelTask, pointers: dict[Expr, Expr], index: Expr) -> None:
    """Computes element `index` of every output. They share their axes, and so their reductions."""
    first = task.outputs[0]
    extents = [int(extent) if isinstance(extent, expr.Constant) else extent for extent in first.shape]
    coords = [builder.var("coord", builder.index_type, coord) for coord in builder.split("at", index, extents)]
    lowering = ComputeLowering(builder, pointers, dict(zip(first.axes, coords, strict=True)))
    for output in task.outputs:
        builder.do("store", pointers[output] + index, lowering(output.value))
