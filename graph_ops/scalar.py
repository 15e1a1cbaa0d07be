"""Functions for writing a reducer. They record what is to be computed.

Python's arithmetic and comparison operators work on the same values.
"""

from graph_ops.definitions.terms.scalars import (
    Scalar,
    absolute,
    both,
    cast,
    either,
    exp,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    negate,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from graph_ops.definitions.terms.tracing import power

__all__ = [
    "Scalar", "absolute", "both", "cast", "either", "exp", "is_nan", "log", "log1p", "maximum", "minimum",
    "negate", "power", "sigmoid", "sqrt", "tanh", "where",
]  # fmt: skip
