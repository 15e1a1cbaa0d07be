"""The gradient of a border. Each position in it repeats a stored element, which receives that position's gradient.

A gradient kernel writes one array for the input and its border together. The border is added into the interior, and the
interior is then moved to the front of the same memory, so nothing of the input's size is copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.specs import Border
from graph_ops.runtime.memory import Memory, inverse

_HOST_BLOCK, _DEVICE_BLOCK = 1 << 20, 1 << 26  # bytes moved at once: to stay in L2, and to fill a GPU


def _add_border(memory: Memory, array: Any, axis: int, border: Border) -> None:
    """Each addition reaches an element at most once, so its order is fixed, even on a GPU."""
    before, stop = (slice(None),) * axis, border.begin + border.size
    interior = array[(*before, slice(border.begin, stop))]
    for low, high in ((0, border.begin), (stop, array.shape[axis])):
        for run in border.runs(low, high) if low < high else ():
            added, target = array[(*before, run.positions)], interior[(*before, run.stored)]
            if added.shape != target.shape:
                added = added.sum(axis).reshape(target.shape)
            target += memory.flipped(added, axis) if run.is_reversed else added


def _moved_to_front(memory: Memory, array: Any, interior: Any) -> Any:
    """Every element moves to a lower address, so a block never overwrites one that is still to be read."""
    shape, budget = interior.shape, (_HOST_BLOCK if memory.device is None else _DEVICE_BLOCK) // array.itemsize
    dense = array.reshape(-1)[: math.prod(shape)].reshape(shape)
    axis = next(number for number in range(len(shape)) if math.prod(shape[number + 1 :]) <= budget)
    step = min(budget // math.prod(shape[axis + 1 :]), shape[axis])
    block = memory.empty((step, *shape[axis + 1 :]), dtype_name(array))
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        place, held = (*outer, slice(start, start + step)), block[: shape[axis] - start]
        held[...] = interior[place]
        dense[place] = held
    return dense


def folded(memory: Memory, gradient: Any, borders: Sequence[Border | None], order: Sequence[int]) -> Any:
    """The input's gradient, from one that includes the `borders`. Those are given in the memory `order`."""
    interior = array = memory.permuted(gradient, order) if order else gradient
    for axis, border in enumerate(borders):
        if border is not None:
            if border.mode != "constant" and border.size:
                _add_border(memory, interior, axis, border)
            interior = interior[(*[slice(None)] * axis, slice(border.begin, border.begin + border.size))]
    dense = _moved_to_front(memory, array, interior) if 0 not in interior.shape else interior
    return memory.permuted(dense, inverse(order)) if order else dense
