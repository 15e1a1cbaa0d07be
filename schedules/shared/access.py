"""Evaluates a definition's arithmetic at given coordinates, one scalar at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..analysis.reduction import WindowReduction
from ..ir.builder import Builder, Condition, carrier, is_half, stored_type
from ..ir.evaluator import Evaluator, common_type
from ..ir.expressions import Expr, State, call, called, index_at, is_count, walk, without_casts
from ..ir.integers import Int, flatten, least, most
from ..ir.monoid import Folding
from ..ir.stage import Tensor
from ..ir.stencil import Weighing
from ..ir.views import is_stored, offset_in
from ..nodes import counted


def load(builder: Builder, buffer: Expr, offset: Int) -> Expr:
    return builder.var("x", carrier(stored_type(buffer)), call("load<1>", expr.Add(buffer, expr.convert(offset))))


def load_element(builder: Builder, tensor: Tensor, indices: Sequence[Int]) -> Expr:
    if not tensor.view:
        return load(builder, tensor.pointer, flatten(indices, tensor.sizes))
    value = builder.var("x", carrier(tensor.dtype), expr.convert(tensor.fill))
    with builder.when(is_stored(tensor.view, indices)):
        builder.assign(value, load(builder, tensor.pointer, offset_in(tensor.view, indices)))
    return value


def store(builder: Builder, buffer: Expr, offset: Int, value: Expr) -> None:
    builder.do("store", expr.Add(buffer, expr.convert(offset)), value)


def load_state(builder: Builder, buffers: Sequence[Expr], offset: Int) -> State:
    return tuple(load(builder, buffer, offset) for buffer in buffers)


def store_state(builder: Builder, buffers: Sequence[Expr], offset: Int, state: State) -> None:
    for buffer, value in zip(buffers, state, strict=True):
        store(builder, buffer, offset, value)


class Scalars(Evaluator):
    """A scalar evaluator that also knows index variables, tap counts and reads.

    If the indices `may_stray` out of bounds, as in a thread whose result is discarded, reads are clamped.
    """

    def __init__(
        self, builder: Builder, indices: Mapping[Expr, Int], values: Mapping[Expr, Any], may_stray: bool = False
    ) -> None:
        named = {
            variable: partial(builder.var, "at", dtypes.int64, expr.convert(at)) for variable, at in indices.items()
        }
        super().__init__(builder, 1, {**named, **values})
        self.indices, self._may_stray = dict(indices), may_stray

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, expr.TensorElement):
            offset = index_at(node.indices[0], self.indices)
            offset = most(least(offset, node.base.length - 1), 0) if self._may_stray else offset
            return load(self.builder, node.base.pointer, offset)
        if (count := counted(node)) is not None:
            narrow = self.builder.index_type
            sizes = {size: expr.Cast(size, narrow) for size in walk([count]) if isinstance(size, expr.Var)}
            return self.builder.var("taps", narrow, expr.convert(index_at(count, sizes | self.indices)))
        if called(node) == "points_to":
            index, position = self(node.args[0]), expr.convert(index_at(node.args[1], self.indices))
            return self.binary(expr.Equal, index, self.builder.var("position", self.builder.index_type, position))
        if isinstance(node, expr.Div) and is_count(node.b) and not _is_power_of_two(node.b):
            operands = [self(node.a), self(node.b)]
            if common_type(operands) == dtypes.float32:
                quotient = call("divide_by_count", *(self.cast(operand, dtypes.float32) for operand in operands))
                return self.builder.var("t", dtypes.float32, quotient)
        return super().visit(node)


def _is_power_of_two(node: Expr) -> bool:
    """The compiler already turns a division by such a constant into a multiplication."""
    node = without_casts(node)
    return isinstance(node, expr.Constant) and int(node.value).bit_count() == 1


def _unrounded(value: Expr, dtype: DataType) -> Expr:
    while is_half(dtype) and isinstance(value, expr.Cast) and value.target_type in (dtype, dtypes.float32):
        value = value.expr
    return value


class Access(Folding):
    """One reduction's reads and writes. A plane's number is always 64-bit."""

    def __init__(self, builder: Builder, reduction: WindowReduction) -> None:
        super().__init__(builder, reduction.monoid)
        self.reduction, self.axes = reduction, reduction.axes
        self.sources = [tensor.pointer for tensor in reduction.sources.values()]
        self.outputs = [stored.tensor.pointer for stored in reduction.stores]

    def _at_output(self, plane: Int, coords: Sequence[Int]) -> dict[Expr, Int]:
        return dict(zip((self.reduction.plane, *self.reduction.coords), (plane, *coords), strict=True))

    def output_offsets(self, plane: Int, coords: Sequence[Int]) -> list[Int]:
        return [index_at(stored.offset, self._at_output(plane, coords)) for stored in self.reduction.stores]

    def element(
        self,
        plane: Int,
        taps: Sequence[Int],
        fetch: Callable[[Expr], Expr],
        may_stray: bool = False,
        coords: Sequence[Int] = (),
    ) -> State:
        """The state of one tap.

        `fetch` loads it, given a source's pointer. Only a routed gradient needs the `coords`.
        """
        reduction = self.reduction
        indices = dict(
            zip((reduction.plane, *reduction.taps, *reduction.coords), (plane, *taps, *coords), strict=False)
        )
        values = dict(zip(reduction.sources, map(fetch, self.sources), strict=True))
        return Scalars(self.builder, indices, values, may_stray).results(reduction.element, reduction.element_types)

    def or_padding(self, is_real: Condition, element: State) -> State:
        """The element of a tap that may lie outside the input."""
        if is_real is True:
            return element
        stencil, types = self.reduction.stencil, self.reduction.element_types
        padding = self.evaluator().results(stencil.padding if stencil else self.monoid.identity, types)
        if is_real is False:
            return padding
        return tuple(
            self.builder.var("x", a.type, expr.IfThenElse(is_real, a, b)) for a, b in zip(element, padding, strict=True)
        )

    def weights(self, weighing: Weighing, numbers: Mapping[Expr, Int], plane: Int, coords: Sequence[Int]) -> State:
        """A weighing's values at these tap numbers. Of the `coords`, only those of unpooled axes matter."""
        indices = dict(zip((self.reduction.plane, *self.reduction.taps), (plane, *coords), strict=True)) | dict(numbers)
        scalars = Scalars(
            self.builder, indices, {}, may_stray=any(weighing.depends_on(tap) for tap in self.reduction.taps)
        )
        return scalars.results(list(weighing.weights.values()), [variable.type for variable in weighing.weights])

    def read(self, plane: Int, taps: Sequence[Int]) -> State:
        sizes = [self.reduction.planes, *self.reduction.sizes]
        tensors = {tensor.pointer: tensor.viewed(sizes, tensor.view) for tensor in self.reduction.sources.values()}
        return self.element(plane, taps, lambda source: load_element(self.builder, tensors[source], [plane, *taps]))

    def results(self, plane: Int, coords: Sequence[Int], total: State, may_stray: bool = False) -> State:
        """The values to store. Half-precision ones are left in float32, since the store rounds them."""
        totals = dict(zip(self.monoid.left, total, strict=True))
        scalars, types = (
            Scalars(self.builder, self._at_output(plane, coords), totals, may_stray),
            [*map(stored_type, self.outputs)],
        )
        return scalars.results([*map(_unrounded, self.reduction.results, types)], types)

    def write(self, plane: Int, coords: Sequence[Int], total: State) -> None:
        results = self.results(plane, coords, total)
        for output, offset, value in zip(self.outputs, self.output_offsets(plane, coords), results, strict=True):
            store(self.builder, output, offset, value)
