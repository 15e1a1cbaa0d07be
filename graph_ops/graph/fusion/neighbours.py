"""Folds elementwise nodes after and before a pool into its kernel."""

from __future__ import annotations

from dataclasses import replace

from graph_ops.definitions.terms import Term
from graph_ops.graph.dataflow import Dataflow, Node
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.steps import Step, TaskGraph

_MAX_FUSED_NODES = 12  # on each side; each one lengthens the build, once for every tap that is unrolled


def _leaf(kind: str, names: list[str], name: str, tasks: TaskGraph[Dataflow]) -> Term:
    if name not in names:
        names.append(name)
    return Term(kind, str(tasks.graph.info(name).dtype), value=names.index(name))


def fuse_epilogues(tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> None:
    graph = tasks.graph
    for original, pool, name in tasks.plain_pools():
        dtype = graph.info(name).dtype
        if dtype is None:
            continue
        step = replace(original, parts=original.replacing_pool(pool, name), covers=list(original.covers), operands=[])
        values = step.parts[0].values
        tasks.claim(step)
        pooled, waiting = Term("pooled", dtype), list(graph.readers[name])
        while waiting and len(values) <= _MAX_FUSED_NODES:
            node = waiting.pop(0)
            if not semantics.is_fusible(node) or node.outputs[0] in tasks.claims:
                continue
            others = [read for read in node.inputs if read not in values and not semantics.uniform(read)]
            if step in tasks.needed(others):
                continue  # its operand depends on this step; the node is tried again if that operand gets fused

            def term_of(
                read: str, step: Step = step, values: dict[str, Term | None] = values, pooled: Term = pooled
            ) -> Term:
                return (values[read] or pooled) if read in values else _leaf("operand", step.operands, read, tasks)

            values[node.outputs[0]] = semantics.term(node, term_of)
            step.covers.append(node)
            tasks.claim(step)
            waiting += graph.readers[node.outputs[0]]


def _with_prologue(tasks: TaskGraph[Dataflow], semantics: NodeSemantics, step: Step) -> Step:
    graph, sources, covers = tasks.graph, list[str](), list[Node]()

    def term_of(name: str) -> Term:
        node = graph.producers.get(name)
        private = name not in graph.outputs and all(r in covers or r in step.covers for r in graph.readers[name])
        computed = name not in tasks.claims and name not in step.operands and name not in graph.constants
        if node and private and computed and len(covers) < _MAX_FUSED_NODES and semantics.is_fusible(node):
            covers.insert(0, node)
            return semantics.term(node, term_of)
        return _leaf("source", sources, name, tasks)

    before = graph.producers.get(step.sources[0])
    if before and (decoded := semantics.decoded(before)):
        return replace(step, sources=before.inputs[:1], element=decoded, covers=[before, *step.covers])
    element = term_of(step.sources[0])
    # ONNX Runtime fuses a residual sum into its convolution, where it costs nothing.
    crossing = [name for name in sources if isinstance(tasks.producer(name), Node)]
    if not covers or not sources or len(crossing) > 1:
        return step
    return replace(step, sources=sources, element=element, covers=[*dict.fromkeys(covers), *step.covers])


def fuse_prologues(tasks: TaskGraph[Dataflow], semantics: NodeSemantics) -> None:
    for step in tasks.steps():
        has_fill = step.pool and step.pool.fill  # a border's constant must not go through the nodes before the Pad
        if (step.pool and not has_fill) or step.concatenated:
            tasks.claim(_with_prologue(tasks, semantics, step))
