"""Pools arrays of any kind over `RowWindows`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops import forks
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, importing_for
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_cupy, is_lazy, is_torch, like, stand_in_among
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.options import are_several
from graph_ops.frontends.ragged.segments import segment_windows
from graph_ops.frontends.ragged.windows import Grouping, RowQuery, RowWindows, row_windows
from graph_ops.runtime.cpu.row_bounds import moved
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


def _beside(x: Any, array: Any) -> Any:
    """An array of bounds, of the input's kind and on its device."""
    if is_torch(x):
        torch = sys.modules["torch"]
        array = np.require(array, requirements=["C", "W"]) if isinstance(array, np.ndarray) else array
        return torch.as_tensor(array, dtype=torch.float64 if isinstance(array, list) else None, device=x.device)
    array = np.array(array) if isinstance(array, list) else array
    return dispatch.as_array_like(x, array) if is_cupy(x) and not is_cupy(array) else array


def _taken(array: Any, rows: Array, axis: int) -> Any:
    """The axis is counted from the end."""
    if is_torch(array):
        return array.index_select(axis, _beside(array, rows))
    if type(array) is np.ndarray:
        return array.take(rows, axis, mode="clip")  # which skips NumPy's slow check
    return array[(..., _beside(array, rows), *[slice(None)] * (-1 - axis))]


def _rearranged(array: Any, groups: Grouping | None, axis: int, is_back: bool) -> Any:
    if groups is None or groups.places is None:
        return array
    if isinstance(array, np.ma.MaskedArray):
        data, mask = (_rearranged(part, groups, axis, is_back) for part in (array.data, np.ma.getmaskarray(array)))
        return np.ma.MaskedArray(data, mask, fill_value=array._fill_value)  # type: ignore[attr-defined]
    is_plain = type(array) is np.ndarray and array.itemsize <= 8 and array.dtype.kind not in "OSU"
    if is_plain and (along := np.moveaxis(array, axis, -1)).flags.c_contiguous:
        return np.moveaxis(moved(along, groups.places, is_back), -1, axis)
    return _taken(array, groups.places if is_back else groups.order, axis)


def _in_groups(name: str, array: Any, windows: RowWindows, shape: Sequence[int], axis: int) -> Any:
    """An array that is broadcast along the axis stays as it is."""
    array = array if hasattr(array, "ndim") else np.asarray(array)
    if array.ndim < -axis or array.shape[axis] == 1 != shape[axis]:
        return array
    if array.shape[axis] != shape[axis]:
        raise ArgumentError(f"{name} has shape {tuple(array.shape)}, which does not broadcast to {tuple(shape)}")
    array = _rearranged(array, windows.groups, axis, False)
    return array if windows.kept is None else _taken(array, windows.kept, axis)


class RowPooling(NamedTuple):
    """`pool` takes arguments, arrays in memory, `out` and the arrays of bounds."""

    query: RowQuery
    pool: Callable[..., Any]
    target: str | None

    def windows(self, arguments: ArrayArguments, x: Any, axis: int) -> RowWindows:
        if self.query.function == "segments":
            return segment_windows(self.query, arguments, x, axis, self.target)
        return row_windows(self.query, arguments, x.shape[axis])

    def _in_order(self, windows: RowWindows, arguments: ArrayArguments, arrays: Sequence[Any], out: Any) -> Any:
        arguments = arguments._replace(bounded=windows.axis)
        bounds = [_beside(like(arrays[0]), array) for array in windows.arrays]
        if not are_several(arguments.how, arguments.options):
            return self.pool(arguments, arrays, out, weights=bounds)
        if out is not None:
            raise ArgumentError("out is given, but several statistics give new arrays")
        calls = [arguments._replace(how=how, options=own) for how, own in arguments.options.for_each(arguments.how)]
        return tuple([self.pool(call, arrays, None, weights=bounds) for call in calls])

    def over(self, windows: RowWindows, arguments: ArrayArguments, arrays: Sequence[Any], out: Any) -> Any:
        """The arguments' `axes` is one number."""
        axis = arguments.pooled_axes(arrays[0].ndim)[0] - arrays[0].ndim
        if self.query.groups is not None and (out is not None or stand_in_among(arrays) is not None):
            raise ArgumentError(f"groups is given, so {'out cannot be' if out is not None else 'it cannot be fused'}")
        if self.query.groups is not None:
            named = zip(arguments.array_names, arrays, strict=True)
            arrays = [_in_groups(name, array, windows, arrays[0].shape, axis) for name, array in named]
        if any([is_lazy(array) for array in arrays]):  # noqa: C419  (torch.compile cannot trace a generator)
            with forks.postponed, importing_for("a Zarr array"):
                from graph_ops.frontends.ragged.lazy import pool_rows_lazily
            results = pool_rows_lazily(windows, arguments, arrays, out, self._in_order)
        else:
            results = self._in_order(windows, arguments, arrays, out)
        if self.query.groups is None or windows.bounds.are_disjoint:
            return results
        return single_or_tuple([_rearranged(each, windows.groups, axis, True) for each in as_outputs(results) or ()])
