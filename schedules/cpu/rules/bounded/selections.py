"""Order statistics of windows whose bounds are data, on the CPU. `include/bounded.h` has the structures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hidet.ir import dtypes, expr
from hidet.ir.type import OpaqueType

from ....analysis.bounded import BoundedWindows, bounded_windows
from ....instruction_sets import Processor
from ....ir.builder import STEPS_BETWEEN_CHECKPOINTS, c_type
from ....ir.expressions import Expr, call
from ....ir.integers import Int, ceil_div, least, most, product
from ....ir.selection import Selection
from ....ir.stage import Stage, require
from ....shared.bounded import RowLine, limits
from ...kernel import CpuFunction
from .lines import prefetch_rows
from .monoids import RowShares

_CHUNK_OUTPUTS = 1024
_ITEM_CHANNELS = 16  # they share cache lines


def _selection(windows: BoundedWindows) -> Selection:
    require(isinstance(windows.monoid, Selection) and windows.label is None, "it is not an order statistic of a range")
    assert isinstance(windows.monoid, Selection)
    return windows.monoid


class _KeyKernel:
    """A kernel that puts a range's keys in a C++ `structure`, and then asks it for results."""

    def __init__(self, windows: BoundedWindows, processor: Processor, structure: str) -> None:
        self.windows, self.kernel, self._selection = windows, CpuFunction(processor), _selection(windows)
        self.builder, is_mode = self.kernel.builder, str(not self._selection.ranks).lower()
        self.keys = self.builder.var("keys", OpaqueType(f"{structure}<{c_type(self._selection.types[1])}, {is_mode}>"))

    @contextmanager
    def each_item(self, count: Int) -> Iterator[Int]:
        windows = self.windows
        counts = [*windows.plane_extents.values(), count, ceil_div(windows.channels, _ITEM_CHANNELS)]
        with self.kernel.each_item(product(counts), _CHUNK_OUTPUTS) as item:
            *self._plane, number, self._span = self.builder.split("at", item, counts)
            yield number

    @contextmanager
    def each_line(self) -> Iterator[RowLine]:
        windows, first = self.windows, self._span * _ITEM_CHANNELS
        with self.builder.loop("channel", least(windows.channels - first, _ITEM_CHANNELS)) as channel:
            place = dict(zip(windows.plane_extents, self._plane, strict=True))
            if windows.channel is not None:
                place[windows.channel] = self.builder.let("channel", first + channel)
            yield RowLine(self.builder, windows, place, windows.monoid)

    def member(self, name: str, *arguments: Int) -> Expr:
        return call(name, self.keys, *arguments)

    def fill(self, line: RowLine, first: Int, stop: Int, output: Int) -> None:
        builder = self.builder
        with builder.when(expr.LogicalNot(self.member("start_keys", stop - first))):
            builder.give(expr.Var(None, dtypes.int32, "out_of_memory"))
        with (
            builder.blocks(stop - first, STEPS_BETWEEN_CHECKPOINTS) as (skipped, count),
            builder.loop("step", count) as step,
        ):
            prefetch_rows(line, {self.windows.output: output}, first + skipped + step, [0])
            presence, key, *_ = line.element(first + skipped + step, output)
            builder.do("add_key", self.keys, key, presence)

    def finish(self, line: RowLine, output: Int, total: Expr) -> None:
        selection, builder = self._selection, self.builder
        total = builder.var("total", selection.types[0], total)
        asked = [self.member("ranked_key", rank) for rank in selection.ranks_at(line.folding, total)]
        keys = (builder.var("key", selection.types[1], each) for each in asked or [self.member("commonest_key")])
        line.finish(output, (total, *keys))


def selected_segments(stage: Stage, processor: Processor) -> CpuFunction:
    """Each window's keys are copied, and narrowed down to the wanted rank."""
    windows = bounded_windows(stage)
    selecting, shares = _KeyKernel(windows, processor, "KeyList"), RowShares(windows, _ITEM_CHANNELS)
    with selecting.each_item(shares.count) as number, shares.each_output(selecting.builder, number) as output:
        first, stop = limits(selecting.builder, windows, output)
        with selecting.each_line() as line:
            selecting.fill(line, first, stop, output)
            selecting.finish(line, output, selecting.member("total_presence"))
    return selecting.kernel


def _unit(selecting: _KeyKernel, chunk: Int, chunks: Int) -> tuple[Expr, Expr]:
    """The chunks that are ranked together with this one. A run is halved unless much of it would be sorted twice."""
    builder, windows = selecting.builder, selecting.windows
    low, high, splits = (
        builder.var(hint, dtypes.int64, expr.convert(n)) for hint, n in (("low", 0), ("high", chunks), ("splits", 1))
    )
    with builder.while_(expr.LogicalAnd(splits > 0, high - low > 1)):
        middle = builder.let("middle", (low + high) // 2)
        first, stop = limits(builder, windows, builder.let("output", middle * _CHUNK_OUTPUTS))
        with builder.when(2 * (stop - first) > (middle - low) * _CHUNK_OUTPUTS):
            builder.assign(splits, expr.convert(0))
        with builder.otherwise():
            with builder.when(chunk < middle):
                builder.assign(high, middle)
            with builder.otherwise():
                builder.assign(low, middle)
    return low, high


def ranked_rows(stage: Stage, processor: Processor) -> CpuFunction:
    """The rows of many windows are sorted once. A window is then a set of ranks, which changes as it moves."""
    windows = bounded_windows(stage)
    require(windows.shares_elements and not windows.is_disjoint, "the windows share no keys")
    selecting, chunks = _KeyKernel(windows, processor, "RankedRows"), ceil_div(windows.outputs, _CHUNK_OUTPUTS)
    builder = selecting.builder
    with selecting.each_item(chunks) as chunk:
        low, high = _unit(selecting, chunk, chunks)
        with builder.when(low == chunk), selecting.each_line() as line:
            start = builder.let("start", low * _CHUNK_OUTPUTS)
            end = builder.let("end", least(high * _CHUNK_OUTPUTS, windows.outputs))
            base = limits(builder, windows, start)[0]
            selecting.fill(line, base, builder.let("stop", most(limits(builder, windows, end - 1)[1], base)), 0)
            builder.do("rank_keys", selecting.keys)
            with builder.blocks(end - start, _CHUNK_OUTPUTS) as (skipped, count), builder.loop("step", count) as step:
                first, stop = limits(builder, windows, output := builder.let("output", start + skipped + step))
                selecting.finish(line, output, selecting.member("move_window", first - base, stop - base))
    return selecting.kernel
