"""Exponential weights as a monoid. A state also holds how much weight is lost across its rows."""

from __future__ import annotations

from dataclasses import replace

from graph_ops.definitions.gradients.tangents import degree_in
from graph_ops.definitions.reducers.traced import WEIGHT, TracedReducer
from graph_ops.definitions.terms import Term, substituted, subterms, term
from graph_ops.definitions.terms.operators import OPERATORS
from graph_ops.definitions.terms.scalars import maximum, where
from graph_ops.definitions.terms.tracing import terms_of, traced

_ONE = Term.constant(1.0, "float64")
_SMALLEST_WEIGHT = 5e-324  # a weight never reaches 0, which would turn an infinity into NaN


def weight_powers(element: tuple[Term, ...]) -> list[int]:
    """The power of the weight in each part. A weight is positive, so a test of it does not depend on its size."""
    tests = [node for node in subterms(element) if node.op in OPERATORS and OPERATORS[node.op].kind == "comparison"]
    settled = substituted(element, dict(zip(tests, substituted(tests, {WEIGHT: _ONE}), strict=True)))
    powers = [degree_in(part, WEIGHT) for part in settled]
    assert None not in powers
    return [power or 0 for power in powers]


def with_decay(reducer: TracedReducer, is_reversed: bool) -> TracedReducer:
    """Gives a value to the reducer's `WEIGHT`. The leaf "decay" is the factor between a row and its older neighbour.

    A mean does not change when all its weights do. So where taps may be missing, its state is kept relative to the
    newest tap that is present, and no gap is long enough to make it underflow. A second factor is the decay since then.
    """
    powers, element = weight_powers(reducer.element), substituted(reducer.element, {WEIGHT: _ONE})
    older, newer = ("later", "earlier") if is_reversed else ("earlier", "later")
    count, factor = len(element), traced(Term("decay"))
    old_head, old_tail, new_head, new_tail = (
        traced(Term(side, value=count + n)) for side in (older, newer) for n in (0, 1)
    )
    scale, parts = new_head, [(factor, old_head * new_head)]
    if (weight := reducer.total_weight) is not None:
        is_present, has_any = traced(element[weight]) != 0, traced(Term(newer, value=weight)) != 0
        scale = where(has_any, old_tail * new_head, 1)
        parts = [
            (where(is_present, factor, 1), old_head * scale),
            (where(is_present, 1, factor), where(has_any, new_tail, old_tail * new_tail)),
        ]
    (scale,), scaled = terms_of(maximum(scale, _SMALLEST_WEIGHT)), {}
    for part, power in enumerate(powers):
        value = leaf = Term(older, value=part)
        for _ in range(power):
            value = term("mul", value, scale)
        scaled[leaf] = value
    combined = substituted(reducer.combined, scaled)
    reducer = replace(reducer, element=element, combined=combined, commutative=False, scaled=(), moments=None)
    for formulas in parts:
        reducer = reducer.with_part("float64", _ONE, *terms_of(formulas))
    return reducer
