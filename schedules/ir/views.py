"""Where a tensor's elements lie, if it is a crop of another or has a border that is not stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .builder import Condition, all_of, within
from .expressions import call
from .integers import Int, most


@dataclass(frozen=True, eq=False)
class ViewAxis:
    """One dimension of a view. It has `size` stored elements, `pitch` apart, starting at position `begin`.

    Positions outside those take their values as scipy.ndimage's `mode` says. If channels are merged into the dimension,
    each `group` of elements moves as one.

    A last dimension that `is_gathered` may have any pitch. Merged with the one before it, it has runs of `members`
    elements, which lie `run_pitch` apart.
    """

    size: Int
    pitch: Int
    begin: Int = 0
    mode: str = ""
    group: int = 1
    is_gathered: bool = False
    members: int = 1
    run_pitch: Int = None

    @property
    def template_arguments(self) -> str:
        return f"Border::{self.mode}, {self.group}"

    def index(self, position: Int) -> Int:
        if self.mode in ("", "constant"):
            return position - self.begin
        return call(f"bordered<{self.template_arguments}>", position - self.begin, self.size)

    def offset(self, position: Int) -> Int:
        index = self.index(position)
        return (
            index * self.pitch
            if self.members == 1
            else index // self.members * self.run_pitch + index % self.members * self.pitch
        )

    def holds(self, position: Int) -> Condition:
        """Whether this position is read from memory. If not, it has the tensor's fill value."""
        return within(position - self.begin, self.size) if self.mode == "constant" else True

    def joined(self, inner: ViewAxis) -> ViewAxis:
        """Merges this dimension with the next, which must have no border."""
        group, size, begin = inner.size if self.mode else 1, self.size * inner.size, self.begin * inner.size
        return replace(self, size=size, pitch=inner.pitch, begin=begin, group=group, is_gathered=inner.is_gathered)

    def with_channels(self, channels: ViewAxis) -> ViewAxis:
        """The same for a fixed number of channels, which need not fill this dimension's pitch if they are gathered."""
        joined = self.joined(channels)
        return replace(joined, members=channels.size, run_pitch=self.pitch) if channels.is_gathered else joined


def offset_in(view: Sequence[ViewAxis], positions: Sequence[Int]) -> Int:
    return sum(place.offset(at) for place, at in zip(view, positions, strict=True))


def is_stored(view: Sequence[ViewAxis], positions: Sequence[Int]) -> Condition:
    return all_of(*map(ViewAxis.holds, view, positions))


def end_of(view: Sequence[ViewAxis]) -> Int:
    """One past the highest offset in the view. A pitch may be negative."""
    return 1 + sum(most((place.size - 1) * place.pitch, 0) for place in view)
