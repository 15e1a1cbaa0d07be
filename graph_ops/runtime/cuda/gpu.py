"""Work on a GPU, through cuda.core, which raises on each bad status."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import GraphOpsError, ToolError, one_line
from graph_ops.runtime.cuda.devices import core, driver, driver_call

LEGACY_STREAM = 0
REMEMBERED_STREAMS = 256
_REPEATS_IN_A_GRAPH = 16


@contextlib.contextmanager
def reporting(doing: str) -> Iterator[None]:
    try:
        yield
    except GraphOpsError:
        raise
    except Exception as error:  # cuda.core's errors have no public base class
        raise ToolError(f"CUDA failed while {doing}: {one_line(error)}") from error


def load_kernels(cubin: bytes, names: Sequence[str]) -> list[Any]:
    """Loads kernels without a context, so they can launch on any device of their architecture."""
    with reporting("loading a kernel"):
        module = core().ObjectCode.from_cubin(cubin)
        return [module.get_kernel(name) for name in names]


def function_of(kernel: Any, device: int, shared_bytes: int) -> Any:
    """The handle by which the driver launches a loaded kernel, once it may have this much dynamic shared memory."""
    if shared_bytes:
        attribute = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver_call("cuKernelSetAttribute", attribute, shared_bytes, kernel.handle, device)
    return driver().CUfunction(int(kernel.handle))


@functools.lru_cache(REMEMBERED_STREAMS)
def stream_of(handle: int) -> Any:
    """Wraps a stream's handle. The wrapper stays valid for a later stream that gets the same handle."""
    return core().Stream.from_handle(handle) if handle else core().LEGACY_DEFAULT_STREAM


@functools.cache
def context_of(device: int) -> int:
    """The primary context, which PyTorch, CuPy and ONNX Runtime use too."""
    with queue(device):
        return int(driver_call("cuCtxGetCurrent"))


class Queue:
    """A stream of one device. Nothing here waits for the GPU except `download`, `wait` and `time`."""

    def __init__(self, device: Any, stream: Any) -> None:
        self._device, self._stream = device, stream

    def allocate(self, size: int) -> Any:
        """Device memory, which is freed in stream order when the object is dropped."""
        return self._device.allocate(max(size, 1), stream=self._stream)

    def workspace(self, size: int) -> tuple[Any, int]:
        buffer = self.allocate(size)
        return buffer, int(buffer.handle)

    def upload(self, array: Array) -> Any:
        buffer = self.allocate(array.nbytes)
        if array.nbytes:
            buffer.copy_from(
                core().Buffer.from_handle(array.ctypes.data, array.nbytes, owner=array), stream=self._stream
            )
        return buffer

    def download(self, address: int, array: Array) -> None:
        if array.nbytes:
            host = core().Buffer.from_handle(array.ctypes.data, array.nbytes, owner=array)
            host.copy_from(core().Buffer.from_handle(address, array.nbytes), stream=self._stream)
        self.wait()

    def copy(self, source: int, destination: int, size: int) -> None:
        """Between two addresses on the device."""
        if size:
            source_buffer = core().Buffer.from_handle(source, size)
            core().Buffer.from_handle(destination, size).copy_from(source_buffer, stream=self._stream)

    def wait(self) -> None:
        self._stream.sync()

    def time(self, work: Callable[[int], object]) -> float:
        """The device's time in seconds for what `work` puts on the stream that it is given.

        The work is captured in a graph, which is launched once beforehand to keep the device busy, so the host's time
        does not count.
        """
        builder = self._device.create_graph_builder().begin_building(mode="thread_local")
        try:
            for _ in range(_REPEATS_IN_A_GRAPH):
                work(int(builder.stream.handle))
        finally:
            builder.end_building()
        graph = builder.complete()
        start, stop = (self._device.create_event({"timing_enabled": True}) for _ in range(2))
        for event in (start, stop):
            graph.launch(self._stream)
            self._stream.record(event)
        stop.sync()
        return float(stop - start) / 1000 / _REPEATS_IN_A_GRAPH


@contextlib.contextmanager
def queue(device: int, stream: int = LEGACY_STREAM) -> Iterator[Queue]:
    """Makes `device` current for the duration, and leaves the thread's context as it was, even if it had none."""
    previous = driver_call("cuCtxGetCurrent")
    with reporting(f"running on device {device}"):
        try:
            (wanted := core().Device(device)).set_current()
            yield Queue(wanted, stream_of(stream))
        finally:
            driver_call("cuCtxSetCurrent", previous)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allows calls that have nothing to do with a CUDA graph, which the driver refuses while one is being captured."""
    previous = driver_call(
        "cuThreadExchangeStreamCaptureMode", driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )
    try:
        yield
    finally:
        driver_call("cuThreadExchangeStreamCaptureMode", previous)
