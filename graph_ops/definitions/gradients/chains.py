"""The derivatives of a chain that has no pools. Each is another such chain, so every order follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graph_ops import memo
from graph_ops.definitions.chains import TermChain
from graph_ops.definitions.gradients.tangents import cotangents, tangents
from graph_ops.definitions.terms import Term


def _arrays(dtypes: Sequence[str], first: int = 0) -> list[Term]:
    return [Term("array", dtype, value=first + number) for number, dtype in enumerate(dtypes)]


def _extended(
    chain: TermChain, added: Sequence[Term], found: Sequence[Term | None], likes: Sequence[Term]
) -> tuple[TermChain, list[int]]:
    """The chain that gives those of the `found` terms that are not zero, and which they are."""
    places = [number for number, term in enumerate(found) if term]
    results = tuple(term.cast(like.dtype) for term, like in zip(found, likes, strict=True) if term)
    return replace(chain, dtypes=(*chain.dtypes, *(term.dtype for term in added)), results=results), places


@memo.remembered
def backward_chain(chain: TermChain, results: tuple[int, ...], inputs: tuple[int, ...]) -> tuple[TermChain, list[int]]:
    """It takes the arrays and the gradients of these `results`. It gives those of the `inputs`, not yet summed."""
    given = _arrays([chain.results[number].dtype for number in results], len(chain.dtypes))
    wanted = [_arrays(chain.dtypes)[number] for number in inputs]
    seeds = {chain.results[number]: gradient for number, gradient in zip(results, given, strict=True)}
    return _extended(chain, given, cotangents(seeds, wanted), wanted)


@memo.remembered
def tangent_chain(chain: TermChain, inputs: tuple[int, ...]) -> tuple[TermChain, list[int]]:
    """It takes the arrays and then the tangents of these `inputs`, and gives those of the results."""
    moving = [_arrays(chain.dtypes)[number] for number in inputs]
    given = _arrays([term.dtype for term in moving], len(chain.dtypes))
    return _extended(chain, given, tangents(chain.results, dict(zip(moving, given, strict=True))), chain.results)
