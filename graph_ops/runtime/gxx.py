"""Builds and loads shared libraries with g++."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from graph_ops.compiler.background import politely
from graph_ops.errors import ToolError
from graph_ops.runtime.cache import Entry, get_or_build, key_of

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
# Skylake decodes a loop afresh on every trip if a jump in it touches a 32-byte boundary.
FLAGS += ("-Wa,-mbranches-within-32B-boundaries",)


def executable() -> str:
    path = shutil.which("g++")
    if path is None:
        raise ToolError("g++ is not on PATH, and CPU kernels are built with it; install it (apt install g++)")
    return path


def compile_source(source: str, flags: Sequence[str] = ("-shared",), objects: Sequence[bytes] = ()) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="graph_ops-") as directory:
            output = Path(directory) / "kernel"
            linked = [Path(directory) / f"{number}.o" for number in range(len(objects))]
            for path, content in zip(linked, objects, strict=True):
                path.write_bytes(content)
            command = politely(executable(), *FLAGS, *map(str, linked), "-x", "c++", "-", "-o", str(output), *flags)
            result = subprocess.run(
                command, input=source, capture_output=True, text=True, errors="replace", check=False
            )
            if result.returncode != 0:
                causes = [line for line in result.stderr.splitlines() if "error" in line] or [result.stderr]
                raise ToolError(f"g++ failed with status {result.returncode}: {causes[0].strip()}")
            return output.read_bytes()
    except OSError as error:
        raise ToolError(f"cannot build a kernel in the temporary folder: {error}") from error


def built(source: str, flags: Sequence[str] = ("-shared",), objects: Sequence[bytes] = ()) -> Entry:
    """Through the cache."""
    return get_or_build(key_of(source, flags, objects), lambda: Entry(compile_source(source, flags, objects), {}))


def own_source(*names: str) -> str:
    """Files of this folder, joined in place of including each other."""
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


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
