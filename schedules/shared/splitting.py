"""Rules for both targets that turn a window which fits no kernel into several that do.

Each costs a pass over memory and a workspace, whatever the window's size.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..analysis.reduction import Feature, WindowReduction
from ..analysis.stages import hoisted
from ..analysis.windows import has_reductions, only_reduction, reductions_of
from ..ir.expressions import Expr
from ..ir.integers import Int, ceil_div
from ..ir.stage import Declined, Stage, Store, Tensor, require
from ..nodes import folds
from ..window import Axis, Channels, Sliding, channel_count, sliding, spatial
from .rules import Split

MOST_VISITS = 32  # if each element lies in more windows, extra passes over memory are cheaper than visiting every tap


def has_many_visits(axis: Axis) -> bool:
    return axis.visits > MOST_VISITS


def one_window_at_a_time(stage: Stage, target: object) -> Split:
    if has_reductions(stage):
        require(len(reductions_of(stage)) > 1, "there is one window")
        return Split([reduction.as_stage() for reduction in reductions_of(stage)])
    found, groups = folds(stage.values), dict[frozenset[Expr], list[Store]]()
    for store in stage.stores:
        groups.setdefault(frozenset(folds([store.value])), []).append(store)
    if len(groups) > 1:
        return Split([replace(stage, stores=tuple(stores)) for stores in groups.values()])
    require(len(found) > 1 or not has_reductions(stage, *Feature), "there is one window")
    for first, rest in (hoisted(stage, fold) for fold in found):
        if has_reductions(first, *Feature):
            return Split([first, rest])
    raise Declined("no reduction is a window")


def _shrinkage(axis: Axis, is_exact: bool) -> float:
    """Where the order of the axes can change a result, it must not depend on the sizes."""
    return (
        float(axis.size / axis.out) if axis.is_static and is_exact else axis.stride if axis.is_periodic else MOST_VISITS
    )


def axis_by_axis(stage: Stage, target: object) -> Split:
    """Reduces one axis into a workspace. The rules then get another try at the remaining axes together."""
    reduction = only_reduction(stage, Feature.STENCIL, Feature.MOVING)
    axes, stencil = reduction.axes, reduction.stencil
    require(stencil is None or stencil.is_separable, "the taps do not factor by axis")
    require(len(spatial(axes)) > 1, "there is one axis")
    pooled = [index for index in reduction.pass_order() if not axes[index].is_identity]
    if len(pooled) > 1:
        chosen = (
            max(pooled, key=lambda index: _shrinkage(axes[index], reduction.monoid.is_exact))
            if reduction.monoid.commutative
            else pooled[0]
        )
    elif reduction.view and len(only_reduction(reduction.as_stage(), Feature.STENCIL, Feature.MOVING).axes) == len(
        axes
    ):
        require(pooled, "the stage is a copy")
        chosen = -1  # only copy the crop, so that its unpooled axes can merge
    else:
        return Split([reduction.as_stage()])
    first, kept = reduction.keeping_totals([a if n == chosen else Sliding(a.size, a.size) for n, a in enumerate(axes)])
    rest = reduction.over_totals(kept, [Sliding(a.out, a.out) if n == chosen else a for n, a in enumerate(axes)])
    if stencil:
        first = replace(first, stencil=stencil.only([n for n in pooled if n == chosen]))
        rest = replace(rest, stencil=stencil.only([n for n in pooled if n != chosen]))
    return Split([first.as_stage(), rest.as_stage()], keeps_order=chosen == pooled[0])


def long_window(stage: Stage) -> tuple[WindowReduction, Axis]:
    reduction = only_reduction(stage)
    axis, *others = spatial(reduction.axes)
    if others or not has_many_visits(axis):
        raise Declined("the window is not one long sliding axis")
    return reduction, axis


def unstrided(stage: Stage, target: object) -> Split:
    """Computes the window at every position, which a scan does in constant time, and then keeps every s-th."""
    reduction, axis = long_window(stage)
    require(axis.stride > 1, "the stride is 1")
    count, channels = (axis.out - 1) * axis.stride + 1, reduction.axes[1:]
    dense = Sliding(axis.size, count, axis.kernel, 1, axis.dilation, axis.begin, axis.end, axis.oversized)
    every, kept = reduction.keeping_totals([dense, *channels])
    picked = reduction.over_totals(kept, [Sliding(count, axis.out, stride=axis.stride), *channels])
    return Split([every.as_stage(), picked.as_stage()])


def undilated(stage: Stage, target: object) -> Split:
    """Pads the axis to a multiple of the dilation d. Seen as rows of d channels, its window then has no dilation."""
    reduction, axis = long_window(stage)
    require(axis.dilation > 1 and axis.stride == 1, "the window is not dilated")
    outs, channels = ceil_div(axis.out, axis.dilation), reduction.axes[1:]
    rows, width = outs + axis.kernel - 1, axis.dilation * channel_count(reduction.axes)
    padding = Sliding(axis.size, rows * axis.dilation, begin=axis.begin, oversized=True)
    padded, kept = reduction.keeping_totals([padding, *channels])
    axes = [sliding(rows, outs, axis.kernel, 1, 1, 0, 0), Channels(width, width)]
    pooled, kept = reduction.over_totals(kept, axes).keeping_totals(axes)
    cropped = reduction.over_totals(kept, [Sliding(outs * axis.dilation, axis.out), *channels])
    return Split([padded.as_stage(), pooled.as_stage(), cropped.as_stage()])


@dataclass(frozen=True)
class Blocks:
    """A long window as a suffix of one block, then `between` whole blocks, then at least `extra` taps more.

    The `stages` compute the total of those whole blocks, into `cores`, which have the shape `(planes, count,
    channels)`.
    """

    length: int
    count: Int
    between: int
    extra: int
    stages: list[Stage]
    cores: list[Tensor]


def in_blocks(reduction: WindowReduction, axis: Axis, length: int) -> Blocks:
    """Plans a blocked scan. The cores are a sliding window over the blocks' totals, so the rules recurse on them."""
    require(axis.stride == axis.dilation == 1, "the window is strided or dilated")
    between, rest = divmod(axis.kernel - length - 1, length)
    count, channels, stages, kept = ceil_div(axis.out, length), reduction.axes[1:], [], list[Tensor]()
    if between:
        blocks = Sliding(axis.size, count + between - 1, length, length, begin=axis.begin - length, oversized=True)
        totals, kept = reduction.keeping_totals([blocks, *channels])
        stages.append(totals.as_stage())
    if between > 1:
        axes = [Sliding(blocks.out, count, between), *channels]
        cores, kept = reduction.over_totals(kept, axes).keeping_totals(axes)
        stages.append(cores.as_stage())
    return Blocks(length, count, between, rest + 1, stages, kept)


RULES = (one_window_at_a_time, axis_by_axis, unstrided, undilated)
