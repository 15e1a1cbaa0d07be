"""Says, for a person, what the analysis found in each stage and which rule took it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import fields

from hidet.ir import expr

from ..analysis.reduction import Feature
from ..analysis.windows import has_reductions, reductions_of
from ..ir.expressions import Expr, called, children, index_var, substitute
from ..ir.integers import Int
from ..ir.selection import Selection
from .rules import Decision

_DEEPEST = 5  # expressions share their parts, so one printed whole can be exponentially long
_SIGNS = {
    "Add": "+", "Sub": "-", "Multiply": "*", "Div": "/", "Mod": "%", "LessThan": "<", "LessEqual": "<=", "Equal": "==",
    "NotEqual": "!=", "LogicalAnd": "and", "LogicalOr": "or",
}  # fmt: skip


def _text(node: Int, depth: int = 0) -> str:
    if isinstance(node, int | expr.Constant | expr.Var):
        return str(
            node if isinstance(node, int) else node.value if isinstance(node, expr.Constant) else node.name or node.hint
        )
    if isinstance(node, expr.Cast):
        return _text(node.expr, depth)
    if called(node) == "repaired":
        return _text(node.args[1], depth)
    if depth == _DEEPEST:
        return "..."
    kind, parts = type(node).__name__, [_text(child, depth + 1) for child in children(node)]
    if isinstance(node, expr.TensorElement):
        return f"{node.base.name}[...]"
    return f"({f' {_SIGNS[kind]} '.join(parts)})" if kind in _SIGNS else f"{called(node) or kind}({', '.join(parts)})"


def _numbered(name: str, variables: Sequence[Expr]) -> dict[Expr, Expr]:
    return {old: index_var(f"{name}[{number}]" if len(variables) > 1 else name) for number, old in enumerate(variables)}


def _lines(decision: Decision) -> Iterator[str]:
    for reduction in reductions_of(decision.stage, *Feature) if has_reductions(decision.stage, *Feature) else ():
        for number, axis in enumerate(reduction.axes):
            values = ", ".join(f"{field.name}={_text(getattr(axis, field.name))}" for field in fields(axis))
            yield f"window, axis {number}: {type(axis).__name__}({values})"
        if stencil := reduction.stencil:
            if stencil.footprint is not None:
                yield f"  footprint: {stencil.footprint.sum()} of {stencil.footprint.size} taps"
            yield from (f"  weights, along axes {stencil.axes_of(weighing)}" for weighing in stencil.weighings)
        monoid = reduction.monoid
        named = _numbered("x", list(reduction.sources)) | _numbered("later", monoid.right)
        formulas = {
            "identity": monoid.identity,
            "map": substitute(reduction.element, named),
            "combine": substitute(monoid.combined, named | _numbered("earlier", monoid.left)),
            "finish": substitute(reduction.results, _numbered("total", monoid.left)),
        }
        if isinstance(monoid, Selection):
            formulas["ranks"] = substitute(monoid.ranks, _numbered("total", monoid.left[:1]))
            del formulas["combine"]
        for role, parts in formulas.items() if decision.depth == 0 else ():
            yield f"  {role}: {textwrap.shorten(', '.join(map(_text, parts)), 300)}"
    yield from (f"declined: {rule}, because {reason}" for rule, reason in decision.declined.items())
    yield f"rule: {decision.rule}"


def explanation(decisions: Sequence[Decision]) -> str:
    """When a rule splits a stage, the new stages follow it, indented."""
    return "\n".join("    " * decision.depth + line for decision in decisions for line in _lines(decision))
