"""`graph-ops build`."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import onnx

from graph_ops._schedules.instruction_sets import architecture_of
from graph_ops.cli import files
from graph_ops.frontends.onnx.built import LIBRARY, MODEL, WEIGHTS, record_source
from graph_ops.frontends.onnx.program import Program
from graph_ops.frontends.onnx.rewriting import rewritten
from graph_ops.frontends.onnx.sessions import Session, Settings
from graph_ops.frontends.onnx.weights import Weights, point_to
from graph_ops.runtime import cache
from graph_ops.runtime.cpu import cxx
from graph_ops.shipping.library import Library
from graph_ops.shipping.standalone import standalone_library

_LARGEST_SINGLE_FILE = 2**31 - 2**20
_PAGE = 4096


def _into_one_file(model: onnx.ModelProto, weights: Weights) -> Iterator[Any]:
    offset = 0
    for tensor, buffer in weights.held_in(model):
        point_to(tensor, WEIGHTS, offset, len(buffer))
        yield from (buffer, bytes(-len(buffer) % _PAGE))
        offset += len(buffer) + -len(buffer) % _PAGE


def main(arguments: Namespace) -> int:
    # Only on the CPU does ONNX Runtime keep a layout of its own between convolutions, which our nodes would interrupt.
    placement = arguments.placement or ("fastest" if arguments.target == "cpu" else "ours")
    program = Program(arguments.model, placement, shapes=dict(arguments.shape))
    for name in (MODEL, LIBRARY):
        files.refuse_to_overwrite(arguments.output / name, program.files)
    architecture = architecture_of(arguments.arch) if arguments.arch else cxx.host_architecture()
    library, numbers = (
        Library(program.descriptors.values(), arguments.target == "cuda", architecture),
        itertools.count(),
    )
    model = rewritten(program, lambda step, inputs, outputs: library.node(step, inputs, outputs, next(numbers)))
    contents = {LIBRARY: [binary := standalone_library(library, arguments.target)]}
    # A model for the GPU may hold nodes that only the CUDA provider runs, and a cross-built library cannot be loaded.
    if arguments.target == "cpu" and architecture is cxx.host_architecture():
        with cache.Entry(binary, {}).as_file() as path:
            Session(model, program.weights, Settings(libraries=[path]))
    record_source(model, program.source, program.weights)
    if model.ByteSize() + sum(len(buffer) for _, buffer in program.weights.held_in(model)) > _LARGEST_SINGLE_FILE:
        contents[WEIGHTS] = list(_into_one_file(model, program.weights))
    else:
        model = program.weights.put_back(model)
    files.write_folder(arguments.output, {MODEL: [model.SerializeToString()], **contents}, program.files)
    for node, reason in program.left_to_runtime():
        print(f"Left to ONNX Runtime: {node.title}, because {reason}")
    return 0
