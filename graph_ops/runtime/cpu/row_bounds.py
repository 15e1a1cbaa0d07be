"""Sorts rows by key, moves them, and searches sorted runs, in host memory. NumPy takes several times as long."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import Array
from graph_ops.runtime.cpu import CpuKernel, cxx, hand_written
from graph_ops.runtime.plan import default_threads

_ROWS_PER_THREAD = 1 << 15


@memo.remembered
def _kernel(job: str) -> CpuKernel:
    source = f"#define JOB {job}\n" + cxx.own_source("runtime/cpu/row_bounds.cc")
    return hand_written([job] * (3 if job == "Sort" else 1), source)


def _threads(rows: int) -> int:
    return min(default_threads(), rows // _ROWS_PER_THREAD + 1)


def _run(job: str, arrays: Sequence[Array | None], numbers: Sequence[int], threads: int) -> None:
    addresses = [0 if array is None else array.ctypes.data for array in arrays]
    _kernel(job).prepare(len(arrays), numbers, threads, threads, 0)(addresses, 0)


def _dense(array: Array, dtype: Any = None) -> Array:
    return np.require(array, dtype, ["C", "A"])


def sorted_by_key(keys: Array, count: int, gives_order: bool) -> tuple[Array, Array | None]:
    """Where each key's rows start in a stable order, and then end. Rows with a key out of range lie outside those.

    The second result is that order, or else each row's place in it. It is None if the rows are so already.
    """
    keys, rows = _dense(keys, keys.dtype.newbyteorder("=") if keys.dtype.kind == "i" else np.int64), len(keys)
    parts = min(_threads(rows), rows // (count + 2) + 1)
    tables, offsets = np.zeros(parts * (count + 2), np.int32), np.empty(count + 2, np.int32)
    moved, is_unsorted = np.empty(rows, np.int32), np.zeros(1, bool)
    _run("Sort", [keys, tables, offsets, moved, is_unsorted], [keys.itemsize, rows, count, parts, gives_order], parts)
    return offsets[:-1], moved if is_unsorted[0] else None


def moved(array: Array, places: Array, is_back: bool = False) -> Array:
    """Puts each element of the last axis at its place, or takes it back. `places` must come from `sorted_by_key`."""
    assert array.shape[-1] == len(places) and array.itemsize in (1, 2, 4, 8) and not array.dtype.hasobject
    source, result = _dense(array), np.empty(array.shape, array.dtype)
    numbers = [array.itemsize, len(places), array.size // max(len(places), 1), is_back]
    _run("Move", [source, places, result], numbers, _threads(array.size))
    return result


def rises_in_each_group(values: Array, starts: Array) -> bool:
    """The values are int64 or float64. Equal ones count as rising."""
    assert starts[-1] == len(values)
    arrays = [_dense(values), _dense(starts, np.int64), falls := np.zeros(1, bool)]
    _run("Check", arrays, [len(starts) - 1, values.dtype.kind == "f"], _threads(len(values)))
    return not falls[0]


def first_from(
    values: Array | None, starts: Array, shift: Any, skips_equal: bool, targets: tuple[Array, Array] | None = None
) -> Array:
    """For each value, the first position in its group whose value is at least that plus `shift`, or else above it.

    `starts` cuts the values into groups, within which they must not fall. They are int64 or float64, or with None are
    their positions. Other `targets` may be sought instead, with starts of their own.
    """
    values = None if values is None else _dense(values)
    wanted, wanted_starts = (
        (values, starts) if values is None or not targets else (_dense(targets[0], values.dtype), targets[1])
    )
    assert values is None or (wanted is not None and (starts[-1], wanted_starts[-1]) == (len(values), len(wanted)))
    is_float, found = values is not None and values.dtype.kind == "f", np.empty(wanted_starts[-1], np.int32)
    shift = struct.unpack("q", struct.pack("d", shift))[0] if is_float else min(max(shift, -(2**63)), 2**63 - 1)
    arrays = [values, wanted, _dense(starts, np.int64), _dense(wanted_starts, np.int64), found]
    _run("Search", arrays, [len(starts) - 1, is_float, skips_equal, shift], _threads(len(found)))
    return found
