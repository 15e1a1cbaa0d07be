"""Nodes and the values between them, as a frontend hands them over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from graph_ops.errors import ArgumentError
from graph_ops.graph.operators import Operator


@dataclass(frozen=True)
class TensorInfo:
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None  # a name for a symbolic size

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def sizes(self, batch: int | None = None) -> tuple[int, ...] | None:
        """The shape if it is fully known, with `batch` in place of a symbolic first axis."""
        if self.shape is None:
            return None
        sizes = [batch if axis == 0 and not isinstance(size, int) else size for axis, size in enumerate(self.shape)]
        known = tuple(size for size in sizes if isinstance(size, int))
        return known if len(known) == len(sizes) else None


@dataclass(eq=False)
class Node:
    op: str  # only its frontend knows what this means
    title: str  # for messages
    inputs: list[str]
    outputs: list[str]
    origin: Any = None  # the frontend's own record of it


class HasInputs(Protocol):
    @property
    def inputs(self) -> list[str]: ...


Producer = TypeVar("Producer", bound=HasInputs)


def in_order(
    wanted: Iterable[str],
    producer_of: Callable[[str], Producer | None],
    reads_of: Callable[[Producer], Sequence[str]] = lambda producer: producer.inputs,
) -> list[Producer]:
    """The producers that `wanted` depends on, in topological order. It does not recurse, since models can be deep."""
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
            stack += [(name, True), *((read, False) for read in reversed(reads_of(producer)))]
        done[producer] = expanded
    return ordered


class Dataflow:
    """The nodes that the outputs need, in running order. A frontend fills in `constants`, `operators` and `infos`."""

    def __init__(self, nodes: Sequence[Node], outputs: list[str], given: set[str]) -> None:
        self.outputs, self.producers = outputs, dict[str, Node]()
        for node in nodes:
            for name in node.outputs:
                if name in self.producers or name in given:
                    raise ArgumentError(f"the value {name!r} is defined twice")
                self.producers[name] = node
        self.nodes = in_order(outputs, self.producers.get)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
        for name in (*self.readers, *outputs):
            if not isinstance(name, str) or not (name in self.producers or name in given):
                raise ArgumentError(f"the value {name!r} is used, but nothing defines it")
        self.constants: set[str] = set()
        self.operators: dict[Node, Operator] = {}
        self.infos: dict[str, TensorInfo] = {}

    def info(self, name: str) -> TensorInfo:
        return self.infos.get(name, TensorInfo())

    def produced_by(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node is not None and node.op in ops else None
