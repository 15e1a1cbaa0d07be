"""`rolling` and `coarsen` on Dask arrays. Dask moves the halos and schedules the blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.array import overlap
from dask.base import tokenize

from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, numpy_dtype, require_dtype
from graph_ops.definitions.problems import fill_of, reducer_of
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.requests import Request
from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.arrays.arguments import ArrayArguments, in_memory_order
from graph_ops.frontends.arrays.masked import pool_masked
from graph_ops.runtime.memory.outputs import single_or_tuple
from graph_ops.runtime.prepared import prepared
from graph_ops.runtime.targets import check_target

Chunks = tuple[int, ...]


def _halo(axis: AxisWindow) -> tuple[int, int]:
    """How far a chunk's windows reach into the chunk before it, and into the one after it."""
    return axis.border if axis.mode else (axis.begin, axis.end)


def _with_halo(axis: AxisWindow, before: bool, after: bool) -> AxisWindow:
    """The window of a chunk that was given real elements on these sides, where it then needs no padding or border."""
    begin, end = (0 if is_given else length for length, is_given in zip(_halo(axis), (before, after), strict=True))
    return axis._replace(border=(begin, end)) if axis.mode else axis._replace(begin=begin, end=end)


def _usable_chunks(chunks: Chunks, axis: AxisWindow) -> Chunks:
    """Each starts at a whole block, and is longer than a halo, so that a border never reaches past its own chunk."""
    size, shortest = sum(chunks), max(max(_halo(axis)) + 1, axis.stride)
    cuts = [0]
    for stop in itertools.accumulate(chunks):
        stop -= stop % axis.stride
        if min(stop - cuts[-1], size - stop) >= shortest:
            cuts.append(stop)
    return tuple(stop - start for start, stop in itertools.pairwise([*cuts, size]))


def _conformed(block: Any, dtype: np.dtype[Any], chunks: Sequence[Chunks], block_id: Sequence[int] = ()) -> Any:
    """Dask declares a type and chunk sizes, but checks neither. A chunk of a narrower type is widened here."""
    block = np.asanyarray(block) if isinstance(block, np.generic | int | float) else block
    shape = tuple(own[number] for own, number in zip(chunks, block_id, strict=True))
    if not isinstance(block, np.ndarray) and array_kinds.kind_of(block) != "CuPy":
        raise ArgumentTypeError(f"a chunk is a {type_name(block)}; it must be a NumPy or CuPy array")
    if block.shape != shape:
        raise ArgumentError(f"chunk {tuple(block_id)} has shape {block.shape}, but the Dask array declares {shape}")
    require_dtype(dtype_name(block), ALL, "a chunk")
    return block.astype(dtype) if block.dtype != dtype and np.can_cast(block.dtype, dtype) else block


def _narrowed(block: Any, dtype: str) -> Any:
    """A chunk of a wider type than Dask declares, in the declared type, which must hold its values."""
    with np.errstate(all="ignore"):
        narrowed = block.astype(numpy_dtype(dtype))
    is_kept = np.isfinite(narrowed) == np.isfinite(block) if dtype in FLOATS else narrowed == block
    if not np.ma.filled(is_kept, True).all():
        raise ArgumentTypeError(
            f"a chunk has type {dtype_name(block)} and values that {dtype}, which the Dask array declares, cannot "
            f"hold; declare its real type with x.astype({dtype_name(block)!r})"
        )
    return narrowed


class _ChunkArguments(NamedTuple):
    own: Request

    def key(self) -> tuple[Any, ...]:
        return "chunk", self.own.key()

    def request(self, arrays: Sequence[Any]) -> Request:
        return in_memory_order(self.own, arrays[0])


def _pool_block(
    block: Any,
    request: Request,
    dtype: str,
    parameters: Sequence[Any],
    counts: Sequence[int],
    target: str | None,
    block_id: Sequence[int] = (),
) -> Any:
    """Pools one chunk with its halos. The request is the whole array's, and `dtype` is the type that Dask declares."""
    reduction, axes, kept = request.reduction, [], []
    # A built-in statistic can pool a wider chunk as it is, unless that would put fractions in an integer result.
    if dtype_name(block) != dtype and (
        reduction.text or (dtype_name(block) in FLOATS and reduction.result_dtype not in FLOATS)
    ):
        block = _narrowed(block, dtype)
    if isinstance(block, np.ma.MaskedArray) and not reduction.is_masked:
        raise ArgumentError("a chunk is a masked array, but the Dask array does not say so; use dask.array.ma")
    for axis, count, number, size in zip(request.window.axes, counts, block_id, block.shape, strict=True):
        wraps = axis is not None and axis.mode == "wrap" and count > 1
        # Dask's periodic halos have one depth for both sides, so one of them may be too long.
        spare = [max(axis.border) - side for side in axis.border] if axis and wraps else [0, 0]
        kept.append(slice(spare[0], size - spare[1]))
        axes.append(axis and _with_halo(axis, number > 0 or wraps, number < count - 1 or wraps))
    arguments = _ChunkArguments(request._replace(window=request.window._replace(axes=tuple(axes))))
    block, memory = block[(*kept, ...)], dispatch.memory_of(block)

    def run(sources: Sequence[Any], out: None) -> Any:
        arrays = *sources, *map(memory.from_numpy, parameters)
        return single_or_tuple(prepared(arguments, memory, arrays, target, False, is_worker=True)(memory, arrays))

    with memory.current():
        return pool_masked(run, block, None) if reduction.is_masked else run([block], None)


def _whole_request(arguments: ArrayArguments, x: Any, parameters: int) -> Request:
    """The request, with everything that could differ between chunks fixed, so that they all share one kernel."""
    request = arguments.request_for(x.shape, dtype_name(x), parameters)
    window, reducer = request.window, reducer_of(request, dtype_name(x), x.shape)
    fill_of(window, dtype_name(x))  # so that a bad value is reported now, and not when a chunk is computed
    unpooled = itertools.takewhile(lambda pair: pair[0] is None, zip(window.axes[::-1], x.numblocks[::-1], strict=True))
    return request._replace(
        window=window._replace(most_fixed_channels=0) if any(count > 1 for _, count in unpooled) else window,
        reduction=request.reduction._replace(result_dtype=reducer.result_dtypes[0]),
        taps=window.tap_count(x.shape),
    )


def pool_lazily(arguments: ArrayArguments, x: Any, out: Any, target: str | None, weights: Sequence[Any]) -> Any:
    if out is not None:
        raise ArgumentError("out is given, but a Dask array's result is lazy; write it with .store or .to_zarr")
    if any(math.isnan(size) for size in x.shape):
        raise ArgumentError(f"x has shape {x.shape}, with unknown chunk sizes; call x.compute_chunk_sizes() first")
    check_target(target)
    text, parameters = (
        dispatch.record_for_host(arguments.how, x, None, bool(weights))
        if isinstance(arguments.how, Reducer)
        else ("", [])
    )
    parameters += [each.copy() for each in weights]
    arguments = arguments._replace(text=text, is_masked=isinstance(x._meta, np.ma.MaskedArray))
    request = _whole_request(arguments, x, len(parameters))
    axes = [axis or AxisWindow() for axis in request.window.axes]
    conformed = x.map_blocks(partial(_conformed, dtype=x.dtype, chunks=x.chunks), meta=x._meta)
    usable = conformed.rechunk(tuple(map(_usable_chunks, x.chunks, axes)))
    chunks = tuple(
        tuple(max(axis.output_size(n), 0) for n in own) for axis, own in zip(axes, usable.chunks, strict=True)
    )
    counts = usable.numblocks
    halos = {number: _halo(axis) for number, axis in enumerate(axes) if counts[number] > 1 and any(_halo(axis))}
    if halos:
        depths = {number: max(halo) if axes[number].mode == "wrap" else halo for number, halo in halos.items()}
        boundaries = {number: "periodic" if axes[number].mode == "wrap" else "none" for number in halos}
        usable = overlap.overlap(usable, depths, boundaries, allow_rechunk=False)
    name = f"{'coarsen' if arguments.coarsens else 'rolling'}-{tokenize(usable, repr(request), parameters, target)}"
    pool = partial(
        _pool_block, request=request, dtype=dtype_name(x), parameters=parameters, counts=counts, target=target
    )
    meta = x._meta.astype(numpy_dtype(request.reduction.result_dtype))
    pooled = usable.map_blocks(pool, name=name, chunks=chunks, meta=meta)
    return pooled if arguments.coarsens or pooled.shape != x.shape or 0 in x.shape else pooled.rechunk(x.chunks)
