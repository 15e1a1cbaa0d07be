"""`graph-ops explain`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator

from graph_ops import compiler
from graph_ops.definitions.specs import Problem
from graph_ops.onnx_frontend.converters import DOMAINS, OPERATORS
from graph_ops.onnx_frontend.program import Program
from graph_ops.runtime.targets import Target, generation_target
from graph_ops.taskgraph.graph import Node
from graph_ops.taskgraph.steps import Step


def _census(nodes: Iterable[Node]) -> str:
    counts = Counter(node.origin.op_type for node in nodes)
    return ", ".join(f"{count} {op if str(op).isidentifier() else repr(op)}" for op, count in counts.items())


def _graphs(program: Program) -> Iterator[str]:
    yield f"Before: {_census(program.graph.nodes)}"
    yield "After:"
    for item in program.items:
        engine, nodes = ("graph_ops", item.covers) if isinstance(item, Step) else ("ONNX Runtime", item.nodes)
        yield f"  {engine:14}{_census(nodes)}"
    seams = sum(type(a) is not type(b) for a, b in zip(program.items, program.items[1:], strict=False))
    yield f"Kernels: {len(program.steps)}. ONNX Runtime sessions: {len(program.stretches)}. Seams: {seams}."


def _unclaimed(program: Program) -> Iterator[str]:
    for node in dict.fromkeys(node for stretch in program.stretches for node in stretch.nodes):
        found = [(node.origin, node.title, program.tasks.unclaimed.get(node))]
        for inner in program.graph.bodies[node].nodes if node in program.graph.bodies else ():
            title = f"{inner.op_type} node {inner.name or next((value.name for value in inner.outputs), '')!r}"
            found += [(inner, title, f"it is inside {node.title}")] * (inner.op_type in OPERATORS)
        for origin, title, reason in found:
            if origin.op_type in OPERATORS and origin.domain not in DOMAINS:
                reason = f"it belongs to the domain {origin.domain!r}"
            if reason:
                yield f"Left to ONNX Runtime: {title}, because {reason}"


def _kernel(problem: Problem, target: Target) -> Iterator[str]:
    _, details = compiler.generate(problem.spec, target.name, target.variant)
    yield f"shapes: {list(problem.input_shapes)} -> {list(problem.output_shapes)}"
    yield from details["explanation"].splitlines()
    yield from [f"launch: {details['candidate']}"] if "candidate" in details else []


def main(arguments: Namespace) -> int:
    program = Program(arguments.model, arguments.placement, shapes=dict(arguments.shape))
    target = generation_target(arguments.target)
    problems = [program.known_problem(step) for step in program.steps]
    print(*_graphs(program), *_unclaimed(program), sep="\n")
    for step, problem in zip(program.steps, problems, strict=True):
        unknown = [
            *(f"operator: {part.operator}" for part in step.parts),
            "rule: chosen on the first run; --shape shows it now",
        ]
        lines = _kernel(problem, target) if problem else unknown
        print(f"\n{step.title}", *(f"  {line}" for line in lines), sep="\n")
    return 0
