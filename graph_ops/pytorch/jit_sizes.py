"""Sizes under torch.jit.trace, which are tensors. A trace follows them into an operator only through TorchScript."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.definitions.calls import Call, per_axis
from graph_ops.pytorch.settings import Settings

_SETTINGS = """size: Tensor, stride: Tensor, padding: Tensor, dilation: Tensor, kind: str, ceil: bool, counted: bool,
    divisor: Optional[int], norm: Optional[float], last: bool, index: str, target: Optional[str], tune: bool"""
_PASSED = """kind, ints(size), ints(stride), ints(padding), ints(dilation), ceil, counted, divisor, norm, last, index,
    target, tune"""
_SOURCE = f"""
def ints(sizes: Tensor) -> List[int]:
    return [int(sizes[number]) for number in range(sizes.size(0))]

def with_shape(x: Tensor, shape: List[int]):
    assert x.size() == shape, "graph_ops: the input has shape " + str(x.size()) + ", and was traced at " + str(shape)
    return x

def pool(x: Tensor, {_SETTINGS}):
    return torch.ops.graph_ops.pool(x, {_PASSED})

def reduce(x: Tensor, parameters: List[Tensor], {_SETTINGS}):
    return torch.ops.graph_ops.reduce(x, parameters, {_PASSED})

def unpool(x: Tensor, indices: Tensor, size: Tensor, last: bool, target: Optional[str]):
    return torch.ops.graph_ops.unpool(x, indices, ints(size), last, target)

def fractional_pool(x: Tensor, samples: Tensor, kernel: List[int], size: Tensor, target: Optional[str]):
    return torch.ops.graph_ops.fractional_pool(x, samples, kernel, ints(size), target)
"""


@functools.cache
def scripted() -> Any:
    with untraced():
        return torch.jit.CompilationUnit(_SOURCE)


def is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def untraced() -> Any:
    """A context for checks, in which shapes are numbers."""
    return _paused() if is_tracing() else contextlib.nullcontext()


def holds_tensors(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(holds_tensors(item) for item in value)
    return isinstance(value, Tensor)


def as_numbers(value: Any) -> Any:
    if isinstance(value, Tensor):
        with untraced():
            return value.tolist()
    return [as_numbers(item) for item in value] if isinstance(value, (list, tuple)) else value


def stacked(values: Sequence[Any]) -> Tensor:
    parts = [value if isinstance(value, Tensor) else torch.full((), value) for value in values]
    return torch.stack(parts) if parts else torch.zeros(0)


def traced_settings(call: Call, settings: Settings) -> list[Any]:
    """For `scripted`, with the sizes taken from the call's own tensors."""
    rank, pads = call.rank, settings.padding
    sizes = [-1 if size is None else size for size in per_axis("size", call.size, rank)]
    strides = per_axis("stride", call.stride, rank) if isinstance(call.stride, Tensor) or call.stride else sizes
    if holds_tensors(call.padding):
        is_pair = rank == 1 and isinstance(call.padding, (list, tuple)) and len(call.padding) == 2
        pairs = [call.padding] if is_pair else per_axis("padding", call.padding, rank)
        pads = [side for pair in pairs for side in per_axis("padding", pair, 2)]
    rest = ([], [], []) if call.adaptive else (strides, pads, per_axis("dilation", call.dilation, rank))
    return [*map(stacked, (sizes, *rest)), settings.kind, *settings[5:]]
