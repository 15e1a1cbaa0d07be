"""From a task's compute nodes to source for either target."""

from __future__ import annotations

from typing import Any

from .analysis.foreign import Foreign
from .analysis.stages import Definition, program_of
from .cpu.source import CpuSource
from .cuda.source import CudaSource
from .explanation import explanation
from .expressions import UnsupportedError, as_data
from .stage import Declined, Tensor
from .views import Placement

__all__ = ["Declined", "Definition", "Foreign", "Generated", "Placement", "Tensor", "UnsupportedError", "as_data"]


class Generated:
    """`variant` is an instruction set or a GPU architecture. `only` forces a rule, which may then decline."""

    def __init__(
        self, definition: Definition, is_cuda: bool, variant: str, only: str | None = None, candidate: int = 0
    ) -> None:
        program = program_of(definition)
        self.source = CudaSource(program, variant, only, candidate) if is_cuda else CpuSource(program, variant, only)

    def details(self) -> dict[str, Any]:
        """What a caller needs besides the source, as JSON can hold it."""
        rules = [step.rule for step in self.source.schedule.steps]
        return {"rules": rules, "explanation": explanation(self.source.schedule.decisions), **self.source.details()}
