"""Generates source in a child process, unless the user has already imported hidet.

Importing hidet raises the stack and recursion limits, installs signal handlers, and cannot be repeated once it is
interrupted. So we never do it in the user's process. Background builds always get a process of their own.
"""

from __future__ import annotations

import atexit
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import Any

from graph_ops import forks
from graph_ops.compiler import background, processes
from graph_ops.definitions.specs import SourceSpec, Spec
from graph_ops.errors import ToolError

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from graph_ops.compiler.server import serve; serve()"
)


class _Server:
    """The compiler's process. It ends when its input is closed."""

    def __init__(self) -> None:
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            command = [sys.executable, "-P", "-c", _START]
            self.process = processes.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            raise ToolError(f"cannot start the compiler's process with {sys.executable}: {error}") from error
        self._pipes: list[Any] = [self.process.stdin, self.process.stdout]
        self._greeting = pickle.dumps([os.fspath(entry) for entry in sys.path])

    def ask(self, request: bytes) -> tuple[Any, Exception | None]:
        try:
            self._pipes[0].write(self._greeting + request)
            self._pipes[0].flush()
            self._greeting = b""
            answer: tuple[Any, Exception | None] = pickle.load(self._pipes[1])
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self._log.seek(0)
            last_words = "".join(self._log.read().decode(errors="replace").splitlines()[-1:])
            raise ToolError(f"the compiler's process ended with status {status}: {last_words}") from None
        return answer

    def close_files(self) -> None:
        for file in (*self._pipes, self._log):
            file.raw.close()  # without flushing


class _Channel:
    def __init__(self) -> None:
        self.server: _Server | None = None
        self.lock = threading.RLock()  # neither hidet nor the pipes are thread-safe

    def stop(self) -> None:
        server, self.server = self.server, None
        if server:
            server.close_files()
            processes.stop(server.process)

    def ask(self, message: bytes) -> tuple[Any, Exception | None]:
        try:
            if self.server is None or self.server.process.poll() is not None:
                self.stop()
                with forks.postponed:  # a forked child must find these pipes, in order to close its copies
                    self.server = _Server()
            return self.server.ask(message)
        except BaseException:
            self.stop()  # otherwise its late answer would be taken for the next request's
            raise


_channels = _Channel(), _Channel()  # the second is for background builds


def _before_exit() -> None:
    for channel in _channels:
        if channel.lock.acquire(blocking=False):  # otherwise another thread is using the pipes
            if channel.server:
                channel.server.close_files()
            channel.lock.release()


def _after_fork() -> None:
    for channel in _channels:
        channel.lock = threading.RLock()
        channel.stop()  # `processes` has forgotten the parent's server by now, so this leaves it running


atexit.register(_before_exit)
os.register_at_fork(after_in_child=_after_fork)


def request(function: str, *arguments: Any) -> Any:
    """Calls a function of `lowering`."""
    channel = _channels[background.is_current()]
    with channel.lock:
        if hasattr(sys.modules.get("hidet"), "ir") and not background.is_current():
            with forks.postponed:  # hidet takes locks of its own
                return getattr(importlib.import_module("graph_ops.compiler.lowering"), function)(*arguments)
        result, error = channel.ask(pickle.dumps((function, arguments)))
    if error:
        raise error
    return result


def generate(
    spec: Spec, target: str, variant: str, rule: str | None = None, candidate: int = 0
) -> tuple[str, dict[str, Any]]:
    """A kernel's source, and the details that are needed to launch it."""
    if isinstance(spec, SourceSpec):
        return spec.source, spec.details
    generated: tuple[str, dict[str, Any]] = request("library", spec, target, variant, rule, candidate)
    return generated


def standalone_source(spec: Spec, target: str, variant: str, name: str) -> tuple[str, str]:
    """Source with a C launch function, for programs that run without graph_ops, and that function's declaration."""
    generated: tuple[str, str] = request("standalone", spec, target, variant, name)
    return generated
