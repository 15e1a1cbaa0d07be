"""The rule for the ranks and modes of large blocks, and of other windows that no rule can slide.

A group of threads searches each window. It is part of a warp, or a whole block. Its threads hold the window's keys in
registers if they can, and each step of `algorithms/searching.py` is then a few comparisons and one sum over the group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from hidet.ir import dtypes, expr

from ...algorithms.searching import search
from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...ir.builder import all_of, stored_type
from ...ir.expressions import Expr, State, call
from ...ir.integers import Int, ceil_div, least, most, power_of_two_from, product
from ...ir.monoid import Folding, Monoid
from ...ir.selection import Selection
from ...ir.stage import Declined, Stage, require
from ...ir.views import is_stored, offset_in
from ...shared.access import Access, Scalars, load_state, store_state
from ..cost import WARP, GpuModel
from ..emit.runs import element_of, load_run
from ..kernel import PLAIN_ORDER, THREADS, Candidate, LaunchSequence, Offer, largest_index, split

_KEYS_IN_A_THREAD = 32
_LARGEST_BLOCK = 1024
_UNROLLED_READS = 4


class _ThreadGroup:
    def __init__(self, reduction: WindowReduction, selection: Selection, kernel: LaunchSequence) -> None:
        self._reduction, self._selection, bounds = reduction, selection, [axis.max_taps() for axis in reduction.axes]
        self._most_taps = None if None in bounds else product(bounds)
        wanted = power_of_two_from(ceil_div(self._most_taps, _KEYS_IN_A_THREAD)) if self._most_taps else _LARGEST_BLOCK
        self._holds_keys, self.size = wanted <= THREADS, min(wanted, _LARGEST_BLOCK)
        self._threads = THREADS if self.size <= WARP else self.size
        counts, groups = [reduction.planes, *reduction.outs], self._threads // self.size
        index_type = kernel.index_type(largest_index([reduction]))
        self._builder, block, self._thread = builder, _, _ = kernel.launch(
            ceil_div(product(counts), groups), self._threads, index_type
        )
        self._access, self._member = Access(builder, reduction), builder.let("member", self._thread % self.size)
        number = builder.let(
            "window", expr.Cast(block, dtypes.int64) * groups + self._thread // self.size, dtypes.int64
        )
        # Spare groups repeat the last window, since every thread must take part in the sums.
        number = builder.let("window", least(number, product(counts) - 1), dtypes.int64)
        plane, *coords = split(builder, number, counts)
        self._plane, self._coords = builder.let("plane", plane, dtypes.int64), [builder.let("at", at) for at in coords]
        pairs = zip(reduction.axes, self._coords, strict=True)
        self._reaches = [[builder.let("reach", value) for value in axis.reach(at)] for axis, at in pairs]
        sides = zip(bounds, self._reaches, strict=True)
        self._sides = [builder.let("side", most(count, 1)) if bound is None else bound for bound, (_, count) in sides]

    def _element(self, turn: Int) -> State:
        """The presence and the key of one of this thread's taps."""
        builder, reduction, access = self._builder, self._reduction, self._access
        numbers = [
            builder.let("tap", n)
            for n in split(builder, builder.let("tap", turn * self.size + self._member), self._sides)
        ]
        rows = list(zip(reduction.axes, numbers, self._reaches, strict=True))
        taps = [builder.let("at", first + number * axis.step) for axis, number, (first, _) in rows]
        is_real, views = all_of(*(number < count for _, number, (_, count) in rows)), reduction.stored_view
        offset = builder.let("offset", offset_in(views, [self._plane, *taps]), dtypes.int64)
        wanted = all_of(is_real, is_stored(views, [self._plane, *taps]))
        runs = {t.pointer: load_run(builder, t.pointer, offset, 1, wanted, t.fill) for t in reduction.sources.values()}
        element = access.element(self._plane, taps, lambda s: element_of(builder, runs[s], stored_type(s), 0), True)
        return access.or_padding(is_real, element)[:2]

    def _over_group(self, folding: Folding, total: State) -> Expr:
        """Gives every thread the group's total."""
        builder, warps = self._builder, self.size // WARP

        def over_lanes(total: State, lanes: int) -> State:
            for bit in range(lanes.bit_length() - 1):
                total = folding.combine(
                    total, (builder.var("other", total[0].type, call("shuffle_xor", *total, 1 << bit)),)
                )
            return total

        total = over_lanes(total, min(self.size, WARP))
        if warps > 1:
            shared = [builder.array("totals", total[0].type, warps, shared=True)]
            store_state(builder, shared, self._thread // WARP, total)
            builder.do("barrier")
            total = over_lanes(load_state(builder, shared, self._thread % warps), warps)
            builder.do("barrier")
        return total[0]

    def run(self) -> None:
        builder, variables = self._builder, self._selection.right[:2]
        turns = ceil_div(product(self._sides), self.size)
        held = [self._element(turn) for turn in range(turns)] if self._holds_keys else []

        def reduce(monoid: Monoid, element: Callable[[Expr, Expr], Expr], values: Mapping[Expr, Expr]) -> Expr:
            folding, formula = Folding(builder, monoid), element(*variables)

            def of(tap: State) -> State:
                scalars = Scalars(builder, {}, {**dict(zip(variables, tap, strict=True)), **values})
                return scalars.results([formula], monoid.types)

            if held:
                return self._over_group(folding, folding.combine_all([*map(of, held)]))
            total = folding.accumulator()
            builder.each("turn", turns, lambda turn: folding.update(total, of(self._element(turn))), _UNROLLED_READS)
            return self._over_group(folding, total)

        def in_any_window(condition: Expr) -> Expr:
            return condition if self.size >= WARP else call("lanes_where", condition) != 0

        total = search(builder, self._selection, reduce, builder.index_type, in_any_window)
        with builder.when(self._member == 0):
            self._access.write(self._plane, self._coords, total)


def _build(reduction: WindowReduction, selection: Selection, kernel: LaunchSequence) -> None:
    _ThreadGroup(reduction, selection, kernel).run()


def shared_windows(stage: Stage, card: GpuModel) -> Offer:
    reduction = only_reduction(stage, Feature.SELECTION)
    if not isinstance(selection := reduction.monoid, Selection):
        raise Declined("it is not an order statistic")
    require(reduction.stencil is None, "the window has a footprint")
    return Offer(
        PLAIN_ORDER, [Candidate("a group of threads for each window", functools.partial(_build, reduction, selection))]
    )
