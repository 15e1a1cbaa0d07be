"""Chooses which neighbouring stages form groups, and says why the others do not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.expressions import Expr, reads
from ..ir.stage import Declined, Stage, require
from .group import Group
from .members import members_of
from .tiling import GroupTiling, Machine, best_tiling

_MOST_MEMBERS = 24  # each adds to the time of a build
_FEW_REPEATS = 1.3  # with no more repeated work than this, no shorter group is likely to gain more


class Section(NamedTuple):
    """A group's stages with its `tiling`, or else one stage. `ending` says why the next stage is not a part of it."""

    stages: Sequence[Stage]
    tiling: GroupTiling | None
    ending: str


def _escaping(stages: Sequence[Stage], later: Sequence[Stage]) -> set[Expr]:
    read = {read.base.pointer for stage in later for read in reads(stage.values)}
    stored = (store.tensor for stage in stages for store in stage.stores)
    return {tensor.pointer for tensor in stored if tensor.role == "output" or tensor.pointer in read}


def _tiling(stages: Sequence[Stage], later: Sequence[Stage], machine: Machine) -> GroupTiling:
    members = [member for stage in stages for member in members_of(stage, machine.is_vectorised)]
    require(len(members) > 1, "there is one window")
    require(len(members) <= _MOST_MEMBERS, f"a group has at most {_MOST_MEMBERS} members")
    return best_tiling(Group(members, _escaping(stages, later)), machine)


def _first_section(stages: Sequence[Stage], machine: Machine, is_forced: bool) -> Section:
    """The group that gains most, of those that start with the first stage. If it `is_forced`, the longest."""
    options, reasons = dict[int, GroupTiling](), dict[int, str]()
    for count in range(min(len(stages), _MOST_MEMBERS), 0, -1):
        try:
            tiling = options[count] = _tiling(stages[:count], stages[count:], machine)
        except Declined as reason:
            reasons[count] = str(reason)
            continue
        if is_forced:
            return Section(stages[:count], tiling, reasons.get(count + 1, ""))
        reasons[count] = (
            f"it would gain nothing in tiles of {tiling.label}, which do {tiling.repeats:.2f}x the work "
            f"(modelled cost {tiling.cost():.0f}, and {tiling.cost_apart():.0f} with every step apart)"
        )
        if tiling.gain() > 0 and tiling.repeats <= _FEW_REPEATS:
            break
    count = max((count for count in options if options[count].gain() > 0), key=lambda n: options[n].gain(), default=0)
    ending = reasons.get(max(count, 1) + 1, f"a group has at most {_MOST_MEMBERS} members")
    return Section(stages[: max(count, 1)], options.get(count), ending * (len(stages) > max(count, 1)))


def sections(stages: Sequence[Stage], machine: Machine, is_forced: bool = False) -> Iterator[Section]:
    if len(stages) == len(stages[0].stores) == 1 if stages else True:
        yield from (Section([stage], None, "") for stage in stages)  # the usual case needs no analysis
        return
    while stages:
        yield (section := _first_section(stages, machine, is_forced))
        stages = stages[len(section.stages) :]
