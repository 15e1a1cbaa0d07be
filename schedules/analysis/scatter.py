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
from .domains import axis_size, with_taps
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
    routes: tuple[tuple[Expr, Expr], ...]  # each target position at that offset, with the value that goes there
    output: Tensor
    adds: bool  # whether values with the same index are summed; if not, the last one wins and a bad index is an error
    most_values: int | None  # a bound on the values that go to one position


def _addends(node: Expr) -> list[Expr]:
    return [*_addends(node.a), node.b] if isinstance(node, expr.Add) else [node]


def scatter_of(stage: Stage) -> Scatter:
    store, total = stage.stores[0], without_casts(stage.stores[0].value)
    is_fold = len(stage.stores) == 1 and called(total) == "component"
    state = total.args[0].value.args if is_fold else [total]
    choices = [*state[:-1], *(shares := _addends(state[-1]))]
    chosen = is_fold and all(isinstance(part, expr.IfThenElse) and called(part.cond) == "points_to" for part in choices)
    require(chosen, "no index names the position that a value goes to")
    fold = total.args[0]
    monoid, rank, offset = fold.reduce_operation, len(fold.axes), index_var("offset")
    keeps_last = monoid is latest(monoid.types[-1].name) and literal(choices[0].then_expr) == 1 and len(shares) == 1
    plain = int(total.args[1]) == len(state) - 1 and all(literal(part.else_expr) == 0 for part in choices)
    plain = plain and are_same(choices[0].cond, shares[0].cond) and literal(monoid.identity[-1]) == 0
    require(plain and (monoid.is_sum or keeps_last), "the values are neither added nor replaced")
    ranges = with_taps(ranges_of(stage), dict(zip(fold.axes, fold.shape, strict=True)))
    coords = [0 if is_exactly(size, 1) else coord for coord, size in zip(stage.coords, stage.shape, strict=True)]
    windows = [window_parts(extent) for extent in fold.shape]
    counts = [ranges.size(axis_size(extent)).as_int() for extent in fold.shape]
    (planes, *sizes), channels = stage.shape[: rank + 1], stage.shape[rank + 1 :]
    source = flatten([coords[0], *fold.axes, *coords[rank + 1 :]], [planes, *counts, *channels])
    routed = [part for share in shares for part in (share.cond.args[0], share.then_expr)]
    found = reads(routed)
    places = [(flatten(read.indices, read.base.sizes), source) for read in found]
    places += [(share.cond.args[1], flatten(coords[1 : rank + 1], sizes)) for share in shares]
    places.append((store.offset, flatten(coords, stage.shape)))
    placed = substitute(routed, {r: r.base.at_checked_offset(offset) for r in found})
    dense = all(ranges.polynomial(a) == ranges.polynomial(b) for a, b in places)
    require(dense and not uses(placed, ranges.intervals), "the values are not read in place")
    bounds = [parts and parts[0].max_taps() for parts in windows]
    shape = planes, product(counts), product(sizes), product(channels)
    routes = tuple(zip(placed[::2], placed[1::2], strict=True))
    return Scatter(*shape, offset, routes, store.tensor, monoid.is_sum, product(bounds) if all(bounds) else None)
