"""The adapter for GPU memory of our own, which holds a model's values between the kernels that read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array, dtype_name, numpy_dtype
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.memory import Memory, Storage
from graph_ops.runtime.memory.host import plain


@dataclass(frozen=True)
class DeviceBuffer:
    """A dense array in our own device memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    buffer: Any


class BufferMemory(Memory):
    """Use it only while its queue is open."""

    array_type = DeviceBuffer

    def __init__(self, queue: gpu.Queue, device: int) -> None:
        self._queue, self.device = queue, device

    def storage(self, array: DeviceBuffer) -> Storage:
        size, shape = array.dtype.itemsize, array.shape
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Storage(int(array.buffer.handle), shape, strides, dtype_name(array), size, self.device)

    def fingerprint(self, arrays: Sequence[DeviceBuffer]) -> list[Any]:
        return [(type(array), array.shape, array.dtype) for array in arrays]

    def address_of(self, array: DeviceBuffer) -> int:
        return int(array.buffer.handle)

    def empty(self, shape: Sequence[int], dtype: str) -> DeviceBuffer:
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        return DeviceBuffer(tuple(shape), numpy_dtype(dtype), self._queue.allocate(size))

    def dense(self, array: DeviceBuffer) -> DeviceBuffer:
        return array

    def from_numpy(self, array: Array) -> DeviceBuffer:
        return DeviceBuffer(array.shape, array.dtype, self._queue.upload(plain(array)))

    def to_numpy(self, array: DeviceBuffer) -> Array:
        self._queue.download(int(array.buffer.handle), copy := np.empty(array.shape, array.dtype))
        return copy

    def stream(self) -> int:
        return gpu.LEGACY_STREAM
