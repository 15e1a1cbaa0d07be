"""Hypothesis strategies for windows, tensors and whole cases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError
from graph_ops.testing.cases import Case
from graph_ops.testing.drawing import draw_case, smallest_input, values
from graph_ops.testing.features import BY_NAME

__all__ = ["cases", "shapes", "tensors", "windows"]


@st.composite
def windows(
    draw: st.DrawFn,
    rank: int,
    max_kernel: int = 4,
    max_stride: int = 3,
    max_dilation: int = 1,
    large_pads: bool = False,
) -> dict[str, Any]:
    """ONNX attributes: kernel_shape, strides, pads, and dilations if they may be above 1."""

    def each_axis(largest: int) -> list[int]:
        return [draw(st.integers(1, largest)) for _ in range(rank)]

    kernel = each_axis(max_kernel)
    window = {"kernel_shape": kernel, "strides": each_axis(max_stride)}
    window["pads"] = [draw(st.integers(0, size + 1 if large_pads else size - 1)) for size in kernel * 2]
    return window | ({"dilations": each_axis(max_dilation)} if max_dilation > 1 else {})


@st.composite
def shapes(draw: st.DrawFn, window: dict[str, Any], max_extra: int = 6) -> tuple[int, ...]:
    """(N, C, *spatial), large enough for one window."""
    smallest = smallest_input(window)
    return draw(st.integers(1, 2)), draw(st.integers(1, 3)), *(n + draw(st.integers(0, max_extra)) for n in smallest)


@st.composite
def tensors(
    draw: st.DrawFn, shape: Sequence[int], dtype: str = "float32", special: Sequence[float] = (), distinct: bool = False
) -> Array:
    """Mostly negative values, which expose padding that is taken for zero. Some are replaced by `special` values."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return values(random, shape, dtype, special, "distinct" if distinct else "coarse")


def cases(feature: str = "windows") -> st.SearchStrategy[Case]:
    """Cases of one of the features that `graph-ops conform` lists."""
    if feature not in BY_NAME:
        raise ArgumentError(f"feature is {feature!r}; it must be one of {list(BY_NAME)}")
    return st.builds(draw_case, st.just(BY_NAME[feature]), st.integers(0, 599), st.integers(0, 2**16))
