"""Ordered rules: the first that does not decline lowers the task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from schedules.task import KernelTask, PoolTask, Reduction

Result = TypeVar("Result")
Target = TypeVar("Target")


class Declined(Exception):
    """Raised by a rule with the reason that it does not apply."""


@dataclass(frozen=True)
class Choice(Generic[Result]):
    rule: str
    result: Result
    declined: dict[str, str]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def as_pool(task: KernelTask) -> PoolTask:
    if not isinstance(task, PoolTask):
        raise Declined("the task is not a window reduction")
    return task


def only_reduction(task: KernelTask) -> Reduction:
    reductions = as_pool(task).reductions
    require(len(reductions) == 1, "the task has sibling windows")
    return reductions[0]


def first_applicable(
    rules: Sequence[Callable[[KernelTask, Target], Result]], task: KernelTask, target: Target, only: str | None = None
) -> Choice[Result]:
    declined: dict[str, str] = {}
    for rule in rules:
        if only not in (None, rule.__name__):
            continue
        try:
            return Choice(rule.__name__, rule(task, target), declined)
        except Declined as reason:
            declined[rule.__name__] = str(reason)
    raise Declined(f"no rule applies: {declined}")
