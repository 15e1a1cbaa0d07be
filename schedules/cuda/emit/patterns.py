"""The tap patterns of periodic axes. A run of outputs has the same relative taps wherever it starts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...algorithms.scan import LONGEST_PLAIN_FOLD, TapSet, Value, scan_windows
from ...ir.integers import Int
from ...ir.monoid import Monoid
from ...ir.selection import Selection
from ...window import Axis

_ROUNDING_GROUP = 4


@dataclass(frozen=True)
class TapPattern:
    """Every `period` outputs, the windows advance by `advance` inputs. Taps are counted from the run's origin."""

    kernel: int = 1
    dilation: int = 1
    period: int = 1
    advance: int = 1
    phase: int = 0
    is_covering: bool = False
    is_exact: bool = True  # whether every grouping of the taps gives the same bits

    @property
    def unit(self) -> int:
        """A run of outputs must start at a multiple of this, so that every tiling rounds the same way."""
        overlaps = not self.is_covering and self.advance == self.dilation == 1 and self.kernel > LONGEST_PLAIN_FOLD
        return _ROUNDING_GROUP if overlaps and not self.is_exact else self.period

    def travel(self, outputs: Int) -> Int:
        return outputs // self.period * self.advance

    @functools.lru_cache(4096)  # noqa: B019  (lines are small, and few)
    def windows(self, outputs: int) -> list[TapSet]:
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

    def numbers(self, output: int) -> list[int]:
        """The tap number of each of this output's reads."""
        if not self.is_covering:
            return list(range(self.kernel))
        return [n for n in reversed(range(self.kernel)) if (output + self.phase - n * self.dilation) % self.period == 0]

    @functools.lru_cache(4096)  # noqa: B019
    def reads(self, outputs: int) -> TapSet:
        return tuple(sorted(set().union(*self.windows(outputs))))

    def span(self, outputs: int) -> int:
        if self.is_covering:
            return max(self.reads(outputs), default=0) + 1
        return (outputs - 1) * self.advance + (self.kernel - 1) * self.dilation + 1

    @functools.lru_cache(4096)  # noqa: B019
    def grouping(self, outputs: int) -> tuple[int, int]:
        """Returns the fewest combines that these outputs take, and the size of the groups that share taps to achieve
        it.
        """

        def count(group: int) -> int:
            made: list[None] = []
            scan_windows(self.windows(outputs), self.dilation, group, lambda tap: None, lambda a, b: made.append(None))
            return len(made)

        if self.is_covering or not self.is_exact:
            groups: Sequence[int] = [1 if self.is_covering else self.unit]
        else:
            groups = range(1, min(outputs, self.kernel) + 1)
        return min((count(group), group) for group in groups)

    def totals(
        self, outputs: int, read: Callable[[int], Value], combine: Callable[[Value, Value], Value]
    ) -> dict[TapSet, Value]:
        """Emits the total of each window that has any taps."""
        return scan_windows(self.windows(outputs), self.dilation, self.grouping(outputs)[1], read, combine)


def pattern_of(axis: Axis, monoid: Monoid) -> TapPattern:
    exact = monoid.idempotent or isinstance(monoid, Selection) or not any(dtype.is_float() for dtype in monoid.types)
    if axis.slides:
        return TapPattern(axis.kernel, axis.dilation, advance=axis.stride, is_exact=exact)
    phase = axis.begin % axis.stride if axis.is_static else 0
    return TapPattern(axis.kernel, axis.dilation, axis.stride, 1, phase, is_covering=True, is_exact=exact)


def first_origin(axis: Axis) -> Int:
    """The position that the first run's taps are counted from."""
    if axis.slides:
        return 0 - axis.begin
    return axis.begin // axis.stride - (axis.kernel - 1) * axis.dilation // axis.stride


def early_outputs(axis: Axis) -> Int:
    """How far before the first output the runs start.

    It is nonzero only for a gradient whose pad is a run-time value.
    """
    return axis.begin % axis.stride if not axis.slides and not axis.is_static else 0
