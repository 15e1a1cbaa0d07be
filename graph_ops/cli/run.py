"""`graph-ops run`."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from graph_ops.cli import files
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.built import LIBRARY, MODEL, BuiltModel, is_built
from graph_ops.frontends.onnx.inference import check_shape
from graph_ops.frontends.onnx.inputs import Inputs
from graph_ops.frontends.onnx.model import CompiledModel, Options
from graph_ops.frontends.onnx.program import Program
from graph_ops.runtime.plan import default_threads


def main(arguments: Namespace) -> int:
    if arguments.output and not arguments.output.resolve().parent.is_dir():
        raise ArgumentError(f"cannot write {arguments.output}: its folder does not exist")
    if not arguments.check and (arguments.rtol, arguments.atol) != (None, None):
        raise ArgumentError("--rtol and --atol are for --check, which was not given")
    path = arguments.model / MODEL if arguments.model.is_dir() else arguments.model
    program = Program(path, arguments.placement, shapes=dict(arguments.shape))
    runs_as_built = is_built(program.source)
    given, paths = files.read_inputs(program.graph, arguments.input)
    if arguments.output:
        files.refuse_to_overwrite(
            arguments.output, [*program.files, *paths, *[path.with_name(LIBRARY)] * runs_as_built]
        )
        files.member_names(program.graph.outputs)
    for name, array in given.items():
        check_shape(name, program.graph.info(name), array.shape)
    inputs = Inputs(program.graph).checked(files.with_random_inputs(program.graph, given))[0]
    if runs_as_built:
        built = BuiltModel(path, arguments.target, arguments.threads or default_threads())
        outputs, source = built.run(inputs), built.source
    else:
        outputs = CompiledModel(program, Options(arguments.target, arguments.threads)).run(inputs)
        source = program.whole_model
    for name, value in zip(program.graph.outputs, outputs, strict=True):
        print(
            f"{name!r}:", f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
        )
    if arguments.check:
        from graph_ops.testing.checking import Expectation

        if cause := Expectation(source(), inputs, arguments.rtol, arguments.atol).difference(outputs):
            files.note(f"mismatch with the reference: {cause}")
            return 1
        print("check: matches the reference")
    if arguments.output:
        files.save_outputs(arguments.output, dict(zip(program.graph.outputs, outputs, strict=True)))
    return 0
