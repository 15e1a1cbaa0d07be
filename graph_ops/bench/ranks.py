"""The `ranks` workloads: medians, quantiles and modes, and what their results must be."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import graph_ops
from graph_ops.bench.filters import FOOTPRINTS, FilterWorkload
from graph_ops.definitions.dtypes import Array

_SENSOR_NOISE = 0.02  # of the full range
_SHARE_OF_GAPS = 0.05
_LABELS, _VOXELS_ACROSS_A_LABEL = 1000, 11


@dataclass(frozen=True)
class RankWorkload(FilterWorkload):
    """Its `window` is "box", "trailing" or a key of `FOOTPRINTS`; or "blocks", whose side is `radius`."""

    mode: str = "nearest"
    content: str = "noise"  # or "photo", "walk", "gaps" (a walk with NaN in it) or "labels"
    q: float = 0.5

    def input(self) -> Array:
        random = np.random.default_rng(0)
        if self.content == "photo":
            photo = importlib.import_module("skimage.data").astronaut()
            photo = photo if len(self.shape) > self.rank else photo[..., 1]
            photo = photo[tuple(map(slice, self.shape))]
            growth = [(0, size - stored) for size, stored in zip(self.shape, photo.shape, strict=True)]
            x = np.pad(photo / 255, growth, "symmetric") + _SENSOR_NOISE * random.standard_normal(self.shape)
            return np.asarray(x.clip(0, 1) * (np.iinfo(self.dtype).max if "int" in self.dtype else 1), self.dtype)
        if self.content == "labels":
            labels = random.integers(0, np.iinfo(self.dtype).max, _LABELS, self.dtype)
            cells = random.choice(labels, [size // _VOXELS_ACROSS_A_LABEL + 1 for size in self.shape])
            return np.asarray(cells[np.ix_(*(np.arange(size) // _VOXELS_ACROSS_A_LABEL for size in self.shape))])
        x = super().input()
        if self.content != "noise":
            x = x.cumsum(0)
            x[random.random(self.shape) < _SHARE_OF_GAPS * (self.content == "gaps")] = np.nan
        return np.asarray(x)

    @functools.cached_property
    def taps(self) -> dict[str, Any]:
        return {"footprint": self.kernel} if self.window in FOOTPRINTS else {"size": len(self.kernel)}

    @property
    def kernel(self) -> Array:
        if self.window in FOOTPRINTS:
            return FOOTPRINTS[self.window](self.radius)
        return np.ones([self.radius if self.window == "blocks" else 2 * self.radius + 1] * self.rank, bool)

    def call(self, x: Array) -> Callable[[], Any]:
        options: dict[str, Any] = {"axes": tuple(range(self.rank)), "skipna": self.content == "gaps"}
        if self.window == "blocks":
            return functools.partial(graph_ops.coarsen, x, self.how, self.radius, **options)
        options |= {"align": "trailing"} if self.window == "trailing" else {"mode": self.mode}
        options |= {"q": self.q, "method": "lower"} if self.how == "quantile" else {}
        return functools.partial(graph_ops.rolling, x, self.how, **self.taps, **options)

    def _windows(self, x: Array, outputs: Sequence[Array]) -> Array:
        """A row of taps for each output."""
        side, places = len(self.kernel), [at[:, None] for at in outputs]
        step, lead = {"blocks": (side, 0), "trailing": (1, side - 1)}.get(self.window, (1, side // 2))
        for axis, numbers in enumerate(np.nonzero(self.kernel)):
            places[axis] = (places[axis] * step + numbers - lead).clip(0, x.shape[axis] - 1)
        return x[tuple(places)]

    def samples(self, x: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        """Peers differ from each other at the start of a series, and between tied modes. Those are not checked here."""
        outputs = super().samples(x, shape)
        is_agreed = outputs[0] >= len(self.kernel) * (self.window == "trailing")
        if self.how == "mode":
            counts = (np.unique_counts(taps).counts for taps in self._windows(x, outputs))
            is_agreed = np.array([(histogram == histogram.max()).sum() == 1 for histogram in counts])
        return tuple(at[is_agreed] for at in outputs)

    def expected(self, x: Array, outputs: Sequence[Array]) -> Array:
        windows = self._windows(x, outputs)
        if self.how == "mode":
            return np.array(
                [histogram.values[histogram.counts.argmax()] for histogram in map(np.unique_counts, windows)],
                np.float64,
            )
        method: Any = "lower" if self.how == "quantile" else "linear"
        return np.asarray(np.nanquantile(windows.astype(np.float64), self.q, axis=1, method=method))
