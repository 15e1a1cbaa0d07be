"""What fusion asks a frontend about its nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol

from graph_ops.definitions.terms import Term
from graph_ops.graph.dataflow import Node


class NodeSemantics(Protocol):
    def is_fusible(self, node: Node) -> bool:
        """Whether the node is elementwise, with no broadcasting but of single numbers."""

    def term(self, node: Node, term_of: Callable[[str], Term]) -> Term:
        """A fusible node's result, from those of its inputs."""

    def shape(self, name: str) -> Hashable:
        """A key that is equal for values that are sure to have the same shape."""

    def size_labels(self, name: str, rank: int) -> tuple[Hashable, ...]:
        """The same for each axis of a value of this rank. A size that is known is its own label."""

    def is_decoding(self, node: Node) -> bool:
        """Whether the node only dequantises, and so is cheap to repeat. It then has a `term`."""

    def uniform(self, name: str) -> Term | None:
        """A constant term, if every element of the value is one number."""

    def concatenation_axis(self, node: Node) -> int | None:
        """The axis along which the node joins its inputs, if that is what it does."""
