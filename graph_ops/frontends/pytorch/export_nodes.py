"""Writes single ONNX nodes under either of PyTorch's exporters, where no PyTorch call would become the right one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.errors import ArgumentError
from graph_ops.frontends.pytorch.jit_sizes import is_tracing, untraced

_SUFFIXES = {int: "i", list: "i", float: "f", str: "s"}
_FIRST_OPSETS = {"RoiAlign": 16, "ScatterElements": 18}  # that have the attributes we write


def refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"this pool cannot be exported to ONNX: {reason}")


def is_fixed(size: Any) -> bool:
    """The default exporter gives a dynamic size as a symbol. The older one gives every size as a tensor."""
    return type(size) is int


def onnx_node(
    op: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any], shape: Sequence[Any], compute: Callable[..., Any]
) -> Tensor:
    """Its result has the first input's type. The default exporter needs its `shape`, and the older one its values."""
    if not is_tracing():
        return torch.onnx.ops.symbolic(op, inputs, dict(attributes), dtype=inputs[0].dtype, shape=shape)

    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Any:
            with untraced():
                return compute(*tensors)

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            if graph.opset < _FIRST_OPSETS.get(op, 0):
                raise refusal(f"its {op} needs opset {_FIRST_OPSETS[op]}, and opset_version is {graph.opset}")
            return graph.op(op, *values, **{f"{n}_{_SUFFIXES[type(value)]}": value for n, value in attributes.items()})

    apply: Callable[..., Tensor] = Written.apply
    return apply(*inputs)


def gathered(x: Tensor, number: int, positions: Tensor) -> Tensor:
    shape = (*x.shape[:number], *positions.shape, *x.shape[number + 1 :])
    return onnx_node("Gather", (x, positions), {"axis": number}, shape, lambda x, at: x[(*[slice(None)] * number, at)])


def length_of(x: Tensor, number: int) -> Tensor:
    """A dynamic size, read from `x` itself.

    The default exporter would derive it from the model's inputs, and then the nodes could not be recognised alone.
    """
    if is_tracing():
        return torch.as_tensor(x.shape[number])
    attributes: dict[str, Any] = {"start": number, "end": number + 1}
    return torch.onnx.ops.symbolic("Shape", (x,), attributes, dtype=torch.int64, shape=(1,)).squeeze(0)


def steps(start: int, stop: Tensor | int, count: Any, like: Tensor, step: int = 1) -> Tensor:
    """Like `torch.arange`. `count` is the result's length."""
    if is_tracing() or not isinstance(stop, Tensor):
        return torch.arange(start, stop, step, device=like.device)  # type: ignore[arg-type]
    return onnx_node("Range", (stop.new_full((), start), stop, stop.new_full((), step)), {}, (count,), torch.arange)


def quotient(dividend: Any, divisor: Any) -> Any:
    """Of numbers that are not negative. Either exporter would write `//` as a dozen nodes."""
    if not isinstance(dividend, Tensor) or not (is_tracing() or torch.compiler.is_exporting()):
        return dividend // divisor
    return onnx_node("Div", (dividend, torch.as_tensor(divisor)), {}, dividend.shape, torch.floor_divide)
