"""Turns a kernel's report of an index out of range into an error.

A GPU kernel writes its report to pinned host memory, so a launch never has to wait. The next call on that device waits,
and raises the error.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from graph_ops.errors import ArgumentError
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.cuda.devices import driver, driver_call

Record = ctypes.c_int64 * 2  # `FaultRecord` in schedules/shared/scalars.h
_SIZE_BITS = 41
_messages: dict[int, str] = {}


def register(checks: Iterable[Sequence[Any]]) -> None:
    """Takes a kernel's `details["checks"]`: each check's code and message."""
    _messages.update({code: message for code, message in checks})  # noqa: C416


def error_in(record: Any, prefix: str = "") -> ArgumentError:
    code, size = divmod(record[0], 1 << _SIZE_BITS)
    message = _messages[code]
    for field, value in (("{index}", record[1]), ("{size}", size), ("{last}", size - 1)):
        message = message.replace(field, str(value))  # not `format`: the message may hold a user's name for a tensor
    return ArgumentError(prefix + message)


class DeviceFaults:
    """The fault record of one GPU, and the launches that may still write to it."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._events: list[Any] = []
        self.record: Any = None  # it is allocated for the first kernel that checks an index

    def address(self) -> int:
        if self.record is None:
            with gpu.queue(self._device), gpu.outside_capture():
                flags = driver().CU_MEMHOSTALLOC_PORTABLE | driver().CU_MEMHOSTALLOC_DEVICEMAP
                record = Record.from_address(int(driver_call("cuMemHostAlloc", ctypes.sizeof(Record), flags)))
            record[0], self.record = 0, record
        return ctypes.addressof(self.record)

    def watch(self, stream: int) -> None:
        """Call this after a launch that checks an index, with the device's context current."""
        if not int(driver_call("cuStreamIsCapturing", stream)):
            event = driver_call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            driver_call("cuEventRecord", event, stream)
            self._events.append(event)

    def check(self, is_later_call: bool = True) -> None:
        """Waits for the watched launches, and raises what any launch has reported."""
        while self._events:
            try:
                event = self._events.pop()
            except IndexError:  # another thread took it
                break
            with gpu.outside_capture():
                driver_call("cuEventSynchronize", event)
                driver_call("cuEventDestroy", event)
        if self.record is not None and self.record[0]:
            error = error_in(self.record, f"an earlier call on GPU {self._device} failed: " * is_later_call)
            self.record[0] = 0
            raise error


_by_device: dict[int, DeviceFaults] = {}


def on_device(device: int) -> DeviceFaults:
    return _by_device.get(device) or _by_device.setdefault(device, DeviceFaults(device))
