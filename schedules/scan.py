"""Van Herk/Gil-Werman: a window is a suffix of one block of taps and a prefix of a later one.

Nothing is ever subtracted, so a NaN or a huge value reaches only the windows that hold it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from .expressions import State
from .integers import Int, ceil_div
from .ir import Condition
from .monoid import Folding


@dataclass(frozen=True)
class Line:
    """Taps by their number from the start of a block."""

    is_real: Callable[[Int], Condition]
    read: Callable[[Int], State]


@dataclass(frozen=True)
class Slots:
    """Where each output's suffix waits for its prefix, and where the two then go."""

    keep: Callable[[Int, State], None]
    kept: Callable[[Int], State]
    finish: Callable[[Int, State], None]


@dataclass(frozen=True)
class Middle:
    """For a window of several blocks: the total of those between its ends, and their number of taps."""

    total: State
    taps: int
    extra: int  # taps after them that every output of the block has too


# Takes one step of a scan on every line that is scanned together, with `total` as each one's running total.
Sweep: TypeAlias = Callable[[State, Callable[[Line, Slots], None]], None]


def one_line(line: Line, slots: Slots) -> Sweep:
    return lambda total, step: step(line, slots)


def _extend(folding: Folding, line: Line, total: State | None, tap: Int, backward: bool = False) -> State | None:
    """In straight-line code a total starts as None, which saves combining with the identity."""
    real = line.is_real(tap)
    if real is False:
        return total
    longer = total or folding.accumulator()
    with folding.builder.when(real):
        state = folding.converted(line.read(tap))
        if total:
            state = folding.combine(state, total) if backward else folding.combine(total, state)
        folding.assign(longer, state)
    return longer


def scan_block(
    folding: Folding,
    sweep: Sweep,
    size: int,
    outputs: Int,
    unroll: int = 0,
    middle: Middle | None = None,
    steps: int = 1,
) -> None:
    """The windows that start at the first `outputs` of a block's `size` taps, so many `steps` to a sweep."""
    builder, wide = folding.builder, folding.for_run_of(size)
    total, far = wide.accumulator(), size + (middle.taps if middle else 0)

    def restart(line: Line, slots: Slots, start: State) -> None:
        wide.assign(total, wide.converted(start))

    def grow(line: Line, slots: Slots, tap: Int) -> None:
        _extend(wide, line, total, tap)

    def grow_suffix(line: Line, slots: Slots, back: Int) -> None:
        tap = size - 1 - back
        _extend(wide, line, total, tap, backward=True)
        with builder.when(tap < outputs):
            slots.keep(tap, folding.converted(total))

    def grow_prefix(line: Line, slots: Slots, output: Int) -> None:
        with builder.when(output > 0):
            grow(line, slots, far + output - 1)
        slots.finish(output, folding.combine(slots.kept(output), total))

    def sweep_all(count: Int, step: Callable[[Line, Slots, Int], None]) -> None:
        def several(line: Line, slots: Slots, first: Int) -> None:
            for number in range(steps):
                with builder.when(number == 0 or first + number < count):
                    step(line, slots, first + number)

        with builder.loop("sweep", ceil_div(count, steps), unroll) as number:
            sweep(total, partial(several, first=number * steps))

    sweep(total, partial(restart, start=wide.identity()))
    sweep_all(size, grow_suffix)
    sweep(total, partial(restart, start=middle.total if middle else wide.identity()))
    if middle:
        builder.each("extra", middle.extra, lambda tap: sweep(total, partial(grow, tap=far + tap)))
        far += middle.extra
    sweep_all(outputs, grow_prefix)


def scan_in_registers(folding: Folding, line: Line, size: int, outputs: int) -> Iterator[State]:
    """The same as straight-line code, for a block whose suffixes fit in registers."""
    suffixes: list[State | None] = [None]
    for tap in reversed(range(size)):
        shorter = suffixes[-1] and folding.builder.copy_state("suffix", suffixes[-1])
        suffixes.append(_extend(folding, line, shorter, tap, backward=True))
    prefix = None
    for output in range(outputs):
        prefix = _extend(folding, line, prefix, size + output - 1) if output else None
        yield folding.combine_all([part for part in (suffixes.pop(), prefix) if part] or [folding.identity()])
