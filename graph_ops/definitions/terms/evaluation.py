"""Evaluates terms on Python numbers, for checking a reducer's properties on samples."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, value_range
from graph_ops.definitions.terms import Term, number_of, subterms
from graph_ops.definitions.terms.operators import OPERATORS

_in_order = functools.lru_cache(16)(subterms)


def _cast(value: Any, dtype: str) -> Any:
    if dtype in FLOATS or dtype == "bool":
        return np.float64(value) if dtype in FLOATS else bool(value)  # rounding would only blur the comparisons
    low, high = value_range(dtype)
    return (int(value) - low) % (high - low + 1) + low


def _value_of(term: Term, args: Sequence[Any]) -> Any:
    """What Python gives, with floats as in IEEE arithmetic. Where Python would raise, the value is NaN."""
    try:
        value: Any = number_of(term) if term.op == "constant" else OPERATORS[term.op].evaluate(*args)
        value = _cast(value, term.dtype) if term.op == "cast" else value
    except (ArithmeticError, ValueError, TypeError):
        value = math.nan
    return bool(value) if isinstance(value, np.bool_) else np.float64(value) if isinstance(value, float) else value


def evaluated(roots: tuple[Term, ...], **leaves: Sequence[Any]) -> list[Any]:
    """`leaves` gives the values of each kind of leaf."""
    values: dict[Term, Any] = {}
    for term in _in_order(roots):
        given = leaves.get(term.op)
        values[term] = given[int(term.value)] if given else _value_of(term, [values[arg] for arg in term.args])
    return [values[root] for root in roots]
