"""The van Herk/Gil-Werman algorithm, which takes three combines for each output, for a window of any length.

The taps are cut into blocks of the window's length, so every window is a suffix of one block and a prefix of the next.
Nothing is ever subtracted, so a NaN or a huge value reaches only the windows that hold it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from ..ir.builder import Condition
from ..ir.expressions import State
from ..ir.integers import Int, ceil_div
from ..ir.monoid import Folding

Value = TypeVar("Value")
TapSet: TypeAlias = tuple[int, ...]
LONGEST_PLAIN_FOLD = 8  # a longer one is summed in blocks, which rounds less and shortens the dependency chain


@dataclass(frozen=True)
class Line:
    """The taps that a scan reads, numbered from the start of its block."""

    is_real: Callable[[Int], Condition]
    read: Callable[[Int], State]


@dataclass(frozen=True)
class Slots:
    """`keep` stores an output's suffix total, `kept` loads it again, and `finish` receives the whole window's total."""

    keep: Callable[[Int, State], None]
    kept: Callable[[Int], State]
    finish: Callable[[Int, State], None]


@dataclass(frozen=True)
class Middle:
    """For a window longer than two blocks: the total of the whole blocks between its ends, and their number of taps."""

    total: State
    taps: int
    extra: int  # further taps after those blocks that all the outputs share


# Applies one step of a scan to each of the lines that are scanned together. `total` holds that line's running total.
Sweep: TypeAlias = Callable[[State, Callable[[Line, Slots], None]], None]


def one_line(line: Line, slots: Slots) -> Sweep:
    return lambda total, step: step(line, slots)


def _extend(folding: Folding, line: Line, total: State | None, tap: Int, backward: bool = False) -> State | None:
    """Adds a tap to a running total. A total of None is empty, which saves a combine with the identity."""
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
    size: Int,
    outputs: Int,
    unroll: int = 0,
    middle: Middle | None = None,
    steps: int = 1,
    bound: int | None = None,
) -> None:
    """Emits loops for the windows that start at the first `outputs` taps of a block of `size` taps.

    Each call of `sweep` takes `steps` taps. A size that is known only at run time has a `bound`.
    """
    builder, wide = folding.builder, folding.for_run_of(bound or size)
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


def scan_windows(
    windows: Sequence[TapSet],
    step: int,
    group: int,
    read: Callable[[int], Value],
    combine: Callable[[Value, Value], Value],
) -> dict[TapSet, Value]:
    """The same for windows whose taps are all known when compiling, and which may be strided or dilated.

    Each `group` of neighbouring windows totals its common taps once, and extends that to the left. Each window then
    adds its own taps on the right.
    """
    block_length = group if group > 2 else LONGEST_PLAIN_FOLD

    @functools.cache
    def total(taps: TapSet) -> Value:
        if len(taps) == 1:
            return read(taps[0])
        cut = len(taps) - 1 if len(taps) <= block_length else (len(taps) - 1) // block_length * block_length
        return combine(total(taps[:cut]), total(taps[cut:]))

    found: dict[TapSet, Value] = {}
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
