"""The cuda-sim target: the source that NVRTC gets, built with g++ and run thread by thread."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graph_ops import compiler
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Spec
from graph_ops.errors import KernelFaultError
from graph_ops.runtime import cache, gxx
from graph_ops.runtime.grids import grid_sizes

_running = threading.Lock()  # the simulator has one set of fibers
os.register_at_fork(before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release)


@dataclass(frozen=True)
class Traffic:
    """Each 32-byte sector counts once for each block that touches it."""

    sectors_read: int
    sectors_stored: int
    bytes_stored: int
    shared_cost: int  # in passes over the banks
    shared_ideal: int


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@functools.cache
def _simulate() -> Any:
    def build() -> cache.Entry:
        return cache.Entry(
            gxx.compile_source("#define SIMULATOR_ITSELF\n" + _text("simulator.h") + _text("simulator.cc")), {}
        )

    function = gxx.load(cache.get_or_build(cache.key_of("simulator", gxx.version()), build)).simulate
    function.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 4, ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p]
    return function


def build_simulated(source: str, details: dict[str, Any]) -> cache.Entry:
    entries = "".join(f"SIMULATE(pool_{number})\n" for number in range(len(details["blocks"])))
    text = f"{_text('simulator.h')}#line 1\n{source}\n{entries}"
    return cache.Entry(gxx.compile_source(text, ["-shared", "-O1", "-fno-strict-aliasing"]), details)


class SimulatedKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cuda-sim", spec, variant, gxx.version())

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None, candidate: int = 0) -> cache.Entry:
        return build_simulated(*compiler.generate(spec, "cuda", variant, rule, candidate))

    def __init__(self, entry: cache.Entry) -> None:
        self.details, self._library = entry.details, gxx.load(entry)
        self.rules, self.order = entry.details["rules"], entry.details["order"]
        self._title = f"rule {', '.join(self.rules)}"

    def simulate(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        sizes: Sequence[int],
        reverse: bool = False,
        counts: Array | None = None,
        last_blocks: int | None = None,
    ) -> list[Array]:
        """Runs every launch once, or only its `last_blocks`. Returns which bytes of each output were written."""
        blocks, workspace_bytes = grid_sizes(self.details, sizes)
        writable = [*outputs, *(np.empty(size, np.uint8) for size in workspace_bytes)]
        written = [np.zeros(array.nbytes, np.uint8) for array in writable]
        marks = [0] * len(inputs) + [array.ctypes.data for array in written]
        buffers = np.array(
            [(a.ctypes.data, a.nbytes, mark) for a, mark in zip([*inputs, *writable], marks, strict=True)]
        )
        arguments = np.array([*buffers[:, 0], *sizes], np.int64)
        message = ctypes.create_string_buffer(256)
        for number, count in enumerate(blocks):
            entry, first = self._library[f"simulate_pool_{number}"], max(count - (last_blocks or count), 0)
            launch = (first, count, self.details["threads"], reverse, None if counts is None else counts.ctypes.data)
            simulate = _simulate()
            with _running:
                simulate(entry, arguments.ctypes.data, buffers.ctypes.data, len(buffers), *launch, message)
            if message.value:
                raise KernelFaultError(f"simulated kernel {number} of {self._title}: {message.value.decode()}")
        return written[: len(outputs)]

    def run_on_host_arrays(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Sequence[int]) -> None:
        """Runs twice, with the threads and blocks in opposite orders."""
        second = [np.empty_like(output) for output in outputs]
        for written in self.simulate(inputs, outputs, sizes):
            if not written.all():
                raise KernelFaultError(f"{self._title} left byte {written.argmin()} of an output unwritten")
        self.simulate(inputs, second, sizes, reverse=True)
        if any(a.tobytes() != b.tobytes() for a, b in zip(outputs, second, strict=True)):
            raise KernelFaultError(f"the result of {self._title} changes with the order in which threads run")

    def traffic(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Sequence[int]) -> Traffic:
        counts = np.zeros(5, np.int64)
        self.simulate(inputs, outputs, sizes, counts=counts)
        return Traffic(*counts.tolist())
