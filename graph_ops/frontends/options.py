"""Checks the arguments that belong to particular statistics, for `rolling`, `coarsen` and `pool` alike."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.reducers.order_statistics import METHODS
from graph_ops.definitions.requests import Reduction
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.checks import as_python, choice

_QUANTILES, _SPREADS = ("median", "quantile"), ("var", "std", "cov")


class StatisticOptions(NamedTuple):
    q: Any = None
    method: Any = "linear"
    ddof: Any = 0
    fill: Any = None
    inputs: int = 1
    has_where: bool = False  # it follows the inputs, and any mask

    def _refuse_unless(self, is_used: bool, name: str, users: tuple[str, ...]) -> None:
        if not is_used and (value := getattr(self, name)) != self._field_defaults[name]:
            raise ArgumentError(f"{name} is {value!r}, but it is only for {', '.join(map(repr, users))}")

    def added_to(self, reduction: Reduction, other_dtypes: Sequence[str]) -> Reduction:
        if self.fill is not None and not isinstance(self.fill, numbers.Real):
            raise ArgumentTypeError(f"fill is {self.fill!r}; it must be a number")
        fill: Any = self.fill
        if fill is not None:  # adding zero makes -0.0 the same key as 0.0
            fill = int(fill) if isinstance(fill, numbers.Integral) else float(fill) + 0.0
        reduction = reduction._replace(other_dtypes=tuple(other_dtypes), has_where=self.has_where, fill=fill)
        q, name = self.q, reduction.name
        self._refuse_unless(name == "quantile", "q", ("quantile",))
        self._refuse_unless(name in _QUANTILES, "method", _QUANTILES)
        self._refuse_unless(name in _SPREADS, "ddof", _SPREADS)
        if name == "quantile" and (not isinstance(q, numbers.Real) or isinstance(q, bool) or not 0 <= float(q) <= 1):
            raise ArgumentError(f"q is {q!r}; it must be one number from 0 to 1")
        if not isinstance(self.ddof, numbers.Real) or not math.isfinite(self.ddof):
            raise ArgumentError(f"ddof is {self.ddof!r}; it must be a finite number")
        reduction = reduction._replace(method=choice("method", self.method, METHODS), ddof=float(self.ddof) or 0)
        return reduction if q is None else reduction._replace(argument=float(q))


NO_OPTIONS = StatisticOptions()


def options_of(q: Any, method: Any, ddof: Any, fill: Any = None) -> StatisticOptions:
    if q is None and fill is None and type(method) is str and method == "linear" and type(ddof) is int and not ddof:
        return NO_OPTIONS
    fill = fill.item() if isinstance(fill, np.generic) else as_python(fill)
    return StatisticOptions(as_python(q), method, as_python(ddof), math.nan if fill != fill else fill)
