"""A user's reducer and its derived gradient: as operators, and by the short cut for eager calls.

The operators take each parameter with a value for every plane, so that they batch as the input does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops import memo
from graph_ops.definitions.derived import Derived
from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.layouts import Shape
from graph_ops.definitions.recording import result_dtype
from graph_ops.definitions.user_reducers import check_parameter
from graph_ops.errors import ArgumentError
from graph_ops.pytorch.eager import Kernel, is_ordinary
from graph_ops.pytorch.registration import Operator, has_tangent, register
from graph_ops.pytorch.settings import SCHEMA, Settings, pool_of, pooled_shape
from graph_ops.pytorch.tensors import execute
from graph_ops.pytorch.unrolled import unrolled

_SCHEMA = SCHEMA.replace("int[] size", "SymInt[] size")


@memo.remembered
def _derived(settings: Settings, shape: Shape, dtype: str, needs: tuple[bool, ...]) -> Derived:
    return Derived(pool_of(settings, dtype), shape, dtype, needs[0], [n for n, need in enumerate(needs[1:]) if need])


def _names(count: int) -> list[str]:
    return ["x", *(f"parameter {number}" for number in range(count))]


def _reduce(x: Tensor, parameters: Sequence[Tensor], *arguments: Any) -> Tensor:
    settings = Settings.of(arguments)
    problem = _derived(settings, tuple(x.shape), dtype_name(x), (False,)).forward
    return execute(problem, [x, *parameters], settings.target, settings.tune)[0]


def _fake_reduce(x: Tensor, parameters: Sequence[Tensor], *arguments: Any) -> Tensor:
    settings = Settings.of(arguments)
    dtype = result_dtype(settings.kind, dtype_name(x))
    return x.new_empty(pooled_shape(settings, x.shape), dtype=getattr(torch, dtype))


def _needed(values: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [value for value, need in zip(values, needs, strict=True) if need]


def _placed(values: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    left = iter(values)
    return [next(left) if need else None for need in needs]


def _backward(
    gradient: Tensor, x: Tensor, parameters: Sequence[Tensor], needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that it `needs`. It runs the forward pass again, so that programs save only their inputs."""
    settings, names = Settings.of(arguments), _names(len(parameters))
    if not gradient.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in _needed([x, *parameters], needs)]
    derived, where = _derived(settings, tuple(x.shape), dtype_name(x), tuple(needs)), (settings.target, settings.tune)
    values = dict(zip(["gradient", *names], [gradient, x, *parameters], strict=True))
    if derived.saved:
        values.update(zip(derived.saved, execute(derived.forward, [x, *parameters], *where)[1:], strict=True))
    for launch in derived.backward:
        values.update(
            zip(launch.writes, execute(launch.problem, [values[name] for name in launch.reads], *where), strict=True)
        )
    return [values[f"{name} gradient"] for name in _needed(names, needs)]


def _unrolled_backward(settings: Settings, needs: Sequence[bool], gradient: Tensor, *inputs: Tensor) -> Any:
    def of_needed(*given: Tensor) -> Tensor:
        return unrolled(
            settings, *(old if new is None else new for old, new in zip(inputs, _placed(given, needs), strict=True))
        )

    return torch.func.vjp(of_needed, *_needed(inputs, needs))[1](gradient)


def _gradients(settings: Settings, needs: Sequence[bool], gradient: Tensor, *inputs: Tensor) -> list[Any]:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    if any(level.key() == torch._C._functorch.TransformType.Jvp for level in transforms) or has_tangent(
        gradient, *inputs
    ):
        return _placed(_unrolled_backward(settings, needs, gradient, *inputs), needs)
    return _placed(torch.ops.graph_ops.reduce_backward(gradient, inputs[0], inputs[1:], needs, *settings), needs)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = Settings.of(inputs[2:])
    ctx.save_for_backward(inputs[0], *inputs[1])


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.needs, ctx.settings = inputs[3], Settings.of(inputs[4:])
    ctx.save_for_backward(*inputs[:2], *inputs[2])


def _second_gradients(ctx: Any, *gradients: Tensor) -> list[Any]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]

    def of_needed(*given: Tensor) -> Any:
        inputs = (old if new is None else new for old, new in zip(saved, _placed(given, needs), strict=True))
        return _unrolled_backward(ctx.settings, ctx.needs, *inputs)

    return _placed(torch.func.vjp(of_needed, *_needed(saved, needs))[1](gradients), needs)


def _refuse_tangents(*_: Any) -> None:
    raise ArgumentError("a saved program's backward pass through a reducer has no forward-mode derivative")


register(
    "reduce",
    Operator(
        f"(Tensor input, Tensor[] parameters, {_SCHEMA}) -> Tensor",
        _reduce,
        _fake_reduce,
        lambda x, parameters, kind, size, *_: len(size),
        _save,
        lambda ctx, gradient: _gradients(ctx.settings, ctx.needs_input_grad[1:], gradient, *ctx.saved_tensors),
        lambda x, parameters, *arguments: unrolled(Settings.of(arguments), x, *parameters),
    ),
)
register(
    "reduce_backward",
    Operator(
        f"(Tensor gradient, Tensor input, Tensor[] parameters, bool[] needs, {_SCHEMA}) -> Tensor[]",
        _backward,
        lambda gradient, x, parameters, needs, *_: [t.new_empty(t.shape) for t in _needed([x, *parameters], needs)],
        lambda gradient, x, parameters, needs, kind, size, *_: len(size),
        _save_backward,
        _second_gradients,
        _refuse_tangents,
    ),
)


def spread(parameter: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return parameter.reshape(-1).to(device, dtype).expand(shape)


class PreparedReduction:
    """For one shape, type, layout and device, and one choice of the gradients that it `needs`."""

    def __init__(
        self, x: Tensor, parameters: Sequence[Tensor], settings: Settings, permuted: bool, needs: tuple[bool, ...]
    ) -> None:
        self.settings, self.permuted, self.needs, self._device = settings, permuted, needs, x.device
        self._derived = _derived(settings, tuple((x.movedim(1, -1) if permuted else x).shape), dtype_name(x), needs)
        self._forward, self._names = (
            Kernel(self._derived.forward, settings, x.device, permuted),
            _names(len(parameters)),
        )
        self.forms = self._forward.inputs[1:]
        channel_axis = -1 if settings.channels_last and not permuted else -1 - len(settings.size)
        for parameter in parameters:
            check_parameter(parameter, x.shape, channel_axis)

    def _spread(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [
            torch.empty(shape, dtype=dtype, device=device).copy_(
                parameter if parameter.dim() < 2 else parameter.reshape(-1)
            )
            for parameter, (shape, dtype, device) in zip(parameters, self.forms, strict=True)
        ]

    def forward(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        return self._forward(x, allocated=self._spread(parameters))

    @memo.lazy_property
    def _backward(self) -> list[Kernel]:
        return [Kernel(launch.problem, self.settings, self._device, self.permuted) for launch in self._derived.backward]

    def _short_cut(self, gradient: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Any] | None:
        if not gradient.numel() or torch.is_grad_enabled() or not all(map(is_ordinary, (gradient, *inputs, *saved))):
            return None
        names, tensors = (
            ["gradient", *self._names, *self._derived.saved],
            [gradient, inputs[0], *self._spread(inputs[1:]), *saved],
        )
        values = dict(zip(names, tensors, strict=True))
        for launch, kernel in zip(self._derived.backward, self._backward, strict=True):
            if not kernel.takes(*(read := [values[name] for name in launch.reads])):  # a hook may hand back others
                return None
            values.update(zip(launch.writes, kernel(*read), strict=True))
        return [values.get(f"{name} gradient") for name in self._names]

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Any]:
        if (found := self._short_cut(gradient, inputs, saved)) is None:
            gradient, x = (tensor.movedim(1, -1) if self.permuted else tensor for tensor in (gradient, inputs[0]))
            parameters = (spread(parameter, *form) for parameter, form in zip(inputs[1:], self.forms, strict=True))
            found = _gradients(self.settings, self.needs, gradient, x, *parameters)
            found[0] = found[0].movedim(-1, 1) if self.permuted and self.needs[0] else found[0]
        for number, (parameter, each) in enumerate(zip(inputs[1:], found[1:], strict=True), 1):
            if each is not None:
                found[number] = each.sum_to_size(parameter.numel()).reshape(parameter.shape).to(parameter)
        return found

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Any:
        if True in self.needs:
            return _Reduce.apply(self, x, *parameters)
        return (self.forward(x, *parameters) if parameters else self._forward(x))[0]


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PreparedReduction, *inputs: Tensor) -> Tensor:
        ctx.call, (result, *saved) = call, call.forward(*inputs)
        ctx.save_for_backward(*inputs, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        tensors, count = ctx.saved_tensors, len(ctx.call.needs)
        return None, *ctx.call.backward(gradient, tensors[:count], tensors[count:])
