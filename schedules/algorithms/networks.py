"""Generates selection networks: fixed sequences of minima and maxima that give chosen ranks of their inputs.

Sorted lists are merged in pairs by Batcher's odd-even merge. After each merge, values that can no longer have a wanted
rank are dropped. At the end, every operation that no result depends on is deleted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

Value = TypeVar("Value")


class Exchange(NamedTuple):
    """Makes the wires `low` and `high` from the wires `a` and `b`. One that nothing reads is None."""

    a: int
    b: int
    low: int | None
    high: int | None


@dataclass(frozen=True)
class Network:
    """Its first wires are the inputs, list after list."""

    exchanges: tuple[Exchange, ...]
    results: tuple[int, ...]

    @property
    def operations(self) -> int:
        return sum((each.low is not None) + (each.high is not None) for each in self.exchanges)

    def apply(
        self,
        read: Callable[[int], Value],
        minimum: Callable[[Value, Value], Value],
        maximum: Callable[[Value, Value, Value | None], Value],
    ) -> list[Value]:
        """Each input is read when it is first needed. `maximum` is also given the minimum, if that was computed."""
        wires: dict[int, Value] = {}

        def wire(number: int) -> Value:
            if number not in wires:
                wires[number] = read(number)
            return wires[number]

        for a, b, low, high in self.exchanges:
            pair = wire(a), wire(b)
            if low is not None:
                wires[low] = minimum(*pair)
            if high is not None:
                wires[high] = maximum(*pair, None if low is None else wires[low])
        return [*map(wire, self.results)]


class _Wiring:
    def __init__(self, inputs: int) -> None:
        self._wires, self._exchanges = inputs, list[tuple[int, int, int, int]]()

    def _exchange(self, a: int, b: int) -> list[int]:
        self._exchanges.append((a, b, self._wires, self._wires + 1))
        self._wires += 2
        return [self._wires - 2, self._wires - 1]

    def merged(self, a: Sequence[int], b: Sequence[int]) -> list[int]:
        if not a or not b:
            return [*a, *b]
        if len(a) == len(b) == 1:
            return self._exchange(a[0], b[0])
        evens, odds = self.merged(a[::2], b[::2]), self.merged(a[1::2], b[1::2])
        pairs = min(len(odds), len(evens) - 1)
        middle = [wire for pair in zip(odds, evens[1:], strict=False) for wire in self._exchange(*pair)]
        return [evens[0], *middle, *odds[pairs:], *evens[pairs + 1 :]]

    def pruned(self, results: Sequence[int]) -> Network:
        needed, kept = set(results), []
        for a, b, low, high in reversed(self._exchanges):
            if low in needed or high in needed:
                kept.append(Exchange(a, b, low if low in needed else None, high if high in needed else None))
                needed |= {a, b}
        return Network(tuple(reversed(kept)), tuple(results))


def _selecting(lengths: Sequence[int], ranks: Sequence[int], merges_in_turn: bool) -> Network:
    wiring, starts = _Wiring(sum(lengths)), [sum(lengths[:number]) for number in range(len(lengths))]
    lists = [list(range(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
    low, high, left = min(ranks), max(ranks), sum(lengths)

    def trimmed(wires: list[int]) -> list[int]:
        """Drops those with too many values above them to reach `low`, or too many below them to stay within `high`."""
        nonlocal low, high, left
        skipped = max(low - (left - len(wires)), 0)
        kept = wires[skipped : high + 1]
        low, high, left = low - skipped, high - skipped, left - (len(wires) - len(kept))
        return kept

    def merged(group: Sequence[list[int]]) -> list[int]:
        if len(group) == 1:
            return trimmed(group[0])
        cut = len(group) - 1 if merges_in_turn else (len(group) + 1) // 2
        return trimmed(wiring.merged(merged(group[:cut]), merged(group[cut:])))

    wires = merged(lists)
    return wiring.pruned([wires[low + rank - min(ranks)] for rank in ranks])


@functools.lru_cache(256)
def network_for(lengths: tuple[int, ...], ranks: tuple[int, ...]) -> Network:
    """Gives these ranks among all the values of sorted lists of these lengths."""
    options = [_selecting(lengths, ranks, in_turn) for in_turn in (False, True)[: 1 + (len(lengths) <= 16)]]
    return min(options, key=lambda network: network.operations)


def sorter(count: int) -> Network:
    return network_for((1,) * count, tuple(range(count)))
