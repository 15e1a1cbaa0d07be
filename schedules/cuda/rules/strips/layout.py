"""How a strip's rows and columns are dealt to threads, and what that costs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir.type import DataType

from ....algorithms.streaming import pending_of
from ....analysis.reduction import WindowReduction
from ....ir.expressions import reads
from ....ir.integers import Int, ceil_div, least, most, product, round_up
from ...cost import LINE_BYTES, WARP, Block, GpuModel
from ...emit.block_tile import tile_estimate
from ...emit.repairs import Repairs
from ...emit.runs import per_access, pieces, run_length
from ...emit.traits import traits_of, words_of
from ...kernel import Estimate
from .elements import Elements
from .passes import RegisterPass

_HALOS_IN_A_STRIP = 8  # so that the rows which only fill the slots add an eighth
_FEWEST_ROWS, _USUAL_ROWS = 8, 32
_WAVES = (4, 2)  # more waves of shorter strips end more evenly
_BASE_REGISTERS = 26
_ROW_INSTRUCTIONS = 5  # to find a row's address, and to check it
_ROUND_INSTRUCTIONS = 14


@dataclass(frozen=True, eq=False)
class StripPlan:
    """What every layout of a window shares. The strips run down the axis `streamed`, and the last axis is across."""

    repairs: Repairs
    elements: Elements
    passes: Sequence[RegisterPass]
    streamed: int
    card: GpuModel

    @property
    def reduction(self) -> WindowReduction:
        return self.repairs.plain

    @property
    def outer(self) -> list[int]:
        return [number for number in range(len(self.reduction.axes) - 1) if number != self.streamed]

    @property
    def layers(self) -> int:
        return int(product(self.reduction.axes[number].kernel for number in self.outer))

    @property
    def lag(self) -> int:
        """How many output rows come before a strip's first real one."""
        lag = 0
        for step in self.passes:
            lag = ceil_div(lag, step.rows.stride) + pending_of(step.rows)
        return lag


@dataclass(frozen=True)
class ColumnExchange:
    """A pass that reads its neighbours' columns gets them through shared memory."""

    types: Sequence[DataType]
    rows: int
    layers: int
    columns: int  # of each thread
    skew: int  # how many columns lie before the first tap, so that the loads are aligned
    wanted: tuple[int, ...]  # the columns that it reads, counted from the thread's first

    @property
    def neighbours(self) -> int:
        return self.wanted[-1] // self.columns

    def pieces(self, dtype: DataType) -> dict[int, tuple[int, int]]:
        """The load for each of the neighbours' columns."""
        theirs = tuple(column for column in self.wanted if column >= self.columns)
        return pieces(theirs, per_access(dtype, run_length(self.columns)), 0)


@dataclass(frozen=True, eq=False)
class StripLayout:
    """Each thread loads `columns` adjacent columns, and a round takes `rows` rows.

    A *team* of threads walks down one strip. Where rows are short, a block has several teams.
    """

    plan: StripPlan
    columns: int
    rows: int
    most_threads: int

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """A thread's rows and columns in a round: before each pass, and after the last."""
        found = [(self.rows, self.columns)]
        for step in self.plan.passes:
            found.append((found[-1][0] // step.rows.stride, found[-1][1] // step.columns.stride))
        return found

    @functools.cached_property
    def skew(self) -> int:
        """Where the pads are known only at run time, it is that of a centred window."""
        axis, group = self.plan.reduction.axes[-1], max(step.columns.dilation for step in self.plan.passes)
        shift = axis.begin + self.plan.reduction.stored_view[-1].begin
        return -(shift if isinstance(shift, int) else axis.kernel // 2 * group) % run_length(self.columns)

    @functools.cached_property
    def exchanges(self) -> list[ColumnExchange | None]:
        found, types, layers, skew = (
            list[ColumnExchange | None](),
            self.plan.elements.types,
            self.plan.layers,
            self.skew,
        )
        for step, (rows, columns), (_, outputs) in zip(self.plan.passes, self.shapes, self.shapes[1:], strict=False):
            taps = itertools.product(range(outputs), range(step.columns.kernel))
            wanted = tuple(sorted({skew + step.column_of(*tap) for tap in taps}))
            is_across = step is self.plan.passes[-1] or not step.columns.is_identity
            found.append(ColumnExchange(types, rows, layers, columns, skew, wanted) if is_across else None)
            types, layers, skew = step.types, 1, skew * (not is_across)
        return found

    @functools.cached_property
    def spare_threads(self) -> int:
        """A team's last threads only load the halo."""
        return sum(each.neighbours for each in self.exchanges if each)

    @functools.cached_property
    def team(self) -> int:
        length, per_thread = self.plan.reduction.outs[-1], self.shapes[-1][1]
        if not isinstance(length, int):
            return self.most_threads
        tiles = ceil_div(length, (self.most_threads - self.spare_threads) * per_thread)
        return int(ceil_div(length, tiles * per_thread)) + self.spare_threads

    @property
    def teams(self) -> int:
        return self.most_threads // self.team

    @property
    def threads(self) -> int:
        return int(round_up(self.teams * self.team, WARP))

    @property
    def width(self) -> int:
        """The output columns of a strip."""
        return (self.team - self.spare_threads) * self.shapes[-1][1]

    @functools.cached_property
    def shared_bytes(self) -> int:
        """Two rounds' rows, so that a round needs only one barrier."""
        shared = (each for each in self.exchanges if each and each.neighbours)
        return sum(2 * e.rows * e.layers * e.columns * self.threads * sum(t.nbytes for t in e.types) for e in shared)

    @functools.cached_property
    def registers(self) -> float:
        plan, sources = self.plan, self.plan.reduction.sources.values()
        loaded = self.rows * plan.layers * plan.elements.strips
        fetched = loaded * sum(ceil_div(self.columns * tensor.dtype.nbytes, 4) for tensor in sources)
        carried = sum(step.work.carried_words * n for step, (_, n) in zip(plan.passes, self.shapes[1:], strict=True))
        scratch = max(
            step.work.scratch_words
            + (
                words_of(e.types) * (len(e.wanted) * min(e.columns / 3, 1) + e.rows * e.columns * e.layers / 2)
                if e
                else 0
            )
            for step, e in zip(plan.passes, self.exchanges, strict=True)
        )
        stencil = plan.reduction.stencil
        weights = sum(
            product(plan.reduction.axes[number].kernel for number in stencil.axes_of(weighing)) * words_of([v.type])
            for weighing in (stencil.weighings if stencil else ())
            for v, value in weighing.weights.items()
            if stencil and not all(read.base.role == "argument" for read in reads([value]))
        )
        return _BASE_REGISTERS + self.columns + fetched + carried + scratch + weights

    @property
    def emitted(self) -> float:
        pairs = zip(self.plan.passes, self.shapes[1:], strict=True)
        return sum(step.work.emitted * rows * columns for step, (rows, columns) in pairs)

    def height(self, strips_across: Int) -> Int:
        """A strip's output rows, which fill the card with one or a few whole waves of blocks.

        `strips_across` counts the strips that start at each row, in all the planes.
        """
        plan, rounded = self.plan, self.shapes[-1][0]
        length = ceil_div(plan.reduction.outs[plan.streamed], plan.elements.strips)
        at_once = self.estimate.block.assured(plan.card) * plan.card.multiprocessors * self.teams

        def in_waves(waves: int) -> Int:
            return ceil_div(length, most(waves * at_once // most(strips_across, 1), 1))

        height, enough = most(in_waves(1), max(plan.lag, _FEWEST_ROWS)), max(_HALOS_IN_A_STRIP * plan.lag, _FEWEST_ROWS)
        for waves in reversed(_WAVES):
            # This is the shorter height if that is enough, and otherwise the longer one.
            height = height - (height - in_waves(waves)) * least(in_waves(waves) // enough, 1)
        return round_up(most(least(height, length), 1) + plan.lag, rounded) - plan.lag

    def _round(self) -> tuple[float, float]:
        """One thread's instructions in a round, and its warp's transactions in L1 and shared memory."""
        plan, traits, strips = self.plan, traits_of(self.plan.reduction), self.plan.elements.strips
        entering, _, finishing = traits.instructions
        (rows, columns), loaded = self.shapes[-1], self.rows * plan.layers
        is_guarded = not plan.elements.fills and any(axis.is_padded for axis in plan.reduction.axes)
        entering = 1 if plan.elements.is_raw else entering + (plan.reduction.element_bytes < 4) + 2 * is_guarded
        instructions: float = (
            _ROUND_INSTRUCTIONS + loaded * self.columns * entering + rows * columns * strips * (finishing + 1)
        )
        views, transactions = plan.reduction.stored_view, 0.0
        sides = (
            (plan.reduction.sources.values(), loaded, self.columns, views[-2].pitch),
            ([store.tensor for store in plan.reduction.stores], rows, columns, plan.reduction.outs[-1]),
        )
        for tensors, count, length, pitch in sides:
            is_aligned = not isinstance(pitch, int) or pitch % run_length(length) == 0
            for tensor in tensors:
                accesses = length / per_access(tensor.dtype, run_length(length)) if is_aligned else 2 * length
                instructions += count * strips * (_ROW_INSTRUCTIONS + accesses)
                transactions += count * strips * accesses * math.ceil(length * tensor.dtype.nbytes * WARP / LINE_BYTES)
        for step, exchange, (rows, columns) in zip(plan.passes, self.exchanges, self.shapes[1:], strict=True):
            slots = plan.card.float64_slots if step.types[-1].nbytes == 8 and step.types[-1].is_float() else 1
            instructions += step.work.instructions * rows * columns * slots
            instructions += step.keeps_rows * step.work.carried_words * columns * max(1 - rows / max(plan.lag, 1), 0)
            for dtype in exchange.types if exchange and exchange.neighbours else ():
                assert exchange
                lengths = [length for _, length in set(exchange.pieces(dtype).values())]
                stored = per_access(dtype, run_length(exchange.columns))
                accesses = exchange.rows * exchange.layers * (len(lengths) + exchange.columns / stored)
                instructions += accesses
                transactions += accesses * max(exchange.columns * dtype.nbytes / 4, 1)
        return instructions, transactions

    @functools.cached_property
    def estimate(self) -> Estimate:
        plan, (instructions, transactions) = self.plan, self._round()
        usual, length = max(_HALOS_IN_A_STRIP * plan.lag, _USUAL_ROWS), plan.reduction.outs[plan.streamed]
        height = min(usual, length / plan.elements.strips) if isinstance(length, int) else usual
        rounds, warps = math.ceil((height + plan.lag) / self.shapes[-1][0]), self.threads // WARP
        outputs = height * plan.elements.strips * self.width * self.teams
        read = rounds * self.rows * plan.layers * plan.elements.strips * self.columns * self.teams * self.team
        moved: float = read * sum(tensor.dtype.nbytes for tensor in plan.reduction.sources.values())
        moved += outputs * sum(store.tensor.dtype.nbytes for store in plan.reduction.stores)
        counts = (rounds * instructions + 60) * warps, rounds * transactions * warps, moved, rounds
        return tile_estimate(plan.reduction, outputs, Block(self.threads, self.registers, self.shared_bytes, *counts))
