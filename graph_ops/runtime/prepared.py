"""Prepared calls: a request, resolved for arrays of one layout on one target. Every frontend caches them here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from graph_ops import memo
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Request
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentError
from graph_ops.runtime.borders import folded
from graph_ops.runtime.execution import execute
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.memory.gate import forms_of
from graph_ops.runtime.plan import shared_plan
from graph_ops.runtime.targets import Target, resolve_target


class Arguments(Protocol):
    """A frontend's arguments, as the user gave them. They are checked and translated only when the cache misses."""

    def key(self) -> Hashable:
        """Equal only for arguments that give the same request, or the same error."""

    def request(self, arrays: Sequence[Any]) -> Request: ...


class PreparedCall:
    """Call it with the request's arrays. Each parameter may have any shape that broadcasts to its kernel's."""

    def __init__(
        self, request: Request, shapes: Sequence[Shape], dtypes: Sequence[str], target: Target, is_worker: bool
    ) -> None:
        self.request, self._arrays = request, len(shapes) - request.parameters
        problem = (
            backward_of(request, shapes[0], dtypes).forward if request.gradient else problem_of(request, shapes, dtypes)
        )
        self.plan = shared_plan(problem, target, False, is_worker)
        self._parameters = self.plan.gate.forms[self._arrays : len(shapes)]

    def __call__(self, memory: Memory, arrays: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:
        if self._parameters:
            arrays = [*arrays[: self._arrays], *map(memory.broadcast, arrays[self._arrays :], self._parameters)]
        return execute(self.plan, memory, arrays, out)


class PreparedBackward:
    """The same for a backward pass, which may take several kernels."""

    def __init__(self, request: Request, gradient_shape: Shape, target: Target) -> None:
        assert request.gradient
        self.request, shape = request, request.input_shape(gradient_shape)
        self._backward = backward = backward_of(request, shape, request.gradient.input_dtypes)
        self._plans = [shared_plan(kernel.problem, target) for kernel in backward.kernels]
        self._inputs = forms_of(backward.forward)[: len(request.gradient.needs)]
        first = len(self._inputs) - request.parameters
        self._parameters = {f"input {n}": self._inputs[n] for n in range(first, len(self._inputs))}

    def __call__(self, memory: Memory, arrays: Sequence[Any], out: Any = None) -> list[Any]:
        backward, gradient = self._backward, self.request.gradient
        if len(arrays) != len(backward.inputs):
            raise ArgumentError(f"the backward pass takes {backward.inputs}, and was given {len(arrays)} arrays")
        if 0 in arrays[0].shape and gradient:  # no window read the inputs
            zero = memory.from_numpy(np.zeros(()))
            return [
                memory.broadcast(zero, form) for form, need in zip(self._inputs, gradient.needs, strict=True) if need
            ]
        values = dict(zip(backward.inputs, arrays, strict=True))
        for name, form in self._parameters.items():
            values[name] = memory.broadcast(values[name], form)
        for kernel, plan in zip(backward.kernels, self._plans, strict=True):
            results = execute(plan, memory, [values[name] for name in kernel.reads])
            if kernel.borders:
                results = [folded(memory, result, kernel.borders, kernel.problem.order) for result in results]
            values.update(zip(kernel.writes, results, strict=False))
        return [values[name] for name in backward.outputs]


def _prepare(
    arguments: Arguments, memory: Memory, arrays: Sequence[Any], target: str | None, tune: bool, is_worker: bool
) -> PreparedCall | PreparedBackward:
    request, shapes = arguments.request(arrays), [tuple(array.shape) for array in arrays]
    resolved = resolve_target(target, memory.device, bool(tune))
    if request.is_backward:
        return PreparedBackward(request, shapes[0], resolved)
    return PreparedCall(request, shapes, [dtype_name(array) for array in arrays], resolved, is_worker)


def prepared(
    arguments: Arguments, memory: Memory, arrays: Sequence[Any], target: str | None, tune: bool, is_worker: bool = False
) -> PreparedCall | PreparedBackward:
    key = arguments.key(), memory.layouts(arrays), memory.device, target, tune, is_worker
    return memo.recall(key, _prepare, arguments, memory, arrays, target, tune, is_worker)
