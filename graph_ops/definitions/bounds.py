"""An axis whose windows start and stop where arrays say. Those arrays are a request's last parameters.

| Kind | Its arrays | Output `o` takes the rows |
|---|---|---|
| "offsets" | One more than the outputs | From `offsets[o]` to before `offsets[o + 1]` |
| "ids" | An id for each row | Whose id is `o` |
| "sorted_ids" | The ids, the rows in stable order of id, and offsets into that order | The same |
| "spans" | A start and a stop for each output, neither of which falls | From `starts[o]` to before `stops[o]` |
| "trailing" | The starts alone | From `starts[o]` to `o` |
| "so_far", "from_on" | None | Up to `o`, or from `o` on |

With a `decay`, one more array holds the factor by which a weight falls from each row to the next. It has a single
element if the decay is "constant", and otherwise one before each row and one after the last.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from graph_ops._schedules.window import Axis, Int

MOST_ROWS = 2**30 - 1  # accumulators are sized for this many, so that one kernel serves every length
KINDS = ("offsets", "ids", "sorted_ids", "spans", "trailing", "so_far", "from_on")
DECAYS = ("", "constant", "varying")


class Bounds(NamedTuple):
    kind: str
    dtype: str = "int64"  # of the arrays of indices
    may_be_empty: bool = True
    decay: str = ""
    is_reversed: bool = False  # a weight falls with the distance from a window's first row, and not from its last

    @property
    def are_disjoint(self) -> bool:
        """The other kinds have a window for each row."""
        return self.kind in KINDS[:3]

    def shapes(self, size: Int, out: Int) -> list[tuple[Int, ...]]:
        lengths = {
            "offsets": [out + 1],
            "ids": [size],
            "sorted_ids": [size, size, out + 1],
            "spans": [out, out],
            "trailing": [out],
        }.get(self.kind, [])
        return [(length,) for length in lengths + [1 if self.decay == "constant" else size + 1] * bool(self.decay)]

    @property
    def dtypes(self) -> tuple[str, ...]:
        decays = bool(self.decay)
        return (self.dtype,) * (len(self.shapes(0, 0)) - decays) + ("float64",) * decays


@dataclass(frozen=True)
class Bounded(Axis):
    """In a spec it only names the arrays. `compiler/nodes/bounded.py` gives it their reads."""

    bounds: Bounds = Bounds("offsets")  # noqa: RUF009  (it is immutable)
    is_transposed: bool = False

    def max_taps(self) -> None:
        return None

    def transposed(self) -> Axis:
        return replace(self, size=self.out, out=self.size, is_transposed=not self.is_transposed)
