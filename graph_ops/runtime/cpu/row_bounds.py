"""Sorts rows by key, and searches sorted runs, in host memory. NumPy takes several times as long over either."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import Array
from graph_ops.runtime.cpu import CpuKernel, gxx, hand_written
from graph_ops.runtime.plan import default_threads


@memo.remembered
def _library() -> tuple[CpuKernel, Any]:
    kernel = hand_written("row_bounds", gxx.own_source("runtime/cpu/row_bounds.cc"))
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    sort = ctypes.CFUNCTYPE(ctypes.c_bool, pointer, size, size, size, pointer, pointer, pointer)
    return kernel, sort(("sort_by_key", kernel.library))


class SortedRows(NamedTuple):
    offsets: Array  # where each key's rows start in the order, and then where the last ones end
    order: Array | None  # the rows by key, or None if they are so already
    places: Array | None  # each row's place in that order


def sorted_rows(keys: Array, count: int) -> SortedRows:
    """Rows whose key is out of range lie outside the offsets. The order is stable."""
    keys = np.require(keys, np.int32 if keys.dtype.itemsize < 4 or keys.dtype == np.int32 else np.int64, ["C", "A"])
    ends, order, places = np.zeros(count + 2, np.int32), np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    addresses = (array.ctypes.data for array in (ends, order, places))
    is_sorted = _library()[1](keys.ctypes.data, keys.itemsize, len(keys), count, *addresses)
    return SortedRows(ends[:-1], *((None, None) if is_sorted else (order, places)))


def first_from(
    values: Array, starts: Array, targets: Array, target_starts: Array, shift: Any, skips_equal: bool
) -> Array:
    """For each target, the first position in its group whose value is at least the target plus `shift`, or above that.

    The `starts` cut both arrays into groups, within which they must not fall. The values are int64 or float64.
    """
    arrays = [np.require(a, values.dtype, ["C", "A"]) for a in (values, targets)]
    arrays += [np.require(a, np.int64, ["C", "A"]) for a in (starts, target_starts)] + [
        np.empty(len(targets), np.int32)
    ]
    assert starts[-1] == len(values) and target_starts[-1] == len(targets) and len(starts) == len(target_starts)
    is_float, threads = values.dtype.kind == "f", default_threads()
    shift = struct.unpack("q", struct.pack("d", shift))[0] if is_float else min(max(shift, -(2**63)), 2**63 - 1)
    launch = _library()[0].prepare(len(arrays), [len(starts) - 1, is_float, skips_equal, shift], threads, threads, 0)
    launch([array.ctypes.data for array in arrays], 0)
    return arrays[-1]
