"""A maximum that keeps NaN takes three instructions, and one that may drop it takes one.

The short one sets the processor's invalid-operation flag when it meets a NaN. So a tile is first
computed with it, and computed again with the exact one only if the flag is then set.
"""

from __future__ import annotations

from dataclasses import replace

from hidet.ir import expr

from ..expressions import call
from ..monoid import Monoid

_UNLESS_NAN = {"maximum": "maximum_unless_nan", "minimum": "minimum_unless_nan"}


def assuming_no_nan(monoid: Monoid) -> Monoid | None:
    """The cheaper monoid, if `combine` is one of the primitives that have such a form."""
    combined = monoid.combined[0]
    if len(monoid.combined) > 1 or not monoid.types[0].is_float() or not isinstance(combined, expr.Call):
        return None
    name = _UNLESS_NAN.get(combined.func_var.name)
    return replace(monoid, combined=(call(name, *combined.args),)) if name else None
