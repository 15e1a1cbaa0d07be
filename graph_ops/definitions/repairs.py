"""Chooses how a kernel whose float state may overflow gets its right results; see `reducers/full_range.py`.

The CPU runs the plain arithmetic and watches the processor's overflow and underflow flags. Only if one is raised does
it run the rescaled arithmetic, and it keeps every result that was not affected. A GPU has no such flags, so its kernel
holds both, and some rules run the rescaled arithmetic only where they see a reason.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from graph_ops.definitions.reducers.full_range import (
    Rescaling,
    narrows_its_moments,
    rescalings,
    with_full_range,
    with_marked_repairs,
)
from graph_ops.definitions.reducers.traced import Homogeneity, TracedReducer
from graph_ops.definitions.specs import ChainRuleSpec, PoolSpec, Problem, Spec, reducers_of, with_reducers
from graph_ops.definitions.terms import Term, term

_SMALLEST_SAFE_SPREAD = 2.0**-50
_ROUNDING = {"float32": 2.0**-18, "float64": 2.0**-48}  # two results this close are equally right


def _is_repairable(reducer: TracedReducer) -> bool:
    return bool(reducer.homogeneity or narrows_its_moments(reducer))


def repairable_reducers(spec: Spec) -> list[TracedReducer]:
    """Those of its reducers that can be run again with more range."""
    return [*filter(_is_repairable, reducers_of(spec))]


def _with_range(problem: Problem, widen: Callable[[TracedReducer], TracedReducer]) -> Problem:
    if not repairable_reducers(problem.spec):
        return problem
    return replace(
        problem, spec=with_reducers(problem.spec, lambda each: widen(each) if _is_repairable(each) else each)
    )


def at_full_range(problem: Problem) -> Problem:
    return _with_range(problem, with_full_range)


def with_repairs_marked(problem: Problem) -> Problem:
    """The problem at full range. A pool's kernel is also told which of its arithmetic is seldom needed."""
    if isinstance(problem.spec, ChainRuleSpec):
        return at_full_range(problem)
    return _with_range(problem, lambda each: with_marked_repairs(each) if each.homogeneity else with_full_range(each))


def _repairing(reducer: TracedReducer, new: Term) -> list[tuple[TracedReducer, Term]]:
    """Each reducer to run again, and the choice between its `new` result and the one that is there already."""
    old = Term("operand")
    if narrows_its_moments(reducer):
        overflowed, underflowed = Rescaling(1, None), Rescaling(1, _SMALLEST_SAFE_SPREAD)
        return [(with_full_range(reducer), underflowed.better_of(overflowed.better_of(old, new), new))]
    if isinstance(reducer.homogeneity, Homogeneity):
        return [(rescaling.applied(reducer), rescaling.better_of(old, new)) for rescaling in rescalings(reducer)]
    was_right = term("lt", term("abs", old - new), term("abs", new) * Term.constant(_ROUNDING[reducer.state_dtypes[0]]))
    return [(with_full_range(reducer), term("where", was_right, old, new))]


def repairs_of(problem: Problem) -> Iterator[Problem]:
    """What to run after the problem has raised a flag. A pool's repairs read its first result, and replace it."""
    spec = problem.spec
    if not isinstance(spec, PoolSpec):
        yield at_full_range(problem)
        return
    assert not spec.operands
    branch, dtype, sources = spec.branch, problem.output_dtypes[0], len(spec.sources)
    for reducer, result in _repairing(branch.reducer, branch.results[0]):
        repair = replace(branch, reducer=reducer, results=(result.cast(dtype),))
        yield replace(
            problem,
            spec=replace(spec, branch=repair, operands=(dtype,)),
            input_shapes=(*problem.input_shapes[:sources], problem.output_shapes[0], *problem.input_shapes[sources:]),
            input_dtypes=(*problem.input_dtypes[:sources], dtype, *problem.input_dtypes[sources:]),
            output_shapes=problem.output_shapes[:1],
            output_dtypes=(dtype,),
        )
