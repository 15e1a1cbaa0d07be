"""A model's reference outputs: each pooling node in plain NumPy, and the rest in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graph_ops.onnx_frontend.graph import attribute, to_array
from graph_ops.onnx_frontend.partition import Stretch
from graph_ops.onnx_frontend.program import Program
from graph_ops.onnx_frontend.sessions import Session
from graph_ops.runtime.plan import default_threads
from graph_ops.testing.reference import run_node

MODEL_TOLERANCE = 50  # a network's layers compound the rounding of each


def reference_outputs(model: object, inputs: Mapping[str, Any]) -> list[Any]:
    program = Program(model, fuse=False)
    graph, values = program.graph, program.checked_inputs(inputs)

    def value(name: str) -> Any:
        if name in values:
            return values[name]
        return to_array(graph.initializers[name]) if name in graph.optional else graph.constant(name)

    for item in program.items:
        if isinstance(item, Stretch):
            values.update(
                zip(item.outputs, Session(graph, item, default_threads(), None, False).run(values), strict=True)
            )
        else:
            node = item.covers[0]
            attributes = {a.name: attribute(node, a.name) for a in node.origin.attribute}
            attributes["auto_pad"] = attributes.get("auto_pad", b"").decode()
            results = run_node(node.op, {k: v for k, v in attributes.items() if v != []}, list(map(value, node.inputs)))
            values.update(zip(node.outputs, results, strict=False))
    return list(map(value, graph.outputs))
