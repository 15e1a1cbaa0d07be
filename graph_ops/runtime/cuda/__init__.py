"""The CUDA target: builds a kernel for a GPU, and launches it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graph_ops import compiler
from graph_ops.compiler import background
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Spec
from graph_ops.errors import ToolError, one_line
from graph_ops.runtime import cache, faults
from graph_ops.runtime.cuda import devices, gpu, nvrtc
from graph_ops.runtime.cuda.grids import ALIGNMENT, grids_of

# Given a size in bytes, it returns an object that keeps that much device memory alive, and the memory's address.
Allocate = Callable[[int], tuple[Any, int]]
# Queues a kernel without waiting, given the tensors' addresses, a stream, and the caller's allocator if it has one.
Launch = Callable[[Sequence[int], int, Allocate | None], None]


class CudaKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cuda", spec, variant, devices.nvrtc_version())

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None, candidate: int = 0) -> cache.Entry:
        source, details = compiler.generate(spec, "cuda", variant, rule, candidate)
        return cache.Entry(nvrtc.compile_cubin(source, variant)[0], details)

    def __init__(self, entry: cache.Entry) -> None:
        self.details = entry.details
        self.rules, self.order = entry.details["rules"], entry.details["order"]
        faults.register(entry.details["checks"])
        with background.delaying_exit():
            self._kernels = gpu.load_kernels(entry.binary, [f"pool_{n}" for n in range(len(entry.details["blocks"]))])

    def prepare(self, sizes: Sequence[int], device: int) -> Launch:
        return _PreparedLaunch(self.details, self._kernels, sizes, device).launch


class _PreparedLaunch:
    """A launch for fixed sizes. Only the addresses and the stream vary between calls."""

    def __init__(self, details: dict[str, Any], kernels: Sequence[Any], sizes: Sequence[int], device: int) -> None:
        core, self._device, self._context = devices.core(), device, gpu.context_of(device)
        self._launch, self._current_context = core.launch, devices.driver().cuCtxGetCurrent
        self._faults = faults.on_device(device)
        self._record = [self._faults.address()] if details["checks"] else []

        @functools.cache
        def grids(is_aligned: bool) -> tuple[list[tuple[Any, Any, tuple[int, ...]]], list[int], bool]:
            """The launches, the workspaces' bytes, and whether any is needed."""
            found, workspaces = grids_of(details, sizes, is_aligned)
            launches = [
                (core.LaunchConfig(grid=blocks, block=threads), kernels[number], integers)
                for number, blocks, threads, integers in found
            ]
            return launches, workspaces, any(workspaces)

        self._grids = grids

    def launch(self, addresses: Sequence[int], stream: int, allocate: Allocate | None) -> None:
        """Workspaces come from the caller's allocator if it has one, because that works under graph capture."""
        launches, workspaces, allocates = self._grids(not functools.reduce(operator.or_, addresses) % ALIGNMENT)
        if (allocates and allocate is None) or int(self._current_context()[1]) != self._context:
            with gpu.queue(self._device, stream) as queue:
                return self.launch(addresses, stream, allocate or queue.workspace)
        if self._faults.record is not None:
            self._faults.check()
        if allocates:
            held = [allocate(size) if size and allocate else (None, 0) for size in workspaces]
            workspaces = [address for _, address in held]
        try:
            for config, kernel, integers in launches:
                self._launch(gpu.stream_of(stream), config, kernel, *addresses, *workspaces, *self._record, *integers)
        except Exception as error:  # cuda.core's errors have no public base class
            raise ToolError(f"CUDA failed to launch a kernel on device {self._device}: {one_line(error)}") from error
        return None


def run_on_host_arrays(launch: Launch, device: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    with gpu.queue(device) as queue:
        buffers = [*map(queue.upload, inputs), *(queue.allocate(output.nbytes) for output in outputs)]
        addresses = [int(buffer.handle) for buffer in buffers]
        launch(addresses, gpu.LEGACY_STREAM, None)
        for address, output in zip(addresses[len(inputs) :], outputs, strict=True):
            queue.download(address, output)
        faults.on_device(device).check(is_later_call=False)
