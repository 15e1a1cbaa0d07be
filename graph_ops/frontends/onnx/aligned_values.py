"""Aligns the values around a reduction with the dimensions of the tensor that is reduced, which is called the frame.

Once each value's dimensions have places in the frame, Unsqueeze, Squeeze and Expand compute nothing, and what is left
is a chain of terms that broadcast.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graph_ops.definitions.dtypes import ALL, FLOATS
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.graph.dataflow import Node, in_order

REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "avg_pool",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "GlobalAveragePool": "avg_pool",
}
_DEEPEST = 24  # nodes between a result and an input; each lengthens the build
_FUSES_ITS_READER = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # in ONNX Runtime, at no cost

Places: TypeAlias = tuple[int | None, ...]  # the frame's dimension for each of a value's, or None if it has size 1


@dataclass(frozen=True, eq=False)
class Aligned:
    """It is computed from its `operands`. With none, it is a constant or is read from memory."""

    name: str
    places: Places
    spans: frozenset[int]  # the dimensions on which it has the frame's size. On the others it has one element
    varies: frozenset[int]  # those of them that it does not owe to an Expand, or to a constant's shape
    operands: tuple[Aligned, ...] = ()


def with_operands(values: Iterable[Aligned]) -> list[Aligned]:
    """Each value once, after its operands."""
    found: dict[Aligned, None] = {}

    def visit(value: Aligned) -> None:
        if value not in found:
            for operand in value.operands:
                visit(operand)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


def reduced_axes(graph: Graph, node: Node) -> list[int] | None:
    """In order, if the node reduces floats over axes that are constant."""
    if node.op not in REDUCTIONS or not argument(node, 0) or node.outputs[0] in graph.constants:
        return None
    info, axes = graph.info(node.inputs[0]), graph.integers(node, "axes", 1)
    axes = list(range(2, info.rank or 0)) if node.op == "GlobalAveragePool" else axes
    if not (axes and info.rank and info.dtype in FLOATS and all(-info.rank <= axis < info.rank for axis in axes)):
        return None
    return sorted({axis % info.rank for axis in axes})


def kept_dimensions(graph: Graph, node: Node) -> list[int | None] | None:
    """If the node only adds or drops dimensions of size 1: the input's dimension for each of the output's."""
    before, after = graph.info(argument(node, 0)), graph.info(node.outputs[0])
    if before.shape is None or after.shape is None:
        return None
    if node.op in ("Unsqueeze", "Squeeze") and (axes := graph.integers(node, "axes", 1)):
        rank = max(len(before.shape), len(after.shape))
        kept = [number for number in range(rank) if number not in axes and number - rank not in axes]
        if node.op == "Squeeze":
            return [*kept]
        return [kept.index(number) if number in kept else None for number in range(rank)]
    long = [number for number, size in enumerate(before.shape) if size != 1]
    sizes = [size for size in after.shape if size != 1]
    if node.op not in ("Reshape", "Flatten") or None in sizes or sizes != [before.shape[number] for number in long]:
        return None
    return [None if size == 1 else long.pop(0) for size in after.shape]


def _is_increasing(places: Places) -> bool:
    given = [place for place in places if place is not None]
    return given == sorted(set(given))


class Frame:
    """`axes` are the dimensions that its reductions pool. The values in `stored` are read rather than computed."""

    def __init__(self, semantics: Elementwise, axes: Sequence[int], stored: Collection[str] = ()) -> None:
        self._semantics, self._graph, self.axes, self._stored = semantics, semantics.graph, axes, stored
        self._known: dict[tuple[str, Places], Aligned | None] = {}

    def align(self, name: str, places: Places, depth: int = 0) -> Aligned | None:
        """None if the value cannot have these places."""
        if (name, places) not in self._known:
            node = self._graph.producers.get(name)
            is_read = depth > _DEEPEST or name in self._stored or name in self._graph.constants
            is_computed = node is not None and not is_read and not self._semantics.uniform(name)
            computed = self._computed(node, places, depth + 1) if node and is_computed else None
            self._known[name, places] = computed or self._read(name, places)
        return self._known[name, places]

    def _spanned(self, sizes: Sequence[object] | None, places: Places) -> frozenset[int] | None:
        if sizes is None or len(sizes) != len(places):
            return None
        long = [place for place, size in zip(places, sizes, strict=True) if size != 1]
        spans = frozenset(place for place in long if place is not None)
        return spans if len(spans) == len(long) and _is_increasing(tuple(long)) else None

    def _read(self, name: str, places: Places) -> Aligned | None:
        info = self._graph.info(name)
        if info.dtype not in ALL or (spans := self._spanned(info.shape, places)) is None:
            return None
        return Aligned(name, places, spans, frozenset() if self._semantics.uniform(name) else spans)

    def _broadcast(self, names: Sequence[str], places: Places, depth: int) -> list[Aligned] | None:
        ranks = [self._graph.info(name).rank for name in names]
        operands = [
            self.align(name, places[len(places) - rank :], depth) if rank is not None and rank <= len(places) else None
            for name, rank in zip(names, ranks, strict=True)
        ]
        return [operand for operand in operands if operand] if all(operands) else None

    def _computed(self, node: Node, places: Places, depth: int) -> Aligned | None:
        graph, name, source = self._graph, node.outputs[0], argument(node, 0)
        if graph.info(name).rank != len(places):
            return None
        if (axes := reduced_axes(graph, node)) is not None:
            return self._reduced(node, axes, places, depth)
        expanded: frozenset[int] | None = frozenset()
        if (kept := kept_dimensions(graph, node)) is not None:
            own = tuple(places[kept.index(n)] if n in kept else None for n in range(graph.info(source).rank or 0))
            operands = [operand] if (operand := self.align(source, own, depth)) else None
        elif node.op == "Expand":
            operands, expanded = self._broadcast([source], places, depth), self._spanned(self.expansion(node), places)
        else:
            operands = self._broadcast(node.inputs, places, depth) if self._belongs(node) else None
        if not operands or expanded is None:
            return None
        spans, varies = (frozenset[int]().union(*(getattr(each, n) for each in operands)) for n in ("spans", "varies"))
        return Aligned(name, places, spans | expanded, varies, tuple(operands))

    def expansion(self, node: Node) -> Sequence[int | None] | None:
        """The shape that an Expand is given. A size that is not constant is assumed to be the frame's."""
        if (constant := self._graph.constant(argument(node, 1))) is not None:
            return [*map(int, constant.ravel())]
        length = self._graph.info(argument(node, 1)).sizes()
        return [None] * length[0] if length else None

    def _belongs(self, node: Node) -> bool:
        """Whether it is elementwise, and no part of the layer before: not an activation, a gain or a bias."""
        graph, semantics = self._graph, self._semantics
        has_weights = any(name in graph.constants and not semantics.uniform(name) for name in node.inputs)
        is_activation = len(node.inputs) == 1 and graph.produced_by(node.inputs[0], *_FUSES_ITS_READER)
        return semantics.is_elementwise(node) and not (has_weights or is_activation)

    def _reduced(self, node: Node, axes: Sequence[int], places: Places, depth: int) -> Aligned | None:
        if len(axes) != len(self.axes):
            return None
        own = [place for n, place in enumerate(places) if n not in axes or not attribute(node, "keepdims", 1)]
        for axis, place in zip(axes, self.axes, strict=True):
            own.insert(axis, place)
        source = self.align(node.inputs[0], tuple(own), depth) if _is_increasing(tuple(own)) else None
        if source is None or not source.varies.issuperset(self.axes):
            return None
        pooled = set(self.axes)
        return Aligned(node.outputs[0], places, source.spans - pooled, source.varies - pooled, (source,))

    def reads(self, values: Iterable[Aligned]) -> list[Aligned]:
        leaves = (value for value in with_operands(values) if not value.operands)
        return [value for value in leaves if not self._semantics.uniform(value.name)]

    def reads_a_result(self, results: Sequence[Aligned]) -> bool:
        """Whether some input of these values depends on one of them."""
        before = in_order([value.name for value in self.reads(results)], self._graph.producers.get)
        return not {value.name for value in results}.isdisjoint(name for node in before for name in node.outputs)
