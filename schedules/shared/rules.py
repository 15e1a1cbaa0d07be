"""Ordered rules: the first that does not decline lowers a stage, to a kernel or to simpler stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..ir.expressions import Expr, reads
from ..ir.stage import Declined, Stage, StagedTask, Tensor

Kernel = TypeVar("Kernel")
Target = TypeVar("Target")


@dataclass(frozen=True)
class Split:
    """What a rule returns to split a stage.

    The parts run in order, and each is a kernel or a stage still to be lowered.
    """

    parts: Sequence[Any]


@dataclass(frozen=True)
class Lowered(Generic[Kernel]):
    rule: str
    kernel: Kernel


@dataclass(frozen=True)
class Decision:
    stage: Stage
    depth: int  # how many splits led here
    rule: str
    declined: dict[str, str]


class Schedule(Generic[Kernel]):
    """A task's kernels, and how each was chosen. `only` forces that rule for each of the task's own stages."""

    def __init__(
        self,
        program: StagedTask,
        rules: Sequence[Callable[[Stage, Target], Kernel | Split]],
        target: Target,
        only: str | None = None,
    ) -> None:
        self.program, self._rules, self._target = program, rules, target
        self.decisions: list[Decision] = []
        self._used: list[Tensor] = []
        self.steps = [step for stage in program.stages for step in self._lower(stage, 0, only)]

    def _lower(self, stage: Stage, depth: int, only: str | None) -> Iterator[Lowered[Kernel]]:
        declined: dict[str, str] = {}
        for rule in (rule for rule in self._rules if only in (None, rule.__name__)):
            try:
                result = rule(stage, self._target)
            except Declined as reason:
                declined[rule.__name__] = str(reason)
                continue
            self.decisions.append(Decision(stage, depth, rule.__name__, declined))
            self._used += [*(store.tensor for store in stage.stores), *(read.base for read in reads(stage.values))]
            for part in result.parts if isinstance(result, Split) else [result]:
                yield from (
                    self._lower(part, depth + 1, None) if isinstance(part, Stage) else [Lowered(rule.__name__, part)]
                )
            return
        raise Declined(f"no rule applies: {declined}")

    def workspaces(self, private: Iterable[Tensor]) -> list[Tensor]:
        """The workspaces that pass between stages, and then the kernels' `private` ones."""
        tensors: dict[Expr, Tensor] = {t.pointer: t for t in (*self._used, *private) if t.role == "workspace"}
        return list(tensors.values())
