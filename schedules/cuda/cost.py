"""A model of a launch's time. It is arithmetic on counts, and none of it has been timed on a GPU.

Rules estimate the counts to rank their candidates; benchmarks/cuda_traffic.py takes them from the machine code.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = Any  # or an array of them, for many batch sizes at once

WARP = 32
SECTOR_BYTES = 32  # what the second cache moves at a time
LINE_BYTES = 128  # what the first cache, or shared memory, serves in a cycle
TRIP_MICROSECONDS = 0.5
_ISSUED_PER_CYCLE = 4  # warp instructions, on one multiprocessor
_CYCLES_PER_OWN_INSTRUCTION = 3  # a lone warp waits for some of its results
_REGISTERS = 1 << 16
_RESERVED_SHARED_BYTES = 1 << 10  # for each block


@dataclass(frozen=True)
class Card:
    """Bandwidths are what a copy reaches, in bytes a microsecond. The limits are for one multiprocessor."""

    multiprocessors: int
    megahertz: float
    memory_bandwidth: float
    cache_bandwidth: float
    most_warps: int
    most_blocks: int
    shared_bytes: int


_CARDS = {
    75: Card(40, 1590, 0.28e6, 1.2e6, 32, 16, 64 << 10),  # T4
    80: Card(108, 1410, 1.7e6, 4.0e6, 64, 32, 164 << 10),  # A100
    86: Card(82, 1700, 0.85e6, 2.3e6, 48, 16, 100 << 10),  # RTX 3090
    89: Card(128, 2520, 0.92e6, 5.0e6, 48, 24, 100 << 10),  # RTX 4090
    90: Card(132, 1980, 3.0e6, 5.5e6, 64, 32, 228 << 10),  # H100
    100: Card(148, 1960, 7.0e6, 12e6, 64, 32, 228 << 10),  # B200
    120: Card(170, 2410, 1.6e6, 7.0e6, 48, 24, 100 << 10),  # RTX 5090
}


def card_of(architecture: str) -> Card:
    """A typical card of the newest architecture that is not newer."""
    number = int("".join(filter(str.isdigit, architecture)))
    return _CARDS[max((known for known in _CARDS if known <= number), default=min(_CARDS))]


@dataclass(frozen=True)
class Block:
    """What the average block of a launch holds and does."""

    threads: int
    registers: float  # of each thread
    shared_bytes: int
    instructions: float  # of all its warps
    passes: float  # through the first cache or shared memory
    cache_bytes: float  # to and from the second cache
    trips: float  # to memory, each of which waits for the one before

    def resident(self, card: Card) -> int:
        """How many fit on a multiprocessor."""
        warps = -(-self.threads // WARP)
        by_registers = _REGISTERS // (-(-int(self.registers) // 8) * 8 * WARP) // 4 * 4  # in four equal files
        by_shared = card.shared_bytes // (self.shared_bytes + _RESERVED_SHARED_BYTES)
        return max(min(card.most_blocks, min(card.most_warps, by_registers) // warps, by_shared), 1)

    def occupancy(self, card: Card) -> float:
        return self.resident(card) * self.threads / WARP / card.most_warps


@dataclass(frozen=True)
class Times:
    """Microseconds that each resource would need alone, and the launch's whole time."""

    memory: Number
    issue: Number
    first_cache: Number
    second_cache: Number
    whole: Number


def times(card: Card, block: Block, blocks: Number, memory_bytes: Number) -> Times:
    """Resources overlap, so the busiest decides. Nothing hides the life of the first blocks, which is added."""
    on_busiest = np.ceil(blocks / card.multiprocessors)
    memory, second_cache = memory_bytes / card.memory_bandwidth, blocks * block.cache_bytes / card.cache_bandwidth
    issue = on_busiest * block.instructions / _ISSUED_PER_CYCLE / card.megahertz
    first_cache = on_busiest * block.passes / card.megahertz
    own_cycles = block.instructions / (block.threads / WARP) * _CYCLES_PER_OWN_INSTRUCTION
    life = block.trips * TRIP_MICROSECONDS + own_cycles / card.megahertz
    waiting = (np.ceil(on_busiest / block.resident(card)) - 1) * life
    busiest = np.maximum.reduce([memory, second_cache, issue, first_cache, waiting])
    return Times(memory, issue, first_cache, second_cache, busiest + life)


def units_touched(unit: int, length: int, steps: Iterable[tuple[float, float]], aligned: bool = False) -> float:
    """The lines or sectors in a warp's access of `length` bytes a lane.

    `steps` gives, innermost first, how many neighbouring lanes lie along each direction and how many bytes apart.
    """
    pieces, span, left = 1.0, float(length), float(WARP)
    for count, step in steps:
        lanes = min(count, left)
        left /= lanes
        if step - span < unit:
            span += (lanes - 1) * step
        else:
            pieces *= lanes
    return min(pieces * (max(span / unit, 1) if aligned else (span - length) / unit + 1), WARP)
