"""`rolling` and `coarsen` on Dask arrays. Dask moves the halos and schedules the blocks."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.array import overlap
from dask.base import tokenize

from graph_ops.definitions.dtypes import FLOATS, dtype_name, numpy_dtype
from graph_ops.definitions.problems import fills_of, reducer_of
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.reducers.resolve import value_count
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError
from graph_ops.frontends import dispatch
from graph_ops.frontends.arrays.arguments import ArrayArguments, in_memory_order
from graph_ops.frontends.arrays.masked import pool_masked
from graph_ops.frontends.dask_arrays import as_dask, broadcast_like, narrowed, rechunked, usable_chunks
from graph_ops.frontends.inputs import check_other
from graph_ops.runtime.memory.outputs import single_or_tuple
from graph_ops.runtime.prepared import prepared
from graph_ops.runtime.targets import check_target


def _is_valid(axis: AxisWindow) -> bool:
    """Whether it has only the windows that lie wholly inside."""
    return not (axis.mode or axis.begin or axis.end)


def _output_chunks(axis: AxisWindow, lengths: Sequence[int]) -> tuple[int, ...]:
    added = _halo(axis)[1] * _is_valid(axis)
    return tuple(max(axis.output_size(n + added * (place < len(lengths))), 0) for place, n in enumerate(lengths, 1))


def _halo(axis: AxisWindow) -> tuple[int, int]:
    """How far a chunk's windows reach into the chunk before it, and into the one after it."""
    return (
        axis.border
        if axis.mode
        else (0, max(axis.kernel - axis.stride, 0))
        if _is_valid(axis)
        else (axis.begin, axis.end)
    )


def _with_halo(axis: AxisWindow, before: bool, after: bool) -> AxisWindow:
    """The window of a chunk that was given real elements on these sides, where it then needs no padding or border."""
    if _is_valid(axis):
        return axis
    begin, end = (0 if is_given else length for length, is_given in zip(_halo(axis), (before, after), strict=True))
    return axis._replace(border=(begin, end)) if axis.mode else axis._replace(begin=begin, end=end)


class _ChunkArguments(NamedTuple):
    block_request: Request

    def key(self) -> tuple[Any, ...]:
        return "chunk", self.block_request.key()

    def request(self, arrays: Sequence[Any]) -> Request:
        return in_memory_order(self.block_request, arrays[0])


def _as_declared(block: Any, dtype: str, reduction: Reduction) -> Any:
    """A built-in statistic of one input can pool a wider chunk, unless that puts fractions in an integer result."""
    if isinstance(block, np.ma.MaskedArray) and not reduction.is_masked:
        raise ArgumentError("a chunk is a masked array, but the Dask array does not say so; use dask.array.ma")
    has_fractions = dtype_name(block) in FLOATS and reduction.result_dtype not in FLOATS
    must_match = reduction.text or reduction.other_dtypes or has_fractions or dtype == "bool"
    return narrowed(block, dtype) if dtype_name(block) != dtype and must_match else block


def _pool_block(
    *blocks: Any,
    request: Request,
    dtypes: Sequence[str],
    parameters: Sequence[Any],
    counts: Sequence[int],
    target: str | None,
    tune: bool,
    block_id: Sequence[int] = (),
) -> Any:
    """Pools one chunk with its halos. The request is the whole array's, and `dtypes` are those that Dask declares."""
    reduction, axes, kept = request.reduction, [], []
    for axis, count, number, size in zip(request.window.axes, counts, block_id, blocks[0].shape, strict=True):
        wraps = axis is not None and axis.mode == "wrap" and count > 1
        # Dask's periodic halos have one depth for both sides, so one of them may be too long.
        spare = [max(axis.border) - side for side in axis.border] if axis and wraps else [0, 0]
        kept.append(slice(spare[0], size - spare[1]))
        axes.append(axis and _with_halo(axis, number > 0 or wraps, number < count - 1 or wraps))
    arguments = _ChunkArguments(request._replace(window=request.window._replace(axes=tuple(axes))))
    given = [_as_declared(block, dtype, reduction)[(*kept, ...)] for block, dtype in zip(blocks, dtypes, strict=True)]
    memory = dispatch.memory_of(given[0])

    def run(sources: Sequence[Any], out: None) -> Any:
        arrays = *sources, *parameters
        return single_or_tuple(prepared(arguments, memory, arrays, target, tune, is_worker=True)(memory, arrays))

    def run_with_one_mask(sources: Sequence[Any], out: None) -> Any:
        """Chunks share a kernel, although any of them may lack a mask."""
        masks = slice(reduction.inputs, len(sources) - reduction.has_where)
        merged = functools.reduce(np.logical_or, sources[masks])
        return run([*sources[: masks.start], merged, *sources[masks.stop :]], out)

    with memory.current():
        return (
            pool_masked(run_with_one_mask, given, reduction.inputs, None) if reduction.is_masked else run(given, None)
        )


def _whole_request(arguments: ArrayArguments, inputs: Sequence[Any], parameters: int) -> Request:
    """The request, with everything that could differ between chunks fixed, so that they all share one kernel."""
    x, request = inputs[0], arguments.request_for(inputs, parameters)
    window, reducer = request.window, reducer_of(request, dtype_name(x), x.shape)
    fills_of(request, dtype_name(x))  # so that a bad value is reported now, and not when a chunk is computed
    unpooled = itertools.takewhile(lambda pair: pair[0] is None, zip(window.axes[::-1], x.numblocks[::-1], strict=True))
    return request._replace(
        window=window._replace(most_fixed_channels=0) if any(count > 1 for _, count in unpooled) else window,
        reduction=request.reduction._replace(result_dtype=reducer.result_dtypes[0]),
        taps=window.tap_count(x.shape),
    )


def _with_halos(x: Any, axes: Sequence[AxisWindow]) -> Any:
    halos = {number: _halo(axis) for number, axis in enumerate(axes) if x.numblocks[number] > 1 and any(_halo(axis))}
    depths = {number: max(halo) if axes[number].mode == "wrap" else halo for number, halo in halos.items()}
    boundaries = {number: "periodic" if axes[number].mode == "wrap" else "none" for number in halos}
    return overlap.overlap(x, depths, boundaries, allow_rechunk=False) if halos else x


def pool_lazily(
    arguments: ArrayArguments, given: Sequence[Any], out: Any, target: str | None, tune: bool, weights: Sequence[Any]
) -> Any:
    if out is not None:
        raise ArgumentError("out is given, but a Dask array's result is lazy; write it with .store or .to_zarr")
    check_target(target)
    arrays = [*map(as_dask, arguments.array_names, given)]
    for number in range(1, len(arrays)):
        check_other(arguments.array_names, number, arrays)
    x, inputs, text, parameters = arrays[0], arrays[: arguments.options.inputs], "", list[Any]()
    if isinstance(arguments.how, Reducer):
        text, parameters = dispatch.record_for_host(arguments.how, inputs, None, bool(weights))
    parameters += [each.copy() for each in weights]
    metas = [array._meta for array in arrays if isinstance(array._meta, np.ma.MaskedArray)]
    request = _whole_request(arguments._replace(text=text, is_masked=bool(metas)), inputs, len(parameters))
    axes = [axis or AxisWindow() for axis in request.window.axes]
    usable = x.rechunk(tuple(usable_chunks(n, max(_halo(a)), a.stride) for n, a in zip(x.chunks, axes, strict=True)))
    chunks = tuple(map(_output_chunks, axes, usable.chunks))
    blocks = [_with_halos(each, axes) for each in (usable, *(broadcast_like(array, usable) for array in arrays[1:]))]
    name = f"{'coarsen' if arguments.coarsens else 'rolling'}-{tokenize(blocks, repr(request), parameters, target)}"
    dtypes, counts = [*map(dtype_name, arrays)], usable.numblocks
    pool = partial(
        _pool_block, request=request, dtypes=dtypes, parameters=parameters, counts=counts, target=target, tune=tune
    )
    meta = (
        (metas or [x._meta])[0]
        .astype(numpy_dtype(request.reduction.result_dtype))
        .reshape((0,) * x.ndim or x._meta.shape)
    )
    results = [dask.array.map_blocks(pool, *blocks, name=name, chunks=chunks, meta=meta)]
    if (count := value_count(request.reduction, dtypes[0])) > 1:
        results = [results[0].map_blocks(operator.itemgetter(number), meta=meta) for number in range(count)]
    return single_or_tuple([rechunked(result, x) for result in results])
