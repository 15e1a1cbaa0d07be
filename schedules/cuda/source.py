"""Chooses CUDA rules, and prints their kernels as one self-contained file."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from hidet.ir import dtypes, expr, stmt
from hidet.ir.type import OpaqueType

from ..ir.builder import c_type, check_code, choose, pointer
from ..ir.expressions import as_data, call
from ..ir.integers import Int, ceil_div
from ..ir.printer import Printer, header_text
from ..ir.stage import StagedTask
from ..shared import splitting
from ..shared.constant_totals import constant_totals
from ..shared.rules import Contest, Schedule, Tiler
from ..size_formulas import Statements
from .cost import model_of
from .emit.uniform import Hoisting
from .groups import GpuMachine, centred_taps, in_one_kernel
from .kernel import IS_ALIGNED, PLAIN_ORDER, Offer
from .rules.bins import bins, whole_planes
from .rules.bounded import bounded
from .rules.general import gather, general
from .rules.histograms.rule import histograms
from .rules.long_axis import long_axis
from .rules.moments.rule import moments
from .rules.ranked_tiles import ranked_tiles
from .rules.register_tiles import register_tiles
from .rules.resampled_boxes import resampled_boxes
from .rules.shared_scan import shared_scan
from .rules.shared_windows import shared_windows
from .rules.stencil_tiles import stencil_tiles
from .rules.strips.rule import strips
from .rules.unpool import claims
from .search.variants import VariantChoice, judged

# The record is in pinned host memory. The launch is not waited for, so a later call returns what it reports.
_FAULT_RECORD = """\
static thread_local int64_t* fault;
  if (!fault && !(status = cudaHostAlloc((void**)&fault, 16, cudaHostAllocPortable | cudaHostAllocMapped)))
    *fault = 0;"""
_FAULT_CHECK = "if (!status && *(volatile int64_t*)fault) *fault = 0, status = cudaErrorInvalidValue;"
_KEY_HELPERS = r"_key\(|key_of_code"
_HEADERS = {  # each is included if a kernel matches its pattern
    "shared/include/keys.h": _KEY_HELPERS,
    "cuda/include/keys.cuh": _KEY_HELPERS,
    "cuda/include/pairs.cuh": r"_pairs?<",
    "cuda/include/histograms.cuh": r"Histogram<",
}
RULES = (
    resampled_boxes,
    whole_planes,
    moments,
    constant_totals,
    strips,
    register_tiles,
    claims,
    bounded,
    bins,
    *splitting.RULES,
    stencil_tiles,
    histograms,
    ranked_tiles,
    shared_windows,
    shared_scan,
    long_axis,
    centred_taps,
    gather,
    general,
)
_COMPETING = strips, register_tiles, stencil_tiles, histograms


class CudaSource:
    """Kernels that are launched in order. Each takes the tensors, the workspaces, and some integers of its own.

    If any of them can report an error, all take the address of a fault record after the workspaces. Arrays that are
    passed by value come next, as one parameter. A variant that does not apply to a call gets zero blocks. A `candidate`
    above 0 builds an alternative, for tuning to time.
    """

    def __init__(self, program: StagedTask, architecture: str, only: str | None = None, candidate: int = 0) -> None:
        self._program, card = program, model_of(architecture)
        self.schedule: Schedule[Offer] = Schedule(
            program,
            RULES,
            card,
            only,
            Contest(_COMPETING, partial(judged, card)),
            Tiler(GpuMachine(card), in_one_kernel),
        )
        self._choices = [VariantChoice(step.kernel, card) for step in self.schedule.steps]
        variants = [variant for choice in self._choices for variant in choice.variants(candidate)]
        self._chosen = [variant.candidate.as_data() for variant in variants]
        self._labels = [variant.candidate.label for variant in variants for _ in variant.kernel.launches]
        self._launches = [
            replace(launch, blocks=choose(variant.condition, launch.blocks, 0))
            for variant in variants
            for launch in variant.kernel.launches
        ]
        conditions = {tensor: variant.condition for variant in variants for tensor in variant.kernel.workspaces}
        self._workspaces = {
            tensor: choose(conditions.get(tensor, True), tensor.length * tensor.dtype.nbytes, 0)
            for tensor in self.schedule.workspaces(conditions)
        }
        self._checks = {code: text for launch in self._launches for code, text in launch.builder.checks.items()}
        self._buffers = [t.pointer for t in (*program.tensors, *self._workspaces) if t.role != "argument"]
        self._bodies, fault = [launch.builder.body() for launch in self._launches], pointer("fault", dtypes.int64)
        for flags in program.failure_flags:
            self._checks[code := check_code(flags.type.message)] = flags.type.message
            declaration = stmt.DeclareStmt(flags, call("failure_flags", fault, code))
            self._bodies = [stmt.SeqStmt([declaration, body]) for body in self._bodies]
        self._buffers += [fault] * bool(self._checks)
        self._integers = [Hoisting(body, [*program.sizes, IS_ALIGNED]).arguments for body in self._bodies]
        self._carried, self._carried_words = expr.Var("carried", dtypes.int64), 0
        for tensor in (tensor for tensor in program.tensors if tensor.role == "argument"):
            start = call(f"carried_array<{c_type(tensor.dtype)}>", self._carried, self._carried_words)
            self._bodies = [stmt.SeqStmt([stmt.DeclareStmt(tensor.pointer, start), body]) for body in self._bodies]
            self._carried_words += ceil_div(tensor.length * tensor.dtype.nbytes, dtypes.int64.nbytes)
        self._carried.type = OpaqueType(f"CARRIED({self._carried_words})")

    def _order(self) -> list[str]:
        """How the taps are combined. Where a split falls between two axes makes no difference to that."""
        orders = [choice.order for choice in self._choices]
        steps = zip(self.schedule.steps, orders, ["", *orders], strict=False)
        return [order for step, order, last in steps if not (step.continues and order == last == PLAIN_ORDER)]

    def details(self) -> dict[str, Any]:
        """What the host needs to launch them. Its formulas take the sizes, and then whether every tensor is aligned."""
        sizes = [*self._program.sizes, IS_ALIGNED]
        return {
            "checks": list(self._checks.items()),
            "order": self._order(),
            "labels": self._labels,
            "candidates": 1 + max((len(choice.alternatives) for choice in self._choices), default=0),
            "chosen": self._chosen,
            "threads": [launch.threads for launch in self._launches],
            "shared_bytes": [launch.dynamic_bytes for launch in self._launches],
            "carried_words": self._carried_words,
            "blocks": [as_data(launch.blocks, sizes) for launch in self._launches],
            "integers": [[as_data(formula, sizes) for formula in integers.values()] for integers in self._integers],
            "workspace_bytes": [as_data(size, sizes) for size in self._workspaces.values()],
        }

    def library(self, name: str = "pool") -> str:
        """Launch n is the kernel `name_n`."""
        kernels = [
            Printer("#pragma unroll", launch.builder.shared_offsets if launch.dynamic_bytes else None).function(
                f'// {label}\nextern "C" {launch.qualifier}',
                f"{name}_{number}",
                [*self._buffers, *[self._carried] * bool(self._carried_words), *self._integers[number]],
                self._bodies[number],
            )
            for number, (label, launch) in enumerate(zip(self._labels, self._launches, strict=True))
        ]
        headers = ["cuda/include/device.cuh", "shared/include/scalars.h", "cuda/include/helpers.cuh"]
        headers += [name for name, uses in _HEADERS.items() if any(re.search(uses, kernel) for kernel in kernels)]
        advice = "// Generated by graph_ops. Build without fast math; -fmad=false gives the library's exact results."
        return "\n".join([advice, *map(header_text, headers), *kernels])

    def standalone(self, name: str) -> tuple[str, str]:
        """Source with a C launch function that returns a cudaError_t, and that function's declaration."""
        printer, program = Printer(""), self._program

        sizes = [*program.sizes, IS_ALIGNED]
        formulas = Statements(lambda number: str(printer(sizes[number])))

        def on_host(value: Int) -> str:
            return formulas(as_data(value, sizes))

        given = printer.c_parameters([*(tensor.pointer for tensor in program.tensors), *program.sizes])
        declaration = f"int {name}({given}, void* stream)"
        buffers = str(printer(tuple(expr.Cast(buffer, buffer.type) for buffer in self._buffers)))
        lines = ["cudaError_t status = cudaSuccess;", "const cudaStream_t queue = (cudaStream_t)stream;"]
        lines += [_FAULT_RECORD] * bool(self._checks)
        addresses = " | ".join(f"(uintptr_t){printer(tensor.pointer)}" for tensor in program.tensors)
        alignment = f"const bool {printer(IS_ALIGNED)} = ({addresses}) % 16 == 0;"
        for tensor, length in self._workspaces.items():
            buffer, size = printer(tensor.pointer), on_host(length)
            lines.append(f"{printer(tensor.pointer.type)} {buffer} = nullptr;")
            lines.append(f"if (!status && {size} > 0) status = cudaMallocAsync(&{buffer}, {size}, queue);")
        for number, launch in enumerate(self._launches):
            blocks = on_host(launch.blocks)
            arguments = ", ".join([buffers, *map(on_host, self._integers[number].values())])
            lines.append(f"if ({blocks} > INT32_MAX) status = cudaErrorInvalidConfiguration;")
            if shared := launch.dynamic_bytes:
                setting = f"{name}_{number}, cudaFuncAttributeMaxDynamicSharedMemorySize, {shared}"
                lines.append(f"if (!status) status = cudaFuncSetAttribute({setting});")
            lines.append(f"if (!status && {blocks} > 0) {{")
            lines.append(f"  {name}_{number}<<<(unsigned){blocks}, {launch.threads}, {shared}, queue>>>({arguments});")
            lines += ["  status = cudaGetLastError();", "}"]
        for buffer in (printer(tensor.pointer) for tensor in self._workspaces):
            freeing = f"cudaError_t freed = cudaFreeAsync({buffer}, queue); status = status ? status : freed;"
            lines.append(f"if ({buffer}) {{ {freeing} }}")
        lines += [_FAULT_CHECK] * bool(self._checks)
        body = "".join(f"  {line}\n" for line in [alignment, *formulas.lines, *lines, "return status;"])
        return f'{self.library(name)}\n\nextern "C" {declaration} {{\n{body}}}\n', declaration
