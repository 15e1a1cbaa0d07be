"""Compares results, and says where they first differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

_RELATIVE_ERROR = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


def difference(actual: Sequence[Any], expected: Sequence[Any], looseness: float = 1) -> str | None:
    """None if they agree: integers, NaN and infinities exactly, and other floats to their type's precision.

    A sum that cancels keeps the error of its terms, so the tolerance scales with the largest result too.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} outputs instead of {len(expected)}"
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(want, list):
            if cause := difference(got, want, looseness):
                return f"in sequence {number}, {cause}"
            continue
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"output {number} is {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        agrees = got == want
        if error := _RELATIVE_ERROR.get(want.dtype.name):
            error = max(error, min(error * looseness, 0.02))
            got, want = got.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0.0)
            agrees = np.isclose(got, want, rtol=error, atol=error * (scale or 1) / 4, equal_nan=True)
        if not np.all(agrees):
            at = tuple(map(int, np.unravel_index(np.argmin(agrees), want.shape)))
            return f"output {number} at {list(at)} is {got[at]} instead of {want[at]}"
    return None
