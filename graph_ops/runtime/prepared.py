"""Prepared calls: a request, resolved for arrays of one layout on one target. Every frontend caches them here."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from graph_ops import memo
from graph_ops.definitions.broadcasts import with_broadcasts
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.gpu_problems import with_planar_results
from graph_ops.definitions.gradients.backward import backward_of
from graph_ops.definitions.problems import problem_of
from graph_ops.definitions.requests import Request
from graph_ops.errors import ArgumentError
from graph_ops.runtime.borders import folded
from graph_ops.runtime.execution import WarmCall, execute, warm_call
from graph_ops.runtime.host_values import can_carry, carried_bytes, carrying, on_device
from graph_ops.runtime.kernels import Sizing, problem_to_run
from graph_ops.runtime.memory import Memory, TensorForm
from graph_ops.runtime.memory.gate import forms_of
from graph_ops.runtime.plan import SMALL_BYTES, shared_plan
from graph_ops.runtime.targets import Target, resolve_target


class Arguments(Protocol):
    """A frontend's arguments, as the user gave them. They are checked and translated only when the cache misses."""

    def key(self) -> Hashable:
        """Equal only for arguments that give the same request, or the same error."""

    def request(self, arrays: Sequence[Any]) -> Request: ...


class ParameterForms:
    """Converts parameters to the shapes and types that a kernel takes."""

    def __init__(self, weight_axes: Sequence[object], forms: Sequence[TensorForm]) -> None:
        """`weight_axes` are as in `Request`."""
        self._forms, self._weight_axes = forms, weight_axes or (None,) * len(forms)
        # How many of the last parameters are weights that a launch could carry.
        weights = sum(along is not None for along in self._weight_axes)
        are_last = None not in self._weight_axes[len(forms) - weights :]
        self._last_constants: tuple[Sequence[Any], list[Any]] = (), []
        self.carriable = weights * (are_last and can_carry(forms[len(forms) - weights :]))

    def carried(self, memory: Memory, parameters: Sequence[Any]) -> bytes | None:
        """The content of those weights, or None if any is on a GPU."""
        content = b""
        for weights, form in zip(parameters[-self.carriable :], self._forms[-self.carriable :], strict=True):
            if (values := memory.host_values(weights)) is None:
                return None
            content += carried_bytes(_flat(values, form), form.dtype)
        return content

    def filled(self, memory: Memory, parameters: Sequence[Any]) -> list[Any]:
        given, found = self._last_constants
        if len(given) != len(parameters) or not all(map(operator.is_, given, parameters)):
            rows = zip(parameters, self._forms, self._weight_axes, strict=False)
            found = [_in_form(memory, each if along is None else _flat(each, form), form) for each, form, along in rows]
            if memory.device is None and all(type(getattr(each, "base", None)) is bytes for each in parameters):
                self._last_constants = parameters, found  # an array over bytes can never change
        return found


def _in_form(memory: Memory, parameter: Any, form: TensorForm) -> Any:
    if memory.device is None and tuple(parameter.shape) == form.shape and dtype_name(parameter) == form.dtype:
        return memory.dense(parameter)
    if memory.device is not None and (values := memory.host_values(parameter)) is not None:
        parameter = on_device(memory, values, form.dtype)
        if tuple(parameter.shape) == form.shape and not form.order:
            return parameter
    return memory.broadcast(parameter, form)


def _flat(weights: Any, form: TensorForm) -> Any:
    if (math.prod(weights.shape),) != form.shape:
        raise ArgumentError(f"weights has shape {tuple(weights.shape)}, but the window has {form.shape[0]} taps there")
    return weights.reshape(-1)


def _repeated(memory: Memory, array: Any) -> tuple[bool, ...]:
    """Along which dimensions a broadcast array repeats. Expanding a small one costs less than another kernel."""
    ((shape, strides, _),) = memory.layouts([array])
    is_large = math.prod(shape) * array.itemsize >= SMALL_BYTES
    return tuple(is_large and size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True))


class PreparedCall:
    """Call it with the request's arrays. Each parameter may have any shape that broadcasts to its kernel's."""

    def __init__(
        self, request: Request, memory: Memory, arrays: Sequence[Any], target: Target, is_worker: bool
    ) -> None:
        shapes, dtypes = [tuple(array.shape) for array in arrays], [*map(dtype_name, arrays)]
        self.request, self._arrays = request, len(shapes) - request.parameters
        problem = (
            backward_of(request, shapes[0], dtypes).forward if request.gradient else problem_of(request, shapes, dtypes)
        )
        repeated = [(), *(_repeated(memory, array) for array in arrays[1 : self._arrays])]
        problem, sizing = problem_to_run(request, shapes, dtypes, problem, repeated, target)
        if request.prefers_planar and target.name != "cpu":
            problem = with_planar_results(problem)
        self.plan = shared_plan(problem, target, sizing, is_worker)
        self._parameters = ParameterForms(request.weight_axes, self.plan.gate.forms[self._arrays : len(shapes)])

    def __call__(self, memory: Memory, arrays: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:
        plan, parameters = self.plan, self._parameters
        if len(arrays) > self._arrays:
            if parameters.carriable and plan.target.name != "cpu" and (content := parameters.carried(memory, arrays)):
                plan, arrays = carrying(plan, parameters.carriable, content), arrays[: -parameters.carriable]
            arrays = [*arrays[: self._arrays], *parameters.filled(memory, arrays[self._arrays :])]
        return execute(plan, memory, arrays, out)

    def warm(self, memory: Memory, arrays: Sequence[Any]) -> WarmCall | None:
        """The leanest call for arrays with the fingerprint of these, or None while its kernel may still change."""
        if len(arrays) > self._arrays:
            return partial(self, memory)
        return (warm_call(self.plan, memory, arrays) or partial(self, memory)) if self.plan.is_settled else None


class PreparedBackward:
    """The same for a backward pass, which may take several kernels."""

    def __init__(self, request: Request, memory: Memory, arrays: Sequence[Any], target: Target) -> None:
        assert request.gradient
        self.request, shape = request, request.input_shape(tuple(arrays[0].shape))
        self._backward = backward = backward_of(request, shape, request.gradient.input_dtypes)
        others = {f"input {number}" for number in range(1, len(request.gradient.needs) - request.parameters)}
        repeated = {
            name: _repeated(memory, x) for name, x in zip(backward.inputs, arrays, strict=False) if name in others
        }
        problems = (
            with_broadcasts(kernel.problem, [repeated.get(name, ()) for name in kernel.reads])
            for kernel in backward.kernels
        )
        self._plans = [shared_plan(problem, target, Sizing(request.window.bounds is not None)) for problem in problems]
        inputs, first = (
            forms_of(backward.forward)[: len(request.gradient.needs)],
            len(request.gradient.needs) - request.parameters,
        )
        self._parameters = ParameterForms(request.weight_axes, inputs[first:])
        self._parameter_names = [f"input {number}" for number in range(first, len(inputs))]
        shapes = request.parameter_shapes(shape)
        inputs[first:] = [
            form._replace(shape=given_shape) for form, given_shape in zip(inputs[first:], shapes, strict=True)
        ]
        self._gradients = [form for form, need in zip(inputs, request.gradient.needs, strict=True) if need]

    def __call__(self, memory: Memory, arrays: Sequence[Any], out: Any = None) -> list[Any]:
        backward = self._backward
        if len(arrays) != len(backward.inputs):
            raise ArgumentError(f"the backward pass takes {backward.inputs}, and was given {len(arrays)} arrays")
        if 0 in arrays[0].shape:  # no window read the inputs
            return [memory.broadcast(on_device(memory, np.zeros(()), form.dtype), form) for form in self._gradients]
        values = dict(zip(backward.inputs, arrays, strict=True))
        if names := self._parameter_names:
            values.update(zip(names, self._parameters.filled(memory, [values[name] for name in names]), strict=True))
        for kernel, plan in zip(backward.kernels, self._plans, strict=True):
            results = execute(plan, memory, [values[name] for name in kernel.reads])
            for number in range(kernel.bordered):
                results[number] = folded(memory, results[number], kernel.borders, kernel.problem.order)
            values.update(zip(kernel.writes, results, strict=False))
        gradients = [values[name] for name in backward.outputs]
        if self.request.weight_axes:
            return [
                gradient if gradient.shape == form.shape else gradient.reshape(form.shape)
                for gradient, form in zip(gradients, self._gradients, strict=True)
            ]
        return gradients

    def warm(self, memory: Memory, arrays: Sequence[Any]) -> WarmCall | None:
        backward, (kernel, *others) = self._backward, self._backward.kernels
        is_direct = (*kernel.reads,) == (*backward.inputs,) and (*kernel.writes,) == (*backward.outputs,)
        if others or kernel.bordered or self._parameter_names or not is_direct:
            return partial(self, memory)
        return (
            (warm_call(self._plans[0], memory, arrays) or partial(self, memory)) if self._plans[0].is_settled else None
        )


def _prepare(
    arguments: Arguments, memory: Memory, arrays: Sequence[Any], target: str | None, tune: bool, is_worker: bool
) -> PreparedCall | PreparedBackward:
    request, resolved = arguments.request(arrays), resolve_target(target, memory.device, bool(tune))
    if request.is_backward:
        return PreparedBackward(request, memory, arrays, resolved)
    return PreparedCall(request, memory, arrays, resolved, is_worker)


def prepared(
    arguments: Arguments, memory: Memory, arrays: Sequence[Any], target: str | None, tune: bool, is_worker: bool = False
) -> PreparedCall | PreparedBackward:
    key = arguments.key(), memory.layouts(arrays), memory.device, target, tune, is_worker
    return memo.recall(key, _prepare, arguments, memory, arrays, target, tune, is_worker)
