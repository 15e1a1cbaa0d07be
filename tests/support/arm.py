"""Makes every CPU launch also run on Arm, under QEMU. Its results must have AVX2's bits, and then replace those."""

import platform
import threading

import emulation
import numpy as np
import pytest

from graph_ops import compiler
from graph_ops.runtime import cache, cpu, kernels, plan

needs_emulation = pytest.mark.skipif(
    "avx2" not in cpu.host_instruction_sets(), reason=f"it compares Arm with AVX2, and this is {platform.machine()}"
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
    assert not differs.any(), f"Arm gives {on_arm[differs][:4]} ({arm[differs][0]:x}), not {on_x86[differs][:4]}"


class TwinKernel(cpu.CpuKernel):
    @staticmethod
    def key(spec, variant):
        return cache.key_of("twin", cpu.CpuKernel.key(spec, variant))

    @staticmethod
    def build(spec, variant, rule=None):
        entry, on_arm = cpu.CpuKernel.build(spec, variant, rule), variant.replace("avx2", "neon")
        source, details = compiler.generate(spec, "cpu", on_arm, rule)
        twin = {"binary": emulation.built(source, on_arm, "-shared").hex(), "details": details}
        return cache.Entry(entry.binary, entry.details | {"twin": twin})

    def __init__(self, entry):
        super().__init__(entry)
        self._twin = bytes.fromhex(entry.details["twin"]["binary"]), entry.details["twin"]["details"], "neon"

    def prepare(self, tensors, sizes, threads, most_threads, watched):
        on_host = super().prepare(tensors, sizes, threads, most_threads, watched)
        if (arrays_at := vars(launching).pop("arrays", None)) is None:
            return on_host

        def launch(addresses, openmp_threads):
            arrays, inputs = arrays_at(addresses)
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
