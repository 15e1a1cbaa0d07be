"""The CPU target: builds a kernel for the host's instruction set and runs it on a thread pool."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from graph_ops.definitions.specs import Spec
from graph_ops.errors import ArgumentError, KernelFaultError
from graph_ops.runtime import cache, gxx

_REQUIRED_FLAGS = {
    "x86-64": set[str](),
    "avx2": {"avx2", "bmi2", "f16c"},
    "avx512": {"avx2", "bmi2", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"},
}
INSTRUCTION_SETS = tuple(_REQUIRED_FLAGS)
_OUT_OF_MEMORY = 2
_first_process = os.getpid()


@functools.cache
def host_instruction_sets() -> tuple[str, ...]:
    with open("/proc/cpuinfo") as lines:
        flags = set(next(line for line in lines if line.startswith("flags")).split())
    return tuple(name for name, required in _REQUIRED_FLAGS.items() if required <= flags)


def instruction_set() -> str:
    available = host_instruction_sets()
    chosen = os.environ.get("GRAPH_OPS_ISA") or available[-1]
    if chosen not in available:
        raise ArgumentError(f"GRAPH_OPS_ISA is {chosen!r}; this CPU runs {', '.join(available)}")
    return chosen


@functools.cache
def _dispatcher(openmp: bool) -> Callable[[bytes], int]:
    def build() -> cache.Entry:
        source = Path(__file__).with_name("dispatch.cc").read_text()
        return cache.Entry(gxx.compile_source(source, ["-shared", "-fopenmp" if openmp else "-pthread"]), {})

    return gxx.load(cache.get_or_build(cache.key_of("dispatch", openmp, gxx.version()), build)).dispatch


class CpuKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cpu", spec, variant, gxx.version())

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None) -> cache.Entry:
        from graph_ops.definitions.build import task_of
        from schedules.cpu import source

        choice = source.schedule(task_of(spec), variant, rule)
        binary = gxx.compile_source(source.library_source(choice.result, variant))
        return cache.Entry(binary, {"rule": choice.rule, "scratch_bytes": choice.result.scratch_bytes})

    def __init__(self, entry: cache.Entry) -> None:
        self.rule = self.order = entry.details["rule"]
        library = gxx.load(entry)
        functions = [
            ctypes.cast(function, ctypes.c_void_p).value for function in (library.pool_run, library.pool_items)
        ]
        self._head = struct.pack("3q", *functions, entry.details["scratch_bytes"])

    def run(self, addresses: Sequence[int], sizes: Sequence[int], threads: int, openmp: bool = False) -> None:
        if openmp and os.getpid() != _first_process:
            threads = 1  # OpenMP's threads do not survive a fork
        call = self._head + struct.pack(f"{1 + len(addresses) + len(sizes)}q", threads, *addresses, *sizes)
        status = _dispatcher(openmp and threads > 1)(call)
        if status:
            raise (
                MemoryError("no scratch memory") if status == _OUT_OF_MEMORY else KernelFaultError("index out of range")
            )
