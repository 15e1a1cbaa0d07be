"""Custom operators whose kernels stay in this process's runtime, where they can be specialised, tuned or simulated.

On the CPU, a node asks us which kernel to run until the answer is final, and then runs it without Python. On the other
targets, every call comes to us.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import onnx

from graph_ops.graph.descriptors import Descriptor
from graph_ops.runtime.cpu import cxx
from graph_ops.runtime.targets import Target
from graph_ops.shipping.kernels import StepKernel
from graph_ops.shipping.library import Library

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


class _HostedNode:
    def __init__(self, kernel: StepKernel) -> None:
        self._kernel = kernel

    def serve(self, call: _Call) -> None:
        step, rank = self._kernel.descriptor, call.rank
        given = tuple(call.given[: rank + (rank if step.takes_shape else step.takes_length)])
        plan = self._kernel.plan_for(given[:rank], given[rank:])
        addresses = call.arguments[: len(step.input_dtypes) + len(step.output_dtypes)]  # operator.cc has checked them
        if plan.target.name == "cpu":
            call.is_final = plan.kernel.is_final
            call.kernel = _HEADS.setdefault(head := plan.next_call()[0].head, head)
        elif call.is_on_gpu:
            plan.launch(addresses, call.stream, None)
        else:
            plan.run_on_host_memory(addresses)


_HEADS: dict[bytes, bytes] = {}  # kept alive, since nodes hold their addresses and kernels are never unloaded
_nodes: weakref.WeakValueDictionary[int, _HostedNode] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_failures = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call))  # type: ignore[untyped-decorator]
def _host(pointer: Any) -> None:
    call = pointer.contents
    try:
        _nodes[call.node].serve(call)
        call.has_succeeded = True
    except BaseException as error:  # an exception cannot pass through ONNX Runtime
        _failures.error = error


def raise_any_failure() -> None:
    """Raises the exception that one of our nodes met in this thread's last run, if any."""
    if error := vars(_failures).pop("error", None):
        raise error


class HostedOperators:
    """The library for some descriptors. It must outlive the sessions that use it."""

    def __init__(self, descriptors: Sequence[Descriptor], target: Target, threads: int) -> None:
        self._library = Library(descriptors, target.name == "cuda", cxx.host_architecture())
        self._target, self._threads = target, threads
        self._own: list[_HostedNode] = []
        loaded = cxx.load(self._library.link("const char* execute(Call& call) { return ask_the_host(call); }"))
        ctypes.c_void_p.in_dll(loaded, "graph_ops_host").value = ctypes.cast(_host, ctypes.c_void_p).value
        self.path = loaded._name  # the loader knows it by this name, even once the file is gone

    def node(self, descriptor: Descriptor, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
        self._own.append(_HostedNode(StepKernel(descriptor, self._target, self._threads)))
        _nodes[number := next(_numbers)] = self._own[-1]
        return self._library.node(descriptor, inputs, outputs, number)
