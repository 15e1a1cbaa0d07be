"""Reads the `footprint=` and `weights=` arguments, for `rolling` and `pool` alike, and makes Gaussian weights."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import ALL, FLOATS, Array, dtype_name
from graph_ops.definitions.reducers.statistics import WEIGHTED_STATISTICS
from graph_ops.definitions.requests import Request
from graph_ops.definitions.windows import MAX_ATTRIBUTE, Window, footprint_text
from graph_ops.errors import ArgumentError, ArgumentTypeError, one_line
from graph_ops.frontends.array_kinds import is_cupy, is_torch


def gaussian(sigma: float, truncate: float = 4.0) -> Array:
    """The weights that `scipy.ndimage.gaussian_filter` uses along one axis. They add up to 1."""
    for name, value in (("sigma", sigma), ("truncate", truncate)):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ArgumentError(f"{name} is {value!r}; it must be a finite number from 0 up")
    radius = int(float(truncate) * float(sigma) + 0.5)
    if 2 * radius >= MAX_ATTRIBUTE:
        raise ArgumentError(f"sigma is {sigma!r} and truncate is {truncate!r}, which give too many weights")
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / float(sigma if radius else 1)) ** 2)
    normalised: Array = weights / weights.sum()
    return normalised


class WeightFacts(NamedTuple):
    """What the values of weights in host memory show. Nothing is known of those on a GPU, or in a traced program."""

    are_positive: bool = False
    are_small: bool = False  # see `Reduction.has_small_weights`
    are_extreme: bool = False  # the largest is too large or too small for float32
    have_tiny_tails: bool = False  # the smallest is, which matters where the others are left out
    whole_sums: tuple[int, ...] = ()  # see `Reduction.whole_weights`


class TapArguments(NamedTuple):
    """A footprint, or what is known of the weights apart from their values."""

    name: str  # of the argument
    shape: tuple[int, ...]
    footprint: str = ""
    arrays: int = 0  # of weights: one for all the axes, or else one for each
    facts: WeightFacts = WeightFacts()

    def check_rank(self, rank: int) -> None:
        if len(self.shape) != rank:
            given = f"{self.arrays} arrays" if self.arrays > 1 else f"shape {self.shape}"
            raise ArgumentError(
                f"{self.name} has {given}; it must have one dimension for each of the {rank} pooled axes"
            )

    def with_footprint(self, window: Window, dimensions: Sequence[int]) -> Window:
        """`dimensions` are the window's that these lie along."""
        return window._replace(footprint=self.footprint and _transposed(self.footprint, self.shape, tuple(dimensions)))

    def with_weights(self, request: Request, dimensions: Sequence[int], dtype: str) -> Request:
        """The request's parameters must include the weights."""
        if not self.arrays:
            return request
        name, axes = request.reduction.name, [tuple(dimensions)] if self.arrays == 1 else [(n,) for n in dimensions]
        if name and name not in WEIGHTED_STATISTICS:
            known = ", ".join(map(repr, WEIGHTED_STATISTICS))
            raise ArgumentError(f"weights is given, but {name!r} has no weighted form; only {known} and reducers do")
        # Each fact is passed on only where it changes the arithmetic, so that new weights seldom need a new kernel.
        facts, is_whole = self.facts, request.reduction.result_dtype not in ("", *FLOATS)
        may_lose_taps = request.reduction.skips_taps or any(
            a is not None and a.begin + a.end for a in request.window.axes
        )
        needs_tails = facts.have_tiny_tails and may_lose_taps and name != "sum"
        reduction = request.reduction._replace(
            weights=self.arrays,
            is_convex=facts.are_positive and name == "mean" and dtype not in FLOATS,
            has_small_weights=facts.are_small and name == "sum" and is_whole,
            whole_weights=facts.whole_sums if name == "sum" and dtype not in FLOATS else (),
            has_extreme_weights=bool(name) and (facts.are_extreme or needs_tails),
        )
        return request._replace(reduction=reduction, weight_axes=(*[None] * (request.parameters - self.arrays), *axes))


def _transposed(footprint: str, shape: tuple[int, ...], dimensions: tuple[int, ...]) -> str:
    """The footprint with its dimensions in rising order."""
    bits = np.frombuffer(footprint.encode(), np.uint8).reshape(shape)
    return bits.transpose(np.argsort(dimensions)).tobytes().decode()


def as_numpy(name: str, value: Any) -> Array:
    if type(value) is np.ndarray and dtype_name(value) in ALL:
        return value
    if is_torch(value):
        value = value.detach().float().cpu() if dtype_name(value) == "bfloat16" else value.detach().cpu()
    try:
        array = np.asarray(value.get() if is_cupy(value) else value)
    except ValueError as error:
        advice = "; give separable weights as a tuple" * (name == "weights")
        raise ArgumentError(f"{name} is not a rectangular array{advice}: {one_line(error)}") from None
    if dtype_name(array) not in ALL:
        raise ArgumentTypeError(f"{name} has type {array.dtype}; it must hold real numbers or booleans")
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ArgumentTypeError(f"{name} is a masked array, whose mask would be lost; pass its .filled(0)")
    return array


def read_footprint(value: Any) -> tuple[tuple[int, ...], str]:
    """The shape, and the text unless the footprint is a whole box. As in SciPy, any nonzero element counts."""
    footprint = as_numpy("footprint", value) != 0
    if not footprint.any():
        raise ArgumentError(f"footprint has shape {footprint.shape} and no true element; a window needs at least one")
    return footprint.shape, "" if footprint.all() else footprint_text(footprint)
