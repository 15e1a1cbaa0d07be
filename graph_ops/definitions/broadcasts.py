"""Lets a kernel read a broadcast input where it is stored, so that it is never expanded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from graph_ops.definitions.specs import Broadcast, PoolSpec, Problem


def _broadcast(shape: Sequence[int], repeated: Sequence[bool], sizes: Sequence[int]) -> Broadcast | None:
    """`sizes` are those of the kernel's planes and axes, each of which merges some dimensions.

    It is None if an axis is only partly repeated, or if the stored planes are not one run of dimensions.
    """
    left, runs = [pair for pair in zip(shape, repeated, strict=True) if pair[0] != 1], []
    for size in sizes:
        count = next(n for n in range(len(left) + 1) if math.prod(length for length, _ in left[:n]) == size)
        groups, left = itertools.groupby(left[:count], lambda pair: pair[1]), left[count:]
        runs.append([(math.prod(length for length, _ in group), flag) for flag, group in groups])
    planes, *axes = runs
    stored = [length for length, is_repeated in planes if not is_repeated]
    if len(stored) > 1 or any(len(merged) > 1 for merged in axes):
        return None
    repeats = planes[-1][0] if stored and planes[-1][1] else 1
    return Broadcast(math.prod(stored), repeats, tuple(bool(merged) and merged[0][1] for merged in axes))


def with_broadcasts(problem: Problem, repeated: Sequence[Sequence[bool]]) -> Problem:
    """`repeated` says, for each input, which of the caller's dimensions have a stride of 0.

    A problem that cannot read them so is returned as it is, and the runtime then expands them a piece at a time.
    """
    spec = problem.spec
    if not isinstance(spec, PoolSpec) or any(spec.borders) or problem.is_empty or not any(map(any, repeated)):
        return problem
    axes, flags, broadcasts = spec.branch.axes, [], []
    for number, (shape, given_flags) in enumerate(
        zip(problem.input_shapes[: len(spec.sources + spec.operands)], repeated, strict=False)
    ):
        flags.append(
            tuple(given_flags[n] for n in problem.order) if given_flags and problem.order else tuple(given_flags)
        )
        sizes = [problem.counts[0], *(axis.size if number < len(spec.sources) else axis.out for axis in axes)]
        broadcasts.append(_broadcast(shape, flags[-1], sizes) if any(given_flags) and 0 not in shape else None)
        if any(given_flags) and broadcasts[-1] is None:
            return problem
    return replace(problem, spec=replace(spec, broadcasts=tuple(broadcasts)), repeated=tuple(flags))


def without_broadcasts(problem: Problem) -> Problem:
    spec = problem.spec
    return replace(problem, spec=replace(spec, broadcasts=()), repeated=()) if isinstance(spec, PoolSpec) else problem
