"""Makes a dense copy of a view in host memory, with vector shuffles and threads."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any

from graph_ops import _schedules, memo
from graph_ops.runtime.cpu import CpuKernel, cxx, hand_written
from graph_ops.runtime.memory import Memory, Storage

_LONGEST_GROUP = 16
_FEWEST_ELEMENTS = 1 << 16
_LONG_RUN_BYTES = 256  # the array's own library copies contiguous runs this long at full speed


@memo.remembered
def _kernel() -> CpuKernel:
    header = (Path(_schedules.__path__[0]) / "cpu/include/gather.h").read_text()
    source = cxx.host_primitives() + header + cxx.own_source("runtime/cpu/strided_copy.cc")
    return hand_written(["strided_copy"], source)


def _dimensions(storage: Storage) -> list[tuple[int, int]]:
    """The size and stride of each, with neighbours merged where memory allows."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(storage.shape, storage.strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def dense(memory: Memory, array: Any, threads: int) -> Any:
    """Both addresses and every size come from the arrays themselves."""
    storage = memory.storage(array)
    dimensions = _dimensions(storage)
    if memory.device is not None or not storage.is_usable or math.prod(storage.shape) < _FEWEST_ELEMENTS:
        return memory.dense(array)
    size, stride = dimensions[-1]
    if stride == storage.item_bytes and (len(dimensions) == 1 or size * stride >= _LONG_RUN_BYTES):
        return memory.dense(array)
    if size > _LONGEST_GROUP or len(dimensions) == 1:
        dimensions.append((1, 0))
    copy = memory.empty(storage.shape, storage.dtype)
    sizes, openmp = [storage.item_bytes, len(dimensions), *itertools.chain(*dimensions)], memory.openmp_threads()
    _kernel().prepare(2, sizes, threads, openmp, 0)([storage.address, memory.storage(copy).address], openmp)
    return copy
