"""Translates the arguments of `rolling` and `coarsen` into requests, and checks each of them."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_ops.definitions.dtypes import ALL, FLOATS, dtype_name, require_dtype
from graph_ops.definitions.reducers.resolve import is_commutative, result_dtype
from graph_ops.definitions.reducers.statistics import STATISTICS
from graph_ops.definitions.requests import Reduction, Request
from graph_ops.definitions.windows import BORDER_MODES, MAX_ATTRIBUTE, AxisWindow, Window
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.array_kinds import ArrayStandIn, is_torch
from graph_ops.frontends.checks import as_python, choice, exact, integers, is_integer
from graph_ops.frontends.inputs import input_names
from graph_ops.frontends.options import NO_OPTIONS, StatisticOptions
from graph_ops.frontends.taps import TapArguments
from graph_ops.runtime.plan import SMALL_BYTES

_FEW_CHANNELS = 16  # too few to fill a vector, as in a colour image; a kernel is built for each such number
_CHANNELS_OF_A_STENCIL = 256


def as_list(value: Any) -> list[Any]:
    value = as_python(value)
    return list(value) if isinstance(value, (list, tuple, range)) else [value]


def _for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    """One value for each axis. With no axes there is still one, so that it is checked."""
    value = as_python(value)
    if isinstance(value, Mapping):
        raise ArgumentTypeError(f"{name} is {value!r}, but only an xarray DataArray has named dimensions; use axes=")
    if not isinstance(value, (list, tuple)):
        return [value] * max(count, 1)
    if len(value) != count:
        kind = "name" if name == "mode" else "number"
        raise ArgumentError(f"{name} is {value!r}; it must be one {kind}, or {count} (one for each of the axes)")
    return list(value) or ["shrink" if name == "mode" else int(name != "origin")]


def _whole_numbers(name: str, value: Any, count: int, lowest: int) -> tuple[int, ...]:
    values = _for_each_axis(name, value, count)
    return integers(name, value if count else values, len(values), lowest)


def _number(cval: Any) -> Any:
    cval = cval.item() if isinstance(cval, np.generic) else cval
    if not isinstance(cval, numbers.Real):
        raise ArgumentTypeError(f"cval is {cval!r}; it must be a number")
    return int(cval) if isinstance(cval, numbers.Integral) else float(cval)


def _dtype_name(given: Any) -> str:
    name = str(given).removeprefix("torch.")
    if name not in ALL:
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(given).name
    if name not in ALL:
        raise ArgumentTypeError(f"dtype is {given!r}; it must be one of {', '.join(ALL)}")
    return name


def in_memory_order(request: Request, x: Any) -> Request:
    """Takes a transposed array's dimensions in the order of its memory, if the reducer's taps may come in any order."""
    if isinstance(x, ArrayStandIn):  # a chain has one order for all its values
        return request
    strides, unit = (x.stride(), 1) if is_torch(x) else (x.strides, x.itemsize)
    singles = [number for number, size in enumerate(x.shape) if size == 1]
    others: list[int] = []
    for number in range(x.ndim):  # an insertion sort, since torch.compile cannot pass symbols to `sorted`
        if number not in singles:
            others.insert(len([n for n in others if abs(strides[n]) >= abs(strides[number])]), number)
    if others == sorted(others) or strides[others[-1]] != unit or math.prod(x.shape) * x.itemsize < SMALL_BYTES:
        return request
    may_reorder = is_commutative(*request.reduction[:2], dtype_name(x), *request.reduction.other_dtypes)
    return request._replace(order=(*singles, *others)) if may_reorder else request


class ArrayArguments(NamedTuple):
    coarsens: bool
    how: Any
    size: Any
    axes: Any
    edges: Any  # the mode, or the boundary
    skipna: Any = False
    min_count: Any = 1
    dtype: Any = None
    options: StatisticOptions = NO_OPTIONS
    cval: Any = 0
    align: Any = "center"
    origin: Any = 0
    step: Any = 1
    taps: TapArguments | None = None  # `size` is then its shape
    is_labelled: bool = False  # then an integer mean, or a result that may be missing, is float64 as in xarray
    is_masked: int = 0  # as in `Reduction`
    bounded: AxisWindow | None = None  # if the data defines the windows; `axes` is then one axis
    text: str = ""  # of a user's reducer, which then replaces `how`

    def with_recorded(self, text: str) -> ArrayArguments:
        """`_replace(how=None, text=text)`, which would take four times as long."""
        return ArrayArguments(self.coarsens, None, *self[2:-1], text)

    def key(self) -> tuple[Any, ...]:
        size, axes, edges, cval, origin, step = self.size, self.axes, self.edges, self.cval, self.origin, self.step
        return (
            self.coarsens, self.how, self.text, self.align, not self.skipna, self.dtype,
            self.is_labelled, self.is_masked, self.taps, self.options, self.bounded,
            cval if type(cval) is int else repr(cval),
            edges if type(edges) is str else exact(edges),
            origin if type(origin) is int else exact(origin),
            step if type(step) is int else exact(step),
            size if type(size) is int else exact(size),
            axes if axes is None or type(axes) is int else exact(axes),
            self.min_count if type(self.min_count) is int else exact(self.min_count),
        )  # fmt: skip

    @property
    def size_name(self) -> str:
        return "factors" if self.coarsens else "size"

    def pooled_axes(self, rank: int) -> list[int]:
        given = as_list(range(rank) if self.axes is None else self.axes)
        if not all(is_integer(axis) for axis in given):
            raise ArgumentTypeError(f"axes is {self.axes!r}; it must be an integer or a sequence of integers")
        if not all(-rank <= axis < rank for axis in given):
            raise ArgumentError(f"axes is {self.axes!r}, but the array has {rank} axes")
        axes = [range(rank)[axis] for axis in given]
        if len(set(axes)) < len(axes):
            raise ArgumentError(f"axes is {self.axes!r}, which repeats an axis")
        return axes

    def _own_tap(self, kernel: int, origin: int) -> int:
        """The number of the tap at the output's own position."""
        return (kernel // 2 if choice("align", self.align, ("center", "trailing")) == "center" else kernel - 1) + origin

    def own_taps(self, rank: int) -> list[int]:
        """The same on every axis. In `coarsen`, it is a block's first element."""
        axes, windows = self.pooled_axes(rank), self.axis_windows(rank)
        origins = dict(zip(axes, _whole_numbers("origin", self.origin, len(axes), -MAX_ATTRIBUTE), strict=False))
        return [0 if self.coarsens else self._own_tap(a.kernel, origins.get(n, 0)) for n, a in enumerate(windows)]

    def labels(self, shape: Sequence[int]) -> list[slice]:
        """For each axis, the input positions that label the outputs."""
        rows = zip(self.axis_windows(len(shape)), self.own_taps(len(shape)), shape, strict=True)
        starts = ((axis, own - axis.begin - axis.border[0], size) for axis, own, size in rows)
        return [slice(start, start + max(a.output_size(n), 0) * a.stride, a.stride) for a, start, n in starts]

    def _moving(self, kernel: int, mode: Any, origin: int, step: int) -> AxisWindow:
        begin = self._own_tap(kernel, origin)
        if not 0 <= begin < kernel:
            raise ArgumentError(
                f"origin is {self.origin!r}, which lies outside a window of {kernel}; "
                f"it must be from {origin - begin} to {origin - begin + kernel - 1}"
            )
        pads = (
            (0, 0)
            if choice("mode", mode, ("shrink", "valid", *BORDER_MODES)) == "valid"
            else (begin, kernel - 1 - begin)
        )
        if mode in ("shrink", "valid") or kernel == 1:
            return AxisWindow(kernel, step, 1, *pads)
        return AxisWindow(kernel, step, border=pads, mode=mode)

    def axis_windows(self, rank: int) -> list[AxisWindow]:
        """The window on every axis, pooled or not."""
        axes = self.pooled_axes(rank)
        if self.bounded is not None:
            return [self.bounded if axis in axes else AxisWindow() for axis in range(rank)]
        if self.taps:
            self.taps.check_rank(len(axes))
        elif self.size is None and not self.coarsens:
            raise ArgumentError("give one of size, footprint and weights; none is given")
        kernels = _whole_numbers(self.size_name, self.size, len(axes), 1)
        if self.coarsens:
            fit = "ceil" if choice("boundary", self.edges, ("keep", "trim")) == "keep" else "floor"
            windows = [AxisWindow(kernel, kernel, fit=fit) for kernel in kernels]
        else:
            origins = _whole_numbers("origin", self.origin, len(axes), -MAX_ATTRIBUTE)
            modes, steps = (
                _for_each_axis("mode", self.edges, len(axes)),
                _whole_numbers("step", self.step, len(axes), 1),
            )
            windows = [self._moving(*window) for window in zip(kernels, modes, origins, steps, strict=True)]
        return [windows[axes.index(axis)] if axis in axes else AxisWindow() for axis in range(rank)]

    def _window(self, rank: int) -> Window:
        pooled = [
            axis if axis.kernel > 1 or axis.stride > 1 or axis.bounds else None for axis in self.axis_windows(rank)
        ]
        if rank and all(axis is None for axis in pooled):  # kernels are vectorised along a pooled axis or after it
            pooled[-1] = AxisWindow()
        fill = _number(self.cval) if "constant" in as_list(self.edges) else 0
        # A footprint's rows are runs of columns and channels together, so its kernel must know how many channels.
        has_rows = self.taps is not None and len([axis for axis in pooled if axis]) > 1
        window = Window(tuple(pooled), fill, True, _CHANNELS_OF_A_STENCIL if has_rows else _FEW_CHANNELS)
        return self.taps.with_footprint(window, self.pooled_axes(rank)) if self.taps else window

    def _reduction(self, window: Window, shape: Sequence[int], dtypes: Sequence[str]) -> Reduction:
        may_hold_nan = any(dtype in FLOATS for dtype in dtypes) or window.fill != window.fill
        fewest, skipna = self.min_count, bool(self.skipna) and may_hold_nan
        if not is_integer(fewest) or fewest < 0:
            raise ArgumentError(f"min_count is {fewest!r}; it must be a whole number from 0 up")
        name = "" if self.text else choice("how", self.how, [*STATISTICS], ", or a graph_ops.Reducer")
        asked = "" if self.dtype is None else _dtype_name(self.dtype)
        reduction = Reduction(name, self.text, None, False, "", "", asked, skipna, self.is_masked, int(fewest))
        reduction = self.options.added_to(reduction, dtypes[1:])
        if window.bounds and window.bounds.decay and not asked and dtypes[0] not in FLOATS:
            return reduction._replace(result_dtype="float64")
        if self.is_labelled and not asked and result_dtype(reduction, dtypes[0]) not in FLOATS:
            taps = window.tap_count(shape)
            is_short = fewest > 1 and (skipna or not taps.is_exact or fewest > taps.most)
            needs_a_tap = name != "count" and (fewest > 0 or name not in ("sum", "prod", ""))
            is_emptied = needs_a_tap and (skipna or reduction.has_where or taps.may_be_empty)
            may_be_missing = (is_short or is_emptied) and not self.is_masked and reduction.fill is None
            if may_be_missing or name in ("mean", "median", "quantile"):
                return reduction._replace(result_dtype="float64")
        return reduction

    @property
    def array_names(self) -> list[str]:
        return input_names("x", self.options.inputs, self.options.has_where)

    def request_for(self, inputs: Sequence[Any], parameters: int) -> Request:
        shape, dtypes = tuple(inputs[0].shape), [dtype_name(x) for x in inputs]
        require_dtype(dtypes[0], ALL, self.array_names[0])
        window = self._window(len(shape))
        request = Request(window, self._reduction(window, shape, dtypes), parameters)
        if not self.coarsens and (request.reduction.name == "rank" or '"center"' in self.text):
            request = self._with_centre(request, self.own_taps(len(shape)))
        return self.taps.with_weights(request, self.pooled_axes(len(shape)), dtypes[0]) if self.taps else request

    def _with_centre(self, request: Request, own: Sequence[int]) -> Request:
        window, reduction, place = request.window, request.reduction, 0
        for axis, number in zip(window.axes, own, strict=True):
            place = place * (axis.kernel if axis else 1) + number
        is_left_out = (
            window.footprint[place] == "0" if window.footprint else window.bounds and window.bounds.may_be_empty
        )
        if reduction.name and is_left_out:
            reduction = reduction._replace(argument=1.0)
        centre = tuple([number for axis, number in zip(window.axes, own, strict=True) if axis and axis.kernel > 1])
        return request._replace(reduction=reduction, centre=centre)

    def request(self, arrays: Sequence[Any]) -> Request:
        parameters = len(arrays) - len(self.array_names) - self.is_masked
        return in_memory_order(self.request_for(arrays[: self.options.inputs], parameters), arrays[0])
