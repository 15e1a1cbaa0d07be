"""Keeps a float sum, mean, variance or deviation right when its state overflows or underflows but its value fits.

These statistics are homogeneous: the same arithmetic on elements scaled by a power of two gives the result, scaled.
`with_full_range` carries the plain and the scaled states side by side. `definitions/repairs.py` avoids that cost on
the CPU.

Two inputs would need a state for each pair of scales. So their state instead holds each input's scale, and `combine`
moves two states to the larger one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graph_ops.definitions.reducers.traced import SIDES, Homogeneity, InputDegrees, JointHomogeneity, TracedReducer
from graph_ops.definitions.terms import Term, leaves, substituted, subterms, term
from graph_ops.definitions.terms.scalars import Scalar, both, cast, maximum, negate, where
from graph_ops.definitions.terms.tracing import terms_of, traced

# Three exponents of two: the scale after an overflow, the scale after an underflow, and the result below which squares
# may have underflowed. Scaled down, the largest float's square can be summed. Scaled up, the smallest one's is normal.
_EXPONENTS = {"float32": (-80, 100, -50), "float64": (-600, 700, -450)}
# A float64 input is divided by one of three scales, the step, 1 or its inverse, to bring it near the moderate range.
_STEP, _MODERATE = 2.0**600, 2.0**300


@dataclass(frozen=True)
class Rescaling:
    scale: float
    below: float | None  # it replaces results smaller than this or, with None, those that are not finite

    def applied(self, reducer: TracedReducer) -> TracedReducer:
        """The reducer that scales each element, and scales its result back."""
        assert isinstance(reducer.homogeneity, Homogeneity)
        result = reducer.results[0]
        for _ in range(reducer.homogeneity.result):  # one factor at a time, since their product may overflow
            result = result * Term.constant(1 / self.scale)
        element = substituted(reducer.element, {Term("x"): Term("x") * Term.constant(self.scale)})
        return replace(reducer, element=element, results=(result, *reducer.results[1:]), homogeneity=None)

    def better_of(self, plain: Term, rescaled: Term) -> Term:
        def is_below(value: Term, limit: float) -> Term:
            return term("lt", term("abs", value), Term.constant(limit))

        if self.below is None:
            return term("where", is_below(plain, math.inf), plain, rescaled)
        # A window of equal large values has the deviation 0, but overflows when it is scaled up.
        is_better = term("logical_and", is_below(plain, self.below), is_below(rescaled, math.inf))
        return term("where", is_better, rescaled, plain)


def narrows_its_moments(reducer: TracedReducer) -> bool:
    """Whether a CPU may take its sums in float32, although its state is float64."""
    layout = reducer.moments
    return bool(layout and layout.is_repaired and layout.precision != reducer.state_dtypes[0])


def suffers_from_underflow(reducer: TracedReducer) -> bool:
    """Only a root or a quotient, as in a deviation, can turn a state that underflows into a result that should not."""
    found = reducer.homogeneity
    if narrows_its_moments(reducer):
        return True
    return found.result < found.state if isinstance(found, Homogeneity) else found is not None


def rescalings(reducer: TracedReducer) -> list[Rescaling]:
    down, up, small = (2.0**exponent for exponent in _EXPONENTS[reducer.state_dtypes[0]])
    return [Rescaling(down, None)] + [Rescaling(up, small)] * suffers_from_underflow(reducer)


def _in_float64(reducer: TracedReducer) -> TracedReducer:
    wider: dict[Term, Term] = {}
    for node in subterms((*reducer.element, *reducer.combined, *reducer.results)):
        dtype = "float64" if node.dtype == "float32" else node.dtype
        wider[node] = replace(node, dtype=dtype, args=tuple(wider[arg] for arg in node.args))
    element, combined, results = (
        substituted(formulas, wider) for formulas in (reducer.element, reducer.combined, reducer.results)
    )
    return replace(
        reducer, element=element, combined=combined, results=results, state_dtypes=("float64",) * len(element)
    )


def _times(value: Scalar, factor: Scalar, power: int) -> Scalar:
    """One factor at a time, since their product may overflow."""
    for _ in range(abs(power)):
        value = value * factor if power > 0 else value / factor
    return value


def _with_carried_scale(reducer: TracedReducer, degrees: InputDegrees, presence: Term) -> TracedReducer:
    """Adds an input's scale to the state. Data of ordinary size has the scale 1, and gives the plain result's bits."""
    x, sides = traced(Term("x", value=degrees.number)), [*map(traced, reducer.next_part[:2])]
    size, one = where(traced(presence) != 0, abs(cast(x, "float64")), 0), cast(1, "float64")
    scale = where(size > _MODERATE, one * _STEP, where(size < 1 / _MODERATE, one / _STEP, one))
    inverse = where(size > _MODERATE, one / _STEP, where(both(size > 0, size < 1 / _MODERATE), one * _STEP, one))
    larger, moved = maximum(*sides), {}
    for name, side in zip(SIDES, sides, strict=False):
        ratio = where(side == larger, one, where(side * larger == 1, 0, one / _STEP))
        for part, power in enumerate(degrees.parts):
            leaf = Term(name, value=part)
            (moved[leaf],) = terms_of(_times(traced(leaf), ratio, power))
    scaled, scale, larger = terms_of((cast(x, "float64") * inverse, scale, larger))
    count = len(degrees.parts)
    element = (
        *substituted(reducer.element[:count], {Term("x", value=degrees.number): scaled}),
        *reducer.element[count:],
    )
    reducer = replace(reducer, element=element, combined=substituted(reducer.combined, moved))
    return reducer.with_part("float64", Term.constant(1 / _STEP), scale, larger)


def _carries_scales(reducer: TracedReducer) -> Sequence[InputDegrees]:
    found = reducer.homogeneity
    return found.inputs if isinstance(found, JointHomogeneity) and reducer.state_dtypes[0] == "float64" else ()


def _unscaled(value: Scalar, reducer: TracedReducer, powers: Sequence[int]) -> Scalar:
    """The value, times these powers of the scales that `with_full_range` adds to the reducer's state."""
    scales = [*map(traced, leaves("total", len(powers), len(reducer.element)))]
    if list(powers) == [1, 1]:  # opposite scales cancel, where either alone might take the value out of range
        return where(scales[0] == scales[1], _times(value, scales[0], 2), value * (scales[0] * scales[1]))
    for scale, power in zip(scales, powers, strict=True):
        value = _times(value, scale, power)
    return value


def plain_totals(reducer: TracedReducer) -> list[Scalar]:
    """The reducer's own totals, in terms of those of its full-range form."""
    totals, inputs = [*map(traced, leaves("total", len(reducer.element)))], _carries_scales(reducer)
    return [_unscaled(total, reducer, [each.parts[part] for each in inputs]) for part, total in enumerate(totals)]


def _is_suspect(reducer: TracedReducer, rescaling: Rescaling) -> Term:
    """Whether the plain totals are ones whose result this rescaling might replace."""
    if rescaling.below is not None:
        return term("lt", term("abs", reducer.results[0]), Term.constant(rescaling.below))
    parts = zip(leaves("total", len(reducer.element)), reducer.element, strict=True)
    # A count or a total weight may mention the input too, but only to ask whether it is NaN.
    sums = [traced(total) for total, element in parts if _grows_with_input(element)]
    return terms_of(negate(functools.reduce(both, (abs(total) < math.inf for total in sums))))[0]


def _grows_with_input(node: Term) -> bool:
    return node.op == "x" or any(map(_grows_with_input, node.args[node.op == "where" :]))


def with_marked_repairs(reducer: TracedReducer) -> TracedReducer:
    """`with_full_range`, where "repaired" terms keep the plain arithmetic for the rules that try it first."""
    if not reducer.moments:
        return with_full_range(reducer, marks=True)

    def marked(plain: Sequence[Term], full: Sequence[Term]) -> tuple[Term, ...]:
        pairs = zip(plain, full, strict=False)
        return (*(term("repaired", *pair, Term.constant(1)) for pair in pairs), *full[len(plain) :])

    full = with_full_range(reducer)
    element = marked(reducer.element, full.element) if _carries_scales(reducer) else full.element
    return replace(full, element=element, results=marked(reducer.results, full.results))


def with_full_range(reducer: TracedReducer, marks: bool = False) -> TracedReducer:
    """The same statistic, with a state that cannot overflow unless the result does."""
    if reducer.moments:
        reducer = replace(reducer, moments=reducer.moments._replace(is_repaired=False))
    if reducer.homogeneity is None:
        return reducer
    joined = replace(reducer, homogeneity=None)
    if isinstance(reducer.homogeneity, JointHomogeneity):
        if not (inputs := _carries_scales(reducer)):
            return _in_float64(joined)
        for degrees in inputs:
            joined = _with_carried_scale(joined, degrees, reducer.element[reducer.homogeneity.presence])
        result = _unscaled(traced(joined.results[0]), reducer, [degrees.result for degrees in inputs])
        return replace(joined, results=(*terms_of(result), *joined.results[1:]))
    if reducer.homogeneity.state > 1 and reducer.state_dtypes[0] == "float32":
        return _in_float64(joined)  # which takes fewer registers than three float32 states
    for rescaling in rescalings(reducer):
        scaled, first = rescaling.applied(reducer), len(joined.element)
        moved = {Term(s, value=n): Term(s, value=first + n) for s in SIDES for n in range(len(scaled.element))}
        *combined, result = substituted((*scaled.combined, scaled.results[0]), moved)
        for part in zip(scaled.state_dtypes, scaled.identity, scaled.element, combined, strict=True):
            joined = joined.with_part(*part)
        joined = replace(joined, scaled=(*joined.scaled, *(first + part for part in scaled.scaled)))
        better = rescaling.better_of(joined.results[0], result)
        better = term("repaired", joined.results[0], better, _is_suspect(reducer, rescaling)) if marks else better
        joined = replace(joined, results=(better, *joined.results[1:]))
    return joined
