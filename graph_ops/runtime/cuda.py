"""The CUDA target: builds cubins with NVRTC, which needs no GPU or toolkit, and launches them."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

from graph_ops import compiler, memo
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Spec
from graph_ops.errors import ToolError, one_line
from graph_ops.runtime import cache, gpu
from graph_ops.runtime.grids import grid_sizes

# Given a size in bytes: something that keeps device memory alive, and its address.
Allocate = Callable[[int], tuple[Any, int]]


@functools.cache
def _nvrtc_version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


def compile_cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of the registers and memory that it uses."""
    core, log = gpu.core(), io.StringIO()
    # No fused multiply-add, so that the GPU, the simulator and every candidate round alike.
    options = core.ProgramOptions(arch=architecture, std="c++17", fma=False, ptxas_options=["-v"], no_cache=True)
    try:
        return bytes(core.Program(source, "c++", options).compile("cubin", logs=log).code), log.getvalue()
    except Exception as error:  # cuda.core's errors have no public base class
        raise ToolError(f"NVRTC could not build a kernel for {architecture}: {one_line(error)}") from error


class CudaKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cuda", spec, variant, _nvrtc_version())

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None, candidate: int = 0) -> cache.Entry:
        source, details = compiler.generate(spec, "cuda", variant, rule, candidate)
        return cache.Entry(compile_cubin(source, variant)[0], details)

    def __init__(self, entry: cache.Entry) -> None:
        self.details = entry.details
        self.rules, self.order = entry.details["rules"], entry.details["order"]
        self._kernels = gpu.load_kernels(entry.binary, [f"pool_{n}" for n in range(len(entry.details["blocks"]))])
        self._grid_sizes = functools.lru_cache(memo.CAPACITY)(functools.partial(grid_sizes, entry.details))

    def launch(
        self, queue: gpu.Queue, addresses: Sequence[int], sizes: Sequence[int], allocate: Allocate | None = None
    ) -> None:
        """Workspaces come from the caller's allocator if it has one, which knows about graph capture."""

        def from_queue(size: int) -> tuple[Any, int]:
            buffer = queue.allocate(size)
            return buffer, int(buffer.handle)

        blocks, workspace_bytes = self._grid_sizes(tuple(sizes))
        workspaces = [(allocate or from_queue)(size) if size else (None, 0) for size in workspace_bytes]
        for kernel, count in zip(self._kernels, blocks, strict=True):
            if count:
                queue.launch(kernel, count, self.details["threads"], [*addresses, *(at for _, at in workspaces)], sizes)


def run_on_host_arrays(
    kernel: Any, device: int, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Sequence[int]
) -> None:
    with gpu.queue(device) as queue:
        buffers = [*map(queue.upload, inputs), *(queue.allocate(output.nbytes) for output in outputs)]
        addresses = [int(buffer.handle) for buffer in buffers]
        kernel.launch(queue, addresses, sizes)
        for address, output in zip(addresses[len(inputs) :], outputs, strict=True):
            queue.download(address, output)
