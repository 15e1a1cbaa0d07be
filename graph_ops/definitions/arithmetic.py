"""A reducer's methods as terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from graph_ops.definitions.dtypes import ALL, widened
from graph_ops.definitions.reducers import Context, Reducer
from graph_ops.definitions.terms import Term, leaves
from graph_ops.definitions.tracing import term_of, traced

COUNT_AS_STATE = Term("count", value=1)  # a window's real taps, in the type of the state's first part


@dataclass(frozen=True)
class Arithmetic:
    """Its leaves are x, earlier, later, total, parameter, source, operand, and the fields of `Context`."""

    state_dtypes: tuple[str, ...]
    identity: tuple[Term, ...]
    element: tuple[Term, ...]
    combined: tuple[Term, ...]
    results: tuple[Term, ...]
    commutative: bool
    idempotent: bool

    @staticmethod
    def of_sums(dtype: str, element: tuple[Term, ...], results: tuple[Term, ...]) -> Arithmetic:
        count = len(element)
        combined = tuple(
            Term("Add", args=pair) for pair in zip(leaves("earlier", count), leaves("later", count), strict=True)
        )
        return Arithmetic((dtype,) * count, (Term.constant(0),) * count, element, combined, results, True, False)

    @property
    def kinds(self) -> tuple[str, ...] | None:
        """ "Add", "Max" or "Min" for each part of the state, if each is just that."""
        count, names = len(self.combined), {"add": "Add", "Add": "Add", "Max": "Max", "Min": "Min"}
        parts = zip(self.combined, leaves("earlier", count), leaves("later", count), strict=True)
        is_plain = all(term.op in names and set(term.args) == {a, b} for term, a, b in parts)
        return tuple(names[term.op] for term in self.combined) if is_plain else None


class Homogeneity(NamedTuple):
    """Scaling every element by s scales the result by `s ** result`, and the state by at most `s ** state`."""

    result: int
    state: int


@dataclass(frozen=True)
class TracedReducer(Reducer):
    """A reducer for one type. It holds no user's code, and changes whenever what they compute does."""

    arithmetic: Arithmetic
    count_padding: bool = False
    parameters: tuple[str, ...] = ()  # the type of each, which has a value for every plane and channel
    gives: tuple[str, ...] = ()  # the results' types
    failure: str = ""  # if given, the last result is a flag, and this is the error to raise where it is set
    homogeneity: Homogeneity | None = None  # if given, `extreme_ranges` guards its floats against overflow

    dtypes = ALL

    def __hash__(self) -> int:
        return hash(self.arithmetic.results)


def _terms(value: Any) -> tuple[Term, ...]:
    return tuple(map(term_of, value if isinstance(value, tuple) else (value,)))


def arithmetic_of(reducer: Reducer, dtype: str, rank: int = 0) -> Arithmetic:
    """Of a built-in reducer, or one that has been traced."""
    if isinstance(reducer, TracedReducer):
        return reducer.arithmetic
    dtypes = reducer._state_dtypes(dtype)

    def state(leaf: str) -> Any:
        parts = tuple(map(traced, leaves(leaf, len(dtypes))))
        return parts if len(parts) > 1 else parts[0]

    plane_shape = list(map(traced, leaves("plane_shape", rank)))
    context = Context(traced(Term("position")), traced(Term("count")), traced(Term("plane")), plane_shape)
    return Arithmetic(
        dtypes,
        _terms(reducer.identity(widened(dtype))),
        _terms(reducer._enter(traced(Term("x")), context)),
        _terms(reducer.combine(state("earlier"), state("later"))),
        _terms(reducer._leave(state("total"), context)),
        reducer.commutative,
        reducer.idempotent,
    )
