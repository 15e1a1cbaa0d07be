"""A rule for both targets that takes a stencil's count of taps, or its total weight, out of the main pass.

Such a total does not depend on the data, and is the same for every window that meets no edge. So it is computed on an
array that has only the rows near the edges and one row between them, and each output looks its own up there.
"""

from __future__ import annotations

from dataclasses import replace

from hidet.ir import expr

from ..analysis.reduction import Feature, WindowReduction
from ..analysis.stencils import stored_type_of
from ..analysis.windows import only_reduction
from ..ir.expressions import Expr, dependencies, reads, rewrite, uses
from ..ir.integers import Int, ceil_div, flatten, least, most
from ..ir.stage import Stage, Store, Tensor, require, with_values
from ..ir.views import ViewAxis
from ..window import Axis, Sliding
from .rules import Split

TABLE = "constant_totals"  # the name of such a workspace; its offset is a sum with one term for each axis


def _constant_parts(reduction: WindowReduction) -> list[int]:
    assert reduction.stencil
    weighings, places = reduction.stencil.weighings, [reduction.plane, *reduction.taps]
    if not all(weighing.is_linear and not uses(weighing.weights.values(), places) for weighing in weighings):
        return []
    return [
        part
        for part, element in enumerate(reduction.element)
        if reduction.monoid.is_independent(part) and not uses([element], [*places, *reduction.sources])
    ]


def _shortened(axis: Axis, output: Expr, is_last: bool) -> tuple[Axis, Int]:
    """The axis without the repeats of its inner window, and the place of an output on it."""
    if axis.is_identity or not axis.is_padded:
        return Sliding(axis.extent, 1, axis.kernel, 1, axis.dilation), 0
    if is_last:  # it stays whole, so that the totals are read as vectors
        return axis, output
    before, after = (
        ceil_div(most(pad, 0), axis.stride) for pad in (axis.begin, axis.origin(axis.out - 1) + axis.extent - axis.size)
    )
    skipped = most(axis.out - (before + 1 + after), 0)
    shorter = replace(axis, size=axis.size - skipped * axis.stride, out=axis.out - skipped)
    return shorter, output - least(most(output - before, 0), skipped)


def constant_totals(stage: Stage, target: object) -> Split:
    reduction = only_reduction(stage, Feature.STENCIL)
    require(reduction.stencil and all(axis.slides for axis in reduction.axes), "the window is not a sliding stencil")
    constant, monoid, last = _constant_parts(reduction), reduction.monoid, len(reduction.axes) - 1
    require(0 < len(constant) < len(monoid.types), "no total is independent of the data")
    is_padded = any(axis.is_padded and not axis.is_identity for axis in reduction.axes)
    require(last > 0 or not is_padded, "a padded series has as many totals as outputs")
    rows = enumerate(zip(reduction.axes, reduction.coords, strict=True))
    axes, places = map(list, zip(*(_shortened(axis, at, n == last) for n, (axis, at) in rows), strict=True))
    if reduction.axes[-1].is_channels and is_padded and reduction.has_channels_in_rows and last > 1:
        axes[-2:], places[-2:] = reduction.axes[-2:], reduction.coords[-2:]  # rules merge these two into one row
    totals, stores = {monoid.left[part] for part in constant}, list[Store]()
    made_from = dependencies(reduction.results, [*monoid.left, reduction.plane, *reduction.coords])
    outs = [axis.out for axis in axes]

    def tabulate(node: Expr, _: object) -> Expr | None:
        if not (made_from[node] and made_from[node] <= totals) or _is_condition(node):
            return None
        table = Tensor(TABLE, stored_type_of(node), outs, "workspace")
        stores.append(Store.at(table, reduction.coords, node))
        return table.at_checked_offset(flatten(places, outs))

    results = rewrite(reduction.results, tabulate)
    main = reduction.with_parts([part for part in range(len(monoid.types)) if part not in constant])
    main = replace(main, stores=with_values(main.stores, results))
    if not stores:
        return Split([main.as_stage()])
    # A window is found from the tensor that it reads. This one is all border, so it need not be written first.
    small, sizes = reduction.with_parts(constant), [axis.size for axis in axes]
    view = [ViewAxis(1, 0), *(ViewAxis(0, 1, 0, "constant") for _ in sizes)]
    # A border holds a number. So an element that reads a tensor, such as an axis's only weight, multiplies ones.
    filled = [
        Tensor("constant", dtype, [1, *sizes], "workspace", view, 1 if reads([value]) else value)
        for dtype, value in zip(small.monoid.types, small.element, strict=True)
    ]
    values, small = small.element, small.over_totals(filled, axes)
    element = (expr.Multiply(x, value) if reads([value]) else x for x, value in zip(small.element, values, strict=True))
    small = replace(small, element=tuple(element), planes=1, stores=tuple(stores))
    return Split([small.as_stage(), main.as_stage()])


def _is_condition(node: Expr) -> bool:
    """A condition is cheaper to evaluate again than to load."""
    return isinstance(node, expr.LessThan | expr.LessEqual | expr.Equal | expr.NotEqual | expr.LogicalNot)
