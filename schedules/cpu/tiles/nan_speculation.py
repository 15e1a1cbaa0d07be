"""Speculates that a tile holds no NaN, because a maximum that keeps NaN takes two instructions more.

The short form sets the processor's invalid-operation flag when it meets a NaN. So a tile is first computed with
it, and computed again with the exact form only if that flag is set.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hidet.ir import dtypes, expr

from ...ir.builder import negated
from ...ir.expressions import call
from ...ir.integers import Int
from ...ir.monoid import Monoid
from ...window import Axis
from ..kernel import CpuFunction
from ..vectors.lanes import Lanes, Row
from .tile import Rows

_UNLESS_NAN = {"maximum": "maximum_unless_nan", "minimum": "minimum_unless_nan"}
_OF_SCREENED = {short: f"{name}_of_screened" for name, short in _UNLESS_NAN.items()}


def _in_form(monoid: Monoid, forms: Mapping[str, str]) -> Monoid | None:
    """The cheaper monoid, if `combine` is one of the primitives that have such a form."""
    combined = monoid.combined[0]
    if len(monoid.combined) > 1 or not monoid.types[0].is_float() or not isinstance(combined, expr.Call):
        return None
    name = forms.get(combined.func_var.name)
    return replace(monoid, combined=(call(name, *combined.args),)) if name else None


def screening(lanes: Lanes, source: Rows) -> tuple[Lanes, Rows]:
    """For a pass that combines each element many times, and nothing but elements and the identity.

    An instruction set may then raise the flag as each element is read, for whatever its fastest extreme gets wrong.
    """
    if (monoid := _in_form(lanes.monoid, _OF_SCREENED)) is None:
        return lanes, source

    def row(coords: Sequence[Int]) -> Row:
        read = source.row(coords)
        return lambda *place: tuple(lanes.builder.var("x", x.type, call("screened", x)) for x in read(*place))

    return Lanes(lanes.kernel, monoid, lanes.count, lanes.unrolled), replace(source, row=row)


class NanSpeculation:
    """Create it before a kernel's loop over items. After one item has met a NaN, the rest use only the exact form."""

    def __init__(self, kernel: CpuFunction, windows: Sequence[tuple[Monoid, Sequence[Axis]]]) -> None:
        self._kernel, self._exact = kernel, [monoid for monoid, _ in windows]
        short = [
            _in_form(monoid, _UNLESS_NAN) if any(axis.max_taps() != 1 for axis in axes) else None
            for monoid, axes in windows
        ]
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
