"""Keeps a float sum, mean, variance or deviation right when its state overflows or underflows but its value fits.

These statistics are homogeneous: the same arithmetic on elements scaled by a power of two gives the result, scaled.
`with_full_range` carries the plain and the scaled states side by side. `definitions/repairs.py` avoids that cost on
the CPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from graph_ops.definitions.reducers.traced import SIDES, TracedReducer
from graph_ops.definitions.terms import Term, leaves, substituted, subterms, term

# Three exponents of two: the scale after an overflow, the scale after an underflow, and the result below which squares
# may have underflowed. Scaled down, the largest float's square can be summed. Scaled up, the smallest one's is normal.
_EXPONENTS = {"float32": (-80, 100, -50), "float64": (-600, 700, -450)}


@dataclass(frozen=True)
class Rescaling:
    scale: float
    below: float | None  # it replaces results smaller than this or, with None, those that are not finite

    def applied(self, reducer: TracedReducer) -> TracedReducer:
        """The reducer that scales each element, and scales its result back."""
        assert reducer.homogeneity
        inputs, result = leaves("x", reducer.homogeneity.inputs), reducer.results[0]
        for _ in range(reducer.homogeneity.result):  # one factor at a time, since their product may overflow
            result = result * Term.constant(1 / self.scale)
        element = substituted(reducer.element, {x: x * Term.constant(self.scale) for x in inputs})
        return replace(reducer, element=element, results=(result, *reducer.results[1:]), homogeneity=None)

    def better_of(self, plain: Term, rescaled: Term) -> Term:
        def is_below(value: Term, limit: float) -> Term:
            return term("lt", term("abs", value), Term.constant(limit))

        if self.below is None:
            return term("where", is_below(plain, math.inf), plain, rescaled)
        # A window of equal large values has the deviation 0, but overflows when it is scaled up.
        is_better = term("logical_and", is_below(plain, self.below), is_below(rescaled, math.inf))
        return term("where", is_better, rescaled, plain)


def suffers_from_underflow(reducer: TracedReducer) -> bool:
    """Only a root, as in a deviation, can turn a state that underflows into a result that should not."""
    return reducer.homogeneity is not None and reducer.homogeneity.result < reducer.homogeneity.state


def rescalings(reducer: TracedReducer) -> list[Rescaling]:
    down, up, small = (2.0**exponent for exponent in _EXPONENTS[reducer.state_dtypes[0]])
    return [Rescaling(down, None)] + [Rescaling(up, small)] * suffers_from_underflow(reducer)


def _in_float64(reducer: TracedReducer) -> TracedReducer:
    wider: dict[Term, Term] = {}
    for node in subterms((*reducer.element, *reducer.combined, *reducer.results)):
        dtype = "float64" if node.dtype == "float32" else node.dtype
        wider[node] = replace(node, dtype=dtype, args=tuple(wider[arg] for arg in node.args))
    element, combined, results = (
        substituted(own, wider) for own in (reducer.element, reducer.combined, reducer.results)
    )
    return replace(
        reducer, element=element, combined=combined, results=results, state_dtypes=("float64",) * len(element)
    )


def with_full_range(reducer: TracedReducer) -> TracedReducer:
    """The same statistic, with a state that cannot overflow unless the result does."""
    if reducer.homogeneity is None:
        return reducer
    joined = replace(reducer, homogeneity=None)
    if reducer.homogeneity.state > 1 and reducer.state_dtypes[0] == "float32":
        return _in_float64(joined)  # which takes fewer registers than three float32 states
    for rescaling in rescalings(reducer):
        scaled, first = rescaling.applied(reducer), len(joined.element)
        moved = {Term(s, value=n): Term(s, value=first + n) for s in SIDES for n in range(len(scaled.element))}
        *combined, result = substituted((*scaled.combined, scaled.results[0]), moved)
        for part in zip(scaled.state_dtypes, scaled.identity, scaled.element, combined, strict=True):
            joined = joined.with_part(*part)
        joined = replace(joined, scaled=(*joined.scaled, *(first + part for part in scaled.scaled)))
        joined = replace(joined, results=(rescaling.better_of(joined.results[0], result), *joined.results[1:]))
    return joined
