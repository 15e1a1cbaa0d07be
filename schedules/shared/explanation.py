"""Says, for a person, what the analysis found in each stage and which rule took it."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import fields

from hidet.ir import expr

from ..analysis.reduction import Feature
from ..analysis.windows import has_reductions, reductions_of
from ..grouping.partition import Section
from ..ir.expressions import Expr, called, children, index_var, substitute
from ..ir.integers import Int
from ..ir.selection import Selection
from ..nodes import folds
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


def _section_lines(section: Section) -> Iterator[str]:
    if tiling := section.tiling:
        steps = ", ".join(member.title for member in tiling.group.members if not member.is_copy)
        yield f"group: {steps}"
        yield f"  tiles of {tiling.label}, which hold {tiling.bytes >> 10} KiB and do {tiling.repeats:.2f}x the work"
        yield f"  modelled cost {tiling.cost():.0f}, and {tiling.cost_apart():.0f} with every step apart"
    else:
        names = [fold.name for fold in folds(section.stages[0].values)]
        yield f"alone: {', '.join(names) or 'elementwise'}"
    if section.ending:
        yield f"  it stores whole arrays, and does not take in the next step, because {section.ending}"


def grouping(decisions: Sequence[Decision | Section]) -> list[str]:
    """Only what was grouped, and why."""
    return [line for each in decisions if isinstance(each, Section) for line in _section_lines(each)]


def explanation(decisions: Sequence[Decision | Section]) -> str:
    """A group's members follow it, indented. So do the new stages when a rule splits one."""
    lines = (
        _section_lines(each) if isinstance(each, Section) else ("    " * each.depth + line for line in _lines(each))
        for each in decisions
    )
    return "\n".join(itertools.chain.from_iterable(lines))
