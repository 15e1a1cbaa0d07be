"""From a task's compute nodes to source for either target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .analysis.plain_hidet import ImportedTask
from .analysis.recorded_task import recorded, restored
from .analysis.stages import Definition, stages_of
from .cpu.source import CpuSource
from .cuda.source import CudaSource
from .gradients.adjoint import backward_task
from .ir.expressions import UnsupportedError, as_data
from .ir.stage import Declined, Tensor
from .ir.views import ViewAxis
from .shared.explanation import explanation, grouping

__all__ = [
    "Declined",
    "Definition",
    "Generated",
    "ImportedTask",
    "Tensor",
    "UnsupportedError",
    "ViewAxis",
    "as_data",
    "check_differentiable",
    "recorded",
    "restored",
]


class Generated:
    """`variant` is an instruction set or a GPU architecture. `only` forces a rule, which may then decline.

    With `needs`, it generates the backward pass that gives those inputs' gradients.
    """

    def __init__(
        self,
        definition: Definition,
        is_cuda: bool,
        variant: str,
        only: str | None = None,
        candidate: int = 0,
        needs: Sequence[bool] = (),
    ) -> None:
        program = backward_task(stages_of(definition), needs) if needs else stages_of(definition, not is_cuda)
        self.source = CudaSource(program, variant, only, candidate) if is_cuda else CpuSource(program, variant, only)

    def details(self) -> dict[str, Any]:
        """What a caller needs besides the source, as JSON can hold it."""
        rules, decisions = [step.rule for step in self.source.schedule.steps], self.source.schedule.decisions
        told = {"explanation": explanation(decisions), "grouping": grouping(decisions)}
        return {"rules": rules, **told, **self.source.details()}


def check_differentiable(task: ImportedTask, needs: Sequence[bool]) -> None:
    """Stages are merged before they are differentiated, so each is tried in turn, to name the first that fails."""
    for stage, name in task.names.items():
        try:
            backward_task(stages_of(replace(task.definition, outputs=[stage])), needs)
        except Declined as reason:
            raise Declined(
                f"an input requires grad, but the stage {name!r} is neither a window nor elementwise: {reason}"
            ) from None
