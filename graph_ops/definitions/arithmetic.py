"""A reducer's methods, traced into terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graph_ops.definitions.dtypes import ALL, require_dtype, widened
from graph_ops.definitions.reducers import Context, Reducer
from graph_ops.definitions.terms import Term
from graph_ops.definitions.tracing import term_of, traced
from graph_ops.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Arithmetic:
    """Its leaves are x, earlier, later, total, and the fields of `Context`."""

    state_dtypes: tuple[str, ...]
    identity: tuple[Term, ...]
    element: tuple[Term, ...]
    combined: tuple[Term, ...]
    results: tuple[Term, ...]
    commutative: bool
    idempotent: bool


@dataclass(frozen=True)
class TracedReducer(Reducer):
    """A user's reducer for one type. It holds none of their code, and changes whenever what they compute does."""

    arithmetic: Arithmetic
    count_padding: bool = False

    dtypes = ALL


def _terms(value: Any, method: str, components: int | None = None) -> tuple[Term, ...]:
    parts = value if isinstance(value, tuple) else (value,)
    if components not in (None, len(parts)) or not parts or any(part is None for part in parts):
        raise ArgumentError(f"the reducer's {method} returned {value!r}; it must return {components or 1} value(s)")
    return tuple(map(term_of, parts))


def arithmetic_of(reducer: Reducer, dtype: str, rank: int = 0) -> Arithmetic:
    if isinstance(reducer, TracedReducer):
        return reducer.arithmetic
    dtypes = reducer._state_dtypes(dtype)

    def state(leaf: str) -> Any:
        parts = tuple(traced(Term(leaf, value=number)) for number in range(len(dtypes)))
        return parts if len(parts) > 1 else parts[0]

    plane_shape = [traced(Term("plane_shape", value=axis)) for axis in range(rank)]
    context = Context(traced(Term("position")), traced(Term("count")), traced(Term("plane")), plane_shape)
    identity = _terms(reducer.identity(widened(dtype)), "identity", len(dtypes))
    if any(term.op != "constant" for term in identity):
        raise ArgumentError("the reducer's identity returned an expression; it must return Python numbers")
    return Arithmetic(
        dtypes,
        identity,
        _terms(reducer._enter(traced(Term("x")), context), "map", len(dtypes)),
        _terms(reducer.combine(state("earlier"), state("later")), "combine", len(dtypes)),
        _terms(reducer._leave(state("total"), context), "finish"),
        bool(reducer.commutative),
        bool(reducer.idempotent),
    )


def traced_reducer(reducer: object, dtype: str) -> TracedReducer:
    if not isinstance(reducer, Reducer):
        raise ArgumentTypeError(f"reducer is {reducer!r}; it must be an instance of a graph_ops.Reducer subclass")
    require_dtype(dtype, reducer.dtypes)
    try:
        return TracedReducer(arithmetic_of(reducer, "uint8" if dtype == "bool" else dtype), bool(reducer.count_padding))
    except (NotImplementedError, TypeError) as error:
        raise ArgumentError(f"reducer {type(reducer).__name__}: {error}") from error
