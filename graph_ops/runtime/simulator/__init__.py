"""The cuda-sim target: the source that NVRTC gets, built as C++ and run thread by thread."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graph_ops import compiler, memo
from graph_ops.definitions.dtypes import Array
from graph_ops.definitions.specs import Spec
from graph_ops.errors import KernelFaultError
from graph_ops.runtime import cache, faults
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.cuda.grids import ALIGNMENT, grids_of

_HEADER = "runtime/simulator/simulator.h"
_running = threading.Lock()  # the simulator has one set of fibers
os.register_at_fork(before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release)


@dataclass(frozen=True)
class Traffic:
    """What a launch moved. Each 32-byte sector counts once for each thread block that touches it."""

    sectors_read: int
    sectors_stored: int
    bytes_stored: int
    shared_cost: int  # in shared-memory transactions
    shared_ideal: int


@functools.cache
def _simulate() -> Any:
    source = cxx.host_primitives() + cxx.own_source(_HEADER, "runtime/simulator/simulator.cc")
    function = cxx.load(cxx.built(source, ("-shared", "-DSIMULATOR_ITSELF"))).simulate
    function.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 5, ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p]
    return function


@memo.remembered
def _entry_point(source: str, number: int) -> Any:
    """Builds one of the source's kernels, with the others blanked out, since a call launches only a few of them."""
    head, *kernels = re.split(r'(?m)^(?=extern "C" KERNEL)', source)
    blank = "\n" * "".join(kernels[:number]).count("\n")
    text = f"{cxx.own_source(_HEADER)}#line 1\n{head}{blank}{kernels[number]}\nSIMULATE(pool_{number})\n"
    return cxx.load(cxx.built(text, ("-shared", "-O1", "-fno-strict-aliasing")))[f"simulate_pool_{number}"]


def run_launch(
    source: str,
    number: int,
    arguments: Sequence[int],
    buffers: Sequence[tuple[int, int, int]],
    blocks: range,
    threads: int,
    shared_bytes: int,
    reverse: bool = False,
    counts: Array | None = None,
) -> None:
    """Each buffer is an address, a size in bytes, and the address of its written-byte marks, or 0 if read-only."""
    values = np.array(arguments, np.int64)
    table = np.array(
        [*buffers, (values.ctypes.data, values.nbytes, 0)], np.int64
    )  # a kernel reads carried arrays there
    message = ctypes.create_string_buffer(256)
    entry, simulate = _entry_point(source, number), _simulate()
    launch = (blocks.start, blocks.stop, threads, shared_bytes, reverse, None if counts is None else counts.ctypes.data)
    with _running:
        simulate(entry, values.ctypes.data, table.ctypes.data, len(table), *launch, message)
    if message.value:
        raise KernelFaultError(f"simulated kernel {number}: {message.value.decode()}")


class SimulatedKernel:
    @staticmethod
    def key(spec: Spec, variant: str) -> str:
        return cache.key_of("cuda-sim", spec, variant)

    @staticmethod
    def build(spec: Spec, variant: str, rule: str | None = None, candidate: int = 0) -> cache.Entry:
        source, details = compiler.generate(spec, "cuda", variant, rule, candidate)
        return cache.Entry(source.encode(), details)

    def __init__(self, entry: cache.Entry) -> None:
        self.details, self._source = entry.details, entry.binary.decode()
        self.rules, self.order = entry.details["rules"], entry.details["order"]
        faults.register(entry.details["checks"])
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
        is_aligned = not any(array.ctypes.data % ALIGNMENT for array in (*inputs, *outputs))
        grids, workspace_bytes = grids_of(self.details, sizes, is_aligned)
        writable = [*outputs, *(np.empty(size, np.uint8) for size in workspace_bytes)]
        writable += [record := np.zeros(2, np.int64)] * bool(self.details["checks"])
        written = [np.zeros(array.nbytes, np.uint8) for array in writable]
        marks = [0] * len(inputs) + [array.ctypes.data for array in written]
        arrays = [*inputs, *writable]
        bounds = [byte_bounds(array) if array.size else (array.ctypes.data,) * 2 for array in arrays]
        buffers = [(low, high - low, mark) for (low, high), mark in zip(bounds, marks, strict=True)]
        for number, blocks, threads, integers, shared_bytes in grids:
            arguments = [*(array.ctypes.data for array in arrays), *integers]
            wanted = range(max(blocks - (last_blocks or blocks), 0), blocks)
            run_launch(self._source, number, arguments, buffers, wanted, threads, shared_bytes, reverse, counts)
        if record[0]:
            raise faults.error_in(record.tolist())
        return written[: len(outputs)]

    def run_on_host_arrays(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Sequence[int]) -> None:
        """Runs twice, with the threads and blocks in opposite orders, to expose races."""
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
