"""NumPy's masked arrays. A kernel reads the mask as a second array, and gives the result's as a second result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.errors import ArgumentTypeError, type_name
from graph_ops.runtime.memory.outputs import single_or_tuple

_LARGEST_DENSE_MASK = 16 << 20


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


def writable_mask(out: Any, others: Sequence[Any]) -> Any:
    """The mask of `out` as an array. NumPy lets `-m` share the mask of `m`, so `out` may need one of its own."""
    masks = (np.ma.getmask(each) if np.ma.isMaskedArray(each) else each for each in others if each is not out)
    if out.mask is np.ma.nomask:
        out.mask = False
    elif any(np.may_share_memory(out.mask, mask) and np.shares_memory(out.mask, mask) for mask in masks):
        out._mask = out.mask.copy()  # `unshare_mask` does nothing for the array that had the mask first
    return np.ma.getmask(out)


def _masks_of(arrays: Sequence[Any]) -> list[Any]:
    """There is at least one. A large array with nothing masked gets a broadcast one, which takes no memory."""
    masks = [mask for mask in map(np.ma.getmask, arrays) if mask is not np.ma.nomask]
    shape = arrays[0].shape
    return masks or [np.broadcast_to(False, shape) if arrays[0].size > _LARGEST_DENSE_MASK else np.zeros(shape, bool)]


def pool_masked(run: Callable[[Sequence[Any], Any], Any], arrays: Sequence[Any], inputs: int, out: Any) -> Any:
    """The `arrays` are the inputs, and then any `where`. An element is missing if it is masked in any of them.

    `run` takes those arrays with their masks after the inputs, and then None or the arrays to write.
    """
    x, plain = arrays[0], [*map(np.asarray, arrays)]
    plain[inputs:inputs] = _masks_of(arrays)
    if out is None:
        *results, mask = run(plain, None)
        pairs = zip(results, [mask, *(mask.copy() for _ in results[1:])], strict=True)
        return single_or_tuple(
            [np.ma.MaskedArray(*pair, fill_value=_kept_fill_value(x, pair[0].dtype)) for pair in pairs]
        )
    outputs = out if isinstance(out, tuple) else (out,)
    for each in (each for each in outputs if not isinstance(each, np.ma.MaskedArray)):
        raise ArgumentTypeError(f"out is a {type_name(each)}; it must be a masked array, as the input is")
    masks = [writable_mask(each, [*arrays, *outputs]) for each in outputs]
    # A hard mask keeps what it has masked, so the kernel cannot write into it.
    mask = np.empty_like(masks[0]) if outputs[0].hardmask else masks[0]
    run(plain, (*map(np.asarray, outputs), mask))
    for each in (each for each in outputs if np.ma.getmask(each) is not mask):
        each.mask = mask
    return out
