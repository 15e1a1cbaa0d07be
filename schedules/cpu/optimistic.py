"""A maximum that keeps NaN takes three instructions, and one that may drop it takes one.

The short one sets the processor's invalid-operation flag when it meets a NaN. So a tile is first
computed with it, and computed again with the exact one only if the flag is then set.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hidet.ir import dtypes, expr

from ..analysis.reduction import Reduction
from ..expressions import call
from ..ir import negated
from ..monoid import Monoid
from .kernel import CpuKernel

_UNLESS_NAN = {"maximum": "maximum_unless_nan", "minimum": "minimum_unless_nan"}


def _assuming_no_nan(monoid: Monoid) -> Monoid | None:
    """The cheaper monoid, if `combine` is one of the primitives that have such a form."""
    combined = monoid.combined[0]
    if len(monoid.combined) > 1 or not monoid.types[0].is_float() or not isinstance(combined, expr.Call):
        return None
    name = _UNLESS_NAN.get(combined.func_var.name)
    return replace(monoid, combined=(call(name, *combined.args),)) if name else None


class Attempts:
    """Made before a kernel's loop over items. Once an item has met a NaN, the rest go straight to the exact form."""

    def __init__(self, kernel: CpuKernel, siblings: Sequence[Reduction]) -> None:
        self._kernel, self._exact = kernel, [reduction.monoid for reduction in siblings]
        short = [_assuming_no_nan(r.monoid) if any(a.max_taps() != 1 for a in r.axes) else None for r in siblings]
        self._short = [own or exact for own, exact in zip(short, self._exact, strict=True)]
        self._hopeful = kernel.builder.var("hopeful", dtypes.boolean, call("can_notice_nan")) if any(short) else False

    def run(self, compute: Callable[[Sequence[Monoid]], None]) -> None:
        kernel, builder = self._kernel, self._kernel.builder
        if self._hopeful is not False:
            with builder.when(self._hopeful):
                compute(self._short)
                builder.assign(self._hopeful, expr.LogicalNot(call("met_nan")))
        kernel.scratch_bytes = 0  # both versions lay scratch out alike, so they share its set-up
        kernel.passes.clear()
        with builder.when(negated(self._hopeful)):
            compute(self._exact)
