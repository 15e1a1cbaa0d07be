"""Keeps a float sum, mean, variance or deviation right when its state overflows or underflows but its value fits.

These statistics are homogeneous, so the same arithmetic on elements scaled by a power of two gives the result, scaled.

The CPU runs the plain arithmetic and watches the processor's overflow and underflow flags. Only if one is raised does
it run the scaled arithmetic, and it keeps every result that was not affected. A GPU has no such flags, so there one
kernel carries the plain and the scaled states side by side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graph_ops.definitions.arithmetic import Arithmetic, Homogeneity, TracedReducer
from graph_ops.definitions.specs import ChainSpec, PoolSpec, Problem, Spec
from graph_ops.definitions.terms import Term, parts_of, substituted

# Exponents of two: the scale after an overflow, the scale after an underflow, and the result below which squares may
# have underflowed. Scaled down, the square of the largest float can be summed. Scaled up, that of the least is normal.
_EXPONENTS = {"float32": (-80, 100, -50), "float64": (-600, 700, -450)}


@dataclass(frozen=True)
class _Rescaling:
    scale: float
    below: float | None  # it replaces results below this, or with None those that are not finite

    def applied(self, arithmetic: Arithmetic, homogeneity: Homogeneity) -> Arithmetic:
        x, result = Term("x"), arithmetic.results[0]
        for _ in range(homogeneity.result):  # one factor at a time, since their product may not fit
            result = Term("Mul", args=(result, Term.constant(1 / self.scale)))
        element = substituted(arithmetic.element, {x: Term("Mul", args=(x, Term.constant(self.scale)))})
        return replace(arithmetic, element=element, results=(result, *arithmetic.results[1:]))

    def merged(self, plain: Term, rescaled: Term) -> Term:
        def is_below(value: Term, limit: float) -> Term:
            return Term("Less", args=(Term("Abs", args=(value,)), Term.constant(limit)))

        if self.below is None:
            return Term("Where", args=(is_below(plain, math.inf), plain, rescaled))
        # A window of equal large values has the deviation 0, and overflows when it is scaled up.
        is_better = Term("And", args=(is_below(plain, self.below), is_below(rescaled, math.inf)))
        return Term("Where", args=(is_better, rescaled, plain))


def _rescalings(reducer: TracedReducer) -> list[_Rescaling]:
    down, up, small = (2.0**exponent for exponent in _EXPONENTS[reducer.arithmetic.state_dtypes[0]])
    return [_Rescaling(down, None)] + [_Rescaling(up, small)] * minds_underflow(reducer)


def minds_underflow(reducer: TracedReducer) -> bool:
    """Only a root, as in a deviation, can turn a state that underflowed into a result that would not."""
    return reducer.homogeneity is not None and reducer.homogeneity.result < reducer.homogeneity.state


def guarded_reducer(spec: Spec) -> TracedReducer | None:
    """The spec's reducer, if it is one that this module guards."""
    reducer = spec.branches[0].reducer if isinstance(spec, PoolSpec) else getattr(spec, "reducer", None)
    return reducer if isinstance(reducer, TracedReducer) and reducer.homogeneity else None


def _in_float64(arithmetic: Arithmetic) -> Arithmetic:
    wider: dict[Term, Term] = {}
    for term in parts_of((*arithmetic.element, *arithmetic.combined, *arithmetic.results)):
        dtype = "float64" if term.dtype == "float32" else term.dtype
        wider[term] = replace(term, dtype=dtype, args=tuple(wider[arg] for arg in term.args))
    methods = {name: tuple(map(wider.get, getattr(arithmetic, name))) for name in ("element", "combined", "results")}
    return replace(arithmetic, state_dtypes=("float64",) * len(arithmetic.state_dtypes), **methods)  # type: ignore[arg-type]


def with_full_range(reducer: TracedReducer) -> TracedReducer:
    """The same reducer, with arithmetic that needs no second pass."""
    joined, homogeneity = reducer.arithmetic, reducer.homogeneity
    if homogeneity is None:
        return reducer
    if homogeneity.state > 1 and joined.state_dtypes[0] == "float32":  # this takes fewer registers than more states
        return replace(reducer, arithmetic=_in_float64(joined), homogeneity=None)
    for rescaling in _rescalings(reducer):
        scaled, first = rescaling.applied(reducer.arithmetic, homogeneity), len(joined.element)
        moved = {
            Term(side, value=part): Term(side, value=first + part)
            for side in ("earlier", "later", "total")
            for part in range(len(scaled.element))
        }
        result = rescaling.merged(joined.results[0], *substituted(scaled.results[:1], moved))
        joined = replace(
            joined,
            state_dtypes=joined.state_dtypes + scaled.state_dtypes,
            identity=joined.identity + scaled.identity,
            element=joined.element + scaled.element,
            combined=joined.combined + substituted(scaled.combined, moved),
            results=(result, *joined.results[1:]),
        )
    return replace(reducer, arithmetic=joined, homogeneity=None)


def at_full_range(problem: Problem) -> Problem:
    spec, reducer = problem.spec, guarded_reducer(problem.spec)
    if reducer and isinstance(spec, PoolSpec):
        spec = replace(spec, branches=(replace(spec.branches[0], reducer=with_full_range(reducer)),))
    elif reducer and isinstance(spec, ChainSpec):
        spec = replace(spec, reducer=with_full_range(reducer))
    return replace(problem, spec=spec)


def repairs_of(problem: Problem) -> Iterator[Problem]:
    """What to run after the problem has raised a flag. A pool's repairs take its first result as one more input."""
    spec, reducer = problem.spec, guarded_reducer(problem.spec)
    if not isinstance(spec, PoolSpec):
        yield at_full_range(problem)
        return
    assert reducer and reducer.homogeneity and not spec.operands and not spec.parameters
    (branch,), dtype = spec.branches, problem.output_dtypes[0]
    for rescaling in _rescalings(reducer):
        scaled = replace(
            reducer, arithmetic=rescaling.applied(reducer.arithmetic, reducer.homogeneity), homogeneity=None
        )
        result = rescaling.merged(Term("operand"), branch.results[0]).cast(dtype)
        repair = replace(branch, reducer=scaled, results=(result, *branch.results[1:]))
        yield replace(
            problem,
            spec=replace(spec, branches=(repair,), operands=(dtype,)),
            input_shapes=(*problem.input_shapes, problem.output_shapes[0]),
            input_dtypes=(*problem.input_dtypes, dtype),
        )
