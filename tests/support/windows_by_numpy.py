"""`rolling` and `coarsen` by their rules, one window at a time, with exact arithmetic for integers."""

import itertools
import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graph_ops.definitions.dtypes import numpy_dtype

HOWS = ("max", "min", "sum", "mean", "var", "std")
MODES = ("shrink", "reflect", "mirror", "nearest", "wrap", "constant")
_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def values(random, shape, dtype):
    """Integers cover their whole range, with many at its ends."""
    if dtype == "bool":
        return random.random(shape) < 0.5
    if "int" not in dtype:
        return random.standard_normal(shape).astype(numpy_dtype(dtype))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = random.integers(low, high, shape, dtype, endpoint=True)
    return np.where(random.random(shape) < 0.3, np.array([low, high], dtype)[random.integers(2)], x)


def _statistic(how, taps):
    if how in ("max", "min"):
        return math.nan if any(tap != tap for tap in taps) else {"max": max, "min": min}[how](taps)
    if how in ("var", "std"):
        return getattr(np, how)(np.array(taps, np.float64))
    total = sum(taps)
    return total if how == "sum" else Fraction(total, len(taps)) if isinstance(total, int) else total / len(taps)


def _reduced(x, how, windows, skipna, min_count):
    """`x` holds Python numbers, and None for a tap that does not count. So does the result."""
    result = np.empty([len(own) for own in windows], object)
    for at, window in zip(np.ndindex(result.shape), itertools.product(*windows), strict=True):
        taps = [tap for tap in np.ravel(x[window]) if tap is not None and not (skipna and tap != tap)]
        result[at] = _statistic(how, taps) if len(taps) >= min_count else None
    return result


def _as_objects(x):
    data = np.ma.getdata(x)
    numbers = data.astype(np.float64 if "float" in data.dtype.name else np.uint8 if data.dtype == bool else data.dtype)
    return np.where(np.ma.getmaskarray(x), None, numbers.astype(object))


def rolled(x, how, sizes, mode="shrink", cval=0, align="center", skipna=False, min_count=1):
    pads = [(k // 2, (k - 1) // 2) if align == "center" else (k - 1, 0) for k in sizes]
    objects = _as_objects(x)
    if mode in _NUMPY_MODES:
        padded = objects.ravel()[np.pad(np.arange(x.size).reshape(x.shape), pads, _NUMPY_MODES[mode])]
    else:
        padded = np.full([n + k - 1 for n, k in zip(x.shape, sizes, strict=True)], cval, object)
        padded[...] = None if mode == "shrink" else cval
        padded[tuple(slice(begin, begin + n) for (begin, _), n in zip(pads, x.shape, strict=True))] = objects
    windows = [[slice(at, at + k) for at in range(n)] for n, k in zip(x.shape, sizes, strict=True)]
    return _reduced(padded, how, windows, skipna, min_count)


def tap_table(x, footprint, axes, mode="shrink", origin=0, step=1, cval=0):
    """Each window's taps along a new last axis, in the footprint's order. Those that are not real are masked."""
    table = np.ma.array(x, np.float64 if x.dtype.kind == "f" else None, mask=np.ma.getmaskarray(x))
    mode, origin, step = (np.broadcast_to(own, len(axes)) for own in (mode, origin, step))
    for number in sorted(range(len(axes)), key=lambda number: mode[number] == "shrink"):
        axis, length, pads = axes[number], footprint.shape[number], [(0, 0)] * x.ndim
        pads[axis] = length // 2 + origin[number], (length - 1) // 2 - origin[number]
        if mode[number] in _NUMPY_MODES:
            table = table.take(np.pad(np.arange(x.shape[axis]), pads[axis], _NUMPY_MODES[mode[number]]), axis)
        else:
            mask = np.pad(table.mask, pads, constant_values=mode[number] == "shrink")
            table = np.ma.array(np.pad(table.data, pads, constant_values=cval), mask=mask)
    kept = tuple(slice(None, None, step[axes.index(axis)] if axis in axes else 1) for axis in range(x.ndim))
    data, mask = (
        sliding_window_view(own, footprint.shape, axes)[kept][..., footprint] for own in (table.data, table.mask)
    )
    return np.ma.array(data, mask=mask)


def coarsened(x, how, factors, boundary="keep", skipna=False, min_count=1):
    stops = [n - n % k * (boundary == "trim") for n, k in zip(x.shape, factors, strict=True)]
    windows = [[slice(at, at + k) for at in range(0, n, k)] for n, k in zip(stops, factors, strict=True)]
    return _reduced(_as_objects(x), how, windows, skipna, min_count)


def assert_matches(actual, exact, scale=1):
    """`scale` is the size of the terms that were rounded."""
    assert actual.shape == exact.shape
    is_missing, data = np.equal(exact, None), np.ma.getdata(actual)
    if isinstance(actual, np.ma.MaskedArray):
        np.testing.assert_array_equal(np.ma.getmaskarray(actual), is_missing)
    if "float" not in data.dtype.name:
        assert data[~is_missing].tolist() == [round(value) for value in exact[~is_missing]]  # ties go to even
        return
    error = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}[data.dtype.name]
    expected = np.where(is_missing, math.nan, exact).astype(np.float64)
    np.testing.assert_allclose(data.astype(np.float64), expected, error, error * scale)
