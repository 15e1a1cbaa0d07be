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
from graph_ops.definitions.windows import BORDER_MODES, AxisWindow, Window
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.frontends.array_kinds import is_torch
from graph_ops.frontends.checks import as_python, choice, exact, integers, is_integer
from graph_ops.runtime.plan import SMALL_BYTES

_FEW_CHANNELS = 4  # as in a colour image; a kernel is built for each such number


def as_list(value: Any) -> list[Any]:
    value = as_python(value)
    return list(value) if isinstance(value, (list, tuple, range)) else [value]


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
    strides, unit = (x.stride(), 1) if is_torch(x) else (x.strides, x.itemsize)
    singles = [number for number, size in enumerate(x.shape) if size == 1]
    others: list[int] = []
    for number in range(x.ndim):  # an insertion sort, since torch.compile cannot pass symbols to `sorted`
        if number not in singles:
            others.insert(len([n for n in others if abs(strides[n]) >= abs(strides[number])]), number)
    if others == sorted(others) or strides[others[-1]] != unit or math.prod(x.shape) * x.itemsize < SMALL_BYTES:
        return request
    may_reorder = is_commutative(request.reduction.text, dtype_name(x))
    return request._replace(order=(*singles, *others)) if may_reorder else request


class ArrayArguments(NamedTuple):
    coarsens: bool
    how: Any
    size: Any
    axes: Any
    edges: Any  # the mode, or the boundary
    cval: Any = 0
    align: Any = "center"
    skipna: Any = False
    min_count: Any = 1
    dtype: Any = None
    is_labelled: bool = False  # then an integer mean, or a result that may be missing, is float64 as in xarray
    is_masked: bool = False
    text: str = ""  # of a user's reducer, which then replaces `how`

    def key(self) -> tuple[Any, ...]:
        coarsens, how, size, axes, edges, cval, align, skipna, min_count, dtype, is_labelled, is_masked, text = self
        return (
            *(coarsens, how, edges, repr(cval), align, not skipna, dtype, is_labelled, is_masked, text),
            size if type(size) is int else exact(size),
            axes if axes is None or type(axes) is int else exact(axes),
            min_count if type(min_count) is int else exact(min_count),
        )

    @property
    def size_name(self) -> str:
        return "factors" if self.coarsens else "size"

    def kernels(self, rank: int) -> list[int]:
        """The window's length on every axis."""
        name, size = self.size_name, as_python(self.size)
        if isinstance(size, Mapping):
            raise ArgumentTypeError(f"{name} is {size!r}, but only an xarray DataArray has named dimensions; use axes=")
        given = as_list(range(rank) if self.axes is None else self.axes)
        if not all(is_integer(axis) for axis in given):
            raise ArgumentTypeError(f"axes is {self.axes!r}; it must be an integer or a sequence of integers")
        if not all(-rank <= axis < rank for axis in given):
            raise ArgumentError(f"axes is {self.axes!r}, but the array has {rank} axes")
        axes = [range(rank)[axis] for axis in given]
        if len(set(axes)) < len(axes):
            raise ArgumentError(f"axes is {self.axes!r}, which repeats an axis")
        if isinstance(size, (list, tuple)) and len(size) != len(axes):
            raise ArgumentError(f"{name} is {size!r}; it must be one number, or {len(axes)} (one for each of the axes)")
        lengths = integers(name, size, len(axes) or 1) if as_list(size) else ()
        return [lengths[axes.index(axis)] if axis in axes else 1 for axis in range(rank)]

    def _window(self, rank: int) -> Window:
        kernels, mode = self.kernels(rank), "shrink"
        if self.coarsens:
            fit = "ceil" if choice("boundary", self.edges, ("keep", "trim")) == "keep" else "floor"
            axes = [AxisWindow(k, k, fit=fit) for k in kernels]
        else:
            is_centred = choice("align", self.align, ("center", "trailing")) == "center"
            mode = choice("mode", self.edges, ("shrink", *BORDER_MODES))
            reaches = [(k, (k // 2, (k - 1) // 2) if is_centred else (k - 1, 0)) for k in kernels]
            axes = [
                AxisWindow(k, 1, 1, *pads) if mode == "shrink" else AxisWindow(k, border=pads, mode=mode)
                for k, pads in reaches
            ]
        pooled = [axis if axis.kernel > 1 else None for axis in axes]
        if rank and all(axis is None for axis in pooled):  # kernels are vectorised along a pooled axis or after it
            pooled[-1] = AxisWindow()
        return Window(tuple(pooled), _number(self.cval) if mode == "constant" else 0, True, _FEW_CHANNELS)

    def _reduction(self, window: Window, shape: Sequence[int], dtype: str) -> Reduction:
        fewest, skipna = self.min_count, bool(self.skipna) and dtype in FLOATS
        if not is_integer(fewest) or fewest < 0:
            raise ArgumentError(f"min_count is {fewest!r}; it must be a whole number from 0 up")
        name = "" if self.text else choice("how", self.how, [*STATISTICS], ", or a graph_ops.Reducer")
        asked = "" if self.dtype is None else _dtype_name(self.dtype)
        reduction = Reduction(name, self.text, None, False, "", "", asked, skipna, self.is_masked, int(fewest))
        if self.is_labelled and not asked and result_dtype(reduction, dtype) not in FLOATS:
            taps = window.tap_count(shape)
            may_be_missing = fewest > 1 and not self.is_masked and (skipna or not taps.is_exact or fewest > taps.most)
            return reduction._replace(result_dtype="float64") if may_be_missing or name == "mean" else reduction
        return reduction

    def request_for(self, shape: Sequence[int], dtype: str, parameters: int) -> Request:
        require_dtype(dtype, ALL, "x")
        window = self._window(len(shape))
        return Request(window, self._reduction(window, shape, dtype), parameters)

    def request(self, arrays: Sequence[Any]) -> Request:
        x = arrays[0]
        return in_memory_order(self.request_for(tuple(x.shape), dtype_name(x), len(arrays) - 1 - self.is_masked), x)
