"""Compute nodes for pooling over boxes: RoI pooling, RoIAlign and its gradient.

Along each axis, a bin has a list of taps, each a position and a weight. A bin's result combines every pair of those.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hidet.ir.compute import tensor_input

from graph_ops._schedules.generate import Definition
from graph_ops._schedules.nodes import (
    Expr,
    all_of,
    call,
    cast,
    checked,
    fold,
    grid,
    index_var,
    points_to,
    select,
    size_symbol,
    weighed,
    with_unguarded_reads,
    within,
)
from graph_ops._schedules.window import Int, ceil_div, least, most
from graph_ops.compiler.nodes.indexed import whole_number
from graph_ops.compiler.nodes.pooling import monoid_of
from graph_ops.definitions.dtypes import widened
from graph_ops.definitions.reducers.statistics import Extreme, Sum
from graph_ops.definitions.reducers.traced import TracedReducer
from graph_ops.definitions.specs import RegionSpec

_NOT_FINITE = "box {index} is not finite"
_NO_SUCH_IMAGE = "the batch index of box {index} is out of range; it must be from 0 to {last}"
_SPARE_SAMPLES = 2  # on each side of those that are estimated to lie in the image


class _BinTaps(NamedTuple):
    count: Int
    tap: Callable[[Expr], tuple[Expr, Expr]]  # the position and the weight, for a tap's number


def _clamped(value: Int, low: Int, high: Int) -> Int:
    return most(least(value, high), low)


class _Boxes:
    def __init__(self, spec: RegionSpec) -> None:
        self.count, self.batch, self.channels = map(size_symbol, ("boxes", "batch", "channels"))
        self._spec, self.sizes, self.wide = spec, [axis.size for axis in spec.axes], widened(spec.dtype)
        self.inputs = [tensor_input("rois", spec.box_dtype, [self.count, 4 + (not spec.has_indices)])]
        self.inputs += [tensor_input("indices", "int64", [self.count])] * spec.has_indices
        self._exact = "float64" if "float64" in (spec.dtype, spec.box_dtype) else "float32"

    def _field(self, box: Expr, number: int) -> Expr:
        """A corner's coordinate: x1, y1, x2 or y2."""
        return with_unguarded_reads([self.inputs[0][box, number + (not self._spec.has_indices)]])[0]

    def image_of(self, box: Expr) -> Expr:
        given = self.inputs[-1][box] if self._spec.has_indices else whole_number(call("floor", self.inputs[0][box, 0]))
        is_finite = all_of(*(call("abs", self._field(box, number)) < math.inf for number in range(4)))
        image = checked(
            checked(given, is_finite, box, 0, _NOT_FINITE), within(given, self.batch), box, self.batch, _NO_SUCH_IMAGE
        )
        return _clamped(image, 0, self.batch - 1)

    def _whole_pixels(self, box: Expr, axis: int, number: Expr) -> _BinTaps:
        """Caffe's bins. An empty one has a single tap of no weight, and so gives 0."""
        size, bins = self.sizes[axis], self._spec.bins[axis]
        start, stop = (whole_number(call("round", self._field(box, n - axis) * self._spec.scale)) for n in (1, 3))
        length = most(stop - start + 1, 1)
        low, high = (
            _clamped(start + edge, 0, size) for edge in (number * length // bins, ceil_div((number + 1) * length, bins))
        )
        return _BinTaps(most(high - low, 1), lambda tap: (least(low + tap, size - 1), cast(low < high, self.wide)))

    def _samples(self, box: Expr, axis: int, number: Expr) -> _BinTaps:
        """Each sample has two taps. The arithmetic is in torchvision's order, so the same samples lie in the image."""
        spec, size = self._spec, self.sizes[axis]

        def real(value: Int) -> Expr:
            return cast(value, self._exact)

        start, stop = (real(self._field(box, n - axis)) * spec.scale - 0.5 * spec.is_aligned for n in (1, 3))
        length = (stop - start if spec.is_aligned else call("maximum", stop - start, 1.0)) / float(spec.bins[axis])
        origin, samples = start + real(number) * length, spec.samples or whole_number(call("ceil", length))
        first, last = 0, samples
        if not spec.samples:  # a huge box then takes no longer than the image
            low, high = (whole_number((edge - origin) * real(samples) / length) for edge in (-1.0, real(size)))
            first = _clamped(low - _SPARE_SAMPLES, 0, samples - 1)
            last = _clamped(high + _SPARE_SAMPLES, first + 1, least(samples, first + 2 * (size + 4 * _SPARE_SAMPLES)))
        share = 1.0 if spec.kind == "align_max" else 1 / real(samples)

        def tap(at: Expr) -> tuple[Expr, Expr]:
            sample, side = first + (at >> 1), at & 1
            place = origin + (real(sample) + 0.5) * length / real(samples)
            is_inside = all_of(sample < samples, place >= -1.0, place <= real(size))
            place = select(is_inside, call("minimum", call("maximum", place, 0.0), real(size - 1)), 0.0)
            below = cast(place, "int64")
            weight = select(side > 0, place - real(below), 1.0 - (place - real(below)))
            return least(below + side, size - 1), cast(select(is_inside, weight * share, 0.0), self.wide)

        return _BinTaps(2 * (last - first), tap)

    def taps(self, box: Expr, axis: int, number: Expr) -> _BinTaps:
        return (self._whole_pixels if self._spec.kind == "max" else self._samples)(box, axis, number)


def region_definition(spec: RegionSpec, sizes: list[Expr]) -> Definition:
    boxes = _Boxes(spec)
    box, channel, *bins = map(index_var, ("box", "channel", "bin", "bin"))
    image_shape, pooled_shape = [boxes.batch, boxes.channels, *boxes.sizes], [boxes.count, boxes.channels, *spec.bins]
    lists, taps = [boxes.taps(box, axis, bins[axis]) for axis in (0, 1)], [index_var("tap") for _ in bins]
    (row, down), (column, across) = (each.tap(tap) for each, tap in zip(lists, taps, strict=True))
    monoid = monoid_of(TracedReducer.of(Extreme(True) if "max" in spec.kind else Sum(), [boxes.wide], spec.dtype))
    if spec.kind == "align_gradient":
        given, coords = (
            tensor_input("gradient", spec.dtype, pooled_shape),
            [*map(index_var, ("image", "row", "column"))],
        )
        lands = all_of(*map(points_to, (boxes.image_of(box), row, column), coords))
        share = select(lands, weighed(weighed(given[(box, channel, *bins)], down), across), 0)
        domain = {box: boxes.count, bins[0]: spec.bins[0], taps[0]: lists[0].count}
        (total,) = fold(monoid, domain | {bins[1]: spec.bins[1], taps[1]: lists[1].count}, [share])
        output = grid("result", image_shape, [coords[0], channel, *coords[1:]], total, boxes.wide)
    else:
        given = tensor_input("image", spec.dtype, image_shape)
        element = weighed(weighed(given[boxes.image_of(box), channel, row, column], down), across)
        (total,) = fold(monoid, {tap: each.count for tap, each in zip(taps, lists, strict=True)}, [element])
        output = grid("result", pooled_shape, [box, channel, *bins], total, spec.dtype)
    return Definition([given, *boxes.inputs], [output], [boxes.count, boxes.batch, boxes.channels, *sizes])
