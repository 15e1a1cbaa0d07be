"""Windows and elementwise steps between arrays, as one graph of terms. Like a request, it holds no size.

| Term | Stands for |
|---|---|
| "array" | The input with this number |
| "number" | An element of the input of reals, or of that of integers. Those two come last, if any is needed |
| "pool" | The request with this number, on its arguments, of which the last are its parameters |
| "result" | That result of its argument, a pool |
| "concat" | Its arguments, joined along this axis. Nothing else may read it |

Any other term is elementwise, and its arguments broadcast as in NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graph_ops import memo
from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.problems import results_of
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms import Term, substituted, subterms
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError

NUMBER_DTYPES = ("float64", "int64")


@dataclass(frozen=True, eq=False)
class TermChain:
    """It is compared by identity, so make each only once. `numbers` counts the reals and the integers."""

    dtypes: tuple[str, ...]  # of the arrays
    requests: tuple[Request, ...]
    results: tuple[Term, ...]
    numbers: tuple[int, ...] = (0, 0)

    @memo.lazy_property
    def pools(self) -> list[Term]:
        return [term for term in subterms(self.results) if term.op == "pool"]

    def request_of(self, pool: Term) -> Request:
        return self.requests[int(pool.value)]

    def sources_of(self, pool: Term) -> tuple[Term, ...]:
        return pool.args[: len(pool.args) - self.request_of(pool).parameters]

    def shapes(self, given: Sequence[Shape]) -> dict[Term, Shape]:
        """Of every term, for arrays of the `given` shapes."""
        found: dict[Term, Shape] = {}
        for term in subterms(self.results):
            shapes = [found[arg] for arg in term.args]
            if term.op == "array":
                found[term] = tuple(given[int(term.value)])
            elif term.op == "pool":
                found[term] = _pooled_shape(self.request_of(term), shapes, term.args[0].dtype)
            elif term.op == "concat":
                axis, (first, *_) = int(term.value), shapes
                found[term] = (*first[:axis], first[axis] * len(shapes), *first[axis + 1 :])
            else:
                found[term] = broadcast_shapes(shapes)
        return found


def padded(shape: Sequence[Any], rank: int) -> Shape:
    return (*[1] * (rank - len(shape)), *shape)


def _pooled_shape(request: Request, shapes: Sequence[Shape], dtype: str) -> Shape:
    """An axis that keeps its size keeps the same object, so that symbolic sizes stay comparable."""
    shape = padded(shapes[0], len(request.window.axes))
    pooled = results_of(request, [shape, *shapes[1:]], dtype)[0][0]
    axes = zip(request.window.over(len(shape)), shape, pooled, strict=True)
    return tuple(size if axis and axis.keeps_size else out for axis, size, out in axes)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """Unlike NumPy's function, it takes symbolic sizes."""
    rank = max([len(shape) for shape in shapes] + [0])
    found: list[Any] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if found[axis] == 1:
                found[axis] = size
            elif size != 1 and size != found[axis]:
                raise ArgumentError(f"the shapes {' and '.join([str(each) for each in shapes])} do not broadcast")
    return tuple(found)


def number_term(dtype: str, earlier: Sequence[str]) -> Term:
    """The term for a number of this type, which comes after those of the `earlier` types."""
    return Term("number", dtype, value=sum((each in FLOATS) == (dtype in FLOATS) for each in earlier))


class ChainStep(NamedTuple):
    """A part of a chain. It reads and writes the values of these terms, and a chain reads the numbers too."""

    work: TermChain | Request
    reads: Sequence[Term]
    writes: Sequence[Term]


def _part(chain: TermChain, wanted: Sequence[Term], known: set[Term]) -> ChainStep:
    leaves = [term for term in _under(wanted, known) if term in known]
    arrays = {term: Term("array", term.dtype, value=number) for number, term in enumerate(leaves)}
    part = replace(chain, dtypes=tuple(term.dtype for term in leaves), results=substituted(wanted, arrays))
    return ChainStep(part, leaves, wanted)


def _under(roots: Sequence[Term], known: set[Term]) -> list[Term]:
    """The terms that are needed for the roots, down to the `known` ones."""
    needed = set(roots)
    for term in reversed(ordered := subterms(roots)):
        needed.update(term.args if term in needed and term not in known else ())
    return [term for term in ordered if term in needed]


def steps_of(chain: TermChain, runs_alone: Callable[[Term], bool]) -> Iterator[ChainStep]:
    """Cuts the chain at the pools that must be calls of their own. No other pool is computed twice."""
    terms, waiting = subterms(chain.results), [pool for pool in chain.pools if runs_alone(pool)]
    known = {term for term in terms if term.op == "array"}
    while waiting:
        ready = [pool for pool in waiting if set(waiting).isdisjoint(_under(pool.args, known))]
        if wanted := [
            arg for arg in dict.fromkeys(itertools.chain(*(pool.args for pool in ready))) if arg not in known
        ]:
            later = set(_under(chain.results, known | set(wanted)))
            shared = (term for term in _under(wanted, known) if term.op == "result" and term in later - known)
            yield (step := _part(chain, list(dict.fromkeys([*wanted, *shared])), known))
            known.update(step.writes)
        for pool in ready:
            results = [term for term in terms if term.args == (pool,)]
            yield ChainStep(chain.request_of(pool), pool.args, results)
            known.update(results)
        waiting = [pool for pool in waiting if pool not in ready]
    if wanted := [term for term in dict.fromkeys(chain.results) if term not in known]:
        yield _part(chain, wanted, known)


def run_steps(
    chain: TermChain, steps: Sequence[ChainStep], inputs: Sequence[Any], run: Callable[[Any, list[Any]], Sequence[Any]]
) -> list[Any]:
    """`run` takes a step's chain or request, and its inputs. A value is let go after its last reader."""
    arrays, numbers = inputs[: len(chain.dtypes)], inputs[len(chain.dtypes) :]
    values = {Term("array", chain.dtypes[number], value=number): array for number, array in enumerate(arrays)}
    for number, (work, reads, writes) in enumerate(steps):
        is_chain = isinstance(work, TermChain)
        results = run(work, [*(values[term] for term in reads), *(numbers if is_chain else ())])
        values |= {term: results[place if is_chain else int(term.value)] for place, term in enumerate(writes)}
        needed = {*chain.results, *(term for step in steps[number + 1 :] for term in step.reads)}
        values = {term: value for term, value in values.items() if term in needed}
    return [values[term] for term in chain.results]
