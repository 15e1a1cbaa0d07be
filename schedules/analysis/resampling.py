"""Recognises boxes that are resampled into bins, by a list of weighted taps along each axis; and the transpose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hidet.ir import expr
from hidet.ir.type import DataType

from ..ir.expressions import Expr, called, reads, substitute, uses, walk, without_casts
from ..ir.integers import Int, flatten
from ..ir.monoid import Monoid
from ..ir.stage import Stage, Tensor, require
from ..nodes import as_int
from .ranges import Ranges
from .stages import ranges_of


@dataclass(frozen=True, eq=False)
class TapList:
    """`count` is in terms of the box and the bin, and the position and the weight also of the tap."""

    bins: int
    size: Int  # of the image
    bin: Expr
    tap: Expr
    count: Expr
    position: Expr
    weight: Expr


@dataclass(frozen=True, eq=False)
class Resampling:
    """The image is `(batch, channels, height, width)`, and the pooled boxes `(boxes, channels, bins, bins)`."""

    image: Tensor
    pooled: Tensor
    is_transposed: bool  # each bin's value is then added to the image at its taps
    monoid: Monoid
    box: Expr
    image_number: Expr  # in terms of the box
    axes: tuple[TapList, ...]
    loaded: Expr  # a variable for an element of the input
    element: Expr  # what is weighed, in terms of that

    @property
    def dtype(self) -> DataType:
        return self.monoid.types[0]

    @property
    def ranges(self) -> Ranges:
        return Ranges().counting(
            [self.box, *(a.bin for a in self.axes)], [self.pooled.sizes[0], *(a.bins for a in self.axes)]
        )


def _conjuncts(condition: Expr) -> list[Expr]:
    return [*_conjuncts(condition.a), condition.b] if isinstance(condition, expr.LogicalAnd) else [condition]


def resampling_of(stage: Stage) -> Resampling:
    store, total = stage.stores[0], without_casts(stage.stores[0].value)
    is_weighed = len(stage.stores) == 1 and called(total) == "component" and "weighed" in map(called, walk([total]))
    require(is_weighed and len(stage.coords) == 4, "it does not weigh the taps of boxes")
    fold, (first, channel, *last) = total.args[0], stage.coords
    (state, *others), extents = fold.value.args, dict(zip(fold.axes, fold.shape, strict=True))
    is_transposed = isinstance(state, expr.IfThenElse)
    across = state.then_expr if is_transposed else state
    require(not others and called(across) == called(across.args[0]) == "weighed", "a tap does not have two weights")
    element, weights = across.args[0].args[0], (across.args[0].args[1], across.args[1])
    found = [read for read in reads([element]) if uses([read], [channel])]
    require(len(found) == 1 and found[0].indices[1] is channel, "it does not read one element of each channel")
    (read,), loaded = found, expr.Var("x", fold.reduce_operation.types[0])
    if is_transposed:
        tests, (box, *inner) = _conjuncts(state.cond), fold.axes
        lands = [called(test) == "points_to" and test.args[1] for test in tests]
        require(len(inner) == 4 and fold.reduce_operation.is_sum and _are(lands, [first, *last]), "it is no transpose")
        places, bins, taps, image, pooled = (
            [test.args[0] for test in tests],
            inner[::2],
            inner[1::2],
            store.tensor,
            read.base,
        )
        require(_are(read.indices, [box, channel, *bins]), "it does not read each bin once")
    else:
        box, bins, taps, image, pooled = first, last, fold.axes, read.base, store.tensor
        places = [read.indices[0], *read.indices[2:]]
    ranges = ranges_of(stage)
    is_dense = ranges.polynomial(store.offset) == ranges.polynomial(flatten(stage.coords, stage.shape))
    require(is_dense and len(taps) == 2 and not read.base.view, "the tensors are not dense")
    axes = tuple(
        TapList(
            pooled.sizes[2 + n],
            image.sizes[2 + n],
            bins[n],
            taps[n],
            as_int(extents[taps[n]]),
            places[1 + n],
            weights[n],
        )
        for n in (0, 1)
    )
    (element,), variables = substitute([element], {read: loaded}), [*stage.coords, *fold.axes]
    owners: Mapping[Expr, list[Expr]] = {element: [], places[0]: [box]} | {
        part: [box, a.bin, a.tap] for a in axes for part in (a.position, a.weight, expr.convert(a.count))
    }
    factors = not any(uses([part], set(variables) - set(own)) for part, own in owners.items())
    require(factors and all(isinstance(axis.bins, int) for axis in axes), "the taps do not factor by axis")
    return Resampling(image, pooled, is_transposed, fold.reduce_operation, box, places[0], axes, loaded, element)


def _are(found: list[Expr], wanted: list[Expr]) -> bool:
    return len(found) == len(wanted) and all(a is b for a, b in zip(found, wanted, strict=True))
