"""Builds and loads shared libraries with the C++ compiler that CXX names."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graph_ops._schedules.instruction_sets import ARCHITECTURES, Architecture
from graph_ops.compiler import processes
from graph_ops.errors import ArgumentError, ToolError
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


class Compiler(NamedTuple):
    command: tuple[str, ...]
    is_clang: bool
    architecture: Architecture  # what it builds for


def host_architecture() -> Architecture:
    if (machine := platform.machine()) not in ARCHITECTURES:
        raise ToolError(f"this machine is {machine}, and kernels are built only for {' and '.join(ARCHITECTURES)}")
    return ARCHITECTURES[machine]


def chosen() -> str:
    """As for make, it may hold arguments. Cache keys hold this text, so a cached kernel runs with no compiler."""
    return os.environ.get("CXX", "").strip() or "g++"


def _output_of(command: Sequence[str], inputs: Mapping[str, bytes], flags: Sequence[str]) -> bytes:
    """Uses files, not pipes: a child that was forked meanwhile would hold a pipe open, and the compiler would wait."""
    try:
        with processes.temporary_folder() as folder:
            for name, content in inputs.items():
                (folder / name).write_bytes(content)
            with (folder / "log").open("wb") as log:
                files = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                environment = os.environ | {"TMPDIR": str(folder)}
                arguments = [*command, *inputs, "-o", "kernel", *flags]
                process = processes.start(arguments, cwd=folder, env=environment, **files)
            try:
                status = process.wait()
            finally:
                processes.stop(process)
            if status:
                printed = (folder / "log").read_text(errors="replace")
                causes = [line for line in printed.splitlines() if "error" in line] or [printed]
                raise ToolError(f"{Path(command[0]).name} failed with status {status}: {causes[0].strip()}")
            return (folder / "kernel").read_bytes()
    except OSError as error:
        raise ToolError(f"cannot build a kernel in the temporary folder: {error}") from error


@functools.cache
def _identified(command: tuple[str, ...]) -> Compiler:
    """Asks for its predefined macros, since a name such as c++ does not say what it is."""
    macros = _output_of(command, {"empty.cc": b""}, ["-dM", "-E"]).decode(errors="replace").split()
    for machine, architecture in ARCHITECTURES.items():
        if f"__{machine}__" in macros:
            return Compiler(command, "__clang__" in macros, architecture)
    raise ToolError(f"{shlex.join(command)} builds for neither {' nor '.join(ARCHITECTURES)}")


def compiler(text: str | None = None) -> Compiler:
    """The one that `text` names, or else CXX."""
    try:
        name, *arguments = shlex.split(text := text or chosen())
    except ValueError as error:
        raise ArgumentError(f"CXX is {text!r}, which is not a command: {error}") from None
    if (path := shutil.which(name)) is None:
        raise ToolError(
            f"{name} is not on PATH, and CPU kernels need a C++ compiler; install one (apt install g++, or apt install "
            "clang), and name it in CXX unless it is g++"
        )
    return _identified((os.path.abspath(path), *arguments))


def compile_source(
    source: str,
    flags: Sequence[str] = ("-shared",),
    objects: Sequence[bytes] = (),
    architecture: Architecture | None = None,
    tool: Compiler | None = None,
) -> bytes:
    """By default it is for this machine, and by the compiler that CXX names."""
    tool, wanted = tool or compiler(), architecture or host_architecture()
    if tool.architecture is not wanted:
        raise ToolError(
            f"{chosen()} builds for {tool.architecture.machine}, and this code is for {wanted.machine}; set CXX to a "
            f"compiler for it, such as {wanted.machine}-linux-gnu-g++"
        )
    # GCC's unique symbols would keep a library loaded for ever.
    own = (*FLAGS, *wanted.compiler_flags(tool.is_clang), *["-fno-gnu-unique"] * (not tool.is_clang))
    inputs = {f"{number}.o": content for number, content in enumerate(objects)} | {"kernel.cc": source.encode()}
    return _output_of(tool.command, inputs, [*own, *flags])


def built(
    source: str,
    flags: Sequence[str] = ("-shared",),
    objects: Sequence[bytes] = (),
    architecture: Architecture | None = None,
) -> Entry:
    """The cached binary of this source. A change to our own code rebuilds only the sources that it alters."""
    key = content_key(source, chosen(), (architecture or host_architecture()).machine, FLAGS, tuple(flags), objects)
    return get_or_build(key, lambda: Entry(compile_source(source, flags, objects, architecture), {}))


def own_source(*names: str) -> str:
    """C++ files by their paths in our package, joined so that they need not include each other."""
    return "".join((Path(__file__).parents[2] / name).read_text() for name in names)


def host_primitives() -> str:
    """What a hand-written file needs of this machine's instruction set."""
    return "#include <stdint.h>\n#include <string.h>\n" + host_architecture().header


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
