"""The compute nodes that definitions are written in, and that hidet's own are lifted into.

They are hidet's `GridCompute` and `ReduceCompute`, with two additions. A reduction's operation may be any
`Monoid`, and its extent may be a `window`, in which case its variable runs over that window's real taps, or lie
`between` two positions that the data gives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from hidet.ir import dtypes, expr
from hidet.ir.compute import GridCompute, ReduceCompute
from hidet.ir.type import DataType, data_type

from .ir.builder import all_of, within
from .ir.expressions import Expr, State, call, called, index_var, rewrite, substitute, walk, with_children
from .ir.integers import Int
from .ir.moments import Moments
from .ir.monoid import Monoid
from .ir.selection import Selection
from .ir.stage import Tensor
from .ir.views import ViewAxis
from .window import Adaptive, Axis, Covering, Fractional, Moving, Sliding, Unpadded, Whole

__all__ = [
    "Bordered",
    "Expr",
    "Moments",
    "Monoid",
    "Selection",
    "State",
    "all_of",
    "between",
    "bisection",
    "call",
    "cast",
    "checked",
    "fold",
    "grid",
    "in_footprint",
    "in_plain_hidet",
    "index_var",
    "latest",
    "points_to",
    "repaired",
    "rounded_mean",
    "select",
    "size_symbol",
    "substitute",
    "tap_count",
    "tap_number",
    "unguarded",
    "weighed",
    "window",
    "with_unguarded_reads",
    "within",
]  # fmt: skip

_WINDOWS = {kind.node_name: kind for kind in (Sliding, Unpadded, Moving, Covering, Fractional, Adaptive, Whole)}


def size_symbol(name: str) -> Expr:
    return expr.SymbolVar(name, dtypes.int64)


def cast(value: Expr, dtype: str | DataType) -> Expr:
    return expr.Cast(expr.convert(value), data_type(dtype))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """A conditional expression. Only the side that is taken reads memory."""
    return expr.IfThenElse(*map(expr.convert, (condition, if_true, if_false)))


def as_int(size: Int) -> Int:
    return int(size) if isinstance(size, expr.Constant) else size


def in_plain_hidet(size: Int) -> Expr:
    """A size that hidet's own code generator can print, in 64 bits."""

    def change(node: Expr, plain: Callable[[Expr], Expr]) -> Expr | None:
        if called(node) == "most":
            a, b = (cast(plain(part), dtypes.int64) for part in node.args)
            return select(a < b, b, a)
        return cast(node, dtypes.int64) if isinstance(node, expr.SymbolVar) else None

    return rewrite([expr.convert(size)], change)[0]


class KeptGrid(GridCompute):
    """A grid that is stored in a workspace, and never inlined."""


class Bordered(Tensor):
    """An input or a grid, with a border that is not stored. The `view` is of a dense tensor of its shape."""

    def __init__(self, inner: Expr, sizes: Sequence[Int], view: Sequence[ViewAxis], fill: Expr) -> None:
        dtype = inner.value.target_type if isinstance(inner, GridCompute) else inner.type.dtype
        super().__init__(inner.name, dtype, sizes, "input", view, fill)
        self.inner = inner


def grid(
    name: str, shape: Sequence[Int], coords: Sequence[Expr], value: Expr, dtype: str | DataType, is_kept: bool = False
) -> Expr:
    """Like hidet's `compute`, which would simplify `value` and so change its float arithmetic."""
    return (KeptGrid if is_kept else GridCompute)(
        name, [expr.convert(size) for size in shape], coords, cast(value, dtype)
    )


def window(axis: Axis, output: Int) -> Expr:
    """The positions that this output reads."""
    fields = (getattr(axis, field.name) for field in dataclasses.fields(axis))
    return call(axis.node_name, output, *fields)


def window_parts(node: Expr) -> tuple[Axis, Expr] | None:
    """The axis and the output, if the node is a `window`."""
    if called(node) not in _WINDOWS:
        return None
    output, *fields = node.args
    return _WINDOWS[called(node)](*(f.value if isinstance(f, expr.Constant) else f for f in fields)), output


class Between(NamedTuple):
    first: Expr
    stop: Expr
    size: Int
    # Unless it is "any", neither end falls from one output to the next. "disjoint" windows also share no position.
    order: str


def between(first: Int, stop: Int, size: Int, order: Literal["any", "rising", "disjoint"] = "any") -> Expr:
    """The positions from `first` to before `stop`. Both are clamped to `[0, size]`, so they may be any data.

    If the promised `order` does not hold, the results are undefined, but every access stays in bounds.
    """
    return call("between", first, stop, size, order)


def between_parts(node: Expr) -> Between | None:
    if called(node) != "between":
        return None
    first, stop, size, order = node.args
    return Between(first, stop, as_int(size), order.value)


BISECTION = Monoid.of([expr.Constant(0, dtypes.int64)], lambda a, b: [expr.Add(*a, *b)])


def bisection(first: Int, stop: Int, size: Int, holds: Callable[[Expr], Expr]) -> Expr:
    """For how many of these positions a condition `holds`. It must hold for some first ones, and for no others."""
    at = index_var("at")
    return fold(BISECTION, {at: between(first, stop, size)}, [select(holds(at), 1, 0)], "bisection")[0]


def tap_count(axis: Axis, output: Int, padding: bool) -> Int:
    """A window's factor in an average's divisor, with or without its padding. It is never below 1."""
    count = axis.count(index_var("any"), padding)
    return count if isinstance(count, int) else call("tap_count", window(axis, output), padding)


def real_taps(axis: Axis, output: Int) -> Expr:
    return call("real_taps", window(axis, output))


def tap_number(axis: Axis, output: Int, position: Expr) -> Int:
    """Which of the kernel's taps the position is, counting those in the padding. Weights are read at this number."""
    return 0 if axis.kernel == 1 else call("tap_number", window(axis, output), position)


def with_tap_arithmetic(roots: Sequence[Expr]) -> State:
    """Replaces each `tap_number` with the arithmetic that it stands for."""

    def change(node: Expr, _: object) -> Expr | None:
        parts = window_parts(node.args[0]) if called(node) == "tap_number" else None
        return None if parts is None else expr.convert(parts[0].tap_number(parts[1], node.args[1]))

    return rewrite(roots, change)


def in_footprint(footprint: str, number: Int) -> Expr:
    """Whether a tap is part of the window. The footprint has a "0" or a "1" for each tap, in row-major order."""
    return expr.NotEqual(call("footprint_at", number, footprint), expr.convert(0))


def counted(node: Expr) -> Int | None:
    """The arithmetic that a `tap_count` or `real_taps` stands for."""
    parts = window_parts(node.args[0]) if called(node) in ("tap_count", "real_taps") else None
    if parts is None:
        return None
    axis, output = parts
    return axis.reach(output)[1] if called(node) == "real_taps" else axis.count(output, bool(node.args[1]))


def points_to(index: Expr, position: Expr) -> Expr:
    """Tests `index == position`, and promises that the index points to some position inside its own window."""
    return call("points_to", index, position)


def usual(roots: Sequence[Expr]) -> State:
    """The expressions without their repairs."""
    return rewrite(roots, lambda node, again: again(node.args[0]) if called(node) == "repaired" else None)


def rounded_mean(value: Expr) -> Expr:
    """Marks a whole window's mean of the input under positive weights. A result within one unit will do."""
    return call("rounded_mean", value)


def repaired(usual: Expr, exact: Expr, is_suspect: Expr) -> Expr:
    """`exact`, which is costly. `usual` is as good unless `is_suspect` holds, so a rule may compute that first."""
    return call("repaired", usual, exact, is_suspect)


def unguarded(value: Expr) -> Expr:
    """Promises that the value can be computed anywhere, so a `select` above it need not become a branch."""
    return call("unguarded", value)


def with_unguarded_reads(roots: Sequence[Expr]) -> State:
    """The same promise for every read in these expressions."""

    def change(node: Expr, again: Callable[[Expr], Expr]) -> Expr | None:
        is_read = isinstance(node, expr.TensorElement)
        return unguarded(with_children(node, map(again, node.indices))) if is_read else None

    return rewrite(map(expr.convert, roots), change)


def weighed(value: Expr, weight: Expr) -> Expr:
    """Their product, but 0 if the weight is, even for a value that is NaN. The weight is never negative."""
    return call("weighed", value, weight)


def checked(value: Expr, is_valid: Expr, position: Int, size: Int, message: str) -> Expr:
    """The value. Unless it `is_valid` the call also fails, with the `position` as the message's {index}."""
    return call("checked", value, is_valid, position, size, message)


@functools.cache
def latest(dtype: str) -> Monoid:
    """The monoid on `(is_present, value)` that keeps the last value that is present."""
    identity = expr.Constant(0, dtypes.int32), expr.Constant(0, data_type(dtype))
    return Monoid.of(identity, lambda a, b: [select(b[0] > 0, y, x) for x, y in zip(a, b, strict=True)])


def fold(monoid: Monoid, domain: Mapping[Expr, Int], state: Sequence[Expr], name: str = "total") -> State:
    """Combines `state` in row-major order. `domain` gives each variable's extent or window."""
    extents = [expr.convert(extent) for extent in domain.values()]
    return components(ReduceCompute(name, extents, list(domain), call("state", *state), monoid, monoid.types[0]))


def components(node: Expr) -> State:
    types = node.reduce_operation.types
    return tuple(expr.Cast(call("component", node, part), dtype) for part, dtype in enumerate(types))


def is_fold(node: Expr) -> bool:
    return isinstance(node, ReduceCompute)


def folds(roots: Sequence[Expr]) -> list[Expr]:
    """The outermost reductions in these expressions."""
    return [node for node in walk(roots, lambda node: not is_fold(node)) if is_fold(node)]


def with_states(roots: Sequence[Expr], states: Mapping[Expr, State]) -> State:
    """Replaces the result of each of these reductions with the given state."""

    def change(node: Expr, _: object) -> Expr | None:
        known = called(node) == "component" and node.args[0] in states
        return states[node.args[0]][int(node.args[1])] if known else None

    return rewrite(roots, change)
