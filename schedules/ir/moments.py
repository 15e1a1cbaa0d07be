"""The operation of a compute node that takes second moments about a pivot, as a variance does."""

from __future__ import annotations

from dataclasses import dataclass

from hidet.ir import dtypes
from hidet.ir.type import DataType

from .monoid import Monoid


@dataclass(frozen=True, eq=False)
class Moments(Monoid):
    """Any rule may treat it as a monoid. A rule that knows its parts can choose the pivots, and do much less.

    The state starts with the number of taps and a pivot for each input. Then come the sums of each input's distance
    from its pivot, and for each of the `pairs` of inputs the sum of the products of their distances. An element's
    pivots are its values, and its number is 0 or 1. A tap's weight multiplies all of these but the pivots.
    """

    pairs: tuple[tuple[int, int], ...] = ()
    precision: DataType = dtypes.float64  # what the sums need, if each pivot is near its taps' mean
    is_repaired: bool = False  # whether the caller runs it again if a CPU's sums leave that precision's range

    @property
    def inputs(self) -> int:
        return 1 + max(map(max, self.pairs))

    @property
    def parts(self) -> int:
        """Any further parts serve only to extend the range, or to choose among the taps for a pivot."""
        return 1 + 2 * self.inputs + len(self.pairs)
