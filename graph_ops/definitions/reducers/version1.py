"""Reads version 1 of a recorded reducer, which saved programs hold. Its operators have the machine's meaning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, limits, numpy_dtype, stored_as, widened
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.terms import Term, leaves, number_of, subterms
from graph_ops.definitions.terms.operators import OPERATORS

# The other operators' names differ from today's in their capital letter at most.
_RENAMED = {
    "truediv": "div", "floordiv": "div", "mod": "rem", "Less": "lt", "LessOrEqual": "le", "Equal": "eq", "Xor": "ne",
    "And": "logical_and", "Or": "logical_or", "Not": "logical_not", "BitwiseNot": "invert", "gt": "lt", "ge": "le",
}  # fmt: skip
# The types of Python's numbers, which take the type of whatever they meet. A condition counts as an int.
_INT, _FLOAT = "int", "float"


def with_todays_operators(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    return [
        (_RENAMED.get(op, op.lower()), dtype, value, args[::-1] if op in ("gt", "ge") else args)
        for op, dtype, value, args in rows
    ]


def _promoted(*dtypes: str) -> str:
    floats, typed = [name for name in dtypes if name in FLOATS], [name for name in dtypes if name not in (_INT, _FLOAT)]
    if floats or not typed:
        return max(floats, key=FLOATS.index, default=_FLOAT if _FLOAT in dtypes else _INT)
    joined = np.result_type(*typed)
    return "float32" if _FLOAT in dtypes else "int64" if joined.kind == "f" else joined.name


def _types(roots: Sequence[Term], known: Mapping[Term, str]) -> list[str]:
    found = dict(known)
    for node in (node for node in subterms(roots) if node not in known):
        if node.dtype:
            found[node] = _INT if node.dtype == "bool" else widened(node.dtype)
        elif node.op == "constant":
            found[node] = _FLOAT if isinstance(number_of(node), float) else _INT
        else:
            kind, operands = OPERATORS[node.op].kind, [found[arg] for arg in node.args[node.op == "where" :]]
            found[node] = (
                _INT if kind in ("comparison", "logic") else _promoted(*operands, *[_FLOAT] * (kind == "float"))
            )
    return [found[root] for root in roots]


def _state_dtypes(reducer: TracedReducer, dtype: str) -> tuple[str, ...]:
    """The types that `map` gives, widened to hold what `combine` gives. A number takes the input's type, or int32."""
    parameters = reducer.parameter_dtypes
    known = {Term("x"): widened(dtype), **dict(zip(leaves("parameter", len(parameters)), parameters, strict=True))}
    bare = widened(dtype) if dtype in FLOATS or numpy_dtype(dtype).itemsize >= 4 else "int32"
    found = [_promoted(bare, name) if name in (_INT, _FLOAT) else name for name in _types(reducer.element, known)]
    for _ in found:
        known |= {Term(side, value=n): name for side in ("earlier", "later") for n, name in enumerate(found)}
        found = list(map(_promoted, found, _types(reducer.combined, known)))
    return tuple(found)


def typed(reducer: TracedReducer, dtype: str, extras: Mapping[str, Any]) -> TracedReducer:
    """Only a text that `rolling` or `coarsen` wrote has `extras`, which give the state's types."""
    dtypes = tuple(extras.get("states") or _state_dtypes(reducer, stored_as(dtype)))
    identity = tuple(
        Term.constant(limits(part_dtype)[part.value == "inf"]) if part.value in ("inf", "-inf") else part
        for part, part_dtype in zip(reducer.identity, dtypes, strict=True)
    )
    return replace(reducer, state_dtypes=dtypes, identity=identity, failure=extras.get("failure", ""))
