"""A model's values while they are on a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.runtime.gpu import Queue
from graph_ops.runtime.plan import plain


@dataclass(frozen=True)
class DeviceTensor:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive


def on_device(queue: Queue, value: Any) -> DeviceTensor:
    if isinstance(value, DeviceTensor):
        return value
    buffer = queue.upload(plain(value))
    return DeviceTensor(int(buffer.handle), value.shape, value.dtype, buffer)


def on_host(queue: Queue, value: Any) -> Any:
    if not isinstance(value, DeviceTensor):
        return value
    array = np.empty(value.shape, value.dtype)
    queue.download(value.address, array)
    return array
