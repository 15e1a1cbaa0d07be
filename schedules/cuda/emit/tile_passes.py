"""A thread block computes a tile in several passes of patches, which hand on their totals in shared memory.

Each pass stores its halo too, with the identity outside the input, so only the first pass checks bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hidet.ir import dtypes, expr
from hidet.ir.type import DataType

from ...ir.builder import Builder
from ...ir.expressions import Expr
from ...ir.integers import Int, ceil_div, flatten, product
from ...shared.access import Access
from ..kernel import LaunchSequence, largest_index, shared_out, split
from ..search.direct import store_run_of
from .patch import Patch, PatchShape, Place, input_taps, pitches_of
from .patterns import early_outputs, first_origin, pattern_of
from .runs import TapLoader, pointer_into, run_length
from .traits import traits_of

_UNROLLED_TURNS = 4


@dataclass(frozen=True)
class TilePass:
    shape: PatchShape
    counts: tuple[int, ...]  # how many patches a tile has along each axis
    load_run: int
    skew: int  # extra columns before the first needed one, which keep the first pass's loads aligned
    is_light: bool  # whether its loop over jobs is short enough to unroll

    @property
    def covers(self) -> list[int]:
        return [count * extent for count, extent in zip(self.counts, self.shape.extents, strict=True)]


@dataclass(frozen=True)
class BlockTiling:
    planes: int
    extents: tuple[int, ...]
    threads: int
    chains: Sequence[Sequence[TilePass]]  # each sibling's passes

    def arenas(self) -> dict[tuple[int, int, DataType], int]:
        """The length of each shared array. There are two sets, which the passes write alternately."""
        lengths: dict[tuple[int, int, DataType], int] = {}
        for chain in self.chains:
            for number, step in enumerate(chain[:-1]):
                for key in _arenas_of(step, number):
                    lengths[key] = max(lengths.get(key, 0), self.planes * product(step.covers))
        return lengths


def _arenas_of(step: TilePass, number: int) -> list[tuple[int, int, DataType]]:
    return [(number % 2, part, dtype) for part, dtype in enumerate(traits_of(step.shape.reduction).kept_types)]


class _BlockTile:
    def __init__(self, tiling: BlockTiling, kernel: LaunchSequence) -> None:
        self.tiling, self.kernel = tiling, kernel
        siblings = [chain[0].shape.reduction for chain in tiling.chains]
        self.planes, rows = siblings[0].planes, zip(siblings[0].axes, tiling.extents, strict=True)
        self.tiles = [ceil_div(axis.out + early_outputs(axis), extent) for axis, extent in rows]
        counts = [ceil_div(self.planes, tiling.planes), *self.tiles]
        index_type = kernel.index_type(largest_index(siblings))
        self.builder, block, self.thread = kernel.launch(product(counts), tiling.threads, index_type)
        group, *numbers = split(self.builder, block, counts)
        self.first = self.builder.let("first", expr.Cast(group, dtypes.int64) * tiling.planes, dtypes.int64)
        self.starts = [self.builder.let("start", n * extent) for n, extent in zip(numbers, tiling.extents, strict=True)]
        self.arenas = {key: self.builder.array("arena", key[2], n, shared=True) for key, n in tiling.arenas().items()}

    def _in_arenas(self, step: TilePass, number: int, local_plane: Int, offsets: Sequence[Int]) -> list[Expr]:
        offset = self.builder.let("offset", flatten([local_plane, *offsets], [1, *step.covers]))
        return [pointer_into(self.builder, self.arenas[key], offset) for key in _arenas_of(step, number)]

    def _place(
        self, access: Access, chain: Sequence[TilePass], plane: Int, numbers: Sequence[Int], corner: Sequence[Int]
    ) -> Place:
        step, origin, origins = chain[0], [], []
        for index, axis in enumerate(access.axes):
            line, stride = pattern_of(axis, access.monoid), step.shape.steps[index]
            low = first_origin(axis) - (sum(later.skew for later in chain) if index == len(numbers) - 1 else 0)
            origin.append(self.builder.let("origin", line.travel(self.starts[index]) + numbers[index] * stride + low))
            last_tile = line.travel((self.tiles[index] - 1) * self.tiling.extents[index])
            origins.append((low, low + last_tile + (step.counts[index] - 1) * stride))
        return Place(plane, origin, corner, origins)

    def _job(
        self, chain: Sequence[TilePass], number: int, local_plane: Int, plane: Int, numbers: Sequence[Int]
    ) -> None:
        builder, step, shape = self.builder, chain[number], chain[number].shape
        access, local = Access(builder, shape.reduction), [n * e for n, e in zip(numbers, shape.extents, strict=True)]
        rows = zip(access.axes, self.starts, local, strict=True)
        corner = [builder.let("corner", start + at - early_outputs(axis)) for axis, start, at in rows]
        if number == 0:
            place = self._place(access, chain, plane, numbers, corner)
            planes = [(source, plane) for source in access.sources]
            patch = Patch(access, shape, input_taps(access, place, planes, self.kernel.run(step.load_run)), place)
        else:
            before, origin = chain[number - 1], [n * stride for n, stride in zip(numbers, shape.steps, strict=True)]
            starts = self._in_arenas(before, number - 1, local_plane, [*origin[:-1], origin[-1] + step.skew])
            taps = TapLoader(builder, starts, pitches_of(before.covers), step.load_run, step.skew % step.load_run)
            patch = Patch(access, shape, taps, Place(plane, (), corner, ()))
        if number < len(chain) - 1:
            starts = self._in_arenas(step, number, local_plane, local)
            return patch.keep(starts, pitches_of(step.covers), run_length(shape.extents[-1]))
        covered = [
            (n - 1) * extent + last
            for n, extent, last in zip(self.tiles, self.tiling.extents, step.covers, strict=True)
        ]
        return patch.write(plane, corner, covered, self.kernel.run(store_run_of(shape)))

    def run(self, chain: Sequence[TilePass]) -> None:
        builder, tiling = self.builder, self.tiling
        for number, step in enumerate(chain):
            if len(chain) > 1 and (number or chain is not tiling.chains[0]):
                builder.do("barrier")
            jobs, unroll = tiling.planes * product(step.counts), _UNROLLED_TURNS if step.is_light else 1
            with shared_out(builder, self.thread, tiling.threads, jobs, unroll) as job:
                local_plane, *numbers = _coordinates(builder, job, [tiling.planes, *step.counts])
                plane = builder.let("plane", self.first + local_plane, dtypes.int64)
                with builder.when(tiling.planes == 1 or plane < self.planes):
                    self._job(chain, number, local_plane, plane, numbers)


def _coordinates(builder: Builder, job: Int, extents: Sequence[int]) -> list[Int]:
    """The coordinates of a job that is known to be in range."""
    found = iter(split(builder, job, [extent for extent in extents if extent > 1] or [1]))
    return [builder.let("at", next(found)) if extent > 1 else 0 for extent in extents]


def build(tiling: BlockTiling, kernel: LaunchSequence) -> None:
    tile = _BlockTile(tiling, kernel)
    for chain in tiling.chains:
        tile.run(chain)
