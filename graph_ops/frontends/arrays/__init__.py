"""`rolling` and `coarsen`: windows over any axes of any array."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graph_ops import forks
from graph_ops.definitions.reducers import Reducer
from graph_ops.errors import ArgumentTypeError, type_name
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.arrays.masked import pool_masked
from graph_ops.frontends.options import options_of
from graph_ops.frontends.taps import as_numpy, read_taps, weights_like

Sizes: TypeAlias = int | Sequence[int] | Mapping[Hashable, int]
_NO_WEIGHTS: list[Any] = []
Axes: TypeAlias = Hashable | Sequence[Hashable] | None


def rolling(
    x: Any,
    how: str | Reducer,
    size: Sizes | None = None,
    *,
    footprint: Any = None,
    weights: Any = None,
    axes: Axes = None,
    mode: str | Sequence[str] | Mapping[Hashable, str] = "shrink",
    origin: Sizes = 0,
    step: Sizes = 1,
    cval: float = 0,
    align: str = "center",
    skipna: bool = False,
    min_count: int = 1,
    q: float | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """A statistic, such as "max", "mean" or "median", of a window that moves over `axes`. The shape is kept.

    The window is a box of `size`, the true elements of a `footprint`, or `weights`: an array, or a tuple with one 1-D
    array for each axis. `mode` is "shrink", which uses only real elements, or one of scipy.ndimage's: "reflect",
    "mirror", "nearest", "wrap" or "constant". `align` is "center" or "trailing", and `origin` moves the window from
    there. `step` computes only every so many outputs.
    """
    taps, weight_arrays = None, _NO_WEIGHTS
    if footprint is not None or weights is not None:
        taps, weight_arrays = read_taps("size", size, footprint, weights, x)
        size = taps.shape
    options = cval, align, skipna, min_count, dtype, False, False, "", origin, step, taps, options_of(q, method, ddof)
    return _pool(ArrayArguments(False, how, size, axes, mode, *options), x, out, target, weight_arrays)


def coarsen(
    x: Any,
    how: str | Reducer,
    factors: Sizes,
    *,
    axes: Axes = None,
    boundary: str = "keep",
    skipna: bool = False,
    min_count: int = 1,
    q: float | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """A statistic, such as "max", "mean" or "median", of each block of `factors` elements along `axes`.

    `boundary` is "keep", which reduces a ragged last block over its real elements, or "trim", which drops it.
    """
    options = 0, "center", skipna, min_count, dtype, False, False, "", 0, 1, None, options_of(q, method, ddof)
    return _pool(ArrayArguments(True, how, factors, axes, boundary, *options), x, out, target)


def _is(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _pool_in_memory(arguments: ArrayArguments, x: Any, out: Any, target: str | None, weights: Sequence[Any]) -> Any:
    parameters: list[Any] = []
    if isinstance(arguments.how, Reducer):
        text, parameters = dispatch.record(arguments.how, x, None, len(weights) > 0)
        arguments = ArrayArguments(arguments.coarsens, None, *arguments[2:12], text, *arguments[13:])
    if weights:
        parameters = [*parameters, *weights_like(x, weights)]
    if isinstance(x, np.ma.MaskedArray):
        masked = arguments._replace(is_masked=True)
        return pool_masked(lambda arrays, into: dispatch.run(masked, (*arrays, *parameters), into, target), x, out)
    result = dispatch.run(arguments, (x, *parameters), out if out is None else (out,), target)
    if isinstance(out, np.ma.MaskedArray):
        out.mask = False
    return result


def _pool(arguments: ArrayArguments, x: Any, out: Any, target: str | None, weights: Sequence[Any] = ()) -> Any:
    if type(x) is np.ndarray and type(arguments.how) is str and out is None and not weights:
        return dispatch.run(arguments, (x,), None, target)
    if array_kinds.is_torch(x) or isinstance(x, np.ndarray) or array_kinds.is_cupy(x):
        return _pool_in_memory(arguments, x, out, target, weights)
    if _is(x, "xarray", "DataArray") or _is(x, "xarray", "Dataset"):
        with forks.postponed:
            from graph_ops.frontends.arrays.labelled import pool_labelled
        return pool_labelled(arguments, x, out, partial(_pool, target=target, weights=weights))
    if _is(x, "dask.array", "Array"):
        with forks.postponed:
            from graph_ops.frontends.arrays.lazy import pool_lazily
        return pool_lazily(arguments, x, out, target, [as_numpy("weights", each) for each in weights])
    advice = "dask.array.from_zarr(x)" if _is(x, "zarr", "Array") else "numpy.asarray(x)"
    raise ArgumentTypeError(
        f"x is a {type_name(x)}; it must be a NumPy, PyTorch, CuPy or Dask array, or an xarray DataArray or "
        f"Dataset. Try {advice}"
    )
