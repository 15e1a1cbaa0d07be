"""A model's nodes and values, with what is known about each value before running."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, one_line
from graph_ops.frontends.onnx.converters import DOMAINS, convert, describe_node, is_pooling
from graph_ops.frontends.onnx.nesting import subgraphs
from graph_ops.frontends.onnx.weights import Weights, without
from graph_ops.graph.dataflow import Dataflow, Node, TensorInfo

RANDOM = (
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
    """The name of the node's input in this position, or "" if it was left out."""
    return str(node.origin.input[number]) if number < len(node.origin.input) else ""


def _check_attribute_types(proto: onnx.NodeProto, opset: int) -> None:
    """The patterns read the attributes of a pool's neighbours before ONNX Runtime has seen them."""
    if proto.domain not in DOMAINS or is_pooling(proto):
        return
    try:
        declared: Any = onnx.defs.get_schema(proto.op_type, opset).attributes
    except (onnx.defs.SchemaError, TypeError):  # ONNX Runtime refuses an unknown name, or one that is not UTF-8
        return
    for given in proto.attribute:
        if given.name in declared and given.type != int(kind := declared[given.name].type):
            raise ArgumentError(f"{describe_node(proto)}: the attribute {given.name} must be of type {kind.name}")


def _node(proto: onnx.NodeProto, captured: list[str]) -> Node:
    inputs, outputs = ([name for name in names if name] for names in (proto.input, proto.output))
    return Node(
        proto.op_type if proto.domain in DOMAINS else "", describe_node(proto), inputs + captured, outputs, proto
    )


@dataclass(frozen=True)
class Model:
    """What a model's graphs share. `evaluate` computes a value that depends on no input."""

    proto: onnx.ModelProto
    weights: Weights
    evaluate: Callable[[Graph, str], Any]

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.proto.opset_import if entry.domain in DOMAINS), default=1)

    def around(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        """This model with another graph."""
        model: onnx.ModelProto = without(self.proto, "graph", "training_info")
        model.ir_version = max(model.ir_version, 4)
        if not model.opset_import:
            model.opset_import.add(version=self.opset)
        model.graph.CopyFrom(graph)
        model.graph.name = graph.name or "model"
        return model


class Graph(Dataflow):
    """A node's `op` is empty unless it is one of ONNX's own. Its inputs include the values that its bodies capture."""

    def __init__(self, proto: onnx.GraphProto, model: Model, is_body: bool = False) -> None:
        self.proto, self.model, self.opset = proto, model, model.opset
        self.initializers = {tensor.name: tensor for tensor in proto.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        stored = {*self.initializers, *self.sparse}
        # From IR version 4, an input that has an initializer is optional; before, it is just a weight.
        self.inputs = {v.name: v for v in proto.input if model.proto.ir_version >= 4 or v.name not in stored}
        self.optional = stored & set(self.inputs)
        self.bodies: dict[Node, list[Graph]] = {}
        nodes, outputs = [], [value.name for value in proto.output]
        for origin in proto.node:
            _check_attribute_types(origin, self.opset)
            bodies = [Graph(body, model, is_body=True) for body in subgraphs(origin)]
            nodes.append(_node(origin, [name for body in bodies for name in body.captured]))
            self.bodies |= {nodes[-1]: bodies} if bodies else {}
        defined = {*stored, *self.inputs, *(name for node in nodes for name in node.outputs)}
        read = dict.fromkeys([*(name for node in nodes for name in node.inputs), *outputs])
        self.captured: list[str] = [name for name in read if is_body and name not in defined]
        super().__init__(nodes, outputs, {*stored, *self.inputs, *self.captured})
        self.bodies = {node: self.bodies[node] for node in self.nodes if node in self.bodies}
        self.operators = {node: convert(node.origin, self.opset) for node in self.nodes if is_pooling(node.origin)}
        self._values: dict[str, Array] = {}
        if not is_body:
            self._find_constants(None)

    def with_bodies(self) -> list[Graph]:
        return [self, *(inner for bodies in self.bodies.values() for body in bodies for inner in body.with_bodies())]

    def _find_constants(self, outer: Graph | None) -> None:
        self._outer, self.constants = outer, {*self.initializers, *self.sparse} - self.optional
        self.constants.update(name for name in self.captured if outer and name in outer.constants)
        for node in self.nodes:
            proto = node.origin
            fixed = proto.op_type not in RANDOM and not is_pooling(proto) and node not in self.bodies
            if fixed and (node.op or proto.op_type == "DequantizeLinear") and self.constants.issuperset(node.inputs):
                self.constants.update(node.outputs)
            for body in self.bodies.get(node, ()):
                body._find_constants(self)

    def constant(self, name: str) -> Array | None:
        """The value, if it depends on no input."""
        if name not in self.constants:
            return None
        if self._outer and name in self.captured:
            return self._outer.constant(name)
        if name not in self._values:
            literal = self.produced_by(name, "Constant")
            tensor = self.initializers.get(name) or (literal and attribute(literal, "value"))
            if isinstance(tensor, onnx.TensorProto):
                self._values[name] = to_array(self.model.weights.inlined(tensor))
            else:
                self._values[name] = np.asarray(self.model.evaluate(self, name))
        return self._values[name]

    def add_constant(self, name: str, value: Array) -> str:
        """Returns its name, which is lengthened if another value has it."""
        while name in self.infos and not np.array_equal(self._values.get(name, ()), value):
            name += "'"
        self.initializers[name], self._values[name] = numpy_helper.from_array(value, name), value
        self.infos[name] = TensorInfo(value.dtype.name, value.shape)
        self.constants.add(name)
        return name

    def integers(self, node: Node, name: str, input_number: int) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        value = self.constant(argument(node, input_number)) if argument(node, input_number) else attribute(node, name)
        return None if value is None or np.asarray(value).dtype.kind != "i" else np.ravel(value).tolist()
