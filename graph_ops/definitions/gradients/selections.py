"""Tracks which tap each part of a selection came from, so that its gradient can be routed there."""

from __future__ import annotations

from graph_ops.definitions.dtypes import limits
from graph_ops.definitions.gradients.structure import PartGroup
from graph_ops.definitions.reducers.traced import SIDES, TracedReducer
from graph_ops.definitions.terms import Term, term


def nowhere(dtype: str) -> Term:
    """The position of a value that came from no tap. It loses every tie."""
    return Term.constant(limits(dtype)[1], dtype)


def outranks(value: Term, position: Term, other: Term, other_position: Term, is_maximum: bool) -> Term:
    """Whether a value is more extreme than the other. Of equal ones the first is, so no two taps ever tie."""
    is_beyond = term("lt", other, value) if is_maximum else term("lt", value, other)
    is_first = term("logical_and", term("eq", value, other), term("lt", position, other_position))
    return term("logical_or", is_beyond, is_first)


def with_positions(reducer: TracedReducer, group: PartGroup, dtype: str) -> tuple[TracedReducer, list[Term]]:
    """Adds a position to the state for each part of the group. Also returns each one's index, or -1."""
    first, none = len(reducer.element), nowhere(dtype)
    found = {
        Term(side, value=part): Term(side, value=first + n) for side in SIDES for n, part in enumerate(group.parts)
    }

    def position_of(node: Term) -> Term:
        if node not in found and node.op == "where":
            found[node] = term("where", node.args[0], *map(position_of, node.args[1:]))
        elif node not in found and node.op in ("max", "min"):
            # In a fixed order, so that a maximum and a minimum of the same pair share their comparison.
            a, b = sorted(node.args, key=repr)
            takes_b = outranks(b, position_of(b), a, position_of(a), group.is_maximum)
            choices = (b, a) if (node.op == "max") == group.is_maximum else (a, b)
            found[node] = term("where", takes_b, *map(position_of, choices))
        return found.get(node, none)

    wider = reducer
    for part in group.parts:
        element, identity = reducer.element[part], reducer.identity[part]
        entering = none if element.op == "constant" else Term("position")
        if element.op == "where":  # it may be a missing tap
            entering = term("where", term("eq", element, identity), none, entering)
        wider = wider.with_part(dtype, Term.constant(limits(dtype)[1]), entering, position_of(reducer.combined[part]))
    totals = (found[Term("total", value=part)] for part in group.parts)
    return wider, [term("where", term("eq", total, none), Term.constant(-1), total) for total in totals]
