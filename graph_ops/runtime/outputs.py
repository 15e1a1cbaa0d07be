"""`out=`: one check, for every kind of array."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import Array, dtype_name
from graph_ops.definitions.specs import Problem
from graph_ops.errors import ArgumentError, ArgumentTypeError

_MOST_WORK: Any = 100_000  # deciding overlap exactly can take exponential time


def as_outputs(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, tuple | list) else (out,)


def single_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class Footprint(NamedTuple):
    """The bytes that an array covers, in memory or in a `file` that is mapped."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_bytes: int
    file: object = None

    def meets(self, other: Footprint) -> bool:
        """NumPy works this out from addresses, and reads nothing."""
        arrays = []
        for part in (self, other):
            fields = {"shape": part.shape, "strides": part.strides, "typestr": f"|V{part.item_bytes}", "version": 3}
            arrays.append(np.asarray(SimpleNamespace(__array_interface__=fields | {"data": (part.start + 1, True)})))
        try:
            return self.file == other.file and bool(np.shares_memory(arrays[0], arrays[1], _MOST_WORK))
        except np.exceptions.TooHardError:
            return True


def host_footprint(array: Array) -> Footprint:
    """Two maps of one file have different addresses, and the same bytes."""
    start, owner, file = array.ctypes.data, array, None
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner, np.memmap) and owner.filename and os.path.exists(owner.filename):
        status = os.stat(owner.filename)
        start, file = start - owner.ctypes.data + owner.offset, (status.st_dev, status.st_ino)
    return Footprint(start, array.shape, array.strides, array.itemsize, file)


def check_out(
    problem: Problem, inputs: Sequence[Any], out: Sequence[Any], kind: type, footprint: Callable[[Any], Footprint]
) -> None:
    if len(out) != len(problem.output_shapes):
        raise ArgumentError(f"out holds {len(out)} array(s), but there are {len(problem.output_shapes)} result(s)")
    for number, (array, shape, dtype) in enumerate(zip(out, problem.output_shapes, problem.output_dtypes, strict=True)):
        if not isinstance(array, kind):
            wanted = f"{kind.__module__}.{kind.__name__}"
            raise ArgumentTypeError(f"out is a {type(array).__name__}; it must be a {wanted}, as the input is")
        if tuple(array.shape) != shape:  # type: ignore[attr-defined]
            raise ArgumentError(f"out has shape {tuple(out[number].shape)}, but the result has shape {shape}")
        if dtype_name(array) != dtype:
            raise ArgumentTypeError(f"out has type {dtype_name(array)}, but the result has type {dtype}")
        if any(footprint(array).meets(footprint(other)) for other in (*inputs, *out[:number])):
            raise ArgumentError("out overlaps the input, or another array in out")
