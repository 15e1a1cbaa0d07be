"""Compares results, and says where they first differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array, float_info

# How far a sum may be off, as a fraction of the sum of its terms' magnitudes. For float16 and bfloat16, that is two
# roundings.
RELATIVE_ERROR = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-13}


def rounding_bound(magnitudes: Array) -> Array:
    """The tolerance for sums whose terms have these total magnitudes. It is zero for a type that does not round."""
    if magnitudes.dtype.name not in RELATIVE_ERROR:
        return np.zeros(magnitudes.shape)
    smallest = float(float_info(magnitudes.dtype.name).smallest_subnormal)
    return np.asarray(abs(magnitudes.astype(np.float64)) * RELATIVE_ERROR[magnitudes.dtype.name] + smallest)


@np.errstate(all="ignore")
def difference(actual: Sequence[Any], expected: Sequence[Any], allowed: Sequence[Any] | None = None) -> str | None:
    """Describes the first difference, or returns None. `allowed` gives each output's tolerance, as a number or array.

    The default is the rounding of the element's own value. NaN and infinities must always match.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} outputs instead of {len(expected)}"
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        error = None if allowed is None else allowed[number]
        if isinstance(want, list):
            if cause := difference(
                got, want, error if error is None or isinstance(error, list) else [error] * len(want)
            ):
                return f"in sequence {number}, {cause}"
            continue
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"output {number} is {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        agrees, error = (
            (got == want) | ((got != got) & (want != want)),
            rounding_bound(want) if error is None else error,
        )
        if np.any(error):
            gap = abs(got.astype(np.float64) - want.astype(np.float64))
            agrees = agrees | (np.isfinite(gap) & (gap <= error) & (error > 0))
        if not np.all(agrees):
            at = tuple(map(int, np.unravel_index(np.argmin(agrees), want.shape)))
            return f"output {number} at {list(at)} is {got[at]} instead of {want[at]}"
    return None
