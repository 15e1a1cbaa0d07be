"""What a rule is given: compute nodes that share a grid and read only tensors that are already in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hidet.ir import expr
from hidet.ir.compute import TensorInput
from hidet.ir.type import DataType, TensorType

from .builder import pointer
from .expressions import Expr, State
from .integers import Int, flatten, product
from .views import ViewAxis, end_of


class Tensor(TensorInput):
    """Dense and row-major, unless it has a `view`. A workspace lasts for one call.

    An "argument" is an input that a CUDA launch carries by value.
    """

    def __init__(
        self,
        name: str,
        dtype: DataType,
        sizes: Sequence[Int],
        role: Literal["input", "argument", "output", "workspace"],
        view: Sequence[ViewAxis] = (),
        fill: Expr = 0,
    ) -> None:
        # hidet's `tensor_type` would spend milliseconds on simplifying a layout, which nothing here reads.
        super().__init__(name, TensorType(dtype, expr.convert(list(sizes))))
        self.dtype, self.sizes, self.role, self.view, self.fill = dtype, tuple(sizes), role, tuple(view), fill
        self.pointer = pointer(name, dtype, read_only=role in ("input", "argument"))
        self.length = end_of(view) if view else product(sizes)
        self.title = name  # for error messages only: it may hold a user's text, so it never enters the source

    def viewed(self, sizes: Sequence[Int], view: Sequence[ViewAxis] = ()) -> Tensor:
        """The same memory, with another shape."""
        other = Tensor(self.name, self.dtype, sizes, self.role, view, self.fill)
        other.pointer, other.title = self.pointer, self.title
        return other

    def at(self, indices: Sequence[Int]) -> Expr:
        return expr.TensorElement(self, tuple(map(expr.convert, indices)))

    def at_checked_offset(self, offset: Int) -> Expr:
        """A read that is proved to be in bounds. hidet's `protected` flag marks it as needing no check."""
        return expr.TensorElement(self.viewed([self.length]), (expr.convert(offset),), protected=True)


def workspace(dtype: DataType, sizes: Sequence[Int]) -> Tensor:
    return Tensor("workspace", dtype, sizes, "workspace")


@dataclass(frozen=True, eq=False)
class Store:
    tensor: Tensor
    offset: Expr
    value: Expr

    @staticmethod
    def at(tensor: Tensor, coords: Sequence[Int], value: Expr) -> Store:
        return Store(tensor, expr.convert(flatten(coords, tensor.sizes)), value)


def with_values(stores: Sequence[Store], values: State) -> tuple[Store, ...]:
    return tuple(replace(store, value=value) for store, value in zip(stores, values, strict=True))


@dataclass(frozen=True, eq=False)
class Stage:
    """One loop nest: every store happens once for each value of `coords` within `shape`."""

    coords: tuple[Expr, ...]
    shape: tuple[Int, ...]
    stores: tuple[Store, ...]

    @property
    def values(self) -> State:
        return tuple(store.value for store in self.stores)


@dataclass(frozen=True)
class StagedTask:
    """A task as stages that run in order. `sizes` are the integers that a call passes after its tensors."""

    tensors: tuple[Tensor, ...]
    sizes: tuple[Expr, ...]
    stages: tuple[Stage, ...]
    failure_flags: tuple[Expr, ...] = ()  # `FailureFlags` variables that stages store to; a call does not pass them


class Declined(Exception):
    """Raised by a rule, or by the analysis that it asks for, with the reason that it does not apply."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
