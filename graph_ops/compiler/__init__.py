"""Generates source in a process of our own, unless the user has imported hidet.

Importing hidet raises the stack and recursion limits, installs signal handlers, and cannot be repeated once
interrupted, so it must not happen to the user's process.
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

from graph_ops.definitions.specs import SourceSpec, Spec
from graph_ops.errors import ToolError

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from graph_ops.compiler.server import serve; serve()"
)


class _Server:
    """It ends when its input closes. Ctrl-C does not reach it, since it has a session of its own."""

    def __init__(self) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START], stderr=self._log, start_new_session=True, **pipes
            )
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

    def close(self, is_ours: bool = True) -> None:
        if is_ours:
            self.process.kill()
        self.process.wait()  # at once in a forked child, which has no such process to wait for
        for file in (*self._pipes, self._log):
            file.raw.close()  # without flushing


_server: _Server | None = None
_lock = threading.RLock()  # neither hidet nor the pipes are thread-safe


def stop(is_ours: bool = True) -> None:
    global _server
    server, _server = _server, None
    if server:
        server.close(is_ours)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    stop(is_ours=False)


atexit.register(stop)
os.register_at_fork(after_in_child=_after_fork)


def request(function: str, *arguments: Any) -> Any:
    """Calls a function of `lowering`."""
    global _server
    with _lock:
        if hasattr(sys.modules.get("hidet"), "ir"):
            return getattr(importlib.import_module("graph_ops.compiler.lowering"), function)(*arguments)
        message = pickle.dumps((function, arguments))
        try:
            if _server is None or _server.process.poll() is not None:
                stop()
                _server = _Server()
            result, error = _server.ask(message)
        except BaseException:
            stop()  # or its answer would be taken for the next request's
            raise
    if error:
        raise error
    return result


def generate(
    spec: Spec, target: str, variant: str, rule: str | None = None, candidate: int = 0
) -> tuple[str, dict[str, Any]]:
    """A kernel's source, and what it takes to launch it."""
    if isinstance(spec, SourceSpec):
        return spec.source, spec.details
    generated: tuple[str, dict[str, Any]] = request("library", spec, target, variant, rule, candidate)
    return generated


def standalone_source(spec: Spec, target: str, variant: str, name: str) -> tuple[str, str]:
    """Source with a C launch function, for programs that run without graph_ops, and that function's declaration."""
    generated: tuple[str, str] = request("standalone", spec, target, variant, name)
    return generated
