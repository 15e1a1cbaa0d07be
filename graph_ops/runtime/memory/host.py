"""The adapter for NumPy arrays."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array, dtype_name, numpy_dtype
from graph_ops.runtime.memory import Memory, Storage, TensorForm

# NumPy's ABI puts the data pointer first after the object header. `.ctypes.data` takes five times as long to read it.
_DATA_OFFSET = object.__basicsize__
_read_pointer = ctypes.c_int64.from_address
_fingerprint = operator.attrgetter("__class__", "shape", "strides", "dtype", "flags.num")


def plain(array: Array) -> Array:
    """The same values, dense, aligned and in the machine's byte order."""
    flags = array.flags
    is_plain = flags.c_contiguous and flags.aligned and array.dtype.isnative
    return array if is_plain else np.array(array, array.dtype.newbyteorder("="), order="C")


class _HostMemory(Memory):
    array_type = np.ndarray

    def storage(self, array: Array) -> Storage:
        array = np.asarray(array)
        layout = (
            _read_pointer(id(array) + _DATA_OFFSET).value,
            array.shape,
            array.strides,
            dtype_name(array),
            array.itemsize,
        )
        return Storage(*layout, None, array.dtype.isnative, array.flags.writeable)

    def fingerprint(self, arrays: Sequence[Any]) -> list[Any]:
        return [*map(_fingerprint, arrays)]

    def address_of(self, array: Array) -> int:
        return _read_pointer(id(array) + _DATA_OFFSET).value

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def allocate(self, form: TensorForm) -> Any:
        return super().allocate(form) if form.order else np.empty(form.shape, numpy_dtype(form.dtype))

    dense = staticmethod(plain)

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Array) -> Array:
        return array

    def bare(self, array: Array) -> Array:
        return np.asarray(array)

    def mapping_owner(self, array: Array) -> object | None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        return None if array.flags.owndata else array


HOST = _HostMemory()
