"""The derivatives of a request, each of which is another request.

Write `P(x)` for a pool, `T(x, v)` for its derivative in the direction `v`, and `B(g, x)` for its backward pass. `T` is
a pool too, so it has a backward pass of its own, and every order of derivative follows:

| Of | Forward mode | Reverse mode |
|---|---|---|
| `P(x)` | `T(x, dx)` | `B(g, x)` |
| `B(g, x)` | `B(dg, x)`, plus the backward pass of `T(x, dx)` | `T(x, v)` for `g`, and its backward pass for `x` |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.geometry import Geometry
from graph_ops.definitions.gradients.backward import saving_of
from graph_ops.definitions.problems import reducer_of, without_redundant_borders
from graph_ops.definitions.reducers.resolve import value_count
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.windows import AxisWindow, Shape, Window, into_bins

Tensors: TypeAlias = Sequence[Tensor]
Optionals: TypeAlias = Sequence[Tensor | None]
Run: TypeAlias = Callable[[Request, Tensors], Tensors]
_UINT16_PLANE = 2**16 - 1  # the last value is left for a window that holds nothing
_INT32_PLANE = 2**30


def _placed(values: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    left = iter(values)
    return [next(left) if need else None for need in needs]


def with_zeros(gradients: Optionals) -> Tensors:
    """Zeros stand for the gradient of a result that was not used. It is empty if none was."""
    for given in gradients:
        if given is not None:
            return [torch.zeros_like(given) if gradient is None else gradient for gradient in gradients]
    return ()


def _backward_request(request: Request, gradient: Gradient, inputs: Tensors) -> Request:
    sizes = tuple(inputs[0].shape)[inputs[0].dim() - len(request.window.axes) :]
    return request._replace(gradient=gradient._replace(input_dtypes=tuple(map(dtype_name, inputs)), input_sizes=sizes))


def _resized(request: Request, name: str, shape: Shape) -> Request:
    """A request to move values by index, into planes of the size that this shape has."""
    pairs = zip(request.window.axes, shape[len(shape) - len(request.window.axes) :], strict=True)
    window = request.window._replace(axes=tuple(axis and into_bins(size) for axis, size in pairs))
    return Request(window, Reduction(name), order=request.order)


def _take(run: Run, request: Request, values: Tensor, indices: Tensor) -> Tensor:
    indices = indices.int() if indices.dtype == torch.uint16 else indices
    return run(_resized(request, "take", tuple(indices.shape)), [values, indices])[0]


def _directional(request: Request, inputs: Tensors, tangents: Optionals) -> tuple[Request, list[Tensor]]:
    """The request `T(x, v)`, and its tensors."""
    first = len(inputs) - request.parameters
    of_arrays, of_parameters = ([v for v in half if v is not None] for half in (tangents[:first], tangents[first:]))
    directional = request._replace(
        reduction=request.reduction._replace(index_dtype=""),
        parameters=request.parameters + len(of_parameters),
        tangents=(*request.tangents, tuple(v is not None for v in tangents)),
        gradient=None,
        weight_axes=(
            *request.weight_axes,
            *(
                weight_axes
                for weight_axes, v in zip(request.weight_axes, tangents[first:], strict=False)
                if v is not None
            ),
        ),
    )
    bounds = len(inputs) - request.bound_arrays
    return directional, [*inputs[:first], *of_arrays, *inputs[first:bounds], *of_parameters, *inputs[bounds:]]


def _hessian_product(
    run: Run, request: Request, g: Tensors, inputs: Tensors, v: Optionals, needs: Sequence[bool]
) -> Optionals:
    """The gradients of `sum(g * T(x, v))` by the inputs that it `needs`. The others are None."""
    directional, tensors = _directional(request, inputs, v)
    first, last = len(inputs) - request.parameters, len(tensors) - directional.parameters
    wanted = (
        *needs[:first],
        *[False] * (last - first),
        *needs[first:],
        *[False] * (directional.parameters - request.parameters),  # bounds need none, so the order does not matter
    )
    backward = _backward_request(directional._replace(recomputes=True), Gradient(wanted), tensors)
    return _placed(run(backward, [*g, *tensors]), needs)


class Derivative:
    """How to differentiate one request. Autograd runs `forward`, and its caller sees the first `visible` results.

    The first `values` of those have gradients. For either, None means all.
    """

    visible: int | None = None
    values: int | None = None
    # Where `vjp` is one request on a gradient and the saved tensors: its warm calls by fingerprint, and what makes one.
    warm_calls: dict[Any, Any] | None = None
    warm_backward: Callable[[Tensors], Any]

    def __init__(self, request: Request, inputs: Tensors, needs: tuple[bool, ...], run: Run) -> None:
        self.forward, self._needs, self._run = request, needs, run
        self._shape = tuple(inputs[0].shape)

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        raise NotImplementedError

    def vjp(self, saved: Tensors, gradients: Optionals) -> Optionals:
        """The gradient of each input. At least one result has a gradient."""
        raise NotImplementedError

    def jvp(self, saved: Tensors, tangents: Optionals) -> Optionals:
        """The tangents of the first results. At least one input has a tangent."""
        raise NotImplementedError


class PoolDerivative(Derivative):
    def __init__(self, request: Request, inputs: Tensors, needs: tuple[bool, ...], run: Run, is_on_cpu: bool) -> None:
        super().__init__(request, inputs, needs, run)
        dtypes = [*map(dtype_name, inputs)]
        self.values = value_count(request.reduction, dtypes[0])
        if request.gradient is None:
            if any(axis.mode for axis in request.window.pooled):
                request = without_redundant_borders(request, reducer_of(request, dtypes[0]))
            plane = Geometry.of(request, self._shape).plane_size or 0
            narrowest = (
                "uint16" if is_on_cpu and plane <= _UINT16_PLANE else "int32" if plane < _INT32_PLANE else "int64"
            )
            gradient, self.visible = Gradient(needs, narrowest), self.values + bool(request.reduction.index_dtype)
            self.forward = request if request.recomputes else request._replace(gradient=gradient)
        else:  # an outer torch.func transform has chosen what is saved, and may have wanted other gradients
            gradient = request.gradient._replace(needs=needs)
            request = request._replace(recomputes=gradient != request.gradient)
        self.backward = _backward_request(request, gradient, inputs)
        self._keeps_inputs = request.recomputes or saving_of(self.backward, dtypes).keeps_inputs

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        kept = () if self.backward.recomputes else results[self.values :]
        return (*kept, *inputs) if self._keeps_inputs else tuple(kept)

    def vjp(self, saved: Tensors, gradients: Optionals) -> Optionals:
        given = with_zeros(gradients[: self.values])
        return _placed(self._run(self.backward, [*given, *saved]), self._needs) if given else ()

    def jvp(self, saved: Tensors, tangents: Optionals) -> Optionals:
        return _pool_tangents(self._run, self.backward, saved, self._keeps_inputs, tangents)


def _pool_tangents(run: Run, backward: Request, saved: Tensors, has_inputs: bool, tangents: Optionals) -> Tensors:
    """`T(x, v)`, from what the backward pass has. Without the inputs, the pool is a selection or else is linear."""
    inputs, v = saved[len(saved) - len(tangents) :], tangents[0]
    if has_inputs and backward.reduction.name != "fractional_max":
        return run(*_directional(backward, inputs, tangents))
    assert v is not None
    if has_inputs:
        return [_take(run, backward, v, run(backward._replace(gradient=None), inputs)[1])]
    return [_take(run, backward, v, saved[0])] if saved else run(*_directional(backward, [v], [v]))


class BackwardDerivative(Derivative):
    """The saved tensors get no gradient of their own: their part is in the derivative by the forward pass's inputs."""

    def __init__(self, request: Request, inputs: Tensors, needs: tuple[bool, ...], run: Run) -> None:
        super().__init__(request, inputs, needs, run)
        assert request.gradient
        self._gives = request.gradient.needs
        self._has_inputs = request.recomputes or saving_of(request, request.gradient.input_dtypes).keeps_inputs
        self._is_curved = self._has_inputs and request.reduction.name != "fractional_max"
        self._first_input = len(inputs) - len(self._gives)
        self._gradients = value_count(request.reduction, request.gradient.input_dtypes[0])

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs

    def vjp(self, saved: Tensors, gradients: Optionals) -> Optionals:
        v, first, count = _placed(gradients, self._gives), self._first_input, self._gradients
        of_gradients: Optionals = [None] * count
        if any(self._needs[:count]):
            of_gradients = _pool_tangents(self._run, self.forward, saved[count:], self._has_inputs, v)
        if not (self._is_curved and any(self._needs[first:])):
            return of_gradients
        of_inputs = _hessian_product(self._run, self.forward, saved[:count], saved[first:], v, self._needs[first:])
        return [*of_gradients, *[None] * (first - count), *of_inputs]

    def jvp(self, saved: Tensors, tangents: Optionals) -> Optionals:
        shares, first, count = list[Sequence[Any]](), self._first_input, self._gradients
        if given := with_zeros(tangents[:count]):
            shares.append(self._run(self.forward, [*given, *saved[count:]]))
        if self._is_curved and any(v is not None for v in tangents[first:]):
            products = _hessian_product(
                self._run, self.forward, saved[:count], saved[first:], tangents[first:], self._gives
            )
            shares.append([product for product in products if product is not None])
        if not shares:
            shares.append(self._run(self.forward, [*map(torch.zeros_like, saved[:count]), *saved[count:]]))
        return [sum(others, first_share) for first_share, *others in zip(*shares, strict=True)]


class MoveDerivative(Derivative):
    """Unpooling and "take" only move values, and each is the other's transpose."""

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs[1:]

    def vjp(self, saved: Tensors, gradients: Any) -> Optionals:
        request, gradient = self.forward, gradients[0]
        if request.reduction.name == "unpool":
            return [_take(self._run, request, gradient, saved[0])]
        # Unpooling would keep only the last of equal indices, but their gradients must be added.
        geometry, order = Geometry.of(request, self._shape), request.memory_order(gradient.dim())
        axis, size, flat = (
            len(geometry.planes),
            math.prod(geometry.spatial),
            geometry.shape([math.prod(geometry.pooled)]),
        )
        gradient, indices = (tensor.permute(order).reshape(flat) for tensor in (gradient, saved[0].long()))
        is_real, zeros = (indices >= 0) & (indices < size), gradient.new_zeros(geometry.shape([size]))
        added = zeros.scatter_add(axis, indices * is_real, torch.where(is_real, gradient, 0))
        return [added.reshape(geometry.input_shape).permute([order.index(number) for number in range(len(order))])]

    def jvp(self, saved: Tensors, tangents: Any) -> Optionals:
        return self._run(self.forward, [tangents[0], *saved])


class RoiDerivative(Derivative):
    """RoIAlign is linear in its input, and so is its gradient. As in torchvision, the boxes get none."""

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        self._dtype = inputs[0].dtype
        return inputs[1:]

    def vjp(self, saved: Tensors, gradients: Any) -> Optionals:
        reduction, (batch, _, *sizes) = self.forward.reduction, self._shape
        name, axes = "roi_align", tuple[AxisWindow | None, ...](map(into_bins, sizes))
        if reduction.name == name:
            name, axes = "roi_align_gradient", (into_bins(batch), None, *axes)
        transposed = Request(Window(axes, may_be_empty=True), reduction._replace(name=name))
        return [self._run(transposed, [gradients[0], *saved])[0].to(self._dtype)]

    def jvp(self, saved: Tensors, tangents: Any) -> Optionals:
        return self._run(self.forward, [tangents[0], *saved])
