"""Cuts the task graph into our steps and as few ONNX Runtime stretches as it allows."""

from __future__ import annotations

from dataclasses import dataclass

from graph_ops.onnx_frontend.graph import Graph
from graph_ops.taskgraph.graph import Node, in_order
from graph_ops.taskgraph.steps import Step, TaskGraph


@dataclass(eq=False)
class Stretch:
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]


def stretch_for(graph: Graph, outputs: list[str], own: set[Node]) -> Stretch:
    """Constant chains and DequantizeLinear are copied into each stretch, or its convolutions lose their int8."""

    def inside(name: str) -> Node | None:
        node = graph.producers.get(name)
        return node if node is not None and (node in own or name in graph.constants or _is_copied(node)) else None

    nodes = in_order(outputs, inside)
    made = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.inputs)
    return Stretch(nodes, [name for name in reads if name not in made and name not in graph.constants], outputs)


def _is_copied(node: Node) -> bool:
    return bool(node.origin.op_type == "DequantizeLinear")


def partition(tasks: TaskGraph[Graph]) -> list[Step | Stretch]:
    """In running order. Level n is a stretch, then the steps that wait for it."""
    graph = tasks.graph
    items = [item for item in tasks.needed() if isinstance(item, Step) or item.outputs[0] not in graph.constants]
    level: dict[Step | Node, int] = {}
    for item in items:
        before = [producer for producer in map(tasks.producer, item.inputs) if producer in level]
        level[item] = max((level[p] + (isinstance(p, Step) and isinstance(item, Node)) for p in before if p), default=0)
    stretch_levels = sorted({number for item, number in level.items() if isinstance(item, Node)})
    # Each node then moves as late as it can, so that only a pool's own input crosses its seam.
    deadline = dict.fromkeys(graph.outputs, len(items))
    for item in reversed(items):
        if isinstance(item, Node):
            latest = min(deadline[name] for name in item.outputs if name in deadline)
            level[item] = max(number for number in stretch_levels if number <= latest)
        for name in item.inputs:
            deadline[name] = min(deadline.get(name, level[item]), level[item])
    program: list[Step | Stretch] = []
    needed = dict.fromkeys(graph.outputs)
    for number in sorted(set(level.values()), reverse=True):
        here = [item for item in items if level[item] == number]
        for step in reversed(here):
            if isinstance(step, Step):
                program.append(step.pruned({name for name in needed if tasks.claims.get(name) is step}))
                needed |= dict.fromkeys(step.inputs)
        own = {node for node in here if isinstance(node, Node)}
        if outputs := [name for name in needed if tasks.producer(name) in own]:
            program.append(stretch_for(graph, outputs, own))
            needed |= dict.fromkeys(program[-1].inputs)
    return program[::-1]
