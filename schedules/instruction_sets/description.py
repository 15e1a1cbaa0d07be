"""What the rest of the project may know about a processor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Processor:
    """The default cache sizes are the smallest that such processors commonly have for each core."""

    vector_bytes: int
    registers: int  # how many vectors of that size they hold
    features: tuple[str, ...] = ()  # beyond the architecture's baseline
    l1: int = 32 << 10
    l2: int = 512 << 10


class Architecture:
    """A family of instruction sets. The methods suit one whose only level is its baseline."""

    machine: str  # as `uname -m` spells it
    levels: Mapping[str, Processor]  # oldest first
    header_name: str
    vector_headers: Sequence[str] = ()  # a kernel has these before that header

    @property
    def header(self) -> str:
        """It defines the primitives that `cpu/include/lanes.h` lists."""
        return (Path(__file__).parents[1] / "cpu/include" / self.header_name).read_text()

    def host_features(self) -> set[str]:
        return set()

    def test_in_c(self, features: Sequence[str]) -> str:
        """An expression that is true where the running processor has these features."""
        return "true"

    def pragmas(self, features: Sequence[str]) -> tuple[str, str]:
        """The lines before and after the code that may use these features."""
        return "", ""

    def compiler_flags(self, is_clang: bool) -> tuple[str, ...]:
        return ()
