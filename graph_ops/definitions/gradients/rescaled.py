"""The gradient of sums that are rescaled to a running extreme, as in a softmax that cannot overflow.

Call a tap's value of the extreme its *level*, and a window's its *peak*. A window's sums are then the plain sums of
`A(level, peak) @ tap's sums`, for a matrix A such as `exp(level - peak)`. Rescaling in two steps is the same as in one,
so an element can gather the gradients of all its windows at the peak that is nearest to it. That gathering is itself a
monoid over the transposed windows, and so runs on the same rules as a plain sum.

The peak moves with the tap that set it. Unless the result is blind to that, as a softmax is, that tap's extra gradient
is gathered beside the others, with its position.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, limits
from graph_ops.definitions.gradients.selections import outranks
from graph_ops.definitions.gradients.structure import LEVEL, PEAK, PartGroup
from graph_ops.definitions.gradients.tangents import one, tangents, total_of
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.terms import ZERO, Term, leaves, substituted, subterms, term
from graph_ops.definitions.terms.evaluation import evaluated

_ANALYTIC = ("add", "sub", "mul", "div", "neg", "exp", "log", "log1p", "sqrt", "pow", "cast", "where")
_MOST_BRANCHES = 3


def _product(matrix: Sequence[Sequence[Term]], vector: Sequence[Term], level: Term, peak: Term) -> tuple[Term, ...]:
    rows = (total_of(a * b for a, b in zip(row, vector, strict=True) if a != ZERO) or ZERO for row in matrix)
    return substituted([*rows], {LEVEL: level, PEAK: peak})


def with_peak_position(reducer: TracedReducer, group: PartGroup, dtype: str) -> tuple[TracedReducer, Term]:
    """Adds the position of the tap that set the peak to the state, and also returns its total."""
    (a, b), (at_a, at_b, total) = (Term(side, value=group.parts[0]) for side in ("earlier", "later")), reducer.next_part
    combined = term("where", outranks(b, at_b, a, at_a, group.is_maximum), at_b, at_a)
    return reducer.with_part(dtype, Term.constant(limits(dtype)[1]), Term("position"), combined), total


def tangents_by_the_peak(group: PartGroup, dtype: str) -> dict[Term, Term]:
    """How each part of a window's total changes when only its peak moves."""
    peak, *sums = (Term("total", value=part) for part in group.parts)
    slopes = [[slope or ZERO for slope in tangents(row, {PEAK: one(dtype)})] for row in group.factors]
    return {peak: one(dtype), **dict(zip(sums, _product(slopes, sums, peak, peak), strict=True))}


@np.errstate(all="ignore")
def is_blind_to_the_peak(reducer: TracedReducer, group: PartGroup) -> bool:
    """An analytic function that is zero at random points is zero everywhere, so each branch is sampled by itself."""
    slopes = [slope or ZERO for slope in tangents(reducer.results, tangents_by_the_peak(group, "float64"))]
    conditions = list(dict.fromkeys(node.args[0] for node in subterms(slopes) if node.op == "where"))
    if len(conditions) > _MOST_BRANCHES:
        return False
    random, count = np.random.default_rng(0), len(reducer.element) + len(reducer.parameter_dtypes)
    for taken in itertools.product(map(Term.constant, (0, 1)), repeat=len(conditions)):
        branch = substituted(slopes, dict(zip(conditions, taken, strict=True)))
        if not all(node.op in _ANALYTIC and node.dtype in ("", *FLOATS) for node in subterms(branch) if node.args):
            return False
        for total, parameter, taps in random.uniform(0.5, 2, (3, 3, count)).tolist():
            if not np.allclose(evaluated(branch, total=total, parameter=parameter, count=taps), 0, 0, 1e-13):
                return False
    return True


def _farthest(group: PartGroup) -> Term:
    return Term.constant(math.inf if group.is_maximum else -math.inf)


def with_gathering(
    reducer: TracedReducer, group: PartGroup, element: Sequence[Term], dtypes: Sequence[str]
) -> tuple[TracedReducer, tuple[Term, ...]]:
    """Adds the gathering to a reducer over the transposed windows, and also returns its totals.

    The `element` is a window's peak and the gradient of each of its sums, and then perhaps that peak's position and
    gradient.
    """
    first, count, none = len(reducer.element), len(group.parts), _farthest(group)
    earlier, later, totals = (leaves(side, len(element), first) for side in ("earlier", "later", "total"))
    is_later_farther = term("lt", *(earlier[0], later[0])[:: 1 if group.is_maximum else -1])
    if element[count:]:
        is_later_farther = outranks(later[0], later[count], earlier[0], earlier[count], group.is_maximum)
    near, far = (
        [term("where", is_later_farther, *pair) for pair in zip(*sides, strict=True)]
        for sides in ((earlier, later), (later, earlier))
    )
    brought = _product([*zip(*group.factors, strict=True)], far[1:count], near[0], far[0])
    pairs = zip(near[1:count], brought, strict=True)
    combined = [near[0], *(near + term("where", term("eq", far[0], none), ZERO, other) for near, other in pairs)]
    if element[count:]:
        combined += [near[count], near[-1] + term("where", term("eq", near[count], far[count]), far[-1], ZERO)]
    identity = none, *[Term.constant(0)] * (len(element) - 1)
    for part in zip(dtypes, identity, element, combined, strict=True):
        reducer = reducer.with_part(*part)
    return reducer, totals


def element_gradient(reducer: TracedReducer, group: PartGroup, totals: Sequence[Term], seeds: dict[Term, Term]) -> Term:
    """One input's gradient through the group, from the `totals` that its element has gathered."""
    (level, *sums), (peak, *shares) = (reducer.element[part] for part in group.parts), totals[: len(group.parts)]
    values = list(_product(group.factors, sums, level, peak))
    if winner := totals[len(group.parts) :]:
        values.append(level)
        shares.append(term("where", term("eq", winner[0], Term("position")), winner[1], ZERO))
    pairs = zip(shares, tangents(values, seeds), strict=True)
    gradient = total_of(slope and share * slope for share, slope in pairs) or ZERO
    # A missing tap, or one in no window, would compute with two infinities.
    is_missing, is_alone = term("eq", level, reducer.identity[group.parts[0]]), term("eq", peak, _farthest(group))
    return term("where", term("logical_or", is_missing, is_alone), ZERO, gradient)
