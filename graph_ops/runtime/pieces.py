"""Runs a pool whose arrays are not dense, or whose workspace would be too large.

A view is read in place if its last axis is contiguous, or if the CPU's tile loop can gather its rows. Anything
else is cut into pieces, each with its halo.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from graph_ops import memo
from graph_ops._schedules.window import Adaptive, Axis, Carried, Columns, ceil_div, spatial
from graph_ops.definitions.dtypes import dtype_name, numpy_dtype
from graph_ops.definitions.specs import Border, BorderRun, Branch, Pitch, PoolSpec, Problem, bounds_of
from graph_ops.definitions.terms import mentions
from graph_ops.errors import ArgumentError
from graph_ops.runtime.cpu import strided_copy
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.plan import MOST_WORKSPACE_BYTES, SMALL_BYTES, Plan, RunStatus

# Small enough to stay in cache, and large enough to fill a GPU.
_HOST_PIECE_BYTES, _DEVICE_PIECE_BYTES = 8 << 20, 128 << 20
_OUTPUTS_PER_SHARED_INPUT = 4  # a piece is this many times as long as its halo, so that halos add a quarter at most
_MOST_REPEATED_WORK = 16  # a window whose halos would cost more than this multiple gets a larger workspace instead
_LONGEST_GATHERED, _FARTHEST_GATHERED_BYTES = 32, 32
_SHORTEST_ROW = 64  # shorter rows would leave vector lanes idle


def can_cut(problem: Problem) -> bool:
    """Whether the problem is a single pool whose planes can be computed separately."""
    spec = problem.spec
    if not isinstance(spec, PoolSpec) or bounds_of(spec):
        return False
    branch = spec.branch
    has_weights_last = not branch.taps or None not in branch.taps.weight_axes[branch.unweighted_parameters :]
    return has_weights_last and not mentions(branch.reducer.results, "plane")


def _depends_on_position(branch: Branch) -> bool:
    """Whether cutting a plane would change results. Indices do, and so do gradients that divide by a tap's count."""
    reads_position = any(mentions(branch.reducer.element, leaf) for leaf in ("position", "count", "operand"))
    return reads_position or mentions(branch.reducer.results, "position")


def is_worth_reading_in_place(problem: Problem) -> bool:
    """Whether it is a pool of large arrays. Small arrays and gradients are simply copied."""
    spec = problem.spec
    if not isinstance(spec, PoolSpec) or not can_cut(problem):
        return False
    if mentions(spec.branch.reducer.element, "count"):
        return False
    return math.prod(problem.input_shapes[0]) * numpy_dtype(problem.input_dtypes[0]).itemsize >= SMALL_BYTES


def _can_gather(plan: Plan, memory: Memory, array: Any) -> bool:
    """Whether the tile loop is likely to serve it, and can copy the array's rows by shuffles as it goes."""
    assert isinstance(plan.problem.spec, PoolSpec)
    axes = plan.problem.spec.branch.axes
    pooled, has_channels = spatial(axes), axes[-1].is_channels
    if (
        plan.target.name != "cpu"
        or len(pooled) < 2
        or not all(a.is_regular and a.extent <= _LONGEST_GATHERED for a in pooled)
    ):
        return False
    if has_channels and (not axes[-1].stays_fixed or axes[-1].size != array.shape[-1]):
        return False
    apart = [abs(step) * array.itemsize for step in _steps(memory, array)[-1 - has_channels :]]
    return bool(min(apart) > 0 and max(apart) <= _FARTHEST_GATHERED_BYTES and pooled[-1].size >= _SHORTEST_ROW)


def is_one_piece(plan: Plan, memory: Memory, array: Any) -> bool:
    """Whether it must be copied, and is small enough to be copied whole."""
    ((shape, _, _),), steps = memory.layouts([array]), _steps(memory, array)
    is_gathered = steps[-1] != 1 or (
        len(shape) > 1 and shape[-1] * array.itemsize < _SHORTEST_ROW and steps[-2] != shape[-1]
    )
    is_small = math.prod(shape) * array.itemsize <= _HOST_PIECE_BYTES
    return memory.device is None and is_gathered and is_small and not _can_gather(plan, memory, array)


def _steps(memory: Memory, array: Any) -> list[float]:
    """The strides in elements. An axis of one element gets the stride that it would have in a dense array."""
    steps, inner, storage = list[float](), 1.0, memory.storage(array)
    for size, stride in zip(reversed(storage.shape), reversed(storage.strides), strict=True):
        steps.insert(0, inner if size == 1 else stride / storage.item_bytes)
        inner = steps[0] * size
    return steps


def _joins(memory: Memory, array: Any) -> list[bool]:
    """For each axis but the last, whether it and the next are one axis in memory."""
    steps = _steps(memory, array)
    return [steps[axis] == steps[axis + 1] * array.shape[axis + 1] for axis in range(array.ndim - 1)]


def _is_dense(memory: Memory, array: Any) -> bool:
    wanted = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    return memory.storage(array).is_usable and _steps(memory, array) == wanted


@dataclass(frozen=True)
class _Cut:
    """One piece's part of a dimension: what it reads, what it writes, and its axis and border."""

    read: slice | Sequence[BorderRun]
    written: slice
    axis: Axis | None = None
    border: Border | None = None

    @property
    def outputs(self) -> int:
        return int(self.written.stop - self.written.start)

    @property
    def inputs(self) -> int:
        return int((self.border or self.axis).size) if self.axis else self.outputs


def _cut(axis: Axis | None, border: Border | None, start: int, stop: int) -> _Cut:
    written = slice(start, stop)
    if axis is None or stop - start == axis.out:
        return _Cut(slice(None) if axis else written, written, axis, border)
    if isinstance(axis, Carried):
        return _Cut(written, written, (Columns if axis.is_channels else Carried)(stop - start, stop - start))
    first = axis.origin(start)
    low, high = max(first, 0), min(first + axis.span(stop - start), axis.size)
    part = axis.with_sizes([high - low, stop - start, low - first, axis.end * (high == axis.size)])
    if border is None:
        return _Cut(slice(low, high), written, part)
    if border.mode == "constant" or border.begin <= low <= high <= border.begin + border.size:
        low, high = low - border.begin, high - border.begin
        kept = range(border.size)[max(low, 0) : max(high, 0)]
        return _Cut(slice(kept.start, kept.stop), written, part, Border(len(kept), max(-low, 0), border.mode))
    return _Cut([*border.runs(low, high)], written, part, Border(high - low, 0, border.mode))


def _taken(memory: Memory, array: Any, reads: Sequence[slice | Sequence[BorderRun]]) -> Any:
    """A piece of the array. Where it crosses a border, it is a copy that includes that part of the border."""
    array = array[tuple(read if isinstance(read, slice) else slice(None) for read in reads)]
    for axis, runs in enumerate(reads):
        if isinstance(runs, slice):
            continue
        before, first, shape = (slice(None),) * axis, runs[0].positions.start, list(array.shape)
        shape[axis] = runs[-1].positions.stop - first
        gathered = memory.empty(shape, dtype_name(array))
        for positions, stored, is_reversed in runs:
            values, place = array[(*before, stored)], slice(positions.start - first, positions.stop - first)
            gathered[(*before, place)] = memory.flipped(values, axis) if is_reversed else values
        array = gathered
    return array


def _merged_dimensions(
    memory: Memory, array: Any, planes: int, sizes: Sequence[int]
) -> Iterator[tuple[list[int], bool]]:
    """For each axis, the sizes of the array's dimensions that it merges, and whether they are one axis in memory."""
    shape = [size for size in array.shape if size != 1]
    joined, stop = _joins(memory, array.reshape(shape)), planes
    for size in sizes:
        start, stop = stop, next(n for n in range(stop, len(shape) + 1) if math.prod(shape[stop:n]) == size)
        yield shape[start:stop], all(joined[start : max(stop - 1, 0)])


def _view_axes(
    memory: Memory, spec: PoolSpec, planes: int, sources: Sequence[Any], results: Sequence[Any]
) -> Iterator[tuple[Axis, Border | None, Axis | None]]:
    """Each axis with its border and its `counted` axis. One that merges dimensions which lie apart is split again."""
    branch = spec.branch
    axes = list(itertools.zip_longest(branch.axes, spec.borders, branch.counted))
    stored, outs = [(border or axis).size for axis, border, _ in axes], [axis.out for axis in branch.axes]
    found = [_merged_dimensions(memory, array, planes, stored) for array in sources]
    found += [_merged_dimensions(memory, array, planes, outs) for array in results]
    for (axis, border, counted), *merged in zip(axes, *found, strict=True):
        sizes = merged[0][0]
        if all(is_joined for _, is_joined in merged):
            yield axis, border, counted
        elif axis.is_global:
            yield from ((Adaptive(size, 1), None, None) for size in sizes)
        else:
            kinds = [*[Carried] * (len(sizes) - 1), Columns if axis.is_channels else Carried]
            yield from (
                (identity := kind(n, n), None, counted and identity) for kind, n in zip(kinds, sizes, strict=True)
            )


class _Run:
    """One call.

    Its arrays are reshaped to the planes' dimensions and one for each axis, or for channels in a parameter.
    """

    def __init__(self, plan: Plan, memory: Memory, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        problem = plan.problem
        assert isinstance(problem.spec, PoolSpec)
        self.plan, self.memory, self.spec, self.branch = plan, memory, problem.spec, problem.spec.branch
        sources, beside = len(self.spec.sources), len(self.spec.sources) + len(self.spec.operands)
        sizes = [size for size in problem.input_shapes[0] if size != 1]
        self.planes = next(sizes[:n] for n in range(len(sizes) + 1) if math.prod(sizes[:n]) == problem.counts[0])
        found = _view_axes(memory, self.spec, len(self.planes), inputs[:sources], [*inputs[sources:beside], *outputs])
        self.axes, self.borders, self.counted = axes, _, _ = tuple(zip(*found, strict=True))
        channels = axes[len(spatial(axes)) :]
        stored = [(border or axis).size for axis, border in zip(axes, self.borders, strict=True)]
        self.outs = [*self.planes, *(axis.out for axis in axes)]
        self.sources = [array.reshape([*self.planes, *stored]) for array in inputs[:sources]]
        self.operands = [array.reshape(self.outs) for array in inputs[sources:beside]]
        # Channels are split only for `rolling` and `coarsen`, whose parameters are the same in every channel.
        kept = math.prod(axis.size for axis in channels)
        shape = [*self.planes, *(axis.size for axis in channels)]
        first_weights = beside + self.branch.unweighted_parameters
        self.parameters = [
            array.reshape([*self.planes, -1])[..., :kept].reshape(shape) for array in inputs[beside:first_weights]
        ]
        self.weights = inputs[first_weights:]
        self.outputs = [array.reshape(self.outs) for array in outputs]
        self.status, self.in_one_launch = RunStatus.DONE, cast(Plan | None, None)

    def _cuts(self, starts: Sequence[int], extents: Sequence[int]) -> list[_Cut]:
        axes, borders = ([*[None] * len(self.planes), *pooled] for pooled in (self.axes, self.borders))
        places = zip(axes, borders, starts, extents, self.outs, strict=True)
        return [_cut(axis, border, start, min(start + extent, out)) for axis, border, start, extent, out in places]

    def _plan(self, piece: Sequence[_Cut], pitches: Sequence[Pitch | None] = ()) -> Plan:
        """The plan for one piece, which may leave out leading dimensions that the caller loops over."""
        planes, pooled = [cut.outputs for cut in piece if not cut.axis], [cut for cut in piece if cut.axis]
        axes, borders = tuple(cut.axis for cut in pooled if cut.axis), tuple(cut.border for cut in pooled)
        uncut = zip(self.counted, self.axes, axes, strict=True)
        counted = tuple(axis if given == whole else given for given, whole, axis in uncut if given)
        spec = replace(
            self.spec,
            branch=replace(self.branch, axes=axes, counted=counted),
            borders=borders if any(borders) else (),
            pitches=tuple(pitches) if any(pitches) else (),
        )
        read, written = tuple(cut.inputs for cut in piece), tuple(cut.outputs for cut in piece)
        unpooled = (*planes, *(axis.size for axis in axes[len(spatial(axes)) :]))
        problem = replace(
            self.plan.problem,
            spec=spec,
            counts=(math.prod(planes),),
            input_shapes=(read,) * len(self.sources)
            + (written,) * len(self.operands)
            + (unpooled,) * len(self.parameters)
            + tuple(tuple(array.shape) for array in self.weights),
            output_shapes=(written,) * len(self.plan.problem.output_shapes),
        )
        return self.plan.for_problem(problem, any_size=axes != self.axes)

    def _launch(self, plan: Plan, arrays: Sequence[Any]) -> None:
        status = plan.run(self.memory, arrays, bounds_workspace=False)
        if status is RunStatus.WRONG_LAYOUT:
            raise ArgumentError("an array's address is not a multiple of the size of its elements")
        if status is not RunStatus.DONE:
            self.status = status

    def in_place(self) -> bool:
        """Runs on the view's own memory, or returns False. It loops over leading dimensions that cannot be merged."""
        memory, first, lead = self.memory, self.sources[0], len(self.planes)
        steps, joined = _steps(memory, first), _joins(memory, first)
        if self.plan.target.name == "cuda" and memory.device is None:  # only dense arrays can be copied to a GPU
            return False
        if not all(memory.storage(each).is_usable and _steps(memory, each) == steps for each in self.sources):
            return False
        looped = max((axis + 1 for axis in range(lead - 1) if not joined[axis]), default=0)
        is_small = looped and math.prod(first.shape[looped:]) * first.itemsize < SMALL_BYTES
        has_short_rows = (
            not all(joined[-1:]) and first.shape[-1] * first.itemsize < _SHORTEST_ROW and memory.device is None
        )
        is_gathered = has_short_rows or steps[-1] != 1
        if is_small or (is_gathered and not _can_gather(self.plan, memory, first)):
            return False
        if not all(_is_dense(memory, each) for each in (*self.operands, *self.outputs)):
            return False
        pitches = [
            None if axis < 0 or joined[axis] else Pitch(int(steps[axis])) for axis in range(lead - 1, len(joined))
        ]
        pitches += [Pitch(int(steps[-1]))] * is_gathered
        plan = self._plan(self._cuts([0] * len(self.outs), self.outs)[looped:], pitches)
        if plan.workspace_bytes > MOST_WORKSPACE_BYTES:
            return False
        self.in_one_launch = None if looped or self.parameters else plan
        for at in itertools.product(*map(range, self.planes[:looped])):
            # The ellipsis keeps an array of no axes from becoming a scalar.
            inputs = [each[(*at, ...)] for each in (*self.sources, *self.operands)]
            inputs += [memory.dense(each[(*at, ...)]) for each in self.parameters]
            self._launch(plan, [*inputs, *self.weights, *(each[(*at, ...)] for each in self.outputs)])
        return True

    def _can_cut(self, number: int) -> bool:
        """Whether the dimension with this number can be cut into pieces."""
        if number < len(self.planes) or (axis := self.axes[number - len(self.planes)]).is_channels:
            return True
        is_trimmed = self.counted[number - len(self.planes)] not in (None, axis)
        return (axis.is_regular or axis.has_run_time_length) and not (is_trimmed or _depends_on_position(self.branch))

    def _extents_in_cache(self) -> list[int]:
        """The extents of a piece whose copy stays in cache. The dimensions with the largest strides are cut first."""
        first, extents, reads = self.sources[0], list(self.outs), list(self.sources[0].shape)
        steps, budget = (
            _steps(self.memory, first),
            _HOST_PIECE_BYTES if self.memory.device is None else _DEVICE_PIECE_BYTES,
        )
        for number in sorted(filter(self._can_cut, range(len(extents))), key=lambda number: -abs(steps[number])):
            axis, out = [*[None] * len(self.planes), *self.axes][number], self.outs[number]
            shared = axis.overlap if axis else 0
            fewest = max(ceil_div(_OUTPUTS_PER_SHARED_INPUT * shared, axis.stride if axis else 1), 1)
            wanted = out * budget // (math.prod(reads) * first.itemsize)
            extents[number] = ceil_div(out, ceil_div(out, max(wanted, fewest)))
            reads[number] = ceil_div(reads[number] * extents[number], out)
            if wanted >= fewest:
                break
        return extents

    def _cost(self, extents: Sequence[int], is_copied: bool) -> tuple[int, float]:
        """For a piece in the middle of the array: the bytes that it needs, and the factor by which halos add to its
        work.
        """
        piece = self._cuts(
            [out // extent // 2 * extent for out, extent in zip(self.outs, extents, strict=True)], extents
        )
        plan, whole = self._plan(piece), self.sources[0].shape
        outer = next((number for number, cut in enumerate(piece) if cut.inputs > 1), len(piece))
        is_slab = extents[outer + 1 :] == self.outs[outer + 1 :] and (outer < len(self.planes) or not any(self.borders))
        forms = plan.gate.forms if is_copied or not is_slab else ()
        copies = sum(math.prod(form.shape) * numpy_dtype(form.dtype).itemsize for form in forms)
        # The axes are reduced in turn, and each pass still carries the halos of the axes that come after it.
        growth = [
            max(cut.inputs * out / (cut.outputs * n), 1) for cut, out, n in zip(piece, self.outs, whole, strict=True)
        ]
        passes = range(len(self.planes), len(piece))
        return plan.workspace_bytes + copies, sum(math.prod(growth[first:]) for first in passes) / len(passes)

    def _extents(self) -> list[int]:
        """The extents of a piece.

        They are halved until it fits, each time along the dimension that adds the least work.
        """
        is_copied = bool(self.plan.problem.failure) or not all(
            _is_dense(self.memory, each) for each in (*self.sources, *self.operands, *self.outputs)
        )
        extents = self._extents_in_cache() if is_copied else list(self.outs)
        size, work = self._cost(extents, is_copied)
        while size > MOST_WORKSPACE_BYTES and self.plan.target.name == "cpu":
            options = []
            for number in filter(self._can_cut, range(len(extents))):
                if extents[number] <= (_SHORTEST_ROW if number == len(extents) - 1 else 1):
                    continue
                halved = [ceil_div(extent, 1 + (n == number)) for n, extent in enumerate(extents)]
                new_size, new_work = self._cost(halved, is_copied)
                if new_size < size and new_work <= _MOST_REPEATED_WORK:
                    gain = math.log(size / max(new_size, 1)) / (math.log(new_work / work) + 0.05 * (1 + number))
                    options.append((gain, halved, new_size, new_work))
                if number < len(self.planes):  # planes have no halo, and cutting them changes no bit of the result
                    break
            if not options:
                break
            _, extents, size, work = max(options)
        return extents

    def in_pieces(self) -> None:
        memory, lead, problem, extents = self.memory, len(self.planes), self.plan.problem, self._extents()
        for starts in itertools.product(*map(range, [0] * len(extents), self.outs, extents)):
            piece = self._cuts(starts, extents)
            written = tuple(cut.written for cut in piece)
            inputs = [_taken(memory, each, [cut.read for cut in piece]) for each in self.sources]
            inputs += [each[written] for each in self.operands]
            inputs += [each[(*(*written[:lead], *written[-1:])[: each.ndim], ...)] for each in self.parameters]
            wanted = [each[written] for each in self.outputs]
            outputs = [
                wanted[n] if n < len(wanted) and _is_dense(memory, wanted[n]) else memory.empty(wanted[0].shape, dtype)
                for n, dtype in enumerate(problem.output_dtypes)
            ]
            self._launch(
                self._plan(piece),
                [*(strided_copy.dense(memory, x, self.plan.threads) for x in inputs), *self.weights, *outputs],
            )
            if problem.failure and outputs[-1].any():
                raise ArgumentError(problem.failure)
            for array, result in zip(wanted, outputs, strict=False):
                if array is not result:
                    array[...] = result


def run(plan: Plan, memory: Memory, inputs: Sequence[Any], outputs: Sequence[Any]) -> RunStatus:
    """The arrays have the problem's shapes and types. Its failure flags, if it has any, are not among the `outputs`."""
    if plan.problem.is_empty:
        return RunStatus.DONE
    pool = _Run(plan, memory, inputs, outputs)
    if plan.problem.failure or not pool.in_place():
        pool.in_pieces()
    memo.remember(plan.view_plans, memory.layouts(inputs), pool.in_one_launch)
    return pool.status
