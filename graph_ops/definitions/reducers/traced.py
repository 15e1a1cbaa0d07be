"""A reducer as terms. Built-in statistics, users' reducers and derived gradients all take this form in a spec."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graph_ops.definitions.dtypes import FLOATS, limits
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.terms import Term, leaves, substituted, subterms, term
from graph_ops.definitions.terms.tracing import terms_of, traced

SIDES = ("earlier", "later", "total")  # the leaves that stand for a state: two in `combine`, and one in `finish`
WEIGHT = Term("weight")  # a tap's weight, until `with_weights` spells it out
WEIGHT_MAGNITUDE = Term("weight", value=1)
COUNT_AS_STATE = Term("count", value=1)  # a window's number of real taps, in the type of the state's first part
REAL_TAPS = Term("count", value=2)  # the same as an int64, which unlike the others may be 0


def weight_product(first: int, count: int) -> Term:
    return functools.reduce(Term.__mul__, leaves("parameter", count, first))


class Homogeneity(NamedTuple):
    """Scaling every element by s scales the result by `s ** result`, and the state by at most `s ** state`."""

    result: int
    state: int


class InputDegrees(NamedTuple):
    """Scaling one input by s scales the result by `s ** result`, and part p of the state by `s ** parts[p]`."""

    number: int  # of the input
    result: int
    parts: tuple[int, ...]


class JointHomogeneity(NamedTuple):
    """The same for a statistic of two inputs, which may differ in size by any factor."""

    inputs: tuple[InputDegrees, ...]  # those that are floats
    presence: int  # a part of the element that is 0 only for a tap that adds nothing


class Ranks(NamedTuple):
    """Makes a reducer an order statistic. The fields are those of the scheduler's `Selection`."""

    formulas: tuple[Term, ...]  # in terms of the first "total"; a mode has none
    usual_total: int
    usual_ranks: tuple[int, ...]
    has_gaps: bool
    nan_presence: int


class MomentLayout(NamedTuple):
    """Says that the state starts with second moments about a pivot. The fields are the scheduler's `Moments`'."""

    pairs: tuple[tuple[int, int], ...]
    precision: str
    is_repaired: bool = False


@dataclass(frozen=True)
class TracedReducer:
    """A reducer's methods, with one term for each part of the state. It holds no user's code.

    | Terms | Their leaves |
    |---|---|
    | `element` | "x" and "center" (one of each for each input), "parameter", and the tap's "position" in its plane |
    | `combined` | "earlier" and "later" |
    | `results` | "total", "count", "parameter", "operand", the output's "position", "plane" and "plane_shape" |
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
    homogeneity: Homogeneity | JointHomogeneity | None = None  # if given, `full_range` guards against overflow
    scaled: tuple[int, ...] = ()  # the parts that a weight multiplies, if `combine` keeps such a factor
    ranks: Ranks | None = None
    moments: MomentLayout | None = None
    values: int = 1  # how many results `finish` gives; any others are indices or flags
    pivot: TracedReducer | None = None  # if given, "center" is its first result on the same window
    only_tap: str = ""  # "first" or "last", if the total is always the state of that tap
    total_weight: int | None = None  # the part that sums decaying weights, if only their ratios matter; see `decay.py`

    def __hash__(self) -> int:
        return hash(self.results)

    @staticmethod
    def of(
        reducer: Reducer, state_dtypes: Sequence[str], result_dtype: str, is_weighted: bool = False, inputs: int = 1
    ) -> TracedReducer:
        """Traces a built-in reducer, which is written in the machine's types."""

        def state(side: str) -> Any:
            parts = tuple(map(traced, leaves(side, len(state_dtypes))))
            return parts if len(parts) > 1 else parts[0]

        return TracedReducer(
            terms_of(reducer.identity(state_dtypes[0])),
            terms_of(
                reducer.map(*map(traced, leaves("x", inputs)), **({"weight": traced(WEIGHT)} if is_weighted else {}))
            ),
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
    def is_exact(self) -> bool:
        """Whether the order of combining, within one that the reducer allows, cannot change a result."""
        return bool(self.ranks) or self.idempotent or not set(self.state_dtypes) & set(FLOATS)

    @property
    def operators(self) -> tuple[str, ...]:
        """For each part of the state: "add", "max" or "min" if that alone combines it and no other part reads it."""
        if self.ranks:
            return ("add", *["select"] * (len(self.combined) - 1))
        count, found = len(self.combined), []
        for number, (part, *formulas) in enumerate(
            zip(self.combined, leaves("earlier", count), leaves("later", count), strict=True)
        ):
            is_simple = part.op in ("add", "max", "min") and set(part.args) == set(formulas)
            is_alone = is_simple and set(formulas).isdisjoint(
                subterms(self.combined[:number] + self.combined[number + 1 :])
            )
            found.append(part.op if is_alone else "")
        return tuple(found)

    @property
    def simple_operators(self) -> tuple[str, ...] | None:
        return operators if all(operators := self.operators) and not self.ranks else None

    def with_weights(self, count: int, dtype: str) -> TracedReducer:
        """Adds this many parameters, whose product is the tap's weight."""
        first = len(self.parameter_dtypes)
        # The magnitude is spelled as a product too, so that separable weights stay separable.
        magnitude = functools.reduce(Term.__mul__, (term("abs", each) for each in leaves("parameter", count, first)))
        element = substituted(self.element, {WEIGHT: weight_product(first, count), WEIGHT_MAGNITUDE: magnitude})
        return replace(self, element=element, parameter_dtypes=(*self.parameter_dtypes, *[dtype] * count))

    def with_parameters_in_the_state(self) -> TracedReducer:
        """A monoid's `combine` sees only two states, so each parameter that it reads becomes a part of the state.

        The identity holds no parameter, so two empty states are left as they are.
        """
        reducer = self
        for parameter, dtype in zip(
            leaves("parameter", len(self.parameter_dtypes)), self.parameter_dtypes, strict=True
        ):
            if parameter in subterms(reducer.combined):
                carried, none = term("max", *reducer.next_part[:2]), Term.constant(limits(dtype)[0])
                filled = substituted(reducer.combined, {parameter: carried})
                pairs = zip(leaves("earlier", len(filled)), filled, strict=True)
                combined = tuple(term("where", term("eq", carried, none), *pair) for pair in pairs)
                reducer = replace(reducer, combined=combined).with_part(dtype, none, parameter, carried)
        return reducer

    def without_unused_parts(self) -> TracedReducer:
        def parts_in(roots: Iterable[Term]) -> set[int]:
            return {int(node.value) for node in subterms(roots) if node.op in SIDES}

        used = parts_in(self.results) or {0}
        for _ in self.combined:
            used |= parts_in(self.combined[part] for part in used)
        kept = sorted(used)
        moved = {Term(side, value=part): Term(side, value=number) for side in SIDES for number, part in enumerate(kept)}
        return replace(
            self,
            identity=tuple(self.identity[part] for part in kept),
            element=tuple(self.element[part] for part in kept),
            combined=substituted([self.combined[part] for part in kept], moved),
            results=substituted(self.results, moved),
            state_dtypes=tuple(self.state_dtypes[part] for part in kept),
            scaled=tuple(kept.index(part) for part in self.scaled if part in kept),
            total_weight=kept.index(self.total_weight) if self.total_weight in kept else None,
            moments=self.moments if len(kept) == len(self.element) else None,
        )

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
    """A reducer whose values have the type `dtype` and lie within `bounds`, if those are given.

    That is before they are converted to the reducer's result type. One more result may flag an integer overflow.
    """

    reducer: TracedReducer
    dtype: str
    bounds: Sequence[float] | None = None
    weight_dtype: str = ""  # for a reducer that takes weights
    overflow: str = "an integer that it is computed from needs more than 64 bits"  # what that flag means
    count: Any = None  # the number of taps that count, as a traced value, if the reducer keeps it itself
    is_whole: bool = False  # its values are whole numbers, even if their type is a float
