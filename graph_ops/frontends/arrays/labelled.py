"""`rolling` and `coarsen` on xarray's DataArrays and Datasets, by the names of their dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import xarray

from graph_ops.errors import ArgumentError, ArgumentTypeError, naming, one_line, type_name
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.checks import as_python, is_integer
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple

_DEFAULTS = {"edges": "shrink", "origin": 0, "step": 1}  # of the arguments that may name only some dimensions


def taps_by_name(x: Any, footprint: Any, weights: Any, axes: Any) -> tuple[Any, Any, Any]:
    """The three arguments, with a footprint or weights that name dimensions of `x` put in the order of the axes."""
    name, given = ("weights", weights) if footprint is None else ("footprint", footprint)
    if isinstance(given, tuple) and all(isinstance(each, xarray.DataArray) and each.ndim == 1 for each in given):
        names = [each.dims[0] for each in given]
    else:
        names = list(given.dims if isinstance(given, xarray.DataArray) else given if isinstance(given, Mapping) else ())
    dimensions = tuple(x.dims)
    if not set(names) & set(dimensions) and not isinstance(given, Mapping):  # such as "window", which is only a label
        return footprint, weights, axes
    if axes is None:
        axes = pooled = [dimension for dimension in dimensions if dimension in names]
    else:
        numbered = _by_number(ArrayArguments(False, "", None, axes, "shrink"), dimensions)
        pooled = [dimensions[number] for number in numbered.pooled_axes(len(dimensions))]
    if len(names) != len(pooled) or set(names) != set(pooled):
        raise ArgumentError(f"{name} lies along {names}, but the pooled dimensions are {pooled}, of {dimensions}")
    if isinstance(given, xarray.DataArray):
        given = given.transpose(*pooled).data
    elif name == "footprint":
        raise ArgumentTypeError(f"footprint is a {type_name(given)}; it must be one array")
    else:
        by_name = given if isinstance(given, Mapping) else dict(zip(names, given, strict=True))
        given = tuple(each.data if isinstance(each, xarray.DataArray) else each for each in map(by_name.get, pooled))
    return (None, given, axes) if footprint is None else (given, weights, axes)


def _by_number(arguments: ArrayArguments, dimensions: tuple[Any, ...]) -> ArrayArguments:
    name, axes, size = "axes", arguments.axes, arguments.size
    if isinstance(size, Mapping):
        if axes is not None:
            raise ArgumentError(
                f"axes is {axes!r}, but {arguments.size_name} names the dimensions already; leave it out"
            )
        name, axes, size = arguments.size_name, list(size), list(size.values())
    axes = list(dimensions) if axes is None else axes
    for axis in as_list(axes):
        if axis not in dimensions and not is_integer(axis):
            raise ArgumentError(f"{name} names {axis!r}, but the dimensions are {dimensions}")
    numbers = [dimensions.index(axis) if axis in dimensions else axis for axis in as_list(axes)]
    if len({number % max(len(dimensions), 1) for number in numbers}) < len(numbers):
        raise ArgumentError(f"{name} names {axes!r}, which repeats a dimension")
    arguments = arguments._replace(axes=numbers, size=size)
    pooled = [dimensions[number] for number in arguments.pooled_axes(len(dimensions))]
    for field, default in _DEFAULTS.items():
        if isinstance(given := getattr(arguments, field), Mapping):
            if unknown := [key for key in given if key not in pooled]:
                raise ArgumentError(
                    f"{field.replace('edges', 'mode')} names {unknown[0]!r}, but the pooled dimensions are {pooled}"
                )
            changes: dict[str, Any] = {field: [given.get(dimension, default) for dimension in pooled]}
            arguments = arguments._replace(**changes)
    return arguments


def _for_variable(arguments: ArrayArguments, pooled: list[Any], dimensions: tuple[Any, ...]) -> ArrayArguments:
    """The arguments for a variable that has these dimensions, which may be only some of the `pooled` ones."""
    kept = [number for number, dimension in enumerate(pooled) if dimension in dimensions]
    if arguments.taps and len(kept) < len(pooled):
        raise ArgumentError(
            f"it has the dimensions {dimensions}, but the {arguments.taps.name} must lie along {pooled}"
        )
    given = {field: as_python(getattr(arguments, field)) for field in ("size", *_DEFAULTS)}
    changes: dict[str, Any] = {
        field: [value[n] for n in kept] for field, value in given.items() if isinstance(value, (list, tuple))
    }
    arguments = arguments._replace(axes=[dimensions.index(pooled[number]) for number in kept], **changes)
    if len(kept) == len(pooled) or not is_integer(arguments.min_count):
        return arguments
    taps = math.prod(axis.kernel for axis in arguments.axis_windows(len(dimensions)))
    return arguments._replace(min_count=min(arguments.min_count, taps))  # as in xarray: it has a smaller window


def _coarsened_labels(labels: Any, windows: Mapping[Any, int], keeps_rest: bool, how: str = "mean") -> Any:
    """xarray averages the labels, which may be dates of any calendar.

    It cannot pad dates, so a ragged last block is averaged separately. Nor can it average dates that have a time zone,
    so those are averaged in UTC.
    """
    if zone := getattr(labels.dtype, "tz", None):
        in_utc = xarray.Variable(labels.dims, labels.to_index().tz_convert(None), labels.attrs)
        averaged = _coarsened_labels(in_utc, windows, keeps_rest, how)
        return xarray.Variable(labels.dims, averaged.to_index().tz_localize("UTC").tz_convert(zone), labels.attrs)
    for dimension, factor in windows.items():
        whole = labels.sizes[dimension] // factor * factor
        if keeps_rest and (rest := labels.sizes[dimension] - whole):
            parts = [(slice(whole), factor)] * bool(whole) + [(slice(whole, None), rest)]
            averaged = [
                _coarsened_labels(labels[{dimension: at}], {**windows, dimension: n}, True, how) for at, n in parts
            ]
            return averaged[0].concat(averaged, dimension)
    return labels.to_base_variable().coarsen(windows, how, "trim")


def _coarsened_coordinates(x: Any, factors: Mapping[Any, int], keeps_rest: bool) -> Any:
    changed = {}
    for name, coordinate in x.coords.items():
        if windows := {dimension: factors[dimension] for dimension in coordinate.dims if factors[dimension] > 1}:
            try:
                changed[name] = _coarsened_labels(coordinate.variable, windows, keeps_rest)
            except (TypeError, ValueError) as error:
                raise ArgumentError(
                    f"the coordinate {name!r} has type {coordinate.dtype}, which has no mean; drop it with drop_vars"
                ) from error
    return x.coords.to_dataset().drop_vars(changed).assign_coords(changed).coords


def is_time_bounds(x: Any, name: Any) -> bool:
    """Whether a Dataset's variable holds the dates that its rows cover, which label them as a coordinate does."""
    array, named = (
        x[name],
        (labels.attrs.get("bounds") or labels.encoding.get("bounds") for labels in x.coords.values()),
    )
    holds_dates = array.dtype.kind in "Mm" or (array.dtype == object and hasattr(array, "dt"))
    return holds_dates and (name in named or str(name).endswith(("_bnds", "_bounds")))


def _pooled_bounds(arguments: ArrayArguments, bounds: Any, kept: Mapping[Any, slice]) -> Any:
    """`coarsen` gives what xarray's does, or the mean for a statistic that dates lack."""
    kept = {dimension: kept[dimension] for dimension in bounds.dims if dimension in kept}
    if not (arguments.coarsens and kept):
        return bounds[kept]
    steps = {dimension: rows.step for dimension, rows in kept.items()}
    how = arguments.how if arguments.how in ("max", "min") else "mean"
    return _coarsened_labels(bounds, steps, arguments.edges != "trim", how)


def values_of_out(out: Any, dimensions: tuple[Any, ...]) -> Any:
    if not isinstance(out, xarray.DataArray):
        return out
    if set(out.dims) != set(dimensions):
        raise ArgumentError(f"out has the dimensions {out.dims}, but the result has {dimensions}")
    return out.data.transpose(out.get_axis_num(dimensions))


def values_beside(x: Any, name: str, other: Any) -> Any:
    """Another array's values, with its dimensions placed as those of `x` are. Their labels must agree."""
    if isinstance(other, xarray.Dataset):
        if x.name not in other.data_vars:
            raise ArgumentError(f"{name} is a Dataset that has no variable {x.name!r}")
        other = other[x.name]
    if not isinstance(other, xarray.DataArray):
        return other
    if not set(other.dims) <= set(x.dims):
        raise ArgumentError(f"{name} has the dimensions {other.dims}, which do not broadcast to {x.dims}")
    try:
        xarray.align(x, other, join="exact", copy=False)
    except ValueError as error:
        raise ArgumentError(f"{name} does not have the input's labels: {one_line(error)}") from None
    variable: Any = other.variable
    return variable.set_dims(x.dims).data


def pool_labelled(arguments: ArrayArguments, arrays: Sequence[Any], out: Any, pool: Callable[..., Any]) -> Any:
    """A Dataset's variables are pooled along the dimensions that they have. Those with none pass through."""
    x = arrays[0]

    def results_of(call: ArrayArguments, array: Any, into: Any) -> Sequence[Any]:
        others = map(partial(values_beside, array), call.array_names[1:], arrays[1:])
        return as_outputs(pool(call, [array.data, *others], into)) or ()

    dimensions = tuple(x.dims)
    arguments = _by_number(arguments, dimensions)._replace(is_labelled=True)
    strides = {
        name: axis.stride for name, axis in zip(dimensions, arguments.axis_windows(len(dimensions)), strict=True)
    }
    labels = zip(dimensions, arguments.labels([x.sizes[name] for name in dimensions]), strict=True)
    kept = {name: rows for name, rows in labels if rows != slice(0, x.sizes[name], 1)}
    if arguments.coarsens:
        coordinates = _coarsened_coordinates(x, strides, arguments.edges != "trim")
    else:
        coordinates = x.coords.to_dataset().isel(kept, missing_dims="ignore").coords if kept else x.coords
    if isinstance(x, xarray.DataArray):
        into = None if out is None else tuple(values_of_out(each, dimensions) for each in as_outputs(out) or ())
        results = results_of(arguments, x, into)
        return single_or_tuple(
            [xarray.DataArray(result, coordinates, x.dims, x.name, dict(x.attrs)) for result in results]
        )
    pooled = [dimensions[number] for number in arguments.pooled_axes(len(dimensions))]
    variables: dict[Any, list[Any]] = {}
    for name, array in x.data_vars.items():
        variables[name] = [array.variable]
        if is_time_bounds(x, name):
            variables[name] = [_pooled_bounds(arguments, array.variable, kept)]
        elif set(pooled).intersection(array.dims):
            with naming(f"variable {name!r}"):
                results = results_of(_for_variable(arguments, pooled, array.dims), array, None)
            variables[name] = [xarray.Variable(array.dims, result, dict(array.attrs)) for result in results]
    return rebuilt_dataset(x, variables, coordinates, out)


def rebuilt_dataset(x: Any, variables: Mapping[Any, Sequence[Any]], coordinates: Any, out: Any) -> Any:
    """One for each statistic. A variable has a result for each, or one for all."""
    if out is not None:
        raise ArgumentError("out is given, but a Dataset has a result for each variable; pool them one at a time")
    each_result = (
        {name: results_of_name[number % len(results_of_name)] for name, results_of_name in variables.items()}
        for number in range(max(map(len, variables.values()), default=1))
    )
    return single_or_tuple([xarray.Dataset(by_name, coordinates, dict(x.attrs)) for by_name in each_result])
