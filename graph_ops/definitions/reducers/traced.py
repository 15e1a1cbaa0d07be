"""A reducer as terms. Built-in statistics, users' reducers and derived gradients all take this form in a spec."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.terms import Term, leaves
from graph_ops.definitions.terms.tracing import terms_of, traced

SIDES = ("earlier", "later", "total")  # the leaves that stand for a state: two in `combine`, and one in `finish`
COUNT_AS_STATE = Term("count", value=1)  # a window's number of real taps, in the type of the state's first part


class Homogeneity(NamedTuple):
    """Scaling every element by s scales the result by `s ** result`, and the state by at most `s ** state`."""

    result: int
    state: int


@dataclass(frozen=True)
class TracedReducer:
    """A reducer's methods, with one term for each part of the state. It holds no user's code.

    | Terms | Their leaves |
    |---|---|
    | `element` | "x" (one for each input), "parameter", and the tap's "position" in its plane |
    | `combined` | "earlier" and "later" |
    | `results` | "total", "count", "parameter", "operand", and for ONNX's indices "plane" and "plane_shape" |
    """

    identity: tuple[Term, ...]
    element: tuple[Term, ...]
    combined: tuple[Term, ...]
    results: tuple[Term, ...]
    state_dtypes: tuple[str, ...] = ()
    result_dtypes: tuple[str, ...] = ()
    commutative: bool = False
    idempotent: bool = False
    count_padding: bool = False
    parameter_dtypes: tuple[str, ...] = ()  # a parameter has one value for each plane and channel
    failure: str = ""  # if given, the last result is a flag, and this is the error to raise where it is set
    homogeneity: Homogeneity | None = None  # if given, `full_range` guards the state against overflow

    def __hash__(self) -> int:
        return hash(self.results)

    @staticmethod
    def of(reducer: Reducer, state_dtypes: Sequence[str], result_dtype: str) -> TracedReducer:
        """Traces a built-in reducer, which is written in the machine's types."""

        def state(side: str) -> Any:
            parts = tuple(map(traced, leaves(side, len(state_dtypes))))
            return parts if len(parts) > 1 else parts[0]

        return TracedReducer(
            terms_of(reducer.identity(state_dtypes[0])),
            terms_of(reducer.map(traced(Term("x")))),
            terms_of(reducer.combine(state("earlier"), state("later"))),
            terms_of(reducer.finish(state("total"), traced(Term("count")))),
            tuple(state_dtypes),
            (result_dtype,),
            reducer.commutative,
            reducer.idempotent,
            reducer.count_padding,
        )

    @staticmethod
    def of_sums(dtype: str, element: Sequence[Term], results: Sequence[Term] = ()) -> TracedReducer:
        count = len(element)
        combined = tuple(a + b for a, b in zip(leaves("earlier", count), leaves("later", count), strict=True))
        identity = (Term.constant(0),) * count
        return TracedReducer(identity, tuple(element), combined, tuple(results), (dtype,) * count, commutative=True)

    @property
    def simple_operators(self) -> tuple[str, ...] | None:
        """The operator that combines each part of the state, if every part is a plain "add", "max" or "min"."""
        count = len(self.combined)
        parts = zip(self.combined, leaves("earlier", count), leaves("later", count), strict=True)
        is_simple = all(part.op in ("add", "max", "min") and set(part.args) == {a, b} for part, a, b in parts)
        return tuple(part.op for part in self.combined) if is_simple else None

    @property
    def next_part(self) -> tuple[Term, ...]:
        """The "earlier", "later" and "total" leaves of the part that `with_part` would add."""
        return tuple(Term(side, value=len(self.element)) for side in SIDES)

    def with_part(self, dtype: str, identity: Term, element: Term, combined: Term) -> TracedReducer:
        """The same reducer, with one more part in its state."""
        return replace(
            self,
            state_dtypes=(*self.state_dtypes, dtype),
            identity=(*self.identity, identity),
            element=(*self.element, element),
            combined=(*self.combined, combined),
        )


class TypedValue(NamedTuple):
    """A reducer whose first result has the type `dtype` and, if it is an integer, lies within `bounds`.

    That is the value before it is converted to the reducer's result type. A second result flags an integer overflow.
    """

    reducer: TracedReducer
    dtype: str
    bounds: Sequence[float] | None = None
