"""Which axes of a shape are pooled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graph_ops._schedules.window import Axis, Channels, Int, is_exactly
from graph_ops.errors import ArgumentError

Shape: TypeAlias = tuple[Int, ...]


@dataclass(frozen=True)
class Layout:
    """A shape taken apart: `(*planes, *spatial)`, or `(*planes, *spatial, channels)`."""

    planes: Shape
    spatial: Shape
    channels: Shape

    @staticmethod
    def of(shape: Sequence[Int], rank: int, channels_last: bool) -> Layout:
        if len(shape) not in (rank + 1, rank + 2):
            raise ArgumentError(
                f"the input has shape {tuple(shape)}; {rank}-D pooling takes {rank + 2} axes, or {rank + 1} unbatched"
            )
        stop = len(shape) - channels_last
        return Layout(tuple(shape[: stop - rank]), tuple(shape[stop - rank : stop]), tuple(shape[stop:]))

    def resized(self, spatial: Sequence[Int]) -> Shape:
        return (*self.planes, *spatial, *self.channels)

    def with_channels(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return (*axes, *(Channels(count, count) for count in self.channels if not is_exactly(count, 1)))

    @property
    def unpooled(self) -> Shape:
        """A parameter's shape."""
        return (*self.planes, *self.channels)

    @property
    def counts(self) -> tuple[int, ...]:
        return (math.prod(self.planes),)
