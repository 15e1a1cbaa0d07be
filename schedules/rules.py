"""Ordered rules: the first that does not decline lowers a stage, to a kernel or to simpler stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .expressions import Expr, reads
from .stage import Declined, Program, Stage, Tensor

Kernel = TypeVar("Kernel")
Target = TypeVar("Target")


@dataclass(frozen=True)
class Split:
    """Parts that run in order: stages, which the rules lower in their turn, and the splitting rule's own kernels."""

    parts: Sequence[Any]


@dataclass(frozen=True)
class Step(Generic[Kernel]):
    rule: str
    kernel: Kernel


@dataclass(frozen=True)
class Decision:
    stage: Stage
    depth: int  # how many splits led here
    rule: str
    declined: dict[str, str]


class Schedule(Generic[Kernel]):
    """A program's kernels, and how each was chosen. `only` forces the first choice for each of its stages."""

    def __init__(
        self,
        program: Program,
        rules: Sequence[Callable[[Stage, Target], Kernel | Split]],
        target: Target,
        only: str | None = None,
    ) -> None:
        self.program, self._rules, self._target = program, rules, target
        self.decisions: list[Decision] = []
        self._used: list[Tensor] = []
        self.steps = [step for stage in program.stages for step in self._lower(stage, 0, only)]

    def _lower(self, stage: Stage, depth: int, only: str | None) -> Iterator[Step[Kernel]]:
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
                    self._lower(part, depth + 1, None) if isinstance(part, Stage) else [Step(rule.__name__, part)]
                )
            return
        raise Declined(f"no rule applies: {declined}")

    def workspaces(self, private: Iterable[Tensor]) -> list[Tensor]:
        """Those that the stages use, and the kernels' `private` ones."""
        tensors: dict[Expr, Tensor] = {t.pointer: t for t in (*self._used, *private) if t.role == "workspace"}
        return list(tensors.values())
