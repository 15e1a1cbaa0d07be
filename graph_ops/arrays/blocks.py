"""Runs a job on an array that is in memory: a whole one, or one block of a larger one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graph_ops._schedules.window import Axis, Carried, Channels, Columns, sliding
from graph_ops.arrays.jobs import Job, Reach
from graph_ops.definitions.dtypes import FLOATS, Array
from graph_ops.definitions.specs import Border, Branch, PoolSpec, Problem
from graph_ops.definitions.terms import Term
from graph_ops.definitions.windows import MAX_RANK, check_size
from graph_ops.errors import ArgumentError, ArgumentTypeError, type_name
from graph_ops.runtime import pieces
from graph_ops.runtime.execution import execute, fill
from graph_ops.runtime.gate import TensorForm, check_array
from graph_ops.runtime.host_arrays import HOST
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.outputs import check_out
from graph_ops.runtime.plan import SMALL_BYTES, plan_for
from graph_ops.runtime.targets import check_target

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
    types = reducer.gives, (*sources, *reducer.parameters)
    return Problem(spec, (math.prod(planes),), inputs, outputs, *types, reducer.failure)


def _memory_order(job: Job, memory: Memory, x: Any) -> list[int]:
    """The dimensions from the outermost in, if the reducer allows that and it makes the last one contiguous."""
    strides, given = memory.storage(x).strides, list(range(x.ndim))
    order = sorted(given, key=lambda number: -abs(strides[number]) if x.shape[number] > 1 else -math.inf)
    helps = strides[order[-1]] == x.itemsize and not pieces.is_dense(memory, x)
    return order if helps and job.reducer.arithmetic.commutative else given


def _permuted(array: Any, order: Sequence[int]) -> Any:
    return array.permute(order) if hasattr(array, "permute") else array.transpose(order)


def _run(
    job: Job, memory: Memory, sources: Sequence[Any], given: Sequence[Any], target: str | None, is_worker: bool
) -> list[Any]:
    """The value, and its mask if the second source is one. Those not `given` lie in memory as the input does."""
    x, dtypes = sources[0], job.reducer.gives[: 1 + job.is_masked]
    shape = job.output_shape(x.shape)
    if 0 in shape:
        return [*given, *(memory.empty(shape, dtype) for dtype in dtypes[len(given) :])]
    if not shape:
        single, vectors = replace(job, shape=(1,), reaches=(Reach(),)), [a.reshape(1) for a in (*sources, *given)]
        results = _run(single, memory, vectors[: len(sources)], vectors[len(sources) :], target, is_worker)
        return [result.reshape(()) for result in results]
    if x.nbytes < SMALL_BYTES:
        sources = [*map(memory.dense, sources)]
    order = _memory_order(job, memory, sources[0])
    sources, outputs = ([_permuted(array, order) for array in own] for own in (sources, given))
    outputs += [memory.empty([shape[number] for number in order], dtype) for dtype in dtypes[len(given) :]]
    joined = [*map(all, zip(*(pieces.joins(memory, array) for array in (*sources, *outputs)), strict=True))]
    groups = dimension_groups([job.reaches[number] for number in order], joined)
    problem = _problem(job, tuple(sources[0].shape), order, groups)
    # Only dimensions that are one in memory were grouped, so reshaping copies nothing.
    inputs = [array.reshape(problem.input_shapes[0]) for array in sources]
    for size, dtype, value in zip(
        problem.input_shapes[len(sources) :], job.reducer.parameters, job.parameters, strict=True
    ):
        inputs.append(memory.empty(size, dtype))
        inputs[-1][...] = value.item()
    plan = plan_for(problem, target, memory.device, False, is_worker)
    fill(plan, memory, inputs, [array.reshape(problem.output_shapes[0]) for array in outputs])
    return [_permuted(array, np.argsort(order).tolist()) for array in outputs]


def _kept_fill_value(x: Any, dtype: np.dtype[Any]) -> Any:
    """The input's own fill value, if it has one and the result's type holds it."""
    # NumPy's default fill does not fit the half types, and must not be passed back to it.
    if not isinstance(x, np.ma.MaskedArray) or (value := np.asarray(x.fill_value).item()) == np.ma.default_fill_value(
        x
    ):
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(dtype).item()
    is_kept = stored == value or (dtype.name in FLOATS and math.isfinite(stored) == math.isfinite(value))
    return stored if is_kept else None


def pool_array(job: Job, memory: Memory, x: Any, out: Any, target: str | None, is_worker: bool = False) -> Any:
    check_target(target)
    given, input_form = [] if out is None else [out], TensorForm("x", tuple(x.shape), (0,) * x.ndim, job.dtype, False)
    check_array(memory, x, input_form)
    if given:
        form = TensorForm("out", job.output_shape(x.shape), (0,) * x.ndim, job.reducer.gives[0], True)
        check_out(memory, [x], given, [input_form], [form])
        if job.is_masked and not isinstance(out, np.ma.MaskedArray):
            raise ArgumentTypeError(f"out is a {type_name(out)}; it must be a masked array, as the input is")
        memory.mark_changed(out)
    sources = [memory.bare(x), *([np.ma.getmaskarray(x)] if job.is_masked else [])]
    with memory.current():
        values, *mask = _run(job, memory, sources, [*map(memory.bare, given)], target, is_worker)
    if isinstance(out, np.ma.MaskedArray):
        out.mask = mask[0] if mask else False
    elif mask:
        return np.ma.MaskedArray(values, mask[0], fill_value=_kept_fill_value(x, values.dtype))
    return values if out is None else out


class PreparedCall:
    """For NumPy arrays of one shape, type and layout. A dense one goes straight to its kernel."""

    def __init__(self, job: Job, x: Array, target: str | None) -> None:
        check_target(target)
        self._job, self._target, self._plan, shape = job, target, None, job.output_shape(x.shape)
        if x.flags.c_contiguous and x.ndim and 0 not in shape:
            problem = _problem(job, x.shape, range(x.ndim), dimension_groups(job.reaches, [True] * x.ndim))
            shapes = {"input_shapes": (x.shape,), "output_shapes": (shape,) * len(problem.output_shapes)}
            self._plan = plan_for(replace(problem, **shapes), target, None)  # type: ignore[arg-type]

    def __call__(self, x: Array, out: Any) -> Any:
        if self._plan is None or out is not None:
            return pool_array(self._job, HOST, x, out, self._target)
        return execute(self._plan, HOST, (x,))[0]
