"""x86-64 and its levels. Features are spelled as both the compilers and /proc/cpuinfo spell them."""

from __future__ import annotations

from collections.abc import Sequence

from .description import Architecture, Processor

_AVX2 = ("avx2", "bmi2", "f16c", "fma", "popcnt")
_LEVELS = {
    "x86-64": Processor(16, 16),
    "avx2": Processor(32, 16, _AVX2),
    "avx512": Processor(64, 32, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), l2=1 << 20),
}


class X86(Architecture):
    machine, levels, header_name = "x86_64", _LEVELS, "x86.h"

    def host_features(self) -> set[str]:
        with open("/proc/cpuinfo") as lines:
            return set(next(line for line in lines if line.startswith("flags")).split())

    def test_in_c(self, features: Sequence[str]) -> str:
        # Clang cannot test for F16C before version 19, and every processor with AVX2 has it.
        tests = [f'__builtin_cpu_supports("{feature}")' for feature in features if feature != "f16c"]
        return f"(__builtin_cpu_init(), {' && '.join(tests)})" if tests else "true"

    def pragmas(self, features: Sequence[str]) -> tuple[str, str]:
        if not features:
            return "", ""
        target = f'target("{",".join(features)}")'
        for_clang = f"#pragma clang attribute push(__attribute__(({target})), apply_to = function)"
        opening = f"#ifdef __clang__\n{for_clang}\n#else\n#pragma GCC {target}\n#endif"
        return opening, "#ifdef __clang__\n#pragma clang attribute pop\n#endif\n"

    def compiler_flags(self, is_clang: bool) -> tuple[str, ...]:
        # Skylake decodes a loop again on every iteration if a jump in it touches a 32-byte boundary.
        return (("" if is_clang else "-Wa,") + "-mbranches-within-32B-boundaries",)
