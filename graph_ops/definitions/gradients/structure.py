"""Splits a reducer's state into groups of parts that `combine` keeps apart, and finds what kind each group is.

The kind decides how the group's gradient is computed; see the table in `backward.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.gradients.tangents import degree_in, one, tangents
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.terms import ZERO, Term, mentions, number_of, substituted, subterms, term
from graph_ops.definitions.terms.evaluation import evaluated

PEAK, LEVEL = Term("peak"), Term("level")  # a rescaling brings sums from a level to a peak at or beyond it
_COMPARISONS = {"lt": (-1,), "le": (-1, 0), "eq": (0,), "ne": (-1, 1)}
_SAMPLED_LEVELS = ((1.5, 1.5), (2.25, 0.5), (0.75, 1.25), (3.0, 2.0))


@dataclass(frozen=True)
class PartGroup:
    """| Kind | Its parts |
    |---|---|
    | "sum" | One that is added |
    | "selection" | Each is the value that some tap had, as in an extreme or the k largest |
    | "rescaled" | A running extreme, which comes first, and sums that are rescaled whenever it moves |
    """

    kind: Literal["sum", "selection", "rescaled", "other"]
    parts: tuple[int, ...]
    is_maximum: bool = True
    origins: tuple[int | None, ...] = ()  # of a selection: for each part, the part of an element that it can hold
    factors: tuple[tuple[Term, ...], ...] = ()  # of a rescaling: the matrix that multiplies the sums


def _bare(node: Term) -> Term:
    return _bare(node.args[0]) if node.op == "cast" else node


def _number(node: Term) -> float | None:
    return number_of(_bare(node)) if _bare(node).op == "constant" else None


def _order(a: Term, b: Term, ahead: tuple[Term, Term] | None) -> int | None:
    """The sign of `a - b`, if it is known. The first of `ahead` is the larger, and all values are finite."""
    (a, x), (b, y) = ((_bare(operand), _number(operand)) for operand in (a, b))
    if a == b:
        return 0
    if x is not None and y is not None:
        return (x > y) - (x < y)
    if x is not None:
        return None if (reverse := _order(b, a, ahead)) is None else -reverse
    if y is not None and math.isinf(y):
        return -1 if y > 0 else 1
    if y == 0 and a.op in ("sub", "neg"):
        return _order(a.args[0], a.args[1], ahead) if a.op == "sub" else _order(b, a.args[0], ahead)
    return 1 if (a, b) == ahead else -1 if (b, a) == ahead else None


def _decided(node: Term, ahead: tuple[Term, Term] | None) -> Term:
    args = node.args
    if node.op == "where" and (condition := _number(args[0])) is not None:
        return args[1] if condition else args[2]
    if node.op in ("max", "min", *_COMPARISONS) and (order := _order(args[0], args[1], ahead)) is not None:
        if node.op in _COMPARISONS:
            return Term.constant(int(order in _COMPARISONS[node.op]))
        return args[(order < 0) if node.op == "max" else (order > 0)]
    if node.op == "abs" and (order := _order(args[0], ZERO, ahead)):
        return args[0] if order > 0 else -args[0]
    if node.op.startswith("logical_") and None not in (given := [*map(_number, args)]):
        return Term.constant(int({"logical_and": all(given), "logical_or": any(given)}.get(node.op, not given[0])))
    return node


def _specialised(
    roots: Sequence[Term], known: Mapping[Term, Term], ahead: tuple[Term, Term] | None = None
) -> list[Term]:
    """Substitutes the `known` leaves, and takes every branch that `_order` can decide."""
    done: dict[Term, Term] = {}
    for node in subterms(roots):
        done[node] = known.get(node) or _decided(replace(node, args=tuple(done[arg] for arg in node.args)), ahead)
    return [done[root] for root in roots]


def _sides(part: int) -> tuple[Term, Term]:
    return Term("earlier", value=part), Term("later", value=part)


def _when_present(element: Term, identity: Term) -> Term:
    """Drops the test that replaces a missing tap with the identity."""
    inner = _bare(element)
    return inner.args[2] if inner.op == "where" and _number(inner.args[1]) == number_of(identity) else element


def _combining_real_taps(reducer: TracedReducer) -> list[Term]:
    """`combine` for two states that hold taps. A part that is the same in every tap, such as a flag, is then known."""
    known: dict[Term, Term] = {}
    for part in reversed(range(len(reducer.element))):  # a later part may guard the earlier ones
        value, (combined,) = (
            _when_present(reducer.element[part], reducer.identity[part]),
            _specialised([reducer.combined[part]], known),
        )
        if not mentions([value], "x"):
            sides = dict.fromkeys(_sides(part), value)
            known |= sides if _bare(_specialised([combined], sides)[0]) == _bare(value) else {}
    return _specialised(reducer.combined, known)


def _parts_in(root: Term) -> set[int]:
    return {int(node.value) for node in subterms([root]) if node.op in ("earlier", "later")}


def _candidates(node: Term) -> set[int] | None:
    """The parts whose value the term may have, or None if it computes a new one."""
    if node.op in ("earlier", "later") or _number(node) is not None:
        return _parts_in(node)
    if node.op not in ("max", "min", "where"):
        return None
    first, second = map(_candidates_of, node.args[-2:])
    return None if first is None or second is None else first | second


_candidates_of = functools.lru_cache(1024)(_candidates)


def _as_selection(reducer: TracedReducer, parts: Sequence[int]) -> PartGroup | None:
    """A tap's position says where a value came from only if each part can hold just one term of the element."""
    feeds = {part: _candidates_of(reducer.combined[part]) for part in parts}
    if None in feeds.values():
        return None
    origins = []
    for part in parts:
        reached = {part}
        for _ in parts:
            reached = reached.union(*(feeds.get(reached_part) or () for reached_part in reached))
        elements = {
            reached_part: _when_present(reducer.element[reached_part], reducer.identity[reached_part])
            for reached_part in sorted(reached)
        }
        varying = [reached_part for reached_part, element in elements.items() if _number(element) is None]
        if len({elements[varying_part] for varying_part in varying}) > 1 or not reached <= set(parts):
            return None
        origins.append(varying[0] if varying else None)
    return PartGroup("selection", tuple(parts), number_of(reducer.identity[parts[0]]) <= 0, tuple(origins))


@np.errstate(all="ignore")
def _follows_the_factors(reducer: TracedReducer, combined: Sequence[Term], group: PartGroup) -> bool:
    """Whether `combine` is the sum of both sides rescaled, in either order and for equal levels, on samples."""
    (level, *sums), random = group.parts, np.random.default_rng(0)
    given = {"parameter": random.uniform(0.5, 2, len(reducer.parameter_dtypes)).tolist()}
    for levels in _SAMPLED_LEVELS:
        states, peak = random.uniform(0.5, 2, (2, len(combined))), max(levels) if group.is_maximum else min(levels)
        states[:, level] = levels
        found = evaluated(tuple(combined[part] for part in sums), earlier=[*states[0]], later=[*states[1]], **given)
        rescaled = (
            np.array([evaluated(row, peak=[peak], level=[state[level]], **given) for row in group.factors])
            @ state[sums]
            for state in states
        )
        if not np.allclose(found, sum(rescaled), 1e-9, 0):
            return False
    return True


def _as_rescaled(
    reducer: TracedReducer, combined: Sequence[Term], parts: Sequence[int], level: int
) -> PartGroup | None:
    (earlier, later), sums = _sides(level), [part for part in parts if part != level]
    winners = [_specialised([combined[level]], {}, ahead)[0] for ahead in ((earlier, later), (later, earlier))]
    if set(winners) != {earlier, later} or not sums or any(reducer.state_dtypes[part] not in FLOATS for part in parts):
        return None
    is_maximum, ends = winners[0] == earlier, {earlier: PEAK, later: LEVEL}
    moved = _specialised([combined[part] for part in sums], ends, (PEAK, LEVEL) if is_maximum else (LEVEL, PEAK))
    columns = [tangents(moved, {Term("later", value=part): one(reducer.state_dtypes[part])}) for part in sums]
    factors = tuple(tuple(factor or ZERO for factor in row) for row in zip(*columns, strict=True))
    anything = Term("sum")
    scaled = substituted(moved, {leaf: anything for part in sums for leaf in _sides(part)})
    is_linear = all(degree_in(term_of_part, anything) == 1 for term_of_part in scaled) and not any(
        map(_parts_in, sum(factors, ()))
    )
    # A branch on the two levels that is left undecided would be taken wrongly where they are equal.
    has_kink = any(
        node.op in ("abs", "sqrt", "max", "min", *_COMPARISONS)
        and {PEAK, LEVEL} <= set(subterms([node]))
        and not any(map(_number, node.args))
        for node in subterms(moved)
    )
    group = PartGroup("rescaled", (level, *sums), is_maximum, factors=factors)
    return group if is_linear and not has_kink and _follows_the_factors(reducer, combined, group) else None


def groups_of(reducer: TracedReducer) -> list[PartGroup]:
    if reducer.ranks:
        return [PartGroup("selection", (part,), origins=(part,)) for part in range(1, len(reducer.element))]
    combined, groups = _combining_real_taps(reducer), list[PartGroup]()
    components: list[set[int]] = []
    for part, formula in enumerate(combined):
        linked = {part} | _parts_in(formula)
        components = [c for c in components if not c & linked] + [linked.union(*(c for c in components if c & linked))]
    for parts in sorted(map(sorted, components)):
        if (
            combined[parts[0]] in (term("add", *_sides(parts[0])), term("add", *_sides(parts[0])[::-1]))
            and not parts[1:]
        ):
            groups.append(PartGroup("sum", tuple(parts)))
            continue
        rescalings = (_as_rescaled(reducer, combined, parts, level) for level in parts)
        groups.append(_as_selection(reducer, parts) or next(filter(None, rescalings), PartGroup("other", tuple(parts))))
    return groups
