"""Element types, by their NumPy names."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from graph_ops import forks
from graph_ops.errors import ArgumentTypeError

Array: TypeAlias = np.ndarray[Any, Any]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ALL = (*FLOATS, *INTEGERS, "bool")


@functools.cache
def _ml_dtypes() -> Any:
    with forks.postponed:
        import ml_dtypes
    return ml_dtypes


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(_ml_dtypes().bfloat16 if name == "bfloat16" else name)
    return found


def dtype_name(array: Any) -> str:
    """The name of the element type of a NumPy, CuPy, hidet or PyTorch array."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    return str(dtype.name) if hasattr(dtype, "name") else str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """Cached, because `dtype.name` takes microseconds."""
    return dtype.name


def widened(name: str) -> str:
    """The type that arithmetic on `name` is done in."""
    return "float32" if name in HALVES else name


def count_dtype(name: str) -> str:
    """The type of the `count` that a reducer of this input type is given."""
    return widened(name) if name in FLOATS else "int64"


def float_info(name: str) -> Any:
    return _ml_dtypes().finfo(numpy_dtype(name))


def limits(name: str) -> tuple[float, float]:
    if name in FLOATS:
        return -math.inf, math.inf
    return int(np.iinfo(name).min), int(np.iinfo(name).max)


def require_dtype(name: str, allowed: Collection[str], argument: str = "input") -> None:
    if name not in allowed:
        raise ArgumentTypeError(f"{argument} has type {name}; this operator takes {', '.join(allowed)}")


def value_range(name: str) -> tuple[float, float]:
    return (0, 1) if name == "bool" else limits(name)


def stored_as(name: str) -> str:
    """Kernels have no boolean tensors, so they load and store those as bytes."""
    return "uint8" if name == "bool" else name


def narrowest_integer(low: float, high: float) -> str | None:
    """The narrowest integer type that holds this range, if any does."""
    names = (f"{'' if low < 0 else 'u'}int{bits}" for bits in (8, 16, 32, 64))
    return next((name for name in names if limits(name)[0] <= low and high <= limits(name)[1]), None)
