"""Writes a program as an ONNX model in which each step is one node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx
from onnx import helper

from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.guards import guarded
from graph_ops.frontends.onnx.inference import info_of, type_only
from graph_ops.frontends.onnx.nesting import subgraphs
from graph_ops.frontends.onnx.program import Program
from graph_ops.graph.dataflow import Node, TensorInfo
from graph_ops.graph.descriptors import Descriptor
from graph_ops.graph.steps import FusedStep, Step, needs_of

MakeNode = Callable[[Descriptor, Sequence[str], Sequence[str]], onnx.NodeProto]


def declared(name: str, dtype: str, info: TensorInfo, symbols: Collection[object] = ()) -> onnx.ValueInfoProto:
    """Declares a result of ours, whose shape ONNX Runtime cannot infer. It knows only the inputs' own `symbols`."""
    shape = info.shape and [size if isinstance(size, int) or size in symbols else None for size in info.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)), shape)


def _corrected(output: onnx.ValueInfoProto, inferred: TensorInfo) -> onnx.ValueInfoProto:
    """The output's declaration with its inferred sizes. The declared ones may be stale, and Scan needs the rank."""
    element, given = output.type.tensor_type.elem_type, info_of(output).shape
    if not element or inferred.shape is None:
        return output
    pairs = zip(
        inferred.shape, given if given and len(given) == inferred.rank else [None] * len(inferred.shape), strict=True
    )
    sizes = [size if isinstance(size, int) else other for size, other in pairs]
    return helper.make_tensor_value_info(output.name, element, sizes)


def add_domain(model: onnx.ModelProto, domain: str) -> None:
    if all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.add(domain=domain, version=1)


def rewritten(program: Program, make_node: MakeNode, names: Mapping[Node, str] | None = None) -> onnx.ModelProto:
    """`names` renames some of the other nodes."""
    symbols = {size for value in program.graph.inputs.values() for size in info_of(value).shape or ()}
    domains: set[str] = set()

    def written(graph: Graph) -> onnx.GraphProto:
        schedule, proto = program.schedules[graph], onnx.GraphProto(name=graph.proto.name)
        for item in schedule.items:
            if isinstance(item, Step):
                node = make_node(descriptor := schedule.descriptors[item], item.inputs, item.outputs)
                domains.add(node.domain)
                pairs = zip(item.outputs, descriptor.output_dtypes, strict=True)
                results = [declared(name, dtype, graph.info(name), symbols) for name, dtype in pairs]
                proto.value_info.extend(value for value in results if value.name not in graph.outputs)
                if isinstance(item, FusedStep) and item.assumptions:
                    proto.node.extend(guarded(item, node, [*map(type_only, results)]))
                else:
                    proto.node.append(node)
                continue
            proto.node.append(item.origin)
            proto.node[-1].name = (names or {}).get(item, item.origin.name)
            for copy, body in zip(subgraphs(proto.node[-1]), graph.bodies.get(item, ()), strict=True):
                copy.CopyFrom(written(body))
        read = {*graph.outputs, *graph.optional, *(name for item in schedule.items for name in needs_of(item))}
        theirs = {name for item in schedule.items if isinstance(item, Node) for name in item.outputs} - {*graph.outputs}
        proto.value_info.extend(type_only(value) for value in graph.proto.value_info if value.name in theirs)
        proto.input.extend(graph.inputs.values())
        proto.output.extend(_corrected(value, graph.info(value.name)) for value in graph.proto.output)
        proto.initializer.extend(tensor for name, tensor in graph.initializers.items() if name in read)
        proto.sparse_initializer.extend(tensor for name, tensor in graph.sparse.items() if name in read)
        return proto

    model = program.graph.model.around(written(program.graph))
    for domain in domains:
        add_domain(model, domain)
    return model
