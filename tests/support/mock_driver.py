"""Loads the mock CUDA driver into this process, for good. Its launches run the simulator's build of each kernel.

As a pytest plug-in (`-p mock_driver`) it gives the tests two H100s, and makes "cuda" their target.
"""

import atexit
import ctypes
import functools
import os
import re
import traceback
from pathlib import Path

import numpy as np

from graph_ops.runtime import cache, simulator
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.cuda import nvrtc

_Values = ctypes.POINTER(ctypes.c_int64)
_Listener = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p, ctypes.c_char_p, _Values, _Values)


def _source_key(cubin):
    return cache.key_of("source of", cubin.rstrip(b"\0"))


class Driver:
    """`log` lists what the device was asked to do. `duration` gives a launch's microseconds from its source."""

    def __init__(self, version, architectures):
        source, flags = Path(__file__).with_suffix(".cc").read_text(), ["-shared", "-Wl,-soname,libcuda.so.1"]
        entry = cache.get_or_build(cache.key_of(source), lambda: cache.Entry(cxx.compile_source(source, flags), {}))
        self._library, self._listener = cxx.load(entry), _Listener(self._hear)
        self._version = version
        self.become(architectures)
        self.log, self.memory, self.duration, self.runs_kernels = [], {}, lambda source: 1.0, True
        self._pinned, self._lent = {}, []
        self.listen(True)
        atexit.register(self.listen, False)
        compile_cubin = nvrtc.compile_cubin

        def noting_the_source(source, architecture):
            cubin, log = compile_cubin(source, architecture)
            cache.get_or_build(_source_key(cubin), lambda: cache.Entry(source.encode(), {}))
            return cubin, log

        nvrtc.compile_cubin = noting_the_source

    def become(self, architectures, version=None):
        self._library.mock_machine(
            version or self._version, len(architectures), (ctypes.c_int * len(architectures))(*architectures)
        )

    def as_cuda_provider(self, library, stream):
        """The path of a library that registers this one's CUDA operators with the CPU provider, on this stream."""
        shim = cxx.load(cxx.built(Path(__file__).with_name("mock_provider.cc").read_text()))
        shim.mock_provider(os.fsencode(library), ctypes.c_void_p(stream), self._listener)
        return shim._name

    def listen(self, is_on):
        """When off, a launch is checked and does nothing, so that its cost is the caller's alone."""
        self._library.mock_listen(self._listener if is_on else None)

    def lend(self, array):
        """Makes an array's memory the device's, as another library's allocator would."""
        self.memory[array.ctypes.data] = array.nbytes, np.ones(array.nbytes, np.uint8)
        self._lent.append(array)  # or its address could be given to another array, of another size

    @functools.cache  # noqa: B019
    def _source(self, address, length):
        return cache.read(_source_key(ctypes.string_at(address, length))).binary.decode()

    def _hear(self, what, name, values, arguments):
        try:
            return getattr(self, f"_on_{what.decode()}")(name.decode(), values[:8], arguments) or 0
        except Exception:
            traceback.print_exc()
            return -1

    @functools.cache  # noqa: B019
    def _parameter_words(self, name, address, length):
        parameters = re.search(rf"{name}\((.*)\) {{", self._source(address, length))[1].split(",")
        return [int(found[1]) if (found := re.search(r"CARRIED\((\d+)", each)) else 1 for each in parameters]

    def _on_parameter(self, name, values, _):
        return [*self._parameter_words(name, *values[:2]), 0][values[2]]

    def _on_launch(self, name, values, arguments):
        source, (blocks, threads, device, stream, shared_bytes) = self._source(*values[:2]), values[2:7]
        self.log.append(("launch", device, stream))
        if self.runs_kernels:
            reachable = (self.memory | self._pinned).items()
            buffers = [(address, size, written.ctypes.data) for address, (size, written) in reachable]
            given, number = arguments[: sum(self._parameter_words(name, *values[:2]))], int(name.removeprefix("pool_"))
            simulator.run_launch(source, number, given, buffers, range(blocks), threads, shared_bytes)
        return self.duration(source)

    def _on_allocate(self, _, values, __):
        self.memory[values[0]] = values[1], np.zeros(values[1], np.uint8)

    def _on_lend(self, _, values, __):
        self.memory[values[0]] = values[1], np.ones(values[1], np.uint8)

    def _on_pin(self, _, values, __):
        self._pinned[values[0]] = values[1], np.ones(values[1], np.uint8)

    def _on_free(self, _, values, __):
        del self.memory[values[0]]

    def _on_copy(self, _, values, __):
        self.log.append("copy")
        if values[0] in self.memory:
            self.memory[values[0]][1][: values[1]] = 1

    def _on_wait(self, *_):
        self.log.append("wait")

    def _on_context(self, _, values, __):
        self.log.append(("context", values[0]))


DRIVER = None


def install(version=13000, architectures=(90,)):
    global DRIVER
    DRIVER = Driver(version, architectures)
    return DRIVER


def pytest_load_initial_conftests():
    os.environ["GRAPH_OPS_TEST_TARGETS"] = "cuda"


def pytest_sessionstart():
    install(architectures=(90, 90))
