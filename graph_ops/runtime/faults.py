"""Turns a kernel's report of an index out of range, or of a result that does not fit its type, into an error.

A GPU kernel writes its report to pinned host memory, which every call on that device reads. So no call waits for the
GPU, and the error is raised by the first one that is made after the kernel has run.
"""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from graph_ops.errors import ArgumentError
from graph_ops.runtime.cuda import gpu
from graph_ops.runtime.cuda.devices import driver, driver_call

Record = ctypes.c_int64 * 2  # `FaultRecord` in schedules/shared/include/scalars.h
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
    """The fault record of one GPU."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.record: Any = None  # it is allocated for the first kernel that can report a fault

    def address(self) -> int:
        if self.record is None:
            with gpu.queue(self._device), gpu.outside_capture():
                flags = driver().CU_MEMHOSTALLOC_PORTABLE | driver().CU_MEMHOSTALLOC_DEVICEMAP
                record = Record.from_address(int(driver_call("cuMemHostAlloc", ctypes.sizeof(Record), flags)))
            record[0], self.record = 0, record
            atexit.register(self.check)  # a fault in a program's last call is printed, and not lost
        return ctypes.addressof(self.record)

    def check(self, is_later_call: bool = True) -> None:
        """Raises what any finished kernel has reported."""
        if self.record is not None and self.record[0]:
            error = error_in(self.record, f"an earlier call on GPU {self._device} failed: " * is_later_call)
            self.record[0] = 0
            raise error


_by_device: dict[int, DeviceFaults] = {}


def on_device(device: int) -> DeviceFaults:
    return _by_device.get(device) or _by_device.setdefault(device, DeviceFaults(device))
