"""Rewrites of terms that save work and change no bit of any result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graph_ops.definitions.terms import ONE, Term, substituted, subterms, term


def _gap_in(exponent: Term) -> Term | None:
    """The `a - max(a, b)` of which the exponent is a multiple."""
    if exponent.op == "sub" and exponent.args[1].op == "max" and exponent.args[0] in exponent.args[1].args:
        return exponent
    factors = exponent.args if exponent.op in ("mul", "neg") else exponent.args[:1] if exponent.op == "div" else ()
    return next(filter(None, map(_gap_in, factors)), None)


def with_shared_exponentials(roots: Sequence[Term]) -> tuple[Term, ...]:
    """One of `exp(a - max(a, b))` and `exp(b - max(a, b))` is of 0 or NaN, so only the other is computed."""
    cheaper = {}
    for node in subterms(roots):
        if node.op == "exp" and (gap := _gap_in(node.args[0])):
            value, peak = gap.args
            low, high = (
                substituted(node.args, {gap: replace(gap, args=(side, peak))})[0]
                for side in (replace(peak, op="min"), peak)
            )
            cheaper[node] = term("where", term("lt", value, peak), replace(node, args=(low,)), high + ONE)
    return substituted(roots, cheaper)
