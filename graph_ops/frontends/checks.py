"""Checks of the sizes and numbers that users pass to any of the Python functions. torch.compile traces through them."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.windows import check_range
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.array_kinds import is_torch


class TracedSize(int):
    """A size that was given as a tensor, which torch.jit.trace may be following."""

    tensor: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def as_python(value: Any) -> Any:
    """An array or a tensor as a number or a list. Anything else is returned as it is."""
    if not isinstance(value, np.ndarray) and not is_torch(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "m":  # `tolist` would turn some durations into integers
        return list(value) if value.ndim else value[()]
    plain = value.tolist()
    if type(plain) is int and is_torch(value) and not sys.modules["torch"].compiler.is_dynamo_compiling():
        plain = TracedSize(plain)
        plain.tensor = value
    return plain


def exact(value: Any) -> Any:
    """A cache key that tells apart values which are checked differently: 2.0 equals 2, but is not a valid size."""
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else exact(item) for item in value])
    if isinstance(value, np.ndarray):
        return exact(as_python(value))
    return exact(value.tolist()) if is_torch(value) else (type(value), value)


def is_integer(value: object) -> bool:
    """PyTorch's symbolic integers count."""
    if isinstance(value, (int, numbers.Integral)):
        return not isinstance(value, (bool, np.timedelta64))  # NumPy calls a duration an integer
    return hasattr(value, "__index__") and not hasattr(value, "shape")


def _as_int(value: Any, keeps_symbols: bool) -> Any:
    is_symbol = type(value) is int or not isinstance(value, numbers.Integral)  # torch.compile shows symbols as ints
    return value if (keeps_symbols and is_symbol) or isinstance(value, TracedSize) else int(value)


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    value = as_python(value)
    values = [as_python(item) for item in value] if isinstance(value, (list, tuple)) else [value]
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} is {value!r}; it must have one value, or {rank} (one for each axis)")
    return values * (rank // len(values))


def integers(name: str, value: Any, rank: int, lowest: int = 1, keeps_symbols: bool = False) -> tuple[int, ...]:
    values = per_axis(name, value, rank)
    if not all(is_integer(item) for item in values):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer or a sequence of integers")
    whole = tuple(_as_int(item, keeps_symbols) for item in values)
    check_range(name, whole, lowest)
    return whole


def choice(name: str, value: Any, allowed: Sequence[str], alternative: str = "") -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}{alternative}")
    return value


def positive(name: str, value: Any) -> Any:
    """A number is checked. An array, which may be learned, is returned as it is."""
    if not hasattr(value, "ndim") and not (isinstance(value, (int, float)) and 0 < value < math.inf):
        raise ArgumentError(f"{name} is {value!r}; it must be a finite number above 0")
    return value
