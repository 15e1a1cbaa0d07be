"""`graph-ops run`."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from graph_ops.cli import files
from graph_ops.errors import ArgumentError
from graph_ops.onnx_frontend.inference import check_shape
from graph_ops.onnx_frontend.inputs import Inputs
from graph_ops.onnx_frontend.model import CompiledModel, Options
from graph_ops.onnx_frontend.program import Program


def main(arguments: Namespace) -> int:
    if arguments.output and not arguments.output.resolve().parent.is_dir():
        raise ArgumentError(f"cannot write {arguments.output}: its folder does not exist")
    if not arguments.check and (arguments.rtol, arguments.atol) != (None, None):
        raise ArgumentError("--rtol and --atol are for --check, which was not given")
    program = Program(arguments.model, arguments.placement, shapes=dict(arguments.shape))
    given, paths = files.read_inputs(program.graph, arguments.input)
    if arguments.output:
        files.refuse_to_overwrite(arguments.output, [*program.files, *paths])
        files.member_names(program.graph.outputs)
    for name, array in given.items():
        check_shape(name, program.graph.info(name), array.shape)
    inputs = Inputs(program.graph).checked(files.with_random_inputs(program.graph, given))[0]
    model = CompiledModel(program, Options(arguments.target, arguments.threads))
    outputs = model.run(inputs)
    for name, value in zip(model.output_names, outputs, strict=True):
        print(
            f"{name!r}:", f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
        )
    if arguments.check:
        from graph_ops.testing.checking import Expectation

        if cause := Expectation(program.whole_model(), inputs, arguments.rtol, arguments.atol).difference(outputs):
            files.note(f"mismatch with the reference: {cause}")
            return 1
        print("check: matches the reference")
    if arguments.output:
        files.save_outputs(arguments.output, dict(zip(model.output_names, outputs, strict=True)))
    return 0
