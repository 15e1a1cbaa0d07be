"""Windows along the contiguous axis in a logarithmic number of steps.

As a row streams through registers, totals of 2 taps are combined into totals of 4, then of 8, and so on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hidet.ir import expr

from ...ir.expressions import State
from ...ir.integers import Int, ceil_div, least, power_of_two_from
from ...ir.monoid import Monoid
from ...window import Axis
from ..vectors.lanes import Lanes

_MOST_VECTORS_IN_REGISTERS = 2  # a longer delay goes through a ring buffer in scratch


class Doubling(NamedTuple):
    """Makes a total of `length` taps from two shorter ones. They overlap only if the reducer is idempotent."""

    length: int
    earlier: int
    later: int


def steps_of(kernel: int, monoid: Monoid) -> list[Doubling]:
    """The steps that build a window of `kernel` taps from powers of two, so that long delays are whole vectors."""
    steps, run, rest = [], 1, 0
    may_overlap = monoid.idempotent and monoid.commutative
    while True:
        if kernel & run and not may_overlap:
            steps += [Doubling(rest + run, rest, run)] * (rest > 0)
            rest += run
        if 2 * run > kernel:
            return steps + [Doubling(kernel, run, run)] * (may_overlap and run < kernel)
        steps.append(Doubling(2 * run, run, run))
        run *= 2


class _Delay:
    """A delay line: each call returns its input of `distance` elements ago. In registers, it starts as the identity."""

    def __init__(self, lanes: Lanes, distance: int) -> None:
        self.lanes, (self.vectors, self.rest) = lanes, divmod(distance, lanes.count)
        reach = ceil_div(distance, lanes.count)
        self.is_in_registers = reach <= _MOST_VECTORS_IN_REGISTERS
        self.history = [lanes.accumulator() for _ in range(reach if self.is_in_registers else self.rest > 0)]
        self.period = power_of_two_from(self.vectors)
        self.ring = [] if self.is_in_registers else lanes.allocate_state("ring", self.period * lanes.count)

    def _through_ring(self, state: State, time: Int) -> State:
        lanes, mask = self.lanes, self.period - 1
        delayed = lanes.load_state(self.ring, ((time - self.vectors) & mask) * lanes.count)
        lanes.store_state(self.ring, (time & mask) * lanes.count, state)
        return delayed

    def __call__(self, state: State, time: Int) -> State:
        lanes = self.lanes
        recent = [state if self.is_in_registers else self._through_ring(state, time), *self.history]
        delayed = lanes.slid(recent[-1], recent[-2], lanes.count - self.rest) if self.rest else recent[-1]
        delayed = lanes.builder.copy_state("delayed", delayed)
        for kept, newer in reversed([*zip(self.history, recent, strict=False)]):
            lanes.builder.assign_state(kept, newer)
        return delayed


def streamed(lanes: Lanes, axis: Axis, first: Int, taps: Callable[[Int], State]) -> Callable[[Int], State]:
    """Returns a function that gives the windows which start at a vector of positions.

    It keeps state, so it must be called once for each vector, in order, starting at `first`.
    """
    builder, steps = lanes.builder, steps_of(axis.kernel, lanes.monoid)
    delays = [_Delay(lanes, (step.length - step.earlier) * axis.dilation) for step in steps]
    time = builder.var("time", builder.index_type, expr.convert(0))

    def windows(start: Int) -> State:
        runs = {1: taps(builder.let("last_tap", start + (axis.extent - 1)))}
        for step, delay in zip(steps, delays, strict=True):
            runs[step.length] = lanes.combine(delay(runs[step.earlier], time), runs[step.later])
        builder.assign(time, time + 1)
        return runs[axis.kernel]

    lead = ceil_div(axis.extent - 1, lanes.count)
    if all(delay.is_in_registers for delay in delays):  # they start as the identity, so padding can be skipped
        lead = least(lead, ceil_div(first + (axis.extent - 1), lanes.count))
    lead = builder.let("lead", lead)
    with builder.loop("vector", lead) as vector:
        windows(first + (vector - lead) * lanes.count)
    return windows


def of_columns(lanes: Lanes, axis: Axis, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row that has one vector for each column.

    They combine in the same order as in `streamed`.
    """
    steps, padding = {step.length: step for step in steps_of(axis.kernel, lanes.monoid)}, lanes.identity()

    @functools.cache
    def run(length: int, column: int) -> State:
        if length == 1:
            return read(column) if 0 <= column < axis.size else padding
        _, earlier, later = steps[length]
        parts = run(earlier, column), run(later, column + (length - later) * axis.dilation)
        return padding if all(part is padding for part in parts) else lanes.combine(*parts)

    return (run(axis.kernel, axis.origin(output)) for output in range(axis.out))
