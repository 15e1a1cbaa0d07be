"""Says how a chain would run, without building or running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graph_ops.definitions.chain_problems import chain_problem
from graph_ops.definitions.chains import ChainStep, TermChain
from graph_ops.definitions.specs import ChainSpec
from graph_ops.definitions.windows import Shape
from graph_ops.frontends import dispatch
from graph_ops.runtime.chains import PreparedChain, fusible_steps, grouping_of
from graph_ops.runtime.plan import shared_plan
from graph_ops.runtime.targets import Target, generation_target, resolve_target


def whole_chain(chain: TermChain, shapes: Sequence[Shape], target: Target) -> list[str]:
    spec = shared_plan(chain_problem(chain, shapes), target).problem.spec
    assert isinstance(spec, ChainSpec)
    return grouping_of(spec, target)


def step_lines(
    chain: TermChain, steps: Sequence[ChainStep], shapes: Sequence[Shape], target: Target, reason: str
) -> Iterator[str]:
    found = chain.shapes(shapes)
    for work, reads, _ in steps:
        if isinstance(work, TermChain):
            yield from whole_chain(work, [found[term] for term in reads], target)
        else:
            yield f"alone: {work.reduction.name or 'a reducer'}"
            yield f"  its inputs and results are whole arrays, because {reason}"


def target_for(name: str | None, device: int | None) -> Target:
    return generation_target(name) if device is None else resolve_target(name, device)


def explanation(chain: TermChain, inputs: Sequence[Any], target: str | None) -> Iterator[str]:
    memory, shapes = dispatch.memory_of(inputs[0]), [tuple(array.shape) for array in inputs]
    resolved = target_for(target, memory.device)
    if any(0 in shape for shape in chain.shapes(shapes).values()):
        yield "a value is empty, so each window is a call of its own"
    elif steps := fusible_steps(chain, False):
        yield from step_lines(chain, steps, shapes, resolved, "the data decides where it reads or writes")
    else:
        yield from PreparedChain(chain, memory, inputs, resolved, False).explanation(memory, inputs)
