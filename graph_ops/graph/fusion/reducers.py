"""Fuses an exported reducer back into one kernel: several pools over one window, whose results are then combined."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from graph_ops.definitions.terms import Term
from graph_ops.graph.dataflow import Dataflow, Node
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import Part, Step, TaskGraph

_MOST_POOLS, _MOST_NODES = 8, 40  # the second is on each side of the pools

_Pool = tuple[Step, PoolOperator, str]


def _joined(graph: Dataflow, semantics: NodeSemantics, pools: Sequence[_Pool]) -> list[tuple[set[str], list[Node]]]:
    """The sets of pools whose results meet in elementwise nodes, each with the nodes that read nothing else."""
    origins, nodes = {name: {name} for *_, name in pools}, []
    for node in graph.nodes:
        if any(name in origins for name in node.inputs) and semantics.is_fusible(node):
            read = [name for name in node.inputs if name in origins or not semantics.uniform(name)]
            if all(name in origins for name in read):
                origins[node.outputs[0]] = set().union(*(origins[name] for name in read))
                nodes.append(node)
    groups: list[set[str]] = []
    for derived in origins.values():
        groups = [group for group in groups if not group & derived] + [
            derived.union(*(g for g in groups if g & derived))
        ]
    return [
        (group, [node for node in nodes if origins[node.outputs[0]] <= group]) for group in groups if len(group) > 1
    ]


def _fused(tasks: TaskGraph[Dataflow], semantics: NodeSemantics, pools: Sequence[_Pool], after: Sequence[Node]) -> Step:
    graph, sources = tasks.graph, list[str]()
    covers, before = [node for step, *_ in pools for node in step.covers], list[Node]()
    for node in reversed(graph.nodes):
        name = node.outputs[0]
        is_private = name not in graph.outputs and all(r in before or r in covers for r in graph.readers[name])
        is_computed = name not in graph.constants and name not in tasks.claims
        if is_private and is_computed and len(before) < _MOST_NODES and semantics.is_fusible(node):
            before.insert(0, node)

    @functools.cache
    def element(name: str) -> Term:
        if (node := graph.producers.get(name)) in before:
            return semantics.term(node, element)
        if sources and (constant := semantics.uniform(name)):
            return constant
        sources.append(name)
        return Term("source", str(graph.info(name).dtype), value=len(sources) - 1)

    values = {name: Term("pooled", str(graph.info(name).dtype), value=n) for n, (*_, name) in enumerate(pools)}
    for node in after[:_MOST_NODES]:
        values[node.outputs[0]] = semantics.term(node, values.__getitem__)
    (first, operator, _), states = pools[0], [(pool, element(step.sources[0])) for step, pool, _ in pools]
    part = Part(operator, first.parts[0].node, dict(values))
    return Step([part], sources, [*before, *covers, *after[:_MOST_NODES]], drops_axes=first.drops_axes, states=states)


def fuse_reducers(tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> None:
    alike: dict[object, list[_Pool]] = defaultdict(list)
    for step, pool, name in tasks.plain_pools():
        if tasks.graph.info(name).dtype and not pool.fill and pool.reduction.name in ("max", "avg_pool"):
            layout = pool.axes, pool.channels_last, pool.batched, step.drops_axes
            alike[layout, semantics.shape(step.sources[0])].append((step, pool, name))
    for candidates in (equals for equals in alike.values() if len(equals) > 1):
        for names, after in _joined(tasks.graph, semantics, candidates):
            pools = [candidate for candidate in candidates if candidate[2] in names]
            paddings = {pool.reduction.count_padding for _, pool, _ in pools if not pool.is_maximum}
            feeding = tasks.needed([step.sources[0] for step, *_ in pools])
            if len(pools) <= _MOST_POOLS and len(paddings) < 2 and not any(step in feeding for step, *_ in pools):
                tasks.claim(_fused(tasks, semantics, pools, after))
