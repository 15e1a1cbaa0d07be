"""The values beyond an array's ends, by scipy.ndimage's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graph_ops._schedules.window import Int
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Border
from graph_ops.definitions.terms import Term

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")


@dataclass(frozen=True)
class Bordering:
    """A pool's input, lengthened on each spatial axis before the window sees it."""

    mode: str
    pads: tuple[tuple[int, int], ...]
    fill: Term | None = None

    def sizes(self, stored: Sequence[Int]) -> list[Int]:
        return [size + sum(pads) for size, pads in zip(stored, self.pads, strict=True)]

    def borders(self, stored: Sequence[Int]) -> tuple[Border | None, ...]:
        return tuple(Border(n, p[0], self.mode) if any(p) else None for n, p in zip(stored, self.pads, strict=True))


def stored_indices(start: int, stop: int, size: int, mode: str) -> Array:
    """The elements that stand for these positions, in any mode but "constant"."""
    positions = np.arange(start, stop)
    if mode in ("nearest", "wrap"):
        return positions.clip(0, size - 1) if mode == "nearest" else positions % size
    period = 2 * size if mode == "reflect" else max(2 * size - 2, 1)
    phases = positions % period
    return np.where(phases < size, phases, period - (mode == "reflect") - phases)
