"""Cuts a task into stages. A grid is inlined where that repeats no reduction, and kept in a workspace otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hidet.ir import expr
from hidet.ir.compute import GridCompute

from ..ir.builder import FailureFlags, is_half
from ..ir.expressions import Expr, Interner, index_var, reads, rewrite, substitute, uses, walk, without_casts
from ..ir.integers import Int, is_exactly
from ..ir.stage import Stage, StagedTask, Store, Tensor, with_values, workspace
from ..nodes import KeptGrid, as_int, components, folds, is_fold, with_states
from .polynomial import Polynomial
from .ranges import Ranges

_MOST_INLINED_NODES = 400  # a chain of stencils would otherwise grow exponentially


@dataclass(frozen=True)
class Definition:
    """A task's compute nodes. `sizes` orders its symbols, as a call passes them."""

    inputs: Sequence[Expr]
    outputs: Sequence[Expr]
    sizes: Sequence[Expr]
    failure: str = ""  # for CUDA: the last output is not stored, and any nonzero element of it raises this error


@dataclass(frozen=True)
class _Piece:
    """A rectangular part of a grid, with its corner at `starts`, and the grid's value in that part."""

    starts: tuple[int, ...]
    shape: tuple[Int, ...]
    value: Expr


def _sizes(shape: Sequence[Expr]) -> tuple[Int, ...]:
    return tuple(map(as_int, Ranges().normalised(shape)))


def _input(node: Expr) -> Tensor:
    if isinstance(node, Tensor):
        return node
    return _titled_as(node, Tensor(node.name, node.type.dtype, _sizes(node.shape), "input"))


def _titled_as(node: Expr, tensor: Tensor) -> Tensor:
    tensor.title = getattr(node, "title", tensor.title)
    return tensor


def ranges_of(stage: Stage) -> Ranges:
    return Ranges().counting(stage.coords, stage.shape)


class _Cutting:
    def __init__(self, definition: Definition) -> None:
        self.stored = {node: _input(node) for node in definition.inputs}
        self.inputs = list(self.stored.values())
        self.stages: list[Stage] = []
        self._values: dict[tuple[Expr, bool], Expr] = {}
        self._reduces: dict[Expr, bool] = {}

    def reduces(self, node: Expr) -> bool:
        """Whether computing it takes a reduction, here or in a grid that it reads."""
        if node not in self._reduces:
            grids = [read.base for read in reads([node]) if isinstance(read.base, GridCompute)]
            self._reduces[node] = bool(folds([node])) or any(self.reduces(grid.value) for grid in grids)
        return self._reduces[node]

    def _pieces(self, coords: Sequence[Expr], piece: _Piece) -> Iterator[_Piece]:
        """A concatenation of reductions is cut where its value changes from one to the next."""
        choice = without_casts(piece.value)
        ranges = Ranges().counting(coords, piece.shape)
        is_cut = isinstance(choice, expr.IfThenElse) and isinstance(choice.cond, expr.LessThan) and self.reduces(choice)
        gap = ranges.gap(choice.cond) if is_cut else None
        for number, (coord, extent) in enumerate(zip(coords, piece.shape, strict=True)):
            length = None if gap is None else (gap + ranges.size(coord)).number
            if length is not None and isinstance(extent, int) and 0 < length < extent:
                for start, stop, branch in ((0, length, choice.then_expr), (length, extent, choice.else_expr)):
                    (value,) = substitute(substitute([piece.value], {choice: branch}), {coord: coord + start})
                    starts = tuple(at + start * (n == number) for n, at in enumerate(piece.starts))
                    shape = (*piece.shape[:number], stop - start, *piece.shape[number + 1 :])
                    yield from self._pieces(coords, _Piece(starts, shape, value))
                return
        yield piece

    def store(self, grid: Expr, tensor: Tensor) -> None:
        for piece in self._pieces(grid.axes, _Piece((0,) * len(grid.axes), tensor.sizes, grid.value)):
            value = self._inlined(piece.value, grid.axes, piece.shape)
            if isinstance(value, expr.Cast) and is_half(value.target_type):
                value = value.expr  # storing it rounds anyway
            place = [coord + start for coord, start in zip(grid.axes, piece.starts, strict=True)]
            if not any(isinstance(size, int) and size <= 0 for size in piece.shape):
                self.stages += _with_folds_hoisted(Stage(grid.axes, piece.shape, (Store.at(tensor, place, value),)))
        self.stored.setdefault(grid, _titled_as(grid, tensor))

    def _value_of(self, grid: Expr, once: bool) -> Expr | None:
        """The expression to inline for a read of the grid, or None.

        A reduction is inlined only if each element of the grid is read `once`.
        """
        if isinstance(grid, KeptGrid) or (not once and folds([grid.value])):
            return None
        if (grid, once) not in self._values:
            self._values[grid, once] = self._inlined(grid.value, grid.axes, _sizes(grid._shape), once)
        return self._values[grid, once]

    def _inlined(self, value: Expr, coords: Sequence[Expr], shape: Sequence[Int], computed_once: bool = True) -> Expr:
        ranges = Ranges().counting(coords, shape)
        in_folds = set(walk(folds([value])))

        def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
            if not isinstance(node, expr.TensorElement):
                return None
            grid, indices = node.base, [rewritten(index) for index in node.indices]
            if isinstance(grid, GridCompute):
                sizes = _sizes(grid._shape)
                once = computed_once and node not in in_folds and _is_pointwise(ranges, indices, sizes)
                inlined = self._value_of(grid, once)
                if inlined is not None and len(walk([inlined])) <= _MOST_INLINED_NODES:
                    return substitute([inlined], dict(zip(grid.axes, indices, strict=True)))[0]
                if grid not in self.stored:
                    self.store(grid, workspace(grid.value.target_type, sizes))
            return self.stored[grid].at(indices)

        return rewrite([value], change)[0]


def _is_pointwise(ranges: Ranges, indices: Sequence[Expr], sizes: Sequence[Int]) -> bool:
    """Whether each element is read by one output: its indices are the coordinates, in any order."""
    found = [ranges.polynomial(index) for index, size in zip(indices, sizes, strict=True) if not is_exactly(size, 1)]
    limits = [ranges.size(size) - 1 for size in sizes if not is_exactly(size, 1)]
    coords = {ranges.size(coord): last for coord, (_, last) in ranges.intervals.items() if last != 0}
    return len(found) == len(coords) and dict(zip(found, limits, strict=True)) == coords


def hoisted(stage: Stage, fold: Expr) -> tuple[Stage, Stage]:
    """Splits the stage in two: one that stores the reduction's results in workspaces, and one that reads them."""
    coords, shape = (
        tuple(values[n] for n, coord in enumerate(stage.coords) if uses([fold], [coord]))
        for values in (stage.coords, stage.shape)
    )
    kept = [workspace(dtype, shape) for dtype in fold.reduce_operation.types]
    stores = tuple(Store.at(tensor, coords, part) for tensor, part in zip(kept, components(fold), strict=True))
    values = with_states(stage.values, {fold: tuple(tensor.at(coords) for tensor in kept)})
    return Stage(coords, shape, stores), replace(stage, stores=with_values(stage.stores, values))


def _with_folds_hoisted(stage: Stage) -> list[Stage]:
    """Hoists each loop-invariant reduction, such as the mean inside a variance, into a stage of its own."""
    # It stops at guards, which may protect reads.
    reached = walk(stage.values, lambda node: not isinstance(node, expr.IfThenElse))
    outer, varying = (
        folds(stage.values),
        [c for c, n in zip(stage.coords, stage.shape, strict=True) if not is_exactly(n, 1)],
    )
    for fold in filter(is_fold, reached):
        inside = walk([fold])
        bound = {*stage.coords, *(tap for node in inside if is_fold(node) for tap in node.axes)}
        closed = bound.issuperset(node for node in inside if type(node) is expr.Var)
        if closed and (fold not in set(outer) or not set(varying).issubset(inside)):
            first, rest = hoisted(stage, fold)
            return [first, *_with_folds_hoisted(rest)]
    return [stage]


def _grouped(stages: Sequence[Stage]) -> list[Stage]:
    """Merges stages that have the same shape and dependency depth, so that they share their reductions and reads."""
    groups: dict[tuple[int, tuple[Polynomial, ...]], Stage] = {}
    ready: dict[Expr, int] = {}
    for stage in stages:
        level = max((ready.get(read.base.pointer, 0) for read in reads(stage.values)), default=0)
        for store in stage.stores:
            ready[store.tensor.pointer] = max(ready.get(store.tensor.pointer, 0), level + 1)
        key = level, tuple(map(Ranges().size, stage.shape))
        group = groups.setdefault(key, Stage(tuple(index_var("at") for _ in stage.shape), stage.shape, ()))
        places = zip(stage.coords, group.coords, stage.shape, strict=True)
        moved = {old: 0 if is_exactly(size, 1) else new for old, new, size in places}
        stores = (Store(store.tensor, *substitute([store.offset, store.value], moved)) for store in stage.stores)
        groups[key] = replace(group, stores=(*group.stores, *stores))
    ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    return [replace(stage, stores=with_values(stage.stores, Interner()(stage.values))) for stage in ordered]


def stages_of(definition: Definition) -> StagedTask:
    cutting = _Cutting(definition)
    outputs = [Tensor(node.name, node.value.target_type, _sizes(node._shape), "output") for node in definition.outputs]
    flags = None
    if definition.failure:
        flags = outputs[-1].pointer = expr.Var("failures", FailureFlags(definition.failure))
    for node, tensor in zip(definition.outputs, outputs, strict=True):
        cutting.store(node, tensor)
    tensors = *cutting.inputs, *(tensor for tensor in outputs if tensor.pointer is not flags)
    return StagedTask(tensors, tuple(definition.sizes), tuple(_grouped(cutting.stages)), flags)
