"""The task graph: the steps that we run, each of which claims the values that it can produce.

Passes only add claims. The model's own nodes stay, and run if something still needs their values.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.problems import branch_of, pool_problem, reducer_of
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import PoolSpec, Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import Shape
from graph_ops.graph.dataflow import Dataflow, Node, in_order
from graph_ops.graph.operators import Operator, PoolOperator

Flow = TypeVar("Flow", bound=Dataflow)


@dataclass
class Part:
    """One pool of a step. `values` maps each name that it produces to its term, where None is the pool's own result."""

    operator: Operator
    node: Node  # the one that messages name
    values: dict[str, Term | None]
    indices: str = ""


@dataclass(eq=False)
class Step:
    parts: list[Part]
    sources: list[str]
    covers: list[Node]
    element: Term | None = None  # the term that is pooled; None for the one source itself
    operands: list[str] = field(default_factory=list)
    concatenated: str = ""  # the one output, if the parts are joined along the channels
    drops_axes: bool = False  # a global pool with keepdims=0
    block: int = 0  # its tensors are stored as (N, C / block, H, W, block)
    # If its one part is several pools over the same window: each one, with the term that it pools.
    states: list[tuple[PoolOperator, Term]] = field(default_factory=list)

    @property
    def inputs(self) -> list[str]:
        return [*self.sources, *self.operands]

    @property
    def outputs(self) -> list[str]:
        if self.concatenated:
            return [self.concatenated]
        return [name for part in self.parts for name in (*part.values, part.indices) if name]

    @property
    def pool(self) -> PoolOperator | None:
        """The operator, if the step is a single pool."""
        operator = self.parts[0].operator
        return operator if len(self.parts) == 1 and not self.states and isinstance(operator, PoolOperator) else None

    @property
    def title(self) -> str:
        return self.parts[0].node.title

    def replacing_pool(self, operator: Operator, name: str) -> list[Part]:
        """The parts for a step that replaces this single pool with `operator`, and produces `name`."""
        return [Part(operator, self.parts[0].node, {name: None})]

    def pruned(self, needed: set[str]) -> Step:
        """This step, without the results that nothing reads."""
        if self.concatenated:
            return self
        parts = []
        for part in self.parts:
            operator, indices = part.operator, part.indices if part.indices in needed else ""
            operator = operator.without_indices() if isinstance(operator, PoolOperator) and not indices else operator
            values = {name: term for name, term in part.values.items() if name in needed}
            parts.append(Part(operator, part.node, values, indices))
        return replace(self, parts=[part for part in parts if part.values or part.indices])

    def problem(self, shape: Shape, dtypes: Sequence[str], more: Shape = ()) -> Problem:
        """`shape` is the first input's. `more` is the number of boxes, or the shape that unpooling is asked for."""
        if not isinstance(self.parts[0].operator, PoolOperator):
            return self.parts[0].operator.problem(shape, dtypes, more)
        if self.block:
            stored = shape[0] * shape[1] // self.block, *shape[2:], self.block
            inner = replace(self, block=0).problem(stored, dtypes)
            return replace(inner, input_shapes=(shape,), output_shapes=((*shape[:2], *inner.output_shapes[0][1:-1]),))
        branches, count = [], len(self.sources)
        for part in self.parts:
            assert isinstance(part.operator, PoolOperator)
            pools = self.states or [(part.operator, self.element or Term("source", dtypes[0]))]
            requests, elements = (
                [pool.request(shape, element.dtype) for pool, element in pools],
                [element for _, element in pools],
            )
            reducers = [reducer_of(request, element.dtype) for request, element in zip(requests, elements, strict=True)]
            geometry, reducer = Geometry.of(requests[0], shape), functools.reduce(TracedReducer.beside, reducers)
            branch = branch_of(
                requests[0],
                reducer,
                geometry,
                elements,
                geometry.axes(len(self.parts) == 1) if len(self.parts) > 1 else (),
            )
            results = [term or branch.results[0] for term in part.values.values()]
            branches.append(replace(branch, results=(*results, *branch.results[len(pools) :])))
        problem = pool_problem(
            geometry, branches, dtypes[:count], (fill,) if (fill := self.parts[0].operator.fill) else (), dtypes[count:]
        )
        pooled = geometry.output_shape[: 2 if self.drops_axes else None]
        problem = replace(problem, input_shapes=(shape,) * count + (pooled,) * len(self.operands))
        if not self.concatenated:
            return replace(problem, output_shapes=(pooled,) * len(problem.output_shapes))
        assert isinstance(problem.spec, PoolSpec)
        return replace(
            problem,
            spec=replace(problem.spec, concatenated=True),
            counts=(*problem.counts, shape[1]),
            output_shapes=((pooled[0], pooled[1] * len(branches), *pooled[2:]),),
            output_dtypes=problem.output_dtypes[:1],
        )


class TaskGraph(Generic[Flow]):
    def __init__(self, graph: Flow, left: Mapping[Node, str]) -> None:
        self.graph = graph
        self.claims: dict[str, Step] = {}
        self.unclaimed = dict(left)  # pooling nodes that we do not take, with the reasons
        for node, operator in (item for item in graph.operators.items() if item[0] not in left):
            self.claim(
                Step([Part(operator, node, {node.outputs[0]: None}, "".join(node.outputs[1:]))], node.inputs, [node])
            )

    def claim(self, step: Step) -> None:
        self.claims.update(dict.fromkeys(step.outputs, step))

    def producer(self, name: str) -> Step | Node | None:
        return self.claims.get(name) or self.graph.producers.get(name)

    def needed(self, wanted: Sequence[str] | None = None) -> list[Step | Node]:
        return in_order(self.graph.outputs if wanted is None else wanted, self.producer)

    def schedule(self) -> list[Step | Node]:
        """The steps and nodes that the outputs need, in order, without results that nothing reads."""
        items = self.needed()
        read = {*self.graph.outputs, *(name for item in items for name in item.inputs)}
        return [
            item.pruned({name for name in read if self.claims.get(name) is item}) if isinstance(item, Step) else item
            for item in items
        ]

    def steps(self) -> list[Step]:
        return [item for item in self.needed() if isinstance(item, Step)]

    def plain_pools(self) -> list[tuple[Step, PoolOperator, str]]:
        """Single pools whose indices nothing reads, each with its result's name."""
        found = []
        for step in self.steps():
            indices = step.parts[0].indices
            if step.pool and not (indices and (self.graph.readers[indices] or indices in self.graph.outputs)):
                found.append((step, step.pool.without_indices(), step.outputs[0]))
        return found
