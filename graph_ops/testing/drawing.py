"""Generates a feature's cases by number. Operators, ranks, types and sizes rotate, so that a run covers each."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import FLOATS, Array, numpy_dtype
from graph_ops.testing.cases import Case
from graph_ops.testing.features import GLOBAL, OnnxFeature

# Sizes near the widths of vectors and tiles, where engines change path or leave a tail.
EDGE_SIZES = (8, 17, 64, 33, 4, 16, 70, 9, 32, 7, 65, 15, 24, 5, 48, 31, 63, 47, 12, 40)
LARGE_KERNELS = (7, 11, 5, 16, 9, 13, 8, 10, 6, 17)
BATCHES = (3, 4, 5, 8, 9)
_EVERY_FEATURE_ALSO = ("", "channels", "", "width", "batch")


def values(
    random: np.random.Generator, shape: Sequence[int], dtype: str, special: Sequence[float] = (), kind: str = "coarse"
) -> Array:
    """Mostly negative values, which expose padding that is taken for zero.

    "coarse" ones often tie; "fine" use every bit.
    """
    size = math.prod(shape)
    if kind == "distinct":
        found = random.permutation(size) - 0.75 * size
    elif dtype not in FLOATS:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(random.integers(low, high, shape, numpy_dtype(dtype), endpoint=True))
    elif kind == "level":  # every rounding of a long sum then errs the same way
        found = np.full(size, random.uniform(0.55, 0.95))
    else:
        found = random.integers(-12, 5, size) / 4 if kind == "coarse" else random.standard_normal(size) - 1
    for value in special:
        found[random.random(size) < random.choice([0.1, 0.4, 0.9]) / len(special)] = value
    return found.reshape(shape).astype(numpy_dtype(dtype))


def smallest_input(window: dict[str, Any]) -> list[int]:
    rank = len(window["kernel_shape"])
    pads, dilations = window.get("pads", [0] * 2 * rank), window.get("dilations", [1] * rank)
    return [max((k - 1) * dilations[a] + 1 - sum(pads[a::rank]), 1) for a, k in enumerate(window["kernel_shape"])]


class _Draw:
    def __init__(self, feature: OnnxFeature, number: int, seed: int) -> None:
        self.feature, self.number, self.traits = feature, number, feature.needs | feature.allows
        self.random = np.random.default_rng([seed % 2**64, number, zlib.crc32(feature.name.encode())])
        turns = list(itertools.product(feature.ranks, feature.dtypes, feature.op_types))
        self.rank, self.dtype, self.op_type = turns[number % len(turns)]
        self.scale = feature.scale or _EVERY_FEATURE_ALSO[number % len(_EVERY_FEATURE_ALSO)]
        # With an overhang of only one, we could not tell whether an engine puts it all at the end.
        self.overhangs_by_two = "overhang" in feature.needs and number % 4 >= 2

    def _turn(self, options: Sequence[int]) -> int:
        return options[(self.number if self.feature.scale else self.number // len(_EVERY_FEATURE_ALSO)) % len(options)]

    def _each_axis(self, largest: int) -> list[int]:
        return list(self.random.integers(1, largest + 1, self.rank).tolist())

    def _attributes(self) -> dict[str, Any]:
        traits, random = self.traits, self.random
        kernel, strides = (
            self._each_axis(4 if self.rank < 3 else 3),
            self._each_axis(6 if "negative pad" in traits else 3),
        )
        if self.scale == "kernel":
            kernel[-2:] = [self._turn(LARGE_KERNELS)] * len(kernel[-2:])
        if random.random() < 0.4:  # engines have special paths for square windows
            kernel[-2:], strides[-2:] = kernel[-1:] * len(kernel[-2:]), strides[-1:] * len(strides[-2:])
        if self.overhangs_by_two:
            kernel[-1], strides[-1] = max(kernel[-1], 3), 3
        pads = [int(random.integers(size + 2 if "large pad" in traits else size)) for size in kernel * 2]
        attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": pads}
        attributes |= {"dilations": self._each_axis(3)} if "dilation" in traits else {}
        attributes |= {name: options[random.integers(len(options))] for name, options in self.feature.choices.items()}
        if "auto_pad" in attributes or self.op_type == "MaxUnpool":
            del attributes["pads"]
        if attributes.get("auto_pad", "").startswith("SAME") and "negative pad" not in traits:
            attributes["strides"] = list(map(min, strides, kernel))
        return attributes

    def _shape(self, attributes: dict[str, Any]) -> list[int]:
        extra = self._each_axis(7 if self.rank < 3 else 4)
        sizes = [size + more - 1 for size, more in zip(smallest_input(attributes), extra, strict=True)]
        batch, channels = int(self.random.integers(1, 3)), int(self.random.integers(1, 4))
        if self.scale == "width":
            sizes[-1] = max(self._turn(EDGE_SIZES[2:] + EDGE_SIZES[:2]), sizes[-1])
        elif self.scale == "sum":
            sizes = [round((2000 if self.dtype != "float32" else 200_000) ** (1 / self.rank)) + more for more in extra]
        if self.overhangs_by_two:
            padding = sum(attributes.get("pads", [])[self.rank - 1 :: self.rank])
            sizes[-1] += (1 + attributes["kernel_shape"][-1] - sizes[-1] - padding) % 3
        batch = 0 if "empty" in self.traits else self._turn(BATCHES) if self.scale == "batch" else batch
        return [batch, self._turn(EDGE_SIZES) if self.scale == "channels" else channels, *sizes]

    def _second_input(self, attributes: dict[str, Any], shape: Sequence[int]) -> list[Array]:
        if self.op_type == "MaxRoiPool":
            corners = np.sort(self.random.uniform(-2, max(shape[2:]) + 2, (2, 2, 2)), axis=1).reshape(2, 4)
            return [np.column_stack([self.random.integers(0, shape[0], 2), corners]).astype(np.float32)]
        if self.op_type == "RoiAlign":
            sides, is_small = np.array(shape[:1:-1]), self.random.random((4, 1)) < 0.3
            starts = self.random.uniform(-2, sides + 1, (4, 2))
            stops = starts + self.random.uniform(0.1, np.where(is_small, 1, sides + 1))
            boxes = np.concatenate([starts, stops], 1) / attributes["spatial_scale"]
            return [boxes.astype(numpy_dtype(self.dtype)), self.random.integers(0, shape[0], 4)]
        if self.op_type != "MaxUnpool":
            return []
        windows = zip(shape[2:], attributes["strides"], attributes["kernel_shape"], strict=True)
        size = math.prod([*shape[:2], *((n - 1) * stride + kernel for n, stride, kernel in windows)])
        return [self.random.permutation(size)[: math.prod(shape)].reshape(shape)]

    def case(self) -> Case:
        feature, attributes = self.feature, self._attributes()
        shape = self._shape(attributes)
        if self.op_type in GLOBAL:
            attributes = {}
        elif self.op_type == "MaxRoiPool":
            attributes = {"pooled_shape": attributes["kernel_shape"], "spatial_scale": [1.0, 0.5][self.number % 2]}
        elif self.op_type in ("RoiAlign", "LRN"):
            bins = dict(zip(("output_height", "output_width"), attributes["kernel_shape"], strict=False))
            attributes = {name: attributes[name] for name in feature.choices} | ({} if self.op_type == "LRN" else bins)
            shape[1] += 4 * (self.op_type == "LRN" and self.scale != "channels")
        special = [value for trait, value in (("nan", math.nan), ("all -inf", -math.inf)) if trait in self.traits]
        kind = "coarse" if "ties" in self.traits else "distinct" if feature.outputs > 1 else "fine"
        x = values(self.random, shape, self.dtype, special, "level" if self.scale == "sum" else kind)
        return Case(
            self.op_type, attributes, (x, *self._second_input(attributes, shape)), feature.outputs, feature.opset
        )


def draw_case(feature: OnnxFeature, number: int, seed: int) -> Case:
    return next(filter(feature.admits, iter(_Draw(feature, number, seed).case, None)))


def draw_cases(feature: OnnxFeature, count: int, seed: int) -> list[Case]:
    return [draw_case(feature, number, seed) for number in range(count)]
