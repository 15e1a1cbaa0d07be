"""Ordered rules: the first that does not decline lowers a stage, to a kernel or to simpler stages.

A target may let some of its rules compete. If one of those comes first, the later ones are asked too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ..grouping.partition import Section, sections
from ..grouping.tiling import GroupTiling, Machine
from ..ir.expressions import Expr, reads
from ..ir.stage import Declined, Stage, StagedTask, Tensor, require

GROUP_RULE = "tile_group"  # what a group's kernel has in place of a rule's name

Kernel = TypeVar("Kernel")
Target = TypeVar("Target")


@dataclass(frozen=True)
class Split:
    """What a rule returns to split a stage.

    The parts run in order, and each is a kernel or a stage still to be lowered.
    """

    parts: Sequence[Any]
    keeps_order: bool = False  # the parts combine the taps as one kernel would, if each goes an axis at a time


@dataclass(frozen=True)
class Lowered(Generic[Kernel]):
    rule: str
    kernel: Kernel
    continues: bool = False  # it begins a later part of a split that keeps the order


@dataclass(frozen=True)
class Decision:
    stage: Stage
    depth: int  # how many splits led here
    rule: str
    declined: dict[str, str]


@dataclass(frozen=True)
class Contest(Generic[Kernel]):
    """`judge` takes the kernels of the `rules` that apply, by name and in order, and gives the winner."""

    rules: Sequence[Callable[..., Kernel]]
    judge: Callable[[dict[str, Kernel]], tuple[str, Kernel]]


@dataclass(frozen=True)
class Tiler(Generic[Kernel]):
    """`build` makes one kernel of a group. It is given the target, and a function that schedules a member alone."""

    machine: Machine
    build: Callable[[GroupTiling, Any, Callable[[Stage], Schedule[Kernel]]], Kernel]


class Schedule(Generic[Kernel]):
    """A task's kernels, and how each was chosen. `only` forces that rule for each of the task's own stages."""

    def __init__(
        self,
        program: StagedTask,
        rules: Sequence[Callable[[Stage, Target], Kernel | Split]],
        target: Target,
        only: str | None = None,
        contest: Contest[Kernel] | None = None,
        tiler: Tiler[Kernel] | None = None,
    ) -> None:
        self.program, self._rules, self._target, self._contest = program, rules, target, contest
        self.decisions: list[Decision | Section] = []
        self._used: list[Tensor] = []
        if tiler is None or only not in (None, GROUP_RULE):
            self.steps = [step for stage in program.stages for step in self._lower(stage, 0, only)]
        else:
            parts = sections(program.stages, tiler.machine, is_forced=only is not None)
            self.steps = [step for each in parts for step in self._section(each, tiler)]
            require(not only or any(step.rule == only for step in self.steps), "no stages can form a group")

    def _section(self, section: Section, tiler: Tiler[Kernel]) -> Iterator[Lowered[Kernel]]:
        members: list[Schedule[Kernel]] = []

        def alone(stage: Stage) -> Schedule[Kernel]:
            members.append(Schedule(replace(self.program, stages=(stage,)), self._rules, self._target))
            return members[-1]

        if tiling := section.tiling:
            try:
                kernel = tiler.build(tiling, self._target, alone)
            except Declined as reason:
                for stage in section.stages:
                    yield from self._section(Section([stage], None, str(reason)), tiler)
                return
            inner = (each for member in members for each in member.decisions if isinstance(each, Decision))
            self.decisions += [section, *(replace(each, depth=each.depth + 1) for each in inner)]
            self._used += tiling.group.tensors_in_memory()
            yield Lowered(GROUP_RULE, kernel)
            return
        self.decisions += [section] * (len(self.program.stages) > 1)
        yield from self._lower(section.stages[0], 0, None)

    def _applying(self, stage: Stage, rules: Iterable[Any], declined: dict[str, str]) -> Iterator[tuple[Any, Any]]:
        for rule in rules:
            try:
                yield rule, rule(stage, self._target)
            except Declined as reason:
                declined[rule.__name__] = str(reason)

    def _lower(self, stage: Stage, depth: int, only: str | None) -> Iterator[Lowered[Kernel]]:
        rules, declined = iter([rule for rule in self._rules if only in (None, rule.__name__)]), dict[str, str]()
        if (found := next(self._applying(stage, rules, declined), None)) is None:
            raise Declined(f"no rule applies: {declined}")
        (rule, result), name = found, found[0].__name__
        if self._contest and rule in self._contest.rules:
            rivals = self._applying(stage, (each for each in rules if each in self._contest.rules), {})
            kernels = {name: result} | {rival.__name__: kernel for rival, kernel in rivals}
            name, result = self._contest.judge(kernels)
            declined |= {loser: f"the model prefers {name}" for loser in kernels if loser != name}
        self.decisions.append(Decision(stage, depth, name, declined))
        self._used += [*(store.tensor for store in stage.stores), *(read.base for read in reads(stage.values))]
        split = result if isinstance(result, Split) else Split([result])
        for number, part in enumerate(split.parts):
            steps = self._lower(part, depth + 1, None) if isinstance(part, Stage) else [Lowered(name, part)]
            for place, step in enumerate(steps):
                yield replace(step, continues=True) if split.keeps_order and number and not place else step

    def workspaces(self, private: Iterable[Tensor]) -> list[Tensor]:
        """The workspaces that pass between stages, and then the kernels' `private` ones."""
        tensors: dict[Expr, Tensor] = {t.pointer: t for t in (*self._used, *private) if t.role == "workspace"}
        return list(tensors.values())
