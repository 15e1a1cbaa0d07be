"""Gives a user's reducer an identity that the cache can trust: its printed expressions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graph_ops.definitions.dtypes import ALL, require_dtype
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.specs import Branch, Term
from graph_ops.errors import ArgumentError, ArgumentTypeError
from schedules.window import Whole


@dataclass(frozen=True)
class TracedReducer(Reducer):
    expressions: str
    reducer: Reducer = field(compare=False, repr=False)

    dtypes = ALL

    def __post_init__(self) -> None:
        for name in ("commutative", "idempotent", "count_padding"):
            object.__setattr__(self, name, getattr(self.reducer, name))

    def identity(self, dtype: str) -> Any:
        return self.reducer.identity(dtype)

    def map(self, x: Any) -> Any:
        return self.reducer.map(x)

    def combine(self, earlier: Any, later: Any) -> Any:
        return self.reducer.combine(earlier, later)

    def finish(self, state: Any, count: Any) -> Any:
        return self.reducer.finish(state, count)


def traced(reducer: object, dtype: str) -> TracedReducer:
    from copy import copy

    from hidet.ir.compute import tensor_input

    from graph_ops.definitions.tasks import reduction_of
    from schedules.formula import Evaluator, UnsupportedExpressionError
    from schedules.ir import Builder
    from schedules.printer import Printer

    if not isinstance(reducer, Reducer):
        raise ArgumentTypeError(f"reducer is {reducer!r}; it must be an instance of a graph_ops.Reducer subclass")
    require_dtype(dtype, reducer.dtypes)
    dtype = "uint8" if dtype == "bool" else dtype
    branch = Branch((Whole(1),), reducer, Term("source", dtype), (Term("pooled", dtype),))
    builder = Builder()
    try:
        reduction = reduction_of(branch, [tensor_input("x", dtype, [1])], [], [0])
        monoid = reduction.monoid
        for formula in (*monoid.identity, *reduction.element, *monoid.combined, *reduction.results):
            builder.do("result", Evaluator(builder, 1, {})(formula))
    except (UnsupportedExpressionError, NotImplementedError, TypeError) as error:
        raise ArgumentError(f"reducer {type(reducer).__name__}: {error}") from error
    properties = (reducer.commutative, reducer.idempotent, reducer.count_padding)
    return TracedReducer(f"{properties}{Printer('')(builder.body())}", copy(reducer))
