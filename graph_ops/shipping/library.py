"""The custom operators for some descriptors: their nodes, and the library that registers them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from graph_ops._schedules.instruction_sets import Architecture
from graph_ops.definitions.dtypes import numpy_dtype
from graph_ops.graph.descriptors import Descriptor
from graph_ops.runtime import cache
from graph_ops.runtime.cpu import cxx

_LINKING = ("-shared", "-fvisibility=hidden", "-pthread", "-s", "-Wl,--as-needed,-Bsymbolic,--exclude-libs,ALL", "-ldl")


def _source(*names: str) -> str:
    paths = (f"shipping/{name}" for name in ("runtime_api.h", "steps.h", *names))
    return cxx.own_source("runtime/cpu/cpu_kernel.h", *paths)


class Library:
    """The operators' domain is a digest of their content, so several builds can be loaded and never get mixed up."""

    def __init__(self, descriptors: Iterable[Descriptor], serves_gpu: bool, architecture: Architecture) -> None:
        self.architecture = architecture
        self.descriptors, self._serves_gpu = list(dict.fromkeys(descriptors)), serves_gpu
        self.domain = f"graph_ops.{cache.key_of(self.descriptors, serves_gpu)[:16]}"

    def node(
        self, descriptor: Descriptor, inputs: Sequence[str], outputs: Sequence[str], number: int
    ) -> onnx.NodeProto:
        op, name = f"Pool{self.descriptors.index(descriptor)}", f"{descriptor.title} (kernel {number})"
        return helper.make_node(op, inputs, outputs, name, domain=self.domain, number=number)

    def fixed_part(self, name: str) -> bytes:
        return cxx.built(_source(name), ("-c", "-fvisibility=hidden"), (), self.architecture).binary

    def link(self, executing: str, objects: Sequence[bytes] = ()) -> cache.Entry:
        """`executing` defines the function `execute`."""
        lines, rows = [_source()], []
        for number, step in enumerate(self.descriptors):
            types = (helper.np_dtype_to_tensor_dtype(numpy_dtype(d)) for d in step.input_dtypes + step.output_dtypes)
            lines += [
                step.in_c(f"describe_{number}"),
                f"const int types_{number}[] = {{{', '.join(map(str, types))}}};",
            ]
            counts = len(step.input_dtypes), len(step.output_dtypes), int(step.takes_shape), step.counts
            sizes = len(step.cases[0].integers), step.shape_words
            fields = f'"Pool{number}"', step.kind, *counts, *sizes, f"types_{number}"
            rows.append(f"  {{{', '.join(map(str, fields))}, describe_{number}}},")
        lines += ["const Step steps[] = {", *rows, "  {}};", f'const char domain[] = "{self.domain}";']
        lines += [
            f"const int step_count = {len(rows)};",
            f"const bool serves_gpu = {int(self._serves_gpu)};",
            executing,
        ]
        return cxx.built("\n".join(lines), _LINKING, [self.fixed_part("operator.cc"), *objects], self.architecture)
