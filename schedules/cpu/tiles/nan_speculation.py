"""Speculates that a tile holds no NaN, because a maximum that keeps NaN takes two instructions more.

The short form sets the processor's invalid-operation flag when it meets a NaN. So a tile is first computed with
it, and computed again with the exact form only if that flag is set.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hidet.ir import dtypes, expr

from ...ir.builder import negated
from ...ir.expressions import call
from ...ir.monoid import Monoid
from ...window import Axis
from ..kernel import CpuFunction

_UNLESS_NAN = {"maximum": "maximum_unless_nan", "minimum": "minimum_unless_nan"}


def _assuming_no_nan(monoid: Monoid) -> Monoid | None:
    """The cheaper monoid, if `combine` is one of the primitives that have such a form."""
    combined = monoid.combined[0]
    if len(monoid.combined) > 1 or not monoid.types[0].is_float() or not isinstance(combined, expr.Call):
        return None
    name = _UNLESS_NAN.get(combined.func_var.name)
    return replace(monoid, combined=(call(name, *combined.args),)) if name else None


class NanSpeculation:
    """Create it before a kernel's loop over items. After one item has met a NaN, the rest use only the exact form."""

    def __init__(self, kernel: CpuFunction, windows: Sequence[tuple[Monoid, Sequence[Axis]]]) -> None:
        self._kernel, self._exact = kernel, [monoid for monoid, _ in windows]
        short = [_assuming_no_nan(monoid) if any(a.max_taps() != 1 for a in axes) else None for monoid, axes in windows]
        self._short = [speculative or exact for speculative, exact in zip(short, self._exact, strict=True)]
        self._hopeful = kernel.builder.var("hopeful", dtypes.boolean, call("can_notice_nan")) if any(short) else False

    def attempts(self) -> Iterator[Iterator[Monoid]]:
        """Yields the windows' monoids for each form, inside the branch that computes it."""
        kernel, builder = self._kernel, self._kernel.builder
        in_use = kernel.scratch_bytes
        if self._hopeful is not False:
            with builder.when(self._hopeful):
                yield iter(self._short)
                builder.assign(self._hopeful, expr.LogicalNot(call("met_nan")))
        kernel.scratch_bytes = in_use  # both forms lay out their scratch alike, so they share its tables
        kernel.order.clear()
        with builder.when(negated(self._hopeful)):
            yield iter(self._exact)
