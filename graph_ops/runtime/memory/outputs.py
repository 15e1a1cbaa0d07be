"""Checks the arrays that a caller gives as `out`, whatever their kind."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graph_ops.errors import ArgumentError
from graph_ops.runtime.memory import Memory, Storage, TensorForm, raw_view
from graph_ops.runtime.memory.gate import check_array

_MOST_WORK: Any = 100_000  # deciding overlap exactly can take exponential time


def as_outputs(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, tuple | list) else (out,)


def single_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Mapping(NamedTuple):
    """A range of addresses, and the file behind it."""

    addresses: range
    file: tuple[bytes, bytes] | None  # its device and inode
    offset: int


def _read_mapping(address: int) -> _Mapping:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    line = lines[bisect.bisect_right(lines, address, key=lambda line: int(line[: line.index(b"-")], 16)) - 1]
    span, _, offset, device, inode = line.split()[:5]
    start, stop = (int(text, 16) for text in span.split(b"-"))
    return _Mapping(range(start, stop), (device, inode) if int(inode) else None, int(offset, 16))


_mappings: dict[int, _Mapping] = {}  # cached by the `id` of a live owner, since reading /proc takes up to a millisecond


def _in_its_file(memory: Memory, array: Any, storage: Storage) -> tuple[object, Storage]:
    """The file that the array maps, or None, and the array's storage with its offset there as the address."""
    if (owner := memory.mapping_owner(array)) is None:
        return None, storage
    if id(owner) not in _mappings:
        weakref.finalize(owner, _mappings.pop, id(owner), None)
    if (mapping := _mappings.get(id(owner))) is None or storage.address not in mapping.addresses:
        mapping = _mappings[id(owner)] = _read_mapping(storage.address)
    return mapping.file, storage._replace(address=storage.address - mapping.addresses.start + mapping.offset)


def _bounds(storage: Storage) -> tuple[int, int]:
    low, high = storage.address, storage.address + storage.item_bytes
    for stride, size in zip(storage.strides, storage.shape, strict=True):
        low, high = (low, high + stride * (size - 1)) if stride > 0 else (low + stride * (size - 1), high)
    return low, high


def _share_bytes(a: Storage, b: Storage) -> bool:
    (low, high), (other_low, other_high) = _bounds(a), _bounds(b)
    if high <= other_low or other_high <= low:
        return False
    # NumPy takes no null address, and an offset in a file may be 0.
    first, second = (raw_view(each.address + 1, each.shape, each.strides, each.item_bytes) for each in (a, b))
    try:
        return bool(np.shares_memory(first, second, _MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(storage: Storage) -> bool:
    """Whether two elements may share memory. Interleaved strides, which only `as_strided` makes, count as overlap."""
    span = storage.item_bytes
    for stride, size in sorted(zip(map(abs, storage.strides), storage.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def check_out(
    memory: Memory,
    inputs: Sequence[Any],
    out: Sequence[Any],
    input_forms: Sequence[TensorForm],
    forms: Sequence[TensorForm],
) -> None:
    """Raises unless each array of `out` can take its result without changing an input or another result."""
    if len(out) != len(forms):
        raise ArgumentError(f"out holds {len(out)} array(s), but there are {len(forms)} result(s)")
    checked = [(array, check_array(memory, array, form)) for array, form in zip(inputs, input_forms, strict=True)]
    earlier = [(array, storage) for array, storage in checked if 0 not in storage.shape]
    for array, form in zip(out, forms, strict=True):
        storage = check_array(memory, array, form)
        if 0 in form.shape:
            continue
        if _overlaps_itself(storage):
            raise ArgumentError(f"out has the strides {storage.strides}, so some of its elements share memory")
        file, in_file = _in_its_file(memory, array, storage)
        for other, other_storage in earlier:
            # Two maps of one file have different addresses, and the same bytes.
            other_file, other_in_file = _in_its_file(memory, other, other_storage) if file else (None, other_storage)
            if _share_bytes(*((in_file, other_in_file) if file and file == other_file else (storage, other_storage))):
                raise ArgumentError("out overlaps the input, or another array in out")
        earlier.append((array, storage))
