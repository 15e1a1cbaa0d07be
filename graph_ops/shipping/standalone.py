"""Builds a library with its kernels inside, which runs without graph_ops."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from graph_ops import compiler
from graph_ops._schedules.instruction_sets import Architecture, architecture_of
from graph_ops._schedules.size_formulas import Statements
from graph_ops.definitions.specs import Spec
from graph_ops.runtime import cache
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.cuda import devices, nvrtc
from graph_ops.shipping.library import Library

Result = TypeVar("Result")
ARCHITECTURES = (75, 80, 90, 100, 120)
_TILED_FOR, _PORTABLE = "sm_90", "compute_80"
_EXPORTS = {"run": "RunItems", "items": "CountItems", "workspace_bytes": "WorkspaceBytes"}


def _on_every_core(build: Callable[..., Result], jobs: Sequence[tuple[Any, ...]]) -> list[Result]:
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        results = threads.map(lambda job: build(*job), jobs)
        return list(tqdm(results, "Building", len(jobs), leave=False, unit="kernel", disable=None))


def _cpu_object(spec: Spec, instruction_set: str) -> cache.Entry:
    key = cache.key_of("object", spec, instruction_set, cxx.chosen())

    def build() -> cache.Entry:
        source, details = compiler.generate(spec, "cpu", instruction_set)
        tag = cache.content_key(source)[:24]
        renamed = [f"-Dpool_{name}={name}_{tag}" for name in _EXPORTS]
        entry = cxx.built(source, ["-c", "-fvisibility=hidden", *renamed], (), architecture_of(instruction_set))
        return cache.Entry(entry.binary, details | {"tag": tag})

    return cache.get_or_build(key, build)


def _for_cpu(specs: Sequence[Spec], architecture: Architecture) -> tuple[list[str], str, list[bytes]]:
    entries = _on_every_core(_cpu_object, [(spec, name) for spec in specs for name in architecture.levels])
    lines, rows = [], []
    for details in (entry.details for entry in entries):
        functions = {f"{name}_{details['tag']}": kind for name, kind in _EXPORTS.items()}
        lines += [f'extern "C" {kind} {name};' for name, kind in functions.items()]
        rows.append(f"{{{', '.join(functions)}, {len(details['rules'])}, {details['scratch_bytes']}}},")
    lines += ["static const CpuKernel kernels[] = {", *rows, "{}};", "static const int instruction_set = [] {"]
    lines += ['const char* const wanted = getenv("GRAPH_OPS_ISA");', "int best = 0;"]
    for number, (name, level) in enumerate(architecture.levels.items()):
        supported = architecture.test_in_c(level.features)
        lines += [f"if ({supported}) best = {number};", f'if (wanted && !strcmp(wanted, "{name}")) return best;']
    lines += ["return best;", "}();"]
    run = f"run_on_cpu(call, kernels[kernel * {len(architecture.levels)} + instruction_set])"
    # Two specs may generate the same source, whose object must be linked only once.
    return lines, run, list({entry.details["tag"]: entry.binary for entry in entries}.values())


def _gpu_image(spec: Spec, architecture: str) -> cache.Entry:
    def generated() -> cache.Entry:
        source, details = compiler.generate(spec, "cuda", _TILED_FOR)
        return cache.Entry(source.encode(), details)

    def build() -> cache.Entry:
        source = cache.get_or_build(cache.key_of("source", spec, _TILED_FOR), generated)
        return cache.Entry(nvrtc.compile_cubin(source.binary.decode(), architecture)[0], source.details)

    return cache.get_or_build(cache.key_of("image", spec, architecture, devices.nvrtc_version()), build)


def _sizing(details: dict[str, Any], integers: int) -> str:
    """The fields of a GpuKernel after its images."""

    def assigning(targets: dict[str, Any]) -> str:
        value = Statements(lambda number: f"integers[{number}]" if number < integers else "is_aligned")
        for target, formula in targets.items():
            value.lines.append(f"{target} = {value(formula)};")
        return "{" + "\n".join(value.lines) + "}"

    workspaces = assigning({f"bytes[{n}]": formula for n, formula in enumerate(details["workspace_bytes"])})
    grids = [
        f"if (launch == {number}) "
        + assigning(
            {"grid->blocks": blocks, "grid->threads": threads, "grid->shared_bytes": details["shared_bytes"][number]}
            | {f"grid->integers[{n}]": f for n, f in enumerate(formulas)}
        )
        for number, (blocks, threads, formulas) in enumerate(
            zip(details["blocks"], details["threads"], details["integers"], strict=True)
        )
    ]
    given = "const int64_t* integers, bool is_aligned"
    functions = f"[]({given}, int64_t* bytes) {workspaces}, [](int launch, {given}, Grid* grid) {{{' '.join(grids)}}}"
    counts = len(details["workspace_bytes"]), len(grids), max(map(len, details["integers"]), default=0)
    return ", ".join(map(str, (int(bool(details["checks"])), *counts, functions)))


def _for_gpu(specs: Sequence[Spec], integers: dict[Spec, int]) -> tuple[list[str], str]:
    forms = {number: f"sm_{number}" for number in ARCHITECTURES} | {0: _PORTABLE}
    entries = iter(_on_every_core(_gpu_image, [(spec, form) for spec in specs for form in forms.values()]))
    lines, rows = [], []
    for number, spec in enumerate(specs):
        for architecture, entry in zip(forms, entries, strict=False):
            escaped = "\\x" + entry.binary.hex(" ").replace(" ", "\\x")
            lines.append(f'alignas(16) static const char code_{number}_{architecture}[] = "{escaped}";')
        images = ", ".join(f"{{{architecture}, code_{number}_{architecture}}}" for architecture in forms)
        lines.append(f"static const Image images_{number}[] = {{{images}}};")
        rows.append(f"{{images_{number}, {devices.nvrtc_version()[0]}, {_sizing(entry.details, integers[spec])}}},")
    lines += ["static const GpuKernel kernels[] = {", *rows, "{}};"]
    return lines, "run_on_gpu(call, kernels[kernel])"


def standalone_library(library: Library, target: str) -> bytes:
    integers = {descriptor.spec: len(descriptor.cases[0].integers) for descriptor in library.descriptors}
    specs = list(integers)
    if target == "cpu":
        lines, run, objects = _for_cpu(specs, library.architecture)
    else:
        objects, (lines, run) = [library.fixed_part("gpu_launch.cc")], _for_gpu(specs, integers)
    numbers = "".join(f"{specs.index(descriptor.spec)}, " for descriptor in library.descriptors)
    lines.append(f"static const int kernel_of_step[] = {{{numbers}0}};")
    lines.append(
        f"const char* execute(Call& call) {{ const int kernel = kernel_of_step[call.step - steps]; return {run}; }}"
    )
    return library.link("\n".join(lines), objects).binary
