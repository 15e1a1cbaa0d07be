"""Finishes a tile's moments, and recomputes at full range the few windows whose squares may have left float's range."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from hidet.ir import dtypes, expr

from ....algorithms.moments import in_own_precision
from ....analysis.guards import literal
from ....analysis.reduction import Feature, WindowReduction
from ....analysis.windows import only_reduction
from ....ir.builder import Condition, all_of, choose, stored_type
from ....ir.expressions import Expr, State, call
from ....ir.integers import Int, flatten, product, replaced
from ....ir.moments import Moments
from ....ir.stage import Declined, Stage, require
from ....shared.access import load_state, store, store_state
from ....shared.general import stored_values
from ...cost import GpuModel
from ...emit.block_tile import BlockTile
from ...emit.runs import addressed, store_run
from ...kernel import SHARED_BYTES, Candidate, LaunchSequence, Offer
from .layout import MomentsLayout, layout_for
from .scanning import Arena, Scanning
from .sums import Sums

_THREADS = (64, 128, 256, 512)
_MOST_AXES = 3
# By the precision's bytes, as exponents of two: the range of a safe sum of squares, and of an element that is sure to
# give one, or 0. Two elements differ by at least a unit in the last place of the smaller.
_SAFE_SQUARES = {4: (-100, 120), 8: (-900, 1000)}
_SAFE_ELEMENTS = {4: (-26, 48), 8: (-390, 480)}
_SAFE_WEIGHTED_ELEMENTS, _SAFE_WEIGHTS = {4: (-20, 40), 8: (-360, 460)}, (-50, 30)


def _is_within(value: Expr, exponents: tuple[int, int]) -> Condition:
    low, high = (expr.Constant(2.0**exponent, value.type) for exponent in exponents)
    return expr.LogicalAnd(low < call("absolute", value), call("absolute", value) < high)


class _MomentsTile:
    def __init__(self, whole: WindowReduction, layout: MomentsLayout, card: GpuModel, kernel: LaunchSequence) -> None:
        self._whole, self._layout = whole, layout
        self._tile = BlockTile(
            kernel, layout.reduction, layout.extents, layout.spans, layout.estimate(card).block, card
        )
        self._builder, self._arena = self._tile.builder, Arena(self._tile, layout.shared_bytes)
        self._scanning = Scanning(layout, self._tile, self._arena)
        self._has_totals = self._scanning.has_totals(layout.scans[-1])

    def _store(self, local: Sequence[Int], results: State) -> None:
        access, ((plane, *coords), is_real) = self._tile.access, self._tile.output(local)
        for output, offset, value in zip(access.outputs, access.output_offsets(plane, coords), results, strict=True):
            store_run(self._builder, *addressed(self._builder, output, offset), [value], wanted=is_real)

    def _write(self, places: Sequence[Sequence[Int]], totals: Sequence[Sums]) -> None:
        layout, tile, builder, results = self._layout, self._tile, self._builder, []
        for local, total in zip(places, totals, strict=True):
            (plane, *coords), _ = tile.output(local)
            results.append(tile.access.results(plane, coords, self._scanning.arithmetic.as_state(total), True))
        if layout.stages_output:
            self._arena.clear()
            arrays = [self._arena.array(stored_type(output), product(layout.extents)) for output in tile.access.outputs]
            with builder.when(self._has_totals):
                for local, result in zip(places, results, strict=True):
                    store_state(builder, arrays, flatten(local, layout.extents), result)
            builder.do("barrier")
            with tile.sweep(layout.extents) as swept:
                for local, result in [
                    (local, load_state(builder, arrays, flatten(local, layout.extents))) for local in swept
                ]:
                    self._store(local, result)
        else:
            with builder.when(self._has_totals):
                for local, result in zip(places, results, strict=True):
                    self._store(local, result)

    def _suspects(self, totals: Sequence[Sums]) -> Expr:
        """A bit for each output whose sums may have overflowed or underflowed. Most are only 0 or NaN."""
        bits, safe = expr.convert(0), _SAFE_SQUARES[self._layout.moments.precision.nbytes]
        for number, total in enumerate(totals):
            bits = self._builder.var(
                "suspects",
                dtypes.int32,
                choose(
                    all_of(*(_is_within(second_moment, safe) for second_moment in total.seconds)),
                    bits,
                    bits | 1 << number,
                ),
            )
        return bits

    def _has_extreme_value(self) -> Expr:
        """Whether the tile has an element or a weight that could take a sum out of range."""
        builder, moments = self._builder, self._layout.moments
        found = builder.var("is_extreme", dtypes.boolean, expr.convert(False))
        weighted = [self._scanning.stencils[s.number] for s in self._layout.scans if s.lines and s.lines.weighing]
        safe = (_SAFE_WEIGHTED_ELEMENTS if weighted else _SAFE_ELEMENTS)[moments.precision.nbytes]

        def note(value: Expr, exponents: Iterable[float]) -> None:
            size = builder.var("size", value.type, call("absolute", value))
            tiny, huge = (expr.Constant(2.0**exponent, size.type) for exponent in exponents)
            builder.assign(found, expr.LogicalOr(found, expr.LogicalOr(all_of(size > 0, size < tiny), size > huge)))

        def look(read: Callable[..., Iterator[State]]) -> None:
            with self._tile.sweep(self._layout.spans) as places:
                for element in read(places):
                    for value in element[1 : 1 + moments.inputs]:
                        note(builder.var("x", moments.precision, value), safe)

        self._tile.both_ways(look)
        for weighted_job in weighted:
            for _, weights in weighted_job.taps.each_weight():
                note(weights[0], (exponent / len(weighted) for exponent in _SAFE_WEIGHTS))
        return self._tile.any(found)

    def _recompute(self, plane: Int, coords: Sequence[Int]) -> None:
        for output, offset, value in stored_values(self._builder, self._whole.as_stage(), [plane, *coords]):
            store(self._builder, output, offset, value)

    def run(self) -> None:
        builder, tile, scan = self._builder, self._tile, self._layout.scans[-1]
        places, totals = self._scanning.run()
        stencil, sources = self._whole.stencil, self._whole.sources.values()
        may_leave_range = (stencil and stencil.weighings) or any(tensor.dtype.is_float() for tensor in sources)
        suspects = self._suspects(totals) if may_leave_range else None
        self._write(places, totals)
        if suspects is None:
            return
        with (
            builder.when(tile.any(all_of(suspects != 0, self._has_totals))),
            builder.when(self._has_extreme_value()),
            builder.loop("output", scan.outputs, unroll=1) as number,
        ):
            (plane, *coords), is_real = tile.output(replaced(places[0], scan.number, places[0][scan.number] + number))
            with builder.when(
                all_of(is_real, tile.thread < product(self._layout.jobs(scan)), suspects >> number & 1 != 0)
            ):
                self._recompute(plane, [builder.let("at", at) for at in coords])


def _is_inside(reduction: WindowReduction) -> Condition:
    """Whether every tap has a value. A border gives it one, whatever the sizes."""
    views, tests = reduction.view[1:], list[Condition]()
    for number, axis in enumerate(reduction.axes):
        if axis.kernel > 1:
            tests += [
                bool(views and views[number].mode),
                axis.begin <= 0,
                axis.origin(axis.out - 1) + axis.extent <= axis.size,
            ]
    return all_of(*tests)


def _layouts(plain: WindowReduction, moments: Moments, has_gaps: bool, card: GpuModel) -> list[MomentsLayout]:
    limits = sorted({SHARED_BYTES // 2, SHARED_BYTES, card.shared_bytes // 3, card.block_shared_bytes})
    found = (layout_for(plain, moments, has_gaps, threads, limit) for threads in _THREADS for limit in limits)
    return [*{(layout.threads, layout.counts): layout for layout in found if layout}.values()]


def _build(
    whole: WindowReduction, layout: MomentsLayout, padded: MomentsLayout, card: GpuModel, kernel: LaunchSequence
) -> None:
    _MomentsTile(whole, layout if layout.has_gaps or kernel.assumes(_is_inside(whole)) else padded, card, kernel).run()


def moments(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.STENCIL)
    if not isinstance(monoid := reduction.monoid, Moments):
        raise Declined("it does not take moments about a pivot")
    axes = reduction.axes
    require(
        all(tensor.role == "input" for tensor in reduction.sources.values()), "it joins the totals of another stage"
    )
    require(all(axis.is_regular and axis.dilation == 1 for axis in axes), "the window does not slide, or is dilated")
    require(any(axis.overlap for axis in axes), "the windows do not overlap")
    require(all(axis.stride <= axis.kernel for axis in axes), "the windows skip elements")
    require(sum(axis.kernel > 1 for axis in axes) <= _MOST_AXES, "there are too many axes")
    weighings = reduction.stencil.weighings if reduction.stencil else ()
    require(all(weighing.is_linear for weighing in weighings), "the weights do more than scale the sums")
    plain = in_own_precision(reduction, monoid)
    padded = _layouts(plain, monoid, True, card)
    require(padded, "no tile fits in shared memory")
    has_gaps = literal(plain.element[0]) != 1 or _is_inside(reduction) is False
    layouts = padded if has_gaps else _layouts(plain, monoid, False, card)
    require(layouts, "no tile fits in shared memory")
    candidates = [
        Candidate(
            f"moments in a tile of {tuple(layout.extents)}, {layout.threads} threads",
            functools.partial(_build, reduction, layout, padded[-1], card),
            layout.estimate(card),
        )
        for layout in layouts
    ]
    return Offer("about shared pivots", candidates, reduction, has_variants=False)
