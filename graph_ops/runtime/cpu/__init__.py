"""The CPU target: builds a kernel for the host's instruction set and runs it on a thread pool."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence

from graph_ops import compiler
from graph_ops._schedules.instruction_sets import architecture_of
from graph_ops.definitions.specs import Spec
from graph_ops.errors import ArgumentError
from graph_ops.runtime import cache, faults
from graph_ops.runtime.cpu import cxx

_OUT_OF_RANGE, _OUT_OF_MEMORY, _INTERRUPTED, _FLOAT_RANGE_EXCEEDED = 1, 2, 3, 4  # as in dispatch.cc
OVERFLOW, UNDERFLOW = 1, 2  # floating-point exceptions that a launch may watch for
_CACHE_SIZES = 188, 191  # glibc's _SC_LEVEL1_DCACHE_SIZE and _SC_LEVEL2_CACHE_SIZE, which Python does not name
_first_process = os.getpid()
# Runs a kernel, given the tensors' addresses and how many OpenMP threads to share, if any. Returns whether its
# arithmetic raised a watched flag.
Launch = Callable[[Sequence[int], int], bool]


@functools.cache
def host_instruction_sets() -> tuple[str, ...]:
    architecture = cxx.host_architecture()
    features = architecture.host_features()
    return tuple(name for name, level in architecture.levels.items() if features.issuperset(level.features))


def instruction_set() -> str:
    available = host_instruction_sets()
    chosen = os.environ.get("GRAPH_OPS_ISA") or available[-1]
    if chosen not in available:
        raise ArgumentError(f"GRAPH_OPS_ISA is {chosen!r}; this CPU runs {', '.join(available)}")
    return chosen


def host_variant() -> str:
    """The instruction set, and the sizes of L1 and L2 unless a virtual machine hides them."""
    caches = [os.sysconf(name) for name in _CACHE_SIZES]
    return " ".join([instruction_set(), *map(str, caches * (min(caches) > 0))])


@functools.cache
def _dispatcher(openmp: bool) -> ctypes.CDLL:
    flags = ("-DSHARES_OPENMP", "-l:libgomp.so.1") if openmp else ()
    source = cxx.host_primitives() + cxx.own_source("runtime/cpu/cpu_kernel.h", "runtime/cpu/dispatch.cc")
    return cxx.load(cxx.built(source, ("-shared", "-pthread", *flags)))


class CpuKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cpu", spec, variant, cxx.chosen())

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None) -> cache.Entry:
        source, details = compiler.generate(spec, "cpu", variant, rule)
        return cache.Entry(cxx.built(source, architecture=architecture_of(variant)).binary, details)

    def __init__(self, entry: cache.Entry) -> None:
        self.rules, self.order, library = entry.details["rules"], entry.details["order"], cxx.load(entry)
        faults.register(entry.details["checks"])
        functions = (library.pool_run, library.pool_items, library.pool_workspace_bytes)
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        # The struct in cpu_kernel.h.
        self.head = struct.pack("5q", *addresses, len(self.rules), entry.details["scratch_bytes"])
        self._workspace_bytes = library.pool_workspace_bytes
        self._workspace_bytes.restype = ctypes.c_int64

    def workspace_bytes(self, tensors: int, sizes: Sequence[int]) -> int:
        return int(self._workspace_bytes(struct.pack(f"{tensors + len(sizes)}q", *[0] * tensors, *sizes)))

    def prepare(
        self, tensors: int, sizes: Sequence[int], threads: int, most_threads: int, watched_flags: int
    ) -> Launch:
        """The launch uses `threads` of our own, or up to `most_threads` of OpenMP's."""
        head, tail = self.head + struct.pack("q", watched_flags), struct.pack(f"{len(sizes)}q", *sizes)
        pack = struct.Struct(f"{len(head)}s{1 + tensors}q{len(tail)}s").pack

        def launch(addresses: Sequence[int], openmp_threads: int) -> bool:
            count = threads
            if openmp_threads:  # OpenMP's threads do not survive a fork
                count = min(openmp_threads, most_threads) if most_threads > 1 and os.getpid() == _first_process else 1
            dispatcher = _dispatcher(count > 1 and openmp_threads > 0)
            status = dispatcher.dispatch(pack(head, count, *addresses, tail))
            return status != 0 and _exceeded_range(status, dispatcher)

        return launch


def hand_written(steps: Sequence[str], source: str) -> CpuKernel:
    """C++ that exports the same functions as a generated kernel, and so runs on the same threads."""
    details = {"rules": steps, "order": "", "checks": [], "scratch_bytes": 0}
    return CpuKernel(cache.Entry(cxx.built(source).binary, details))


def _exceeded_range(status: int, dispatcher: ctypes.CDLL) -> bool:
    """Raises for any other outcome."""
    if status == _INTERRUPTED:
        ctypes.PYFUNCTYPE(None)(("raise_interruption", dispatcher))()
    if status == _OUT_OF_MEMORY:
        raise MemoryError("there is no memory for the kernel's workspace")
    if status == _OUT_OF_RANGE:
        raise faults.error_in(ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64))(("last_fault", dispatcher))())
    return status == _FLOAT_RANGE_EXCEEDED
