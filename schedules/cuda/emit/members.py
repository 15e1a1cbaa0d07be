"""A thread block computes one member of a group on its region, from and to shared memory or the arrays.

A box, or separable weights, takes a pass for each axis, in which a thread computes a run of outputs. Any other window
has its elements staged, and a thread visits every tap of one output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from hidet.ir import dtypes
from hidet.ir.type import DataType

from ...algorithms.scan import Line, scan_in_registers
from ...algorithms.selecting import Column, Selector, is_always_usual
from ...analysis.reduction import WindowReduction
from ...grouping.members import Member
from ...ir.builder import Builder, all_of, carrier, within
from ...ir.expressions import Expr, State, index_at
from ...ir.integers import Int, ceil_div, flatten, least, product, replaced
from ...ir.selection import Selection
from ...shared.access import Access, Scalars, load_state, store, store_state
from ..kernel import THREADS, shared_out, split
from .repairs import Repairs

_RUN, _SHORTEST_SCAN = 4, 5
_UNROLLED_TAPS = 49


def is_by_axis(window: WindowReduction) -> bool:
    return not window.visits_every_tap and (window.stencil is None or window.stencil.pads_with_identity)


def pooled_axes(window: WindowReduction) -> list[int]:
    """In the order of their passes."""
    return [number for number in window.pass_order() if not window.axes[number].is_identity]


def run_length(window: WindowReduction, number: int) -> int:
    axis = window.axes[number]
    is_scanned = axis.stride == axis.dilation == 1 and axis.kernel >= _SHORTEST_SCAN and window.stencil is None
    return axis.kernel if is_scanned else _RUN if axis.overlap else 1


def private_arrays(
    window: WindowReduction, lengths: Sequence[int], is_leaf: bool
) -> list[tuple[list[int], list[DataType]]]:
    """The shape and the types of what each pass leaves in shared memory, for a region of these `lengths`.

    A pass along the rows has its threads go down them, so a row's pitch is odd, and the arrays' results are stored by a
    further pass.
    """
    shape, pooled = [axis.span(length) for axis, length in zip(window.axes, lengths, strict=True)], pooled_axes(window)
    if not is_by_axis(window):
        return [(shape, window.element_types)]
    found = []
    for number in pooled[: None if is_leaf and pooled and _is_along_rows(window, pooled[-1]) else -1]:
        shape = replaced(shape, number, lengths[number])
        found.append(([*shape[:-1], shape[-1] | 1], [*map(carrier, window.monoid.types)]))
    return found


def _is_along_rows(window: WindowReduction, number: int) -> bool:
    inner = product(axis.size for axis in window.axes[number + 1 :])
    return isinstance(inner, int) and inner < 16


class BlockMember:
    """`member` is restated on its region, whose lengths are at most `bounds`. `arrays` gives it shared memory."""

    def __init__(
        self,
        builder: Builder,
        thread: Expr,
        member: Member,
        bounds: Sequence[Int],
        arrays: Sequence[tuple[Sequence[Int], Sequence[Expr]]],
    ) -> None:
        self._builder, self._thread, self._member, self._bounds, self._arrays = builder, thread, member, bounds, arrays
        if member.window:
            self._repairs = Repairs.of(member.window)
            self._access = Access(builder, self._repairs.plain)

    @contextmanager
    def _each(self, lengths: Sequence[Int], bounds: Sequence[Int], fastest: int = -1) -> Iterator[list[Int]]:
        """Shares out the positions within `lengths`. It divides by the `bounds`, which are the same in every block."""
        order = sorted(range(len(lengths)), key=lambda number: number == fastest)
        extents = [lengths[n] if n == order[0] else bounds[n] for n in order]
        with shared_out(self._builder, self._thread, THREADS, product(extents)) as job:
            found = split(self._builder, job, extents) if extents else []
            coords = [self._builder.let("at", found[order.index(n)]) for n in range(len(lengths))]
            with self._builder.when(all_of(*(coords[n] < lengths[n] for n in order[1:]))):
                yield coords
        self._builder.do("barrier")

    def emit(self) -> None:
        member, builder = self._member, self._builder
        if member.window is None:
            with self._each(member.shape, self._bounds) as coords:
                indices = dict(zip(member.coords, coords, strict=True))
                values = Scalars(builder, indices, {}).results(member.values, [s.tensor.dtype for s in member.stores])
                for stored, value in zip(member.stores, values, strict=True):
                    store(builder, stored.tensor.pointer, index_at(stored.offset, indices), value)
        elif is_by_axis(member.window) and pooled_axes(member.window):
            self._by_axis(self._repairs.plain)
        else:
            self._tap_by_tap(self._repairs.plain)

    def _write(self, coords: Sequence[Int], total: State) -> None:
        """A total that may have overflowed is computed again with the whole state, one tap at a time."""
        repairs, builder = self._repairs, self._builder
        self._access.write(0, coords, total)
        if repairs.retries and self._member.window:
            totals = dict(zip(repairs.plain.monoid.left, total, strict=True))
            with builder.when(*Scalars(builder, {}, totals).results([repairs.is_suspect], [dtypes.boolean])):
                whole = Access(builder, self._member.window)
                whole.write(0, coords, self._visited(whole, coords, functools.partial(self._checked, whole, coords), 0))

    def _checked(self, access: Access, coords: Sequence[Int], numbers: Sequence[Int]) -> State:
        rows = zip(access.axes, coords, numbers, strict=True)
        return self._element(access, [axis.origin(at) + n * axis.dilation for axis, at, n in rows])

    def _element(self, access: Access, positions: Sequence[Int]) -> State:
        builder, reduction = self._builder, access.reduction
        positions = [builder.let("tap", at) for at in positions]
        padding = reduction.stencil.padding if reduction.stencil else reduction.monoid.identity
        element = builder.copy_state("element", access.evaluator().results(padding, reduction.element_types))
        pairs = zip(positions, access.axes, strict=True)
        with builder.when(all_of(*(within(at, axis.size) for at, axis in pairs if not axis.is_identity))):
            builder.assign_state(element, access.read(0, positions))
        return element

    def _visited(
        self, access: Access, coords: Sequence[Int], read: Callable[[Sequence[Int]], State], unrolled: int
    ) -> State:
        """One output's total. `read` gives the element at a tap's numbers."""
        builder, reduction, stencil = self._builder, access.reduction, access.reduction.stencil
        taps, kernels = np.argwhere(reduction.footprint()).tolist(), [axis.kernel for axis in access.axes]
        scalars = Scalars(builder, dict(zip((reduction.plane, *reduction.coords), (0, *coords), strict=True)), {})
        centres = {variable: scalars(value) for variable, value in (stencil.centres if stencil else {}).items()}

        def state(numbers: Sequence[Int]) -> State:
            found = read(numbers)
            for weighing in stencil.weighings if stencil else ():
                assert stencil
                weights = access.weights(weighing, dict(zip(stencil.numbers, numbers, strict=True)), 0, coords)
                found = weighing.at_tap(access, found, weights, centres)
            return found

        if isinstance(selection := reduction.monoid, Selection):
            total, columns = access.accumulator(), [Column(1, [k].__getitem__, p) for p, k, *_ in map(state, taps)]
            Selector(access, selection).select(
                columns, is_always_usual(reduction), lambda y: builder.assign_state(total, y)
            )
            return total
        if len(taps) <= unrolled:
            return access.combine_all([*map(state, taps)])
        table = builder.table("taps", [flatten(tap, kernels) for tap in taps])
        return access.fold(len(taps), lambda n: state(builder.split("number", builder.let("tap", table[n]), kernels)))

    def _tap_by_tap(self, window: WindowReduction) -> None:
        access, axes = self._access, window.axes
        if not self._arrays:  # it has one tap
            with self._each(window.outs, self._bounds) as coords:
                self._write(coords, self._visited(access, coords, functools.partial(self._checked, access, coords), 1))
            return
        ((shape, arrays),), spans = self._arrays, [axis.span(axis.out) for axis in axes]
        with self._each(spans, [axis.span(n) for axis, n in zip(axes, self._bounds, strict=True)]) as places:
            element = self._element(access, [at - axis.begin for at, axis in zip(places, axes, strict=True)])
            store_state(self._builder, arrays, flatten(places, shape), element)
        with self._each(window.outs, self._bounds) as coords:
            corner = self._builder.let(
                "corner", flatten([at * a.stride for at, a in zip(coords, axes, strict=True)], shape)
            )

            def read(numbers: Sequence[Int]) -> State:
                steps = [n * axis.dilation for n, axis in zip(numbers, axes, strict=True)]
                return load_state(self._builder, arrays, corner + flatten(steps, shape))

            self._write(coords, self._visited(access, coords, read, _UNROLLED_TAPS))

    def _run(
        self, window: WindowReduction, number: int, coords: Sequence[Int], tap: Callable[[int], State]
    ) -> Iterator[State]:
        """The totals of neighbouring outputs along one axis. `tap` takes a distance from the first one's origin."""
        access, axis, count = self._access, window.axes[number], run_length(window, number)
        weighing = window.stencil and window.stencil.along(number)
        if count == axis.kernel and count >= _SHORTEST_SCAN:
            yield from scan_in_registers(access, Line(lambda at: True, tap), count, count)
            return
        numbers = window.stencil.numbers if window.stencil else ()
        weights = (
            [access.weights(weighing, {numbers[number]: n}, 0, coords) for n in range(axis.kernel)] if weighing else []
        )
        for output in range(count):
            total: State | None = None
            for n in range(axis.kernel):
                state = tap(output * axis.stride + n * axis.dilation)
                if weighing:
                    total = weighing.accumulated(access, total or access.identity(), state, weights[n])
                else:
                    total = access.combine(total, state) if total else state
            yield total or ()

    def _by_axis(self, window: WindowReduction) -> None:
        lengths, bounds = list(window.sizes), [axis.span(n) for axis, n in zip(window.axes, self._bounds, strict=True)]
        for step, number in enumerate(pooled_axes(window)):
            lengths[number], bounds[number] = window.outs[number], self._bounds[number]
            self._pass(window, step, number, lengths, bounds)
        if len(self._arrays) == len(pooled_axes(window)):
            shape, arrays = self._arrays[-1]
            with self._each(lengths, bounds) as coords:
                self._write(coords, load_state(self._builder, arrays, flatten(coords, shape)))

    def _pass(
        self, window: WindowReduction, step: int, number: int, lengths: Sequence[Int], bounds: Sequence[Int]
    ) -> None:
        builder, access, axis, count = self._builder, self._access, window.axes[number], run_length(window, number)
        runs, most_runs = (replaced(each, number, ceil_div(each[number], count)) for each in (lengths, bounds))
        with self._each(runs, most_runs, number - 1 if _is_along_rows(window, number) else -1) as coords:
            first = builder.let("first", coords[number] * count)

            @functools.cache
            def tap(distance: int) -> State:
                position = axis.origin(first) + distance
                if distance >= axis.extent:  # the last run may have outputs that do not exist, and are not stored
                    position = least(position, axis.origin(axis.out - 1) + axis.extent - 1)
                position = builder.let("tap", position)
                at, state = replaced(coords, number, position), access.accumulator()
                with builder.when(not axis.is_padded or within(position, axis.size)):
                    shape, arrays = self._arrays[step - 1] if step else ((), ())
                    builder.assign_state(
                        state, load_state(builder, arrays, flatten(at, shape)) if step else access.read(0, at)
                    )
                return state

            for output, total in enumerate(self._run(window, number, coords, tap)):
                place = replaced(coords, number, first + output)
                with builder.when(output == 0 or first + output < axis.out):
                    if step < len(self._arrays):
                        store_state(builder, self._arrays[step][1], flatten(place, self._arrays[step][0]), total)
                    else:
                        self._write(place, total)
