"""NumPy's masked arrays. A kernel reads the mask as a second array, and gives the result's as a second result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.errors import ArgumentTypeError, type_name
from graph_ops.runtime.memory.outputs import single_or_tuple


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


def pool_masked(run: Callable[[Sequence[Any], Any], Any], arrays: Sequence[Any], inputs: int, out: Any) -> Any:
    """The `arrays` are the inputs, and then any `where`. An element is missing if it is masked in any of them.

    `run` takes those arrays with the mask after the inputs, and then None or the arrays to write.
    """
    x, plain = arrays[0], [*map(np.asarray, arrays)]
    masks = [np.ma.getmaskarray(each) for each in arrays if isinstance(each, np.ma.MaskedArray)]
    plain.insert(inputs, functools.reduce(np.logical_or, masks) if masks else np.ma.getmaskarray(x))
    if out is None:
        *results, mask = run(plain, None)
        pairs = zip(results, [mask, *(mask.copy() for _ in results[1:])], strict=True)
        return single_or_tuple(
            [np.ma.MaskedArray(*pair, fill_value=_kept_fill_value(x, pair[0].dtype)) for pair in pairs]
        )
    outputs = out if isinstance(out, tuple) else (out,)
    for each in (each for each in outputs if not isinstance(each, np.ma.MaskedArray)):
        raise ArgumentTypeError(f"out is a {type_name(each)}; it must be a masked array, as the input is")
    mask = run(plain, (*map(np.asarray, outputs), np.empty_like(np.asarray(outputs[0]), bool)))[-1]
    for each in outputs:
        each.mask = mask
    return out
