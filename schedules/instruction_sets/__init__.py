"""The instruction sets that kernels are built for. Importing this needs no hidet.

An architecture's module here and its header in `cpu/include` hold all that differs between them.
"""

from __future__ import annotations

from dataclasses import replace

from .description import Architecture, Processor
from .neon import Neon
from .x86 import X86

__all__ = ["ARCHITECTURES", "INSTRUCTION_SETS", "Architecture", "Processor", "architecture_of", "processor_of"]

ARCHITECTURES = {each.machine: each for each in (X86(), Neon())}
INSTRUCTION_SETS = {name: level for each in ARCHITECTURES.values() for name, level in each.levels.items()}


def processor_of(variant: str) -> Processor:
    """Parses an instruction set's name, which may be followed by the sizes of L1 and L2 in bytes."""
    name, *caches = variant.split()
    if not caches:
        return INSTRUCTION_SETS[name]
    return replace(INSTRUCTION_SETS[name], l1=int(caches[0]), l2=int(caches[1]))


def architecture_of(variant: str) -> Architecture:
    return next(each for each in ARCHITECTURES.values() if variant.split()[0] in each.levels)
