"""The tasks that schedules accept: hidet tasks that also state their window and arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir import expr
from hidet.ir.compute import ReduceCompute, ReduceOperation
from hidet.ir.task import Task
from hidet.ir.tools import collect
from hidet.ir.type import DataType

from schedules.formula import Evaluator
from schedules.ir import Builder, Expr, State, call, is_half
from schedules.window import Axis, Int, product, spatial


@dataclass(frozen=True, eq=False)
class Monoid(ReduceOperation):
    """An associative `combined(left, right)` on states of one or more components."""

    identity: State
    left: State
    right: State
    combined: State
    commutative: bool = False
    idempotent: bool = False

    @property
    def types(self) -> list[DataType]:
        return [variable.type for variable in self.left]

    def __str__(self) -> str:
        return f"fold({', '.join(str(value) for value in (*self.identity, *self.combined))})"

    def emit_identity(self, builder: Builder, lanes: int = 1) -> State:
        return Evaluator(builder, lanes, {}).results(self.identity, self.types)

    def emit_combine(self, builder: Builder, earlier: State, later: State, lanes: int = 1) -> State:
        bindings = dict(zip((*self.left, *self.right), (*earlier, *later), strict=True))
        return Evaluator(builder, lanes, bindings).results(self.combined, self.types)

    def emit_update(self, builder: Builder, total: State, later: State, lanes: int = 1) -> None:
        """total = combine(total, later)."""
        combined = self.emit_combine(builder, total, later, lanes)
        # One component's result may be another's old value.
        builder.assign_state(total, builder.copy_state("next", combined) if len(total) > 1 else combined)

    def fold(self, index: Expr, extent: Int, state: State) -> State:
        """The compute nodes for combining `state` over `index` in `range(extent)`, in order."""
        node = ReduceCompute("total", [expr.convert(extent)], [index], call("state", *state), self, self.types[0])
        return tuple(expr.Cast(call("component", node, part), dtype) for part, dtype in enumerate(self.types))


@dataclass(frozen=True, eq=False)
class Reduction:
    """One window and its arithmetic, as scalar expressions over the variables named here."""

    axes: tuple[Axis, ...]
    monoid: Monoid
    sources: dict[Expr, Expr]  # variable -> the tensor it is read from, at each tap
    element: State  # the state of one tap, from the sources, `position` and `count`
    operands: dict[Expr, Expr]  # variable -> the tensor it is read from, at each output
    results: State  # from the state (`monoid.left`), the operands, `count` and `plane`
    outputs: tuple[int, ...]  # which of the task's outputs each result goes to
    position: Expr  # a tap's row-major offset in its plane
    plane: Expr
    count: Expr
    counted: tuple[Axis, ...]  # the windows that `count` counts; a gradient's are the forward ones
    count_padding: bool

    def pass_order(self) -> list[int]:
        """The pooled axes in turn. Outer ones first is cheaper, but only a commutative reducer allows it."""
        order = list(range(len(spatial(self.axes))))
        return order if self.monoid.commutative else order[::-1]

    def count_at(self, coords: Sequence[Int]) -> Int:
        """`count` over the leading axes that `coords` covers."""
        factors = [axis.count(coord, self.count_padding) for axis, coord in zip(self.counted, coords, strict=False)]
        constant = float(product(factor for factor in factors if isinstance(factor, int)))
        total = expr.Constant(constant if self.count.type.is_float() else int(constant), self.count.type)
        for factor in factors:
            if not isinstance(factor, int):
                total = total * expr.Cast(factor, self.count.type)
        return total

    def stored_results(self) -> State:
        """The results without a final cast to a half type, which the store performs."""
        return tuple(r.expr if isinstance(r, expr.Cast) and is_half(r.target_type) else r for r in self.results)

    def uses(self, formulas: State, variable: Expr) -> bool:
        return any(found is variable for found in collect(list(formulas), expr.Var))


class KernelTask(Task):
    """Tensors lead with their planes. `sizes` are the kernel's integer arguments."""

    def __init__(self, name: str, inputs: list[Expr], outputs: list[Expr], sizes: list[Expr]) -> None:
        super().__init__(name, inputs, outputs)
        self.sizes = sizes
        self.planes = sizes[0]


class PoolTask(KernelTask):
    """Sibling reductions over one input shape, with one output shape.

    With `concatenated` channels, all write one output, each its own run of that many planes.
    """

    reductions: tuple[Reduction, ...]
    concatenated: Expr | None

    def output_plane(self, reduction: Reduction, plane: Int) -> Int:
        if self.concatenated is None:
            return plane
        others = plane // self.concatenated * (len(self.reductions) - 1) + self.reductions.index(reduction)
        return plane + others * self.concatenated


class RouteTask(KernelTask):
    """Each output combines, in order, the values whose index names it. Inputs: values, indices."""

    monoid: Monoid | None  # None: the last value wins, and an index out of range is a fault
    values_per_plane: Int
    outputs_per_plane: Int
    channels: int
