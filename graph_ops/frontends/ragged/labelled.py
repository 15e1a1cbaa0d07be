"""Windows that the data defines, on xarray's DataArrays and Datasets. `by` and `groups` may name coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray

from graph_ops.errors import ArgumentError, naming
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.arrays.labelled import is_time_bounds, rebuilt_dataset, values_beside, values_of_out
from graph_ops.frontends.checks import is_integer
from graph_ops.frontends.ragged.columns import is_cftime
from graph_ops.frontends.ragged.pooling import RowPooling
from graph_ops.frontends.ragged.windows import RowQuery, RowWindows
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


def _looked_up(x: Any, argument: str, value: Any) -> Any:
    try:
        return x[value] if isinstance(value, str) else value
    except (KeyError, AttributeError):
        raise ArgumentError(f"{argument} names {value!r}, but the coordinates are {list(x.coords)}") from None


def _dimension(x: Any, query: RowQuery, axes: Any) -> Any:
    """It is named by the size or the axes, or else is that of the keys, the only one of times, or the first."""
    dimensions, keys = tuple(x.dims), [query.by, *(query.groups or ()), query.ids]
    own = {name for each in keys if isinstance(each, xarray.DataArray) for name in each.dims}
    times = [
        name
        for name, index in x.indexes.items()
        if name in dimensions and (index.dtype.kind in "Mm" or is_cftime(index))
    ]
    named = [*query.size] if isinstance(query.size, Mapping) else [] if axes is None else as_list(axes)
    found = named or [*own] or times * query.needs_own_times or [*dimensions[:1]]
    found = [
        dimensions[each] if is_integer(each) and -len(dimensions) <= each < len(dimensions) else each for each in found
    ]
    if len(found) != 1 or found[0] not in dimensions or not own <= {*found}:
        raise ArgumentError(
            f"the windows would lie along {[*dict.fromkeys([*found, *own])]}; it must be one of {dimensions}"
        )
    return found[0]


def _coordinates(x: Any, dimension: Any, query: RowQuery, windows: RowWindows) -> tuple[Any, Any]:
    """The result's, and its name for the dimension. As in `groupby`, whole groups are labelled by their key."""
    if query.function in ("rolling", "expanding"):
        return x.coords, dimension
    kept, labels = x.coords.to_dataset().drop_dims(dimension, errors="ignore"), windows.labels
    if labels is None:
        return kept.coords, dimension
    if labels.periods is None and query.size is not None:
        kept = x.coords.to_dataset().isel({dimension: labels.rows}, missing_dims="ignore")
    added = {getattr(each, "name", None) or "group": np.asarray(each)[labels.rows] for each in query.groups or ()}
    if labels.periods is not None:
        added[getattr(query.by, "name", None) or dimension] = labels.periods
    name = next(iter(added)) if query.size is None and len(added) == 1 else dimension
    return kept.assign_coords({key: (name, values) for key, values in added.items()}).coords, name


def pool_labelled_rows(pooling: RowPooling, arguments: ArrayArguments, arrays: Sequence[Any], out: Any) -> Any:
    x, query = arrays[0], pooling.query
    are_names = isinstance(query.groups, (list, tuple)) and all(
        isinstance(each, xarray.DataArray) or (isinstance(each, str) and (each in x.coords or "." in each))
        for each in query.groups
    )
    groups = (
        None
        if query.groups is None
        else [_looked_up(x, "groups", each) for each in (query.groups if are_names else [query.groups])]
    )
    query = query._replace(by=_looked_up(x, "by", query.by), groups=groups, ids=_looked_up(x, "ids", query.ids))
    dimension = _dimension(x, query, arguments.axes)
    query = query._replace(size=query.size[dimension] if isinstance(query.size, Mapping) else query.size)
    if query.needs_own_times and dimension in x.indexes:
        query = query._replace(by=x[dimension])
    pooling, arguments = pooling._replace(query=query), arguments._replace(is_labelled=True)
    windows = pooling.windows(arguments, np.ma.zeros(x.sizes[dimension], bool), 0)
    coordinates, name = _coordinates(x, dimension, query, windows)

    def variables_of(array: Any, into: Any) -> list[Any]:
        others = [values_beside(array, *pair) for pair in zip(arguments.array_names[1:], arrays[1:], strict=True)]
        results = pooling.over(
            windows, arguments._replace(axes=array.get_axis_num(dimension)), [array.data, *others], into
        )
        dimensions = [name if each == dimension else each for each in array.dims]
        return [xarray.Variable(dimensions, result, dict(array.attrs)) for result in as_outputs(results) or ()]

    if isinstance(x, xarray.DataArray):
        into = None if out is None else tuple(values_of_out(each, x.dims) for each in as_outputs(out) or ())
        return single_or_tuple([xarray.DataArray(each, coordinates, name=x.name) for each in variables_of(x, into)])
    variables: dict[Any, list[Any]] = {}
    keys = [getattr(each, "name", None) for each in (query.by, *(query.groups or ()), query.ids)]
    for key, array in x.data_vars.items():
        if dimension in array.dims and key not in keys and not is_time_bounds(x, key):
            with naming(f"variable {key!r}"):
                variables[key] = variables_of(array, None)
        elif dimension not in array.dims or query.function in ("rolling", "expanding"):
            variables[key] = [array.variable]
    return rebuilt_dataset(x, variables, coordinates, out)
