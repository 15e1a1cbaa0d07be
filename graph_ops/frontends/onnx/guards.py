"""Wraps a step in an If node that checks what the step assumes of its inputs' sizes.

ONNX lets a size that is unknown before a run turn out to be 1 and broadcast. The kernel serves the usual case, in which
the sizes are equal, and the model's own nodes serve any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graph_ops.graph.steps import FusedStep


def _condition(step: FusedStep) -> list[onnx.NodeProto]:
    """The last node's result is true if every assumption holds."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{step.outputs[0]} (guard {len(nodes)})"], **attributes))
        return str(nodes[-1].output[0])

    def constant(values: Sequence[int]) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    sizes = add("Concat", add("Shape", step.inputs[0]), constant([1]), axis=0)
    places = [step.rank if place is None else place for each in step.assumptions for place in each.places]
    found = [each.name if each.is_a_shape else add("Shape", each.name) for each in step.assumptions]
    agree = add("Equal", add("Concat", *found, axis=0), add("Gather", sizes, constant(places)))
    least = add("ReduceMin", add("Cast", agree, to=onnx.TensorProto.INT32), keepdims=0)
    add("Cast", least, to=onnx.TensorProto.BOOL)
    return nodes


def _branch(name: str, nodes: Sequence[onnx.NodeProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """A copy of the nodes, whose results are renamed, because a body may not hide a name of its graph."""
    graph = helper.make_graph(nodes, name, [], outputs)
    renamed = {output: f"{output} ({outputs[0].name}, {name})" for node in nodes for output in node.output}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(each, each) for each in names]
    for output in graph.output:
        output.name = renamed[output.name]
    return graph


def guarded(step: FusedStep, ours: onnx.NodeProto, outputs: Sequence[onnx.ValueInfoProto]) -> list[onnx.NodeProto]:
    condition = _condition(step)
    branches: dict[str, Any] = {
        "then_branch": _branch("fused", [ours], outputs),
        "else_branch": _branch("as given", [node.origin for node in step.covers], outputs),
    }
    return [*condition, helper.make_node("If", condition[-1].output, step.outputs, **branches)]
