"""Every call to the CUDA driver, through cuda.core, which raises on each bad status."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graph_ops.definitions.dtypes import Array
from graph_ops.errors import GraphOpsError, ToolError, one_line

OLDEST_ARCHITECTURE = 75
LEGACY_STREAM = 0
_NO_SYNCHRONISATION = -1  # DLPack's stream number for "the consumer orders its own work"


def core() -> Any:
    import cuda.core

    return cuda.core


@contextlib.contextmanager
def _reporting(doing: str) -> Iterator[None]:
    try:
        yield
    except GraphOpsError:
        raise
    except Exception as error:  # cuda.core's errors have no public base class
        raise ToolError(f"CUDA failed while {doing}: {one_line(error)}") from error


@functools.cache
def _why_unusable() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, spare the import of cuda.core
        oldest = min(int(device.arch) for device in core().Device.get_all_devices())
    except Exception as error:
        return one_line(error)
    return None if oldest >= OLDEST_ARCHITECTURE else f"sm_{oldest} is older than sm_{OLDEST_ARCHITECTURE}"


def is_usable() -> bool:
    return _why_unusable() is None


def _device(number: int | None) -> Any:
    if not is_usable():
        raise ToolError(
            f'target "cuda" needs an NVIDIA GPU and a driver for CUDA 13 ({_why_unusable()}); '
            'use target "cpu", or "cuda-sim" to check the CUDA kernels without one'
        )
    with _reporting("opening the device"):
        return core().Device(number)


def current_device() -> int:
    return int(_device(None).device_id)


def architecture(device: int) -> str:
    return f"sm_{_device(device).arch}"


def device_name(device: int) -> str:
    return str(_device(device).name)


def load_kernels(cubin: bytes, names: Sequence[str]) -> list[Any]:
    """They belong to no context, so they launch on any device of their architecture."""
    with _reporting("loading a kernel"):
        module = core().ObjectCode.from_cubin(cubin)
        return [module.get_kernel(name) for name in names]


def address_of(array: Any) -> int:
    """Through DLPack. We launch on the array's own stream, so there is nothing to wait for."""
    from cuda.core.utils import StridedMemoryView

    with _reporting("reading a device array"):
        return int(StridedMemoryView.from_dlpack(array, stream_ptr=_NO_SYNCHRONISATION).ptr)


class Queue:
    """A stream of one device. Nothing here waits for the GPU except `download`, `wait` and `time`."""

    def __init__(self, device: Any, stream: Any) -> None:
        self._device, self._stream = device, stream

    def launch(self, kernel: Any, blocks: int, threads: int, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        config = core().LaunchConfig(grid=blocks, block=threads)
        core().launch(self._stream, config, kernel, *addresses, *map(np.int64, sizes))

    def allocate(self, size: int) -> Any:
        """Freed in stream order when dropped."""
        return self._device.allocate(max(size, 1), stream=self._stream)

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

    def wait(self) -> None:
        self._stream.sync()

    def time(self, work: Callable[[], object]) -> float:
        """Seconds, by device events."""
        start, stop = (self._device.create_event({"timing_enabled": True}) for _ in range(2))
        self._stream.record(start)
        work()
        self._stream.record(stop)
        stop.sync()
        return float(stop - start) / 1000


@contextlib.contextmanager
def queue(device: int, stream: int = LEGACY_STREAM) -> Iterator[Queue]:
    """Makes `device` current for the duration, and leaves the caller's as it was."""
    previous, wanted = _device(None), _device(device)
    with _reporting(f"running on device {device}"):
        wanted.set_current()
        try:
            yield Queue(wanted, core().Stream.from_handle(stream) if stream else core().LEGACY_DEFAULT_STREAM)
        finally:
            if previous.device_id != device:
                previous.set_current()
