"""What a user's task takes and gives, and how its symbols follow from its inputs' shapes."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from graph_ops._schedules.size_formulas import Formula, evaluate, sizes_in
from graph_ops.definitions.windows import MAX_ELEMENTS, check_size
from graph_ops.errors import ArgumentError, ArgumentTypeError

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Signature:
    task: str  # its name
    names: list[str]  # of the inputs
    symbols: list[str]
    dtypes: list[str]  # the inputs', then the outputs'
    inputs: list[list[Formula]]
    outputs: list[list[Formula]]
    intermediates: list[list[Formula]]
    assertions: list[tuple[Formula, str]]

    def __post_init__(self) -> None:
        solved = {symbol for symbol, _, _ in self._solving_order()}
        for name in (name for number, name in enumerate(self.symbols) if number not in solved):
            raise ArgumentError(f"the symbol {name!r} cannot be read from the shape of any input")

    def _solving_order(self) -> list[tuple[int, int, int]]:
        """The order in which to solve the symbols, each from an input's axis whose size has no other unknown.

        An axis whose size is just the symbol is preferred.
        """
        sizes = [(size, number, axis) for number, shape in enumerate(self.inputs) for axis, size in enumerate(shape)]
        sizes.sort(key=lambda found: isinstance(found[0], int) or found[0][0] != "size")
        order: dict[int, tuple[int, int, int]] = {}
        for _ in self.symbols:
            for size, number, axis in sizes:
                if len(unknown := sizes_in(size) - set(order)) == 1:
                    order[min(unknown)] = min(unknown), number, axis
        return list(order.values())

    def _solved(self, shapes: Shapes) -> list[int]:
        values = [0] * len(self.symbols)
        for symbol, number, axis in self._solving_order():
            if self.inputs[number][axis] == ["size", symbol]:  # a search would fix the value of PyTorch's symbols
                values[symbol] = shapes[number][axis]
                continue

            def size_at(value: int, symbol: int = symbol, size: Formula = self.inputs[number][axis]) -> int:
                return evaluate(size, [*values[:symbol], value, *values[symbol + 1 :]])

            values[symbol] = bisect.bisect_left(range(MAX_ELEMENTS), shapes[number][axis], key=size_at)
        return values

    def bind(self, shapes: Shapes, dtypes: Sequence[str]) -> tuple[list[int], Shapes, bool]:
        """The symbols' values, the outputs' shapes, and whether any tensor is empty."""
        for name, shape, dtype, wanted, wanted_dtype in zip(
            self.names, shapes, dtypes, self.inputs, self.dtypes, strict=False
        ):
            if dtype != wanted_dtype:
                raise ArgumentTypeError(f"input {name!r} has type {dtype}, but the task takes {wanted_dtype}")
            if len(shape) != len(wanted):
                raise ArgumentError(f"input {name!r} has shape {shape}, but the task takes {len(wanted)} axes")
        values = self._solved(shapes)
        given = "".join(f", with {name} = {value}" for name, value in zip(self.symbols, values, strict=True))
        inputs, outputs, others = (
            [tuple(evaluate(size, values) for size in shape) for shape in group]
            for group in (self.inputs, self.outputs, self.intermediates)
        )
        for name, shape, expected in zip(self.names, shapes, inputs, strict=True):
            if shape != expected:
                raise ArgumentError(f"input {name!r} has shape {shape}, but the task takes {expected}{given}")
        for test, text in self.assertions:
            if not evaluate(test, values):
                raise ArgumentError(f"the task asserts {text!r}, which fails{given}")
        for shape in (*outputs, *others):
            if min(shape, default=0) < 0:
                raise ArgumentError(f"a result of the task would have shape {shape}{given}")
            check_size("a result of the task", shape)
        return values, outputs, any(0 in shape for shape in (*inputs, *outputs, *others))
