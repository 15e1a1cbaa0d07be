"""Functions and subgraphs, through onnx_ir."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
import onnx_ir
from onnx_ir.passes.common import InlinePass

from graph_ops.errors import ArgumentError, one_line
from graph_ops.onnx_frontend.converters import DOMAINS, OPERATORS


@dataclass(frozen=True)
class Body:
    """What is inside a node such as If or Loop, at any depth."""

    captured: list[str]  # the outer values that it uses
    nodes: list[onnx_ir.Node]


@contextmanager
def _reporting(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it wraps each cause in one error for each level
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ArgumentError(f"{subject}: {one_line(cause)}") from None


def with_pooling_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    with _reporting("the model's functions cannot be inlined"):
        parsed = onnx_ir.from_proto(model)
        nodes = [node for function in parsed.functions.values() for node in function.all_nodes()]
        if not any(node.domain in DOMAINS and node.op_type in OPERATORS for node in nodes):
            return model
        return onnx_ir.to_proto(InlinePass()(parsed).model)


def bodies(model: onnx.ModelProto) -> dict[int, Body]:
    """By the number of their node."""
    nesting = [n for n, node in enumerate(model.graph.node) if any(a.HasField("g") or a.graphs for a in node.attribute)]
    if not nesting:
        return {}
    with _reporting("the model's subgraphs cannot be read"):
        graph = onnx_ir.from_proto(model.graph)
    found = {}
    for number in nesting:
        _, *inner = onnx_ir.traversal.RecursiveGraphIterator([graph[number]])  # type: ignore[arg-type]
        read = [value for node in inner for value in node.inputs if value and value.graph in (graph, None)]
        found[number] = Body(list(dict.fromkeys(str(value.name) for value in read)), inner)
    return found
