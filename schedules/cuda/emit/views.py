"""Vectorised loads from a view: a crop of a larger tensor, or a tensor with a border that is not stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr

from ...analysis.reduction import WindowReduction
from ...ir.builder import Builder, Condition, all_of, c_type, negated, within
from ...ir.expressions import Expr, call
from ...ir.integers import Int, product
from ...ir.stage import Tensor
from ...ir.views import ViewAxis
from .runs import TapLoader, element_of, load_run, pointer_into, run_length

_BORDER_LOADS = 48  # each takes a register until its batch has arrived


def row_shift(reduction: WindowReduction) -> Int:
    """The position of a row's first stored element."""
    return reduction.view[-1].begin if reduction.view else 0


def row_run(reduction: WindowReduction, *multiples: Int) -> int:
    """The longest vector load that is aligned, and never straddles the end of a stored row."""
    axis, (*outer, last) = reduction.axes[-1], reduction.view or [ViewAxis(reduction.sizes[-1], 1)]
    if not axis.is_static or (last.mode and axis.slides and axis.is_padded):
        return 1
    return run_length(last.size, *(place.pitch for place in outer), *multiples)


class ViewLoader:
    """Loads from the plane whose first stored element is at `start`. It computes each position's offset only once."""

    def __init__(self, builder: Builder, tensor: Tensor, start: Expr, fill: Expr) -> None:
        self._builder, self._tensor, self._start = builder, tensor, start
        self._view = tensor.view[1:] or _dense(tensor.sizes[1:])
        self._fill = tensor.fill if any(place.mode == "constant" for place in self._view) else fill
        self._offset = functools.cache(lambda place, at: builder.let("offset", place.index(at) * place.pitch))
        last = self._view[-1]
        self._is_stored = functools.cache(
            lambda at: builder.var("is_stored", dtypes.boolean, expr.convert(within(at - last.begin, last.size)))
        )
        self._in_border: dict[tuple[Int, int], list[tuple[Expr, Int, Condition]]] = {}

    def load(self, positions: Sequence[Int], length: int, is_real: Condition, defers: bool = False) -> Expr:
        """If it `defers`, a run that lies in the border is not right until `load_borders` is called."""
        builder, (*outer, last), column = self._builder, self._view, positions[-1]
        row = sum(map(self._offset, outer, positions))
        is_real = all_of(is_real, *map(ViewAxis.holds, self._view, positions))
        if last.mode in ("", "constant") or length == 1:
            return load_run(builder, self._start, row + self._offset(last, column), length, is_real, self._fill)
        inside = self._is_stored(column)
        run = load_run(builder, self._start, row + (column - last.begin), length, all_of(is_real, inside), self._fill)
        self._in_border.setdefault((column, length), []).append((run, row, is_real))
        if not defers:
            self.load_borders()
        return run

    def load_borders(self) -> None:
        """Few threads take these branches. They come after the other loads, which would otherwise wait at each one."""
        builder, last, dtype = self._builder, self._view[-1], self._tensor.dtype
        batches = [
            (column, length, loads[start : start + count])
            for (column, length), loads in self._in_border.items()
            for count in [_BORDER_LOADS // length]
            for start in range(0, len(loads), count)
        ]
        for column, length, runs in batches:
            with builder.when(negated(self._is_stored(column))):
                offsets = [builder.let("offset", last.index(column + lane)) for lane in range(length)]
                loaded = [
                    [load_run(builder, self._start, row + at, 1, real, self._fill) for at in offsets]
                    for _, row, real in runs
                ]
                for (run, _, _), lanes in zip(runs, loaded, strict=True):
                    builder.assign(
                        run, call(f"run_of<{c_type(dtype)}>", *(element_of(builder, x, dtype, 0) for x in lanes))
                    )
        self._in_border.clear()


def _dense(sizes: Sequence[Int]) -> tuple[ViewAxis, ...]:
    return tuple(ViewAxis(size, product(sizes[number + 1 :])) for number, size in enumerate(sizes))


def view_loaders(builder: Builder, reduction: WindowReduction, plane: Int, fills: Sequence[Expr]) -> list[ViewLoader]:
    """A loader for each of the reduction's sources."""
    found = []
    for number, source in enumerate(reduction.sources.values()):
        tensor = source.viewed([reduction.planes, *reduction.sizes], source.view)
        pitch = tensor.view[0].pitch if tensor.view else product(tensor.sizes[1:])
        start = pointer_into(builder, tensor.pointer, plane * pitch)
        found.append(ViewLoader(builder, tensor, start, fills[number] if fills else 0))
    return found


class ViewTapLoader(TapLoader):
    def __init__(
        self,
        builder: Builder,
        reduction: WindowReduction,
        plane: Int,
        origin: Sequence[Int],
        run: int,
        skew: int,
        is_real: Callable[[tuple[int, ...]], Condition],
        fills: Sequence[Expr],
    ) -> None:
        super().__init__(builder, [tensor.pointer for tensor in reduction.sources.values()], (), run, skew, is_real)
        self._runs = view_loaders(builder, reduction, plane, fills)
        self._position = functools.cache(lambda index, offset: origin[index] + offset)

    def _loaded(self, part: int, offsets: tuple[int, ...], length: int) -> Expr:
        positions = [self._position(index, offset) for index, offset in enumerate(offsets)]
        return self._runs[part].load(positions, length, self.is_real(offsets), defers=True)

    def load(self, reads: Sequence[tuple[int, ...]], in_pairs: bool) -> None:
        super().load(reads, in_pairs)
        for loader in self._runs:
            loader.load_borders()
