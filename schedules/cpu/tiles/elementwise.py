"""Elementwise work as a pass. It computes each vector as that is pulled or pushed, and stores nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.expressions import uses
from ...ir.integers import Int
from ...ir.monoid import Monoid
from ...window import Axis, Sliding
from ..vectors.lanes import Row
from ..vectors.row_formulas import Formulas, RowFormulas
from .tile import Pass, PushedRows, Rows, Tile


class ElementwisePass(Pass):
    def __init__(self, formulas: Formulas, sizes: Sequence[Int], monoid: Monoid, loads: int = 0) -> None:
        """`loads` is what the arithmetic costs. The `monoid` is a neighbouring pass's, and only sets the lanes."""
        axes: list[Axis] = [Sliding(size, size) for size in sizes]
        super().__init__(axes, monoid)
        self._formulas, self._loads = formulas, loads

    def run(self, tile: Tile, source: Rows | PushedRows) -> Rows | PushedRows:
        formulas = RowFormulas(tile.lanes, self._formulas, tile.outputs[-1], tile.new_columns)
        if isinstance(source, PushedRows):
            return replace(source, push=lambda sink: source.push(lambda at: formulas.writer(at, sink(at))))

        def row(coords: Sequence[Int]) -> Row:
            return formulas.reader(coords, source.row(coords))

        repeats = source.repeats_border and not uses(self._formulas.values, [self._formulas.column])
        return Rows(row, source.loads + self._loads, source.overruns, view=source.view, repeats_border=repeats)
