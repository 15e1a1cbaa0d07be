"""What the runtime needs to know about one kind of array. NumPy, PyTorch and CuPy each have an adapter."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import Array

_layout = operator.attrgetter("shape", "strides", "dtype")


class Storage(NamedTuple):
    """Where an array's elements lie, as the array itself says."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    item_bytes: int
    device: int | None = None  # a GPU's number, or None for host memory
    is_native: bool = True  # whether its bytes are its values: in the machine's byte order, and not lazily negated
    is_writable: bool = True

    @property
    def is_usable(self) -> bool:
        """Whether a kernel could use its elements where they are."""
        return self.is_native and not any(offset % self.item_bytes for offset in (self.address, *self.strides))


class TensorForm(NamedTuple):
    """What a kernel assumes about one of its tensors."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    is_output: bool
    order: tuple[int, ...] = ()  # the dimensions from the outermost in memory to the innermost, if not row-major


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(number) for number in range(len(order))]


def raw_view(address: int, shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> Array:
    """An array of opaque elements at an address. Making it reads nothing."""
    fields = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{item_bytes}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=fields | {"data": (address or 1, False)}))


class Memory:
    """One kind of array, on one device."""

    array_type: type
    device: int | None = None

    def storage(self, array: Any) -> Storage:
        raise NotImplementedError

    def layouts(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The arrays' shapes, strides and types, as a key for the calls that were prepared for them."""
        return tuple(map(_layout, arrays))

    def fingerprint(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """A cheap summary. Two arrays share it only if their `storage` is the same, apart from an aligned address."""
        raise NotImplementedError

    def address_of(self, array: Any) -> int:
        """Only for an array that the gate has admitted, or that was just made from its form."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        raise NotImplementedError

    def allocate(self, form: TensorForm) -> Any:
        """An uninitialised array with this form's layout."""
        if not form.order:
            return self.empty(form.shape, form.dtype)
        return self.permuted(self.empty([form.shape[n] for n in form.order], form.dtype), inverse(form.order))

    def allocator(self, form: TensorForm) -> Callable[[], Any]:
        """`allocate`, for a form that is needed again and again."""
        return functools.partial(self.allocate, form)

    def broadcast(self, array: Any, form: TensorForm) -> Any:
        """A new array of this form, filled from one that broadcasts to it."""
        filled = self.allocate(form)
        filled[...] = array
        return filled

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)

    def flipped(self, array: Any, axis: int) -> Any:
        return array[(*[slice(None)] * axis, slice(None, None, -1))]

    def dense(self, array: Any) -> Any:
        """The same values, usable and in row-major order. It is the array itself if that is so already."""
        raise NotImplementedError

    def from_numpy(self, array: Array) -> Any:
        """The same values as this kind of array, on this device."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> Array:
        raise NotImplementedError

    def host_values(self, array: Any) -> Array | None:
        """For a GPU's adapter: the values of a parameter that was left in host memory, or None if it is on the GPU."""
        return array if isinstance(array, np.ndarray) else None

    def bare(self, array: Any) -> Any:
        """A view with none of the behaviour that a subclass or autograd adds to indexing."""
        return array

    def mapping_owner(self, array: Any) -> object | None:
        """The object that keeps its memory alive, or None if that memory is sure not to be a mapped file."""
        return None

    def mark_changed(self, array: Any) -> None:
        """Called for each array that a caller gave as `out`."""

    def openmp_threads(self) -> int:
        """Nonzero if CPU kernels should share the library's own OpenMP threads."""
        return 0

    def stream(self) -> int:
        """The handle of the device's current stream."""
        raise NotImplementedError

    def workspace(self, size: int) -> tuple[Any, int]:
        """Device memory from the library's own allocator, which works under graph capture.

        Returns its owner and address.
        """
        array = self.empty([size], "uint8")
        return array, self.storage(array).address

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which the library's own operations run on this device."""
        return contextlib.nullcontext()
