"""Lists a window's taps as distances in a block of memory, for the rules that update a window as it slides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def runs_of(footprint: Any, distances: Sequence[int]) -> Any:
    """The start and the length of each run of taps along the last axis. Taps lie `distances` apart on each axis."""
    edges = np.argwhere(np.diff(footprint, prepend=False, append=False))
    return np.stack([edges[::2] @ np.asarray(distances), edges[1::2, -1] - edges[::2, -1]], axis=1)


def changes_of(footprint: Any, distances: Sequence[int], move: int) -> Any:
    """Pairs of a tap that leaves and a tap that enters, when the window moves on by this distance."""
    taps = np.argwhere(footprint) @ np.asarray(distances)
    return np.stack([np.setdiff1d(taps, taps + move), np.setdiff1d(taps + move, taps)], axis=1)
