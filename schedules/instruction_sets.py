"""The x86-64 levels that kernels are built for, oldest first. Importing this needs no hidet."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    vector_bytes: int
    features: tuple[str, ...] = ()  # as both GCC and /proc/cpuinfo spell them


_AVX2 = ("avx2", "bmi2", "f16c")
INSTRUCTION_SETS = {
    "x86-64": InstructionSet(16),
    "avx2": InstructionSet(32, _AVX2),
    "avx512": InstructionSet(64, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
}
