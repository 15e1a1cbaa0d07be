"""Interleaved timing, so that a change in the machine's speed falls on every engine alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from graph_ops.compiler import background
from graph_ops.runtime.kernels import CALLS_BEFORE_SPECIALISING

ROUNDS = 5
_PAUSE_SECONDS = 0.1  # lets the last engine's spinning threads go to sleep
_BURST_SECONDS = 0.05
_FEWEST_CALLS = 3
_LONG_SECONDS = 0.25  # a call this long gains nothing from warm caches, so it is a burst by itself


def settle(call: Callable[[], object]) -> None:
    """Calls often enough that graph_ops has specialised, as it would have in a real program."""
    for _ in range(CALLS_BEFORE_SPECIALISING + 1):
        call()
    background.finish()


def _burst(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > _LONG_SECONDS:
        return first
    seconds: list[float] = []
    deadline = time.perf_counter() + _BURST_SECONDS
    while len(seconds) < _FEWEST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def time_interleaved(calls: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Seconds per call: the median over rounds of the median within a burst."""
    bursts = [{name: _burst(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(burst[name] for burst in bursts) for name in calls}
