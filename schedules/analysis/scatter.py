"""Recognises a scatter.

Definitions write one as a gather: each position reduces the values whose index points to it.
"""

from __future__ import annotations

from dataclasses import dataclass

from hidet.ir import expr

from ..ir.expressions import Expr, called, index_var, reads, substitute, uses, without_casts
from ..ir.integers import Int, flatten, is_exactly, product
from ..ir.stage import Stage, Tensor, require
from ..nodes import latest, window_parts
from .domains import with_taps
from .guards import are_same, literal
from .stages import ranges_of

BAD_INDEX = "indices holds {index}, but the positions it may name are 0 to {last}"


@dataclass(frozen=True, eq=False)
class Scatter:
    """The inputs have the shape `(planes, count, channels)`, and the output `(planes, size, channels)`.

    An output that no index points to is zero.
    """

    planes: Int
    count: Int
    size: Int
    channels: Int
    offset: Expr  # a variable for the offset into the inputs
    index: Expr  # the target position of the value at that offset
    value: Expr
    output: Tensor
    adds: bool  # whether values with the same index are summed; if not, the last one wins and a bad index is an error
    most_values: int | None  # a bound on the values that go to one position


def scatter_of(stage: Stage) -> Scatter:
    store, total = stage.stores[0], without_casts(stage.stores[0].value)
    is_fold = len(stage.stores) == 1 and called(total) == "component"
    state = total.args[0].value.args if is_fold else [total]
    chosen = all(isinstance(part, expr.IfThenElse) and called(part.cond) == "points_to" for part in state)
    require(chosen, "no index names the position that a value goes to")
    fold, (index, position) = total.args[0], state[-1].cond.args
    monoid, rank, offset = fold.reduce_operation, len(fold.axes), index_var("offset")
    keeps_last = monoid is latest(monoid.types[-1].name) and literal(state[0].then_expr) == 1
    plain = int(total.args[1]) == len(state) - 1 and all(literal(part.else_expr) == 0 for part in state)
    plain = plain and are_same(state[0].cond, state[-1].cond) and literal(monoid.identity[-1]) == 0
    require(plain and (monoid.is_sum or keeps_last), "the values are neither added nor replaced")
    ranges = with_taps(ranges_of(stage), dict(zip(fold.axes, fold.shape, strict=True)))
    coords = [0 if is_exactly(size, 1) else coord for coord, size in zip(stage.coords, stage.shape, strict=True)]
    windows = [window_parts(extent) for extent in fold.shape]
    counts = [parts[0].size if parts else ranges.size(n).as_int() for parts, n in zip(windows, fold.shape, strict=True)]
    (planes, *sizes), channels = stage.shape[: rank + 1], stage.shape[rank + 1 :]
    source = flatten([coords[0], *fold.axes, *coords[rank + 1 :]], [planes, *counts, *channels])
    found = reads([index, state[-1].then_expr])
    places = [(flatten(read.indices, read.base.sizes), source) for read in found]
    places += [(position, flatten(coords[1 : rank + 1], sizes)), (store.offset, flatten(coords, stage.shape))]
    index, value = substitute([index, state[-1].then_expr], {r: r.base.at_checked_offset(offset) for r in found})
    dense = all(ranges.polynomial(a) == ranges.polynomial(b) for a, b in places)
    require(dense and not uses([index, value], ranges.intervals), "the values are not read in place")
    bounds = [parts and parts[0].max_taps() for parts in windows]
    shape = planes, product(counts), product(sizes), product(channels)
    return Scatter(*shape, offset, index, value, store.tensor, monoid.is_sum, product(bounds) if all(bounds) else None)
