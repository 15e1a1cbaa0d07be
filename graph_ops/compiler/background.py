"""A background thread that builds specialised kernels, for which no call is waiting."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from graph_ops.errors import GraphOpsError

_NAME = "graph_ops background"


class _BuildQueue:
    def __init__(self) -> None:
        self.jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        self.in_native_code, self.starting = threading.RLock(), threading.Lock()
        self.thread: threading.Thread | None = None

    def serve(self) -> None:
        while True:
            job = self.jobs.get()
            with contextlib.suppress(
                GraphOpsError
            ):  # if the compiler is missing, say, the general kernel keeps serving
                job()
            self.jobs.task_done()


_builder = _BuildQueue()


def submit(job: Callable[[], None]) -> None:
    with _builder.starting:
        if _builder.thread is None:
            _builder.thread = threading.Thread(target=_builder.serve, name=_NAME, daemon=True)
            try:
                _builder.thread.start()
            except (
                RuntimeError
            ):  # the process is at its limit of threads or memory, and the job is only an optimisation
                _builder.thread = None
                return
        _builder.jobs.put(job)


def finish() -> None:
    """Waits for every job."""
    _builder.jobs.join()


def is_current() -> bool:
    return threading.current_thread() is _builder.thread


def delaying_exit() -> contextlib.AbstractContextManager[object]:
    """Wraps a call into NVRTC or the driver, which must not be unloaded while the background thread is inside it."""
    return _builder.in_native_code if is_current() else contextlib.nullcontext()


def _after_fork() -> None:
    global _builder
    _builder = _BuildQueue()


def stop() -> None:
    """Drops the waiting jobs, and waits only for a running call into NVRTC or the driver."""
    with contextlib.suppress(queue.Empty):
        while True:
            _builder.jobs.get_nowait()
    _builder.in_native_code.acquire()


os.register_at_fork(after_in_child=_after_fork)
