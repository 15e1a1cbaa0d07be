"""What every lazy call does with Dask's arrays: it checks their chunks, and chooses its own."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array
import numpy as np

from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, numpy_dtype, require_dtype
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.frontends import array_kinds
from graph_ops.frontends.inputs import read_by_numpy

Chunks = tuple[int, ...]


def usable_chunks(chunks: Chunks, halo: int, stride: int) -> Chunks:
    """Each starts at a whole block, and is longer than a halo, so that a border never reaches past its own chunk."""
    size, shortest = sum(chunks), max(halo + 1, stride)
    cuts = [0]
    for stop in itertools.accumulate(chunks):
        stop -= stop % stride
        if min(stop - cuts[-1], size - stop) >= shortest:
            cuts.append(stop)
    return tuple(stop - start for start, stop in itertools.pairwise([*cuts, size]))


def _conformed(block: Any, dtype: np.dtype[Any], chunks: Sequence[Chunks], block_id: Sequence[int] = ()) -> Any:
    """Dask declares a type and chunk sizes, but checks neither. A chunk of a narrower type is widened here."""
    block = np.asanyarray(block) if isinstance(block, np.generic | int | float) else block
    shape = tuple(lengths[number] for lengths, number in zip(chunks, block_id, strict=True))
    if not isinstance(block, np.ndarray) and array_kinds.kind_of(block) != "CuPy":
        raise ArgumentTypeError(f"a chunk is a {type_name(block)}; it must be a NumPy or CuPy array")
    if block.shape != shape:
        raise ArgumentError(f"chunk {tuple(block_id)} has shape {block.shape}, but the Dask array declares {shape}")
    if dtype.kind not in "Mm":
        require_dtype(dtype_name(block), ALL, "a chunk")
    return block.astype(dtype) if block.dtype != dtype and np.can_cast(block.dtype, dtype) else block


def narrowed(block: Any, dtype: str) -> Any:
    """A chunk of a wider type than Dask declares, in the declared type, which must hold its values."""
    with np.errstate(all="ignore"):
        converted = block.astype(numpy_dtype(dtype))
    is_kept = np.isfinite(converted) == np.isfinite(block) if dtype in FLOATS else converted == block
    if not np.ma.filled(is_kept, True).all():
        raise ArgumentTypeError(
            f"a chunk has type {dtype_name(block)} and values that {dtype}, which the Dask array declares, cannot "
            f"hold; declare its real type with x.astype({dtype_name(block)!r})"
        )
    return converted


def _from_zarr(stored: Any) -> Any:
    """Each chunk is several of the stored ones, which are often too small to be worth a task."""
    shards = getattr(stored, "shards", None)  # Zarr 2 has none
    options = {"dtype": stored.dtype, "previous_chunks": shards or stored.chunks}
    return dask.array.from_zarr(stored, chunks=dask.array.core.normalize_chunks("auto", stored.shape, **options))


def as_dask(name: str, value: Any) -> Any:
    if array_kinds.is_torch(value):
        raise ArgumentTypeError(f"{name} is a PyTorch tensor, which cannot be pooled together with a Dask array")
    if array_kinds.is_instance(value, "zarr", "Array"):
        value = _from_zarr(value)
    if not isinstance(value, dask.array.Array):
        return dask.array.from_array(value if array_kinds.is_cupy(value) else read_by_numpy(name, value))
    if any(math.isnan(size) for size in value.shape):
        raise ArgumentError(
            f"{name} has shape {value.shape}, with unknown chunk sizes; call {name}.compute_chunk_sizes() first"
        )
    return value.map_blocks(partial(_conformed, dtype=value.dtype, chunks=value.chunks), meta=value._meta)


def broadcast_like(array: Any, like: Any) -> Any:
    if isinstance(array._meta, np.ma.MaskedArray) and array.shape != like.shape:  # broadcasting would drop the mask
        parts = (broadcast_like(part(array), like) for part in (dask.array.ma.getdata, dask.array.ma.getmaskarray))
        return dask.array.ma.masked_array(*parts)
    return dask.array.broadcast_to(array, like.shape).rechunk(like.chunks)


def rechunked(result: Any, x: Any) -> Any:
    """A result of the input's shape gets the input's chunks. Any other gets regular ones, as Zarr requires."""
    if 0 in (*x.shape, *result.shape):
        return result
    if result.shape == x.shape:
        return result.rechunk(x.chunks)
    return result.rechunk(tuple(max(statistics.mode(lengths[:-1] or lengths), 1) for lengths in result.chunks))
