"""Whole filters, each one pass over memory. They take any array that `fuse` does, and have its `.explain`.

A filter works over all of an array's axes unless `axes` names some, and then treats the others as separate images.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graph_ops import scalar
from graph_ops.definitions.dtypes import FLOATS, dtype_name, value_range
from graph_ops.definitions.reducers import Reducer
from graph_ops.errors import ArgumentError
from graph_ops.frontends.any_array import as_float, as_unit_float, from_channels, mirrored, to_channels, where
from graph_ops.frontends.array_kinds import is_torch, like
from graph_ops.frontends.arrays import Axes, Sizes, coarsen, rolling
from graph_ops.frontends.arrays.arguments import as_list
from graph_ops.frontends.checks import positive
from graph_ops.frontends.fusing import fuse
from graph_ops.frontends.taps import gaussian

__all__ = [
    "bilateral", "black_tophat", "closing", "difference_of_gaussians", "guided", "hampel", "opening", "sauvola", "ssim",
    "white_tophat",
]  # fmt: skip

_MAD_OF_A_NORMAL = 0.6744897501960817  # in standard deviations
_SUMMED_ROWS = 16


@fuse
def opening(
    x: Any, size: Sizes | None = None, *, footprint: Any = None, axes: Axes = None, mode: str = "reflect"
) -> Any:
    """Removes the bright features that the window does not fit in, as `scipy.ndimage.grey_opening` does."""
    eroded = rolling(x, "min", size, footprint=footprint, axes=axes, mode=mode)
    return rolling(eroded, "max", axes=axes, mode=mode, **mirrored(size, footprint))


@fuse
def closing(
    x: Any, size: Sizes | None = None, *, footprint: Any = None, axes: Axes = None, mode: str = "reflect"
) -> Any:
    """Fills the dark features that the window does not fit in, as `scipy.ndimage.grey_closing` does."""
    dilated = rolling(x, "max", axes=axes, mode=mode, **mirrored(size, footprint))
    return rolling(dilated, "min", size, footprint=footprint, axes=axes, mode=mode)


@fuse
def white_tophat(
    x: Any, size: Sizes | None = None, *, footprint: Any = None, axes: Axes = None, mode: str = "reflect"
) -> Any:
    """What `opening` removes, as `scipy.ndimage.white_tophat` gives it."""
    opened = opening(x, size, footprint=footprint, axes=axes, mode=mode)
    return x ^ opened if dtype_name(x) == "bool" else x - opened


@fuse
def black_tophat(
    x: Any, size: Sizes | None = None, *, footprint: Any = None, axes: Axes = None, mode: str = "reflect"
) -> Any:
    """What `closing` fills, as `scipy.ndimage.black_tophat` gives it."""
    closed = closing(x, size, footprint=footprint, axes=axes, mode=mode)
    return closed ^ x if dtype_name(x) == "bool" else closed - x


def _for_each_axis(name: str, value: Any, x: Any, axes: Axes) -> list[Any]:
    count, values = x.ndim if axes is None else len(as_list(axes)), as_list(value)
    if len(values) not in (1, count):
        raise ArgumentError(f"{name} is {value!r}; it must be one number, or {count} (one for each of the axes)")
    return values * (count // len(values))


@fuse
def difference_of_gaussians(
    x: Any,
    low_sigma: float | Sequence[float],
    high_sigma: float | Sequence[float] | None = None,
    *,
    axes: Axes = None,
    mode: str = "nearest",
    truncate: float = 4.0,
) -> Any:
    """A band-pass filter, as `skimage.filters.difference_of_gaussians`. By default `high_sigma` is 1.6 `low_sigma`."""
    low = _for_each_axis("low_sigma", low_sigma, x, axes)
    high = [1.6 * sigma for sigma in low] if high_sigma is None else _for_each_axis("high_sigma", high_sigma, x, axes)
    fine, coarse = (tuple([gaussian(sigma, truncate) for sigma in sigmas]) for sigmas in (low, high))
    if any(a > b for a, b in zip(low, high, strict=True)):
        raise ArgumentError(f"high_sigma is {high_sigma!r}; it must be at least low_sigma, which is {low_sigma!r}")
    x = as_unit_float(x)
    sharp, smooth = (rolling(x, "sum", weights=weights, axes=axes, mode=mode) for weights in (fine, coarse))
    return sharp - smooth


@fuse
def sauvola(
    x: Any, size: Sizes = 15, k: float = 0.2, r: float | None = None, *, axes: Axes = None, mode: str = "mirror"
) -> Any:
    """Each element's threshold, as `skimage.filters.threshold_sauvola`. By default `r` is half the type's range."""
    low, high = (-1, 1) if dtype_name(x) in FLOATS else value_range(dtype_name(x))
    dtype = dtype_name(as_float(x))
    mean, deviation = (rolling(x, how, size, axes=axes, mode=mode, dtype=dtype) for how in ("mean", "std"))
    return mean * (1 - k + deviation * (k / ((high - low) / 2 if r is None else positive("r", r))))


@fuse
def guided(x: Any, size: Sizes, eps: float, *, guide: Any = None, axes: Axes = None, mode: str = "reflect") -> Any:
    """The guided filter of He, Sun and Tang. It smooths `x`, but keeps the edges of `guide`, which is `x` by default.

    In each window it fits `x` by `a * guide + b`, with the penalty `eps` on `a`. The fits at an element are averaged.
    """

    def window(values: Any, how: str = "mean") -> Any:
        return rolling(values, how, size, axes=axes, mode=mode)

    x, guide = as_float(x), None if guide is None else as_float(guide)
    if guide is None:
        variance = window(x, "var")
        a = variance / (variance + positive("eps", eps))
        return window(a) * x + window(window(x) * (1 - a))
    a = window((x, guide), "cov") / (window(guide, "var") + positive("eps", eps))
    return window(a) * guide + window(window(x) - a * window(guide))


class _Bilateral(Reducer):
    """Its inputs are the channels, scaled so that a tap's weight falls as `exp(-distance ** 2)`."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def identity(self, dtype: str) -> Any:
        return (0,) * (1 + self.channels)

    def map(self, *x: Any, center: Any, weight: Any) -> Any:  # type: ignore[override]
        first, *others = ((a - b) ** 2 for a, b in zip(x, center if x[1:] else [center], strict=True))
        weight = weight * scalar.exp(-sum(others, first))
        return weight, *(weight * each for each in x)

    def combine(self, earlier: Any, later: Any) -> Any:
        return tuple(a + b for a, b in zip(earlier, later, strict=True))

    def finish(self, state: Any, count: Any) -> Any:
        means = tuple(total / state[0] for total in state[1:])
        return means if means[1:] else means[0]


@fuse
def _bilateral(channels: Sequence[Any], sigma_color: float, weights: Any, axes: Axes, mode: str) -> list[Any]:
    scale = math.sqrt(0.5) / (positive("sigma_color", sigma_color) * len(channels))
    scaled = tuple([as_unit_float(each) * scale for each in channels])
    means = rolling(scaled, _Bilateral(len(channels)), weights=weights, axes=axes, mode=mode)
    return [mean * (1 / scale) for mean in (means if channels[1:] else [means])]


def bilateral(
    x: Any,
    sigma_color: float,
    sigma_spatial: float = 1.0,
    *,
    size: int | None = None,
    axes: Axes = None,
    channel_axis: int | None = None,
    mode: str = "constant",
) -> Any:
    """A Gaussian mean that also weighs each tap by how near its value is to the centre's, and so keeps edges.

    It follows `skimage.restoration.denoise_bilateral`. With a `channel_axis`, the distance between two colours is
    the Euclidean one, divided by the number of channels.
    """
    radius = max(2, math.ceil(3 * positive("sigma_spatial", sigma_spatial))) if size is None else size // 2
    if size is not None and (size < 1 or size % 2 != 1):
        raise ArgumentError(f"size is {size!r}; it must be an odd number from 1 up")
    channels, axes = ([x], axes) if channel_axis is None else to_channels(x, channel_axis, axes)
    weights = tuple(_for_each_axis("size", [gaussian(sigma_spatial, radius / sigma_spatial)], channels[0], axes))
    means = _bilateral(channels, sigma_color, weights, axes, mode)
    return means[0] if channel_axis is None else from_channels(means, channel_axis, x)


@fuse
def _similarity(x: Any, y: Any, data_range: float, size: int, weights: Any, axes: Axes, mode: str, sums: bool) -> Any:
    def mean(values: Any) -> Any:
        return rolling(values, "mean", None if weights else size, weights=weights, axes=axes, mode=mode)

    x, y = as_float(x), as_float(y)
    taps = math.prod(sizes := _for_each_axis("size", size, x, axes))
    mx, my, unbiased = mean(x), mean(y), taps / max(taps - 1, 1)
    product, squares = mx * my, mx * mx + my * my
    covariance, variances = (mean(x * y) - product) * unbiased, (mean(x * x + y * y) - squares) * unbiased
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    each = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return coarsen(each, "sum", [_SUMMED_ROWS] + [1] * len(sizes[1:]), axes=axes) if sums else each


def ssim(
    x: Any,
    y: Any,
    *,
    data_range: float | None = None,
    size: int | None = None,
    sigma: float | None = None,
    axes: Axes = None,
    full: bool = False,
) -> Any:
    """The mean structural similarity, as `skimage.metrics.structural_similarity`. `full` adds each element's.

    The window is a box, of 7 by default, or else a Gaussian of `sigma`. Floats need a `data_range`.
    """
    if data_range is None and (dtype_name(x) in FLOATS or dtype_name(y) != dtype_name(x)):
        raise ArgumentError(f"data_range must be given for images of types {dtype_name(x)} and {dtype_name(y)}")
    if tuple(x.shape) != tuple(y.shape):
        raise ArgumentError(f"x has shape {tuple(x.shape)} and y has {tuple(y.shape)}; they must be equal")
    low, high = value_range(dtype_name(x)) if data_range is None else (0, positive("data_range", data_range))
    weights = None if sigma is None else tuple(_for_each_axis("sigma", [gaussian(sigma, 3.5)], x, axes))
    size = len(weights[0]) if weights else 7 if size is None else size
    sums = _similarity(x, y, high - low, size, weights, axes, "valid", True)
    names = range(x.ndim) if axes is None else as_list(axes)
    pooled = [x.shape[axis] if isinstance(axis, int) else x.sizes[axis] for axis in names]
    if min(pooled) < size:
        raise ArgumentError(f"x has shape {tuple(x.shape)}, which is smaller than the window of {size}")
    mean = sums.sum() / (math.prod(x.shape) // math.prod(pooled) * math.prod([n - size + 1 for n in pooled]))
    return (mean, _similarity(x, y, high - low, size, weights, axes, "reflect", False)) if full else mean


@fuse
def hampel(
    x: Any, size: Sizes = 7, threshold: float = 3.0, *, axes: Axes = None, mode: str = "shrink", skipna: bool = False
) -> Any:
    """Replaces each outlier with its window's median.

    An outlier is over `threshold` standard deviations from that, as the median absolute deviation estimates them.
    """
    x = as_float(x)
    median = rolling(x, "median", size, axes=axes, mode=mode, skipna=skipna)
    spread = rolling(x.detach() if is_torch(like(x)) else x, "mad", size, axes=axes, mode=mode, skipna=skipna)
    return where(abs(x - median) > spread * (threshold / _MAD_OF_A_NORMAL), median, x)
