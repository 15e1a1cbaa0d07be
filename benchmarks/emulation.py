"""Runs CPU kernels under QEMU, for any architecture. The tests use it too."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graph_ops._schedules.instruction_sets import architecture_of
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.runtime import cache
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.memory import raw_view

_ALIGNMENT = 64


def compiler_for(architecture):
    """CXX, or a cross-compiler of its kind."""
    if architecture is cxx.host_architecture():
        return cxx.compiler()
    triple = f"{architecture.machine}-linux-gnu"
    return cxx.compiler(f"{cxx.chosen()} --target={triple}" if cxx.compiler().is_clang else f"{triple}-g++")


def built(source, variant, *flags):
    tool = compiler_for(architecture := architecture_of(variant))
    return cache.get_or_build(
        cache.content_key(source, tool.command, cxx.FLAGS, architecture.compiler_flags(tool.is_clang), flags),
        lambda: cache.Entry(cxx.compile_source(source, flags, (), architecture, tool), {}),
    ).binary


def emulator(variant):
    machine = architecture_of(variant).machine
    return [f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu"]


@functools.cache
def _runner(variant, compiler):
    source = "#include <stdint.h>\n" + architecture_of(variant).header
    source += cxx.own_source("runtime/cpu/cpu_kernel.h", "runtime/cpu/dispatch.cc")
    return built(source + Path(__file__).with_name("emulated_runner.cc").read_text(), variant, "-pthread", "-ldl")


def tensors_of(plan, addresses):
    """Each tensor of a launch, as an array."""
    arrays = []
    for address, form in zip(addresses, plan.gate.forms, strict=True):
        dtype = numpy_dtype(form.dtype)
        strides = [stride * dtype.itemsize for stride in form.strides]
        arrays.append(raw_view(address, form.shape, strides, dtype.itemsize).view(dtype))
    return arrays


def run(binary, details, variant, arrays, integers, threads=1, watched=0, options=()):
    """Runs a kernel on copies of the arrays, which it returns with its outcome. `options` are QEMU's."""
    head = [0, 0, 0, len(details["rules"]), details["scratch_bytes"], watched, threads]
    end, offsets = 8 * (len(head) + len(arrays) + len(integers)), []
    for array in arrays:
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        start = end + (low - end) % _ALIGNMENT
        offsets.append(start + array.ctypes.data - low)
        end = start + high - low
    with tempfile.TemporaryDirectory() as name:
        runner, library, file = (Path(name, each) for each in ("runner", "kernel.so", "call"))
        runner.write_bytes(_runner(variant.split()[0], cxx.chosen()))
        runner.chmod(0o700)
        library.write_bytes(binary)
        memory, words = np.memmap(file, np.uint8, "w+", shape=end + 1), [*head, *offsets, *integers]
        struct.pack_into(f"{len(words)}q", memory, 0, *words)
        copies = [np.ndarray(a.shape, a.dtype, memory, at, a.strides) for a, at in zip(arrays, offsets, strict=True)]
        for copy, array in zip(copies, arrays, strict=True):
            copy[...] = array
        command = [*emulator(variant), *options, runner, library, file, str(len(arrays))]
        return subprocess.run(command, check=False).returncode, copies
