"""`graph-ops emit`. Files and functions are numbered, so a model's names never become code or paths."""

from __future__ import annotations

import re
from argparse import Namespace

from graph_ops._schedules.instruction_sets import INSTRUCTION_SETS
from graph_ops.cli import files
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.program import Program
from graph_ops.graph.dataflow import TensorInfo
from graph_ops.graph.descriptors import Descriptor, describe
from graph_ops.graph.steps import Step
from graph_ops.runtime.cpu import host_instruction_sets
from graph_ops.runtime.cuda.devices import OLDEST_ARCHITECTURE
from graph_ops.shipping.c_interface import Emitted, header


def _architecture(target: str, given: str | None) -> str:
    if target == "cpu":
        if given not in (None, *INSTRUCTION_SETS):
            raise ArgumentError(f"--arch is {given!r}; for cpu it must be one of {', '.join(INSTRUCTION_SETS)}")
        return given or host_instruction_sets()[0]
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", given or "sm_90")
    if not match or int(match[1]) < OLDEST_ARCHITECTURE:
        raise ArgumentError(f"--arch is {given!r}; for cuda it must be sm_{OLDEST_ARCHITECTURE} or later")
    return match[0]


def _emitted(name: str, graph: Graph, step: Step, descriptor: Descriptor) -> Emitted:
    infos = [graph.info(value) for value in step.inputs]
    requested = graph.constant(step.inputs[2]) if descriptor.takes_shape else None
    if descriptor.kind == "unpool" and not descriptor.takes_shape and (single := infos[0].sizes(batch=1)):
        # Unpooling's kernel has the batch compiled in.
        descriptor = describe(step, [TensorInfo(infos[0].dtype, single), *infos[1:]])
    boxes = (infos[1].sizes(batch=1) or (1,))[:1] if descriptor.takes_length else ()
    more = boxes if requested is None else tuple(requested.ravel().tolist())
    names = [*step.inputs[: len(descriptor.input_dtypes)], *step.outputs]
    return Emitted(name, descriptor, names, infos[0], more)


def main(arguments: Namespace) -> int:
    architecture, prefix = _architecture(arguments.target, arguments.arch), arguments.prefix
    if prefix is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", prefix):
        raise ArgumentError(f"--prefix is {prefix!r}; it must be a C name: a letter, then letters, digits or _")
    program = Program(arguments.model, arguments.placement, shapes=dict(arguments.shape))
    steps = [(graph, *item) for graph, schedule in program.schedules.items() for item in schedule.descriptors.items()]
    if not steps:
        raise ArgumentError(f"{arguments.model} has no pooling for graph_ops to emit")
    texts, declarations = {}, []
    for number, step in enumerate(steps):
        emitted = _emitted(f"{prefix or 'pool'}{number}", *step)
        source, declaration = emitted.source(arguments.target, architecture)
        texts[f"{emitted.name}.{'cu' if arguments.target == 'cuda' else 'cc'}"] = source
        declarations.append(declaration)
    texts[f"{prefix or 'pools'}.h"] = header(declarations)
    files.write_folder(arguments.output, {name: [text.encode()] for name, text in texts.items()}, program.files)
    return 0
