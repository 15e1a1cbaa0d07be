"""Lowers any stage as it is written, for one output position. Shared by both targets."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence

from hidet.ir import dtypes, expr

from ..algorithms.searching import bisected, searched
from ..analysis.domains import with_taps
from ..analysis.ranges import Ranges
from ..analysis.stages import ranges_of
from ..ir.builder import Builder, all_of, carrier, negated, within
from ..ir.evaluator import common_type
from ..ir.expressions import Expr, State, called, children, index_at
from ..ir.integers import Int, least, most
from ..ir.monoid import LONGEST_FLOAT32_RUN, Folding
from ..ir.selection import Selection
from ..ir.stage import Stage
from ..nodes import BISECTION, Between, between_parts, is_fold, select, window_parts, with_tap_arithmetic
from .access import Scalars, load_element


@functools.lru_cache(1 << 16)
def needs_guard(node: Expr) -> bool:
    """Whether it reads memory that a branch around it may be protecting."""
    return isinstance(node, expr.TensorElement) or (
        called(node) != "unguarded" and any(map(needs_guard, children(node)))
    )


class ScalarLowering(Scalars):
    """A scalar evaluator that also lowers reductions, bounds-checked reads, and branches that guard their reads."""

    def __init__(
        self, builder: Builder, ranges: Ranges, indices: Mapping[Expr, Int], known: Mapping[Expr, Expr]
    ) -> None:
        super().__init__(builder, indices, known)
        self.ranges = ranges

    def nested(self, ranges: Ranges, indices: Mapping[Expr, Int]) -> ScalarLowering:
        """An evaluator for a loop's or a branch's body, so that values computed there are not reused outside."""
        inner = copy.copy(self)
        ScalarLowering.__init__(inner, self.builder, ranges, {**self.indices, **indices}, self.values)
        return inner

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, expr.TensorElement) and not node.protected:
            return self._read(node)
        if is_fold(node) and isinstance(node.reduce_operation, Selection):
            return searched(self.builder, node, self._evaluated_with)
        if is_fold(node):
            return self._bisected(node) if node.reduce_operation is BISECTION else self.fold_from(node, 0)
        if called(node) == "checked":
            value, is_valid, position, size, message = node.args
            with self.builder.when(negated(self.cast(self(is_valid), dtypes.boolean))):
                position, size = self.nested(self.ranges, {}).integers(position, size)
                self.builder.check(False, position, size, message.value)
            return self(value)
        if called(node) == "footprint_at":
            table = self.builder.table("footprint", [*map(int, node.args[1].value)], dtypes.uint8)
            return self.builder.var("is_inside", dtypes.int32, table[self(node.args[0])])
        if called(node) == "component":
            return self(node.args[0])[int(node.args[1])]
        if isinstance(node, expr.LogicalAnd | expr.LogicalOr) and needs_guard(node.b):
            branches = (node.b, False) if isinstance(node, expr.LogicalAnd) else (True, node.b)
            return self.cast(self(select(node.a, *branches)), dtypes.boolean)
        if isinstance(node, expr.IfThenElse) and any(map(needs_guard, (node.then_expr, node.else_expr))):
            return self._branch(node)
        return super().visit(node)

    def _evaluated_with(self, roots: State, values: Mapping[Expr, Expr]) -> State:
        inner = self.nested(self.ranges, {})
        inner.values |= values
        return tuple(map(inner, roots))

    def _read(self, node: Expr) -> Expr:
        builder, tensor, ranges = self.builder, node.base, self.ranges
        indices = [builder.let("index", self(index)) for index in node.indices]
        inside = []
        for axis, (written, at, size) in enumerate(zip(node.indices, indices, tensor.sizes, strict=True)):
            if not ranges.is_within(ranges.polynomial(written), ranges.size(size)):
                builder.check_index(at, size, f"{tensor.title} is read at {{index}} on axis {axis}, of size {{size}}")
                inside.append(within(at, size))
        value = builder.var("x", carrier(tensor.dtype), expr.convert(0))
        with builder.when(all_of(*inside)):
            builder.assign(value, load_element(builder, tensor, indices))
        return value

    def integers(self, *roots: Int) -> State:
        return self.results([*map(expr.convert, roots)], [dtypes.int64] * len(roots))

    def clamped(self, bounds: Between) -> tuple[Int, Int]:
        """The first position and the stop, in order and inside the axis."""
        (first, stop, size), ranges, let = self.integers(*bounds[:3]), self.ranges, self.builder.let
        if not ranges.is_within(ranges.polynomial(bounds.stop), ranges.size(bounds.size) + 1):
            stop = least(most(stop, 0), size)
        stop = let("stop", stop, dtypes.int64)
        return let("first", least(most(first, 0), stop), dtypes.int64), stop

    def _bisected(self, node: Expr) -> State:
        (tap,), (extent,) = node.axes, node.shape
        (first, count, *_), ranges = self.taps_of(extent), with_taps(self.ranges, {tap: extent})

        def holds(at: Expr) -> Expr:
            return self.nested(ranges, {tap: at}).results([node.value.args[0].cond], [dtypes.boolean])[0]

        return (self.builder.var("count", dtypes.int64, bisected(self.builder, first, first + count, holds) - first),)

    def taps_of(self, extent: Expr) -> tuple[Int, Int, int, int | None]:
        """A loop's first tap, its number of taps, the step between them, and a bound on that number."""
        self.builder.checkpoint(LONGEST_FLOAT32_RUN)  # short reductions have no checkpoint, but may nest deeply
        if bounds := between_parts(extent):
            first, stop = self.clamped(bounds)
            return first, stop - first, 1, None
        if not (parts := window_parts(extent)):
            return 0, self(extent), 1, None
        axis, let = parts[0], self.builder.let
        first, count = (let("reach", value) for value in axis.reach(let("output", self(parts[1]))))
        return first, count, axis.step, axis.max_taps()

    def fold_from(self, node: Expr, depth: int) -> State:
        if depth == len(node.axes):
            return self.results(node.value.args, node.reduce_operation.types)
        tap, extent, let = node.axes[depth], node.shape[depth], self.builder.let
        (first, count, step, bound), ranges = self.taps_of(extent), with_taps(self.ranges, {tap: extent})

        def read(number: Int) -> State:
            return self.nested(ranges, {tap: let("tap", first + number * step)}).fold_from(node, depth + 1)

        return Folding(self.builder, node.reduce_operation).fold(count, read, bound)

    def _branch(self, node: Expr) -> Expr:
        builder, condition = self.builder, self.cast(self(node.cond), dtypes.boolean)
        chosen, values = builder.var("chosen", dtypes.int32), []
        for taken, branch in ((condition, node.then_expr), (negated(condition), node.else_expr)):
            with builder.when(taken):
                values.append(self.nested(self.ranges, {})(branch))
                builder.assign(chosen, values[-1])
        chosen.type = common_type(values)
        return chosen


def stored_values(builder: Builder, stage: Stage, position: Sequence[Int]) -> list[tuple[Expr, Int, Expr]]:
    """The buffer, offset and value of every store, at one position in the stage's shape."""
    coords = dict(zip(stage.coords, position, strict=False))
    lowering = ScalarLowering(builder, ranges_of(stage), coords, {})
    values = lowering.results(with_tap_arithmetic(stage.values), [stored.tensor.dtype for stored in stage.stores])
    return [(s.tensor.pointer, index_at(s.offset, coords), v) for s, v in zip(stage.stores, values, strict=True)]
