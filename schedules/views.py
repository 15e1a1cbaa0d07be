"""Where a tensor's elements lie, if it is a crop of another or has a border that is not stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .expressions import call
from .integers import Int, most
from .ir import Condition, all_of, within


@dataclass(frozen=True, eq=False)
class Placement:
    """One dimension. Its `size` stored elements are `pitch` apart, and the first is at position `begin`.

    The others are what scipy.ndimage's `mode` makes them, taking `group` elements as one.
    """

    size: Int
    pitch: Int
    begin: Int = 0
    mode: str = ""
    group: int = 1

    @property
    def template_arguments(self) -> str:
        return f"Border::{self.mode}, {self.group}"

    def index(self, position: Int) -> Int:
        if self.mode in ("", "constant"):
            return position - self.begin
        return call(f"bordered<{self.template_arguments}>", position - self.begin, self.size)

    def holds(self, position: Int) -> Condition:
        """Whether the element is read from memory, or is the tensor's fill."""
        return within(position - self.begin, self.size) if self.mode == "constant" else True

    def joined(self, inner: Placement) -> Placement:
        """With a dimension that has no border, and exactly fills this one's pitch."""
        group = inner.size if self.mode else 1
        return replace(self, size=self.size * inner.size, pitch=inner.pitch, begin=self.begin * inner.size, group=group)


def offset_in(view: Sequence[Placement], positions: Sequence[Int]) -> Int:
    return sum(place.index(at) * place.pitch for place, at in zip(view, positions, strict=True))


def is_stored(view: Sequence[Placement], positions: Sequence[Int]) -> Condition:
    return all_of(*map(Placement.holds, view, positions))


def end_of(view: Sequence[Placement]) -> Int:
    """Just past the highest offset. A pitch may be negative."""
    return 1 + sum(most((place.size - 1) * place.pitch, 0) for place in view)
