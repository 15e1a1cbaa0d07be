"""`rolling` and `coarsen` on xarray's DataArrays, by the names of their dimensions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import xarray

from graph_ops.arrays.jobs import Request, as_list, kernels_of
from graph_ops.definitions.calls import is_integer
from graph_ops.errors import ArgumentError


def _by_number(request: Request, dimensions: tuple[Any, ...]) -> Request:
    name, axes, size = "axes", request.axes, request.size
    if isinstance(size, Mapping):
        if axes is not None:
            raise ArgumentError(f"axes is {axes!r}, but {request.size_name} names the dimensions already; leave it out")
        name, axes, size = request.size_name, list(size), list(size.values())
    if axes is None:
        return request
    for axis in as_list(axes):
        if axis not in dimensions and not is_integer(axis):
            raise ArgumentError(f"{name} names {axis!r}, but the dimensions are {dimensions}")
    numbers = [dimensions.index(axis) if axis in dimensions else axis for axis in as_list(axes)]
    if len({number % max(len(dimensions), 1) for number in numbers}) < len(numbers):
        raise ArgumentError(f"{name} names {axes!r}, which repeats a dimension")
    return request._replace(axes=numbers, size=size)


def _coarsened_coordinates(x: xarray.DataArray, factors: Mapping[Any, int], boundary: Any) -> xarray.Coordinates:
    """Labels, which may be dates of any calendar, are xarray's to average."""
    changed = {}
    for name, coordinate in x.coords.items():
        if windows := {dimension: factors[dimension] for dimension in coordinate.dims if factors[dimension] > 1}:
            try:
                changed[name] = coordinate.variable.coarsen(windows, "mean", boundary)
            except (TypeError, ValueError) as error:
                raise ArgumentError(
                    f"the coordinate {name!r} has type {coordinate.dtype}, which has no mean; drop it with drop_vars"
                ) from error
    return x.coords.to_dataset().drop_vars(changed).assign_coords(changed).coords


def pool_labelled(request: Request, x: xarray.DataArray, out: Any, pool: Callable[..., Any]) -> xarray.DataArray:
    request, coordinates = _by_number(request, x.dims), x.coords
    factors = dict(zip(x.dims, kernels_of(request, x.ndim), strict=True))
    if request.coarsens:
        boundary = "trim" if request.edges == "trim" else "pad"
        coordinates = _coarsened_coordinates(x, factors, boundary)  # type: ignore[assignment]
    values = pool(request, x.data, out.data if isinstance(out, xarray.DataArray) else out)
    return xarray.DataArray(values, coordinates, x.dims, x.name, dict(x.attrs))
