"""The task graph: the steps that we run, each of which claims the values that it can produce.

Passes only add claims. The model's own nodes stay, and run if something still needs their values.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from graph_ops.definitions.chain_problems import chain_problem
from graph_ops.definitions.chains import TermChain
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.specs import Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError
from graph_ops.graph.dataflow import Dataflow, Node, in_order
from graph_ops.graph.operators import Operator, PoolOperator

Flow = TypeVar("Flow", bound=Dataflow)


@dataclass(eq=False)
class Step:
    """What one of our kernels computes. All its outputs have one shape."""

    node: Node  # the one that messages name
    inputs: list[str]
    outputs: list[str]
    covers: list[Node]  # the model's nodes that it stands for

    @property
    def title(self) -> str:
        return self.node.title

    def problem(self, shape: Shape, dtypes: Sequence[str], more: Shape = ()) -> Problem:
        """`shape` is the first input's. `more` is the number of boxes or offsets, or unpooling's output shape."""
        raise NotImplementedError


@dataclass(eq=False)
class OperatorStep(Step):
    """A single operator. If it has a second output, that holds a maximum's indices."""

    operator: Operator
    drops_axes: bool = False  # a global pool with keepdims=0
    block: int = 0  # its tensors are stored as (N, C / block, H, W, block)

    def problem(self, shape: Shape, dtypes: Sequence[str], more: Shape = ()) -> Problem:
        if not isinstance(self.operator, PoolOperator):
            return self.operator.problem(shape, dtypes, more)
        stored = (shape[0] * shape[1] // self.block, *shape[2:], self.block) if self.block else shape
        request = self.operator.request(stored, dtypes[0])
        problem = problem_of(request, [stored, *request.parameter_shapes(stored)], dtypes)
        pooled = (*shape[:2], *problem.output_shapes[0][1:-1]) if self.block else problem.output_shapes[0]
        outputs = (pooled[: 2 if self.drops_axes else None],) * len(problem.output_shapes)
        return replace(problem, input_shapes=(shape, *problem.input_shapes[1:]), output_shapes=outputs)


class Layout(NamedTuple):
    """How a value lies in a chain, all of whose values have the same dimensions."""

    places: tuple[int | None, ...]  # the chain's dimension for each of its own, or None where it has one element
    labels: tuple[Hashable, ...]  # of its own sizes: a number, or something that is equal wherever those are


def _at_places(shape: Shape, places: Sequence[int | None]) -> Shape:
    return tuple(1 if place is None else shape[place] for place in places)


class Assumption(NamedTuple):
    """That a value has, on each dimension, the size of the step's first input at this place, or 1 for None."""

    name: str
    places: tuple[int | None, ...]
    is_a_shape: bool = False  # the value holds those sizes instead


class PoolInChain(NamedTuple):
    step: OperatorStep
    operator: PoolOperator
    dtype: str  # of its input


@dataclass(eq=False)
class FusedStep(Step):
    """Pools and elementwise nodes, as a chain of terms. The scheduler groups them, as it does a fused function's."""

    pools: list[PoolInChain]  # in running order, by the numbers that their terms have
    results: tuple[Term, ...]
    rank: int
    layouts: Mapping[str, Layout]  # of the inputs, and of what the pools read and give
    places: tuple[int | None, ...]  # of the outputs
    assumptions: tuple[Assumption, ...] = ()  # where one fails at run time, the nodes that it covers run instead

    def _shape(self, name: str, known: Mapping[tuple[int | None, Hashable], object]) -> Shape:
        sizes = {place: known.get((place, label), label) for place, label in zip(*self.layouts[name], strict=True)}
        if not all(isinstance(size, int) or size in known.values() for size in sizes.values()):
            raise ArgumentError(f"the shape of {name!r} does not follow from that of {self.inputs[0]!r}")
        return tuple(sizes.get(place, 1) for place in range(self.rank))

    def shapes(self, first: Shape) -> tuple[list[Shape], list[tuple[Shape, Shape]]]:
        """In the chain's dimensions: those of the inputs, and of each pool's input and result."""
        known, pooled = dict(zip(zip(*self.layouts[self.inputs[0]], strict=True), first, strict=True)), []
        for step, operator, dtype in self.pools:
            shape = self._shape(step.inputs[0], known)
            pooled.append((shape, result := operator.request(shape, dtype).window.output_shape(shape)))
            for place, label in zip(*self.layouts[step.outputs[0]], strict=True):
                known.setdefault((place, label), 1 if place is None else result[place])
        return [self._shape(name, known) for name in self.inputs], pooled

    def problem(self, shape: Shape, dtypes: Sequence[str], more: Shape = ()) -> Problem:
        (shapes, pooled), places = self.shapes(shape), [self.layouts[name].places for name in self.inputs]
        requests = (pool.operator.request(read, pool.dtype) for pool, (read, _) in zip(self.pools, pooled, strict=True))
        problem = chain_problem(TermChain(tuple(dtypes), tuple(requests), self.results), shapes)
        inputs = tuple(_at_places(whole, own) for whole, own in zip(shapes, places, strict=True))
        outputs = tuple(_at_places(whole, self.places) for whole in problem.output_shapes)
        return replace(problem, input_shapes=inputs, output_shapes=outputs)


def is_guarded(item: Step | Node) -> bool:
    return isinstance(item, FusedStep) and bool(item.assumptions)


def needs_of(item: Step | Node) -> list[str]:
    """Its inputs. A guarded step also needs those of the nodes that it covers, in case they must run."""
    covers = item.covers if isinstance(item, Step) and is_guarded(item) else []
    own = {name for node in covers for name in node.outputs}
    return [*item.inputs, *(name for node in covers for name in node.inputs if name not in own)]


class TaskGraph(Generic[Flow]):
    def __init__(self, graph: Flow, left: Mapping[Node, str]) -> None:
        self.graph = graph
        self.claims: dict[str, Step] = {}
        self.unclaimed = dict(left)  # pooling nodes that we do not take, with the reasons
        for node, operator in (item for item in graph.operators.items() if item[0] not in left):
            self.claim(OperatorStep(node, node.inputs, node.outputs, [node], operator))
            if any(not graph.readers[name] and name not in graph.outputs for name in node.outputs[1:]):
                assert isinstance(operator, PoolOperator)
                self.claim(OperatorStep(node, node.inputs, node.outputs[:1], [node], operator.without_indices()))

    def claim(self, step: Step) -> None:
        self.claims.update(dict.fromkeys(step.outputs, step))

    def producer(self, name: str) -> Step | Node | None:
        return self.claims.get(name) or self.graph.producers.get(name)

    def needed(self) -> list[Step | Node]:
        """The steps and nodes that the outputs need, in order."""
        return in_order(self.graph.outputs, self.producer, needs_of)

    def steps(self) -> list[Step]:
        return [item for item in self.needed() if isinstance(item, Step)]

    def plain_pools(self) -> Iterator[tuple[OperatorStep, PoolOperator]]:
        """The single pools that give no indices."""
        for step in self.steps():
            if isinstance(step, OperatorStep) and isinstance(step.operator, PoolOperator) and len(step.outputs) == 1:
                yield step, step.operator
