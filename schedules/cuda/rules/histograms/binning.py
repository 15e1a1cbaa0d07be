"""Gives each element of a tile its bin, and turns a bin back into a key."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from hidet.ir import dtypes, expr
from hidet.ir.type import DataType, OpaqueType

from ....ir.builder import all_of, c_type, choose
from ....ir.expressions import Expr, State, call
from ....ir.integers import Int, flatten, least, most, product
from ....shared.access import load, store, store_state
from ...cost import WARP
from ...emit.block_tile import BlockTile
from ...kernel import shared_out
from .layout import HistogramLayout

NO_BIN = 0xFFFF  # in a mode, that of an absent element or of a key that the tile holds only once
_BATCH = 8


class Binning:
    """`bins` and `presences` have an entry for each place in the tile. A presence is 1, 0, or -1 for a NaN.

    For a rank, an absent element has the largest key, which is above every rank that is asked for.
    """

    def __init__(self, layout: HistogramLayout, tile: BlockTile) -> None:
        self._layout, self._tile, self._window, self._builder = layout, tile, layout.window, tile.builder
        self._key_type = layout.window.selection.types[1]
        self.scratch, self._totals = self._shared(dtypes.uint32, layout.scratch_words), self._shared(dtypes.uint32, 16)
        self.bins = self._shared(dtypes.uint16 if layout.window.is_mode else dtypes.uint8, layout.size)
        self.presences = self._shared(dtypes.int8, layout.size) if layout.window.has_presences else None
        self._saw_absent = tile.builder.var("saw_absent", dtypes.boolean, expr.convert(False))
        self.count: Int = layout.bins  # of the bins that are in use
        self._fill()
        self.has_absent = tile.any(self._saw_absent)

    def _shared(self, dtype: DataType, length: int) -> Expr:
        return self._builder.array("tile", dtype, length, shared=True)

    def _fill(self) -> None:
        raise NotImplementedError

    def _note_presence(self, place: Int, element: State) -> None:
        if self.presences is not None:
            is_nan = element[0] < 0 if self._window.selection.nan_presence else False
            store(self._builder, self.presences, place, choose(is_nan, -1, expr.Cast(element[0], dtypes.int32)))
            self._builder.assign(self._saw_absent, expr.BitwiseOr(self._saw_absent, element[0] != 1))

    def _in_block(self, name: str, value: Expr) -> Expr:
        return self._builder.var("all", dtypes.uint32, call(f"{name}<{self._layout.threads}>", value, self._totals))

    def key_of(self, number: Expr, rank: Expr, corner: Int) -> Expr:
        """The key in the bin of this `number`. It has the `rank` among the members in the window at `corner`."""
        raise NotImplementedError

    def mode_of(self, number: Expr, count: Expr, corner: Int) -> Expr:
        """The mode of the window at `corner`, whose fullest bin has this `number` and `count`."""
        return self.key_of(number, None, corner)


class ByteBinning(Binning):
    def _fill(self) -> None:
        builder, layout, is_mode = self._builder, self._layout, self._window.is_mode
        used = builder.var("used", dtypes.uint32, expr.convert(0))

        def stage(read: Callable[..., Iterator[State]]) -> None:
            with self._tile.sweep(layout.spans) as places:
                for local, element in zip(places, read(places), strict=True):
                    place = builder.let("place", flatten(local, layout.spans), dtypes.int32)
                    code = builder.var("code", dtypes.uint32, call("code_of_key", element[1]))
                    is_binned = element[0] > 0 if is_mode and self._window.has_presences else True
                    store(builder, self.bins, place, choose(is_binned, code, NO_BIN))
                    self._note_presence(place, element)
                    if is_mode:
                        builder.assign(used, used | choose(is_binned, code, 0))

        self._tile.both_ways(stage)
        if is_mode:  # labels are often small numbers, which leaves most bins empty
            self.count = builder.let("count", self._in_block("bits_in_block", used) + 1, dtypes.int32)

    def key_of(self, number: Expr, rank: Expr, corner: Int) -> Expr:
        return self._builder.var("key", self._key_type, call(f"key_of_code<{c_type(self._key_type)}>", number))


class SortedBinning(Binning):
    """`_places` lists the tile's places in the order of their keys. In a mode, `_firsts` has a place for each bin."""

    def _local(self, place: Int) -> list[Int]:
        spans = self._layout.spans
        shifts = [product(spans[number + 1 :]).bit_length() - 1 for number in range(len(spans))]
        return [
            self._builder.let("at", expr.Cast(place, dtypes.int32) >> shift & span - 1) if span > 1 else 0
            for span, shift in zip(spans, shifts, strict=True)
        ]

    def _key_at(self, place: Int) -> Expr:
        return self._tile.elements([self._local(place)])[0][1]

    def _code(self, key: Expr) -> Expr:
        return self._builder.var(
            "code", dtypes.uint64 if self._key_type.nbytes == 8 else dtypes.uint32, call("code_of_key", key)
        )

    def _sort(self, items: int) -> None:
        """A 64-bit key is sorted a half at a time."""
        builder, tile, layout = self._builder, self._tile, self._layout
        first = self._code(self._key_at(0))
        with builder.loop("half", max(self._key_type.nbytes // 4, 1), unroll=1) as half:
            varies = builder.var("varies", dtypes.uint32, expr.convert(0))
            reference = builder.var("reference", dtypes.uint32, first >> 32 * half)

            def fetch(read: Callable[..., Iterator[State]]) -> None:
                with builder.loop("batch", items // _BATCH, unroll=1) as batch:
                    ranks = [
                        builder.let("rank", (batch * _BATCH + n) * layout.threads + tile.thread) for n in range(_BATCH)
                    ]
                    places = builder.copy_state("place", tuple(ranks))
                    with builder.when(half > 0):
                        builder.assign_state(places, tuple(load(builder, self._places, rank) for rank in ranks))
                    for rank, place, element in zip(ranks, places, read([*map(self._local, places)]), strict=True):
                        code = builder.var("code", dtypes.uint32, self._code(element[1]) >> 32 * half)
                        store_state(builder, [self.scratch, self._places], rank, (code, place))
                        builder.assign(varies, varies | (code ^ reference))
                        self._note_presence(place, element)

            tile.both_ways(fetch)
            varying = self._in_block("bits_in_block", varies)
            builder.do(f"radix_sort<{layout.threads}, {items}>", self.scratch, self._places, varying, self._totals)

    def _number_keys(self, items: int) -> None:
        """Gives a bin to each key that the tile holds more than once, in rising order.

        Each thread takes a stretch of the sorted list.
        """
        builder, layout = self._builder, self._layout
        self._firsts, first = (
            self._shared(dtypes.uint16, layout.size // 2),
            builder.let("first", self._tile.thread * items),
        )

        def code_at(rank: Int) -> Expr:
            return self._code(self._key_at(load(builder, self._places, least(most(rank, 0), layout.size - 1))))

        # Bit n says whether the stretch's item n has the key of the item before it.
        last, repeats = code_at(first - 1), builder.var("repeats", dtypes.uint64, expr.convert(0))
        with builder.loop("item", items + 1, unroll=3) as item:
            code = code_at(first + item)
            is_repeat = all_of(code == last, first + item > 0, first + item < layout.size)
            builder.assign(repeats, repeats | expr.Cast(is_repeat, dtypes.uint64) << item)
            builder.assign(last, code)
        starts = builder.var(
            "starts",
            dtypes.uint32,
            (repeats >> 1) & expr.BitwiseNot(repeats) & expr.Constant(2**items - 1, dtypes.uint64),
        )
        number = self._in_block("sum_before", call("bits_set", starts))
        warps = range(layout.threads // WARP)
        self.count = builder.let(
            "count", most(sum(load(builder, self._totals, warp) for warp in warps), 1), dtypes.int32
        )
        with builder.loop("item", items, unroll=4) as item:
            place = load(builder, self._places, first + item)
            with builder.when(starts >> item & 1 != 0):
                store(builder, self._firsts, number, place)
                builder.assign(number, number + 1)
            is_binned = all_of(
                repeats >> item & 3 != 0, self.presences is None or load(builder, self.presences, place) > 0
            )
            store(builder, self.bins, place, choose(is_binned, number - 1, NO_BIN))

    def _membership(self) -> Expr:
        """A test of whether places lie in a window; see `member_at`."""
        builder, layout, mask = self._builder, self._layout, self._window.mask
        if mask.all():
            slack = flatten([span - side for span, side in zip(layout.spans, mask.shape, strict=True)], layout.spans)
            carries = sum({product(layout.spans[number:]) for number in range(len(layout.spans))} - {1})
            return builder.var("in_window", OpaqueType(f"InBox<{slack}, {carries}>"))
        inside = np.zeros(layout.spans, bool)
        inside[tuple(map(slice, mask.shape))] = mask
        words = np.packbits(inside, bitorder="little").view("<u4").tolist()
        table, bits = builder.table("footprint", words, dtypes.uint32), self._shared(dtypes.uint32, len(words))
        with shared_out(builder, self._tile.thread, layout.threads, len(words)) as word:
            store(builder, bits, word, table[word])
        kind = f"InFootprint<{layout.size}>"
        test = builder.var("in_window", OpaqueType(kind))
        builder.add_text("{}.bits = {};", test, bits)
        return test

    def _fill(self) -> None:
        builder, layout = self._builder, self._layout
        self._places, items = self._shared(dtypes.uint16, layout.size), layout.size // layout.threads
        self._sort(items)
        self._in_window = self._membership()
        if self._window.is_mode:
            return self._number_keys(items)
        with shared_out(builder, self._tile.thread, layout.threads, layout.size, _BATCH) as rank:
            store(
                builder,
                self.bins,
                load(builder, self._places, rank),
                rank >> (layout.size // layout.bins).bit_length() - 1,
            )
        return None

    def _member(self, first: Int, rank: Int, corner: Int) -> Expr:
        found = call(f"member_at<{self._layout.size}>", self._places + first, rank, corner, self._in_window)
        return self._builder.var("place", dtypes.uint32, found)

    def key_of(self, number: Expr, rank: Expr, corner: Int) -> Expr:
        return self._key_at(self._member(number * (self._layout.size // self._layout.bins), rank, corner))

    def mode_of(self, number: Expr, count: Expr, corner: Int) -> Expr:
        """Where no key repeats, it is the window's smallest, which may have no bin."""
        builder, place = self._builder, self._builder.var("place", dtypes.uint32)
        with builder.when(count > 1):
            builder.assign(place, load(builder, self._firsts, number))
        with builder.otherwise():
            builder.assign(place, self._member(0, 0, corner))
        return self._key_at(place)
