"""A window in a logarithmic number of steps: totals of 2 taps are combined into totals of 4, then of 8, and so on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..ir.expressions import State
from ..ir.monoid import Folding, Monoid
from ..window import Axis


class Doubling(NamedTuple):
    """Makes a total of `length` taps from two shorter ones. They overlap only if the reducer is idempotent."""

    length: int
    earlier: int
    later: int


def steps_of(kernel: int, monoid: Monoid) -> list[Doubling]:
    """The steps that build a window of `kernel` taps from powers of two, so that long delays are whole vectors."""
    steps, run, rest = [], 1, 0
    may_overlap = monoid.idempotent and monoid.commutative
    while True:
        if kernel & run and not may_overlap:
            steps += [Doubling(rest + run, rest, run)] * (rest > 0)
            rest += run
        if 2 * run > kernel:
            return steps + [Doubling(kernel, run, run)] * (may_overlap and run < kernel)
        steps.append(Doubling(2 * run, run, run))
        run *= 2


def of_columns(folding: Folding, axis: Axis, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row whose taps are all known when compiling."""
    steps, padding = {step.length: step for step in steps_of(axis.kernel, folding.monoid)}, folding.identity()

    @functools.cache
    def run(length: int, column: int) -> State:
        if length == 1:
            return read(column) if 0 <= column < axis.size else padding
        _, earlier, later = steps[length]
        parts = run(earlier, column), run(later, column + (length - later) * axis.dilation)
        return padding if all(part is padding for part in parts) else folding.combine(*parts)

    return (run(axis.kernel, axis.origin(output)) for output in range(axis.out))


def doubled(folding: Folding, runs: Sequence[State]) -> State:
    """The total of 1, 2, 4 or 8 neighbouring runs, combined as doubling would."""
    middle = len(runs) // 2
    return folding.combine(doubled(folding, runs[:middle]), doubled(folding, runs[middle:])) if middle else runs[0]
