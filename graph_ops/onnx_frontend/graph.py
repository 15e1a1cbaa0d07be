"""A model's nodes and values, with what is known about each value before running."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from onnx import numpy_helper

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, one_line
from graph_ops.onnx_frontend.converters import DOMAINS, Operator, convert, is_pooling
from graph_ops.onnx_frontend.inference import TensorInfo, infer

_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        inner = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        inner |= {output for child in graph.node for output in child.output}
        used = [*(name for child in graph.node for name in _reads(child)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in inner]
    return names


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    inputs: list[str]
    outputs: list[str]

    @property
    def op(self) -> str:
        """The operator's name if it is one of ONNX's own, else empty."""
        return self.proto.op_type if self.proto.domain in DOMAINS else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        found = [
            attribute for attribute in self.proto.attribute if attribute.name == name and not attribute.ref_attr_name
        ]
        return onnx.helper.get_attribute_value(found[0]) if found else default

    def input(self, number: int) -> str:
        return self.proto.input[number] if number < len(self.proto.input) else ""


class HasInputs(Protocol):
    @property
    def inputs(self) -> list[str]: ...


Producer = TypeVar("Producer", bound=HasInputs)


def in_order(wanted: Iterable[str], producer_of: Callable[[str], Producer | None]) -> list[Producer]:
    """What it takes to compute `wanted`, each after its inputs. Iterative, since models run deep."""
    done: dict[Producer, bool] = {}
    ordered: list[Producer] = []
    stack = [(name, False) for name in reversed(list(wanted))]
    while stack:
        name, expanded = stack.pop()
        producer = producer_of(name)
        if producer is None or done.get(producer):
            continue
        if expanded:
            ordered.append(producer)
        elif producer in done:
            raise ArgumentError(f"the graph has a cycle through the value {name!r}")
        else:
            stack += [(name, True), *((read, False) for read in reversed(producer.inputs))]
        done[producer] = expanded
    return ordered


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except Exception as error:  # onnx raises several unrelated types
        raise ArgumentError(f"the tensor {tensor.name!r} is malformed: {one_line(error)}") from None


def _inline_pooling_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    if not any(is_pooling(node) for function in model.functions for node in nested_nodes(function.node)):
        return model
    from onnx import inliner

    try:
        return inliner.inline_local_functions(model)
    except Exception as error:
        raise ArgumentError(f"the model's functions cannot be inlined: {one_line(error)}") from None


class Graph:
    def __init__(self, model: onnx.ModelProto, shapes: dict[str, Sequence[int]] | None = None) -> None:
        self.model = model = _inline_pooling_functions(model)
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in DOMAINS), default=1)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        stored = {*self.initializers, *self.sparse}
        # From IR version 4, an input that has an initializer is optional; before, it is just a weight.
        self.inputs = {v.name: v for v in model.graph.input if model.ir_version >= 4 or v.name not in stored}
        self.optional = stored & set(self.inputs)
        self.outputs = [value.name for value in model.graph.output]
        self.producers: dict[str, Node] = {}
        for proto in model.graph.node:
            node = Node(proto, _reads(proto), [name for name in proto.output if name])
            for name in node.outputs:
                if name in self.producers or name in stored or name in self.inputs:
                    raise ArgumentError(f"the value {name!r} is defined twice")
                self.producers[name] = node
        self.nodes = in_order(self.outputs, self.producers.get)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.constants = stored - self.optional
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
            fixed = node.proto.op_type not in _RANDOM and not is_pooling(node.proto) and not any(subgraphs(node.proto))
            if (
                fixed
                and (node.op or node.proto.op_type == "DequantizeLinear")
                and self.constants.issuperset(node.inputs)
            ):
                self.constants.update(node.outputs)
        for name in (*self.readers, *self.outputs):
            if not isinstance(name, str) or not (name in self.producers or name in stored or name in self.inputs):
                raise ArgumentError(f"the value {name!r} is used, but nothing defines it")
        self.operators: dict[Node, Operator] = {
            n: convert(n.proto, self.opset) for n in self.nodes if is_pooling(n.proto)
        }
        self._infos = infer(self, shapes or {})
        self._values: dict[str, Array] = {}

    def info(self, name: str) -> TensorInfo:
        return self._infos.get(name, TensorInfo())

    def produced_by(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node is not None and node.op in ops else None

    def constant(self, name: str) -> Array | None:
        """The value, if it depends on no input."""
        if name not in self.constants:
            return None
        if name not in self._values:
            literal = self.produced_by(name, "Constant")
            tensor = self.initializers.get(name) or (literal and literal.attribute("value"))
            if isinstance(tensor, onnx.TensorProto):
                self._values[name] = to_array(tensor)
            else:
                from graph_ops.onnx_frontend.sessions import evaluate_constant

                self._values[name] = np.asarray(evaluate_constant(self, name))
        return self._values[name]

    def integers(self, node: Node, attribute: str, input_number: int) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        value = self.constant(node.input(input_number)) if node.input(input_number) else node.attribute(attribute)
        return None if value is None or np.asarray(value).dtype.kind != "i" else np.ravel(value).tolist()
