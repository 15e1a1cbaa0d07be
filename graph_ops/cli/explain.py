"""`graph-ops explain`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator

from graph_ops import compiler
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.placement import among_convolutions
from graph_ops.frontends.onnx.program import Program
from graph_ops.graph.dataflow import Node
from graph_ops.graph.descriptors import Descriptor
from graph_ops.graph.steps import Step, is_guarded
from graph_ops.runtime.targets import Target, generation_target


def _census(nodes: Iterable[Node]) -> str:
    counts = Counter(node.origin.op_type for node in nodes)
    return ", ".join(f"{count} {op if str(op).isidentifier() else repr(op)}" for op, count in counts.items())


def _graphs(program: Program) -> Iterator[str]:
    yield f"Before: {_census(node for graph in program.schedules for node in graph.nodes)}"
    yield "After:"
    for step in program.steps:
        yield (
            f"  {'graph_ops':14}{_census(step.covers)}"
            + ", if the sizes of its inputs agree at run time" * is_guarded(step)
        )
    left = [item for schedule in program.schedules.values() for item in schedule.items if isinstance(item, Node)]
    yield from [f"  {'ONNX Runtime':14}{_census(left)}"] * bool(program.runtime_nodes)
    yield f"Kernels: {len(program.steps)}. ONNX Runtime sessions: {int(program.needs_runtime)}."
    for node, reason in program.left_to_runtime():
        yield f"Left to ONNX Runtime: {node.title}, because {reason}"


def _kernel(graph: Graph, step: Step, descriptor: Descriptor, target: Target) -> Iterator[str]:
    inputs, outputs = ([graph.info(name).shape for name in names] for names in (step.inputs, step.outputs))
    yield f"shapes: {inputs} -> {outputs}"
    yield from compiler.generate(descriptor.spec, target.name, target.variant)[1]["explanation"].splitlines()


def main(arguments: Namespace) -> int:
    program = Program(arguments.model, arguments.placement, shapes=dict(arguments.shape))
    target = generation_target(arguments.target)
    print(*_graphs(program), sep="\n")
    if target.name == "cpu" and (laid_out := among_convolutions(program.graph)):
        print(f"compile_onnx takes these after ONNX Runtime has chosen their layout: {_census(laid_out)}")
    for graph, schedule in program.schedules.items():
        for step, descriptor in schedule.descriptors.items():
            print(f"\n{step.title}", *(f"  {line}" for line in _kernel(graph, step, descriptor, target)), sep="\n")
    return 0
