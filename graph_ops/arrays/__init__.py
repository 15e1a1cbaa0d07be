"""`rolling` and `coarsen`: windows over any axes of any array."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graph_ops import array_kinds, forks, memo
from graph_ops.arrays import blocks
from graph_ops.arrays.jobs import Request, job_of
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.reducers import Reducer
from graph_ops.errors import ArgumentTypeError, type_name

Sizes: TypeAlias = int | Sequence[int] | Mapping[Hashable, int]
Axes: TypeAlias = Hashable | Sequence[Hashable] | None


def rolling(
    x: Any,
    how: str | Reducer,
    size: Sizes,
    *,
    axes: Axes = None,
    mode: str = "shrink",
    cval: float = 0,
    align: str = "center",
    skipna: bool = False,
    min_count: int = 1,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """The "max", "min", "sum", "mean", "var" or "std" of a window that moves over `axes`. The shape is kept.

    `mode` is "shrink", which uses only real elements, or one of scipy.ndimage's: "reflect", "mirror", "nearest",
    "wrap" or "constant". `align` is "center" or "trailing".
    """
    return _pool(Request(False, how, size, axes, mode, cval, align, skipna, min_count, dtype), x, out, target)


def coarsen(
    x: Any,
    how: str | Reducer,
    factors: Sizes,
    *,
    axes: Axes = None,
    boundary: str = "keep",
    skipna: bool = False,
    min_count: int = 1,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """The "max", "min", "sum", "mean", "var" or "std" of each block of `factors` elements along `axes`.

    `boundary` is "keep", which reduces a ragged last block over its real elements, or "trim", which drops it.
    """
    return _pool(Request(True, how, factors, axes, boundary, 0, "center", skipna, min_count, dtype), x, out, target)


def _is(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _pool(request: Request, x: Any, out: Any, target: str | None) -> Any:
    if type(x) is np.ndarray and type(request.how) is str:
        key = request.key(), x.shape, x.strides, x.dtype, target
        return memo.recall(key, lambda: blocks.PreparedCall(job_of(request, x.shape, dtype_name(x)), x, target))(x, out)
    if array_kinds.is_torch(x):
        array_kinds.for_torch()
        with array_kinds.importing_for_torch():
            from graph_ops.arrays.tensors import pool_tensor
        return pool_tensor(request, x, out, target)
    if _is(x, "xarray", "DataArray") or _is(x, "xarray", "Dataset"):
        with forks.postponed:
            from graph_ops.arrays.labelled import pool_labelled
        return pool_labelled(request, x, out, partial(_pool, target=target))
    if _is(x, "dask.array", "Array"):
        with forks.postponed:
            from graph_ops.arrays.lazy import pool_lazily
        return pool_lazily(request, x, out, target)
    if not isinstance(x, np.ndarray) and not _is(x, "cupy", "ndarray"):
        advice = "dask.array.from_zarr(x)" if _is(x, "zarr", "Array") else "numpy.asarray(x)"
        raise ArgumentTypeError(
            f"x is a {type_name(x)}; it must be a NumPy, PyTorch, CuPy or Dask array, or an xarray DataArray or "
            f"Dataset. Try {advice}"
        )
    job = job_of(request, x.shape, dtype_name(x), isinstance(x, np.ma.MaskedArray))
    return blocks.pool_array(job, array_kinds.memory_of(x), x, out, target)
