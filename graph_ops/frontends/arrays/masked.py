"""NumPy's masked arrays. A kernel reads the mask as a second array, and gives the result's as a second result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.errors import ArgumentTypeError, type_name


def _kept_fill_value(x: Any, dtype: np.dtype[Any]) -> Any:
    """The input's own fill value, if it has one and the result's type holds it."""
    # NumPy's default fill does not fit the half types, and must not be passed back to it.
    value = np.asarray(x.fill_value).item() if isinstance(x, np.ma.MaskedArray) else None
    if value is None or value == np.ma.default_fill_value(x):
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(dtype).item()
    is_kept = stored == value or (dtype.name in FLOATS and math.isfinite(stored) == math.isfinite(value))
    return stored if is_kept else None


def pool_masked(run: Callable[[Sequence[Any], Any], Any], x: Any, out: Any) -> Any:
    """`run` takes the values and the mask, and then None or the two arrays to write."""
    arrays = np.asarray(x), np.ma.getmaskarray(x)
    if out is None:
        values, mask = run(arrays, None)
        return np.ma.MaskedArray(values, mask, fill_value=_kept_fill_value(x, values.dtype))
    if not isinstance(out, np.ma.MaskedArray):
        raise ArgumentTypeError(f"out is a {type_name(out)}; it must be a masked array, as the input is")
    out.mask = run(arrays, (np.asarray(out), np.empty_like(np.asarray(out), bool)))[1]
    return out
