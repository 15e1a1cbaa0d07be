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
from graph_ops.frontends import dispatch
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


def weights_like(x: Any, weights: Sequence[Any]) -> list[Any]:
    """The arrays of weights, in the input's kind and on its device."""
    if is_torch(x):
        return [dispatch.for_torch().as_weights(each, x) for each in weights]
    if isinstance(x, np.ndarray):
        return [as_numpy("weights", each) for each in weights]
    return [each if is_cupy(each) else dispatch.as_array_like(x, as_numpy("weights", each)) for each in weights]


def _weight_arrays(weights: Any, x: Any) -> list[Any]:
    is_separable = isinstance(weights, tuple) and not all(isinstance(each, numbers.Number) for each in weights)
    arrays = list(weights) if is_separable else [weights]
    if is_torch(x) and dispatch.for_torch().is_compiling():
        arrays = weights_like(x, arrays)
    else:
        arrays = [each if is_torch(each) or is_cupy(each) else as_numpy("weights", each) for each in arrays]
    shapes = [tuple(each.shape) for each in arrays]
    if is_separable and any(len(shape) != 1 for shape in shapes):
        raise ArgumentError(f"weights is a tuple of arrays with the shapes {shapes}; each must have one dimension")
    if any(0 in shape for shape in shapes):
        raise ArgumentError(f"weights has shape {shapes[0] if len(shapes) == 1 else shapes}; it must not be empty")
    return arrays


def _is_moderate(weights: Array, factors: int) -> bool:
    """Whether the weights are positive, and no product or sum of them comes near the ends of float32's range."""
    return bool(2.0 ** (-100 / factors) < weights.min() and weights.max() < 2.0 ** (60 / factors))


def read_taps(size_name: str, size: Any, footprint: Any, weights: Any, x: Any) -> tuple[TapArguments, list[Any]]:
    """Exactly one of the three must be given, and not `size`. Also returns the arrays of weights."""
    given = [
        name for name, own in ((size_name, size), ("footprint", footprint), ("weights", weights)) if own is not None
    ]
    if len(given) != 1:
        found = f"{' and '.join(given)} are" if given else "none is"
        raise ArgumentError(f"give one of {size_name}, footprint and weights; {found} given")
    if footprint is not None:
        read = dispatch.for_torch().constant_footprint if is_torch(x) else read_footprint
        return TapArguments("footprint", *read(footprint)), []
    arrays = _weight_arrays(weights, x)
    # Weights on a GPU are not looked at, since that would wait for it.
    is_positive = all(type(each) is np.ndarray and _is_moderate(each, len(arrays)) for each in arrays)
    shape = tuple(length for each in arrays for length in each.shape)
    return TapArguments("weights", shape, "", len(arrays), is_positive), arrays
