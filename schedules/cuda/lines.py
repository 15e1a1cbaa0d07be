"""Windows that repeat along an axis, so that a run of outputs has the same taps wherever it starts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..integers import Int
from ..monoid import Monoid
from ..window import Axis, Covering, Sliding

Value = TypeVar("Value")
_Window = tuple[int, ...]

_LONGEST_PLAIN_FOLD = 8  # longer ones go in blocks, which round less and wait less
_ROUNDING_GROUP = 4


@dataclass(frozen=True)
class Line:
    """Every `period` outputs, the windows move on by `advance` inputs. Taps are counted from a run's origin."""

    kernel: int = 1
    dilation: int = 1
    period: int = 1
    advance: int = 1
    phase: int = 0
    is_covering: bool = False
    is_exact: bool = True  # whether every grouping of the taps gives the same bits

    @property
    def unit(self) -> int:
        """Runs of outputs start at multiples of this."""
        overlaps = not self.is_covering and self.advance == self.dilation == 1 and self.kernel > _LONGEST_PLAIN_FOLD
        return _ROUNDING_GROUP if overlaps and not self.is_exact else self.period

    def travel(self, outputs: Int) -> Int:
        return outputs // self.period * self.advance

    @functools.lru_cache(4096)  # noqa: B019  (lines are small, and few)
    def windows(self, outputs: int) -> list[_Window]:
        taps = range(0, self.kernel * self.dilation, self.dilation)
        if not self.is_covering:
            return [tuple(output * self.advance + tap for tap in taps) for output in range(outputs)]
        lead = taps[-1] // self.period * self.period + self.phase
        return [
            tuple(
                (output + lead - tap) // self.period for tap in taps[::-1] if (output + lead - tap) % self.period == 0
            )
            for output in range(outputs)
        ]

    @functools.lru_cache(4096)  # noqa: B019
    def reads(self, outputs: int) -> _Window:
        return tuple(sorted(set().union(*self.windows(outputs))))

    def span(self, outputs: int) -> int:
        if self.is_covering:
            return max(self.reads(outputs), default=0) + 1
        return (outputs - 1) * self.advance + (self.kernel - 1) * self.dilation + 1

    @functools.lru_cache(4096)  # noqa: B019
    def grouping(self, outputs: int) -> tuple[int, int]:
        """How many combinations these outputs take, and how many neighbours then share their common taps."""

        def count(group: int) -> int:
            made: list[None] = []
            _totals(self.windows(outputs), self.dilation, group, lambda tap: None, lambda a, b: made.append(None))
            return len(made)

        if self.is_covering or not self.is_exact:
            groups: Sequence[int] = [1 if self.is_covering else self.unit]
        else:
            groups = range(1, min(outputs, self.kernel) + 1)
        return min((count(group), group) for group in groups)

    def totals(
        self, outputs: int, read: Callable[[int], Value], combine: Callable[[Value, Value], Value]
    ) -> dict[_Window, Value]:
        """The total of each window that has taps."""
        return _totals(self.windows(outputs), self.dilation, self.grouping(outputs)[1], read, combine)


def _totals(
    windows: Sequence[_Window],
    step: int,
    group: int,
    read: Callable[[int], Value],
    combine: Callable[[Value, Value], Value],
) -> dict[_Window, Value]:
    """A group's common core is totalled once, and grown to the left; each window then joins its own right end.

    This is van Herk and Gil-Werman's scan. Nothing is subtracted, and the taps keep their order.
    """
    block_length = group if group > 2 else _LONGEST_PLAIN_FOLD

    @functools.cache
    def total(taps: _Window) -> Value:
        if len(taps) == 1:
            return read(taps[0])
        cut = len(taps) - 1 if len(taps) <= block_length else (len(taps) - 1) // block_length * block_length
        return combine(total(taps[:cut]), total(taps[cut:]))

    found: dict[_Window, Value] = {}
    left = [window for window in dict.fromkeys(windows) if window]
    while left:
        first = left[0]
        members = [w for w in left if w[0] <= first[-1] and (w[0] - first[0]) % step == 0][:group] or [first]
        taps = [tap for tap in first if tap >= members[-1][0]]
        suffixes = {taps[0]: total(tuple(taps))}
        for tap, after in reversed(list(itertools.pairwise(first[: len(first) - len(taps) + 1]))):
            suffixes[tap] = combine(total((tap,)), suffixes[after])
        for window in members:
            rest = tuple(tap for tap in window if tap > first[-1])
            found[window] = combine(suffixes[window[0]], total(rest)) if rest else suffixes[window[0]]
            left.remove(window)
    return found


def is_periodic(axis: Axis) -> bool:
    return isinstance(axis, Sliding | Covering)


def line_of(axis: Axis, monoid: Monoid) -> Line:
    assert isinstance(axis, Sliding | Covering)
    exact = monoid.idempotent or not any(dtype.is_float() for dtype in monoid.types)
    if isinstance(axis, Sliding):
        return Line(axis.kernel, axis.dilation, advance=axis.stride, is_exact=exact)
    phase = axis.begin % axis.stride if axis.is_static else 0
    return Line(axis.kernel, axis.dilation, axis.stride, 1, phase, is_covering=True, is_exact=exact)


def first_origin(axis: Axis) -> Int:
    """The position that the first run's taps are counted from."""
    assert isinstance(axis, Sliding | Covering)
    if isinstance(axis, Sliding):
        return 0 - axis.begin
    return axis.begin // axis.stride - (axis.kernel - 1) * axis.dilation // axis.stride


def early_outputs(axis: Axis) -> Int:
    """Where a gradient's phase is given at run time, runs start this far before the first output instead."""
    return axis.begin % axis.stride if isinstance(axis, Covering) and not axis.is_static else 0
