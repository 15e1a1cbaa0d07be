"""Evaluates one box's image and taps. Whatever the definition says, a position is kept inside the image."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hidet.ir import dtypes, expr

from ..analysis.resampling import Resampling, TapList
from ..ir.builder import Builder
from ..ir.expressions import Expr, dependencies, walk
from ..ir.integers import Int, ceil_div, least, most
from .general import ScalarLowering


class BoxTaps:
    def __init__(self, builder: Builder, resampling: Resampling, box: Int) -> None:
        self._builder, self._resampling = builder, resampling
        self._lowering = ScalarLowering(builder, resampling.ranges, {resampling.box: box}, {})
        for axis in resampling.axes:
            self._hoist(self._lowering, axis, [axis.bin, axis.tap])

    @staticmethod
    def _hoist(lowering: ScalarLowering, axis: TapList, inner: list[Expr]) -> None:
        """Evaluates what does not depend on the `inner` variables, ahead of their loops."""
        roots = [expr.convert(axis.count), axis.position, axis.weight]
        made_from = dependencies(roots, inner)
        for node in walk(roots, lambda node: bool(made_from[node])):
            if not made_from[node]:
                lowering(node)

    def _within(self, lowering: ScalarLowering, indices: Mapping[Expr, Int]) -> ScalarLowering:
        return lowering.nested(lowering.ranges, indices)

    def image(self) -> Int:
        (number,) = self._lowering.integers(self._resampling.image_number)
        return self._builder.let("image", most(least(number, self._resampling.image.sizes[0] - 1), 0))

    def count(self, axis: TapList, number: Int) -> Int:
        if isinstance(axis.count, int):
            return axis.count
        return self._builder.let(
            "count", most(self._within(self._lowering, {axis.bin: number}).integers(axis.count)[0], 0)
        )

    @contextmanager
    def each_tap(
        self, axis: TapList, number: Int, unrolls: bool = True, first: Int = 0, step: int = 1
    ) -> Iterator[tuple[Expr, Expr]]:
        """Loops over a bin's taps from the `first`, with each one's position and weight."""
        count, lowering = self.count(axis, number), self._within(self._lowering, {axis.bin: number})
        self._hoist(lowering, axis, [axis.tap])
        count = count // step if isinstance(count, int) and count % step == 0 else ceil_div(count - first, step)
        with self._builder.loop("tap", count, unroll=4 if unrolls and isinstance(count, int) else 1) as turn:
            tap = first + turn * step
            types = [dtypes.int64, self._resampling.dtype]
            position, weight = self._within(lowering, {axis.tap: tap}).results([axis.position, axis.weight], types)
            yield self._builder.var("position", dtypes.int64, most(least(position, axis.size - 1), 0)), weight
