"""Arithmetic on sizes, which are Python integers or, when given at run time, hidet expressions.

Generated division truncates, so every dividend is kept non-negative. Importing this needs no hidet.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

Int: TypeAlias = Any  # an int, or a hidet expression of integer type


def _extreme(name: str, a: Int, b: Int) -> Int:
    for symbolic in (value for value in (a, b) if hasattr(value, "applied")):
        return symbolic.applied(name, a, b)  # a symbolic size from outside hidet records the operation itself
    from .expressions import call

    return call(name, a, b)


def least(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("least", a, b)


def most(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("most", a, b)


def is_exactly(value: Int, number: int) -> bool:
    return isinstance(value, int) and value == number


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def round_up(a: Int, multiple: int) -> Int:
    return ceil_div(a, multiple) * multiple


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def product(factors: Iterable[Int]) -> Int:
    return math.prod(factors)


def flatten(coords: Sequence[Int], extents: Sequence[Int]) -> Int:
    """The row-major offset of `coords`."""
    offset: Int = 0
    for coord, extent in zip(coords, extents, strict=True):
        offset = offset * extent + coord
    return offset


def unflatten(offset: Int, extents: Sequence[Int]) -> list[Int]:
    """The row-major coordinates of `offset`. The first extent does not wrap."""
    coords: list[Int] = []
    for extent in reversed(extents[1:]):
        coords, offset = [offset % extent, *coords], offset // extent
    return [offset, *coords][: len(extents)]


def replaced(values: Sequence[Int], index: int, value: Int) -> list[Int]:
    return [*values[:index], value, *values[index + 1 :]]
