"""A model's nodes and values, with what is known about each value before running."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, one_line
from graph_ops.onnx_frontend.converters import DOMAINS, convert, describe_node, is_pooling
from graph_ops.onnx_frontend.nesting import bodies, with_pooling_inlined
from graph_ops.taskgraph.graph import Dataflow, Node

_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except Exception as error:  # onnx raises several unrelated types
        raise ArgumentError(f"the tensor {tensor.name!r} is malformed: {one_line(error)}") from None


def attribute(node: Node, name: str, default: Any = None) -> Any:
    found = [given for given in node.origin.attribute if given.name == name and not given.ref_attr_name]
    return onnx.helper.get_attribute_value(found[0]) if found else default


def argument(node: Node, number: int) -> str:
    """The input in this place, or nothing if it was left out."""
    return str(node.origin.input[number]) if number < len(node.origin.input) else ""


def _node(proto: onnx.NodeProto, captured: list[str]) -> Node:
    inputs, outputs = ([name for name in names if name] for names in (proto.input, proto.output))
    return Node(
        proto.op_type if proto.domain in DOMAINS else "", describe_node(proto), inputs + captured, outputs, proto
    )


class Graph(Dataflow):
    """A node's `op` is empty unless it is one of ONNX's own. `evaluate` computes a value that depends on no input."""

    def __init__(self, model: onnx.ModelProto, evaluate: Callable[[Graph, str], Any]) -> None:
        self.model = model = with_pooling_inlined(model)
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in DOMAINS), default=1)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        stored = {*self.initializers, *self.sparse}
        # From IR version 4, an input that has an initializer is optional; before, it is just a weight.
        self.inputs = {v.name: v for v in model.graph.input if model.ir_version >= 4 or v.name not in stored}
        self.optional = stored & set(self.inputs)
        found = bodies(model)
        nodes = [_node(proto, found[n].captured if n in found else []) for n, proto in enumerate(model.graph.node)]
        super().__init__(nodes, [value.name for value in model.graph.output], {*stored, *self.inputs})
        self.bodies = {nodes[number]: body for number, body in found.items()}
        self.constants = stored - self.optional
        for node in self.nodes:
            proto = node.origin
            fixed = proto.op_type not in _RANDOM and not is_pooling(proto) and node not in self.bodies
            if fixed and (node.op or proto.op_type == "DequantizeLinear") and self.constants.issuperset(node.inputs):
                self.constants.update(node.outputs)
        self.operators = {node: convert(node.origin, self.opset) for node in self.nodes if is_pooling(node.origin)}
        self._evaluate, self._values = evaluate, dict[str, Array]()

    def constant(self, name: str) -> Array | None:
        """The value, if it depends on no input."""
        if name not in self.constants:
            return None
        if name not in self._values:
            literal = self.produced_by(name, "Constant")
            tensor = self.initializers.get(name) or (literal and attribute(literal, "value"))
            if isinstance(tensor, onnx.TensorProto):
                self._values[name] = to_array(tensor)
            else:
                self._values[name] = np.asarray(self._evaluate(self, name))
        return self._values[name]

    def integers(self, node: Node, name: str, input_number: int) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        value = self.constant(argument(node, input_number)) if argument(node, input_number) else attribute(node, name)
        return None if value is None or np.asarray(value).dtype.kind != "i" else np.ravel(value).tolist()
