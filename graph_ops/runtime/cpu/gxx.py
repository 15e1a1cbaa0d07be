"""Builds and loads shared libraries with g++."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from graph_ops.compiler import processes
from graph_ops.errors import ToolError
from graph_ops.runtime.cache import Entry, content_key, get_or_build

# No fused multiply-add, so that a result does not depend on the instruction set.
FLAGS: tuple[str, ...] = (
    "-std=gnu++17",
    "-O2",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-exceptions",
    "-w",
    "-pipe",
)
# Skylake decodes a loop again on every iteration if a jump in it touches a 32-byte boundary.
FLAGS += ("-Wa,-mbranches-within-32B-boundaries",)


def executable() -> str:
    path = shutil.which("g++")
    if path is None:
        raise ToolError("g++ is not on PATH, and CPU kernels are built with it; install it (apt install g++)")
    return os.path.abspath(path)


def compile_source(source: str, flags: Sequence[str] = ("-shared",), objects: Sequence[bytes] = ()) -> bytes:
    """Runs g++ on files, not pipes: a child that was forked meanwhile would hold a pipe open, and g++ would wait."""
    try:
        with processes.temporary_folder() as folder:
            inputs = {f"{number}.o": content for number, content in enumerate(objects)} | {"kernel.cc": source.encode()}
            for name, content in inputs.items():
                (folder / name).write_bytes(content)
            with (folder / "log").open("wb") as log:
                command, environment = [executable(), *FLAGS, *inputs, "-o", "kernel", *flags], {"TMPDIR": str(folder)}
                files = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                process = processes.start(command, cwd=folder, env=os.environ | environment, **files)
            try:
                status = process.wait()
            finally:
                processes.stop(process)
            if status:
                printed = (folder / "log").read_text(errors="replace")
                causes = [line for line in printed.splitlines() if "error" in line] or [printed]
                raise ToolError(f"g++ failed with status {status}: {causes[0].strip()}")
            return (folder / "kernel").read_bytes()
    except OSError as error:
        raise ToolError(f"cannot build a kernel in the temporary folder: {error}") from error


def built(source: str, flags: Sequence[str] = ("-shared",), objects: Sequence[bytes] = ()) -> Entry:
    """The cached binary of this source. A change to our own code rebuilds only the sources that it alters."""
    key = content_key(source, FLAGS, tuple(flags), objects)
    return get_or_build(key, lambda: Entry(compile_source(source, flags, objects), {}))


def own_source(*names: str) -> str:
    """C++ files by their paths in our package, joined so that they need not include each other."""
    return "".join((Path(__file__).parents[2] / name).read_text() for name in names)


def load(entry: Entry) -> ctypes.CDLL:
    try:
        try:
            with entry.as_file() as path:
                return ctypes.CDLL(path)
        except OSError:
            # Another process evicted the file, or the cache's file system forbids executing it.
            with Entry(entry.binary, {}).as_file() as path:
                return ctypes.CDLL(path)
    except OSError as error:
        raise ToolError(f"cannot load a compiled kernel: {error}") from error
