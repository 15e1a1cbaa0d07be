"""`tune=True`: times a rule's candidates on the first call's own data, and caches the winner with every timing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from graph_ops.definitions.specs import Spec
from graph_ops.runtime import cache
from graph_ops.runtime.cuda import Allocate, CudaKernel, Launch, devices, gpu
from graph_ops.runtime.targets import Target

_TIMINGS = 3


class TunedKernel:
    def __init__(self, spec: Spec, target: Target) -> None:
        self._spec, self._target = spec, target

    def candidates(self) -> list[cache.Entry]:
        """The default comes first. Each is cached, since another size or another card times the same ones."""

        def built(number: int) -> cache.Entry:
            key = cache.key_of("candidate", CudaKernel.key(self._spec, self._target.variant), number)
            return cache.get_or_build(key, partial(CudaKernel.build, self._spec, self._target.variant, None, number))

        first = built(0)
        return [first, *map(built, range(1, first.details["candidates"]))]

    def _fastest(self, sizes: Sequence[int], addresses: Sequence[int], stream: int) -> cache.Entry:
        def seconds(entry: cache.Entry) -> float:
            launch, held = CudaKernel(entry).prepare(sizes, self._target.device), list[Any]()
            with gpu.queue(self._target.device, stream) as queue:
                # The first launch allocates the workspaces, and the timed launches reuse them.
                launch(addresses, stream, lambda size: held.append(queue.workspace(size)) or held[-1])  # type: ignore[func-returns-value]
                again = itertools.cycle(held)
                return min(
                    queue.time(lambda on_stream: launch(addresses, on_stream, lambda _: next(again)))
                    for _ in range(_TIMINGS)
                )

        entries = self.candidates()
        if len(entries) == 1:
            return entries[0]
        times = [*map(seconds, entries)]
        timings = [
            {"kernels": entry.details["chosen"], "seconds": time} for entry, time in zip(entries, times, strict=True)
        ]
        winner = entries[times.index(min(times))]
        return cache.Entry(winner.binary, winner.details | {"timings": timings})

    def prepare(self, sizes: Sequence[int], device: int) -> Launch:
        """Returns the launch, which tunes on its first call. Sizes within a factor of two share a winner."""
        winner: list[Launch] = []

        def launch(addresses: Sequence[int], stream: int, allocate: Allocate | None) -> None:
            if not winner:
                kernel = CudaKernel.key(self._spec, self._target.variant)
                key = cache.key_of(
                    "tuned", kernel, devices.card(device).name, [int(size).bit_length() for size in sizes]
                )
                entry = cache.get_or_build(key, lambda: self._fastest(sizes, addresses, stream))
                winner.append(CudaKernel(entry).prepare(sizes, device))
            winner[0](addresses, stream, allocate)

        return launch
