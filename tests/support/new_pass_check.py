"""A script for a copy of the source that has the manual's new pass: it must serve every border, view and layout."""

from dataclasses import replace

import hidet  # noqa: F401  (so that the compiler runs here, and meets the rule that is added below)
import numpy as np
from graph_ops._schedules.analysis.windows import only_reduction
from graph_ops._schedules.cpu import source
from graph_ops._schedules.cpu.passes.tap_by_tap import TapByTap
from graph_ops._schedules.cpu.tiles.loop import Chain, Tiling, full_lanes, in_tiles
from scipy import ndimage

import graph_ops
from graph_ops.frontends.arrays import arguments
from graph_ops.runtime import pieces, plan

VIEWS = {
    "dense": lambda x: x[..., 0].copy(),
    "channels last": lambda x: x,
    "transposed": lambda x: x[..., 0].copy().T,
    "cropped and upside down": lambda x: x[..., 0].copy()[-2:1:-1, 3:-2],
    "reversed channels": lambda x: x[..., 2::-1],
    "every other column": lambda x: x[:, ::2, 1],
}
MODES = "shrink", "reflect", "mirror", "nearest", "wrap", "constant"


def as_two_passes(stage, processor):
    """A maximum over 5x5 is one over 3x3, twice."""
    reduction = only_reduction(stage)
    window = TapByTap([replace(axis, kernel=3, begin=1, end=1) for axis in reduction.axes], reduction.monoid)
    chain = Chain.of(reduction, window, lanes := full_lanes(reduction, processor))
    elements, _, results = chain.passes
    return in_tiles([replace(chain, passes=[elements, window, window, results])], Tiling([1, 8, 2 * lanes]), processor)


def noting_launches(self, *arguments, **options):
    status = run(self, *arguments, **options)
    launched.extend([self] * (status is plan.RunStatus.DONE))
    return status


def check(x, size, mode, rule):
    launched.clear()
    actual = graph_ops.rolling(x, "max", size, axes=(0, 1), mode=mode, cval=90)
    expected = ndimage.maximum_filter(x, size, mode=mode.replace("shrink", "nearest"), cval=90, axes=(0, 1))
    np.testing.assert_array_equal(actual, expected)
    assert launched and all(own.kernel.current[0].rules == [rule] for own in launched)


print(graph_ops.__file__)
launched, run, plan.Plan.run = [], plan.Plan.run, noting_launches
plan.SMALL_BYTES = pieces.SMALL_BYTES = arguments.SMALL_BYTES = 0  # or views would be copied
image = np.random.default_rng(0).integers(0, 100, (70, 150, 4)).astype(np.float32)
for view, mode in zip(VIEWS.values(), MODES, strict=True):
    check(view(image), 3, mode, "tap_by_tap")
check(VIEWS["reversed channels"](image), 3, "shrink", "tap_by_tap")
source.RULES = (as_two_passes,)
check(VIEWS["dense"](image), 5, "shrink", "as_two_passes")
