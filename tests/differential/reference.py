"""What a drawn call should give, worked out one window at a time. It shares no code with graph_ops.

Floats are computed in long doubles, whose range holds the square of any float64. Integers are exact.
"""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np

PADDING, CONSTANT = -1, -2  # in place of a tap's index
_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def rolling_taps(size, length, mode, begin, step):
    """For each output along one axis, the index of each tap."""
    pads = begin, length - 1 - begin
    if mode == "valid":
        return sliding_taps(size, length, step)
    if mode in _NUMPY_MODES:
        indices = np.pad(np.arange(size), pads, _NUMPY_MODES[mode])
    else:
        indices = np.pad(np.arange(size), pads, constant_values=PADDING if mode == "shrink" else CONSTANT)
    return [indices[at : at + length] for at in range(0, size, step)]


def sliding_taps(size, length, stride, dilation=1, pad=0, rounds_up=False):
    room = size + 2 * pad - (length - 1) * dilation - 1
    count = (-(-room // stride) if rounds_up else room // stride) + 1
    count -= rounds_up and (count - 1) * stride >= size + pad
    places = (at * stride - pad + dilation * np.arange(length) for at in range(max(count, rounds_up)))
    return [np.where((each >= 0) & (each < size), each, PADDING) for each in places]


def bin_taps(size, bins):
    return [np.arange(at * size // bins, -(-(at + 1) * size // bins)) for at in range(bins)]


def _quantile(values, q, method):
    ordered, place = sorted(values), (len(values) - 1) * q
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    if method in ("lower", "higher", "nearest"):
        return {"lower": low, "higher": high, "nearest": ordered[round(place)]}[method]
    share = 0.5 if method == "midpoint" else place % 1
    return low + (high - low) * (Fraction(share) if isinstance(low, int) else share) if low != high else low


def _centred(values, weights):
    if isinstance(values[0], int):  # the differences of 64-bit integers are exact
        values = [value - values[0] for value in values]
    values = np.array(values, np.longdouble)
    values -= values[np.argmax(weights)]
    return values - (weights * values).sum() / weights.sum()


def _spread(how, inputs, weights, ddof):
    """Also returns the size that its rounding errors are in proportion to."""
    a, b = _centred(inputs[0], weights), _centred(inputs[-1], weights)
    product, size = (weights * a * b).sum(), np.sqrt((weights * a * a).sum() * (weights * b * b).sum())
    if how == "corr":
        return product / size, 1
    divisor = max(weights.sum() ** 2 - ddof * (weights**2).sum(), np.longdouble(0)) / weights.sum()
    return (np.sqrt(product / divisor), 0) if how == "std" else (product / divisor, size / divisor)


def _shape_moment(how, values):
    """With pandas' corrections for bias, and its results for equal values."""
    n, centred = len(values), _centred(values, np.ones(len(values), np.longdouble))
    second, third, fourth = ((centred**power).mean() for power in (2, 3, 4))
    if n < 3 + (how == "kurt") or not second:
        return math.nan if n < 3 + (how == "kurt") else -3 * (how == "kurt"), 0
    if how == "skew":
        return third / second**1.5 * math.sqrt(n * (n - 1)) / (n - 2), 100
    return ((n * n - 1) * fourth / second**2 - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3)), 1000


def _statistic(call, inputs, weights, places, centre):
    """The statistic of the taps that count, and the size that its rounding errors are in proportion to."""
    how, values, options = call.how, inputs[0], call.options
    if how == "count" or (how == "sum" and not values):
        return len(values), 0
    if how == "prod":
        return math.prod(values), 0
    if how in ("first", "last"):
        return values[-(how == "last")], 0
    if how in ("argmax", "argmin"):
        nans = [place for place, value in zip(places, values, strict=True) if value != value]
        return nans[0] if nans else places[values.index({"argmax": max, "argmin": min}[how](values))], 0
    if any(value != value for each in inputs for value in each):
        return math.nan, 0
    if how == "ruggedness":
        return sum((value - centre[0]) ** 2 for value in values), 0
    if how == "rank":
        others = [value for value, place in zip(values, places, strict=True) if place != centre[2]]
        rank = 1 + sum((value < centre[0]) + (value == centre[0]) / 2 for value in others)
        return rank if centre[1] and centre[0] == centre[0] else math.nan, 0
    if how in ("skew", "kurt"):
        return _shape_moment(how, values)
    if how == "mad":
        values = [*map(np.longdouble, values)]
        median = _quantile(values, 0.5, "linear")
        return _quantile([abs(value - median) for value in values], 0.5, "linear"), max(map(abs, values))
    if how in ("max", "min", "range"):
        return {"max": max(values), "min": min(values), "range": max(values) - min(values)}[how], 0
    if how in ("median", "quantile"):
        return _quantile(values, options.get("q", 0.5), options.get("method", "linear")), max(map(abs, values))
    if how == "mode":
        return min(Counter(values).items(), key=lambda pair: (-pair[1], pair[0]))[0], 0
    if how in ("sum", "mean") and weights is None and all(isinstance(value, int) for value in values):
        return Fraction(sum(values), len(values) if how == "mean" else 1), 0
    weights = np.array(inputs[1] if how == "weighted_mean" else weights or [1] * len(values), np.longdouble)
    if how in ("var", "std", "cov", "corr"):
        return _spread(how, inputs, weights, options.get("ddof", 0))
    terms, total = weights * np.array(values, np.longdouble), 1 if how == "sum" else weights.sum()
    return terms.sum() / total, abs(terms).sum() / abs(total)


def _numbers(array):
    is_whole = array.dtype.kind in "biu"
    flat = array.astype(np.uint8 if array.dtype == bool else array.dtype if is_whole else np.float64).ravel()
    return (
        flat.tolist()
        if is_whole
        else [*(array.ravel() if array.dtype == np.longdouble else flat.astype(np.longdouble))]
    )


def expected(call, arrays):
    """Two arrays of objects: the results, with None where there are too few taps, and the sizes of their terms."""
    shape, options = arrays[0].shape, call.options
    numbers = [_numbers(np.broadcast_to(array, shape)) for array in arrays]
    cval = options.get("cval", 0)
    fills = [cval if isinstance(each[0], int) and isinstance(cval, int) else np.longdouble(cval) for each in numbers]
    counts = (np.broadcast_to(options.get("where", True), shape) & ~np.broadcast_to(call.mask, shape)).ravel()
    fewest = options.get("min_count", 1)
    fewest = fewest * (fewest > 1) if call.how == "count" else max(fewest, call.how not in ("sum", "prod"))
    results, sizes = (np.zeros([*map(len, call.taps)], object) for _ in range(2))
    for at, window in zip(np.ndindex(results.shape), itertools.product(*call.taps), strict=True):
        grids = np.stack([grid.ravel() for grid in np.meshgrid(*window, indexing="ij")])
        flat, is_constant = np.ravel_multi_index(grids, shape, "clip"), (grids == CONSTANT).any(0)
        is_real = call.footprint & ~(grids == PADDING).any(0) & (is_constant | counts[flat])
        places = np.flatnonzero(is_real).tolist()
        taps = [
            [fill if is_constant[n] else each[flat[n]] for each, fill in zip(numbers, fills, strict=True)]
            for n in places
        ]
        if options.get("skipna"):
            kept = [all(value == value for value in tap) for tap in taps]
            places, taps = ([*itertools.compress(each, kept)] for each in (places, taps))
        inputs = [[tap[number] for tap in taps] for number in range(len(arrays))]
        inputs = [each if len(set(map(type, each))) < 2 else [*map(np.longdouble, each)] for each in inputs]
        weights, own = call.weights, call.centre
        if call.axis is None:
            centre = numbers[0][flat[own]], counts[flat[own]], own
        else:
            weights, row = weights and weights[at[call.axis]], np.ravel_multi_index(at, shape, "clip")
            centre = numbers[0][row], counts[row], [*flat, row].index(row)
        weights = None if weights is None else [*weights[places]]
        with np.errstate(all="ignore"):
            results[at], sizes[at] = (
                _statistic(call, inputs, weights, places, centre) if len(taps) >= fewest else (None, 0)
            )
    return results, sizes


def _as_long_double(value):
    is_fraction = isinstance(value, Fraction)
    return np.longdouble(value.numerator) / value.denominator if is_fraction else np.longdouble(value)


def as_floats(results, missing=math.nan):
    return np.array([_as_long_double(missing if each is None else each) for each in results.flat]).reshape(
        results.shape
    )
