"""Covers a footprint's rows with runs of taps, so that a window costs about as much as it is high.

A row is a few *chords*, or runs of neighbouring taps (Urbach and Wilkinson's term). A table at level n holds, at each
position of an input row, the total of the 2**n taps from there. A chord is then a few table entries, or a shorter chord
and a few entries. Nothing is subtracted, so a NaN or a huge value reaches only the windows that hold it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

_TABLE_COST = 3.5  # filling one table entry takes two loads and a store
_NESTED_TRIES = 8  # how many of the next shorter chords are tried as a chord's core


class Chord(NamedTuple):
    """`length` taps of one phase of a strided row, from the one at `start`."""

    phase: int
    start: int
    length: int


class ChordEntry(NamedTuple):
    phase: int
    start: int
    level: int


def chords_of(taps: Iterable[tuple[int, int]], step: int) -> tuple[Chord, ...]:
    """Joins taps, each a phase and an offset, wherever one follows another at a distance of `step`."""
    chords: list[Chord] = []
    for phase, offset in taps:
        if chords and (chords[-1].phase, chords[-1].start + chords[-1].length * step) == (phase, offset):
            chords[-1] = chords[-1]._replace(length=chords[-1].length + 1)
        else:
            chords.append(Chord(phase, offset, 1))
    return tuple(chords)


def entries_of(chord: Chord, levels: int, step: int, may_overlap: bool) -> list[ChordEntry]:
    """The table entries that make up the chord, from left to right."""
    entries, done = list[ChordEntry](), 0
    while done < chord.length:
        left = chord.length - done
        level = min(left.bit_length() - 1, levels)
        if may_overlap and entries and 1 << level < left <= 1 << entries[-1].level:
            level += 1
            done = chord.length - (1 << level)
        entries.append(ChordEntry(chord.phase, chord.start + done * step, level))
        done += 1 << level
    return entries


class ChordPlan:
    """How to make each of the `chords` from tables of up to `levels`. Without `nests`, only entries are used."""

    def __init__(self, chords: Collection[Chord], levels: int, step: int, may_overlap: bool, nests: bool) -> None:
        self.levels, self.parts = levels, dict[Chord, list[Chord | ChordEntry]]()
        for chord in sorted(chords, key=lambda chord: (chord.length, chord)):
            options: list[list[Chord | ChordEntry]] = [[*entries_of(chord, levels, step, may_overlap)]]
            for core in itertools.islice(reversed(self.parts), _NESTED_TRIES * nests):
                before, is_between = divmod(core.start - chord.start, step)
                after = chord.length - before - core.length
                if core.phase == chord.phase and not is_between and min(before, after) >= 0:
                    ends = chord._replace(length=before), Chord(chord.phase, core.start + core.length * step, after)
                    left, right = (entries_of(end, levels, step, may_overlap) for end in ends)
                    options.append([*left, core, *right])
            self.parts[chord] = min(options, key=_loads)

    def loads(self, chords: Iterable[Chord]) -> int:
        return sum(_loads(self.parts[chord]) for chord in chords)


def _loads(parts: Sequence[Chord | ChordEntry]) -> int:
    return sum(isinstance(part, ChordEntry) for part in parts)


def cheapest_plans(rows: Sequence[Collection[Chord]], step: int, may_overlap: bool, nests: bool) -> list[ChordPlan]:
    """A plan for the chords of each input row, all with the number of tables that costs least."""
    longest = max((chord.length for chords in rows for chord in chords), default=1)
    phases = len({chord.phase for chords in rows for chord in chords})

    def cost(plans: Sequence[ChordPlan]) -> float:
        return sum(plan.loads(plan.parts) + _TABLE_COST * plan.levels * phases for plan in plans)

    options = (
        [ChordPlan(footprint_rows, n, step, may_overlap, nests) for footprint_rows in rows]
        for n in range(longest.bit_length())
    )
    return min(options, key=cost)
