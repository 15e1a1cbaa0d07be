"""Recognises a blur: a depthwise Conv that gives every channel the same positive weights, as BlurPool's does."""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.problems import reducer_of
from graph_ops.definitions.requests import Reduction
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.converters import convolution_window
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.frontends.onnx.placement import laid_out_values
from graph_ops.graph.dataflow import Node
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep, TaskGraph

_ORDINARY_WEIGHTS = (1e-12, 1e12)  # their products stay within float32


def _shared_filter(graph: Graph, node: Node) -> Array | None:
    groups, info = attribute(node, "group", 1), graph.info(argument(node, 0))
    has_shape = info.shape is not None and len(info.shape) > 2 and info.dtype in ("float32", "float16")
    weights = graph.constant(argument(node, 1)) if has_shape and (groups > 1 or (info.shape or ())[1] == 1) else None
    if weights is None or weights.shape[:2] != (groups, 1) or weights.ndim != info.rank or weights[0].size < 2:
        return None
    low, high = _ORDINARY_WEIGHTS
    first: Array = weights[0, 0].astype(np.float64)
    return first if (weights == weights[:1]).all() and low < first.min() and first.max() < high else None


def _factors(weights: Array) -> list[Array]:
    """One for each axis, if their outer product gives the weights to within float32's rounding. Or else the weights."""
    axes = range(weights.ndim)
    factors = [weights.sum(tuple(other for other in axes if other != axis)) for axis in axes]
    factors[1:] = [factor / weights.sum() for factor in factors[1:]]
    is_separable = np.allclose(functools.reduce(np.multiply.outer, factors), weights, rtol=2.0**-23, atol=0)
    return factors if is_separable else [weights]


def _step(graph: Graph, node: Node, weights: Array) -> OperatorStep:
    factors, axes = _factors(weights), range(weights.ndim)
    along = tuple((axis,) for axis in axes) if len(factors) > 1 else (tuple(axes),)
    pool = PoolOperator(
        convolution_window(node.origin, weights.shape), Reduction("sum", weights=len(factors)), weight_axes=along
    )
    dtype = str(graph.info(node.inputs[0]).dtype)
    dtypes = reducer_of(pool.request((1, 1, *weights.shape), dtype), dtype).parameter_dtypes
    names = [
        graph.add_constant(f"{node.inputs[1]} (factor {number})", factor.astype(own))
        for number, (factor, own) in enumerate(zip(factors, dtypes, strict=True))
    ]
    return OperatorStep(node, [node.inputs[0], *names], node.outputs, [node], pool)


def recognise_blurs(tasks: TaskGraph[Graph]) -> None:
    graph = tasks.graph
    laid_out = laid_out_values(graph)
    for node in graph.nodes:
        is_candidate = node.op == "Conv" and argument(node, 1) and node.outputs[0] not in graph.constants
        if not is_candidate or (weights := _shared_filter(graph, node)) is None:
            continue
        if argument(node, 2) and ((bias := graph.constant(argument(node, 2))) is None or bias.any()):
            tasks.unclaimed[node] = "it is a blur with a bias"
        elif node.inputs[0] in laid_out:
            tasks.unclaimed[node] = "it is a blur among convolutions, which runs in their layout"
        else:
            with contextlib.suppress(ArgumentError):  # ONNX Runtime reports an invalid attribute
                tasks.claim(_step(graph, node, weights))
