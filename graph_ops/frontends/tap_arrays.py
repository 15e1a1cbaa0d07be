"""Reads the `footprint` or `weights` of a call, and puts the weights where its input is."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import Array
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends import array_kinds, dispatch
from graph_ops.frontends.array_kinds import is_cupy, is_torch, kind_of, like
from graph_ops.frontends.taps import TapArguments, WeightFacts, as_numpy, read_footprint

_SCALE_FREE = ("mean", "var", "std")  # scaling the weights does not change these
_MODERATE_EXPONENT = 100  # a product of weights within 2 ** ±this is far from the ends of float32's range
_SMALLEST_TAIL = 2.0**-120
_SMALL_TOTAL = 2.0**12
_WHOLE_SUMS = (0, 2**4, 2**7, 2**8, 2**15)
_REMEMBERED_BYTES = 1 << 12


def weights_like(x: Any, weights: Sequence[Any]) -> list[Any]:
    """The arrays of weights, in a kind that goes with the input's. Those in host memory stay there."""
    if type(x := like(x)) is np.ndarray:
        return [as_numpy("weights", each) for each in weights]
    if is_torch(x):
        return [dispatch.for_torch().as_weights(each, x) for each in weights]
    if kind_of(x) == "hidet":
        raise ArgumentTypeError("the input is a hidet tensor, which cannot take weights")
    return [each if is_cupy(each) and is_cupy(x) else as_numpy("weights", each) for each in weights]


def _weight_arrays(weights: Any, x: Any) -> list[Any]:
    if isinstance(weights, Mapping):
        raise ArgumentTypeError(f"weights names {list(weights)}, but only xarray has named dimensions; use a tuple")
    is_separable = isinstance(weights, tuple) and not all(isinstance(each, numbers.Number) for each in weights)
    if isinstance(weights, list) and weights and all(getattr(each, "ndim", 0) == 1 for each in weights):
        raise ArgumentError(
            f"weights is a list of {len(weights)} arrays of one dimension, which may mean two things; pass "
            "tuple(weights) for one array along each axis, or np.stack(weights) for the rows of one kernel"
        )
    arrays = [array_kinds.given("weights", each) for each in (weights if is_separable else [weights])]
    if is_torch(like(x)) and dispatch.for_torch().is_compiling():
        arrays = weights_like(x, arrays)
    else:
        arrays = [each if is_torch(each) or is_cupy(each) else as_numpy("weights", each) for each in arrays]
    shapes = [tuple(each.shape) for each in arrays]
    if is_separable and any(len(shape) != 1 for shape in shapes):
        raise ArgumentError(f"weights is a tuple of arrays with the shapes {shapes}; each must have one dimension")
    if any(0 in shape for shape in shapes):
        raise ArgumentError(f"weights has shape {shapes[0] if len(shapes) == 1 else shapes}; it must not be empty")
    return arrays


def _with_unit_peak(weights: Any) -> Any:
    """Scales the weights by a power of two, which is exact, so that the largest magnitude is from 1 up to 2.

    No product or sum of them then leaves the range of the data's own type. Nothing is read back from a GPU.
    """
    if is_torch(weights):
        return dispatch.for_torch().with_unit_peak(weights)
    weights = weights.astype(np.float64, copy=False)
    return np.ldexp(weights, 1 - np.frexp(abs(weights).max())[1])


def _whole_sums(arrays: Sequence[Array]) -> tuple[int, ...]:
    """Each bound is one of a few classes, so that other weights seldom need another kernel."""
    positive, negative = 1.0, 0.0
    for weights in (each.astype(np.float64) for each in arrays):
        if not (weights.any() and (weights == np.floor(weights)).all()):
            return ()
        above, below = float(weights.clip(0).sum()), -float(weights.clip(None, 0).sum())
        positive, negative = positive * above + negative * below, positive * below + negative * above
    bounds = [next((bound for bound in _WHOLE_SUMS if total <= bound), None) for total in (positive, negative)]
    return () if None in bounds else tuple(bound or 0 for bound in bounds)


def _facts(arrays: Sequence[Array]) -> WeightFacts:
    are_positive, is_extreme, total, least = True, False, 1.0, 1.0
    for weights in arrays:
        sizes = np.abs(weights, dtype=np.float64)
        peak, lowest = float(sizes.max()), float(weights.min())
        is_extreme = is_extreme or abs(math.frexp(peak)[1]) > _MODERATE_EXPONENT / len(arrays)
        least *= lowest if lowest > 0 else float(sizes.min(initial=1, where=sizes > 0))
        are_positive, total = are_positive and lowest > 0 and peak < math.inf, total * peak * weights.size
    return WeightFacts(are_positive, total <= _SMALL_TOTAL, is_extreme, least < _SMALLEST_TAIL, _whole_sums(arrays))


def _holds_integers(x: Any) -> bool:
    if is_torch(like(x)):
        return not x.is_floating_point()
    return getattr(getattr(x, "dtype", None), "kind", "") in ("i", "u")


def read_taps(
    size_name: str, size: Any, footprint: Any, weights: Any, x: Any, how: Any
) -> tuple[TapArguments, list[Any]]:
    """Exactly one of the three must be given, and not `size`. Also returns the arrays of weights."""
    given = [
        name
        for name, argument in ((size_name, size), ("footprint", footprint), ("weights", weights))
        if argument is not None
    ]
    if len(given) != 1:
        found = f"{' and '.join(given)} are" if given else "none is"
        raise ArgumentError(f"give one of {size_name}, footprint and weights; {found} given")
    if footprint is not None:
        read = dispatch.for_torch().constant_footprint if is_torch(like(x)) else read_footprint
        return TapArguments("footprint", *read(array_kinds.given("footprint", footprint))), []
    arrays = _weight_arrays(weights, x)
    names = how if isinstance(how, (list, tuple)) else [how]
    is_scale_free = all(isinstance(name, str) and name in _SCALE_FREE for name in names)
    if all(type(each) is np.ndarray and each.nbytes <= _REMEMBERED_BYTES for each in arrays):
        is_exact = isinstance(how, str) and how == "sum" and _holds_integers(x)
        return _remembered(
            tuple([(each.tobytes(), each.dtype, each.shape) for each in arrays]), is_scale_free, is_exact
        )
    return _examined(arrays, is_scale_free)


@memo.remembered
def _remembered(
    contents: tuple[tuple[bytes, Any, Any], ...], is_scale_free: bool, is_exact: bool
) -> tuple[TapArguments, list[Any]]:
    """Examining a few weights takes longer than filtering a small image."""
    arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in contents]
    taps, arrays = _examined(_factored(*arrays) if is_exact and len(arrays) == 1 else arrays, is_scale_free)
    return taps, [np.ndarray(each.shape, each.dtype, each.tobytes()) for each in arrays]  # so they are converted once


def _factored(weights: Array) -> list[Array]:
    """Whole weights that are a column times a row, as Sobel's are, give the same sums of integers with fewer taps."""
    if weights.ndim != 2 or min(weights.shape) == 1 or not _whole_sums([weights]):
        return [weights]
    whole = weights.astype(np.int64)
    row = whole[abs(whole).sum(axis=1).argmax()]
    row, place = row // np.gcd.reduce(row), abs(row).argmax()
    column = whole[:, place] // row[place]
    return [column, row] if (np.outer(column, row) == whole).all() else [weights]


def _examined(arrays: list[Any], is_scale_free: bool) -> tuple[TapArguments, list[Any]]:
    if is_scale_free:
        arrays = [*map(_with_unit_peak, arrays)]
    shape, on_host = tuple(length for each in arrays for length in each.shape), []
    for each in arrays:  # weights on a GPU are not looked at, since that would wait for it
        if type(each) is np.ndarray or (is_torch(each) and dispatch.for_torch().can_read(each)):
            on_host.append(as_numpy("weights", each))
    facts = _facts(on_host) if len(on_host) == len(arrays) else WeightFacts()
    return TapArguments("weights", shape, "", len(arrays), facts), arrays
