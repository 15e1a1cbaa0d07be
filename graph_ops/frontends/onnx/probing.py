"""Finds out what a set of nodes computes by running it on random data.

Exporters write one pool in many ways, with up to thousands of nodes. A set is tried only if its nodes' types prove that
it is of a narrow kind: linear, algebraic, or made of selections. Two functions of such a kind that agree on random data
are the same. Symbolic sizes are tried at several values, of which one exceeds every number in the arithmetic on sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import GraphOpsError
from graph_ops.frontends.onnx.graph import RANDOM, Graph
from graph_ops.frontends.onnx.sessions import session_for_part
from graph_ops.graph.dataflow import Node, in_order

Kind: TypeAlias = Mapping[str, tuple[int, ...]]  # the nodes that may take data, and at which of their inputs

MOVING: Kind = dict.fromkeys(
    ("Gather", "GatherND", "Transpose", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Identity"), (0,)
)
_SIZE_ARITHMETIC = (
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "Equal",
    "Min",
    "Max",
    "Clip",
    "Mod",
    "Div",
    "Sub",
    "Add",
)
_SMALL_SIZES, _LARGEST_NUMBER, _MOST_ELEMENTS = (2, 3, 7, 11), 512, 1 << 27


class Trial(NamedTuple):
    x: Array
    results: Mapping[str, Array]  # empty if the nodes failed


def _only_squeezes(graph: Graph, node: Node) -> bool:
    """Whether it is the If with which the older exporter squeezes an axis of unknown size."""
    inner = {each.op for body in graph.bodies.get(node, ()) for each in body.nodes}
    return node.op == "If" and inner <= {"Squeeze", "Identity", "Constant"}


def region(graph: Graph, roots: Sequence[str], kind: Kind, integers: Sequence[str] = ()) -> set[str]:
    """What nodes of this kind compute from the first root, with constants, the `integers` and the roots' shapes."""
    data, sizes = {roots[0]}, set(integers)
    for node in graph.nodes:
        given = [name for name in node.inputs if name not in graph.constants]
        is_arithmetic = node.op and node.op not in RANDOM and node not in graph.bodies
        reads_a_shape = node.op == "Shape" and (node.inputs[0] in data or node.inputs[0] in roots)
        if reads_a_shape or (given and sizes.issuperset(given) and is_arithmetic):
            sizes.update(node.outputs)
        elif given and all(name in data or name in sizes for name in given):
            places = {number for number, name in enumerate(node.origin.input) if name in data}
            is_allowed = places <= set(kind.get(node.op, ())) if places else _only_squeezes(graph, node)
            data.update(node.outputs[:1] * is_allowed)
    return data - {roots[0]}


def nodes_for(graph: Graph, names: Sequence[str], roots: Sequence[str]) -> list[Node]:
    return in_order(names, lambda n: None if n in roots or n in graph.constants else graph.producers.get(n))


def shapes_to_try(graph: Graph, nodes: Sequence[Node], root: str) -> list[tuple[int, ...]]:
    shape = graph.info(root).shape or ()
    unknown = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    constants = (
        graph.constant(name) for node in nodes if node.op in _SIZE_ARITHMETIC and unknown for name in node.inputs
    )
    numbers = [int(abs(each).max(initial=0)) for each in constants if each is not None and each.dtype.kind == "i"]
    largest = max(numbers, default=0)
    small = [{axis: _SMALL_SIZES[(axis + turn) % len(_SMALL_SIZES)] for axis in unknown} for turn in (0, 2)]
    medium = {axis: size + min(largest, 24) * (axis > 1) for axis, size in small[0].items()}
    choices = [*(medium | {axis: 2 * largest + 25} for axis in unknown[::-1]), *small, dict.fromkeys(unknown, 1)]
    shapes = dict.fromkeys(tuple(int(each.get(axis, size or 0)) for axis, size in enumerate(shape)) for each in choices)
    return list(shapes) * (largest <= _LARGEST_NUMBER and all(0 < math.prod(each) <= _MOST_ELEMENTS for each in shapes))


def random_values(graph: Graph, name: str, shape: Sequence[int]) -> Array:
    values: Array = np.random.default_rng(0).random(shape, np.float32).astype(graph.info(name).dtype) - 0.5
    return values


class Prober:
    """Computes the values with these `names` from the roots."""

    def __init__(self, graph: Graph, names: Sequence[str], roots: Sequence[str]) -> None:
        self._graph, self._names, self._roots = graph, names, roots
        try:
            self._session = session_for_part(graph, names, roots, optimises=False) if names else None
        except GraphOpsError:
            self._session = None

    def run(self, x: Array, *others: Array) -> Trial:
        """A root that is given no array of its own gets `x`."""
        feeds = dict.fromkeys(self._roots, x) | dict(zip(self._roots[1:], others, strict=False))
        try:
            return Trial(x, dict(zip(self._names, self._session.run(feeds), strict=True)) if self._session else {})
        except GraphOpsError:
            return Trial(x, {})

    def trials(self) -> list[Trial]:
        graph, root = self._graph, self._roots[0]
        shapes = shapes_to_try(graph, nodes_for(graph, self._names, self._roots), root) if self._session else []
        return [self.run(random_values(graph, root, shape)) for shape in shapes]


def agree(found: Array | None, expected: Array) -> bool:
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return found is not None and found.shape == expected.shape and np.allclose(found, expected, 0, 2e-5 * scale, True)
