"""How the moments rule cuts each axis into groups, and a tile into jobs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ....analysis.reduction import WindowReduction
from ....ir.integers import ceil_div, product, replaced, round_up
from ....ir.moments import Moments
from ....ir.stencil import Weighing
from ....window import Axis
from ...cost import SECTOR_BYTES, WARP, Block, GpuModel
from ...emit.block_tile import grown, spans_of, tile_axes, tile_estimate, useful_outputs
from ...emit.tap_loop import VECTOR, TapLines
from ...kernel import Estimate

# A pivot that is the mean of one in this many of a window's taps is at most the root of this many deviations from the
# window's mean. Rounding errors grow by that factor.
CONDITION = 12
_HELD_WORDS = 64  # a job's totals
_LONGEST_JOB, _USUAL_JOB = 31, 9
_SHORTEST_LINE = 16  # fewer neighbouring threads than this go through shared memory to coalesce their accesses
_FEWEST_BLOCKS = 4  # in a core that is worth summing from the totals of blocks
_BANKS = 32
_SPARE_REGISTERS = 1.5


@dataclass(frozen=True)
class Scan:
    """One pass. A thread's *job* is a few groups of outputs along the tile's axis of this `number`."""

    number: int
    axis: Axis
    group: int
    groups: int
    lines: TapLines | None = None  # of a stencil, whose outputs each have their own pivot and visit every tap

    @staticmethod
    def of_stencil(reduction: WindowReduction, words: int) -> list[Scan]:
        """Separable weights take a pass for each axis, and any other stencil takes one."""
        stencil, axes = reduction.stencil, tile_axes(reduction)
        assert stencil
        kernels = [axis.kernel for axis in axes]
        pooled = [number for number, kernel in enumerate(kernels) if kernel > 1]
        outputs = min(max(_HELD_WORDS // (2 * words), 3) | 1, _USUAL_JOB)

        def scan(number: int, kernels: Sequence[int], weighing: Weighing | None) -> Scan:
            chunk = kernels[number] if kernels[number] <= _USUAL_JOB + 2 else 2 * VECTOR
            return Scan(number, axes[number], 1, outputs, TapLines(kernels, number, chunk, weighing, stencil.footprint))

        if stencil.is_separable:
            return [scan(n, replaced([1] * len(axes), n, kernels[n]), stencil.along(n - 1)) for n in pooled]
        return [scan(pooled[-1], kernels, next(iter(stencil.weighings), None))]

    @staticmethod
    def along(number: int, axis: Axis, words: int, has_gaps: bool) -> Scan:
        """It depends only on the window, as the results must. Odd lengths keep neighbouring jobs in different banks."""
        longest = min(max(_HELD_WORDS // words, 3), CONDITION + 1 if has_gaps else _LONGEST_JOB)
        group = min((axis.kernel - ceil_div(axis.kernel, CONDITION)) // axis.stride + 1, longest)
        group -= group % 2 == 0 and group > _USUAL_JOB
        return Scan(number, axis, group, max(min(_USUAL_JOB + 3, longest) // group, 1))

    @property
    def outputs(self) -> int:
        return self.group * self.groups

    @property
    def block(self) -> int:
        """The taps from one group's start to the next one's."""
        return self.group * self.axis.stride

    @property
    def blocks_in_core(self) -> int:
        """How many whole blocks of a long core are summed only once, for all the groups."""
        count = self.axis.kernel // self.block - 1
        return count if count >= _FEWEST_BLOCKS and self.groups == 1 and not self.lines else 0


@dataclass(frozen=True, eq=False)
class MomentsLayout:
    """`counts` are the jobs along each scanned axis of the tile, and the positions along each other one."""

    reduction: WindowReduction
    moments: Moments
    has_gaps: bool
    threads: int
    counts: tuple[int, ...]

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return tile_axes(self.reduction)

    @property
    def shares_pivots(self) -> bool:
        """Whether a group's outputs have the same pivots and the same count."""
        return not (self.has_gaps or self.reduction.stencil)

    @property
    def sums(self) -> int:
        """The values that a pass keeps for each output."""
        return self.moments.inputs + len(self.moments.pairs) if self.shares_pivots else self.moments.parts

    @functools.cached_property
    def scans(self) -> list[Scan]:
        words = self.sums * self.moments.precision.nbytes // 4
        if self.reduction.stencil:
            return Scan.of_stencil(self.reduction, words)
        return [Scan.along(n, axis, words, self.has_gaps) for n, axis in enumerate(self.axes) if axis.kernel > 1]

    @functools.cached_property
    def extents(self) -> list[int]:
        outputs = {scan.number: scan.outputs for scan in self.scans}
        return [count * outputs.get(number, 1) for number, count in enumerate(self.counts)]

    @functools.cached_property
    def spans(self) -> list[int]:
        return spans_of(self.axes, self.extents)

    def shape(self, passes: int) -> list[int]:
        """That of the tile after this many passes."""
        done = self.scans[passes - 1].number if passes else -1
        return [*self.extents[: done + 1], *self.spans[done + 1 :]]

    def jobs(self, scan: Scan) -> list[int]:
        return [*self.extents[: scan.number], self.counts[scan.number], *self.spans[scan.number + 1 :]]

    def blocks(self, scan: Scan) -> list[int]:
        """The shape of the blocks' totals."""
        jobs = self.jobs(scan)
        jobs[scan.number] += scan.blocks_in_core - 1
        return jobs

    def pitches(self, shape: Sequence[int], reader: Scan) -> list[int]:
        """A line is padded so that the next line's jobs go on in the banks where this line's ended."""
        inner = product(shape[reader.number + 1 :])
        length, used = (
            shape[reader.number] * inner,
            self.counts[reader.number] * reader.outputs * reader.axis.stride * inner,
        )
        length += (used - length) % _BANKS * (product(shape[: reader.number]) > 1 and length > 4 * _BANKS)
        outer = [length * product(shape[n + 1 : reader.number]) for n in range(reader.number)]
        return [*outer, *(product(shape[n + 1 :]) for n in range(reader.number, len(shape)))]

    @property
    def stages_input(self) -> bool:
        return bool(self.reduction.stencil or product(self.spans[self.scans[0].number + 1 :]) < _SHORTEST_LINE)

    @property
    def stages_output(self) -> bool:
        return bool(product(self.extents[self.scans[-1].number + 1 :]) < _SHORTEST_LINE)

    @functools.cached_property
    def shared_bytes(self) -> int:
        """Each pass's results take the place of its input, and the totals of its blocks lie after those."""
        size, phases = self.moments.precision.nbytes, []
        for passes, scan in enumerate(self.scans):
            shape = self.shape(passes)
            length = round_up(shape[0] * self.pitches(shape, scan)[0], 4)
            if passes:
                pivots = round_up(product(shape) // self.scans[passes - 1].group, 4) * self.shares_pivots
                values = length * self.sums + pivots * self.moments.inputs
            else:
                values = length * (self.moments.inputs + self.has_gaps) * self.stages_input
            blocks = round_up(product(self.blocks(scan)), 4) * self.moments.parts * bool(scan.blocks_in_core)
            phases.append((values + blocks) * size)
        results = sum(round_up(product(self.extents) * s.tensor.dtype.nbytes, 16) for s in self.reduction.stores)
        return int(max(*phases, results * self.stages_output, 16))

    @property
    def weights_bytes(self) -> int:
        return sum(scan.lines.stored_weights for scan in self.scans if scan.lines) * int(self.moments.precision.nbytes)

    def _job_instructions(self, passes: int, scan: Scan, slots: int) -> float:
        inputs, pairs = self.moments.inputs, len(self.moments.pairs)
        if lines := scan.lines:
            each: float = 3 * inputs + 3 * pairs + 1 if passes else 2 * (inputs + pairs + self.has_gaps)
            taps = product(lines.kernels) if lines.footprint is None else int(lines.footprint.sum())
            busy = round_up(product(self.jobs(scan)), WARP) / self.threads
            return float(busy) * float(
                taps * scan.outputs * each * slots + lines.chunks * (lines.chunk + scan.outputs) * (3 + passes) + 150
            )
        each = (
            (3 * inputs + 2 * pairs if passes else 2 * inputs + pairs) * slots + 4 * self.has_gaps + self.sums * 0.7 + 1
        )
        core = scan.axis.kernel - scan.block
        if scan.blocks_in_core:
            totals = ceil_div(product(self.blocks(scan)), self.threads) * scan.block
            core = totals + scan.axis.kernel % scan.block + 3 * scan.blocks_in_core
        return scan.groups * (each * (core + 2 * scan.block) + scan.group * self.sums * (slots + 1)) + 30

    @property
    def registers(self) -> float:
        """A job's totals, and the taps that the first pass loads at once."""
        first, words = self.scans[0], int(self.moments.precision.nbytes) / 4
        if first.lines:
            return 32 + words * 2 * first.outputs * self.sums
        loaded = min(first.axis.span(first.outputs), 2 * first.block + 3 * CONDITION) * (
            self.moments.inputs + self.has_gaps
        )
        return 24 + words * max(1.1 * max(scan.outputs for scan in self.scans) * self.sums, loaded + first.outputs)

    def estimate(self, card: GpuModel) -> Estimate:
        slots = card.float64_slots if self.moments.precision.nbytes == 8 else 1
        outputs, last, read = useful_outputs(self.axes, self.extents), self.scans[-1], product(self.spans)
        instructions = sum(self._job_instructions(passes, scan, slots) for passes, scan in enumerate(self.scans))
        instructions += last.outputs * (18 * slots + 8) + self.stages_input * read / self.threads * 8 + 60
        moved = (read + outputs) * self.reduction.element_bytes * self.moments.inputs
        moved *= 1 + SECTOR_BYTES / self.reduction.element_bytes / self.spans[-1]
        counts = instructions * self.threads / WARP, instructions * self.threads / WARP / 6, moved, 2
        return tile_estimate(
            self.reduction,
            outputs,
            Block(self.threads, min(self.registers, 255), self.shared_bytes + self.weights_bytes, *counts),
        )


def layout_for(
    reduction: WindowReduction, moments: Moments, has_gaps: bool, threads: int, most_bytes: int
) -> MomentsLayout | None:
    """The best tile in which no pass has more jobs than there are threads."""

    def merit(counts: list[int]) -> float:
        layout = MomentsLayout(reduction, moments, has_gaps, threads, tuple(counts))
        if any(product(layout.jobs(scan)) > threads for scan in layout.scans):
            return 0
        if layout.shared_bytes + layout.weights_bytes > most_bytes:
            return 0
        outputs = useful_outputs(layout.axes, layout.extents)
        loaded = product(layout.spans) * (1 + SECTOR_BYTES / reduction.element_bytes / layout.spans[-1])
        return float(outputs * (outputs / loaded) ** 0.5)

    counts = grown([1] * (len(reduction.axes) + 1), merit)
    layout = MomentsLayout(reduction, moments, has_gaps, threads, tuple(counts))
    spare = 1.1 if reduction.stencil else _SPARE_REGISTERS  # a loop that is not unrolled takes what it is estimated to
    return layout if merit(counts) and min(spare * layout.registers, 255) * threads <= 1 << 16 else None
