"""Windows that repeat: each thread computes a box of outputs in registers.

Boxes read the tensors directly (`direct`), from copies of whole small planes (`staged`), or in several passes over a
tile (`tiled`). All combine in the same order, so the cost model may choose freely among them.
"""

from __future__ import annotations

from ..analysis.reduction import Reduction
from ..analysis.windows import reductions_of
from ..stage import Stage, require
from ..window import Sliding
from . import direct, staged, tiled
from .cost import Card
from .kernel import Offer
from .lines import is_periodic, line_of

LONGEST_KERNEL = 128
_MOST_AXES = 4


def _has_few_channels(reduction: Reduction) -> bool:
    """Too few to fill an access, as in a colour image, beside a window that can take them into its rows."""
    *pooled, channels = reduction.axes
    is_few = reduction.has_channels_in_rows and channels.size < 8 and channels.size % 4 != 0
    return is_few and isinstance(pooled[-1], Sliding) and pooled[-1].stride == 1 and not reduction.is_chosen_by_index


def register_tiles(stage: Stage, card: Card) -> Offer:
    siblings = reductions_of(stage, allow_chosen=True)
    if all(map(_has_few_channels, siblings)):
        siblings = tuple(sibling.with_channels_in_rows() for sibling in siblings)
    first, axes = siblings[0], [axis for sibling in siblings for axis in sibling.axes]
    require(all(map(is_periodic, axes)), "the windows do not repeat")
    require(len(first.axes) <= _MOST_AXES, "there are too many axes")
    lines = [line_of(axis, first.monoid) for axis in axes]
    require(max(max(line.kernel, line.period) for line in lines) <= LONGEST_KERNEL, "an axis is too long to unroll")
    candidates = [*direct.candidates(siblings), *staged.candidates(siblings), *tiled.candidates(siblings)]
    require(candidates, "no box fits in registers, and no tile in shared memory without reading its input many times")
    return Offer("an axis at a time", candidates, first)
