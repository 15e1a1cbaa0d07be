"""Makes every CPU launch also run on Arm, under QEMU. Its results must have AVX2's bits, and then replace those."""

import os
import platform
import threading

import emulation
import numpy as np
import pytest

from graph_ops import compiler
from graph_ops.definitions.specs import SourceSpec
from graph_ops.runtime import cache, cpu, kernels, plan

needs_emulation = pytest.mark.skipif(
    "avx2" not in cpu.host_instruction_sets(), reason=f"it compares Arm with AVX2, and this is {platform.machine()}"
)
IS_EVERYWHERE = os.environ.get("GRAPH_OPS_TEST_ARM") == "1"
observes_the_process = pytest.mark.skipif(
    IS_EVERYWHERE, reason="the emulator adds calls and memory, and has its own modes"
)
_RANGE_EXCEEDED = 4
launching = threading.local()  # its `arrays` gives the arrays at a launch's addresses, and how many are inputs


def assert_same_bits(on_arm, on_x86):
    """Only the sign of a NaN that arithmetic made may differ: Arm's is positive, and x86's negative."""
    arm, x86 = (array.view(f"u{array.itemsize}") for array in (on_arm, on_x86))
    differs = arm != x86
    if "float" in on_x86.dtype.name:
        with np.errstate(invalid="ignore"):
            differs &= ~((arm << 1 == x86 << 1) & np.isnan(on_x86))
    assert not differs.any(), (
        f"Arm gives {on_arm[differs][:4]}; the first is {arm[differs][0]:x}, not {x86[differs][0]:x}"
    )


def _source_for_arm(spec, variant, rule):
    source, details = compiler.generate(spec, "cpu", variant, rule)
    if isinstance(spec, SourceSpec):  # a task comes as source already, and only its headers differ
        from graph_ops._schedules.cpu.source import with_vector_headers  # it imports hidet

        (x86_start, x86_end), (start, end) = (with_vector_headers(isa, ["\0"]).split("\0") for isa in ("avx2", "neon"))
        source = source.replace(x86_start, start).replace(x86_end, end)
    return source, details


class TwinKernel(cpu.CpuKernel):
    @staticmethod
    def key(spec, variant):
        return cache.key_of("twin", cpu.CpuKernel.key(spec, variant))

    @staticmethod
    def build(spec, variant, rule=None):
        entry, on_arm = cpu.CpuKernel.build(spec, variant, rule), variant.replace("avx2", "neon")
        if on_arm == variant:  # a test asked for another instruction set
            return entry
        source, details = _source_for_arm(spec, on_arm, rule)
        twin = {"binary": emulation.built(source, on_arm, "-shared").hex(), "details": details}
        return cache.Entry(entry.binary, entry.details | {"twin": twin})

    def __init__(self, entry):
        super().__init__(entry)
        self._twin = (twin := entry.details.get("twin")) and (bytes.fromhex(twin["binary"]), twin["details"], "neon")

    def prepare(self, tensors, sizes, threads, most_threads, watched):
        on_host = super().prepare(tensors, sizes, threads, most_threads, watched)
        if (arrays_at := vars(launching).pop("arrays", None)) is None or not self._twin:
            return on_host

        def launch(addresses, openmp_threads):
            arrays, inputs = arrays_at(addresses := list(addresses))
            outcome, copies = emulation.run(*self._twin, arrays, sizes, threads, watched)
            exceeded = on_host(addresses, openmp_threads)
            assert outcome in (0, _RANGE_EXCEEDED) and bool(outcome) == exceeded, f"Arm's outcome is {outcome}"
            for copy, array in zip(copies[inputs:], arrays[inputs:], strict=True):
                if not exceeded:  # or else the results are computed again
                    assert_same_bits(copy, array)
                array[...] = copy
            LAUNCHED.extend(self.rules)
            return exceeded

        return launch


LAUNCHED = []  # the rules that have run on Arm


def on_arm(patch):
    usual = plan.Plan._launch_until_final

    def launch(self, *arguments):
        inputs = len(self.problem.input_shapes)
        launching.arrays = lambda addresses: (emulation.tensors_of(self, addresses), inputs)
        try:
            return usual(self, *arguments)
        finally:
            vars(launching).clear()

    patch.setenv("GRAPH_OPS_ISA", "avx2")
    patch.setitem(kernels.KERNEL_TYPES, "cpu", TwinKernel)
    patch.setattr(plan.Plan, "_launch_until_final", launch)
