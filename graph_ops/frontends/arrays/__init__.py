"""`rolling`, `coarsen`, `segments` and `expanding`: windows over any axes of any array."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graph_ops import forks
from graph_ops.definitions.reducers import Reducer
from graph_ops.errors import ArgumentError, importing_for
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.arrays.arguments import ArrayArguments, as_list
from graph_ops.frontends.arrays.dates import holds_times, pool_times
from graph_ops.frontends.arrays.masked import pool_masked, writable_mask
from graph_ops.frontends.arrays.table_libraries import is_table
from graph_ops.frontends.arrays.tables import pool_table, refuse_other_tables
from graph_ops.frontends.fusing import Fused
from graph_ops.frontends.inputs import as_inputs, broadcast_inputs, read_by_numpy
from graph_ops.frontends.options import are_several, options_of
from graph_ops.frontends.ragged.pooling import RowPooling
from graph_ops.frontends.ragged.tables import pool_table_rows
from graph_ops.frontends.ragged.times import is_duration
from graph_ops.frontends.ragged.windows import RowQuery
from graph_ops.frontends.tap_arrays import read_taps, weights_like
from graph_ops.frontends.taps import as_numpy

Sizes: TypeAlias = int | Sequence[int] | Mapping[Hashable, int]
_NO_WEIGHTS: list[Any] = []
Axes: TypeAlias = Hashable | Sequence[Hashable] | None


def rolling(
    x: Any,
    how: str | Sequence[str] | Reducer,
    size: Any = None,
    *,
    by: Any = None,
    closed: str = "right",
    groups: Any = None,
    footprint: Any = None,
    weights: Any = None,
    axes: Axes = None,
    mode: str | Sequence[str] | Mapping[Hashable, str] = "shrink",
    origin: Sizes = 0,
    step: Sizes = 1,
    cval: float = 0,
    align: str = "center",
    skipna: bool = False,
    where: Any = None,
    min_count: int = 1,
    fill: float | None = None,
    q: float | Sequence[float] | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
    tune: bool = False,
) -> Any:
    """A statistic, such as "max", "mean" or "median", of a window that moves over `axes`. The shape is kept.

    The window is a box of `size`, the true elements of a `footprint`, or `weights`: an array, or a tuple with one 1-D
    array for each axis. `mode` is "shrink", which uses only real elements; "valid", which keeps only whole windows;
    or one of scipy.ndimage's: "reflect", "mirror", "nearest", "wrap" or "constant". `align` is "center" or "trailing",
    and `origin` moves the window from there. `step` computes only every so many outputs. A list of statistics, or of
    values of `q`, gives a tuple.

    `x` may be a tuple of arrays that broadcast to the first. Elements where `where` is false do not count, and a window
    with fewer than `min_count` that do gives `fill`.

    Along one axis, `size` may be a span of the coordinate `by`, such as "5min", and `closed` says which ends count. A
    window then stays within its group, if `groups` gives each row a key.
    """
    taps, weight_arrays = None, _NO_WEIGHTS
    if by is not None or groups is not None or closed != "right" or (type(size) is not int and is_duration(size)):
        unusable = {"footprint": footprint is not None, "weights": weights is not None, "step": as_list(step) != [1]}
        for name in [name for name, is_given in {**unusable, "mode": as_list(mode) != ["shrink"]}.items() if is_given]:
            raise ArgumentError(f"{name} is given, but it cannot be used with by, groups, closed or a duration")
        options = options_of(q, method, ddof, fill)
        arguments = ArrayArguments(False, how, size, axes, mode, skipna, min_count, dtype, options, 0, align, origin)
        return _pool_rows(RowQuery("rolling", size, by, groups, closed), arguments, x, where, out, target, tune)
    if footprint is not None or weights is not None:
        if _is_labelled(first := as_inputs(x)[0]):
            footprint, weights, axes = _labelled().taps_by_name(first, footprint, weights, axes)
        taps, weight_arrays = read_taps("size", size, footprint, weights, first, how)
        size = taps.shape
    options = options_of(q, method, ddof, fill)
    arguments = ArrayArguments(
        False, how, size, axes, mode, skipna, min_count, dtype, options, cval, align, origin, step, taps
    )
    return _pool(arguments, x, where, out, target, tune, weight_arrays)


def coarsen(
    x: Any,
    how: str | Sequence[str] | Reducer,
    factors: Any = None,
    *,
    by: Any = None,
    groups: Any = None,
    axes: Axes = None,
    boundary: str = "keep",
    skipna: bool = False,
    where: Any = None,
    min_count: int = 1,
    fill: float | None = None,
    q: float | Sequence[float] | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
    tune: bool = False,
) -> Any:
    """A statistic, such as "max", "mean" or "median", of each block of `factors` elements along `axes`.

    `boundary` is "keep", which reduces a ragged last block over its real elements, or "trim", which drops it.

    Along one axis, the factor may be a duration or a calendar period of the times `by`, such as "ME". With `groups`,
    each group has blocks of its own, or with no factor is one block.
    """
    options = options_of(q, method, ddof, fill)
    arguments = ArrayArguments(True, how, factors, axes, boundary, skipna, min_count, dtype, options)
    if by is not None or groups is not None or (type(factors) is not int and is_duration(factors)):
        return _pool_rows(RowQuery("coarsen", factors, by, groups), arguments, x, where, out, target, tune)
    return _pool(arguments, x, where, out, target, tune)


def segments(
    x: Any,
    how: str | Sequence[str] | Reducer,
    offsets: Any = None,
    *,
    ids: Any = None,
    count: int | None = None,
    axis: Hashable = 0,
    skipna: bool = False,
    where: Any = None,
    min_count: int = 1,
    fill: float | None = None,
    q: float | Sequence[float] | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """A statistic of each run of rows from one of `offsets` to the next, or of the rows with each of `count` `ids`.

    An empty segment gives `fill`. With `min_count=0`, its sum is 0.
    """
    options = options_of(q, method, ddof, fill)
    arguments = ArrayArguments(True, how, None, axis, "keep", skipna, min_count, dtype, options)
    query = RowQuery("segments", None, None, None, "right", False, offsets, ids, count)
    return _pool_rows(query, arguments, x, where, out, target, False)


def expanding(
    x: Any,
    how: str | Sequence[str] | Reducer,
    *,
    axis: Hashable = 0,
    reverse: bool = False,
    halflife: Any = None,
    by: Any = None,
    groups: Any = None,
    skipna: bool = False,
    where: Any = None,
    min_count: int = 1,
    fill: float | None = None,
    q: float | Sequence[float] | None = None,
    method: str = "linear",
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """A statistic of everything up to each position in its group, or with `reverse` of everything from there on.

    With a `halflife`, in rows or in the units of `by`, an element's weight halves with that distance.
    """
    options = options_of(q, method, ddof, fill)
    arguments = ArrayArguments(False, how, None, axis, "shrink", skipna, min_count, dtype, options)
    query = RowQuery("expanding", halflife, by, groups, "right", reverse)
    return _pool_rows(query, arguments, x, where, out, target, False)


def _pool_in_memory(
    arguments: ArrayArguments, arrays: Sequence[Any], out: Any, target: str | None, tune: bool, weights: Sequence[Any]
) -> Any:
    x, inputs = arrays[0], arguments.options.inputs
    parameters: list[Any] = []
    if len(arrays) > 1:
        arrays = broadcast_inputs(arguments.array_names, arrays)
    if isinstance(arguments.how, Reducer):
        text, parameters = dispatch.record(
            arguments.how, arrays[:inputs], None, len(weights) > 0 and not arguments.bounded
        )
        arguments = arguments.with_recorded(text)
    if weights:
        parameters = [*parameters, *(weights if arguments.bounded else weights_like(x, weights))]
    if isinstance(x, np.ndarray) and any(isinstance(array, np.ma.MaskedArray) for array in arrays):

        def run(with_masks: Sequence[Any], into: Any) -> Any:
            masked = arguments._replace(is_masked=len(with_masks) - len(arrays))
            return dispatch.run(masked, (*with_masks, *parameters), into, target, tune)

        return pool_masked(run, arrays, inputs, out)
    if out is None:
        return dispatch.run(arguments, (*arrays, *parameters), None, target, tune)
    result = dispatch.run(
        arguments, (*arrays, *parameters), outputs := out if isinstance(out, tuple) else (out,), target, tune
    )
    for array in (array for array in outputs if isinstance(array, np.ma.MaskedArray)):
        writable_mask(array, arrays)
        array.mask = False
    return result


def _is_in_memory(x: Any) -> bool:
    return isinstance(x, np.ndarray) or array_kinds.is_torch(x) or array_kinds.is_cupy(x)


def _is_labelled(x: Any) -> bool:
    return type(x) is not np.ndarray and array_kinds.is_labelled(x)


def _labelled() -> Any:
    with forks.postponed:
        from graph_ops.frontends.arrays import labelled
    return labelled


def _pool_several(
    arguments: ArrayArguments, arrays: Sequence[Any], out: Any, target: str | None, weights: Sequence[Any]
) -> Any:
    """They are fused, unless a mask is among the arrays."""
    if out is not None:
        raise ArgumentError("out is given, but several statistics give new arrays")

    def each_statistic(*given: Any) -> tuple[Any, ...]:
        calls = [arguments._replace(how=how, options=own) for how, own in arguments.options.for_each(arguments.how)]
        return tuple([_pool_arrays(call, given, None, target, False, weights) for call in calls])

    refuse_other_tables(arguments.array_names[0], arrays[0])
    if any(isinstance(getattr(each, "_meta", each), np.ma.MaskedArray) for each in arrays):
        return each_statistic(*arrays)
    return Fused(each_statistic, target)(
        *[read_by_numpy("x", each) if isinstance(each, list) else each for each in arrays]
    )


def _pool_arrays(
    arguments: ArrayArguments, arrays: Sequence[Any], out: Any, target: str | None, tune: bool, weights: Sequence[Any]
) -> Any:
    """The `arrays` are the inputs and then any `where`. The first one's kind is the result's.

    If the windows are `bounded`, the `weights` are the arrays of their bounds.
    """
    x = arrays[0]
    if holds_times(x) and not (_is_labelled(x) or is_table(x)):
        return pool_times(arguments, arrays, out, partial(_pool_arrays, target=target, tune=tune, weights=weights))
    if are_several(arguments.how, arguments.options) and not (_is_labelled(x) or is_table(x)):
        return _pool_several(arguments, arrays, out, target, weights)
    is_traced = array_kinds.stand_in_among(arrays) is not None and not _is_labelled(x)
    if is_traced or (_is_in_memory(x) and (len(arrays) == 1 or array_kinds.is_torch(x))):
        return _pool_in_memory(arguments, arrays, out, target, tune, weights)
    unwrapped = partial(_pool_arrays, target=target, tune=tune, weights=weights)
    if _is_labelled(x):
        return _labelled().pool_labelled(arguments, arrays, out, unwrapped)
    if is_table(x):
        return pool_table(arguments, arrays, out, unwrapped)
    if any(map(array_kinds.is_lazy, arrays)):
        with forks.postponed, importing_for("a Zarr array"):
            from graph_ops.frontends.arrays.lazy import pool_lazily
        return pool_lazily(arguments, arrays, out, target, tune, [as_numpy("weights", each) for each in weights])
    if not _is_in_memory(x):
        refuse_other_tables(arguments.array_names[0], x)
        x = read_by_numpy(arguments.array_names[0], x)
    return _pool_in_memory(arguments, [x, *arrays[1:]], out, target, tune, weights)


def _pool(
    arguments: ArrayArguments, x: Any, where: Any, out: Any, target: str | None, tune: bool, weights: Sequence[Any] = ()
) -> Any:
    if (
        type(x) is np.ndarray
        and type(arguments.how) is str
        and where is None
        and out is None
        and type(arguments.options.q) is not tuple
        and x.dtype.kind not in "Mm"
    ):
        return dispatch.run(arguments, (x, *weights_like(x, weights)) if weights else (x,), None, target, tune)
    return _pool_arrays(*_with_inputs(arguments, x, where), out, target, tune, weights)


def _with_inputs(arguments: ArrayArguments, x: Any, where: Any) -> tuple[ArrayArguments, Sequence[Any]]:
    arrays = as_inputs(x)
    arguments = arguments._replace(how=tuple(arguments.how)) if type(arguments.how) is list else arguments
    if len(arrays) > 1 or where is not None:
        options = arguments.options._replace(inputs=len(arrays), has_where=where is not None)
        arguments, arrays = arguments._replace(options=options), arrays if where is None else [*arrays, where]
    return arguments, arrays


def _pool_rows(
    query: RowQuery, arguments: ArrayArguments, x: Any, where: Any, out: Any, target: str | None, tune: bool
) -> Any:
    """Pools along one axis, by default the first, over windows that the data defines."""
    arguments, (x, *others) = _with_inputs(arguments._replace(size=None), x, where)
    if isinstance(query.size, (list, tuple)) and len(query.size) == 1:
        query = query._replace(size=query.size[0])
    pooling = RowPooling(query, partial(_pool_arrays, target=target, tune=tune), target)
    if _is_labelled(x):
        with forks.postponed:
            from graph_ops.frontends.ragged.labelled import pool_labelled_rows
        return pool_labelled_rows(pooling, arguments, [x, *others], out)
    if not (_is_in_memory(x) or array_kinds.is_lazy(x) or isinstance(x, array_kinds.ArrayStandIn)):
        if is_table(x):
            return pool_table_rows(pooling, arguments, [x, *others], out)
        refuse_other_tables(arguments.array_names[0], x)
        x = read_by_numpy(arguments.array_names[0], x)
    arguments = arguments._replace(axes=0) if arguments.axes is None else arguments
    if len(axes := arguments.pooled_axes(x.ndim)) != 1:
        raise ArgumentError(f"axes is {arguments.axes!r}, but windows that the data defines lie along one axis")
    if query.groups is not None:
        is_several = isinstance(query.groups, tuple) and all(np.ndim(each) == 1 for each in query.groups)
        pooling = pooling._replace(query=query._replace(groups=list(query.groups) if is_several else [query.groups]))
    return pooling.over(pooling.windows(arguments, x, axes[0]), arguments, [x, *others], out)
