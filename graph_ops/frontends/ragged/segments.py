"""The bounds of `segments`. A kernel checks their values, so a call on a GPU never waits to read them."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from graph_ops.definitions.bounds import MOST_ROWS, Bounds
from graph_ops.definitions.dtypes import INTEGERS, dtype_name
from graph_ops.definitions.reducers.order_statistics import SELECTING_STATISTICS
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import given, is_cupy, is_torch, like
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.checks import is_integer
from graph_ops.frontends.ragged.columns import on_host
from graph_ops.frontends.ragged.windows import RowQuery, RowWindows, into_segments
from graph_ops.runtime.cpu.row_bounds import sorted_by_key

_MOST_SCATTERED_CHANNELS = 4  # wider rows are read faster in sorted order than added to a table


def _indices(name: str, value: Any, x: Any) -> Any:
    """They stay on the input's device if they are there, and are otherwise read on the host."""
    value = given(name, value)
    if is_torch(x) and not is_torch(value) and dispatch.for_torch().is_compiling():
        value = sys.modules["torch"].as_tensor(value)
    stays = (is_torch(x) and is_torch(value)) or (is_cupy(x) and is_cupy(value))
    array: Any = value if stays else on_host(name, value, None)
    if np.ma.is_masked(array) if isinstance(array, np.ndarray) else False:
        raise ArgumentError(f"{name} is missing at position {np.argmax(np.ma.getmask(array))}")
    if array.ndim != 1 or (dtype_name(array) not in INTEGERS and array.shape[0]):
        raise ArgumentTypeError(
            f"{name} has shape {tuple(array.shape)} and type {dtype_name(array)}; it must be integers along one axis"
        )
    if dtype_name(array) in ("int32", "int64"):
        return np.asarray(array, dtype_name(array)) if isinstance(array, np.ndarray) else array
    return array.long() if is_torch(array) else array.astype(np.int64)


def _count(query: RowQuery, ids: Any) -> Any:
    count = query.count
    if count is None:
        count = max(int(ids.max()) + 1, 1) if ids.shape[0] else 0
    if not is_integer(count) or not 0 <= count <= MOST_ROWS:
        name = "count" if query.count is not None else "the largest of ids, plus 1,"
        raise ArgumentError(f"{name} is {count!r}; it must be a whole number from 0 to {MOST_ROWS}")
    if count == 0 and ids.shape[0]:
        raise ArgumentError("ids is out of range at position 0: the count is 0")
    return int(count) if isinstance(count, np.integer) else count


def _can_scatter(arguments: ArrayArguments, x: Any, channels: int, target: str | None) -> bool:
    """Whether one pass can combine each row into its id's total. That leaves no record of a row's place."""
    is_plain = type(x) is np.ndarray or (is_torch(x) and x.is_cpu and dispatch.for_torch().can_read(x))
    names = as_list(arguments.how)
    needs_order = not all(
        isinstance(how, str) and how not in (*SELECTING_STATISTICS, "argmax", "argmin") for how in names
    )
    has_gradient = is_plain and is_torch(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled()
    is_on_cpu = target in (None, "cpu", "auto")
    return is_plain and is_on_cpu and channels <= _MOST_SCATTERED_CHANNELS and not (needs_order or has_gradient)


def _sorted(ids: Any, count: Any) -> tuple[str, tuple[Any, ...]]:
    if is_torch(ids) and not dispatch.for_torch().can_read(ids):
        torch = sys.modules["torch"]
        if dispatch.for_torch().export.is_under_way():
            return "sorted_ids", dispatch.for_torch().export.export_segments.sorted_ids(ids, count)
        rising, order = torch.sort(ids, stable=True)
        return "sorted_ids", (ids.long(), order, torch.searchsorted(rising, torch.arange(count + 1, device=ids.device)))
    if is_cupy(ids):
        cupy, ids = sys.modules["cupy"], ids.astype(np.int64)
        order = cupy.argsort(ids)
        return "sorted_ids", (ids, order, cupy.searchsorted(ids[order], cupy.arange(count + 1)))
    ids = on_host("ids", ids, None)
    offsets, order = sorted_by_key(ids, count, gives_order=True)
    return (
        ("offsets", (offsets,)) if order is None else ("sorted_ids", (ids.astype(np.int32, copy=False), order, offsets))
    )


def segment_windows(query: RowQuery, arguments: ArrayArguments, x: Any, axis: int, target: str | None) -> RowWindows:
    """`x` is an array of the input's kind and shape."""
    if (query.offsets is None) == (query.ids is None):
        raise ArgumentError(f"give one of offsets and ids; {'neither is' if query.ids is None else 'both are'} given")
    if query.ids is None:
        offsets = _indices("offsets", query.offsets, like(x))
        if offsets.shape[0] == 0 or (query.count is not None and query.count != offsets.shape[0] - 1):
            raise ArgumentError(
                f"offsets has {offsets.shape[0]} values and count is {query.count!r}; it needs one more than that"
            )
        return RowWindows(into_segments(Bounds("offsets", dtype_name(offsets)), offsets.shape[0] - 1), (offsets,))
    ids = _indices("ids", query.ids, like(x))
    if ids.shape[0] != x.shape[axis]:
        raise ArgumentError(
            f"ids has shape {tuple(ids.shape)}; it must have one value for each of the {x.shape[axis]} rows"
        )
    count, can_scatter = _count(query, ids), _can_scatter(arguments, x, math.prod(x.shape[axis + 1 :]), target)
    kind, arrays = ("ids", (ids,)) if can_scatter else _sorted(ids, count)
    return RowWindows(into_segments(Bounds(kind, dtype_name(arrays[0])), count), arrays)
