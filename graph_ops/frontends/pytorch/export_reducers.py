"""Exports a reducer whose state is sums and extremes, as elementwise nodes around one standard pool for each part."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graph_ops._schedules.window import stored_positions
from graph_ops.definitions.dtypes import FLOATS, dtype_name
from graph_ops.definitions.gradients.tangents import degree_in
from graph_ops.definitions.problems import reducer_of
from graph_ops.definitions.reducers.traced import WEIGHT, weight_product
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms import Term, number_of, substituted
from graph_ops.definitions.windows import AxisWindow
from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.jit_sizes import untraced

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in ("add", "sub", "mul", "div", "neg", "abs", "pow", "where", "floor", "round")
    },
    **{name: getattr(torch, name) for name in ("sqrt", "exp", "log", "log1p", "lt", "le", "eq", "ne")},
    **{name: getattr(torch, name) for name in ("logical_and", "logical_or", "logical_not")},
    **dict.fromkeys(("cast", "stop_gradient", "stop_gradient_where"), lambda value, *_: value),
    "truediv": torch.div,
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
}
_PAD_MODES = {"mirror": "reflect", "nearest": "replicate"}


def _refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"this pool cannot be exported to ONNX: {reason}")


def _evaluated(roots: Sequence[Term], known: Mapping[Term, Any], like: Tensor) -> list[Tensor]:
    """`known` has a tensor, or a function that makes one, for some terms. A plain number takes the type of `like`."""
    values: dict[Term, Tensor] = {}

    def value_of(node: Term) -> Tensor:
        if node not in values:
            given = known.get(node if node.args or node.op == "constant" else Term(node.op, value=node.value))
            if given is not None:
                found = given() if callable(given) else given
            elif node.op == "constant":
                found = torch.full((), number_of(node), dtype=getattr(torch, node.dtype) if node.dtype else like.dtype)
            elif node.op in _FUNCTIONS:
                found = _applied(node.op, [*map(value_of, node.args)])
            else:
                raise _refusal(f"its arithmetic uses {node.op!r}")
            is_typed = not node.dtype or dtype_name(found) == node.dtype
            values[node] = found if is_typed else found.to(getattr(torch, node.dtype))
        return values[node]

    return [*map(value_of, roots)]


def _applied(op: str, args: list[Tensor]) -> Tensor:
    conditions = len(args) if op.startswith("logical") else op == "where"
    args[:conditions] = [arg if arg.dtype == torch.bool else arg != 0 for arg in args[:conditions]]
    if op == "div" and not any(arg.is_floating_point() for arg in args):
        raise _refusal("it divides integers")
    found: Tensor = _FUNCTIONS[op](*args)
    return found


class _Windows:
    """Pools tensors that have a batch, channels, and then the pooled axes."""

    def __init__(self, axes: Sequence[AxisWindow], x: Tensor, footprint: Any) -> None:
        self._footprint, self._rank, self._sizes = footprint, len(axes), x.shape[2:]
        with untraced():
            self._is_global = all(axis.fit == "bins" and axis.bins == 1 for axis in axes)
            self._axes = [] if self._is_global else [*map(self._sliding, axes, self._sizes)]
        self._kernel, self._stride, self._dilation = ([int(axis[:3][n]) for axis in self._axes] for n in range(3))
        self.is_padded = any(axis.begin or axis.end for axis in self._axes)

    @staticmethod
    def _sliding(axis: AxisWindow, size: int) -> AxisWindow:
        """The same windows, with explicit pads and with the number of outputs rounded down."""
        if axis.fit == "bins":
            if size % axis.bins:
                raise _refusal(f"ONNX has no pool that divides {size} elements into {axis.bins} bins")
            return AxisWindow(int(size // axis.bins), int(size // axis.bins))
        if axis.fit == "floor":
            return axis
        begin = int(axis.pads(size)[0])
        end = (axis.output_size(size) - 1) * axis.stride + axis.extent - axis.bordered(size) - begin
        return axis._replace(begin=begin, end=max(int(end), 0), fit="floor")

    def bordered(self, x: Tensor, fill: float) -> Tensor:
        for number, axis in ((number, axis) for number, axis in enumerate(self._axes) if axis.mode):
            sides = [0, 0] * (self._rank - 1 - number) + [*axis.border] + [0, 0] * number
            with untraced():
                size = x.shape[2 + number]
                is_native = axis.mode in _PAD_MODES and x.is_floating_point() and max(axis.border) < size
            if axis.mode == "constant":
                x = functional.pad(x, sides, value=fill)
            elif is_native:
                x = functional.pad(x, sides, _PAD_MODES[axis.mode])
            else:
                places = stored_positions(np.arange(-axis.border[0], int(size) + axis.border[1]), int(size), axis.mode)
                x = x.index_select(2 + number, torch.tensor(places.tolist()))
        return x

    def _padded(self, x: Tensor, value: float) -> tuple[Tensor, list[int]]:
        """Also returns the padding that is left for the pool itself to do."""
        if all(axis.begin == axis.end <= axis.kernel // 2 for axis in self._axes):
            return x, [axis.begin for axis in self._axes]
        return functional.pad(x, [n for axis in self._axes[::-1] for n in (axis.begin, axis.end)], value=value), [
            0
        ] * self._rank

    def _function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self._rank}d")

    @property
    def volume(self) -> Any:
        if self._footprint is not None:
            return int(self._footprint.sum())
        return functools.reduce(operator.mul, self._sizes if self._is_global else self._kernel)

    @property
    def has_a_mean(self) -> bool:
        """Whether one average pool gives the mean over the real taps."""
        is_native = all(axis.begin == axis.end <= axis.kernel // 2 and axis.dilation == 1 for axis in self._axes)
        return is_native and self._footprint is None

    def mean(self, x: Tensor) -> Any:
        if self._is_global and torch.compiler.is_exporting():  # this exporter would write it as a ReduceMean
            return torch.onnx.ops.symbolic(
                "GlobalAveragePool", (x,), dtype=x.dtype, shape=(*x.shape[:2], *[1] * self._rank)
            )
        if self._is_global:
            return self._function("adaptive_avg_pool")(x, 1)
        return self._function("avg_pool")(x, self._kernel, self._stride, self._padded(x, 0)[1], False, False)

    def total(self, x: Tensor, weights: Tensor | None = None) -> Any:
        if self._is_global:
            return self.mean(x) * self.volume
        x, padding = self._padded(x, 0)
        if weights is None and self._footprint is None and max(self._dilation) == 1:
            return self._function("avg_pool")(x, self._kernel, self._stride, padding) * self.volume
        if weights is None:
            weights = torch.tensor(
                np.ones(self._kernel).tolist() if self._footprint is None else self._footprint.tolist()
            )
        with untraced():
            channels = int(x.shape[1])
        weights = weights.to(x.dtype).reshape(self._kernel).expand(channels, 1, *self._kernel)
        return self._function("conv")(x, weights, None, self._stride, padding, self._dilation, channels)

    def maximum(self, x: Tensor) -> Any:
        if self._footprint is not None:
            raise _refusal("ONNX has no maximum over a footprint")
        if self._is_global:
            return x.amax(list(range(2, 2 + self._rank)), keepdim=True)
        x, padding = self._padded(x, -math.inf)
        return self._function("max_pool")(x, self._kernel, self._stride, padding, self._dilation)


class _AxisOrder:
    """Moves an array's pooled dimensions last, after exactly two others."""

    def __init__(self, request: Request, x: Tensor) -> None:
        windows = request.window.over(x.dim())
        self._order = sorted(range(x.dim()), key=lambda number: windows[number] is not None)
        self._leading = windows.count(None)
        self._sizes, self._is_moved = (
            [x.shape[n] for n in self._order[: self._leading]],
            self._order != sorted(self._order),
        )

    def apply(self, x: Tensor) -> Tensor:
        x = x.permute(self._order) if self._is_moved else x
        if self._leading < 2:
            return x[(None,) * (2 - self._leading)]
        return x.flatten(0, self._leading - 2) if self._leading > 2 else x

    def undo(self, y: Tensor) -> Tensor:
        y = y if self._leading == 2 else y.reshape([*self._sizes, *y.shape[2:]])
        return y.permute([*map(self._order.index, range(y.dim()))]) if self._is_moved else y


def _weights(request: Request, given: Sequence[Tensor]) -> Tensor:
    """The product of the arrays of weights, with its dimensions in the order of the input's."""
    along = [number for own in request.weight_axes for number in own or ()]
    product = functools.reduce(lambda a, b: a[..., None] * b, given)
    return product.permute([*map(along.index, sorted(along))])


def pool(request: Request, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    reduction, axes, x = request.reduction, request.window.pooled, tensors[0]
    name, arrays = repr(reduction.name) if reduction.name else "its reducer", len(tensors) - request.parameters
    if reduction.name == "fractional_max":
        raise _refusal("ONNX has no operator for fractional max pooling")
    reducer = reducer_of(request, dtype_name(x))
    if not (operators := reducer.simple_operators):
        raise _refusal(f"the state of {name} is not made only of sums, maxima and minima")
    if reducer.failure or not set(reducer.state_dtypes) <= set(FLOATS) or not 1 <= len(axes) <= 3:
        raise _refusal(f"ONNX pools floats over 1 to 3 axes, and {name} pools {reducer.state_dtypes} over {len(axes)}")
    layout, footprint = _AxisOrder(request, x), request.window.footprint_array() if request.window.footprint else None
    windows = _Windows(
        axes, layout.apply(x), footprint if footprint is None else footprint.reshape([a.kernel for a in axes])
    )
    fills = [request.window.fill] * reduction.inputs + [True]
    inputs = [windows.bordered(layout.apply(own), fill) for own, fill in zip(tensors[:arrays], fills, strict=False)]
    inputs = [own.float() if own.dtype in (torch.float16, torch.bfloat16) else own for own in inputs]
    like, first_weights = (
        torch.empty((), dtype=getattr(torch, reducer.state_dtypes[0])),
        request.parameters - reduction.weights,
    )
    known: dict[Term, Any] = {Term("x", value=number): own for number, own in enumerate(inputs)}
    for number, dtype in enumerate(reducer.parameter_dtypes[:first_weights]):
        own = tensors[arrays + number].to(getattr(torch, dtype))
        known[Term("parameter", value=number)] = own.reshape(-1, *[1] * len(axes)) if own.dim() else own
    element, weights = reducer.element, None
    if reduction.weights:
        element = substituted(element, {weight_product(first_weights, reduction.weights): WEIGHT})
        weights, known[WEIGHT] = _weights(request, tensors[arrays + first_weights :]), torch.ones((), dtype=like.dtype)
    # If scaling every sum and the count alike changes no result, means will do, and nothing need be counted.
    count = Term("count")
    scaled = substituted(
        reducer.results, {Term("total", value=n): count for n, op in enumerate(operators) if op == "add"}
    )
    takes_means = all(degree_in(own, count) == 0 for own in scaled) and windows.has_a_mean
    takes_means = takes_means and not (reduction.weights or reducer.count_padding)
    for part, (op, value) in enumerate(zip(operators, _evaluated(element, known, like), strict=True)):
        total, degree, dtype = (
            Term("total", value=part),
            degree_in(element[part], WEIGHT),
            getattr(torch, reducer.state_dtypes[part]),
        )
        if degree not in (0, 1) or (degree and op != "add"):
            raise _refusal(f"the state of {name} is not linear in the weights")
        value = value.to(dtype) if value.dim() == inputs[0].dim() else torch.ones_like(inputs[0], dtype=dtype) * value
        if op != "add":
            known[total] = windows.maximum(value) if op == "max" else -windows.maximum(-value)
            continue
        known[total] = windows.mean(value) if takes_means else windows.total(value, weights if degree else None)

    def counted() -> Any:
        if not windows.is_padded:
            return torch.ones((), dtype=like.dtype) * windows.volume
        if reducer.count_padding:
            if any(axis.fit == "ceil" for axis in axes):
                raise _refusal("it counts its padding, and has ceil_mode")
            return torch.ones((), dtype=like.dtype) * windows.volume
        return windows.total(torch.ones_like(inputs[0], dtype=like.dtype)).round().clamp(min=1)

    known[count] = torch.ones((), dtype=like.dtype) if takes_means else functools.cache(counted)
    results = zip(_evaluated(reducer.results, known, like), reducer.result_dtypes, strict=True)
    return [layout.undo(y if dtype_name(y) == dtype else y.to(getattr(torch, dtype))) for y, dtype in results]
