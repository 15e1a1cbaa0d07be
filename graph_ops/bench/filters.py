"""The `shapes` workloads: windows that are not plain boxes, and what their results must be."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import graph_ops
from graph_ops._schedules.window import stored_positions
from graph_ops.definitions.dtypes import Array

_SAMPLES = 3000


def _distances(radius: int, rank: int) -> Array:
    """The squared distance of each tap from the centre."""
    return np.asarray(sum(axis**2 for axis in np.ix_(*[np.arange(-radius, radius + 1)] * rank)))


def _line(radius: int) -> Array:
    """It rises by one row for every two columns."""
    footprint, columns = np.zeros((radius // 2 * 2 + 1, 2 * radius + 1), bool), np.arange(-radius, radius + 1)
    footprint[radius // 2 + np.fix(columns / 2).astype(int), radius + columns] = True
    return footprint


def _gabor(radius: int) -> Array:
    rows, columns = np.ix_(*[np.arange(-radius, radius + 1) / radius] * 2)
    weights = np.exp(-2 * (rows**2 + columns**2)) * np.cos(4 * rows + 3 * columns + 1)
    return np.asarray(weights / abs(weights).sum())


FOOTPRINTS: dict[str, Callable[[int], Array]] = {
    "disk": lambda radius: _distances(radius, 2) <= radius**2,
    "ball": lambda radius: _distances(radius, 3) <= radius**2,
    "ring": lambda radius: abs(np.sqrt(_distances(radius, 2)) - (radius - 1.5)) <= 1.5,
    "line": _line,
}


@dataclass(frozen=True)
class FilterWorkload:
    name: str
    group: str
    how: str
    shape: Sequence[int]
    dtype: str
    window: str  # a key of `FOOTPRINTS`, "gaussian" or "gabor"
    radius: int
    rank: int = 2  # the window lies over the first axes
    mode: str = "mirror"

    def input(self) -> Array:
        random = np.random.default_rng(0)
        if "int" in self.dtype:
            return random.integers(0, np.iinfo(self.dtype).max, self.shape, self.dtype, endpoint=True)
        return random.standard_normal(self.shape).astype(self.dtype)

    @functools.cached_property
    def taps(self) -> dict[str, Any]:
        """The window, as an argument of `rolling`."""
        if self.window in FOOTPRINTS:
            return {"footprint": FOOTPRINTS[self.window](self.radius)}
        is_gaussian = self.window == "gaussian"
        return {"weights": (graph_ops.gaussian(self.radius / 4),) * self.rank if is_gaussian else _gabor(self.radius)}

    @property
    def kernel(self) -> Array:
        """The footprint, or the weights as one array."""
        (taps,) = self.taps.values()
        return np.asarray(functools.reduce(np.multiply.outer, taps) if isinstance(taps, tuple) else taps)

    def call(self, x: Array) -> Callable[[], Any]:
        options = {"axes": tuple(range(self.rank)), "mode": self.mode, "dtype": self.dtype, **self.taps}
        return functools.partial(graph_ops.rolling, x, self.how, **options)

    def samples(self, x: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        """The outputs to check, since a plain reference would take minutes for all. A fifth lie on an edge."""
        random = np.random.default_rng(1)
        return tuple(random.integers(-size // 16, size + size // 16, _SAMPLES).clip(0, size - 1) for size in shape)

    def expected(self, x: Array, outputs: Sequence[Array]) -> Array:
        """The exact results at these outputs, in float64."""
        kernel, values, is_real = self.kernel, [at[:, None] for at in outputs], np.array(True)
        for axis, numbers in enumerate(np.nonzero(kernel)):
            positions = values[axis] + numbers - kernel.shape[axis] // 2
            is_real = is_real & ((self.mode != "shrink") | ((positions >= 0) & (positions < x.shape[axis])))
            values[axis] = stored_positions(positions, x.shape[axis], self.mode)
        taps, weights = x[tuple(values)].astype(np.float64), kernel[np.nonzero(kernel)] * is_real
        if self.how in ("sum", "mean"):
            return np.asarray((taps * weights).sum(1) / (weights.sum(1) if self.how == "mean" else 1))
        return np.asarray(getattr(np, f"nan{self.how}")(np.where(is_real, taps, np.nan), axis=1))
