"""The few operations that `graph_ops.filters` needs and that each array library spells in its own way."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, dtype_name, value_range, widened
from graph_ops.errors import ArgumentError
from graph_ops.frontends.array_kinds import given, is_instance, is_torch, like
from graph_ops.frontends.arrays.arguments import as_list
from graph_ops.frontends.checks import as_python, is_integer

_MOST_CHANNELS = 8


def _is_labelled(x: Any) -> bool:
    return is_instance(x, "xarray", "DataArray")


def as_float(x: Any) -> Any:
    """Integers become float64 and the half types float32, as in scikit-image."""
    dtype = widened(dtype_name(x)) if dtype_name(x) in FLOATS else "float64"
    if dtype == dtype_name(x):
        return x
    return x.to(getattr(sys.modules["torch"], dtype)) if is_torch(like(x)) else x.astype(dtype)


def as_unit_float(x: Any) -> Any:
    """It also scales an integer type's largest value to 1."""
    if dtype_name(x) in FLOATS:
        return as_float(x)
    low, high = value_range(dtype_name(x))
    scaled = as_float(x) * (1 / high)
    return scaled.clip(-1, None) if low else scaled


def where(condition: Any, a: Any, b: Any) -> Any:
    return a.where(condition, b) if is_torch(like(a)) or _is_labelled(a) else np.where(condition, a, b)


def _flipped(footprint: Any) -> Any:
    if _is_labelled(footprint):
        return footprint.copy(data=_flipped(footprint.data))
    if isinstance(footprint := given("footprint", footprint), (bool, int, float)):
        return footprint
    if isinstance(footprint, (list, tuple)):  # torch.compile takes these as constants
        return tuple([_flipped(row) for row in footprint[::-1]])
    return footprint.flip([*range(footprint.ndim)]) if is_torch(footprint) else np.flip(footprint)


def _shape(footprint: Any) -> tuple[int, ...]:
    if isinstance(footprint, tuple):
        return (len(footprint), *_shape(footprint[0] if footprint else 0))
    return tuple(getattr(footprint, "shape", ()))


def _origins(size: Any) -> Any:
    if isinstance(size := as_python(size), Mapping):
        return {name: _origins(each) for name, each in size.items()}
    if isinstance(size, (list, tuple)):
        return [_origins(each) for each in size]
    return size % 2 - 1 if is_integer(size) else 0


def mirrored(size: Any, footprint: Any) -> dict[str, Any]:
    """The arguments of `rolling` for this window reflected through its centre, which may be off its middle."""
    if footprint is None:
        return {"size": size, "origin": _origins(size)}
    footprint = _flipped(footprint)
    return {"size": size, "footprint": footprint, "origin": _origins(_shape(footprint))}


def to_channels(x: Any, axis: int, axes: Any) -> tuple[list[Any], Any]:
    """Each channel, and the `axes` as they are numbered in one."""
    if not is_integer(axis) or not -x.ndim <= axis < x.ndim or not 1 <= x.shape[axis] <= _MOST_CHANNELS:
        raise ArgumentError(
            f"channel_axis is {axis!r} and x has shape {tuple(x.shape)}; it must be an axis of 1 to {_MOST_CHANNELS}"
        )
    axis, numbers = axis % x.ndim, [n + x.ndim * (n < 0) if is_integer(n) else n for n in as_list(axes)]
    if axis in numbers:
        raise ArgumentError(f"axes is {axes!r}, which holds the channel_axis")
    channels = [x[(*[slice(None)] * axis, number)] for number in range(x.shape[axis])]
    channels = [each.reset_coords(drop=True) for each in channels] if _is_labelled(x) else channels
    return channels, None if axes is None else [n - (n > axis) if is_integer(n) else n for n in numbers]


def from_channels(channels: Sequence[Any], axis: int, x: Any) -> Any:
    """They get the labels of `x`."""
    if _is_labelled(x):
        return x.copy(data=from_channels([each.data for each in channels], axis, x.data))
    return sys.modules["torch"].stack(channels, axis) if is_torch(x) else np.stack(channels, axis)
