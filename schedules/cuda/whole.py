"""Global windows: warp and block reductions. Large planes are cut into chunks, so a few still fill the card.

How a plane is divided depends on its size alone, never on the batch, so results repeat exactly.
"""

from __future__ import annotations

from functools import partial

from ..access import Access, load_state, store_state
from ..analysis.windows import only_reduction
from ..expressions import Expr, State, call
from ..integers import Int, ceil_div, is_exactly, least, most, power_of_two_from, round_up
from ..ir import all_of, c_type, carrier, choose, stored_type
from ..reduction import Reduction
from ..stage import Stage, require
from ..window import Whole, channel_count, spatial
from .kernel import THREADS, WARP, Candidate, CudaKernel, run_length, run_type
from .warps import fold_shared, fold_shuffles, lanes_for

_CHUNK = 16384
_MAX_CHUNKS = 512
_BLOCK_WIDE = 4096  # from this size on, a whole block shares a chunk
_LONGEST_RUN = 8


def _load_run(access: Access, source: Expr, offset: Int, length: int) -> Expr:
    builder, dtype = access.builder, stored_type(source)
    address, run = builder.offset_pointer("address", source, offset), builder.var("run", run_type(dtype, length))
    with builder.when(length == 1 or call("is_aligned", source)):
        builder.assign(run, call(f"load_run<{length}>", address))
    if length > 1:
        with builder.otherwise():
            builder.assign(
                run, call(f"run_of<{c_type(dtype)}>", *(call("load<1>", address + n) for n in range(length)))
            )
    return run


def _fold_run(access: Access, plane: Expr, at: Int, length: int) -> State:
    runs = {source: _load_run(access, source, access.source_offset(plane, [at]), length) for source in access.sources}

    def element(lane: int, source: Expr) -> Expr:
        return access.builder.var("x", carrier(stored_type(source)), call(f"element<{lane}>", runs[source]))

    return access.combine_all([access.element(plane, [at + n], partial(element, n)) for n in range(length)])


class _Kernel:
    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.kernel = reduction, CudaKernel("whole")
        self.size, self.channels = reduction.axes[0].size, channel_count(reduction.axes)
        self.is_contiguous = is_exactly(self.channels, 1)
        self.longest_run = min(run_length([tensor.dtype for tensor in reduction.sources.values()]), _LONGEST_RUN)
        self.run = choose(self.size % self.longest_run == 0, self.longest_run, 1)
        # Channels side by side in a block.
        self.across = min(power_of_two_from(self.channels), WARP) if isinstance(self.channels, int) else WARP
        self.chunk = round_up(most(_CHUNK // self.across, ceil_div(self.size, _MAX_CHUNKS)), self.longest_run)
        self.chunks = ceil_div(self.size, self.chunk)
        partials = choose(self.chunks > 1, reduction.planes * self.chunks * self.channels, 0)
        self.partials = [self.kernel.workspace(dtype, partials) for dtype in reduction.monoid.types]

    def _write(self, access: Access, plane: Expr, channel: Int, total: State) -> None:
        access.write(plane, [0, channel][: len(access.axes)], total)

    def _fold_share(self, access: Access, place: tuple[Expr, Int], first: Int, stop: Int, step: Int, run: int) -> State:
        """One thread's runs: from `first` to `stop`, `step` apart."""
        (plane, channel), builder = place, access.builder

        def read(number: Int) -> State:
            at = builder.let("at", first + number * step)
            return _fold_run(access, plane, at, run) if self.is_contiguous else access.read(plane, [at, channel])

        bound = ceil_div(least(self.chunk, self.size), step)
        return access.fold(ceil_div(most(stop - first, 0), step), read, bound, unroll=4 if self.is_contiguous else 8)

    def _fold_chunks(self) -> None:
        planes, across, channel_groups = self.reduction.planes, self.across, ceil_div(self.channels, self.across)
        group = THREADS
        if self.is_contiguous:
            group = lanes_for(ceil_div(self.size, self.run), choose(self.size >= _BLOCK_WIDE, THREADS, WARP))
        builder, block, thread = self.kernel.launch(ceil_div(planes * self.chunks * channel_groups * group, THREADS))
        access, group = Access(builder, self.reduction), builder.let("group", group)
        item, member = builder.split("item", builder.let("number", block * THREADS + thread), [0, group])
        plane, part, channel_group = builder.split(
            "item", item, [0, builder.let("chunks", self.chunks), channel_groups]
        )
        start, stop = (
            builder.let("start", part * self.chunk),
            builder.let("stop", least((part + 1) * self.chunk, self.size)),
        )
        total, channel = access.accumulator(), channel_group * across + member % across
        active = all_of(plane < planes, self.is_contiguous or channel < self.channels)
        for run in sorted({1, self.longest_run}) if self.is_contiguous else [1]:
            with builder.when(all_of(active, not self.is_contiguous or self.run == run)):
                first, step = start + member // across * run, group // across * run
                builder.assign_state(total, self._fold_share(access, (plane, channel), first, stop, step, run))
        with builder.when(group == THREADS):
            fold_shared(access, total, thread, WARP if self.is_contiguous else across)
        if self.is_contiguous:
            fold_shuffles(access, total, group)
        with builder.when(all_of(active, member < across)):
            with builder.when(self.chunks > 1):
                store_state(builder, self.partials, (plane * self.chunks + part) * self.channels + channel, total)
            with builder.when(self.chunks == 1):
                self._write(access, plane, channel, total)

    def _fold_partials(self) -> None:
        chunks, channels = self.chunks, self.channels
        with self.kernel.each_element(choose(chunks > 1, self.reduction.planes * channels, 0)) as (builder, index):
            access, (plane, channel) = Access(builder, self.reduction), builder.split("item", index, [0, channels])

            def read(part: Int) -> State:
                return load_state(builder, self.partials, (plane * chunks + part) * channels + channel)

            self._write(access, plane, channel, access.fold(chunks, read, unroll=16))

    def build(self) -> CudaKernel:
        self._fold_chunks()
        if not is_exactly(self.chunks, 1):
            self._fold_partials()
        return self.kernel


def whole_planes(stage: Stage, architecture: str) -> list[Candidate]:
    reduction = only_reduction(stage)
    require([type(axis) for axis in spatial(reduction.axes)] == [Whole], "the window is not the whole plane")
    require(reduction.monoid.commutative, "the reducer does not commute")
    return [Candidate("tree", 1.0, lambda: _Kernel(reduction).build())]
