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

_USERS = {"q": ("quantile",), "method": ("median", "quantile"), "ddof": ("var", "std", "cov")}


class StatisticOptions(NamedTuple):
    q: Any = None
    method: Any = "linear"
    ddof: Any = 0
    fill: Any = None
    inputs: int = 1
    has_where: bool = False  # it follows the inputs, and any mask

    def for_each(self, how: Any) -> list[tuple[Any, StatisticOptions]]:
        """Each of several statistics, with only the options that are for it."""
        names = list(how) if isinstance(how, (list, tuple)) else [how]
        if not names or self.q == () or not all(isinstance(name, str) for name in names):
            raise ArgumentError(
                f"how is {how!r} and q is {self.q!r}; a list must hold names or numbers, and at least one"
            )
        found = []
        for name in names:
            unused = [
                option for option, users in _USERS.items() if name not in users and any(n in users for n in names)
            ]
            own = self._replace(**{option: self._field_defaults[option] for option in unused})
            found += [(name, own._replace(q=q)) for q in (own.q if isinstance(own.q, tuple) else [own.q])]
        return found

    def added_to(self, reduction: Reduction, other_dtypes: Sequence[str]) -> Reduction:
        if self.fill is not None and not isinstance(self.fill, numbers.Real):
            raise ArgumentTypeError(f"fill is {self.fill!r}; it must be a number")
        fill: Any = self.fill
        if fill is not None:  # adding zero makes -0.0 the same key as 0.0
            fill = int(fill) if isinstance(fill, numbers.Integral) else float(fill) + 0.0
        reduction = reduction._replace(other_dtypes=tuple(other_dtypes), has_where=self.has_where, fill=fill)
        q, name = self.q, reduction.name
        for option, users in _USERS.items():
            if name not in users and (value := getattr(self, option)) != self._field_defaults[option]:
                raise ArgumentError(f"{option} is {value!r}, but it is only for {', '.join(map(repr, users))}")
        if name == "quantile" and (not isinstance(q, numbers.Real) or isinstance(q, bool) or not 0 <= float(q) <= 1):
            raise ArgumentError(f"q is {q!r}; it must be a number from 0 to 1, or a list of those")
        if not isinstance(self.ddof, numbers.Real) or not math.isfinite(self.ddof):
            raise ArgumentError(f"ddof is {self.ddof!r}; it must be a finite number")
        reduction = reduction._replace(method=choice("method", self.method, METHODS), ddof=float(self.ddof) or 0)
        return reduction if q is None else reduction._replace(argument=float(q))


NO_OPTIONS = StatisticOptions()


def options_of(q: Any, method: Any, ddof: Any, fill: Any = None) -> StatisticOptions:
    if q is None and fill is None and type(method) is str and method == "linear" and type(ddof) is int and not ddof:
        return NO_OPTIONS
    fill = fill.item() if isinstance(fill, np.generic) else as_python(fill)
    q = tuple(q) if isinstance(q := as_python(q), list) else q
    return StatisticOptions(q, method, as_python(ddof), math.nan if fill != fill else fill)


def are_several(how: Any, options: StatisticOptions) -> bool:
    return isinstance(how, (list, tuple)) or isinstance(options.q, tuple)
