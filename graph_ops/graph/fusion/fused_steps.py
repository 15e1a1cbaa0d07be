"""Turns clusters into steps: one for each shape of the values that are needed outside, with the nodes that lead in."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from graph_ops.definitions.terms import Term
from graph_ops.errors import ArgumentError
from graph_ops.graph.dataflow import Dataflow, Node, in_order
from graph_ops.graph.descriptors import describe
from graph_ops.graph.fusion.clusters import Cluster, Item, reads_of
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import FusedStep, Layout, OperatorStep, PoolInChain, TaskGraph

_MOST_LEADING_NODES = 40


class _Splitting:
    """Cuts one cluster. `readers` has the items that will read each value, in the whole graph."""

    def __init__(
        self,
        tasks: TaskGraph[Dataflow],
        semantics: NodeSemantics,
        cluster: Cluster,
        readers: Mapping[str, Collection[Item]],
    ) -> None:
        self._tasks, self._graph, self._semantics = tasks, tasks.graph, semantics
        self._cluster, self._readers = cluster, readers
        self._producers = {name: member for member in cluster.members for name in member.outputs}
        needed = (name for name in self._producers if any(r not in cluster.members for r in readers.get(name, ())))
        self._stored = {*needed, *(name for name in self._graph.outputs if name in self._producers)}

    def _members_for(self, names: Sequence[str]) -> list[Item]:
        """Those that compute these values from the cluster's inputs, and from its other stored values."""
        return in_order(names, lambda n: self._producers.get(n) if n in names or n not in self._stored else None)

    def _groups(self) -> list[list[str]]:
        """The stored values, by their shape and by how many steps must come before theirs."""
        depths, groups, shape = dict[str, int](), defaultdict[Hashable, list[str]](list), self._semantics.shape
        for member in self._cluster.members:
            own = self._semantics.shape(member.outputs[0])
            if self._stored.intersection(member.outputs):
                self._stored.update(member.outputs)  # a maximum and its indices stay together
                read = {name for each in self._members_for(member.outputs) for name in each.inputs} & depths.keys()
                depth = max((depths[name] + (shape(name) != own) for name in read), default=0)
                depths |= dict.fromkeys(member.outputs, depth)
                groups[own, depth] += member.outputs
        return list(groups.values())

    def steps(self) -> Iterator[FusedStep]:
        groups = self._groups()
        for pool in reversed(self._cluster.pools):  # so that none is computed twice
            if sum(pool in self._members_for(names) for names in groups) > 1:
                self._stored.update(pool.outputs)
                groups = self._groups()
        for names in groups:
            members = self._members_for(names)
            members = [*self._leading(members), *members]
            if len(members) > 1 and any(isinstance(member, OperatorStep) for member in members):
                yield from self._step(members, names)

    def _inputs(self, members: Sequence[Item]) -> list[str]:
        own = {name for member in members for name in member.outputs}
        reads = (name for member in members for name in reads_of(member, self._semantics))
        return [name for name in dict.fromkeys(reads) if name not in own]

    def _leading(self, members: Sequence[Item]) -> list[Item]:
        """The elementwise nodes before these members that nothing else needs, and those that are cheap to repeat."""
        graph, semantics, found = self._graph, self._semantics, list[Item]()
        sources = {member.inputs[0] for member in members if isinstance(member, OperatorStep)}
        for node in reversed(graph.nodes):
            name, inside = node.outputs[0], (*members, *found)
            readers = self._readers.get(name, ())
            if name in self._producers or name in self._tasks.claims or name in graph.constants or not readers:
                continue
            is_private = name not in graph.outputs and all(reader in inside for reader in readers)
            if (name in sources and semantics.is_decoding(node)) or (is_private and semantics.is_fusible(node)):
                found[:0] = [node] * (len(found) < _MOST_LEADING_NODES)

        def crossing(items: Sequence[Item]) -> int:
            names = (name for name in self._inputs(items) if name not in graph.constants)
            return sum(isinstance(self._tasks.producer(name), Node) for name in names)

        # ONNX Runtime fuses a residual sum into its convolution, where it costs nothing.
        return [] if len(sources) == 1 and crossing([*found, *members]) > max(crossing(members), 1) else found

    def _ranks(self, members: Sequence[Item]) -> dict[str, int]:
        """A node's operands have the rank of its result, and only a pool can change it."""
        ranks: dict[str, int] = {}
        for member in members:
            if isinstance(member, OperatorStep):
                ranks[member.inputs[0]] = self._cluster.rank
                ranks |= dict.fromkeys(member.outputs, 2 if member.drops_axes else self._cluster.rank)
        nodes = [member for member in members if isinstance(member, Node)]
        for node in (*nodes, *reversed(nodes)):
            names = [*reads_of(node, self._semantics), *node.outputs]
            ranks |= {name: ranks[known] for known in names if known in ranks for name in names}
        return ranks

    def _terms(self, members: Sequence[Item], inputs: Sequence[str], ranks: Mapping[str, int]) -> dict[str, Term]:
        semantics, dtypes, pools = self._semantics, {name: str(self._graph.info(name).dtype) for name in ranks}, 0
        terms = {name: Term("array", dtypes[name], value=number) for number, name in enumerate(inputs)}
        for member in members:
            name = member.outputs[0]
            if not isinstance(member, Node):
                pool, pools = Term("pool", "", (terms[member.inputs[0]],), pools), pools + 1
                terms |= {each: Term("result", dtypes[each], (pool,), n) for n, each in enumerate(member.outputs)}
            elif (axis := semantics.concatenation_axis(member)) is not None:
                terms[name] = Term("concat", dtypes[name], tuple(terms[n] for n in member.inputs), axis % ranks[name])
            else:
                terms[name] = semantics.term(member, terms.__getitem__)
        return terms

    def _step(self, members: Sequence[Item], names: list[str]) -> Iterator[FusedStep]:
        """The first input must be one whose shape gives all the others'. If there is none, there is no step."""
        graph, ranks, inputs = self._graph, self._ranks(members), self._inputs(members)
        layouts = {name: Layout(tuple(range(n)), self._semantics.size_labels(name, n)) for name, n in ranks.items()}
        pools = [
            PoolInChain(member, member.operator, str(graph.info(member.inputs[0]).dtype))
            for member in members
            if isinstance(member, OperatorStep) and isinstance(member.operator, PoolOperator)
        ]
        covers = [*dict.fromkeys(n for each in members for n in ([each] if isinstance(each, Node) else each.covers))]
        feeding = self._inputs(in_order(pools[0].step.outputs, {n: m for m in members for n in m.outputs}.get))
        for first in feeding:
            ordered = [first, *(name for name in inputs if name != first)]
            results = tuple(map(self._terms(members, ordered, ranks).__getitem__, names))
            fields = pools, results, self._cluster.rank, layouts, layouts[names[0]].places
            step = FusedStep(pools[0].step.node, ordered, names, covers, *fields)
            with contextlib.suppress(ArgumentError):
                describe(step, [*map(graph.info, ordered)])
                yield step
                return


def fused_steps(
    tasks: TaskGraph[Dataflow], semantics: NodeSemantics, clusters: Sequence[Cluster]
) -> Iterator[FusedStep]:
    readers, live = defaultdict[str, list[Item]](list), set(tasks.graph.outputs)
    for item in reversed(tasks.needed()):
        if live.intersection(item.outputs):
            for name in (reads := reads_of(item, semantics)):
                readers[name].append(item)
            live.update(reads)
    for cluster in clusters:
        yield from _Splitting(tasks, semantics, cluster, readers).steps()
