"""`graph-ops explain`."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator

from graph_ops.definitions.specs import PoolSpec, Problem
from graph_ops.onnx_frontend.converters import DOMAINS, OPERATORS, describe_node
from graph_ops.onnx_frontend.graph import Node, nested_nodes
from graph_ops.onnx_frontend.program import Program
from graph_ops.onnx_frontend.steps import Step
from graph_ops.runtime.kernels import resolve_target


def _census(nodes: Iterable[Node]) -> str:
    counts = Counter(node.proto.op_type for node in nodes)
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
        for inner in nested_nodes([node.proto]):
            reason = program.tasks.unclaimed.get(node) if inner is node.proto else None
            if inner.op_type in OPERATORS and inner.domain not in DOMAINS:
                reason = f"it belongs to the domain {inner.domain!r}"
            elif inner.op_type in OPERATORS and inner is not node.proto:
                reason = f"it is inside {describe_node(node.proto)}"
            if reason:
                yield f"Left to ONNX Runtime: {describe_node(inner)}, because {reason}"


def _kernel(problem: Problem, target: str) -> Iterator[str]:
    from graph_ops.definitions.build import task_of
    from schedules.cpu import source as cpu
    from schedules.cuda import source as cuda

    spec, task = problem.spec, task_of(problem.spec)
    yield f"shapes: {list(problem.input_shapes)} -> {list(problem.output_shapes)}"
    for axes in [branch.axes for branch in spec.branches] if isinstance(spec, PoolSpec) else [spec.axes]:
        yield from (f"window, axis {number}: {axis}" for number, axis in enumerate(axes))
    yield f"task: {task.signature()}" if not isinstance(spec, PoolSpec) else f"task: {task.name}"
    for reduction in getattr(task, "reductions", ()):
        formulas = {"identity": reduction.monoid.identity, "map": reduction.element}
        formulas |= {"combine": reduction.monoid.combined, "finish": reduction.results}
        yield from (
            f"  {role}: {textwrap.shorten(', '.join(map(str, parts)), 300)}" for role, parts in formulas.items()
        )
    if target.startswith("cuda"):
        choice = cuda.schedule(task, "sm_90")
        rule, declined = f"{choice.rule} ({choice.result[0].label})", choice.declined
    else:
        host = cpu.schedule(task, resolve_target("cpu").variant)
        rule, declined = host.rule, host.declined
    yield from (f"declined: {name}, because {reason}" for name, reason in declined.items())
    yield f"rule: {rule}"


def main(arguments: Namespace) -> int:
    program = Program(arguments.model, arguments.placement, shapes=dict(arguments.shape))
    target = resolve_target("auto").name if arguments.target == "auto" else arguments.target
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
