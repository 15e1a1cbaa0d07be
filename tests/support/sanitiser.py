"""Runs a CPU kernel under AddressSanitizer, with each scratch buffer fenced."""

import os
import subprocess

from graph_ops import compiler
from graph_ops.definitions.specs import erase_sizes
from graph_ops.runtime import cpu
from graph_ops.runtime.cpu import cxx

SANITISED_MAIN = """
#include <sanitizer/asan_interface.h>
int main() {{
  const int64_t bytes[] = {{{sizes}}};
  int64_t arguments[] = {{{zeros}, {integers}}};
  for (int n = 0; n < {count}; ++n) arguments[n] = (int64_t)memset(malloc(bytes[n]), n == 0 ? {fill} : 0, bytes[n]);
  uint8_t *scratch = (uint8_t*)calloc({scratch}, 1), *workspace = (uint8_t*)malloc(pool_workspace_bytes(arguments));
  const int64_t buffers[][3] = {{{buffers} {{-1}}}};
  for (int step = 0; step < {steps}; ++step) {{
    __asan_poison_memory_region(scratch, {scratch});
    for (auto [owner, offset, length] : buffers)
      if (owner == step) __asan_unpoison_memory_region(scratch + offset, length);
    if (pool_run(step, arguments, 0, pool_items(step, arguments), scratch, workspace, nullptr)) return 1;
  }}
}}
"""


def run_sanitised(problem, arrays, any_size, folder, shorten=0, shorten_buffers=0):
    spec, sizes = erase_sizes(problem.spec) if any_size else (problem.spec, ())
    source, details = compiler.generate(spec, "cpu", cpu.instruction_set())
    main = SANITISED_MAIN.format(
        sizes=", ".join(str(array.nbytes - shorten) for array in arrays),
        zeros=", ".join("0" * len(arrays)),
        integers=", ".join(map(str, problem.counts + sizes)),
        count=len(arrays),
        fill=255,  # NaN, so that both versions of an optimistic kernel run
        scratch=details["scratch_bytes"],
        buffers="".join(
            f"{{{step}, {at}, {max(n - shorten_buffers, 0)}}}, "
            for step, own in enumerate(details["buffers"])
            for at, n in own
        ),
        steps=len(details["rules"]),
    )
    program = folder / "sanitised"
    program.write_bytes(cxx.compile_source(source + main, ["-O1", "-fsanitize=address"]))
    program.chmod(0o700)
    return subprocess.run(
        [program], capture_output=True, text=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    )
