"""Recognises pooling that is written with ONNX's reductions: masked means, and a mean with its deviation.

No sequence of nodes is matched. A step takes a reduction, the elementwise work that feeds it, the other reductions of
the same axes among that work, and what is then done with their results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from graph_ops.definitions.dtypes import FLOATS
from graph_ops.definitions.requests import Reduction
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import MAX_RANK
from graph_ops.errors import ArgumentError
from graph_ops.frontends.onnx.aligned_values import (
    REDUCTIONS,
    Aligned,
    Frame,
    Places,
    kept_dimensions,
    reduced_axes,
    with_operands,
)
from graph_ops.frontends.onnx.elementwise import Elementwise
from graph_ops.frontends.onnx.graph import Graph, argument, attribute
from graph_ops.graph.dataflow import Node
from graph_ops.graph.descriptors import describe
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import Assumption, FusedStep, Layout, OperatorStep, PoolInChain, TaskGraph

_FIRST_OPSET_WITH_GUARDS = 9


def _result_places(node: Node, axes: Sequence[int], rank: int) -> Places:
    return tuple(n for n in range(rank) if n not in axes or attribute(node, "keepdims", 1))


def _grown(graph: Graph, frame: Frame, seed: Node, rank: int) -> dict[str, Aligned]:
    """The results of the seed and of its siblings, and what follows from them while it stays as small."""
    first = frame.align(seed.outputs[0], _result_places(seed, frame.axes, rank))
    if first is None or not first.operands:
        return {}
    found, whole = {first.name: first}, {value.name for value in with_operands([first]) if len(value.places) == rank}
    for node in graph.nodes:
        places: Places | None = next((found[name].places for name in node.inputs if name in found), None)
        if argument(node, 0) in whole and reduced_axes(graph, node) == frame.axes:
            places = _result_places(node, frame.axes, rank)
        elif places is None or node.op in REDUCTIONS:
            continue
        elif (kept := kept_dimensions(graph, node)) is not None:
            places = tuple(None if number is None else places[number] for number in kept)
        value = frame.align(node.outputs[0], places)
        if value and value.operands and value.spans == first.spans:
            found[value.name] = value
    return found


def _joined(graph: Graph, frame: Frame, node: Node, found: dict[str, Aligned]) -> Aligned | None:
    """The result of a Concat of values that have one shape."""
    first, axis = next(found[name] for name in node.inputs if name in found), attribute(node, "axis")
    if node.op != "Concat" or not isinstance(axis, int) or not -len(first.places) <= axis < len(first.places):
        return None
    parts = [part for name in node.inputs if (part := frame.align(name, first.places))]
    is_alike = len(parts) == len(node.inputs) and all(part.spans == part.varies == first.spans for part in parts)
    if not is_alike or first.places[axis] is None:
        return None
    return Aligned(node.outputs[0], first.places, first.spans, first.varies, tuple(parts))


def _results(graph: Graph, frame: Frame, seed: Node, rank: int) -> list[Aligned]:
    """What the rest of the graph needs of the work around the seed."""
    found = _grown(graph, frame, seed, rank)
    readers = dict.fromkeys(reader for name in found for reader in graph.readers[name])
    found |= {value.name: value for node in readers if (value := _joined(graph, frame, node, found))}
    inside = {graph.producers[value.name] for value in with_operands(found.values()) if value.operands}
    return [
        value for name, value in found.items() if name in graph.outputs or not inside.issuperset(graph.readers[name])
    ]


def _reason_to_leave(graph: Graph, frame: Frame, results: Sequence[Aligned], rank: int) -> str:
    if not results or any(value.spans != value.varies for value in results):
        return "it pools single elements, or copies that an Expand made"
    values = with_operands(results)
    pools = [value for value in values if value.operands and graph.producers[value.name].op in REDUCTIONS]
    whole = {value.name for value in values if value.spans.issuperset(frame.axes)}
    readers = (reader for value in results for reader in graph.readers[value.name])
    if any(reader.op in ("Sub", "Mul", "Div") and not whole.isdisjoint(reader.inputs) for reader in readers):
        return "it is part of a normalisation, which ONNX Runtime fuses"
    if frame.axes == [rank - 1] and len(pools) == 1:
        return "it is a lone reduction over features, not a pool"
    return ""


class _StepBuilder:
    """The terms of some aligned results, with what must hold of the inputs' sizes for those terms to be right."""

    def __init__(self, semantics: Elementwise, frame: Frame, results: Sequence[Aligned], first: Aligned) -> None:
        self._semantics, self._graph, self._frame, self._rank = semantics, semantics.graph, frame, len(first.places)
        self._results, self._values = results, with_operands(results)
        self._inputs = [first, *(value for value in frame.reads(results) if value is not first)]
        self._labels = semantics.size_labels(first.name, self._rank)
        self._pools: dict[tuple[str, Term], PoolInChain] = {}
        self._layouts: dict[str, Layout] = {}
        self._terms: dict[Aligned, Term] = {}
        for number, value in enumerate(self._inputs):
            self._terms[value] = Term("array", str(self._graph.info(value.name).dtype), value=number)
            if self._layouts.setdefault(value.name, self._layout(value)) != self._layout(value):
                raise ArgumentError(f"it reads {value.name!r} in two arrangements")
        for value in self._values:
            self._terms[value] = self._terms.get(value) or semantics.uniform(value.name) or self._term(value)

    def _layout(self, value: Aligned) -> Layout:
        places = tuple(place if place in value.varies or value is self._inputs[0] else None for place in value.places)
        return Layout(places, tuple(1 if place is None else self._labels[place] for place in places))

    def _term(self, value: Aligned) -> Term:
        node, dtype = self._graph.producers[value.name], str(self._graph.info(value.name).dtype)
        operands = tuple(self._terms[operand] for operand in value.operands)
        if node.op == "Concat":
            return Term("concat", dtype, operands, int(value.places[attribute(node, "axis")] or 0))
        if self._semantics.is_elementwise(node):
            return self._semantics.term(node, dict(zip(node.inputs, operands, strict=True)).__getitem__)
        if node.op not in REDUCTIONS:
            return operands[0]
        if (key := (REDUCTIONS[node.op], operands[0])) not in self._pools:
            axes = tuple(self._frame.axes)
            pool = PoolOperator((), Reduction(REDUCTIONS[node.op]), empty_axes=tuple(range(len(axes))), over=axes)
            self._pools[key] = PoolInChain(OperatorStep(node, node.inputs[:1], node.outputs, [node], pool), pool, dtype)
            self._layouts |= {each.name: self._layout(each) for each in (value, *value.operands)}
        return Term("result", dtype, (Term("pool", "", operands, list(self._pools).index(key)),), 0)

    def _assumptions(self) -> Iterator[Assumption]:
        for value in self._values:
            node = self._graph.producers.get(value.name)
            sizes: Sequence[Hashable]
            if not value.operands:
                name, sizes = value.name, self._semantics.size_labels(value.name, len(value.places))
            elif node and node.op == "Expand":
                name, sizes = argument(node, 1), self._frame.expansion(node) or ()
            else:
                continue
            places = tuple(None if size == 1 else place for size, place in zip(sizes, value.places, strict=True))
            if any(
                place is not None and size != self._labels[place] for size, place in zip(sizes, places, strict=True)
            ):
                yield Assumption(name, places, is_a_shape=bool(value.operands))

    def step(self) -> FusedStep:
        graph, pools, assumptions = self._graph, list(self._pools.values()), tuple(self._assumptions())
        if assumptions and graph.opset < _FIRST_OPSET_WITH_GUARDS:
            raise ArgumentError("the sizes of its inputs may differ")
        covers = [graph.producers[value.name] for value in self._values if value.operands]
        inputs, outputs = ([value.name for value in values] for values in (self._inputs, self._results))
        terms, places = tuple(self._terms[value] for value in self._results), self._results[0].places
        fields = pools, terms, self._rank, self._layouts, places, assumptions
        step = FusedStep(pools[0].step.node, inputs, outputs, list(dict.fromkeys(covers)), *fields)
        describe(step, [*map(graph.info, inputs)])
        return step


def _steps(semantics: Elementwise, frame: Frame, results: Sequence[Aligned], rank: int) -> Iterator[FusedStep]:
    """One for each shape of result."""
    graph, groups = semantics.graph, defaultdict[Hashable, list[Aligned]](list)
    is_circular = len(results) > 1 and frame.reads_a_result(results)
    for value in results:
        groups[value if is_circular or graph.produced_by(value.name, "Concat") else value.places].append(value)
    for group in groups.values():
        spanned = frozenset[int]().union(*(value.spans for value in with_operands(group)))
        whole = (value for value in frame.reads(group) if value.places == tuple(range(rank)) and value.spans == spanned)
        if (first := next(whole, None)) is None:
            raise ArgumentError("none of its inputs has the whole shape that is reduced")
        yield _StepBuilder(semantics, frame, group, first).step()


def _claim_around(tasks: TaskGraph[Graph], semantics: Elementwise, seed: Node, axes: list[int]) -> list[Node]:
    """Claims the work around the seed, or says why not. Returns the reductions that this settles."""
    graph, stored = tasks.graph, set[str]()
    rank = graph.info(seed.inputs[0]).rank or 0
    while True:  # a large value that is needed elsewhere is read, and not computed a second time
        results = _results(graph, frame := Frame(semantics, axes, frozenset(stored)), seed, rank)
        computed = [value for value in with_operands(results) if value.operands]
        inside = {graph.producers[value.name] for value in computed}
        large = (value.name for value in computed if value.varies.issuperset(axes))
        if not (shared := {n for n in large if n in graph.outputs or not inside.issuperset(graph.readers[n])}):
            break
        stored |= shared
    reductions = [seed, *(node for node in inside if node.op in REDUCTIONS)]
    reason = _reason_to_leave(graph, frame, results, rank)
    try:
        steps = [] if reason else list(_steps(semantics, frame, results, rank))
    except ArgumentError as error:
        steps, reason = [], str(error)
    for step in steps:
        tasks.claim(step)
    tasks.unclaimed |= dict.fromkeys(reductions, reason) if reason else {}
    return reductions


def recognise_reductions(tasks: TaskGraph[Graph], semantics: Elementwise) -> None:
    """It goes backwards, since the last reduction of a group leads to the others."""
    graph, settled = tasks.graph, set[Node]()
    for node in reversed([item for item in tasks.needed() if isinstance(item, Node) and item.op in REDUCTIONS]):
        info = graph.info(argument(node, 0))
        if (
            node in settled
            or node in graph.operators
            or info.dtype not in (None, *FLOATS)
            or not 3 <= (info.rank or 3) <= MAX_RANK
        ):
            continue
        if axes := reduced_axes(graph, node):
            settled.update(_claim_around(tasks, semantics, node, axes))
        elif node.outputs[0] not in graph.constants:
            tasks.unclaimed[node] = "its axes, or its input's rank or type, are not known before it runs"
