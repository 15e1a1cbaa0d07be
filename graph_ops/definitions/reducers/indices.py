"""Tracks where in its window a maximum or minimum was found."""

from __future__ import annotations

import functools
from dataclasses import replace

from graph_ops.definitions.dtypes import limits, numpy_dtype
from graph_ops.definitions.reducers.traced import SIDES, TracedReducer
from graph_ops.definitions.terms import Term, leaves, term

_LARGEST_INT32_PLANE = 2**30


def position_dtype(value_dtype: str, plane_size: int | None) -> str:
    """The type that holds any position. It is at least as wide as the value, so that both fill the same lanes."""
    is_wide = numpy_dtype(value_dtype).itemsize == 8 or plane_size is None or plane_size > _LARGEST_INT32_PLANE
    return "int64" if is_wide else "int32"


def with_position(reducer: TracedReducer, part: int, dtype: str) -> tuple[TracedReducer, Term]:
    """Adds the position of the extreme in `part` to the state. Also returns its index, or -1 for an empty window.

    The first of equal values wins, or the last NaN. The state holds a rank: the position, or for NaN `-1 - position`.
    The lowest rank wins a tie, so `combine` commutes and a schedule may take the axes in any order.
    """
    (a, b, _), (rank_a, rank_b, rank) = (Term(side, value=part) for side in SIDES), reducer.next_part
    wins, loses = term("lt", a, b), term("lt", b, a)
    wins, loses = (wins, loses) if reducer.combined[part].op == "max" else (loses, wins)
    takes_b = term("logical_or", wins, term("logical_and", term("logical_not", loses), term("lt", rank_b, rank_a)))
    x, position, none, nowhere = (
        reducer.element[part],
        Term("position"),
        Term.constant(-1),
        Term.constant(limits(dtype)[1]),
    )
    combined, dtypes = list(reducer.combined), list(reducer.state_dtypes)
    combined[part] = term("where", takes_b, b, a)
    dtypes[part] = "int32" if numpy_dtype(dtypes[part]).itemsize < 4 else dtypes[part]
    ranked = replace(reducer, combined=tuple(combined), state_dtypes=tuple(dtypes)).with_part(
        dtype,
        nowhere,
        term("where", term("ne", x, x), none - position, position),
        term("where", takes_b, rank_b, rank_a),
    )
    index = term("where", term("lt", rank, Term.constant(0)), none - rank, rank)
    return ranked, term("where", term("eq", rank, nowhere), none, index)


def with_indices(
    reducer: TracedReducer, rank_dtype: str, dtype: str, numbering: str = "", axes: int = 0
) -> TracedReducer:
    """Gives a plain extreme its index as a second result. `numbering` is a `Reduction.index_numbering`."""
    ranked, result = with_position(reducer, 0, rank_dtype)
    is_empty, none, index = result.args
    sizes = leaves("plane_shape", axes)
    if numbering == "column-major":
        rest, index = term("div", index, sizes[-1]), term("rem", index, sizes[-1])
        for size in reversed(sizes[:-1]):
            rest, index = term("div", rest, size), index * size + term("rem", rest, size)
    if numbering:
        index = index + functools.reduce(Term.__mul__, sizes, Term("plane"))
    results = reducer.results[0], term("where", is_empty, none, index)
    return replace(ranked, results=results, result_dtypes=(reducer.result_dtypes[0], dtype))
