"""Lets pools of one tensor share its read, as in YOLO's SPP and SPPF blocks."""

from __future__ import annotations

from dataclasses import replace

from graph_ops.definitions.reducers import Extreme
from graph_ops.definitions.windows import SlidingWindow
from graph_ops.fusion.meanings import Meanings
from graph_ops.taskgraph.graph import Dataflow
from graph_ops.taskgraph.operators import PoolOperator
from graph_ops.taskgraph.steps import Part, Step, TaskGraph

_MAX_SIBLINGS = 6
_LONGEST_UNCHAINED = 3  # as in SPPF. Each link makes a wider window, and so another kernel to build


def _composed(first: PoolOperator, second: PoolOperator) -> PoolOperator | None:
    """An idempotent pool of a like pool is one pool, over the union of the windows."""
    a, b = first.window, second.window
    alike = replace(first, window=b) == second and first.reducer.idempotent and first.keeps_size
    if (
        not (alike and second.keeps_size)
        or a is None
        or b is None
        or a.rank != b.rank
        or {*a.dilation, *b.dilation} != {1}
    ):
        return None
    pads = [(a.pads(axis, 1), b.pads(axis, 1)) for axis in range(a.rank)]
    padding = tuple((p[0] + q[0], p[1] + q[1]) for p, q in pads)
    return replace(first, window=SlidingWindow(tuple(sum(p) + 1 for p in padding), a.stride, a.dilation, padding))


def unchain(tasks: TaskGraph[Dataflow]) -> None:
    earlier: dict[str, tuple[Step, PoolOperator]] = {}
    for step, pool, name in tasks.plain_pools():
        if step.sources[0] in earlier and (both := _composed(earlier[step.sources[0]][1], pool)):
            first = earlier[step.sources[0]][0]
            step, pool = Step(step.replacing_pool(both, name), first.sources, [*first.covers, *step.covers]), both
            tasks.claim(step)
        if sum(node in tasks.graph.operators for node in step.covers) < _LONGEST_UNCHAINED:
            earlier[name] = step, pool


def fuse_concats(tasks: TaskGraph[Dataflow], meanings: Meanings) -> None:
    """A Concat along the channels, of pools of one tensor and perhaps the tensor itself."""
    pools = {name: (step, pool) for step, pool, name in tasks.plain_pools() if pool.keeps_size}
    for node in tasks.graph.nodes:
        axis = meanings.concatenation_axis(node)
        found = [] if axis is None else [pools[name] for name in node.inputs if name in pools]
        if not found or not 2 <= len(node.inputs) <= _MAX_SIBLINGS:
            continue
        source, window = found[0][0].sources[0], found[0][1].window
        assert window is not None
        ones = (1,) * window.rank
        copy = PoolOperator(SlidingWindow(ones, ones, ones, ((0, 0),) * window.rank), Extreme())
        members = {name: pool for name, (step, pool) in pools.items() if step.sources == [source]} | {source: copy}
        channels_first = all(
            name in members and members[name].batched and not members[name].channels_last for name in node.inputs
        )
        if channels_first and axis in (1, -1 - window.rank):
            parts = [Part(members[name], found[0][0].parts[0].node, {name: None}) for name in node.inputs]
            covers = [covered for name in node.inputs if name != source for covered in pools[name][0].covers]
            tasks.claim(Step(parts, [source], [*dict.fromkeys(covers), node], concatenated=node.outputs[0]))


def merge_siblings(tasks: TaskGraph[Dataflow]) -> None:
    groups: dict[object, Step] = {}
    for step in tasks.steps():
        pool = step.pool
        if pool is None or pool.window is None or step.parts[0].indices or not set(step.operands) <= set(step.sources):
            continue
        geometry = pool.window.rank if pool.window.keeps_size else pool.window
        key = (
            *step.inputs,
            len(step.sources),
            step.element,
            geometry,
            pool.bordering,
            pool.channels_last,
            pool.batched,
        )
        if key in groups and len(groups[key].parts) < _MAX_SIBLINGS:
            covers = list(dict.fromkeys([*groups[key].covers, *step.covers]))
            step = replace(step, parts=[*groups[key].parts, *step.parts], covers=covers)
            tasks.claim(step)
        groups[key] = step
