"""Windows along the contiguous axis, from runs of taps that double in length as a row streams through registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hidet.ir import expr

from ..expressions import State
from ..integers import Int, ceil_div, least, power_of_two_from
from ..monoid import Monoid
from ..window import Sliding
from .lanes import Lanes

_MOST_VECTORS_IN_REGISTERS = 2  # of one delay; a longer one goes through scratch


class Step(NamedTuple):
    """A run of `length` taps, from the runs that start and end it. These overlap only where that is harmless."""

    length: int
    earlier: int
    later: int


def steps_of(kernel: int, monoid: Monoid) -> list[Step]:
    """Each bit of the kernel adds a power of two, so that long delays are whole vectors."""
    steps, run, rest = [], 1, 0
    may_overlap = monoid.idempotent and monoid.commutative
    while True:
        if kernel & run and not may_overlap:
            steps += [Step(rest + run, rest, run)] * (rest > 0)
            rest += run
        if 2 * run > kernel:
            return steps + [Step(kernel, run, run)] * (may_overlap and run < kernel)
        steps.append(Step(2 * run, run, run))
        run *= 2


class _Delay:
    """Gives back what it was given `distance` elements ago, and at first the identity if it `is_in_registers`."""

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


def streamed(lanes: Lanes, axis: Sliding, first: Int, taps: Callable[[Int], State]) -> Callable[[Int], State]:
    """The windows that start at a vector of positions. They must be asked for in order, from `first` on, and once."""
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
    if all(delay.is_in_registers for delay in delays):  # padding would leave them as they are
        lead = least(lead, ceil_div(first + (axis.extent - 1), lanes.count))
    lead = builder.let("lead", lead)
    with builder.loop("vector", lead) as vector:
        windows(first + (vector - lead) * lanes.count)
    return windows


def of_columns(lanes: Lanes, axis: Sliding, read: Callable[[int], State]) -> Iterator[State]:
    """The windows of a short row whose every column is a vector, combined as `streamed` combines them."""
    steps, padding = {step.length: step for step in steps_of(axis.kernel, lanes.monoid)}, lanes.identity()

    @functools.cache
    def run(length: int, column: int) -> State:
        if length == 1:
            return read(column) if 0 <= column < axis.size else padding
        _, earlier, later = steps[length]
        parts = run(earlier, column), run(later, column + (length - later) * axis.dilation)
        return padding if all(part is padding for part in parts) else lanes.combine(*parts)

    return (run(axis.kernel, axis.origin(output)) for output in range(axis.out))
