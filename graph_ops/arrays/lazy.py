"""`rolling` and `coarsen` on Dask arrays. Dask moves the halos and schedules the blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array import overlap
from dask.base import tokenize

from graph_ops.arrays.blocks import pool_array
from graph_ops.arrays.jobs import Job, Reach, Request, job_of
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.errors import ArgumentError
from graph_ops.runtime.targets import TARGETS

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


def _pool_block(block: Any, job: Job, counts: Sequence[int], target: str | None, block_id: Sequence[int] = ()) -> Any:
    """A side that has a halo needs no border."""
    reaches, kept = [], []
    for reach, count, number, size in zip(job.reaches, counts, block_id, block.shape, strict=True):
        wraps = job.mode == "wrap" and count > 1  # Dask's periodic halos have one depth for both sides
        before, after = number > 0 or wraps, number < count - 1 or wraps
        spare = [_depth(reach) - side if wraps else 0 for side in (reach.begin, reach.end)]
        kept.append(slice(spare[0], size - spare[1]))
        reaches.append(replace(reach, begin=reach.begin * (not before), end=reach.end * (not after)))
    if isinstance(block, np.ma.MaskedArray) and not job.is_masked:
        raise ArgumentError("a chunk is a masked array, but the Dask array does not say so; use dask.array.ma")
    block = np.asanyarray(block) if isinstance(block, np.generic) else block
    return pool_array(replace(job, reaches=tuple(reaches)), block[(*kept, ...)], None, target, is_worker=True)


def pool_lazily(request: Request, x: Any, out: Any, target: str | None) -> Any:
    if out is not None:
        raise ArgumentError("out is given, but a Dask array's result is lazy; write it with .store or .to_zarr")
    if any(math.isnan(size) for size in x.shape):
        raise ArgumentError(f"x has shape {x.shape}, with unknown chunk sizes; call x.compute_chunk_sizes() first")
    if target not in (None, *TARGETS):
        raise ArgumentError(f"target is {target!r}; it must be one of {', '.join(TARGETS)}")
    job = job_of(request, x, isinstance(x._meta, np.ma.MaskedArray))
    job = replace(job, parameters=tuple(np.array(tensor.item()) for tensor in job.parameters))
    usable = x.rechunk(tuple(map(_usable_chunks, x.chunks, job.reaches)))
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
    name = f"{'coarsen' if request.coarsens else 'rolling'}-{tokenize(usable, repr(job), target)}"
    pooled = usable.map_blocks(
        _pool_block, job=job, counts=counts, target=target, name=name, chunks=chunks, meta=x._meta.astype(dtype)
    )
    return pooled if request.coarsens or 0 in x.shape else pooled.rechunk(x.chunks)
