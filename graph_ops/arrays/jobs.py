"""Checks the arguments of `rolling` and `coarsen` against an array, and resolves them into windows and a reducer."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from graph_ops.definitions.arithmetic import TracedReducer, arithmetic_of
from graph_ops.definitions.borders import MODES
from graph_ops.definitions.calls import exact, integers, is_integer
from graph_ops.definitions.dtypes import ALL, FLOATS, numpy_dtype, require_dtype
from graph_ops.definitions.outcomes import Counting, with_outcomes
from graph_ops.definitions.recording import reducer_from, result_dtype
from graph_ops.definitions.reducers import Reducer
from graph_ops.definitions.statistics import NAMES, default_result, statistic, value_range
from graph_ops.definitions.terms import Term, mentions
from graph_ops.definitions.user_reducers import check_parameter, recorded
from graph_ops.errors import ArgumentError, ArgumentTypeError


class Request(NamedTuple):
    """The arguments as given. `edges` is the mode, or the boundary."""

    coarsens: bool
    how: Any
    size: Any
    axes: Any
    edges: Any
    cval: Any
    align: Any
    skipna: Any
    min_count: Any
    dtype: Any
    is_labelled: bool = False  # then an integer mean, or a result that may be missing, is float64 as in xarray

    @property
    def size_name(self) -> str:
        return "factors" if self.coarsens else "size"

    def key(self) -> tuple[Any, ...]:
        coarsens, how, size, axes, edges, cval, align, skipna, min_count, dtype, is_labelled = self
        numbers = exact(size), axes if axes is None else exact(axes), repr(cval), exact(min_count)
        return coarsens, how, edges, align, skipna, dtype, is_labelled, numbers


@dataclass(frozen=True)
class Reach:
    """One axis's window, which starts `begin` before the array and may end up to `end` after it."""

    kernel: int = 1
    stride: int = 1
    begin: int = 0
    end: int = 0

    def outputs(self, size: int) -> int:
        return max((size + self.begin + self.end - self.kernel) // self.stride + 1, 0)


@dataclass(frozen=True)
class Job:
    """It holds no array and no user's code, so it can be sent to a worker."""

    name: str  # of the statistic, if the result is just that, and otherwise empty
    shape: tuple[int, ...]  # of the whole array
    dtype: str
    reaches: tuple[Reach, ...]
    mode: str
    fill: Term | None
    reducer: TracedReducer  # see `with_outcomes`
    is_masked: bool
    parameters: tuple[Any, ...]  # a reducer's tensors, of one value each

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(Reach.outputs, self.reaches, shape))


def _choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
    return value


def as_list(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(value) if isinstance(value, list | tuple | range) else [value]


def kernels_of(request: Request, rank: int) -> list[int]:
    """The window's length on every axis."""
    name, size = request.size_name, request.size
    if isinstance(size, Mapping):
        raise ArgumentTypeError(f"{name} is {size!r}, but only an xarray DataArray has named dimensions; use axes=")
    given = as_list(range(rank) if request.axes is None else request.axes)
    if not all(map(is_integer, given)):
        raise ArgumentTypeError(f"axes is {request.axes!r}; it must be an integer or a sequence of integers")
    if not all(-rank <= axis < rank for axis in given):
        raise ArgumentError(f"axes is {request.axes!r}, but the array has {rank} axes")
    axes = [int(axis) % rank for axis in given]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axes is {request.axes!r}, which repeats an axis")
    if isinstance(size, list | tuple | np.ndarray) and np.ndim(size) and len(size) != len(axes):
        raise ArgumentError(f"{name} is {size!r}; it must be one number, or {len(axes)} (one for each of the axes)")
    lengths = dict(zip(axes, integers(name, size, len(axes) or 1) if as_list(size) else (), strict=False))
    return [lengths.get(axis, 1) for axis in range(rank)]


def _reaches(request: Request, shape: Sequence[int]) -> tuple[Reach, ...]:
    kernels = kernels_of(request, len(shape))
    if request.coarsens:
        keeps = _choice("boundary", request.edges, ("keep", "trim")) == "keep"
        return tuple(Reach(k, k, 0, -size % k * keeps) for k, size in zip(kernels, shape, strict=True))
    is_centred = _choice("align", request.align, ("center", "trailing")) == "center"
    return tuple(Reach(k, 1, k // 2, (k - 1) // 2) if is_centred else Reach(k, 1, k - 1) for k in kernels)


def _fill(cval: Any, dtype: str) -> Term:
    cval = cval.item() if isinstance(cval, np.generic) else cval
    if not isinstance(cval, numbers.Real):
        raise ArgumentTypeError(f"cval is {cval!r}; it must be a number")
    with np.errstate(over="ignore"), contextlib.suppress(OverflowError, ValueError):
        if dtype in FLOATS:
            stored = float(np.array(float(cval)).astype(numpy_dtype(dtype)))
            if math.isfinite(stored) or not math.isfinite(cval):
                return Term.constant(stored, dtype)
        elif (whole := int(cast(float, cval))) == cval and value_range(dtype)[0] <= whole <= value_range(dtype)[1]:
            return Term.constant(whole, dtype)
    raise ArgumentError(f"cval is {cval!r}, which the type {dtype} cannot hold")


def _result_dtype(given: Any) -> str:
    name = str(given).removeprefix("torch.")
    with contextlib.suppress(TypeError, ValueError):
        name = name if name in ALL else np.dtype(given).name
    if name not in ALL:
        raise ArgumentTypeError(f"dtype is {given!r}; it must be one of {', '.join(ALL)}")
    return name


def _reducer(request: Request, dtype: str, counting: Counting, is_whole: bool) -> tuple[TracedReducer, list[Any]]:
    how, asked = request.how, None if request.dtype is None else _result_dtype(request.dtype)
    needs_nan = counting.fewest > 1 and not counting.is_masked
    promotes = request.is_labelled and (needs_nan or (isinstance(how, str) and how == "mean"))
    if isinstance(how, Reducer):
        text, parameters = recorded(how, dtype)
        for parameter in parameters:
            check_parameter(parameter)
        asked = asked or ("float64" if promotes and result_dtype(text, dtype) not in FLOATS else None)
        return reducer_from(text, dtype, counting, asked), parameters
    if not isinstance(how, str) or how not in NAMES:
        raise ArgumentError(f"how is {how!r}; it must be one of {', '.join(map(repr, NAMES))}, or a graph_ops.Reducer")
    result = asked or ("float64" if promotes and dtype not in FLOATS else default_result(how, dtype))
    found = statistic(how, dtype, result, counting.taps, is_whole and not counting.skips)
    arithmetic = arithmetic_of(found.reducer, "uint8" if dtype == "bool" else dtype)
    own = TracedReducer(arithmetic, gives=(result,), homogeneity=found.homogeneity)
    counting = replace(counting, fewest=max(counting.fewest, how != "sum"))  # only a sum of nothing has a value
    return with_outcomes(own, dtype, found.computes, found.bounds, counting), []


def _border_adds_nothing(reducer: TracedReducer, mode: str, reaches: Sequence[Reach]) -> bool:
    """Whether it only repeats taps that the window has already, for a reducer that repeats do not change."""
    own, lead = reducer.arithmetic, max((reach.begin - reach.end for reach in reaches), default=0)
    repeats = mode == "nearest" or (mode == "reflect" and lead <= 1) or (mode == "mirror" and lead == 0)
    return repeats and own.idempotent and own.commutative and not mentions(own.results, "count")


def job_of(request: Request, shape: Sequence[int], dtype: str, is_masked: bool = False) -> Job:
    shape, fewest = tuple(map(int, shape)), request.min_count
    require_dtype(dtype, ALL, "x")
    reaches = _reaches(request, shape)
    mode = "shrink" if request.coarsens else _choice("mode", request.edges, ("shrink", *MODES))
    if not is_integer(fewest) or fewest < 0:
        raise ArgumentError(f"min_count is {fewest!r}; it must be a whole number from 0 up")
    lengths = [min(r.kernel, n) if mode == "shrink" else r.kernel for r, n in zip(reaches, shape, strict=True)]
    taps, is_whole = max(math.prod(lengths), 1), mode != "shrink" or not any(r.begin or r.end for r in reaches)
    counting = Counting(taps, int(fewest), bool(request.skipna) and dtype in FLOATS, is_masked)
    if is_whole and not counting.skips and fewest <= taps:
        counting = replace(counting, fewest=1)
    reducer, parameters = _reducer(request, dtype, counting, is_whole)
    if counting.fewest > 1 and not counting.skips and reducer.gives[0] not in FLOATS:
        raise ArgumentError(
            f"min_count is {fewest}, but the result's type {reducer.gives[0]} has no NaN for a window with fewer "
            "elements; ask for a float dtype"
        )
    fill = _fill(request.cval, dtype) if mode == "constant" else None
    mode = "shrink" if _border_adds_nothing(reducer, mode, reaches) else mode
    is_plain = isinstance(request.how, str) and not counting.skips and counting.fewest <= 1
    name = request.how if is_plain and reducer.gives == (dtype,) else ""
    return Job(name, shape, dtype, reaches, mode, fill, reducer, is_masked, tuple(parameters))
