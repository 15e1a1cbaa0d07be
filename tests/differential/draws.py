"""Draws whole calls: a statistic, a type, a window, a border, options, a layout and a container.

A new feature joins the differential test by being drawn here, and defined in `reference.py`.
"""

import functools
import math
import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import ragged_draws
import reference

import graph_ops
from graph_ops import scalar

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool")
WEIGHTED, PAIRED, SPREADS = ("sum", "mean", "var", "std"), ("cov", "corr", "weighted_mean"), ("var", "std", "cov")
REDUCERS, CENTRED = ("range", "ruggedness"), ("rank", "ruggedness")
STATISTICS = (
    *WEIGHTED * 2,
    *PAIRED,
    *("max", "min") * 2,
    "median",
    "quantile",
    "mode",
    "argmax",
    "argmin",
    "count",
    *("first", "last", "prod", "skew", "kurt", "rank", "mad"),
    *REDUCERS,
)
MODES = ("shrink", "valid", "reflect", "mirror", "nearest", "wrap", "constant")
LAYOUTS = ("dense", "dense", "fortran", "crop", "reversed", "strided", "swapped")
TABLES = ("pandas", "polars", "arrow")
CONTAINERS = ("numpy", "numpy", "numpy", "torch", "torch", "masked", "xarray", "dask", *TABLES)
_LENGTHS = (1, 2, 2, 3, 3, 3, 4, 5, 5, 7, 9, 12, 17, 40)


class Range(graph_ops.Reducer):
    """Stands for users' reducers."""

    dtypes = FLOATS

    def identity(self, dtype):
        return -math.inf, math.inf

    def map(self, x):
        return x, x

    def combine(self, earlier, later):
        return scalar.maximum(earlier[0], later[0]), scalar.minimum(earlier[1], later[1])

    def finish(self, state, count):
        return state[0] - state[1]


class Ruggedness(graph_ops.Reducer):
    """Stands for those that read the window's centre."""

    dtypes = FLOATS

    def identity(self, dtype):
        return 0

    def map(self, x, center):
        return (x - center) ** 2

    def combine(self, earlier, later):
        return earlier + later

    def finish(self, state, count):
        return state


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@dataclass
class Call:
    """`options` are the function's keywords. The reference reads the window from the last four fields instead."""

    seed: int
    function: str
    how: str
    dtypes: list
    shape: tuple
    container: str
    layout: str
    counts_as_large: bool  # its arrays are treated as large ones are: read in place, and in their memory's order
    options: dict = field(default_factory=dict)
    has_out: bool = False
    has_gradient: bool = False
    arrays: list = field(default_factory=list, repr=False)
    mask: object = field(default=False, repr=False)
    taps: list = field(default_factory=list, repr=False)  # for each axis and each output, the taps' indices
    footprint: object = field(default=True, repr=False)  # flat, as `weights` is
    weights: object = field(default=None, repr=False)
    centre: int = field(default=0, repr=False)  # the place in a window of the output's own element
    axis: int | None = None  # along which the data defines the windows; `weights` then has those of each output

    @property
    def result_dtype(self):
        how, dtype, floats = self.how, self.dtypes[0], {each for each in self.dtypes if each in FLOATS}
        if "dtype" in self.options or how in ("argmax", "argmin", "count"):
            return self.options.get("dtype", "int64")
        if how == "rank" and dtype in FLOATS[2:]:
            return "float32"
        if dtype in FLOATS:
            return "float64" if "float64" in floats else dtype if len(floats) == 1 else "float32"
        if how in ("sum", "prod") and self.weights is None:
            return "uint64" if dtype.startswith("u") else "int64"
        is_promoted = how in ("mean", "median", "quantile") and self.container in ("xarray", *TABLES)
        is_promoted = is_promoted or "halflife" in self.options
        is_fractional = how in ("sum", "var", "std", "skew", "kurt", "rank", "mad", *PAIRED) or (how, dtype) == (
            "mean",
            "bool",
        )
        return "float64" if is_promoted or is_fractional else dtype


def _shape(draw, rank):
    """One axis is long enough for whole vectors, and the array is small enough for the reference."""
    shape = [draw.choice((1, 2, 3, 3, 4, 5, 7, 10)) for _ in range(rank)]
    shape[draw.choice([*range(rank), rank - 1])] = draw.randint(2, max(min(900 // math.prod(shape), 150), 9))
    return tuple(shape)


def drawn_values(call, generator, shape, dtype, is_weight=False):
    if dtype == "bool":
        return generator.random(shape) < 0.6
    if dtype in FLOATS:
        values = generator.standard_normal(shape) + (100 if call.seed % 5 == 0 and not call.has_gradient else 0)
        values = np.round(values * 2) if call.how in ("mode", "argmax", "argmin", "rank") else values
        values = np.tanh(values) + 0.5 if call.how == "prod" else values
        values = abs(values) + 0.1 if is_weight else values
        has_nan = not call.has_gradient and (call.options.get("skipna") or call.seed % 4 == 0)
        return np.where(generator.random(shape) < 0.06 * has_nan, np.nan, values).astype(numpy_type(dtype))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.endswith("64") and (call.how == "sum" or call.weights is not None):  # the result must fit
        low, high = low >> 28, high >> 28
    if call.how == "prod":  # the result must fit
        return np.where(generator.random(shape) < 0.05, max(low, -2) or 2, 1).astype(dtype)
    if call.how in ("mode", "rank") or is_weight:
        low = high - 4
    return generator.integers(low, high, shape, dtype, endpoint=True)


def _lengths(draw, count, most=150):
    while math.prod(lengths := [draw.choice(_LENGTHS) for _ in range(count)]) > most:
        pass
    return lengths


def _draw_stencil(call, draw, generator, axes, lengths):
    """Returns whether the window got a footprint or weights."""
    kind = draw.choice(("box", "box", "footprint", *("weights", "separable") * (call.how in WEIGHTED)))
    if kind == "footprint":
        stencil = call.options["footprint"] = generator.random(lengths) < 0.6
        stencil.flat[draw.randrange(stencil.size)] = True
    elif kind != "box":
        shapes = [lengths] if kind == "weights" else [[length] for length in lengths]
        parts = [generator.random(shape) ** draw.choice((1, 1, 4)) + 0.001 for shape in shapes]
        parts[0] *= (
            np.where(generator.random(shapes[0]) < 0.4, -1, 1) if call.how == "sum" else draw.choice((1, 1e-42, 1e30))
        )
        if call.how == "sum" and generator.random() < 0.5:
            parts = [np.rint(3 * part) for part in parts]  # whole weights are summed in integer lanes
        call.options["weights"] = parts[0] if kind == "weights" else tuple(parts)
        stencil = functools.reduce(np.multiply.outer, [part.astype(np.longdouble) for part in parts])
    else:
        return False
    setattr(call, "footprint" if kind == "footprint" else "weights", stencil.transpose(np.argsort(axes)).ravel())
    return True


def _draw_rolling(call, draw, generator, axes):
    lengths, options = _lengths(draw, len(axes)), call.options
    if not _draw_stencil(call, draw, generator, axes, lengths):
        options["size"] = tuple(lengths)
    modes = [draw.choice(MODES) for _ in axes] if draw.random() < 0.2 else [draw.choice(MODES)] * len(axes)
    steps = [draw.choice((1, 2, 3)) for _ in axes] if draw.random() < 0.2 else [1] * len(axes)
    usual = [length - 1 for length in lengths] if draw.random() < 0.3 else [length // 2 for length in lengths]
    begins = [*map(draw.randrange, lengths)] if draw.random() < 0.15 else usual
    options |= {"step": tuple(steps), "origin": tuple(np.subtract(begins, usual).tolist())}
    options["align"] = "center" if usual == [length // 2 for length in lengths] else "trailing"
    modes = [
        "shrink" if mode == "valid" and length > call.shape[axis] else mode
        for axis, length, mode in zip(axes, lengths, modes, strict=True)
    ]
    options["mode"] = tuple(modes)
    own = dict(zip(axes, zip(begins, lengths, strict=True), strict=True))
    call.centre = np.ravel_multi_index(*zip(*(own[axis] for axis in sorted(axes)), strict=True))
    if "constant" in modes:
        takes_any = call.result_dtype in FLOATS and call.how in WEIGHTED and call.dtypes[0] not in INTEGERS[-3:-1]
        options["cval"] = draw.choice((0, 1, 0.25, -3) if takes_any else (0, 1))
    for axis, *window in zip(axes, lengths, modes, begins, steps, strict=True):
        call.taps[axis] = reference.rolling_taps(call.shape[axis], *window)


def _draw_coarsen(call, draw, axes):
    factors, keeps = _lengths(draw, len(axes), 400), draw.random() < 0.7
    factors = factors if keeps else [min(factor, call.shape[axis]) for axis, factor in zip(axes, factors, strict=True)]
    call.options |= {"factors": tuple(factors), "boundary": "keep" if keeps else "trim"}
    for axis, factor in zip(axes, factors, strict=True):
        call.taps[axis] = reference.sliding_taps(call.shape[axis], factor, factor, rounds_up=keeps)


def _draw_layer(call, draw, generator):
    is_last, options = draw.random() < 0.3, call.options
    axes = [*range(2 - is_last, len(call.shape) - is_last)]
    sizes, options["channels_last"] = [call.shape[axis] for axis in axes], is_last
    if draw.random() < 0.3:
        options["output_size"] = bins = tuple(draw.choice((1, 1, 2, 3, 7)) for _ in axes)
        taps = map(reference.bin_taps, sizes, bins)
    else:
        lengths = [min(length, size) for length, size in zip(_lengths(draw, len(axes)), sizes, strict=True)]
        has_stencil = call.dtypes[0] in FLOATS and _draw_stencil(call, draw, generator, axes, lengths)
        strides, pads = [draw.choice((1, 2, 3)) for _ in axes], [draw.randint(0, length // 2) for length in lengths]
        dilations = [draw.choice((1, 1, 2)) if 2 * k <= n else 1 for k, n in zip(lengths, sizes, strict=True)]
        rounds_up = draw.random() < 0.3
        options |= {} if has_stencil else {"kernel_size": lengths}
        options |= {
            "stride": strides,
            "padding": [(pad, pad) for pad in pads],
            "dilation": dilations,
            "ceil_mode": rounds_up,
        }
        taps = map(reference.sliding_taps, sizes, lengths, strides, dilations, pads, [rounds_up] * len(axes))
    for axis, each in zip(axes, taps, strict=True):
        call.taps[axis] = each


def _draw_missing(call, draw, generator):
    """The options that leave taps out, and say what a window with too few gives."""
    options, volume = call.options, math.prod(max(map(len, each)) for each in call.taps)
    if draw.random() < 0.3:
        options["skipna"] = True
    if draw.random() < 0.2:
        options["where"] = (
            generator.random(call.shape[draw.randrange(len(call.shape)) * (call.container not in TABLES) :]) < 0.7
        )
    if draw.random() < 0.4:
        options["min_count"] = draw.choice((int(call.how in REDUCERS), 2, 2, max(volume // 2, 1), volume, volume + 1))
    if call.container == "masked" or (call.container in TABLES[1:] and draw.random() < 0.5):
        call.mask = generator.random(call.shape) < 0.15
    elif call.result_dtype not in FLOATS or draw.random() < 0.15:
        options["fill"] = 1


def _draw_types(draw, how, container):
    known = [
        each
        for each in (*FLOATS * 2, *FLOATS[:2] * 2, *INTEGERS)
        if each not in FLOATS[2:] or container in ("numpy", "torch")
    ]
    known = [each for each in known if each in FLOATS or how not in REDUCERS]
    known = [each for each in known if each != "bool" or how not in ("median", "quantile")]
    return [draw.choice(known) for _ in range(1 + (how in PAIRED))]


def drawn(seed, **fixed):
    """The call for a seed. Any of `how`, `function`, `container` and `layout` may be `fixed`."""
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    choices = {"how": STATISTICS, "container": CONTAINERS, "layout": LAYOUTS}
    how, container, layout = (fixed.get(name, draw.choice(each)) for name, each in choices.items())
    function = draw.choice(("rolling",) * 4 + ("coarsen",) + ("pool",) * (container in ("numpy", "torch")))
    if "is_ragged" in fixed:
        function = draw.choice(("rolling", "expanding") + ("segments", "segments", "coarsen") * (how not in CENTRED))
    function, dtypes = (
        fixed.get("function", "rolling" if how in CENTRED and function != "expanding" else function),
        _draw_types(draw, how, container),
    )
    rank = draw.choice((3, 4, 4, 5) if function == "pool" else (1, 2) if container in TABLES else (1, 2, 2, 3, 3, 4))
    call = Call(seed, function, how, dtypes, _shape(draw, rank), container, layout, draw.random() < 0.6)
    call.taps, options = [[np.array([at]) for at in range(size)] for size in call.shape], call.options
    if how in ("median", "quantile"):
        options["method"] = draw.choice(("linear", "linear", "lower", "higher", "nearest", "midpoint"))
        options |= {"q": draw.choice((0, 0.1, 0.25, 0.9, 1))} if how == "quantile" else {}
    if how in SPREADS:
        options["ddof"] = draw.choice((0, 1))
    if function == "pool":
        _draw_layer(call, draw, generator)
    elif "is_ragged" in fixed:
        ragged_draws.draw_windows(call, draw, generator, 0 if container in TABLES else draw.randrange(rank))
        _draw_missing(call, draw, generator)
    else:
        if how not in REDUCERS and draw.random() < 0.15:
            options["dtype"] = draw.choice(("float32", "float64"))
        axes = [0] if container in TABLES else draw.sample(range(rank), draw.randint(1, min(rank, 3)))
        options["axes"] = tuple(axes)
        _draw_rolling(call, draw, generator, axes) if function == "rolling" else _draw_coarsen(call, draw, axes)
        _draw_missing(call, draw, generator)
    is_smooth = how not in ("mode", "argmax", "argmin", "count", "rank", "mad") and set(dtypes) <= set(FLOATS[:2])
    if call.axis is not None and function in ("rolling", "expanding"):
        is_smooth = is_smooth and how not in ("prod", "skew", "kurt", "ruggedness")
    call.has_gradient = container == "torch" and is_smooth
    call.has_out = container in ("numpy", "masked") and draw.random() < 0.2 and "groups" not in options
    is_broadcast = container not in TABLES and draw.random() < 0.4
    shapes = call.shape, tuple(draw.choice((1, size)) if is_broadcast else size for size in call.shape)
    for number, dtype in enumerate(dtypes):
        call.arrays.append(drawn_values(call, generator, shapes[number], dtype, number and how == "weighted_mean"))
    return call


def at_the_ends_of_the_range(call):
    """The arrays, scaled so that sums or squares overflow or underflow. It is None if the call has no float sums."""
    is_scalable = call.how in (*WEIGHTED, *PAIRED) and not call.options.get("cval") and "dtype" not in call.options
    if not is_scalable or call.dtypes[0] not in FLOATS[:2] or call.has_gradient:
        return None
    draw, scaled = random.Random(call.seed), []
    for array in call.arrays:
        top = np.finfo(array.dtype).maxexp if array.dtype.name in FLOATS[:2] else 0
        peak = math.frexp(float(np.nanmax(abs(array), initial=1)))[1] if top else 0
        exponents = (top // 2 - 3,) if call.how in ("var", "cov") else (top - 1 - peak, top - 1 - peak, -top * 3 // 4)
        scaled.append(np.ldexp(array, draw.choice(exponents)) if top else array)
    return scaled
