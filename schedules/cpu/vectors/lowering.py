"""Lowers any expression with one of its loop variables spread over a vector's lanes, as an SPMD compiler would.

What does not depend on that variable stays scalar. A read whose index moves evenly with it is a vector load, and a
branch becomes a mask. Whatever is left, such as a read through an index array, runs in a loop over the active lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...analysis.domains import with_taps
from ...analysis.ranges import Ranges
from ...analysis.stencils import stored_type_of
from ...ir.builder import Condition, all_of, is_half, negated, value_type, within
from ...ir.evaluator import Evaluator, common_type
from ...ir.expressions import Expr, State, call, called, children, reads, uses, walk
from ...ir.integers import Int, ceil_div, flatten, is_exactly, least, most
from ...ir.monoid import Monoid
from ...ir.selection import Selection
from ...ir.stage import Tensor
from ...nodes import BISECTION, counted, is_fold, select, window_parts
from ...shared.general import ScalarLowering, needs_guard
from .lanes import Lanes

_LONGEST_SHUFFLED_STRIDE = 4
_PER_LANE_CALLS = ("points_to", "footprint_at", "checked")


def lane_step(read: Expr, variable: Expr, ranges: Ranges) -> int | None:
    """How many elements apart the lanes of this read lie, if that is constant and only its last index moves."""
    *outer, last = read.indices or [expr.convert(0)]
    if uses(outer, [variable]) or read.base.view:
        return None if uses([read], [variable]) else 0
    index = ranges.polynomial(last)
    return (None if uses([last], [variable]) else 0) if index is None else index.slope(variable)


def is_vector_step(step: int | None) -> bool:
    return step is not None and -1 <= step <= _LONGEST_SHUFFLED_STRIDE


class VectorLowering(Evaluator):
    """Lane i has the value `start + i` of `variable`. Only the first `active` lanes, and those in `mask`, count.

    `scalar` knows every other variable.
    """

    def __init__(
        self, lanes: Lanes, scalar: ScalarLowering, variable: Expr, start: Int, active: Int, mask: Expr | None = None
    ) -> None:
        super().__init__(lanes.builder, lanes.count, {})
        self._lanes, self._scalar, self._variable = lanes, scalar, variable
        self._start, self._active, self._mask = start, active, mask
        self._varies = {variable: True}

    def _nested(self, ranges: Ranges, indices: Mapping[Expr, Int], mask: Expr | None) -> VectorLowering:
        scalar = self._scalar.nested(ranges, indices)
        inner = VectorLowering(self._lanes, scalar, self._variable, self._start, self._active, mask)
        inner.values, inner._varies = dict(self.values), self._varies
        return inner

    def knowing(self, vectors: Mapping[Expr, Expr]) -> VectorLowering:
        """Gives these variables a value in each lane."""
        self.values |= vectors
        self._varies |= dict.fromkeys(vectors, True)
        return self

    def varies(self, node: Expr) -> bool:
        if node not in self._varies:
            self._varies[node] = any(map(self.varies, children(node)))
        return self._varies[node]

    def _in_lane(self, lane: Int) -> ScalarLowering:
        return self._scalar.nested(self._scalar.ranges, {self._variable: self.builder.let("at", self._start + lane)})

    def visit(self, node: Expr) -> Expr:
        if not self.varies(node):
            return self._scalar(node)
        if node is self._variable:
            return self._lanes.counting_from(expr.convert(self._start), dtypes.int64)
        if isinstance(node, expr.TensorElement):
            return self._read(node)
        if is_fold(node):
            is_searched = isinstance(node.reduce_operation, Selection) or node.reduce_operation is BISECTION
            is_even = not (is_searched or any(map(self.varies, node.shape)))
            return self._fold(node, 0) if is_even else self._by_lanes(node, node.reduce_operation.types)
        if called(node) == "component":
            return self(node.args[0])[int(node.args[1])]
        if counted(node) is not None or called(node) in _PER_LANE_CALLS:
            is_test = called(node) == "points_to"
            (value,) = self._by_lanes(node, [dtypes.int32 if is_test else dtypes.int64])
            return self.cast(value, dtypes.boolean) if is_test else value
        if isinstance(node, expr.LessThan | expr.LessEqual) and (mask := self._compared(node)) is not None:
            return mask
        if isinstance(node, expr.LogicalAnd | expr.LogicalOr) and needs_guard(node.b):
            branches = (node.b, False) if isinstance(node, expr.LogicalAnd) else (True, node.b)
            return self.cast(self(select(node.a, *branches)), dtypes.boolean)
        if isinstance(node, expr.IfThenElse) and any(map(needs_guard, (node.then_expr, node.else_expr))):
            return self._branch(node)
        return super().visit(node)

    def _by_lanes(self, node: Expr, types: Sequence[DataType]) -> State:
        def scalars(lane: Int) -> State:
            values = tuple(self.builder.var("x", dtype, expr.convert(0)) for dtype in types)
            with self.builder.when(
                self._mask is None or expr.NotEqual(call("lane_at", self._mask, lane), expr.convert(0))
            ):
                found = self._in_lane(lane)(node)
                self.builder.assign_state(values, found if is_fold(node) else (found,))
            return values

        return self._lanes.lane_by_lane(types, self._active, scalars)

    def _first_lanes(self, count: Int) -> Expr:
        """A mask, compared in integers as narrow as the data."""
        limit = self.builder.var("limit", self._lanes.integer, expr.convert(least(most(count, 0), self.lanes)))
        return self.binary(expr.LessThan, self._lanes.counting_from(0, self._lanes.integer), limit)

    def _compared(self, node: Expr) -> Expr | None:
        """A comparison of indices that move evenly holds for the lanes on one side of a threshold."""
        gap = self._scalar.ranges.gap(node)
        slope = None if gap is None else gap.slope(self._variable)
        if gap is None or not slope:
            return None
        # The comparison holds where `margin + slope * lane` is above 0.
        margin = self._in_lane(0)(expr.convert((gap + isinstance(node, expr.LessEqual)).as_int()))
        if slope < 0:
            return self._first_lanes(ceil_div(most(margin, 0), -slope))
        failing = self._first_lanes(ceil_div(most(1 - margin, 0), slope))
        return self.builder.var("mask", failing.type, expr.BitwiseNot(failing))

    def _load(self, tensor: Tensor, offset: Int, step: int, is_whole: bool) -> Expr:
        """Unless the vector `is_whole`, lanes may lie outside the tensor, and those read as 0."""

        def vector(at: Int) -> State:
            if is_whole:
                return (self._lanes.load(tensor.pointer, at),)
            loaded = call(f"load_bordered<{self.lanes}, Border::constant, 1>", tensor.pointer, at, tensor.length, 0, 0)
            return (self.builder.var("x", value_type(tensor.dtype, self.lanes), loaded),)

        if step == -1:
            state = vector(offset - (self.lanes - 1))
            return self._lanes.shuffle(state, state, range(self.lanes - 1, -1, -1))[0]
        return self._lanes.strided([vector(offset + part * self.lanes) for part in range(step)], 0)[0]

    def _are_within(self, first: Int, step: int, size: Int) -> Condition:
        """Whether every lane that counts has its index in range."""
        if self._mask is None or step < 0:
            return all_of(within(first, size), within(first + step * (self._active - 1), size))
        before, up_to = (self._first_lanes(ceil_div(most(end - first, 0), step)) for end in (0, size))
        outside = self.builder.var("mask", before.type, expr.BitwiseOr(before, expr.BitwiseNot(up_to)))
        return call("is_zero", self._logical(expr.LogicalAnd, outside, self._mask))

    def _can_gather(self, node: Expr) -> bool:
        """Whether only its last index varies, and the data gives that."""
        *outer, last = node.indices
        ranges, is_plain = (
            self._scalar.ranges,
            not (node.base.view or is_half(node.base.dtype) or self._mask is not None),
        )
        are_inside = all(map(ranges.is_within, map(ranges.polynomial, outer), map(ranges.size, node.base.sizes)))
        return is_plain and are_inside and bool(reads([last])) and not any(map(self.varies, outer))

    def _gathered(self, node: Expr) -> Expr:
        builder, tensor, (*outer, last) = self.builder, node.base, node.indices
        index, size = self.cast(self(last), dtypes.int64), self._scalar(expr.convert(tensor.sizes[-1]))
        is_outside = self.binary(expr.LessEqual, *(self.cast(each, dtypes.uint64) for each in (size, index)))
        value = builder.var("x", value_type(tensor.dtype, self.lanes))
        row = tensor.pointer + flatten([*map(self._scalar, outer), 0], tensor.sizes)
        with builder.when(call("is_usual", call("is_zero", is_outside))):
            builder.assign(value, call("load_each", row, index))
        with builder.otherwise():
            builder.assign(value, self._by_lanes(node, [tensor.dtype])[0])
        return value

    def _read(self, node: Expr) -> Expr:
        builder, tensor, ranges = self.builder, node.base, self._scalar.ranges
        step, dtype = lane_step(node, self._variable, ranges), stored_type_of(node)
        if step is None and self._can_gather(node):
            return self._gathered(node)
        if not step or not is_vector_step(step):
            return self._by_lanes(node, [dtype])[0]
        first = self._in_lane(0)
        indices = [builder.let("index", first(index)) for index in node.indices]
        inside: list[Condition] = []
        for written, at, size in zip(node.indices, indices, tensor.sizes, strict=True):
            if not (node.protected or ranges.is_within(ranges.polynomial(written), ranges.size(size))):
                inside.append(self._are_within(at, step, size) if self.varies(written) else within(at, size))
        value, is_inside = builder.var("x", value_type(dtype, self.lanes)), all_of(*inside)
        with builder.when(is_inside is True or call("is_usual", is_inside)):
            is_whole = abs(step) == 1 and is_exactly(self._active, self.lanes) and self._mask is None
            builder.assign(
                value, self._load(tensor, builder.let("offset", flatten(indices, tensor.sizes)), step, is_whole)
            )
        if is_inside is not True:
            with builder.otherwise():
                builder.assign(value, self._by_lanes(node, [dtype])[0])
        return value

    def _branch(self, node: Expr) -> Expr:
        """Each side runs only if a lane takes it, since even its scalar reads may otherwise be out of bounds."""
        builder, ranges, sides = self.builder, self._scalar.ranges, list[Expr]()
        is_even, values = not self.varies(node.cond), list[Expr]()
        condition = (self._scalar if is_even else self).cast(self(node.cond), dtypes.boolean)
        for branch, is_else in ((node.then_expr, False), (node.else_expr, True)):
            if not needs_guard(branch):
                sides.append(self(branch))
                continue
            mask, is_taken = self._mask, negated(condition) if is_else else condition
            if not is_even:
                mask = builder.var("mask", condition.type, expr.BitwiseNot(condition) if is_else else condition)
                mask = self._logical(
                    expr.LogicalAnd, mask, self._first_lanes(self._active) if self._mask is None else self._mask
                )
                is_taken = expr.LogicalNot(call("is_zero", mask))
            sides.append(side := builder.var("side", dtypes.int32, call("zeros")))
            with builder.when(is_taken):
                values.append(self._nested(ranges, {}, mask)(branch))
                dtype = common_type(values[-1:])
                dtype = dtypes.int32 if dtype == dtypes.boolean else dtype
                builder.assign(side, self.cast(values[-1], dtype))
            side.type = value_type(dtype, self.lanes)
        return self.select(condition, *sides)

    def _fold(self, node: Expr, depth: int) -> State:
        monoid = node.reduce_operation
        if depth == len(node.axes):
            return self.results(node.value.args, monoid.types)
        tap, ranges = node.axes[depth], with_taps(self._scalar.ranges, {node.axes[depth]: node.shape[depth]})
        first, count, step, bound = self._scalar.taps_of(node.shape[depth])

        def read(number: Int) -> State:
            return self._nested(ranges, {tap: self.builder.let("tap", first + number * step)}, self._mask)._fold(
                node, depth + 1
            )

        return Lanes(self._lanes.kernel, monoid, self.lanes).fold(count, read, bound)


class VectorFolding(ScalarLowering):
    """A scalar lowering whose innermost reductions run across a vector's lanes, where their reads allow that."""

    lanes_for: Callable[[Monoid], Lanes]

    def fold_from(self, node: Expr, depth: int) -> State:
        if depth != len(node.axes) - 1 or not folds_in_lanes(node, self.ranges):
            return super().fold_from(node, depth)
        builder, tap, lanes = self.builder, node.axes[-1], self.lanes_for(node.reduce_operation)
        first, count, _, _ = self.taps_of(node.shape[-1])
        ranges, count = with_taps(self.ranges, {tap: node.shape[-1]}), builder.let("count", count)

        def read(vector: Int) -> State:
            start = builder.let("tap", first + vector * lanes.count)
            active = builder.let("active", least(count - vector * lanes.count, lanes.count))
            lowering = VectorLowering(lanes, self.nested(ranges, {}), tap, start, active)
            return lanes.keep_first(lowering.results(node.value.args, lanes.monoid.types), active)

        return lanes.first_lane(lanes.in_first_lane(lanes.fold(ceil_div(most(count, 0), lanes.count), read)))


def folds_in_lanes(fold: Expr, ranges: Ranges) -> bool:
    """Whether the taps of a reduction's innermost loop are worth spreading over the lanes."""
    tap, parts = fold.axes[-1], window_parts(fold.shape[-1])
    bound = parts[0].taps_at_any_size() if parts else getattr(ranges.polynomial(fold.shape[-1]), "number", None)
    is_long = bound is None or bound > _LONGEST_SHUFFLED_STRIDE
    ranges = with_taps(ranges, dict(zip(fold.axes, fold.shape, strict=True)))
    is_loaded = all(is_vector_step(lane_step(read, tap, ranges)) for read in reads([fold.value]))
    is_plain = not any(is_fold(node) or called(node) in _PER_LANE_CALLS for node in walk([fold.value]))
    return (
        fold.reduce_operation.commutative and is_long and is_loaded and is_plain and (not parts or parts[0].step == 1)
    )
