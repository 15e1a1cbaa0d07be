"""Finds the sets of pools, and of elementwise nodes after them, that can run as a unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graph_ops.graph.dataflow import Dataflow, Node, in_order
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, Step, TaskGraph

_MOST_POOLS, _MOST_NODES = 8, 48  # each lengthens the build

Item: TypeAlias = Step | Node


@dataclass(eq=False)
class Cluster:
    """No path leaves it and comes back. Its pools' inputs all have the same `rank`."""

    members: list[Item]  # in running order
    inputs: list[str]
    rank: int

    @property
    def pools(self) -> list[OperatorStep]:
        return [member for member in self.members if isinstance(member, OperatorStep)]


def reads_of(item: Item, semantics: NodeSemantics) -> list[str]:
    """The values that it needs, if it is fused. A term has any constant compiled in."""
    is_term = isinstance(item, Node) and (semantics.is_fusible(item) or semantics.is_decoding(item))
    return [name for name in item.inputs if not (is_term and semantics.uniform(name))]


class _Clustering:
    def __init__(self, tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> None:
        self._tasks, self._semantics, items = tasks, semantics, tasks.needed()
        self._places = {item: place for place, item in enumerate(items)}
        self.owners: dict[str, Cluster] = {}
        self._joined: set[str] = set()  # the results of concatenations, which no term may read
        self._siblings: dict[object, str] = {}
        for item in items:
            if isinstance(item, OperatorStep) and isinstance(item.operator, PoolOperator) and not item.inputs[1:]:
                self._add_pool(item, item.operator)
            elif isinstance(item, Node) and (semantics.is_fusible(item) or self._joins_siblings(item)):
                self._add_node(item)

    def _producers(self, item: Item) -> list[Cluster]:
        names = (name for name in reads_of(item, self._semantics) if name not in self._joined)
        return list(dict.fromkeys(self.owners[name] for name in names if name in self.owners))

    def _merged(self, parts: Sequence[Cluster], members: Sequence[Item], rank: int) -> bool:
        """Makes one cluster of them all, if that is allowed."""
        members = sorted([*(member for part in parts for member in part.members), *members], key=self._places.get)  # type: ignore[arg-type]
        own = {name for member in members for name in member.outputs}
        reads = dict.fromkeys(name for member in members for name in reads_of(member, self._semantics))
        merged = Cluster(list(members), [name for name in reads if name not in own], rank)
        is_small = len(merged.pools) <= _MOST_POOLS and len(members) <= _MOST_POOLS + _MOST_NODES
        if not is_small or any(part.rank != rank for part in parts) or own & self._joined & reads.keys():
            return False
        before = in_order(merged.inputs, lambda name: self.owners.get(name) or self._tasks.producer(name))
        if any(part in before for part in parts):
            return False
        self.owners |= dict.fromkeys(own, merged)
        return True

    def _add_pool(self, step: OperatorStep, pool: PoolOperator) -> None:
        (source,), result = step.inputs, step.outputs[0]
        rank = len(pool.axes) + 1 + pool.batched if pool.axes else self._tasks.graph.info(source).rank
        if rank is None or not self._tasks.graph.info(result).dtype:
            return
        _ = self._merged(self._producers(step), [step], rank) or self._merged([], [step], rank)
        sibling = self._siblings.setdefault((source, self._semantics.shape(result)), result)
        if self.owners[sibling] is not self.owners[result]:
            self._merged([self.owners[sibling], self.owners[result]], [], rank)

    def _add_node(self, node: Node) -> None:
        producers = self._producers(node)
        for parts in [producers, *([each] for each in producers[::-1] if producers[1:])]:
            if parts and self._merged(parts, [node], parts[0].rank):
                self._joined.update(node.outputs * (not self._semantics.is_fusible(node)))
                return

    def _joins_siblings(self, node: Node) -> bool:
        """Whether it concatenates values of one shape, all of which a cluster computes or reads anyway."""
        if self._semantics.concatenation_axis(node) is None or len({*map(self._semantics.shape, node.inputs)}) > 1:
            return False
        read = {name for cluster in self._producers(node) for name in cluster.inputs}
        return all(name in read or (name in self.owners and name not in self._joined) for name in node.inputs)


def clusters(tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> list[Cluster]:
    return list(dict.fromkeys(_Clustering(tasks, semantics).owners.values()))
