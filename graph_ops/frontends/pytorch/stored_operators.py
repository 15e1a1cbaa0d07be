"""The operators that programs stored in formats 1 and 2 name. Each reads its arguments into a request.

Their schemas never change. They are composites of `graph_ops::pooling`, which gives them autograd and the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_ops.definitions.dtypes import dtype_name
from graph_ops.definitions.requests import Gradient, Reduction, Request
from graph_ops.definitions.windows import AxisWindow, into_bins, layer_window
from graph_ops.frontends.checks import choice
from graph_ops.frontends.layer_arguments import PoolArguments
from graph_ops.frontends.pytorch.operator import LIBRARY, call_operator

_NAMES = {"max": "max", "min": "min", "avg": "avg_pool", "lp": "lp_pool"}
_SETTINGS = (
    "str kind, {} size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool count_include_pad, "
    "int? divisor, float? norm, bool channels_last, str index_dtype, str? target, bool tune"
)


def _request(tensors: Sequence[Tensor], settings: Sequence[Any]) -> Request:
    """An empty stride means adaptive pooling, where a size of -1 keeps an axis. Empty padding means "same".

    The kind of a user's reducer is its recorded text.
    """
    kind, size, stride, padding, dilation, ceil_mode, counts_padding, divisor, norm, last, index_dtype = settings[:-2]
    name = "" if kind.startswith("[") else _NAMES[choice("kind", kind, [*_NAMES])]
    pads = list(zip(padding[::2], padding[1::2], strict=True)) or "same"
    window = [None if n < 0 else n for n in size], not stride, stride, pads, dilation, ceil_mode
    argument = {"": kind, "avg_pool": divisor, "lp_pool": norm}.get(name)
    request = PoolArguments(name, len(size), last, *window, False, counts_padding, argument).request(tensors[:1])
    return request._replace(
        reduction=request.reduction._replace(index_dtype=index_dtype), parameters=len(tensors) - 1, order=()
    )


def _backward(request: Request, needs: Sequence[bool], shape: Sequence[int], dtypes: Sequence[str]) -> Request:
    sizes = tuple(shape[len(shape) - len(request.window.axes) :])
    return request._replace(gradient=Gradient(tuple(needs), "int64", tuple(dtypes), sizes))


def _pool(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    values, *indices = call_operator(_request([x], settings), [x], *settings[-2:])
    return values, indices[0] if indices else x.new_empty(0, dtype=torch.int64)


def _pool_backward(gradient: Tensor, first: Any, second: Any, shape: Sequence[int], *settings: Any) -> Tensor:
    """An extreme saved its indices `first`. A norm saved its result, and its input `second`."""
    request = _backward(_request([gradient], settings), [True], shape, [dtype_name(gradient)])
    saved = [second] if second is not None else [] if first is None else [first]
    return call_operator(request._replace(recomputes=second is not None), [gradient, *saved], *settings[-2:])[0]


def _reduce(x: Tensor, parameters: Sequence[Tensor], *settings: Any) -> Tensor:
    return call_operator(_request([x, *parameters], settings), [x, *parameters], *settings[-2:])[0]


def _reduce_backward(
    gradient: Tensor, x: Tensor, parameters: Sequence[Tensor], needs: Any, *settings: Any
) -> list[Tensor]:
    inputs = [x, *parameters]
    request = _backward(_request(inputs, settings), needs, x.shape, [*map(dtype_name, inputs)])
    return call_operator(request._replace(recomputes=True), [gradient, *inputs], *settings[-2:])


def _moving(name: str) -> Callable[..., Tensor]:
    def move(x: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool, target: str | None) -> Tensor:
        request = Request(layer_window([*map(into_bins, size)], channels_last), Reduction(name))
        return call_operator(request, [x, indices], target, False)[0]

    return move


def _fractional_request(kernel: Sequence[int], size: Sequence[int]) -> Request:
    axes = [AxisWindow(length, bins=bins, fit="bins") for length, bins in zip(kernel, size, strict=True)]
    return Request(layer_window(axes), Reduction("fractional_max", index_dtype="int64"))


def _fractional(x: Tensor, samples: Tensor, kernel: Sequence[int], size: Sequence[int], target: str | None) -> Any:
    return tuple(call_operator(_fractional_request(kernel, size), [x, samples], target, False))


def _fractional_backward(gradient: Tensor, indices: Tensor, shape: Any, kernel: Any, target: str | None) -> Tensor:
    request = _fractional_request(kernel, gradient.shape[-len(kernel) :])
    return call_operator(
        _backward(request, [True, False], shape, [dtype_name(gradient)] * 2), [gradient, indices], target, False
    )[0]


_FIXED, _SYMBOLIC = _SETTINGS.format("int[]"), _SETTINGS.format("SymInt[]")
_SAVED = "Tensor gradient, Tensor? first, Tensor? second, SymInt[] shape"
_MOVED = "Tensor input, Tensor indices, SymInt[] size, bool channels_last, str? target"
_REDUCED = "Tensor input, Tensor[] parameters"
_SAMPLED = "Tensor input, Tensor samples, int[] kernel, SymInt[] size"
_ROUTED = "Tensor gradient, Tensor indices, SymInt[] shape, int[] kernel"
_READERS: dict[str, Callable[..., Any]] = {
    f"pool(Tensor input, {_FIXED}) -> (Tensor, Tensor)": _pool,
    f"adaptive_pool(Tensor input, {_SYMBOLIC}) -> (Tensor, Tensor)": _pool,
    f"pool_backward({_SAVED}, {_FIXED}) -> Tensor": _pool_backward,
    f"adaptive_pool_backward({_SAVED}, {_SYMBOLIC}) -> Tensor": _pool_backward,
    f"reduce({_REDUCED}, {_SYMBOLIC}) -> Tensor": _reduce,
    f"reduce_backward(Tensor gradient, {_REDUCED}, bool[] needs, {_SYMBOLIC}) -> Tensor[]": _reduce_backward,
    f"unpool({_MOVED}) -> Tensor": _moving("unpool"),
    f"take({_MOVED}) -> Tensor": _moving("take"),
    f"fractional_pool({_SAMPLED}, str? target) -> (Tensor, Tensor)": _fractional,
    f"fractional_pool_backward({_ROUTED}, str? target) -> Tensor": _fractional_backward,
}
for _schema, _reader in _READERS.items():
    LIBRARY.impl(LIBRARY.define(_schema, tags=[torch.Tag.pt2_compliant_tag]), _reader, "CompositeImplicitAutograd")
