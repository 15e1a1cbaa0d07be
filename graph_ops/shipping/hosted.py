"""Operators whose kernels stay in this process's runtime, where they can be specialised, tuned or simulated.

On the CPU a node asks which kernel to run only until the answer is final. On other targets we run each call.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from graph_ops.definitions.dtypes import Array, numpy_dtype
from graph_ops.runtime import gxx
from graph_ops.runtime.targets import Target
from graph_ops.shipping.kernels import StepKernel
from graph_ops.shipping.library import Library
from graph_ops.taskgraph.descriptors import Descriptor

_Integers = ctypes.POINTER(ctypes.c_int64)


class _Call(ctypes.Structure):
    """The start of the struct in steps.h."""

    _fields_ = (
        ("given", _Integers),
        *((name, ctypes.c_int64) for name in ("rank", "node")),
        ("arguments", _Integers),
        *((name, ctypes.c_int64) for name in ("stream", "is_on_gpu")),
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("is_final", "has_succeeded")),
    )


class _Node:
    def __init__(self, kernel: StepKernel) -> None:
        self._kernel = kernel

    def serve(self, call: _Call) -> None:
        step, rank = self._kernel.descriptor, call.rank
        given = tuple(call.given[: rank + (rank if step.takes_shape else step.kind == "roi")])
        plan = self._kernel.plan_for(given[:rank], given[rank:])
        problem, inputs = plan.problem, len(step.input_dtypes)
        addresses = call.arguments[: inputs + len(step.output_dtypes)]
        if plan.target.name == "cpu":
            call.is_final = plan.kernel.is_final
            call.kernel = _HEADS.setdefault(head := plan.next_call()[0].head, head)
        elif call.is_on_gpu:
            plan.launch(addresses, call.stream, None)
        else:
            forms = problem.input_shapes + problem.output_shapes, step.input_dtypes + step.output_dtypes
            arrays = list(map(_array_at, addresses, *forms))
            plan.run_into(arrays[:inputs], arrays[inputs:])


def _array_at(address: int, shape: Sequence[int], dtype: str) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * numpy_dtype(dtype).itemsize)).from_address(address)
    return np.ndarray(shape, numpy_dtype(dtype), memoryview(memory) if address else None)


_HEADS: dict[bytes, bytes] = {}  # nodes keep their addresses, and kernels are never unloaded
_nodes: weakref.WeakValueDictionary[int, _Node] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_failures = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call))  # type: ignore[untyped-decorator]
def _host(pointer: Any) -> None:
    call = pointer.contents
    try:
        _nodes[call.node].serve(call)
        call.has_succeeded = True
    except BaseException as error:  # it cannot pass through ONNX Runtime
        _failures.error = error


def raise_any_failure() -> None:
    """What this thread's last run met inside a node."""
    if error := vars(_failures).pop("error", None):
        raise error


class HostedOperators:
    """It must outlive the sessions that use it."""

    def __init__(self, descriptors: Sequence[Descriptor], target: Target, threads: int) -> None:
        self._library, self._target, self._threads = Library(descriptors, target.name == "cuda"), target, threads
        self._own: list[_Node] = []
        loaded = gxx.load(self._library.link("const char* execute(Call& call) { return ask_the_host(call); }"))
        ctypes.c_void_p.in_dll(loaded, "graph_ops_host").value = ctypes.cast(_host, ctypes.c_void_p).value
        self.path = loaded._name  # the loader knows it by this name, even once the file is gone

    def node(self, descriptor: Descriptor, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
        self._own.append(_Node(StepKernel(descriptor, self._target, self._threads)))
        _nodes[number := next(_numbers)] = self._own[-1]
        return self._library.node(descriptor, inputs, outputs, number)
