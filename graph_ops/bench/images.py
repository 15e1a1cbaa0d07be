"""The `image` workloads, which go through `rolling` and `coarsen`, and the peers that compute the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import graph_ops
from graph_ops.bench.peers import Call, Peers, calls_of
from graph_ops.definitions.dtypes import Array

_OPENCV_BORDERS = {"mirror": "REFLECT_101", "reflect": "REFLECT", "nearest": "REPLICATE", "constant": "CONSTANT"}


@dataclass(frozen=True)
class ImageWorkload:
    name: str
    group: str
    how: str
    shape: Sequence[int]
    dtype: str
    size: Sequence[int]  # on every axis
    mode: str = "shrink"  # a border mode; "blocks" to coarsen; or "trailing", for a series
    has_gaps: bool = False  # whether the input holds NaN, which is skipped

    def input(self) -> Array:
        random = np.random.default_rng(0)
        if "int" in self.dtype:
            return random.integers(0, np.iinfo(self.dtype).max, self.shape, self.dtype, endpoint=True)
        x = random.standard_normal(self.shape).astype(self.dtype)
        x[random.random(self.shape) < 0.02 * self.has_gaps] = np.nan
        return x

    def call(self, x: Array) -> Call:
        if self.mode == "blocks":
            return partial(graph_ops.coarsen, x, self.how, tuple(self.size), skipna=self.has_gaps)
        edges = {"align": "trailing"} if self.mode == "trailing" else {"mode": self.mode}
        return partial(graph_ops.rolling, x, self.how, tuple(self.size), skipna=self.has_gaps, **edges)  # type: ignore[arg-type]

    def expected(self, x: Array) -> Array:
        """The exact result, in float64."""
        from scipy import ndimage

        if self.mode == "blocks":
            blocks = x.reshape([part for n, k in zip(x.shape, self.size, strict=True) for part in (n // k, k)])
            reduce = getattr(np, f"nan{self.how}")
            return np.asarray(reduce(blocks.astype(np.float64), tuple(range(1, blocks.ndim, 2))))
        origin = [(k - 1) // 2 * (self.mode == "trailing") for k in self.size]
        mode = "constant" if self.mode in ("shrink", "trailing") else self.mode
        if self.how in ("max", "min"):
            extreme, never = getattr(ndimage, f"{self.how}imum_filter"), -math.inf if self.how == "max" else math.inf
            return np.asarray(extreme(x.astype(np.float64), self.size, mode=mode, cval=never, origin=origin))
        mean = partial(ndimage.uniform_filter, size=self.size, mode=mode, origin=origin)
        values, share = np.nan_to_num(x.astype(np.float64)), mean(1.0 - np.isnan(x))
        with np.errstate(invalid="ignore", divide="ignore"):
            first = np.where(share > 1e-9, mean(values) / share, np.nan)
            return first if self.how == "mean" else np.sqrt(np.maximum(mean(values**2) / share - first**2, 0))


def _opencv(cv2: Any, workload: ImageWorkload, x: Array, threads: int) -> Call | None:
    """OpenCV's call, or None. A series is passed as one row, and unpooled leading axes one plane at a time."""
    cv2.setNumThreads(threads)
    size, how, mode = [1] * (2 - x.ndim) + list(workload.size), workload.how, workload.mode
    has_channels = len(size) == 3 and size[2] == 1
    *planes, height, width = size[: len(size) - has_channels]
    shape = (1, *x.shape)[-2 - has_channels :]
    if set(planes) - {1} or workload.has_gaps:
        return None
    anchor = (width - 1, height - 1) if mode == "trailing" else (-1, -1)
    if mode == "blocks" and how == "mean":
        function = partial(cv2.resize, dsize=(shape[1] // width, shape[0] // height), interpolation=cv2.INTER_AREA)
    elif mode != "blocks" and how in ("max", "min"):
        function = partial(
            cv2.dilate if how == "max" else cv2.erode, kernel=np.ones((height, width), np.uint8), anchor=anchor
        )
    elif how == "mean" and mode in _OPENCV_BORDERS:
        function = partial(cv2.blur, ksize=(width, height), borderType=getattr(cv2, f"BORDER_{_OPENCV_BORDERS[mode]}"))
    else:
        return None
    if not planes:
        return partial(function, x) if x.ndim > 1 else lambda: function(x[None])[0]

    def by_planes() -> Array:
        result = np.empty_like(x)
        for plane, filtered in zip(x.reshape(-1, *shape), result.reshape(-1, *shape), strict=True):
            function(plane, dst=filtered)
        return result

    if height == 1 and not has_channels and mode != "blocks":
        return lambda: function(x.reshape(-1, shape[1])).reshape(x.shape)
    return None if mode == "blocks" else by_planes


def _bottleneck(bottleneck: Any, workload: ImageWorkload, x: Array, threads: int) -> Call | None:
    axes = [axis for axis, length in enumerate(workload.size) if length > 1]
    if workload.mode != "trailing" or len(axes) > 1 or x.dtype.kind != "f":
        return None
    return partial(getattr(bottleneck, f"move_{workload.how}"), x, workload.size[axes[0]], 1, axes[0])


def _tinybrain(tinybrain: Any, workload: ImageWorkload, x: Array, threads: int) -> Call | None:
    """tinybrain's call, or None. It gets the transpose, because its fast paths are for Fortran order."""
    if workload.mode != "blocks" or workload.how not in ("mean", "max") or workload.has_gaps or x.ndim > 3:
        return None
    halve = tinybrain.downsample_with_averaging if workload.how == "mean" else tinybrain.downsample_with_max_pooling
    volume, factors = np.atleast_3d(x.T), (*workload.size[::-1], 1)[:3]
    shape = [n // k for n, k in zip(x.shape, workload.size, strict=True)]
    return lambda: halve(volume, factors)[0].T.reshape(shape)


def _scipy(ndimage: Any, workload: ImageWorkload, x: Array, threads: int) -> Call | None:
    how, is_clipped = workload.how, workload.mode in ("shrink", "trailing")
    if workload.mode == "blocks" or workload.has_gaps or how == "std" or (how == "mean" and is_clipped):
        return None
    function = ndimage.uniform_filter if how == "mean" else getattr(ndimage, f"{how}imum_filter")
    origin = [(k - 1) // 2 * (workload.mode == "trailing") for k in workload.size]
    return partial(function, x, workload.size, mode="nearest" if is_clipped else workload.mode, origin=origin)


_PEERS: Peers[ImageWorkload, Array] = {
    "opencv": ("cv2", _opencv),
    "bottleneck": ("bottleneck", _bottleneck),
    "tinybrain": ("tinybrain", _tinybrain),
    "scipy": ("scipy.ndimage", _scipy),
}


def peers_for(workload: ImageWorkload, x: Array, threads: int, names: Sequence[str] = tuple(_PEERS)) -> dict[str, Call]:
    """A call for each peer that is installed and can compute the workload. Only OpenCV can use threads."""
    return calls_of({name: _PEERS[name] for name in names}, workload, x, threads)
