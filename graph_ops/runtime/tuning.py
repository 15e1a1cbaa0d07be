"""`tune=True`: times a rule's candidates on the first call's own data, and caches the winner."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from graph_ops.definitions.specs import Spec
from graph_ops.runtime import cache, gpu
from graph_ops.runtime.cuda import Allocate, CudaKernel
from graph_ops.runtime.targets import Target

_TIMINGS = 5


class TunedKernel:
    def __init__(self, spec: Spec, target: Target) -> None:
        self._spec, self._target = spec, target
        self._winner: CudaKernel | None = None

    def launch(
        self, queue: gpu.Queue, addresses: Sequence[int], sizes: Sequence[int], allocate: Allocate | None = None
    ) -> None:
        def seconds(entry: cache.Entry) -> float:
            work = partial(CudaKernel(entry).launch, queue, addresses, sizes, allocate)
            return min(queue.time(work) for _ in range(_TIMINGS))

        def fastest() -> cache.Entry:
            build = partial(CudaKernel.build, self._spec, self._target.variant, None)
            first = build(0)
            return min([first, *map(build, range(1, first.details["candidates"]))], key=seconds)

        if self._winner is None:
            key = cache.key_of(
                "tuned", CudaKernel.key(self._spec, self._target.variant), gpu.device_name(self._target.device)
            )
            self._winner = CudaKernel(cache.get_or_build(key, fastest))
        self._winner.launch(queue, addresses, sizes, allocate)
