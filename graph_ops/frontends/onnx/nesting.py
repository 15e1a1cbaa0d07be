"""Inlines a model's functions, and finds its subgraphs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir
from onnx_ir.passes.common import InlinePass

from graph_ops.errors import ArgumentError, one_line
from graph_ops.frontends.onnx.converters import DOMAINS, OPERATORS


@contextmanager
def _reporting(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnx_ir wraps the cause in one more error for each level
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
        inlined = onnx_ir.to_proto(InlinePass()(parsed).model)
    inlined.graph.sparse_initializer.extend(model.graph.sparse_initializer)  # onnx_ir drops them
    return inlined


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for given in node.attribute for graph in ([given.g] if given.HasField("g") else given.graphs)]
