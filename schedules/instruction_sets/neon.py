"""64-bit Arm, whose baseline has NEON.

A vector is a pair of its 32 registers, so the scheduler sees the same processor as for AVX2. Both then get the same
kernel, which adds in the same order and so gives the same bits. A pair is also loaded or stored by one instruction.
"""

from __future__ import annotations

from .description import Architecture, Processor

_LEVELS = {"neon": Processor(32, 16)}


class Neon(Architecture):
    machine, levels, header_name, vector_headers = "aarch64", _LEVELS, "neon.h", ("pairs.h",)

    def compiler_flags(self, is_clang: bool) -> tuple[str, ...]:
        # These two passes of GCC move an unrolled loop's loads far from their uses, and the values are then spilled.
        return () if is_clang else ("-fno-schedule-insns", "-fno-tree-ter", "-mtune=neoverse-n1")
