"""The fallback for order statistics, which is right for any window: a search that takes one reduction for each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hidet.ir import dtypes, expr

from ..ir.builder import Builder, c_type
from ..ir.expressions import Expr, State, call
from ..ir.monoid import Folding, Monoid
from ..ir.selection import Selection
from ..nodes import cast, fold, select

Evaluate = Callable[[State, Mapping[Expr, Expr]], State]  # emits these expressions, with values for their variables


def searched(builder: Builder, node: Expr, evaluate: Evaluate) -> State:
    """The results of a selection's node.

    A rank is found one bit at a time, by counting the keys below a guess. A mode visits each distinct key in turn.
    """
    selection: Selection = node.reduce_operation
    (tally, key, *_), domain, dtype = node.value.args, dict(zip(node.axes, node.shape, strict=True)), selection.types[1]
    counting = Monoid.of([expr.Constant(0, dtypes.int64)], lambda a, b: [expr.Add(*a, *b)], commutative=True)
    bound, key = expr.Var("bound", dtype), cast(key, dtype)

    def count(condition: Expr, value: Expr) -> Expr:
        return evaluate(fold(counting, domain, [select(condition, 1, 0)]), {bound: value})[0]

    (total,) = evaluate(fold(selection.only([0]), domain, [tally]), {})
    found = []
    for rank in selection.ranks_at(Folding(builder, selection), total):
        code = builder.var("code", dtypes.uint64, expr.convert(0))
        with builder.loop("bit", dtype.nbits) as bit:
            guess = builder.var("guess", dtypes.uint64, code | (cast(1, dtypes.uint64) << (dtype.nbits - 1 - bit)))
            value = builder.var("key", dtype, call(f"key_of_code<{c_type(dtype)}>", guess))
            with builder.when(count(expr.LogicalNot(bound <= key), value) <= expr.Cast(rank, dtypes.int64)):
                builder.assign(code, guess)
        found.append(builder.var("key", dtype, call(f"key_of_code<{c_type(dtype)}>", code)))
    if selection.ranks:
        return total, *found
    least, none = selection.only([1]), selection.identity[1]
    value, mode = builder.copy_state("key", evaluate(fold(least, domain, [key]), {}) * 2)
    longest, left = (
        builder.var(hint, dtypes.int64, start) for hint, start in (("longest", expr.convert(0)), ("left", total))
    )
    with builder.while_(longest < left):
        run = count(expr.LogicalAnd(key == bound, tally > 0), value)
        with builder.when(longest < run):
            builder.assign_state([longest, mode], (run, value))
        builder.assign(left, left - run)
        builder.assign(value, *evaluate(fold(least, domain, [select(bound < key, key, none)]), {bound: value}))
    return total, mode
