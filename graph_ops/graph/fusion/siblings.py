"""Merges pools of one tensor, so that it is read once, as in YOLO's SPP and SPPF blocks."""

from __future__ import annotations

from dataclasses import replace

from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.windows import AxisWindow
from graph_ops.graph.dataflow import Dataflow
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import Part, Step, TaskGraph

_MAX_SIBLINGS = 6
_LONGEST_UNCHAINED = 3  # as in SPPF. Each link makes a wider window, and so another kernel to build


def _composed(first: PoolOperator, second: PoolOperator) -> PoolOperator | None:
    """The maximum of maxima is one pool, over the union of the windows."""
    is_alike = replace(first, axes=second.axes) == second and len(first.axes) == len(second.axes)
    is_plain = first.keeps_size and second.keeps_size and all(a.dilation == 1 for a in (*first.axes, *second.axes))
    if not (first.is_maximum and is_alike and is_plain):
        return None
    pads = [
        (a.pads(1)[0] + b.pads(1)[0], a.pads(1)[1] + b.pads(1)[1]) for a, b in zip(first.axes, second.axes, strict=True)
    ]
    return replace(first, axes=tuple(AxisWindow(begin + end + 1, 1, 1, begin, end) for begin, end in pads))


def unchain(tasks: TaskGraph[Dataflow]) -> None:
    earlier: dict[str, tuple[Step, PoolOperator]] = {}
    for step, pool, name in tasks.plain_pools():
        if step.sources[0] in earlier and (both := _composed(earlier[step.sources[0]][1], pool)):
            first = earlier[step.sources[0]][0]
            step, pool = Step(step.replacing_pool(both, name), first.sources, [*first.covers, *step.covers]), both
            tasks.claim(step)
        if sum(node in tasks.graph.operators for node in step.covers) < _LONGEST_UNCHAINED:
            earlier[name] = step, pool


def fuse_concats(tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> None:
    """Fuses a Concat along the channels, if its inputs are pools of one tensor or that tensor itself."""
    pools = {name: (step, pool) for step, pool, name in tasks.plain_pools() if pool.keeps_size}
    for node in tasks.graph.nodes:
        axis = semantics.concatenation_axis(node)
        found = [] if axis is None else [pools[name] for name in node.inputs if name in pools]
        if not found or not 2 <= len(node.inputs) <= _MAX_SIBLINGS:
            continue
        source, rank = found[0][0].sources[0], len(found[0][1].axes)
        copy = PoolOperator((AxisWindow(),) * rank, Reduction("max"))
        members = {name: pool for name, (step, pool) in pools.items() if step.sources == [source]} | {source: copy}
        channels_first = all(
            name in members and members[name].batched and not members[name].channels_last for name in node.inputs
        )
        if channels_first and axis in (1, -1 - rank):
            parts = [Part(members[name], found[0][0].parts[0].node, {name: None}) for name in node.inputs]
            covers = [covered for name in node.inputs if name != source for covered in pools[name][0].covers]
            tasks.claim(Step(parts, [source], [*dict.fromkeys(covers), node], concatenated=node.outputs[0]))


def merge_siblings(tasks: TaskGraph[Dataflow]) -> None:
    groups: dict[object, Step] = {}
    for step in tasks.steps():
        pool = step.pool
        if pool is None or not pool.axes or step.parts[0].indices or not set(step.operands) <= set(step.sources):
            continue
        # Siblings must share their output's shape, and the border around their input.
        keeps_size, borders = all(axis.keeps_size for axis in pool.axes), tuple((a.border, a.mode) for a in pool.axes)
        layout = borders if keeps_size else pool.axes, keeps_size, pool.fill, pool.channels_last, pool.batched
        key = *step.inputs, len(step.sources), step.element, layout
        if key in groups and len(groups[key].parts) < _MAX_SIBLINGS:
            covers = list(dict.fromkeys([*groups[key].covers, *step.covers]))
            step = replace(step, parts=[*groups[key].parts, *step.parts], covers=covers)
            tasks.claim(step)
        groups[key] = step
