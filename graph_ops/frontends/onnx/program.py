"""Everything that is decided about a model before anything is built."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.converters import DOMAINS, OPERATORS
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import Graph, Model
from graph_ops.frontends.onnx.inference import infer
from graph_ops.frontends.onnx.loading import load
from graph_ops.frontends.onnx.nesting import with_pooling_inlined
from graph_ops.frontends.onnx.patterns import recognise
from graph_ops.frontends.onnx.placement import place_for_speed
from graph_ops.frontends.onnx.sessions import evaluate_constant
from graph_ops.graph.dataflow import Node
from graph_ops.graph.descriptors import Descriptor, describe
from graph_ops.graph.fusion import fuse as fuse_neighbours
from graph_ops.graph.steps import Step, TaskGraph, is_guarded

PLACEMENTS = ("ours", "fastest")


@dataclass
class GraphSchedule:
    """What runs in one graph, in order."""

    items: list[Step | Node]
    descriptors: dict[Step, Descriptor]
    unclaimed: dict[Node, str]


def _descriptor(graph: Graph, step: Step) -> Descriptor:
    is_sized = step.node.op == "MaxUnpool" and len(step.inputs) == 3
    requested = graph.constant(step.inputs[2]) if is_sized else None
    return describe(step, list(map(graph.info, step.inputs)), None if requested is None else requested.ravel().tolist())


class Program:
    def __init__(
        self,
        model: object,
        placement: str = "ours",
        fuse: bool = True,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        if placement not in PLACEMENTS:
            raise ArgumentError(f"placement is {placement!r}; it must be one of {', '.join(PLACEMENTS)}")
        self._placement, self._fuses = placement, fuse
        self.source, self.weights, self.files = load(model)
        inlined = with_pooling_inlined(self.source)
        self.graph = Graph(inlined.graph, Model(inlined, self.weights, evaluate_constant))
        infer(self.graph, shapes or {})
        self._planned_for: object = None
        self.plan()

    def plan(self, deferred: Collection[Node] = (), is_elsewhere: bool = False) -> None:
        """Plans without the `deferred` pools. `is_elsewhere` says that the other nodes run on another device."""
        if (arguments := (list(deferred), is_elsewhere)) == self._planned_for:
            return
        self._planned_for = arguments
        self.schedules: dict[Graph, GraphSchedule] = {}
        for graph in self.graph.with_bodies():
            untyped = (node for node in graph.operators if not all(graph.info(name).dtype for name in node.inputs))
            left = dict.fromkeys(untyped, "its input's type cannot be inferred") | dict.fromkeys(deferred, "")
            try:
                self.schedules[graph] = self._schedule(TaskGraph(graph, left), self._fuses, is_elsewhere)
            except ArgumentError:  # the nodes may take a shape that a fused kernel does not
                self.schedules[graph] = self._schedule(TaskGraph(graph, left), False, is_elsewhere)
        self.descriptors = {
            step: found for schedule in self.schedules.values() for step, found in schedule.descriptors.items()
        }
        self.steps = list(self.descriptors)
        items = self.schedules[self.graph].items
        self.runtime_nodes = [
            n for n in items if isinstance(n, Node) and not self.graph.constants.issuperset(n.outputs)
        ]
        self.needs_runtime = bool(self.runtime_nodes) or any(map(is_guarded, items))

    def _schedule(self, tasks: TaskGraph[Graph], fuses: bool, is_elsewhere: bool) -> GraphSchedule:
        if fuses:
            recognise(tasks, Elementwise(tasks.graph))
            fuse_neighbours(tasks, Elementwise(tasks.graph, tasks.plain_pools()))
        if self._placement == "fastest":
            place_for_speed(tasks, is_elsewhere)
        items = tasks.needed()
        descriptors = {item: _descriptor(tasks.graph, item) for item in items if isinstance(item, Step)}
        return GraphSchedule(items, descriptors, tasks.unclaimed)

    def left_to_runtime(self) -> Iterator[tuple[Node, str]]:
        """Each pooling node that ONNX Runtime will run, and why."""
        for schedule in self.schedules.values():
            for node in (item for item in schedule.items if isinstance(item, Node)):
                if node.origin.op_type in OPERATORS and node.origin.domain not in DOMAINS:
                    yield node, f"it belongs to the domain {node.origin.domain!r}"
                elif reason := schedule.unclaimed.get(node):
                    yield node, reason

    def whole_model(self) -> onnx.ModelProto:
        """The model as it was given, with its weights inside."""
        return self.weights.put_back(self.source)
