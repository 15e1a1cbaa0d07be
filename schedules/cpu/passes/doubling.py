"""Doubling along the contiguous axis. A fixed window's runs stream through registers; any other's lie in a buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hidet.ir import dtypes, expr

from ...algorithms.doubling import doubled, steps_of
from ...ir.expressions import Expr, State
from ...ir.integers import Int, ceil_div, least, power_of_two_from
from ...window import Axis
from ..vectors.lanes import Lanes, Row

_RADIX = 4
_MOST_VECTORS_IN_REGISTERS = 2  # a longer delay goes through a ring buffer in scratch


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


def lengthen_runs(
    lanes: Lanes, buffers: Sequence[Expr], ends: tuple[Int, Int], length: Int, apart: Int, count: int
) -> None:
    """Combines `count` runs that lie `apart` from the first of the `ends`, and stores the total from the second."""

    def longer(at: Int) -> State:
        return doubled(lanes, [lanes.load_state(buffers, ends[0] + at + n * apart) for n in range(count)])

    lanes.fill(length, buffers, ends[1], longer)


def in_a_buffer(lanes: Lanes, axis: Axis, runs: Sequence[Expr], partial: Sequence[Expr], outputs: Int) -> Row:
    """The windows of run-time length over the elements in `runs`, in the same order as `streamed` combines them.

    Each pass makes the runs four times as long. Unless they may overlap, a window takes as many of each length as the
    digits of its own length say, and keeps their total in `partial`.
    """
    builder, taps, pitch = lanes.builder, lanes.builder.let("taps", axis.full_taps), axis.dilation
    run, done = (builder.var(hint, dtypes.int64, expr.convert(n)) for hint, n in (("run", 1), ("done", 0)))

    def with_runs(at: Int, count: Int, bits: Sequence[int]) -> State:
        total = lanes.accumulator()
        with builder.when(done > 0):
            lanes.assign(total, lanes.load_state(partial, at))
        for bit in bits:
            with builder.when(count & bit != 0):
                starts = (done + ((count & bit - 1) + n) * run for n in range(bit))
                lanes.update(total, doubled(lanes, [lanes.load_state(runs, at + start * pitch) for start in starts]))
        return total

    with builder.while_(run * (2 * _RADIX if partial else _RADIX) <= taps - done - (not partial)):
        if partial:
            with builder.when((digit := builder.let("digit", (taps - done) // run % _RADIX)) > 0):
                lanes.fill(outputs, partial, 0, lambda at: with_runs(at, digit, (1, 2)))
            builder.assign(done, done + digit * run)
        lengthen_runs(lanes, runs, (0, 0), outputs + (taps - run * _RADIX) * pitch, run * pitch, _RADIX)
        builder.assign(run, run * _RADIX)
    if partial:
        count = builder.let("count", (taps - done) // run)
        return lambda at, _: with_runs(at, count, (1, 2, 4))
    starts = [builder.let("start", least(number * run, taps - run) * pitch) for number in range(_RADIX)]
    return lambda at, _: lanes.combine_all([lanes.load_state(runs, at + start) for start in starts])
