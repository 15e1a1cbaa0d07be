"""A model of a launch's time. It is arithmetic on counts, with a few factors that are fitted to an H100's timings.

Rules estimate the counts to rank their candidates. The benchmarks take them from the machine code.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Number: TypeAlias = Any  # or an array of them, for many batch sizes at once

WARP = 32
SECTOR_BYTES = 32  # the unit that L2 transfers
LINE_BYTES = 128  # what L1 or shared memory serves in one cycle
LOAD_LATENCY_MICROSECONDS = 0.5
_ISSUED_PER_CYCLE = 4  # warp instructions that one SM can issue
_CYCLES_PER_OWN_INSTRUCTION = 3  # a warp that runs alone stalls on some of its own results
_REGISTERS, _REGISTER_MARGIN = 1 << 16, 1.1
_RESERVED_SHARED_BYTES = 1 << 10  # the driver takes this much for each thread block


@dataclass(frozen=True)
class GpuModel:
    """Bandwidths are what a copy reaches, in bytes per microsecond. The limits are for one SM."""

    architecture: int
    multiprocessors: int
    megahertz: float
    memory_bandwidth: float
    cache_bandwidth: float
    most_warps: int
    most_blocks: int
    shared_bytes: int
    float64_slots: int  # a float64 instruction takes as long as this many others

    @property
    def block_shared_bytes(self) -> int:
        """The most that one thread block may ask for."""
        return self.shared_bytes - _RESERVED_SHARED_BYTES

    @property
    def propagates_nan(self) -> bool:
        """Whether one instruction gives an extreme of two floats, or of two pairs of halves, that keeps a NaN."""
        return self.architecture >= 80

    @property
    def pairs_integers(self) -> bool:
        """Whether one instruction gives the extremes of two pairs of 16-bit integers."""
        return self.architecture >= 90


_CARDS = (
    GpuModel(75, 40, 1590, 0.28e6, 1.2e6, 32, 16, 64 << 10, 32),  # T4
    GpuModel(80, 108, 1410, 1.7e6, 4.0e6, 64, 32, 164 << 10, 2),  # A100
    GpuModel(86, 82, 1700, 0.85e6, 2.3e6, 48, 16, 100 << 10, 64),  # RTX 3090
    GpuModel(89, 128, 2520, 0.92e6, 5.0e6, 48, 24, 100 << 10, 64),  # RTX 4090
    GpuModel(90, 132, 1980, 3.0e6, 5.5e6, 64, 32, 228 << 10, 2),  # H100
    GpuModel(100, 148, 1960, 7.0e6, 12e6, 64, 32, 228 << 10, 2),  # B200
    GpuModel(120, 170, 2410, 1.6e6, 7.0e6, 48, 24, 100 << 10, 64),  # RTX 5090
)


def model_of(architecture: str) -> GpuModel:
    """A typical GPU of this architecture, or of the nearest older one that is listed."""
    number = int("".join(filter(str.isdigit, architecture)))
    return next((card for card in reversed(_CARDS) if card.architecture <= number), _CARDS[0])


@dataclass(frozen=True)
class Block:
    """The resources and the work of a launch's average thread block."""

    threads: int
    registers: float  # of each thread
    shared_bytes: int
    instructions: float  # of all its warps
    passes: float  # transactions in L1 or shared memory
    cache_bytes: float  # to and from L2
    dependent_loads: float  # the longest chain of global loads, each of which waits for the one before
    half_rate_instructions: float = 0  # comparisons, extremes and bitwise operations, which share a narrower unit

    def resident(self, card: GpuModel) -> int:
        """How many such blocks fit on one SM."""
        warps = -(-self.threads // WARP)
        by_registers = _REGISTERS // (-(-int(self.registers) // 8) * 8 * WARP) // 4 * 4  # an SM has four register files
        by_shared = card.shared_bytes // (self.shared_bytes + _RESERVED_SHARED_BYTES)
        return max(min(card.most_blocks, min(card.most_warps, by_registers) // warps, by_shared), 1)

    def assured(self, card: GpuModel) -> int:
        """How many blocks the assembler can be told to fit, although `registers` is only an estimate."""
        return replace(self, registers=min(self.registers * _REGISTER_MARGIN, 255)).resident(card)

    def occupancy(self, card: GpuModel) -> float:
        return self.resident(card) * self.threads / WARP / card.most_warps


@dataclass(frozen=True)
class Times:
    """Microseconds that each resource would need alone, and the launch's whole time."""

    memory: Number
    issue: Number
    l1: Number
    l2: Number
    whole: Number


def times(card: GpuModel, block: Block, blocks: Number, memory_bytes: Number) -> Times:
    """The resources work in parallel, so the busiest one decides.

    The first blocks' latency is added, since nothing hides it.
    """
    on_busiest = np.ceil(blocks / card.multiprocessors)
    memory, l2 = memory_bytes / card.memory_bandwidth, blocks * block.cache_bytes / card.cache_bandwidth
    issue = on_busiest * block.instructions / _ISSUED_PER_CYCLE / card.megahertz
    l1 = on_busiest * block.passes / card.megahertz
    own_cycles = block.instructions / (block.threads / WARP) * _CYCLES_PER_OWN_INSTRUCTION
    latency = block.dependent_loads * LOAD_LATENCY_MICROSECONDS + own_cycles / card.megahertz
    waiting = (np.ceil(on_busiest / block.resident(card)) - 1) * latency
    busiest = np.maximum.reduce([memory, l2, issue, l1, waiting])
    return Times(memory, issue, l1, l2, busiest + latency)


class Fit(NamedTuple):
    """`benchmarks/kernel_counts.py fit` gives these."""

    sharpness: float = 2.08  # the resources' times combine in a norm of this order, since they never overlap perfectly
    stalling_warps: float = 3.29  # with this few on an SM, its instructions take twice as long
    issue: float = 0.79  # this and the next three multiply a resource's time
    half_rate: float = 0.72
    l1: float = 0.71
    waiting: float = 0.86
    start: float = 1.71  # microseconds


def fitted_time(card: GpuModel, block: Block, blocks: Number, memory_bytes: Number, fit: Fit = Fit()) -> Number:  # noqa: B008
    alone, on_busiest = times(card, block, blocks, memory_bytes), np.ceil(blocks / card.multiprocessors)
    at_once = np.minimum(block.resident(card), on_busiest)
    stalls = 1 + fit.stalling_warps / (at_once * block.threads / WARP)
    half_rate = alone.issue * 2 * block.half_rate_instructions / block.instructions
    waiting = on_busiest / at_once * block.dependent_loads * LOAD_LATENCY_MICROSECONDS
    parts = [
        alone.memory,
        np.maximum(alone.l2 - alone.memory, 0),
        fit.waiting * waiting,
    ]  # L2 also carries the memory's
    parts += [stalls * cycles for cycles in (fit.issue * alone.issue, fit.half_rate * half_rate, fit.l1 * alone.l1)]
    return sum(part**fit.sharpness for part in parts) ** (1 / fit.sharpness) + fit.start


def units_touched(unit: int, length: int, steps: Iterable[tuple[float, float]], aligned: bool = False) -> float:
    """How many cache lines or sectors one warp's access touches, if each lane reads `length` bytes.

    `steps` describes the lanes' layout, innermost first: how many lanes lie along each direction, and how many bytes
    apart.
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
