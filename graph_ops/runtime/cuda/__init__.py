"""The CUDA target: builds a kernel for a GPU, and launches it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph_ops import compiler
from graph_ops.compiler import background
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Spec
from graph_ops.errors import ToolError
from graph_ops.runtime import cache, faults
from graph_ops.runtime.cuda import devices, gpu, nvrtc
from graph_ops.runtime.cuda.grids import ALIGNMENT, Grid, grids_of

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


class _Parameters:
    """The words that a call's launches take, and each launch's array of pointers to them, which the driver reads."""

    def __init__(self, buffers: int, record: Sequence[int], grids: Sequence[Grid], carried_words: int) -> None:
        words, tables = [*[0] * buffers, *record], []
        for grid in grids:
            # Carried words are one parameter, so only the first gets a pointer.
            plain_places = [n for n in range(len(grid.integers)) if n == 0 or n >= carried_words]
            tables.append([*range(buffers + len(record)), *(len(words) + n for n in plain_places)])
            words += grid.integers
        self.words = np.array([word % 2**64 for word in words], np.uint64)
        self._tables = [self.words.ctypes.data + self.words.itemsize * np.array(table) for table in tables]
        self.pointers = [table.ctypes.data for table in self._tables]


class _PreparedLaunch:
    """A launch for fixed sizes. Only the addresses and the stream vary between calls."""

    def __init__(self, details: dict[str, Any], kernels: Sequence[Any], sizes: Sequence[int], device: int) -> None:
        driver, self._device, self._context = devices.driver(), device, gpu.context_of(device)
        self._launch, self._current_context = driver.cuLaunchKernel, driver.cuCtxGetCurrent
        self._stream_of, self._faults = (
            functools.lru_cache(gpu.REMEMBERED_STREAMS)(driver.CUstream),
            faults.on_device(device),
        )
        self._record = [self._faults.address()] if details["checks"] else []
        self._carried_words = details["carried_words"]

        @functools.cache
        def launches(is_aligned: bool) -> tuple[list[Grid], list[Any], list[int], list[_Parameters]]:
            """The grids, their functions, the workspaces' bytes, and the parameter blocks that no thread is using."""
            grids, workspaces = grids_of(details, sizes, is_aligned)
            return grids, [gpu.function_of(kernels[g.number], device, g.shared_bytes) for g in grids], workspaces, []

        self._launches = launches

    def launch(self, addresses: Sequence[int], stream: int, allocate: Allocate | None) -> None:
        """Workspaces come from the caller's allocator if it has one, because that works under graph capture."""
        grids, functions, workspaces, idle = self._launches(not functools.reduce(operator.or_, addresses) % ALIGNMENT)
        if (allocate is None and any(workspaces)) or int(self._current_context()[1]) != self._context:
            with gpu.queue(self._device, stream) as queue:
                return self.launch(addresses, stream, allocate or queue.workspace)
        if self._faults.record is not None:
            self._faults.check()
        if workspaces:
            held = [allocate(size) if size and allocate else (None, 0) for size in workspaces]
            addresses = [*addresses, *(address for _, address in held)]
        try:
            parameters = idle.pop()
        except IndexError:
            parameters = _Parameters(len(addresses), self._record, grids, self._carried_words)
        parameters.words[: len(addresses)], queue = addresses, self._stream_of(stream)
        for grid, function, pointers in zip(grids, functions, parameters.pointers, strict=True):
            (status,) = self._launch(
                function, grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes, queue, pointers, 0
            )
            if status:
                raise ToolError(f"CUDA failed to launch a kernel on device {self._device}: {status.name}")
        idle.append(parameters)
        return None


def run_on_host_arrays(launch: Launch, device: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    with gpu.queue(device) as queue:
        buffers = [*map(queue.upload, inputs), *(queue.allocate(output.nbytes) for output in outputs)]
        addresses = [int(buffer.handle) for buffer in buffers]
        launch(addresses, gpu.LEGACY_STREAM, None)
        for address, output in zip(addresses[len(inputs) :], outputs, strict=True):
            queue.download(address, output)
        faults.on_device(device).check(is_later_call=False)
