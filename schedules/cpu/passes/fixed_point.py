"""The weighted mean of bytes in 16-bit lanes, which are twice as many as float32's.

An element has 7 bits after the point, and a weight 15. Each tap is off by at most 2^-8 of a unit for rounding its
product, and as much for rounding its weight. So with few enough taps, the result is within one unit after its own
rounding, and a flat region keeps its value.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from hidet.ir import dtypes, expr

from ...analysis.reduction import Feature, WindowReduction
from ...analysis.windows import only_reduction
from ...instruction_sets import Processor
from ...ir.expressions import Expr, call, called, rewrite, substitute, uses, walk, without_casts
from ...ir.monoid import Monoid
from ...ir.stage import Stage, require, with_values
from ...ir.stencil import Weighing
from ...nodes import cast
from ..kernel import CpuFunction
from ..tiles.loop import pass_rule
from .stencils import in_strips

_ELEMENT_ONE, _WEIGHT_ONE = 1 << 7, 1 << 15
_MOST_TAPS = 62  # along all the axes together


def _quantised(reduction: WindowReduction, weighing: Weighing) -> tuple[Weighing, int]:
    """The same weights, scaled to add up to 1. Also returns how many there are."""
    assert reduction.stencil
    stencil, weight = reduction.stencil, cast(next(iter(weighing.weights.values())), dtypes.float64)
    numbers = [stencil.numbers[axis] for axis in stencil.axes_of(weighing)]
    taps = [*itertools.product(*(range(reduction.axes[axis].kernel) for axis in stencil.axes_of(weighing)))]
    require(len(taps) <= _MOST_TAPS, "so many taps would round too much")
    total = functools.reduce(expr.Add, (substitute([weight], dict(zip(numbers, tap, strict=True)))[0] for tap in taps))
    scaled = call("minimum", weight / total * float(_WEIGHT_ONE) + 0.5, float(_WEIGHT_ONE - 1))
    value, factor = (expr.Var(hint, dtypes.int16) for hint in ("shared", "weight"))
    formula = call("multiply_q15", factor, value)
    return Weighing((value,), {factor: cast(scaled, dtypes.int16)}, (formula,), is_linear=True), len(taps)


@pass_rule(25)
def fixed_point(stage: Stage, processor: Processor) -> CpuFunction:
    reduction = only_reduction(stage, Feature.STENCIL)
    stencil, (source, tensor) = reduction.stencil, next(iter(reduction.sources.items()))
    require(any(called(node) == "rounded_mean" for node in walk(reduction.results)), "it is not a rounded mean")
    is_of_bytes = tensor.dtype.nbytes == 1 and without_casts(reduction.element[0]) is source
    require(is_of_bytes and stencil and stencil.footprint is None, "it is not a mean of bytes under weights")
    require(processor.vector_bytes > 16, "the processor has no such multiplication")
    assert stencil
    quantised = [_quantised(reduction, weighing) for weighing in stencil.weighings]
    require(0 < sum(taps for _, taps in quantised) <= _MOST_TAPS, "so many taps would round too much")
    monoid = Monoid.of([dtypes.int16.zero], lambda a, b: [expr.Add(*a, *b)], commutative=True)
    mean: Expr = call("multiply_q15", monoid.left[0], _WEIGHT_ONE // _ELEMENT_ONE)
    results = rewrite(reduction.results, lambda node, _: mean if called(node) == "rounded_mean" else None)
    require(not uses(results, reduction.monoid.left), "another result needs the exact total")
    stencil = replace(stencil, weighings=tuple(weighing for weighing, _ in quantised), padding=monoid.identity)
    element, stores = (cast(source, dtypes.int16) * _ELEMENT_ONE,), with_values(reduction.stores, results)
    kernel = in_strips(replace(reduction, monoid=monoid, element=element, stencil=stencil, stores=stores), processor)
    kernel.order.append("in fixed point")
    return kernel
