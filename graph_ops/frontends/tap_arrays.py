"""Reads the `footprint` or `weights` of a call, and puts the weights where its input is."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError
from graph_ops.frontends import dispatch
from graph_ops.frontends.array_kinds import is_cupy, is_torch
from graph_ops.frontends.taps import TapArguments, as_numpy, read_footprint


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
