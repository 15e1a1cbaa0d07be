"""Starts the compilers' processes so that neither a fork nor the end of the program has to wait for them."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graph_ops import forks
from graph_ops.compiler import background
from graph_ops.errors import ToolError

Process = subprocess.Popen[bytes]
_running: set[Process] = set()
_folders: set[str] = set()
_is_exiting = False


def _refuse_while_exiting() -> None:
    if _is_exiting and background.is_current():
        raise ToolError("the program is exiting")


def start(command: Sequence[str], **options: Any) -> Process:
    """Starts a process in a group of its own, which Ctrl-C does not reach.

    Background builds get the lowest priority.
    """
    with forks.postponed:
        _refuse_while_exiting()
        process = subprocess.Popen(
            ["nice", "-n", "19"] * background.is_current() + [*command], process_group=0, **options
        )
        _running.add(process)
    return process


def _kill(process: Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def stop(process: Process) -> None:
    _kill(process)
    process.wait()
    _running.discard(process)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike `tempfile.TemporaryDirectory`, it is not removed when a forked child exits."""
    owner = os.getpid()
    with forks.postponed:
        _refuse_while_exiting()
        _folders.add(folder := tempfile.mkdtemp(prefix="graph_ops-"))
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)
            _folders.discard(folder)


def _forget_all() -> None:
    for process in list(_running):
        process.returncode = -signal.SIGKILL  # so that nothing waits for it, or warns that it still runs
    _running.clear()
    _folders.clear()


def _before_exit() -> None:
    """Kills the processes without waiting, since one of low priority may take seconds to end on a busy machine."""
    global _is_exiting
    with forks.postponed:
        _is_exiting = True
        for process in list(_running):
            _kill(process)
        for folder in list(_folders):
            shutil.rmtree(folder, ignore_errors=True)
        _forget_all()
    background.stop()


atexit.register(_before_exit)
os.register_at_fork(after_in_child=_forget_all)
