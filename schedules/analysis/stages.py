"""Cuts a task into stages. A grid is inlined where `materialising` allows, and kept in a workspace otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hidet.ir import expr
from hidet.ir.compute import GridCompute

from ..ir.builder import FailureFlags, is_half
from ..ir.expressions import Expr, Interner, index_var, reads, rewrite, substitute, uses, walk, without_casts
from ..ir.integers import Int, flatten, is_exactly
from ..ir.stage import Stage, StagedTask, Store, Tensor, with_values, workspace
from ..ir.views import offset_in
from ..nodes import Bordered, components, folds, is_fold, with_states
from .materialising import Materialising, is_pointwise, sizes_of
from .polynomial import Polynomial
from .ranges import Ranges

_MOST_INLINED_NODES = 400  # a chain of stencils would otherwise grow exponentially


@dataclass(frozen=True)
class Definition:
    """A task's compute nodes. `sizes` orders its symbols, as a call passes them."""

    inputs: Sequence[Expr]
    outputs: Sequence[Expr]
    sizes: Sequence[Expr]
    failures: Sequence[str] = ()  # for CUDA: the last outputs are not stored, and a nonzero element raises its error


@dataclass(frozen=True)
class _Piece:
    """A rectangular part of a grid, with its corner at `starts`, and the grid's value in that part."""

    starts: tuple[int, ...]
    shape: tuple[Int, ...]
    value: Expr


def _input(node: Expr) -> Tensor:
    if isinstance(node, Tensor):
        return node
    return _titled_as(node, Tensor(node.name, node.type.dtype, sizes_of(node.shape), "input"))


def _titled_as(node: Expr, tensor: Tensor) -> Tensor:
    tensor.title = getattr(node, "title", tensor.title)
    return tensor


def ranges_of(stage: Stage) -> Ranges:
    return Ranges().counting(stage.coords, stage.shape)


class _Cutting:
    def __init__(self, definition: Definition, outputs: Sequence[Tensor], is_vectorised: bool) -> None:
        self._outputs = dict(zip(definition.outputs, outputs, strict=True))
        self._choice = Materialising(definition.outputs, is_vectorised)
        self.stored = {node: _input(node) for node in definition.inputs}
        self.inputs = list(self.stored.values())
        self.stages: list[Stage] = []
        self._values: dict[tuple[Expr, Expr, bool], Expr] = {}
        self._views: dict[tuple[Bordered, Tensor], Tensor] = {}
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
            value = self._inlined(piece.value, grid, grid.axes, piece.shape)
            if isinstance(value, expr.Cast) and is_half(value.target_type):
                value = value.expr  # storing it rounds anyway
            place = [coord + start for coord, start in zip(grid.axes, piece.starts, strict=True)]
            if not any(isinstance(size, int) and size <= 0 for size in piece.shape):
                self.stages += _with_folds_hoisted(Stage(grid.axes, piece.shape, (Store.at(tensor, place, value),)))
        self.stored.setdefault(grid, _titled_as(grid, tensor))

    def _value_of(self, grid: Expr, root: Expr, once: bool) -> Expr | None:
        """The expression to inline for a read of the grid in the stage of `root`, or None.

        A reduction is inlined only if each element of the grid is read `once`.
        """
        if not self._choice.is_inlined(grid, root, once):
            return None
        if (grid, root, once) not in self._values:
            self._values[grid, root, once] = self._inlined(grid.value, root, grid.axes, sizes_of(grid._shape), once)
        value = self._values[grid, root, once]
        return value if len(walk([value])) <= _MOST_INLINED_NODES else None

    def _tensor(self, node: Expr) -> Tensor:
        if node not in self.stored:
            self.store(node, self._outputs.get(node, workspace(node.value.target_type, sizes_of(node._shape))))
        return self.stored[node]

    def _bordered(self, bordered: Bordered, root: Expr, indices: Sequence[Expr]) -> Expr:
        """A border that repeats elements passes through elementwise work, to the tensors that this reads."""
        grid = bordered.inner

        def read(tensor: Tensor) -> Expr:
            if (bordered, tensor) not in self._views:  # one object, so that equal reductions are found to be equal
                self._views[bordered, tensor] = tensor.viewed(bordered.sizes, bordered.view)
                self._views[bordered, tensor].fill = bordered.fill
            return self._views[bordered, tensor].at(indices)

        repeats = isinstance(grid, GridCompute) and all(axis.mode != "constant" for axis in bordered.view)
        if repeats and (value := self._value_of(grid, root, False)) is not None:
            ranges = Ranges().counting(grid.axes, sizes_of(grid._shape))
            moving = [each for each in reads([value]) if uses([each], grid.axes)]
            place = [*map(ranges.polynomial, (*grid.axes, *grid._shape))]
            is_aligned = all([*map(ranges.polynomial, (*each.indices, *each.base.sizes))] == place for each in moving)
            if is_aligned and not uses(substitute([value], dict.fromkeys(moving, 0)), grid.axes):
                return substitute([value], {each: read(each.base) for each in moving})[0]
        return read(self._tensor(grid))

    def _inlined(
        self, value: Expr, root: Expr, coords: Sequence[Expr], shape: Sequence[Int], computed_once: bool = True
    ) -> Expr:
        ranges = Ranges().counting(coords, shape)
        in_folds = set(walk(folds([value])))

        def change(node: Expr, rewritten: Callable[[Expr], Expr]) -> Expr | None:
            if not isinstance(node, expr.TensorElement):
                return None
            grid, indices = node.base, [rewritten(index) for index in node.indices]
            if isinstance(grid, Bordered):
                return self._bordered(grid, root, indices)
            if isinstance(grid, GridCompute) and not node.protected:
                once = computed_once and node not in in_folds and is_pointwise(ranges, indices, sizes_of(grid._shape))
                if (inlined := self._value_of(grid, root, once)) is not None:
                    return substitute([inlined], dict(zip(grid.axes, indices, strict=True)))[0]
            tensor = self._tensor(grid)
            if node.protected:  # the definition promises that it is in bounds, and not in a border
                view = [replace(axis, mode="") for axis in tensor.view]
                return tensor.at_checked_offset(offset_in(view, indices) if view else flatten(indices, tensor.sizes))
            return tensor.at(indices)

        return rewrite([value], change)[0]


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


def stages_of(definition: Definition, is_vectorised: bool = False) -> StagedTask:
    outputs = [
        _titled_as(node, Tensor(node.name, node.value.target_type, sizes_of(node._shape), "output"))
        for node in definition.outputs
    ]
    count = len(outputs) - len(definition.failures)
    for tensor, message in zip(outputs[count:], definition.failures, strict=True):
        tensor.pointer = expr.Var("failures", FailureFlags(message))
    cutting = _Cutting(definition, outputs, is_vectorised)
    for node, tensor in zip(definition.outputs, outputs, strict=True):
        if cutting.stored.get(node) is not tensor:
            cutting.store(node, tensor)
    stages, flags = tuple(_grouped(cutting.stages)), tuple(tensor.pointer for tensor in outputs[count:])
    return StagedTask((*cutting.inputs, *outputs[:count]), tuple(definition.sizes), stages, flags)
