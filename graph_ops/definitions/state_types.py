"""The types of a reducer's state in version 1 of its recorded text, which does not hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, numpy_dtype, widened
from graph_ops.definitions.terms import Term, leaves, number_of, parts_of
from graph_ops.definitions.tracing import COMPARISONS

# Python's numbers, which take the type of what they meet. A condition counts as a whole one.
_WHOLE, _REAL = "int", "float"
_CONDITIONS = (*COMPARISONS, "Less", "LessOrEqual", "Equal", "Xor", "And", "Or", "Not")
_FLOAT_FUNCTIONS = ("Sqrt", "exp", "log", "log1p", "pow")


def _promoted(*dtypes: str) -> str:
    floats, typed = [name for name in dtypes if name in FLOATS], [n for n in dtypes if n not in (_WHOLE, _REAL)]
    if floats or not typed:
        return max(floats, key=FLOATS.index, default=_REAL if _REAL in dtypes else _WHOLE)
    joined = np.result_type(*typed)
    return "float32" if _REAL in dtypes else "int64" if joined.kind == "f" else joined.name


def _types(roots: Sequence[Term], known: Mapping[Term, str]) -> list[str]:
    found = dict(known)
    for term in (term for term in parts_of(roots) if term not in known):
        if term.dtype:
            found[term] = _WHOLE if term.dtype == "bool" else widened(term.dtype)
        elif term.op == "constant":
            found[term] = _REAL if isinstance(number_of(term), float) else _WHOLE
        else:
            operands = [found[arg] for arg in term.args[term.op == "Where" :]] + [_REAL] * (term.op in _FLOAT_FUNCTIONS)
            found[term] = _WHOLE if term.op in _CONDITIONS else _promoted(*operands)
    return [found[root] for root in roots]


def state_dtypes(
    element: Sequence[Term], combined: Sequence[Term], dtype: str, parameters: Sequence[str]
) -> tuple[str, ...]:
    """What `map` gives, widened to hold what `combine` gives. A bare number takes the input's type, or int32."""
    known = {Term("x"): widened(dtype), **dict(zip(leaves("parameter", len(parameters)), parameters, strict=True))}
    bare = widened(dtype) if dtype in FLOATS or numpy_dtype(dtype).itemsize >= 4 else "int32"
    found = [_promoted(bare, name) if name in (_WHOLE, _REAL) else name for name in _types(element, known)]
    for _ in found:
        known |= {
            leaf: name
            for side in ("earlier", "later")
            for leaf, name in zip(leaves(side, len(found)), found, strict=True)
        }
        found = list(map(_promoted, found, _types(combined, known)))
    return tuple(found)
