"""`rolling` and `coarsen` on Dask arrays. Dask moves the halos and schedules the blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.array import overlap
from dask.base import tokenize

from graph_ops import array_kinds
from graph_ops.arrays.blocks import pool_array
from graph_ops.arrays.jobs import Job, Reach, Request, job_of
from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, numpy_dtype, require_dtype
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.runtime.targets import check_target

Chunks = tuple[int, ...]


def _depth(reach: Reach) -> int:
    return max(reach.begin, reach.end) if reach.stride == 1 else 0


def _usable_chunks(chunks: Chunks, reach: Reach) -> Chunks:
    """Each starts at a whole block, and is longer than a halo, so that a border never reaches past its own chunk."""
    size, shortest = sum(chunks), max(_depth(reach) + 1, reach.stride)
    cuts = [0]
    for stop in itertools.accumulate(chunks):
        stop -= stop % reach.stride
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


def _for_chunk(job: Job, request: Request | None, block: Any) -> tuple[Job, Any]:
    """The job and its input, for a chunk of a wider type than declared. The result keeps its declared type."""
    dtype, result = dtype_name(block), job.reducer.gives[0]
    if request is not None and (result in FLOATS or dtype not in FLOATS):
        return job_of(request._replace(dtype=result), job.shape, dtype, job.is_masked), block
    with np.errstate(all="ignore"):
        narrowed = block.astype(numpy_dtype(job.dtype))
    if not np.ma.filled(
        np.isfinite(narrowed) == np.isfinite(block) if job.dtype in FLOATS else narrowed == block, True
    ).all():
        raise ArgumentTypeError(
            f"a chunk has type {dtype} and values that {job.dtype}, which the Dask array declares, cannot hold; "
            f"declare its real type with x.astype({dtype!r})"
        )
    return job, narrowed


def _pool_block(
    block: Any,
    job: Job,
    request: Request | None,
    counts: Sequence[int],
    target: str | None,
    block_id: Sequence[int] = (),
) -> Any:
    """A side that has a halo needs no border. There is no `request` for a user's reducer, whose code stays behind."""
    if dtype_name(block) != job.dtype:
        job, block = _for_chunk(job, request, block)
    reaches, kept = [], []
    for reach, count, number, size in zip(job.reaches, counts, block_id, block.shape, strict=True):
        wraps = job.mode == "wrap" and count > 1  # Dask's periodic halos have one depth for both sides
        before, after = number > 0 or wraps, number < count - 1 or wraps
        spare = [_depth(reach) - side if wraps else 0 for side in (reach.begin, reach.end)]
        kept.append(slice(spare[0], size - spare[1]))
        reaches.append(replace(reach, begin=reach.begin * (not before), end=reach.end * (not after)))
    if isinstance(block, np.ma.MaskedArray) and not job.is_masked:
        raise ArgumentError("a chunk is a masked array, but the Dask array does not say so; use dask.array.ma")
    job, memory = replace(job, reaches=tuple(reaches)), array_kinds.memory_of(block)
    return pool_array(job, memory, block[(*kept, ...)], None, target, is_worker=True)


def pool_lazily(request: Request, x: Any, out: Any, target: str | None) -> Any:
    if out is not None:
        raise ArgumentError("out is given, but a Dask array's result is lazy; write it with .store or .to_zarr")
    if any(math.isnan(size) for size in x.shape):
        raise ArgumentError(f"x has shape {x.shape}, with unknown chunk sizes; call x.compute_chunk_sizes() first")
    check_target(target)
    job = job_of(request, x.shape, dtype_name(x), isinstance(x._meta, np.ma.MaskedArray))
    values = [tensor.item() for tensor in job.parameters]
    job = replace(job, parameters=tuple(map(np.array, values)))
    conformed = x.map_blocks(partial(_conformed, dtype=x.dtype, chunks=x.chunks), meta=x._meta)
    usable = conformed.rechunk(tuple(map(_usable_chunks, x.chunks, job.reaches)))
    counts, dtype = usable.numblocks, numpy_dtype(job.reducer.gives[0])
    chunks = tuple(
        tuple(
            replace(reach, end=reach.end * (reach.stride == 1 or n == len(own) - 1)).outputs(size)
            for n, size in enumerate(own)
        )
        for reach, own in zip(job.reaches, usable.chunks, strict=True)
    )
    depths = {
        axis: _depth(reach) if job.mode == "wrap" else (reach.begin, reach.end)
        for axis, reach in enumerate(job.reaches)
        if counts[axis] > 1 and _depth(reach)
    }
    if depths:
        boundary = dict.fromkeys(depths, "periodic" if job.mode == "wrap" else "none")
        usable = overlap.overlap(usable, depths, boundary, allow_rechunk=False)
    # NumPy's repr rounds, so the parameters go into the name as Python numbers.
    name = f"{'coarsen' if request.coarsens else 'rolling'}-{tokenize(usable, repr(job), values, target)}"
    pool = partial(
        _pool_block, job=job, request=request if isinstance(request.how, str) else None, counts=counts, target=target
    )
    pooled = usable.map_blocks(pool, name=name, chunks=chunks, meta=x._meta.astype(dtype))
    return pooled if request.coarsens or 0 in x.shape else pooled.rechunk(x.chunks)
