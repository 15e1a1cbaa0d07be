"""Bisection, and a search for order statistics that is right for any window and takes a reduction for each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ..ir.builder import Builder, Condition, all_of, c_type, choose
from ..ir.expressions import Expr, State, call
from ..ir.integers import Int
from ..ir.monoid import Folding, Monoid
from ..ir.selection import Selection
from ..nodes import cast, fold, select

Evaluate = Callable[[State, Mapping[Expr, Expr]], State]  # emits these expressions, with values for their variables
# Emits a window's total in a monoid. The element is a function of a tap's presence and key. The mapping gives
# values to its other variables.
Reduce = Callable[[Monoid, Callable[[Expr, Expr], Expr], Mapping[Expr, Expr]], Expr]


def bisected(builder: Builder, first: Int, stop: Int, holds: Callable[[Expr], Condition]) -> Expr:
    """The first position where the condition fails, or else `stop`. Its only branch is on the number of steps."""
    low, left = (
        builder.var(hint, dtypes.int64, expr.convert(n)) for hint, n in (("low", first), ("left", stop - first))
    )
    with builder.while_(left > 0):
        half = builder.var("half", dtypes.int64, left >> 1)
        is_low = holds(builder.var("middle", dtypes.int64, low + half))
        builder.assign(low, low + ((left - half) & -cast(is_low, dtypes.int64)))
        builder.assign(left, half)
    return low


def searched(builder: Builder, node: Expr, evaluate: Evaluate) -> State:
    """The results of a selection's node, in one thread."""
    (presence, key, *_), domain = node.value.args, dict(zip(node.axes, node.shape, strict=True))

    def reduce(monoid: Monoid, element: Callable[[Expr, Expr], Expr], values: Mapping[Expr, Expr]) -> Expr:
        return evaluate(fold(monoid, domain, [element(presence, cast(key, node.reduce_operation.types[1]))]), values)[0]

    return search(builder, node.reduce_operation, reduce, dtypes.int64)


def search(
    builder: Builder,
    selection: Selection,
    reduce: Reduce,
    counter: DataType,
    in_any_window: Callable[[Condition], Condition] = all_of,
) -> State:
    """A rank is found one bit at a time, by counting the keys below a guess. A mode visits each distinct key in turn.

    Where windows must reduce in step, `in_any_window` joins their conditions.
    """
    dtype, least, none = selection.types[1], selection.only([1]), selection.identity[1]
    counting = Monoid.of([expr.Constant(0, counter)], lambda a, b: [expr.Add(*a, *b)], commutative=True)
    bound, code_type = expr.Var("bound", dtype), dtypes.uint64 if dtype.nbytes == 8 else dtypes.uint32

    def count(condition: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        return reduce(counting, lambda presence, key: select(condition(presence, key), 1, 0), {bound: value})

    def next_above(value: Expr) -> Expr:
        return reduce(least, lambda _, key: select(bound < key, key, none), {bound: value})

    def key_of(code: Expr) -> Expr:
        return builder.var("key", dtype, call(f"key_of_code<{c_type(dtype)}>", code))

    total = reduce(selection.only([0]), lambda presence, _: presence, {})
    if selection.ranks:
        rank, *higher = (expr.Cast(each, counter) for each in selection.ranks_at(Folding(builder, selection), total))
        code = builder.var("code", code_type, expr.convert(0))
        with builder.loop("bit", dtype.nbits, unroll=1) as bit:
            guess = builder.var("guess", code_type, code | (cast(1, code_type) << (dtype.nbits - 1 - bit)))
            with builder.when(count(lambda _, key: expr.LogicalNot(bound <= key), key_of(guess)) <= rank):
                builder.assign(code, guess)
        found = [key_of(code)]
        for rank in higher:  # it is the rank before it, or the next one
            is_repeated, above = count(lambda _, key: key <= bound, found[-1]) > rank, next_above(found[-1])
            found.append(builder.var("key", dtype, choose(is_repeated, found[-1], above)))
        return total, *found
    value, mode = builder.copy_state("key", (reduce(least, lambda _, key: key, {}),) * 2)
    longest, left = (
        builder.var(hint, counter, start) for hint, start in (("longest", expr.convert(0)), ("left", total))
    )
    with builder.while_(in_any_window(longest < left)):
        run = count(lambda presence, key: expr.LogicalAnd(key == bound, presence > 0), value)
        with builder.when(longest < run):
            builder.assign_state([longest, mode], (run, value))
        builder.assign(left, left - run)
        builder.assign(value, next_above(value))
    return total, mode
