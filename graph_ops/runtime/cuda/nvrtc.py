"""Compiles CUDA source with NVRTC. It needs no GPU, driver or toolkit."""

from __future__ import annotations

from typing import Any

from graph_ops.compiler import background
from graph_ops.errors import ToolError, one_line
from graph_ops.runtime.cuda import devices

_FIRST_WITH_A_CACHE = (12, 9)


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
    """The cubin, or PTX for a "compute_" architecture, and the assembler's report of registers and memory."""
    # No fused multiply-add, so that the GPU, the simulator and every candidate round alike.
    options = [f"-arch={architecture}", "-std=c++17", "--fmad=false", "--ptxas-options=-v"]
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
