"""Forward-mode differentiation of terms and of reducers. A tangent of None is known to be zero."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from graph_ops._schedules.derivatives import RULES
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.reducers.full_range import with_full_range
from graph_ops.definitions.reducers.indices import with_position
from graph_ops.definitions.reducers.traced import SIDES, TracedReducer
from graph_ops.definitions.terms import ZERO, Term, leaves, number_of, substituted, subterms, term
from graph_ops.definitions.terms.operators import OPERATORS
from graph_ops.errors import ArgumentError

# The other operators only pass a tangent on or drop it.
_SCALING = ("mul", "div", "rem", *(name for name, row in OPERATORS.items() if row.kind == "float"))


def one(dtype: str) -> Term:
    return Term.constant(1.0, dtype)


def total_of(terms: Iterable[Term | None]) -> Term | None:
    given = [each for each in terms if each]
    return functools.reduce(Term.__add__, given) if given else None


def zero_where_zero(factors: Sequence[Term], product: Term) -> Term:
    """Makes `0 * inf` zero. That product arises where an identity such as -inf takes part in `combine`."""
    is_zero = functools.reduce(functools.partial(term, "logical_or"), (term("eq", each, ZERO) for each in factors))
    return term("where", is_zero, ZERO, product)


def _build(name: str, *arguments: Term | float) -> Term:
    if name == "sub" and isinstance(a := arguments[0], Term) and a.op == "constant" and arguments[1] == 1.0:
        return Term.constant(number_of(a) - 1.0, a.dtype)  # a constant exponent lowers to products
    terms = [Term.constant(each) if isinstance(each, float) else each for each in arguments]
    return terms[0] * terms[1] if name == "mul" else term(name, *terms)


def tangents(roots: Sequence[Term], seeds: Mapping[Term, Term | None], guards_zeros: bool = False) -> list[Term | None]:
    """The tangent of each root, given the `seeds` as the tangents of leaves."""
    found, nodes = dict(seeds), subterms(roots)
    maxima = {node.args for node in nodes if node.op == "max"}
    for node in (node for node in nodes if node not in found):
        # The maximum and the minimum of one pair must take different arguments in a tie, or one of them is lost.
        args = node.args[::-1] if node.op == "min" and node.args in maxima else node.args
        is_differentiable = node.op in RULES and node.dtype in ("", *FLOATS)
        shares = []
        for rule, arg in zip(RULES[node.op] if is_differentiable else (), args, strict=False):
            if rule and (tangent := found[arg]):
                shares.append(rule(_build, tangent, node, *args))
                if guards_zeros and node.op in _SCALING:
                    shares[-1] = zero_where_zero([tangent, rule(_build, one("float32"), node, *args)], shares[-1])
        found[node] = total_of(shares)
    return [found[root] for root in roots]


def cotangents(seeds: Mapping[Term, Term], wanted: Sequence[Term]) -> list[Term | None]:
    """Reverse mode: the gradient of each wanted leaf, given the `seeds` as the gradients of some terms."""
    found: dict[Term, Term | None] = dict(seeds)
    for node in reversed(subterms(seeds)):
        if (gradient := found.get(node)) and node.op in RULES and node.dtype in ("", *FLOATS):
            for rule, arg in zip(RULES[node.op], node.args, strict=False):
                found[arg] = total_of([found.get(arg), rule and rule(_build, gradient, node, *node.args)])
    return [found.get(leaf) for leaf in wanted]


def degree_in(root: Term, leaf: Term) -> int | None:
    """The n for which scaling the leaf by s scales the term by `s ** n`, if its form shows that there is one."""
    degrees: dict[Term, int | None] = {}
    for node in subterms([root]):
        of_arguments = [degrees[arg] for arg in node.args]
        if not any(n != 0 for n in of_arguments):
            degrees[node] = int(node == leaf)
        elif None in of_arguments:
            degrees[node] = None
        elif node.op in ("mul", "div", "truediv"):
            degrees[node] = (of_arguments[0] or 0) + (of_arguments[1] or 0) * (1 if node.op == "mul" else -1)
        elif (
            node.op in ("add", "sub", "neg")
            or (node.op == "cast" and node.dtype in FLOATS)
            or (node.op == "where" and not of_arguments[0])
        ):
            terms = {degrees[arg] for arg in node.args[node.op == "where" :] if not _is_zero(arg)}
            degrees[node] = terms.pop() if len(terms) == 1 else None
        else:
            degrees[node] = None
    return degrees[root]


def _is_zero(node: Term) -> bool:
    return _is_zero(node.args[0]) if node.op == "cast" else node.op == "constant" and number_of(node) == 0


def with_state_tangents(
    reducer: TracedReducer, seeds: Mapping[Term, Term], guards_zeros: bool
) -> tuple[TracedReducer, list[Term]]:
    """Adds the state's tangent to the state, and also returns the values'. `seeds` are for inputs and parameters."""
    count, entering = len(reducer.element), tangents(reducer.element, seeds)
    moving = [part for part, tangent in enumerate(entering) if tangent]

    def state_seeds() -> dict[Term, Term]:
        return {Term(side, value=part): Term(side, value=count + n) for side in SIDES for n, part in enumerate(moving)}

    for _ in range(count):  # `combine` may pass a tangent from one part to another
        joined = tangents(reducer.combined, state_seeds(), guards_zeros)
        moving = sorted({*moving, *(part for part, tangent in enumerate(joined) if tangent)})
    joined, wider = tangents(reducer.combined, state_seeds(), guards_zeros), reducer
    for part in moving:
        wider = wider.with_part(reducer.state_dtypes[part], ZERO, entering[part] or ZERO, joined[part] or ZERO)
    values = tangents(reducer.results[: reducer.values], {**seeds, **state_seeds()}, guards_zeros)
    return wider, [value or ZERO for value in values]


def without_surrogates(roots: Sequence[Term]) -> tuple[Term, ...]:
    """The same values, without the sums that only stand in for them in a gradient."""
    values = {node: node.args[0] for node in subterms(roots) if node.op == "with_gradient_of"}
    return substituted(roots, values)


def with_tangents(reducer: TracedReducer, has_tangent: Sequence[bool]) -> TracedReducer:
    """The reducer whose result is this one's directional derivative. It takes the tangents as more inputs.

    That is an ordinary reducer, so it runs on the same rules and can be differentiated in its turn.
    """
    if reducer.ranks:
        raise ArgumentError("a median, quantile or mode has a gradient, but no forward-mode or second derivative")
    reducer, types = with_full_range(reducer), reducer.parameter_dtypes
    operators, arrays, seeds = reducer.simple_operators, len(has_tangent) - len(types), dict[Term, Term]()
    for kind, flags in (("x", has_tangent[:arrays]), ("parameter", has_tangent[arrays:])):
        given = [leaf for leaf, flag in zip(leaves(kind, len(flags)), flags, strict=True) if flag]
        seeds |= zip(given, leaves(kind, len(given), len(flags)), strict=True)
    seeds |= {replace(x, op="center"): replace(seed, op="center") for x, seed in seeds.items() if x.op == "x"}
    for part in (part for part, op in enumerate(operators or ()) if op != "add"):
        reducer = with_position(reducer, part, "int64")[0]  # so that a tie goes to the same tap in any order
    wider, results = with_state_tangents(reducer, seeds, not operators)
    more = tuple(input_dtype for input_dtype, flag in zip(types, has_tangent[arrays:], strict=True) if flag)
    # Other reducers break a tie by the order of `combine`'s arguments, so their taps must keep that order.
    wider = wider if operators else replace(wider, commutative=False, idempotent=False)
    found = replace(
        wider,
        scaled=(),
        results=tuple(results),
        result_dtypes=reducer.result_dtypes[: reducer.values],
        parameter_dtypes=types + more,
        failure="",
    )
    return found.without_unused_parts()
