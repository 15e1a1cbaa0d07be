"""Pooling in plain NumPy, a tap at a time. It shares no code with the compiler, so it can judge it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.testing.comparison import rounding_bound

__all__ = [
    "Taps",
    "adaptive",
    "average",
    "error_bound",
    "extreme",
    "local_response_norm",
    "lp_norm",
    "max_roi_pool",
    "max_unpool",
    "roi_align",
    "run_node",
    "sliding",
]


@dataclass(frozen=True)
class Taps:
    """One axis's windows: for each output, its real positions, and its tap count with padding."""

    positions: Sequence[range]
    padded_counts: Sequence[int]


def sliding(
    size: int, kernel: int, stride: int = 1, dilation: int = 1, pads: Any = (0, 0), ceil_mode: bool = False
) -> Taps:
    """`pads` is (begin, end), "SAME_UPPER" or "SAME_LOWER"."""
    extent = (kernel - 1) * dilation + 1
    if isinstance(pads, str):
        count = -(-size // stride)
        total = max(0, (count - 1) * stride + extent - size)
        begin = total // 2 if pads == "SAME_UPPER" else total - total // 2
        end = total - begin
    else:
        begin, end = pads
        room = size + begin + end - extent
        count = (-(-room // stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + begin:
            count -= 1
    if count < 1 or size < 1:
        raise ValueError(f"no window of extent {extent} fits size {size} with pads {pads}")
    starts = [output * stride - begin for output in range(count)]
    return Taps(
        [range(start if start >= 0 else start % dilation, min(start + extent, size), dilation) for start in starts],
        [len(range(start, min(start + extent, size + end), dilation)) for start in starts],
    )


def adaptive(size: int, outputs: int) -> Taps:
    bins = [range(index * size // outputs, -(-(index + 1) * size // outputs)) for index in range(outputs)]
    return Taps(bins, [len(positions) for positions in bins])


def _each_tap(x: Array, axes: Sequence[Taps]) -> Iterator[tuple[Array, Array, Array]]:
    """In row-major order: every window's value at one tap, its plane offset, and whether it is real."""
    spatial = x.shape[x.ndim - len(axes) :]
    planes = x.reshape(*x.shape[: x.ndim - len(axes)], math.prod(spatial))
    tables = [
        [
            np.array([taps[tap] if tap < len(taps) else -1 for taps in axis.positions])
            for tap in range(max(map(len, axis.positions), default=0))
        ]
        for axis in axes
    ]
    for positions in itertools.product(*tables):
        grids = np.meshgrid(*positions, indexing="ij")
        offsets = np.asarray(np.ravel_multi_index(tuple(grids), spatial, mode="clip"))
        yield planes[..., offsets], offsets, np.all([grid >= 0 for grid in grids], axis=0)


def _output_shape(x: Array, axes: Sequence[Taps]) -> tuple[int, ...]:
    return (*x.shape[: x.ndim - len(axes)], *(len(axis.positions) for axis in axes))


def _sum(x: Array, axes: Sequence[Taps]) -> Array:
    """Sums one axis at a time, since a global window has too many taps to visit one by one."""
    for number, axis in enumerate(axes, x.ndim - len(axes)):
        rows = np.ascontiguousarray(np.moveaxis(x, number, -1))
        sums = np.zeros((*rows.shape[:-1], len(axis.positions)), x.dtype)
        for output, taps in enumerate(axis.positions):
            sums[..., output] = rows[..., taps.start : max(taps.stop, 0) : taps.step].sum(axis=-1)
        x = np.moveaxis(sums, -1, number)
    return np.ascontiguousarray(x)


def _counts(axes: Sequence[Taps], padded: bool) -> Array:
    counts = [axis.padded_counts if padded else [len(taps) for taps in axis.positions] for axis in axes]
    return np.asarray(np.maximum(np.prod(np.meshgrid(*counts, indexing="ij"), axis=0), 1))


@np.errstate(all="ignore")
def extreme(x: Array, axes: Sequence[Taps], largest: bool = True) -> tuple[Array, Array]:
    """The maximum or minimum, and its offset in its plane (-1 for a window of padding)."""
    if x.dtype.kind in "iu":
        empty: Any = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    else:
        empty = not largest if x.dtype.kind == "b" else (-np.inf if largest else np.inf)
    best = np.full(_output_shape(x, axes), empty, x.dtype)
    where = np.full(best.shape, -1, np.int64)
    for values, offsets, real in _each_tap(x, axes):
        take = real & ((where < 0) | (values > best if largest else values < best) | (values != values))
        best, where = np.where(take, values, best), np.where(take, offsets, where)
    return best, where


@np.errstate(all="ignore")
def average(x: Array, axes: Sequence[Taps], count_include_pad: bool = False, divisor: int | None = None) -> Array:
    counts = _counts(axes, count_include_pad) if divisor is None else np.asarray(divisor)
    if x.dtype.kind == "i":
        total = _sum(x, axes)
        return np.asarray(np.sign(total) * np.sign(counts) * (abs(total) // abs(counts)), x.dtype)
    return np.asarray(_sum(x.astype(np.float64), axes) / counts).astype(x.dtype)


@np.errstate(all="ignore")
def lp_norm(x: Array, axes: Sequence[Taps], p: float, torch_volume: int | None = None) -> Array:
    """ONNX's Lp norm or, if the kernel's volume is given, PyTorch's."""
    wide = x.astype(np.float64)
    if torch_volume is None:
        return np.asarray(_sum(abs(wide) ** p, axes) ** (1 / p)).astype(x.dtype)
    return np.asarray((_sum(wide**p, axes) / _counts(axes, False) * torch_volume) ** (1 / p)).astype(x.dtype)


def max_unpool(x: Array, indices: Array, shape: Sequence[int]) -> Array:
    """`indices` count from the start of the whole output, as in ONNX."""
    result = np.zeros(math.prod(shape), x.dtype)
    for value, index in zip(x.flat, indices.flat, strict=True):
        result[index] = value
    return result.reshape(shape)


def max_roi_pool(x: Array, rois: Array, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    exact = np.float64 if rois.dtype == np.float64 else np.float32
    for number, roi in enumerate(rois.astype(exact)):
        x1, y1, x2, y2 = (
            int(math.copysign(math.floor(abs(float(v)) + 0.5), v)) for v in roi[1:] * exact(spatial_scale)
        )
        rows, columns = (
            [
                slice(max(start + taps.start, 0), max(start + taps.stop, 0))
                for taps in adaptive(max(stop - start + 1, 1), bins).positions
            ]
            for start, stop, bins in ((y1, y2, pooled_shape[0]), (x1, x2, pooled_shape[1]))
        )
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            region = x[int(roi[0]), :, row, column]
            if region.size:
                result[number, :, i, j] = region.max(axis=(1, 2))
    return result


def _samples(start: Any, stop: Any, bins: int, ratio: int, size: int, is_aligned: bool) -> tuple[Array, Array]:
    """For each bin, sample and neighbouring pixel along an axis: the position and the weight."""
    real = type(start)
    length = (stop - start if is_aligned else max(stop - start, real(1))) / real(bins)
    count = ratio or max(math.ceil(length), 0)
    steps = (np.arange(count, dtype=real) + real(0.5)) * length / real(max(count, 1))
    places = (start + np.arange(bins, dtype=real) * length)[:, None] + steps
    is_inside, places = (places >= -1) & (places <= size), np.clip(places, 0, size - 1).astype(np.float64)
    below = places.astype(int)
    weights = np.stack([1 - (places - below), places - below], -1) * is_inside[..., None]
    return np.stack([below, np.minimum(below + 1, size - 1)], -1), weights


@np.errstate(all="ignore")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    bins: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    mode: str = "avg",
) -> Array:
    """The maximum is ONNX's: that of the samples' weighted pixels. A pixel of no weight counts as 0, even if NaN."""
    result = np.zeros((len(rois), x.shape[1], *bins))
    real: Any = np.float64 if np.float64 in (x.dtype, rois.dtype) else np.float32
    for number, box in enumerate(rois.astype(real) * real(spatial_scale) - real(0.5 * aligned)):
        (rows, down), (columns, across) = (
            _samples(box[1 - n], box[3 - n], bins[n], sampling_ratio, x.shape[2 + n], aligned) for n in (0, 1)
        )
        if (weights := np.multiply.outer(down, across)).size:
            pixels = x[batch_indices[number]].astype(np.float64)[:, rows][..., columns]
            shares, within = np.where(weights > 0, pixels * weights, 0), (2, 3, 5, 6)
            result[number] = shares.max(within) if mode == "max" else 4 * shares.mean(within)
    return result.astype(x.dtype)


@np.errstate(all="ignore")
def local_response_norm(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    wide = np.moveaxis(x.astype(np.float64), 1, -1)
    squares = _sum(wide**2, [sliding(x.shape[1], size, pads=((size - 1) // 2, size // 2))])
    return np.ascontiguousarray(np.moveaxis(wide / (bias + alpha / size * squares) ** beta, -1, 1)).astype(x.dtype)


def node_axes(op_type: str, attributes: dict[str, Any], spatial: Sequence[int]) -> list[Taps]:
    if op_type.startswith("Global"):
        return [adaptive(size, 1) for size in spatial]
    rank, mode = len(spatial), attributes.get("auto_pad", "NOTSET")
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = attributes.get("pads", [0] * 2 * rank)
    return [
        sliding(
            size,
            attributes["kernel_shape"][axis],
            strides[axis],
            dilations[axis],
            mode if mode.startswith("SAME") else pads[axis::rank],
            bool(attributes.get("ceil_mode")),
        )
        for axis, size in enumerate(spatial)
    ]


def run_node(op_type: str, attributes: dict[str, Any], inputs: Sequence[Array], opset: int = 22) -> list[Array]:
    """Every output of one ONNX pooling node, optional ones included."""
    x = inputs[0]
    spatial, rank = x.shape[2:], x.ndim - 2
    if op_type == "MaxRoiPool":
        return [max_roi_pool(x, inputs[1], attributes["pooled_shape"], attributes.get("spatial_scale", 1.0))]
    if op_type == "RoiAlign":
        bins = [attributes.get(f"output_{side}", 1) for side in ("height", "width")]
        aligned = opset >= 16 and attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
        options = {name: attributes[name] for name in ("spatial_scale", "sampling_ratio", "mode") if name in attributes}
        return [roi_align(x, inputs[1], inputs[2], bins, aligned=aligned, **options)]
    if op_type == "LRN":
        return [local_response_norm(x, **attributes)]
    if op_type == "MaxUnpool":
        strides, pads = attributes.get("strides", [1] * rank), attributes.get("pads", [0] * 2 * rank)
        sizes = [
            (spatial[a] - 1) * strides[a] + attributes["kernel_shape"][a] - sum(pads[a::rank]) for a in range(rank)
        ]
        return [max_unpool(x, inputs[1], inputs[2].tolist() if len(inputs) > 2 else [*x.shape[:2], *sizes])]
    axes = node_axes(op_type, attributes, spatial)
    if op_type.endswith("AveragePool"):
        return [average(x, axes, bool(attributes.get("count_include_pad")))]
    if op_type.endswith("LpPool"):
        return [lp_norm(x, axes, attributes.get("p", 2))]
    if op_type == "GlobalMaxPool":
        with np.errstate(invalid="ignore"):
            return [x.max(axis=tuple(range(2, x.ndim)), keepdims=True)]
    values, offsets = extreme(x, axes)
    indices = np.maximum(offsets, 0)
    if attributes.get("storage_order"):
        indices = np.asarray(np.ravel_multi_index(np.unravel_index(indices, spatial), spatial, order="F"))
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * rank)
    return [values, np.where(offsets < 0, -1, indices + planes * math.prod(spatial))]


def error_bound(op_type: str, attributes: dict[str, Any], x: Array, *others: Array) -> Array:
    """How far each element of a node's first output may be off: a share of the magnitudes in its own window.

    Extremes only choose among their inputs, and must be exact. The position of a sample is rounded, which may give a
    little weight to any neighbour, so RoiAlign's bound is a share of its plane's largest magnitude.
    """
    if op_type == "RoiAlign":
        largest = np.where(np.isfinite(x), abs(x), 0).astype(x.dtype).max(axis=(2, 3), keepdims=True)
        return 4 * rounding_bound(largest[others[1]])
    return np.zeros(()) if "Max" in op_type else rounding_bound(run_node(op_type, attributes, [abs(x)])[0])
