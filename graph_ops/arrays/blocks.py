"""Runs a job on an array that is in memory: a whole one, or one block of a larger one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graph_ops._schedules.window import Axis, Carried, Channels, Columns, sliding
from graph_ops.arrays.jobs import Job, Reach
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Border, Branch, PoolSpec, Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import MAX_RANK, check_size
from graph_ops.errors import ArgumentError, ArgumentTypeError
from graph_ops.runtime import strided
from graph_ops.runtime.device_arrays import CupyMemory, check_cupy_arrays
from graph_ops.runtime.host_arrays import HostMemory, check_host_out
from graph_ops.runtime.plan import Plan, is_plain
from graph_ops.runtime.targets import resolve_target

_FEW_CHANNELS = 4  # as in a colour image; a kernel is built for each such number


def dimension_groups(reaches: Sequence[Reach], joined: Sequence[bool]) -> list[list[int]]:
    """The dimensions of each axis. Those before the first pooled one are planes, and unpooled ones may be `joined`."""
    pooled = [number for number, reach in enumerate(reaches) if reach != Reach()] or [len(reaches) - 1]
    groups: list[list[int]] = []
    for number in range(pooled[0], len(reaches)):
        if number in pooled or number - 1 in pooled or not joined[number - 1]:
            groups.append([])
        groups[-1].append(number)
    if len(groups) > MAX_RANK + (groups[-1][0] not in pooled):
        raise ArgumentError(
            f"the window spans {len(groups)} axes, with those between; at most {MAX_RANK} are supported"
        )
    return groups


def _problem(job: Job, shape: Sequence[int], order: Sequence[int], groups: Sequence[Sequence[int]]) -> Problem:
    """`shape` and `groups` are of the array with its dimensions in this `order`."""
    axes, borders, stored = list[Axis](), list[Border | None](), list(shape[: groups[0][0]])
    for group in groups:
        size, reach = math.prod(shape[number] for number in group), job.reaches[order[group[0]]]
        has_border = job.mode != "shrink" and reach.kernel > 1
        stored.append(size)
        borders.append(Border(size, reach.begin, job.mode) if has_border else None)
        if has_border:
            axes.append(sliding(size + reach.begin + reach.end, reach.outputs(size), reach.kernel, 1, 1, 0, 0))
        elif reach != Reach() or not axes:
            end = reach.end * (reach.stride == 1)  # a ragged block is not padded
            axes.append(sliding(size, reach.outputs(size), reach.kernel, reach.stride, 1, reach.begin, end))
        elif group is not groups[-1]:
            axes.append(Carried(size, size))
        elif size != math.prod(job.shape[order[number]] for number in group) or size > _FEW_CHANNELS:
            axes.append(Columns(size, size))
        elif size > 1:
            axes.append(Channels(size, size))
    planes, reducer, outs = stored[: groups[0][0]], job.reducer, [axis.out for axis in axes]
    check_size("the array with its border", [*planes, *(axis.size for axis in axes)])
    element = Term("source", job.dtype).cast("uint8" if job.dtype == "bool" else job.dtype)
    results = tuple(Term("pooled", dtype, value=number) for number, dtype in enumerate(reducer.gives))
    sources = (job.dtype, *["bool"] * job.is_masked)
    spec = PoolSpec(
        sources,
        (Branch.of(tuple(axes), reducer, element, results),),
        parameters=reducer.parameters,
        borders=tuple(borders[: len(axes)]) if any(borders) else (),
        fill=job.fill,
    )
    unpooled = (*planes, *(axis.size for axis in axes if isinstance(axis, Channels)))
    inputs = (tuple(stored),) * len(sources) + (unpooled,) * len(reducer.parameters)
    outputs = ((*planes, *outs),) * len(results)
    return Problem(spec, (math.prod(planes),), inputs, outputs, reducer.gives, (*sources, *reducer.parameters))


def dense_problem(job: Job, shape: Sequence[int]) -> Problem:
    return _problem(job, shape, range(len(shape)), dimension_groups(job.reaches, [True] * len(shape)))


def as_one_result(job: Job, x: Any) -> Problem:
    """What `out` is checked against."""
    shapes = (tuple(x.shape),), (job.output_shape(x.shape),)
    return Problem(PoolSpec((), ()), (), *shapes, job.reducer.gives[:1], (job.dtype,))


def _memory_order(job: Job, memory: strided.Memory, x: Any) -> list[int]:
    """The dimensions from the outermost in, if the reducer allows that and it makes the last one contiguous."""
    strides, given = memory.strides(x), list(range(x.ndim))
    order = sorted(given, key=lambda number: -abs(strides[number]) if x.shape[number] > 1 else -math.inf)
    helps = strides[order[-1]] == x.itemsize and not strided.is_dense(memory, x)
    return order if helps and job.reducer.arithmetic.commutative else given


def _permuted(array: Any, order: Sequence[int]) -> Any:
    return array.permute(order) if hasattr(array, "permute") else array.transpose(order)


def _misfit(job: Job, flags: Any) -> None:
    if flags.any():
        dtype = job.reducer.gives[0]
        raise ArgumentError(f"a window's result does not fit dtype {dtype}, or is NaN; ask for a dtype that holds it")


def run(job: Job, memory: strided.Memory, sources: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """The value, and its mask if the second source is one. Those not `given` lie in memory as the input does."""
    x, dtypes = sources[0], job.reducer.gives[: 1 + job.is_masked]
    shape = job.output_shape(x.shape)
    if 0 in shape:
        return [*given, *(memory.empty(shape, dtype) for dtype in dtypes[len(given) :])]
    if not shape:
        single = replace(job, shape=(1,), reaches=(Reach(),))
        return [y.reshape(()) for y in run(single, memory, *([a.reshape(1) for a in own] for own in (sources, given)))]
    if x.nbytes < strided.SMALL_BYTES:
        sources = [*map(memory.dense, sources)]
    order = _memory_order(job, memory, sources[0])
    sources, outputs = ([_permuted(array, order) for array in own] for own in (sources, given))
    outputs += [memory.empty([shape[number] for number in order], dtype) for dtype in dtypes[len(given) :]]
    joined = [all(strided.joins(memory, array, n) for array in (*sources, *outputs)) for n in range(x.ndim - 1)]
    groups = dimension_groups([job.reaches[number] for number in order], joined)
    problem = _problem(job, tuple(sources[0].shape), order, groups)
    forms = zip(job.parameters, problem.input_shapes[len(sources) :], job.reducer.parameters, strict=True)
    inputs = [*sources, *(memory.empty(size, dtype) for _, size, dtype in forms)]
    for array, value in zip(inputs[len(sources) :], job.parameters, strict=True):
        array[...] = value.item()
    strided.run(memory, problem, inputs, outputs, partial(_misfit, job) if job.may_misfit else None)
    return [_permuted(array, np.argsort(order).tolist()) for array in outputs]


def _pool_masked(job: Job, memory: HostMemory, x: Any, out: Any) -> Any:
    if out is not None and not isinstance(out, np.ma.MaskedArray):
        raise ArgumentTypeError(f"out is a {type(out).__name__}; it must be a masked array, as the input is")
    sources, given = [np.ma.getdata(x), np.ma.getmaskarray(x)], [] if out is None else [np.ma.getdata(out)]
    values, mask = run(job, memory, [*map(np.asarray, sources)], [*map(np.asarray, given)])
    if out is None:
        # NumPy's default fill does not fit the half types, and must not be passed back to it.
        has_fill = isinstance(x, np.ma.MaskedArray) and np.asarray(x.fill_value).item() != np.ma.default_fill_value(x)
        keeps_fill = has_fill and values.dtype == x.dtype
        return np.ma.MaskedArray(values, mask, fill_value=x.fill_value if keeps_fill else None)
    out.mask = mask
    return out


def pool_array(job: Job, x: Any, out: Any, target: str | None, is_worker: bool = False) -> Any:
    """Of a NumPy or CuPy array."""
    given = [] if out is None else [out]
    if not isinstance(x, np.ndarray):
        check_cupy_arrays(as_one_result(job, x), [x], given or None)
        with x.device:
            results = run(job, CupyMemory(x.device.id, target), [x], given)
        return (given or results)[0]
    memory = HostMemory(resolve_target(target or "cpu"), is_worker)
    if given:
        check_host_out(as_one_result(job, x), [x], given)
    if job.is_masked:
        return _pool_masked(job, memory, x, out)
    results = run(job, memory, [np.asarray(x)], [*map(np.asarray, given)])
    if isinstance(out, np.ma.MaskedArray):
        out.mask = False
    return (given or results)[0]


class PreparedCall:
    """For NumPy arrays of one shape, type and layout. A dense one goes straight to its kernel."""

    def __init__(self, job: Job, x: Array, target: str | None) -> None:
        self._job, self._target, self._shape, self._plan = job, target, job.output_shape(x.shape), None
        if is_plain(x) and not job.may_misfit and x.ndim and 0 not in self._shape:
            self._plan = Plan(dense_problem(job, x.shape), resolve_target(target or "cpu"))

    def __call__(self, x: Array, out: Any) -> Any:
        if self._plan is None or out is not None or not x.flags.aligned:
            return pool_array(self._job, x, out, self._target)
        result = np.empty(self._shape, self._plan.allocations[0][1])
        self._plan.run_into((x,), (result,))
        return result
