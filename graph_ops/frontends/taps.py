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
from graph_ops.definitions.windows import MAX_ATTRIBUTE, footprint_text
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


class TapArguments(NamedTuple):
    """A footprint, or what is known of the weights apart from their values."""

    name: str  # of the argument
    shape: tuple[int, ...]
    footprint: str = ""
    arrays: int = 0  # of weights: one for all the axes, or else one for each
    is_positive: bool = False

    def check_rank(self, rank: int) -> None:
        if len(self.shape) != rank:
            given = f"{self.arrays} arrays" if self.arrays > 1 else f"shape {self.shape}"
            raise ArgumentError(
                f"{self.name} has {given}; it must have one dimension for each of the {rank} pooled axes"
            )

    def added_to(self, request: Request, dimensions: Sequence[int], dtype: str) -> Request:
        """`dimensions` are the window's that these lie along. The request's parameters must include the weights."""
        if self.footprint:
            footprint = _transposed(self.footprint, self.shape, tuple(dimensions))
            return request._replace(window=request.window._replace(footprint=footprint))
        if not self.arrays:
            return request
        name, axes = request.reduction.name, [tuple(dimensions)] if self.arrays == 1 else [(n,) for n in dimensions]
        if name and name not in WEIGHTED_STATISTICS:
            known = ", ".join(map(repr, WEIGHTED_STATISTICS))
            raise ArgumentError(f"weights is given, but {name!r} has no weighted form; only {known} and reducers do")
        # Only an integer's mean gains from knowing the signs. Otherwise a change of sign must not change the kernel.
        is_convex = self.is_positive and name == "mean" and dtype not in FLOATS
        reduction = request.reduction._replace(weights=self.arrays, is_convex=is_convex)
        return request._replace(reduction=reduction, weight_axes=(*[None] * (request.parameters - self.arrays), *axes))


def _transposed(footprint: str, shape: tuple[int, ...], dimensions: tuple[int, ...]) -> str:
    """The footprint with its dimensions in rising order."""
    bits = np.frombuffer(footprint.encode(), np.uint8).reshape(shape)
    return bits.transpose(np.argsort(dimensions)).tobytes().decode()


def as_numpy(name: str, value: Any) -> Array:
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
