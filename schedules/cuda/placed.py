"""Reading a crop, or a tensor with a border, in aligned runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..access import load
from ..analysis.reduction import Reduction
from ..expressions import Expr, call
from ..integers import Int, product
from ..ir import Builder, Condition, all_of, c_type, negated, within
from ..stage import Tensor
from ..views import Placement
from ..window import Sliding
from .runs import Taps, load_run, pointer_into, run_length


def row_shift(reduction: Reduction) -> Int:
    """The position of a row's first stored element."""
    return reduction.view[-1].begin if reduction.view else 0


def row_run(reduction: Reduction, *multiples: Int) -> int:
    """The longest aligned run that lies wholly inside or outside each stored row."""
    axis, (*outer, last) = reduction.axes[-1], reduction.view or [Placement(reduction.sizes[-1], 1)]
    if not axis.is_static or (last.mode and isinstance(axis, Sliding) and axis.is_padded):
        return 1
    return run_length(last.size, *(place.pitch for place in outer), *multiples)


class PlacedRuns:
    """From `start`, the first stored element of a plane. Work is shared between positions that are one object."""

    def __init__(self, builder: Builder, tensor: Tensor, start: Expr, fill: Expr) -> None:
        self._builder, self._tensor, self._start = builder, tensor, start
        self._view = tensor.view[1:] or _dense(tensor.sizes[1:])
        self._fill = tensor.fill if any(place.mode == "constant" for place in self._view) else fill
        self._offset = functools.cache(lambda place, at: builder.let("offset", place.index(at) * place.pitch))

    def load(self, positions: Sequence[Int], length: int, is_real: Condition) -> Expr:
        builder, (*outer, last), column = self._builder, self._view, positions[-1]
        row = sum(map(self._offset, outer, positions))
        is_real = all_of(is_real, *map(Placement.holds, self._view, positions))
        if last.mode in ("", "constant") or length == 1:
            return load_run(builder, self._start, row + self._offset(last, column), length, is_real, self._fill)
        inside = within(column - last.begin, last.size)
        run = load_run(builder, self._start, row + (column - last.begin), length, all_of(is_real, inside), self._fill)
        with builder.when(all_of(is_real, negated(inside))):
            values = [load(builder, self._start, row + last.index(column + lane)) for lane in range(length)]
            builder.assign(run, call(f"run_of<{c_type(self._tensor.dtype)}>", *values))
        return run


def _dense(sizes: Sequence[Int]) -> tuple[Placement, ...]:
    return tuple(Placement(size, product(sizes[number + 1 :])) for number, size in enumerate(sizes))


def placed_runs(builder: Builder, reduction: Reduction, plane: Int, fills: Sequence[Expr]) -> list[PlacedRuns]:
    """For each source."""
    found = []
    for number, source in enumerate(reduction.sources.values()):
        tensor = source.viewed([reduction.planes, *reduction.sizes], source.view)
        pitch = tensor.view[0].pitch if tensor.view else product(tensor.sizes[1:])
        start = pointer_into(builder, tensor.pointer, plane * pitch)
        found.append(PlacedRuns(builder, tensor, start, fills[number] if fills else 0))
    return found


class PlacedTaps(Taps):
    def __init__(
        self,
        builder: Builder,
        reduction: Reduction,
        plane: Int,
        origin: Sequence[Int],
        run: int,
        skew: int,
        is_real: Callable[[tuple[int, ...]], Condition],
        fills: Sequence[Expr],
    ) -> None:
        super().__init__(builder, [tensor.pointer for tensor in reduction.sources.values()], (), run, skew, is_real)
        self._runs = placed_runs(builder, reduction, plane, fills)
        self._position = functools.cache(lambda index, offset: origin[index] + offset)

    def _loaded(self, part: int, offsets: tuple[int, ...], length: int) -> Expr:
        positions = [self._position(index, offset) for index, offset in enumerate(offsets)]
        return self._runs[part].load(positions, length, self.is_real(offsets))
