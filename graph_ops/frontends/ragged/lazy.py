"""Windows that the data defines, on Dask arrays. Each task takes the rows that some consecutive windows cover."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array
import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError
from graph_ops.frontends.arrays.arguments import ArrayArguments
from graph_ops.frontends.dask_arrays import as_dask, broadcast_like, rechunked
from graph_ops.frontends.inputs import check_other
from graph_ops.frontends.ragged.windows import RowWindows
from graph_ops.runtime.memory.outputs import as_outputs, single_or_tuple


class _Part(NamedTuple):
    rows: slice
    windows: RowWindows  # over those rows
    kept: slice  # of their results


def _segment_parts(windows: RowWindows, offsets: Array, cuts: Array) -> Iterator[_Part]:
    count = len(offsets) - 1
    for low, high in itertools.pairwise(np.unique([0, *np.searchsorted(offsets[:-1], cuts[1:-1]), count]).tolist()):
        part = RowWindows(windows.axis._replace(bins=high - low), (offsets[low : high + 1] - offsets[low],))
        yield _Part(slice(offsets[low], offsets[high]), part, slice(0, high - low))


def _moving_parts(windows: RowWindows, cuts: Array) -> Iterator[_Part]:
    """A part has at least as many outputs as it reads other rows, so that long windows repeat little work."""
    bounds = windows.bounds
    ends, start = windows.arrays[: len(windows.arrays) - bool(bounds.decay)], 0
    for stop in cuts[1:].tolist():
        low = min(int(ends[0][start]), start)
        high = max(int(ends[1][stop - 1]), stop) if ends[1:] else stop
        if stop == cuts[-1] or high - low <= 2 * (stop - start):
            arrays = [np.clip(each[low:high] - low, 0, high - low) for each in ends]
            arrays += [
                each if bounds.decay == "constant" else each[low : high + 1] for each in windows.arrays[len(ends) :]
            ]
            yield _Part(slice(low, high), RowWindows(windows.axis, tuple(arrays)), slice(start - low, stop - low))
            start = stop


def _parts(windows: RowWindows, chunks: Sequence[int]) -> list[_Part]:
    bounds = windows.bounds
    cuts, rows = np.unique(np.cumsum([0, *chunks])), sum(chunks)
    whole = [_Part(slice(0, rows), RowWindows(windows.axis, windows.arrays), slice(0, windows.axis.output_size(rows)))]
    if bounds.kind == "offsets":
        offsets = np.array(windows.arrays[0])
        # Wrong offsets are left whole, so that the kernel reports their position.
        is_valid = offsets[0] >= 0 and offsets[-1] <= rows and (np.diff(offsets) >= 0).all()
        return [*_segment_parts(windows, offsets, cuts)] * bool(is_valid) or whole
    return [*_moving_parts(windows, cuts)] or whole if bounds.kind in ("spans", "trailing") else whole


def _pool_block(*blocks: Any, part: _Part, axis: int, arguments: ArrayArguments, pool: Callable[..., Any]) -> Any:
    results = as_outputs(pool(part.windows, arguments, blocks, None)) or ()
    return tuple(result[(*[slice(None)] * axis, part.kept)] for result in results)


def pool_rows_lazily(
    windows: RowWindows, arguments: ArrayArguments, given: Sequence[Any], out: Any, pool: Callable[..., Any]
) -> Any:
    if out is not None:
        raise ArgumentError("out is given, but a Dask array's result is lazy; write it with .store or .to_zarr")
    x, *others = arrays = [*map(as_dask, arguments.array_names, given)]
    for number in range(1, len(arrays)):
        check_other(arguments.array_names, number, arrays)
    (axis,), arguments = arguments.pooled_axes(x.ndim), arguments._replace(how=copy.deepcopy(arguments.how))
    bounds = windows.bounds
    # A call on no rows checks the arguments now, and gives the results' types.
    empty = RowWindows(windows.axis._replace(bins=0), tuple(map(np.zeros, bounds.shapes(0, 0), bounds.dtypes)))
    metas = as_outputs(pool(empty, arguments, [each._meta.reshape((0,) * x.ndim) for each in arrays], None)) or ()
    pieces, before = [], [slice(None)] * axis
    for part in _parts(windows._replace(arrays=tuple(map(np.array, windows.arrays))), x.chunks[axis]):
        rows = x[(*before, part.rows)]
        is_longer = rows.shape[axis] > 2 * max(x.chunks[axis]) and rows.size
        rows = rows.rechunk({n: -1 if n == axis else "auto" if is_longer else None for n in range(x.ndim)})
        blocks = [rows, *(broadcast_like(each, x)[(*before, part.rows)].rechunk(rows.chunks) for each in others)]
        chunks = (*rows.chunks[:axis], (part.kept.stop - part.kept.start,), *rows.chunks[axis + 1 :])
        task = partial(_pool_block, part=part, axis=axis, arguments=arguments, pool=pool)
        pieces.append(dask.array.map_blocks(task, *blocks, chunks=chunks, meta=metas[0]))
    results = (
        dask.array.concatenate([piece.map_blocks(operator.itemgetter(number), meta=meta) for piece in pieces], axis)
        for number, meta in enumerate(metas)
    )
    return single_or_tuple([rechunked(result, x) for result in results])
