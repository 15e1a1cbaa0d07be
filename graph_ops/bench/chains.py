"""The `chains` workloads: whole filters, each written once over the few operations that every engine has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import graph_ops
from graph_ops.definitions.dtypes import Array

MARGIN = 32  # results are compared this far from the edges, so that each engine may use its cheapest border
UHD, FULL_HD, A4_PAGE = (2160, 3840), (1080, 1920), (3508, 2480)
_SMOOTHING, _SLOPE = np.array([1.0, 2, 1]), np.array([-1.0, 0, 1])


class Operations:
    """Ours, on NumPy's arrays. A peer overrides them. Windows lie over the first two axes."""

    def _window(self, x: Any, how: str, size: int | None = None, **options: Any) -> Any:
        return graph_ops.rolling(x, how, size, axes=(0, 1), mode="mirror", **options)

    def mean(self, x: Any, size: int) -> Any:
        return self._window(x, "mean", size)

    def variance(self, x: Any, size: int) -> Any:
        return self._window(x, "var", size)

    def covariance(self, x: Any, y: Any, size: int) -> Any:
        return self._window((x, y), "cov", size)

    def extreme(self, x: Any, how: str, size: int) -> Any:
        return self._window(x, how, size)

    def correlated(self, x: Any, down: Array, across: Array) -> Any:
        return self._window(x, "sum", weights=(down, across))

    def blurred(self, x: Any, sigma: float) -> Any:
        return self.correlated(x, graph_ops.gaussian(sigma), graph_ops.gaussian(sigma))

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def sqrt(self, x: Any) -> Any:
        return np.sqrt(x)

    def clip(self, x: Any, low: float, high: float | None) -> Any:
        return x.clip(low, high)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)


def guided(ops: Operations, x: Any, guide: Any) -> Any:
    a = ops.covariance(x, guide, 9) / (ops.variance(guide, 9) + 0.01)
    return ops.mean(a, 9) * guide + ops.mean(ops.mean(x, 9) - a * ops.mean(guide, 9), 9)


def top_hat(ops: Operations, x: Any) -> Any:
    return x - ops.extreme(ops.extreme(x, "min", 7), "max", 7)


def open_close(ops: Operations, x: Any) -> Any:
    for how in ("min", "max", "max", "min"):
        x = ops.extreme(x, how, 5)
    return x


def gradient(ops: Operations, x: Any) -> Any:
    return ops.extreme(x, "max", 3) - ops.extreme(x, "min", 3)


def band_pass(ops: Operations, x: Any) -> Any:
    return ops.blurred(x, 1) - ops.blurred(x, 2)


def edges(ops: Operations, x: Any) -> Any:
    smooth = ops.blurred(ops.cast(x, "float32"), 1)
    dx, dy = ops.correlated(smooth, _SMOOTHING, _SLOPE), ops.correlated(smooth, _SLOPE, _SMOOTHING)
    return ops.sqrt(dx * dx + dy * dy)


def harris(ops: Operations, x: Any) -> Any:
    dx, dy = ops.correlated(x, _SMOOTHING / 4, _SLOPE), ops.correlated(x, _SLOPE, _SMOOTHING / 4)
    a, b, c = ops.mean(dx * dx, 3), ops.mean(dx * dy, 3), ops.mean(dy * dy, 3)
    return a * c - b * b - 0.04 * (a + c) * (a + c)


def z_score(ops: Operations, x: Any) -> Any:
    return (x - ops.mean(x, 15)) / ops.sqrt(ops.variance(x, 15) + 1e-4)


def sauvola(ops: Operations, x: Any) -> Any:
    grey = ops.cast(x, "float32")
    return ops.mean(grey, 25) * (0.8 + ops.sqrt(ops.variance(grey, 25)) * (0.2 / 127.5))


def ssim(ops: Operations, x: Any, y: Any) -> Any:
    mx, my = ops.mean(x, 7), ops.mean(y, 7)
    product, squares = mx * my, mx * mx + my * my
    covariance, variances = ops.mean(x * y, 7) - product, ops.mean(x * x + y * y, 7) - squares
    return (2 * product + 1e-4) * (2 * covariance + 9e-4) / ((squares + 1e-4) * (variances + 9e-4))


def unsharp(ops: Operations, x: Any) -> Any:
    colours = ops.cast(x, "float32")
    return ops.cast(ops.clip(colours * 2.5 - ops.blurred(colours, 1.5) * 1.5 + 0.5, 0, 255), "uint8")


def peaks(ops: Operations, x: Any) -> Any:
    return ops.where((x == ops.extreme(x, "max", 9)) & (x > ops.mean(x, 31) + 0.1), x, 0.0)


@dataclass(frozen=True)
class ChainWorkload:
    function: Callable[..., Any]
    shape: Sequence[int]
    dtype: str
    allowed: float  # the error in a result
    arrays: int = 1
    group: str = "chains"

    @property
    def name(self) -> str:
        return f"{self.function.__name__}_{self.dtype}_{self.shape[0]}x{self.shape[1]}"

    def inputs(self) -> list[Array]:
        values = np.random.default_rng(0).random((self.arrays, *self.shape), np.float32)
        return [(each * (256 if self.dtype == "uint8" else 1)).astype(self.dtype) for each in values]


CHAINS = (
    ChainWorkload(guided, UHD, "float32", 1e-5, arrays=2),
    ChainWorkload(top_hat, UHD, "uint8", 0),
    ChainWorkload(open_close, UHD, "uint8", 0),
    ChainWorkload(gradient, (*FULL_HD, 3), "uint8", 0),
    ChainWorkload(band_pass, UHD, "float32", 1e-5),
    ChainWorkload(edges, FULL_HD, "uint8", 1e-3),
    ChainWorkload(harris, UHD, "float32", 1e-5),
    ChainWorkload(z_score, FULL_HD, "float32", 1e-4),
    ChainWorkload(sauvola, A4_PAGE, "uint8", 2e-3),
    ChainWorkload(ssim, FULL_HD, "float32", 1e-4, arrays=2),
    ChainWorkload(unsharp, (*FULL_HD, 3), "uint8", 1),
    ChainWorkload(peaks, FULL_HD, "float32", 0),
)
