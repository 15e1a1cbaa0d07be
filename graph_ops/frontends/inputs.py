"""Several inputs, and `where`. They become views of the first input's shape, of its kind and on its device."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import ALL, dtype_name, require_dtype
from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_cupy, is_torch, kind_of, stand_in_among


def as_inputs(x: Any) -> Sequence[Any]:
    """A tuple holds several inputs, unless it is itself a series or a table of numbers."""
    is_several = isinstance(x, tuple) and len(x) > 0 and not isinstance(x[0], (numbers.Number, np.generic, tuple))
    return x if is_several else (x,)


def input_names(name: str, inputs: int, has_where: bool) -> list[str]:
    return ([f"{name}[{number}]" for number in range(inputs)] if inputs > 1 else [name]) + ["where"] * has_where


def read_by_numpy(name: str, value: Any) -> Any:
    try:
        array = np.asanyarray(value)
    except (ValueError, TypeError) as error:
        raise ArgumentTypeError(f"{name} cannot be read as an array: {one_line(error)}") from None
    if array.dtype == object and not array.ndim:
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, which cannot be read as an array")
    require_dtype(dtype_name(array), ALL, name)
    return array


def check_other(names: Sequence[str], number: int, arrays: Sequence[Any]) -> None:
    name, given, wanted = names[number], arrays[number].shape, arrays[0].shape
    fits = [size == 1 or size == target_size for size, target_size in zip(given[::-1], wanted[::-1], strict=False)]
    if len(given) > len(wanted) or not all(fits):
        raise ArgumentError(
            f"{name} has shape {tuple(given)}, which does not broadcast to the shape {tuple(wanted)} of {names[0]}"
        )
    require_dtype(dtype_name(arrays[number]), ("bool",) if name == "where" else ALL, name)


def _beside(x: Any, first: str, value: Any, name: str) -> Any:
    """Host data is copied to the first input's device. Another library's array is refused, as it may be on a GPU."""
    if not (is_torch(value) or is_cupy(value)):
        if is_torch(x) and dispatch.for_torch().is_compiling():
            return sys.modules["torch"].as_tensor(value, device=x.device)
        array = read_by_numpy(name, value)
        if isinstance(x, np.ndarray):
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{name} is a masked array, but {first} is a {kind_of(x)} array, which has no mask")
        return dispatch.as_array_like(x, array)
    if is_torch(value) != is_torch(x) or isinstance(x, np.ndarray):
        raise ArgumentTypeError(f"{name} is a {kind_of(value)} array and {first} a {kind_of(x)} array; use one kind")
    if value.device != x.device:
        raise ArgumentError(f"{name} is on {value.device} and {first} on {x.device}; all must share a device")
    return value


def _expanded(array: Any, x: Any) -> Any:
    if is_torch(x):
        # A trace may later be run on an array that does broadcast.
        return array if not dispatch.for_torch().is_tracing() and array.shape == x.shape else array.expand_as(x)
    if array.shape == x.shape:
        return array
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.MaskedArray(
            np.broadcast_to(array.data, x.shape), np.broadcast_to(np.ma.getmaskarray(array), x.shape)
        )
    return np.broadcast_to(array, x.shape)


def broadcast_inputs(names: Sequence[str], given: Sequence[Any]) -> list[Any]:
    if (stand_in := stand_in_among(given)) is not None:  # a chain broadcasts them itself
        arrays = [stand_in.beside(each) for each in given]
        for number in range(1, len(arrays)):
            check_other(names, number, arrays)
        return arrays
    x = given[0]
    if is_torch(x) and isinstance(x, sys.modules["torch"].fx.Proxy):
        return [x, *(each.expand_as(x) for each in given[1:])]
    if not is_torch(x) and kind_of(x) == "hidet":
        raise ArgumentTypeError(f"{names[0]} is a hidet tensor, which cannot be pooled with other arrays")
    arrays = [x, *(_beside(x, names[0], given[number], names[number]) for number in range(1, len(given)))]
    for number in range(1, len(arrays)):
        if is_torch(x):
            with dispatch.for_torch().untraced():
                check_other(names, number, arrays)
        else:
            check_other(names, number, arrays)
    return [x, *(_expanded(each, x) for each in arrays[1:])]
