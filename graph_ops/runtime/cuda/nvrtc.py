"""Compiles CUDA source with NVRTC. It needs no GPU, driver or toolkit."""

from __future__ import annotations

import re
from typing import Any

from graph_ops.compiler import background
from graph_ops.errors import ToolError, one_line
from graph_ops.runtime.cuda import devices

_FIRST_WITH_A_CACHE = (12, 9)
_SHARES_OF_ROOM = (1, 0.8, 0)
_ROOM = re.compile(r"(KERNEL_WITH_ROOM\(\d+, )(\d+)\)")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(devices.nvrtc(), f"nvrtc{name}")(*arguments)
    if status:
        raise ToolError(f"NVRTC failed in {name}: {status.name}")
    return results[0] if results else None


def _fetched(program: Any, what: str) -> bytes:
    content = bytearray(_call(f"Get{what}Size", program))
    _call(f"Get{what}", program, content)
    return bytes(content)


def compile_cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, or PTX for a "compute_" architecture, and the assembler's report of registers and memory.

    A kernel's request for room rests on an estimate. If it makes the assembler spill, the request is lowered.
    """
    for share in _SHARES_OF_ROOM:
        lowered = _ROOM.sub(lambda found, share=share: f"{found[1]}{max(int(int(found[2]) * share), 1)})", source)  # type: ignore[misc]
        binary, log = _compiled(lowered, architecture)
        if not (re.search(r"[1-9]\d* bytes spill", log) and re.search(r"ROOM\(\d+, (?!1\))\d", lowered)):
            break
    return binary, log


def _compiled(source: str, architecture: str) -> tuple[bytes, str]:
    # No fused multiply-add, so that the GPU, the simulator and every candidate round alike.
    options = [f"-arch={architecture}", "-std=c++17", "--fmad=false", "--ptxas-options=-v", "--disable-warnings"]
    # NVRTC's own cache starts the driver, and a hit in it gives no report.
    options += ["--no-cache"] * (devices.nvrtc_version() >= _FIRST_WITH_A_CACHE)
    with background.delaying_exit():
        program = _call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = devices.nvrtc().nvrtcCompileProgram(program, len(options), [text.encode() for text in options])
            log = _fetched(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise ToolError(f"NVRTC could not build a kernel for {architecture}: {one_line(ToolError(log))}")
            return _fetched(program, "PTX" if architecture.startswith("compute_") else "CUBIN"), log
        finally:
            _call("DestroyProgram", program)
