"""The adapter for CuPy arrays, which stay on their device and its current stream."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from graph_ops.definitions.dtypes import Array, dtype_name, numpy_dtype
from graph_ops.runtime.memory import Memory, Storage


class CupyMemory(Memory):
    """Use it inside `current()`."""

    def __init__(self, device: Any) -> None:
        self._cupy, self._device = sys.modules["cupy"], device
        self.array_type, self.device = self._cupy.ndarray, device.id

    def storage(self, array: Any) -> Storage:
        layout = array.data.ptr, tuple(array.shape), tuple(array.strides), dtype_name(array), array.itemsize
        return Storage(*layout, array.device.id, array.dtype.isnative)

    def fingerprint(self, arrays: Sequence[Any]) -> list[Any]:
        return [(type(x), x.shape, x.strides, x.dtype, x.device.id, x.data.ptr % 8) for x in arrays]

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return self._cupy.empty(shape, numpy_dtype(dtype))

    def dense(self, array: Any) -> Any:
        return array if array.flags.c_contiguous else self._cupy.ascontiguousarray(array)

    def from_numpy(self, array: Array) -> Any:
        return self._cupy.asarray(array)

    def to_numpy(self, array: Any) -> Array:
        found: Array = array.get()
        return found

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        device: contextlib.AbstractContextManager[Any] = self._device
        return device
