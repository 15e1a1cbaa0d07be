"""Hypothesis strategies for windows, tensors and whole cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from graph_ops.definitions.dtypes import FLOATS, Array, numpy_dtype
from graph_ops.errors import ArgumentError
from graph_ops.testing.cases import Case
from graph_ops.testing.features import BY_NAME, GLOBAL, Feature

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
    rank = len(window["kernel_shape"])
    pads, dilations = window.get("pads", [0] * 2 * rank), window.get("dilations", [1] * rank)
    smallest = [max((k - 1) * dilations[a] + 1 - sum(pads[a::rank]), 1) for a, k in enumerate(window["kernel_shape"])]
    return draw(st.integers(1, 2)), draw(st.integers(1, 3)), *(n + draw(st.integers(0, max_extra)) for n in smallest)


@st.composite
def tensors(
    draw: st.DrawFn, shape: Sequence[int], dtype: str = "float32", special: Sequence[float] = (), distinct: bool = False
) -> Array:
    """Mostly negative values, so that padding taken for zero shows. `special` values replace some."""
    random, size = np.random.default_rng(draw(st.integers(0, 2**16))), math.prod(shape)
    if distinct:
        values = random.permutation(size) - 0.75 * size
    elif dtype in FLOATS:
        values = random.integers(-12, 5, size) / 4
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(random.integers(low, high, shape, numpy_dtype(dtype), endpoint=True))
    for value in special:
        values[random.random(size) < draw(st.sampled_from([0.1, 0.4, 0.9])) / len(special)] = value
    return values.reshape(shape).astype(numpy_dtype(dtype))


def _second_input(draw: st.DrawFn, op_type: str, attributes: dict[str, Any], shape: Sequence[int]) -> list[Array]:
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    if op_type == "MaxRoiPool":
        corners = np.sort(random.uniform(-2, max(shape[2:]) + 2, (2, 2, 2)), axis=1).reshape(2, 4)
        return [np.column_stack([random.integers(0, shape[0], 2), corners]).astype(np.float32)]
    if op_type != "MaxUnpool":
        return []
    sizes = [
        (n - 1) * s + k for n, s, k in zip(shape[2:], attributes["strides"], attributes["kernel_shape"], strict=True)
    ]
    return [random.permutation(math.prod([*shape[:2], *sizes]))[: math.prod(shape)].reshape(shape)]


@st.composite
def _cases(draw: st.DrawFn, feature: Feature) -> Case:
    op_type, rank, traits = (
        draw(st.sampled_from(feature.op_types)),
        draw(st.sampled_from(feature.ranks)),
        feature.needs | feature.allows,
    )
    max_stride = 6 if "negative pad" in traits else 3
    window = draw(
        windows(rank, 4 if rank < 3 else 3, max_stride, 3 if "dilation" in traits else 1, "large pad" in traits)
    )
    attributes = window | {name: draw(st.sampled_from(values)) for name, values in feature.choices.items()}
    if "auto_pad" in attributes or op_type == "MaxUnpool":
        del attributes["pads"]
    if attributes.get("auto_pad", "").startswith("SAME") and "negative pad" not in traits:
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    shape = draw(shapes(attributes, 6 if rank < 3 else 3))
    shape = (0, *shape[1:]) if "empty" in traits else shape
    if op_type in GLOBAL:
        attributes = {}
    elif op_type == "MaxRoiPool":
        attributes = {"pooled_shape": window["kernel_shape"], "spatial_scale": draw(st.sampled_from([1.0, 0.5]))}
    special = [value for trait, value in (("nan", math.nan), ("all -inf", -math.inf)) if trait in traits]
    x = draw(
        tensors(shape, draw(st.sampled_from(feature.dtypes)), special, feature.outputs > 1 and "ties" not in traits)
    )
    case = Case(
        op_type, attributes, (x, *_second_input(draw, op_type, attributes, shape)), feature.outputs, feature.opset
    )
    assume(feature.admits(case))
    return case


def cases(feature: str = "windows") -> st.SearchStrategy[Case]:
    """Cases of one of the features that `graph-ops conform` lists."""
    if feature not in BY_NAME:
        raise ArgumentError(f"feature is {feature!r}; it must be one of {list(BY_NAME)}")
    return _cases(BY_NAME[feature])
