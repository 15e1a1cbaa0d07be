"""Windows that repeat: each thread computes a patch of outputs in registers.

Patches read the tensors directly (`direct`), from copies of whole small planes (`staged`), or in several passes over a
tile (`tiled`). All combine in the same order, so the cost model may choose freely among them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import reductions_of
from ...ir.integers import product
from ...ir.stage import Stage, require
from ..cost import GpuModel
from ..emit.patterns import pattern_of
from ..kernel import PLAIN_ORDER, Candidate, Offer
from ..search import direct, staged, tiled
from ..search.estimates import other_plane_classes

LONGEST_KERNEL = 128
_MOST_AXES, _FEW_CHANNELS = 4, 7
_SHORTEST_LONG_WINDOW = 16
_MOST_KEYS = 100  # in registers of 32 bits
_MOST_STENCIL_TAPS = 125


def _has_few_channels(reduction: WindowReduction) -> bool:
    """Whether there are too few channels to fill a vector load, as in a colour image, and they can join the rows."""
    if not reduction.merges_channels(_FEW_CHANNELS):
        return False
    return bool(reduction.sizes[-1] % 4 and reduction.axes[-2].slides and reduction.axes[-2].stride == 1)


def _candidates(siblings: Sequence[WindowReduction]) -> list[Candidate]:
    found = [*direct.candidates(siblings), *staged.candidates(siblings)]
    return found if Feature.SELECTION in siblings[0].features else [*found, *tiled.candidates(siblings)]


def register_tiles(stage: Stage, card: GpuModel) -> Offer:
    siblings = reductions_of(stage, *set(Feature) - {Feature.CENTRED})
    if all(map(_has_few_channels, siblings)):
        siblings = tuple(sibling.with_channels_in_rows() for sibling in siblings)
    first, axes = siblings[0], [axis for sibling in siblings for axis in sibling.axes]
    require(all(axis.is_periodic for axis in axes), "the windows do not repeat")
    require(len(first.axes) <= _MOST_AXES, "there are too many axes")
    require(len(siblings) == 1 or not any(sibling.stencil for sibling in siblings), "siblings have stencils")
    if Feature.SELECTION in first.features:
        is_small = len(siblings) == 1 and product(axis.kernel for axis in axes) <= 4 * _MOST_KEYS
        words = max(first.monoid.types[1].nbytes // 4, 1)
        require(is_small and first.footprint().sum() * words <= _MOST_KEYS, "the window's keys do not fit in registers")
    elif first.stencil and not first.stencil.is_separable:
        require(product(axis.kernel for axis in axes) <= _MOST_STENCIL_TAPS, "the stencil is too large to unroll")
    lines = [pattern_of(axis, first.monoid) for axis in axes]
    require(max(max(line.kernel, line.period) for line in lines) <= LONGEST_KERNEL, "an axis is too long to unroll")
    candidates = _candidates(siblings)
    require(candidates, "no patch fits in registers, and no tile in shared memory without reading its input many times")
    by_planes = []
    # A long window takes a tile, and one of the wrong size is mostly halo or mostly empty.
    is_long = product(line.kernel for line in lines[: len(first.axes)]) >= _SHORTEST_LONG_WINDOW
    if is_long and not first.features and not any(axis.is_static or not axis.slides for axis in first.axes):
        for name, condition in other_plane_classes(first):
            sized = [replace(sibling, plane_class=name) for sibling in siblings]
            if sized_candidates := _candidates(sized):
                by_planes.append((condition, Offer(PLAIN_ORDER, sized_candidates, sized[0], has_variants=False)))
    return Offer(PLAIN_ORDER, candidates, first, by_planes=by_planes)
