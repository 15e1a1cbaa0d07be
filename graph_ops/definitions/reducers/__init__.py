"""Reducers: the arithmetic of each pooling operator, written once for every target."""

from __future__ import annotations

from typing import Any, ClassVar

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.terms.scalars import Scalar


class Reducer:
    """A window's result is `finish(combine(... combine(map(x0), map(x1)) ...), count)`.

    The state is one value or a tuple of them. `combine` must be associative.
    """

    commutative: ClassVar[bool] = False  # combine(a, b) == combine(b, a)
    idempotent: ClassVar[bool] = False  # combine(a, a) == a
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    count_padding: bool = False  # whether `count` includes taps in the padding
    result_dtype: ClassVar[str | None] = None  # by default, the input's

    def identity(self, dtype: str) -> Any:
        """The state of an empty window, as Python numbers. `dtype` is the type of the state's first part."""
        raise NotImplementedError(f"{type(self).__name__} must define identity(dtype)")

    def map(self, x: Scalar) -> Any:
        """The state of one element. With several inputs, it takes one element of each.

        If it names a parameter `center`, that is the element at the output's own position.
        """
        return x

    def combine(self, earlier: Any, later: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define combine(earlier, later)")

    def finish(self, state: Any, count: Scalar) -> Any:
        """The result, or a tuple of results. `count` is the number of real taps, and at least 1."""
        return state
