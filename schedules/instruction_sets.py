"""The x86-64 levels that kernels are built for, oldest first. Importing this needs no hidet."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Processor:
    """The default cache sizes are the smallest that such processors commonly have for each core."""

    vector_bytes: int
    registers: int
    features: tuple[str, ...] = ()  # as both GCC and /proc/cpuinfo spell them
    l1: int = 32 << 10
    l2: int = 512 << 10


_AVX2 = ("avx2", "bmi2", "f16c", "fma", "popcnt")
INSTRUCTION_SETS = {
    "x86-64": Processor(16, 16),
    "avx2": Processor(32, 16, _AVX2),
    "avx512": Processor(64, 32, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), l2=1 << 20),
}


def processor_of(variant: str) -> Processor:
    """Parses an instruction set's name, which may be followed by the sizes of L1 and L2 in bytes."""
    name, *caches = variant.split()
    if not caches:
        return INSTRUCTION_SETS[name]
    return replace(INSTRUCTION_SETS[name], l1=int(caches[0]), l2=int(caches[1]))
